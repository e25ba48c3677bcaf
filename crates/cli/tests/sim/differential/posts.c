/* Steps that post. A send's wr_id is a serial number, then its QP's place plus one, then its position in that QP. */
#include "program.h"

enum { NO_KEY = 0x7fff0000, LONGEST = 3000 };

static uint64_t serial;

static uint64_t send_id(struct qp *qp, int position)
{
	return ++serial << 32 | (qp - world.qps + 1) << 24 | (qp->posted + position);
}

static bool is_atomic(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static uint64_t some_address(void)
{
	return (uintptr_t)world.memory + below(MEMORY - 2 * LONGEST);
}

static size_t offset_of(uint64_t address)
{
	return address - (uintptr_t)world.memory;
}

/* Splits `length` bytes over `count` entries, some of which may be empty. */
static void fill(struct ibv_sge *list, int count, uint32_t length, bool is_shared)
{
	for (int at = 0; at < count; at++) {
		uint32_t part = at == count - 1 ? length : one_in(6) ? 0 : below(length + 1);
		int key = careless() && one_in(2) ? 1 + below(is_shared ? 2 : 3) : 0;
		/* libmlx5 copies a small message for an SRQ to the address, even under the null key. */
		uint32_t keys[] = {world.writable->lkey, world.read_only->lkey, NO_KEY, world.null->lkey};
		list[at] = (struct ibv_sge){some_address(), part, keys[key]};
		length -= part;
		printf(" [%zu +%u%s]", offset_of(list[at].addr), part,
		       (char *[]){"", " read-only", " no key", " null region"}[key]);
	}
}

static int some_count(uint32_t most)
{
	if (careless())
		return one_in(2) ? 0 : most + 1 + below(2) * 20;
	return most < 2 || one_in(2) ? 1 : 1 + below(most);
}

static enum ibv_wr_opcode some_opcode(enum ibv_qp_type type, bool is_batch)
{
	if (type == IBV_QPT_UD && (is_batch || !careless()))
		return ONE_OF(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM);
	if (type != IBV_QPT_UD && careless())
		return ONE_OF(IBV_WR_BIND_MW, IBV_WR_BIND_MW, IBV_WR_LOCAL_INV, IBV_WR_SEND_WITH_INV);
	if (!is_batch && careless() && one_in(4))
		return 100;
	if (type == IBV_QPT_UC && (is_batch || !careless()))
		return ONE_OF(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM);
	return ONE_OF(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
		      IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD);
}

static void aim(struct qp *qp, struct ibv_send_wr *wr)
{
	if (qp->qp->qp_type == IBV_QPT_UD) {
		struct qp *target = qp->peer->qp && !careless() ? qp->peer : some_qp();
		wr->wr.ud.ah = world.ah;
		wr->wr.ud.remote_qpn = target->qp->qp_num;
		wr->wr.ud.remote_qkey = QKEY + careless();
		printf(" to qp%td qkey %#x", target - world.qps, wr->wr.ud.remote_qkey);
		return;
	}
	int key = careless() ? 1 + below(4) : 0;
	uint32_t window = ibv_inc_rkey(world.window->rkey);
	uint32_t rkey = (uint32_t[]){world.writable->rkey, world.read_only->rkey, window, world.old_window->rkey, NO_KEY}[key];
	uint64_t address = careless() && one_in(2) ? (uintptr_t)world.memory + MEMORY - 3 : some_address() & ~7;
	printf(" at %zu%s", offset_of(address), (char *[]){"", " read-only", " window", " old window", " no key"}[key]);
	if (is_atomic(wr->opcode)) {
		uint64_t present;
		memcpy(&present, world.memory + offset_of(address & ~7), sizeof present);
		wr->wr.atomic.remote_addr = address;
		wr->wr.atomic.compare_add = one_in(2) ? present : below(1000);
		wr->wr.atomic.swap = (uint64_t)below(-1) << 20;
		wr->wr.atomic.rkey = rkey;
	} else {
		wr->wr.rdma.remote_addr = address;
		wr->wr.rdma.rkey = rkey;
	}
	if (wr->opcode == IBV_WR_LOCAL_INV || wr->opcode == IBV_WR_SEND_WITH_INV)
		wr->invalidate_rkey = window;
	if (wr->opcode == IBV_WR_BIND_MW) {
		wr->bind_mw.mw = world.window;
		wr->bind_mw.rkey = window;
		wr->bind_mw.bind_info = (struct ibv_mw_bind_info){world.writable, (uintptr_t)world.memory, MEMORY / 2,
								  IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ};
	}
}

static void make_send(struct qp *qp, int position, bool is_batch, struct ibv_send_wr *wr, struct ibv_sge *list)
{
	*wr = (struct ibv_send_wr){
		.wr_id = send_id(qp, position),
		.opcode = some_opcode(qp->qp->qp_type, is_batch),
		.sg_list = list,
		.num_sge = some_count(qp->limits.max_send_sge),
		.imm_data = below(-1),
		.send_flags = (one_in(3) ? 0 : IBV_SEND_SIGNALED) | (one_in(8) ? IBV_SEND_FENCE : 0) |
			      (one_in(4) ? IBV_SEND_SOLICITED : 0),
	};
	uint32_t length = one_in(8) ? below(LONGEST) : one_in(2) ? below(200) : ONE_OF(0, 1, 8, 31, 32, 33, 64, 65);
	bool fetches = wr->opcode == IBV_WR_RDMA_READ || is_atomic(wr->opcode);
	/* When libmlx5 refuses inline data after a bind, it forgets the fence that the next request needs. */
	bool fits = length <= qp->limits.max_inline_data, may_fail = is_batch || !qp->has_bound;
	if (one_in(3) && ((fits && !fetches) || (careless() && (fits || may_fail))))
		wr->send_flags |= IBV_SEND_INLINE;
	if (is_atomic(wr->opcode) && !careless())
		wr->num_sge = 1, length = 8;
	/* These take no data. libmlx5 would append it, and spoil the WQE. */
	if (wr->opcode == IBV_WR_BIND_MW || wr->opcode == IBV_WR_LOCAL_INV)
		wr->num_sge = 0, qp->has_bound = true;
	printf("  id %#lx opcode %d flags %#x", wr->wr_id, wr->opcode, wr->send_flags);
	aim(qp, wr);
	fill(list, wr->num_sge, length, false);
	putchar('\n');
}

static uint32_t room_in(struct qp *qp)
{
	return qp->limits.max_send_wr - (qp->posted - qp->freed);
}

/* Picks a QP and a number of requests, and most often sees to it that they have receives. */
static struct qp *prepare(int *count)
{
	struct qp *qp = some_qp();
	if (!qp || (!room_in(qp) && !one_in(4)))
		return NULL;
	*count = one_in(2) ? 1 : 1 + below(LONGEST_LIST / 2);
	if ((uint32_t)*count > room_in(qp) && room_in(qp) && !one_in(4))
		*count = room_in(qp);
	if (qp->peer->qp && !careless())
		supply(qp->peer);
	return qp;
}

static void note_sends(struct qp *qp, int accepted)
{
	qp->posted += accepted;
	world.sends += accepted;
	settle(accepted);
}

void post_sends(void)
{
	struct ibv_send_wr list[LONGEST_LIST], *bad = NULL;
	struct ibv_sge sges[LONGEST_LIST][2 * MOST_SGES];
	int count;
	struct qp *qp = prepare(&count);
	if (!qp)
		return;
	printf("ibv_post_send(qp%td)\n", qp - world.qps);
	for (int at = 0; at < count; at++) {
		make_send(qp, at, false, &list[at], sges[at]);
		list[at].next = at + 1 < count ? &list[at + 1] : NULL;
	}
	int result = ibv_post_send(qp->qp, list, &bad), accepted = bad ? bad - list : count;
	printf("  result %d, after %d\n", result, accepted);
	note_sends(qp, accepted);
}

static void begin(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	qp->wr_id = wr->wr_id;
	qp->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
	switch (wr->opcode) {
	case IBV_WR_SEND:
		return ibv_wr_send(qp);
	case IBV_WR_SEND_WITH_IMM:
		return ibv_wr_send_imm(qp, wr->imm_data);
	case IBV_WR_SEND_WITH_INV:
		return ibv_wr_send_inv(qp, wr->invalidate_rkey);
	case IBV_WR_RDMA_WRITE:
		return ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		return ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data);
	case IBV_WR_RDMA_READ:
		return ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		return ibv_wr_atomic_cmp_swp(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, wr->wr.atomic.compare_add,
					     wr->wr.atomic.swap);
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		return ibv_wr_atomic_fetch_add(qp, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
					       wr->wr.atomic.compare_add);
	case IBV_WR_BIND_MW:
		return ibv_wr_bind_mw(qp, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
	default:
		return ibv_wr_local_inv(qp, wr->invalidate_rkey);
	}
}

static void set_data(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	struct ibv_data_buf pieces[2 * MOST_SGES];
	for (int at = 0; at < wr->num_sge; at++)
		pieces[at] = (struct ibv_data_buf){(void *)wr->sg_list[at].addr, wr->sg_list[at].length};
	bool is_inline = wr->send_flags & IBV_SEND_INLINE, as_list = wr->num_sge != 1 || one_in(4);
	if (is_inline && as_list)
		ibv_wr_set_inline_data_list(qp, wr->num_sge, pieces);
	else if (is_inline)
		ibv_wr_set_inline_data(qp, pieces->addr, pieces->length);
	else if (as_list)
		ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
	else
		ibv_wr_set_sge(qp, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length);
}

void post_batch(void)
{
	int count;
	struct qp *qp = prepare(&count);
	/* If not even the first request fits, libmlx5 writes it over an earlier one, or through a null pointer. */
	if (!qp || !qp->extended || !room_in(qp))
		return;
	printf("ibv_wr_start(qp%td)\n", qp - world.qps);
	ibv_wr_start(qp->extended);
	count *= !careless();
	for (int at = 0; at < count; at++) {
		struct ibv_send_wr wr;
		struct ibv_sge sges[2 * MOST_SGES];
		make_send(qp, at, true, &wr, sges);
		begin(qp->extended, &wr);
		bool is_ud = qp->qp->qp_type == IBV_QPT_UD, address_first = one_in(2);
		if (is_ud && address_first)
			ibv_wr_set_ud_addr(qp->extended, wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
		if (wr.opcode != IBV_WR_BIND_MW && wr.opcode != IBV_WR_LOCAL_INV)
			set_data(qp->extended, &wr);
		if (is_ud && !address_first)
			ibv_wr_set_ud_addr(qp->extended, wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
	}
	int result = -1;
	if (one_in(12)) {
		puts("  ibv_wr_abort");
		ibv_wr_abort(qp->extended);
	} else {
		printf("  ibv_wr_complete: %d\n", result = ibv_wr_complete(qp->extended));
	}
	note_sends(qp, result ? 0 : count);
}

void bind_window(void)
{
	struct qp *qp = some_qp();
	if (!qp || qp->qp->qp_type == IBV_QPT_UD)
		return;
	struct ibv_mw_bind bind = {
		.wr_id = send_id(qp, 0),
		.send_flags = one_in(3) ? 0 : IBV_SEND_SIGNALED,
		.bind_info = {careless() ? world.read_only : world.writable, (uintptr_t)world.memory, one_in(4) ? 0 : MEMORY,
			      IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ},
	};
	printf("ibv_bind_mw(qp%td)\n  id %#lx flags %#x, %lu bytes%s\n", qp - world.qps, bind.wr_id, bind.send_flags,
	       bind.bind_info.length, bind.bind_info.mr == world.read_only ? " read-only" : "");
	qp->has_bound = true;
	int result = ibv_bind_mw(qp->qp, world.old_window, &bind);
	printf("  result %d\n", result);
	note_sends(qp, !result);
}

/* To the SRQ, if one is given. */
static void receive(struct qp *qp, struct srq *srq, int count)
{
	struct ibv_recv_wr list[LONGEST_LIST], *bad = NULL;
	struct ibv_sge sges[LONGEST_LIST][2 * MOST_SGES];
	if (srq)
		printf("ibv_post_srq_recv(srq%td)\n", srq - world.srqs);
	else
		printf("ibv_post_recv(qp%td)\n", qp - world.qps);
	for (int at = 0; at < count; at++) {
		list[at] = (struct ibv_recv_wr){++serial << 32, at + 1 < count ? &list[at + 1] : NULL, sges[at],
						some_count(srq ? srq->limits.max_sge : qp->limits.max_recv_sge)};
		printf("  id %#lx", list[at].wr_id);
		fill(sges[at], list[at].num_sge, careless() ? below(80) : LONGEST + 40, srq);
		putchar('\n');
	}
	int result = srq ? ibv_post_srq_recv(srq->srq, list, &bad) : ibv_post_recv(qp->qp, list, &bad);
	int accepted = bad ? bad - list : count;
	printf("  result %d, after %d\n", result, accepted);
	world.receives += accepted;
	settle(0);
}

void supply(struct qp *qp)
{
	receive(qp, srq_of(qp), 1 + below(4));
}

void post_receives(void)
{
	struct qp *qp = some_qp();
	if (qp && (!qp->qp->srq || careless()))
		receive(qp, NULL, 1 + below(LONGEST_LIST));
}

void post_shared_receives(void)
{
	struct srq *srq = &world.srqs[below(SRQS)];
	if (srq->srq)
		receive(NULL, srq, 1 + below(LONGEST_LIST));
}
