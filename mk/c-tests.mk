# Tests of the C library, each against an installed copy.

.PHONY: test-prefix test-c test-c-examples test-c-samples test-header test-install test-freestanding test-cargo-packages

TESTS += test-c test-c-examples test-c-samples test-header test-install test-freestanding

TEST_PREFIX = $(C_DIR)/prefix
INSTALL_DEBUG = $(MAKE) --silent install COMMAND=$(TARGET_DIR)/debug/ringbell
INSTALLED = PATH="$(TEST_PREFIX)/bin:$$PATH" LD_LIBRARY_PATH=$(TEST_PREFIX)/lib \
	PKG_CONFIG_PATH=$(TEST_PREFIX)/lib/pkgconfig
C_ON_SIM = $(INSTALLED) timeout 600 ringbell sim --fabric c-$$$$

# Without the examples the dependencies would get other features, and be built again.
test-prefix: library
	cargo build --workspace --features ringbell/verbs --bins --examples
	$(INSTALL_DEBUG) PREFIX=$(TEST_PREFIX)

# CASE=word runs the cases that have that word in their names. Valgrind sees into the library,
# which AddressSanitizer would not.
BUILD_CASES = $(CC) -std=gnu11 -g -Wall -Wextra -Werror tests/c/*.c -pthread \
	$$($(INSTALLED) pkg-config --cflags --libs ringbell libmlx5 libibverbs)
test-c: test-prefix
	$(BUILD_CASES) -DRINGBELL_NO_INLINE -o $(C_DIR)/exported-cases
	$(C_ON_SIM) -- $(C_DIR)/exported-cases $(CASE)
	$(BUILD_CASES) -O2 -o $(C_DIR)/cases
	$(C_ON_SIM) --profile roce,no-real-time -- $(C_DIR)/cases $(CASE)
	$(C_ON_SIM) --profile two-devices -- $(C_DIR)/cases nics
	$(C_ON_SIM) -- valgrind --quiet --fair-sched=yes --error-exitcode=1 --leak-check=full \
		--show-leak-kinds=definite --errors-for-leak-kinds=definite --suppressions=tests/c/valgrind.supp \
		$(C_DIR)/cases $(CASE)

test-c-examples: test-prefix test-examples
	$(INSTALLED) tests/packaging/examples.sh $(C_DIR)/examples $(TARGET_DIR)/debug/examples

test-c-samples: test-prefix
	$(INSTALLED) tests/packaging/samples.sh $(C_DIR)/samples

test-header:
	tests/packaging/header.sh $(C_DIR)/header

test-install: test-prefix
	$(INSTALLED) tests/packaging/install.sh $(C_DIR)/install $(INSTALL_DEBUG)

test-freestanding: freestanding
	tests/packaging/freestanding.sh $(C_DIR)/freestanding

# Not in `make test`, because it builds everything again. It tests the last commit.
test-cargo-packages:
	tests/packaging/cargo.sh
