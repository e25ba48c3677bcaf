// Connects with rdma_cm, and then posts and polls through ringbell. The server's private data says
// where the client may write. It talks to the Rust example of the same name too.
//
//     cc rdma_cm.c $(pkg-config --cflags --libs ringbell librdmacm) -o rdma_cm
//     ringbell sim -- ./rdma_cm &
//     ringbell sim -- ./rdma_cm 127.0.0.1

#include "example.h"
#include <rdma/rdma_cma.h>

#define CM(call) ((call) ? perror(#call), exit(1) : (void)0)

// It can be destroyed only once the request that it gave has been answered.
static struct rdma_cm_id *listener;

// An id that has a QP and is not connected yet.
static struct rdma_cm_id *endpoint(const char *server)
{
    struct rdma_addrinfo hints = {.ai_flags = server ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP}, *found;
    struct ibv_qp_init_attr shape = {
        .cap = {.max_send_wr = 16, .max_recv_wr = 16, .max_recv_sge = 1, .max_inline_data = 64}};
    struct rdma_cm_id *id, *caller;
    CM(rdma_getaddrinfo(server, "7471", &hints, &found));
    CM(rdma_create_ep(&id, found, NULL, &shape));
    rdma_freeaddrinfo(found);
    if (server)
        return id;
    CM(rdma_listen(id, 1));
    CM(rdma_get_request(id, &caller));
    listener = id;
    return caller;
}

int main(int argc, char **argv)
{
    static const char greeting[] = "connected by rdma_cm";
    const char *server = argc > 1 ? argv[1] : NULL;
    struct rdma_cm_id *id = endpoint(server);

    ringbell_device *device;
    ringbell_cq *sent, *arrived;
    ringbell_qp *qp;
    SET_UP(ringbell_device_adopt(id->pd, NULL, &device));
    SET_UP(ringbell_cq_adopt(device, id->send_cq, 0, &sent));
    SET_UP(ringbell_cq_adopt(device, id->recv_cq, 0, &arrived));
    // With no other QP, nobody else rings the register.
    ringbell_adoption adoption = {.size = sizeof adoption, .receive_cq = arrived, .flags = RINGBELL_QP_OWN_REGISTER};
    SET_UP(ringbell_qp_adopt(device, id->qp, sent, &adoption, &qp));

    struct rdma_conn_param parameters = {.retry_count = 7, .rnr_retry_count = 7};
    ringbell_remote_region remote;
    if (server) {
        bool ready;
        ringbell_remote_address to;
        CM(rdma_connect(id, &parameters));
        // rdma_cm has moved the QP to RTS behind ringbell's back.
        SET_UP(ringbell_qp_refresh(qp, &ready));
        TRY(ringbell_remote_decode(id->event->param.conn.private_data, &remote));
        TRY(ringbell_remote_at(&remote, 0, &to));
        TRY(ringbell_write_inline(ringbell_qp_sq(qp), greeting, sizeof greeting - 1, &to, 1,
                                  RINGBELL_SIGNAL | RINGBELL_IMMEDIATE(0)));
        next_completion(sent);
        CM(rdma_disconnect(id));
    } else {
        ringbell_region *inbox;
        uint8_t place[RINGBELL_REMOTE_REGION_BYTES];
        struct rdma_cm_event *hang_up;
        SET_UP(ringbell_region_allocate(device, 64, RINGBELL_ACCESS_REMOTE_WRITE, &inbox));
        TRY(ringbell_region_remote(inbox, &remote));
        TRY(ringbell_remote_encode(&remote, place));
        TRY(ringbell_receive(ringbell_qp_rq(qp), NULL, 0, 1));
        parameters.private_data = place, parameters.private_data_len = sizeof place;
        CM(rdma_accept(id, &parameters));
        rdma_destroy_ep(listener);
        int length = (int)next_completion(arrived).bytes;
        printf("arrived: %.*s\n", length, (char *)ringbell_region_data(inbox));
        CM(rdma_get_cm_event(id->channel, &hang_up));
        CM(rdma_ack_cm_event(hang_up));
        ringbell_region_release(inbox);
    }

    ringbell_qp_destroy(qp);
    SET_UP(ringbell_cq_destroy(sent));
    SET_UP(ringbell_cq_destroy(arrived));
    ringbell_device_close(device);
    rdma_destroy_ep(id);
    return 0;
}
