/* Cases that need programs/beyond_the_sim.c. */
#include "rig.h"
#include <sys/mman.h>

void a_qp_that_devx_connected_posts(void)
{
	struct end end = open_end();
	for (int step = 0; step < 3; step++) {
		struct { uint16_t opcode; int mask; struct ibv_qp_attr attr; } command = {
			htobe16(0x502 + step), (int[]){TO_INIT, TO_RTR, TO_RTS}[step], attributes_for(card_of(&end))};
		command.attr.qp_state = IBV_QPS_INIT + step;
		EQUAL(mlx5dv_devx_qp_modify(end.qp, &command, sizeof command, NULL, 0), 0);
	}
	post_receive(&end, 4096, 64);
	post_send(&end, 8, 0);
	CHECK(!next_completion(&end).status && !next_completion(&end).status);
}

/* Sends a small message into memory that is registered as the second half of a file. */
static void receive_into(int mapped_at, int sharing)
{
	enum { HALF = 1 << 16 };
	struct end end = open_end();
	connect_with(&end, attributes_for(card_of(&end)));
	int fd = memfd_create("dma-buf", 0);
	EQUAL(ftruncate(fd, 2 * HALF), 0);
	char *memory = mmap(NULL, HALF, PROT_READ | PROT_WRITE, sharing, fd, mapped_at * HALF);
	char in_file[6];
	strcpy(memory, "other");
	struct ibv_mr *mr = ibv_reg_dmabuf_mr(end.pd, HALF, HALF, (uintptr_t)memory, fd, ALL_RIGHTS);
	CHECK(mr);
	struct ibv_recv_wr *bad, wr = {1, NULL, &(struct ibv_sge){(uintptr_t)memory, 64, mr->lkey}, 1};
	EQUAL(ibv_post_recv(end.qp, &wr, &bad), 0);
	strcpy(end.buffer, "hello");
	post_send(&end, 6, 0);
	CHECK(!next_completion(&end).status && !next_completion(&end).status);
	CHECK(pread(fd, in_file, 6, HALF) == 6 && !strcmp(in_file, "hello"));
	CHECK(!strcmp(memory, mapped_at == 1 && sharing == MAP_SHARED ? "hello" : "other"));
}

void a_small_message_reaches_a_mapped_dma_buf(void)
{
	receive_into(1, MAP_SHARED);
}

/* libmlx5 writes to whatever is at the iova. */
void a_small_message_spares_other_memory_at_the_iova(void)
{
	receive_into(0, MAP_SHARED);
	receive_into(1, MAP_PRIVATE);
}

void a_qp_in_a_multicast_group_works_on_after_a_refused_destroy(void)
{
	struct end end = open_device("mlx5_0", 15);
	union ibv_gid group = {{0xff}};
	add_qp(&end, IBV_QPT_UD);
	connect_with(&end, attributes_for(card_of(&end)));
	post_receive(&end, 4096, 64);
	for (int nth = 0; nth < 3; nth++)
		EQUAL(ibv_attach_mcast(end.qp, &group, 0xc000 + nth % 2), 0);
	for (int nth = 0; nth < 2; nth++) {
		EQUAL(ibv_destroy_qp(end.qp), EBUSY);
		EQUAL(state_of(end.qp), IBV_QPS_RTS);
		EQUAL(ibv_detach_mcast(end.qp, &group, 0xc000 + nth), 0);
	}
	struct ibv_ah_attr path = card_of(&end).path;
	struct ibv_send_wr *bad, wr = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
	wr.wr.ud.ah = ibv_create_ah(end.pd, &path), wr.wr.ud.remote_qpn = end.qp->qp_num, wr.wr.ud.remote_qkey = QKEY;
	EQUAL(ibv_post_send(end.qp, &wr, &bad), 0);
	CHECK(!next_completion(&end).status && !next_completion(&end).status);
	EQUAL(ibv_destroy_qp(end.qp), 0);
}
