# The C library: building it, installing it, and holding its ABI.

.PHONY: library freestanding command install uninstall abi-baseline test-abi

TESTS += test-abi

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
COMMAND ?= $(TARGET_DIR)/release/ringbell

C_DIR := $(abspath $(TARGET_DIR))/c
LIBRARY_DIR := $(C_DIR)/lib
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

all: library

# libringbell.so.0, libringbell.a and libringbell_run.so, in LIBRARY_DIR.
library:
	scripts/build-library.sh hosted $(TARGET_DIR)/preload $(LIBRARY_DIR)
	scripts/build-preload.sh $(TARGET_DIR)/preload $(LIBRARY_DIR)

# A libringbell.a of the datapath alone, which needs no libc.
freestanding:
	scripts/build-library.sh freestanding $(TARGET_DIR)/preload $(C_DIR)/freestanding

command:
	cargo build --release --package ringbell-cli

FILL = sed -e 's|@VERSION@|$(VERSION)|' -e 's|@PREFIX@|$(PREFIX)|' \
	-e 's|@LIBDIR@|$(patsubst $(PREFIX)/%,$${prefix}/%,$(LIBDIR))|' \
	-e 's|@INCLUDEDIR@|$(patsubst $(PREFIX)/%,$${prefix}/%,$(INCLUDEDIR))|' \
	-e "s|@INCLUDE_FROM_LIB@|$$(realpath -sm --relative-to='$(LIBDIR)' '$(INCLUDEDIR)')|"
DESCRIPTIONS := pkgconfig/ringbell.pc $(addprefix cmake/ringbell/ringbell-config,.cmake -version.cmake)

# Under sudo there is seldom a cargo, and then this installs what `make` has built.
install: $(if $(shell command -v cargo),library $(if $(filter file,$(origin COMMAND)),command))
	install -D -m 755 '$(COMMAND)' '$(DESTDIR)$(BINDIR)/ringbell'
	install -D -m 644 -t '$(DESTDIR)$(INCLUDEDIR)' include/*.h include/*.cuh
	install -D -m 644 -t '$(DESTDIR)$(LIBDIR)' $(LIBRARY_DIR)/libringbell.a
	install -m 755 $(LIBRARY_DIR)/libringbell.so.0 '$(DESTDIR)$(LIBDIR)/libringbell.so.$(VERSION)'
	install -m 755 $(LIBRARY_DIR)/libringbell_run.so '$(DESTDIR)$(LIBDIR)'
	ln -sf libringbell.so.$(VERSION) '$(DESTDIR)$(LIBDIR)/libringbell.so.0'
	ln -sf libringbell.so.0 '$(DESTDIR)$(LIBDIR)/libringbell.so'
	umask 022 && '$(COMMAND)' manuals '$(DESTDIR)$(DATADIR)' include/ringbell.h include/ringbell_verbs.h
	for file in $(DESCRIPTIONS); do \
		$(FILL) packaging/$${file##*/}.in | install -D -m 644 /dev/stdin '$(DESTDIR)$(LIBDIR)'/$$file || exit; \
	done

uninstall:
	rm -f '$(DESTDIR)$(BINDIR)/ringbell' $(patsubst include/%,'$(DESTDIR)$(INCLUDEDIR)'/%,$(wildcard include/*.h include/*.cuh)) \
		$(addprefix '$(DESTDIR)$(LIBDIR)'/,$(DESCRIPTIONS) libringbell_run.so $(addprefix libringbell.,a so so.0 so.$(VERSION)))
	rm -f $(addprefix '$(DESTDIR)$(DATADIR)'/,man/man1/ringbell.1 man/man1/ringbell-*.1 man/man3/ringbell[._]*3 \
		bash-completion/completions/ringbell zsh/site-functions/_ringbell fish/vendor_completions.d/ringbell.fish)

# Records additions. With BREAK=yes it accepts changes and removals too: see docs/abi.md.
abi-baseline: header library
	scripts/abi.sh $(if $(filter yes,$(BREAK)),replace,add) $(LIBRARY_DIR)/libringbell.so.0

test-abi: library
	scripts/abi.sh check $(LIBRARY_DIR)/libringbell.so.0
