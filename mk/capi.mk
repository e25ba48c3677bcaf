# The C library.

.PHONY: library

LIBRARY_DIR := $(TARGET_DIR)/c/lib

# libringbell.so.0 and libringbell.a, in LIBRARY_DIR.
library:
	scripts/build-library.sh hosted $(TARGET_DIR)/preload $(LIBRARY_DIR)
