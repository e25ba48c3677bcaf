/* A work request holds unions, and programs leave junk in the fields that an opcode does not use. */
#include "rig.h"

static void post_among_junk(struct end *end, enum ibv_wr_opcode opcode, size_t offset)
{
	struct ibv_sge entry = {(uintptr_t)end->buffer + offset, 8, end->mr->lkey};
	struct ibv_send_wr wr, *bad;
	uint64_t remote = (uintptr_t)end->buffer + 64;
	memset(&wr, 0xa5, sizeof wr);
	wr.next = NULL;
	wr.sg_list = &entry;
	wr.num_sge = 1;
	wr.opcode = opcode;
	wr.send_flags = IBV_SEND_SIGNALED;
	if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = remote;
		wr.wr.atomic.compare_add = 1;
		wr.wr.atomic.rkey = end->mr->rkey;
	} else if (opcode != IBV_WR_SEND) {
		wr.wr.rdma.remote_addr = remote;
		wr.wr.rdma.rkey = end->mr->rkey;
	}
	EQUAL(ibv_post_send(end->qp, &wr, &bad), 0);
	EQUAL(next_completion(end).status, IBV_WC_SUCCESS);
}

void fields_that_an_opcode_does_not_use_are_not_read(void)
{
	struct end end = open_end();
	connect_with(&end, attributes_for(card_of(&end)));
	uint64_t *words = (uint64_t *)end.buffer;
	words[0] = 41;
	post_among_junk(&end, IBV_WR_RDMA_WRITE, 0);
	post_among_junk(&end, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	post_among_junk(&end, IBV_WR_RDMA_READ, 16);
	post_receive(&end, 24, 8);
	post_among_junk(&end, IBV_WR_SEND, 16);
	EQUAL(next_completion(&end).status, IBV_WC_SUCCESS);
	CHECK(words[1] == 41 && words[2] == 42 && words[3] == 42);
}
