// A GPU at its laziest, before a NIC at its strictest. The sim follows doorbell records and sees each
// store at once, so by itself it would miss a lost doorbell or fence.
#ifndef STRICT_H
#define STRICT_H

#include "emulate.h"
#include "rig.h"
#include <endian.h>

struct strict : with_warps {
    typedef ringbell::detail::segment segment;

    // The queue's true addresses. Kernels get `record` in the place of its record.
    static inline ringbell::detail::handle real;
    static inline u32 record;
    // How many WQEs doorbells have announced, and how many doorbells that took.
    static inline u64 rung, doorbells;
    // The NIC hears nothing until `release`.
    static inline bool is_held;

    // This thread's stores that no fence has pushed out yet.
    static inline thread_local u32 late_record;
    static inline thread_local bool has_late_record;
    static inline thread_local u64 late_doorbell;
    // The last thing that the thread did was to meet its warp, whose stores its fence then covers.
    static inline thread_local bool has_met_warp;

    static ringbell::basic_queue<strict> take(const loop &it)
    {
        ringbell::basic_queue<strict> queue;
        real = queue.raw = it.queue.raw;
        CHECK(real.doorbell);
        queue.raw.record = u64(&record);
        record = rung = doorbells = is_held = 0;
        return queue;
    }

    static void release()
    {
        is_held = false;
        native::store_word(real.record, htobe32(rung & 0xffff));
    }

    static u64 share(u64 value, u32 from)
    {
        has_met_warp = true;
        return with_warps::share(value, from);
    }

    // Often lets another thread reserve next, so that this one does not ring.
    static u64 fetch_add(u64 at, u64 count)
    {
        u64 start = native::fetch_add(at, count);
        if (start % 64 < 4)
            pause();
        return start;
    }

    static void store_segment(u64 at, segment value)
    {
        has_met_warp = false;
        own_warp->stores[lane()].emplace_back(at, value);
    }

    static void store_word(u64 at, u32 value)
    {
        if (at != u64(&record))
            return native::store_word(at, value);
        // The NIC may read the record, and then the WQEs, with no doorbell.
        CHECK(own_warp->stores[lane()].empty());
        late_record = value, has_late_record = true;
    }

    static void store_doorbell(u64 at, u64 value)
    {
        EQUAL(at, real.doorbell);
        CHECK(!has_late_record && !late_doorbell);
        late_doorbell = value;
    }

    static void release_system()
    {
        for (u32 nth = 0; nth < lanes; nth++)
            if (nth == lane() || has_met_warp) {
                for (auto &store : own_warp->stores[nth])
                    native::store_segment(store.first, store.second);
                own_warp->stores[nth].clear();
            }
        if (std::exchange(has_late_record, false))
            record = late_record;
    }

    static void acquire_release_system() { release_system(); }

    static void release_gpu()
    {
        if (late_doorbell)
            hear(std::exchange(late_doorbell, 0));
    }

    // This stands for the order through the NIC, which ThreadSanitizer cannot see.
    static u32 acquire_cqe(u64 at)
    {
        u32 tail = native::acquire_cqe(at);
        (void)__atomic_load_n(&rung, __ATOMIC_ACQUIRE);
        return tail;
    }

    static void hear(u64 doorbell)
    {
        u32 next = be32toh(record), fresh = u32(next - rung) & 0xffff;
        CHECK(next <= 0xffff && fresh > 0 && fresh <= real.depth);
        EQUAL(doorbell, u64(real.qp_word) << 32 | htobe32(next << 8));
        for (u64 nth = rung; nth < rung + fresh; nth++) {
            const u32 *control = reinterpret_cast<u32 *>(real.ring + nth % real.depth * 64);
            EQUAL(be32toh(control[0]) >> 8, nth & 0xffff);
            EQUAL(control[1] & 0xffffff, real.qp_word);
        }
        doorbells++;
        __atomic_store_n(&rung, rung + fresh, __ATOMIC_RELEASE);
        if (!is_held)
            native::store_word(real.record, record);
    }
};

typedef ringbell::basic_queue<strict> strict_queue;

#endif
