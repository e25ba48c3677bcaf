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
static enum ibv_wc_status receive_into(int mapped_at, int sharing)
{
	enum { HALF = 1 << 16 };
	struct end end = open_end();
	connect_with(&end, attributes_for(card_of(&end)));
	int fd = memfd_create("dma-buf", 0);
	EQUAL(ftruncate(fd, 2 * HALF), 0);
	char *memory = mmap(NULL, HALF, PROT_READ | PROT_WRITE, sharing, fd, mapped_at * HALF);
	struct ibv_mr *mr = ibv_reg_dmabuf_mr(end.pd, HALF, HALF, (uintptr_t)memory, fd, ALL_RIGHTS);
	CHECK(mr);
	struct ibv_recv_wr *bad, wr = {1, NULL, &(struct ibv_sge){(uintptr_t)memory, 64, mr->lkey}, 1};
	EQUAL(ibv_post_recv(end.qp, &wr, &bad), 0);
	strcpy(end.buffer, "hello");
	post_send(&end, 6, 0);
	enum ibv_wc_status status = next_completion(&end).status | next_completion(&end).status;
	CHECK(!strcmp(memory, status ? "" : "hello"));
	return status;
}

void a_small_message_reaches_a_mapped_dma_buf(void)
{
	EQUAL(receive_into(1, MAP_SHARED), IBV_WC_SUCCESS);
}

/* libmlx5 writes to whatever is at the iova. */
void a_small_message_spares_other_memory_at_the_iova(void)
{
	EQUAL(receive_into(0, MAP_SHARED), IBV_WC_LOC_PROT_ERR);
	EQUAL(receive_into(1, MAP_PRIVATE), IBV_WC_LOC_PROT_ERR);
}
