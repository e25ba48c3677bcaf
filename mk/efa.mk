# AWS EFA: the C cases, and all that Debian 12's libefa cannot do.

.PHONY: test-c-efa test-efa-conda

TESTS += test-c-efa

test-c-efa: test-prefix
	$(CC) -std=gnu11 -g -Wall -Wextra -Werror tests/c/check.c tests/c/efa/*.c -pthread \
		$$($(INSTALLED) pkg-config --cflags --libs ringbell) -o $(C_DIR)/efa-cases
	$(C_ON_SIM) --profile efa -- $(C_DIR)/efa-cases $(CASE)

ON_CONDA = LD_LIBRARY_PATH=$(SIM_CONDA)/lib:$(TEST_PREFIX)/lib

# The direct datapath, WRITE and wide WQEs, on libefa 65 from conda-forge.
test-efa-conda: test-c-efa
	@$(MAKE) --no-print-directory --silent $(SIM_CONDA)/lib/libfabric.so.1
	cargo test --workspace --features ringbell/verbs --test efa \
		--config "target.'cfg(all())'.runner = 'env $(ON_CONDA)'" -- --include-ignored
	$(C_ON_SIM) --profile efa -- env $(ON_CONDA) $(C_DIR)/efa-cases
	$(C_ON_SIM) --profile efa -- env $(ON_CONDA) $(TARGET_DIR)/debug/examples/efa_pages | \
		grep 'counted and verified 1000 pages'
