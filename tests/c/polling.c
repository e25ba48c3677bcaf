// What polls make of CQEs that the test writes.

#include "rings.h"

CASE(a_receive_reports_what_came_with_it)
{
    attach_rings(RINGBELL_UD);
    for (int i = 0; i < 3; i++)
        OK(ringbell_receive(rings.rq, &rings.word, 1, 10 + i));
    struct mlx5_cqe64 *entry = complete(MLX5_CQE_RESP_SEND_IMM, 0);
    entry->op_own |= 2;
    entry->imm_inval_pkey = htobe32(0x01020304);
    entry->byte_cnt = htobe32(8);
    entry->flags_rqpn = htobe32(1 << 28 | 5 << 24 | 0xabcdef);
    entry->slid = htobe16(0x1234);
    entry->ml_path = 3;
    ringbell_completion got = poll_one();
    CHECK(got.id == 10 && got.result == RINGBELL_OK && got.operation == RINGBELL_OP_RECEIVE);
    CHECK(got.qp_number == QP && got.bytes == 8 && got.immediate == 0x01020304);
    EQUAL(got.flags, RINGBELL_WITH_IMMEDIATE | RINGBELL_WITH_SOLICIT | RINGBELL_WITH_ORIGIN |
                         RINGBELL_WITH_GRH);
    CHECK(got.origin.qp_number == 0xabcdef && got.origin.lid == 0x1234);
    CHECK(got.origin.service_level == 5 && got.origin.path_bits == 3);

    complete(MLX5_CQE_RESP_SEND_INV, 1)->imm_inval_pkey = htobe32(REMOTE_KEY);
    got = poll_one();
    CHECK(got.flags & RINGBELL_WITH_INVALIDATE && !(got.flags & RINGBELL_WITH_IMMEDIATE));
    EQUAL(got.immediate, REMOTE_KEY);
    complete(MLX5_CQE_RESP_WR_IMM, 2);
    EQUAL(poll_one().operation, RINGBELL_OP_RECEIVE_WRITE);
}

CASE(a_failure_is_decoded)
{
    static const struct {
        uint8_t syndrome;
        ringbell_result result;
    } failures[] = {
        {MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, RINGBELL_FAILED_LOCAL_LENGTH},
        {MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, RINGBELL_FAILED_LOCAL_QP_OPERATION},
        {MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, RINGBELL_FAILED_LOCAL_PROTECTION},
        {MLX5_CQE_SYNDROME_WR_FLUSH_ERR, RINGBELL_FAILED_FLUSHED},
        {MLX5_CQE_SYNDROME_MW_BIND_ERR, RINGBELL_FAILED_WINDOW_BIND},
        {MLX5_CQE_SYNDROME_BAD_RESP_ERR, RINGBELL_FAILED_BAD_RESPONSE},
        {MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR, RINGBELL_FAILED_LOCAL_ACCESS},
        {MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, RINGBELL_FAILED_REMOTE_INVALID_REQUEST},
        {MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, RINGBELL_FAILED_REMOTE_ACCESS},
        {MLX5_CQE_SYNDROME_REMOTE_OP_ERR, RINGBELL_FAILED_REMOTE_OPERATION},
        {MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, RINGBELL_FAILED_RETRY_EXCEEDED},
        {MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, RINGBELL_FAILED_RECEIVER_NOT_READY},
        {MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR, RINGBELL_FAILED_REMOTE_ABORTED},
        {0xee, RINGBELL_FAILED_GENERAL},
    };
    for (size_t i = 0; i < COUNT(failures); i++) {
        attach_rings(RINGBELL_RC);
        OK(ringbell_read(rings.sq, &rings.word, &rings.to, 7, 0));
        struct mlx5_err_cqe *entry = (void *)complete(MLX5_CQE_REQ_ERR, 0);
        entry->syndrome = failures[i].syndrome;
        entry->vendor_err_synd = 0x88;
        ringbell_completion got = poll_one();
        CHECK(got.id == 7 && got.qp_number == QP && got.operation == RINGBELL_OP_READ);
        EQUAL(got.result, failures[i].result);
        CHECK(got.fault.syndrome == failures[i].syndrome && got.fault.vendor_syndrome == 0x88);
    }
}

CASE(a_bad_entry_frees_nothing)
{
    attach_rings(RINGBELL_RC);
    OK(ringbell_send(rings.sq, &rings.word, 7, RINGBELL_SIGNAL));
    complete(MLX5_CQE_REQ, 0)->sop_drop_qpn = htobe32(QP + 1);
    ringbell_completion got = poll_one();
    CHECK(got.result == RINGBELL_BAD_ENTRY_UNKNOWN_QP && got.qp_number == QP + 1 && got.id == 0);
    complete(MLX5_CQE_REQ, 9);
    got = poll_one();
    CHECK(got.result == RINGBELL_BAD_ENTRY_NOT_OUTSTANDING && got.fault.counter == 9);
    complete(9, 0);
    got = poll_one();
    CHECK(got.result == RINGBELL_BAD_ENTRY_UNKNOWN_OPCODE && got.fault.opcode == 9);
    EQUAL(sq_info(rings.sq).outstanding, 1);
}

static void arrive_inside_the_entry(uint16_t counter)
{
    struct mlx5_cqe64 *entry = complete(MLX5_CQE_RESP_SEND, counter);
    entry->op_own |= MLX5_INLINE_SCATTER_32;
    entry->byte_cnt = htobe32(6);
    memcpy(entry, "hello", 6);
}

CASE(a_payload_is_copied_only_into_a_live_region)
{
    attach_rings(RINGBELL_RC);
    OK(ringbell_receive(rings.rq, &rings.word, 1, 1));
    OK(ringbell_receive(rings.rq, &rings.word, 1, 2));
    arrive_inside_the_entry(0);
    CHECK(poll_one().result == RINGBELL_OK && !strcmp((char *)nic.memory, "hello"));

    nic.memory[0] = 0;
    ringbell_region_release(rings.region);
    arrive_inside_the_entry(1);
    ringbell_completion got = poll_one();
    CHECK(got.result == RINGBELL_UNDELIVERED && got.id == 2 && got.bytes == 6);
    CHECK(!strcmp((char *)got.payload, "hello") && nic.memory[0] == 0);
}

CASE(a_brief_poll_gives_details_of_failures_alone)
{
    attach_rings(RINGBELL_RC);
    OK(ringbell_receive(rings.rq, &rings.word, 1, 10));
    for (int i = 1; i < 4; i++)
        OK(ringbell_send(rings.sq, &rings.word, 10 + i, RINGBELL_SIGNAL));
    complete(MLX5_CQE_RESP_SEND, 0)->byte_cnt = htobe32(5);
    complete(MLX5_CQE_REQ, 0);
    for (int i = 1; i < 3; i++)
        ((struct mlx5_err_cqe *)complete(MLX5_CQE_REQ_ERR, i))->syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;

    ringbell_brief *briefs = storage(3 * sizeof *briefs);
    ringbell_completion details[3] = {{.id = 99}, {.id = 99}};
    EQUAL(ringbell_poll_brief(rings.cq, briefs, 3, details), 3);
    CHECK(briefs[0].id == 10 && briefs[0].bytes == 5 && briefs[0].result == RINGBELL_OK);
    CHECK(briefs[1].id == 11 && briefs[1].bytes == 0 && briefs[1].result == RINGBELL_OK);
    CHECK(briefs[2].id == 12 && briefs[2].result == RINGBELL_FAILED_FLUSHED);
    CHECK(details[0].id == 99 && details[1].id == 99 && details[2].id == 12);
    CHECK(be32toh(nic.cq_record[0]) == 3 && poll_one().id == 13);
}
