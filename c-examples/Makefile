# Builds the examples against an installed ringbell, into OUT.

OUT ?= .
CFLAGS ?= -O2 -g
PKG_CONFIG ?= pkg-config

PROGRAMS := first_write pingpong post_poll
COMPILE = $(CC) -std=c99 -Wall -Wextra -pedantic $(CFLAGS) $(LDFLAGS) -o $@ $< \
	$$($(PKG_CONFIG) --cflags --libs ringbell)

.PHONY: all clean
all: $(addprefix $(OUT)/,$(PROGRAMS))

$(OUT)/%: %.c example.h
	$(COMPILE)

clean:
	rm -f $(addprefix $(OUT)/,$(PROGRAMS))
