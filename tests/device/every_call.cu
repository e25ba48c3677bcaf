// Each call in each form, for the compilers to check.
#include "ringbell_device.cuh"

using namespace ringbell;

template <u32 How> __device__ result every_call(queue q, region here, remote there)
{
    ticket tickets[] = {
        q.write<How>(here, there.at(8), 64), q.write_value<How>(*here.at(16).data<float>(), there),
        q.write_signal<How>(here, there, 64, there.at(64)), q.read<How>(here, there, 64),
        q.fetch_add<How>(here, there, 1), q.so_far(),
    };
    for (ticket each : tickets)
        if (q.test<How>(each) != ok && q.wait<How>(each) != ok)
            return q.error();
    return q.wait_signal<How>(here, 1);
}

extern "C" __global__ void every_form(queue q, region here, remote there, result *results)
{
    results[0] = every_call<0>(q, here, there);
    results[1] = every_call<warp>(q, here, there);
    results[2] = every_call<unchecked>(q, here, there);
    results[3] = every_call<warp | unchecked>(q, here, there);
}
