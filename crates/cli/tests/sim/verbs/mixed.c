/* Both posting APIs on one QP, at every place in its ring and however full it is. */
#include "rig.h"

enum { ROUNDS = 1500, SLOT = 64, TARGETS = 1 << 16 };

static unsigned below(unsigned limit)
{
	static unsigned seed = 1;
	return rand_r(&seed) % limit;
}

/* Request `nth` writes its length's worth of its own slot. */
static void post_some(struct end *end, unsigned first, unsigned count, const uint32_t *lengths, bool abandon)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
	bool classic = !abandon && !below(4);
	if (!classic)
		ibv_wr_start(qp);
	for (unsigned nth = first; nth < first + count; nth++) {
		struct ibv_sge from = {(uintptr_t)end->buffer + nth * SLOT, lengths[nth], end->mr->lkey};
		uint64_t to = from.addr + TARGETS * (abandon ? 2 : 1);
		bool is_inline = below(2);
		if (classic) {
			struct ibv_send_wr *bad, wr = {.wr_id = nth, .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
						       .send_flags = IBV_SEND_SIGNALED | (is_inline ? IBV_SEND_INLINE : 0),
						       .wr.rdma = {to, end->mr->rkey}};
			EQUAL(ibv_post_send(end->qp, &wr, &bad), 0);
			continue;
		}
		qp->wr_id = nth, qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, end->mr->rkey, to);
		/* The operation's call has taken these. */
		qp->wr_id = -1, qp->wr_flags = 0;
		if (is_inline)
			ibv_wr_set_inline_data(qp, (void *)from.addr, from.length);
		else
			ibv_wr_set_sge(qp, from.lkey, from.addr, from.length);
	}
	if (abandon)
		ibv_wr_abort(qp);
	else if (!classic)
		EQUAL(ibv_wr_complete(qp), 0);
}

void the_posting_apis_take_turns(void)
{
	static const char untouched[TARGETS];
	struct end end = open_device("mlx5_0", 255);
	unsigned depth = add_extended_qp(&end, IBV_QPT_RC).max_send_wr;
	connect_with(&end, attributes_for(card_of(&end)));
	uint32_t lengths[depth];
	for (int round = 0; round < ROUNDS; round++) {
		memset(end.buffer + TARGETS, 0, depth * SLOT);
		for (unsigned at = 0; at < depth * SLOT; at++)
			end.buffer[at] = 1 + below(255), lengths[at / SLOT] = below(61);
		unsigned total = below(2) ? depth : 1 + below(depth);
		for (unsigned posted = 0, count; posted < total; posted += count) {
			count = 1 + below(total - posted);
			if (!below(4))
				post_some(&end, posted, count, lengths, true);
			post_some(&end, posted, count, lengths, false);
		}
		for (unsigned nth = 0; nth < total; nth++) {
			struct ibv_wc wc = next_completion(&end);
			char *from = end.buffer + nth * SLOT;
			CHECK(!wc.status && wc.wr_id == nth && !memcmp(from + TARGETS, from, lengths[nth]));
			CHECK(!memcmp(from + TARGETS + lengths[nth], untouched, SLOT - lengths[nth]));
		}
	}
	CHECK(!memcmp(end.buffer + 2 * TARGETS, untouched, TARGETS));
}
