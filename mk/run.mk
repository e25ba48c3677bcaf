# Longer tests of `ringbell run` and the header swap.

.PHONY: test-run-threads

SCALE ?= 50

# The threaded cases of `make test`, SCALE times as long. They prove most on a machine with idle cores.
test-run-threads:
	RINGBELL_TEST_SCALE=$(SCALE) cargo test --workspace --features ringbell/verbs --test sim -- \
		--test-threads 1 conformance::threads_
