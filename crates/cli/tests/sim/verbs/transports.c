/* DC and XRC. */
#include "rig.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static const uint64_t DC_KEY = 0x0102030405060708;

static struct ibv_qp *create_dc(struct end *end, enum mlx5dv_dc_type type)
{
	bool sends = type == MLX5DV_DCTYPE_DCI;
	struct ibv_qp_init_attr_ex init = {
		.send_cq = end->cq, .recv_cq = end->cq, .srq = end->srq, .cap = {sends * 64, 0, sends}, .qp_type = IBV_QPT_DRIVER,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (sends ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0), .pd = end->pd,
		.send_ops_flags = sends ? IBV_QP_EX_WITH_SEND : 0,
	};
	struct mlx5dv_qp_init_attr dc = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr = {type, {sends ? 0 : DC_KEY}}};
	return mlx5dv_create_qp(end->context, &init, &dc);
}

static void start_dc_target(struct end *end)
{
	CHECK(end->qp = create_dc(end, MLX5DV_DCTYPE_DCT));
	struct ibv_qp_attr attr = attributes_for(card_of(end));
	EQUAL(move(end->qp, attr, IBV_QPS_INIT, TO_INIT), 0);
	EQUAL(end->qp->qp_num, 0);
	EQUAL(move(end->qp, attr, IBV_QPS_RTR, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER), 0);
	CHECK(end->qp->qp_num);
}

static void start_dc_initiator(struct end *end)
{
	CHECK(end->qp = create_dc(end, MLX5DV_DCTYPE_DCI));
	struct ibv_qp_attr attr = attributes_for(card_of(end));
	EQUAL(move(end->qp, attr, IBV_QPS_INIT, TO_INIT ^ IBV_QP_ACCESS_FLAGS), 0);
	EQUAL(move(end->qp, attr, IBV_QPS_RTR, IBV_QP_STATE | IBV_QP_PATH_MTU), 0);
	EQUAL(move(end->qp, attr, IBV_QPS_RTS, TO_RTS), 0);
}

static struct end open_dc_target(void)
{
	struct end end = open_device("mlx5_0", 255);
	CHECK(end.srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){.attr = {64, 1}}));
	start_dc_target(&end);
	return end;
}

static struct end open_dc_initiator(void)
{
	struct end end = open_device("mlx5_0", 255);
	start_dc_initiator(&end);
	return end;
}

static void send_dc(struct end *from, struct card to, uint64_t key, size_t offset, uint32_t length)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(from->qp);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(qp);
	mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), ibv_create_ah(from->pd, &to.path), to.qpn, key);
	ibv_wr_set_sge(qp, from->mr->lkey, (uintptr_t)from->buffer + offset, length);
	EQUAL(ibv_wr_complete(qp), 0);
}

void a_dc_target_outlives_an_initiator_with_the_wrong_key(void)
{
	struct end target = open_dc_target(), wrong = open_dc_initiator(), right = open_dc_initiator();
	post_receive(&target, 0, 64);
	send_dc(&wrong, card_of(&target), DC_KEY + 1, 0, 8);
	EQUAL(next_completion(&wrong).status, IBV_WC_REM_ACCESS_ERR);
	send_dc(&right, card_of(&target), DC_KEY, 0, 9);
	EQUAL(next_completion(&right).status, IBV_WC_SUCCESS);
	struct ibv_wc wc = next_completion(&target);
	EQUAL(wc.byte_len, 9);
	EQUAL(wc.qp_num, target.qp->qp_num);
	EQUAL(move(target.qp, (struct ibv_qp_attr){0}, IBV_QPS_ERR, IBV_QP_STATE), EINVAL);
}

/* Each target has one receive at a time, so messages of several packets are retried all along. */
void dc_messages_from_several_processes_arrive_once_and_in_order(void)
{
	enum { SENDERS = 2, ROUNDS = 3, RUN = 2, LENGTH = 70000 };
	struct end targets[] = {open_dc_target(), open_dc_target()};
	struct card cards[] = {card_of(&targets[0]), card_of(&targets[1])};
	for (int sender = 0; sender < SENDERS; sender++) {
		if (fork())
			continue;
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		struct end end = open_dc_initiator();
		for (int i = 0; i < 2 * ROUNDS * RUN; i++) {
			memset(end.buffer + i * LENGTH, sender << 6 | (i / (2 * RUN) * RUN + i % RUN), LENGTH);
			send_dc(&end, cards[i / RUN % 2], DC_KEY, i * LENGTH, LENGTH);
		}
		for (int i = 0; i < 2 * ROUNDS * RUN; i++)
			EQUAL(next_completion(&end).status, IBV_WC_SUCCESS);
		_exit(0);
	}
	int next[2][SENDERS] = {0};
	post_receive(&targets[0], 0, LENGTH);
	post_receive(&targets[1], 0, LENGTH);
	for (int left = SENDERS * 2 * ROUNDS * RUN, t = 0; left; t ^= 1) {
		struct ibv_wc wc;
		if (!ibv_poll_cq(targets[t].cq, 1, &wc))
			continue;
		char *bytes = targets[t].buffer;
		EQUAL(wc.status, IBV_WC_SUCCESS);
		EQUAL(bytes[0] & 63, next[t][bytes[0] >> 6]++);
		CHECK(!memcmp(bytes, bytes + 1, LENGTH - 1));
		post_receive(&targets[t], 0, LENGTH);
		left--;
	}
	for (int sender = 0, status; sender < SENDERS; sender++)
		CHECK(wait(&status) > 0 && status == 0);
}

static struct ibv_xrcd *open_domain(struct end *end, int fd, int flags)
{
	return ibv_open_xrcd(end->context, &(struct ibv_xrcd_init_attr){IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags});
}

static uint32_t add_xrc_srq(struct end *end, struct ibv_xrcd *domain)
{
	struct ibv_srq_init_attr_ex init = {
		.attr = {8, 1}, .srq_type = IBV_SRQT_XRC, .pd = end->pd, .xrcd = domain, .cq = end->cq,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
	};
	uint32_t number;
	CHECK(end->srq = ibv_create_srq_ex(end->context, &init));
	EQUAL(ibv_get_srq_num(end->srq, &number), 0);
	return number;
}

static enum ibv_wc_status send_xrc(struct end *from, enum ibv_wr_opcode opcode, uint32_t srq, struct end *memory)
{
	struct ibv_sge entry = {(uintptr_t)from->buffer, 8, from->mr->lkey};
	struct ibv_send_wr *bad, wr = {
		.sg_list = &entry, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = {(uintptr_t)memory->buffer + 8, memory->mr->rkey}, .qp_type.xrc.remote_srqn = srq,
	};
	EQUAL(ibv_post_send(from->qp, &wr, &bad), 0);
	return next_completion(from).status;
}

void an_xrc_request_takes_the_cq_and_memory_of_the_srq_that_it_names(void)
{
	struct end sender = open_device("mlx5_0", 15), stranger = open_device("mlx5_0", 15);
	struct end ends[] = {open_device("mlx5_0", 15), open_device("mlx5_0", 15)};
	int file = fileno(tmpfile());
	REFUSED(open_domain(&ends[0], file, 0), EAGAIN);
	struct ibv_xrcd *domain = open_domain(&ends[0], file, O_CREAT);
	REFUSED(open_domain(&ends[1], file, O_CREAT | O_EXCL), EINVAL);
	uint32_t numbers[] = {add_xrc_srq(&ends[0], domain), add_xrc_srq(&ends[1], open_domain(&ends[1], file, 0))};
	struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain};
	CHECK(ends[0].qp = ibv_create_qp_ex(ends[0].context, &init));
	add_qp(&sender, IBV_QPT_XRC_SEND);
	connect_ends(&sender, &ends[0]);

	for (int i = 0; i < 2; i++) {
		sender.buffer[0] = 'a' + i;
		post_receive(&ends[i], 0, 8);
		EQUAL(send_xrc(&sender, IBV_WR_SEND, numbers[i], &ends[i]), IBV_WC_SUCCESS);
		EQUAL(next_completion(&ends[i]).qp_num, ends[0].qp->qp_num);
		EQUAL(send_xrc(&sender, IBV_WR_RDMA_WRITE, numbers[i], &ends[i]), IBV_WC_SUCCESS);
		CHECK(ends[i].buffer[0] == 'a' + i && ends[i].buffer[8] == 'a' + i);
	}
	EQUAL(ibv_destroy_cq(ends[1].cq), EBUSY);
	struct ibv_xrcd *other = open_domain(&stranger, -1, O_CREAT);
	EQUAL(send_xrc(&sender, IBV_WR_SEND, add_xrc_srq(&stranger, other), &stranger), IBV_WC_REM_INV_REQ_ERR);
	EQUAL(ibv_close_xrcd(other), EBUSY);
	EQUAL(ibv_destroy_srq(stranger.srq), 0);
	EQUAL(ibv_close_xrcd(other), 0);
}

void a_profile_can_lack_dc_xrc_and_windows(void)
{
	struct end end = open_device("mlx5_0", 15);
	struct ibv_device_attr device;
	EQUAL(ibv_query_device(end.context, &device), 0);
	EQUAL(device.device_cap_flags & (IBV_DEVICE_XRC | IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B), 0);
	REFUSED(create_dc(&end, MLX5DV_DCTYPE_DCI), EOPNOTSUPP);
	REFUSED(open_domain(&end, -1, O_CREAT), EOPNOTSUPP);
	REFUSED(ibv_alloc_mw(end.pd, IBV_MW_TYPE_1), EOPNOTSUPP);
}

/* The DC QPs are libmlx5's in any case. They come after the CQ and the SRQ have been used. */
void dc_joins_a_cq_and_an_srq_that_rc_uses(void)
{
	struct end rc = open_device("mlx5_0", 255);
	CHECK(rc.srq = ibv_create_srq(rc.pd, &(struct ibv_srq_init_attr){.attr = {7, 1}}));
	add_qp(&rc, IBV_QPT_RC);
	connect_with(&rc, attributes_for(card_of(&rc)));
	post_receive(&rc, 1000, 100);
	post_receive(&rc, 1000, 100);
	EQUAL(ibv_poll_cq(rc.cq, 1, &(struct ibv_wc){0}), 0);

	struct end target = rc, initiator = rc;
	initiator.srq = NULL;
	start_dc_target(&target);
	start_dc_initiator(&initiator);
	for (int round = 0; round < 300; round++) {
		send_dc(&initiator, card_of(&target), DC_KEY, 0, 20);
		post_send(&rc, 40, 0);
		int seen = 0;
		for (int i = 0; i < 4; i++) {
			struct ibv_wc wc = next_completion(&rc);
			bool is_rc = wc.qp_num == rc.qp->qp_num, received = wc.opcode == IBV_WC_RECV;
			EQUAL(wc.status, IBV_WC_SUCCESS);
			CHECK(!received || (wc.wr_id == 1000u + (round > 0) && wc.byte_len == (is_rc ? 40 : 20)));
			seen |= 1 << (2 * is_rc + received);
		}
		EQUAL(seen, 15);
		post_receive(&rc, 1001, 100);
		post_receive(&rc, 1001, 100);
	}
	CHECK(!ibv_destroy_qp(initiator.qp) && !ibv_destroy_qp(target.qp) && !ibv_destroy_qp(rc.qp));
	CHECK(!ibv_destroy_srq(rc.srq) && !ibv_destroy_cq(rc.cq));
}
