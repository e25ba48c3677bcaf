// With the header swap, each QP that librdmacm makes is attached, carries a message, and goes.

#define RINGBELL_REPLACE_VERBS
#include <ringbell_verbs.h>

#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #holds), exit(1)))

enum { BY_EP, BY_QP, BY_QP_EX, WAYS };

static const struct ibv_qp_init_attr shape = {.cap = {5, 3, 2, 1, 16}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
                                              .qp_context = (void *)&shape};

static struct rdma_addrinfo *resolve(int flags)
{
    struct rdma_addrinfo *found, hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
    CHECK(!rdma_getaddrinfo("127.0.0.1", "7471", &hints, &found));
    return found;
}

// Swaps a word with the peer, once `connect` has connected.
static void talk(struct rdma_cm_id *id, int connect(struct rdma_cm_id *, struct rdma_conn_param *))
{
    char heard[16] = "";
    struct ibv_wc wc;
    CHECK(ringbell_ibv_is_attached(id->qp) && id->qp->qp_context == &shape && id->qp->pd == id->pd);
    struct ibv_mr *mr = rdma_reg_msgs(id, heard, sizeof heard);
    CHECK(mr && !rdma_post_recv(id, heard, heard, sizeof heard, mr) && !connect(id, NULL));
    CHECK(!rdma_post_send(id, mr, "hello", 6, NULL, IBV_SEND_INLINE));
    CHECK(rdma_get_send_comp(id, &wc) == 1 && !wc.status && wc.wr_id == (uintptr_t)mr);
    CHECK(rdma_get_recv_comp(id, &wc) == 1 && !wc.status && !strcmp(heard, "hello"));
    CHECK(!rdma_dereg_mr(mr));
}

static pthread_barrier_t heard_both;

static void *serve(void *listener)
{
    for (int way = 0; way < WAYS; way++) {
        struct rdma_cm_id *id;
        CHECK(!rdma_get_request(listener, &id));
        talk(id, rdma_accept);
        pthread_barrier_wait(&heard_both);
        rdma_destroy_ep(id);
    }
    return NULL;
}

int main(void)
{
    struct rdma_cm_id *listener, *id;
    struct ibv_qp_init_attr attr = shape;
    pthread_t server;
    CHECK(!rdma_create_ep(&listener, resolve(RAI_PASSIVE), NULL, &attr) && !rdma_listen(listener, 1));
    CHECK(!pthread_barrier_init(&heard_both, NULL, 2) && !pthread_create(&server, NULL, serve, listener));
    struct ibv_pd *pd = ibv_alloc_pd(*rdma_get_devices(NULL));
    for (int way = 0; way < WAYS; way++) {
        struct ibv_qp_init_attr_ex extended = {.cap = shape.cap, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
                                               .qp_context = (void *)&shape, .send_ops_flags = IBV_QP_EX_WITH_SEND,
                                               .comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS};
        attr = shape;
        CHECK(!rdma_create_ep(&id, resolve(0), pd, way == BY_EP ? &attr : NULL));
        CHECK(way != BY_QP || !rdma_create_qp(id, pd, &attr));
        CHECK(way != BY_QP_EX || !rdma_create_qp_ex(id, &extended));
        CHECK(way == BY_QP_EX || (id->pd == pd && attr.send_cq == id->send_cq && attr.cap.max_recv_wr == 4));
        CHECK(rdma_create_qp(id, pd, &attr) && errno == EINVAL);
        talk(id, rdma_connect);
        pthread_barrier_wait(&heard_both);
        if (way == BY_QP) {
            rdma_destroy_qp(id);
            CHECK(!id->qp && !id->send_cq && !id->recv_cq_channel);
        }
        rdma_destroy_ep(id);
    }
    // A thread domain that was left over would keep it busy.
    CHECK(!pthread_join(server, NULL) && !ibv_dealloc_pd(pd));
    rdma_destroy_ep(listener);
    puts("all endpoints were attached");
}
