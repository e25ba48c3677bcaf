/* Threads that post, poll and churn objects at once. libmlx5 passes these too. */
#include "rig.h"
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>

/* The ids of sends and of receives. Each is in use once at a time. */
enum { LANES = 2, WINDOW = 16, SENDS = LANES * WINDOW, RECEIVES = 64, IDS = SENDS + RECEIVES };

static struct end shared;
static struct ibv_cq_ex *cq;
static struct ibv_qp *lanes[LANES];
static atomic_bool outstanding[IDS], stopping;
static atomic_long sent, received;
static long messages;

static void receive(uint64_t id)
{
	struct ibv_sge entry = {(uintptr_t)shared.buffer + id * 256, 256, shared.mr->lkey};
	struct ibv_recv_wr *bad, wr = {id, NULL, &entry, 1};
	outstanding[id] = true;
	EQUAL(ibv_post_srq_recv(shared.srq, &wr, &bad), 0);
}

static void send_on(struct ibv_qp *qp, uint64_t id, uint32_t length, int flags)
{
	struct ibv_sge entry = {(uintptr_t)shared.buffer, length, shared.mr->lkey};
	struct ibv_send_wr *bad, wr = {.wr_id = id, .sg_list = &entry, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = flags};
	EQUAL(ibv_post_send(qp, &wr, &bad), 0);
}

static void *poster(void *lane)
{
	for (long nth = 0; nth < messages; nth++) {
		uint64_t id = (long)lane * WINDOW + nth % WINDOW;
		while (outstanding[id])
			sched_yield();
		outstanding[id] = true;
		/* Some fit inside a CQE, and some do not. */
		send_on(lanes[(long)lane], id, nth % 3 ? 8 : 200, IBV_SEND_SIGNALED);
	}
	return NULL;
}

static void *poller(void *unused)
{
	while (sent < LANES * messages || received < LANES * messages) {
		uint64_t again[8];
		int count = 0;
		if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0})) {
			sched_yield();
			continue;
		}
		do {
			uint64_t id = cq->wr_id;
			bool is_receive = ibv_wc_read_opcode(cq) == IBV_WC_RECV;
			EQUAL(cq->status, IBV_WC_SUCCESS);
			CHECK(id < IDS);
			EQUAL(id >= SENDS, is_receive);
			CHECK(atomic_exchange(&outstanding[id], false));
			if (is_receive)
				again[count++] = id, received++;
			else
				sent++;
		} while (count < 8 && !ibv_next_poll(cq));
		ibv_end_poll(cq);
		while (count)
			receive(again[--count]);
	}
	return unused;
}

static void *resizer(void *unused)
{
	for (int nth = 0; !stopping; nth++, sched_yield())
		EQUAL(ibv_resize_cq(shared.cq, 255 << nth % 4), 0);
	return unused;
}

static struct ibv_qp *connected_to_itself(void)
{
	struct end end = shared;
	add_qp_receiving_on(&end, end.cq);
	return end.qp;
}

static void *churner(void *unused)
{
	for (int nth = 0; !stopping; nth++) {
		struct end end = shared;
		end.qp = connected_to_itself();
		struct ibv_send_wr *bad, nothing = {.opcode = IBV_WR_RDMA_WRITE};
		if (nth % 3)
			EQUAL(ibv_post_send(end.qp, &nothing, &bad), 0);
		if (nth % 2) {
			EQUAL(move(end.qp, (struct ibv_qp_attr){0}, IBV_QPS_RESET, IBV_QP_STATE), 0);
			connect_with(&end, attributes_for(card_of(&end)));
		}
		EQUAL(ibv_destroy_qp(end.qp), 0);
	}
	return unused;
}

/* `make test-run-threads` asks for more. */
static long scaled(long count)
{
	const char *factor = getenv("RINGBELL_TEST_SCALE");
	return count * (factor ? atol(factor) : 1);
}

void threads_poll_resize_and_churn_and_each_id_comes_once(void)
{
	messages = scaled(3000);
	shared = open_device("mlx5_0", 1);
	CHECK(cq = ibv_create_cq_ex(shared.context, &(struct ibv_cq_init_attr_ex){.cqe = 255}));
	shared.cq = ibv_cq_ex_to_cq(cq);
	add_srq(&shared, RECEIVES, true);
	for (int lane = 0; lane < LANES; lane++)
		lanes[lane] = connected_to_itself();
	for (int id = SENDS; id < IDS; id++)
		receive(id);

	void *(*jobs[])(void *) = {poster, poster, poller, poller, resizer, churner, churner};
	enum { FINITE = 4, JOBS = sizeof jobs / sizeof *jobs };
	pthread_t threads[JOBS];
	for (long job = 0; job < JOBS; job++)
		EQUAL(pthread_create(&threads[job], NULL, jobs[job], (void *)job), 0);
	for (int job = 0; job < JOBS; job++) {
		stopping = job >= FINITE;
		pthread_join(threads[job], NULL);
	}
	EQUAL(sent, LANES * messages);
	EQUAL(received, LANES * messages);
}

static void *set_up_and_tear_down(void *unused)
{
	while (!stopping) {
		struct end end = shared;
		struct ibv_mr *mr = register_at(&end, end.buffer, 0x10000);
		add_qp_receiving_on(&end, end.cq);
		post_receive(&end, 0, 8);
		EQUAL(ibv_destroy_qp(end.qp), 0);
		EQUAL(ibv_dereg_mr(mr), 0);
	}
	return unused;
}

void threads_set_up_while_one_forks(void)
{
	shared = open_device("mlx5_0", 15);
	pthread_t busy;
	EQUAL(pthread_create(&busy, NULL, set_up_and_tear_down, NULL), 0);
	for (long nth = 0; nth < scaled(40); nth++) {
		usleep(200);
		pid_t child = fork();
		if (!child) {
			/* Only a hang reaches it. */
			alarm(60);
			struct end end = open_device("mlx5_0", 15);
			register_at(&end, end.buffer, 0x10000);
			add_qp_receiving_on(&end, end.cq);
			post(&end, IBV_WR_RDMA_WRITE, 8, card_of(&end), 0);
			_exit(next_completion(&end).status);
		}
		int status;
		EQUAL(waitpid(child, &status, 0), child);
		EQUAL(status, 0);
	}
	stopping = true;
	pthread_join(busy, NULL);
}

static pthread_barrier_t together;

static void *make_a_first_qp(void *id)
{
	struct end end = shared;
	pthread_barrier_wait(&together);
	add_qp_receiving_on(&end, end.cq);
	post(&end, IBV_WR_RDMA_WRITE, (long)id, card_of(&end), 0);
	return end.qp;
}

void threads_race_to_the_first_use_of_a_cq(void)
{
	shared = open_device("mlx5_0", 1);
	pthread_barrier_init(&together, NULL, 3);
	for (long round = 0; round < scaled(30); round++) {
		pthread_t makers[2];
		CHECK(shared.cq = ibv_create_cq(shared.context, 1 << 14, NULL, NULL, 0));
		for (long nth = 0; nth < 2; nth++)
			EQUAL(pthread_create(&makers[nth], NULL, make_a_first_qp, (void *)(10 + nth)), 0);
		pthread_barrier_wait(&together);
		EQUAL(next_completion(&shared).wr_id * next_completion(&shared).wr_id, 10 * 11);
		for (int nth = 0; nth < 2; nth++) {
			void *qp;
			pthread_join(makers[nth], &qp);
			EQUAL(ibv_destroy_qp(qp), 0);
		}
		EQUAL(ibv_destroy_cq(shared.cq), 0);
	}
}
