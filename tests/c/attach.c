// Attaching plain rings: what is refused, and that a refusal changes nothing.

#include "link.h"

// Each call's arguments around its storage, so that one macro can vary that.
#define TABLE(...) ringbell_region_table_init(__VA_ARGS__, &nic.out.table)
#define REGION(it, ...) ringbell_region_attach(rings.table, it, __VA_ARGS__, &nic.out.region)
#define CQ(it, ...) ringbell_cq_attach(rings.table, it, __VA_ARGS__, &nic.out.cq)
#define DOORBELL(it, half, ...) ringbell_doorbell_attach(it, half, __VA_ARGS__, &nic.out.doorbell)
#define SQ(it, ...) ringbell_sq_attach(rings.cq, it, rings.doorbell, __VA_ARGS__, &nic.out.sq)
#define RQ(it, ...) ringbell_rq_attach(rings.cq, it, __VA_ARGS__, &nic.out.rq)
#define SRQ(it, ...) ringbell_srq_attach(it, __VA_ARGS__, &nic.out.rq)

enum { AMPLE = 1 << 16 };

// `call` uses `place` and `size`. It takes what was asked for, and nothing less.
#define NEEDS_STORAGE(asked, call)                                                                 \
    do {                                                                                           \
        size_t size = asked;                                                                       \
        char *place = NULL;                                                                        \
        EQUAL(size % ringbell_storage_alignment(), 0);                                             \
        REFUSES(NULL_POINTER, call);                                                               \
        place = (char *)storage(size + 8) + 8;                                                     \
        REFUSES(STORAGE_MISALIGNED, call);                                                         \
        for (place = storage(size), size = 0; size < (asked); size += size ? 64 : 63)              \
            REFUSES(STORAGE_TOO_SMALL, call);                                                      \
        size = SIZE_MAX;                                                                           \
        REFUSES(BAD_ARGUMENT, call);                                                               \
        size = asked;                                                                              \
        OK(call);                                                                                  \
    } while (0)

CASE(storage_must_be_there_aligned_and_long_enough)
{
    describe_rings(RINGBELL_RC);
    NEEDS_STORAGE(ringbell_region_table_storage_size(0), TABLE(place, size));
    NEEDS_STORAGE(ringbell_region_storage_size(), REGION(&rings.registration, place, size));
    NEEDS_STORAGE(ringbell_cq_storage_size(1), CQ(&rings.completion_ring, place, size));
    NEEDS_STORAGE(ringbell_doorbell_storage_size(), DOORBELL(nic.doorbell, 0, place, size));
    NEEDS_STORAGE(ringbell_sq_storage_size(BLOCKS), SQ(&rings.send_ring, place, size));
    NEEDS_STORAGE(ringbell_rq_storage_size(RECEIVES), RQ(&rings.receive_ring, place, size));
    NEEDS_STORAGE(ringbell_srq_storage_size(RECEIVES), SRQ(&rings.shared_ring, place, size));
}

CASE(storage_sizes_do_not_wrap)
{
    size_t (*sizes[])(uint32_t) = {
        ringbell_region_table_storage_size, ringbell_cq_storage_size,  ringbell_sq_storage_size,
        ringbell_rq_storage_size,           ringbell_srq_storage_size,
    };
    for (size_t i = 0; i < COUNT(sizes); i++)
        CHECK(sizes[i](0) > 0 && sizes[i](UINT32_MAX) > UINT32_MAX);
}

// The valid description with one field changed is refused.
#define BREAKS(result, call, valid, field, value)                                                  \
    do {                                                                                           \
        __typeof__(rings.valid) broken = rings.valid;                                              \
        broken.field = value;                                                                      \
        REFUSES(result, call(&broken, place, AMPLE));                                              \
    } while (0)

#define OFF(pointer, bytes) (void *)((char *)(pointer) + (bytes))

CASE(a_bad_send_ring_is_refused)
{
    describe_rings(RINGBELL_UD);
    void *place = storage(AMPLE);
    BREAKS(BAD_GEOMETRY, SQ, send_ring, buffer, NULL);
    BREAKS(BAD_GEOMETRY, SQ, send_ring, buffer, OFF(nic.sends, 16));
    BECAUSE("aligned to 64 bytes");
    BREAKS(BAD_GEOMETRY, SQ, send_ring, record, NULL);
    BREAKS(BAD_GEOMETRY, SQ, send_ring, record, OFF(&nic.send_record, 2));
    BREAKS(BAD_GEOMETRY, SQ, send_ring, qp_number, 1 << 24);
    BREAKS(BAD_GEOMETRY, SQ, send_ring, blocks, 0);
    BREAKS(BAD_GEOMETRY, SQ, send_ring, blocks, 24);
    BREAKS(BAD_GEOMETRY, SQ, send_ring, blocks, 65536);
    BECAUSE("power of two, at most 32768");
    BREAKS(BAD_GEOMETRY, SQ, send_ring, depth, 0);
    BREAKS(BAD_GEOMETRY, SQ, send_ring, depth, BLOCKS + 1);
    BREAKS(BAD_GEOMETRY, SQ, send_ring, max_slices, 0);
    BREAKS(BAD_GEOMETRY, SQ, send_ring, mtu, 0);
    BREAKS(BAD_ARGUMENT, SQ, send_ring, transport, 0);
    BREAKS(BAD_ARGUMENT, SQ, send_ring, atomics, 3);
    BREAKS(BAD_ARGUMENT, SQ, send_ring, flags, 1u << 31);
    BREAKS(ALREADY_USED, SQ, send_ring, first_index, 1);
    attach_qp();
    BREAKS(DUPLICATE_QUEUE, SQ, send_ring, depth, 1);
}

CASE(a_bad_receive_ring_is_refused)
{
    describe_rings(RINGBELL_RC);
    void *place = storage(AMPLE);
    BREAKS(BAD_GEOMETRY, RQ, receive_ring, buffer, OFF(nic.receives, 8));
    BREAKS(BAD_GEOMETRY, RQ, receive_ring, record, NULL);
    BREAKS(BAD_GEOMETRY, RQ, receive_ring, qp_number, UINT32_MAX);
    BREAKS(BAD_GEOMETRY, RQ, receive_ring, entries, 12);
    BREAKS(BAD_GEOMETRY, RQ, receive_ring, entry_bytes, 0);
    BREAKS(BAD_GEOMETRY, RQ, receive_ring, entry_bytes, 48);
    BREAKS(BAD_GEOMETRY, RQ, receive_ring, entry_bytes, 1024);
    BREAKS(BAD_GEOMETRY, RQ, receive_ring, depth, RECEIVES + 1);
    BREAKS(BAD_ARGUMENT, RQ, receive_ring, flags, 1u << 31);
    BREAKS(ALREADY_USED, RQ, receive_ring, first_index, 1);

    BREAKS(BAD_GEOMETRY, SRQ, shared_ring, buffer, NULL);
    BREAKS(BAD_GEOMETRY, SRQ, shared_ring, record, NULL);
    BREAKS(BAD_GEOMETRY, SRQ, shared_ring, entries, 12);
    BREAKS(BAD_GEOMETRY, SRQ, shared_ring, entry_bytes, 16);
    BREAKS(BAD_GEOMETRY, SRQ, shared_ring, depth, RECEIVES);
    BREAKS(BAD_ARGUMENT, SRQ, shared_ring, flags, 1u << 31);
    BREAKS(BAD_ARGUMENT, SRQ, shared_ring, reserved, 1);
    BREAKS(ALREADY_USED, SRQ, shared_ring, first_index, 1);
}

CASE(a_bad_completion_ring_doorbell_or_region_is_refused)
{
    describe_rings(RINGBELL_RC);
    void *place = storage(AMPLE);
    BREAKS(BAD_GEOMETRY, CQ, completion_ring, buffer, OFF(nic.completions, 32));
    BREAKS(BAD_GEOMETRY, CQ, completion_ring, record, NULL);
    BREAKS(BAD_GEOMETRY, CQ, completion_ring, entries, 1);
    BREAKS(BAD_GEOMETRY, CQ, completion_ring, entries, 1 << 24);
    BREAKS(BAD_GEOMETRY, CQ, completion_ring, entry_bytes, 32);
    BREAKS(BAD_GEOMETRY, CQ, completion_ring, uar, OFF(nic.uar, 4));
    BREAKS(BAD_GEOMETRY, CQ, completion_ring, cq_number, 1 << 24);
    BREAKS(BAD_ARGUMENT, CQ, completion_ring, flags, RINGBELL_CQ_EVENTS);
    BREAKS(ALREADY_USED, CQ, completion_ring, first_index, 1);

    REFUSES(BAD_GEOMETRY, DOORBELL(NULL, 0, place, AMPLE));
    REFUSES(BAD_GEOMETRY, DOORBELL(nic.doorbell + 256, 256, place, AMPLE));
    REFUSES(BAD_GEOMETRY, DOORBELL(nic.doorbell, 100, place, AMPLE));

    BREAKS(BAD_GEOMETRY, REGION, registration, host, NULL);
    BREAKS(BAD_GEOMETRY, REGION, registration, address, UINT64_MAX - 8);
    BREAKS(BAD_GEOMETRY, REGION, registration, flags, RINGBELL_REGION_DEVICE_MEMORY);
    BREAKS(BAD_ARGUMENT, REGION, registration, flags, 1u << 31);
}

CASE(a_struct_may_be_longer_if_the_rest_is_zero)
{
    describe_rings(RINGBELL_RC);
    void *place = storage(AMPLE);
    BREAKS(BAD_SIZE, SQ, send_ring, size, 0);
    BREAKS(BAD_SIZE, SQ, send_ring, size, sizeof(size_t));
    BREAKS(BAD_SIZE, SQ, send_ring, size, SIZE_MAX);
    BREAKS(BAD_SIZE, RQ, receive_ring, size, 0);
    BREAKS(BAD_SIZE, SRQ, shared_ring, size, 0);
    BREAKS(BAD_SIZE, CQ, completion_ring, size, 0);
    BREAKS(BAD_SIZE, REGION, registration, size, 0);

    struct {
        ringbell_send_ring known;
        uint64_t later;
    } ring = {rings.send_ring, 1};
    ring.known.size = sizeof ring;
    REFUSES(BAD_SIZE, SQ(&ring.known, place, AMPLE));
    ring.later = 0;
    OK(SQ(&ring.known, place, AMPLE));

    struct {
        ringbell_sq_info known;
        uint64_t later, beyond;
    } info = {{.size = 0}, 1, 2};
    GIVES(BAD_SIZE, ringbell_sq_query(nic.out.sq, &info.known));
    EQUAL(info.known.depth, 0);
    info.known.size = sizeof info - 8;
    OK(ringbell_sq_query(nic.out.sq, &info.known));
    CHECK(info.known.size == sizeof info - 8 && info.later == 0 && info.beyond == 2);
    CHECK(info.known.qp_number == QP && info.known.transport == RINGBELL_RC);
    CHECK(info.known.depth == BLOCKS && info.known.max_slices == MAX_SLICES);
    CHECK(info.known.max_inline == MAX_INLINE && info.known.blueflame == 1);
}

CASE(a_completion_queue_runs_out_of_entries_and_of_storage)
{
    describe_rings(RINGBELL_RC);
    EQUAL(ringbell_cq_unreserved(rings.cq), ENTRIES - 1);
    attach_qp();
    EQUAL(ringbell_cq_unreserved(rings.cq), ENTRIES - 1 - BLOCKS - RECEIVES);

    ringbell_send_ring ring = rings.send_ring;
    ring.qp_number = 1;
    ring.depth = 1;
    size_t size = ringbell_sq_storage_size(BLOCKS);
    while (SQ(&ring, storage(size), size) == RINGBELL_OK)
        ring.qp_number++;
    REFUSES(TOO_MANY_QUEUES, SQ(&ring, storage(size), size));

    size_t more = ringbell_cq_storage_size(100);
    REFUSES(STORAGE_TOO_SMALL, ringbell_cq_grow(rings.cq, storage(more), 0));
    OK(ringbell_cq_grow(rings.cq, storage(more), more));
    for (; ringbell_cq_unreserved(rings.cq); ring.qp_number++)
        OK(SQ(&ring, storage(size), size));
    REFUSES(CQ_TOO_SMALL, SQ(&ring, storage(size), size));

    OK(ringbell_send(rings.sq, &rings.word, 9, RINGBELL_SIGNAL));
    complete(MLX5_CQE_REQ, 0);
    EQUAL(poll_one().id, 9);
}

CASE(a_table_holds_the_regions_that_it_was_sized_for)
{
    describe_rings(RINGBELL_RC);
    size_t size = ringbell_region_storage_size();
    int attached = 1;
    do
        rings.registration.local_key++;
    while (REGION(&rings.registration, storage(size), size) == RINGBELL_OK && ++attached);
    CHECK(attached >= 4);
    REFUSES(TOO_MANY_REGIONS, REGION(&rings.registration, storage(size), size));
    ringbell_region_release(nic.out.region);
    OK(REGION(&rings.registration, storage(size), size));
}

CASE(a_region_describes_itself)
{
    describe_rings(RINGBELL_RC);
    ringbell_registration told = {.size = sizeof told};
    OK(ringbell_region_query(rings.region, &told));
    CHECK(!memcmp(&told, &rings.registration, sizeof told));
    CHECK(ringbell_region_data(rings.region) == nic.memory);

    ringbell_remote_region remote, decoded;
    OK(ringbell_region_remote(rings.region, &remote));
    CHECK(remote.address == (uintptr_t)nic.memory && remote.length == sizeof nic.memory);
    CHECK(remote.key == REMOTE_KEY && remote.access == ALL_RIGHTS);

    uint8_t *wire = storage(RINGBELL_REMOTE_REGION_BYTES);
    OK(ringbell_remote_encode(&rings.remote, wire));
    CHECK(!memcmp(wire, "\0\0\0\0\0\7\0\0" "\0\0\0\0\0\0\4\0" "\0\0\0\x99" "\0\0\0\x0f", 24));
    OK(ringbell_remote_decode(wire, &decoded));
    CHECK(!memcmp(&decoded, &rings.remote, sizeof decoded));
}

CASE(detaching_and_resetting_report_each_request_once)
{
    attach_rings(RINGBELL_RC);
    for (int detaches = 0; detaches < 2; detaches++) {
        OK(ringbell_send(rings.sq, &rings.word, 1, RINGBELL_SIGNAL));
        OK(ringbell_send(rings.sq, &rings.word, 2, 0));
        OK(ringbell_receive(rings.rq, &rings.word, 1, 3));
        complete(MLX5_CQE_REQ, 0);

        struct reports seen = {0};
        OK((detaches ? ringbell_sq_detach : ringbell_sq_reset)(rings.cq, rings.sq, collect, &seen));
        OK((detaches ? ringbell_rq_detach : ringbell_rq_reset)(rings.cq, rings.rq, collect, &seen));
        EQUAL(seen.count, 3);
        for (int i = 0; i < 3; i++) {
            EQUAL(seen.list[i].id, i + 1);
            EQUAL(seen.list[i].result, i ? RINGBELL_FAILED_ABANDONED : RINGBELL_OK);
        }
        EQUAL(ringbell_poll(rings.cq, &nic.out.completion, 1), 0);
        if (!detaches) {
            CHECK(nic.send_record == 0 && nic.receive_record == 0);
            REFUSES(NOT_READY, ringbell_send(rings.sq, &rings.word, 1, 0));
            OK(ringbell_sq_set_ready(rings.sq, true));
        }
    }
    EQUAL(ringbell_cq_unreserved(rings.cq), ENTRIES - 1);
}

CASE(a_queue_leaves_only_its_own_completion_queue)
{
    attach_rings(RINGBELL_RC);
    OK(CQ(&rings.completion_ring, storage(AMPLE), AMPLE));
    ringbell_cq *other = nic.out.cq;
    REFUSES(NOT_ATTACHED, ringbell_sq_detach(other, rings.sq, NULL, NULL));
    REFUSES(NOT_ATTACHED, ringbell_sq_reset(other, rings.sq, NULL, NULL));
    REFUSES(NOT_ATTACHED, ringbell_rq_detach(other, rings.rq, NULL, NULL));
    REFUSES(NOT_ATTACHED, ringbell_rq_reset(other, rings.rq, NULL, NULL));
    REFUSES(NOT_ATTACHED, ringbell_srq_leave(other, QP, NULL, NULL));

    ringbell_rq *srq = attach_shared();
    REFUSES(MISMATCH, ringbell_srq_join(other, rings.rq, 1));
    ringbell_rq *made;
    OK(ringbell_srq_create(device(), 4, 0, 0, &made));
    REFUSES(MISMATCH, ringbell_srq_join(other, made, 1));
    REFUSES(MISMATCH, ringbell_xrc_join(other, made, 1));
    OK(ringbell_srq_destroy(made));
    REFUSES(MISMATCH, ringbell_rq_detach(rings.cq, srq, NULL, NULL));
    REFUSES(DUPLICATE_QUEUE, ringbell_srq_join(rings.cq, srq, QP));
    OK(ringbell_srq_join(other, srq, 1));
    OK(ringbell_rq_detach(rings.cq, rings.rq, NULL, NULL));
    rings.rq = NULL;
    REFUSES(SHARED_QUEUE_TAKEN, ringbell_srq_join(rings.cq, srq, QP));
    OK(ringbell_srq_leave(other, 1, NULL, NULL));
    OK(ringbell_srq_join(rings.cq, srq, QP));

    OK(ringbell_receive(srq, &rings.word, 1, 4));
    OK(ringbell_send(rings.sq, &rings.word, 1, 0));
    complete(MLX5_CQE_RESP_SEND, 0);
    struct reports seen = {0};
    OK(ringbell_srq_leave(rings.cq, QP, collect, &seen));
    CHECK(seen.count == 1 && seen.list[0].id == 4 && rq_info(srq).outstanding == 0);
}

// Its CQEs name the QP that the message came through, which is not attached.
static void complete_on_xrc(uint32_t user_index, uint16_t counter)
{
    complete(MLX5_CQE_RESP_SEND, counter)->srqn_uidx = htobe32(user_index);
}

CASE(an_xrc_queue_is_found_by_its_user_index)
{
    enum { INDEX = 0xabcdef };
    describe_rings(RINGBELL_RC);
    ringbell_rq *srq = attach_shared();
    uint32_t room = ringbell_cq_unreserved(rings.cq);
    REFUSES(NULL_POINTER, ringbell_xrc_join(NULL, srq, INDEX));
    REFUSES(NULL_POINTER, ringbell_xrc_join(rings.cq, NULL, INDEX));
    REFUSES(NULL_POINTER, ringbell_xrc_leave(NULL, INDEX, NULL, NULL));
    REFUSES(BAD_GEOMETRY, ringbell_xrc_join(rings.cq, srq, 1 << 24));
    REFUSES(NOT_ATTACHED, ringbell_xrc_leave(rings.cq, INDEX, NULL, NULL));
    OK(ringbell_xrc_join(rings.cq, srq, INDEX));
    REFUSES(BAD_GEOMETRY, ringbell_xrc_join(rings.cq, srq, INDEX));
    EQUAL(ringbell_cq_unreserved(rings.cq), room - rings.shared_ring.depth);

    for (uint64_t id = 10; id < 12; id++)
        OK(ringbell_receive(srq, &rings.word, 1, id));
    complete_on_xrc(INDEX, 0);
    ringbell_completion done = poll_one();
    CHECK(done.result == RINGBELL_OK && done.id == 10 && done.operation == RINGBELL_OP_RECEIVE);
    complete_on_xrc(INDEX - 1, 1);
    GIVES(BAD_ENTRY_UNKNOWN_QP, poll_one().result);

    complete_on_xrc(INDEX, 1);
    struct reports seen = {0};
    OK(ringbell_xrc_leave(rings.cq, INDEX, collect, &seen));
    CHECK(seen.count == 1 && seen.list[0].id == 11 && rq_info(srq).outstanding == 0);
    EQUAL(ringbell_poll(rings.cq, &done, 1), 0);
    EQUAL(ringbell_cq_unreserved(rings.cq), room);
}
