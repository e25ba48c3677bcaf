# The committed files that build.rs generates: ringbell.h and the verbs bindings.

.PHONY: header bindings lint-generated

LINTS += lint-generated

# In a directory of their own, so that the generators' dependencies never rebuild ours.
GENERATOR = --package ringbell --target-dir $(TARGET_DIR)/tools
FRESH = $(abspath $(TARGET_DIR))/generated

# The bindings come from Debian 12's headers. Later ones lengthen structs, which older libraries lack.
BINDINGS_RDMA_CORE := 44
INSTALLED_RDMA_CORE = $(or $(word 3,$(subst ., ,$(shell pkg-config --modversion libibverbs))),\
	$(error this needs pkg-config and rdma-core's headers: run 'make deps'))

header:
	cargo check $(GENERATOR) --features generate-header

bindings:
	@[ $(INSTALLED_RDMA_CORE) = $(BINDINGS_RDMA_CORE) ] || \
		{ echo "this needs the headers of rdma-core $(BINDINGS_RDMA_CORE), as on Debian 12" >&2; exit 1; }
	cargo check $(GENERATOR) --features generate-bindings

# rdma-core only adds to its headers. So a later one must give every committed line, in order.
lint-generated:
	rm -rf $(FRESH) && mkdir -p $(FRESH)
	RINGBELL_GENERATE_INTO=$(FRESH) cargo clippy $(GENERATOR) --features generate-header,generate-bindings -- -D warnings
	diff -u include/ringbell.h $(FRESH)/ringbell.h || { echo "run 'make header'"; exit 1; }
	@if [ $(INSTALLED_RDMA_CORE) -gt $(BINDINGS_RDMA_CORE) ]; then \
		echo "rdma-core is newer than $(BINDINGS_RDMA_CORE), so its bindings may add lines to the committed ones"; \
		lacking=$$(diff --minimal --unchanged-line-format= --new-line-format= --old-line-format='%dn: %L' \
			src/verbs/bindings.rs $(FRESH)/bindings.rs); \
		[ $$? -lt 2 ] && [ -z "$$lacking" ] || { echo "$$lacking"; false; }; \
	else \
		diff -u src/verbs/bindings.rs $(FRESH)/bindings.rs; \
	fi || { echo "run 'make bindings', with the headers of rdma-core $(BINDINGS_RDMA_CORE)"; exit 1; }
