# `make test` runs every check that fits in CI. Files in mk/ add their targets to TESTS or LINTS.

.PHONY: all deps test lint test-cargo test-trace test-examples test-aarch64 lint-rust
.NOTPARALLEL:

TESTS := test-cargo test-trace test-examples test-aarch64
LINTS := lint-rust
# All but rdma-sys, which has targets of its own.
FEATURES := ringbell/capi-all,ringbell/trace
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)

all:
	cargo build --release

include $(wildcard mk/*.mk)

deps:
ifneq ($(DEPS),skip)
	scripts/install-deps.sh
endif

test: deps $(TESTS)

lint: deps $(LINTS)

lint-rust:
	cargo fmt --all --check
	cargo clippy --package ringbell -- -D warnings
	cargo clippy --workspace --all-targets --features $(FEATURES) -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --package ringbell --features $(FEATURES) --no-deps

test-cargo:
	cargo test --workspace --features ringbell/verbs

# Apart, so that everything else is tested as it ships.
test-trace:
	cargo test --package ringbell --features trace --test doorbells

ON_SIM = $(TARGET_DIR)/debug/ringbell sim --fabric examples-$$$$ -- $(TARGET_DIR)/debug/examples
test-examples:
	cargo build --workspace --features ringbell/verbs --bins --examples
	$(ON_SIM)/write_with_immediate >$(TARGET_DIR)/example.out
	grep 'at offset 128: written straight into your memory' $(TARGET_DIR)/example.out
	$(ON_SIM)/ud_pingpong >$(TARGET_DIR)/example.out
	grep 'the counter is 1000 after 1000 round trips' $(TARGET_DIR)/example.out
	$(ON_SIM)/ud_server | grep 'answered 200 requests from each of 3 clients'
	$(subst --fabric,--profile roce --fabric,$(ON_SIM))/ud_server | grep 'from each of 3 clients'
	CUDA_VISIBLE_DEVICES= $(subst --fabric,--profile two-devices --fabric,$(ON_SIM))/kv_cache >$(TARGET_DIR)/example.out
	grep 'verified 100000 pages of 1024 bytes over 2 NICs' $(TARGET_DIR)/example.out
	for fault in cut reset; do \
		CUDA_VISIBLE_DEVICES= $(subst --fabric,--profile two-devices --fault $$fault:50000 --fabric,$(ON_SIM))/kv_cache \
			>$(TARGET_DIR)/example.out 2>&1 && grep -c 'is given up' $(TARGET_DIR)/example.out | grep -x 1 && \
			grep 'verified 100000 pages' $(TARGET_DIR)/example.out || { cat $(TARGET_DIR)/example.out; exit 1; }; \
	done

test-aarch64:
	scripts/cross-aarch64.sh
