# Tests of the core. Run them from the repository root. RINGBELL_SEED varies the random ones.

CARGO ?= cargo
AARCH64 := aarch64-unknown-linux-gnu

.PHONY: test-core test-differential test-aarch64

# Needs only Rust and a linker. The second run is the optimised code, with no trace hook in it.
test-core:
	$(CARGO) test -p ringbell --features trace --lib --test datapath --test doorbells --test toolchain
	$(CARGO) test -p ringbell --release --test datapath

# Needs libibverbs1 and ibverbs-providers.
test-differential:
	$(CARGO) test -p ringbell --features verbs --test differential

# The only run of the NEON code on an x86-64 machine. Needs Rust's standard library for the target,
# gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
test-aarch64:
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" \
	$(CARGO) test -p ringbell --target $(AARCH64) --features trace --lib --test datapath --test doorbells
