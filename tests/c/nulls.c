// Each pointer of each datapath call is null in turn.

#include "rings.h"

#define NEEDED(call) REFUSES(NULL_POINTER, call)

CASE(null_pointers_to_attach_calls)
{
    describe_rings(RINGBELL_RC);
    size_t size = 1 << 16;
    void *place = storage(size);
    NEEDED(ringbell_region_table_init(place, size, NULL));
    NEEDED(ringbell_region_attach(NULL, &rings.registration, place, size, &nic.out.region));
    NEEDED(ringbell_region_attach(rings.table, NULL, place, size, &nic.out.region));
    NEEDED(ringbell_region_attach(rings.table, &rings.registration, place, size, NULL));
    NEEDED(ringbell_cq_attach(NULL, &rings.completion_ring, place, size, &nic.out.cq));
    NEEDED(ringbell_cq_attach(rings.table, NULL, place, size, &nic.out.cq));
    NEEDED(ringbell_cq_attach(rings.table, &rings.completion_ring, place, size, NULL));
    NEEDED(ringbell_cq_grow(NULL, place, size));
    NEEDED(ringbell_cq_grow(rings.cq, NULL, size));
    NEEDED(ringbell_doorbell_attach(nic.doorbell, 0, place, size, NULL));
    NEEDED(ringbell_doorbell_set_one_thread(NULL, true));
    NEEDED(ringbell_sq_attach(NULL, &rings.send_ring, rings.doorbell, place, size, &nic.out.sq));
    NEEDED(ringbell_sq_attach(rings.cq, NULL, rings.doorbell, place, size, &nic.out.sq));
    NEEDED(ringbell_sq_attach(rings.cq, &rings.send_ring, NULL, place, size, &nic.out.sq));
    NEEDED(ringbell_sq_attach(rings.cq, &rings.send_ring, rings.doorbell, place, size, NULL));
    NEEDED(ringbell_rq_attach(NULL, &rings.receive_ring, place, size, &nic.out.rq));
    NEEDED(ringbell_rq_attach(rings.cq, NULL, place, size, &nic.out.rq));
    NEEDED(ringbell_rq_attach(rings.cq, &rings.receive_ring, place, size, NULL));
    NEEDED(ringbell_srq_attach(NULL, place, size, &nic.out.rq));
    NEEDED(ringbell_srq_attach(&rings.shared_ring, place, size, NULL));
    BECAUSE("null");
}

CASE(null_pointers_to_queue_calls)
{
    attach_rings(RINGBELL_RC);
    ringbell_rq *srq = attach_shared();
    OK(ringbell_send(rings.sq, &rings.word, 1, 0));
    NEEDED(ringbell_srq_join(NULL, srq, 1));
    NEEDED(ringbell_srq_join(rings.cq, NULL, 1));
    NEEDED(ringbell_srq_leave(NULL, QP, NULL, NULL));
    NEEDED(ringbell_sq_detach(NULL, rings.sq, NULL, NULL));
    NEEDED(ringbell_sq_detach(rings.cq, NULL, NULL, NULL));
    NEEDED(ringbell_sq_reset(NULL, rings.sq, NULL, NULL));
    NEEDED(ringbell_sq_reset(rings.cq, NULL, NULL, NULL));
    NEEDED(ringbell_rq_detach(NULL, rings.rq, NULL, NULL));
    NEEDED(ringbell_rq_detach(rings.cq, NULL, NULL, NULL));
    NEEDED(ringbell_rq_reset(NULL, rings.rq, NULL, NULL));
    NEEDED(ringbell_rq_reset(rings.cq, NULL, NULL, NULL));
    NEEDED(ringbell_sq_set_ready(NULL, true));
    NEEDED(ringbell_sq_set_signalling(NULL, 1));
    NEEDED(ringbell_sq_drain(NULL, &nic.out.answer));
    NEEDED(ringbell_sq_drain(rings.sq, NULL));
    NEEDED(ringbell_sq_query(NULL, &SIZED(ringbell_sq_info)));
    NEEDED(ringbell_sq_query(rings.sq, NULL));
    NEEDED(ringbell_rq_query(NULL, &SIZED(ringbell_rq_info)));
    NEEDED(ringbell_rq_query(rings.rq, NULL));
    NEEDED(ringbell_cq_arm(NULL, false, &nic.out.answer));
    NEEDED(ringbell_cq_arm(rings.cq, false, NULL));
    NEEDED(ringbell_cq_count_events(NULL, 1));
    EQUAL(ringbell_cq_unreserved(NULL), 0);

    complete(MLX5_CQE_REQ, 0);
    NEEDED(-ringbell_poll(NULL, &nic.out.completion, 1));
    NEEDED(-ringbell_poll(rings.cq, NULL, 1));
    NEEDED(-ringbell_poll_brief(NULL, &nic.out.brief, 1, &nic.out.completion));
    NEEDED(-ringbell_poll_brief(rings.cq, NULL, 1, &nic.out.completion));
    NEEDED(-ringbell_poll_brief(rings.cq, &nic.out.brief, 1, NULL));
    REFUSES(BAD_ARGUMENT, -ringbell_poll(rings.cq, &nic.out.completion, -1));
    REFUSES(BAD_ARGUMENT, -ringbell_poll_brief(rings.cq, &nic.out.brief, -1, &nic.out.completion));
    REFUSES(OK, ringbell_poll(rings.cq, &nic.out.completion, 0));
    EQUAL(poll_one().id, 1);
}

CASE(null_pointers_to_region_calls)
{
    describe_rings(RINGBELL_RC);
    NEEDED(ringbell_region_query(NULL, &SIZED(ringbell_registration)));
    NEEDED(ringbell_region_query(rings.region, NULL));
    NEEDED(ringbell_region_remote(NULL, &nic.out.remote));
    NEEDED(ringbell_region_remote(rings.region, NULL));
    NEEDED(ringbell_region_slice(NULL, 0, 8, &nic.out.slice));
    NEEDED(ringbell_region_slice(rings.region, 0, 8, NULL));
    NEEDED(ringbell_remote_at(NULL, 0, &nic.out.address));
    NEEDED(ringbell_remote_at(&rings.remote, 0, NULL));
    NEEDED(ringbell_remote_encode(NULL, nic.out.bytes));
    NEEDED(ringbell_remote_encode(&rings.remote, NULL));
    NEEDED(ringbell_remote_decode(NULL, &nic.out.remote));
    NEEDED(ringbell_remote_decode(nic.out.bytes, NULL));
    NEEDED(ringbell_destination_init(NULL, 1, 1, &nic.out.destination));
    NEEDED(ringbell_destination_init(nic.out.bytes, 1, 1, NULL));
    CHECK(ringbell_region_data(NULL) == NULL);
    ringbell_region_release(NULL);
}

CASE(null_pointers_to_posts)
{
    attach_rings(RINGBELL_RC);
    ringbell_sq *sq = rings.sq;
    const ringbell_slice *word = &rings.word;
    const ringbell_remote_address *to = &rings.to;
    // The first post of a queue may take the slow path, and later ones the fast one.
    for (int round = 0; round < 2; round++) {
        NEEDED(ringbell_send(NULL, word, 1, 0));
        NEEDED(ringbell_send(sq, NULL, 1, 0));
        NEEDED(ringbell_send_inline(NULL, "x", 1, 1, 0));
        NEEDED(ringbell_send_inline(sq, NULL, 1, 1, 0));
        NEEDED(ringbell_write(NULL, word, to, 1, 0));
        NEEDED(ringbell_write(sq, NULL, to, 1, 0));
        NEEDED(ringbell_write(sq, word, NULL, 1, 0));
        NEEDED(ringbell_write_inline(NULL, "x", 1, to, 1, 0));
        NEEDED(ringbell_write_inline(sq, NULL, 1, to, 1, 0));
        NEEDED(ringbell_write_inline(sq, "x", 1, NULL, 1, 0));
        NEEDED(ringbell_read(NULL, word, to, 1, 0));
        NEEDED(ringbell_read(sq, NULL, to, 1, 0));
        NEEDED(ringbell_read(sq, word, NULL, 1, 0));
        NEEDED(ringbell_fetch_add(NULL, word, to, 1, 1, 0));
        NEEDED(ringbell_fetch_add(sq, NULL, to, 1, 1, 0));
        NEEDED(ringbell_fetch_add(sq, word, NULL, 1, 1, 0));
        NEEDED(ringbell_compare_swap(NULL, word, to, 1, 2, 1, 0));
        NEEDED(ringbell_compare_swap(sq, NULL, to, 1, 2, 1, 0));
        NEEDED(ringbell_compare_swap(sq, word, NULL, 1, 2, 1, 0));
        OK(ringbell_send(sq, word, 1, 0));
    }
    NEEDED(ringbell_ring(NULL));
    NEEDED(ringbell_reserve(NULL, 1, &nic.out.blocks));
    NEEDED(ringbell_reserve(sq, 1, NULL));
    NEEDED(ringbell_commit(NULL, 1, 0));

    ringbell_request send = {.size = sizeof send, .operation = RINGBELL_OP_SEND, .slice_count = 1};
    NEEDED(ringbell_post(NULL, &SIZED(ringbell_request, .operation = RINGBELL_OP_NOP)));
    NEEDED(ringbell_post(sq, NULL));
    NEEDED(ringbell_post(sq, &send));
    send.slice_count = 0;
    send.piece_count = 1;
    NEEDED(ringbell_post(sq, &send));

    size_t taken;
    ringbell_transfer one = {0, 0, 8};
    for (int reads = 0; reads < 2; reads++) {
        __typeof__(ringbell_write_bulk) *bulk = reads ? ringbell_read_bulk : ringbell_write_bulk;
        NEEDED(bulk(NULL, rings.region, &rings.remote, &one, 1, 0, 0, &taken));
        NEEDED(bulk(sq, NULL, &rings.remote, &one, 1, 0, 0, &taken));
        NEEDED(bulk(sq, rings.region, NULL, &one, 1, 0, 0, &taken));
        NEEDED(bulk(sq, rings.region, &rings.remote, NULL, 1, 0, 0, &taken));
        NEEDED(bulk(sq, rings.region, &rings.remote, &one, 1, 0, 0, NULL));
    }

    ringbell_buffer buffer = {*word, 1};
    NEEDED(ringbell_receive(NULL, word, 1, 1));
    NEEDED(ringbell_receive(rings.rq, NULL, 1, 1));
    NEEDED(ringbell_receive_bulk(NULL, &buffer, 1, &taken));
    NEEDED(ringbell_receive_bulk(rings.rq, NULL, 1, &taken));
    NEEDED(ringbell_receive_bulk(rings.rq, &buffer, 1, NULL));
    NEEDED(ringbell_rearm(NULL, 1));

    attach_rings(RINGBELL_UD);
    NEEDED(ringbell_send_to(NULL, word, &rings.destination, 1, 0));
    NEEDED(ringbell_send_to(rings.sq, NULL, &rings.destination, 1, 0));
    NEEDED(ringbell_send_to(rings.sq, word, NULL, 1, 0));
    NEEDED(ringbell_send_to_inline(NULL, "x", 1, &rings.destination, 1, 0));
    NEEDED(ringbell_send_to_inline(rings.sq, NULL, 1, &rings.destination, 1, 0));
    NEEDED(ringbell_send_to_inline(rings.sq, "x", 1, NULL, 1, 0));
}
