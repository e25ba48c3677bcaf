/* QPs of every transport, with a choice of each attribute. A call that fails gives minus errno. */
#include "user.h"

enum kind { RC, UC, UD, DC_INITIATOR, DC_TARGET, XRC_INITIATOR, XRC_TARGET };
enum { QKEY = 0x1234, DC_KEY = 77 };

struct path {
	uint32_t pkey_index, gid_index, mtu, reads_out, reads_in, timeout, retries, rnr_retries, traffic_class, ece;
};

struct end {
	struct user *user;
	enum kind kind;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_ah_attr to;
	struct ibv_ah *ah;
	struct end *peer;
};

static struct ibv_qp *create(struct end *end, bool shared)
{
	struct ibv_context *context = end->user->context;
	struct ibv_qp_init_attr_ex shape = {
		.send_cq = end->cq, .recv_cq = end->cq, .pd = end->user->pd, .cap = {32, 0, 1, 0, 0},
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	struct mlx5dv_qp_init_attr dc = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI};
	if (shared || end->kind == DC_TARGET)
		NEED(shape.srq = end->srq = ibv_create_srq(end->user->pd, &(struct ibv_srq_init_attr){.attr = {32, 1, 0}}));
	else if (end->kind <= UD)
		shape.cap.max_recv_wr = 32, shape.cap.max_recv_sge = 1;
	if (end->kind != UC && end->kind != UD)
		shape.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE;
	shape.qp_type = (int[]){IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_DRIVER, IBV_QPT_DRIVER, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV}[end->kind];
	if (end->kind == XRC_TARGET) {
		struct ibv_xrcd_init_attr domain = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
		NEED(shape.xrcd = ibv_open_xrcd(context, &domain));
		shape.comp_mask = IBV_QP_INIT_ATTR_XRCD;
		NEED(end->srq = ibv_create_srq_ex(context, &(struct ibv_srq_init_attr_ex){
			.attr = {32, 1, 0}, .srq_type = IBV_SRQT_XRC, .pd = end->user->pd, .xrcd = shape.xrcd, .cq = end->cq,
			.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ}));
	}
	if (end->kind == DC_TARGET) {
		shape.comp_mask = IBV_QP_INIT_ATTR_PD;
		dc.dc_init_attr = (struct mlx5dv_dc_init_attr){.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = DC_KEY};
	}
	return shape.qp_type == IBV_QPT_DRIVER ? mlx5dv_create_qp(context, &shape, &dc) : ibv_create_qp_ex(context, &shape);
}

int64_t end_create(struct user *user, enum kind kind, bool shared, int completions)
{
	struct end *end = calloc(1, sizeof *end);
	*end = (struct end){user, kind, ibv_create_cq(user->context, completions, NULL, NULL, 0)};
	if (end->cq && (end->qp = create(end, shared)))
		return (int64_t)end;
	int cause = errno;
	free(end);
	return -cause;
}

int64_t end_move(struct end *end, enum ibv_qp_state state)
{
	return -ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

int64_t end_connect(struct end *end, struct end *peer, const struct path *path, int peer_gid_index)
{
	enum {
		START = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
		WAY = IBV_QP_AV | IBV_QP_PATH_MTU,
		PEER = WAY | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
		SERVE = PEER | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		ASK = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	static const int steps[][3] = {
		[RC] = {START | IBV_QP_ACCESS_FLAGS, SERVE, ASK},
		[UC] = {START | IBV_QP_ACCESS_FLAGS, PEER, IBV_QP_SQ_PSN},
		[UD] = {START | IBV_QP_QKEY, IBV_QP_STATE, IBV_QP_SQ_PSN},
		[DC_INITIATOR] = {START, WAY, ASK},
		[DC_TARGET] = {START | IBV_QP_ACCESS_FLAGS, WAY | IBV_QP_MIN_RNR_TIMER},
		[XRC_INITIATOR] = {START | IBV_QP_ACCESS_FLAGS, PEER, ASK},
		[XRC_TARGET] = {START | IBV_QP_ACCESS_FLAGS, SERVE},
	};
	struct ibv_port_attr port;
	NEED(!ibv_query_port(peer->user->context, 1, &port));
	end->peer = peer;
	end->to = (struct ibv_ah_attr){
		.port_num = 1, .dlid = port.lid, .sl = 3, .is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET,
		.grh = {.sgid_index = path->gid_index, .traffic_class = path->traffic_class, .hop_limit = 9},
	};
	NEED(!ibv_query_gid(peer->user->context, 1, peer_gid_index, &end->to.grh.dgid));
	struct ibv_qp_attr attr = {
		.port_num = 1, .pkey_index = path->pkey_index, .qkey = QKEY, .ah_attr = end->to, .dest_qp_num = peer->qp->qp_num,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ, .path_mtu = __builtin_ctz(path->mtu) - 7,
		.max_rd_atomic = path->reads_out, .max_dest_rd_atomic = path->reads_in, .min_rnr_timer = 5,
		.timeout = path->timeout, .retry_cnt = path->retries, .rnr_retry = path->rnr_retries,
	};
	for (int step = 0, error; step < 3 && steps[end->kind][step]; step++) {
		attr.qp_state = IBV_QPS_INIT + step;
		if (step == 1 && path->ece && (error = ibv_set_ece(end->qp, &(struct ibv_ece){0x15b3, path->ece})))
			return -error;
		if ((error = ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | steps[end->kind][step])))
			return -error;
	}
	if ((end->kind == UD || end->kind == DC_INITIATOR) && !(end->ah = ibv_create_ah(end->user->pd, &end->to)))
		return -errno;
	return 0;
}

/* What `ibv_query_qp` shows of a path, when it is asked for all that the QP's type has or for more. */
int64_t end_query(struct end *end, struct path *path, bool everything)
{
	struct ibv_qp_attr attr;
	int mask = IBV_QP_PKEY_INDEX | IBV_QP_AV | IBV_QP_PATH_MTU | (everything ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT : 0);
	int error = ibv_query_qp(end->qp, &attr, mask, &(struct ibv_qp_init_attr){0});
	if (error)
		return -error;
	struct ibv_ece ece = {0};
	NEED(!ibv_query_ece(end->qp, &ece));
	*path = (struct path){attr.pkey_index, attr.ah_attr.grh.sgid_index, 128 << attr.path_mtu, attr.max_rd_atomic,
		attr.max_dest_rd_atomic, attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.ah_attr.grh.traffic_class, ece.options};
	return 0;
}

int64_t end_number(struct end *end)
{
	return end->qp->qp_num;
}

int64_t end_receive(struct end *end, const struct ibv_sge *into)
{
	struct ibv_recv_wr *bad, wr = {.sg_list = (struct ibv_sge *)into, .num_sge = 1};
	return -(end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad));
}

int64_t end_post(struct end *end, enum ibv_wr_opcode opcode, const struct ibv_sge *local, const struct ibv_sge *remote)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
	uint32_t srqn;
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (opcode == IBV_WR_SEND)
		ibv_wr_send(qp);
	else
		(opcode == IBV_WR_RDMA_READ ? ibv_wr_rdma_read : ibv_wr_rdma_write)(qp, remote->lkey, remote->addr);
	if (end->kind == UD)
		ibv_wr_set_ud_addr(qp, end->ah, end->peer->qp->qp_num, QKEY);
	if (end->kind == DC_INITIATOR)
		mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), end->ah, end->peer->qp->qp_num, DC_KEY);
	if (end->kind == XRC_INITIATOR && !ibv_get_srq_num(end->peer->srq, &srqn))
		ibv_wr_set_xrc_srqn(qp, srqn);
	ibv_wr_set_sge(qp, local->lkey, local->addr, local->length);
	return -ibv_wr_complete(qp);
}

/* Binds a window of type 2, and returns its new key. */
int64_t end_bind(struct end *end, struct ibv_mw *window, struct ibv_mr *mr, const struct ibv_sge *range, bool zero_based)
{
	struct ibv_send_wr *bad, wr = {.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED, .bind_mw = {
		window, ibv_inc_rkey(window->rkey),
		{mr, range->addr, range->length, IBV_ACCESS_REMOTE_WRITE | (zero_based ? IBV_ACCESS_ZERO_BASED : 0)}}};
	int error = ibv_post_send(end->qp, &wr, &bad);
	return error ? -error : (int64_t)wr.bind_mw.rkey;
}

/* The status of the next completion. */
int64_t end_poll(struct end *end)
{
	struct ibv_wc wc;
	return ibv_poll_cq(end->cq, 1, &wc) == 1 ? (int64_t)wc.status : -EAGAIN;
}

int64_t end_set_srq_limit(struct end *end, uint32_t limit)
{
	return -ibv_modify_srq(end->srq, &(struct ibv_srq_attr){.srq_limit = limit}, IBV_SRQ_LIMIT);
}

int64_t end_destroy(struct end *end)
{
	int error = ibv_destroy_qp(end->qp) ?: (end->srq ? ibv_destroy_srq(end->srq) : 0) ?:
		    (end->ah ? ibv_destroy_ah(end->ah) : 0) ?: ibv_destroy_cq(end->cq);
	free(end);
	return -error;
}
