/* What goes with an object, and what must stay as it is. libmlx5 passes these too. */
#include "rig.h"
#include <sys/mman.h>

/* Leaves a small message in the receive CQ, for a buffer that is then unmapped. */
static void strand_a_message(struct end *end)
{
	char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = ibv_reg_mr(end->pd, page, 4096, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_recv_wr *bad, wr = {1, NULL, &(struct ibv_sge){(uintptr_t)page, 64, mr->lkey}, 1};
	EQUAL(end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad), 0);
	post_send(end, 8, 0);
	EQUAL(next_completion(end).status, IBV_WC_SUCCESS);
	EQUAL(ibv_dereg_mr(mr), 0);
	EQUAL(mprotect(page, 4096, PROT_NONE), 0);
}

void closing_a_qp_touches_no_buffer(void)
{
	enum { OWN_QUEUE, SRQ, SRQ_OF_LIBMLX5 };
	for (int kind = OWN_QUEUE; kind <= SRQ_OF_LIBMLX5; kind++) {
		struct end end = open_device("mlx5_0", 15);
		struct ibv_cq *receives = ibv_create_cq(end.context, 15, NULL, NULL, 0);
		if (kind == SRQ_OF_LIBMLX5)
			cq_of_libmlx5(&end);
		if (kind != OWN_QUEUE)
			add_srq(&end, 3, kind == SRQ);
		/* More rounds than the SRQ has room for, unless each gives its receive back. */
		for (int round = 0; round < 8; round++) {
			add_qp_receiving_on(&end, receives);
			strand_a_message(&end);
			if (round % 2)
				EQUAL(move(end.qp, (struct ibv_qp_attr){0}, IBV_QPS_RESET, IBV_QP_STATE), 0);
			EQUAL(ibv_destroy_qp(end.qp), 0);
			EQUAL(ibv_poll_cq(receives, 1, &(struct ibv_wc){0}), 0);
		}
	}
}

/* libmlx5 never gets as far as a region with an iova, so the small messages go to ordinary ones. */
void a_reused_key_names_only_its_new_region(void)
{
	struct end end = open_device("mlx5_0", 15);
	struct ibv_cq *receives = ibv_create_cq(end.context, 15, NULL, NULL, 0);
	char *ordinary = end.buffer + 4096, *shifted = end.buffer + 65536;
	add_qp_receiving_on(&end, receives);
	for (int shifted_first = 0; shifted_first < 2; shifted_first++) {
		/* One that comes first claims the very addresses of the ordinary one. */
		uint64_t iova = shifted_first ? (uintptr_t)ordinary : (uintptr_t)shifted - 8192;
		struct ibv_mr *other = shifted_first ? register_at(&end, shifted, iova) : NULL;
		uint32_t key = other ? other->lkey : 0;
		CHECK(!other || !ibv_dereg_mr(other));

		struct ibv_mr *mr = ibv_reg_mr(end.pd, ordinary, 4096, IBV_ACCESS_LOCAL_WRITE);
		struct ibv_recv_wr *bad, wr = {1, NULL, &(struct ibv_sge){(uintptr_t)ordinary, 64, mr->lkey}, 1};
		EQUAL(ibv_post_recv(end.qp, &wr, &bad), 0);
		strcpy(end.buffer, "small");
		*ordinary = 0;
		post_send(&end, 6, 0);
		EQUAL(next_completion(&end).status, IBV_WC_SUCCESS);
		if (shifted_first) {
			EQUAL(mr->lkey, key);
		} else {
			key = mr->lkey;
			EQUAL(ibv_dereg_mr(mr), 0);
			mr = register_at(&end, shifted, iova);
			EQUAL(mr->lkey, key);
		}
		EQUAL(next_on(receives).status, IBV_WC_SUCCESS);
		CHECK(!strcmp(ordinary, "small") && !*shifted && !ordinary[8192]);
		EQUAL(ibv_dereg_mr(mr), 0);
	}
}
