// What keeps a program right on a real machine: addresses, doorbells, paths, states and events.

#include "link.h"
#include <infiniband/mlx5dv.h>
#include <poll.h>

static ringbell_qp_info info_of(ringbell_qp *qp)
{
    ringbell_qp_info info = {.size = sizeof info};
    OK(ringbell_qp_query(qp, &info));
    return info;
}

static ringbell_event next_event(ringbell_device *from, int milliseconds)
{
    struct pollfd readable = {.events = POLLIN};
    OK(ringbell_device_event_fd(from, &readable.fd));
    int ready = poll(&readable, 1, milliseconds);
    ringbell_event event = {.size = sizeof event};
    OK(ringbell_device_next_event(from, &event));
    EQUAL(ready, event.kind != RINGBELL_EVENT_NONE);
    return event;
}

CASE(a_destroyed_qps_message_is_kept_for_the_reap_and_out_of_its_buffer)
{
    struct end near, far;
    open_link(&near, &far, (ringbell_qp_options){0});
    ringbell_slice buffer;
    OK(ringbell_region_slice(far.region, 0, 64, &buffer));
    OK(ringbell_receive(far.rq, &buffer, 1, 1));
    OK(ringbell_send_inline(near.sq, "old client", 11, 2, RINGBELL_SIGNAL));
    succeeds(near.cq, 2, RINGBELL_OP_SEND);
    ringbell_qp_destroy(far.qp);
    strcpy((char *)far.memory, "new reply!");
    OK(ringbell_qp_create(device(), far.cq, NULL, &far.qp));

    struct reports reports = {0};
    OK(ringbell_cq_reap(far.cq, collect, &reports));
    CHECK(reports.count == 1 && reports.list[0].id == 1);
    GIVES(UNDELIVERED, reports.list[0].result);
    CHECK(!strcmp((char *)reports.list[0].payload, "old client"));
    CHECK(!strcmp((char *)far.memory, "new reply!"));
    close_end(&near);
    close_end(&far);
}

CASE(a_region_has_an_address_of_its_own_unless_it_asks_for_its_pointer)
{
    static uint8_t bytes[64];
    const uint32_t options[] = {0, RINGBELL_ACCESS_RELAXED_ORDERING, RINGBELL_ACCESS_VIRTUAL_ADDRESS};
    uint64_t addresses[3];
    for (size_t nth = 0; nth < COUNT(options); nth++) {
        ringbell_region *region;
        ringbell_registration got = {.size = sizeof got};
        uint32_t access = RINGBELL_ACCESS_REMOTE_READ | options[nth];
        OK(ringbell_region_register(device(), bytes, sizeof bytes, access, &region));
        OK(ringbell_region_query(region, &got));
        EQUAL(got.access, access);
        addresses[nth] = got.address;
        OK(ringbell_region_deregister(region));
    }
    CHECK(addresses[0] != (uintptr_t)bytes && addresses[1] >= addresses[0] + sizeof bytes);
    EQUAL(addresses[2], (uintptr_t)bytes);
    OK(ringbell_region_deregister(NULL));
}

CASE(releasing_a_region_closes_the_window_that_holds_it)
{
    struct end near, far;
    open_link(&near, &far, (ringbell_qp_options){0});
    const uint32_t rights = RINGBELL_ACCESS_REMOTE_WRITE | RINGBELL_ACCESS_WINDOWS;
    ringbell_region *regions[2];
    ringbell_window window;
    ringbell_object *owner;
    ringbell_binding binding;
    ringbell_remote_region remote;
    OK(ringbell_region_allocate(device(), 64, rights, &regions[0]));
    OK(ringbell_region_allocate(device(), 64, rights, &regions[1]));
    OK(ringbell_window_create(device(), 1, &window, &owner));
    OK(ringbell_window_binding(&window, regions[0], 0, 64, rights, &binding, &remote));
    OK(ringbell_post(far.sq, &SIZED(ringbell_request, .operation = RINGBELL_OP_BIND, .id = 1,
                                    .flags = RINGBELL_SIGNAL, .binding = &binding)));
    succeeds(far.cq, 1, RINGBELL_OP_BIND);

    OK(ringbell_region_deregister(regions[0]));
    GIVES(WINDOW_CLOSED, ringbell_window_binding(&window, regions[1], 0, 64, rights, &binding, &remote));
    ringbell_object_destroy(owner);
    ringbell_region_release(regions[1]);
    close_end(&near);
    close_end(&far);
}

CASE(a_destroyed_windows_binding_is_refused)
{
    struct end near, far;
    open_link(&near, &far, (ringbell_qp_options){0});
    const uint32_t rights = RINGBELL_ACCESS_REMOTE_WRITE | RINGBELL_ACCESS_WINDOWS;
    ringbell_region *region;
    ringbell_window window;
    ringbell_object *owner;
    ringbell_binding stale, fresh;
    ringbell_remote_region remote;
    OK(ringbell_region_allocate(device(), 64, rights, &region));
    OK(ringbell_window_create(device(), 1, &window, &owner));
    OK(ringbell_window_binding(&window, region, 0, 64, rights, &stale, &remote));
    ringbell_object_destroy(owner);
    OK(ringbell_window_create(device(), 1, &window, &owner));
    OK(ringbell_window_binding(&window, region, 0, 64, rights, &fresh, &remote));

    ringbell_request bind = SIZED(ringbell_request, .operation = RINGBELL_OP_BIND, .id = 1,
                                  .flags = RINGBELL_SIGNAL, .binding = &stale);
    GIVES(WINDOW_CLOSED, ringbell_post(far.sq, &bind));
    bind.binding = &fresh;
    OK(ringbell_post(far.sq, &bind));
    succeeds(far.cq, 1, RINGBELL_OP_BIND);
    ringbell_object_destroy(owner);
    OK(ringbell_region_deregister(region));
    close_end(&near);
    close_end(&far);
}

CASE(a_device_takes_a_pkey_and_a_number_of_registers)
{
    ringbell_device *own;
    GIVES(NO_PKEY, ringbell_device_open(&SIZED(ringbell_device_options, .pkey = 0x8123), &own));
    BECAUSE("ffff");
    OK(ringbell_device_open(&SIZED(ringbell_device_options, .pkey = 0x7fff, .max_registers = 1), &own));
    ringbell_device_info port = {.size = sizeof port};
    OK(ringbell_device_query(own, &port));
    CHECK(port.pkey == 0xffff && port.pkey_index == 0 && port.roce_version == 2 * port.ethernet);

    ringbell_cq *cq;
    ringbell_qp *first, *second;
    OK(ringbell_cq_create(own, 1024, 0, &cq));
    OK(ringbell_qp_create(own, cq, NULL, &first));
    OK(ringbell_qp_create(own, cq, NULL, &second));
    EQUAL(info_of(first).doorbell, RINGBELL_DOORBELL_BLUEFLAME);
    EQUAL(info_of(second).doorbell, RINGBELL_DOORBELL_REGISTER_LIMIT);
    CHECK(strstr(info_of(second).doorbell_text, "max_registers"));
    ringbell_qp_destroy(first);
    ringbell_qp_destroy(second);
    OK(ringbell_cq_destroy(cq));
    ringbell_device_close(own);
}

CASE(events_name_their_subjects_and_a_failed_qp_is_not_ready)
{
    ringbell_device *own;
    ringbell_cq *cq;
    ringbell_rq *srq;
    ringbell_qp *qp;
    ringbell_address self;
    uint32_t cq_id, srq_id;
    OK(ringbell_device_open(NULL, &own));
    OK(ringbell_cq_create(own, 1024, 0, &cq));
    OK(ringbell_srq_create(own, 0, 0, 0, &srq));
    OK(ringbell_cq_id(cq, &cq_id));
    OK(ringbell_srq_id(srq, &srq_id));
    EQUAL(cq_id, ringbell_cq_verbs(cq)->handle);
    OK(ringbell_qp_create(own, cq, &SIZED(ringbell_qp_options, .srq = srq), &qp));
    EQUAL(info_of(qp).state, RINGBELL_QP_STATE_INIT);
    OK(ringbell_qp_address(qp, &self));
    OK(ringbell_qp_connect(qp, &self, NULL));
    EQUAL(next_event(own, 0).kind, RINGBELL_EVENT_NONE);

    OK(ringbell_receive(srq, NULL, 0, 1));
    OK(ringbell_srq_set_limit(srq, 1));
    OK(ringbell_send_inline(ringbell_qp_sq(qp), "", 0, 2, 0));
    succeeds(cq, 1, RINGBELL_OP_RECEIVE);
    GIVES(BAD_SIZE, ringbell_device_next_event(own, &(ringbell_event){0}));
    ringbell_event event = next_event(own, 60000);
    CHECK(event.kind == RINGBELL_EVENT_SRQ_LIMIT_REACHED && event.subject == srq_id);
    CHECK(strstr(event.text, "limit"));

    bool ready;
    EQUAL(ibv_modify_qp(ringbell_qp_verbs(qp), &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE), 0);
    OK(ringbell_qp_refresh(qp, &ready));
    CHECK(!ready && info_of(qp).state == RINGBELL_QP_STATE_ERROR);
    event = next_event(own, 60000);
    CHECK(event.kind == RINGBELL_EVENT_QP_LAST_WQE_REACHED && event.subject == ringbell_qp_verbs(qp)->qp_num);
    ringbell_qp_destroy(qp);
    OK(ringbell_srq_destroy(srq));
    OK(ringbell_cq_destroy(cq));
    ringbell_device_close(own);
}

CASE(a_dc_path_is_given_at_creation)
{
    ringbell_path path = {.size = sizeof path};
    OK(ringbell_path_init(&path));
    EQUAL(path.timeout, 18);
    path.receiver_retries = 0;
    ringbell_cq *cq;
    ringbell_rq *srq;
    ringbell_qp *usual, *impatient;
    ringbell_object *target;
    ringbell_address address;
    ringbell_destination to;
    OK(ringbell_cq_create(device(), 1024, 0, &cq));
    OK(ringbell_srq_create(device(), 0, 0, 0, &srq));
    OK(ringbell_dc_target_create_with(device(), srq, cq, 7, &SIZED(ringbell_dc_target_options, .path = &path, .mtu = 512),
                                      &address, &target));
#define CREATE(qp, ...) ringbell_qp_create(device(), cq, &SIZED(ringbell_qp_options, __VA_ARGS__), &qp)
    GIVES(BAD_ARGUMENT, CREATE(usual, .path = &path));
    OK(CREATE(usual, .transport = RINGBELL_DC));
    GIVES(MISMATCH, ringbell_qp_dc_destination(usual, &address, 7, &path, &to));
    BECAUSE("receiver_retries");
    GIVES(MISMATCH, ringbell_qp_dc_destination(usual, &address, 7, NULL, &to));
    BECAUSE("mtu");

    OK(CREATE(impatient, .transport = RINGBELL_DC, .path = &path, .mtu = 512, .max_reads = 1));
    OK(ringbell_qp_dc_destination(impatient, &address, 7, &path, &to));
    OK(ringbell_post(ringbell_qp_sq(impatient), &SIZED(ringbell_request, .operation = RINGBELL_OP_SEND, .destination = &to)));
    GIVES(FAILED_RECEIVER_NOT_READY, next_outcome(cq).result);
    ringbell_qp_destroy(usual);
    ringbell_qp_destroy(impatient);
    ringbell_object_destroy(target);
    OK(ringbell_srq_destroy(srq));
    OK(ringbell_cq_destroy(cq));
}

CASE(only_reads_of_a_dc_target_that_answers_fewer_are_fenced)
{
    enum { MAX_READS_BYTE = 17, FLAGS_BYTE = 11, RESERVED_BYTE = 32, WQE_BYTES = 128 };
    struct end end = open_end((ringbell_qp_options){.transport = RINGBELL_DC}, 0);
    ringbell_rq *srq;
    ringbell_object *target;
    ringbell_address address;
    ringbell_destination to;
    ringbell_slice slice;
    ringbell_remote_address at;
    OK(ringbell_srq_create(device(), 1, 0, 0, &srq));
    OK(ringbell_dc_target_create(device(), srq, end.cq, 7, &address, &target));
    OK(ringbell_region_slice(end.region, 0, 8, &slice));
    OK(ringbell_remote_at(&end.remote, 8, &at));
    struct mlx5dv_qp rings = {0};
    EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {ringbell_qp_verbs(end.qp), &rings}}, MLX5DV_OBJ_QP), 0);

    for (int nth = 0; nth < 3; nth++) {
        const uint32_t operation = nth < 2 ? RINGBELL_OP_READ : RINGBELL_OP_WRITE;
        if (nth == 1)
            address.bytes[MAX_READS_BYTE] = 1;
        OK(ringbell_qp_dc_destination(end.qp, &address, 7, NULL, &to));
        OK(ringbell_post(end.sq, &SIZED(ringbell_request, .operation = operation, .id = nth, .flags = RINGBELL_SIGNAL,
                                        .slices = &slice, .slice_count = 1, .remote = &at, .destination = &to)));
        succeeds(end.cq, nth, operation);
        const uint8_t *wqe = (uint8_t *)rings.sq.buf + nth * WQE_BYTES;
        EQUAL(wqe[FLAGS_BYTE] & MLX5_WQE_CTRL_FENCE, nth == 1 ? MLX5_WQE_CTRL_FENCE : 0);
        EQUAL(wqe[RESERVED_BYTE], 0);
    }
    ringbell_object_destroy(target);
    close_end(&end);
    OK(ringbell_srq_destroy(srq));
}
