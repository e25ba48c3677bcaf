/* Steps that poll and arm. Only the fields that verbs defines for a completion are printed. */
#include "program.h"

enum { MOST = 16 };

/* The QP of a send. */
static struct qp *sender_of(uint64_t id)
{
	unsigned place = id >> 24 & 0xff;
	CHECK(place <= QPS);
	return place ? &world.qps[place - 1] : NULL;
}

static bool is_datagram(const struct ibv_wc *wc)
{
	int place = place_of(wc->qp_num);
	return place >= 0 && world.qps[place].qp && world.qps[place].qp->qp_type == IBV_QPT_UD;
}

static void print_completion(const struct ibv_wc *wc)
{
	printf("  id %#lx of qp%d: %s", wc->wr_id, place_of(wc->qp_num), ibv_wc_status_str(wc->status));
	if (wc->status) {
		printf(", vendor's code %#x", wc->vendor_err);
	} else {
		printf(", opcode %d, flags %#x", wc->opcode, wc->wc_flags);
		bool received = wc->opcode & IBV_WC_RECV;
		if (received || (wc->opcode >= IBV_WC_RDMA_READ && wc->opcode <= IBV_WC_FETCH_ADD))
			printf(", %u bytes", wc->byte_len);
		if (received && wc->wc_flags & IBV_WC_WITH_IMM)
			printf(", immediate %#x", wc->imm_data);
		if (wc->wc_flags & IBV_WC_WITH_INV)
			printf(", invalidated the window: %d", wc->invalidated_rkey == ibv_inc_rkey(world.window->rkey));
		if (received && is_datagram(wc))
			printf(", from qp%d, LID %u, level %u, path bits %u", place_of(wc->src_qp), wc->slid, wc->sl,
			       wc->dlid_path_bits);
	}
	putchar('\n');
	struct qp *sender = sender_of(wc->wr_id);
	if (sender)
		sender->freed = (wc->wr_id & 0xffffff) + 1;
	world.completions++;
}

static int poll_classic(struct cq *cq, int most)
{
	struct ibv_wc list[MOST + 1];
	memset(list, 0x5a, sizeof list);
	printf("ibv_poll_cq(cq%td, %d)\n", cq - world.cqs, most);
	int count = ibv_poll_cq(cq->cq, most, list);
	for (int at = 0; at < count; at++)
		print_completion(&list[at]);
	printf("  result %d\n", count);
	CHECK(list[most > 0 ? most : 0].wr_id == 0x5a5a5a5a5a5a5a5a);
	return count;
}

static struct ibv_wc read_completion(struct ibv_cq_ex *cq)
{
	struct ibv_wc wc = {.wr_id = cq->wr_id, .status = cq->status, .qp_num = ibv_wc_read_qp_num(cq)};
	if (wc.status) {
		wc.vendor_err = ibv_wc_read_vendor_err(cq);
		return wc;
	}
	wc.opcode = ibv_wc_read_opcode(cq);
	/* For a send, libmlx5 takes the GRH flag from bits that the device leaves undefined. */
	wc.wc_flags = ibv_wc_read_wc_flags(cq) & ~(wc.opcode & IBV_WC_RECV ? 0 : IBV_WC_GRH);
	wc.byte_len = ibv_wc_read_byte_len(cq);
	wc.imm_data = ibv_wc_read_imm_data(cq);
	wc.src_qp = ibv_wc_read_src_qp(cq);
	wc.slid = ibv_wc_read_slid(cq);
	wc.sl = ibv_wc_read_sl(cq);
	wc.dlid_path_bits = ibv_wc_read_dlid_path_bits(cq);
	return wc;
}

/* A negative `most` asks with a mask that does not exist. */
static int poll_extended(struct cq *cq, int most)
{
	struct ibv_poll_cq_attr attr = {.comp_mask = most < 0};
	printf("ibv_start_poll(cq%td, mask %u), for up to %d\n", cq - world.cqs, attr.comp_mask, most);
	int count = 0, result = ibv_start_poll(cq->extended, &attr);
	while (!result) {
		struct ibv_wc wc = read_completion(cq->extended);
		print_completion(&wc);
		if (++count >= most)
			break;
		result = ibv_next_poll(cq->extended);
	}
	if (count)
		ibv_end_poll(cq->extended);
	printf("  result %d\n", result);
	return count;
}

static int poll_up_to(struct cq *cq, int most)
{
	int count = cq->extended && !one_in(3) ? poll_extended(cq, most) : poll_classic(cq, most);
	settle(0);
	return count;
}

void drain(struct cq *cq)
{
	while (cq->cq && poll_up_to(cq, MOST) > 0)
		;
}

void poll_some(void)
{
	struct cq *cq = &world.cqs[below(CQS)];
	if (one_in(3))
		drain(cq);
	else if (cq->cq)
		poll_up_to(cq, careless() ? ONE_OF(0, -1) : ONE_OF(1, 1, 2, 5, MOST));
}

void arm(void)
{
	struct cq *cq = &world.cqs[below(CQS)];
	if (!cq->cq)
		return;
	int solicited_only = one_in(3);
	printf("ibv_req_notify_cq(cq%td, %d)\n", cq - world.cqs, solicited_only);
	printf("  result %d\n", ibv_req_notify_cq(cq->cq, solicited_only));
	settle(0);
}
