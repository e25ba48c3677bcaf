# Builds with the compiler that `rust-version` names. Not in `make test`: it builds everything again.

.PHONY: test-oldest-rust

MICROMAMBA ?= micromamba
OLDEST_RUST := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
# Any toolchain of that version will do here, such as one of rustup's.
OLDEST_RUST_DIR ?= $(abspath $(TARGET_DIR))/rust-$(OLDEST_RUST)
OLDEST_TARGET_DIR = $(TARGET_DIR)/oldest-rust

test-oldest-rust: export PATH := $(OLDEST_RUST_DIR)/bin:$(PATH)
test-oldest-rust: $(OLDEST_RUST_DIR)/bin/rustc
	rustc --version | grep -F 'rustc $(OLDEST_RUST).'
	cargo build --locked --target-dir $(OLDEST_TARGET_DIR) --package ringbell
	cargo build --locked --target-dir $(OLDEST_TARGET_DIR) --workspace --features ringbell/capi-all
	scripts/build-library.sh freestanding $(OLDEST_TARGET_DIR) $(OLDEST_TARGET_DIR)/c

$(OLDEST_RUST_DIR)/bin/rustc:
	@command -v $(MICROMAMBA) >/dev/null || { echo "set OLDEST_RUST_DIR, or install micromamba" >&2; exit 1; }
	$(MICROMAMBA) create --yes --quiet --prefix $(OLDEST_RUST_DIR) --override-channels --channel conda-forge rust=$(OLDEST_RUST)
