// One unchecked put, whose instructions check.sh counts.
#include "ringbell_device.cuh"

extern "C" __global__ void put(ringbell::queue queue, ringbell::region from, ringbell::remote to, unsigned bytes)
{
    (void)queue.write<ringbell::unchecked>(from, to, bytes);
}
