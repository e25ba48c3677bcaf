// A kernel's QP that is connected to itself, and GPU memory for it to move.
#ifndef RIG_H
#define RIG_H

#include <ringbell.h>
#include <ringbell_device.cuh>
#include <vector>

extern "C" {
#include "../c/check.h"
}

using ringbell::u32;
using ringbell::u64;

enum : u32 { RIGHTS = 15 };

inline ringbell_device *nic()
{
    static ringbell_device *device;
    if (!device) {
        ringbell_device_options options = {};
        options.size = sizeof options;
        const char *name = getenv("RINGBELL_TEST_DEVICE");
        options.name = name && *name ? name : nullptr;
        OK(ringbell_device_open(&options, &device));
    }
    return device;
}

// 64-bit words of GPU memory, as a kernel takes them.
struct words {
    ringbell::region here;
    ringbell::remote there;

    __device__ u64 &operator[](u64 nth) const { return here.data<u64>()[nth]; }
};

struct memory : words {
    ringbell_region *region;

    explicit memory(size_t count, u32 access = RIGHTS)
    {
        ringbell_kernel_region local;
        ringbell_remote_region remote;
        OK(ringbell_region_allocate_gpu(nic(), 0, 8 * count, access, &region));
        OK(ringbell_region_for_kernel(region, &local));
        OK(ringbell_region_remote(region, &remote));
        here = local, there = remote;
    }
    memory(const memory &) = delete;
    ~memory() { ringbell_region_release(region); }

    words view() const { return *this; }

    // Once every kernel has ended.
    std::vector<u64> contents() const
    {
        std::vector<u64> all(here.length / 8);
        EQUAL(cudaGetLastError(), cudaSuccess);
        EQUAL(cudaDeviceSynchronize(), cudaSuccess);
        OK(ringbell_region_flush(region));
        OK(ringbell_region_copy_from_gpu(region, 0, all.data(), here.length));
        return all;
    }

    void holds_only(u64 value) const
    {
        for (u64 word : contents())
            EQUAL(word, value);
    }
};

struct loop {
    ringbell_kernel_qp *qp;
    ringbell::queue queue;

    explicit loop(u32 depth = 128, u64 timeout_ms = 0, u32 ringer = 0)
    {
        ringbell_kernel_options options = {sizeof options, timeout_ms, depth, ringer};
        ringbell_address address;
        ringbell_kernel_handle handle;
        OK(ringbell_kernel_qp_create(nic(), 0, &options, &qp));
        OK(ringbell_kernel_qp_address(qp, &address));
        OK(ringbell_kernel_qp_connect(qp, &address, nullptr));
        OK(ringbell_kernel_qp_handle(qp, &handle));
        queue = handle;
    }
    loop(const loop &) = delete;
    ~loop() { ringbell_kernel_qp_destroy(qp); }

    ringbell_result close()
    {
        ringbell_result result = ringbell_kernel_qp_close(qp);
        qp = nullptr;
        return result;
    }
};

__device__ inline u32 thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// What word `nth` of a test's data holds. It is never 0.
#define PATTERN(nth) (0x0101010101010101ull * ((nth) % 251 + 1) + (u64(nth) << 24))

#endif
