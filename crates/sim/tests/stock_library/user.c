/* Opens a device, and writes to itself. */
#include "user.h"

struct user *user_open(const char *name)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct user *user = NULL;
	NEED(list);
	for (int i = 0; list[i]; i++)
		if (!strcmp(ibv_get_device_name(list[i]), name)) {
			user = calloc(1, sizeof *user);
			NEED(user->context = ibv_open_device(list[i]));
			NEED(user->pd = ibv_alloc_pd(user->context));
		}
	ibv_free_device_list(list);
	return user;
}

int user_is_mlx5(struct user *user)
{
	return mlx5dv_is_supported(user->context->device);
}

/* The key, or minus errno. */
int64_t user_register(struct user *user, void *memory, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(user->pd, memory, size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	return mr ? (int64_t)mr->lkey : -errno;
}

/* Makes an RC QP in a thread domain, connects it to itself and returns its number. */
uint32_t user_connect(struct user *user)
{
	struct ibv_td *td = ibv_alloc_td(user->context, &(struct ibv_td_init_attr){0});
	NEED(td);
	struct ibv_pd *parent = ibv_alloc_parent_domain(user->context, &(struct ibv_parent_domain_init_attr){.pd = user->pd, .td = td});
	NEED(parent);
	NEED(user->cq = ibv_create_cq(user->context, 16, NULL, NULL, 0));
	struct ibv_qp_init_attr init = {.send_cq = user->cq, .recv_cq = user->cq, .cap = {8, 8, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	NEED(user->qp = ibv_create_qp(parent, &init));

	struct ibv_port_attr port;
	NEED(!ibv_query_port(user->context, 1, &port));
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = user->qp->qp_num, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = {.port_num = 1, .dlid = port.lid, .is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET},
	};
	NEED(!ibv_query_gid(user->context, 1, 0, &attr.ah_attr.grh.dgid));
	attr.qp_state = IBV_QPS_INIT;
	NEED(!ibv_modify_qp(user->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	NEED(!ibv_modify_qp(user->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	NEED(!ibv_modify_qp(user->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			    IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
	return user->qp->qp_num;
}

void user_write(struct user *user, uint64_t from, uint32_t lkey, uint64_t to, uint32_t rkey, uint32_t length)
{
	struct ibv_send_wr *bad, wr = {
		.sg_list = &(struct ibv_sge){from, length, lkey}, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED, .wr.rdma = {to, rkey},
	};
	NEED(!ibv_post_send(user->qp, &wr, &bad));
}

/* The status of the next completion, or -1 if there is none. */
int user_poll(struct user *user)
{
	struct ibv_wc wc;
	int count = ibv_poll_cq(user->cq, 1, &wc);
	NEED(count >= 0);
	return count ? (int)wc.status : -1;
}

void user_close(struct user *user)
{
	NEED(!ibv_close_device(user->context));
	free(user);
}
