// Connects by IP address through rdma_cm, on any device, iWARP included. The server's private data
// says where the client may write. It talks to the Rust example of the same name too.
//
//     cc rdma_cm.c $(pkg-config --cflags --libs ringbell) -o rdma_cm
//     ringbell sim -- ./rdma_cm &
//     ringbell sim -- ./rdma_cm 127.0.0.1

#include "example.h"

enum { PORT = 7471, PATIENCE_MS = 30000, FOR_EVER = -1, INBOX_BYTES = 64 };

static ringbell_connection *wait_for_a_client(void)
{
    ringbell_listener *listener;
    ringbell_connection *client;
    SET_UP(ringbell_listener_bind(NULL, PORT, NULL, &listener));
    printf("listening on port %d\n", PORT);
    fflush(stdout);
    SET_UP(ringbell_listener_wait_request(listener, FOR_EVER, &client));
    ringbell_listener_destroy(listener);
    return client;
}

static void serve(ringbell_connection *client, ringbell_device *device, ringbell_qp *qp, ringbell_cq *cq)
{
    ringbell_region *inbox;
    ringbell_remote_region remote;
    uint8_t place[RINGBELL_REMOTE_REGION_BYTES];
    bool closed;
    SET_UP(ringbell_region_allocate(device, INBOX_BYTES, RINGBELL_ACCESS_REMOTE_WRITE, &inbox));
    TRY(ringbell_region_remote(inbox, &remote));
    TRY(ringbell_remote_encode(&remote, place));
    TRY(ringbell_receive(ringbell_qp_rq(qp), NULL, 0, 1));
    SET_UP(ringbell_connection_accept(client, qp, place, sizeof place, PATIENCE_MS));

    // Once the client has gone, the receive has either completed or been flushed.
    SET_UP(ringbell_connection_wait_closed(client, FOR_EVER, &closed));
    next_completion(cq);
    const char *greeting = ringbell_region_data(inbox);
    printf("arrived: ");
    for (int i = 0; i < INBOX_BYTES && greeting[i]; i++)
        putchar(greeting[i] >= ' ' && greeting[i] <= '~' ? greeting[i] : '?');
    putchar('\n');
    ringbell_region_release(inbox);
}

static void greet(ringbell_connection *server, ringbell_qp *qp, ringbell_cq *cq)
{
    static const char greeting[] = "connected by rdma_cm";
    ringbell_connection_info said = {.size = sizeof said};
    ringbell_remote_region inbox;
    ringbell_remote_address to;
    SET_UP(ringbell_connection_connect(server, qp, NULL, 0, PATIENCE_MS));
    SET_UP(ringbell_connection_query(server, &said));
    if (said.private_data_length < RINGBELL_REMOTE_REGION_BYTES)
        fail(said.peer, "the server named no region");
    TRY(ringbell_remote_decode(said.private_data, &inbox));
    TRY(ringbell_remote_at(&inbox, 0, &to));
    TRY(ringbell_write_inline(ringbell_qp_sq(qp), greeting, sizeof greeting - 1, &to, 0, RINGBELL_MORE));
    TRY(ringbell_send_inline(ringbell_qp_sq(qp), "", 0, 1, RINGBELL_SIGNAL));
    next_completion(cq);
}

int main(int argc, char **argv)
{
    ringbell_connection *peer;
    if (argc > 1)
        SET_UP(ringbell_connection_resolve(argv[1], PORT, PATIENCE_MS, &peer));
    else
        peer = wait_for_a_client();

    // The route says which device to use.
    ringbell_connection_info route = {.size = sizeof route};
    SET_UP(ringbell_connection_query(peer, &route));
    ringbell_device_options options = {.size = sizeof options, .name = route.device, .port = route.device_port};
    ringbell_device *device;
    ringbell_cq *cq;
    ringbell_qp *qp;
    SET_UP(ringbell_device_open(&options, &device));
    SET_UP(ringbell_cq_create(device, 256, 0, &cq));
    SET_UP(ringbell_qp_create(device, cq, NULL, &qp));

    if (argc > 1)
        greet(peer, qp, cq);
    else
        serve(peer, device, qp, cq);

    ringbell_connection_destroy(peer);
    ringbell_qp_destroy(qp);
    SET_UP(ringbell_cq_destroy(cq));
    ringbell_device_close(device);
    return 0;
}
