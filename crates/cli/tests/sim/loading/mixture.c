/* librdmacm opens the device. Each other call is linked or comes from dlopen, by turns, so that an object which one way
 * made is reset and destroyed by the other. It makes 32 sends. */
#include "check.h"
#include <rdma/rdma_cma.h>
#ifdef RINGBELL_REPLACE_VERBS
#include <ringbell_verbs.h>
#endif

static void *verbs;
static unsigned loaded;

#define CALL(bit, name) (loaded >> bit & 1 ? (typeof(&name))dlvsym(verbs, #name, "IBVERBS_1.1") : &name)

static void reconnect(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {.port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num,
				   .ah_attr = {.dlid = 1, .port_num = 1}};
	int masks[] = {0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, IBV_QP_SQ_PSN};
	for (; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		CHECK(!CALL(0, ibv_modify_qp)(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
}

static void echo(struct ibv_qp *qp, struct ibv_mr *mr)
{
	static unsigned serial;
	unsigned *words = mr->addr;
	words[0] = ++serial;
	struct ibv_recv_wr *bad_receive, receive = {1, NULL, &(struct ibv_sge){(uintptr_t)&words[1], 4, mr->lkey}, 1};
	struct ibv_send_wr *bad_send, send = {.sg_list = &(struct ibv_sge){(uintptr_t)words, 4, mr->lkey}, .num_sge = 1,
					      .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
	CHECK(!ibv_post_recv(qp, &receive, &bad_receive) && !ibv_post_send(qp, &send, &bad_send));
	for (int left = 2, count; left; left -= count) {
		struct ibv_wc wc = {0};
		CHECK((count = ibv_poll_cq(qp->send_cq, 1, &wc)) >= 0 && wc.status == IBV_WC_SUCCESS);
	}
	CHECK(words[1] == serial);
}

int main(void)
{
	static unsigned words[2];
	CHECK(verbs = dlopen("libibverbs.so.1", RTLD_NOW));
	struct ibv_context **contexts = rdma_get_devices(NULL);
	CHECK(contexts && contexts[0]);
	struct ibv_pd *pd = ibv_alloc_pd(contexts[0]);
	struct ibv_mr *mr = ibv_reg_mr(pd, words, sizeof words, IBV_ACCESS_LOCAL_WRITE);
	for (loaded = 0; loaded < 16; loaded++) {
		struct ibv_cq *cq = CALL(1, ibv_create_cq)(contexts[0], 8, NULL, NULL, 0);
		struct ibv_qp_init_attr request = {.send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_UC};
		struct ibv_qp *qp = CALL(2, ibv_create_qp)(pd, &request);
		CHECK(mr && cq && qp);
		for (int life = 0; life < 2; life++) {
			reconnect(qp);
			echo(qp, mr);
		}
		CHECK(!CALL(3, ibv_destroy_qp)(qp) && !CALL(3, ibv_destroy_cq)(cq));
	}
	CHECK(!ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd));
	rdma_free_devices(contexts);
	puts("done");
}
