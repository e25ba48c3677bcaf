// When posts ring, which are signalled, and requests that the caller writes itself.

#include "rings.h"

static bool signalled(uint32_t index)
{
    return control_at(index)->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
}

CASE(a_lone_request_goes_by_blueflame_and_a_batch_by_one_doorbell)
{
    attach_rings(RINGBELL_RC);
    for (int i = 0; i < 2; i++) {
        OK(ringbell_write(rings.sq, &rings.word, &rings.to, 1, 0));
        CHECK(rung() == i + 1u && !memcmp(nic.doorbell + 256 * i, nic.sends[i], 48));
    }

    static const uint8_t zeros[512];
    memset(nic.doorbell, 0, 512);
    OK(ringbell_write(rings.sq, &rings.word, &rings.to, 1, RINGBELL_MORE));
    OK(ringbell_send(rings.sq, &rings.word, 1, RINGBELL_MORE | RINGBELL_IMMEDIATE(5)));
    CHECK(rung() == 2 && !memcmp(nic.doorbell, zeros, 512));
    OK(ringbell_send(rings.sq, &rings.word, 1, 0));
    CHECK(rung() == 5 && !memcmp(nic.doorbell, nic.sends[4], 8));
    CHECK(!memcmp(nic.doorbell + 8, zeros, 504));

    REFUSES(OK, ringbell_ring(rings.sq));
    OK(ringbell_send_inline(rings.sq, nic.memory, MAX_INLINE, 1, RINGBELL_MORE));
    OK(ringbell_ring(rings.sq));
    CHECK(rung() == 7 && !memcmp(nic.doorbell + 256, nic.sends[5], 16 + 4 + MAX_INLINE));
}

CASE(a_doorbell_is_fenced_until_it_is_given_to_one_thread)
{
    attach_rings(RINGBELL_RC);
    const ringbell_doorbell_cursor *doorbell = ((ringbell_sq_cursors *)rings.sq)->doorbell;
    CHECK(doorbell->may_move);
    OK(ringbell_doorbell_set_one_thread(rings.doorbell, true));
    CHECK(!doorbell->may_move);
    OK(ringbell_doorbell_set_one_thread(rings.doorbell, false));
    CHECK(doorbell->may_move);
}

CASE(a_refused_post_rings_for_those_before_it)
{
    attach_rings(RINGBELL_RC);
    size_t taken;
    OK(ringbell_send(rings.sq, &rings.word, 1, RINGBELL_MORE));
    GIVES(NULL_POINTER, ringbell_send(rings.sq, NULL, 2, RINGBELL_MORE));
    EQUAL(rung(), 1);
    OK(ringbell_write_bulk(rings.sq, rings.region, &rings.remote, &(ringbell_transfer){0, 0, 8}, 1,
                           0, RINGBELL_MORE, &taken));
    EQUAL(rung(), 1);
    GIVES(BAD_RAW_SIZE, ringbell_reserve(rings.sq, 0, &nic.out.blocks));
    CHECK(rung() == 2 && !memcmp(nic.doorbell + 256, nic.sends[1], 48));
}

CASE(flags_reach_the_control_segment)
{
    attach_rings(RINGBELL_RC);
    uint64_t flags[] = {0, RINGBELL_SIGNAL, RINGBELL_SOLICIT, RINGBELL_FENCE};
    uint8_t bits[] = {0, MLX5_WQE_CTRL_CQ_UPDATE, MLX5_WQE_CTRL_SOLICITED, MLX5_WQE_CTRL_FENCE};
    OK(ringbell_sq_set_signalling(rings.sq, RINGBELL_SIGNALLING_MANUAL));
    for (int i = 0; i < 4; i++) {
        OK(ringbell_send(rings.sq, &rings.word, 1, flags[i]));
        OK(ringbell_write(rings.sq, &rings.word, &rings.to, 1, flags[i] | RINGBELL_IMMEDIATE(~i)));
        struct mlx5_wqe_ctrl_seg *send = control_at(2 * i), *write = control_at(2 * i + 1);
        CHECK(send->fm_ce_se == bits[i] && write->fm_ce_se == bits[i]);
        EQUAL(be32toh(send->opmod_idx_opcode), 2 * i << 8 | MLX5_OPCODE_SEND);
        EQUAL(be32toh(write->opmod_idx_opcode), (2 * i + 1) << 8 | MLX5_OPCODE_RDMA_WRITE_IMM);
        EQUAL(be32toh(write->imm), (uint32_t)~i);
    }
}

CASE(signalling_is_automatic_periodic_or_manual)
{
    uint32_t periods[] = {RINGBELL_SIGNALLING_KEEP_ALIVE, 4, RINGBELL_SIGNALLING_MANUAL};
    int signals[] = {2, 4, 0}, reports[] = {0, 4, 0};
    for (size_t mode = 0; mode < COUNT(periods); mode++) {
        attach_rings(RINGBELL_RC);
        OK(ringbell_sq_set_signalling(rings.sq, periods[mode]));
        for (int i = 0; i < BLOCKS; i++) {
            OK(ringbell_send(rings.sq, &rings.word, i, 0));
            if (signalled(i))
                complete(MLX5_CQE_REQ, i);
        }
        ringbell_completion found[BLOCKS];
        EQUAL(rings.produced, signals[mode]);
        EQUAL(ringbell_poll(rings.cq, found, BLOCKS), reports[mode]);
    }
}

CASE(draining_adds_a_no_op_that_is_not_reported)
{
    attach_rings(RINGBELL_RC);
    bool drained;
    OK(ringbell_send(rings.sq, &rings.word, 1, RINGBELL_MORE));
    OK(ringbell_sq_drain(rings.sq, &drained));
    CHECK(!drained && rung() == 2 && signalled(1) && !memcmp(nic.doorbell, nic.sends[1], 8));
    complete(MLX5_CQE_REQ, 1);
    EQUAL(ringbell_poll(rings.cq, &nic.out.completion, 1), 0);
    OK(ringbell_sq_drain(rings.sq, &drained));
    CHECK(drained && rung() == 2);
}

static void write_control(const ringbell_blocks *blocks, uint8_t segments)
{
    mlx5dv_set_ctrl_seg(blocks->first, 0, MLX5_OPCODE_SEND, 0, 0, 0, segments, 0, 0);
}

CASE(a_reservation_may_wrap_and_is_committed_once)
{
    attach_rings(RINGBELL_RC);
    for (int i = 0; i < BLOCKS - 1; i++)
        OK(ringbell_send(rings.sq, &rings.word, i, RINGBELL_SIGNAL));
    complete(MLX5_CQE_REQ, BLOCKS - 2);
    poll_one();

    ringbell_blocks blocks;
    uint32_t most = sq_info(rings.sq).max_blocks;
    REFUSES(NOT_RESERVED, ringbell_commit(rings.sq, 1, 0));
    REFUSES(BAD_RAW_SIZE, ringbell_reserve(rings.sq, most + 1, &nic.out.blocks));
    OK(ringbell_reserve(rings.sq, 3, &blocks));
    CHECK(blocks.first == nic.sends[BLOCKS - 1] && blocks.rest == nic.sends);
    CHECK(blocks.contiguous == 1 && blocks.index == BLOCKS - 1);
    REFUSES(BAD_RAW_SIZE, ringbell_commit(rings.sq, 1, 0));
    write_control(&blocks, 13);
    REFUSES(BAD_RAW_SIZE, ringbell_commit(rings.sq, 1, 0));
    write_control(&blocks, 5);
    REFUSES(BAD_ARGUMENT, ringbell_commit(rings.sq, 1, RINGBELL_IMMEDIATE(1)));

    OK(ringbell_commit(rings.sq, 77, RINGBELL_SIGNAL));
    CHECK(rung() == BLOCKS + 1 && signalled(BLOCKS - 1));
    EQUAL(be32toh(control_at(BLOCKS - 1)->qpn_ds), QP << 8 | 5);
    REFUSES(NOT_RESERVED, ringbell_commit(rings.sq, 1, 0));
    complete(MLX5_CQE_REQ, BLOCKS - 1);
    CHECK(poll_one().id == 77 && sq_info(rings.sq).outstanding == 0);

    OK(ringbell_reserve(rings.sq, most, &blocks));
    write_control(&blocks, 1);
    OK(ringbell_send(rings.sq, &rings.word, 1, 0));
    REFUSES(NOT_RESERVED, ringbell_commit(rings.sq, 1, 0));
}

CASE(arming_writes_the_record_and_the_register)
{
    attach_rings(RINGBELL_RC);
    bool may_sleep;
    OK(ringbell_cq_arm(rings.cq, true, &may_sleep));
    CHECK(may_sleep && be32toh(nic.cq_record[1]) == MLX5_CQ_DB_REQ_NOT_SOL);
    uint32_t written[2] = {nic.cq_record[1], htobe32(rings.completion_ring.cq_number)};
    CHECK(!memcmp(nic.uar + MLX5_CQ_DOORBELL, written, 8));

    OK(ringbell_cq_count_events(rings.cq, 1));
    OK(ringbell_cq_arm(rings.cq, false, &may_sleep));
    CHECK(may_sleep && be32toh(nic.cq_record[1]) == 1 << 28);
    OK(ringbell_send(rings.sq, &rings.word, 1, RINGBELL_SIGNAL));
    complete(MLX5_CQE_REQ, 0);
    OK(ringbell_cq_arm(rings.cq, false, &may_sleep));
    CHECK(!may_sleep);
}
