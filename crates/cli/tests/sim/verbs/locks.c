/* Which calls wait for which. libmlx5 passes these too. */
#include "rig.h"
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

/* Long enough for another thread to reach a lock. If it is late, a case proves less but still passes. */
enum { WHILE = 100000 };

/* Leaves the end in the middle of a poll, which holds the CQ's lock. */
static struct ibv_cq_ex *start_polling(struct end *end, struct ibv_pd *parent)
{
	struct ibv_cq_init_attr_ex cq_init = {.cqe = 255, .parent_domain = parent, .comp_mask = parent ? IBV_CQ_INIT_ATTR_MASK_PD : 0};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(end->context, &cq_init);
	CHECK(cq);
	end->cq = ibv_cq_ex_to_cq(cq);
	add_extended_qp(end, IBV_QPT_RC);
	connect_with(end, attributes_for(card_of(end)));
	post(end, IBV_WR_RDMA_WRITE, 8, card_of(end), 0);
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
		;
	return cq;
}

static void add_write(struct end *end, uint64_t id)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
	qp->wr_id = id, qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, end->mr->rkey, (uintptr_t)end->buffer + 64);
	ibv_wr_set_sge(qp, end->mr->lkey, (uintptr_t)end->buffer, 8);
}

static void *reset(void *qp)
{
	EQUAL(move(qp, (struct ibv_qp_attr){0}, IBV_QPS_RESET, IBV_QP_STATE), 0);
	return NULL;
}

void a_reset_waits_for_a_poll_that_posts(void)
{
	struct end end = open_device("mlx5_0", 1);
	struct ibv_cq_ex *cq = start_polling(&end, NULL);
	pthread_t other;
	EQUAL(pthread_create(&other, NULL, reset, end.qp), 0);
	usleep(WHILE);
	ibv_wr_start(ibv_qp_to_qp_ex(end.qp));
	ibv_wr_abort(ibv_qp_to_qp_ex(end.qp));
	ibv_end_poll(cq);
	pthread_join(other, NULL);
	EQUAL(state_of(end.qp), IBV_QPS_RESET);
}

static atomic_bool polled;

static void *poll_once(void *cq)
{
	EQUAL(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}), 0);
	polled = true;
	return NULL;
}

void a_cq_of_a_thread_domain_keeps_its_lock(void)
{
	struct end end = open_device("mlx5_0", 1);
	struct ibv_td *td = ibv_alloc_td(end.context, &(struct ibv_td_init_attr){0});
	struct ibv_pd *parent = ibv_alloc_parent_domain(end.context, &(struct ibv_parent_domain_init_attr){.pd = end.pd, .td = td});
	CHECK(td && parent);
	struct ibv_cq_ex *cq = start_polling(&end, parent);
	pthread_t other;
	EQUAL(pthread_create(&other, NULL, poll_once, end.cq), 0);
	usleep(WHILE);
	CHECK(!polled);
	ibv_end_poll(cq);
	pthread_join(other, NULL);
	CHECK(polled);
}

static void *retune(void *qp)
{
	struct ibv_qp_attr attr = {.min_rnr_timer = 3};
	EQUAL(move(qp, attr, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER), 0);
	return NULL;
}

void a_batch_survives_a_move_from_rts_to_rts(void)
{
	struct end end = open_device("mlx5_0", 255);
	add_extended_qp(&end, IBV_QPT_RC);
	connect_with(&end, attributes_for(card_of(&end)));
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end.qp);
	for (int by_another = 0; by_another < 2; by_another++) {
		pthread_t other;
		ibv_wr_start(qp);
		add_write(&end, by_another);
		if (by_another)
			EQUAL(pthread_create(&other, NULL, retune, end.qp), 0), usleep(WHILE / 5);
		else
			retune(end.qp);
		EQUAL(ibv_wr_complete(qp), 0);
		struct ibv_wc done = next_completion(&end);
		CHECK(!done.status && done.wr_id == qp->wr_id);
		if (by_another)
			pthread_join(other, NULL);
	}
}

/* libmlx5 keeps its place in the ring only in these two forms. */
void a_qp_may_be_reset_in_the_middle_of_its_batch(void)
{
	struct end end = open_device("mlx5_0", 255);
	add_extended_qp(&end, IBV_QPT_RC);
	connect_with(&end, attributes_for(card_of(&end)));
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end.qp);
	ibv_wr_start(qp);
	add_write(&end, 1);
	reset(end.qp);
	EQUAL(ibv_wr_complete(qp), EINVAL);
	connect_with(&end, attributes_for(card_of(&end)));
	post(&end, IBV_WR_RDMA_WRITE, 8, card_of(&end), 0);
	struct ibv_wc done = next_completion(&end);
	CHECK(!done.status && done.wr_id == 8);

	ibv_wr_start(qp);
	reset(end.qp);
	connect_with(&end, attributes_for(card_of(&end)));
	add_write(&end, 2);
	EQUAL(ibv_wr_complete(qp), 0);
	done = next_completion(&end);
	CHECK(!done.status && done.wr_id == 2);
}

static void *resize(void *cq)
{
	EQUAL(ibv_resize_cq(cq, 1000), 0);
	return NULL;
}

/* Leaves a new QP's receive CQ, which libmlx5 polls, in the middle of a poll. */
static struct ibv_cq_ex *start_polling_by_libmlx5(struct end *end)
{
	struct ibv_cq_ex *cq = cq_of_libmlx5(end);
	add_qp_receiving_on(end, ibv_cq_ex_to_cq(cq));
	post_receive(end, 4096, 64);
	post_send(end, 8, 0);
	EQUAL(next_completion(end).status, IBV_WC_SUCCESS);
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
		;
	return cq;
}

void a_resize_waits_for_a_poll_that_makes_a_first_post(void)
{
	struct end end = open_device("mlx5_0", 15), fresh = end;
	add_qp_receiving_on(&fresh, fresh.cq);
	struct ibv_cq_ex *cq = start_polling_by_libmlx5(&end);
	pthread_t other;
	EQUAL(pthread_create(&other, NULL, resize, cq), 0);
	usleep(WHILE);
	post(&fresh, IBV_WR_RDMA_WRITE, 8, card_of(&fresh), 0);
	ibv_end_poll(cq);
	pthread_join(other, NULL);
	EQUAL(next_completion(&fresh).status, IBV_WC_SUCCESS);
}

void a_reset_waits_for_a_poll_of_libmlx5_that_posts(void)
{
	struct end end = open_device("mlx5_0", 15);
	struct ibv_cq_ex *cq = start_polling_by_libmlx5(&end);
	pthread_t other;
	EQUAL(pthread_create(&other, NULL, reset, end.qp), 0);
	usleep(WHILE);
	EQUAL(ibv_post_send(end.qp, NULL, &(struct ibv_send_wr *){0}), 0);
	ibv_end_poll(cq);
	pthread_join(other, NULL);
	EQUAL(state_of(end.qp), IBV_QPS_RESET);
}

static atomic_int posters;
static char *guarded;

/* Holds the first thread in the middle of its post, for long enough that another could come. */
static void in_a_post(int signal)
{
	(void)signal;
	if (posters++ == 0)
		usleep(WHILE);
	mprotect(guarded, 1, PROT_READ);
}

static void *post_guarded_receive(void *qp)
{
	struct ibv_recv_wr *bad, wr = {.sg_list = (struct ibv_sge *)guarded, .num_sge = 1};
	EQUAL(ibv_post_recv(qp, &wr, &bad), 0);
	return NULL;
}

void receives_keep_their_lock_when_libmlx5_has_their_cq(void)
{
	struct end end = open_device("mlx5_0", 15);
	add_qp_receiving_on(&end, ibv_cq_ex_to_cq(cq_of_libmlx5(&end)));
	guarded = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	signal(SIGSEGV, in_a_post);
	pthread_t other;
	EQUAL(pthread_create(&other, NULL, post_guarded_receive, end.qp), 0);
	post_guarded_receive(end.qp);
	pthread_join(other, NULL);
	EQUAL(posters, 1);
}

void a_cq_of_one_thread_lets_a_qp_go_in_the_middle_of_a_poll(void)
{
	struct end end = open_device("mlx5_0", 1);
	struct ibv_cq_init_attr_ex init = {.cqe = 15, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(end.context, &init);
	end.cq = ibv_cq_ex_to_cq(cq);
	struct end going = end;
	add_qp_receiving_on(&going, end.cq);
	add_qp_receiving_on(&end, end.cq);
	post(&end, IBV_WR_RDMA_WRITE, 9, card_of(&end), 0);
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
		;
	EQUAL(cq->wr_id, 9);
	/* libmlx5 takes the CQ's lock here, but not in `ibv_start_poll`. */
	EQUAL(ibv_destroy_qp(going.qp), 0);
	EQUAL(ibv_next_poll(cq), ENOENT);
	ibv_end_poll(cq);
}
