// A C program that makes any datapath calls that the header allows, with any values, on plain rings
// whose NIC it plays. Every buffer has its exact size. A refused call takes nothing, the ring holds
// only whole WQEs, and every request has one outcome at most, in order.
#undef NDEBUG
#include <assert.h>
#include <endian.h>
#include <ringbell.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCKS = 16, RECEIVES = 8, ENTRIES = 64, MEMORY = 512, QP = 0x123, SHARED_QP = 0x456 };
enum { SENDS, OWN, SHARED };

static const uint8_t *input, *input_end;
static void *blocks[1 << 16];
static size_t block_count;

static struct {
    ringbell_region *regions[2];
    ringbell_remote_region remote;
    ringbell_destination destination;
    ringbell_cq *cq;
    ringbell_sq *sq;
    ringbell_rq *rqs[3];
    ringbell_send_ring send_ring;
    ringbell_doorbell *doorbell;
    uint8_t *rings[3], *completions;
    uint32_t *records[3], *consumer, produced;
    // For each queue: where the NIC is, the next id, and the least that may still be reported.
    uint16_t fetched[3], shared_head;
    uint64_t next_id[3], floor[3];
} run;

static uint64_t bytes(int count)
{
    uint64_t value = 0;
    while (count-- && input < input_end)
        value = value << 8 | *input++;
    return value;
}

static unsigned below(unsigned end) { return bytes(1) % end; }

// A small number, or now and then any.
static uint64_t number(unsigned end) { return below(16) == 15 ? bytes(8) : bytes(2) % end; }

static void *zeros(size_t size, size_t alignment)
{
    void *block;
    assert(posix_memalign(&block, alignment, size) == 0 && block_count < 1 << 16);
    return blocks[block_count++] = memset(block, 0, size);
}

#define ARRAY(type, count) ((type *)zeros(sizeof(type) * (count), 16))
#define MAYBE(pointer) (below(64) == 63 ? NULL : (pointer))
#define OK(call) assert((call) == RINGBELL_OK)
#define STORAGE(size) zeros(size, ringbell_storage_alignment()), size

// A struct that starts with its size, as an older, a newer or a faulty caller would give it.
static void *sized(const void *value, size_t size)
{
    size_t stated = below(16) == 15 ? 8 + below(256) : size;
    uint8_t *copy = memcpy(zeros(stated, 16), value, stated < size ? stated : size);
    copy[stated - 1] |= stated > size && below(2);
    memcpy(copy, &stated, sizeof stated);
    return copy;
}

static uint64_t flags(void)
{
    static const uint64_t usual = RINGBELL_MORE | RINGBELL_SIGNAL | RINGBELL_FENCE;
    switch (below(16)) {
    case 15: return bytes(8);
    case 14: return RINGBELL_IMMEDIATE(bytes(4)) | bytes(1);
    default: return bytes(1) & usual;
    }
}

static ringbell_slice *slices(size_t count)
{
    ringbell_slice *list = ARRAY(ringbell_slice, count);
    for (size_t i = 0; i < count; i++) {
        size_t offset = number(MEMORY), length = below(2) ? number(300) : 8;
        bool fits = offset <= MEMORY && length <= MEMORY - offset;
        ringbell_result result = ringbell_region_slice(run.regions[below(2)], offset, length, &list[i]);
        assert(result == (fits ? RINGBELL_OK : RINGBELL_OUT_OF_BOUNDS));
        if (!fits)
            OK(ringbell_region_slice(run.regions[0], 0, 0, &list[i]));
    }
    return list;
}

static ringbell_remote_address *place(void)
{
    ringbell_remote_address *address = ARRAY(ringbell_remote_address, 1);
    return ringbell_remote_at(&run.remote, number(MEMORY + 8), address) ? NULL : address;
}

static uint32_t outstanding(int queue)
{
    ringbell_sq_info sends = {.size = sizeof sends};
    ringbell_rq_info receives = {.size = sizeof receives};
    OK(queue == SENDS ? ringbell_sq_query(run.sq, &sends) : ringbell_rq_query(run.rqs[queue], &receives));
    return sends.outstanding + receives.outstanding;
}

// An id has its queue in its high bits. Receives are reported without a gap.
static void note(uint64_t id, ringbell_result result)
{
    int queue = id >> 32;
    assert(result < RINGBELL_BAD_ENTRY_UNKNOWN_QP && *ringbell_strerror(result));
    assert(queue <= SHARED && id >= run.floor[queue] && id < run.next_id[queue]);
    assert(queue == SENDS || id == run.floor[queue]);
    run.floor[queue] = id + 1;
}

static void report(const ringbell_completion *completion, void *context)
{
    assert(context == &run);
    note(completion->id, completion->result);
}

static ringbell_result post_general(ringbell_sq *sq, uint64_t id)
{
    ringbell_request request = {.operation = number(15), .id = id, .flags = flags(), .key = bytes(1)};
    if (below(2)) {
        ringbell_piece *pieces = ARRAY(ringbell_piece, request.piece_count = below(70));
        for (size_t i = 0; i < request.piece_count; i++) {
            pieces[i].length = i < 4 ? below(100) : 0;
            pieces[i].data = MAYBE(zeros(pieces[i].length, 8));
        }
        request.pieces = MAYBE(pieces);
    }
    if (below(2))
        request.slices = slices(request.slice_count = below(6));
    request.remote = place();
    request.destination = MAYBE(&run.destination);
    ringbell_window window = {.key = 0x500, .kind = below(4)};
    ringbell_binding *binding = ARRAY(ringbell_binding, 1);
    if (!ringbell_window_binding(&window, run.regions[below(2)], number(MEMORY), number(MEMORY),
                                 number(64), binding, ARRAY(ringbell_remote_region, 1)))
        request.binding = binding;
    return ringbell_post(sq, sized(&request, sizeof request));
}

static ringbell_result post_raw(ringbell_sq *sq, uint64_t id)
{
    ringbell_blocks room;
    uint32_t count = number(6);
    ringbell_result result = below(8) == 7 ? RINGBELL_FULL : ringbell_reserve(sq, count, &room);
    if (result == RINGBELL_OK) {
        size_t before_wrap = count < room.contiguous ? count : room.contiguous;
        memset((uint8_t *)room.first + 16, 0, before_wrap * 64 - 16);
        memset(room.rest, 0, (count - before_wrap) * 64);
        ((uint8_t *)room.first)[7] = below(24);
    }
    return ringbell_commit(sq, id, flags());
}

static ringbell_result post_one(ringbell_sq *sq, uint64_t id)
{
    size_t length = below(200);
    const void *data = MAYBE(zeros(length, 8));
    const ringbell_slice *slice = MAYBE(slices(1));
    const ringbell_destination *to = MAYBE(&run.destination);
    switch (below(13)) {
    case 0: return ringbell_send(sq, slice, id, flags());
    case 1: return ringbell_send_inline(sq, data, length, id, flags());
    case 2: return ringbell_send_to(sq, slice, to, id, flags());
    case 3: return ringbell_send_to_inline(sq, data, length, to, id, flags());
    case 4: return ringbell_write(sq, slice, place(), id, flags());
    case 5: return ringbell_write_inline(sq, data, length, place(), id, flags());
    case 6: return ringbell_read(sq, slice, place(), id, flags());
    case 7: return ringbell_fetch_add(sq, slice, place(), 1, id, flags());
    case 8: return ringbell_compare_swap(sq, slice, place(), 1, 2, id, flags());
    case 9: return post_raw(sq, id);
    default: return post_general(sq, id);
    }
}

// Returns how many requests the call says that it took.
static size_t post_many(ringbell_sq *sq, uint64_t id)
{
    size_t count = below(24), taken = 0;
    const ringbell_region *local = MAYBE(run.regions[below(2)]);
    unsigned kind = below(5);
    if (kind < 2) {
        ringbell_transfer *list = ARRAY(ringbell_transfer, count);
        for (size_t i = 0; i < count; i++)
            list[i] = (ringbell_transfer){number(MEMORY), number(MEMORY), number(64)};
        (kind ? ringbell_read_bulk : ringbell_write_bulk)(sq, local, &run.remote, MAYBE(list), count,
                                                          id, flags(), &taken);
    } else if (kind < 4) {
        ringbell_page_list lists[2];
        for (int side = 0; side < 2; side++) {
            uint32_t *indices = ARRAY(uint32_t, count);
            for (size_t i = 0; i < count; i++)
                indices[i] = number(16);
            lists[side] = (ringbell_page_list){number(64), MAYBE(indices), number(32)};
        }
        ringbell_pages pages;
        size_t remaining = count;
        if (!ringbell_pages_init(local, &lists[0], &run.remote, &lists[1], count, number(32) + 1, id, &pages))
            (kind == 2 ? ringbell_write_pages : ringbell_read_pages)(sq, &pages, flags(), &remaining);
        taken = count - remaining;
    } else {
        ringbell_datagram *list = ARRAY(ringbell_datagram, count);
        for (size_t i = 0; i < count; i++)
            list[i] = (ringbell_datagram){*slices(1), MAYBE(&run.destination)};
        ringbell_send_burst(sq, MAYBE(list), count, id, flags(), &taken);
    }
    assert(taken <= count);
    return taken;
}

static size_t receive(ringbell_rq *rq, uint64_t id)
{
    size_t count = below(6), taken = 0;
    if (below(2))
        return ringbell_receive(rq, MAYBE(slices(count)), count, id) == RINGBELL_OK;
    ringbell_buffer *list = ARRAY(ringbell_buffer, count);
    for (size_t i = 0; i < count; i++)
        list[i] = (ringbell_buffer){*slices(1), id + i};
    ringbell_receive_bulk(rq, MAYBE(list), count, &taken);
    return taken;
}

static void post(int queue)
{
    uint32_t before = outstanding(queue);
    uint64_t id = run.next_id[queue];
    size_t taken = queue != SENDS ? receive(MAYBE(run.rqs[queue]), id)
                   : below(4)     ? post_one(MAYBE(run.sq), id) == RINGBELL_OK
                                  : post_many(MAYBE(run.sq), id);
    assert(outstanding(queue) == before + taken);
    run.next_id[queue] += taken;
}

// Executes the next WQE of a queue, if the record has published one.
static void execute(int queue)
{
    uint16_t counter = run.fetched[queue], published = be32toh(*run.records[queue]) - counter;
    if (!published)
        return;
    uint8_t opcode = 2, *wqe = run.rings[queue] + counter % BLOCKS * 64, size = 1;
    if (queue == SENDS) {
        opcode = 0, size = (wqe[7] + 3) / 4;
        assert((wqe[1] << 8 | wqe[2]) == counter && (wqe[5] << 8 | wqe[6]) == QP);
        assert(size != 0 && size <= published);
    } else if (queue == SHARED) {
        counter = run.shared_head;
        run.shared_head = run.rings[SHARED][counter * 64 + 3];
    }
    run.fetched[queue] += size;
    bool fails = below(16) == 15;
    if (queue == SENDS && !fails && !(wqe[11] & 8))
        return;
    assert(((run.produced - be32toh(*run.consumer)) & 0xffffff) < ENTRIES);
    uint8_t *entry = run.completions + run.produced % ENTRIES * 64;
    uint32_t qp = htobe32((queue == SENDS ? wqe[3] << 24 : 0) | (queue == SHARED ? SHARED_QP : QP));
    memcpy(entry + 56, &qp, 4);
    entry[47] = below(33), entry[55] = 0x05, entry[60] = counter >> 8, entry[61] = counter;
    opcode = !fails ? opcode : queue == SENDS ? 13 : 14;
    entry[63] = opcode << 4 | below(2) << 2 | (run.produced++ / ENTRIES & 1);
}

static void poll(int max)
{
    size_t room = max < 0 ? 0 : max;
    ringbell_completion *full = ARRAY(ringbell_completion, room);
    ringbell_brief *briefs = ARRAY(ringbell_brief, room);
    unsigned kind = below(3);
    int count = kind == 0 ? ringbell_poll(MAYBE(run.cq), MAYBE(full), max)
                          : ringbell_poll_brief(MAYBE(run.cq), MAYBE(briefs), max, kind == 1 ? full : NULL);
    assert(count <= (int)room);
    for (int i = 0; i < count; i++)
        kind == 0 ? note(full[i].id, full[i].result) : note(briefs[i].id, briefs[i].result);
}

// Tries a description that may be bad, and then the good one.
static void attach_sends(void)
{
    size_t size = ringbell_sq_storage_size(BLOCKS);
    ringbell_send_ring ring = run.send_ring;
    *ring.record = run.fetched[SENDS] = 0;
    ring.transport = below(8) == 7 ? number(256) : RINGBELL_RC + below(3);
    ring.depth = BLOCKS - number(BLOCKS), ring.flags = number(8), ring.atomics = number(3) ^ 1;
    size_t given = size - (below(16) == 15) * (1 + below(64));
    if (ringbell_sq_attach(run.cq, sized(&ring, sizeof ring), MAYBE(run.doorbell), STORAGE(given), &run.sq))
        OK(ringbell_sq_attach(run.cq, &run.send_ring, run.doorbell, STORAGE(size), &run.sq));
    else
        assert(given == size);
}

static void set_up(void)
{
    memset(&run, 0, sizeof run);
    ringbell_region_table *table;
    OK(ringbell_region_table_init(STORAGE(ringbell_region_table_storage_size(2)), &table));
    for (unsigned i = 0; i < 2; i++) {
        ringbell_registration registration = {
            .size = sizeof registration, .host = zeros(MEMORY, 8), .address = 0x1000, .length = MEMORY,
            .local_key = 0x201 + (i << 8), .access = i ? below(32) : 31};
        if (i && below(2))
            registration.flags = RINGBELL_REGION_DEVICE_MEMORY, registration.host = NULL;
        OK(ringbell_region_attach(table, &registration, STORAGE(ringbell_region_storage_size()), &run.regions[i]));
    }
    run.remote = (ringbell_remote_region){0x7000 + number(2), MEMORY + number(2), 0x99, 15 - below(16)};
    OK(ringbell_destination_init(zeros(48, 8), 1, 1, &run.destination));
    size_t half = below(2) ? 0 : 256;
    OK(ringbell_doorbell_attach(zeros(half ? 512 : 8, 512), half, STORAGE(ringbell_doorbell_storage_size()), &run.doorbell));

    run.completions = zeros(ENTRIES * 64, 64);
    for (int i = 0; i < ENTRIES; i++)
        run.completions[i * 64 + 63] = 0xf0;
    ringbell_completion_ring completions = {
        .size = sizeof completions, .buffer = run.completions, .record = run.consumer = zeros(8, 8),
        .entries = ENTRIES, .entry_bytes = 64, .uar = MAYBE(zeros(0x28, 8))};
    OK(ringbell_cq_attach(table, &completions, STORAGE(ringbell_cq_storage_size(2)), &run.cq));
    for (int queue = SENDS; queue <= SHARED; queue++) {
        run.rings[queue] = zeros((queue == SENDS ? BLOCKS : RECEIVES) * 64, 64);
        run.records[queue] = zeros(4, 8);
        run.next_id[queue] = run.floor[queue] = (uint64_t)queue << 32;
    }
    run.send_ring = (ringbell_send_ring){
        .size = sizeof run.send_ring, .buffer = run.rings[SENDS], .record = run.records[SENDS],
        .qp_number = QP, .transport = RINGBELL_RC, .blocks = BLOCKS, .depth = BLOCKS, .max_slices = 4,
        .max_inline = 156, .mtu = 256};
    attach_sends();
    ringbell_receive_ring own = {
        .size = sizeof own, .buffer = run.rings[OWN], .record = run.records[OWN], .qp_number = QP,
        .entries = RECEIVES, .entry_bytes = 64, .depth = RECEIVES - below(RECEIVES)};
    OK(ringbell_rq_attach(run.cq, &own, STORAGE(ringbell_rq_storage_size(RECEIVES)), &run.rqs[OWN]));
    ringbell_shared_ring shared = {
        .size = sizeof shared, .buffer = run.rings[SHARED], .record = run.records[SHARED],
        .entries = RECEIVES, .entry_bytes = 64, .depth = RECEIVES - 1, .flags = below(2)};
    OK(ringbell_srq_attach(&shared, STORAGE(ringbell_srq_storage_size(RECEIVES)), &run.rqs[SHARED]));
    OK(ringbell_srq_join(run.cq, run.rqs[SHARED], SHARED_QP));
}

static void manage(void)
{
    bool answer;
    ringbell_sq *twice[] = {run.sq, MAYBE(run.sq)};
    ringbell_sq_info info = {0};
    switch (below(10)) {
    case 0: ringbell_ring(MAYBE(run.sq)); break;
    case 1: ringbell_ring_all(MAYBE(twice), below(3)); break;
    case 2: ringbell_sq_set_signalling(run.sq, (uint32_t)number(8) - 1); break;
    case 3: OK(ringbell_sq_set_ready(run.sq, below(4) != 3)); break;
    case 4: ringbell_cq_arm(run.cq, below(2), MAYBE(&answer)); break;
    case 5: ringbell_sq_query(run.sq, sized(&info, sizeof info)); break;
    case 6: ringbell_sq_drain(run.sq, MAYBE(&answer)); break;
    case 7: {
        size_t size = bytes(2) % 1024;
        ringbell_cq_grow(run.cq, STORAGE(size));
        break;
    }
    case 8:
        OK(ringbell_sq_reset(run.cq, run.sq, report, &run));
        OK(ringbell_rq_reset(run.cq, run.rqs[OWN], report, &run));
        assert(outstanding(SENDS) == 0 && outstanding(OWN) == 0);
        run.fetched[SENDS] = run.fetched[OWN] = 0;
        break;
    default:
        OK(ringbell_sq_detach(run.cq, run.sq, report, &run));
        attach_sends();
    }
}

void play(const uint8_t *data, size_t length)
{
    input = data, input_end = data + length;
    set_up();
    while (input < input_end) {
        unsigned choice = below(16);
        if (choice < 8)
            post(choice < 6 ? SENDS : choice - 5);
        else if (choice < 12)
            for (int queue = choice < 10 ? SENDS : choice - 9, count = below(8); count >= 0; count--)
                execute(queue);
        else if (choice < 14)
            poll((int)below(20) - 1);
        else
            manage();
    }
    while (run.fetched[SHARED] != (uint16_t)be32toh(*run.records[SHARED]))
        execute(SHARED);
    OK(ringbell_sq_detach(run.cq, run.sq, report, &run));
    OK(ringbell_rq_detach(run.cq, run.rqs[OWN], report, &run));
    OK(ringbell_srq_leave(run.cq, SHARED_QP, report, &run));
    assert(run.floor[OWN] == run.next_id[OWN] && run.floor[SHARED] == run.next_id[SHARED]);
    assert(ringbell_cq_unreserved(run.cq) == ENTRIES - 1);
    for (int i = 0; i < 2; i++)
        ringbell_region_release(run.regions[i]);
    while (block_count)
        free(blocks[--block_count]);
}
