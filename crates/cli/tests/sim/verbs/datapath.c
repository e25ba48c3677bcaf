/* The corners of posting and polling. libmlx5 passes these too, so they say what verbs does. */
#include "rig.h"
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

static struct ibv_cq_ex *add_extended_cq(struct end *end)
{
	struct ibv_cq_init_attr_ex init = {.cqe = 63, .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(end->context, &init);
	CHECK(cq);
	end->cq = ibv_cq_ex_to_cq(cq);
	return cq;
}

static struct ibv_sge entry(struct end *end, size_t offset, uint32_t length)
{
	return (struct ibv_sge){(uintptr_t)end->buffer + offset, length, end->mr->lkey};
}

void a_refused_list_stops_at_its_bad_request(void)
{
	struct end end = open_device("mlx5_0", 255);
	struct ibv_qp_cap cap = add_extended_qp(&end, IBV_QPT_RC);
	struct ibv_sge entries[64];
	struct ibv_send_wr sends[200], *bad_send;
	struct ibv_recv_wr receives[200], *bad_receive;
	for (int i = 0; i < 64; i++)
		entries[i] = entry(&end, i, 1);
	for (int i = 0; i < 200; i++) {
		sends[i] = (struct ibv_send_wr){.wr_id = i, .next = i < 199 ? &sends[i + 1] : NULL, .sg_list = entries,
						.num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
						.wr.rdma = {(uintptr_t)end.buffer + 4096, end.mr->rkey}};
		receives[i] = (struct ibv_recv_wr){i, i < 199 ? &receives[i + 1] : NULL, entries, 1};
	}
	EQUAL(ibv_post_recv(end.qp, receives, &bad_receive), EINVAL);
	EQUAL(ibv_post_send(end.qp, sends, &bad_send), ENOMEM);
	CHECK(bad_send == sends && bad_receive == receives);
	connect_with(&end, attributes_for(card_of(&end)));

	receives[2].num_sge = 33;
	EQUAL(ibv_post_recv(end.qp, receives, &bad_receive), EINVAL);
	EQUAL(bad_receive - receives, 2);
	EQUAL(ibv_post_recv(end.qp, receives + 3, &bad_receive), ENOMEM);
	EQUAL(bad_receive - receives, cap.max_recv_wr + 1);

	struct ibv_sge too_long = entry(&end, 0, cap.max_inline_data + 1);
	sends[1].num_sge = cap.max_send_sge + 1;
	sends[3].send_flags |= IBV_SEND_INLINE, sends[3].sg_list = &too_long;
	sends[5].opcode = 99;
	for (int i = 0; i < 3; i++) {
		EQUAL(ibv_post_send(end.qp, &sends[2 * i], &bad_send), i < 2 ? ENOMEM : EINVAL);
		EQUAL(bad_send - sends, 2 * i + 1);
		EQUAL(next_completion(&end).wr_id, 2 * i);
	}
	EQUAL(ibv_post_send(end.qp, sends + 6, &bad_send), ENOMEM);
	EQUAL(bad_send - sends, 6 + cap.max_send_wr);
	for (unsigned i = 0; i < cap.max_send_wr; i++)
		EQUAL(next_completion(&end).wr_id, 6 + i);
}

static void start_poll(struct ibv_cq_ex *cq, uint64_t id, enum ibv_wc_opcode opcode)
{
	int error;
	while ((error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0})) == ENOENT)
		;
	CHECK(!error && !cq->status);
	EQUAL(cq->wr_id, id);
	EQUAL(ibv_wc_read_opcode(cq), opcode);
}

void the_extended_calls_post_and_report_every_operation(void)
{
	struct end a = open_device("mlx5_0", 1), b = open_end();
	struct ibv_cq_ex *cq = add_extended_cq(&a);
	add_extended_qp(&a, IBV_QPT_RC);
	connect_ends(&a, &b);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
	uint64_t far = (uintptr_t)b.buffer, *word = (uint64_t *)b.buffer, earlier = 0;
	memcpy(a.buffer + 100, "abcdefgh", 8);
	/* Enough laps for each request to meet the ring's end. */
	for (uint64_t lap = 0; lap < 100; lap++) {
		post_receive(&b, 200, 100);
		post_receive(&b, 300, 100);
		ibv_wr_start(qp);
		qp->wr_flags = 0;
		ibv_wr_rdma_write(qp, b.mr->rkey, far + 400);
		ibv_wr_set_sge_list(qp, 3, (struct ibv_sge[]){entry(&a, 104, 4), entry(&a, 0, 0), entry(&a, 100, 4)});
		ibv_wr_send_imm(qp, htobe32(lap));
		ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){{"in", 2}, {"line, and longer than one block", 32}});
		ibv_wr_rdma_write_imm(qp, b.mr->rkey, far, htobe32(7));
		ibv_wr_set_sge(qp, a.mr->lkey, 0, 0);
		qp->wr_flags = IBV_SEND_SIGNALED, qp->wr_id = 1;
		ibv_wr_atomic_fetch_add(qp, b.mr->rkey, far, 5);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer, 8);
		qp->wr_id = 2;
		ibv_wr_atomic_cmp_swp(qp, b.mr->rkey, far, lap + 5, lap + 1);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer, 8);
		qp->wr_id = 3;
		ibv_wr_rdma_read(qp, b.mr->rkey, far + 400);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer + 500, 8);
		EQUAL(ibv_wr_complete(qp), 0);

		start_poll(cq, 1, IBV_WC_FETCH_ADD);
		CHECK(ibv_wc_read_qp_num(cq) == a.qp->qp_num && ibv_wc_read_completion_ts(cq) > earlier);
		earlier = ibv_wc_read_completion_ts(cq);
		while (ibv_next_poll(cq) == ENOENT)
			;
		CHECK(cq->wr_id == 2 && ibv_wc_read_opcode(cq) == IBV_WC_COMP_SWAP);
		ibv_end_poll(cq);
		start_poll(cq, 3, IBV_WC_RDMA_READ);
		EQUAL(ibv_wc_read_byte_len(cq), 8);
		ibv_end_poll(cq);
		struct ibv_wc sent = next_completion(&b), written = next_completion(&b);
		CHECK(sent.byte_len == 34 && sent.imm_data == htobe32(lap) && sent.wc_flags & IBV_WC_WITH_IMM);
		CHECK(written.opcode == IBV_WC_RECV_RDMA_WITH_IMM && written.wr_id == 300 && *word == lap + 1);
		CHECK(!strcmp(b.buffer + 200, "inline, and longer than one block") && !memcmp(a.buffer + 500, "efghabcd", 8));
	}
}

void an_aborted_or_refused_batch_posts_nothing(void)
{
	struct end end = open_device("mlx5_0", 255);
	struct ibv_qp_cap cap = add_extended_qp(&end, IBV_QPT_RC);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end.qp);
	connect_with(&end, attributes_for(card_of(&end)));
	qp->wr_flags = IBV_SEND_SIGNALED;
	for (int way = 0; way < 4; way++) {
		ibv_wr_start(qp);
		for (unsigned i = 0; i < (way == 1 ? cap.max_send_wr + 1 : 1); i++) {
			qp->wr_id = way;
			ibv_wr_rdma_write(qp, end.mr->rkey, (uintptr_t)end.buffer + way);
			ibv_wr_set_inline_data(qp, "x", 1);
		}
		if (way == 2) {
			ibv_wr_send(qp);
			ibv_wr_set_inline_data(qp, end.buffer, cap.max_inline_data + 1);
		}
		if (way == 0)
			ibv_wr_abort(qp);
		else
			EQUAL(ibv_wr_complete(qp), way == 3 ? 0 : ENOMEM);
	}
	EQUAL(next_completion(&end).wr_id, 3);
	CHECK(!memcmp(end.buffer, "\0\0\0x", 4));
}

void a_datagram_takes_its_address_before_or_after_its_data(void)
{
	struct end end = open_device("mlx5_0", 1), other = open_device("mlx5_0", 15);
	struct ibv_cq_ex *cq = add_extended_cq(&end);
	add_extended_qp(&end, IBV_QPT_UD);
	add_qp(&other, IBV_QPT_UD);
	connect_ends(&end, &other);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end.qp);
	struct card card = card_of(&end);
	struct ibv_ah *ah = ibv_create_ah(end.pd, &card.path);
	/* Enough laps for each request to meet the ring's end. */
	for (int lap = 0; lap < 100; lap++) {
		memset(other.buffer, 0, 100), memset(end.buffer, 0, 100);
		post_receive(&end, 0, 100);
		post_receive(&other, 0, 100);
		ibv_wr_start(qp);
		for (int nth = 0; nth < 2; nth++) {
			char *text = strcpy(end.buffer + 200 + 100 * nth, nth ? "here" : "there");
			uint32_t to = (nth ? end : other).qp->qp_num;
			bool address_first = (lap + nth) % 2;
			qp->wr_flags = nth ? 0 : IBV_SEND_SIGNALED, qp->wr_id = 9;
			ibv_wr_send(qp);
			if (address_first)
				ibv_wr_set_ud_addr(qp, ah, to, QKEY);
			if (lap % 3)
				ibv_wr_set_inline_data(qp, text, strlen(text) + 1);
			else
				ibv_wr_set_sge(qp, end.mr->lkey, (uintptr_t)text, strlen(text) + 1);
			if (!address_first)
				ibv_wr_set_ud_addr(qp, ah, to, QKEY);
		}
		EQUAL(ibv_wr_complete(qp), 0);
		EQUAL(next_completion(&other).src_qp, end.qp->qp_num);
		start_poll(cq, 9, IBV_WC_SEND);
		ibv_end_poll(cq);
		start_poll(cq, 0, IBV_WC_RECV);
		CHECK(ibv_wc_read_src_qp(cq) == end.qp->qp_num && ibv_wc_read_byte_len(cq) == 45);
		EQUAL(!!(ibv_wc_read_wc_flags(cq) & IBV_WC_GRH), is_roce(end.context));
		ibv_end_poll(cq);
		CHECK(!strcmp(other.buffer + 40, "there") && !strcmp(end.buffer + 40, "here"));
	}
}

void a_closed_qp_leaves_no_completion_and_keeps_no_shared_receive(void)
{
	struct end stays = open_device("mlx5_0", 255);
	struct ibv_srq_init_attr init = {.attr = {15, 1}};
	CHECK(stays.srq = ibv_create_srq(stays.pd, &init));
#ifdef RINGBELL_REPLACE_VERBS
	EQUAL(ringbell_ibv_attach_srq(stays.srq, 0), RINGBELL_OK);
#endif
	add_qp(&stays, IBV_QPT_RC);
	connect_with(&stays, attributes_for(card_of(&stays)));
	for (int round = 0; round < 100; round++) {
		struct end goes = stays;
		add_qp(&goes, IBV_QPT_RC);
		connect_with(&goes, attributes_for(card_of(&goes)));
		for (int i = 0; i < 3; i++)
			post_receive(&stays, 4096, 100);
		post_send(&goes, 50, 0);
		post_send(&goes, 51, 0);
		/* The NIC works in order, so once this flag is set both have completed. */
		stays.buffer[0] = 1, stays.buffer[9000] = 0;
		post(&goes, IBV_WR_RDMA_WRITE, 1, (struct card){.rkey = stays.mr->rkey, .address = (uintptr_t)stays.buffer + 9000}, 0);
		while (!((volatile char *)stays.buffer)[9000])
			sched_yield();
		post_send(&stays, 52, 0);
		if (round % 2)
			EQUAL(move(goes.qp, (struct ibv_qp_attr){0}, IBV_QPS_RESET, IBV_QP_STATE), 0);
		EQUAL(ibv_destroy_qp(goes.qp), 0);
		for (int i = 0; i < 2; i++)
			EQUAL(next_completion(&stays).qp_num, stays.qp->qp_num);
		EQUAL(ibv_poll_cq(stays.cq, 1, &(struct ibv_wc){0}), 0);
	}
	EQUAL(ibv_destroy_srq(stays.srq), EBUSY);
	EQUAL(ibv_destroy_cq(stays.cq), EBUSY);
	CHECK(!ibv_destroy_qp(stays.qp) && !ibv_destroy_srq(stays.srq) && !ibv_destroy_cq(stays.cq));
	CHECK(!ibv_dereg_mr(stays.mr) && !ibv_dealloc_pd(stays.pd));
}

/* More QPs than get a register each, and each thread posts to them all. */
enum { QPS = 50, THREADS = 4, EACH = 2000 };
static struct end crowd[QPS];
static atomic_int outcomes[THREADS * EACH], finished;

static void poll_crowd(void)
{
	struct ibv_wc wc[8];
	int count = ibv_poll_cq(crowd[0].cq, 8, wc);
	CHECK(count >= 0);
	for (int i = 0; i < count; i++, finished++)
		CHECK(!wc[i].status && !outcomes[wc[i].wr_id]++);
	if (!count)
		sched_yield();
}

static void *post_and_poll(void *thread)
{
	for (uint32_t id = (uintptr_t)thread * EACH, end = id + EACH; id < end; id++) {
		struct ibv_sge value = {(uintptr_t)&id, 4};
		struct ibv_send_wr *bad, wr = {.wr_id = id, .sg_list = &value, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
					       .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
					       .wr.rdma = {(uintptr_t)crowd[0].buffer + 4 * id, crowd[0].mr->rkey}};
		for (int error; (error = ibv_post_send(crowd[id % QPS].qp, &wr, &bad)); poll_crowd())
			EQUAL(error, ENOMEM);
	}
	while (finished < THREADS * EACH)
		poll_crowd();
	return NULL;
}

void threads_share_qps_registers_and_a_cq(void)
{
	struct end shared = open_device("mlx5_0", 16383);
	for (int i = 0; i < QPS; i++) {
		crowd[i] = shared;
		add_extended_qp(&crowd[i], IBV_QPT_RC);
		connect_with(&crowd[i], attributes_for(card_of(&crowd[i])));
	}
	pthread_t threads[THREADS];
	for (uintptr_t i = 0; i < THREADS; i++)
		EQUAL(pthread_create(&threads[i], NULL, post_and_poll, (void *)i), 0);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	for (uint32_t id = 0; id < THREADS * EACH; id++)
		EQUAL(((uint32_t *)shared.buffer)[id], id);
}

void events_follow_polls_and_resizes(void)
{
	struct end end = open_end();
	connect_with(&end, attributes_for(card_of(&end)));
	for (int round = 0; round < 300; round++) {
		EQUAL(ibv_req_notify_cq(end.cq, 0), 0);
		CHECK(!is_readable(end.channel->fd, 0));
		post(&end, IBV_WR_RDMA_WRITE, 1 + round, card_of(&end), 0);
		EQUAL(ibv_get_cq_event(end.channel, &(struct ibv_cq *){0}, &(void *){0}), 0);
		if (round % 23 == 0)
			EQUAL(ibv_resize_cq(end.cq, round % 2 ? 7 : 100), 0);
		EQUAL(next_completion(&end).wr_id, 1 + round);
	}
	/* A resize takes an index, and is no reason to wake. */
	EQUAL(ibv_resize_cq(end.cq, 1000), 0);
	EQUAL(ibv_req_notify_cq(end.cq, 0), 0);
	CHECK(!is_readable(end.channel->fd, 100));
}

void a_null_region_gives_zeros_and_takes_nothing(void)
{
	struct end end = open_device("mlx5_0", 255);
	struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .cap = {4, 4, 2, 2, 0}, .qp_type = IBV_QPT_RC};
	CHECK(end.qp = ibv_create_qp(end.pd, &init));
	connect_with(&end, attributes_for(card_of(&end)));
	struct ibv_mr *null = ibv_alloc_null_mr(end.pd);
	CHECK(null);
	/* The first comes inside its CQE. */
	for (uint32_t length = 12; length < 200; length += 100) {
		char *inbox = memset(end.buffer + 4096, '-', 256), *dropped = memset(end.buffer + 8192, '-', 256);
		struct ibv_sge from[] = {entry(&end, 0, length - 2), {(uintptr_t)dropped, 2, null->lkey}};
		struct ibv_sge to[] = {{(uintptr_t)dropped, 4, null->lkey}, entry(&end, 4096, 256)};
		struct ibv_recv_wr *bad_receive, receive = {1, NULL, to, 2};
		struct ibv_send_wr *bad_send, send = {.sg_list = from, .num_sge = 2, .opcode = IBV_WR_SEND};
		memcpy(memset(end.buffer, 'x', length), "headbody", 8);
		EQUAL(ibv_post_recv(end.qp, &receive, &bad_receive), 0);
		EQUAL(ibv_post_send(end.qp, &send, &bad_send), 0);
		struct ibv_wc done = next_completion(&end);
		EQUAL(done.status, IBV_WC_SUCCESS);
		EQUAL(done.byte_len, length);
		CHECK(!memcmp(inbox, "body", 4) && !memcmp(inbox + length - 7, "x\0\0-", 4));
		CHECK(!memcmp(dropped, "----", 4));
	}
	EQUAL(ibv_dereg_mr(null), 0);
}

/* libmlx5 copies these bytes to the iova, and crashes. */
void a_small_message_reaches_a_region_with_an_iova(void)
{
	struct end end = open_end();
	connect_with(&end, attributes_for(card_of(&end)));
	struct ibv_mr *mr = ibv_reg_mr_iova(end.pd, end.buffer + 4096, 4096, 0x7000, IBV_ACCESS_LOCAL_WRITE);
	CHECK(mr);
#ifdef RINGBELL_REPLACE_VERBS
	EQUAL(ringbell_ibv_attach_mr(mr, 0x7000, 0), RINGBELL_OK);
#endif
	struct ibv_recv_wr *bad, wr = {1, NULL, &(struct ibv_sge){0x7010, 16, mr->lkey}, 1};
	EQUAL(ibv_post_recv(end.qp, &wr, &bad), 0);
	strcpy(end.buffer, "small");
	post_send(&end, 6, 0);
	CHECK(!next_completion(&end).status && !next_completion(&end).status);
	CHECK(!strcmp(end.buffer + 4096 + 0x10, "small"));
}

/* Each number of segments has code of its own. */
void inline_data_of_each_length_arrives_alone(void)
{
	struct end end = open_device("mlx5_0", 255);
	struct ibv_qp_init_attr init = {
		.send_cq = end.cq, .recv_cq = end.cq, .cap = {16, 16, 1, 1, 220}, .qp_type = IBV_QPT_RC,
	};
	CHECK(end.qp = ibv_create_qp(end.pd, &init));
	connect_with(&end, attributes_for(card_of(&end)));
	char *arrived = end.buffer + 4096;
	for (unsigned length = 1; length <= init.cap.max_inline_data; length++) {
		for (unsigned i = 0; i <= length; i++)
			end.buffer[i] = (length + i) | 1;
		struct ibv_sge data = entry(&end, 0, length);
		struct ibv_send_wr *bad, wr = {.sg_list = &data, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
					       .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
					       .wr.rdma = {(uintptr_t)arrived, end.mr->rkey}};
		EQUAL(ibv_post_send(end.qp, &wr, &bad), 0);
		EQUAL(next_completion(&end).status, IBV_WC_SUCCESS);
		CHECK(!memcmp(arrived, end.buffer, length) && !arrived[length]);
	}
}
