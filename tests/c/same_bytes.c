// DC, XRC, windows, frames and timestamps: ringbell and libmlx5 get the same input, and must agree.

#include "link.h"

// A QP of libmlx5 that stays in RESET, so the device ignores what is posted to it.
struct twin {
    ringbell_cq *cq;
    struct ibv_pd *pd;
    struct ibv_qp *qp;
    struct ibv_qp_ex *builder;
    struct ibv_ah *path;
    struct mlx5dv_qp rings;
    struct mlx5dv_ah vector;
};

// On InfiniBand there is no Ethernet twin, and this gives false.
static bool open_twin(struct twin *it, uint32_t transport, uint64_t operations)
{
    *it = (struct twin){0};
    OK(ringbell_cq_create(device(), 16, 0, &it->cq));
    struct ibv_cq *cq = ringbell_cq_verbs(it->cq);
    struct ibv_port_attr port;
    EQUAL(ibv_query_port(cq->context, 1, &port), 0);
    bool ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    if (transport == RINGBELL_ETHERNET && !ethernet) {
        OK(ringbell_cq_destroy(it->cq));
        return false;
    }
    it->pd = ibv_alloc_pd(cq->context);
    struct ibv_qp_init_attr_ex shape = {
        .send_cq = cq, .recv_cq = cq, .qp_type = transport, .pd = it->pd, .send_ops_flags = operations,
        .cap = {.max_send_wr = 16, .max_send_sge = MAX_SLICES, .max_inline_data = MAX_INLINE},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS};
    struct mlx5dv_qp_init_attr dc = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                     .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI};
    CHECK((it->qp = mlx5dv_create_qp(cq->context, &shape, transport == RINGBELL_DC ? &dc : NULL)));
    if (transport == RINGBELL_ETHERNET) {
        // libmlx5 learns from the port that it may offload checksums.
        struct ibv_qp_attr there = {.qp_state = IBV_QPS_INIT, .port_num = 1}, back = {0};
        EQUAL(ibv_modify_qp(it->qp, &there, IBV_QP_STATE | IBV_QP_PORT), 0);
        EQUAL(ibv_modify_qp(it->qp, &back, IBV_QP_STATE), 0);
    }
    struct ibv_ah_attr route = {.dlid = 1, .sl = 3, .port_num = 1, .is_global = ethernet};
    EQUAL(ibv_query_gid(cq->context, 1, 0, &route.grh.dgid), 0);
    CHECK((it->path = ibv_create_ah(it->pd, &route)));
    struct mlx5dv_obj objects = {.qp = {it->qp, &it->rings}, .ah = {it->path, &it->vector}};
    EQUAL(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_AH), 0);

    describe_rings(transport);
    rings.send_ring.qp_number = it->qp->qp_num;
    rings.send_ring.flags = RINGBELL_SQ_WINDOWS;
    attach_qp();
    ibv_wr_start(it->builder = ibv_qp_to_qp_ex(it->qp));
    it->builder->wr_flags = IBV_SEND_SIGNALED;
    return true;
}

static void compare_and_close(struct twin *it)
{
    // libmlx5 gives a QP the call that rings only in RTS, so this borrows it from one that is.
    struct end ready = open_end((ringbell_qp_options){.transport = RINGBELL_UD}, 0);
    EQUAL(ibv_qp_to_qp_ex(ringbell_qp_verbs(ready.qp))->wr_complete(it->builder), 0);
    close_end(&ready);
    EQUAL(rung(), be32toh(it->rings.dbrec[1]));
    CHECK(rung());
    for (uint32_t at = 0; at < 64 * rung(); at++) {
        uint8_t ours = nic.sends[at / 64][at % 64], theirs = ((uint8_t *)it->rings.sq.buf)[at];
        if (ours != theirs)
            failed(__FILE__, __LINE__, "byte %u of opcode %#x on type %u is %#x, and libmlx5's is %#x", at,
                   nic.sends[0][3], it->qp->qp_type, ours, theirs);
    }
    CHECK(!ibv_destroy_qp(it->qp) && !ibv_destroy_ah(it->path) && !ibv_dealloc_pd(it->pd));
    OK(ringbell_cq_destroy(it->cq));
}

static const uint64_t MESSAGES = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
                                 IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_SEND_WITH_INV;
static const uint64_t FETCHES =
    IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;

// `shape` is a count of slices, or above MAX_SLICES a count of inline bytes.
static void same_request(uint32_t transport, uint32_t operation, bool immediate, size_t shape)
{
    struct twin it;
    open_twin(&it, transport, MESSAGES | FETCHES);
    struct ibv_qp_ex *qp = it.builder;
    uint64_t remote = rings.remote.address;
    if (operation == RINGBELL_OP_SEND)
        immediate ? ibv_wr_send_imm(qp, htobe32(5)) : ibv_wr_send(qp);
    else if (operation == RINGBELL_OP_WRITE)
        immediate ? ibv_wr_rdma_write_imm(qp, REMOTE_KEY, remote, htobe32(5)) : ibv_wr_rdma_write(qp, REMOTE_KEY, remote);
    else if (operation == RINGBELL_OP_SEND_INVALIDATE)
        ibv_wr_send_inv(qp, 0x1234);
    else if (operation == RINGBELL_OP_READ)
        ibv_wr_rdma_read(qp, REMOTE_KEY, remote);
    else if (operation == RINGBELL_OP_FETCH_ADD)
        ibv_wr_atomic_fetch_add(qp, REMOTE_KEY, remote, 0x0102030405060708);
    else
        ibv_wr_atomic_cmp_swp(qp, REMOTE_KEY, remote, 0x1112131415161718, 0x0102030405060708);

    ringbell_destination to;
    if (transport == RINGBELL_DC) {
        mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), it.path, 0xabcdef, 0x2122232425262728);
        OK(ringbell_destination_init_dc(it.vector.av, 0xabcdef, 0x2122232425262728, &to));
    } else if (transport == RINGBELL_XRC) {
        ibv_wr_set_xrc_srqn(qp, 0xabcdef);
        OK(ringbell_destination_init_xrc(0xabcdef, &to));
    }

    ringbell_slice slices[MAX_SLICES];
    struct ibv_sge list[MAX_SLICES];
    for (size_t i = 0; i < MAX_SLICES; i++) {
        slices[i] = slice_of(rings.region, 100 * i, 8 + i);
        list[i] = (struct ibv_sge){rings.registration.address + 100 * i, 8 + i, LOCAL_KEY};
    }
    bool copies = shape > MAX_SLICES;
    for (size_t i = 0; i < MAX_INLINE; i++)
        nic.memory[i] = i + 1;
    copies ? ibv_wr_set_inline_data(qp, nic.memory, shape) : ibv_wr_set_sge_list(qp, shape, list);
    OK(ringbell_post(rings.sq, &SIZED(ringbell_request, .operation = operation, .key = 0x1234, .slices = slices,
                                      .flags = RINGBELL_SIGNAL | (immediate ? RINGBELL_IMMEDIATE(5) : 0),
                                      .slice_count = copies ? 0 : shape, .piece_count = copies,
                                      .pieces = &(ringbell_piece){nic.memory, shape}, .remote = &rings.to,
                                      .destination = &to, .value = 0x0102030405060708,
                                      .expected = 0x1112131415161718)));
    compare_and_close(&it);
}

CASE(dc_and_xrc_requests_are_libmlx5s)
{
    static const uint32_t transports[] = {RINGBELL_DC, RINGBELL_XRC, RINGBELL_RC};
    static const size_t shapes[] = {0, 1, MAX_SLICES, 12, 13, MAX_INLINE};
    for (const uint32_t *transport = transports; transport < transports + COUNT(transports); transport++) {
        for (size_t i = 0; i < 2 * COUNT(shapes); i++) {
            same_request(*transport, RINGBELL_OP_SEND, i % 2, shapes[i / 2]);
            same_request(*transport, RINGBELL_OP_WRITE, i % 2, shapes[i / 2]);
        }
        same_request(*transport, RINGBELL_OP_SEND_INVALIDATE, false, 1);
        same_request(*transport, RINGBELL_OP_READ, false, 2);
        same_request(*transport, RINGBELL_OP_FETCH_ADD, false, 1);
        same_request(*transport, RINGBELL_OP_COMPARE_SWAP, false, 1);
    }
}

// Then a SEND, fenced or not, shows that the same fence follows.
static void same_change(uint32_t operation, size_t length, uint32_t access, bool fenced)
{
    struct twin it;
    open_twin(&it, RINGBELL_RC, MESSAGES | IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV);
    ringbell_registration lent = rings.registration;
    ringbell_region *region;
    lent.access |= RINGBELL_ACCESS_WINDOWS, lent.flags = RINGBELL_REGION_DEVICE_MEMORY, lent.host = NULL;
    size_t size = ringbell_region_storage_size();
    OK(ringbell_region_attach(rings.table, &lent, storage(size), size, &region));
    ringbell_window window = {0x4567ff, 2};
    ringbell_binding binding;
    ringbell_remote_region remote;
    GIVES(NOT_BINDABLE, ringbell_window_binding(&window, rings.region, 0, 8, 0, &binding, &remote));
    OK(ringbell_window_binding(&window, region, 16, length,
                               access | RINGBELL_ACCESS_VIRTUAL_ADDRESS, &binding, &remote));
    EQUAL(remote.key, ibv_inc_rkey(0x4567ff));

    struct ibv_mw mw = {.context = it.pd->context, .pd = it.pd, .rkey = 0x4567ff, .type = IBV_MW_TYPE_2};
    struct ibv_mr mr = {.context = mw.context, .pd = it.pd, .addr = (void *)lent.address,
                        .length = lent.length, .lkey = LOCAL_KEY};
    struct ibv_mw_bind_info range = {&mr, lent.address + 16, length, access};
    if (operation == RINGBELL_OP_BIND)
        ibv_wr_bind_mw(it.builder, &mw, remote.key, &range);
    else
        ibv_wr_local_inv(it.builder, remote.key);
    it.builder->wr_flags = fenced ? IBV_SEND_FENCE : 0;
    ibv_wr_send(it.builder);
    ibv_wr_set_sge(it.builder, LOCAL_KEY, lent.address, 8);

    ringbell_slice word = slice_of(rings.region, 0, 8);
    OK(ringbell_post(rings.sq, &SIZED(ringbell_request, .operation = operation, .flags = RINGBELL_SIGNAL,
                                      .binding = &binding, .key = remote.key)));
    OK(ringbell_send(rings.sq, &word, 0, fenced ? RINGBELL_FENCE : 0));
    compare_and_close(&it);
}

CASE(window_requests_and_their_fence_are_libmlx5s)
{
    for (int fenced = 0; fenced < 2; fenced++) {
        same_change(RINGBELL_OP_BIND, 100, RINGBELL_ACCESS_REMOTE_READ, fenced);
        same_change(RINGBELL_OP_BIND, 1, RINGBELL_ACCESS_REMOTE_WRITE | RINGBELL_ACCESS_REMOTE_ATOMIC, fenced);
        same_change(RINGBELL_OP_BIND, 64, RINGBELL_ACCESS_REMOTE_WRITE | RINGBELL_ACCESS_ZERO_BASED, fenced);
        same_change(RINGBELL_OP_BIND, 0, 0, fenced);
        same_change(RINGBELL_OP_INVALIDATE, 0, 0, fenced);
    }
}

CASE(frames_are_libmlx5s_on_an_ethernet_port)
{
    struct twin it;
    for (int checksums = 0; checksums < 2 && open_twin(&it, RINGBELL_ETHERNET, IBV_QP_EX_WITH_SEND); checksums++) {
        // libmlx5 reads the header through the slice's address, so that must be the CPU's.
        ringbell_registration plain = rings.registration;
        ringbell_region *region;
        plain.address = (uintptr_t)nic.memory, plain.access = 0;
        size_t size = ringbell_region_storage_size();
        OK(ringbell_region_attach(rings.table, &plain, storage(size), size, &region));
        for (size_t i = 0; i < 200; i++)
            nic.memory[i] = i + 1;
        it.builder->wr_flags |= checksums * IBV_SEND_IP_CSUM;
        ibv_wr_send(it.builder);
        ibv_wr_set_sge(it.builder, LOCAL_KEY, plain.address, 200);
        ringbell_slice rest = slice_of(region, RINGBELL_FRAME_HEADER, 200 - RINGBELL_FRAME_HEADER);
        ringbell_slice stub = slice_of(region, 0, 13), giant = slice_of(region, 0, MTU - 17);
        REFUSES(FRAME_TOO_SHORT, ringbell_send_frame(rings.sq, NULL, &stub, 0, 0));
        REFUSES(MESSAGE_TOO_LONG, ringbell_send_frame(rings.sq, nic.memory, &giant, 0, 0));
        OK(ringbell_send_frame(rings.sq, nic.memory, &rest, 0, RINGBELL_SIGNAL | checksums * RINGBELL_CHECKSUMS));
        compare_and_close(&it);
    }
}

CASE(cycles_become_the_nanoseconds_that_libmlx5_gives)
{
    srand48(1);
    for (int i = 0; i < 20000; i++) {
        // Half of these have the counter wrap between the reading and the stamp.
        uint64_t mask = (1ull << 41) - 1, last = i % 2 ? (uint64_t)mrand48() & mask : (uint64_t)lrand48() << 9;
        struct mlx5dv_clock_info info = {.nsec = 1ull << 60 | lrand48(), .last_cycles = last, .mask = mask,
                                         .frac = lrand48() % (1 << 23), .mult = 53687091, .shift = 23};
        uint64_t stamp = last + mrand48(), ours;
        ringbell_clock clock = {info.nsec, last, info.frac, info.mult, info.shift, mask};
        OK(ringbell_clock_nanoseconds(&clock, stamp, &ours));
        EQUAL(ours, mlx5dv_ts_to_ns(&info, stamp));
    }
    uint64_t time;
    OK(ringbell_clock_nanoseconds(&(ringbell_clock){0}, 1700000000ull << 32 | 999999999, &time));
    EQUAL(time, 1700000000999999999);
}
