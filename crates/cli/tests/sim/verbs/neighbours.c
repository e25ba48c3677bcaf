/* Queues that ringbell serves, beside those that it does not. libmlx5 passes these too. */
#include "rig.h"

/* Takes the next completion of an extended CQ, and leaves its poll open. */
static void start(struct ibv_cq_ex *cq, uint64_t id)
{
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
		;
	EQUAL(cq->status, IBV_WC_SUCCESS);
	EQUAL(cq->wr_id, id);
}

void an_srq_in_use_takes_qps_on_any_cq(void)
{
	enum { EXPOSED = 0, ROUNDS = 10 };
	const int kinds[] = {EXPOSED, IBV_WC_EX_WITH_CVLAN, IBV_WC_EX_WITH_FLOW_TAG, IBV_WC_EX_WITH_TM_INFO,
			     IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
	struct end end = open_device("mlx5_0", 1);
	add_srq(&end, 3, true);
	post_receive(&end, 4096, 64);
	for (size_t nth = 0; nth < sizeof kinds / sizeof *kinds; nth++) {
		struct ibv_cq_init_attr_ex init = {.cqe = 7, .wc_flags = kinds[nth] | IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM};
		struct ibv_cq_ex *cq = ibv_create_cq_ex(end.context, &init);
		CHECK(cq);
		end.cq = ibv_cq_ex_to_cq(cq);
		if (kinds[nth] == EXPOSED)
			ring_of(end.cq);
		EQUAL(ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0}), 0);
		add_qp_receiving_on(&end, end.cq);
		uint64_t before = 0;
		for (int round = 1; round <= ROUNDS; round++) {
			*end.buffer = round;
			post_send(&end, round, 0);
			for (int side = 0; side < 2; side++) {
				while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
					;
				bool is_receive = ibv_wc_read_opcode(cq) == IBV_WC_RECV;
				CHECK(!cq->status && cq->wr_id == (is_receive ? 4096u : (unsigned)round));
				EQUAL(ibv_wc_read_qp_num(cq), end.qp->qp_num);
				CHECK(!is_receive || (ibv_wc_read_byte_len(cq) == (unsigned)round && end.buffer[4096] == round));
				if (kinds[nth] == IBV_WC_EX_WITH_FLOW_TAG)
					EQUAL(ibv_wc_read_flow_tag(cq), end.qp->qp_num);
				if (kinds[nth] == IBV_WC_EX_WITH_CVLAN)
					ibv_wc_read_cvlan(cq);
				if (kinds[nth] == IBV_WC_EX_WITH_TM_INFO)
					ibv_wc_read_tm_info(cq, &(struct ibv_wc_tm_info){0});
				if (kinds[nth] == IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK && is_receive) {
					CHECK(ibv_wc_read_completion_wallclock_ns(cq) > before);
					before = ibv_wc_read_completion_wallclock_ns(cq);
				}
				ibv_end_poll(cq);
			}
			post_receive(&end, 4096, 64);
		}
		EQUAL(ibv_destroy_qp(end.qp), 0);
		EQUAL(ibv_destroy_cq(end.cq), 0);
	}
}

static struct ibv_qp *raw_qp(struct end *end)
{
	struct ibv_qp_init_attr init = {.send_cq = end->cq, .recv_cq = end->cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RAW_PACKET};
	struct ibv_qp *qp = ibv_create_qp(end->pd, &init);
	CHECK(qp);
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		EQUAL(move(qp, (struct ibv_qp_attr){.port_num = 1}, state, IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)), 0);
	return qp;
}

/* Has the raw QP receive a frame of its own, and gives that entry a flow tag, as the sim does not. */
static void receive_tagged(struct end raw, uint64_t id, volatile struct mlx5_cqe64 *entry, uint32_t tag)
{
	struct ibv_sge frame = {(uintptr_t)raw.buffer, 100, raw.mr->lkey};
	struct ibv_send_wr *bad, wr = {.sg_list = &frame, .num_sge = 1, .opcode = IBV_WR_SEND};
	post_receive(&raw, id, 2048);
	EQUAL(ibv_post_send(raw.qp, &wr, &bad), 0);
	while (entry->op_own >> 4 == MLX5_CQE_INVALID)
		;
	entry->sop_drop_qpn = htobe32(tag);
}

void a_flow_tag_is_not_taken_for_a_qp_number(void)
{
	for (int raw_first = 0; raw_first < 2; raw_first++) {
		struct end end = open_device("mlx5_0", 1), raw;
		struct ibv_cq_ex *cq = ibv_create_cq_ex(end.context, &(struct ibv_cq_init_attr_ex){.cqe = 63});
		end.cq = ibv_cq_ex_to_cq(cq), raw = end;
		raw.qp = raw_first ? raw_qp(&raw) : NULL;
		add_qp_receiving_on(&end, end.cq);
		volatile struct mlx5_cqe64 *entries = ring_of(end.cq);
		for (int nth = 0; nth < 4; nth++)
			post_receive(&end, 4096 + nth, 1024);
		/* The hot loop now knows the QP's receives. */
		post_send(&end, 100, 0);
		CHECK(!next_completion(&end).status && !next_completion(&end).status);

		raw.qp = raw_first ? raw.qp : raw_qp(&raw);
		struct ibv_flow *flow = ibv_create_flow(raw.qp, &(struct ibv_flow_attr){.size = sizeof(struct ibv_flow_attr), .port = 1});
		CHECK(flow);
		receive_tagged(raw, 8192, entries + 2, end.qp->qp_num);
		EQUAL(next_completion(&end).wr_id, 8192);
		receive_tagged(raw, 8193, entries + 3, end.qp->qp_num);
		start(cq, 8193);
		ibv_end_poll(cq);

		post_send(&end, 100, 0);
		EQUAL(next_completion(&end).wr_id + next_completion(&end).wr_id, 100 + 4097);
		receive_tagged(raw, 8194, entries + 6, end.qp->qp_num);
		EQUAL(ibv_destroy_qp(end.qp), 0);
		EQUAL(next_completion(&end).wr_id, 8194);
#ifdef RINGBELL_REPLACE_VERBS
		/* The others purge nothing from a ring that has been exposed. */
		receive_tagged(raw, 8195, entries + 7, 0);
		EQUAL(move(raw.qp, (struct ibv_qp_attr){0}, IBV_QPS_RESET, IBV_QP_STATE), 0);
		EQUAL(ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0}), 0);
#endif
		EQUAL(ibv_destroy_flow(flow), 0);
	}
}

/* Linux refuses to destroy it. */
void a_qp_with_a_flow_is_busy_and_not_reset(void)
{
	struct end end = open_device("mlx5_0", 15);
	add_qp_receiving_on(&end, end.cq);
	post(&end, IBV_WR_RDMA_WRITE, 8, card_of(&end), 0);
	EQUAL(next_completion(&end).status, IBV_WC_SUCCESS);
	struct ibv_qp *raw = raw_qp(&end);
	struct ibv_flow *flow = ibv_create_flow(raw, &(struct ibv_flow_attr){.size = sizeof(struct ibv_flow_attr), .port = 1});
	CHECK(flow);
	EQUAL(ibv_destroy_qp(raw), EBUSY);
	EQUAL(state_of(raw), IBV_QPS_RTS);
	EQUAL(ibv_destroy_flow(flow), 0);
	EQUAL(ibv_destroy_qp(raw), 0);
}

/* The NIC writes an entry's last byte last. Taking over the ring at that moment must spare the rest. */
void an_entry_that_is_half_written_survives_the_first_poll(void)
{
	struct end end = open_device("mlx5_0", 15), left = end;
	add_qp(&end, IBV_QPT_RC);
	left.qp = raw_qp(&left);
	volatile struct mlx5_cqe64 *entries = ring_of(end.cq);
#ifdef RINGBELL_REPLACE_VERBS
	EQUAL(ibv_destroy_qp(end.qp), 0);
	EQUAL(ringbell_ibv_detach_cq(end.cq), RINGBELL_OK);
#endif
	post_send(&left, 100, 0);
	post_send(&left, 101, 0);
	while (entries[1].op_own >> 4 == MLX5_CQE_INVALID)
		;
	uint8_t last = entries[1].op_own;
	entries[1].op_own = MLX5_CQE_INVALID << 4;
#ifdef RINGBELL_REPLACE_VERBS
	EQUAL(ringbell_ibv_attach_cq(end.cq, 0), RINGBELL_OK);
#endif
	EQUAL(next_completion(&end).wr_id, 100);
	entries[1].op_own = last;
	EQUAL(next_completion(&end).wr_id, 101);
}

void a_resize_before_the_first_poll_raises_no_event(void)
{
	struct end end = open_end();
	EQUAL(ibv_resize_cq(end.cq, 1000), 0);
	EQUAL(ibv_poll_cq(end.cq, 1, &(struct ibv_wc){0}), 0);
	EQUAL(ibv_req_notify_cq(end.cq, 0), 0);
	CHECK(!is_readable(end.channel->fd, 50));
}
