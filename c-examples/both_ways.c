// A verbs program that builds on libibverbs alone, or with -DUSE_RINGBELL on ringbell's datapath.
// A QP that is connected to itself sends, writes, reads and adds, and prints each completion.

#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The whole of the port.
#ifdef USE_RINGBELL
#define RINGBELL_REPLACE_VERBS
#include <ringbell_verbs.h>
#endif

#define MUST(holds) ((holds) ? (void)0 : (perror(#holds), exit(1)))

static void connect_to_itself(struct ibv_qp *qp, int rights)
{
    struct ibv_port_attr port;
    MUST(!ibv_query_port(qp->context, 1, &port));
    struct ibv_qp_attr attr = {
        .port_num = 1, .qp_access_flags = rights, .path_mtu = port.active_mtu, .dest_qp_num = qp->qp_num,
        .max_rd_atomic = 1, .max_dest_rd_atomic = 1, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
        .ah_attr = {.dlid = port.lid, .port_num = 1, .is_global = 1, .grh = {.hop_limit = 1}},
    };
    MUST(!ibv_query_gid(qp->context, 1, 0, &attr.ah_attr.grh.dgid));
    attr.qp_state = IBV_QPS_INIT;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void print_next(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    while (ibv_poll_cq(cq, 1, &wc) == 0)
        ;
    printf("request %" PRIu64 ": %s", wc.wr_id, ibv_wc_status_str(wc.status));
    if (wc.status == IBV_WC_SUCCESS)
        printf(", opcode %d", wc.opcode);
    puts("");
}

int main(void)
{
    static struct { uint64_t counter, old; char text[3][16]; } memory = {40, 0, {"sent", "", ""}};
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
    MUST(pd);
    struct ibv_mr *mr = ibv_reg_mr(pd, &memory, sizeof memory, rights);
    struct ibv_cq *sends = ibv_create_cq(context, 16, NULL, NULL, 0), *receives = ibv_create_cq(context, 16, NULL, NULL, 0);
    MUST(mr && sends && receives);
    struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){NULL, sends, receives, NULL, {8, 8, 1, 1, 0}, IBV_QPT_RC, 1});
    MUST(qp);
    connect_to_itself(qp, rights);
#ifdef USE_RINGBELL
    if (!ringbell_ibv_is_attached(qp))
        puts("this is no ConnectX, so the calls go on to its provider");
#endif

    struct ibv_sge old = {(uintptr_t)&memory.old, 8, mr->lkey}, text[3];
    for (int i = 0; i < 3; i++)
        text[i] = (struct ibv_sge){(uintptr_t)memory.text[i], 16, mr->lkey};
    struct ibv_recv_wr *bad_receive, receive = {1, NULL, &text[1], 1};
    struct ibv_send_wr *bad, list[] = {
        {.sg_list = &text[0], .opcode = IBV_WR_SEND},
        {.sg_list = &text[2], .opcode = IBV_WR_RDMA_READ, .wr.rdma = {text[0].addr, mr->rkey}},
        {.sg_list = &old, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic = {(uintptr_t)&memory.counter, 2, 0, mr->rkey}},
        {.sg_list = &text[0], .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {text[0].addr, mr->rkey}},
    };
    for (int i = 0; i < 4; i++)
        list[i].wr_id = 2 + i, list[i].num_sge = 1, list[i].next = i < 3 ? &list[i + 1] : NULL;
    MUST(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, list, &bad));
    print_next(receives);
    for (int i = 0; i < 4; i++)
        print_next(sends);
    printf("received '%s', read '%s', and added to %" PRIu64 " to make %" PRIu64 "\n", memory.text[1], memory.text[2],
           memory.old, memory.counter);

    MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(sends) && !ibv_destroy_cq(receives));
    MUST(!ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
}
