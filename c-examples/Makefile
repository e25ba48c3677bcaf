# Builds the examples against an installed ringbell, into OUT.

OUT ?= .
CFLAGS ?= -O2 -g
PKG_CONFIG ?= pkg-config

PROGRAMS := first_write key_value_client pingpong post_poll both_ways_verbs both_ways_ringbell rdma_cm
COMPILE = $(CC) -std=c99 -Wall -Wextra -pedantic $(CFLAGS) $(LDFLAGS) -o $@ $< \
	$$($(PKG_CONFIG) --cflags --libs ringbell)

.PHONY: all clean
all: $(addprefix $(OUT)/,$(PROGRAMS))

$(OUT)/%: %.c example.h tcp.h
	$(COMPILE)

# rdma-core's headers are not plain C99.
$(OUT)/both_ways_verbs: both_ways.c
	$(CC) -Wall -Wextra $(CFLAGS) $(LDFLAGS) -o $@ $< $$($(PKG_CONFIG) --cflags --libs libibverbs)

$(OUT)/both_ways_ringbell: both_ways.c
	$(CC) -Wall -Wextra $(CFLAGS) $(LDFLAGS) -o $@ $< -DUSE_RINGBELL \
		$$($(PKG_CONFIG) --cflags --libs ringbell libibverbs)

clean:
	rm -f $(addprefix $(OUT)/,$(PROGRAMS))
