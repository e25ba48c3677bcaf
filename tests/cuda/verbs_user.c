// An unmodified verbs program that receives small messages into GPU memory, which kills libmlx5.
// Usage: verbs_user memory-first|qp-first

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(holds) ((holds) ? (void)0 : (printf("line %d: %s\n", __LINE__, #holds), exit(1)))
#define CUDA(name, types, ...) MUST(!((int(*) types)dlsym(cuda, name))(__VA_ARGS__))

int main(int argc, char **argv)
{
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *gpu_context;
    uint64_t on_gpu;
    MUST(argc == 2 && cuda);
    CUDA("cuInit", (unsigned), 0);
    CUDA("cuDevicePrimaryCtxRetain", (void **, int), &gpu_context, 0);
    CUDA("cuCtxSetCurrent", (void *), gpu_context);
    CUDA("cuMemAlloc_v2", (uint64_t *, size_t), &on_gpu, 1 << 16);

    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 15, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {NULL, cq, cq, NULL, {4, 4, 1, 1, 64}, IBV_QPT_RC, 0};
    struct ibv_qp *qp = strcmp(argv[1], "qp-first") ? NULL : ibv_create_qp(pd, &init);
    struct ibv_mr *mr = ibv_reg_mr(pd, (void *)on_gpu, 1 << 16, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
    MUST(mr && (qp || (qp = ibv_create_qp(pd, &init))));

    struct ibv_port_attr port;
    MUST(!ibv_query_port(context, 1, &port));
    struct ibv_qp_attr attr = {.port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num,
                               .qp_access_flags = IBV_ACCESS_REMOTE_READ, .max_rd_atomic = 1,
                               .max_dest_rd_atomic = 1, .ah_attr = {.dlid = port.lid, .port_num = 1}};
    int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                   IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                       IBV_QP_MIN_RNR_TIMER,
                   IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC};
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]));

    static char sent[64], arrived[64];
    struct ibv_mr *host = ibv_reg_mr(pd, arrived, sizeof arrived, IBV_ACCESS_LOCAL_WRITE);
    for (uint32_t length = 1; length <= sizeof sent; length++) {
        memset(sent, length, length);
        struct ibv_recv_wr *bad_receive, receive = {1, NULL, &(struct ibv_sge){on_gpu, 64, mr->lkey}, 1};
        struct ibv_send_wr *bad, send = {.sg_list = &(struct ibv_sge){(uintptr_t)sent, length, 0}, .num_sge = 1,
                                         .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE};
        struct ibv_send_wr read = {.sg_list = &(struct ibv_sge){(uintptr_t)arrived, length, host->lkey},
                                   .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED,
                                   .wr.rdma = {on_gpu, mr->rkey}};
        MUST(!ibv_post_recv(qp, &receive, &bad_receive));
        for (int step = 0; step < 2; step++) {
            struct ibv_wc wc;
            MUST(!ibv_post_send(qp, step ? &read : &send, &bad));
            while (!ibv_poll_cq(cq, 1, &wc))
                ;
            if (wc.status)
                return printf("%u bytes: %s\n", length, ibv_wc_status_str(wc.status)), 2;
        }
        MUST(!memcmp(sent, arrived, length));
    }
    puts("every message arrived");
}
