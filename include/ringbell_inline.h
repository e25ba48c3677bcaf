/*
 * The usual calls of ringbell.h, inlined. ringbell.h includes this, and documents them.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Each does only what is valid and needs no decision, as `Batch::push_if_usual` does in the library.
 * All else goes to the exported function, so every check and result is the library's.
 *
 * Define RINGBELL_NO_INLINE to call the library always. No name here is for a program to use.
 */
#ifndef RINGBELL_INLINE_H
#define RINGBELL_INLINE_H

#include "ringbell.h"

#if !defined(RINGBELL_NO_INLINE) && defined(__GNUC__) && (__GNUC__ >= 6 || defined(__clang__)) &&  \
    !defined(__CUDACC__) && !defined(__NVCOMPILER) && !defined(__INTEL_COMPILER) &&                \
    defined(__LP64__) &&                                                                           \
    ((defined(__x86_64__) && defined(__SSE2__)) || (defined(__AARCH64EL__) && defined(__ARM_NEON)))

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wcast-align"
#ifdef __cplusplus
#pragma GCC diagnostic ignored "-Wold-style-cast"
extern "C" {
#else
#pragma GCC diagnostic ignored "-Wdeclaration-after-statement"
#endif

// As a compiler's intrinsics are. A program's own `inline` function may not call a `static` one.
#define RINGBELL_INLINE extern __inline__ __attribute__((__gnu_inline__, __always_inline__))
#define RINGBELL_UNLESS(holds) if (__builtin_expect(!(holds), 0))

// Sixteen bytes of a WQE. They are stored whole, or reading them back for BlueFlame would stall.
typedef uint64_t ringbell_segment_ __attribute__((__vector_size__(16), __may_alias__));
// The same, as they are stored in a ring. No cursor has a float, so such a store cannot change one.
typedef float ringbell_ring_segment_ __attribute__((__vector_size__(16)));

// The barriers and register stores of src/arch.
#ifdef __x86_64__
#define RINGBELL_VECTOR "+x"
#define RINGBELL_BEFORE_RECORD ""
#define RINGBELL_FLUSH_STORES "sfence"
#define RINGBELL_AFTER_WHOLE_LINES ""
#else
#define RINGBELL_VECTOR "+w"
#define RINGBELL_BEFORE_RECORD "dmb oshst"
#define RINGBELL_FLUSH_STORES "dmb oshst"
#define RINGBELL_AFTER_WHOLE_LINES "hint #6"
#endif
#define RINGBELL_BARRIER(instruction) __asm__ __volatile__(instruction : : : "memory")

// A block on its way to a BlueFlame register: x86-64 stores the values, and aarch64 loads them again.
typedef struct ringbell_block_ {
    ringbell_segment_ a, b, c, d;
    const ringbell_segment_ *from;
} ringbell_block_;

RINGBELL_INLINE ringbell_block_ ringbell_read_block_(const ringbell_segment_ *from)
{
    ringbell_block_ block = {from[0], from[1], from[2], from[3], from};
    return block;
}

RINGBELL_INLINE void ringbell_copy_block_(uintptr_t to, ringbell_block_ block)
{
#ifdef __x86_64__
    volatile ringbell_segment_ *place = (volatile ringbell_segment_ *)to;
    place[0] = block.a;
    place[1] = block.b;
    place[2] = block.c;
    place[3] = block.d;
#else
    // One store of 64 bytes, since an Arm core may not combine narrower ones.
    __asm__ __volatile__("ld4 {v28.2d, v29.2d, v30.2d, v31.2d}, [%1]\n\t"
                         "st4 {v28.2d, v29.2d, v30.2d, v31.2d}, [%0]"
                         :
                         : "r"(to), "r"(block.from)
                         : "v28", "v29", "v30", "v31", "memory");
#endif
}

// Precedes each call of the library, so that one which is too old to have cursors does not load.
RINGBELL_INLINE void ringbell_needs_cursors_(void)
{
    __asm__ __volatile__("" : : "r"(&ringbell_no_cursors));
}

RINGBELL_INLINE ringbell_segment_ ringbell_words_(uint64_t low, uint64_t high)
{
    ringbell_segment_ segment = {low, high};
    return segment;
}

RINGBELL_INLINE ringbell_segment_ ringbell_segment_at_(const uint64_t *words)
{
    return *(const ringbell_segment_ *)words;
}

RINGBELL_INLINE void ringbell_put_(ringbell_segment_ *place, ringbell_segment_ segment)
{
    __asm__("" : RINGBELL_VECTOR(segment));
    *(ringbell_ring_segment_ *)place = (ringbell_ring_segment_)segment;
}

// As `ringbell_put_`, into a slice or a remote address.
RINGBELL_INLINE void ringbell_keep_(uint64_t *words, ringbell_segment_ segment)
{
    __asm__("" : RINGBELL_VECTOR(segment));
    *(ringbell_segment_ *)words = segment;
}

RINGBELL_INLINE volatile ringbell_slot *ringbell_slot_at_(ringbell_ledger *ledger, size_t offset)
{
    char *base = (char *)ledger + offset;
    // Hidden, so that the ledger's size becomes part of each store's address.
    __asm__("" : "+r"(base));
    return (ringbell_slot *)(base + sizeof *ledger);
}

// Tells the poller and the doorbell record of everything before `position`.
RINGBELL_INLINE void ringbell_publish_(ringbell_ledger *ledger, uint32_t *record, uint64_t position)
{
    __atomic_store_n(&ledger->published, position, __ATOMIC_RELEASE);
    RINGBELL_BARRIER(RINGBELL_BEFORE_RECORD);
    *(volatile uint32_t *)record = __builtin_bswap32((uint16_t)position);
}

// ---- Slices and remote addresses. docs/abi.md gives their words.

RINGBELL_INLINE ringbell_result ringbell_region_slice_(const ringbell_region *region, size_t offset,
                                                       size_t length, ringbell_slice *slice)
{
    const ringbell_region_cursor *cursor = (const ringbell_region_cursor *)region;
    size_t end;
    RINGBELL_UNLESS(region && slice && length - 1 < RINGBELL_WIRE_MAX_MESSAGE &&
                    !__builtin_add_overflow(offset, length, &end) && end <= cursor->length) {
        ringbell_needs_cursors_();
        return ringbell_region_slice(region, offset, length, slice);
    }
    uint64_t writable = length & cursor->writable;
    ringbell_keep_(slice->opaque,
                  ringbell_words_(cursor->key | __builtin_bswap32((uint32_t)length),
                                  __builtin_bswap64(cursor->address + offset)));
    slice->opaque[2] = length;
    slice->opaque[3] = writable;
    return RINGBELL_OK;
}

RINGBELL_INLINE ringbell_result ringbell_remote_at_(const ringbell_remote_region *remote,
                                                    uint64_t offset,
                                                    ringbell_remote_address *address)
{
    RINGBELL_UNLESS(remote && address && offset <= remote->length) {
        ringbell_needs_cursors_();
        return ringbell_remote_at(remote, offset, address);
    }
    uint64_t remaining = remote->length - offset, rights = remote->access & RINGBELL_WIRE_RIGHTS;
    ringbell_keep_(address->opaque,
                  ringbell_words_(__builtin_bswap64(remote->address + offset),
                                  __builtin_bswap32(remote->key)));
    address->opaque[2] = rights & RINGBELL_ACCESS_REMOTE_WRITE ? remaining : 0;
    address->opaque[3] = (remaining >> 32 ? 0xffffffff : remaining) | rights << 32;
    return RINGBELL_OK;
}

// ---- Inline data, as `Inline::encode` packs it. No load leaves the caller's bytes.

RINGBELL_INLINE uint64_t ringbell_load_(const uint8_t *bytes, size_t count)
{
    uint64_t word = 0;
    __builtin_memcpy(&word, bytes, count);
    return word;
}

RINGBELL_INLINE ringbell_segment_ ringbell_load_16_(const uint8_t *bytes)
{
    ringbell_segment_ segment;
    __builtin_memcpy(&segment, bytes, sizeof segment);
    return segment;
}

// The last `count` bytes before `end`, from 1 to 8 of them, where 8 may be read.
RINGBELL_INLINE uint64_t ringbell_load_last_(const uint8_t *end, size_t count)
{
    return ringbell_load_(end - 8, 8) >> (64 - 8 * count);
}

RINGBELL_INLINE uint32_t ringbell_inline_segments_(size_t length)
{
    return (uint32_t)(length + 4 + 15) / 16;
}

// A 4-byte header, `length` bytes, which is not 0, and zeros to the end of a segment.
RINGBELL_INLINE void ringbell_pack_(ringbell_segment_ *to, const void *data, size_t length)
{
    const uint8_t *bytes = (const uint8_t *)data;
    // Or a compiler that knows the buffer's size warns of the branches for longer ones.
    __asm__("" : "+r"(bytes));
    const uint8_t *end = bytes + length;
    uint64_t header = __builtin_bswap32(RINGBELL_WIRE_INLINE | (uint32_t)length);
    if (length < 4) {
        uint64_t few = (uint64_t)bytes[0] | (uint64_t)bytes[length / 2] << 8 * (length / 2) |
                       (uint64_t)end[-1] << 8 * (length - 1);
        ringbell_put_(to, ringbell_words_(header | few << 32, 0));
        return;
    }
    uint64_t low = header | ringbell_load_(bytes, 4) << 32;
    if (length <= 8) {
        ringbell_put_(to, ringbell_words_(low, ringbell_load_(end - 4, 4) >> 8 * (8 - length)));
        return;
    }
    if (length <= 12) {
        ringbell_put_(to, ringbell_words_(low, ringbell_load_last_(end, length - 4)));
        return;
    }
    ringbell_put_(to++, ringbell_words_(low, ringbell_load_(bytes + 4, 8)));
    size_t left = length - 12;
    // clang unrolls it for a constant length unasked, and does worse if asked.
#if !defined(__clang__) && __GNUC__ >= 8
#pragma GCC unroll 4
#endif
    for (; left > 16; left -= 16)
        ringbell_put_(to++, ringbell_load_16_(end - left));
    if (left <= 8)
        ringbell_put_(to, ringbell_words_(ringbell_load_last_(end, left), 0));
    else
        ringbell_put_(to, ringbell_words_(ringbell_load_(end - left, 8),
                                          ringbell_load_last_(end, left - 8)));
}

// ---- Send requests.

// The next request's place in the ring.
typedef struct ringbell_wqe_ {
    ringbell_send_cursor *cursor;
    ringbell_segment_ *segments;
    ringbell_ledger *ledger;
    volatile ringbell_slot *slot;
    uint64_t start, end, control;
    uint32_t mask, stop, blocks;
} ringbell_wqe_;

// With no branch here, and none before `ringbell_next_`, gcc keeps a cursor in registers through a loop.
RINGBELL_INLINE const ringbell_sq_cursors *ringbell_cursors_(const ringbell_sq *sq)
{
    uintptr_t if_null = -(uintptr_t)!sq & (uintptr_t)&ringbell_no_cursors;
    return (const ringbell_sq_cursors *)((uintptr_t)sq | if_null);
}

RINGBELL_INLINE ringbell_wqe_ ringbell_next_(ringbell_send_cursor *cursor, uint64_t flags)
{
    uint32_t stop = cursor->stops[(flags & RINGBELL_SIGNAL) != 0];
    ringbell_wqe_ wqe = {cursor, (ringbell_segment_ *)cursor->ring, cursor->ledger, 0, cursor->head, 0,
                         cursor->control, cursor->mask, stop, 0};
    return wqe;
}

RINGBELL_INLINE bool ringbell_within_bound_(const ringbell_wqe_ *wqe, uint32_t last, uint64_t flags)
{
    const ringbell_send_bound *bound = &wqe->cursor->bounds[(flags & RINGBELL_SIGNAL) != 0];
    uint32_t requests = (uint32_t)wqe->start - (uint32_t)(wqe->start >> 32);
    return last < bound->index && (requests - bound->requests) >> 31;
}

// Takes the place for a request of `segments`, and writes its slot and its control segment. It
// changes nothing if the flags are wrong, or if the library must find room, signal or fence.
RINGBELL_INLINE bool ringbell_begin_(ringbell_wqe_ *wqe, uint32_t opcode, uint32_t segments, uint64_t id,
                                     uint64_t flags)
{
    const uint64_t control_flags = RINGBELL_SOLICIT | RINGBELL_SIGNAL | RINGBELL_FENCE;
    uint64_t others = flags & ~(control_flags | RINGBELL_MORE);
    uint64_t high = (flags & control_flags) << 24;
    if (others) {
        RINGBELL_UNLESS((opcode == RINGBELL_WIRE_SEND || opcode == RINGBELL_WIRE_WRITE) &&
                        (uint32_t)others == RINGBELL_HAS_IMMEDIATE)
            return false;
        opcode |= RINGBELL_WIRE_WITH_IMMEDIATE;
        high |= (uint64_t)__builtin_bswap32((uint32_t)(flags >> 32)) << 32;
    }
    uint32_t index = (uint32_t)wqe->start, later_blocks = (segments - 1) / 4;
    RINGBELL_UNLESS(index + later_blocks < wqe->stop) {
        if (!later_blocks || !ringbell_within_bound_(wqe, index + later_blocks, flags))
            return false;
    }

    size_t offset = (size_t)(index & wqe->mask) * sizeof(ringbell_slot);
    // Hidden, so that one number addresses both the slot and the block.
    __asm__("" : "+r"(offset));
    wqe->segments = (ringbell_segment_ *)((char *)wqe->segments + 4 * offset);
    wqe->blocks = 1 + later_blocks;
    wqe->cursor->head = wqe->end = wqe->start + wqe->blocks + ((uint64_t)later_blocks << 32);
    wqe->slot = ringbell_slot_at_(wqe->ledger, offset);
    wqe->slot->id = id;
    wqe->slot->state = wqe->end;

    uint64_t place = wqe->control | (__builtin_bswap32(index) >> 8 & 0xffff00);
    uint64_t low = (uint64_t)opcode << 24 | (uint64_t)segments << 56;
    ringbell_put_(wqe->segments, ringbell_words_(place, 0) | ringbell_words_(low, high));
    return true;
}

// Publishes the request, and gives the register's next half, which may be written at once.
RINGBELL_INLINE uintptr_t ringbell_begin_ring_(ringbell_doorbell_cursor *doorbell, const ringbell_wqe_ *wqe)
{
    uintptr_t half = doorbell->next_half;
    doorbell->next_half = half ^ doorbell->half_bytes;
    ringbell_publish_(wqe->ledger, wqe->cursor->record, wqe->end);
    RINGBELL_BARRIER(RINGBELL_FLUSH_STORES);
    return half;
}

// Rings unless there is more to come, as `Poster::ring` does. The library takes a register's lock.
RINGBELL_INLINE ringbell_result ringbell_end_(ringbell_sq *sq, const ringbell_wqe_ *wqe, uint64_t flags)
{
    if (flags & RINGBELL_MORE)
        return RINGBELL_OK;
    ringbell_doorbell_cursor *doorbell = ((const ringbell_sq_cursors *)sq)->doorbell;
    size_t bytes = (size_t)wqe->blocks * 64;
    if (*(volatile uint64_t *)&wqe->ledger->published != wqe->start || doorbell->half_bytes < bytes) {
        RINGBELL_UNLESS(!doorbell->lock)
            return ringbell_ring(sq);
        uint64_t control = wqe->segments[0][0];
        *(volatile uint64_t *)ringbell_begin_ring_(doorbell, wqe) = control;
        // Without this a part of a line can linger in the CPU, or merge with the next write.
        RINGBELL_BARRIER(RINGBELL_FLUSH_STORES);
        return RINGBELL_OK;
    }
    // Read before the barriers, so that the compiler can take them from its registers.
    size_t early = __builtin_constant_p(bytes) && bytes > 64 ? 128 : 64;
    ringbell_block_ first = ringbell_read_block_(wqe->segments);
    ringbell_block_ second = ringbell_read_block_(wqe->segments + (early - 64) / 16);
    // Among many QPs these are out of the cache, and the next post's fence waits for them.
    __builtin_prefetch(wqe->segments + 4 * wqe->blocks, 1);
    __builtin_prefetch((const void *)(uintptr_t)(wqe->slot + wqe->blocks), 1);
    uintptr_t half = ringbell_begin_ring_(doorbell, wqe);
    ringbell_copy_block_(half, first);
    if (early > 64)
        ringbell_copy_block_(half + 64, second);
    for (size_t at = early; at < bytes; at += 64)
        ringbell_copy_block_(half + at, ringbell_read_block_(wqe->segments + at / 16));
    // Even an empty barrier would cost gcc a jump, and volatile stores keep their order without one.
    if (doorbell->may_move)
        RINGBELL_BARRIER(RINGBELL_FLUSH_STORES);
    else if (sizeof RINGBELL_AFTER_WHOLE_LINES > 1)
        RINGBELL_BARRIER(RINGBELL_AFTER_WHOLE_LINES);
    return RINGBELL_OK;
}

// In each test of a length, subtracting 1 sends an empty one to the library too.

RINGBELL_INLINE bool ringbell_fits_inline_(const ringbell_send_cursor *cursor, size_t length)
{
    return length - 1 < RINGBELL_WIRE_MAX_INLINE && (uint32_t)length <= cursor->max_inline;
}

// The library signals a request whose result the NIC may put in a CQE.
RINGBELL_INLINE bool ringbell_gets_result_(const ringbell_send_cursor *cursor, uint64_t flags)
{
    return flags & RINGBELL_SIGNAL || !cursor->results_in_cqe;
}

RINGBELL_INLINE bool ringbell_reaches_(const ringbell_remote_address *address, uint32_t right,
                                       uint64_t length)
{
    return address->opaque[3] >> 32 & right && length - 1 < (uint32_t)address->opaque[3];
}

RINGBELL_INLINE bool ringbell_fits_datagram_(const ringbell_send_cursor *cursor,
                                             const ringbell_destination *to, uint64_t length)
{
    return length - 1 < cursor->max_message && length <= (uint32_t)~(to->opaque[0] >> 32);
}

RINGBELL_INLINE void ringbell_put_destination_(ringbell_segment_ *place, const ringbell_destination *to)
{
    // Without the peer's MTU, which lies in a reserved word.
    ringbell_put_(place, ringbell_segment_at_(to->opaque) & ringbell_words_(0xffffffff, ~(uint64_t)0));
    ringbell_put_(place + 1, ringbell_segment_at_(to->opaque + 2));
    ringbell_put_(place + 2, ringbell_segment_at_(to->opaque + 4));
}

RINGBELL_INLINE ringbell_result ringbell_send_(ringbell_sq *sq, const ringbell_slice *data,
                                               uint64_t id, uint64_t flags)
{
    ringbell_wqe_ wqe = ringbell_next_(ringbell_cursors_(sq)->connected, flags);
    RINGBELL_UNLESS(data && data->opaque[2] && ringbell_begin_(&wqe, RINGBELL_WIRE_SEND, 2, id, flags)) {
        ringbell_needs_cursors_();
        return ringbell_send(sq, data, id, flags);
    }
    ringbell_put_(wqe.segments + 1, ringbell_segment_at_(data->opaque));
    return ringbell_end_(sq, &wqe, flags);
}

RINGBELL_INLINE ringbell_result ringbell_send_inline_(ringbell_sq *sq, const void *data,
                                                      size_t length, uint64_t id, uint64_t flags)
{
    ringbell_wqe_ wqe = ringbell_next_(ringbell_cursors_(sq)->connected, flags);
    RINGBELL_UNLESS(data && ringbell_fits_inline_(wqe.cursor, length) &&
                    ringbell_begin_(&wqe, RINGBELL_WIRE_SEND,
                                    1 + ringbell_inline_segments_(length), id, flags)) {
        ringbell_needs_cursors_();
        return ringbell_send_inline(sq, data, length, id, flags);
    }
    ringbell_pack_(wqe.segments + 1, data, length);
    return ringbell_end_(sq, &wqe, flags);
}

RINGBELL_INLINE ringbell_result ringbell_send_to_(ringbell_sq *sq, const ringbell_slice *data,
                                                  const ringbell_destination *to, uint64_t id,
                                                  uint64_t flags)
{
    ringbell_wqe_ wqe = ringbell_next_(ringbell_cursors_(sq)->datagram, flags);
    RINGBELL_UNLESS(data && to &&
                    ringbell_fits_datagram_(wqe.cursor, to, data->opaque[2]) &&
                    ringbell_begin_(&wqe, RINGBELL_WIRE_SEND, 5, id, flags)) {
        ringbell_needs_cursors_();
        return ringbell_send_to(sq, data, to, id, flags);
    }
    ringbell_put_destination_(wqe.segments + 1, to);
    ringbell_put_(wqe.segments + 4, ringbell_segment_at_(data->opaque));
    return ringbell_end_(sq, &wqe, flags);
}

RINGBELL_INLINE ringbell_result ringbell_send_to_inline_(ringbell_sq *sq, const void *data,
                                                         size_t length,
                                                         const ringbell_destination *to,
                                                         uint64_t id, uint64_t flags)
{
    ringbell_wqe_ wqe = ringbell_next_(ringbell_cursors_(sq)->datagram, flags);
    RINGBELL_UNLESS(data && to && ringbell_fits_inline_(wqe.cursor, length) &&
                    ringbell_fits_datagram_(wqe.cursor, to, length) &&
                    ringbell_begin_(&wqe, RINGBELL_WIRE_SEND,
                                    4 + ringbell_inline_segments_(length), id, flags)) {
        ringbell_needs_cursors_();
        return ringbell_send_to_inline(sq, data, length, to, id, flags);
    }
    ringbell_put_destination_(wqe.segments + 1, to);
    ringbell_pack_(wqe.segments + 4, data, length);
    return ringbell_end_(sq, &wqe, flags);
}

RINGBELL_INLINE ringbell_result ringbell_write_(ringbell_sq *sq, const ringbell_slice *data,
                                                const ringbell_remote_address *to, uint64_t id,
                                                uint64_t flags)
{
    ringbell_wqe_ wqe = ringbell_next_(ringbell_cursors_(sq)->connected, flags);
    RINGBELL_UNLESS(data && to && data->opaque[2] - 1 < to->opaque[2] &&
                    ringbell_begin_(&wqe, RINGBELL_WIRE_WRITE, 3, id, flags)) {
        ringbell_needs_cursors_();
        return ringbell_write(sq, data, to, id, flags);
    }
    ringbell_put_(wqe.segments + 1, ringbell_segment_at_(to->opaque));
    ringbell_put_(wqe.segments + 2, ringbell_segment_at_(data->opaque));
    return ringbell_end_(sq, &wqe, flags);
}

RINGBELL_INLINE ringbell_result ringbell_write_inline_(ringbell_sq *sq, const void *data,
                                                       size_t length,
                                                       const ringbell_remote_address *to,
                                                       uint64_t id, uint64_t flags)
{
    ringbell_wqe_ wqe = ringbell_next_(ringbell_cursors_(sq)->connected, flags);
    RINGBELL_UNLESS(data && to && length <= to->opaque[2] &&
                    ringbell_fits_inline_(wqe.cursor, length) &&
                    ringbell_begin_(&wqe, RINGBELL_WIRE_WRITE,
                                    2 + ringbell_inline_segments_(length), id, flags)) {
        ringbell_needs_cursors_();
        return ringbell_write_inline(sq, data, length, to, id, flags);
    }
    ringbell_put_(wqe.segments + 1, ringbell_segment_at_(to->opaque));
    ringbell_pack_(wqe.segments + 2, data, length);
    return ringbell_end_(sq, &wqe, flags);
}

RINGBELL_INLINE ringbell_result ringbell_read_(ringbell_sq *sq, const ringbell_slice *buffer,
                                               const ringbell_remote_address *from, uint64_t id,
                                               uint64_t flags)
{
    ringbell_wqe_ wqe = ringbell_next_(ringbell_cursors_(sq)->reliable, flags);
    RINGBELL_UNLESS(buffer && from &&
                    ringbell_reaches_(from, RINGBELL_ACCESS_REMOTE_READ, buffer->opaque[3]) &&
                    ringbell_gets_result_(wqe.cursor, flags) &&
                    ringbell_begin_(&wqe, RINGBELL_WIRE_READ, 3, id, flags)) {
        ringbell_needs_cursors_();
        return ringbell_read(sq, buffer, from, id, flags);
    }
    ringbell_put_(wqe.segments + 1, ringbell_segment_at_(from->opaque));
    ringbell_put_(wqe.segments + 2, ringbell_segment_at_(buffer->opaque));
    return ringbell_end_(sq, &wqe, flags);
}

RINGBELL_INLINE bool ringbell_atomic_(ringbell_wqe_ *wqe, uint32_t opcode,
                                      const ringbell_slice *result,
                                      const ringbell_remote_address *target, uint64_t compare,
                                      uint64_t swap_add, uint64_t id, uint64_t flags)
{
    RINGBELL_UNLESS(result && target && result->opaque[3] == 8 &&
                    ringbell_reaches_(target, RINGBELL_ACCESS_REMOTE_ATOMIC, 8) &&
                    (target->opaque[0] >> 56) % 8 == 0 &&
                    ringbell_gets_result_(wqe->cursor, flags) &&
                    ringbell_begin_(wqe, opcode, 4, id, flags)) {
        ringbell_needs_cursors_();
        return false;
    }
    ringbell_put_(wqe->segments + 1, ringbell_segment_at_(target->opaque));
    ringbell_put_(wqe->segments + 2,
                  ringbell_words_(__builtin_bswap64(swap_add), __builtin_bswap64(compare)));
    ringbell_put_(wqe->segments + 3, ringbell_segment_at_(result->opaque));
    return true;
}

RINGBELL_INLINE ringbell_result ringbell_fetch_add_(ringbell_sq *sq, const ringbell_slice *result,
                                                    const ringbell_remote_address *target,
                                                    uint64_t addend, uint64_t id, uint64_t flags)
{
    ringbell_wqe_ wqe = ringbell_next_(ringbell_cursors_(sq)->atomic, flags);
    RINGBELL_UNLESS(ringbell_atomic_(&wqe, RINGBELL_WIRE_FETCH_ADD, result, target, 0, addend, id, flags))
        return ringbell_fetch_add(sq, result, target, addend, id, flags);
    return ringbell_end_(sq, &wqe, flags);
}

RINGBELL_INLINE ringbell_result ringbell_compare_swap_(ringbell_sq *sq, const ringbell_slice *result,
                                                       const ringbell_remote_address *target,
                                                       uint64_t expected, uint64_t desired,
                                                       uint64_t id, uint64_t flags)
{
    ringbell_wqe_ wqe = ringbell_next_(ringbell_cursors_(sq)->atomic, flags);
    RINGBELL_UNLESS(ringbell_atomic_(&wqe, RINGBELL_WIRE_COMPARE_SWAP, result, target, expected,
                                     desired, id, flags))
        return ringbell_compare_swap(sq, result, target, expected, desired, id, flags);
    return ringbell_end_(sq, &wqe, flags);
}

// ---- Receives. A list that is shorter than its entry is ended, or stale slices would be live.

RINGBELL_INLINE ringbell_segment_ ringbell_terminator_(void)
{
    return ringbell_words_((uint64_t)__builtin_bswap32(RINGBELL_WIRE_INVALID_KEY) << 32, 0);
}

RINGBELL_INLINE bool ringbell_receive_own_(ringbell_receive_cursor *cursor,
                                           const ringbell_slice *slice, uint64_t id)
{
    ringbell_slot *slot = cursor->slot;
    if (slot == cursor->end_slot)
        return false;
    char *entry = (char *)cursor->entry;
    cursor->slot = slot + 1;
    cursor->entry = entry + cursor->entry_bytes;
    uint64_t posted = cursor->end - (uint64_t)(cursor->end_slot - (slot + 1));
    ringbell_put_((ringbell_segment_ *)(entry + cursor->after_one), ringbell_terminator_());
    ringbell_put_((ringbell_segment_ *)entry, ringbell_segment_at_(slice->opaque));
    *(volatile uint64_t *)&slot->id = id;
    ringbell_publish_(cursor->ledger, cursor->record, posted);
    return true;
}

RINGBELL_INLINE bool ringbell_receive_shared_(ringbell_shared_cursor *cursor,
                                              const ringbell_slice *slice, uint64_t id)
{
    uint64_t posted = cursor->posted;
    RINGBELL_UNLESS(posted < cursor->stop)
        return false;
    ringbell_ledger *ledger = cursor->ledger;
    size_t mask = cursor->mask, stride = cursor->stride;
    // After the slots comes the queue of free entries.
    volatile uint64_t *words = &ringbell_slot_at_(ledger, (mask + 1) * sizeof(ringbell_slot))->id;
    size_t entry = (uint32_t)words[posted & mask];
    ringbell_segment_ *list = (ringbell_segment_ *)cursor->ring + entry * stride + 1;
    cursor->posted = posted + 1;
    ringbell_slot_at_(ledger, entry * sizeof(ringbell_slot))->id = id;
    if (stride > 2)
        ringbell_put_(list + 1, ringbell_terminator_());
    ringbell_put_(list, ringbell_segment_at_(slice->opaque));
    ringbell_publish_(ledger, cursor->record, posted + 1);
    return true;
}

RINGBELL_INLINE ringbell_result ringbell_receive_(ringbell_rq *rq, const ringbell_slice *slices,
                                                  size_t count, uint64_t id)
{
    ringbell_rq_cursors *handle = (ringbell_rq_cursors *)rq;
    RINGBELL_UNLESS(rq && slices && count == 1 && slices->opaque[3] &&
                    (ringbell_receive_own_(handle->own, slices, id) ||
                     ringbell_receive_shared_(handle->shared, slices, id))) {
        ringbell_needs_cursors_();
        return ringbell_receive(rq, slices, count, id);
    }
    return RINGBELL_OK;
}

#ifdef __cplusplus
}
#endif
#pragma GCC diagnostic pop

#undef RINGBELL_INLINE
#undef RINGBELL_UNLESS
#undef RINGBELL_VECTOR
#undef RINGBELL_BEFORE_RECORD
#undef RINGBELL_FLUSH_STORES
#undef RINGBELL_AFTER_WHOLE_LINES
#undef RINGBELL_BARRIER

// A name with no arguments after it, as in `&ringbell_write`, is still the exported function.
#define ringbell_region_slice(...) ringbell_region_slice_(__VA_ARGS__)
#define ringbell_remote_at(...) ringbell_remote_at_(__VA_ARGS__)
#define ringbell_send(...) ringbell_send_(__VA_ARGS__)
#define ringbell_send_inline(...) ringbell_send_inline_(__VA_ARGS__)
#define ringbell_send_to(...) ringbell_send_to_(__VA_ARGS__)
#define ringbell_send_to_inline(...) ringbell_send_to_inline_(__VA_ARGS__)
#define ringbell_write(...) ringbell_write_(__VA_ARGS__)
#define ringbell_write_inline(...) ringbell_write_inline_(__VA_ARGS__)
#define ringbell_read(...) ringbell_read_(__VA_ARGS__)
#define ringbell_fetch_add(...) ringbell_fetch_add_(__VA_ARGS__)
#define ringbell_compare_swap(...) ringbell_compare_swap_(__VA_ARGS__)
#define ringbell_receive(...) ringbell_receive_(__VA_ARGS__)

#endif
#endif
