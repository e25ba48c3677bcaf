// Each call of ringbell_device.cuh, in kernels that run on a GPU or under emulate.h.

#include "rig.h"
#include <unistd.h>

using ringbell::ok;
using ringbell::queue;
using ringbell::warp;

struct three {
    u64 words[3];
};

// Gives the number of the first step that went wrong, or 0.
template <u32 How> __device__ u64 each_operation(queue q, words own, words peer, words total)
{
    // Each thread has 8 words: a source, a place for READs, and an atomic's old value.
    u32 first = 8 * thread_number();
    ringbell::region source = own.here.at(8 * first), fetched = source.at(8);
    ringbell::remote target = peer.there.at(8 * first);
    own[first] = PATTERN(first);
    three value = {{PATTERN(first + 1), PATTERN(first + 2), PATTERN(first + 3)}};

    if (q.write<How>(source, target, 8).posted != ok || q.write<How>(source, target, 0).posted != ok)
        return 1;
    ringbell::ticket sent = q.write_value<How>(value, target.at(8));
    ringbell::result now;
    while ((now = q.test<How>(sent)) == ringbell::pending) {}
    if (now != ok)
        return 2;
    if (q.wait<How>(q.read<How>(fetched, target, 32)) != ok)
        return 3;
    for (u32 nth = 0; nth < 4; nth++)
        if (own[first + 1 + nth] != PATTERN(first + nth))
            return 4;
    if (q.wait<How>(q.fetch_add<How>(source.at(48), target.at(8), 5)) != ok || own[first + 6] != PATTERN(first + 1))
        return 5;
    if (q.write_signal<How>(source, target.at(32), 8, total.there, 3).posted != ok)
        return 6;
    u32 threads = gridDim.x * blockDim.x, other = (first + 8 * 33) % (8 * threads);
    if (q.wait_signal<How>(total.here, 3 * threads) != ok || peer[other + 4] != PATTERN(other))
        return 7;
    return peer[first + 1] == PATTERN(first + 1) + 5 ? 0 : 8;
}

template <u32 How> __global__ void operate(queue q, words own, words peer, words total, words steps)
{
    steps[thread_number()] = each_operation<How>(q, own, peer, total);
}

template <u32 How> static void operations(u32 blocks, u32 threads)
{
    u32 count = blocks * threads;
    memory own(8 * count), peer(8 * count), total(1), steps(count);
    loop it;
    operate<How><<<blocks, threads>>>(it.queue, own.view(), peer.view(), total.view(), steps.view());
    steps.holds_only(0);
    total.holds_only(3 * count);
    OK(it.close());
}

CASE(lone_threads_of_many_blocks_make_each_request) { operations<0>(3, 5); }
CASE(whole_warps_make_each_request) { operations<warp>(2, 32); }
CASE(unchecked_calls_make_each_request) { operations<ringbell::unchecked>(2, 3); }

__global__ void scatter(queue q, words own, words peer, words results)
{
    u32 nth = thread_number();
    own[nth] = PATTERN(nth);
    results[nth] = q.write(own.here.at(8 * nth), peer.there.at(8 * nth), 8).posted;
}

CASE(closing_lets_kernels_and_their_requests_finish)
{
    memory own(160), peer(160), results(160);
    loop it;
    scatter<<<5, 32>>>(it.queue, own.view(), peer.view(), results.view());
    OK(it.close());
    std::vector<u64> arrived = peer.contents();
    for (u32 nth = 0; nth < 160; nth++)
        EQUAL(arrived[nth], PATTERN(nth));
    results.holds_only(ok);
}

#ifdef __CUDACC__
// More threads wait at once than a CQE's counter can tell apart.
CASE(a_full_gpu_shares_one_queue)
{
    memory own(1 << 17), peer(1 << 17), steps(1 << 17);
    loop it(1024, 600000);
    scatter<<<512, 256>>>(it.queue, own.view(), peer.view(), steps.view());
    steps.holds_only(ok);
    OK(it.close());
    std::vector<u64> arrived = peer.contents();
    for (u32 nth = 0; nth < 1 << 17; nth++)
        EQUAL(arrived[nth], PATTERN(nth));
}
#endif

__global__ void overrun_in_one_lane(queue q, words peer, words results)
{
    u32 lane = threadIdx.x;
    ringbell::ticket refused = q.write_value<warp>(PATTERN(lane), peer.there.at(lane == 21 ? 8 * 32 : 8 * lane));
    results[lane] = q.so_far().end == 0 ? q.wait<warp>(refused) : ok;
}

CASE(one_lanes_mistake_refuses_the_whole_warp)
{
    memory peer(32), results(32);
    loop it;
    overrun_in_one_lane<<<1, 32>>>(it.queue, peer.view(), results.view());
    results.holds_only(ringbell::remote_out_of_bounds);
    OK(it.close());
    peer.holds_only(0);
}

// One thread goes wrong, while the others wait for a signal that never comes.
__global__ void break_queue(queue q, words peer, words results)
{
    if (thread_number() == 0)
        (void)q.write<ringbell::unchecked>(peer.here.at(1 << 20), peer.there, 8);
    results[thread_number()] = q.wait_signal(peer.here, 1);
}

CASE(an_error_cqe_reaches_threads_that_wait_for_something_else)
{
    memory peer(1), results(4);
    loop it;
    break_queue<<<2, 2>>>(it.queue, peer.view(), results.view());
    results.holds_only(ringbell::failed);
    GIVES(FAILED_LOCAL_PROTECTION, ringbell_kernel_qp_status(it.qp));
    BECAUSE("WRITE 0 on QP");
    GIVES(FAILED_LOCAL_PROTECTION, it.close());
    BECAUSE("local protection error");
}

__global__ void await_signal(queue q, ringbell::region signal, words results)
{
    results[thread_number()] = q.wait_signal(signal, 1);
}

CASE(a_deadline_ends_every_wait_and_all_later_posts)
{
    memory signal(4), results(4);
    loop it(128, 50);
    await_signal<<<2, 2>>>(it.queue, signal.here, results.view());
    results.holds_only(ringbell::timed_out);
    GIVES(KERNEL_TIMED_OUT, ringbell_kernel_qp_status(it.qp));
    BECAUSE("a wait for a signal");
    memory own(4);
    scatter<<<1, 4>>>(it.queue, own.view(), signal.view(), results.view());
    results.holds_only(ringbell::timed_out);
    GIVES(KERNEL_TIMED_OUT, it.close());
    signal.holds_only(0);
}

CASE(the_host_can_stop_a_running_kernel)
{
    memory signal(1), results(4);
    loop it(128, 10000);
    await_signal<<<2, 2>>>(it.queue, signal.here, results.view());
    OK(ringbell_kernel_qp_status(it.qp));
    OK(ringbell_kernel_qp_stop(it.qp));
    results.holds_only(ringbell::stopped);
    GIVES(KERNEL_STOPPED, it.close());
}

CASE(destroying_a_queue_under_a_kernel_stops_that_first)
{
    memory signal(1), results(4);
    {
        loop it;
        await_signal<<<2, 2>>>(it.queue, signal.here, results.view());
    }
    results.holds_only(ringbell::stopped);
}

// DeepEP 20 and 661, NCCL 2210: a flag overtakes its data.
CASE(a_signal_that_could_overtake_its_data_is_refused)
{
    memory relaxed(1, RIGHTS | RINGBELL_ACCESS_RELAXED_ORDERING), plain(2), results(1);
    ringbell_region *host;
    ringbell_kernel_region on_host;
    OK(ringbell_region_allocate(nic(), 8, RIGHTS, &host));
    OK(ringbell_region_for_kernel(host, &on_host));
    loop it(128, 2000);
    for (ringbell::region signal : {relaxed.here, plain.here.at(4), ringbell::region(on_host)}) {
        await_signal<<<1, 1>>>(it.queue, signal, results.view());
        results.holds_only(ringbell::bad_signal);
    }
    await_signal<<<1, 1>>>(it.queue, plain.here.at(16), results.view());
    results.holds_only(ringbell::out_of_bounds);
    OK(it.close());
    ringbell_region_release(host);
}

// DeepEP 509 and 677: the CPU-rung mode hangs.
CASE(the_cpu_rings_for_queues_that_come_and_go_and_after_a_rest)
{
    memory own(4), peer(4), results(4);
    loop first(128, 0, RINGBELL_RINGER_CPU);
    for (u32 rest : {0, 150000, 0}) {
        loop next(128, 0, RINGBELL_RINGER_CPU);
        usleep(rest);
        for (loop *it : {&first, &next}) {
            scatter<<<1, 4>>>(it->queue, own.view(), peer.view(), results.view());
            results.holds_only(ok);
        }
        OK(next.close());
    }
    OK(first.close());
    EQUAL(peer.contents()[3], PATTERN(3));
}
