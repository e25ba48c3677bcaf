# AWS EFA, beyond what Debian 12's libefa can do. `make test` has the rest.

.PHONY: test-efa-conda

ON_CONDA = LD_LIBRARY_PATH=$(SIM_CONDA)/lib

# The direct datapath, WRITE and wide WQEs, on libefa 65 from conda-forge.
test-efa-conda:
	@$(MAKE) --no-print-directory --silent $(SIM_CONDA)/lib/libfabric.so.1
	cargo test --workspace --features ringbell/verbs --test efa \
		--config "target.'cfg(all())'.runner = 'env $(ON_CONDA)'" -- --include-ignored
