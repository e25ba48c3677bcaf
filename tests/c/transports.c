// Walks the table in docs/transports.md on the device, and has DC talk to libmlx5.

#include "link.h"
#include <sched.h>
#include <stdio.h>

enum { ACCESS_KEY = 0x5ec2e7, RECEIVED = 1000 };

// A QP whose requests come back to its own completion queue.
struct loop {
    struct end end;
    ringbell_rq *srq;
    ringbell_object *objects[3];
    ringbell_destination destination;
    ringbell_window window;
};

static struct loop open_loop(uint32_t transport)
{
    struct loop it = {.end = open_end((ringbell_qp_options){.transport = transport}, 0)};
    struct end *end = &it.end;
    ringbell_address peer = end->address;
    uint32_t number;
    if (transport == RINGBELL_DC) {
        OK(ringbell_srq_create(device(), 16, 0, 0, &it.srq));
        OK(ringbell_dc_target_create(device(), it.srq, end->cq, ACCESS_KEY, &peer, it.objects));
        OK(ringbell_qp_dc_destination(end->qp, &peer, ACCESS_KEY, NULL, &it.destination));
    } else if (transport == RINGBELL_XRC) {
        OK(ringbell_xrc_domain_open(device(), -1, it.objects));
        OK(ringbell_xrc_srq_create(*it.objects, end->cq, 16, 0, &number, &it.srq));
        OK(ringbell_xrc_accept(*it.objects, &end->address, NULL, &peer, it.objects + 1));
        OK(ringbell_destination_init_xrc(number, &it.destination));
    } else if (transport == RINGBELL_UD) {
        OK(ringbell_qp_destination(end->qp, &peer, NULL, &it.destination));
    }
    if (transport == RINGBELL_RC || transport == RINGBELL_UC || transport == RINGBELL_XRC)
        OK(ringbell_qp_connect(end->qp, &peer, NULL));
    end->rq = it.srq ? it.srq : end->rq;
    OK(ringbell_window_create(device(), 2, &it.window, it.objects + 2));
    return it;
}

static void close_loop(struct loop *it)
{
    for (size_t i = 0; i < COUNT(it->objects); i++)
        ringbell_object_destroy(it->objects[i]);
    OK(ringbell_srq_destroy(it->srq));
    close_end(&it->end);
}

static const struct row {
    const char *name;
    uint32_t operation;
} rows[] = {
    {"No-op", RINGBELL_OP_NOP},
    {"SEND", RINGBELL_OP_SEND},
    {"Datagram", RINGBELL_OP_SEND_TO},
    {"WRITE", RINGBELL_OP_WRITE},
    {"READ", RINGBELL_OP_READ},
    {"Fetch-add", RINGBELL_OP_FETCH_ADD},
    {"Compare-swap", RINGBELL_OP_COMPARE_SWAP},
    {"Bind a window", RINGBELL_OP_BIND},
    {"Invalidate", RINGBELL_OP_INVALIDATE},
    {"SEND with invalidate", RINGBELL_OP_SEND_INVALIDATE},
    {"Bulk WRITE", RINGBELL_OP_WRITE},
    {"Bulk READ", RINGBELL_OP_READ},
    {"Frame", RINGBELL_OP_OTHER},
};

// Each moves 8 bytes between offsets 0 and 64, if it moves any.
static void try_row(const struct row *row, uint32_t transport, bool works)
{
    struct loop it = open_loop(transport);
    struct end *end = &it.end;
    uint32_t operation = row->operation;
    ringbell_slice word = slice_of(end->region, 0, 8), frame = slice_of(end->region, 0, 64);
    ringbell_slice inbox = slice_of(end->region, transport == RINGBELL_UD ? 24 : 64, 48);
    ringbell_remote_address remote = place_in(&end->remote, 64);
    ringbell_region *lent;
    ringbell_binding binding;
    ringbell_remote_region opened;
    OK(ringbell_region_allocate(device(), 64, RINGBELL_ACCESS_WINDOWS, &lent));
    OK(ringbell_window_binding(&it.window, lent, 0, 64, RINGBELL_ACCESS_REMOTE_READ, &binding, &opened));
    ringbell_request request =
        SIZED(ringbell_request, .operation = RINGBELL_OP_BIND, .slices = &word, .slice_count = 1,
              .remote = &remote, .destination = &it.destination, .binding = &binding, .key = opened.key);
    if (works && operation >= RINGBELL_OP_INVALIDATE)
        OK(ringbell_post(end->sq, &request));
    bool sends = operation == RINGBELL_OP_SEND || operation == RINGBELL_OP_SEND_TO ||
                 operation == RINGBELL_OP_SEND_INVALIDATE;
    if (works && sends)
        OK(ringbell_receive(end->rq, &inbox, 1, RECEIVED));

    request.operation = operation, request.id = 7, request.flags = RINGBELL_SIGNAL;
    if (transport == RINGBELL_DC || transport == RINGBELL_XRC)
        GIVES(WRONG_TRANSPORT, ringbell_write(end->sq, &word, &remote, 1, 0));
    ringbell_transfer transfer = {0, 64, 8};
    size_t taken;
    int result = operation == RINGBELL_OP_OTHER ? ringbell_send_frame(end->sq, NULL, &frame, 7, RINGBELL_SIGNAL)
                 : strncmp(row->name, "Bulk", 4) ? ringbell_post(end->sq, &request)
                 : (operation == RINGBELL_OP_READ ? ringbell_read_bulk : ringbell_write_bulk)(
                       end->sq, end->region, &end->remote, &transfer, 1, 7, 0, &taken);
    if (result != (works ? RINGBELL_OK : RINGBELL_WRONG_TRANSPORT))
        failed(__FILE__, __LINE__, "%s on %u: %s", row->name, transport, ringbell_strerror(result));

    for (int left = works * (1 + sends); left; left--) {
        ringbell_completion done = next_outcome(end->cq);
        if (done.result != RINGBELL_OK || (done.id != 7 && done.id != RECEIVED))
            failed(__FILE__, __LINE__, "%s on %u: %s", row->name, transport, ringbell_strerror(done.result));
    }
    EQUAL(sq_info(end->sq).outstanding, 0);
    bool moves = sends || (operation >= RINGBELL_OP_WRITE && operation <= RINGBELL_OP_COMPARE_SWAP);
    EQUAL(!memcmp(end->memory, end->memory + 64, 8), works && moves);
    close_loop(&it);
    ringbell_region_release(lent);
}

CASE(each_pair_of_the_documented_table_works_or_is_refused)
{
    static const uint32_t columns[] = {RINGBELL_RC, RINGBELL_UC,  RINGBELL_UD,
                                       RINGBELL_DC, RINGBELL_XRC, RINGBELL_ETHERNET};
    ringbell_cq *cq;
    ringbell_qp *qp;
    OK(ringbell_cq_create(device(), 512, 0, &cq));
    if (!is_ethernet()) {
        ringbell_qp_options options = SIZED(ringbell_qp_options, .transport = RINGBELL_ETHERNET);
        GIVES(UNSUPPORTED, ringbell_qp_create(device(), cq, &options, &qp));
        BECAUSE("InfiniBand port");
    }

    FILE *page = fopen("docs/transports.md", "r");
    char line[200];
    CHECK(page);
    while (fgets(line, sizeof line, page) && strncmp(line, "|---", 4)) {}
    for (const struct row *row = rows; row < rows + COUNT(rows); row++) {
        CHECK(fgets(line, sizeof line, page) && !strncmp(strtok(line, "|") + 1, row->name, strlen(row->name)));
        for (size_t column = 0; column < COUNT(columns) - !is_ethernet(); column++)
            try_row(row, columns[column], !strcmp(strtok(NULL, "|"), " yes "));
    }
    CHECK(fgets(line, sizeof line, page) && *line == '\n');
    fclose(page);
    OK(ringbell_cq_destroy(cq));
}

static void move(struct ibv_qp *qp, enum ibv_qp_state state, struct ibv_qp_attr with, int mask)
{
    with.qp_state = state;
    EQUAL(ibv_modify_qp(qp, &with, IBV_QP_STATE | mask), 0);
}

static void stock_succeeds(struct ibv_cq *cq, enum ibv_wc_opcode opcode)
{
    struct ibv_wc done;
    while (!ibv_poll_cq(cq, 1, &done))
        sched_yield();
    EQUAL(done.status, IBV_WC_SUCCESS);
    EQUAL(done.opcode, opcode);
}

CASE(dc_sends_to_libmlx5_and_receives_from_it)
{
    struct loop ours = open_loop(RINGBELL_DC);
    struct ibv_context *context = ringbell_cq_verbs(ours.end.cq)->context;
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}});
    uint8_t *theirs = storage(500);
    memset(theirs, 0, 500);
    struct ibv_mr *mr = ibv_reg_mr(pd, theirs, 500, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_qp_attr attributes = {
        .port_num = 1, .path_mtu = IBV_MTU_4096, .timeout = 14, .max_rd_atomic = 1,
        .ah_attr = {.dlid = 1, .port_num = 1, .is_global = is_ethernet(),
                    .grh = {.hop_limit = 1, .sgid_index = is_ethernet()}}};
    /* Slot 1 is RoCE v2, as ours is. */
    EQUAL(ibv_query_gid(context, 1, attributes.ah_attr.grh.sgid_index, &attributes.ah_attr.grh.dgid), 0);
    struct ibv_ah *path = ibv_create_ah(pd, &attributes.ah_attr);

    struct ibv_qp_init_attr_ex shape = {.send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_DRIVER,
                                        .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
    struct mlx5dv_qp_init_attr dc = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                     .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = 99}};
    struct ibv_qp *target = mlx5dv_create_qp(context, &shape, &dc);
    move(target, IBV_QPS_INIT, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    move(target, IBV_QPS_RTR, attributes, IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU);
    shape.srq = NULL, shape.cap = (struct ibv_qp_cap){.max_send_wr = 4, .max_send_sge = 1};
    shape.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, shape.send_ops_flags = IBV_QP_EX_WITH_SEND;
    dc.dc_init_attr = (struct mlx5dv_dc_init_attr){.dc_type = MLX5DV_DCTYPE_DCI};
    struct ibv_qp *initiator = mlx5dv_create_qp(context, &shape, &dc);
    move(initiator, IBV_QPS_INIT, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT);
    move(initiator, IBV_QPS_RTR, attributes, IBV_QP_PATH_MTU);
    move(initiator, IBV_QPS_RTS, attributes,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);

    struct ibv_sge buffer = {(uintptr_t)theirs, 500, mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &buffer, .num_sge = 1}, *refused;
    EQUAL(ibv_post_srq_recv(srq, &receive, &refused), 0);
    struct mlx5dv_ah vector = {0};
    EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.ah = {path, &vector}}, MLX5DV_OBJ_AH), 0);
    ringbell_destination to;
    ringbell_slice data = slice_of(ours.end.region, 0, 500), inbox = slice_of(ours.end.region, 500, 500);
    OK(ringbell_destination_init_dc(vector.av, target->qp_num, 99, &to));
    OK(ringbell_post(ours.end.sq, &SIZED(ringbell_request, .operation = RINGBELL_OP_SEND, .slices = &data,
                                         .slice_count = 1, .destination = &to)));
    stock_succeeds(cq, IBV_WC_RECV);

    ringbell_address address;
    ringbell_object *second;
    uint32_t number;
    OK(ringbell_dc_target_create(device(), ours.srq, ours.end.cq, 5, &address, &second));
    memcpy(&number, address.bytes + 4, 4);
    OK(ringbell_receive(ours.srq, &inbox, 1, RECEIVED));
    struct ibv_qp_ex *builder = ibv_qp_to_qp_ex(initiator);
    ibv_wr_start(builder);
    builder->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(builder);
    mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(builder), path, be32toh(number), 5);
    ibv_wr_set_sge_list(builder, 1, &buffer);
    EQUAL(ibv_wr_complete(builder), 0);
    stock_succeeds(cq, IBV_WC_SEND);
    EQUAL(succeeds(ours.end.cq, RECEIVED, RINGBELL_OP_RECEIVE).bytes, 500);
    CHECK(!memcmp(ours.end.memory, ours.end.memory + 500, 500));

    ringbell_object_destroy(second);
    CHECK(!ibv_destroy_qp(initiator) && !ibv_destroy_qp(target) && !ibv_destroy_ah(path) && !ibv_dereg_mr(mr));
    CHECK(!ibv_destroy_srq(srq) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd));
    close_loop(&ours);
}
