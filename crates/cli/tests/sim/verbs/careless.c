/* Careless calls get the answers that libmlx5 gives. */
#include "rig.h"

static int try_send(struct end *end, enum ibv_wr_opcode opcode, int flags)
{
	struct ibv_sge entry = {(uintptr_t)end->buffer, 8, end->mr->lkey};
	struct ibv_send_wr *bad, wr = {.wr_id = 7, .sg_list = &entry, .num_sge = 1, .opcode = opcode, .send_flags = flags};
	if (end->qp->qp_type == IBV_QPT_UD) {
		struct ibv_ah_attr path = card_of(end).path;
		wr.wr.ud.ah = ibv_create_ah(end->pd, &path);
	} else {
		wr.wr.rdma.remote_addr = entry.addr + 64, wr.wr.rdma.rkey = end->mr->rkey;
	}
	return ibv_post_send(end->qp, &wr, &bad);
}

static int try_receive(struct end *end, uint32_t length, int entries)
{
	struct ibv_sge list[9] = {{(uintptr_t)end->buffer, length, end->mr->lkey}};
	struct ibv_recv_wr *bad, wr = {.sg_list = list, .num_sge = entries};
	return ibv_post_recv(end->qp, &wr, &bad);
}

static void enter(struct end *end, enum ibv_qp_state state)
{
	EQUAL(move(end->qp, attributes_for(card_of(end)), state, state == IBV_QPS_INIT ? TO_INIT : IBV_QP_STATE), 0);
}

void a_failed_qp_takes_only_what_it_took_before(void)
{
	struct end end = open_device("mlx5_0", 255);
	add_extended_qp(&end, IBV_QPT_RC);
	enter(&end, IBV_QPS_INIT);
	enter(&end, IBV_QPS_ERR);
	EQUAL(try_send(&end, IBV_WR_RDMA_WRITE, 0), ENOMEM);
	EQUAL(try_send(&end, 100, 0), EINVAL);
	ibv_wr_start(ibv_qp_to_qp_ex(end.qp));
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(end.qp)), EINVAL);
	EQUAL(try_receive(&end, 8, 1), 0);
	EQUAL(next_completion(&end).status, IBV_WC_WR_FLUSH_ERR);

	enter(&end, IBV_QPS_RESET);
	connect_with(&end, attributes_for(card_of(&end)));
	enter(&end, IBV_QPS_ERR);
	EQUAL(try_send(&end, IBV_WR_RDMA_WRITE, 0), 0);
	EQUAL(next_completion(&end).status, IBV_WC_WR_FLUSH_ERR);
}

void refusals_come_in_the_order_of_libmlx5(void)
{
	struct end end = open_end();
	connect_with(&end, attributes_for(card_of(&end)));
	EQUAL(try_receive(&end, 1u << 31, 1), 0);
	EQUAL(try_receive(&end, 8, 9), EINVAL);
	while (!try_receive(&end, 8, 1))
		;
	EQUAL(try_receive(&end, 8, 9), ENOMEM);
	EQUAL(try_send(&end, IBV_WR_TSO, 0), EINVAL);
	while (!try_send(&end, IBV_WR_RDMA_WRITE, 0))
		;
	EQUAL(try_send(&end, IBV_WR_TSO, 0), ENOMEM);
	EQUAL(try_send(&end, 100, 0), EINVAL);

	struct ibv_qp_init_attr huge = {.send_cq = end.cq, .recv_cq = end.cq, .cap = {1 << 15, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	CHECK(!ibv_create_qp(end.pd, &huge));
	EQUAL(huge.cap.max_inline_data, 0);
}

void the_nic_fails_what_a_transport_does_not_have(void)
{
	const struct { enum ibv_qp_type type; enum ibv_wr_opcode opcode; int flags; } cases[] = {
		{IBV_QPT_RC, IBV_WR_RDMA_READ, IBV_SEND_INLINE},
		{IBV_QPT_RC, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_SEND_INLINE},
		{IBV_QPT_UC, IBV_WR_RDMA_READ},
		{IBV_QPT_UC, IBV_WR_ATOMIC_CMP_AND_SWP},
		{IBV_QPT_UD, IBV_WR_RDMA_WRITE},
	};
	struct end end = open_device("mlx5_0", 255);
	for (size_t nth = 0; nth < sizeof cases / sizeof *cases; nth++) {
		struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .cap = {4, 4, 1, 1, 16}, .qp_type = cases[nth].type};
		CHECK(end.qp = ibv_create_qp(end.pd, &init));
		connect_with(&end, attributes_for(card_of(&end)));
		EQUAL(try_send(&end, cases[nth].opcode, cases[nth].flags), 0);
		struct ibv_wc wc = next_completion(&end);
		CHECK(wc.status && wc.wr_id == 7);
	}
}
