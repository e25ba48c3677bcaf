# Instruction counts, held at what has been reached, and the cost of set-up.

.PHONY: test-instructions instructions-baseline bench-setup
TESTS += test-instructions

test-instructions: command
	scripts/instructions.sh check $(TARGET_DIR)/release/ringbell

instructions-baseline: command
	scripts/instructions.sh record $(TARGET_DIR)/release/ringbell

bench-setup:
	cargo bench --package ringbell --features verbs --bench setup
