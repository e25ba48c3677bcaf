// The events and errors of rdma_cm, as the kernel gives them.

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #holds), exit(1)))

static struct rdma_event_channel *channel;
static char said[256];
static int status;
static struct rdma_ud_param service;

static struct sockaddr *at(const char *host, int port)
{
    static struct sockaddr_in address;
    address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = inet_addr(host)};
    return (struct sockaddr *)&address;
}

static int is_readable(int milliseconds)
{
    return poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, milliseconds);
}

static struct rdma_cm_id *next(enum rdma_cm_event_type wanted)
{
    struct rdma_cm_event *event;
    CHECK(is_readable(100000) && !rdma_get_cm_event(channel, &event));
    if (event->event != wanted)
        fprintf(stderr, "%s, not %s\n", rdma_event_str(event->event), rdma_event_str(wanted)), exit(1);
    struct rdma_cm_id *id = event->id;
    memset(said, 0, sizeof said);
    if (event->param.conn.private_data_len) // A datagram's event keeps it in the same place.
        memcpy(said, event->param.conn.private_data, event->param.conn.private_data_len);
    status = event->status;
    service = event->param.ud;
    CHECK(!rdma_ack_cm_event(event));
    return id;
}

static struct rdma_cm_id *id_in(enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    CHECK(!rdma_create_id(channel, &id, NULL, space));
    return id;
}

static struct rdma_cm_id *new_id(void)
{
    return id_in(RDMA_PS_TCP);
}

static struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr shape = {.cap = {1, 1, 1, 1, 0}, .qp_type = id->qp_type};
    CHECK(!rdma_create_qp(id, NULL, &shape));
    return id;
}

static struct rdma_conn_param *saying(const char *words)
{
    static struct rdma_conn_param parameters;
    parameters = (struct rdma_conn_param){.private_data = words, .private_data_len = strlen(words)};
    return &parameters;
}

static struct rdma_cm_id *call(int port, const char *words)
{
    struct rdma_cm_id *id = new_id();
    CHECK(!rdma_resolve_addr(id, NULL, at("127.0.0.1", port), 1000));
    CHECK(next(RDMA_CM_EVENT_ADDR_RESOLVED) == id && id->verbs);
    CHECK(!rdma_resolve_route(id, 1000));
    with_qp(next(RDMA_CM_EVENT_ROUTE_RESOLVED));
    CHECK(rdma_connect(id, saying("these words are more than the 56 bytes that a request has room for")) && errno == EINVAL);
    CHECK(!rdma_connect(id, saying(words)));
    return id;
}

static void peer(int port)
{
    CHECK((channel = rdma_create_event_channel()));
    call(port, "from a child");
    next(RDMA_CM_EVENT_ESTABLISHED);
    pause();
}

// As rping's event thread, it learns that there is an event and reads it later.
static void *read_slowly(void *barrier)
{
    next(RDMA_CM_EVENT_ADDR_RESOLVED);
    pthread_barrier_wait(barrier);
    CHECK(is_readable(100000));
    pthread_barrier_wait(barrier);
    usleep(10000);
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(channel, &event) && !rdma_ack_cm_event(event));
    return NULL;
}

static void destroy_beside_a_reader(void)
{
    pthread_t reader;
    pthread_barrier_t barrier;
    struct rdma_cm_id *id = new_id();
    CHECK(!pthread_barrier_init(&barrier, NULL, 2) && !pthread_create(&reader, NULL, read_slowly, &barrier));
    CHECK(!rdma_resolve_addr(id, NULL, at("127.0.0.1", 1), 1000));
    pthread_barrier_wait(&barrier);
    CHECK(!rdma_resolve_route(id, 1000));
    pthread_barrier_wait(&barrier);
    CHECK(!rdma_destroy_id(id) && !pthread_join(reader, NULL));

    // With the reader gone, the wait ends and the event is dropped.
    id = new_id();
    CHECK(!rdma_resolve_addr(id, NULL, at("127.0.0.1", 1), 1000));
    CHECK(is_readable(0) && !rdma_destroy_id(id) && !is_readable(0));
}

static struct rdma_cm_id *ask(enum rdma_port_space space, struct sockaddr *to)
{
    struct rdma_cm_id *id = id_in(space);
    CHECK(!rdma_resolve_addr(id, NULL, to, 1000) && !rdma_resolve_route(next(RDMA_CM_EVENT_ADDR_RESOLVED), 1000));
    CHECK(!rdma_connect(with_qp(next(RDMA_CM_EVENT_ROUTE_RESOLVED)), saying("who is there?")));
    return id;
}

// Returns the id that the caller has reached.
static struct rdma_cm_id *listener_of(struct sockaddr *address)
{
    struct rdma_cm_id *id = ask(RDMA_PS_TCP, address);
    struct rdma_cm_event *event;
    CHECK(is_readable(100000) && !rdma_get_cm_event(channel, &event) && event->event == RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_cm_id *listener = event->listen_id, *caller = event->id;
    CHECK(!rdma_ack_cm_event(event) && !rdma_reject(caller, NULL, 0) && next(RDMA_CM_EVENT_REJECTED) == id);
    return listener;
}

static void share_a_port_between_families(void)
{
    struct sockaddr_in6 any = {.sin6_family = AF_INET6, .sin6_port = htons(3260)}, loopback = any;
    loopback.sin6_addr = in6addr_loopback;
    struct rdma_cm_id *both = new_id(), *four = new_id(), *six = new_id();
    CHECK(!rdma_bind_addr(both, (struct sockaddr *)&any) && !rdma_listen(both, 1));
    CHECK(rdma_bind_addr(four, at("0.0.0.0", 3260)) && errno == EADDRNOTAVAIL);
    CHECK(listener_of(at("127.0.0.1", 3260)) == both && listener_of((struct sockaddr *)&loopback) == both);
    CHECK(rdma_set_option(both, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){1}, sizeof(int)) && errno == EINVAL);
    CHECK(!rdma_destroy_id(both));

    CHECK(!rdma_set_option(six, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){1}, sizeof(int)));
    CHECK(!rdma_bind_addr(six, (struct sockaddr *)&any) && !rdma_listen(six, 1));
    CHECK(!rdma_bind_addr(four, at("0.0.0.0", 3260)) && !rdma_listen(four, 1));
    CHECK(listener_of(at("127.0.0.1", 3260)) == four && listener_of((struct sockaddr *)&loopback) == six);
}

static void find_a_datagram_service(void)
{
    struct rdma_cm_id *listener = id_in(RDMA_PS_UDP);
    CHECK(!rdma_bind_addr(listener, at("0.0.0.0", 3260)) && !rdma_listen(listener, 1));
    struct rdma_cm_id *client = ask(RDMA_PS_UDP, at("127.0.0.1", 3260));
    CHECK(!rdma_reject(next(RDMA_CM_EVENT_CONNECT_REQUEST), "no", 2));
    CHECK(next(RDMA_CM_EVENT_UNREACHABLE) == client && status == 2 && !strcmp(said, "no"));

    client = ask(RDMA_PS_UDP, at("127.0.0.1", 3260));
    struct rdma_cm_id *server = with_qp(next(RDMA_CM_EVENT_CONNECT_REQUEST));
    CHECK(!strcmp(said, "who is there?") && !rdma_accept(server, saying("me")));
    CHECK(next(RDMA_CM_EVENT_ESTABLISHED) == client && !strcmp(said, "me") && !is_readable(0));
    CHECK(service.qp_num == server->qp->qp_num && service.qkey == RDMA_UDP_QKEY);

    static char bytes[100] = "datagram";
    struct ibv_mr *mr = rdma_reg_msgs(server, bytes, sizeof bytes);
    struct ibv_ah *ah = ibv_create_ah(client->pd, &service.ah_attr);
    struct ibv_wc done;
    CHECK(mr && ah && !rdma_post_recv(server, NULL, bytes + 10, 90, mr));
    CHECK(!rdma_post_ud_send(client, NULL, bytes, 9, mr, IBV_SEND_SIGNALED, ah, service.qp_num));
    CHECK(rdma_get_recv_comp(server, &done) == 1 && !done.status && !strcmp(bytes + 10 + 40, "datagram"));
    CHECK(rdma_join_multicast(client, at("239.0.0.1", 0), NULL) && errno == EOPNOTSUPP);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        peer(atoi(argv[1]));
    CHECK((channel = rdma_create_event_channel()));
    CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    struct rdma_cm_event *event;
    CHECK(!is_readable(0) && rdma_get_cm_event(channel, &event) && errno == EAGAIN);

    struct rdma_cm_id *listener = new_id(), *other = new_id();
    CHECK(rdma_bind_addr(other, at("198.51.100.1", 0)) && errno == EADDRNOTAVAIL);
    CHECK(!rdma_bind_addr(listener, at("0.0.0.0", 0)) && !listener->verbs);
    int port = ntohs(rdma_get_src_port(listener));
    CHECK(port && rdma_bind_addr(other, at("0.0.0.0", port)) && errno == EADDRNOTAVAIL);
    CHECK(!rdma_resolve_addr(other, NULL, at("198.51.100.1", port), 1000));
    CHECK(next(RDMA_CM_EVENT_ADDR_ERROR) == other && !rdma_destroy_id(other));

    other = call(port, "too early");
    CHECK(next(RDMA_CM_EVENT_REJECTED) == other && status == 8);

    CHECK(!rdma_listen(listener, 4));
    other = call(port, "may I?");
    struct rdma_cm_id *caller = next(RDMA_CM_EVENT_CONNECT_REQUEST);
    CHECK(!strcmp(said, "may I?") && rdma_get_dst_port(caller) == rdma_get_src_port(other));
    CHECK(!rdma_reject(caller, "no", 2) && !rdma_destroy_id(caller));
    CHECK(next(RDMA_CM_EVENT_REJECTED) == other && status == 28 && !strcmp(said, "no"));

    other = call(port, "and now?");
    caller = with_qp(next(RDMA_CM_EVENT_CONNECT_REQUEST));
    CHECK(!rdma_accept(caller, saying("yes")));
    CHECK(next(RDMA_CM_EVENT_ESTABLISHED) == other && !strcmp(said, "yes"));
    CHECK(next(RDMA_CM_EVENT_ESTABLISHED) == caller && caller->qp->state == IBV_QPS_RTS);
    struct rdma_event_channel *first = channel, *second = rdma_create_event_channel();
    CHECK(!rdma_migrate_id(caller, second) && !rdma_disconnect(other));
    CHECK(next(RDMA_CM_EVENT_DISCONNECTED) == other && !is_readable(0));
    channel = second;
    CHECK(next(RDMA_CM_EVENT_DISCONNECTED) == caller && !rdma_disconnect(caller) && !is_readable(0));
    channel = first;

    char number[16];
    pid_t child = fork();
    if (!child) {
        snprintf(number, sizeof number, "%d", port);
        execl("/proc/self/exe", "manager", number, NULL);
    }
    caller = with_qp(next(RDMA_CM_EVENT_CONNECT_REQUEST));
    CHECK(!strcmp(said, "from a child") && !rdma_accept(caller, NULL));
    next(RDMA_CM_EVENT_ESTABLISHED);
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    CHECK(next(RDMA_CM_EVENT_DISCONNECTED) == caller);

    other = call(port, "unheard");
    CHECK(!rdma_destroy_id(listener) && next(RDMA_CM_EVENT_REJECTED) == other);
    share_a_port_between_families();
    find_a_datagram_service();
    destroy_beside_a_reader();
    puts("all events came");
    return 0;
}
