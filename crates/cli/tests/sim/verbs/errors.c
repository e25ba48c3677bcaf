/* What the datapath does by default, and when things go wrong. */
#include "rig.h"

void small_sends_arrive_inside_the_cqe(void)
{
	struct end a, b;
	open_pair(&a, &b);
	strcpy(a.buffer, "tiny");
	post_receive(&b, 0, 100);
	post_send(&a, 4, 0);
	EQUAL(next_completion(&a).status, IBV_WC_SUCCESS);
	/* Only the poll copies the payload out. */
	EQUAL(b.buffer[0], 0);
	EQUAL(next_completion(&b).byte_len, 4);
	CHECK(!strcmp(b.buffer, "tiny"));
}

void a_bad_rkey_fails_both_sides(void)
{
	struct end a, b;
	open_pair(&a, &b);
	post_receive(&b, 0, 8);
	struct card good = card_of(&b), bad = good;
	bad.rkey = 0xbad;
	post(&a, IBV_WR_RDMA_WRITE, 8, good, 0);
	post(&a, IBV_WR_RDMA_WRITE, 8, bad, 0);
	post(&a, IBV_WR_RDMA_WRITE, 8, good, 0);
	EQUAL(next_completion(&a).status, IBV_WC_SUCCESS);
	EQUAL(next_completion(&a).status, IBV_WC_REM_ACCESS_ERR);
	EQUAL(next_completion(&a).status, IBV_WC_WR_FLUSH_ERR);
	EQUAL(next_completion(&b).status, IBV_WC_WR_FLUSH_ERR);
	EQUAL(next_event(&b).event_type, IBV_EVENT_QP_ACCESS_ERR);
	EQUAL(state_of(a.qp), IBV_QPS_ERR);
	EQUAL(state_of(b.qp), IBV_QPS_ERR);
}

void a_short_receive_fails_both_sides(void)
{
	struct end a, b;
	open_pair(&a, &b);
	post_receive(&b, 0, 99);
	post_send(&a, 100, 0);
	EQUAL(next_completion(&a).status, IBV_WC_REM_INV_REQ_ERR);
	EQUAL(next_completion(&b).status, IBV_WC_LOC_LEN_ERR);
}

/* The status of a send to a peer with no receive, after `change` has edited the sender's attributes. */
static int status_after(void (*change)(struct ibv_qp_attr *))
{
	struct end a = open_end(), b = open_end();
	struct ibv_qp_attr attr = attributes_for(card_of(&b));
	change(&attr);
	connect_with(&a, attr);
	connect_with(&b, attributes_for(card_of(&a)));
	post_send(&a, 8, 0);
	return next_completion(&a).status;
}

static void limit_rnr_retries(struct ibv_qp_attr *attr) { attr->rnr_retry = 3; }
static void change_psn(struct ibv_qp_attr *attr) { attr->sq_psn++; }
static void change_qpn(struct ibv_qp_attr *attr) { attr->dest_qp_num ^= 0x800100; }
static void change_address(struct ibv_qp_attr *attr) { attr->ah_attr.dlid += 7, attr->ah_attr.grh.dgid.raw[15] += 7; }

void rnr_retries_run_out(void)
{
	EQUAL(status_after(limit_rnr_retries), IBV_WC_RNR_RETRY_EXC_ERR);
}

void a_wrong_psn_or_address_exhausts_the_retries(void)
{
	EQUAL(status_after(change_psn), IBV_WC_RETRY_EXC_ERR);
	EQUAL(status_after(change_qpn), IBV_WC_RETRY_EXC_ERR);
	EQUAL(status_after(change_address), IBV_WC_RETRY_EXC_ERR);
}

void endless_rnr_retries_wait_for_the_receive(void)
{
	struct end a, b;
	open_pair(&a, &b);
	post_send(&a, 8, 0);
	usleep(50000);
	EQUAL(ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0}), 0);
	post_receive(&b, 0, 8);
	EQUAL(next_completion(&a).status, IBV_WC_SUCCESS);
}

void a_reset_qp_works_again(void)
{
	struct end a, b;
	open_pair(&a, &b);
	for (int round = 0; round < 3; round++) {
		post_receive(&b, 0, 100);
		post_receive(&b, 100, 100);
		post_send(&a, 100, 0);
		EQUAL(next_completion(&a).status, IBV_WC_SUCCESS);
		EQUAL(next_completion(&b).status, IBV_WC_SUCCESS);
		EQUAL(move(b.qp, (struct ibv_qp_attr){0}, IBV_QPS_ERR, IBV_QP_STATE), 0);
		struct ibv_wc flushed = next_completion(&b);
		CHECK(flushed.status == IBV_WC_WR_FLUSH_ERR && flushed.wr_id == 100);
		EQUAL(move(a.qp, (struct ibv_qp_attr){0}, IBV_QPS_RESET, IBV_QP_STATE), 0);
		EQUAL(move(b.qp, (struct ibv_qp_attr){0}, IBV_QPS_RESET, IBV_QP_STATE), 0);
		connect_ends(&a, &b);
	}
}

void a_malformed_wqe_is_named(void)
{
	struct end a, b;
	open_pair(&a, &b);
	struct mlx5dv_qp qp = {0};
	EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {a.qp, &qp}}, MLX5DV_OBJ_QP), 0);
	mlx5dv_set_ctrl_seg(qp.sq.buf, 0, MLX5_OPCODE_SEND, 0, a.qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE, 2, 0, 0);
	mlx5dv_set_data_seg((struct mlx5_wqe_data_seg *)qp.sq.buf + 1, 0, a.mr->lkey, (uintptr_t)a.buffer);
	__atomic_store_n(&qp.dbrec[MLX5_SND_DBR], htobe32(1), __ATOMIC_RELEASE);
	EQUAL(next_completion(&a).status, IBV_WC_LOC_LEN_ERR);
}
