/* Steps that create, modify and destroy. */
#include "program.h"

enum {
	ON_UD = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	ON_UC = ON_UD | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_BIND_MW |
		IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV,
	ON_RC = ON_UC | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
		IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
};

/* Every QP that there has been, since a completion may name a sender that is gone. */
static struct {
	uint32_t number;
	int place;
} *history;
static size_t history_len;

int place_of(uint32_t number)
{
	for (size_t at = history_len; at--;)
		if (history[at].number == number)
			return history[at].place;
	return -1;
}

struct qp *some_qp(void)
{
	for (unsigned first = below(QPS), at = first; at < first + QPS; at++)
		if (world.qps[at % QPS].qp)
			return &world.qps[at % QPS];
	return NULL;
}

struct srq *srq_of(struct qp *qp)
{
	for (struct srq *srq = world.srqs; qp->qp->srq && srq < world.srqs + SRQS; srq++)
		if (srq->srq == qp->qp->srq)
			return srq;
	return NULL;
}

static bool print_made(void *object)
{
	printf("  errno %d\n", object ? 0 : errno);
	return object;
}

static int print_result(int result)
{
	printf("  result %d\n", result);
	return result;
}

void create_cq(void)
{
	struct cq *cq = &world.cqs[below(CQS)];
	if (cq->cq)
		return;
	struct ibv_cq_init_attr_ex request = {
		.cqe = careless() ? ONE_OF(0, 1, 7, 1 << 30) : ONE_OF(63, 127, 200, 255),
		.cq_context = cq,
		.channel = world.channel,
		.wc_flags = IBV_WC_STANDARD_FLAGS | (world.mixed && one_in(3) ? IBV_WC_EX_WITH_CVLAN : 0),
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
		.flags = one_in(3) ? IBV_CREATE_CQ_ATTR_SINGLE_THREADED : 0,
	};
	struct mlx5dv_cq_init_attr mlx5 = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = 128};
	int call = below(3);
	printf("cq%td = %s(%u entries, fields %#lx, flags %u)\n", cq - world.cqs,
	       (char *[]){"ibv_create_cq", "ibv_create_cq_ex", "mlx5dv_create_cq of 128 bytes"}[call], request.cqe,
	       request.wc_flags, request.flags);
	*cq = (struct cq){.is_wide = call == 2};
	cq->extended = call == 0   ? NULL :
		       call == 1 ? ibv_create_cq_ex(world.context, &request) :
				   mlx5dv_create_cq(world.context, &request, &mlx5);
	cq->cq = call ? ibv_cq_ex_to_cq(cq->extended) : ibv_create_cq(world.context, request.cqe, cq, world.channel, 0);
	if (print_made(cq->cq))
		printf("  %d entries\n", cq->cq->cqe);
}

void create_srq(void)
{
	struct srq *srq = &world.srqs[below(SRQS)];
	if (srq->srq)
		return;
	struct ibv_srq_init_attr request = {.attr = {careless() ? 1 << 30 : ONE_OF(1, 7, 16, 40), ONE_OF(1, 2, 3, 5), 0}};
	printf("srq%td = ibv_create_srq(%u requests, %u SGEs)\n", srq - world.srqs, request.attr.max_wr,
	       request.attr.max_sge);
	print_made(srq->srq = ibv_create_srq(world.pds[0], &request));
	srq->limits = request.attr;
	printf("  %u requests, %u SGEs\n", request.attr.max_wr, request.attr.max_sge);
}

static void print_limits(struct ibv_qp_cap limits)
{
	printf("  %u sends of %u SGEs or %u bytes inline, %u receives of %u SGEs\n", limits.max_send_wr,
	       limits.max_send_sge, limits.max_inline_data, limits.max_recv_wr, limits.max_recv_sge);
}

static struct qp *create_qp(enum ibv_qp_type type)
{
	struct qp *qp = world.qps;
	while (qp < world.qps + QPS && qp->qp)
		qp++;
	unsigned send_cq = below(CQS), recv_cq = one_in(2) ? send_cq : below(CQS), srq = below(2 * SRQS);
	if (qp == world.qps + QPS || !world.cqs[send_cq].cq || !world.cqs[recv_cq].cq)
		return NULL;
	struct ibv_qp_init_attr_ex request = {
		.send_cq = world.cqs[send_cq].cq,
		.recv_cq = world.cqs[recv_cq].cq,
		.srq = srq < SRQS ? world.srqs[srq].srq : NULL,
		.cap = {careless() ? ONE_OF(0, 32768) : ONE_OF(1, 4, 9, 16), careless() ? 0 : ONE_OF(1, 4, 16, 20),
			ONE_OF(1, 2, 4, 9), ONE_OF(1, 2, 3), careless() ? 5000 : ONE_OF(0, 0, 28, 64, 220)},
		.qp_type = type,
		/* With this a small READ comes inside the CQE, and older libmlx5 takes it from the wrong place in a wide one. */
		.sq_sig_all = one_in(3) && !(type == IBV_QPT_RC && world.cqs[send_cq].is_wide),
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = world.pds[one_in(5)],
		.send_ops_flags = type == IBV_QPT_RC ? ON_RC : type == IBV_QPT_UC ? ON_UC : ON_UD,
	};
	struct mlx5dv_qp_init_attr mlx5 = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
		.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
	};
	int call = ONE_OF(0, 0, 1, 1, 2);
	if (call)
		request.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	if (call && world.mixed && one_in(2)) {
		call = 3;
		mlx5 = (struct mlx5dv_qp_init_attr){.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
						    .send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE};
	}
	printf("qp%td = %s(%s, cq%u, cq%u", qp - world.qps,
	       (char *[]){"ibv_create_qp", "ibv_create_qp_ex", "mlx5dv_create_qp without scatter",
			  "mlx5dv_create_qp with raw WQEs"}[call],
	       type == IBV_QPT_RC ? "RC" : type == IBV_QPT_UC ? "UC" : "UD", send_cq, recv_cq);
	if (request.srq)
		printf(", srq%u", srq);
	printf("%s%s)\n", request.sq_sig_all ? ", all signalled" : "", request.pd == world.pds[1] ? ", thread domain" : "");
	print_limits(request.cap);
	/* The plain request is the start of the extended one. */
	*qp = (struct qp){.peer = qp,
			  .qp = call == 0 ? ibv_create_qp(request.pd, (struct ibv_qp_init_attr *)&request) :
				call == 1 ? ibv_create_qp_ex(world.context, &request) :
					    mlx5dv_create_qp(world.context, &request, &mlx5)};
	print_made(qp->qp);
	print_limits(qp->limits = request.cap);
	if (!qp->qp)
		return NULL;
	CHECK(qp->qp->pd == request.pd);
	qp->extended = ibv_qp_to_qp_ex(qp->qp);
	CHECK(history = realloc(history, ++history_len * sizeof *history));
	history[history_len - 1].number = qp->qp->qp_num;
	history[history_len - 1].place = qp - world.qps;
	return qp;
}

/* libmlx5 leaves a closing QP's completions in an exposed CQ, and one of them in a CQ that holds more than it was made
 * for. A later poll then reads freed memory. */
static void relieve_cqs(struct qp *leaving)
{
	for (struct cq *cq = world.cqs; cq < world.cqs + CQS; cq++) {
		if (cq->cq != leaving->qp->send_cq && cq->cq != leaving->qp->recv_cq)
			continue;
		long most = 0;
		for (struct qp *qp = world.qps; qp < world.qps + QPS; qp++) {
			if (qp->qp && qp->qp->send_cq == cq->cq)
				most += qp->posted - qp->freed;
			if (qp->qp && qp->qp->recv_cq == cq->cq)
				most += (qp->qp->srq ? srq_of(qp)->limits.max_wr : qp->limits.max_recv_wr);
		}
		if (most > cq->cq->cqe || cq->is_exposed)
			drain(cq);
	}
}

static int needed_for(struct ibv_qp *qp, enum ibv_qp_state state)
{
	bool rc = qp->qp_type == IBV_QPT_RC, ud = qp->qp_type == IBV_QPT_UD;
	if (state == IBV_QPS_INIT)
		return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	if (state == IBV_QPS_RTR && !ud)
		return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		       (rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
	if (state == IBV_QPS_RTS && qp->state == IBV_QPS_RTR)
		return IBV_QP_SQ_PSN |
		       (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
	return 0;
}

static void move(struct qp *qp, enum ibv_qp_state state)
{
	/* It never retries, since that would take a timer. */
	struct ibv_qp_attr attr = {
		.qp_state = state,
		.port_num = 1,
		.qkey = QKEY,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = (qp->peer->qp ? qp->peer : qp)->qp->qp_num,
		.ah_attr = world.path,
		.timeout = 1,
		.max_rd_atomic = 4,
		.max_dest_rd_atomic = 4,
	};
	if (state == IBV_QPS_RESET)
		relieve_cqs(qp);
	int mask = IBV_QP_STATE | (careless() && one_in(4) ? IBV_QP_QKEY | IBV_QP_AV : needed_for(qp->qp, state));
	printf("ibv_modify_qp(qp%td, to %s, mask %#x, peer qp%td)\n", qp - world.qps,
	       (char *[]){"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}[state], mask, qp->peer - world.qps);
	if (!print_result(ibv_modify_qp(qp->qp, &attr, mask)) && state == IBV_QPS_RESET)
		qp->posted = qp->freed = 0, qp->has_bound = false;
	settle(qp->posted - qp->freed);
}

static void connect_qps(struct qp *one, struct qp *other)
{
	one->peer = other;
	other->peer = one;
	for (int side = 0; side < 1 + (one != other); side++) {
		struct qp *qp = side ? other : one;
		if (qp->qp->state != IBV_QPS_RESET)
			move(qp, IBV_QPS_RESET);
		for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS && !(careless() && one_in(2)); state++) {
			move(qp, state);
			if (state == IBV_QPS_INIT && one_in(2))
				supply(qp);
		}
	}
}

void create_qps(void)
{
	enum ibv_qp_type type = ONE_OF(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD);
	struct qp *one = create_qp(type), *other = one && !one_in(4) ? create_qp(type) : NULL;
	if (one && !careless())
		connect_qps(one, other ? other : one);
}

static enum ibv_qp_state state_of(struct qp *qp)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr created;
	printf("ibv_query_qp(qp%td)\n", qp - world.qps);
	CHECK(!ibv_query_qp(qp->qp, &attr, IBV_QP_STATE | IBV_QP_CAP, &created));
	printf("  state %d\n", attr.qp_state);
	print_limits(created.cap);
	return attr.qp_state;
}

/* Most often it leaves a sound connection alone, so that rings get the time to wrap. */
void reconnect(void)
{
	struct qp *qp = some_qp();
	if (!qp)
		return;
	bool has_peer = qp->peer->qp && qp->peer->peer == qp && qp->peer->qp->qp_type == qp->qp->qp_type;
	enum ibv_qp_state state = one_in(8) ? IBV_QPS_ERR : state_of(qp);
	if (state == IBV_QPS_SQE || state == IBV_QPS_SQD)
		move(qp, IBV_QPS_RTS);
	else if (state != IBV_QPS_RTS)
		connect_qps(qp, has_peer ? qp->peer : qp);
}

void modify_qp(void)
{
	struct qp *qp = some_qp();
	if (qp)
		move(qp, below(IBV_QPS_ERR + 1));
}

void limit_srq(void)
{
	struct srq *srq = &world.srqs[below(SRQS)];
	if (!srq->srq)
		return;
	struct ibv_srq_attr attr = {.srq_limit = below(srq->limits.max_wr + 2)};
	printf("ibv_modify_srq(srq%td, limit %u)\n", srq - world.srqs, attr.srq_limit);
	print_result(ibv_modify_srq(srq->srq, &attr, IBV_SRQ_LIMIT));
	settle(0);
}

void resize_cq(void)
{
	struct cq *cq = &world.cqs[below(CQS)];
	if (!cq->cq)
		return;
	int entries = careless() ? ONE_OF(-1, 0, 1, 3, 1 << 30) : ONE_OF(31, 127, 128, 200, 1000);
	printf("ibv_resize_cq(cq%td, %d)\n", cq - world.cqs, entries);
	print_result(ibv_resize_cq(cq->cq, entries));
	printf("  %d entries\n", cq->cq->cqe);
	settle(0);
}

/* It asks for the ring, and goes on through verbs. */
void expose_cq(void)
{
	struct cq *cq = &world.cqs[below(CQS)];
	if (!cq->cq || !world.mixed || !one_in(3))
		return;
	struct mlx5dv_cq ring = {0};
	cq->is_exposed = true;
	printf("mlx5dv_init_obj(cq%td)\n", cq - world.cqs);
	print_result(mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {cq->cq, &ring}}, MLX5DV_OBJ_CQ));
	printf("  %u entries of %u bytes\n", ring.cqe_cnt, ring.cqe_size);
}

static void destroy_this_qp(struct qp *qp)
{
	relieve_cqs(qp);
	printf("ibv_destroy_qp(qp%td)\n", qp - world.qps);
	if (!print_result(ibv_destroy_qp(qp->qp)))
		qp->qp = NULL;
	settle(0);
}

static void destroy_this_cq(struct cq *cq, bool with_qps)
{
	for (struct qp *qp = world.qps; with_qps && qp < world.qps + QPS; qp++)
		if (qp->qp && (qp->qp->send_cq == cq->cq || qp->qp->recv_cq == cq->cq))
			destroy_this_qp(qp);
	printf("ibv_destroy_cq(cq%td)\n", cq - world.cqs);
	if (!print_result(ibv_destroy_cq(cq->cq)))
		cq->cq = NULL;
	settle(0);
}

static void destroy_this_srq(struct srq *srq, bool with_qps)
{
	for (struct qp *qp = world.qps; with_qps && qp < world.qps + QPS; qp++)
		if (qp->qp && qp->qp->srq == srq->srq)
			destroy_this_qp(qp);
	printf("ibv_destroy_srq(srq%td)\n", srq - world.srqs);
	if (!print_result(ibv_destroy_srq(srq->srq)))
		srq->srq = NULL;
	settle(0);
}

void destroy_qp(void)
{
	struct qp *qp = some_qp();
	if (qp)
		destroy_this_qp(qp);
}

void destroy_cq(void)
{
	struct cq *cq = &world.cqs[below(CQS)];
	if (cq->cq)
		destroy_this_cq(cq, one_in(2));
}

void destroy_srq(void)
{
	struct srq *srq = &world.srqs[below(SRQS)];
	if (srq->srq)
		destroy_this_srq(srq, one_in(2));
}

/* The domain can be freed only if nothing that ringbell made is left in it. */
void destroy_all(void)
{
	for (struct cq *cq = world.cqs; cq < world.cqs + CQS; cq++)
		if (cq->cq)
			destroy_this_cq(cq, true);
	for (struct srq *srq = world.srqs; srq < world.srqs + SRQS; srq++)
		if (srq->srq)
			destroy_this_srq(srq, true);
	puts("free the windows, the regions, the address, the domains and the channel, and close the device");
	print_result(ibv_dealloc_mw(world.window) | ibv_dealloc_mw(world.old_window));
	print_result(ibv_dereg_mr(world.writable) | ibv_dereg_mr(world.read_only) | ibv_dereg_mr(world.null));
	print_result(ibv_destroy_ah(world.ah));
	print_result(ibv_dealloc_pd(world.pds[1]));
	print_result(ibv_dealloc_pd(world.pds[0]));
	print_result(ibv_destroy_comp_channel(world.channel));
	print_result(ibv_close_device(world.context));
}
