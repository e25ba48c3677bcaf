# Other builds of the core's tests, and the long runs: see docs/testing.md.

.PHONY: test-optimised test-qemu test-no-avx emulator-deps soak fuzz lint-fuzz

LINTS += lint-fuzz

# Unsafe code and races can fail in optimised code alone.
test-optimised:
	cargo test --package ringbell --release --test datapath

# Apart from `deps`, since `make test` does without them.
emulator-deps:
ifneq ($(DEPS),skip)
	scripts/install-deps.sh qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
endif

# The only run of the NEON code on an x86-64 machine.
test-qemu: emulator-deps
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" \
	scripts/cross-aarch64.sh cargo test --package ringbell --target aarch64-unknown-linux-gnu \
		--features trace --lib --test datapath --test doorbells

# The default x86-64 build, on an emulated CPU that has no AVX.
test-no-avx: emulator-deps
	CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="qemu-x86_64 -cpu Nehalem" \
	cargo test --package ringbell --release --test datapath

soak: deps
	cargo test --package ringbell-cli --release --test soak -- --full

FUZZ ?= $(notdir $(basename $(wildcard fuzz/fuzz_targets/*)))
FUZZ_SECONDS ?= 600

# Each target in turn, under AddressSanitizer.
fuzz: deps
	cargo +nightly --version || rustup toolchain install nightly --profile minimal
	export PATH="$$PATH:$(abspath $(TARGET_DIR))/tools/bin"; \
	cargo fuzz --version || cargo install cargo-fuzz --locked --root $(TARGET_DIR)/tools || exit; \
	for target in $(FUZZ); do \
		cargo +nightly fuzz run $$target -- -max_total_time=$(FUZZ_SECONDS) -timeout=30 -len_control=10 || exit; \
	done

# In the workspace's directory, to share what has been checked there.
lint-fuzz:
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir $(TARGET_DIR) --no-default-features -- -D warnings
