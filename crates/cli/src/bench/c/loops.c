// The timed loops of the `ringbell-c` path, and the attaching of its queues. mod.rs repeats the two
// structs. Nothing is freed: the process is short.

#include <ringbell.h>
#include <stdlib.h>

enum { TABLE = 64, LAPS = 4, ROUND = TABLE * LAPS, SLOT = 128 };
enum kind { WRITE, INLINE_WRITE, READ, FETCH_ADD, SEND, BULK, PAGES, INLINE_8, INLINE_64 };

struct ring {
    void *buffer;
    uint32_t *record;
    uint32_t entries, stride;
};

struct buffer {
    uint8_t *host;
    uint64_t address;
    uint32_t local_key, remote_key;
};

struct plan {
    struct ring sq, rq, cqs[2];
    struct buffer local, remote;
    void *doorbell;
    uint32_t half, qp_number, max_inline;
    struct {
        uint64_t id, receive_id, local, remote, length, addend;
    } table[TABLE];
};

struct request {
    ringbell_slice data;
    ringbell_remote_address to;
    uint64_t id, addend;
    const void *bytes;
    size_t length;
};

struct queues {
    struct request requests[TABLE];
    ringbell_buffer receives[TABLE];
    ringbell_transfer transfers[TABLE];
    uint32_t pages[2][TABLE];
    ringbell_region *local;
    ringbell_remote_region remote;
    ringbell_sq *sq;
    ringbell_rq *rq;
    ringbell_cq *cqs[2];
};

#define TRY(call)                                                                                  \
    do {                                                                                           \
        ringbell_result result = (call);                                                           \
        if (__builtin_expect(result != RINGBELL_OK, 0))                                            \
            return result;                                                                         \
    } while (0)
#define STORAGE(size) aligned_alloc(ringbell_storage_alignment(), size), size

const size_t queues_size = sizeof(struct queues);

static int attach_region(ringbell_region_table *table, struct buffer buffer, ringbell_region **region)
{
    ringbell_registration registration = {
        sizeof registration, buffer.host, buffer.address, TABLE * SLOT, buffer.local_key, buffer.remote_key, 15, 0};
    return ringbell_region_attach(table, &registration, STORAGE(ringbell_region_storage_size()), region);
}

int attach(struct queues *q, const struct plan *plan)
{
    ringbell_region_table *table;
    ringbell_region *target;
    ringbell_doorbell *doorbell;
    TRY(ringbell_region_table_init(STORAGE(ringbell_region_table_storage_size(2)), &table));
    TRY(attach_region(table, plan->local, &q->local));
    TRY(attach_region(table, plan->remote, &target));
    q->remote = (ringbell_remote_region){plan->remote.address, TABLE * SLOT, plan->remote.remote_key, 15};
    for (int i = 0; i < 2; i++) {
        struct ring cq = plan->cqs[i];
        ringbell_completion_ring ring = {.size = sizeof ring, .buffer = cq.buffer, .record = cq.record,
                                         .entries = cq.entries, .entry_bytes = cq.stride};
        TRY(ringbell_cq_attach(table, &ring, STORAGE(ringbell_cq_storage_size(1)), &q->cqs[i]));
    }
    ringbell_send_ring sq = {.size = sizeof sq, .buffer = plan->sq.buffer, .record = plan->sq.record,
                             .qp_number = plan->qp_number, .transport = RINGBELL_RC,
                             .blocks = plan->sq.entries, .depth = ROUND, .max_slices = 1,
                             .max_inline = plan->max_inline, .atomics = RINGBELL_ATOMICS_HOST_ORDER};
    ringbell_receive_ring rq = {.size = sizeof rq, .buffer = plan->rq.buffer, .record = plan->rq.record,
                                .qp_number = plan->qp_number, .entries = plan->rq.entries,
                                .entry_bytes = plan->rq.stride, .depth = ROUND};
    TRY(ringbell_doorbell_attach(plan->doorbell, plan->half, STORAGE(ringbell_doorbell_storage_size()), &doorbell));
    TRY(ringbell_doorbell_set_one_thread(doorbell, true));
    TRY(ringbell_sq_attach(q->cqs[0], &sq, doorbell, STORAGE(ringbell_sq_storage_size(sq.blocks)), &q->sq));
    TRY(ringbell_rq_attach(q->cqs[1], &rq, STORAGE(ringbell_rq_storage_size(rq.entries)), &q->rq));

    for (int i = 0; i < TABLE; i++) {
        __auto_type of = plan->table[i];
        struct request *request = &q->requests[i];
        *request = (struct request){.id = of.id, .addend = of.addend, .bytes = plan->local.host + of.local,
                                    .length = of.length};
        TRY(ringbell_region_slice(q->local, of.local, of.length, &request->data));
        TRY(ringbell_remote_at(&q->remote, of.remote, &request->to));
        TRY(ringbell_region_slice(target, of.remote, SLOT, &q->receives[i].slice));
        q->receives[i].id = of.receive_id;
        q->transfers[i] = (ringbell_transfer){of.local, of.remote, of.length};
        q->pages[0][i] = of.local / SLOT, q->pages[1][i] = of.remote / SLOT;
    }
    return RINGBELL_OK;
}

static inline __attribute__((always_inline)) int post_one(ringbell_sq *sq, enum kind kind,
                                                          const struct request *r, uint64_t flags)
{
    switch (kind) {
    case INLINE_WRITE: return ringbell_write_inline(sq, r->bytes, r->length, &r->to, r->id, flags);
    case INLINE_8: return ringbell_write_inline(sq, r->bytes, 8, &r->to, r->id, flags);
    case INLINE_64: return ringbell_write_inline(sq, r->bytes, 64, &r->to, r->id, flags);
    case READ: return ringbell_read(sq, &r->data, &r->to, r->id, flags);
    case FETCH_ADD: return ringbell_fetch_add(sq, &r->data, &r->to, r->addend, r->id, flags);
    case SEND: return ringbell_send(sq, &r->data, r->id, flags);
    default: return ringbell_write(sq, &r->data, &r->to, r->id, flags);
    }
}

// Each kind has its own loop, as it would in a program.
static inline __attribute__((always_inline)) int post_each(struct queues *q, enum kind kind, size_t batch)
{
    ringbell_sq *sq = q->sq;
    for (int lap = 0; lap < LAPS; lap++) {
        const struct request *next = q->requests, *end = next + TABLE;
        if (batch == 1)
            for (; next != end; next++)
                TRY(post_one(sq, kind, next, RINGBELL_SIGNAL));
        while (next != end) {
            for (const struct request *last = next + batch - 1; next != last; next++)
                TRY(post_one(sq, kind, next, RINGBELL_SIGNAL | RINGBELL_MORE));
            TRY(post_one(sq, kind, next++, RINGBELL_SIGNAL));
        }
    }
    return RINGBELL_OK;
}

// What a timed loop reads, for the caller to bring into the cache.
const void *operands(const struct queues *q, enum kind kind, bool receives, size_t *size)
{
#define OF(table) (*size = sizeof q->table, (const void *)q->table)
    return receives ? OF(receives) : kind == BULK ? OF(transfers) : kind == PAGES ? OF(pages) : OF(requests);
}

int post_sends(struct queues *q, enum kind kind, size_t batch)
{
    size_t count;
    ringbell_pages pages;
    ringbell_page_list ours = {0, q->pages[0], SLOT}, theirs = {0, q->pages[1], SLOT};
    const struct request *first = q->requests;
    switch (kind) {
    case WRITE: return post_each(q, WRITE, batch);
    case INLINE_WRITE: return post_each(q, INLINE_WRITE, batch);
    case INLINE_8: return post_each(q, INLINE_8, batch);
    case INLINE_64: return post_each(q, INLINE_64, batch);
    case READ: return post_each(q, READ, batch);
    case FETCH_ADD: return post_each(q, FETCH_ADD, batch);
    case SEND: return post_each(q, SEND, batch);
    case BULK:
        for (int lap = 0; lap < LAPS; lap++) {
            TRY(ringbell_write_bulk(q->sq, q->local, &q->remote, q->transfers, batch, first->id, 0, &count));
            TRY(count == batch ? RINGBELL_OK : RINGBELL_FULL);
        }
        break;
    case PAGES:
        for (int lap = 0; lap < LAPS; lap++) {
            TRY(ringbell_pages_init(q->local, &ours, &q->remote, &theirs, batch, first->length, first->id, &pages));
            TRY(ringbell_write_pages(q->sq, &pages, 0, &count));
            TRY(count == 0 ? RINGBELL_OK : RINGBELL_FULL);
        }
    }
    return RINGBELL_OK;
}

int post_receives(struct queues *q, bool again, size_t batch)
{
    size_t taken;
    for (size_t posted = 0; posted < ROUND; posted += batch)
        TRY(again ? ringbell_rearm(q->rq, batch)
                  : ringbell_receive_bulk(q->rq, &q->receives[posted % TABLE], batch, &taken));
    return RINGBELL_OK;
}

// Says whether each poll gave a whole batch.
bool take(struct queues *q, bool receives, ringbell_brief *out, size_t count, int batch)
{
    static ringbell_completion details[ROUND];
    ringbell_cq *cq = q->cqs[receives];
    for (ringbell_brief *end = out + count; out != end; out += batch)
        if (ringbell_poll_brief(cq, out, batch, details) != batch)
            return false;
    return true;
}

bool find_nothing(struct queues *q)
{
    ringbell_brief brief;
    ringbell_completion details;
    ringbell_cq *cq = q->cqs[0];
#pragma GCC unroll 4
    for (int i = 0; i < ROUND; i++)
        if (ringbell_poll_brief(cq, &brief, 1, &details))
            return false;
    return true;
}

bool uses_simd(struct queues *q)
{
    ringbell_sq_info info = {.size = sizeof info};
    return ringbell_sq_query(q->sq, &info) == RINGBELL_OK && info.simd;
}
