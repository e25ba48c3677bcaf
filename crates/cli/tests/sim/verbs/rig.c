#include "rig.h"
#include <dlfcn.h>
#include <poll.h>

/* The cases leave their objects to the exit. */
const char *__asan_default_options(void)
{
	return "detect_leaks=0";
}

void fail(const char *file, int line, const char *what, long got, long expected)
{
	fprintf(stderr, "%s:%d: %s", file, line, what);
	if (got != expected)
		fprintf(stderr, " is %ld, not %ld", got, expected);
	fprintf(stderr, " (errno: %s)\n", strerror(errno));
	exit(1);
}

void equal(const char *file, int line, const char *what, long got, long expected)
{
	if (got != expected)
		fail(file, line, what, got, expected);
}

bool is_roce(struct ibv_context *context)
{
	struct ibv_port_attr port;
	EQUAL(ibv_query_port(context, 1, &port), 0);
	return port.link_layer == IBV_LINK_LAYER_ETHERNET;
}

struct end open_device(const char *name, int cq_size)
{
	struct end end = {0};
	struct ibv_device **list = ibv_get_device_list(NULL);
	CHECK(list);
	for (int i = 0; list[i]; i++)
		if (!strcmp(ibv_get_device_name(list[i]), name))
			end.context = ibv_open_device(list[i]);
	ibv_free_device_list(list);
	CHECK(end.context);
	CHECK(end.pd = ibv_alloc_pd(end.context));
	CHECK(end.channel = ibv_create_comp_channel(end.context));
	CHECK(end.cq = ibv_create_cq(end.context, cq_size, NULL, end.channel, 0));
	CHECK(end.buffer = memset(aligned_alloc(1 << 16, BUFFER), 0, BUFFER));
	CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, BUFFER, ALL_RIGHTS));
	return end;
}

void add_qp(struct end *end, enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = {
		.send_cq = end->cq, .recv_cq = end->cq, .srq = end->srq, .cap = {64, 64, 1, 1, 0}, .qp_type = type,
	};
	CHECK(end->qp = ibv_create_qp(end->pd, &init));
}

enum { EVERY_OPERATION = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
			 IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
			 IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD };

struct ibv_qp_cap add_extended_qp(struct end *end, enum ibv_qp_type type)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = end->cq, .recv_cq = end->cq, .cap = {16, 16, 3, 2, 60}, .qp_type = type, .pd = end->pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = type == IBV_QPT_UD ? IBV_QP_EX_WITH_SEND : EVERY_OPERATION,
	};
	CHECK(end->qp = ibv_create_qp_ex(end->context, &init));
	CHECK(end->qp->pd == end->pd && init.pd == end->pd);
	return init.cap;
}

void add_qp_receiving_on(struct end *end, struct ibv_cq *receives)
{
	struct ibv_qp_init_attr init = {
		.send_cq = end->cq, .recv_cq = receives, .srq = end->srq, .cap = {64, 64, 1, 1, 0}, .qp_type = IBV_QPT_RC,
	};
	CHECK(end->qp = ibv_create_qp(end->pd, &init));
	connect_with(end, attributes_for(card_of(end)));
}

void add_srq(struct end *end, uint32_t depth, bool attached)
{
	CHECK(end->srq = ibv_create_srq(end->pd, &(struct ibv_srq_init_attr){.attr = {depth, 1}}));
#ifdef RINGBELL_REPLACE_VERBS
	CHECK(!attached || ringbell_ibv_attach_srq(end->srq, 0) == RINGBELL_OK);
#endif
	(void)attached;
}

struct ibv_cq_ex *cq_of_libmlx5(struct end *end)
{
	struct ibv_cq_ex *cq = ibv_create_cq_ex(end->context, &(struct ibv_cq_init_attr_ex){.cqe = 15, .wc_flags = IBV_WC_EX_WITH_CVLAN});
	CHECK(cq);
	EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}), ENOENT);
	return cq;
}

struct mlx5_cqe64 *ring_of(struct ibv_cq *cq)
{
	struct mlx5dv_cq ring = {0};
	EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {cq, &ring}}, MLX5DV_OBJ_CQ), 0);
	EQUAL(ring.cqe_size, sizeof(struct mlx5_cqe64));
	return ring.buf;
}

struct ibv_mr *register_at(struct end *end, char *page, uint64_t iova)
{
	struct ibv_mr *mr = ibv_reg_mr_iova(end->pd, page, 4096, iova, IBV_ACCESS_LOCAL_WRITE);
	CHECK(mr);
#ifdef RINGBELL_REPLACE_VERBS
	EQUAL(ringbell_ibv_attach_mr(mr, iova, 0), RINGBELL_OK);
#endif
	return mr;
}

struct end open_end(void)
{
	struct end end = open_device("mlx5_0", 255);
	add_qp(&end, IBV_QPT_RC);
	return end;
}

struct card card_of(const struct end *end)
{
	struct ibv_port_attr port;
	EQUAL(ibv_query_port(end->context, 1, &port), 0);
	struct card card = {{.dlid = port.lid, .port_num = 1}, end->qp->qp_num, end->mr->rkey, (uintptr_t)end->buffer};
	if (is_roce(end->context)) {
		card.path.is_global = card.path.grh.hop_limit = 1;
		card.path.grh.sgid_index = 3;
		EQUAL(ibv_query_gid(end->context, 1, 3, &card.path.grh.dgid), 0);
	}
	return card;
}

struct ibv_qp_attr attributes_for(struct card peer)
{
	return (struct ibv_qp_attr){
		.port_num = 1, .qp_access_flags = ALL_RIGHTS, .qkey = QKEY, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer.qpn, .ah_attr = peer.path, .rq_psn = PSN, .sq_psn = PSN, .timeout = 12,
		.retry_cnt = 6, .rnr_retry = 7, .min_rnr_timer = 5, .max_rd_atomic = 4, .max_dest_rd_atomic = 8,
	};
}

int move(struct ibv_qp *qp, struct ibv_qp_attr attr, enum ibv_qp_state state, int mask)
{
	attr.qp_state = state;
	return ibv_modify_qp(qp, &attr, mask);
}

void connect_with(struct end *end, struct ibv_qp_attr attr)
{
	bool ud = end->qp->qp_type == IBV_QPT_UD, uc = end->qp->qp_type == IBV_QPT_UC;
	int only_rc = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	EQUAL(move(end->qp, attr, IBV_QPS_INIT, ud ? TO_INIT ^ IBV_QP_ACCESS_FLAGS ^ IBV_QP_QKEY : TO_INIT), 0);
	EQUAL(move(end->qp, attr, IBV_QPS_RTR, ud ? IBV_QP_STATE : TO_RTR & ~(uc ? only_rc : 0)), 0);
	EQUAL(move(end->qp, attr, IBV_QPS_RTS, ud || uc ? IBV_QP_STATE | IBV_QP_SQ_PSN : TO_RTS), 0);
}

void connect_ends(struct end *a, struct end *b)
{
	connect_with(a, attributes_for(card_of(b)));
	connect_with(b, attributes_for(card_of(a)));
}

void open_pair(struct end *a, struct end *b)
{
	*a = open_end();
	*b = open_end();
	connect_ends(a, b);
}

enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	EQUAL(ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}), 0);
	return attr.qp_state;
}

void post_receive(struct end *end, size_t offset, uint32_t length)
{
	struct ibv_sge entry = {(uintptr_t)end->buffer + offset, length, end->mr->lkey};
	struct ibv_recv_wr *bad, wr = {.wr_id = offset, .sg_list = &entry, .num_sge = 1};
	EQUAL(end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad), 0);
}

void post(struct end *end, enum ibv_wr_opcode opcode, uint32_t length, struct card peer, int flags)
{
	struct ibv_sge entry = {(uintptr_t)end->buffer, length, end->mr->lkey};
	struct ibv_send_wr *bad, wr = {
		.wr_id = length, .sg_list = &entry, .num_sge = 1, .opcode = opcode, .imm_data = htobe32(0x01020304),
		.send_flags = IBV_SEND_SIGNALED | flags, .wr.rdma = {peer.address, peer.rkey},
	};
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.compare_add = 1;
		wr.wr.atomic.rkey = peer.rkey;
	}
	EQUAL(ibv_post_send(end->qp, &wr, &bad), 0);
}

void post_send(struct end *end, uint32_t length, int flags)
{
	post(end, IBV_WR_SEND, length, (struct card){0}, flags);
}

struct ibv_wc next_on(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		;
	EQUAL(count, 1);
	return wc;
}

struct ibv_wc next_completion(struct end *end)
{
	return next_on(end->cq);
}

bool is_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){fd, POLLIN}, 1, milliseconds) == 1;
}

struct ibv_async_event next_event(struct end *end)
{
	struct ibv_async_event event;
	EQUAL(ibv_get_async_event(end->context, &event), 0);
	ibv_ack_async_event(&event);
	return event;
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	void (*run)(void) = dlsym(RTLD_DEFAULT, argv[1]);
	CHECK(run);
	run();
	puts("case passed");
}
