// The calls of a transfer engine.

#include "link.h"

enum { PAGE = 100, PAGES = 300 };

static ringbell_pages shuffled(struct end *near, struct end *far, uint32_t *ours, uint32_t *theirs)
{
    for (uint32_t i = 0; i < PAGES; i++)
        ours[i] = i, theirs[i] = i * 7 % PAGES;
    ringbell_pages pages;
    OK(ringbell_pages_init(near->region, &(ringbell_page_list){8, ours, PAGE}, &far->remote,
                           &(ringbell_page_list){0, theirs, 2 * PAGE}, PAGES, PAGE, 1000, &pages));
    return pages;
}

static void pages_match(struct end *near, struct end *far)
{
    for (uint32_t i = 0; i < PAGES; i++)
        CHECK(!memcmp(near->memory + 8 + i * PAGE, far->memory + i * 7 % PAGES * 2 * PAGE, PAGE));
}

static void unexpected(const ringbell_completion *completion, void *context)
{
    (void)context;
    failed(__FILE__, __LINE__, "request %lu was not counted", completion->id);
}

CASE(pages_resume_and_their_immediates_are_counted)
{
    ringbell_rq *srq;
    OK(ringbell_srq_create(device(), 32, 0, 0, &srq));
    struct end near = open_end((ringbell_qp_options){.send_depth = 64}, 0);
    struct end far = open_end((ringbell_qp_options){.srq = srq}, 0);
    connect_ends(&near, &far);
    EQUAL(ringbell_refill(srq), 32);
    EQUAL(ringbell_refill(near.rq), -RINGBELL_MISMATCH);

    uint32_t ours[PAGES], theirs[PAGES];
    ringbell_pages pages = shuffled(&near, &far, ours, theirs);
    uint64_t counts[4] = {0};
    size_t remaining;
    GIVES(BAD_ARGUMENT, ringbell_write_pages(near.sq, &pages, RINGBELL_EACH_PAGE, &remaining));
    EQUAL(remaining, PAGES);
    ringbell_completion last = {0};
    while (counts[3] < PAGES || !last.id) {
        int posted = ringbell_write_pages(near.sq, &pages, RINGBELL_IMMEDIATE(3) | RINGBELL_EACH_PAGE,
                                          &remaining);
        CHECK(posted == RINGBELL_OK || posted == RINGBELL_FULL);
        CHECK(ringbell_poll_immediates(far.cq, 16, counts, 4, srq, unexpected, NULL) >= 0);
        CHECK(ringbell_poll(near.cq, &last, 1) >= 0);
    }
    CHECK(last.id == 1000 + PAGES - 1 && last.result == RINGBELL_OK && counts[3] == PAGES);
    pages_match(&near, &far);
    close_end(&near);
    close_end(&far);
    OK(ringbell_srq_destroy(srq));
}

CASE(pages_are_read_and_a_bad_index_is_refused)
{
    struct end near, far;
    open_link(&near, &far, (ringbell_qp_options){.send_depth = 512});
    uint32_t ours[PAGES], theirs[PAGES];
    ringbell_pages pages = shuffled(&near, &far, ours, theirs);
    size_t remaining;
    GIVES(BAD_PAGES, ringbell_read_pages(near.sq, &(ringbell_pages){0}, 0, &remaining));
    OK(ringbell_read_pages(near.sq, &pages, 0, &remaining));
    EQUAL(remaining, 0);
    succeeds(near.cq, 1000 + PAGES - 1, RINGBELL_OP_READ);
    pages_match(&near, &far);

    ringbell_page_list good = {0, ours, PAGE}, bad = {0, theirs, PAGE};
    theirs[PAGES - 1] = REGION_BYTES / PAGE;
    GIVES(REMOTE_OUT_OF_BOUNDS,
          ringbell_pages_init(near.region, &good, &far.remote, &bad, PAGES, PAGE, 0, &pages));
    GIVES(NULL_POINTER, ringbell_pages_init(near.region, &good, &far.remote, NULL, 1, PAGE, 0, &pages));
    close_end(&near);
    close_end(&far);
}

CASE(bursts_on_two_queues_are_rung_together)
{
    struct end ends[2];
    ringbell_sq *sqs[3];
    for (int i = 0; i < 2; i++) {
        ends[i] = open_end((ringbell_qp_options){.transport = RINGBELL_UD}, 0);
        sqs[i] = sqs[2] = ends[i].sq;
    }
    for (int i = 0; i < 2; i++) {
        ringbell_destination to;
        OK(ringbell_qp_destination(ends[i].qp, &ends[!i].address, NULL, &to));
        ringbell_slice buffer = slice_of(ends[!i].region, 1000, 140);
        OK(ringbell_receive(ends[!i].rq, &buffer, 1, 5));
        ringbell_datagram burst[] = {{slice_of(ends[i].region, 0, 100), &to}, {buffer, NULL}};
        size_t taken;
        OK(ringbell_send_burst(sqs[i], burst, 2, 7, RINGBELL_MORE, &taken));
        EQUAL(taken, 1);
    }
    GIVES(NULL_POINTER, ringbell_ring_all((ringbell_sq *[]){sqs[0], NULL}, 2));
    OK(ringbell_ring_all(sqs, 3));
    for (int i = 0; i < 2; i++) {
        ringbell_completion first = next_outcome(ends[i].cq), second = next_outcome(ends[i].cq);
        CHECK(first.id * second.id == 5 * 7 && !first.result && !second.result);
        CHECK(!memcmp(ends[i].memory + 1040, ends[!i].memory, 100));
    }
    close_end(&ends[0]);
    close_end(&ends[1]);
}
