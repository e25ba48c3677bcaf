// The protocol, on the host build. Numbered issues are bugs that other libraries have had.

#include "strict.h"
#include <cstdio>
#include <set>

using ringbell::ok;
namespace detail = ringbell::detail;

static u64 &state(const detail::handle &queue, u32 at) { return *reinterpret_cast<u64 *>(queue.state + at); }

static std::vector<char> ring_of(const strict_queue &q)
{
    const char *ring = reinterpret_cast<char *>(q.raw.ring);
    return {ring, ring + 64 * q.raw.depth};
}

template <class Body> static void run(u32 threads, Body body)
{
    launch(body, 1, threads)();
    cudaDeviceSynchronize();
}

// Thread t writes words t, t + threads and so on. Only its last request is waited for.
template <u32 How, class Queue> static void flood(Queue q, u32 threads, u32 each)
{
    memory peer(threads * each);
    ringbell::remote to = peer.there;
    run(threads, [=] {
        ringbell::ticket last = {};
        for (u64 nth = threadIdx.x; nth < threads * each; nth += threads)
            EQUAL((last = q.template write_value<How>(PATTERN(nth), to.at(8 * nth))).posted, ok);
        EQUAL(q.template wait<How>(last), ok);
    });
    std::vector<u64> arrived = peer.contents();
    for (u64 nth = 0; nth < arrived.size(); nth++)
        EQUAL(arrived[nth], PATTERN(nth));
}

// UCX 10900 and 11539.
CASE(every_threads_wqe_is_visible_at_the_doorbell)
{
    loop it(128, 20000);
    flood<0>(strict::take(it), 8, 250);
    EQUAL(strict::rung, 2000);
    CHECK(strict::doorbells < 2000);
    OK(it.close());
}

// ROCm mori 428: lanes' stores to one register merge.
CASE(a_warp_rings_once_for_all_its_lanes)
{
    loop it(128, 20000);
    flood<ringbell::warp>(strict::take(it), 64, 8);
    EQUAL(strict::rung, 512);
    EQUAL(strict::doorbells, 16);
    OK(it.close());
}

CASE(no_two_queues_that_the_gpu_rings_share_a_register)
{
    std::vector<loop> queues(20);
    std::set<u64> registers;
    for (loop &it : queues)
        registers.insert(it.queue.raw.doorbell / 512);
    EQUAL(registers.size(), 20);
    EQUAL(registers.count(0), 0);
}

// UCX 10881: an index is not cut to 16 bits. This passes 32 bits too.
CASE(many_threads_cross_the_wrap_of_every_counter)
{
    loop it(32768, 60000);
    strict_queue q = strict::take(it);
    for (u32 at : {detail::reserved_at, detail::ready_at, detail::done_at})
        state(q.raw, at) = (1ull << 32) - 65536;
    flood<0>(q, 4, 17000);
    EQUAL(strict::rung, 68000);
    OK(it.close());
}

CASE(the_cpus_ringer_crosses_the_wrap_too)
{
    loop it(32768, 60000, RINGBELL_RINGER_CPU);
    flood<0>(it.queue, 4, 17000);
    OK(it.close());
}

// DeepEP 702: a stale counter after a wrap.
CASE(a_cqe_is_not_taken_for_one_65536_places_later)
{
    loop it;
    strict_queue q = strict::take(it);
    flood<0>(q, 1, 128);
    std::vector<char> before = ring_of(q);
    // As if so many threads had reserved, and were yet to run.
    state(q.raw, detail::reserved_at) += 65536;
    it.queue.raw.timeout = 20'000'000;
    memory peer(1);
    // This queue's stores are not held back, so the ring would show one.
    run(1, [&] { EQUAL(it.queue.write_value(u64(1), peer.there).posted, ringbell::timed_out); });
    CHECK(ring_of(q) == before);
    GIVES(KERNEL_TIMED_OUT, ringbell_kernel_qp_status(it.qp));
    BECAUSE("room in the ring");
}

// DeepEP 702: pollers move the index back.
CASE(an_old_ticket_is_complete_and_moves_nothing_back)
{
    loop it(128, 20000);
    strict_queue q = strict::take(it);
    memory peer(1);
    run(1, [&] {
        ringbell::ticket old = q.write_value(u64(1), peer.there), last = old;
        for (int nth = 0; nth < 300; nth++)
            last = q.write_value(u64(1), peer.there);
        EQUAL(q.test(old), ok);
        EQUAL(q.wait(last), ok);
        EQUAL(q.wait(old), ok);
        EQUAL(state(q.raw, detail::done_at), 301);
    });
}

// DeepEP 371: a hang on a CQ that has no completion yet.
CASE(an_empty_cq_is_neither_success_nor_failure)
{
    loop it(128, 20000);
    strict_queue q = strict::take(it);
    memory peer(1);
    run(1, [&] {
        EQUAL(q.wait(q.so_far()), ok);
        strict::is_held = true;
        ringbell::ticket first = q.write_value(u64(1), peer.there);
        EQUAL(q.test(first), ringbell::pending);
        strict::release();
        EQUAL(q.wait(first), ok);
    });
}

// DeepEP 180, 301 and 558: no check for room.
CASE(a_full_ring_is_not_overwritten)
{
    loop it(128, 20);
    strict_queue q = strict::take(it);
    strict::is_held = true;
    memory peer(1);
    run(1, [&] {
        for (u64 nth = 0; nth < 128; nth++)
            EQUAL(q.write_value(nth, peer.there).posted, ok);
    });
    std::vector<char> before = ring_of(q);
    run(4, [&] { EQUAL(q.write_value(u64(1), peer.there).posted, ringbell::timed_out); });
    CHECK(ring_of(q) == before);
    GIVES(KERNEL_TIMED_OUT, ringbell_kernel_qp_status(it.qp));
    BECAUSE("room in the ring");
}

CASE(a_thread_that_dies_in_its_post_hangs_no_other)
{
    loop it(128, 20);
    strict_queue q = strict::take(it);
    state(q.raw, detail::reserved_at)++;
    memory peer(1);
    run(4, [&] { EQUAL(q.write_value(u64(1), peer.there).posted, ringbell::timed_out); });
    EQUAL(q.error(), ringbell::timed_out);
    GIVES(KERNEL_TIMED_OUT, it.close());
    BECAUSE("a turn to post");
    EQUAL(strict::rung, 0);
}

CASE(closing_reports_requests_that_never_complete)
{
    loop it(128, 20);
    strict_queue q = strict::take(it);
    strict::is_held = true;
    memory peer(1);
    run(1, [&] { EQUAL(q.write_value(u64(1), peer.there).posted, ok); });
    GIVES(KERNEL_TIMED_OUT, it.close());
    BECAUSE("a completion");
}

// NCCL 2383: an error CQE is taken for "not yet".
CASE(an_error_cqe_fails_its_request_and_later_ones_but_not_earlier)
{
    loop it(128, 10000);
    strict_queue q = strict::take(it);
    strict::is_held = true;
    memory peer(1);
    run(1, [&] {
        ringbell::ticket before = q.write_value(u64(1), peer.there);
        ringbell::ticket bad = q.write<ringbell::unchecked>(peer.here.at(8), peer.there, 8);
        ringbell::ticket after = q.write_value(u64(3), peer.there);
        strict::release();
        EQUAL(q.wait(after), ringbell::failed);
        EQUAL(q.test(bad), ringbell::failed);
        EQUAL(q.wait(before), ok);
        EQUAL(q.write_value(u64(4), peer.there).posted, ringbell::failed);
    });
    GIVES(FAILED_LOCAL_PROTECTION, it.close());
    BECAUSE("WRITE 1 on QP");
    peer.holds_only(1);
}

// GPUNetIO: the wait for a slot drops its error. Flushed CQEs then lie before the cause, too.
CASE(posts_that_never_wait_still_learn_of_an_error)
{
    loop it(128, 10000);
    strict_queue q = strict::take(it);
    memory peer(1);
    run(1, [&] {
        ringbell::result now = ok;
        for (u64 nth = 0; now == ok && nth < 1000; nth++)
            now = q.write<ringbell::unchecked>(peer.here.at(nth == 200 ? 8 : 0), peer.there, 8).posted;
        EQUAL(now, ringbell::failed);
    });
    EQUAL(strict::rung, 200 + 128);
    GIVES(FAILED_LOCAL_PROTECTION, it.close());
    BECAUSE("WRITE 200 on QP");
}

// The sim lands a signal's data with it, so only the ring shows this.
CASE(a_gpu_that_needs_it_flushes_once_a_signal_has_come)
{
    loop it(128, 20000);
    strict_queue q = strict::take(it);
    memory signal(1);
    signal[0] = 1;
    run(1, [&] {
        EQUAL(q.wait_signal(signal.here, 1), ok);
        EQUAL(strict::rung, 0);
        q.raw.flags |= detail::needs_flush;
        EQUAL(q.wait_signal(signal.here, 1), ok);
    });
    EQUAL(state(q.raw, detail::done_at), 1);
    const u64 *wqe = reinterpret_cast<u64 *>(q.raw.ring);
    EQUAL(be32toh(wqe[0]), 0x23);
    EQUAL(be64toh(wqe[3]), signal.here.address);
    OK(it.close());
}

// Whether any of the sim's doorbell registers holds this word.
static bool was_rung(u64 doorbell)
{
    bool found = false;
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "r");
    for (u64 start, end; fgets(line, sizeof line, maps);)
        if (strstr(line, "ringbell-sim-doorbells") && sscanf(line, "%llx-%llx", &start, &end) == 2)
            for (u64 at = start + 0x800; at < start + 0x1000; at += 0x100)
                found |= detail::native::load(at) == doorbell;
    fclose(maps);
    return found;
}

CASE(either_ringer_reaches_the_nics_register)
{
    for (u32 ringer : {RINGBELL_RINGER_GPU, RINGBELL_RINGER_CPU}) {
        loop it(128, 20000, ringer);
        memory peer(1);
        run(3, [&] {
            for (int nth = 0; nth < 100; nth++)
                EQUAL(it.queue.write_value(u64(1), peer.there).posted, ok);
        });
        u64 doorbell = u64(it.queue.raw.qp_word) << 32 | htobe32(300 << 8);
        for (int looks = 0; !was_rung(doorbell); usleep(1000))
            CHECK(++looks < 5000);
        OK(it.close());
    }
}

CASE(the_gpu_is_shown_all_that_a_kernel_touches)
{
    enum { MEMORY = 3, REGISTERS = 7 };
    for (u32 ringer : {RINGBELL_RINGER_GPU, RINGBELL_RINGER_CPU}) {
        // The first to come has registered the pages that they share.
        auto first = std::make_unique<loop>(128, 0, ringer);
        loop second(4096, 0, ringer);
        first.reset();
        detail::handle raw = second.queue.raw;
        auto shown = [](u64 start, u64 bytes) { return stand_in("stand_in_shown", start, bytes); };
        EQUAL(shown(raw.ring, 64 * 4096), MEMORY);
        EQUAL(shown(raw.cq, 64 * 4096), MEMORY);
        EQUAL(shown(raw.record, 4), MEMORY);
        EQUAL(shown(raw.report, 4), MEMORY);
        EQUAL(raw.doorbell ? shown(raw.doorbell, 8) : 0, ringer == RINGBELL_RINGER_GPU ? REGISTERS : 0);
    }
}

CASE(null_and_unknown_arguments_are_refused)
{
    loop it;
    ringbell_kernel_qp *qp;
    ringbell_kernel_options options = {sizeof options, 0, 0, 3};
    ringbell_kernel_qp_info info = {sizeof info, nullptr, 0, 0};
    ringbell_address address = {};
    GIVES(BAD_ARGUMENT, ringbell_kernel_qp_create(nic(), 0, &options, &qp));
    GIVES(NO_GPU, ringbell_kernel_qp_create(nic(), 9, nullptr, &qp));
    GIVES(NULL_POINTER, ringbell_kernel_qp_create(nullptr, 0, nullptr, &qp));
    GIVES(NULL_POINTER, ringbell_kernel_qp_create(nic(), 0, nullptr, nullptr));
    GIVES(NULL_POINTER, ringbell_kernel_qp_address(nullptr, &address));
    GIVES(NULL_POINTER, ringbell_kernel_qp_connect(it.qp, nullptr, nullptr));
    GIVES(BAD_ARGUMENT, ringbell_kernel_qp_connect_over(it.qp, -1, nullptr));
    GIVES(NULL_POINTER, ringbell_kernel_qp_handle(it.qp, nullptr));
    GIVES(NULL_POINTER, ringbell_region_for_kernel(nullptr, nullptr));
    GIVES(NULL_POINTER, ringbell_kernel_qp_query(nullptr, &info));
    GIVES(NULL_POINTER, ringbell_kernel_qp_status(nullptr));
    GIVES(NULL_POINTER, ringbell_kernel_qp_stop(nullptr));
    GIVES(NULL_POINTER, ringbell_kernel_qp_close(nullptr));
    ringbell_kernel_qp_destroy(nullptr);
    OK(ringbell_kernel_qp_query(it.qp, &info));
    EQUAL(info.ringer, RINGBELL_RINGER_GPU);
    EQUAL(htobe32(info.qp_number << 8), it.queue.raw.qp_word);
    CHECK(strstr(info.ringer_reason, "the driver lets"));
}
