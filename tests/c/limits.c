// Requests that are over a limit, or otherwise wrong.

#include "rings.h"

static ringbell_region *region_with(uint32_t access, size_t length)
{
    ringbell_region *region;
    ringbell_registration device = SIZED(ringbell_registration, .address = 1 << 20, .length = length,
                                         .access = access, .flags = RINGBELL_REGION_DEVICE_MEMORY);
    size_t size = ringbell_region_storage_size();
    OK(ringbell_region_attach(rings.table, &device, storage(size), size, &region));
    return region;
}

CASE(ranges_must_lie_within_their_regions)
{
    attach_rings(RINGBELL_RC);
    size_t length = sizeof nic.memory;
    REFUSES(OUT_OF_BOUNDS, ringbell_region_slice(rings.region, 1, length, &nic.out.slice));
    REFUSES(OUT_OF_BOUNDS, ringbell_region_slice(rings.region, length + 1, 0, &nic.out.slice));
    REFUSES(OUT_OF_BOUNDS, ringbell_region_slice(rings.region, SIZE_MAX, 2, &nic.out.slice));
    REFUSES(REMOTE_OUT_OF_BOUNDS, ringbell_remote_at(&rings.remote, length + 1, &nic.out.address));
    REFUSES(BAD_ARGUMENT, ringbell_destination_init(nic.memory, 1 << 24, 0, &nic.out.destination));
    ringbell_region *huge = region_with(0, 1ul << 33);
    REFUSES(MESSAGE_TOO_LONG, ringbell_region_slice(huge, 0, (1 << 30) + 1, &nic.out.slice));
    OK(ringbell_region_slice(huge, 1ul << 32, 1 << 30, &nic.out.slice));

    ringbell_remote_address near_end = place_in(&rings.remote, length - 7);
    REFUSES(REMOTE_OUT_OF_BOUNDS, ringbell_write(rings.sq, &rings.word, &near_end, 1, 0));
    REFUSES(REMOTE_OUT_OF_BOUNDS, ringbell_write_inline(rings.sq, "12345678", 8, &near_end, 1, 0));
    REFUSES(REMOTE_OUT_OF_BOUNDS, ringbell_read(rings.sq, &rings.word, &near_end, 1, 0));
    OK(ringbell_write_inline(rings.sq, "1234567", 7, &near_end, 1, 0));
}

CASE(regions_must_grant_the_rights)
{
    attach_rings(RINGBELL_RC);
    ringbell_slice read_only = slice_of(region_with(0, 8), 0, 8);
    REFUSES(NOT_WRITABLE, ringbell_read(rings.sq, &read_only, &rings.to, 1, 0));
    REFUSES(NOT_WRITABLE, ringbell_fetch_add(rings.sq, &read_only, &rings.to, 1, 1, 0));
    REFUSES(NOT_WRITABLE, ringbell_receive(rings.rq, &read_only, 1, 1));
    REFUSES(NOT_WRITABLE, ringbell_receive(rings.rq, (ringbell_slice[]){rings.word, read_only}, 2, 1));

    rings.remote.access = 0;
    ringbell_remote_address closed = place_in(&rings.remote, 0), zeros = {{0}};
    REFUSES(REMOTE_ACCESS_DENIED, ringbell_write(rings.sq, &rings.word, &closed, 1, 0));
    REFUSES(REMOTE_ACCESS_DENIED, ringbell_read(rings.sq, &rings.word, &closed, 1, 0));
    REFUSES(REMOTE_ACCESS_DENIED, ringbell_compare_swap(rings.sq, &rings.word, &closed, 1, 2, 1, 0));
    REFUSES(REMOTE_ACCESS_DENIED, ringbell_write(rings.sq, &rings.word, &zeros, 1, 0));
    REFUSES(REMOTE_ACCESS_DENIED, ringbell_read(rings.sq, &rings.word, &zeros, 1, 0));
}

CASE(a_zeroed_slice_is_empty)
{
    attach_rings(RINGBELL_RC);
    // A data segment with a length of 0 would mean 2 GiB, so there must be none.
    ringbell_slice zeros = {{0}};
    for (int i = 0; i < 2; i++) {
        OK(ringbell_send(rings.sq, &zeros, 1, 0));
        EQUAL(be32toh(control_at(i)->qpn_ds), QP << 8 | 1);
    }
    OK(ringbell_receive(rings.rq, &zeros, 1, 1));
    EQUAL(be32toh(((struct mlx5_wqe_data_seg *)nic.receives)->lkey), MLX5_INVALID_LKEY);
}

CASE(requests_must_fit_the_queue)
{
    attach_rings(RINGBELL_RC);
    ringbell_sq *sq = rings.sq;
    REFUSES(TOO_MUCH_INLINE, ringbell_send_inline(sq, nic.memory, MAX_INLINE + 1, 1, 0));
    REFUSES(TOO_MUCH_INLINE, ringbell_send_inline(sq, nic.memory, (1ul << 32) + 1, 1, 0));
    REFUSES(TOO_MUCH_INLINE, ringbell_write_inline(sq, nic.memory, SIZE_MAX, &rings.to, 1, 0));
    OK(ringbell_send_inline(sq, nic.memory, MAX_INLINE, 1, 0));

    ringbell_slice many[RINGBELL_MAX_PIECES + 1];
    for (size_t i = 0; i < COUNT(many); i++)
        many[i] = rings.word;
    ringbell_request send = {.size = sizeof send, .operation = RINGBELL_OP_SEND, .slices = many};
    send.slice_count = MAX_SLICES + 1;
    REFUSES(TOO_MANY_SLICES, ringbell_post(sq, &send));
    send.slice_count = COUNT(many);
    REFUSES(TOO_MANY_SLICES, ringbell_post(sq, &send));
    send.slice_count = SIZE_MAX;
    REFUSES(BAD_ARGUMENT, ringbell_post(sq, &send));
    send.slice_count = MAX_SLICES;
    OK(ringbell_post(sq, &send));
    REFUSES(TOO_MANY_SLICES, ringbell_receive(rings.rq, many, 3, 1));
    OK(ringbell_receive(rings.rq, many, 2, 1));

    attach_rings(RINGBELL_UD);
    ringbell_slice over = slice_of(rings.region, 0, MTU + 1), most = slice_of(rings.region, 0, MTU);
    REFUSES(MESSAGE_TOO_LONG, ringbell_send_to(rings.sq, &over, &rings.destination, 1, 0));
    OK(ringbell_send_to(rings.sq, &most, &rings.destination, 1, 0));
}

CASE(atomics_have_rules_of_their_own)
{
    attach_rings(RINGBELL_RC);
    ringbell_slice half = slice_of(rings.region, 0, 4);
    ringbell_remote_address odd = place_in(&rings.remote, 4);
    REFUSES(ATOMIC_LENGTH, ringbell_fetch_add(rings.sq, &half, &rings.to, 1, 1, 0));
    REFUSES(ATOMIC_ALIGNMENT, ringbell_compare_swap(rings.sq, &rings.word, &odd, 1, 2, 1, 0));
    REFUSES(ATOMIC_LENGTH, ringbell_post(rings.sq, &SIZED(ringbell_request, .remote = &rings.to,
                                                          .operation = RINGBELL_OP_FETCH_ADD)));
    describe_rings(RINGBELL_RC);
    rings.send_ring.atomics = RINGBELL_ATOMICS_NONE;
    attach_qp();
    REFUSES(ATOMICS_UNSUPPORTED, ringbell_fetch_add(rings.sq, &rings.word, &rings.to, 1, 1, 0));
}

CASE(each_transport_refuses_what_it_lacks)
{
    const ringbell_slice *word = &rings.word;
    ringbell_transfer one = {0, 0, 8};
    size_t taken;
    for (uint32_t transport = RINGBELL_RC; transport <= RINGBELL_UD; transport++) {
        attach_rings(transport);
        ringbell_sq *sq = rings.sq;
        OK(ringbell_post(sq, &SIZED(ringbell_request, .operation = RINGBELL_OP_NOP)));
#define ONLY_IF(allowed, call) ((allowed) ? OK(call) : REFUSES(WRONG_TRANSPORT, call))
        bool datagram = transport == RINGBELL_UD, reliable = transport == RINGBELL_RC;
        ONLY_IF(datagram, ringbell_send_to(sq, word, &rings.destination, 1, 0));
        ONLY_IF(datagram, ringbell_send_to_inline(sq, "x", 1, &rings.destination, 1, 0));
        ONLY_IF(!datagram, ringbell_send(sq, word, 1, 0));
        ONLY_IF(!datagram, ringbell_send_inline(sq, "x", 1, 1, 0));
        ONLY_IF(!datagram, ringbell_write(sq, word, &rings.to, 1, 0));
        ONLY_IF(!datagram, ringbell_write_inline(sq, "x", 1, &rings.to, 1, 0));
        ONLY_IF(!datagram, ringbell_write_bulk(sq, rings.region, &rings.remote, &one, 1, 0, 0, &taken));
        ONLY_IF(reliable, ringbell_read(sq, word, &rings.to, 1, 0));
        ONLY_IF(reliable, ringbell_read_bulk(sq, rings.region, &rings.remote, &one, 1, 0, 0, &taken));
        ONLY_IF(reliable, ringbell_fetch_add(sq, word, &rings.to, 1, 1, 0));
        ONLY_IF(reliable, ringbell_compare_swap(sq, word, &rings.to, 1, 2, 1, 0));
    }
}

CASE(unknown_flags_and_operations_are_refused)
{
    attach_rings(RINGBELL_RC);
    ringbell_sq *sq = rings.sq;
    size_t taken;
    REFUSES(BAD_ARGUMENT, ringbell_send(sq, &rings.word, 1, 1 << 30));
    REFUSES(BAD_ARGUMENT, ringbell_send(sq, &rings.word, 1, 1ull << 32));
    REFUSES(BAD_ARGUMENT, ringbell_read(sq, &rings.word, &rings.to, 1, RINGBELL_IMMEDIATE(1)));
    REFUSES(BAD_ARGUMENT, ringbell_write_bulk(sq, rings.region, &rings.remote,
                                              &(ringbell_transfer){0, 0, 8}, 1, 0, 1 << 30, &taken));

    ringbell_request valid = SIZED(ringbell_request, .operation = RINGBELL_OP_SEND,
                                   .slices = &rings.word, .slice_count = 1);
    ringbell_request wrong[] = {valid, valid, valid, valid};
    wrong[0].operation = 0;
    wrong[1].operation = RINGBELL_OP_RECEIVE;
    wrong[2].operation = RINGBELL_OP_SEND_INVALIDATE + 1;
    wrong[3].pieces = &(ringbell_piece){"x", 1};
    wrong[3].piece_count = 1;
    for (size_t i = 0; i < COUNT(wrong); i++)
        REFUSES(BAD_ARGUMENT, ringbell_post(sq, &wrong[i]));
    OK(ringbell_post(sq, &valid));
    valid.size = 0;
    REFUSES(BAD_SIZE, ringbell_post(sq, &valid));
}

CASE(a_full_queue_takes_more_after_a_poll)
{
    attach_rings(RINGBELL_RC);
    size_t taken;
    for (int i = 0; i < BLOCKS; i++)
        OK(ringbell_write(rings.sq, &rings.word, &rings.to, i, RINGBELL_SIGNAL));
    REFUSES(FULL, ringbell_write(rings.sq, &rings.word, &rings.to, 99, 0));
    REFUSES(FULL, ringbell_reserve(rings.sq, 1, &nic.out.blocks));
    REFUSES(FULL, ringbell_write_bulk(rings.sq, rings.region, &rings.remote,
                                      &(ringbell_transfer){0, 0, 8}, 1, 0, 0, &taken));
    EQUAL(taken, 0);
    complete(MLX5_CQE_REQ, 0);
    EQUAL(poll_one().id, 0);
    OK(ringbell_write(rings.sq, &rings.word, &rings.to, 99, 0));

    REFUSES(NOTHING_TO_REARM, ringbell_rearm(rings.rq, 1));
    ringbell_buffer buffers[RECEIVES + 2];
    for (size_t i = 0; i < COUNT(buffers); i++)
        buffers[i] = (ringbell_buffer){rings.word, 100 + i};
    GIVES(FULL, ringbell_receive_bulk(rings.rq, buffers, COUNT(buffers), &taken));
    CHECK(taken == RECEIVES && be32toh(nic.receive_record) == RECEIVES);
    REFUSES(FULL, ringbell_receive(rings.rq, &rings.word, 1, 1));
    complete(MLX5_CQE_RESP_SEND, 0);
    EQUAL(poll_one().id, 100);
    REFUSES(FULL, ringbell_rearm(rings.rq, 2));
    REFUSES(FULL, ringbell_rearm(rings.rq, UINT32_MAX));
    OK(ringbell_rearm(rings.rq, 1));
    EQUAL(be32toh(nic.receive_record), RECEIVES + 1);
}

CASE(a_bulk_call_stops_at_the_first_bad_transfer)
{
    for (uint32_t flags = 0; flags <= RINGBELL_SQ_NO_SIMD; flags += RINGBELL_SQ_NO_SIMD) {
        describe_rings(RINGBELL_RC);
        rings.send_ring.flags = flags;
        attach_qp();
        CHECK(!flags || !sq_info(rings.sq).simd);
        ringbell_transfer list[12];
        for (size_t i = 0; i < COUNT(list); i++)
            list[i] = (ringbell_transfer){8 * i, 8 * i, 8};
        list[9].remote = UINT64_MAX - 3;
        list[10].local = sizeof nic.memory - 7;

        size_t taken;
        OK(ringbell_write_bulk(rings.sq, rings.region, &rings.remote, list, 12, 50, 0, &taken));
        CHECK(taken == 9 && rung() == 9);
        GIVES(REMOTE_OUT_OF_BOUNDS,
              ringbell_write_bulk(rings.sq, rings.region, &rings.remote, list + 9, 3, 0, 0, &taken));
        GIVES(OUT_OF_BOUNDS,
              ringbell_read_bulk(rings.sq, rings.region, &rings.remote, list + 10, 2, 0, 0, &taken));
        OK(ringbell_write_bulk(rings.sq, rings.region, &rings.remote, NULL, 0, 0, 0, &taken));
        CHECK(taken == 0 && rung() == 9 && sq_info(rings.sq).outstanding == 9);
        complete(MLX5_CQE_REQ, 8);
        EQUAL(poll_one().id, 58);
    }
}

CASE(every_result_has_a_text_of_its_own)
{
    const char *unknown = ringbell_strerror(1000), *texts[256];
    size_t count = 0;
    for (int result = 0; result < 1000; result++) {
        const char *text = ringbell_strerror(result);
        CHECK(text && *text);
        if (strcmp(text, unknown) == 0)
            continue;
        for (size_t i = 0; i < count; i++)
            CHECK(strcmp(text, texts[i]) != 0);
        CHECK(count < COUNT(texts));
        texts[count++] = text;
    }
    CHECK(count > 60 && strstr(ringbell_strerror(RINGBELL_FULL), "full"));
    EQUAL(ringbell_version(), RINGBELL_VERSION);
}
