/* Completion events, asynchronous events, and the life of a CQ. */
#include "rig.h"

static void exchange(struct end *from, struct end *to, int flags)
{
	post_receive(to, 0, 100);
	post_send(from, 100, flags);
	EQUAL(next_completion(from).status, IBV_WC_SUCCESS);
	/* A command returns only after the device has finished what it was doing. */
	state_of(to->qp);
}

static void take_completion_event(struct end *end)
{
	struct ibv_cq *cq;
	void *context;
	EQUAL(ibv_get_cq_event(end->channel, &cq, &context), 0);
	CHECK(cq == end->cq);
	ibv_ack_cq_events(cq, 1);
}

void completion_events_are_one_shot(void)
{
	struct end a, b;
	open_pair(&a, &b);
	EQUAL(ibv_req_notify_cq(b.cq, 0), 0);
	/* More rounds than the arm sequence number has values. */
	for (int round = 0; round < 10; round++) {
		CHECK(!is_readable(b.channel->fd, 0));
		exchange(&a, &b, 0);
		take_completion_event(&b);
		exchange(&a, &b, 0);
		CHECK(!is_readable(b.channel->fd, 0) && !is_readable(a.channel->fd, 0));
		next_completion(&b);
		next_completion(&b);
		EQUAL(ibv_req_notify_cq(b.cq, 0), 0);
	}
}

void solicited_arming_ignores_other_completions(void)
{
	struct end a, b;
	open_pair(&a, &b);
	EQUAL(ibv_req_notify_cq(b.cq, 1), 0);
	exchange(&a, &b, 0);
	CHECK(!is_readable(b.channel->fd, 0));
	exchange(&a, &b, IBV_SEND_SOLICITED);
	take_completion_event(&b);
}

void destroying_a_queue_withdraws_its_unread_events(void)
{
	struct end a, b;
	open_pair(&a, &b);
	EQUAL(ibv_req_notify_cq(b.cq, 0), 0);
	exchange(&a, &b, 0);
	take_completion_event(&b);
	EQUAL(ibv_req_notify_cq(b.cq, 0), 0);
	exchange(&a, &b, 0);
	CHECK(is_readable(b.channel->fd, -1));
	EQUAL(ibv_destroy_qp(b.qp), 0);
	EQUAL(ibv_destroy_cq(b.cq), 0);
	CHECK(!is_readable(b.channel->fd, 0));
}

void an_srq_reports_its_limit_and_the_last_wqe(void)
{
	struct end a = open_end(), b = open_device("mlx5_0", 63);
	CHECK(b.srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {7, 1}}));
	add_qp(&b, IBV_QPT_RC);
	connect_ends(&a, &b);
	for (int i = 0; i < 4; i++)
		post_receive(&b, 100 * i, 100);
	struct ibv_srq_attr attr = {.max_wr = 100, .srq_limit = 3};
	EQUAL(ibv_modify_srq(b.srq, &attr, IBV_SRQ_MAX_WR), EINVAL);
	EQUAL(ibv_modify_srq(b.srq, &attr, IBV_SRQ_LIMIT), 0);
	for (int i = 0; i < 3; i++) {
		EQUAL(ibv_query_srq(b.srq, &attr), 0);
		EQUAL(attr.srq_limit, i < 2 ? 3 : 0);
		EQUAL(is_readable(b.context->async_fd, 0), i == 2);
		post_send(&a, 100, 0);
		EQUAL(next_completion(&b).wr_id, 100 * i);
	}
	struct ibv_async_event event = next_event(&b);
	CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == b.srq);
	EQUAL(move(b.qp, (struct ibv_qp_attr){0}, IBV_QPS_ERR, IBV_QP_STATE), 0);
	event = next_event(&b);
	CHECK(event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED && event.element.qp == b.qp);
	EQUAL(ibv_destroy_qp(b.qp), 0);
	EQUAL(ibv_destroy_srq(b.srq), 0);
}

void a_drained_qp_holds_its_sends(void)
{
	struct end a, b;
	open_pair(&a, &b);
	struct ibv_qp_attr attr = {.en_sqd_async_notify = 1};
	EQUAL(move(a.qp, attr, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
	EQUAL(next_event(&a).event_type, IBV_EVENT_SQ_DRAINED);
	strcpy(a.buffer, "held");
	post(&a, IBV_WR_RDMA_WRITE, 4, card_of(&b), 0);
	/* The device has had a turn once this completes. */
	post(&b, IBV_WR_RDMA_WRITE, 0, card_of(&a), 0);
	EQUAL(next_completion(&b).status, IBV_WC_SUCCESS);
	EQUAL(state_of(a.qp), IBV_QPS_SQD);
	EQUAL(b.buffer[0], 0);
	EQUAL(move(a.qp, attr, IBV_QPS_RTS, IBV_QP_STATE), 0);
	EQUAL(next_completion(&a).status, IBV_WC_SUCCESS);
	CHECK(!strcmp(b.buffer, "held"));
}

/* Leaves `count` completions in the receiver's CQ, numbered from `first`. */
static void fill(struct end *from, struct end *to, int first, int count)
{
	for (int i = first; i < first + count; i++) {
		post_receive(to, i, 8);
		post_send(from, 8, 0);
		EQUAL(next_completion(from).status, IBV_WC_SUCCESS);
	}
}

void a_cq_resizes_with_its_completions(void)
{
	struct end a = open_end(), b = open_device("mlx5_0", 7);
	add_qp(&b, IBV_QPT_RC);
	connect_ends(&a, &b);
	for (int round = 0; round < 5; round++) {
		fill(&a, &b, 0, 7);
		EQUAL(ibv_resize_cq(b.cq, 3), EINVAL);
		EQUAL(ibv_resize_cq(b.cq, 15), 0);
		EQUAL(ibv_resize_cq(b.cq, 31), 0);
		EQUAL(b.cq->cqe, 31);
		fill(&a, &b, 7, 24);
		for (int i = 0; i < 31; i++) {
			if (i == 26)
				EQUAL(ibv_resize_cq(b.cq, 7), 0);
			EQUAL(next_completion(&b).wr_id, i);
		}
		EQUAL(ibv_poll_cq(b.cq, 1, &(struct ibv_wc){0}), 0);
	}
}

void a_cq_cannot_shrink_below_what_was_just_posted(void)
{
	struct end a, b;
	open_pair(&a, &b);
	for (int i = 0; i < 6; i++)
		post(&a, IBV_WR_RDMA_WRITE, 8, card_of(&b), 0);
	EQUAL(ibv_resize_cq(a.cq, 1), EINVAL);
}

void a_cq_overrun_is_fatal(void)
{
	struct end a = open_device("mlx5_0", 3), b = open_end();
	add_qp(&a, IBV_QPT_RC);
	connect_ends(&a, &b);
	for (int i = 0; i < 5; i++)
		post(&a, IBV_WR_RDMA_WRITE, 8, card_of(&b), 0);
	struct ibv_async_event event = next_event(&a);
	CHECK(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == a.cq);
	EQUAL(next_event(&a).event_type, IBV_EVENT_QP_FATAL);
	EQUAL(state_of(a.qp), IBV_QPS_ERR);
}

void a_cut_link_is_a_port_event(void)
{
	struct end a, b;
	open_pair(&a, &b);
	post(&a, IBV_WR_RDMA_WRITE, 8, card_of(&b), 0);
	struct ibv_async_event event = next_event(&b);
	CHECK(event.event_type == IBV_EVENT_PORT_ERR && event.element.port_num == 1);
	struct ibv_port_attr port;
	EQUAL(ibv_query_port(a.context, 1, &port), 0);
	EQUAL(port.state, IBV_PORT_DOWN);
	EQUAL(next_completion(&a).status, IBV_WC_RETRY_EXC_ERR);
}
