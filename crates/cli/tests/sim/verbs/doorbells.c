/* Which register a QP gets, and how it is rung. libmlx5 passes these too. */
#include "rig.h"
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

static struct mlx5dv_qp rings_of(struct ibv_qp *qp)
{
	struct mlx5dv_qp rings = {0};
	EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qp, &rings}}, MLX5DV_OBJ_QP), 0);
	return rings;
}

static void write_to_self(struct end *end, int flags)
{
	post(end, IBV_WR_RDMA_WRITE, 8, card_of(end), flags);
	EQUAL(next_completion(end).status, IBV_WC_SUCCESS);
}

/* libmlx5 itself stops at the 15th where there are few registers. */
void forty_qps_all_get_a_doorbell(void)
{
	struct end end = open_device("mlx5_0", 15);
	for (int nth = 0; nth < 40; nth++) {
		add_qp_receiving_on(&end, end.cq);
#ifdef RINGBELL_REPLACE_VERBS
		CHECK(ringbell_ibv_is_attached(end.qp));
#endif
		write_to_self(&end, 0);
	}
}

/* Whether a lone WRITE puts more than 8 bytes in the register, which on the sim is memory. */
static bool goes_by_blueflame(struct end *end, int flags, bool in_steps)
{
	struct mlx5dv_qp rings = rings_of(end->qp);
	uint64_t *first = rings.bf.reg, *second = first + rings.bf.size / 8;
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
	first[2] = second[2] = 0;
	if (in_steps) {
		ibv_wr_start(qp);
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, end->mr->rkey, (uintptr_t)end->buffer);
		if (flags)
			ibv_wr_set_inline_data(qp, end->buffer, 8);
		else
			ibv_wr_set_sge(qp, end->mr->lkey, (uintptr_t)end->buffer, 8);
		EQUAL(ibv_wr_complete(qp), 0);
		EQUAL(next_completion(end).status, IBV_WC_SUCCESS);
	} else {
		write_to_self(end, flags);
	}
	return first[2] || second[2];
}

void the_blueflame_variables_are_obeyed(void)
{
	const struct { const char *name, *value; bool pointer, inline_data; } cases[] = {
		{"MLX5_SHUT_UP_BF", "0", true, true},
		{"MLX5_SHUT_UP_BF", "1", false, false},
		{"MLX5_POST_SEND_PREFER_BF", "0", false, true},
	};
	for (size_t nth = 0; nth < sizeof cases / sizeof *cases; nth++) {
		setenv(cases[nth].name, cases[nth].value, 1);
		struct end end = open_device("mlx5_0", 15);
		add_extended_qp(&end, IBV_QPT_RC);
		connect_with(&end, attributes_for(card_of(&end)));
		for (int round = 0; round < 4; round++) {
			EQUAL(goes_by_blueflame(&end, 0, round / 2), cases[nth].pointer);
			EQUAL(goes_by_blueflame(&end, IBV_SEND_INLINE, round / 2), cases[nth].inline_data);
		}
		unsetenv(cases[nth].name);
	}
}

static atomic_int ringers;
static void *page;

/* Holds the first thread in the middle of its store, for long enough that another could come. */
static void at_the_register(int signal)
{
	(void)signal;
	if (ringers++ == 0)
		usleep(100000);
	mprotect(page, 1, PROT_READ | PROT_WRITE);
}

static void *ring_twice(void *from)
{
	/* A list is rung by 8 bytes. */
	struct ibv_send_wr *bad, second = {.opcode = IBV_WR_RDMA_WRITE}, first = {.next = &second, .opcode = IBV_WR_RDMA_WRITE};
	EQUAL(ibv_post_send(from, &first, &bad), 0);
	return NULL;
}

static void ring_one_register_from_two_threads(struct ibv_qp *create(struct ibv_pd *, struct ibv_qp_init_attr *))
{
	enum { QPS = 40 };
	struct end end = open_device("mlx5_0", 15);
	struct ibv_qp *qps[QPS], *pair[2] = {0};
	for (int nth = 0; nth < QPS && !pair[0]; nth++) {
		struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC};
		CHECK(qps[nth] = end.qp = create(end.pd, &init));
		connect_with(&end, attributes_for(card_of(&end)));
		for (int earlier = 0; earlier < nth; earlier++)
			if (rings_of(qps[earlier]).bf.reg == rings_of(end.qp).bf.reg)
				pair[0] = qps[earlier], pair[1] = end.qp;
	}
	CHECK(pair[0] && rings_of(pair[0]).bf.size);
	page = (void *)((uintptr_t)rings_of(pair[0]).bf.reg & -getpagesize());
	ringers = 0;
	signal(SIGSEGV, at_the_register);
	EQUAL(mprotect(page, 1, PROT_READ), 0);
	pthread_t other;
	EQUAL(pthread_create(&other, NULL, ring_twice, pair[0]), 0);
	ring_twice(pair[1]);
	pthread_join(other, NULL);
	EQUAL(ringers, 1);
}

#ifdef RINGBELL_REPLACE_VERBS
static struct ibv_qp *attach_to_a_register_of_libmlx5(struct ibv_pd *pd, struct ibv_qp_init_attr *init);
#endif

void a_shared_register_is_rung_by_one_thread_at_a_time(void)
{
	ring_one_register_from_two_threads(ibv_create_qp);
#ifdef RINGBELL_REPLACE_VERBS
	ring_one_register_from_two_threads(attach_to_a_register_of_libmlx5);
#endif
}

#ifdef RINGBELL_REPLACE_VERBS
#undef ibv_create_qp
static struct ibv_qp *attach_to_a_register_of_libmlx5(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	struct ibv_qp *qp = ibv_create_qp(pd, init);
	EQUAL(ringbell_ibv_attach_cq(init->send_cq, 0), RINGBELL_OK);
	EQUAL(ringbell_ibv_attach_qp(qp, 0), RINGBELL_OK);
	return qp;
}
#endif
