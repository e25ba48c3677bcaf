// Two processes pass a counter to and fro over an RC connection, and each adds one to it.
//
//     pingpong                        both ends on this machine
//     pingpong listen ADDRESS PORT    one end; port 0 takes any free one
//     pingpong connect ADDRESS PORT   the other

#define _POSIX_C_SOURCE 200809L
#include "tcp.h"
#include <sys/wait.h>
#include <unistd.h>

enum { ROUND_TRIPS = 1000, DEPTH = 16 };

static void play(int peer, bool serves)
{
    ringbell_device *device;
    ringbell_cq *cq;
    ringbell_qp *qp;
    ringbell_region *inbox;
    ringbell_qp_options options = {.size = sizeof options, .receive_depth = DEPTH};
    SET_UP(ringbell_device_open(NULL, &device));
    SET_UP(ringbell_cq_create(device, 256, 0, &cq));
    SET_UP(ringbell_qp_create(device, cq, &options, &qp));
    SET_UP(ringbell_region_allocate(device, DEPTH * 8, RINGBELL_ACCESS_LOCAL_WRITE, &inbox));
    ringbell_sq *sq = ringbell_qp_sq(qp);
    ringbell_rq *rq = ringbell_qp_rq(qp);

    // A receive's id is the number of its slot.
    const uint64_t *slots = ringbell_region_data(inbox);
    for (int slot = 0; slot < DEPTH; slot++) {
        ringbell_slice buffer;
        TRY(ringbell_region_slice(inbox, slot * 8, 8, &buffer));
        TRY(ringbell_receive(rq, &buffer, 1, slot));
    }
    SET_UP(ringbell_qp_connect_over(qp, peer, NULL));

    // No send asks for a completion: ringbell signals enough of them to get the ring's space back.
    uint64_t counter = 0;
    for (int turn = serves; turn < 2 * ROUND_TRIPS + serves; turn++) {
        if (turn % 2) {
            counter++;
            TRY(ringbell_send_inline(sq, &counter, sizeof counter, turn, 0));
        } else {
            counter = slots[next_completion(cq).id];
            TRY(ringbell_rearm(rq, 1));
        }
    }
    if (serves)
        printf("the counter is %d after %d round trips\n", (int)counter, ROUND_TRIPS);

    // Keep the QP until both ends have their last acknowledgement.
    for (bool drained = false; !drained;) {
        ringbell_completion failure;
        if (ringbell_poll(cq, &failure, 1) > 0)
            TRY(failure.result);
        TRY(ringbell_sq_drain(sq, &drained));
    }
    char end;
    checked("shutdown", shutdown(peer, SHUT_WR));
    checked("read", (int)read(peer, &end, 1));

    ringbell_qp_destroy(qp);
    ringbell_region_release(inbox);
    SET_UP(ringbell_cq_destroy(cq));
    ringbell_device_close(device);
}

int main(int argc, char **argv)
{
    if (argc == 4 && (!strcmp(argv[1], "listen") || !strcmp(argv[1], "connect"))) {
        bool listens = !strcmp(argv[1], "listen");
        play(meet(listens, argv[2], argv[3]), !listens);
        return 0;
    }
    if (argc != 1)
        fail("usage", "pingpong [listen|connect ADDRESS PORT]");

    // A device does not survive a fork, so each process opens its own.
    int ends[2], status = 0;
    checked("socketpair", socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    bool is_parent = checked("fork", fork()) != 0;
    close(ends[!is_parent]);
    play(ends[is_parent], is_parent);
    if (is_parent)
        checked("wait", wait(&status));
    return status != 0;
}
