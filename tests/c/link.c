#include "link.h"
#include <sched.h>
#include <time.h>

static ringbell_device *opened;

static void close_device(void)
{
    ringbell_device_close(opened);
}

ringbell_device *device(void)
{
    if (!opened) {
        OK(ringbell_device_open(NULL, &opened));
        atexit(close_device);
    }
    return opened;
}

bool is_ethernet(void)
{
    ringbell_device_info info = {.size = sizeof info};
    OK(ringbell_device_query(device(), &info));
    return info.ethernet;
}

struct end open_end(ringbell_qp_options options, uint32_t cq_flags)
{
    static uint32_t noise = 1;
    struct end end;
    options.size = sizeof options;
    OK(ringbell_cq_create(device(), 512, cq_flags, &end.cq));
    OK(ringbell_qp_create(device(), end.cq, &options, &end.qp));
    OK(ringbell_qp_address(end.qp, &end.address));
    OK(ringbell_region_allocate(device(), REGION_BYTES, ALL_RIGHTS, &end.region));
    OK(ringbell_region_remote(end.region, &end.remote));
    end.sq = ringbell_qp_sq(end.qp);
    end.rq = ringbell_qp_rq(end.qp);
    end.memory = ringbell_region_data(end.region);
    for (size_t i = 0; i < REGION_BYTES; i++)
        end.memory[i] = (noise = noise * 1664525 + 1013904223) >> 24;
    return end;
}

void connect_ends(struct end *near, struct end *far)
{
    OK(ringbell_qp_connect(near->qp, &far->address, NULL));
    OK(ringbell_qp_connect(far->qp, &near->address, NULL));
}

void open_link(struct end *near, struct end *far, ringbell_qp_options options)
{
    *near = open_end(options, 0);
    *far = open_end(options, 0);
    if (options.transport != RINGBELL_UD)
        connect_ends(near, far);
}

void close_end(struct end *end)
{
    ringbell_qp_destroy(end->qp);
    ringbell_region_release(end->region);
    OK(ringbell_cq_destroy(end->cq));
}

ringbell_completion next_outcome(ringbell_cq *cq)
{
    ringbell_completion found;
    for (time_t deadline = time(NULL) + 120; ringbell_poll(cq, &found, 1) != 1; sched_yield())
        CHECK(time(NULL) < deadline);
    return found;
}

ringbell_completion succeeds(ringbell_cq *cq, uint64_t id, uint32_t operation)
{
    ringbell_completion found = next_outcome(cq);
    OK(found.result);
    EQUAL(found.id, id);
    EQUAL(found.operation, operation);
    return found;
}
