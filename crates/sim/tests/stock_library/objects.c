/* What a context has besides its QPs. A call that fails gives minus errno. */
#include "user.h"

static int64_t made(void *object)
{
	return object ? (int64_t)object : -errno;
}

/* On a dma-buf, `start` is an offset into it. */
int64_t mr_register(struct user *user, int dma_buf, uint64_t start, size_t size, uint64_t iova, uint32_t flags)
{
	if (dma_buf < 0)
		return made(ibv_reg_mr_iova2(user->pd, (void *)start, size, iova, flags));
	return made(ibv_reg_dmabuf_mr(user->pd, start, size, iova, dma_buf, flags));
}

int64_t mr_alloc_null(struct user *user)
{
	return made(ibv_alloc_null_mr(user->pd));
}

int64_t mr_key(struct ibv_mr *mr)
{
	return mr->lkey;
}

int64_t mr_deregister(struct ibv_mr *mr)
{
	return -ibv_dereg_mr(mr);
}

int64_t mw_alloc(struct user *user)
{
	return made(ibv_alloc_mw(user->pd, IBV_MW_TYPE_2));
}

int64_t mw_dealloc(struct ibv_mw *window)
{
	return -ibv_dealloc_mw(window);
}

int64_t pd_dealloc(struct user *user)
{
	return -ibv_dealloc_pd(user->pd);
}

int64_t uar_alloc(struct user *user, bool blueflame)
{
	return made(mlx5dv_devx_alloc_uar(user->context, blueflame ? MLX5DV_UAR_ALLOC_TYPE_BF : MLX5DV_UAR_ALLOC_TYPE_NC));
}

int64_t device_has_blueflame(struct user *user)
{
	struct ibv_cq *cq = ibv_create_cq(user->context, 1, NULL, NULL, 0);
	struct ibv_qp *qp = ibv_create_qp(user->pd, &(struct ibv_qp_init_attr){NULL, cq, cq, NULL, {1, 1, 1, 1, 0}, IBV_QPT_RC});
	struct mlx5dv_qp rings = {0};
	NEED(qp && !mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qp, &rings}}, MLX5DV_OBJ_QP));
	return rings.bf.size != 0;
}

/* The port's MTU, and the READ depths of RC and of DC. */
int64_t device_limits(struct user *user, uint32_t limits[3])
{
	struct ibv_port_attr port;
	struct ibv_device_attr device;
	/* QUERY_HCA_CAP, as mlx5dv_query_device sends it in releases that report log_max_ra_res_dc. */
	uint8_t question[16] = {[0] = 1, [7] = 1}, answer[4112];
	int error = ibv_query_port(user->context, 1, &port) ?: ibv_query_device(user->context, &device) ?:
		    mlx5dv_devx_general_cmd(user->context, question, sizeof question, answer, sizeof answer);
	if (!error)
		limits[0] = 128 << port.active_mtu, limits[1] = device.max_qp_init_rd_atom, limits[2] = 1 << answer[16 + 0x13a / 8];
	return -error;
}

int64_t port_pkey(struct user *user, int index)
{
	__be16 pkey;
	return ibv_query_pkey(user->context, 1, index, &pkey) ? -EINVAL : be16toh(pkey);
}

/* The RoCE version of a slot. */
int64_t port_gid_version(struct user *user, int index)
{
	struct ibv_gid_entry entry;
	int error = ibv_query_gid_ex(user->context, 1, index, &entry, 0);
	return error ? -error : entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 1;
}

int64_t event_next(struct user *user)
{
	struct ibv_async_event event;
	NEED(!fcntl(user->context->async_fd, F_SETFL, O_NONBLOCK));
	if (ibv_get_async_event(user->context, &event))
		return -errno;
	ibv_ack_async_event(&event);
	return event.event_type;
}
