// The kernels whose fences and scopes orderings.txt lists.
#include "ringbell_device.cuh"

using namespace ringbell;

extern "C" __global__ void put(queue q, region from, remote to) { (void)q.write<unchecked>(from, to, 8); }
extern "C" __global__ void put_warp(queue q, region from, remote to) { (void)q.write<warp | unchecked>(from, to, 8); }
extern "C" __global__ void test_ticket(queue q, ticket of, result *now) { *now = q.test(of); }

extern "C" __global__ void await_signal(queue q, region signal, result *now)
{
    q.raw.flags = 0;
    *now = q.wait_signal<unchecked>(signal, 1);
}
