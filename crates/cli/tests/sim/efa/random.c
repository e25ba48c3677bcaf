/* Random posts and polls on an EFA, careless ones among them. It prints each result, so that two
 * drivers can be compared. An EFA keeps no order, so each round's completions are sorted, and a round
 * has one request at most that takes a receive. Usage: random SEED ROUNDS. It needs rdma-core 65. */
#include <errno.h>
#include <infiniband/efadv.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define MUST(it) ((it) ? (void)0 : (printf("line %d: %s (errno %d)\n", __LINE__, #it, errno), exit(1)))
enum { QKEY = 0x1234, SLOT = 128, SLOTS = 64, HALF = SLOT * SLOTS, LINE = 160, THREADS = 3 };

static struct ibv_context *context;
static struct ibv_pd *pd, *domain;
static struct ibv_mr *mr;
static struct ibv_ah *ah;
static struct ibv_cq_ex *cq;
static struct ibv_qp *qp;
static struct ibv_qp_ex *ex;
static struct ibv_qp_cap cap;
static struct ibv_comp_channel *channel;
/* What is sent and read, then what is written, then what is received. */
static unsigned char memory[3 * HALF];
static unsigned flags, signals_all, expected, receives, messages;
static uint64_t next_id = 0xabcd000000000000;

static unsigned below(unsigned limit) { return (unsigned)random() % limit; }

static void move(struct ibv_qp *it, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = {.qp_state = state, .port_num = 1, .qkey = QKEY};
	MUST(!ibv_modify_qp(it, &attr, IBV_QP_STATE | mask));
}

static void start(void)
{
	move(qp, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
	move(qp, IBV_QPS_RTR, 0);
	move(qp, IBV_QPS_RTS, IBV_QP_SQ_PSN);
}

static void create(int may_share)
{
	struct ibv_pd *in = may_share || below(2) ? pd : domain;
	struct ibv_cq_init_attr_ex cq_attr = {.cqe = 128, .channel = channel, .wc_flags = IBV_WC_STANDARD_FLAGS,
		.comp_mask = in == domain ? IBV_CQ_INIT_ATTR_MASK_PD : 0, .parent_domain = domain};
	struct efadv_cq_init_attr efa_cq = {.wc_flags = EFADV_WC_EX_WITH_SGID | EFADV_WC_EX_WITH_IS_UNSOLICITED};
	MUST(cq = efadv_create_cq(context, &cq_attr, &efa_cq, sizeof efa_cq));
	flags = below(4), signals_all = below(2), receives = 0;
	struct ibv_qp_init_attr_ex attr = {.send_cq = ibv_cq_ex_to_cq(cq), .recv_cq = ibv_cq_ex_to_cq(cq),
		.qp_type = IBV_QPT_DRIVER, .sq_sig_all = signals_all, .pd = in,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = 0x1f};
	attr.cap = (struct ibv_qp_cap){32, 5, 1, 3, 16};
	attr.cap.max_send_sge += below(2), attr.cap.max_inline_data += 16 * below(5);
	struct efadv_qp_init_attr efa = {.flags = flags, .wr_flags = EFADV_WR_EX_WITH_PROCESSING_HINTS};
	MUST(qp = efadv_create_qp_ex(context, &attr, &efa, sizeof efa));
	ex = ibv_qp_to_qp_ex(qp), cap = attr.cap;
}

static struct ibv_sge entry(unsigned offset, unsigned length)
{
	return (struct ibv_sge){(uintptr_t)memory + offset, length, mr->lkey};
}

static unsigned send_flags(void)
{
	if (!below(150))
		return below(2) ? 0 : IBV_SEND_FENCE | IBV_SEND_SIGNALED;
	return signals_all && below(2) ? 0 : IBV_SEND_SIGNALED;
}

static void post_receives(void)
{
	struct ibv_sge list[4][4];
	struct ibv_recv_wr wr[4], *bad = NULL;
	unsigned count = 1 + below(4);
	for (unsigned n = 0; n < count; n++) {
		for (unsigned at = 0; at < 4; at++)
			list[n][at] = entry(2 * HALF + below(SLOTS - 1) * SLOT, at ? 2 * SLOT : 7);
		wr[n] = (struct ibv_recv_wr){next_id++, n + 1 < count ? &wr[n + 1] : NULL, list[n], below(20) ? 2 + below(2) : 4};
		if (!below(3))
			list[n][0].length = 2 * SLOT, wr[n].num_sge = 1;
	}
	int result = ibv_post_recv(qp, wr, &bad);
	receives += result ? bad - wr : count;
	printf("receive %d, %u posted\n", result, receives);
}

/* One request of ibv_wr_*. Returns how many completions it gives. */
static unsigned build(unsigned slot)
{
	unsigned kind = below(8), length = below(cap.max_inline_data + 1) + !below(200) * 81 % 100, immediate = random();
	uint64_t written = (uintptr_t)memory + HALF + slot * SLOT;
	uint32_t rkey = mr->rkey + !below(100), qkey = QKEY;
	int is_unsolicited = flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV, extra = 0;
	length %= SLOT;
	if (kind < 3 && !(kind == 2 && is_unsolicited) && (messages || !receives))
		kind = 3;
	ex->wr_id = next_id++, ex->wr_flags = send_flags();
	if (kind < 3)
		rkey = mr->rkey, extra = 1, messages += !(kind == 2 && is_unsolicited);
	else if (!below(100))
		qkey++;
	switch (kind) {
	case 0: ibv_wr_send(ex); break;
	case 1: ibv_wr_send_imm(ex, immediate); break;
	case 2: ibv_wr_rdma_write_imm(ex, rkey, written, immediate); break;
	case 4: ibv_wr_rdma_read(ex, rkey, (uintptr_t)memory + below(HALF - SLOT)); break;
	default: ibv_wr_rdma_write(ex, rkey, written);
	}
	unsigned from = kind == 4 ? HALF + slot * SLOT : below(HALF - SLOT), way = below(2);
	int is_inline = kind < 2 || (kind != 4 && flags & EFADV_QP_FLAGS_INLINE_WRITE) ? below(2) : !below(300);
	struct ibv_sge list[2] = {entry(from, length), entry(3, 9)};
	struct ibv_data_buf pieces[2] = {{memory + from, length / 2}, {memory + 5, length - length / 2}};
	if (is_inline && way)
		ibv_wr_set_inline_data(ex, memory + from, length);
	else if (is_inline)
		ibv_wr_set_inline_data_list(ex, 2, pieces);
	else if (way)
		ibv_wr_set_sge(ex, mr->lkey, list[0].addr, length);
	else
		ibv_wr_set_sge_list(ex, kind < 2 ? below(3) : 1 + !below(300), list);
	if (!below(4))
		efadv_wr_set_processing_hints(efadv_qp_from_ibv_qp_ex(ex), below(2));
	ibv_wr_set_ud_addr(ex, ah, qp->qp_num, qkey);
	return 1 + extra;
}

static void post_batch(void)
{
	unsigned count = below(36), completions = 0;
	ibv_wr_start(ex);
	for (unsigned slot = 0; slot < count; slot++)
		completions += build(slot);
	int result = below(15) ? ibv_wr_complete(ex) : (ibv_wr_abort(ex), -1);
	printf("batch of %u: %d\n", count, result);
	if (!result)
		expected += completions, receives -= messages;
}

/* All but the first go to a wrong Q_Key, so that the order cannot matter. */
static void post_list(void)
{
	struct ibv_sge list[36][3];
	struct ibv_send_wr wr[36] = {0}, *bad = NULL;
	unsigned count = 1 + below(36), arrives = receives > 0;
	for (unsigned n = 0; n < count; n++) {
		for (unsigned at = 0; at < 3; at++) {
			unsigned from = below(HALF - SLOT);
			list[n][at] = entry(from, below(cap.max_inline_data / 2 + 1) + 60 * !below(200));
		}
		wr[n].wr_id = next_id++, wr[n].next = n + 1 < count ? &wr[n + 1] : NULL, wr[n].sg_list = list[n];
		wr[n].num_sge = below(100) ? below(cap.max_send_sge + 1) : 3;
		wr[n].opcode = below(200) ? IBV_WR_SEND + below(2) : IBV_WR_RDMA_WRITE;
		wr[n].send_flags = send_flags();
		wr[n].send_flags |= below(2) * IBV_SEND_INLINE, wr[n].imm_data = random();
		wr[n].wr.ud.ah = ah, wr[n].wr.ud.remote_qpn = qp->qp_num, wr[n].wr.ud.remote_qkey = QKEY + (n || !arrives);
	}
	int result = ibv_post_send(qp, wr, &bad);
	unsigned posted = result ? bad - wr : count;
	printf("list of %u: %d after %u\n", count, result, posted);
	arrives &= posted > 0, expected += posted + arrives, receives -= arrives;
}

static void describe(char *line, const struct ibv_wc *wc)
{
	int has_message = wc->opcode & IBV_WC_RECV && !wc->status;
	line += sprintf(line, "%lx status %d/%u opcode %d flags %u qp %d", wc->wr_id, wc->status, wc->vendor_err,
			wc->opcode, wc->wc_flags, wc->qp_num == qp->qp_num);
	if (has_message)
		sprintf(line, " bytes %u imm %x from %x/%d", wc->byte_len, wc->wc_flags ? wc->imm_data : 0, wc->slid, wc->src_qp == qp->qp_num);
}

static unsigned poll_extended(char (*lines)[LINE])
{
	struct efadv_cq *efa = efadv_cq_from_ibv_cq_ex(cq);
	unsigned found = 0;
	int result = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0});
	for (; !result; result = ibv_next_poll(cq), found++) {
		union ibv_gid gid;
		struct ibv_wc wc = {.wr_id = cq->wr_id, .status = cq->status, .opcode = ibv_wc_read_opcode(cq),
			.vendor_err = ibv_wc_read_vendor_err(cq), .byte_len = ibv_wc_read_byte_len(cq),
			.imm_data = ibv_wc_read_imm_data(cq), .qp_num = ibv_wc_read_qp_num(cq), .slid = ibv_wc_read_slid(cq),
			.src_qp = ibv_wc_read_src_qp(cq), .wc_flags = ibv_wc_read_wc_flags(cq)};
		describe(lines[found], &wc);
		sprintf(strchr(lines[found], 0), " unsolicited %d gid %d", efadv_wc_is_unsolicited(efa),
			wc.opcode == IBV_WC_RECV && !wc.status ? efadv_wc_read_sgid(efa, &gid) : 1);
	}
	MUST(result == ENOENT);
	if (found)
		ibv_end_poll(cq);
	return found;
}

/* It sleeps whenever the CQ is empty, so a lost event is a hang. */
static void collect(void)
{
	char lines[128][LINE];
	unsigned found = 0, is_extended = below(2), is_armed = 0;
	while (found < expected) {
		struct ibv_wc wc[5];
		int more = is_extended ? (int)poll_extended(lines + found) : ibv_poll_cq(ibv_cq_ex_to_cq(cq), 5, wc);
		MUST(more >= 0);
		for (int at = 0; at < more && !is_extended; at++)
			describe(lines[found + at], &wc[at]);
		found += more;
		struct ibv_cq *woken;
		void *user;
		if (!more && (is_armed = !is_armed))
			MUST(!ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 0));
		else if (!more)
			MUST(!ibv_get_cq_event(channel, &woken, &user)), ibv_ack_cq_events(woken, 1);
	}
	qsort(lines, found, LINE, (int (*)(const void *, const void *))strcmp);
	uint32_t sum = 0;
	for (unsigned at = 0; at < sizeof memory; at++)
		sum = sum * 31 + memory[at];
	for (unsigned at = 0; at < found; at++)
		puts(lines[at]);
	printf("memory %x\n", sum);
	expected = messages = 0;
}

/* Threads share one QP and its CQ, past the wrap of the doorbell. */
enum { EACH = 23000 };
static _Atomic unsigned char seen[THREADS * EACH];
static _Atomic unsigned done;

static void *share(void *first)
{
	for (unsigned id = (uintptr_t)first, end = id + EACH; done < THREADS * EACH;) {
		struct ibv_wc wc[8];
		int result = EAGAIN;
		if (id < end) {
			ibv_wr_start(ex);
			ex->wr_id = id, ex->wr_flags = IBV_SEND_SIGNALED;
			ibv_wr_rdma_write(ex, mr->rkey, (uintptr_t)memory + HALF);
			ibv_wr_set_sge(ex, mr->lkey, (uintptr_t)memory, 8);
			ibv_wr_set_ud_addr(ex, ah, qp->qp_num, QKEY);
			result = ibv_wr_complete(ex);
			MUST(!result || result == ENOMEM);
			id += !result;
		}
		int found = ibv_poll_cq(ibv_cq_ex_to_cq(cq), 8, wc);
		MUST(found >= 0);
		for (int at = 0; at < found; at++, done++)
			MUST(!wc[at].status && wc[at].wr_id < THREADS * EACH && !seen[wc[at].wr_id]++);
		if (result && !found)
			nanosleep(&(struct timespec){0, 20000}, NULL);
	}
	return NULL;
}

static void destroy(void) { MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(ibv_cq_ex_to_cq(cq))); }

/* Where libefa is no guide: it keeps its phase over a reset, and may give a dead QP's wr_id. */
static void start_afresh(void)
{
	struct ibv_wc wc;
	for (int round = 0; round < 40; round++)
		post_batch(), collect();
	receives ? (void)0 : post_receives();
	move(qp, IBV_QPS_ERR, 0), move(qp, IBV_QPS_RESET, 0), start();
	for (; receives; receives--)
		MUST(ibv_poll_cq(ibv_cq_ex_to_cq(cq), 1, &wc) == -EINVAL);
	for (int round = 0; round < 40; round++)
		post_receives(), post_batch(), collect();
}

int main(int count, char **words)
{
	MUST(count == 3);
	srandom(atoi(words[1]));
	for (unsigned at = 0; at < HALF; at++)
		memory[at] = random();
	struct ibv_ah_attr path = {.is_global = 1, .port_num = 1};
	MUST((context = ibv_open_device(*ibv_get_device_list(NULL))) && (pd = ibv_alloc_pd(context)));
	struct ibv_parent_domain_init_attr parent = {.pd = pd, .td = ibv_alloc_td(context, &(struct ibv_td_init_attr){0})};
	MUST((domain = ibv_alloc_parent_domain(context, &parent)) && (channel = ibv_create_comp_channel(context)));
	MUST((mr = ibv_reg_mr(pd, memory, sizeof memory, 7)) && !ibv_query_gid(context, 1, 0, &path.grh.dgid));
	MUST(ah = ibv_create_ah(pd, &path));
	if (!strcmp(words[2], "threads")) {
		pthread_t threads[THREADS];
		create(1), start();
		for (uintptr_t nth = 0; nth < THREADS; nth++)
			MUST(!pthread_create(&threads[nth], NULL, share, (void *)(nth * EACH)));
		for (int nth = 0; nth < THREADS; nth++)
			pthread_join(threads[nth], NULL);
	} else if (!strcmp(words[2], "reset")) {
		create(0), start(), start_afresh();
	}
	for (int rounds = atoi(words[2]); rounds > 0; destroy()) {
		create(0), post_receives(), post_batch(), post_list(), collect(), start();
		for (int left = 40; left--; rounds--) {
			if (!below(3))
				post_receives();
			below(3) ? post_batch() : post_list();
			collect();
		}
		printf("solicited %d\n", ibv_req_notify_cq(ibv_cq_ex_to_cq(cq), 1));
		move(qp, IBV_QPS_ERR, 0), expected = receives, collect();
	}
	puts("the end");
	return ibv_close_device(context);
}
