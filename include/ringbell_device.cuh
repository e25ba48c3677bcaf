/*
 * ringbell: RDMA requests from inside CUDA kernels. docs/kernels.md is the manual.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 *     __global__ void put(ringbell::queue queue, ringbell::region from, ringbell::remote to)
 *     {
 *         unsigned at = 4096 * threadIdx.x;
 *         if (queue.wait(queue.write(from.at(at), to.at(at), 4096)) != ringbell::ok)
 *             return; // the host reads what has ended the queue, but sees no refusal
 *     }
 *
 * It includes nothing and links nothing, and compiles under nvcc, under NVRTC and as host C++11.
 * Any number of threads and blocks of one GPU may share a queue. It needs sm_70, on which a thread
 * can wait for another of its own warp. The host build is for tests: it lacks a real NIC's barriers.
 */
#ifndef RINGBELL_DEVICE_CUH
#define RINGBELL_DEVICE_CUH

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "ringbell_device.cuh needs sm_70 or later: pass -arch=sm_70 or higher"
#endif

#ifdef __CUDACC__
#define RINGBELL_CALL __device__ __forceinline__
#define RINGBELL_ANYWHERE __host__ __device__ __forceinline__
#define RINGBELL_TOOLKIT (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)
#else
#define RINGBELL_CALL inline
#define RINGBELL_ANYWHERE inline
#endif

#ifdef __CUDACC_RTC__
#define RINGBELL_COPY memcpy
#else
#define RINGBELL_COPY __builtin_memcpy
#endif

#if __cplusplus >= 201703L
#define RINGBELL_MUST_USE [[nodiscard]]
#else
#define RINGBELL_MUST_USE
#endif

// What ringbell.h gives. Each converts to its namesake below.
struct ringbell_kernel_handle;
struct ringbell_kernel_region;
struct ringbell_remote_region;

namespace ringbell {

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// The numbers are those of `ringbell_result`, so `ringbell_strerror` explains them.
enum RINGBELL_MUST_USE result : u32 {
    ok = 0,

    // Refusals. Nothing was posted, and the queue goes on.
    message_too_long = 103,
    out_of_bounds = 104,
    remote_out_of_bounds = 105,
    not_writable = 106,
    remote_access_denied = 107,
    atomic_alignment = 109,
    atomics_unsupported = 110,
    bad_signal = 370,

    // From `test`: not finished yet.
    pending = 371,

    // The queue has ended, for every thread. The host reads the cause.
    failed = 372,
    timed_out = 373,
    stopped = 374,
};

// How a call is made, as in `queue.write<ringbell::warp | ringbell::unchecked>(...)`.
enum : u32 {
    // All 32 lanes call together, on one queue, each with operands of its own. They share one
    // reservation, one doorbell and one result. If any is refused, none is posted.
    warp = 1,
    // Bounds and rights are left to the NIC, for which a mistake fails the whole queue.
    unchecked = 2,
};

// `ibv_access_flags`.
namespace rights {
enum : u32 {
    local_write = 1,
    remote_write = 2,
    remote_read = 4,
    remote_atomic = 8,
    relaxed_ordering = 1 << 20,
};
}

// No name in here is for a program to use.
namespace detail {

// This enum is generated from src/mlx5 and src/cuda/kernel/layout.rs by `make device-constants`.
enum : u32 {
    segment_bytes = 0x10,
    block_bytes = 0x40,
    max_message = 0x40000000,
    max_inline = 0x1c,
    inline_segment = 0x80000000,
    opcode_nop = 0x0,
    opcode_write = 0x8,
    opcode_read = 0x10,
    opcode_fetch_add = 0x12,
    flag_signalled = 0x8,
    flag_fence = 0x80,
    opcode_shift = 0x18,
    segments_shift = 0x18,
    flags_shift = 0x18,
    cqe_bytes = 0x40,
    cqe_tail_at = 0x3c,
    cqe_counter = 0xffff,
    cqe_owner = 0x1000000,
    cqe_opcode = 0xf0000000,
    cqe_success = 0x0,
    cqe_invalid = 0xf0000000,
    handle_bytes = 0x60,
    least_depth = 0x80,
    has_atomics = 0x1,
    needs_flush = 0x2,
    reserved_at = 0x0,
    ready_at = 0x80,
    done_at = 0x88,
    error_at = 0x90,
    awaited_room = 0x1,
    awaited_turn = 0x2,
    awaited_completion = 0x3,
    awaited_signal = 0x4,
};

// A request that crosses a multiple of this rings, even if more follow. With a warp's 64 WQEs it fits
// the smallest ring, so nobody waits for a slot whose doorbell only they could ring.
enum : u32 { batch = 32 };
static_assert(batch + 2 * 32 <= least_depth, "a post could wait for itself");

// Only kernels post it, so src/mlx5 does not have it. The NIC reads a data segment, and drops it.
constexpr u32 opcode_dump = 0x23;

// The bytes of `ringbell::cuda::KernelHandle` in Rust, and of `ringbell_kernel_handle` in C.
struct handle {
    u64 ring, cq, record;
    u64 doorbell;     // 0 if a CPU thread watches the record, and rings.
    u64 state;        // GPU memory: `reserved`, `ready` and `done`, which count WQEs, and `error`.
    u64 report;       // A host word, for what a thread awaited when its time ran out.
    u64 sink_address; // Where the NIC puts the old value of a signal.
    u64 timeout;      // In nanoseconds.
    u32 sink_key;
    u32 qp_word; // The control segment's second word, less its size.
    u32 depth, flags;
    u64 reserved[2];
};

struct segment {
    u32 words[4];
};

// One block of the ring, less its index and QP.
struct wqe {
    u32 opcode, segments, flags;
    segment rest[3];
};

// All that differs between a GPU and a CPU. Addresses are integers, as the host hands them over.
#ifdef __CUDACC__
#define RINGBELL_PTX(text, ...) asm volatile(text ";" __VA_ARGS__ : "memory")
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && RINGBELL_TOOLKIT >= 1208
#define RINGBELL_RELEASE "fence.release"
#else
#define RINGBELL_RELEASE "fence.acq_rel"
#endif
#if RINGBELL_TOOLKIT >= 1202
#define RINGBELL_MMIO "st.mmio.relaxed.sys"
#else
#define RINGBELL_MMIO "st.volatile"
#endif
// clang-format off
struct native {
    enum : u32 { lanes = 32 };
    static RINGBELL_CALL u32 lane() { u32 n; asm("mov.u32 %0, %%laneid;" : "=r"(n)); return n; }
    // Gives every lane the value of one, and orders their memory accesses.
    static RINGBELL_CALL u64 share(u64 value, u32 from) { __syncwarp(); return __shfl_sync(~0u, value, from); }
    // The lowest lane for which `holds` does, or 0.
    static RINGBELL_CALL u32 first(bool holds) { u32 n = __ffs(__ballot_sync(~0u, holds)); return n ? n - 1 : 0; }
    static RINGBELL_CALL u32 big_endian(u32 value) { return __byte_perm(value, 0, 0x0123); }
    // The low 16 bits, big-endian, from byte `at` of a word of zeros.
    static RINGBELL_CALL u32 big_endian_16(u32 value, u32 at) { return __byte_perm(value, 0, 0x440144 >> (8 - 4 * at) & 0xffff); }
    static RINGBELL_CALL u64 nanoseconds() { u64 now; RINGBELL_PTX("mov.u64 %0, %%globaltimer", : "=l"(now) :); return now; }
    static RINGBELL_CALL void pause() { RINGBELL_PTX("nanosleep.u32 32", : :); }

    static RINGBELL_CALL void release_gpu() { RINGBELL_PTX(RINGBELL_RELEASE ".gpu", : :); }
    static RINGBELL_CALL void release_system() { RINGBELL_PTX(RINGBELL_RELEASE ".sys", : :); }
    static RINGBELL_CALL void acquire_release_system() { RINGBELL_PTX("fence.acq_rel.sys", : :); }

    static RINGBELL_CALL u64 load(u64 at) { u64 v; RINGBELL_PTX("ld.relaxed.gpu.global.u64 %0, [%1]", : "=l"(v) : "l"(at)); return v; }
    static RINGBELL_CALL u64 acquire(u64 at) { u64 v; RINGBELL_PTX("ld.acquire.gpu.global.u64 %0, [%1]", : "=l"(v) : "l"(at)); return v; }
    static RINGBELL_CALL u32 load_error(u64 at) { u32 v; RINGBELL_PTX("ld.relaxed.sys.global.u32 %0, [%1]", : "=r"(v) : "l"(at)); return v; }
    static RINGBELL_CALL u32 acquire_cqe(u64 at) { u32 v; RINGBELL_PTX("ld.acquire.sys.global.u32 %0, [%1]", : "=r"(v) : "l"(at)); return v; }
    static RINGBELL_CALL u64 acquire_signal(u64 at) { u64 v; RINGBELL_PTX("ld.acquire.sys.global.u64 %0, [%1]", : "=l"(v) : "l"(at)); return v; }

    static RINGBELL_CALL u64 fetch_add(u64 at, u64 n) { u64 v; RINGBELL_PTX("atom.relaxed.gpu.global.add.u64 %0, [%1], %2", : "=l"(v) : "l"(at), "l"(n)); return v; }
    static RINGBELL_CALL void raise(u64 at, u64 to) { RINGBELL_PTX("red.relaxed.gpu.global.max.u64 [%0], %1", : : "l"(at), "l"(to)); }

    static RINGBELL_CALL void store_word(u64 at, u32 v) { RINGBELL_PTX("st.relaxed.sys.global.u32 [%0], %1", : : "l"(at), "r"(v)); }
    static RINGBELL_CALL void store_doorbell(u64 at, u64 v) { RINGBELL_PTX(RINGBELL_MMIO ".global.u64 [%0], %1", : : "l"(at), "l"(v)); }
    static RINGBELL_CALL void store_segment(u64 at, segment s)
    {
        RINGBELL_PTX("st.global.v4.u32 [%0], {%1, %2, %3, %4}", : : "l"(at), "r"(s.words[0]), "r"(s.words[1]), "r"(s.words[2]), "r"(s.words[3]));
    }
};
#else
// A warp has one lane here. The accesses carry the orderings, since ThreadSanitizer ignores fences.
struct native {
    enum : u32 { lanes = 1 };
    static RINGBELL_CALL u32 lane() { return 0; }
    static RINGBELL_CALL u64 share(u64 value, u32) { return value; }
    static RINGBELL_CALL u32 first(bool) { return 0; }
    static RINGBELL_CALL u32 big_endian(u32 value) { return __builtin_bswap32(value); }
    static RINGBELL_CALL u32 big_endian_16(u32 value, u32 at) { return big_endian(value << 16) << 8 * at; }
    static int monotonic(int clock, long *time) __asm__("clock_gettime");
    static int yield() __asm__("sched_yield");
    static RINGBELL_CALL u64 nanoseconds() { long now[2]; monotonic(1, now); return now[0] * 1000000000ull + now[1]; }
    static RINGBELL_CALL void pause() { yield(); }

    static RINGBELL_CALL void release_gpu() {}
    static RINGBELL_CALL void release_system() {}
    static RINGBELL_CALL void acquire_release_system() {}

    static RINGBELL_CALL u64 load(u64 at) { return __atomic_load_n(reinterpret_cast<u64 *>(at), __ATOMIC_ACQUIRE); }
    static RINGBELL_CALL u64 acquire(u64 at) { return load(at); }
    static RINGBELL_CALL u32 load_error(u64 at) { return __atomic_load_n(reinterpret_cast<u32 *>(at), __ATOMIC_ACQUIRE); }
    static RINGBELL_CALL u32 acquire_cqe(u64 at) { return load_error(at); }
    static RINGBELL_CALL u64 acquire_signal(u64 at) { return load(at); }

    static RINGBELL_CALL u64 fetch_add(u64 at, u64 n) { return __atomic_fetch_add(reinterpret_cast<u64 *>(at), n, __ATOMIC_RELAXED); }
    static RINGBELL_CALL void raise(u64 at, u64 to)
    {
        u64 seen = load(at);
        while (seen < to && !__atomic_compare_exchange_n(reinterpret_cast<u64 *>(at), &seen, to, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {}
    }

    static RINGBELL_CALL void store_word(u64 at, u32 v) { __atomic_store_n(reinterpret_cast<u32 *>(at), v, __ATOMIC_RELEASE); }
    static RINGBELL_CALL void store_doorbell(u64 at, u64 v) { __atomic_store_n(reinterpret_cast<u64 *>(at), v, __ATOMIC_RELEASE); }
    static RINGBELL_CALL void store_segment(u64 at, segment s) { *reinterpret_cast<segment *>(at) = s; }
};
#endif
// clang-format on

// What is left of `length` bytes after `offset`. Past the end it is negative, and stays so.
RINGBELL_ANYWHERE i64 left(i64 length, u64 offset)
{
    return length < 0 || offset > u64(length) ? -1 : length - i64(offset);
}

} // namespace detail

// Registered memory of this machine, from some byte to its end.
struct region {
    u64 address; // The NIC's.
    i64 length;
    u32 key, access;
    u64 pointer; // The GPU's, or 0 if it is not GPU memory.

    region() = default;
    RINGBELL_ANYWHERE region(const ringbell_kernel_region &from) { RINGBELL_COPY(static_cast<void *>(this), &from, sizeof *this); }

    // The part from `offset` on. If that is past the end, checked calls refuse the result.
    RINGBELL_ANYWHERE region at(u64 offset) const
    {
        region rest = *this;
        rest.address += offset;
        rest.length = detail::left(length, offset);
        rest.pointer += pointer ? offset : 0;
        return rest;
    }

    template <class T> RINGBELL_ANYWHERE T *data() const { return reinterpret_cast<T *>(pointer); }
};

// Registered memory of the peer, from some byte to its end.
struct remote {
    u64 address;
    i64 length;
    u32 key, access;

    remote() = default;
    RINGBELL_ANYWHERE remote(const ringbell_remote_region &from) { RINGBELL_COPY(static_cast<void *>(this), &from, sizeof *this); }

    RINGBELL_ANYWHERE remote at(u64 offset) const
    {
        remote rest = *this;
        rest.address += offset;
        rest.length = detail::left(length, offset);
        return rest;
    }
};

// What a post gives. Any thread may wait for it, at any later time. All zeros is already complete.
struct RINGBELL_MUST_USE ticket {
    u64 end;
    result posted; // `ok`, or why the request was not posted, which `wait` and `test` then return.
};

// An RC QP. Requests complete in order, so a ticket stands for all before it too.
//
// A post waits for room and for its turn, and reaches the NIC with no further call. The NIC sees all
// that the thread stored before it, and all that others stored before a barrier with that thread.
template <class Machine> struct basic_queue {
    detail::handle raw;

    basic_queue() = default;
    RINGBELL_ANYWHERE basic_queue(const ringbell_kernel_handle &from) { RINGBELL_COPY(&raw, &from, sizeof raw); }

    // An RDMA WRITE of up to 1 GiB. Leave the source alone until it is complete.
    template <u32 How = 0> RINGBELL_CALL ticket write(region from, remote to, u64 bytes) const
    {
        return post<How>(admit_write(from, to, bytes), transfer(detail::opcode_write, from, to, bytes));
    }

    // An RDMA WRITE of a value of up to 28 bytes, which travels inside the request.
    template <u32 How = 0, class T> RINGBELL_CALL ticket write_value(const T &value, remote to) const
    {
        using namespace detail;
        static_assert(sizeof(T) <= max_inline, "a value has at most 28 bytes: use `write`");
        static_assert(__is_trivially_copyable(T), "a value is sent as its bytes");
        u32 words[8] = {Machine::big_endian(inline_segment | u32(sizeof(T)))};
        RINGBELL_COPY(words + 1, &value, sizeof(T));
        u32 segments = sizeof(T) + 4 > segment_bytes ? 4 : 3;
        wqe request = {opcode_write, segments, 0, {
            target(to), {{words[0], words[1], words[2], words[3]}}, {{words[4], words[5], words[6], words[7]}}}};
        return post<How>(admit_remote(to, sizeof(T), rights::remote_write), request);
    }

    // A WRITE, and then an atomic add to the peer's 64-bit word at `signal`, which lands after it.
    template <u32 How = 0>
    RINGBELL_CALL ticket write_signal(region from, remote to, u64 bytes, remote signal, u64 add = 1) const
    {
        result refusal = either(admit_write(from, to, bytes), admit_atomic(signal));
        return post<How>(refusal, transfer(detail::opcode_write, from, to, bytes),
                         atomic(signal, add, raw.sink_address, raw.sink_key), 2);
    }

    // An RDMA READ of up to 1 GiB. The data may be used once `wait` or `test` has said `ok`.
    template <u32 How = 0> RINGBELL_CALL ticket read(region to, remote from, u64 bytes) const
    {
        result refusal = either(admit_local(to, bytes, rights::local_write), admit_remote(from, bytes, rights::remote_read));
        return fetch<How>(refusal, transfer(detail::opcode_read, to, from, bytes), to, bytes);
    }

    // Adds to the peer's 64-bit word, and puts its old value in the 8 bytes at `old`.
    template <u32 How = 0> RINGBELL_CALL ticket fetch_add(region old, remote word, u64 add) const
    {
        result refusal = either(admit_local(old, 8, rights::local_write), admit_atomic(word));
        return fetch<How>(refusal, atomic(word, add, old.address, old.key), old, 8);
    }

    // A ticket for all that any thread has posted so far.
    RINGBELL_CALL ticket so_far() const { return ticket{Machine::load(raw.state + detail::reserved_at), ok}; }

    // As `wait`, but it returns `pending` and does not wait. So it has no deadline.
    template <u32 How = 0> RINGBELL_CALL result test(ticket of) const
    {
        result now = of.posted != ok ? of.posted : completed(of.end);
        if (now == pending && error() != ok)
            now = error();
        return agree<How>(conclude(of, now));
    }

    // Waits until the request is complete, the queue has ended, or the queue's timeout has passed.
    template <u32 How = 0> RINGBELL_CALL result wait(ticket of) const
    {
        result now = of.posted != ok ? of.posted : until(deadline(), detail::awaited_completion, [&] { return completed(of.end); });
        return agree<How>(conclude(of, now));
    }

    // Waits until peers have raised the 64-bit word at `signal` to `least`. Their WRITEs may then be
    // read. The word is aligned GPU memory, of a region without relaxed ordering.
    template <u32 How = 0> RINGBELL_CALL result wait_signal(region signal, u64 least) const
    {
        using namespace detail;
        bool is_sound = signal.pointer && signal.pointer % 8 == 0 && !(signal.access & rights::relaxed_ordering);
        result now = How & unchecked ? ok : either(admit_local(signal, 8, 0), is_sound ? ok : bad_signal);
        u32 looks = 0;
        if (now == ok)
            now = until(deadline(), detail::awaited_signal, [&]() -> result {
                if (Machine::acquire_signal(signal.pointer) >= least)
                    return ok;
                // Perhaps no thread waits for the request whose failure keeps the answer away.
                bool is_broken = ++looks % 1024 == 0 && completed(Machine::load(raw.state + ready_at)) == failed;
                return is_broken ? failed : pending;
            });
        now = agree<How>(now);
        if (now == ok && raw.flags & needs_flush)
            return wait<How>(post<How>(ok, flush(signal, 8)));
        return now;
    }

    // `ok`, or what has ended the queue, as far as any thread has seen.
    RINGBELL_CALL result error() const { return result(Machine::load_error(raw.state + detail::error_at)); }

private:
    typedef detail::segment segment;
    typedef detail::wqe wqe;

    static RINGBELL_CALL result either(result first, result second) { return first != ok ? first : second; }

    static RINGBELL_CALL result admit_local(region place, u64 bytes, u32 right)
    {
        if (detail::left(place.length, bytes) < 0)
            return out_of_bounds;
        if (bytes > detail::max_message)
            return message_too_long;
        return bytes && (place.access & right) != right ? not_writable : ok;
    }

    // An empty message touches no memory, so the peer does not look at its key.
    static RINGBELL_CALL result admit_remote(remote place, u64 bytes, u32 right)
    {
        if (bytes && !(place.access & right))
            return remote_access_denied;
        return detail::left(place.length, bytes) < 0 ? remote_out_of_bounds : ok;
    }

    static RINGBELL_CALL result admit_write(region from, remote to, u64 bytes)
    {
        return either(admit_local(from, bytes, 0), admit_remote(to, bytes, rights::remote_write));
    }

    RINGBELL_CALL result admit_atomic(remote word) const
    {
        if (!(raw.flags & detail::has_atomics))
            return atomics_unsupported;
        return either(admit_remote(word, 8, rights::remote_atomic), word.address % 8 ? atomic_alignment : ok);
    }

    static RINGBELL_CALL u32 high(u64 value) { return Machine::big_endian(u32(value >> 32)); }
    static RINGBELL_CALL u32 low(u64 value) { return Machine::big_endian(u32(value)); }

    // `mlx5_wqe_raddr_seg`.
    static RINGBELL_CALL segment target(remote at) { return segment{{high(at.address), low(at.address), low(at.key), 0}}; }

    // `mlx5_wqe_data_seg`.
    static RINGBELL_CALL segment data(u64 address, u32 key, u32 bytes)
    {
        return segment{{low(bytes), low(key), high(address), low(address)}};
    }

    // The NIC reads a byte count of 0 as 2 GiB, so an empty message has no data segment.
    static RINGBELL_CALL wqe transfer(u32 opcode, region here, remote there, u64 bytes)
    {
        return wqe{opcode, u32(bytes) ? 3u : 2u, 0, {target(there), data(here.address, here.key, u32(bytes))}};
    }

    static RINGBELL_CALL wqe atomic(remote word, u64 add, u64 old, u32 key)
    {
        return wqe{detail::opcode_fetch_add, 4, 0, {target(word), {{high(add), low(add), 0, 0}}, data(old, key, 8)}};
    }

    // Some GPUs may show a kernel the NIC's writes late, or out of order. Having the NIC read a byte
    // of the GPU's memory pushes them in, and the fence holds that back until earlier READs are done.
    static RINGBELL_CALL wqe flush(region written, u64 bytes)
    {
        using namespace detail;
        return wqe{bytes ? u32(opcode_dump) : u32(opcode_nop), bytes ? 2u : 1u, flag_fence, {data(written.address, written.key, 1)}};
    }

    template <u32 How> RINGBELL_CALL ticket fetch(result refusal, wqe request, region to, u64 bytes) const
    {
        return post<How>(refusal, request, flush(to, bytes), raw.flags & detail::needs_flush ? 2 : 1);
    }

    // For a warp, the first result among its lanes that is not `ok`.
    template <u32 How> static RINGBELL_CALL result agree(result own)
    {
        return How & warp ? result(Machine::share(own, Machine::first(own != ok))) : own;
    }

    RINGBELL_CALL u64 deadline() const { return Machine::nanoseconds() + raw.timeout; }

    // Repeats `look` while it says `pending`. A thread that gives up may leave a hole in the ring, so
    // it ends the queue for all.
    template <class Look> RINGBELL_CALL result until(u64 deadline, u32 what, Look look) const
    {
        result now;
        for (;;) {
            // Only a post that has written nothing is refused for an error that is not in its way.
            if (what == detail::awaited_room && (now = error()) != ok)
                return now;
            if ((now = look()) == ok)
                return ok;
            if (result ended = what == detail::awaited_room ? ok : error())
                return ended;
            if (now != pending)
                break;
            Machine::pause();
            if (Machine::nanoseconds() > deadline) {
                Machine::store_word(raw.report, what);
                now = timed_out;
                break;
            }
        }
        Machine::store_word(raw.state + detail::error_at, now);
        return now;
    }

    // Whether the WQEs before `end` are complete. Each is signalled, and the CQ is as long as the ring,
    // so CQE n belongs to WQE n. While a thread holds that slot for the next lap, nobody can lap it.
    RINGBELL_CALL result completed(u64 end, bool holds_slot = false) const
    {
        using namespace detail;
        if (i64(end) <= i64(Machine::acquire(raw.state + done_at)))
            return ok;
        // A CQE has only 16 bits of its position. But a WQE is not written before the one a lap
        // earlier is complete. So once it is ready, its CQE is at most one lap old.
        i64 lead = i64(Machine::acquire(raw.state + ready_at) - end);
        if (holds_slot ? int(lead) < 0 : lead < 0)
            return pending;
        if (!holds_slot && lead >= i64(raw.depth))
            return ok;
        u32 last = u32(end) - 1;
        u32 tail = Machine::acquire_cqe(raw.cq + (last & (raw.depth - 1)) * cqe_bytes + cqe_tail_at);
        u32 success = Machine::big_endian_16(last, 0) | (last & raw.depth ? u32(cqe_owner) : 0) | cqe_success;
        if ((tail & (cqe_opcode | cqe_owner | cqe_counter)) == success)
            return ok;
        u32 opcode = tail & cqe_opcode;
        return opcode == cqe_success || opcode == cqe_invalid ? pending : failed;
    }

    // Ends a `wait` or `test`. A request that was complete before a later one failed has succeeded.
    RINGBELL_CALL result conclude(ticket of, result now) const
    {
        if (of.posted != ok || now == pending)
            return now;
        if (now == failed)
            Machine::store_word(raw.state + detail::error_at, now = either(error(), failed));
        if (now != ok && completed(of.end) != ok)
            return now;
        Machine::release_gpu();
        Machine::raise(raw.state + detail::done_at, of.end);
        return ok;
    }

    // The control segment's first word, which with the second is a doorbell.
    static RINGBELL_CALL u32 index_word(u64 position) { return Machine::big_endian_16(u32(position), 1); }

    RINGBELL_CALL void fill(u64 position, const wqe &request) const
    {
        using namespace detail;
        u64 block = raw.ring + (u32(position) & (raw.depth - 1)) * block_bytes;
        Machine::store_segment(block, segment{{index_word(position) | request.opcode << opcode_shift,
                                               raw.qp_word | request.segments << segments_shift,
                                               (request.flags | flag_signalled) << flags_shift, 0}});
        Machine::store_segment(block + segment_bytes, request.rest[0]);
        Machine::store_segment(block + 2 * segment_bytes, request.rest[1]);
        if (request.segments == 4)
            Machine::store_segment(block + 3 * segment_bytes, request.rest[2]);
    }

    // Hands the WQEs from `start` to `end` on, in order. If more are coming, their poster rings.
    RINGBELL_CALL result publish(u64 start, u64 end, u64 by) const
    {
        using namespace detail;
        bool rings = u32(Machine::load(raw.state + reserved_at)) == u32(end) || (u32(start) ^ u32(end)) >= batch;
        if (!rings)
            Machine::release_system(); // The WQEs, before another thread rings for them.
        if (result ended = until(by, awaited_turn, [&] { return u32(Machine::load(raw.state + ready_at)) == u32(start) ? ok : pending; }))
            return ended;
        if (rings) {
            Machine::acquire_release_system(); // Every thread's WQEs, before the record.
            Machine::store_word(raw.record, Machine::big_endian_16(u32(end), 2));
            if (raw.doorbell) {
                Machine::release_system(); // The record, before the doorbell.
                Machine::store_doorbell(raw.doorbell, u64(raw.qp_word) << 32 | index_word(end));
            }
            Machine::release_gpu(); // Both, before the next thread's.
        }
        // A plain store would cut the next thread off from the fences of earlier ones.
        Machine::raise(raw.state + ready_at, end);
        return ok;
    }

    // Posts `count` WQEs for this thread, or for each lane of its warp.
    template <u32 How> RINGBELL_CALL ticket post(result refusal, wqe first, wqe second = wqe(), u32 count = 1) const
    {
        using namespace detail;
        static_assert(How <= (warp | unchecked), "a call is made as `warp`, `unchecked`, both or neither");
        result now = How & unchecked ? ok : agree<How>(refusal);
        if (now != ok)
            return ticket{0, now};
        u32 lane = How & warp ? Machine::lane() : 0, total = How & warp ? count * Machine::lanes : count;
        u64 start = 0, by = deadline();
        if (lane == 0) {
            start = Machine::fetch_add(raw.state + reserved_at, total);
            now = until(by, awaited_room, [&] { return completed(start + total - raw.depth, true); });
        }
        if ((now = agree<How>(now)) != ok)
            return ticket{0, now};
        if (How & warp)
            start = Machine::share(start, 0);
        fill(start + lane * count, first);
        if (count == 2)
            fill(start + lane * count + 1, second);
        if (How & warp)
            Machine::share(0, 0); // Every lane's WQEs, before the first lane's fence.
        if (lane == 0)
            now = publish(start, start + total, by);
        return ticket{start + total, agree<How>(now)};
    }
};

typedef basic_queue<detail::native> queue;

static_assert(sizeof(queue) == detail::handle_bytes && sizeof(region) == 32 && sizeof(remote) == 24, "these are the host's sizes");

} // namespace ringbell

#undef RINGBELL_CALL
#undef RINGBELL_ANYWHERE
#undef RINGBELL_COPY
#undef RINGBELL_TOOLKIT
#undef RINGBELL_MUST_USE
#undef RINGBELL_PTX
#undef RINGBELL_RELEASE
#undef RINGBELL_MMIO

#endif
