// Enough of CUDA to run a kernel on the CPU: a thread for each of its threads, in warps of 32. GPU
// memory is the stand-in driver's, with `on_host=1`. check.sh turns <<<...>>> into `launch`.
#ifndef EMULATE_H
#define EMULATE_H

#define queue queue_of_one_lane
#include <ringbell_device.cuh>
#undef queue

#include <dlfcn.h>
#include <memory>
#include <pthread.h>
#include <thread>
#include <unistd.h>
#include <utility>
#include <vector>

#define __global__
#define __device__

struct dimension {
    unsigned x;
};
inline thread_local dimension threadIdx, blockIdx, blockDim, gridDim;

template <class... Arguments> int stand_in(const char *name, Arguments... arguments)
{
    static void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...);
}

struct warp_state {
    pthread_barrier_t barrier;
    // Used in turn, so that one barrier is enough for each exchange.
    ringbell::u64 values[2][32];
    // For a machine that holds each lane's stores back.
    std::vector<std::pair<ringbell::u64, ringbell::detail::segment>> stores[32];

    warp_state() { pthread_barrier_init(&barrier, nullptr, 32); }
};
inline thread_local warp_state *own_warp;

struct with_warps : ringbell::detail::native {
    enum : ringbell::u32 { lanes = 32 };
    static ringbell::u32 lane() { return threadIdx.x % lanes; }

    static const ringbell::u64 *gather(ringbell::u64 value)
    {
        static thread_local unsigned exchanges;
        ringbell::u64 *values = own_warp->values[exchanges++ % 2];
        values[lane()] = value;
        pthread_barrier_wait(&own_warp->barrier);
        return values;
    }

    static ringbell::u64 share(ringbell::u64 value, ringbell::u32 from) { return gather(value)[from]; }

    static ringbell::u32 first(bool holds)
    {
        const ringbell::u64 *votes = gather(holds);
        for (ringbell::u32 nth = 0; nth < lanes; nth++)
            if (votes[nth])
                return nth;
        return 0;
    }
};

namespace ringbell {
typedef basic_queue<with_warps> queue;
}

template <class Kernel> auto launch(Kernel kernel, unsigned blocks, unsigned threads)
{
    return [=](auto... arguments) {
        stand_in("stand_in_add_threads", int(blocks * threads));
        std::shared_ptr<warp_state> warp;
        for (unsigned nth = 0; nth < blocks * threads; nth++) {
            if (nth % threads % 32 == 0)
                warp = std::make_shared<warp_state>();
            std::thread([=] {
                threadIdx = {nth % threads}, blockIdx = {nth / threads}, blockDim = {threads}, gridDim = {blocks};
                own_warp = warp.get();
                kernel(arguments...);
                stand_in("stand_in_add_threads", -1);
            }).detach();
        }
    };
}

enum cudaError_t { cudaSuccess };
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char *cudaGetErrorString(cudaError_t) { return "no error"; }

inline cudaError_t cudaDeviceSynchronize()
{
    while (stand_in("stand_in_add_threads", 0))
        usleep(200);
    return cudaSuccess;
}

#endif
