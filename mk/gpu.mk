# GPU regions. `make test` runs their tests on a stand-in libcuda.

.PHONY: test-gpu

# Needs an NVIDIA GPU. The NIC is the sim, unless RINGBELL_TEST_DEVICE names a real one.
test-gpu:
	cargo test --package ringbell --features cuda --test cuda -- --ignored
