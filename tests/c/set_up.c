// The calls that open, create, adopt and connect.

#include "link.h"
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

// Where a refused call must leave nothing.
static union {
    ringbell_device *device;
    ringbell_region *region;
    ringbell_cq *cq;
    ringbell_rq *srq;
    ringbell_qp *qp;
    ringbell_thread_domain *domain;
} out;

#define MAKES_NOTHING(result, call)                                                                \
    (check_result(__FILE__, __LINE__, #call, call, RINGBELL_##result), CHECK(!out.device))
#define NEEDED(call) MAKES_NOTHING(NULL_POINTER, call)

static ringbell_device_info device_info(void)
{
    ringbell_device_info info = {.size = sizeof info};
    OK(ringbell_device_query(device(), &info));
    return info;
}

CASE(a_device_is_chosen_by_name_and_port)
{
    ringbell_device_info info = device_info();
    CHECK(!strcmp(info.name, info.pd->context->device->name) && info.port == 1 && info.mtu >= 1024);
    CHECK(info.ethernet ? info.global : info.lid);

#define OPEN(...) ringbell_device_open(&SIZED(ringbell_device_options, __VA_ARGS__), &out.device)
    MAKES_NOTHING(NO_DEVICE, OPEN(.name = "mlx5_99"));
    BECAUSE("mlx5_99");
    MAKES_NOTHING(OUT_OF_RANGE, OPEN(.port = 256));
    MAKES_NOTHING(BAD_ARGUMENT, OPEN(.gid_index = 1));
    MAKES_NOTHING(BAD_ARGUMENT, OPEN(.flags = 1u << 31));
    MAKES_NOTHING(BAD_SIZE, ringbell_device_open(&(ringbell_device_options){0}, &out.device));
    OK(OPEN(.name = info.name, .gid_index = info.gid_index, .flags = RINGBELL_DEVICE_GID_INDEX));
    OK(ringbell_device_query(out.device, &info));
    EQUAL(info.global, 1);
    ringbell_device_close(out.device);
    out.device = NULL;
}

CASE(null_pointers_to_set_up_calls)
{
    struct end end = open_end((ringbell_qp_options){0}, RINGBELL_CQ_EVENTS);
    struct ibv_pd *pd = device_info().pd;
    struct ibv_qp *qp = ringbell_qp_verbs(end.qp);
    struct ibv_mr mr = {.context = pd->context};
    bool ready;
    int fd;
    NEEDED(ringbell_device_open(NULL, NULL));
    NEEDED(ringbell_device_adopt(NULL, NULL, &out.device));
    NEEDED(ringbell_device_adopt(pd, NULL, NULL));
    NEEDED(ringbell_device_query(NULL, &SIZED(ringbell_device_info)));
    NEEDED(ringbell_device_query(device(), NULL));
    NEEDED(ringbell_region_allocate(NULL, 8, 0, &out.region));
    NEEDED(ringbell_region_allocate(device(), 8, 0, NULL));
    NEEDED(ringbell_region_register(NULL, &mr, 8, 0, &out.region));
    NEEDED(ringbell_region_register(device(), NULL, 8, 0, &out.region));
    NEEDED(ringbell_region_register(device(), &mr, 8, 0, NULL));
    NEEDED(ringbell_region_adopt(NULL, &mr, 0, &out.region));
    NEEDED(ringbell_region_adopt(device(), NULL, 0, &out.region));
    NEEDED(ringbell_region_adopt(device(), &mr, 0, NULL));
    NEEDED(ringbell_cq_create(NULL, 8, 0, &out.cq));
    NEEDED(ringbell_cq_create(device(), 8, 0, NULL));
    NEEDED(ringbell_cq_adopt(NULL, qp->send_cq, 0, &out.cq));
    NEEDED(ringbell_cq_adopt(device(), NULL, 0, &out.cq));
    NEEDED(ringbell_cq_adopt(device(), qp->send_cq, 0, NULL));
    NEEDED(ringbell_cq_event_fd(NULL, &fd));
    NEEDED(ringbell_cq_event_fd(end.cq, NULL));
    NEEDED(ringbell_cq_reap(NULL, NULL, NULL));
    NEEDED(ringbell_srq_create(NULL, 0, 0, 0, &out.srq));
    NEEDED(ringbell_srq_create(device(), 0, 0, 0, NULL));
    NEEDED(ringbell_srq_adopt(NULL, &(struct ibv_srq){0}, 0, &out.srq));
    NEEDED(ringbell_srq_adopt(device(), NULL, 0, &out.srq));
    NEEDED(ringbell_srq_adopt(device(), &(struct ibv_srq){0}, 0, NULL));
    NEEDED(ringbell_thread_domain_create(NULL, &out.domain));
    NEEDED(ringbell_thread_domain_create(device(), NULL));
    NEEDED(ringbell_thread_domain_set_one_thread(NULL, true));
    NEEDED(ringbell_qp_create(NULL, end.cq, NULL, &out.qp));
    NEEDED(ringbell_qp_create(device(), NULL, NULL, &out.qp));
    NEEDED(ringbell_qp_create(device(), end.cq, NULL, NULL));
    NEEDED(ringbell_qp_adopt(NULL, qp, end.cq, NULL, &out.qp));
    NEEDED(ringbell_qp_adopt(device(), NULL, end.cq, NULL, &out.qp));
    NEEDED(ringbell_qp_adopt(device(), qp, NULL, NULL, &out.qp));
    NEEDED(ringbell_qp_adopt(device(), qp, end.cq, NULL, NULL));
    NEEDED(ringbell_path_init(NULL));
    NEEDED(ringbell_qp_address(NULL, &end.address));
    NEEDED(ringbell_qp_address(end.qp, NULL));
    NEEDED(ringbell_qp_connect(NULL, &end.address, NULL));
    NEEDED(ringbell_qp_connect(end.qp, NULL, NULL));
    NEEDED(ringbell_qp_connect_over(NULL, 0, NULL));
    NEEDED(ringbell_remote_send_over(NULL, 0));
    NEEDED(ringbell_remote_receive_over(0, NULL));
    NEEDED(ringbell_qp_refresh(NULL, &ready));
    NEEDED(ringbell_qp_refresh(end.qp, NULL));

    CHECK(!ringbell_device_table(NULL) && !ringbell_cq_verbs(NULL) && !ringbell_srq_verbs(NULL));
    CHECK(!ringbell_qp_sq(NULL) && !ringbell_qp_rq(NULL) && !ringbell_qp_verbs(NULL));
    ringbell_device_close(NULL);
    ringbell_thread_domain_destroy(NULL);
    ringbell_qp_destroy(NULL);
    OK(ringbell_cq_destroy(NULL));
    OK(ringbell_srq_destroy(NULL));
    close_end(&end);
}

// Whether a fence follows its BlueFlame copies, as the inlined calls and the library both read it.
static bool is_fenced(ringbell_sq *sq)
{
    return ((ringbell_sq_cursors *)sq)->doorbell->may_move;
}

CASE(a_thread_domain_is_fenced_until_it_is_given_to_one_thread)
{
    for (int before = 0; before < 2; before++) {
        ringbell_thread_domain *domain;
        OK(ringbell_thread_domain_create(device(), &domain));
        if (before)
            OK(ringbell_thread_domain_set_one_thread(domain, true));
        struct end end = open_end((ringbell_qp_options){.thread_domain = domain}, 0);
        EQUAL(is_fenced(end.sq), !before);
        OK(ringbell_thread_domain_set_one_thread(domain, !before));
        EQUAL(is_fenced(end.sq), before);
        close_end(&end);
        ringbell_thread_domain_destroy(domain);
    }
}

CASE(bad_settings_create_nothing)
{
    ringbell_cq *cq;
    OK(ringbell_cq_create(device(), 300, 0, &cq));
    uint32_t room = ringbell_cq_unreserved(cq);
    CHECK(room >= 300);
#define CREATE(...) ringbell_qp_create(device(), cq, &SIZED(ringbell_qp_options, __VA_ARGS__), &out.qp)
    MAKES_NOTHING(BAD_ARGUMENT, CREATE(.transport = 99));
    MAKES_NOTHING(BAD_ARGUMENT, CREATE(.queue_key = 1));
    MAKES_NOTHING(BAD_ARGUMENT, CREATE(.flags = RINGBELL_QP_OWN_REGISTER));
    MAKES_NOTHING(BAD_ARGUMENT, CREATE(.flags = RINGBELL_QP_SCATTER_TO_CQE | RINGBELL_QP_NO_SCATTER_TO_CQE));
    MAKES_NOTHING(OUT_OF_RANGE, CREATE(.send_depth = UINT32_MAX));
    MAKES_NOTHING(OUT_OF_RANGE, CREATE(.receive_slices = 1000));
    MAKES_NOTHING(OUT_OF_RANGE, CREATE(.max_inline = 1 << 20));
    BECAUSE("1048576");
    MAKES_NOTHING(CQ_TOO_SMALL, CREATE(.send_depth = 1, .receive_depth = room));
    EQUAL(ringbell_cq_unreserved(cq), room);
    MAKES_NOTHING(OUT_OF_RANGE, ringbell_cq_create(device(), UINT32_MAX, 0, &out.cq));
    MAKES_NOTHING(BAD_ARGUMENT, ringbell_cq_create(device(), 8, 1u << 31, &out.cq));
    MAKES_NOTHING(OUT_OF_RANGE, ringbell_srq_create(device(), UINT32_MAX, 0, 0, &out.srq));
    MAKES_NOTHING(BAD_ARGUMENT, ringbell_srq_create(device(), 0, 0, 1u << 31, &out.srq));
    MAKES_NOTHING(BAD_ARGUMENT, ringbell_region_allocate(device(), 8, 1u << 31, &out.region));
    MAKES_NOTHING(OUT_OF_RANGE, ringbell_region_allocate(device(), 0, 0, &out.region));
    CHECK(ringbell_region_allocate(device(), SIZE_MAX, 0, &out.region) != RINGBELL_OK && !out.region);

    // Handles of the two families do not mix.
    attach_rings(RINGBELL_RC);
    size_t size = ringbell_sq_storage_size(BLOCKS);
    MAKES_NOTHING(MISMATCH, ringbell_qp_create(device(), rings.cq, NULL, &out.qp));
    MAKES_NOTHING(MISMATCH, CREATE(.srq = attach_shared()));
    REFUSES(MISMATCH, ringbell_cq_destroy(rings.cq));
    REFUSES(MISMATCH, ringbell_srq_destroy(rings.rq));
    REFUSES(MISMATCH, ringbell_sq_attach(cq, &rings.send_ring, rings.doorbell, storage(size), size,
                                         &nic.out.sq));
    OK(ringbell_cq_destroy(cq));
}

static void *connect_on_a_thread(void *argument)
{
    struct end *end = argument;
    CHECK(*ringbell_last_error() == '\0');
    OK(ringbell_qp_connect_over(end->qp, *(int *)end->memory, NULL));
    return NULL;
}

CASE(connecting_can_be_tried_again)
{
    struct end near = open_end((ringbell_qp_options){.flags = RINGBELL_QP_NO_BLUEFLAME}, 0);
    struct end far = open_end((ringbell_qp_options){0}, 0);
    CHECK(!sq_info(near.sq).blueflame && sq_info(far.sq).blueflame);
    GIVES(NOT_READY, ringbell_send_inline(near.sq, "x", 1, 1, 0));
    GIVES(MISMATCH, ringbell_sq_detach(near.cq, near.sq, NULL, NULL));
    GIVES(WRONG_TRANSPORT, ringbell_qp_destination(near.qp, &far.address, NULL, &nic.out.destination));
    CHECK(ringbell_qp_connect(near.qp, &(ringbell_address){{0}}, NULL) != RINGBELL_OK);

    ringbell_path path = {.size = sizeof path};
    OK(ringbell_path_init(&path));
    CHECK(path.timeout == 18 && path.retries == 7 && path.hop_limit == 64);
    path.retries = 8;
    GIVES(OUT_OF_RANGE, ringbell_qp_connect(near.qp, &far.address, &path));

    int sockets[2];
    EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
    close(sockets[1]);
    GIVES(BAD_ARGUMENT, ringbell_qp_connect_over(near.qp, -1, NULL));
    GIVES(EXCHANGE_FAILED, ringbell_qp_connect_over(near.qp, sockets[0], NULL));
    EQUAL(close(sockets[0]), 0);

    pthread_t other;
    EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
    *(int *)far.memory = sockets[1];
    EQUAL(pthread_create(&other, NULL, connect_on_a_thread, &far), 0);
    path.retries = 3;
    OK(ringbell_qp_connect_over(near.qp, sockets[0], &path));
    CHECK(!pthread_join(other, NULL));
    struct ibv_qp_attr connected;
    EQUAL(ibv_query_qp(ringbell_qp_verbs(near.qp), &connected, IBV_QP_RETRY_CNT, &(struct ibv_qp_init_attr){0}), 0);
    EQUAL(connected.retry_cnt, 3);

    ringbell_remote_region told;
    OK(ringbell_remote_send_over(&far.remote, sockets[1]));
    OK(ringbell_remote_receive_over(sockets[0], &told));
    CHECK(!memcmp(&told, &far.remote, sizeof told) && !close(sockets[1]));
    GIVES(EXCHANGE_FAILED, ringbell_remote_receive_over(sockets[0], &told));
    GIVES(EXCHANGE_FAILED, ringbell_remote_send_over(&told, sockets[0]));
    EQUAL(close(sockets[0]), 0);
    ringbell_remote_address place = place_in(&told, 0);
    OK(ringbell_write_inline(near.sq, "there", 6, &place, 1, RINGBELL_SIGNAL));
    succeeds(near.cq, 1, RINGBELL_OP_WRITE);
    CHECK(!memcmp(far.memory, "there", 6));
    close_end(&near);
    close_end(&far);
}

CASE(a_path_reaches_the_qp_and_reaping_reports_what_was_left)
{
    struct end end = open_end((ringbell_qp_options){0}, 0);
    ringbell_path path = SIZED(ringbell_path, .hop_limit = 9, .timeout = 20, .retries = 3,
                               .receiver_retries = 4, .receiver_delay = 5);
    OK(ringbell_qp_connect(end.qp, &end.address, &path));
    struct ibv_qp_attr set;
    struct ibv_qp_init_attr initial;
    EQUAL(ibv_query_qp(ringbell_qp_verbs(end.qp), &set, IBV_QP_STATE, &initial), 0);
    CHECK(set.timeout == 20 && set.retry_cnt == 3 && set.rnr_retry == 4 && set.min_rnr_timer == 5);
    CHECK(initial.send_cq == ringbell_cq_verbs(end.cq));

    uint32_t room = ringbell_cq_unreserved(end.cq);
    struct reports seen = {0};
    OK(ringbell_receive(end.rq, NULL, 0, 5));
    ringbell_qp_destroy(end.qp);
    end.qp = NULL;
    OK(ringbell_cq_reap(end.cq, collect, &seen));
    CHECK(seen.count == 1 && seen.list[0].id == 5 && seen.list[0].result == RINGBELL_FAILED_ABANDONED);
    EQUAL(ringbell_cq_unreserved(end.cq), room + 256);
    close_end(&end);
}

CASE(objects_made_by_verbs_are_adopted)
{
    struct ibv_pd *pd = ibv_alloc_pd(device_info().pd->context);
    struct ibv_cq *their_cq = ibv_create_cq(pd->context, 255, NULL, NULL, 0);
    struct ibv_srq *their_srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {8, 1, 0}});
    struct ibv_qp *their_qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = their_cq, .recv_cq = their_cq, .srq = their_srq, .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 8, .max_send_sge = 1}, .sq_sig_all = 1});
    static char inbox[16], outbox[] = "from verbs", spare[16];
    struct ibv_mr *mr = ibv_reg_mr(pd, inbox, sizeof inbox, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_mr *spare_mr = ibv_reg_mr(pd, spare, sizeof spare, IBV_ACCESS_LOCAL_WRITE);
    CHECK(their_qp && mr && spare_mr);

    ringbell_device *adopted;
    ringbell_cq *cq;
    ringbell_rq *srq;
    ringbell_qp *qp;
    ringbell_region *regions[3];
    OK(ringbell_device_adopt(pd, NULL, &adopted));
    OK(ringbell_cq_adopt(adopted, their_cq, 0, &cq));
    OK(ringbell_srq_adopt(adopted, their_srq, 0, &srq));
    MAKES_NOTHING(MISMATCH, ringbell_qp_adopt(adopted, their_qp, cq, NULL, &out.qp));
    BECAUSE("other queues");
    OK(ringbell_qp_adopt(adopted, their_qp, cq, &SIZED(ringbell_adoption, .srq = srq), &qp));
    CHECK(ringbell_cq_verbs(cq) == their_cq && ringbell_srq_verbs(srq) == their_srq);
    CHECK(ringbell_qp_verbs(qp) == their_qp && !sq_info(ringbell_qp_sq(qp)).blueflame);

    MAKES_NOTHING(BAD_ARGUMENT, ringbell_region_adopt(adopted, mr, IBV_ACCESS_ZERO_BASED, &out.region));
    OK(ringbell_region_adopt(adopted, mr, IBV_ACCESS_LOCAL_WRITE, &regions[0]));
    ringbell_registration described = SIZED(ringbell_registration, .host = spare, .length = 16,
                                            .address = (uintptr_t)spare, .local_key = spare_mr->lkey,
                                            .access = RINGBELL_ACCESS_LOCAL_WRITE);
    size_t size = ringbell_region_storage_size();
    OK(ringbell_region_attach(ringbell_device_table(adopted), &described, storage(size), size, &regions[1]));
    OK(ringbell_region_register(adopted, outbox, sizeof outbox, 0, &regions[2]));

    bool ready;
    ringbell_address address;
    OK(ringbell_qp_refresh(qp, &ready));
    CHECK(!ready);
    OK(ringbell_qp_address(qp, &address));
    OK(ringbell_qp_connect(qp, &address, NULL));
    OK(ringbell_qp_refresh(qp, &ready));
    CHECK(ready);
    ringbell_slice message = slice_of(regions[2], 0, sizeof outbox);
    for (int i = 0; i < 2; i++) {
        ringbell_slice buffer = slice_of(regions[i], 0, 16);
        OK(ringbell_receive(srq, &buffer, 1, 1));
        OK(ringbell_send(ringbell_qp_sq(qp), &message, 2, 0));
        ringbell_completion first = next_outcome(cq), second = next_outcome(cq);
        CHECK(!first.result && !second.result && first.id + second.id == 3);
    }
    CHECK(!strcmp(inbox, outbox) && !strcmp(spare, outbox));

    ringbell_qp_destroy(qp);
    OK(ringbell_cq_reap(cq, NULL, NULL));
    for (int i = 0; i < 3; i++)
        ringbell_region_release(regions[i]);
    ringbell_device_close(adopted);
    OK(ringbell_cq_destroy(cq));
    OK(ringbell_srq_destroy(srq));
    CHECK(!ibv_destroy_qp(their_qp) && !ibv_destroy_srq(their_srq) && !ibv_destroy_cq(their_cq));
    CHECK(!ibv_dereg_mr(mr) && !ibv_dereg_mr(spare_mr) && !ibv_dealloc_pd(pd));
}
