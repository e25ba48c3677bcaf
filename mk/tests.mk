# Other builds of the core's tests. RINGBELL_SEED varies the random ones.

.PHONY: test-optimised test-qemu test-no-avx

TESTS += test-optimised

# Unsafe code and races can fail in optimised code alone.
test-optimised:
	cargo test --package ringbell --release --test datapath

# The only run of the NEON code on an x86-64 machine. Needs Rust's standard library for the target,
# gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
test-qemu:
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" \
	cargo test --package ringbell --target aarch64-unknown-linux-gnu --features trace \
		--lib --test datapath --test doorbells

# The default x86-64 build, on an emulated CPU that has no AVX. Needs qemu-user.
test-no-avx:
	CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="qemu-x86_64 -cpu Nehalem" \
	cargo test --package ringbell --release --test datapath
