// Each inlined call, as C and as C++, for header.sh to compile and read.

#include <ringbell.h>

#ifdef __cplusplus
extern "C" {
#endif

// A function with external linkage may be `inline` and still make the calls.
inline int one_write(ringbell_sq *sq, const ringbell_slice *data, const ringbell_remote_address *to)
{
    return ringbell_write(sq, data, to, 1, RINGBELL_SIGNAL);
}

#ifdef ONE_WRITE
int lone(ringbell_sq *sq, const ringbell_slice *data, const ringbell_remote_address *to)
{
    return ringbell_write(sq, data, to, 1, RINGBELL_SIGNAL);
}
#else
int each(ringbell_sq *sq, ringbell_rq *rq, const ringbell_region *region,
         const ringbell_remote_region *remote, const ringbell_destination *whom, size_t length,
         uint64_t flags)
{
    ringbell_slice slice;
    ringbell_remote_address at;
    char few[3] = {1, 2, 3}, many[100] = {4};
    ringbell_result (*exported)(ringbell_sq *, const ringbell_slice *, uint64_t, uint64_t) = &ringbell_send;
    return ringbell_region_slice(region, 0, length, &slice) || ringbell_remote_at(remote, length, &at) ||
           ringbell_send(sq, &slice, 1, flags) || exported(sq, &slice, 1, flags) ||
           ringbell_send_inline(sq, few, length, 1, 0) || ringbell_send_inline(sq, NULL, 0, 1, 0) ||
           ringbell_send_to(sq, &slice, whom, 1, RINGBELL_MORE) ||
           ringbell_send_to_inline(sq, few, sizeof few, whom, 1, RINGBELL_IMMEDIATE(7)) ||
           ringbell_write_inline(sq, many, sizeof many, &at, 1, flags) ||
           ringbell_write(sq, &slice, &at, 1, flags) || ringbell_read(sq, &slice, &at, 1, flags) ||
           ringbell_fetch_add(sq, &slice, &at, 1, 1, flags) ||
           ringbell_compare_swap(sq, &slice, &at, 1, 2, 1, flags) || ringbell_receive(rq, &slice, 1, 1);
}
#endif

#ifdef __cplusplus
}
#endif
