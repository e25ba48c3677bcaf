/* Memory windows of both types. */
#include "rig.h"

static struct ibv_mw_bind_info extent(struct end *end, size_t offset, size_t length, int rights)
{
	return (struct ibv_mw_bind_info){end->mr, (uintptr_t)end->buffer + offset, length, rights};
}

static enum ibv_wc_status finish(struct end *end, struct ibv_send_wr wr, enum ibv_wc_opcode opcode)
{
	struct ibv_send_wr *bad;
	wr.send_flags |= IBV_SEND_SIGNALED;
	EQUAL(ibv_post_send(end->qp, &wr, &bad), 0);
	struct ibv_wc wc = next_completion(end);
	CHECK(wc.status || wc.opcode == opcode);
	return wc.status;
}

/* Gives a window of type 2 its next key. */
static enum ibv_wc_status bind_window(struct end *end, struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	struct ibv_send_wr wr = {.opcode = IBV_WR_BIND_MW, .bind_mw = {mw, ibv_inc_rkey(mw->rkey), info}};
	enum ibv_wc_status status = finish(end, wr, IBV_WC_BIND_MW);
	mw->rkey = wr.bind_mw.rkey;
	return status;
}

static enum ibv_wc_status invalidate(struct end *end, uint32_t rkey)
{
	return finish(end, (struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = rkey}, IBV_WC_LOCAL_INV);
}

static enum ibv_wc_status reach(struct end *from, enum ibv_wr_opcode opcode, uint32_t length, void *address, uint32_t rkey)
{
	post(from, opcode, length, (struct card){.rkey = rkey, .address = (uintptr_t)address}, 0);
	return next_completion(from).status;
}

/* A refusal fails both QPs. The regions and windows stay. */
static void reconnect(struct end *a, struct end *b)
{
	add_qp(a, IBV_QPT_RC);
	add_qp(b, IBV_QPT_RC);
	connect_ends(a, b);
}

void a_type_1_window_opens_its_range_to_any_qp(void)
{
	struct end a, b;
	open_pair(&a, &b);
	struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1);
	CHECK(mw);
	struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED, .bind_info = extent(&b, 100, 50, IBV_ACCESS_REMOTE_WRITE)};
	uint32_t unbound = mw->rkey;
	EQUAL(ibv_bind_mw(b.qp, mw, &bind), 0);
	EQUAL(next_completion(&b).status, IBV_WC_SUCCESS);

	memset(a.buffer, 7, 51);
	EQUAL(reach(&a, IBV_WR_RDMA_WRITE, 51, b.buffer + 100, mw->rkey), IBV_WC_REM_ACCESS_ERR);
	reconnect(&a, &b);
	EQUAL(reach(&a, IBV_WR_RDMA_READ, 8, b.buffer + 100, mw->rkey), IBV_WC_REM_ACCESS_ERR);
	reconnect(&a, &b);
	EQUAL(reach(&a, IBV_WR_RDMA_WRITE, 8, b.buffer + 100, unbound), IBV_WC_REM_ACCESS_ERR);
	EQUAL(b.buffer[100], 0);
	reconnect(&a, &b);
	EQUAL(reach(&a, IBV_WR_RDMA_WRITE, 50, b.buffer + 100, mw->rkey), IBV_WC_SUCCESS);
	CHECK(!b.buffer[99] && b.buffer[100] == 7 && b.buffer[149] == 7 && !b.buffer[150]);

	bind.bind_info.length = 0;
	EQUAL(ibv_bind_mw(b.qp, mw, &bind), 0);
	EQUAL(next_completion(&b).status, IBV_WC_SUCCESS);
	EQUAL(reach(&a, IBV_WR_RDMA_WRITE, 8, b.buffer + 100, mw->rkey), IBV_WC_REM_ACCESS_ERR);
	EQUAL(ibv_dealloc_mw(mw), 0);
}

void a_type_2_window_is_bound_to_its_qp_until_invalidated(void)
{
	struct end a, b;
	open_pair(&a, &b);
	struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2);
	CHECK(mw);
	struct ibv_mw_bind_info info = extent(&b, 64, 64, ALL_RIGHTS | IBV_ACCESS_ZERO_BASED);
	EQUAL(bind_window(&b, mw, info), IBV_WC_SUCCESS);
	EQUAL(reach(&a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, (void *)8, mw->rkey), IBV_WC_SUCCESS);
	EQUAL(*(uint64_t *)(b.buffer + 72), 1);
	EQUAL(invalidate(&b, mw->rkey), IBV_WC_SUCCESS);
	EQUAL(bind_window(&b, mw, info), IBV_WC_SUCCESS);

	post_receive(&b, 0, 8);
	EQUAL(finish(&a, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = mw->rkey}, IBV_WC_SEND), 0);
	struct ibv_wc wc = next_completion(&b);
	EQUAL(wc.wc_flags & IBV_WC_WITH_INV, IBV_WC_WITH_INV);
	EQUAL(wc.invalidated_rkey, mw->rkey);
	EQUAL(reach(&a, IBV_WR_RDMA_READ, 8, 0, mw->rkey), IBV_WC_REM_ACCESS_ERR);

	reconnect(&a, &b);
	EQUAL(bind_window(&b, mw, info), IBV_WC_SUCCESS);
	uint32_t bound = mw->rkey;
	EQUAL(bind_window(&b, mw, info), IBV_WC_MW_BIND_ERR);
	reconnect(&a, &b);
	EQUAL(invalidate(&b, bound), IBV_WC_MW_BIND_ERR);
	reconnect(&a, &b);
	EQUAL(reach(&a, IBV_WR_RDMA_READ, 8, 0, bound), IBV_WC_REM_ACCESS_ERR);
}

void a_window_cannot_exceed_its_region(void)
{
	struct end a, b;
	open_pair(&a, &b);
	struct ibv_mw *mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2);
	EQUAL(bind_window(&b, mw, extent(&b, BUFFER - 8, 9, IBV_ACCESS_REMOTE_READ)), IBV_WC_MW_BIND_ERR);
	reconnect(&a, &b);
	CHECK(b.mr = ibv_reg_mr(b.pd, b.buffer, 64, IBV_ACCESS_MW_BIND));
	EQUAL(bind_window(&b, mw, extent(&b, 0, 8, IBV_ACCESS_REMOTE_WRITE)), IBV_WC_MW_BIND_ERR);
}

void the_request_after_a_bind_needs_the_small_fence(void)
{
	struct end a, b;
	open_pair(&a, &b);
	EQUAL(bind_window(&a, ibv_alloc_mw(a.pd, IBV_MW_TYPE_2), extent(&a, 0, 8, IBV_ACCESS_REMOTE_READ)), IBV_WC_SUCCESS);
	struct mlx5dv_qp rings = {0};
	EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {a.qp, &rings}}, MLX5DV_OBJ_QP), 0);
	/* The bind took three blocks. */
	mlx5dv_set_ctrl_seg(rings.sq.buf + 3 * 64, 3, MLX5_OPCODE_NOP, 0, a.qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE, 1, 0, 0);
	__atomic_store_n(&rings.dbrec[MLX5_SND_DBR], htobe32(4), __ATOMIC_RELEASE);
	EQUAL(next_completion(&a).status, IBV_WC_LOC_QP_OP_ERR);
}
