// Times posting and polling 64-byte WRITEs, through a QP that is connected to itself.
//
//     post_poll [REQUESTS]
//
// Each figure includes a share of one clock reading a batch. On the sim the rate is the sim's own:
// `ringbell bench` measures the CPU's cost alone, beside libmlx5's.

#define _POSIX_C_SOURCE 200809L
#include "example.h"
#include <string.h>
#include <time.h>

enum { BYTES = 64, MOST = 64 };

struct link {
    ringbell_cq *cq;
    ringbell_sq *sq;
    ringbell_region *source, *target;
    ringbell_remote_region remote;
    ringbell_slice data[MOST];
    ringbell_remote_address places[MOST];
    ringbell_transfer transfers[MOST];
};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

// One call for each request, and one doorbell and one completion for them all.
static void post_each(struct link *link, size_t batch)
{
    for (size_t i = 0; i < batch; i++) {
        uint64_t flags = i + 1 < batch ? RINGBELL_MORE : RINGBELL_SIGNAL;
        TRY(ringbell_write(link->sq, &link->data[i], &link->places[i], i, flags));
    }
}

// The same in one call.
static void post_bulk(struct link *link, size_t batch)
{
    for (size_t done = 0, taken; done < batch; done += taken)
        TRY(ringbell_write_bulk(link->sq, link->source, &link->remote, link->transfers + done,
                                batch - done, done, 0, &taken));
}

static void measure(struct link *link, const char *name, void post(struct link *, size_t),
                    size_t batch, size_t requests)
{
    size_t rounds = (requests + batch - 1) / batch;
    double posting = 0, polling = 0, start = now();
    memset(ringbell_region_data(link->target), 0, MOST * BYTES);
    for (size_t round = 0; round < rounds; round++) {
        double before = now();
        post(link, batch);
        posting += now() - before;

        // Only the poll that finds the completion counts.
        ringbell_brief brief;
        ringbell_completion details;
        do
            before = now();
        while (ringbell_poll_brief(link->cq, &brief, 1, &details) == 0);
        polling += now() - before;
        TRY(brief.result);
    }
    double sent = (double)rounds * batch, elapsed = now() - start;
    if (memcmp(ringbell_region_data(link->source), ringbell_region_data(link->target), batch * BYTES))
        fail(name, "the target does not hold what was written");
    printf("%-5s %5zu %15.1f %15.1f %12.0f\n", name, batch, posting / sent, polling / rounds,
           sent / elapsed * 1e9);
}

int main(int argc, char **argv)
{
    char *end = "";
    long requests = argc > 1 ? strtol(argv[1], &end, 10) : 20000;
    if (argc > 2 || *end || requests < 1)
        fail("usage", "post_poll [REQUESTS], with at least 1 request");

    static struct link link;
    ringbell_device *device;
    ringbell_qp *qp;
    ringbell_address address;
    SET_UP(ringbell_device_open(NULL, &device));
    SET_UP(ringbell_cq_create(device, 256, 0, &link.cq));
    SET_UP(ringbell_qp_create(device, link.cq, NULL, &qp));
    SET_UP(ringbell_qp_address(qp, &address));
    SET_UP(ringbell_qp_connect(qp, &address, NULL));
    SET_UP(ringbell_region_allocate(device, MOST * BYTES, 0, &link.source));
    SET_UP(ringbell_region_allocate(device, MOST * BYTES, RINGBELL_ACCESS_REMOTE_WRITE, &link.target));
    TRY(ringbell_region_remote(link.target, &link.remote));
    link.sq = ringbell_qp_sq(qp);

    for (size_t i = 0, offset = 0; i < MOST; i++, offset += BYTES) {
        memset((char *)ringbell_region_data(link.source) + offset, (int)i + 1, BYTES);
        TRY(ringbell_region_slice(link.source, offset, BYTES, &link.data[i]));
        TRY(ringbell_remote_at(&link.remote, offset, &link.places[i]));
        link.transfers[i] = (ringbell_transfer){.local = offset, .remote = offset, .length = BYTES};
    }

    puts("calls batch post ns/request   poll ns/batch   requests/s");
    measure(&link, "each", post_each, 1, requests);
    measure(&link, "each", post_each, 16, requests);
    measure(&link, "bulk", post_bulk, 16, requests);
    measure(&link, "bulk", post_bulk, MOST, requests);

    ringbell_qp_destroy(qp);
    ringbell_region_release(link.source);
    ringbell_region_release(link.target);
    SET_UP(ringbell_cq_destroy(link.cq));
    ringbell_device_close(device);
    return 0;
}
