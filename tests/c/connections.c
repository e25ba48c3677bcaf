// Connections that come and go: connectors, handshakes and resets.

#include "link.h"
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

static void *create_and_send(void *connector)
{
    ringbell_qp *qp;
    ringbell_address own;
    OK(ringbell_connector_create_qp(device(), connector, NULL, &qp));
    OK(ringbell_qp_address(qp, &own));
    OK(ringbell_qp_connect(qp, &own, NULL));
    OK(ringbell_receive(ringbell_qp_rq(qp), NULL, 0, 1));
    OK(ringbell_send_inline(ringbell_qp_sq(qp), NULL, 0, 0, 0));
    return qp;
}

CASE(another_thread_creates_a_qp_for_a_running_poller)
{
    ringbell_cq *cq;
    ringbell_connector *connector;
    ringbell_qp *qp;
    pthread_t thread;
    OK(ringbell_cq_create(device(), 256, 0, &cq));
    GIVES(NULL_POINTER, ringbell_connector_create(NULL, NULL, NULL, &connector));
    GIVES(NULL_POINTER, ringbell_connector_create(cq, NULL, NULL, NULL));
    OK(ringbell_connector_create(cq, NULL, NULL, &connector));
    GIVES(NULL_POINTER, ringbell_connector_create_qp(device(), NULL, NULL, &qp));
    ringbell_qp_options apart = SIZED(ringbell_qp_options, .receive_cq = cq);
    GIVES(BAD_ARGUMENT, ringbell_connector_create_qp(device(), connector, &apart, &qp));
    uint32_t room = ringbell_cq_unreserved(cq);

    CHECK(!pthread_create(&thread, NULL, create_and_send, connector));
    succeeds(cq, 1, RINGBELL_OP_RECEIVE);
    CHECK(!pthread_join(thread, (void **)&qp));
    ringbell_qp_destroy(qp);
    OK(ringbell_cq_reap(cq, NULL, NULL));
    EQUAL(ringbell_cq_unreserved(cq), room - 256);
    OK(ringbell_connector_free_closed(connector));
    EQUAL(ringbell_cq_unreserved(cq), room);
    ringbell_connector_destroy(connector);
    OK(ringbell_cq_destroy(cq));
}

// Steps both ends on this one thread.
static void shake_hands(struct end ends[2])
{
    int sockets[2];
    int16_t events[2] = {POLLOUT, POLLOUT};
    ringbell_handshake *handshakes[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets));
    for (int i = 0; i < 2; i++)
        OK(ringbell_handshake_create(NULL, &handshakes[i]));
    for (int step = 0; step < 6; step++) {
        int i = step % 2;
        if (events[i])
            OK(ringbell_handshake_step(handshakes[i], ends[i].qp, sockets[i], &events[i]));
        CHECK(step || events[i] == POLLIN);
    }
    CHECK(!events[0] && !events[1]);
    for (int i = 0; i < 2; i++) {
        ringbell_handshake_destroy(handshakes[i]);
        close(sockets[i]);
    }
}

CASE(a_qp_is_reset_and_connected_again_in_steps)
{
    struct end ends[2] = {open_end((ringbell_qp_options){0}, 0), open_end((ringbell_qp_options){0}, 0)};
    bool done;
    GIVES(NULL_POINTER, ringbell_qp_reset(NULL, &done));
    GIVES(NULL_POINTER, ringbell_qp_reset(ends[0].qp, NULL));
    for (int round = 0; round < 3; round++) {
        shake_hands(ends);
        ringbell_slice inbox;
        OK(ringbell_region_slice(ends[1].region, 0, 64, &inbox));
        OK(ringbell_receive(ends[1].rq, &inbox, 1, 1));
        OK(ringbell_receive(ends[1].rq, &inbox, 1, 2));
        OK(ringbell_send_inline(ends[0].sq, &round, sizeof round, 3, RINGBELL_SIGNAL));
        succeeds(ends[0].cq, 3, RINGBELL_OP_SEND);
        succeeds(ends[1].cq, 1, RINGBELL_OP_RECEIVE);
        CHECK(!memcmp(ends[1].memory, &round, sizeof round));

        OK(ringbell_qp_reset(ends[1].qp, &done));
        CHECK(!done);
        ringbell_completion flush = next_outcome(ends[1].cq);
        CHECK(flush.id == 2 && flush.result == RINGBELL_FAILED_FLUSHED);
        for (int i = 0; i < 2; i++) {
            OK(ringbell_qp_reset(ends[i].qp, &done));
            CHECK(done);
        }
    }
    close_end(&ends[0]);
    close_end(&ends[1]);
}

CASE(connecting_to_a_silent_peer_times_out)
{
    struct end end = open_end((ringbell_qp_options){0}, 0);
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    GIVES(EXCHANGE_FAILED, ringbell_qp_connect_within(end.qp, sockets[0], NULL, 20));
    BECAUSE("timed out");
    close(sockets[0]);
    close(sockets[1]);
    close_end(&end);
}
