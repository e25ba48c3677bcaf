// What the examples share: stopping at the first error, and waiting for one completion.
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <ringbell.h>
#include <stdio.h>
#include <stdlib.h>

static inline void fail(const char *what, const char *why)
{
    fprintf(stderr, "%s: %s\n", what, why);
    exit(EXIT_FAILURE);
}

// For a set-up call, whose full cause is in ringbell_last_error.
#define SET_UP(call) ((call) == RINGBELL_OK ? (void)0 : fail(#call, ringbell_last_error()))

// For a call that slices or posts, and for a completion's result.
#define TRY(call) require_ok(#call, call)

static inline void require_ok(const char *what, ringbell_result result)
{
    if (result != RINGBELL_OK)
        fail(what, ringbell_strerror(result));
}

static inline ringbell_completion next_completion(ringbell_cq *cq)
{
    ringbell_completion completion;
    int count;
    while ((count = ringbell_poll(cq, &completion, 1)) == 0) {}
    if (count < 0)
        fail("ringbell_poll", ringbell_strerror(-count));
    TRY(completion.result);
    return completion;
}

#endif
