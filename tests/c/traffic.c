// Every kind of request moves the right bytes.

#include "link.h"
#include <poll.h>
#include <pthread.h>
#include <sched.h>

CASE(sends_and_writes_arrive_on_both_connected_transports)
{
    for (uint32_t transport = RINGBELL_RC; transport <= RINGBELL_UC; transport++) {
        struct end near, far;
        open_link(&near, &far, (ringbell_qp_options){.transport = transport});
        ringbell_slice data = slice_of(near.region, 100, 3000);
        ringbell_slice large = slice_of(far.region, 0, 4000), small = slice_of(far.region, 4000, 64);
        ringbell_remote_address first = place_in(&far.remote, 8000), second = place_in(&far.remote, 12000);
        OK(ringbell_receive(far.rq, &large, 1, 1));
        OK(ringbell_receive(far.rq, &small, 1, 2));
        OK(ringbell_receive(far.rq, NULL, 0, 3));

        OK(ringbell_send(near.sq, &data, 11, RINGBELL_SIGNAL));
        OK(ringbell_send_inline(near.sq, "inline", 7, 12, RINGBELL_MORE | RINGBELL_IMMEDIATE(42)));
        OK(ringbell_write(near.sq, &data, &first, 13, RINGBELL_MORE));
        OK(ringbell_write_inline(near.sq, "written", 8, &second, 14,
                                 RINGBELL_SIGNAL | RINGBELL_IMMEDIATE(0xfedcba98)));
        succeeds(near.cq, 11, RINGBELL_OP_SEND);
        succeeds(near.cq, 14, RINGBELL_OP_WRITE);
        EQUAL(succeeds(far.cq, 1, RINGBELL_OP_RECEIVE).bytes, 3000);
        EQUAL(succeeds(far.cq, 2, RINGBELL_OP_RECEIVE).immediate, 42);
        EQUAL(succeeds(far.cq, 3, RINGBELL_OP_RECEIVE_WRITE).immediate, 0xfedcba98);
        CHECK(!memcmp(far.memory, near.memory + 100, 3000) && !memcmp(far.memory + 4000, "inline", 7));
        CHECK(!memcmp(far.memory + 8000, far.memory, 3000) && !memcmp(far.memory + 12000, "written", 8));
        close_end(&near);
        close_end(&far);
    }
}

CASE(reads_and_atomics_bring_results_back)
{
    struct end near, far;
    open_link(&near, &far, (ringbell_qp_options){0});
    EQUAL(sq_info(near.sq).atomics, RINGBELL_ATOMICS_HOST_ORDER);
    ringbell_slice word = slice_of(near.region, 0, 8), buffer = slice_of(near.region, 64, 5000);
    ringbell_remote_address counter = place_in(&far.remote, 0), from = place_in(&far.remote, 999);
    uint64_t *old = (uint64_t *)near.memory, *target = (uint64_t *)far.memory;

    OK(ringbell_read(near.sq, &buffer, &from, 1, RINGBELL_SIGNAL));
    EQUAL(succeeds(near.cq, 1, RINGBELL_OP_READ).bytes, 5000);
    CHECK(!memcmp(near.memory + 64, far.memory + 999, 5000));

    *target = 40;
    OK(ringbell_fetch_add(near.sq, &word, &counter, 2, 2, RINGBELL_SIGNAL));
    succeeds(near.cq, 2, RINGBELL_OP_FETCH_ADD);
    CHECK(*old == 40 && *target == 42);
    OK(ringbell_compare_swap(near.sq, &word, &counter, 42, 7, 3, RINGBELL_SIGNAL));
    succeeds(near.cq, 3, RINGBELL_OP_COMPARE_SWAP);
    CHECK(*old == 42 && *target == 7);

    ringbell_request atomic = SIZED(ringbell_request, .operation = RINGBELL_OP_COMPARE_SWAP, .id = 4,
                                    .flags = RINGBELL_SIGNAL, .slices = &word, .slice_count = 1,
                                    .remote = &counter, .expected = 7, .value = 100);
    OK(ringbell_post(near.sq, &atomic));
    succeeds(near.cq, 4, RINGBELL_OP_COMPARE_SWAP);
    atomic.operation = RINGBELL_OP_FETCH_ADD;
    OK(ringbell_post(near.sq, &atomic));
    succeeds(near.cq, 4, RINGBELL_OP_FETCH_ADD);
    CHECK(*old == 100 && *target == 200);
    close_end(&near);
    close_end(&far);
}

CASE(lists_are_gathered_and_scattered)
{
    struct end near, far;
    open_link(&near, &far, (ringbell_qp_options){.send_slices = 2, .receive_slices = 2});
    ringbell_slice sources[] = {slice_of(near.region, 500, 100), {{0}}, slice_of(near.region, 0, 50)};
    ringbell_slice buffers[] = {slice_of(far.region, 1000, 120), slice_of(far.region, 0, 120)};
    OK(ringbell_receive(far.rq, buffers, 2, 1));
    ringbell_request request = SIZED(ringbell_request, .operation = RINGBELL_OP_SEND,
                                     .slices = sources, .slice_count = 3);
    OK(ringbell_post(near.sq, &request));
    EQUAL(succeeds(far.cq, 1, RINGBELL_OP_RECEIVE).bytes, 150);
    CHECK(!memcmp(far.memory + 1000, near.memory + 500, 100));
    CHECK(!memcmp(far.memory + 1100, near.memory, 20) && !memcmp(far.memory, near.memory + 20, 30));

    ringbell_piece pieces[] = {{"a header, ", 10}, {NULL, 0}, {"and then a longer body", 23}};
    ringbell_remote_address place = place_in(&far.remote, 2000);
    OK(ringbell_post(near.sq, &SIZED(ringbell_request, .operation = RINGBELL_OP_WRITE,
                                     .pieces = pieces, .piece_count = 3, .remote = &place)));
    request.operation = RINGBELL_OP_READ;
    request.remote = &place;
    OK(ringbell_post(near.sq, &request));
    OK(ringbell_post(near.sq, &SIZED(ringbell_request, .operation = RINGBELL_OP_NOP, .id = 2,
                                     .flags = RINGBELL_SIGNAL)));
    succeeds(near.cq, 2, RINGBELL_OP_NOP);
    CHECK(!strcmp((char *)near.memory + 500, "a header, and then a longer body"));
    CHECK(!memcmp(near.memory, far.memory + 2100, 50));
    close_end(&near);
    close_end(&far);
}

CASE(datagrams_are_answered_from_their_headers)
{
    struct end near, far;
    open_link(&near, &far, (ringbell_qp_options){.transport = RINGBELL_UD, .queue_key = 77});
    ringbell_slice inbox = slice_of(far.region, 0, 200), answers = slice_of(near.region, 0, 200);
    ringbell_slice question = slice_of(near.region, 1000, 100);
    OK(ringbell_receive(far.rq, &inbox, 1, 1));
    OK(ringbell_receive(near.rq, &answers, 1, 2));

    ringbell_destination there, back;
    OK(ringbell_qp_destination(near.qp, &far.address, NULL, &there));
    OK(ringbell_send_to(near.sq, &question, &there, 0, 0));
    ringbell_completion arrival = succeeds(far.cq, 1, RINGBELL_OP_RECEIVE);
    CHECK(arrival.bytes == 140 && arrival.origin.qp_number == sq_info(near.sq).qp_number);
    CHECK(!memcmp(far.memory + 40, near.memory + 1000, 100));

    OK(ringbell_qp_reply_destination(far.qp, &arrival, far.memory, 77, &back));
    OK(ringbell_send_to_inline(far.sq, "answer", 7, &back, 0, RINGBELL_IMMEDIATE(5)));
    EQUAL(succeeds(near.cq, 2, RINGBELL_OP_RECEIVE).immediate, 5);
    CHECK(!memcmp(near.memory + 40, "answer", 7));

    GIVES(NULL_POINTER, ringbell_qp_destination(NULL, &far.address, NULL, &there));
    GIVES(NULL_POINTER, ringbell_qp_destination(near.qp, NULL, NULL, &there));
    GIVES(NULL_POINTER, ringbell_qp_destination(near.qp, &far.address, NULL, NULL));
    GIVES(NULL_POINTER, ringbell_qp_reply_destination(NULL, &arrival, far.memory, 77, &back));
    GIVES(NULL_POINTER, ringbell_qp_reply_destination(far.qp, NULL, far.memory, 77, &back));
    GIVES(NULL_POINTER, ringbell_qp_reply_destination(far.qp, &arrival, NULL, 77, &back));
    GIVES(NULL_POINTER, ringbell_qp_reply_destination(far.qp, &arrival, far.memory, 77, NULL));
    arrival.flags = 0;
    GIVES(BAD_ARGUMENT, ringbell_qp_reply_destination(far.qp, &arrival, far.memory, 77, &back));
    GIVES(WRONG_TRANSPORT, ringbell_qp_connect(near.qp, &far.address, NULL));
    close_end(&near);
    close_end(&far);
}

CASE(bulk_calls_resume_when_the_ring_fills)
{
    enum { PIECES = 256, PIECE = REGION_BYTES / PIECES };
    ringbell_transfer reversed[PIECES];
    for (size_t i = 0; i < PIECES; i++)
        reversed[i] = (ringbell_transfer){i * PIECE, (PIECES - 1 - i) * PIECE, PIECE};
    for (int reads = 0; reads < 2; reads++) {
        struct end near, far;
        open_link(&near, &far, (ringbell_qp_options){.send_depth = 50});
        for (size_t done = 0, taken; done < PIECES; done += taken) {
            OK((reads ? ringbell_read_bulk : ringbell_write_bulk)(
                near.sq, near.region, &far.remote, reversed + done, PIECES - done, done, 0, &taken));
            CHECK(taken < PIECES);
            succeeds(near.cq, done + taken - 1, reads ? RINGBELL_OP_READ : RINGBELL_OP_WRITE);
        }
        for (size_t i = 0; i < PIECES; i++)
            CHECK(!memcmp(near.memory + reversed[i].local, far.memory + reversed[i].remote, PIECE));
        close_end(&near);
        close_end(&far);
    }
}

CASE(raw_requests_run_among_the_others)
{
    struct end near, far;
    open_link(&near, &far, (ringbell_qp_options){.send_depth = 4});
    ringbell_registration local = {.size = sizeof local};
    OK(ringbell_region_query(near.region, &local));
    for (int i = 0; i < 40; i++) {
        ringbell_blocks blocks;
        OK(ringbell_reserve(near.sq, 1, &blocks));
        struct {
            struct mlx5_wqe_ctrl_seg control;
            struct mlx5_wqe_raddr_seg remote;
            struct mlx5_wqe_data_seg data;
        } *wqe = blocks.first;
        mlx5dv_set_ctrl_seg(&wqe->control, 0, MLX5_OPCODE_RDMA_WRITE, 0, 0, 0, 3, 0, 0);
        wqe->remote = (struct mlx5_wqe_raddr_seg){htobe64(far.remote.address + 20 * i),
                                                  htobe32(far.remote.key), 0};
        mlx5dv_set_data_seg(&wqe->data, 10, local.local_key, local.address + 20 * i);
        OK(ringbell_commit(near.sq, i, RINGBELL_SIGNAL | i % 2 * RINGBELL_MORE));

        ringbell_remote_address after = place_in(&far.remote, 20 * i + 10);
        OK(ringbell_write_inline(near.sq, near.memory + 20 * i + 10, 10, &after, 99, RINGBELL_SIGNAL));
        succeeds(near.cq, i, RINGBELL_OP_WRITE);
        succeeds(near.cq, 99, RINGBELL_OP_WRITE);
    }
    CHECK(!memcmp(near.memory, far.memory, 800));
    close_end(&near);
    close_end(&far);
}

CASE(a_shared_queue_serves_two_qps_and_is_rearmed)
{
    ringbell_rq *srq;
    ringbell_thread_domain *domain;
    OK(ringbell_srq_create(device(), 4, 0, RINGBELL_SRQ_SEVERAL_CQS, &srq));
    OK(ringbell_thread_domain_create(device(), &domain));
    struct end ends[2];
    open_link(&ends[0], &ends[1], (ringbell_qp_options){.srq = srq, .thread_domain = domain});
    ringbell_thread_domain_destroy(domain);
    CHECK(!ends[0].rq && rq_info(srq).shared && rq_info(srq).depth == 4 && ringbell_srq_verbs(srq));

    size_t taken;
    ringbell_buffer buffers[4];
    for (size_t i = 0; i < 4; i++)
        buffers[i] = (ringbell_buffer){slice_of(ends[0].region, 8 * i, 8), i};
    OK(ringbell_receive_bulk(srq, buffers, 4, &taken));
    for (uint64_t i = 0; i < 20; i++) {
        OK(ringbell_send_inline(ends[i % 2].sq, &i, 8, 0, 0));
        succeeds(ends[!(i % 2)].cq, i % 4, RINGBELL_OP_RECEIVE);
        EQUAL(((uint64_t *)ends[0].memory)[i % 4], i);
        OK(ringbell_rearm(srq, 1));
    }
    OK(ringbell_srq_destroy(srq));
    close_end(&ends[0]);
    close_end(&ends[1]);
}

CASE(a_failure_names_its_cause_and_flushes_the_rest)
{
    struct end near, far;
    open_link(&near, &far, (ringbell_qp_options){0});
    far.remote.key ^= 0x100000;
    ringbell_remote_address nowhere = place_in(&far.remote, 0);
    OK(ringbell_write_inline(near.sq, "x", 1, &nowhere, 1, RINGBELL_MORE));
    OK(ringbell_write_inline(near.sq, "x", 1, &nowhere, 2, 0));
    ringbell_completion cause = next_outcome(near.cq), flushed = next_outcome(near.cq);
    CHECK(cause.id == 1 && cause.result == RINGBELL_FAILED_REMOTE_ACCESS);
    CHECK(flushed.id == 2 && flushed.result == RINGBELL_FAILED_FLUSHED);
    close_end(&near);
    close_end(&far);
}

CASE(the_descriptor_wakes_a_sleeper)
{
    struct end near = open_end((ringbell_qp_options){0}, 0);
    struct end far = open_end((ringbell_qp_options){0}, RINGBELL_CQ_EVENTS);
    connect_ends(&near, &far);
    struct pollfd events = {.events = POLLIN};
    bool may_sleep;
    GIVES(MISMATCH, ringbell_cq_event_fd(near.cq, &events.fd));
    GIVES(MISMATCH, ringbell_cq_arm(near.cq, false, &may_sleep));
    BECAUSE("RINGBELL_CQ_EVENTS");
    OK(ringbell_cq_event_fd(far.cq, &events.fd));
    for (int round = 0; round < 6; round++) {
        OK(ringbell_receive(far.rq, NULL, 0, round));
        OK(ringbell_cq_arm(far.cq, round % 2, &may_sleep));
        CHECK(may_sleep && poll(&events, 1, 0) == 0);
        OK(ringbell_send_inline(near.sq, NULL, 0, 0, round % 2 * RINGBELL_SOLICIT));
        EQUAL(poll(&events, 1, 120 * 1000), 1);
        succeeds(far.cq, round, RINGBELL_OP_RECEIVE);
    }
    close_end(&near);
    close_end(&far);
}

enum { THREADED_WORDS = 500 };

static void *post_words(void *link)
{
    struct end *ends = link;
    for (int i = 0; i < THREADED_WORDS; i++) {
        ringbell_slice word = slice_of(ends[0].region, 8 * i, 8);
        ringbell_remote_address place = place_in(&ends[1].remote, 8 * i);
        ringbell_result result;
        while ((result = ringbell_write(ends[0].sq, &word, &place, i, RINGBELL_SIGNAL)) == RINGBELL_FULL)
            sched_yield();
        OK(result);
    }
    return NULL;
}

CASE(one_thread_posts_while_another_polls)
{
    struct end ends[2];
    pthread_t poster;
    open_link(&ends[0], &ends[1], (ringbell_qp_options){.send_depth = 32});
    EQUAL(pthread_create(&poster, NULL, post_words, ends), 0);
    for (int i = 0; i < THREADED_WORDS; i++)
        succeeds(ends[0].cq, i, RINGBELL_OP_WRITE);
    EQUAL(pthread_join(poster, NULL), 0);
    CHECK(!memcmp(ends[0].memory, ends[1].memory, 8 * THREADED_WORDS));
    close_end(&ends[0]);
    close_end(&ends[1]);
}
