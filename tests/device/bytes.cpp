// The header and the core write the same bytes for a request, and refuse the same ones alike.

#include <ringbell.h>
#include <ringbell_device.cuh>

#include <infiniband/mlx5dv.h>
#include <random>

extern "C" {
#include "../c/check.h"
}

using ringbell::u32;
using ringbell::u64;

#define SAME(ours, theirs) static_assert(int(ringbell::ours) == int(RINGBELL_##theirs), #ours)
SAME(ok, OK);
SAME(message_too_long, MESSAGE_TOO_LONG);
SAME(out_of_bounds, OUT_OF_BOUNDS);
SAME(remote_out_of_bounds, REMOTE_OUT_OF_BOUNDS);
SAME(not_writable, NOT_WRITABLE);
SAME(remote_access_denied, REMOTE_ACCESS_DENIED);
SAME(atomic_alignment, ATOMIC_ALIGNMENT);
SAME(atomics_unsupported, ATOMICS_UNSUPPORTED);
SAME(bad_signal, KERNEL_BAD_SIGNAL);
SAME(pending, KERNEL_PENDING);
SAME(failed, KERNEL_FAILED);
SAME(timed_out, KERNEL_TIMED_OUT);
SAME(stopped, KERNEL_STOPPED);
SAME(rights::local_write, ACCESS_LOCAL_WRITE);
SAME(rights::remote_write, ACCESS_REMOTE_WRITE);
SAME(rights::remote_read, ACCESS_REMOTE_READ);
SAME(rights::remote_atomic, ACCESS_REMOTE_ATOMIC);
SAME(rights::relaxed_ordering, ACCESS_RELAXED_ORDERING);
static_assert(sizeof(ringbell::queue) == sizeof(ringbell_kernel_handle), "a queue is a handle");
static_assert(sizeof(ringbell::region) == sizeof(ringbell_kernel_region), "a region is C's");
static_assert(sizeof(ringbell::remote) == sizeof(ringbell_remote_region), "a remote is C's");

enum : u32 { DEPTH = 1024, QP = 0xa1b2c3 };

// One ring for each writer, in plain memory.
struct twins {
    alignas(4096) unsigned char rings[2][DEPTH][64];
    alignas(4096) mlx5_cqe64 completions[2 * DEPTH];
    alignas(512) u64 doorbells[2], state[32];
    u32 records[2], cq_record[2], posted = 0;
    ringbell_region_table *table;
    ringbell_sq *sq;
    ringbell::queue queue = {};

    explicit twins(bool has_atomics) : rings{}, state{}, records{}, cq_record{}
    {
        for (mlx5_cqe64 &entry : completions)
            entry.op_own = MLX5_CQE_INVALID << 4;
        ringbell_completion_ring entries = {};
        entries.size = sizeof entries, entries.buffer = completions, entries.record = cq_record;
        entries.entries = 2 * DEPTH, entries.entry_bytes = 64;
        ringbell_send_ring ring = {};
        ring.size = sizeof ring, ring.buffer = rings[0], ring.record = records, ring.qp_number = QP;
        ring.transport = RINGBELL_RC, ring.blocks = ring.depth = DEPTH, ring.max_slices = 1, ring.max_inline = 28;
        ring.mtu = 4096, ring.atomics = has_atomics ? RINGBELL_ATOMICS_HOST_ORDER : 0;
        ringbell_cq *cq;
        ringbell_doorbell *doorbell;
        size_t size = ringbell_region_table_storage_size(4);
        OK(ringbell_region_table_init(storage(size), size, &table));
        size = ringbell_cq_storage_size(1);
        OK(ringbell_cq_attach(table, &entries, storage(size), size, &cq));
        size = ringbell_doorbell_storage_size();
        OK(ringbell_doorbell_attach(doorbells, 0, storage(size), size, &doorbell));
        size = ringbell_sq_storage_size(DEPTH);
        OK(ringbell_sq_attach(cq, &ring, doorbell, storage(size), size, &sq));

        ringbell::detail::handle &raw = queue.raw;
        raw.ring = u64(rings[1]), raw.record = u64(&records[1]), raw.doorbell = u64(&doorbells[1]);
        raw.state = u64(state), raw.depth = DEPTH, raw.qp_word = htobe32(QP << 8);
        raw.flags = has_atomics ? u32(ringbell::detail::has_atomics) : 0;
    }

    // Past an inline value, a WQE's bytes mean nothing.
    void compare(u32 inline_bytes = 0)
    {
        for (; posted < be32toh(records[0]); posted++) {
            u32 bytes = inline_bytes ? 36 + inline_bytes : 16 * rings[0][posted][7];
            for (u32 at = 0; at < bytes; at++)
                EQUAL(at << 8 | rings[1][posted][at], at << 8 | rings[0][posted][at]);
        }
        EQUAL(records[1], records[0]);
    }
};

template <u32 Bytes> struct value {
    unsigned char bytes[Bytes];
};

static void random_requests(bool has_atomics, u32 *outcomes)
{
    static std::mt19937_64 random;
    twins *both = new twins(has_atomics);
    ringbell::queue q = both->queue;
    size_t size = ringbell_region_storage_size();
    void *place = storage(size);
    auto near = [](u64 edge) { return random() % 2 ? edge - 8 + random() % 12 : random() % 9 * 8; };

    while (both->posted < DEPTH - 4) {
        u64 length = random() % 4 ? 256 : (1ull << 33) + 64, bytes = random() % 4 ? random() % 12 : near(1 << 30);
        u64 own_at = near(length), peer_at = near(length), add = random();
        ringbell_registration made = {sizeof made, nullptr, random() >> 4 << 3, length, u32(random()), 0, u32(random() % 4 != 0),
                                      RINGBELL_REGION_DEVICE_MEMORY};
        ringbell_remote_region remote = {random() >> 4 << 3 | (random() % 8 == 0), length, u32(random()), u32(random() | random()) & 14};
        ringbell_region *region;
        ringbell_kernel_region view;
        OK(ringbell_region_attach(both->table, &made, place, size, &region));
        OK(ringbell_region_for_kernel(region, &view));
        ringbell::region own = ringbell::region(view).at(own_at);
        ringbell::remote peer = ringbell::remote(remote).at(peer_at);

        u32 kind = random() % 6, inline_bytes = 0;
        bytes = kind == 2 ? 8 : bytes;
        ringbell_slice slice;
        ringbell_remote_address address;
        ringbell_result local = kind < 3 ? ringbell_region_slice(region, own_at, bytes, &slice) : RINGBELL_OK;
        ringbell_result early = local ? local : ringbell_remote_at(&remote, peer_at, &address), theirs = early;
        auto write_value = [&](auto data) {
            for (unsigned char &byte : data.bytes)
                byte = random();
            inline_bytes = sizeof data;
            theirs = early ? early : ringbell_write_inline(both->sq, &data, sizeof data, &address, 0, RINGBELL_SIGNAL);
            return q.write_value(data, peer).posted;
        };
        if (!early && kind < 3)
            theirs = kind == 0   ? ringbell_write(both->sq, &slice, &address, 0, RINGBELL_SIGNAL)
                     : kind == 1 ? ringbell_read(both->sq, &slice, &address, 0, RINGBELL_SIGNAL)
                                 : ringbell_fetch_add(both->sq, &slice, &address, add, 0, RINGBELL_SIGNAL);
        ringbell::result ours = kind == 0   ? q.write(own, peer, bytes).posted
                                : kind == 1 ? q.read(own, peer, bytes).posted
                                : kind == 2 ? q.fetch_add(own, peer, add).posted
                                : kind == 3 ? (add % 2 ? write_value(value<1>()) : write_value(value<28>()))
                                : kind == 4 ? write_value(value<12>())
                                            : write_value(value<13>());
        // Of several faults, each may name another. The core meets those of slices and addresses first.
        bool is_one_fault = !early && (kind != 2 || (has_atomics && made.access));
        EQUAL(is_one_fault ? u32(ours) : ours != 0, is_one_fault ? u32(theirs) : theirs != 0);
        outcomes[ours]++;
        both->compare(inline_bytes);
        ringbell_region_release(region);
    }
    delete both;
}

CASE(random_requests_have_the_cores_bytes_and_refusals)
{
    u32 outcomes[200] = {};
    for (int round = 0; round < 8; round++)
        random_requests(round > 0, outcomes);
    for (u32 refusal : {103, 104, 105, 106, 107, 109, 110})
        EQUAL(outcomes[refusal] ? refusal : 0, refusal);
}

CASE(a_signal_is_the_cores_write_and_then_its_atomic)
{
    twins *both = new twins(true);
    ringbell_registration made = {sizeof made, nullptr, 0x1122334455667700, 64, 0x99aabbcc, 0, 1, RINGBELL_REGION_DEVICE_MEMORY};
    ringbell_remote_region remote = {0x7766554433221100, 64, 0xccbbaa99, 14};
    size_t size = ringbell_region_storage_size();
    ringbell_region *region;
    ringbell_kernel_region view;
    ringbell_slice data, sink;
    ringbell_remote_address to, signal;
    OK(ringbell_region_attach(both->table, &made, storage(size), size, &region));
    OK(ringbell_region_for_kernel(region, &view));
    OK(ringbell_region_slice(region, 0, 24, &data));
    OK(ringbell_region_slice(region, 56, 8, &sink));
    OK(ringbell_remote_at(&remote, 0, &to));
    OK(ringbell_remote_at(&remote, 32, &signal));
    OK(ringbell_write(both->sq, &data, &to, 0, RINGBELL_SIGNAL));
    OK(ringbell_fetch_add(both->sq, &sink, &signal, 0x0102030405060708, 0, RINGBELL_SIGNAL));

    ringbell::queue q = both->queue;
    ringbell::remote peer = remote;
    q.raw.sink_address = made.address + 56, q.raw.sink_key = made.local_key;
    EQUAL(q.write_signal(view, peer, 24, peer.at(33)).posted, ringbell::atomic_alignment);
    EQUAL(q.write_signal(view, peer, 65, peer.at(32)).posted, ringbell::out_of_bounds);
    EQUAL(q.write_signal(view, peer.at(~0ull).at(1), 0, peer.at(32)).posted, ringbell::remote_out_of_bounds);
    EQUAL(q.write_signal(view, peer, 24, peer.at(32), 0x0102030405060708).posted, ringbell::ok);
    both->compare();
    EQUAL(both->posted, 2);
    delete both;
}
