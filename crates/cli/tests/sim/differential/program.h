/* A random verbs program. It prints each step, and all that a program can see of the outcome. Objects go by their
 * places in the tables below, since their numbers and addresses differ from run to run. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define ONE_OF(...) ((long[]){__VA_ARGS__}[below(sizeof((long[]){__VA_ARGS__}) / sizeof(long))])

enum { CQS = 3, SRQS = 2, QPS = 6, MEMORY = 1 << 16, QKEY = 0x1234, LONGEST_LIST = 12, MOST_SGES = 40 };

struct cq {
	struct ibv_cq *cq;
	/* Null unless it was made by an extended call. */
	struct ibv_cq_ex *extended;
	/* Its entries have 128 bytes. */
	bool is_wide;
	bool is_exposed;
};

struct srq {
	struct ibv_srq *srq;
	struct ibv_srq_attr limits;
};

struct qp {
	struct ibv_qp *qp;
	/* Null unless it has the ibv_wr_* calls. */
	struct ibv_qp_ex *extended;
	struct ibv_qp_cap limits;
	struct qp *peer;
	/* The sends that were accepted since its reset, and those that completions have freed. */
	uint32_t posted, freed;
	/* It has been asked to bind or invalidate since then. */
	bool has_bound;
};

extern struct world {
	struct ibv_context *context;
	/* The second is a parent domain of the first, with a thread domain. */
	struct ibv_pd *pds[2];
	struct ibv_comp_channel *channel;
	struct ibv_ah_attr path;
	struct ibv_ah *ah;
	unsigned char *memory;
	/* All three cover the memory. What is written under the last goes nowhere. */
	struct ibv_mr *writable, *read_only, *null;
	/* Of type 2, and of type 1. */
	struct ibv_mw *window, *old_window;
	/* Whether some queues are of kinds that stay with libmlx5. */
	bool mixed;
	/* One call in this many is careless. */
	unsigned care;
	struct cq cqs[CQS];
	struct srq srqs[SRQS];
	struct qp qps[QPS];
	unsigned long sends, receives, completions;
} world;

_Noreturn void fail(const char *file, int line, const char *what);
unsigned below(unsigned limit);
bool one_in(unsigned count);
bool careless(void);
/* Lets the device finish up to this many requests, and prints the events and the bytes that have changed. */
void settle(unsigned requests);

/* A QP that exists, or null. */
struct qp *some_qp(void);
/* Null if it has a receive queue of its own. */
struct srq *srq_of(struct qp *qp);
/* The place of the QP that had this number last, or -1. */
int place_of(uint32_t number);
void create_cq(void), create_srq(void), create_qps(void);
void modify_qp(void), reconnect(void), limit_srq(void), resize_cq(void), expose_cq(void);
void destroy_qp(void), destroy_cq(void), destroy_srq(void), destroy_all(void);

void post_sends(void), post_batch(void), bind_window(void), post_receives(void), post_shared_receives(void);
void supply(struct qp *qp);

void poll_some(void), arm(void), drain(struct cq *cq);
