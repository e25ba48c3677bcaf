/* Loads verbs and moves data in the manner of a GPU collective library. It links nothing of rdma-core: each function
 * comes from dlvsym or dlsym, and posts and polls go through the context's table.
 *
 * Usage: collective local|global dlvsym|dlsym handle|default|program */
#include "check.h"
#include <infiniband/mlx5dv.h>
#include <stdbool.h>
#include <sys/mman.h>

enum { ROUNDS = 50, CHUNK = 4096, RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };

static void *verbs, *mlx5;
static bool with_versions;

static void *find(void *library, const char *name, const char *version)
{
	void *function = with_versions ? dlvsym(library, name, version) : dlsym(library, name);
	if (!function)
		fprintf(stderr, "%s\n", dlerror());
	CHECK(function && !dlerror());
	return function;
}

#define CALL_IN(library, version, name) ((typeof(&name))find(library, #name, version))
#define CALL_OF(version, name) CALL_IN(verbs, "IBVERBS_" version, name)
#define CALL(name) CALL_OF("1.1", name)

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr request = {.send_cq = cq, .recv_cq = cq, .cap = {16, 16, 1, 1, 64}, .qp_type = IBV_QPT_RC};
	struct ibv_qp *qp = CALL(ibv_create_qp)(pd, &request);
	struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = RIGHTS};
	CHECK(qp && !CALL(ibv_modify_qp)(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	return qp;
}

static void connect_qp(struct ibv_qp *qp, struct ibv_qp *peer)
{
	/* A device without enhanced connection establishment says so, and the library goes on. */
	struct ibv_ece options = {0};
	int error = CALL_OF("1.10", ibv_query_ece)(peer, &options);
	error = error ? error : CALL_OF("1.10", ibv_set_ece)(qp, &options);
	printf("ECE: %d\n", error);

	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_4096, .dest_qp_num = peer->qp_num,
				   .ah_attr = {.dlid = 1, .port_num = 1}, .max_dest_rd_atomic = 1, .max_rd_atomic = 1,
				   .min_rnr_timer = 12, .timeout = 20, .retry_cnt = 7, .rnr_retry = 7};
	CHECK(!CALL(ibv_modify_qp)(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
						      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!CALL(ibv_modify_qp)(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
						      IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static struct ibv_wc complete(struct ibv_cq *cq, uint64_t id)
{
	struct ibv_wc wc;
	int count;
	while (!(count = cq->context->ops.poll_cq(cq, 1, &wc)))
		;
	CHECK(count == 1 && wc.status == IBV_WC_SUCCESS && wc.wr_id == id);
	return wc;
}

static void post(struct ibv_qp *qp, struct ibv_send_wr *list)
{
	struct ibv_send_wr *bad;
	CHECK(!qp->context->ops.post_send(qp, list, &bad));
}

/* Four sends, one receive and four completions. The memory has three chunks: source, target and mailbox. */
static void exchange(struct ibv_qp *sender, struct ibv_qp *receiver, struct ibv_mr *mr, char *memory, int round)
{
	uint64_t source = (uintptr_t)memory, target = source + CHUNK, mailbox = target + CHUNK;
	struct ibv_recv_wr *bad, notice = {.wr_id = 1};
	CHECK(!receiver->context->ops.post_recv(receiver, &notice, &bad));
	/* The receiver says where it wants the data. */
	post(receiver, &(struct ibv_send_wr){.wr_id = 2, .opcode = IBV_WR_RDMA_WRITE, .num_sge = 1,
					     .sg_list = &(struct ibv_sge){(uintptr_t)&target, 8, 0},
					     .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED, .wr.rdma = {mailbox, mr->rkey}});
	complete(receiver->send_cq, 2);

	memset(memory, round, CHUNK);
	struct ibv_send_wr last = {.wr_id = 3, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .imm_data = round,
				   .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {target, mr->rkey}};
	post(sender, &(struct ibv_send_wr){.next = &last, .opcode = IBV_WR_RDMA_WRITE, .num_sge = 1,
					   .sg_list = &(struct ibv_sge){source, CHUNK, mr->lkey},
					   .wr.rdma = {*(uint64_t *)mailbox, mr->rkey}});
	complete(sender->send_cq, 3);
	CHECK(complete(receiver->recv_cq, 1).imm_data == (uint32_t)round);

	/* A READ of one byte flushes the data. */
	post(receiver, &(struct ibv_send_wr){.wr_id = 4, .opcode = IBV_WR_RDMA_READ, .num_sge = 1,
					     .sg_list = &(struct ibv_sge){mailbox, 1, mr->lkey},
					     .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {target, mr->rkey}});
	complete(receiver->send_cq, 4);
	CHECK(memory[2 * CHUNK] == round && !memcmp(memory, memory + CHUNK, CHUNK));
}

/* libmlx5 would copy a small message to the iova, so it arrives only if the registration was seen. */
static void send_to_an_iova(struct ibv_qp *sender, struct ibv_qp *receiver)
{
	static char page[4096] __attribute__((aligned(1 << 16)));
	struct ibv_mr *mr = CALL_OF("1.8", ibv_reg_mr_iova2)(sender->pd, page, sizeof page, 1 << 16, RIGHTS);
	CHECK(mr);
	struct ibv_recv_wr *bad, wr = {5, NULL, &(struct ibv_sge){1 << 16, 64, mr->lkey}, 1};
	CHECK(!receiver->context->ops.post_recv(receiver, &wr, &bad));
	post(sender, &(struct ibv_send_wr){.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE, .num_sge = 1,
					   .sg_list = &(struct ibv_sge){(uintptr_t)"hello", 6, 0}});
	complete(receiver->recv_cq, 5);
	CHECK(!strcmp(page, "hello") && !CALL(ibv_dereg_mr)(mr));
}

static void load(char **words)
{
	int scope = RTLD_NOW | (strcmp(words[0], "global") ? RTLD_LOCAL : RTLD_GLOBAL);
	with_versions = !strcmp(words[1], "dlvsym");
	CHECK((verbs = dlopen("libibverbs.so", scope)) || (verbs = dlopen("libibverbs.so.1", scope)));
	CHECK(mlx5 = dlopen("libmlx5.so.1", scope));
	if (strcmp(words[2], "handle"))
		verbs = mlx5 = strcmp(words[2], "program") ? RTLD_DEFAULT : dlopen(NULL, RTLD_NOW);
}

int main(int argc, char **argv)
{
	CHECK(argc == 4);
	load(argv + 1);
	CALL(ibv_fork_init)();
	struct ibv_device **devices = CALL(ibv_get_device_list)(NULL);
	CHECK(devices && devices[0] && CALL_IN(mlx5, "MLX5_1.8", mlx5dv_is_supported)(devices[0]));
	struct ibv_context *context = CALL(ibv_open_device)(devices[0]);
	CHECK(context);
	CALL(ibv_free_device_list)(devices);
	struct ibv_pd *pd = CALL(ibv_alloc_pd)(context);
	CHECK(pd);

	/* The way to ask whether dma-bufs are supported is to register none, and look at errno. */
	errno = 0;
	CHECK(!CALL_OF("1.12", ibv_reg_dmabuf_mr)(pd, 0, 0, 0, -1, 0));
	printf("dma-buf: %d\n", errno);

	char *memory = mmap(NULL, 3 * CHUNK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = CALL_OF("1.8", ibv_reg_mr_iova2)(pd, memory, 3 * CHUNK, (uintptr_t)memory,
							     RIGHTS | IBV_ACCESS_RELAXED_ORDERING);
	struct ibv_cq *cqs[] = {
		CALL(ibv_create_cq)(context, 64, NULL, NULL, 0),
		ibv_cq_ex_to_cq(CALL_IN(mlx5, "MLX5_1.1", mlx5dv_create_cq)(context, &(struct ibv_cq_init_attr_ex){.cqe = 64}, NULL)),
	};
	CHECK(mr && cqs[0] && cqs[1]);
	struct ibv_qp *qps[] = {create_qp(pd, cqs[0]), create_qp(pd, cqs[1])};
	connect_qp(qps[0], qps[1]);
	connect_qp(qps[1], qps[0]);
	for (int round = 1; round <= ROUNDS; round++)
		exchange(qps[0], qps[1], mr, memory, round);
	if (getenv("RINGBELL_STATS"))
		send_to_an_iova(qps[0], qps[1]);

	for (int side = 0; side < 2; side++)
		CHECK(!CALL(ibv_destroy_qp)(qps[side]) && !CALL(ibv_destroy_cq)(cqs[side]));
	CHECK(!CALL(ibv_dereg_mr)(mr) && !CALL(ibv_dealloc_pd)(pd) && !CALL(ibv_close_device)(context));
	puts("done");
}
