/* Creating, querying, changing and destroying objects. */
#include "rig.h"
#include <dirent.h>
#include <sys/mman.h>
#include <time.h>

void device_port_gid_and_pkey_queries(void)
{
	struct ibv_context *context = open_end().context;
	struct ibv_device_attr_ex device;
	EQUAL(ibv_query_device_ex(context, NULL, &device), 0);
	EQUAL(device.orig_attr.phys_port_cnt, 1);
	EQUAL(device.orig_attr.node_guid, ibv_get_device_guid(context->device));

	struct ibv_port_attr port;
	EQUAL(ibv_query_port(context, 2, &port), EINVAL);
	EQUAL(ibv_query_port(context, 1, &port), 0);
	EQUAL(port.state, IBV_PORT_ACTIVE);
	bool roce = is_roce(context);
	EQUAL(port.lid, roce ? 0 : 1);

	union ibv_gid gid;
	struct ibv_gid_entry entries[8];
	EQUAL(ibv_query_gid_table(context, entries, 8, 0), roce ? 4 : 1);
	EQUAL(entries[roce].gid_type, roce ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB);
	EQUAL(ibv_query_gid(context, 1, 0, &gid), 0);
	EQUAL(gid.global.interface_id, device.orig_attr.node_guid);
	EQUAL(ibv_query_gid_ex(context, 1, port.gid_tbl_len - 1, entries, 0), ENODATA);
	CHECK(ibv_query_gid(context, 1, port.gid_tbl_len, &gid));

	__be16 pkey;
	EQUAL(ibv_query_pkey(context, 1, 0, &pkey), 0);
	EQUAL(pkey, 0xffff);
	EQUAL(ibv_get_pkey_index(context, 1, pkey), 0);
	CHECK(ibv_query_pkey(context, 1, port.pkey_tbl_len, &pkey));
}

void transitions_need_their_attributes(void)
{
	struct end end = open_end();
	struct ibv_qp_attr attr = attributes_for(card_of(&end)), bad = attr;
	EQUAL(move(end.qp, attr, IBV_QPS_RTR, TO_RTR), EINVAL);
	EQUAL(move(end.qp, attr, IBV_QPS_INIT, TO_INIT | IBV_QP_SQ_PSN), EINVAL);
	bad.pkey_index = 1;
	bad.path_mtu = 0;
	bad.max_rd_atomic = 17;
	enum ibv_qp_state states[] = {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
	int masks[] = {0, TO_INIT, TO_RTR, TO_RTS};
	for (int step = 1; step < 4; step++) {
		for (int bit = IBV_QP_STATE << 1; bit <= IBV_QP_DEST_QPN; bit <<= 1)
			if (masks[step] & bit)
				EQUAL(move(end.qp, attr, states[step], masks[step] ^ bit), EINVAL);
		EQUAL(move(end.qp, bad, states[step], masks[step]), EINVAL);
		EQUAL(state_of(end.qp), states[step - 1]);
		EQUAL(move(end.qp, attr, states[step], masks[step]), 0);
		EQUAL(state_of(end.qp), states[step]);
	}
	EQUAL(move(end.qp, attr, IBV_QPS_INIT, TO_INIT), EINVAL);
	EQUAL(ibv_modify_qp(end.qp, &attr, IBV_QP_MIN_RNR_TIMER), 0);
	EQUAL(move(end.qp, attr, IBV_QPS_ERR, IBV_QP_STATE), 0);
	EQUAL(move(end.qp, attr, IBV_QPS_RTS, IBV_QP_STATE), EINVAL);
	EQUAL(move(end.qp, attr, IBV_QPS_RESET, IBV_QP_STATE), 0);
}

void a_qp_reports_what_was_set(void)
{
	struct end a, b;
	open_pair(&a, &b);
	post(&a, IBV_WR_RDMA_WRITE, 3000, card_of(&b), 0);
	EQUAL(next_completion(&a).status, IBV_WC_SUCCESS);

	struct ibv_qp_attr got, set = attributes_for(card_of(&b));
	struct ibv_qp_init_attr init;
	EQUAL(ibv_query_qp(a.qp, &got, TO_INIT | TO_RTR | TO_RTS | IBV_QP_CAP, &init), 0);
#define SAME(field) EQUAL(got.field, set.field)
	SAME(dest_qp_num), SAME(path_mtu), SAME(port_num), SAME(rq_psn), SAME(timeout), SAME(retry_cnt);
	SAME(rnr_retry), SAME(min_rnr_timer), SAME(max_rd_atomic), SAME(max_dest_rd_atomic);
	SAME(ah_attr.dlid), SAME(ah_attr.is_global), SAME(ah_attr.grh.dgid.global.interface_id);
	EQUAL(got.qp_access_flags | IBV_ACCESS_LOCAL_WRITE, ALL_RIGHTS);
	/* Three packets of the path's MTU, across the 24-bit wrap. */
	EQUAL(got.sq_psn, 1);
	CHECK(init.cap.max_send_wr >= 64 && init.cap.max_recv_wr >= 64 && init.cap.max_recv_sge >= 1);
}

void objects_in_use_are_busy(void)
{
	struct end end = open_device("mlx5_0", 15);
	CHECK(end.srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){.attr = {8, 1}}));
	add_qp(&end, IBV_QPT_RC);
	EQUAL(ibv_destroy_cq(end.cq), EBUSY);
	EQUAL(ibv_destroy_srq(end.srq), EBUSY);
	EQUAL(ibv_destroy_comp_channel(end.channel), EBUSY);
	EQUAL(ibv_destroy_qp(end.qp), 0);
	EQUAL(ibv_destroy_srq(end.srq), 0);
	EQUAL(ibv_dealloc_pd(end.pd), EBUSY);
	EQUAL(ibv_dereg_mr(end.mr), 0);
	EQUAL(ibv_dealloc_pd(end.pd), 0);
	EQUAL(ibv_destroy_cq(end.cq), 0);
	EQUAL(ibv_destroy_comp_channel(end.channel), 0);
	EQUAL(ibv_close_device(end.context), 0);
}

void registration_checks_its_arguments(void)
{
	struct end end = open_end();
	REFUSED(ibv_reg_mr(end.pd, end.buffer, 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	REFUSED(ibv_reg_mr(end.pd, end.buffer, 0, 0), EINVAL);
	REFUSED(ibv_reg_mr(end.pd, end.buffer, SIZE_MAX, 0), EINVAL);
	REFUSED(ibv_reg_mr_iova(end.pd, end.buffer, 64, 0x10001, 0), EINVAL);
	char *constant = mmap(NULL, 1 << 17, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	REFUSED(ibv_reg_mr(end.pd, constant, 64, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	CHECK(ibv_reg_mr(end.pd, constant, 64, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING));
	EQUAL(munmap(constant + (1 << 16), 1 << 16), 0);
	REFUSED(ibv_reg_mr(end.pd, constant, 1 << 17, 0), EFAULT);
}

void a_region_is_addressed_by_its_iova(void)
{
	struct end a, b;
	open_pair(&a, &b);
	struct ibv_mr *mr = ibv_reg_mr_iova(b.pd, b.buffer + 0x1100, 64, 0x700001100, ALL_RIGHTS);
	CHECK(mr);
	strcpy(a.buffer, "iova");
	post(&a, IBV_WR_RDMA_WRITE, 4, (struct card){.rkey = mr->rkey, .address = 0x700001108}, 0);
	EQUAL(next_completion(&a).status, IBV_WC_SUCCESS);
	CHECK(!strcmp(b.buffer + 0x1108, "iova"));
}

static int status_of_write(struct end *a, struct end *b, size_t offset)
{
	add_qp(a, IBV_QPT_RC);
	add_qp(b, IBV_QPT_RC);
	connect_ends(a, b);
	struct card target = card_of(b);
	target.address += offset;
	post(a, IBV_WR_RDMA_WRITE, 8, target, 0);
	return next_completion(a).status;
}

void reregistration_changes_range_rights_and_domain(void)
{
	struct end a = open_end(), b = open_end();
	EQUAL(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b.buffer + 4096, 4096, 0), 0);
	EQUAL(status_of_write(&a, &b, 0), IBV_WC_REM_ACCESS_ERR);
	EQUAL(status_of_write(&a, &b, 4096), IBV_WC_SUCCESS);
	EQUAL(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ), 0);
	EQUAL(status_of_write(&a, &b, 4096), IBV_WC_REM_ACCESS_ERR);
	struct ibv_pd *other = ibv_alloc_pd(b.context);
	EQUAL(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS, other, NULL, 0, ALL_RIGHTS), 0);
	EQUAL(status_of_write(&a, &b, 4096), IBV_WC_REM_ACCESS_ERR);
	b.pd = other;
	EQUAL(status_of_write(&a, &b, 4096), IBV_WC_SUCCESS);
	struct ibv_mr stale = *b.mr;
	EQUAL(ibv_dereg_mr(b.mr), 0);
	b.mr = &stale;
	EQUAL(status_of_write(&a, &b, 4096), IBV_WC_REM_ACCESS_ERR);
}

void thread_and_parent_domains_carry_traffic(void)
{
	struct end a = open_end(), b = open_end();
	struct ibv_td *td = ibv_alloc_td(a.context, &(struct ibv_td_init_attr){0});
	CHECK(td);
	CHECK(a.pd = ibv_alloc_parent_domain(a.context, &(struct ibv_parent_domain_init_attr){.pd = a.pd, .td = td}));
	EQUAL(status_of_write(&a, &b, 0), IBV_WC_SUCCESS);
	EQUAL(ibv_dealloc_td(td), EBUSY);
	EQUAL(ibv_destroy_qp(a.qp), 0);
	EQUAL(ibv_dealloc_pd(a.pd), 0);
	EQUAL(ibv_dealloc_td(td), 0);
}

static void send_datagram(struct end *from, struct ibv_ah *ah, uint32_t qpn, const char *text)
{
	struct ibv_sge entry = {(uintptr_t)strcpy(from->buffer, text), strlen(text), from->mr->lkey};
	struct ibv_send_wr *bad, wr = {.sg_list = &entry, .num_sge = 1, .opcode = IBV_WR_SEND, .wr.ud = {ah, qpn, QKEY}};
	CHECK(ah);
	EQUAL(ibv_post_send(from->qp, &wr, &bad), 0);
}

void a_reply_goes_back_through_an_ah_made_from_the_completion(void)
{
	struct end a = open_device("mlx5_0", 15), b = open_device("mlx5_0", 15);
	add_qp(&a, IBV_QPT_UD);
	add_qp(&b, IBV_QPT_UD);
	connect_ends(&a, &b);
	for (int index = 0; index < (is_roce(a.context) ? 4 : 1); index++) {
		struct ibv_ah_attr path = card_of(&b).path;
		path.is_global = 1;
		path.grh.sgid_index = index;
		EQUAL(ibv_query_gid(b.context, 1, index, &path.grh.dgid), 0);
		post_receive(&a, 1024, 100);
		post_receive(&b, 1024, 100);
		send_datagram(&a, ibv_create_ah(a.pd, &path), b.qp->qp_num, "ping");
		struct ibv_wc wc = next_completion(&b);
		EQUAL(wc.byte_len, 44);
		EQUAL(wc.wc_flags, IBV_WC_GRH);
		struct ibv_ah *back = ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)(b.buffer + 1024), 1);
		send_datagram(&b, back, wc.src_qp, "pong");
		EQUAL(next_completion(&a).src_qp, b.qp->qp_num);
		CHECK(!strcmp(a.buffer + 1064, "pong"));
		EQUAL(ibv_destroy_ah(back), 0);
	}
}

void a_failed_datagram_stops_only_the_send_queue(void)
{
	struct end a = open_device("mlx5_0", 15), b = open_device("mlx5_0", 15);
	add_qp(&a, IBV_QPT_UD);
	add_qp(&b, IBV_QPT_UD);
	connect_ends(&a, &b);
	struct ibv_ah_attr path = card_of(&b).path;
	struct ibv_ah *from_a = ibv_create_ah(a.pd, &path), *from_b = ibv_create_ah(b.pd, &path);
	post_receive(&a, 1024, 100);
	post_receive(&b, 1024, 100);
	a.mr->lkey ^= 0x5a00;
	send_datagram(&a, from_a, b.qp->qp_num, "bad key");
	a.mr->lkey ^= 0x5a00;
	send_datagram(&a, from_a, b.qp->qp_num, "flushed");
	EQUAL(next_completion(&a).status, IBV_WC_LOC_PROT_ERR);
	EQUAL(next_completion(&a).status, IBV_WC_WR_FLUSH_ERR);
	EQUAL(state_of(a.qp), IBV_QPS_SQE);
	send_datagram(&b, from_b, a.qp->qp_num, "arrives");
	EQUAL(next_completion(&a).status, IBV_WC_SUCCESS);
	EQUAL(move(a.qp, (struct ibv_qp_attr){0}, IBV_QPS_RTS, IBV_QP_STATE), 0);
	send_datagram(&a, from_a, b.qp->qp_num, "mended");
	EQUAL(next_completion(&b).status, IBV_WC_SUCCESS);
	CHECK(!strcmp(b.buffer + 1064, "mended"));
}

void queues_keep_to_the_limits_of_the_device(void)
{
	struct end end = open_device("mlx5_0", 15);
	struct ibv_device_attr_ex device;
	EQUAL(ibv_query_device_ex(end.context, NULL, &device), 0);
	struct ibv_device_attr most = device.orig_attr;
	REFUSED(ibv_create_cq(end.context, most.max_cqe + 1, NULL, NULL, 0), EINVAL);
	REFUSED(ibv_create_cq(end.context, 1, NULL, NULL, end.context->num_comp_vectors), EINVAL);

	struct ibv_modify_cq_attr change = {IBV_CQ_ATTR_MODERATE, {16, device.cq_mod_caps.max_cq_period}};
	CHECK(change.moderate.cq_period);
	EQUAL(ibv_modify_cq(end.cq, &change), 0);
	change.moderate.cq_period++;
	EQUAL(ibv_modify_cq(end.cq, &change), EINVAL);

	struct ibv_srq_init_attr shared = {.attr = {most.max_srq_wr, most.max_srq_sge}};
	CHECK(ibv_create_srq(end.pd, &shared));
	REFUSED(ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){.attr = {most.max_srq_wr + 1, 1}}), EINVAL);

	struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .qp_type = IBV_QPT_RC};
	init.cap = (struct ibv_qp_cap){1, most.max_qp_wr, most.max_sge, most.max_sge};
	CHECK(ibv_create_qp(end.pd, &init));
	init.cap = (struct ibv_qp_cap){most.max_qp_wr + 1, 1, 1, 1};
	REFUSED(ibv_create_qp(end.pd, &init), EINVAL);
	init.cap = (struct ibv_qp_cap){1, most.max_qp_wr + 1, 1, 1};
	REFUSED(ibv_create_qp(end.pd, &init), EINVAL);
}

void unsupported_verbs_fail_like_the_kernel(void)
{
	struct end end = open_device("mlx5_0", 15);
	add_qp(&end, IBV_QPT_UD);
	REFUSED(ibv_reg_mr(end.pd, end.buffer, 64, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
	struct ibv_qp_init_attr raw = {.send_cq = end.cq, .recv_cq = end.cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RAW_PACKET};
	struct ibv_port_attr port;
	EQUAL(ibv_query_port(end.context, 1, &port), 0);
	if (port.link_layer == IBV_LINK_LAYER_INFINIBAND)
		REFUSED(ibv_create_qp(end.pd, &raw), EOPNOTSUPP);
	EQUAL(ibv_attach_mcast(end.qp, &(union ibv_gid){{0xff}}, 0xc001), EOPNOTSUPP);
	REFUSED(mlx5dv_open_device(end.context->device, &(struct mlx5dv_context_attr){MLX5DV_CONTEXT_FLAGS_DEVX}), EOPNOTSUPP);
}

static int open_descriptors(void)
{
	int count = 0;
	DIR *directory = opendir("/proc/self/fd");
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

void churn_leaks_no_descriptor(void)
{
	int before = 0;
	for (int round = 0; round < 50; round++) {
		struct end end = open_end();
		EQUAL(ibv_destroy_qp(end.qp), 0);
		EQUAL(ibv_destroy_cq(end.cq), 0);
		EQUAL(ibv_destroy_comp_channel(end.channel), 0);
		EQUAL(ibv_close_device(end.context), 0);
		if (!round)
			before = open_descriptors();
	}
	EQUAL(open_descriptors(), before);
}

void two_devices_reach_each_other(void)
{
	struct end a = open_device("mlx5_0", 15), b = open_device("mlx5_1", 15);
	CHECK(ibv_get_device_guid(a.context->device) != ibv_get_device_guid(b.context->device));
	strcpy(a.buffer, "across");
	EQUAL(status_of_write(&a, &b, 0), IBV_WC_SUCCESS);
	CHECK(!strcmp(b.buffer, "across"));
}

static int blueflame_size(void)
{
	struct mlx5dv_qp qp = {0};
	EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {open_end().qp, &qp}}, MLX5DV_OBJ_QP), 0);
	return qp.bf.size;
}

void blueflame_is_there(void)
{
	EQUAL(blueflame_size(), 256);
}

void blueflame_is_absent(void)
{
	EQUAL(blueflame_size(), 0);
}

/* The wall-clock stamp of a fresh completion, as libmlx5 reports it. */
static uint64_t wall_clock_stamp(bool real_time)
{
	struct end end = open_end();
	struct mlx5dv_context caps = {0};
	EQUAL(mlx5dv_query_device(end.context, &caps), 0);
	EQUAL(!!(caps.flags & MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS), real_time);
	struct ibv_cq_init_attr_ex init = {.cqe = 15, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(end.context, &init);
	CHECK(cq);
	end.cq = ibv_cq_ex_to_cq(cq);
	add_qp(&end, IBV_QPT_RC);
	connect_with(&end, attributes_for(card_of(&end)));
	post(&end, IBV_WR_RDMA_WRITE, 0, card_of(&end), 0);
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}))
		;
	return ibv_wc_read_completion_wallclock_ns(cq);
}

static void check_within(time_t start, time_t stamp)
{
	/* time() follows a coarse clock, so it can be a second behind. */
	CHECK(start <= stamp && stamp <= time(NULL) + 1);
}

void timestamps_are_real_time(void)
{
	time_t start = time(NULL);
	check_within(start, wall_clock_stamp(true) >> 32);
}

void timestamps_are_only_free_running(void)
{
	time_t start = time(NULL);
	check_within(start, wall_clock_stamp(false) / 1000000000);
}
