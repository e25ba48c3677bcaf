# The rdma-sys feature and its example. Nothing else builds that crate: see scripts/rdma-sys.sh.

.PHONY: lint-rdma-sys test-rdma-sys rdma-sys-examples
LINTS += lint-rdma-sys
TESTS += test-rdma-sys

RDMA_SYS = --package ringbell --features rdma-sys --example adopt_rdma_sys

lint-rdma-sys:
	scripts/rdma-sys.sh cargo clippy $(RDMA_SYS) -- -D warnings

test-rdma-sys: test-examples
	scripts/rdma-sys.sh $(MAKE) rdma-sys-examples

rdma-sys-examples:
	cargo build $(RDMA_SYS)
	$(ON_SIM)/adopt_rdma_sys | grep 'arrived: through an adopted QP'
