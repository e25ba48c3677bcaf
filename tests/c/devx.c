// Queues as DevX programs make them: each ring, record and doorbell page in a mapping of its own.

#include "rings.h"
#include <sys/mman.h>

enum { PAGE = 65536, STRIDES = 8, STRIDE = 64, BUFFERS = 4 };

// `bytes` that end where a page that faults begins.
static void *guarded(size_t bytes)
{
    uint8_t *start = mmap(NULL, 3 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED && !mprotect(start + PAGE, PAGE, PROT_READ | PROT_WRITE));
    return start + 2 * PAGE - bytes;
}

static struct mlx5_cqe64 *entries;
static uint32_t produced;

static ringbell_completion_ring new_completion_ring(void)
{
    entries = guarded(ENTRIES * sizeof *entries), produced = 0;
    for (int i = 0; i < ENTRIES; i++)
        entries[i].op_own = 0xf1;
    return SIZED(ringbell_completion_ring, .buffer = entries, .record = guarded(8), .entries = ENTRIES, .entry_bytes = 64);
}

static struct mlx5_cqe64 *produce(uint8_t opcode, uint32_t qp, uint16_t counter, uint32_t count)
{
    struct mlx5_cqe64 *entry = &entries[produced % ENTRIES];
    *entry = (struct mlx5_cqe64){.sop_drop_qpn = htobe32(qp), .wqe_counter = htobe16(counter),
                                 .byte_cnt = htobe32(count), .op_own = opcode << 4 | (produced / ENTRIES & 1)};
    produced++;
    return entry;
}

CASE(rings_in_separate_mappings_wrap_within_them)
{
    describe_rings(RINGBELL_RC);
    ringbell_completion_ring completions = new_completion_ring();
    uint8_t *page = guarded(4096);
    size_t size = ringbell_cq_storage_size(1);
    OK(ringbell_cq_attach(rings.table, &completions, storage(size), size, &rings.cq));
    size = ringbell_doorbell_storage_size();
    OK(ringbell_doorbell_attach(page + 0x800, 256, storage(size), size, &rings.doorbell));
    rings.send_ring.buffer = guarded(sizeof nic.sends), rings.send_ring.record = guarded(4);
    rings.receive_ring.buffer = guarded(sizeof nic.receives), rings.receive_ring.record = guarded(4);
    attach_qp();

    for (uint32_t nth = 0; nth < 100; nth++) {
        OK(ringbell_receive(rings.rq, &rings.word, 1, nth));
        OK(ringbell_write_inline(rings.sq, nic.memory, MAX_INLINE, &rings.to, nth, RINGBELL_SIGNAL));
        EQUAL(be32toh(*rings.send_ring.record), 2 * nth + 2);
        EQUAL(be32toh(*rings.receive_ring.record), nth + 1);
        CHECK(!memcmp(page + 0x800 + nth % 2 * 256, (uint8_t *)rings.send_ring.buffer + 2 * nth % BLOCKS * 64, 128));
        for (int i = 0; i < 2; i++) {
            i ? produce(MLX5_CQE_RESP_SEND, QP, nth, 8) : produce(MLX5_CQE_REQ, QP, 2 * nth, 0);
            ringbell_completion done = poll_one();
            CHECK(done.result == RINGBELL_OK && done.id == nth);
        }
        EQUAL(be32toh(*completions.record), produced);
    }
}

// Its region is device memory, at an address that the CPU cannot touch.
static ringbell_frame_queue *frame_queue(uint32_t strides, ringbell_frame_ring *ring)
{
    describe_rings(RINGBELL_ETHERNET);
    ringbell_registration memory = SIZED(ringbell_registration, .address = 0x1000, .length = BUFFERS * strides * STRIDE,
                                         .local_key = 5, .access = 1, .flags = RINGBELL_REGION_DEVICE_MEMORY);
    ringbell_region *region;
    size_t size = ringbell_region_storage_size();
    OK(ringbell_region_attach(rings.table, &memory, storage(size), size, &region));
    ringbell_completion_ring completions = new_completion_ring();
    *ring = SIZED(ringbell_frame_ring, .buffer = guarded(BUFFERS * 32), .record = guarded(4), .entries = BUFFERS,
                  .entry_bytes = 32, .strides = strides, .stride_bytes = STRIDE + 1);
    ringbell_frame_queue *queue;
    size = ringbell_frame_queue_storage_size(BUFFERS);
    GIVES(BAD_GEOMETRY, ringbell_frame_queue_attach(ring, &completions, region, storage(size), size, &queue));
    ring->stride_bytes = STRIDE;
    OK(ringbell_frame_queue_attach(ring, &completions, region, storage(size), size, &queue));
    struct mlx5_wqe_data_seg *last = (struct mlx5_wqe_data_seg *)ring->buffer + 2 * (BUFFERS - 1) + (strides > 1);
    EQUAL(be64toh(last->addr), 0x1000 + (BUFFERS - 1) * strides * STRIDE);
    EQUAL(be32toh(last->byte_count), strides * STRIDE);
    EQUAL(be32toh(*ring->record), BUFFERS);
    return queue;
}

static ringbell_frame arrives(ringbell_frame_queue *queue, uint64_t offset, uint32_t length)
{
    ringbell_frame frame;
    OK(ringbell_frame_poll(queue, &frame));
    EQUAL(frame.offset, offset);
    EQUAL(frame.length, length);
    return frame;
}

CASE(a_striding_buffer_returns_only_when_full_and_released)
{
    ringbell_frame_ring ring;
    ringbell_frame_queue *queue = frame_queue(STRIDES, &ring);
    produce(MLX5_CQE_RESP_SEND, 0, 0, 2 << 16 | 100);
    produce(MLX5_CQE_RESP_SEND, 0, 2, 4 << 16 | 250);
    produce(MLX5_CQE_RESP_SEND, 0, 6, 1u << 31 | 2 << 16);
    produce(MLX5_CQE_RESP_SEND, 0, 0, 8 << 16 | 500);
    produce(MLX5_CQE_RESP_SEND, 0, 0, 1 << 16 | 60);
    ringbell_frame frames[4];
    frames[0] = arrives(queue, 0, 100), frames[1] = arrives(queue, 128, 250);
    frames[2] = arrives(queue, 512, 500), frames[3] = arrives(queue, 1024, 60);
    arrives(queue, 0, 0);

    for (int nth = 3; nth >= 0; nth--) {
        EQUAL(be32toh(*ring.record), BUFFERS);
        OK(ringbell_frame_release(queue, &frames[nth]));
        GIVES(FRAME_NOT_HELD, ringbell_frame_release(queue, &frames[nth]));
    }
    EQUAL(be32toh(*ring.record), BUFFERS + 2);
    produce(MLX5_CQE_RESP_SEND, 0, 1, 1u << 31 | 7 << 16);
    arrives(queue, 0, 0);
    EQUAL(be32toh(*ring.record), BUFFERS + 3);

    produce(MLX5_CQE_RESP_SEND, 0, 0, 9 << 16 | 60);
    GIVES(BAD_ENTRY_NOT_OUTSTANDING, ringbell_frame_poll(queue, frames));
    produce(MLX5_CQE_RESP_SEND, 0, 0, 1 << 16 | 65);
    GIVES(BAD_ENTRY_PAYLOAD_TOO_LONG, ringbell_frame_poll(queue, frames));
    produce(MLX5_CQE_RESP_SEND, 0, 0, 0)->op_own |= 3 << 2;
    GIVES(BAD_ENTRY_COMPRESSED, ringbell_frame_poll(queue, frames));
}

CASE(a_plain_frame_queue_runs_past_its_counter_and_reports_failures)
{
    ringbell_frame_ring ring;
    ringbell_frame_queue *queue = frame_queue(1, &ring);
    GIVES(MISMATCH, ringbell_frame_queue_clock(queue, &(ringbell_clock){0}));
    GIVES(MISMATCH, ringbell_frame_queue_destroy(queue));
    ringbell_frame frame;
    for (uint32_t nth = 0; nth < 70000; nth++) {
        produce(MLX5_CQE_RESP_SEND, 0, nth, 60);
        frame = arrives(queue, nth % BUFFERS * STRIDE, 60);
        OK(ringbell_frame_release(queue, &frame));
        EQUAL(be32toh(*ring.record), (nth + 1 + BUFFERS) & 0xffff);
    }
    ((struct mlx5_err_cqe *)produce(MLX5_CQE_RESP_ERR, 0, 0, 0))->syndrome = MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    GIVES(FAILED_LOCAL_LENGTH, ringbell_frame_poll(queue, &frame));
}
