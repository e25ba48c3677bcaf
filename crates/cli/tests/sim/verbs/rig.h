/* What the cases share. Each case is a function that the program finds by name. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef RINGBELL_REPLACE_VERBS
#include <ringbell_verbs.h>
#endif

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, 0, 0))
#define EQUAL(got, expected) equal(__FILE__, __LINE__, #got, (long)(got), (long)(expected))
/* A call that returns NULL and sets errno. */
#define REFUSED(call, error) (errno = 0, CHECK(!(call)), EQUAL(errno, error))

enum {
	BUFFER = 1 << 20,
	QKEY = 0x11223344,
	PSN = 0xfffffe,
	ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
	TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	TO_RTS = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		 IBV_QP_MAX_QP_RD_ATOMIC,
};

/* A QP with all that it needs, in a context of its own. */
struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *buffer;
};

/* What a peer must know of an end. */
struct card {
	struct ibv_ah_attr path;
	uint32_t qpn, rkey;
	uint64_t address;
};

_Noreturn void fail(const char *file, int line, const char *what, long got, long expected);
void equal(const char *file, int line, const char *what, long got, long expected);

bool is_roce(struct ibv_context *context);
/* Everything but the QP. */
struct end open_device(const char *name, int cq_size);
void add_qp(struct end *end, enum ibv_qp_type type);
/* With the `ibv_wr_*` calls. Returns its limits. */
struct ibv_qp_cap add_extended_qp(struct end *end, enum ibv_qp_type type);
/* An RC QP that is connected to itself. */
void add_qp_receiving_on(struct end *end, struct ibv_cq *receives);
/* The header swap attaches it if `attached`. */
void add_srq(struct end *end, uint32_t depth, bool attached);
/* A CQ that has been polled, and that reports more than ringbell's usual calls do. */
struct ibv_cq_ex *cq_of_libmlx5(struct end *end);
struct mlx5_cqe64 *ring_of(struct ibv_cq *cq);
/* A page that the NIC knows as `iova`. */
struct ibv_mr *register_at(struct end *end, char *page, uint64_t iova);
struct end open_end(void);
struct card card_of(const struct end *end);
struct ibv_qp_attr attributes_for(struct card peer);
int move(struct ibv_qp *qp, struct ibv_qp_attr attr, enum ibv_qp_state state, int mask);
void connect_with(struct end *end, struct ibv_qp_attr attr);
void connect_ends(struct end *a, struct end *b);
void open_pair(struct end *a, struct end *b);
enum ibv_qp_state state_of(struct ibv_qp *qp);

void post_receive(struct end *end, size_t offset, uint32_t length);
/* A signalled request on the start of the buffer, aimed at `peer`. */
void post(struct end *end, enum ibv_wr_opcode opcode, uint32_t length, struct card peer, int flags);
void post_send(struct end *end, uint32_t length, int flags);
struct ibv_wc next_on(struct ibv_cq *cq);
struct ibv_wc next_completion(struct end *end);
bool is_readable(int fd, int milliseconds);
/* Takes and acknowledges the next asynchronous event. */
struct ibv_async_event next_event(struct end *end);
