// The header's inlined calls beside the library's, which the differential test holds to libmlx5.

#include "rings.h"

enum way { EXPORTED, INLINED, NO_ROOM, MIXED };
enum { STEPS = 1500 };

static enum way way;
static uint64_t seed, turn;
static uint32_t sends_done, receives_done;

// In brackets, a name is the exported function.
#define CALL(name, ...)                                                                            \
    (way == EXPORTED || (way == MIXED && turn++ % 3 == 0) ? (name)(__VA_ARGS__) : name(__VA_ARGS__))

static uint32_t below(uint32_t limit)
{
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (seed >> 33) % limit;
}

#define SELDOM (below(40) == 0)
#define OR_NULL(pointer) (SELDOM ? NULL : (pointer))

static uint64_t mix(uint64_t sum, const void *words, size_t size)
{
    for (uint64_t word; size; size -= 8) {
        memcpy(&word, (const char *)words + size - 8, 8);
        sum = (sum ^ word) * 0x9e3779b97f4a7c15u;
        sum ^= sum >> 29;
    }
    return sum;
}

static uint64_t any_flags(void)
{
    uint64_t flags = below(2) * RINGBELL_SIGNAL | (below(3) == 0) * RINGBELL_MORE;
    flags |= below(4) ? 0 : below(2) ? RINGBELL_FENCE : RINGBELL_SOLICIT;
    flags |= below(6) ? 0 : RINGBELL_IMMEDIATE(seed);
    return flags | (SELDOM ? 1ull << below(64) : 0);
}

// Plays a NIC that has done all that was rung, and sums what the poll then reports.
static uint64_t finish(bool shared)
{
    for (; (uint16_t)sends_done != rung(); sends_done += ((be32toh(control_at(sends_done)->qpn_ds) & 63) + 3) / 4)
        if (control_at(sends_done)->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE)
            complete(MLX5_CQE_REQ, sends_done);
    for (; (uint16_t)receives_done != be32toh(shared ? nic.shared_record : nic.receive_record); receives_done++) {
        struct mlx5_cqe64 *entry = complete(MLX5_CQE_RESP_SEND, shared ? receives_done % RECEIVES : receives_done);
        entry->sop_drop_qpn = htobe32(QP + shared);
    }
    ringbell_completion found[ENTRIES];
    uint64_t sum = 0;
    for (int i = 0, count = ringbell_poll(rings.cq, found, ENTRIES); i < count; i++) {
        EQUAL(found[i].result, RINGBELL_OK);
        sum = mix(sum, &found[i].id, 8);
    }
    return sum;
}

// A request of the caller's own. A post in between voids it, and a UMR leaves a fence owed.
static uint64_t post_raw(void)
{
    ringbell_blocks blocks;
    if (ringbell_reserve(rings.sq, 1, &blocks))
        return 0;
    mlx5dv_set_ctrl_seg(blocks.first, 0, below(2) ? MLX5_OPCODE_UMR : MLX5_OPCODE_NOP, 0, 0, 0, 1, 0, 0);
    ringbell_result between = below(2) ? CALL(ringbell_send, rings.sq, &rings.word, 5, 0) : RINGBELL_FULL;
    return between * 512 + ringbell_commit(rings.sq, 6, 0);
}

static uint64_t step(ringbell_region *read_only, ringbell_rq *rq, int *posted)
{
    ringbell_slice slices[2] = {0};
    ringbell_remote_address address = {0};
    ringbell_remote_region remote = rings.remote;
    remote.access = below(8) ? ALL_RIGHTS : below(256);
    remote.length = below(8) ? remote.length : (uint64_t)below(4) << 31;
    const ringbell_region *region = OR_NULL(below(10) ? rings.region : read_only);
    size_t length = below(2) ? 8 : SELDOM ? -(size_t)below(3) : below(4) ? below(MAX_INLINE + 4) : MTU + below(2);
    size_t offset = SELDOM ? -(size_t)below(9) : below(8) ? below(700) : 1022 - length + below(4);
    uint64_t place = below(8) ? 8 * below(64) : 1022 - length + below(4), id = seed, flags = any_flags();
    ringbell_slice *slice = OR_NULL(slices);
    ringbell_remote_address *to = OR_NULL(&address);
    const ringbell_remote_region *peer = OR_NULL(&remote);
    uint64_t sum = CALL(ringbell_region_slice, region, offset, length, slice);
    sum = sum * 512 + CALL(ringbell_remote_at, peer, place, to);
    sum = mix(mix(sum, slices, sizeof slices), &address, sizeof address);

    // Exactly as long as it is said to be, so that a memory checker sees a load beyond it.
    size_t count = length > 1024 ? 1024 : length;
    uint8_t *own = malloc(count);
    for (size_t i = 0; i < count; i++)
        own[i] = id + 7 * i;
    const uint8_t *bytes = OR_NULL(own);
    ringbell_destination narrow = rings.destination;
    narrow.opaque[0] |= (uint64_t)~8u << 32;
    const ringbell_destination *whom = OR_NULL(below(4) ? &rings.destination : &narrow);
    ringbell_sq *sq = OR_NULL(rings.sq);
    size_t listed = below(8) ? 1 : below(3);
    rq = OR_NULL(rq);

    ringbell_result result;
    switch (below(13)) {
    case 0: result = CALL(ringbell_send, sq, slice, id, flags); break;
    case 1: result = CALL(ringbell_send_inline, sq, bytes, count, id, flags); break;
    case 2: result = CALL(ringbell_send_to, sq, slice, whom, id, flags); break;
    case 3: result = CALL(ringbell_send_to_inline, sq, bytes, count, whom, id, flags); break;
    case 4: result = CALL(ringbell_write, sq, slice, to, id, flags); break;
    case 5: result = CALL(ringbell_write_inline, sq, bytes, count, to, id, flags); break;
    case 6: result = CALL(ringbell_read, sq, slice, to, id, flags); break;
    case 7: result = CALL(ringbell_fetch_add, sq, slice, to, ~id, id, flags); break;
    case 8: result = CALL(ringbell_compare_swap, sq, slice, to, ~id, 3 * id, id, flags); break;
    case 9: result = CALL(ringbell_write_inline, sq, nic.memory, 8, to, id, flags); break;
    case 10: result = CALL(ringbell_write_inline, sq, nic.memory, 64, to, id, flags); break;
    default: result = CALL(ringbell_receive, rq, slice, listed, id);
    }
    free(own);
    *posted += result == RINGBELL_OK;
    return sum * 512 + result;
}

// Leaves the handles as a library would whose structs have changed.
static void take_the_room(ringbell_rq *rq)
{
    static const _Alignas(16) uint8_t zeros[sizeof(ringbell_send_cursor)];
    void *none = (void *)zeros;
    memcpy(rings.sq, (void *[]){none, none, none, none}, 4 * sizeof none);
    memcpy(rq, (void *[]){none, none}, 2 * sizeof none);
    memset(rings.region, 0, sizeof(ringbell_region_cursor));
}

// The first way's sums are the standard for the others.
static void play(int variant)
{
    static uint64_t sums[STEPS];
    uint32_t transports[] = {RINGBELL_RC, RINGBELL_UD, RINGBELL_RC, RINGBELL_UC, RINGBELL_RC};
    size_t halves[] = {256, 64, 0}, size = ringbell_doorbell_storage_size();
    bool shared = variant % 2;
    describe_rings(transports[variant % 5]);
    for (size_t i = 0; i < sizeof nic.memory; i++)
        nic.memory[i] = 3 * i + 1;
    OK(ringbell_doorbell_attach(nic.doorbell, halves[variant % 3], storage(size), size, &rings.doorbell));
    OK(ringbell_doorbell_set_one_thread(rings.doorbell, variant % 4 == 0));
    rings.send_ring.flags = variant % 5 == 2 ? RINGBELL_SQ_RESULTS_IN_CQE : 0;
    rings.send_ring.atomics = variant == 4 ? RINGBELL_ATOMICS_NONE : RINGBELL_ATOMICS_HOST_ORDER;
    // Then requests run out before blocks do.
    if (variant > 7)
        rings.send_ring.depth = 5;
    // The indices pass 16 bits and 32.
    rings.send_ring.first_index = sends_done = variant % 2 ? 0xffd0 : 0xffffffd0;
    nic.send_record = htobe32(0xffd0);
    rings.receive_ring.entry_bytes = variant % 4 ? 32 : 16;
    rings.shared_ring.entry_bytes = variant % 4 == 1 ? 32 : 64;
    receives_done = 0;
    attach_qp();
    ringbell_rq *rq = shared ? attach_shared() : rings.rq;
    if (shared)
        OK(ringbell_srq_join(rings.cq, rq, QP + 1));
    ringbell_region *read_only;
    rings.registration.access = 0;
    size = ringbell_region_storage_size();
    OK(ringbell_region_attach(rings.table, &rings.registration, storage(size), size, &read_only));
    if (way == NO_ROOM)
        take_the_room(rq);

    int posted = 0;
    seed = variant;
    for (int i = 0; i < STEPS; i++) {
        uint64_t sum = step(read_only, rq, &posted);
        if (SELDOM)
            sum ^= post_raw();
        if (below(25) == 0)
            sum ^= finish(shared);
        if (i == STEPS / 2) {
            OK(ringbell_sq_reset(rings.cq, rings.sq, NULL, NULL));
            nic.send_record = sends_done = 0;
        }
        if (i == STEPS / 2 + 20)
            OK(ringbell_sq_set_ready(rings.sq, true));
        if (i == STEPS - 300)
            OK(ringbell_sq_set_signalling(rings.sq, 5));
        sum = mix(sum, &nic, offsetof(struct visible, completions));
        sum = mix(sum, &nic.send_record, 16);
        if (way == EXPORTED)
            sums[i] = sum;
        else if (sums[i] != sum)
            failed(__FILE__, __LINE__, "way %d differs at step %d of variant %d", way, i, variant);
    }
    CHECK(posted > STEPS / 8 && posted < STEPS * 7 / 8);
}

CASE(inlined_and_exported_calls_give_the_same_bytes_doorbells_and_results)
{
    for (int variant = 0; variant < 15; variant++)
        for (way = EXPORTED; way <= MIXED; way++)
            play(variant);
}

CASE(inlined_data_of_every_length_is_packed_as_the_library_packs_it)
{
    describe_rings(RINGBELL_RC);
    rings.send_ring.max_inline = 400;
    attach_qp();
    OK(ringbell_sq_set_signalling(rings.sq, RINGBELL_SIGNALLING_MANUAL));
    for (size_t length = 1; length <= 400; length++) {
        uint8_t *bytes = storage(length), wanted[sizeof nic.sends];
        for (size_t i = 0; i < length; i++)
            bytes[i] = i % 255 + 1;
        for (way = EXPORTED; way <= INLINED; way++) {
            OK(ringbell_sq_reset(rings.cq, rings.sq, NULL, NULL));
            OK(ringbell_sq_set_ready(rings.sq, true));
            memset(nic.sends, 0xa5, sizeof nic.sends);
            // The first request after a reset is the library's.
            OK(ringbell_send(rings.sq, &rings.word, 1, 0));
            OK(CALL(ringbell_send_inline, rings.sq, bytes, length, 2, 0));
            if (way == EXPORTED)
                memcpy(wanted, nic.sends, sizeof wanted);
        }
        CHECK(!memcmp(wanted, nic.sends, sizeof wanted) && !memcmp((uint8_t *)nic.sends + 84, bytes, length));
    }
}

// A compiler may keep the cursor in registers here, and must not across a call of the library.
CASE(a_tight_loop_fills_the_ring_and_goes_on_after_a_poll)
{
    attach_rings(RINGBELL_RC);
    ringbell_sq *sq = rings.sq;
    sends_done = receives_done = 0;
    for (uint32_t lap = 0, index = 0; lap < 5; lap++) {
        uint32_t count = 0, most = lap % 2 ? 5 : 2 * BLOCKS;
        while (count < most && !ringbell_write(sq, &rings.word, &rings.to, count, RINGBELL_SIGNAL | RINGBELL_MORE))
            count++;
        EQUAL(count, lap % 2 ? 5 : BLOCKS);
        OK(ringbell_ring(sq));
        for (uint32_t end = index + count; index != end; index++)
            EQUAL(be32toh(control_at(index)->opmod_idx_opcode), index << 8 | MLX5_OPCODE_RDMA_WRITE);
        EQUAL(rung(), index);
        finish(false);
    }
}

// Nothing notes where it starts. The library finds that in the slots.
CASE(a_doorbell_names_the_last_request_whatever_its_size_and_whoever_signalled_it)
{
    for (size_t length = 4; length <= 400; length += 44)
        for (uint32_t before = 1; before < 9; before++) {
            describe_rings(RINGBELL_RC);
            rings.send_ring.max_inline = 400;
            attach_qp();
            for (uint32_t i = 0; i < before; i++)
                OK(ringbell_send(rings.sq, &rings.word, 1, RINGBELL_MORE));
            OK(ringbell_send_inline(rings.sq, nic.memory, length, 2, RINGBELL_MORE));
            memset(nic.doorbell, 0, sizeof nic.doorbell);
            OK(ringbell_ring(rings.sq));
            CHECK(!memcmp(nic.doorbell, control_at(before), 8));
        }
}

#ifndef RINGBELL_NO_INLINE
// A copy of the handle's cursors and no more, so that a call of the library would fault.
static ringbell_sq *only_the_cursors(const ringbell_sq *sq)
{
    ringbell_sq_cursors cursors;
    memcpy(&cursors, sq, sizeof cursors);
    cursors.unused = 0;
    return memcpy(storage(sizeof cursors), &cursors, sizeof cursors);
}

CASE(the_usual_calls_are_inlined_and_touch_only_the_cursors)
{
    for (int datagram = 0; datagram < 2; datagram++) {
        attach_rings(datagram ? RINGBELL_UD : RINGBELL_RC);
        OK(ringbell_sq_set_signalling(rings.sq, RINGBELL_SIGNALLING_MANUAL));
        OK(ringbell_post(rings.sq, &SIZED(ringbell_request, .operation = RINGBELL_OP_NOP)));
        ringbell_sq *sq = only_the_cursors(rings.sq);
        if (datagram) {
            OK(ringbell_send_to(sq, &rings.word, &rings.destination, 1, 0));
            OK(ringbell_send_to_inline(sq, "datagram", 8, &rings.destination, 1, 0));
        } else {
            OK(ringbell_send(sq, &rings.word, 1, RINGBELL_IMMEDIATE(1)));
            OK(ringbell_send_inline(sq, "inline", 6, 1, 0));
            OK(ringbell_write(sq, &rings.word, &rings.to, 1, RINGBELL_SIGNAL));
            OK(ringbell_write_inline(sq, nic.memory, 64, &rings.to, 1, 0));
            OK(ringbell_read(sq, &rings.word, &rings.to, 1, 0));
            OK(ringbell_fetch_add(sq, &rings.word, &rings.to, 1, 1, 0));
            OK(ringbell_compare_swap(sq, &rings.word, &rings.to, 1, 2, 1, 0));
        }
        EQUAL(rung(), datagram ? 5 : 9);

        ringbell_rq *whole = datagram ? attach_shared() : rings.rq;
        OK(ringbell_receive(whole, &rings.word, 1, 1));
        ringbell_rq *rq = memset(storage(64), 0, 64);
        memcpy(rq, whole, sizeof(ringbell_rq_cursors));
        OK(ringbell_receive(rq, &rings.word, 1, 2));
        EQUAL(rq_info(whole).outstanding, 2);
    }
}

CASE(requests_of_two_blocks_are_inlined_up_to_the_depth_and_no_further)
{
    for (uint64_t flags = 0; flags <= RINGBELL_SIGNAL; flags += RINGBELL_SIGNAL) {
        describe_rings(RINGBELL_RC);
        rings.send_ring.depth = 6;
        attach_qp();
        OK(ringbell_sq_set_signalling(rings.sq, RINGBELL_SIGNALLING_MANUAL));
        OK(ringbell_write(rings.sq, &rings.word, &rings.to, 1, 0));
        ringbell_sq *sq = only_the_cursors(rings.sq);
        for (int i = 0; i < 5; i++)
            OK(ringbell_write_inline(sq, nic.memory, 64, &rings.to, 1, flags));
        GIVES(FULL, ringbell_write_inline(rings.sq, nic.memory, 64, &rings.to, 1, flags));
        EQUAL(rung(), 11);
    }
}
#endif
