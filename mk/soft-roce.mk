# Checks on a real Linux RDMA stack, in an emulated guest: see docs/testing.md.

.PHONY: test-soft-roce test-soft-roce-short soft-roce-tests

# The guest runs this machine's programs, and the script knows only Debian's kernel for x86-64.
ifeq ($(shell uname -m; . /etc/os-release; echo $$ID),x86_64 debian)
TESTS += test-soft-roce-short
else
TESTS += soft-roce-absent
.PHONY: soft-roce-absent
soft-roce-absent:
	@echo "NOT RUN, since it needs Debian on x86-64: make test-soft-roce-short" >&2
endif

SOFT_DIR = $(abspath $(TARGET_DIR))/soft-roce-programs
SOFT_DRIVERS ?= rxe siw
IN_GUEST = tests/soft-roce/checks.sh $(abspath $(TARGET_DIR))/debug $(SOFT_DIR)

soft-roce-tests:
	mkdir -p $(SOFT_DIR)
	cargo test --workspace --features ringbell/verbs --test device --no-run --message-format json >$(SOFT_DIR)/built
	ln -sf "$$(sed -n 's/.*"executable":"\([^"]*\/device-[^"]*\)".*/\1/p' $(SOFT_DIR)/built)" $(SOFT_DIR)/device-tests

test-soft-roce-short: soft-roce-tests
	scripts/soft-roce.sh $(IN_GUEST) short

# SOFT_DRIVERS=siw chooses one driver, and PARTS='commands c' some parts of checks.sh.
test-soft-roce: deps soft-roce-tests test-prefix
	$(INSTALLED) $(MAKE) --silent -C c-examples OUT=$(SOFT_DIR)
	$(CC) -std=gnu11 -O2 tests/c/*.c -pthread -o $(SOFT_DIR)/cases \
		$$($(INSTALLED) pkg-config --cflags --libs ringbell libmlx5 libibverbs)
	failed=; for driver in $(SOFT_DRIVERS); do \
		scripts/soft-roce.sh --driver $$driver --timeout 3000 \
			env LD_LIBRARY_PATH=$(TEST_PREFIX)/lib $(IN_GUEST) $(PARTS) || failed="$$failed $$driver"; \
	done; [ -z "$$failed" ] || { echo "failed on:$$failed"; false; }
