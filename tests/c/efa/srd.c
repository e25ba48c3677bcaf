// AWS EFA. `make test` runs these on the sim's EFA, apart from the other cases.

#include "../check.h"
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

enum { BYTES = 1 << 16 };

// A QP, with a destination for itself.
struct end {
    ringbell_efa *efa;
    ringbell_efa_info info;
    ringbell_srd_cq *cq;
    ringbell_srd_sq *sq;
    ringbell_srd_rq *rq;
    ringbell_srd_destination *self;
    ringbell_region *region;
    ringbell_remote_region remote;
    uint8_t *memory;
};

static struct end open_end(ringbell_srd_options options)
{
    struct end end = {.info.size = sizeof end.info, .memory = storage(BYTES)};
    OK(ringbell_efa_open(NULL, &end.efa));
    OK(ringbell_efa_query(end.efa, &end.info));
    uint32_t access = RINGBELL_ACCESS_LOCAL_WRITE | RINGBELL_ACCESS_REMOTE_READ |
                      (end.info.max_write ? RINGBELL_ACCESS_REMOTE_WRITE : 0);
    for (size_t at = 0; at < BYTES; at++)
        end.memory[at] = at % 251;
    OK(ringbell_region_register(ringbell_efa_device(end.efa), end.memory, BYTES, access, &end.region));
    OK(ringbell_region_remote(end.region, &end.remote));
    OK(ringbell_srd_cq_create(end.efa, 512, RINGBELL_CQ_EVENTS, &end.cq));
    options.size = sizeof options;
    OK(ringbell_srd_create(end.efa, end.cq, &options, &end.sq, &end.rq));
    uint8_t address[RINGBELL_SRD_ADDRESS_BYTES];
    OK(ringbell_srd_address(end.sq, address));
    OK(ringbell_srd_destination_create(end.efa, address, &end.self));
    return end;
}

static void close_end(struct end *end)
{
    ringbell_efa_close(end->efa);
    ringbell_srd_cq_destroy(end->cq);
    ringbell_srd_destroy(end->sq, end->rq);
    ringbell_srd_destination_destroy(end->self);
    ringbell_region_release(end->region);
}

static ringbell_slice slice(struct end *end, size_t offset, size_t length)
{
    ringbell_slice slice;
    OK(ringbell_region_slice(end->region, offset, length, &slice));
    return slice;
}

static ringbell_remote_address at(struct end *end, uint64_t offset)
{
    ringbell_remote_address address;
    OK(ringbell_remote_at(&end->remote, offset, &address));
    return address;
}

// Sleeps until there is one.
static ringbell_completion next(struct end *end)
{
    ringbell_completion done;
    struct pollfd readable = {.events = POLLIN};
    OK(ringbell_srd_cq_event_fd(end->cq, &readable.fd));
    for (bool may_sleep; ringbell_srd_poll(end->cq, &done, 1) == 0;) {
        OK(ringbell_srd_cq_arm(end->cq, &may_sleep));
        CHECK(!may_sleep || poll(&readable, 1, 60000) == 1);
    }
    return done;
}

// Fills `done` by id, from 0 up.
static void take(struct end *end, ringbell_completion *done, uint64_t count)
{
    for (uint64_t seen = 0; seen != (1u << count) - 1;) {
        ringbell_completion one = next(end);
        CHECK(one.id < count && !(seen >> one.id & 1));
        done[one.id] = one;
        seen |= 1u << one.id;
    }
}

CASE(srd_sends_of_each_shape_arrive_with_their_sender)
{
    struct end end = open_end((ringbell_srd_options){.send_slices = 2, .receive_slices = 2});
    ringbell_slice from[] = {slice(&end, 1, 2), {{0}}, slice(&end, 3, 3)}, whole = slice(&end, 1, 5);
    for (uint32_t shape = 0; shape < 3; shape++) {
        ringbell_slice into[] = {slice(&end, 1000 * shape + 1000, 1), slice(&end, 1000 * shape + 1001, 99)};
        OK(ringbell_srd_receive_list(end.rq, into, 2, 0, RINGBELL_MORE));
        OK(ringbell_srd_ring_receives(end.rq));
        uint64_t flags = RINGBELL_IMMEDIATE(shape + 7);
        OK(shape == 0   ? ringbell_srd_send(end.sq, &whole, end.self, 1, flags)
           : shape == 1 ? ringbell_srd_send_list(end.sq, from, 3, end.self, 1, flags)
                        : ringbell_srd_send_inline(end.sq, "\1\2\3\4\5", 5, end.self, 1, flags));
        ringbell_completion done[2];
        take(&end, done, 2);
        CHECK(done[0].result == RINGBELL_OK && done[1].result == RINGBELL_OK);
        CHECK(done[0].operation == RINGBELL_OP_RECEIVE && done[1].operation == RINGBELL_OP_SEND);
        CHECK(done[0].bytes == 5 && done[0].flags & RINGBELL_WITH_IMMEDIATE && done[0].immediate == shape + 7);
        CHECK(ringbell_srd_destination_sent(end.self, &done[0]) && !ringbell_srd_destination_sent(end.self, &done[1]));
        CHECK(!memcmp(end.memory + 1000 * shape + 1000, "\1\2\3\4\5", 5));
    }
    close_end(&end);
}

CASE(srd_requests_wait_for_a_ring_or_a_refusal)
{
    struct end end = open_end((ringbell_srd_options){0});
    ringbell_slice buffer = slice(&end, 1000, 8);
    ringbell_remote_address source = at(&end, 1);
    ringbell_completion done[2];
    for (int refuse = 0; refuse < 2; refuse++) {
        OK(ringbell_srd_read(end.sq, &buffer, end.self, &source, 0, RINGBELL_MORE));
        OK(ringbell_srd_read(end.sq, &buffer, end.self, &source, 1, RINGBELL_MORE | RINGBELL_SIGNAL));
        usleep(20000);
        EQUAL(ringbell_srd_poll(end.cq, done, 2), 0);
        if (refuse)
            GIVES(BAD_ARGUMENT, ringbell_srd_read(end.sq, &buffer, end.self, &source, 9, RINGBELL_IMMEDIATE(1)));
        else
            OK(ringbell_srd_ring(end.sq));
        take(&end, done, 2);
        CHECK(done[0].operation == RINGBELL_OP_READ && done[1].bytes == 8 && end.memory[1007] == 8);
    }
    close_end(&end);
}

// Debian 12's libefa has no WRITE, which must then be refused.
CASE(srd_pages_are_done_when_every_page_is)
{
    enum { PAGES = 100, PAGE = 128 };
    struct end end = open_end((ringbell_srd_options){.send_depth = 16});
    uint32_t ours[PAGES], theirs[PAGES];
    ringbell_slice unused = slice(&end, 0, 1);
    for (uint32_t page = 0; page < PAGES; page++) {
        ours[page] = page, theirs[page] = PAGES - 1 - page;
        OK(ringbell_srd_receive(end.rq, &unused, 1000, 0));
    }
    for (int write = 0; write < 2; write++) {
        ringbell_page_list local = {20000, ours, PAGE}, remote = {write ? 40000 : 0, theirs, PAGE};
        ringbell_srd_pages pages;
        OK(ringbell_srd_pages_init(end.region, &local, &end.remote, &remote, PAGES, PAGE, 0, &pages));
        if (write && !end.info.max_write) {
            GIVES(OPERATION_UNSUPPORTED, ringbell_srd_write_pages(end.sq, &pages, end.self, 0));
            break;
        }
        for (int arrivals = write ? PAGES : 0; pages.unfinished || arrivals;) {
            int result = write ? ringbell_srd_write_pages(end.sq, &pages, end.self, RINGBELL_IMMEDIATE(7))
                               : ringbell_srd_read_pages(end.sq, &pages, end.self, 0);
            CHECK(result == RINGBELL_OK || result == RINGBELL_FULL);
            ringbell_completion done = next(&end);
            if (!ringbell_srd_pages_count(&pages, &done))
                CHECK(done.operation == RINGBELL_OP_RECEIVE_WRITE && done.immediate == 7 && arrivals--);
        }
        CHECK(!pages.unposted && !pages.failed);
        for (uint32_t page = 0; page < PAGES; page++)
            CHECK(!memcmp(end.memory + 20000 + page * PAGE, end.memory + remote.offset + theirs[page] * PAGE, PAGE));
    }
    close_end(&end);
}

CASE(srd_writes_land_where_the_device_has_them)
{
    struct end probe = open_end((ringbell_srd_options){0});
    uint64_t flags = probe.info.inline_writes ? RINGBELL_SRD_INLINE_WRITES : 0;
    struct end end = open_end((ringbell_srd_options){.flags = flags});
    ringbell_slice data = slice(&end, 1, 2);
    ringbell_remote_address first = at(&end, 1000), second = at(&end, 1002);
    int missing = RINGBELL_OPERATION_UNSUPPORTED;
    EQUAL(ringbell_srd_write(end.sq, &data, end.self, &first, 0, 0), end.info.max_write ? 0 : missing);
    EQUAL(ringbell_srd_write_inline(end.sq, "ab", 2, end.self, &second, 1, 0), flags ? 0 : missing);
    ringbell_completion done[2];
    take(&end, done, !!end.info.max_write + !!flags);
    EQUAL(!memcmp(end.memory + 1000, "\1\2", 2), !!end.info.max_write);
    EQUAL(!memcmp(end.memory + 1002, "ab", 2), !!flags);
    close_end(&probe);
    close_end(&end);
}

CASE(srd_failures_have_a_cause_and_a_destroyed_qp_is_reaped)
{
    struct end end = open_end((ringbell_srd_options){.flags = RINGBELL_SRD_RECEIVER_RETRIES});
    OK(ringbell_srd_send_inline(end.sq, "a", 1, end.self, 4, 0));
    ringbell_completion refused = next(&end);
    GIVES(FAILED_RECEIVER_NOT_READY, refused.result);
    CHECK(refused.id == 4 && strstr(ringbell_efa_cause(refused.fault.vendor_syndrome), "no receive posted"));

    ringbell_slice buffer = slice(&end, 0, 8);
    OK(ringbell_srd_receive(end.rq, &buffer, 5, 0));
    ringbell_srd_destroy(end.sq, end.rq);
    ringbell_srd_destination_destroy(end.self);
    end.sq = NULL, end.rq = NULL, end.self = NULL;
    struct reports reports = {0};
    OK(ringbell_srd_cq_reap(end.cq, collect, &reports));
    CHECK(reports.count == 1 && reports.list[0].id == 5);
    GIVES(FAILED_ABANDONED, reports.list[0].result);
    EQUAL(ringbell_efa_release_peers(end.efa), 1);
    close_end(&end);
}

struct meeting {
    struct end end;
    int socket;
    ringbell_srd_destination *peer;
};

static void *meet(void *context)
{
    struct meeting *side = context;
    OK(ringbell_srd_connect_over(side->end.sq, side->socket, &side->peer));
    return NULL;
}

CASE(srd_peers_meet_over_a_socket)
{
    int sockets[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    struct meeting sides[2];
    for (int nth = 0; nth < 2; nth++)
        sides[nth] = (struct meeting){open_end((ringbell_srd_options){0}), sockets[nth], NULL};
    pthread_t other;
    CHECK(pthread_create(&other, NULL, meet, &sides[1]) == 0);
    meet(&sides[0]);
    CHECK(pthread_join(other, NULL) == 0);
    ringbell_slice buffer = slice(&sides[0].end, 0, 1);
    ringbell_remote_address source = at(&sides[1].end, 42);
    OK(ringbell_srd_read(sides[0].end.sq, &buffer, sides[0].peer, &source, 0, 0));
    CHECK(next(&sides[0].end).result == RINGBELL_OK && sides[0].end.memory[0] == 42);
    for (int nth = 0; nth < 2; nth++) {
        ringbell_srd_destination_destroy(sides[nth].peer);
        close_end(&sides[nth].end);
        close(sockets[nth]);
    }
}

CASE(srd_calls_refuse_bad_arguments)
{
    struct end end = open_end((ringbell_srd_options){0});
    ringbell_slice some = slice(&end, 0, 8), none = {0};
    ringbell_remote_address place = at(&end, 0);
    ringbell_srd_pages zeros = {0};
    ringbell_completion done;
    ringbell_srd_sq *sq;
    ringbell_srd_rq *rq;
    ringbell_srd_destination *peer;
    ringbell_efa *twin;
    uint8_t address[RINGBELL_SRD_ADDRESS_BYTES] = {0};
    const int nulls[] = {
        ringbell_efa_open(NULL, NULL),
        ringbell_efa_of(NULL, &twin),
        ringbell_efa_query(end.efa, NULL),
        ringbell_srd_cq_create(NULL, 8, 0, &end.cq),
        ringbell_srd_cq_arm(end.cq, NULL),
        ringbell_srd_cq_event_fd(end.cq, NULL),
        ringbell_srd_cq_reap(NULL, NULL, NULL),
        ringbell_srd_create(end.efa, NULL, NULL, &sq, &rq),
        ringbell_srd_address(end.sq, NULL),
        ringbell_srd_connect_over(NULL, 0, &peer),
        ringbell_srd_destination_create(end.efa, NULL, &peer),
        ringbell_srd_send(end.sq, &some, NULL, 0, 0),
        ringbell_srd_send_list(end.sq, NULL, 1, end.self, 0, 0),
        ringbell_srd_send_inline(end.sq, NULL, 1, end.self, 0, 0),
        ringbell_srd_write(end.sq, &some, end.self, NULL, 0, 0),
        ringbell_srd_write_inline(NULL, "a", 1, end.self, &place, 0, 0),
        ringbell_srd_read(end.sq, NULL, end.self, &place, 0, 0),
        ringbell_srd_ring(NULL),
        ringbell_srd_receive(end.rq, NULL, 0, 0),
        ringbell_srd_receive_list(end.rq, NULL, 1, 0, 0),
        ringbell_srd_ring_receives(NULL),
        ringbell_srd_pages_init(end.region, NULL, &end.remote, NULL, 1, 1, 0, &zeros),
        ringbell_srd_write_pages(end.sq, NULL, end.self, 0),
        ringbell_srd_read_pages(end.sq, &zeros, NULL, 0),
        -ringbell_srd_poll(end.cq, NULL, 1),
    };
    for (size_t nth = 0; nth < COUNT(nulls); nth++)
        GIVES(NULL_POINTER, nulls[nth]);
    CHECK(!ringbell_efa_device(NULL) && !ringbell_srd_pages_count(&zeros, NULL));
    GIVES(BAD_ARGUMENT, ringbell_srd_send(end.sq, &some, end.self, 0, RINGBELL_FENCE));
    GIVES(BAD_PAGES, ringbell_srd_read_pages(end.sq, &zeros, end.self, 0));
    GIVES(NO_BUFFER, ringbell_srd_receive(end.rq, &none, 0, 0));
    GIVES(MISMATCH, ringbell_srd_destination_create(end.efa, address, &peer));
    GIVES(OUT_OF_RANGE, ringbell_srd_create(end.efa, end.cq, &SIZED(ringbell_srd_options, .send_slices = 3), &sq, &rq));
    BECAUSE("send_slices is 3");
    GIVES(BAD_ARGUMENT, ringbell_srd_create(end.efa, end.cq, &SIZED(ringbell_srd_options, .receiver_retries = 3), &sq, &rq));
    EQUAL(ringbell_srd_poll(end.cq, &done, 1), 0);

    OK(ringbell_efa_of(ringbell_efa_device(end.efa), &twin));
    GIVES(MISMATCH, ringbell_srd_create(twin, end.cq, NULL, &sq, &rq));
    ringbell_efa_close(twin);
    close_end(&end);
}
