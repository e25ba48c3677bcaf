// The rules of ringbell_verbs.h. The sim's own verbs cases test its behaviour beside libmlx5's.

#include "link.h"
#include <errno.h>
#include <poll.h>
#include <ringbell_verbs.h>
#include <sched.h>

static struct {
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct ibv_ah_attr path;
    struct ibv_ah *self;
    char buffer[4096];
} v;

static void open_verbs(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    struct ibv_context *context = ibv_open_device(list[0]);
    ibv_free_device_list(list);
    struct ibv_port_attr port;
    CHECK(context && !ibv_query_port(context, 1, &port));
    v.path = (struct ibv_ah_attr){.dlid = port.lid, .port_num = 1, .is_global = 1, .grh.hop_limit = 1};
    CHECK(!ibv_query_gid(context, 1, 0, &v.path.grh.dgid) && (v.pd = ibv_alloc_pd(context)));
    CHECK(v.channel = ibv_create_comp_channel(context));
    CHECK((v.cq = ibv_create_cq(context, 63, NULL, v.channel, 0)) && (v.self = ibv_create_ah(v.pd, &v.path)));
    CHECK(v.mr = ibv_reg_mr(v.pd, v.buffer, sizeof v.buffer, IBV_ACCESS_LOCAL_WRITE));
}

static void close_verbs(void)
{
    struct ibv_context *context = v.pd->context;
    CHECK(!ringbell_ibv_destroy_cq(v.cq) && !ibv_destroy_ah(v.self) && !ibv_dereg_mr(v.mr));
    CHECK(!ibv_destroy_comp_channel(v.channel) && !ibv_dealloc_pd(v.pd) && !ibv_close_device(context));
}

static void make_ready(struct ibv_qp *qp)
{
    int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN};
    for (int step = 0; step < 3; step++) {
        struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT + step, .port_num = 1, .qkey = 9};
        EQUAL(ringbell_ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[step]), 0);
    }
}

static struct ibv_qp *datagram_qp(struct ibv_qp *create(struct ibv_pd *, struct ibv_qp_init_attr *),
                                  struct ibv_srq *srq)
{
    struct ibv_qp_init_attr init = {NULL, v.cq, v.cq, srq, {8, 8, 1, 1, 0}, IBV_QPT_UD, 0};
    struct ibv_qp *qp = create(v.pd, &init);
    CHECK(qp);
    make_ready(qp);
    return qp;
}

// A datagram from a QP to itself, which makes two completions of this id.
static void loop_back(struct ibv_qp *qp, uint64_t id)
{
    struct ibv_sge data = {(uintptr_t)v.buffer, 8, v.mr->lkey}, room = {data.addr + 64, 64, data.lkey};
    struct ibv_recv_wr *bad_receive, receive = {id, NULL, &room, 1};
    struct ibv_send_wr *bad, send = {.wr_id = id, .sg_list = &data, .num_sge = 1, .opcode = IBV_WR_SEND,
                                     .send_flags = IBV_SEND_SIGNALED, .wr.ud = {v.self, qp->qp_num, 9}};
    EQUAL(qp->srq ? ringbell_ibv_post_srq_recv(qp->srq, &receive, &bad_receive)
                  : ringbell_ibv_post_recv(qp, &receive, &bad_receive), 0);
    EQUAL(ringbell_ibv_post_send(qp, &send, &bad), 0);
}

static void completes(uint64_t id, int count)
{
    for (struct ibv_wc wc; count; ) {
        int found = ringbell_ibv_poll_cq(v.cq, 1, &wc);
        CHECK(found == 0 || found == 1);
        if (found) {
            EQUAL(wc.status, IBV_WC_SUCCESS);
            EQUAL(wc.wr_id, id);
        }
        count -= found;
    }
}

CASE(verbs_a_cq_serves_attached_and_other_qps_and_goes_back)
{
    open_verbs();
    struct ibv_qp *stock = datagram_qp(ibv_create_qp, NULL);
    loop_back(stock, 1);
    completes(1, 1);
    struct ibv_qp *ours = datagram_qp(ringbell_ibv_create_qp, NULL);
    CHECK(ringbell_ibv_is_attached(ours) && !ringbell_ibv_is_attached(stock));
    completes(1, 1);
    for (uint64_t id = 2; id < 200; id++) {
        loop_back(id % 2 ? ours : stock, id);
        completes(id, 2);
    }
    GIVES(MISMATCH, ringbell_ibv_detach_cq(v.cq));
    BECAUSE("still has attached QPs");
    GIVES(MISMATCH, ringbell_ibv_detach_qp(ours));
    EQUAL(ringbell_ibv_destroy_qp(ours), 0);
    loop_back(stock, 200);
    completes(200, 1);
    OK(ringbell_ibv_detach_cq(v.cq));
    completes(200, 1);
    EQUAL(ibv_destroy_qp(stock), 0);
    close_verbs();
}

CASE(verbs_a_qp_is_attached_fresh_and_goes_back_reset)
{
    open_verbs();
    struct ibv_qp *qp = datagram_qp(ibv_create_qp, NULL);
    GIVES(NULL_POINTER, ringbell_ibv_attach_qp(NULL, 0));
    GIVES(NOT_ATTACHED, ringbell_ibv_attach_qp(qp, 0));
    GIVES(NOT_ATTACHED, ringbell_ibv_detach_qp(qp));
    GIVES(BAD_ARGUMENT, ringbell_ibv_attach_cq(v.cq, RINGBELL_IBV_BLUEFLAME));
    OK(ringbell_ibv_attach_cq(v.cq, RINGBELL_IBV_SINGLE_THREADED));
    OK(ringbell_ibv_attach_qp(qp, RINGBELL_IBV_SINGLE_THREADED));
    GIVES(DUPLICATE_QUEUE, ringbell_ibv_attach_qp(qp, 0));
    loop_back(qp, 1);
    completes(1, 1);

    OK(ringbell_ibv_detach_qp(qp));
    EQUAL(qp->state, IBV_QPS_RESET);
    make_ready(qp);
    loop_back(qp, 2);
    completes(2, 2);
    GIVES(ALREADY_USED, ringbell_ibv_attach_qp(qp, 0));
    EQUAL(ringbell_ibv_destroy_qp(qp), 0);
    close_verbs();
}

CASE(verbs_an_srq_outlasts_its_qps)
{
    open_verbs();
    struct ibv_srq *srq = ibv_create_srq(v.pd, &(struct ibv_srq_init_attr){.attr = {3, 1, 0}});
    GIVES(NOT_ATTACHED, ringbell_ibv_detach_srq(srq));
    OK(ringbell_ibv_attach_srq(srq, 0));
    struct ibv_qp *qp = datagram_qp(ringbell_ibv_create_qp, srq);
    for (uint64_t id = 0; id < 50; id++) {
        loop_back(qp, id);
        completes(id, 2);
    }
    EQUAL(ringbell_ibv_destroy_srq(srq), EBUSY);
    EQUAL(ringbell_ibv_destroy_qp(qp), 0);
    OK(ringbell_ibv_detach_srq(srq));
    EQUAL(ibv_destroy_srq(srq), 0);
    close_verbs();
}

static struct ibv_qp *create_with_builder(struct ibv_pd *pd, struct ibv_qp_init_attr *plain)
{
    struct ibv_qp_init_attr_ex init = {.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                       .pd = pd, .send_ops_flags = IBV_QP_EX_WITH_SEND};
    memcpy(&init, plain, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
    return ringbell_ibv_create_qp_ex(pd->context, &init);
}

CASE(verbs_an_extended_qp_wakes_its_cq_and_survives_a_resize)
{
    open_verbs();
    struct ibv_qp *qp = datagram_qp(create_with_builder, NULL);
    CHECK(ringbell_ibv_is_attached(qp) && ibv_qp_to_qp_ex(qp));

    struct pollfd event = {v.channel->fd, POLLIN, 0};
    EQUAL(ringbell_ibv_req_notify_cq(v.cq, 0), 0);
    EQUAL(poll(&event, 1, 0), 0);
    loop_back(qp, 1);
    EQUAL(poll(&event, 1, 120000), 1);
    struct ibv_cq *woken;
    CHECK(!ibv_get_cq_event(v.channel, &woken, &(void *){0}) && woken == v.cq);
    ibv_ack_cq_events(v.cq, 1);

    // The completion that raised the event is still waiting.
    EQUAL(ringbell_ibv_resize_cq(v.cq, 200), 0);
    CHECK(v.cq->cqe >= 200);
    completes(1, 2);
    for (uint64_t id = 2; id < 150; id++) {
        loop_back(qp, id);
        completes(id, 2);
    }
    EQUAL(ringbell_ibv_destroy_qp(qp), 0);
    close_verbs();
}

// Whether a small message to a new QP comes inside its CQE. Its two CQEs will be at `entries`.
static bool scatters_to_cqe(volatile struct mlx5_cqe64 *entries)
{
    struct ibv_qp_init_attr init = {NULL, v.cq, v.cq, NULL, {8, 8, 1, 1, 0}, IBV_QPT_UC, 0};
    struct ibv_qp *qp = ringbell_ibv_create_qp(v.pd, &init);
    CHECK(qp);
    int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                   IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, IBV_QP_SQ_PSN};
    for (int step = 0; step < 3; step++) {
        struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT + step, .port_num = 1, .ah_attr = v.path,
                                   .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num};
        EQUAL(ringbell_ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[step]), 0);
    }
    memset(v.buffer, 0, 128);
    strcpy(v.buffer, "small");
    loop_back(qp, 1);

    // Until the poll, only the NIC can have filled the buffer. Its CQEs come after the data.
    while (entries[1].op_own >> 4 == MLX5_CQE_INVALID)
        sched_yield();
    bool scattered = !v.buffer[64];
    completes(1, 2);
    CHECK(!strcmp(v.buffer + 64, "small") && !ringbell_ibv_destroy_qp(qp));
    return scattered;
}

CASE(verbs_device_memory_turns_scatter_off_until_it_is_detached)
{
    open_verbs();
    struct mlx5dv_cq ring = {0};
    EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {v.cq, &ring}}, MLX5DV_OBJ_CQ), 0);
    struct mlx5_cqe64 *entries = ring.buf;
    GIVES(NULL_POINTER, ringbell_ibv_detach_mr(NULL));
    OK(ringbell_ibv_attach_mr(v.mr, (uintptr_t)v.buffer, RINGBELL_IBV_DEVICE_MEMORY));
    CHECK(!scatters_to_cqe(entries));
    OK(ringbell_ibv_detach_mr(v.mr));
    CHECK(scatters_to_cqe(entries + 2));
    close_verbs();
}
