// A client of rust-examples/key_value_server.rs, which describes the messages.
//
//     key_value_client HOST PORT colour=green colour
//
// Each argument with a `=` stores a value, and each without one prints it.

#define _POSIX_C_SOURCE 200809L
#include "tcp.h"
#include <arpa/inet.h>
#include <unistd.h>

enum { LONGEST_REQUEST = 256 };
enum { FOUND, MISSING, LOG_FULL };

// The client's registered memory.
struct inbox {
    uint32_t place[2];
    char value[LONGEST_REQUEST];
    char request[LONGEST_REQUEST];
};

int main(int argc, char **argv)
{
    if (argc < 3)
        fail("usage", "key_value_client HOST PORT [KEY|KEY=VALUE]...");

    ringbell_device *device;
    ringbell_cq *cq;
    ringbell_qp *qp;
    ringbell_region *region;
    SET_UP(ringbell_device_open(NULL, &device));
    SET_UP(ringbell_cq_create(device, 256, 0, &cq));
    SET_UP(ringbell_qp_create(device, cq, NULL, &qp));
    SET_UP(ringbell_region_allocate(device, sizeof(struct inbox), RINGBELL_ACCESS_LOCAL_WRITE, &region));
    struct inbox *inbox = ringbell_region_data(region);
    ringbell_slice place;
    TRY(ringbell_region_slice(region, 0, sizeof inbox->place, &place));

    int server = meet(false, argv[1], argv[2]);
    ringbell_remote_region log;
    SET_UP(ringbell_qp_connect_over(qp, server, NULL));
    SET_UP(ringbell_remote_receive_over(server, &log));

    for (char **request = argv + 3; *request; request++) {
        if (strlen(*request) > LONGEST_REQUEST)
            fail(*request, "the request is too long");
        TRY(ringbell_receive(ringbell_qp_rq(qp), &place, 1, 0));
        ringbell_slice text;
        memcpy(inbox->request, *request, strlen(*request));
        TRY(ringbell_region_slice(region, offsetof(struct inbox, request), strlen(*request), &text));
        TRY(ringbell_send(ringbell_qp_sq(qp), &text, 0, 0));
        uint32_t reply = next_completion(cq).immediate;
        if (reply == LOG_FULL) {
            fail(*request, "the server is full");
        } else if (reply == MISSING) {
            printf("%s is not set\n", *request);
        } else if (!strchr(*request, '=')) {
            // Neither call trusts the server's numbers.
            uint32_t length = ntohl(inbox->place[1]);
            ringbell_slice value;
            ringbell_remote_address from;
            TRY(ringbell_region_slice(region, offsetof(struct inbox, value), length, &value));
            TRY(ringbell_remote_at(&log, ntohl(inbox->place[0]), &from));
            TRY(ringbell_read(ringbell_qp_sq(qp), &value, &from, 0, RINGBELL_SIGNAL));
            next_completion(cq);
            printf("%s is '%.*s'\n", *request, (int)length, inbox->value);
        }
    }

    // Keep the QP until the server has let go of its own, so that its last reply is acknowledged.
    char end;
    checked("shutdown", shutdown(server, SHUT_WR));
    checked("read", (int)read(server, &end, 1));
    ringbell_qp_destroy(qp);
    ringbell_region_release(region);
    SET_UP(ringbell_cq_destroy(cq));
    ringbell_device_close(device);
    return 0;
}
