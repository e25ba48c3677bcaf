# Instruction counts, held at what has been reached.

.PHONY: test-instructions instructions-baseline
TESTS += test-instructions

test-instructions: command
	scripts/instructions.sh check $(TARGET_DIR)/release/ringbell

instructions-baseline: command
	scripts/instructions.sh record $(TARGET_DIR)/release/ringbell
