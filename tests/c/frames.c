// Frame queues and clocks on the device.

#include "link.h"
#include <sched.h>
#include <time.h>

// A device's clock may be this many seconds from the host's.
enum { SKEW = 5 };

static uint64_t time_of(const ringbell_clock *clock, uint64_t timestamp, time_t began)
{
    uint64_t nanoseconds;
    OK(ringbell_clock_nanoseconds(clock, timestamp, &nanoseconds));
    time_t second = nanoseconds / 1000000000;
    CHECK(second >= began - SKEW && second <= time(NULL) + SKEW);
    return nanoseconds;
}

CASE(a_cq_clock_gives_the_time_of_each_completion)
{
    struct end plain = open_end((ringbell_qp_options){0}, 0);
    struct end timed = open_end((ringbell_qp_options){0}, RINGBELL_CQ_TIMESTAMPS);
    connect_ends(&plain, &timed);
    ringbell_clock clock;
    GIVES(NULL_POINTER, ringbell_cq_clock(NULL, &clock));
    GIVES(NULL_POINTER, ringbell_cq_clock(timed.cq, NULL));
    GIVES(MISMATCH, ringbell_cq_clock(plain.cq, &clock));
    BECAUSE("no timestamps");

    ringbell_remote_address to = place_in(&plain.remote, 0);
    uint64_t stamps[2];
    time_t began = time(NULL);
    for (int nth = 0; nth < 2; nth++) {
        OK(ringbell_write_inline(timed.sq, "x", 1, &to, nth, RINGBELL_SIGNAL));
        stamps[nth] = succeeds(timed.cq, nth, RINGBELL_OP_WRITE).timestamp;
        nanosleep(&(struct timespec){0, 20000000}, NULL);
    }
    OK(ringbell_cq_clock(timed.cq, &clock));
    CHECK(time_of(&clock, stamps[1], began) > time_of(&clock, stamps[0], began) + 10000000);

    struct mlx5dv_context offers = {0};
    EQUAL(mlx5dv_query_device(ringbell_cq_verbs(timed.cq)->context, &offers), 0);
    EQUAL(clock.mask == 0, (offers.flags & MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS) != 0);
    close_end(&plain);
    close_end(&timed);
}

enum { BUFFERS = 4, FRAME = 80 };

struct capture {
    ringbell_region *region;
    ringbell_frame_queue *queue;
};

static void takes(struct capture *capture, const uint8_t *sent, time_t began)
{
    ringbell_frame frame = {0};
    for (; !frame.length; sched_yield()) {
        OK(ringbell_frame_poll(capture->queue, &frame));
        CHECK(time(NULL) < began + 120);
    }
    EQUAL(frame.length, FRAME);
    EQUAL(frame.flags, 0);
    CHECK(!memcmp((uint8_t *)ringbell_region_data(capture->region) + frame.offset, sent, FRAME));
    ringbell_clock clock;
    OK(ringbell_frame_queue_clock(capture->queue, &clock));
    time_of(&clock, frame.timestamp, began);
    OK(ringbell_frame_release(capture->queue, &frame));
}

CASE(a_frame_queue_gets_all_frames_or_those_for_its_address)
{
    // Locally administered addresses, and the type that IEEE 802 keeps for experiments.
    static const uint8_t ours[] = {2, 0x72, 0x62, 0, 0, 1, 2, 0x72, 0x62, 0, 0, 2, 0x88, 0xb5};
    struct capture all, steered;
    ringbell_frame_options options = SIZED(ringbell_frame_options, .buffers = BUFFERS);
    OK(ringbell_region_allocate(device(), BUFFERS * 2048, RINGBELL_ACCESS_LOCAL_WRITE, &all.region));
    if (!is_ethernet()) {
        GIVES(UNSUPPORTED, ringbell_frame_queue_create(device(), all.region, &options, &all.queue));
        BECAUSE("InfiniBand port");
        ringbell_region_release(all.region);
        return;
    }
    GIVES(BAD_GEOMETRY, ringbell_frame_queue_create(device(), all.region, NULL, &all.queue));
    BECAUSE("hold a buffer for each entry");
    OK(ringbell_frame_queue_create(device(), all.region, &options, &all.queue));
    options.destination = ours, options.strides = 512, options.stride_bytes = 64;
    OK(ringbell_region_allocate(device(), BUFFERS * 512 * 64, RINGBELL_ACCESS_LOCAL_WRITE, &steered.region));
    OK(ringbell_frame_queue_create(device(), steered.region, &options, &steered.queue));

    // Every other frame is for an address that differs from ours in one byte, each in turn.
    struct end end = open_end((ringbell_qp_options){.transport = RINGBELL_ETHERNET}, 0);
    ringbell_slice rest = slice_of(end.region, RINGBELL_FRAME_HEADER, FRAME - RINGBELL_FRAME_HEADER);
    time_t began = time(NULL);
    for (int nth = 0; nth < 12; nth++) {
        memcpy(end.memory, ours, sizeof ours);
        end.memory[nth / 2] ^= nth % 2 ? 0 : 0x10;
        end.memory[FRAME - 1] = nth;
        OK(ringbell_send_frame(end.sq, end.memory, &rest, nth, RINGBELL_SIGNAL));
        OK(next_outcome(end.cq).result);
        takes(&all, end.memory, began);
        if (nth % 2)
            takes(&steered, end.memory, began);
    }

    // An IPv4 header, and the length of a UDP one. The NIC fills in both checksums.
    static const uint8_t packet[] = {8, 0, 0x45, 0, 0, FRAME - 14, 0, 0, 0, 0, 64, 17, 0, 0, 192, 0, 2, 1,
                                     192, 0, 2, 2, 0, 9, 0, 9, 0, FRAME - 34, 0, 0};
    memcpy(end.memory + 12, packet, sizeof packet);
    OK(ringbell_send_frame(end.sq, end.memory, &rest, 0, RINGBELL_SIGNAL | RINGBELL_CHECKSUMS));
    OK(next_outcome(end.cq).result);
    ringbell_frame frame = {0};
    while (!frame.length && time(NULL) < began + 120)
        OK(ringbell_frame_poll(steered.queue, &frame));
    EQUAL(frame.flags, RINGBELL_FRAME_CHECKSUMS_OK);

    close_end(&end);
    OK(ringbell_frame_queue_destroy(all.queue));
    OK(ringbell_frame_queue_destroy(steered.queue));
    ringbell_region_release(all.region);
    ringbell_region_release(steered.region);
}

CASE(frame_queue_calls_refuse_null_and_reserved_fields)
{
    ringbell_region *region;
    ringbell_frame_queue *queue;
    OK(ringbell_region_allocate(device(), 64, RINGBELL_ACCESS_LOCAL_WRITE, &region));
    GIVES(NULL_POINTER, ringbell_frame_queue_create(NULL, region, NULL, &queue));
    GIVES(NULL_POINTER, ringbell_frame_queue_create(device(), NULL, NULL, &queue));
    GIVES(NULL_POINTER, ringbell_frame_queue_create(device(), region, NULL, NULL));
    ringbell_frame_options later = SIZED(ringbell_frame_options, .reserved = 1);
    GIVES(BAD_ARGUMENT, ringbell_frame_queue_create(device(), region, &later, &queue));
    GIVES(NULL_POINTER, ringbell_frame_queue_clock(NULL, &(ringbell_clock){0}));
    OK(ringbell_frame_queue_destroy(NULL));
    ringbell_region_release(region);
}
