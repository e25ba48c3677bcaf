// Connecting through rdma_cm, with both ends on this thread.

#include "link.h"
#include <poll.h>

enum { PATIENCE_MS = 120000 };

// An address of the device. The sim takes any of this machine's.
static const char *host(void)
{
    const char *given = getenv("RINGBELL_TEST_ADDRESS");
    return given ? given : "127.0.0.1";
}

static ringbell_connection_info describe(ringbell_connection *connection)
{
    ringbell_connection_info info = {.size = sizeof info};
    OK(ringbell_connection_query(connection, &info));
    return info;
}

static bool is_readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

struct call {
    ringbell_listener *listener;
    ringbell_connection *client, *server;
    struct end near, far;
};

// The server has the client's request.
static struct call start_call(void)
{
    struct call call = {.near = open_end((ringbell_qp_options){0}, 0), .far = open_end((ringbell_qp_options){0}, 0)};
    uint16_t port;
    int fd;
    bool known;
    OK(ringbell_listener_bind(host(), 0, NULL, &call.listener));
    OK(ringbell_listener_port(call.listener, &port));
    OK(ringbell_listener_fd(call.listener, &fd));
    OK(ringbell_listener_wait_request(call.listener, 0, &call.server));
    CHECK(!call.server && !is_readable(fd, 0));

    OK(ringbell_connection_start_resolve(host(), port, host(), NULL, &call.client));
    OK(ringbell_connection_wait_route(call.client, -1, &known));
    CHECK(known);
    OK(ringbell_connection_start_connect(call.client, call.near.qp, "hello", 6));
    CHECK(is_readable(fd, PATIENCE_MS));
    OK(ringbell_listener_wait_request(call.listener, PATIENCE_MS, &call.server));
    return call;
}

static void end_call(struct call *call)
{
    ringbell_listener_destroy(call->listener);
    ringbell_connection_destroy(call->server);
    close_end(&call->near);
    close_end(&call->far);
    ringbell_connection_destroy(call->client);
}

CASE(rdma_cm_connects_in_steps_and_reports_the_end)
{
    struct call call = start_call();
    ringbell_connection_info client = describe(call.client), server = describe(call.server);
    ringbell_device_info opened = {.size = sizeof opened};
    OK(ringbell_device_query(device(), &opened));
    CHECK(!strcmp(server.device, opened.name) && server.device_port == opened.port);
    CHECK(!strcmp(server.local, client.peer) && !strncmp(server.peer, host(), strlen(host())));
    CHECK(server.private_data_length >= 6 && !strcmp(server.private_data, "hello"));

    bool answer;
    OK(ringbell_connection_wait_established(call.client, call.near.qp, 0, &answer));
    CHECK(!answer);
    GIVES(NOT_READY, ringbell_send_inline(call.near.sq, "early", 6, 0, 0));
    GIVES(OUT_OF_RANGE, ringbell_connection_start_accept(call.server, call.far.qp, call.far.memory, 256));
    BECAUSE("private data");

    ringbell_slice buffer;
    OK(ringbell_region_slice(call.far.region, 0, 64, &buffer));
    OK(ringbell_receive(call.far.rq, &buffer, 1, 1));
    OK(ringbell_receive(call.far.rq, &buffer, 1, 2));
    OK(ringbell_connection_start_accept(call.server, call.far.qp, "welcome", 8));
    CHECK(is_readable(client.fd, PATIENCE_MS));
    OK(ringbell_connection_wait_established(call.client, call.near.qp, PATIENCE_MS, &answer));
    CHECK(answer && !strcmp(describe(call.client).private_data, "welcome"));
    OK(ringbell_connection_wait_established(call.server, call.far.qp, PATIENCE_MS, &answer));
    CHECK(answer);

    OK(ringbell_send_inline(call.near.sq, "data", 5, 7, RINGBELL_SIGNAL));
    EQUAL(succeeds(call.far.cq, 1, RINGBELL_OP_RECEIVE).bytes, 5);
    CHECK(!strcmp((char *)call.far.memory, "data"));
    succeeds(call.near.cq, 7, RINGBELL_OP_SEND);

    OK(ringbell_connection_wait_closed(call.server, 0, &answer));
    CHECK(!answer);
    OK(ringbell_connection_disconnect(call.client));
    OK(ringbell_connection_wait_closed(call.server, PATIENCE_MS, &answer));
    CHECK(answer);
    ringbell_completion flushed = next_outcome(call.far.cq);
    GIVES(FAILED_FLUSHED, flushed.result);
    EQUAL(flushed.id, 2);
    end_call(&call);
}

CASE(rdma_cm_rejects_with_a_reason)
{
    struct call call = start_call();
    bool answer;
    OK(ringbell_connection_reject(call.server, "full", 5));
    GIVES(CM_REJECTED, ringbell_connection_wait_established(call.client, call.near.qp, PATIENCE_MS, &answer));
    BECAUSE("rejected");
    CHECK(!strcmp(describe(call.client).private_data, "full"));
    end_call(&call);
}

CASE(rdma_cm_names_each_failure)
{
    struct end end = open_end((ringbell_qp_options){0}, 0);
    ringbell_listener *listener, *second;
    ringbell_connection *client;
    uint16_t port;
    OK(ringbell_listener_bind(host(), 0, NULL, &listener));
    OK(ringbell_listener_port(listener, &port));
    GIVES(CM_CANNOT_LISTEN, ringbell_listener_bind(host(), port, NULL, &second));
    GIVES(BAD_ARGUMENT, ringbell_connection_start_resolve(host(), port, "eth0", NULL, &client));
    GIVES(CM_NO_ROUTE, ringbell_connection_start_resolve(host(), port, "203.0.113.9", NULL, &client));

    OK(ringbell_connection_resolve(host(), port, PATIENCE_MS, &client));
    GIVES(CM_TIMED_OUT, ringbell_connection_connect(client, end.qp, NULL, 0, 10));
    ringbell_listener_destroy(listener);
    ringbell_connection_destroy(client);
    close_end(&end);
}

CASE(rdma_cm_refuses_datagram_qps)
{
    struct end end = open_end((ringbell_qp_options){.transport = RINGBELL_UD}, 0);
    ringbell_connection *client;
    OK(ringbell_connection_resolve(host(), 7471, PATIENCE_MS, &client));
    GIVES(WRONG_TRANSPORT, ringbell_connection_connect(client, end.qp, NULL, 0, 0));
    BECAUSE("only RC");
    ringbell_connection_destroy(client);
    close_end(&end);
}

#define NEEDED(call) GIVES(NULL_POINTER, call)

CASE(rdma_cm_refuses_null_pointers)
{
    struct call call = start_call();
    ringbell_connection *other;
    uint16_t port;
    int fd;
    bool answer;
    NEEDED(ringbell_listener_bind(NULL, 0, NULL, NULL));
    NEEDED(ringbell_listener_port(NULL, &port));
    NEEDED(ringbell_listener_port(call.listener, NULL));
    NEEDED(ringbell_listener_fd(NULL, &fd));
    NEEDED(ringbell_listener_fd(call.listener, NULL));
    NEEDED(ringbell_listener_wait_request(NULL, 0, &other));
    NEEDED(ringbell_listener_wait_request(call.listener, 0, NULL));
    NEEDED(ringbell_connection_resolve(NULL, 1, 0, &other));
    NEEDED(ringbell_connection_resolve(host(), 1, 0, NULL));
    NEEDED(ringbell_connection_start_resolve(NULL, 1, NULL, NULL, &other));
    NEEDED(ringbell_connection_start_resolve(host(), 1, NULL, NULL, NULL));
    NEEDED(ringbell_connection_wait_route(NULL, 0, &answer));
    NEEDED(ringbell_connection_wait_route(call.client, 0, NULL));
    NEEDED(ringbell_connection_query(NULL, &SIZED(ringbell_connection_info)));
    NEEDED(ringbell_connection_query(call.client, NULL));
    NEEDED(ringbell_connection_connect(NULL, call.near.qp, NULL, 0, 0));
    NEEDED(ringbell_connection_start_connect(call.client, NULL, NULL, 0));
    NEEDED(ringbell_connection_accept(call.server, NULL, NULL, 0, 0));
    NEEDED(ringbell_connection_start_accept(call.server, call.far.qp, NULL, 1));
    NEEDED(ringbell_connection_wait_established(call.client, NULL, 0, &answer));
    NEEDED(ringbell_connection_reject(NULL, NULL, 0));
    NEEDED(ringbell_connection_reject(call.server, NULL, 1));
    NEEDED(ringbell_connection_wait_closed(NULL, 0, &answer));
    NEEDED(ringbell_connection_disconnect(NULL));
    ringbell_listener_destroy(NULL);
    ringbell_connection_destroy(NULL);
    end_call(&call);
}
