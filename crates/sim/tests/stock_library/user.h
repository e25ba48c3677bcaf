/* A user of the stock libibverbs and libmlx5, which the test loads into its own process. */
#include <errno.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEED(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s: %m\n", __FILE__, __LINE__, #condition), abort()))

struct user {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
};
