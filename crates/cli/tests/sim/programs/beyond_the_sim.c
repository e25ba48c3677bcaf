/* Calls that the sim lacks, with the effects that a program can see. This is a library that comes
 * between `ringbell run` and rdma-core. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>

#define REAL(name, version) ((typeof(&name))dlvsym(RTLD_NEXT, #name, version))

/* The command is its opcode, a mask and attributes. libmlx5 leaves the public state as it was. */
int mlx5dv_devx_qp_modify(struct ibv_qp *qp, const void *in, size_t in_len, void *out, size_t out_len)
{
	const struct { uint16_t opcode; int mask; struct ibv_qp_attr attr; } *command = in;
	enum ibv_qp_state before = qp->state;
	(void)in_len, (void)out, (void)out_len;
	int error = REAL(ibv_modify_qp, "IBVERBS_1.1")(qp, (struct ibv_qp_attr *)&command->attr, command->mask);
	qp->state = before;
	return error;
}

/* The buffer is mapped at its iova. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access)
{
	(void)offset, (void)fd;
	return REAL(ibv_reg_mr_iova2, "IBVERBS_1.8")(pd, (void *)iova, len, iova, access);
}

/* Of the one QP that joins any, by LID. Joining twice counts once. */
static unsigned groups;

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	(void)qp, (void)gid;
	groups |= 1 << lid % 16;
	return 0;
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	(void)qp, (void)gid;
	groups &= ~(1 << lid % 16);
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	return groups ? errno = EBUSY : REAL(ibv_destroy_qp, "IBVERBS_1.1")(qp);
}
