// An unmodified verbs program that receives small messages into GPU memory, which kills libmlx5.
// Usage: verbs_user memory-first|qp-first [pointer|dma-buf|dma-buf-at-0|reregistered|deregistered]

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(holds) ((holds) ? (void)0 : (printf("line %d: %s\n", __LINE__, #holds), exit(1)))
#define CUDA(name, types, ...) MUST(!((int(*) types)dlsym(cuda, name))(__VA_ARGS__))

enum { SIZE = 2 << 20, RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ };

static void *cuda;

// `address` starts as the device pointer, and ends as what the NIC knows the memory by.
static struct ibv_mr *register_gpu(struct ibv_pd *pd, uint64_t *address, const char *how)
{
    if (!strcmp(how, "reregistered")) {
        static char before[64];
        struct ibv_mr *mr = ibv_reg_mr(pd, before, sizeof before, RIGHTS);
        MUST(mr && !ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, (void *)*address, SIZE, 0));
        return mr;
    }
    if (!strstr(how, "dma-buf"))
        return ibv_reg_mr(pd, (void *)*address, SIZE, RIGHTS);
    int fd;
    CUDA("cuMemGetHandleForAddressRange", (int *, uint64_t, size_t, int, uint64_t), &fd, *address, SIZE, 1, 0);
    if (!strcmp(how, "dma-buf-at-0"))
        *address = 0;
    struct ibv_mr *mr = ibv_reg_dmabuf_mr(pd, 0, SIZE, *address, fd, RIGHTS);
    MUST(!close(fd));
    return mr;
}

static enum ibv_wc_status next_status(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc))
        ;
    return wc.status;
}

int main(int argc, char **argv)
{
    const char *how = argc > 2 ? argv[2] : "pointer";
    void *gpu_context;
    uint64_t allocation;
    MUST(argc >= 2 && (cuda = dlopen("libcuda.so.1", RTLD_NOW)));
    CUDA("cuInit", (unsigned), 0);
    CUDA("cuDevicePrimaryCtxRetain", (void **, int), &gpu_context, 0);
    CUDA("cuCtxSetCurrent", (void *), gpu_context);
    CUDA("cuMemAlloc_v2", (uint64_t *, size_t), &allocation, SIZE);

    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 15, NULL, NULL, 0);
    struct ibv_cq *receive_cq = ibv_create_cq(context, 15, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {NULL, cq, receive_cq, NULL, {4, 4, 1, 1, 64}, IBV_QPT_RC, 0};
    struct ibv_qp *qp = strcmp(argv[1], "qp-first") ? NULL : ibv_create_qp(pd, &init);
    uint64_t on_gpu = allocation;
    struct ibv_mr *mr = register_gpu(pd, &on_gpu, how);
    on_gpu += 4099;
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
                                         .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED};
        struct ibv_send_wr read = {.sg_list = &(struct ibv_sge){(uintptr_t)arrived, length, host->lkey},
                                   .num_sge = 1, .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED,
                                   .wr.rdma = {on_gpu, mr->rkey}};
        MUST(!ibv_post_recv(qp, &receive, &bad_receive));
        MUST(!ibv_post_send(qp, &send, &bad) && !next_status(cq));
        if (!strcmp(how, "deregistered"))
            MUST(!ibv_dereg_mr(mr));
        enum ibv_wc_status status = next_status(receive_cq);
        if (status)
            return printf("%u bytes: %s\n", length, ibv_wc_status_str(status)), 2;
        MUST(!ibv_post_send(qp, &read, &bad) && !next_status(cq));
        MUST(!memcmp(sent, arrived, length));
    }
    MUST(!ibv_dereg_mr(mr));
    CUDA("cuMemFree_v2", (uint64_t), allocation);
    puts("every message arrived");
}
