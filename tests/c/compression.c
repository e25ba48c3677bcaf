// Compressed CQEs.

#include "link.h"

CASE(a_compressed_run_is_expanded_on_an_attached_ring)
{
    describe_rings(RINGBELL_RC);
    rings.completion_ring.flags = RINGBELL_CQ_COMPRESSED | RINGBELL_CQ_UNCHECKED;
    size_t size = ringbell_cq_storage_size(1);
    OK(ringbell_cq_attach(rings.table, &rings.completion_ring, storage(size), size, &rings.cq));
    attach_qp();
    struct mlx5_cqe64 *title = complete(MLX5_CQE_RESP_SEND, 0);
    title->op_own |= 3 << 2;
    title->byte_cnt = htobe32(3);
    uint32_t minis[8][2] = {{0, htobe32(5)}, {0, htobe32(6)}, {0, htobe32(7)}};
    memcpy(title + 1, minis, sizeof minis);
    for (int nth = 0; nth < 3; nth++)
        OK(ringbell_receive(rings.rq, &rings.word, 1, nth));
    for (int nth = 0; nth < 3; nth++)
        EQUAL(succeeds(rings.cq, nth, RINGBELL_OP_RECEIVE).bytes, 5 + nth);
}

CASE(a_compressed_queue_reports_each_request)
{
    struct end end = open_end((ringbell_qp_options){0}, RINGBELL_CQ_COMPRESSED);
    OK(ringbell_qp_connect(end.qp, &end.address, NULL));
    ringbell_slice from = slice_of(end.region, 0, 8);
    ringbell_remote_address to = place_in(&end.remote, 64);
    for (uint64_t first = 0; first < 2000; first += 40) {
        for (uint64_t id = first; id < first + 40; id++)
            OK(ringbell_write(end.sq, &from, &to, id, RINGBELL_SIGNAL | RINGBELL_MORE));
        OK(ringbell_ring(end.sq));
        for (uint64_t id = first; id < first + 40; id++)
            succeeds(end.cq, id, RINGBELL_OP_WRITE);
    }
    close_end(&end);
}

CASE(compressed_completions_have_no_timestamps)
{
    ringbell_cq *cq;
    uint32_t both = RINGBELL_CQ_COMPRESSED | RINGBELL_CQ_TIMESTAMPS;
    GIVES(MISMATCH, ringbell_cq_create(device(), 64, both, &cq));
    BECAUSE("have no timestamps");
}
