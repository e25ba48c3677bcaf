# Instruction counts, held at what has been reached, and the cost of set-up.

.PHONY: test-instructions instructions-baseline bench-setup bench-conda
TESTS += test-instructions

test-instructions: command
	scripts/instructions.sh check $(TARGET_DIR)/release/ringbell

instructions-baseline: command
	scripts/instructions.sh record $(TARGET_DIR)/release/ringbell

# `ringbell bench` beside a recent rdma-core, UCX and libfabric, which it installs from conda-forge. BENCH has its options.
BENCH ?= --instructions
bench-conda: command
	@$(MAKE) --no-print-directory --silent $(SIM_CONDA)/lib/libfabric.so.1
	$(TARGET_DIR)/release/ringbell bench --libmlx5 $(SIM_CONDA)/lib/libmlx5.so.1 --ucx $(SIM_CONDA)/lib/libuct.so.0 \
		--libfabric $(SIM_CONDA)/lib/libfabric.so.1 $(BENCH)

bench-setup:
	cargo bench --package ringbell --features verbs --bench setup
