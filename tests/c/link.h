// Two QPs on the device that the program sees, which under `make test` is the sim.
#ifndef LINK_H
#define LINK_H

#include "rings.h"

enum { REGION_BYTES = 1 << 16 };

struct end {
    ringbell_cq *cq;
    ringbell_qp *qp;
    ringbell_sq *sq;
    ringbell_rq *rq;
    ringbell_region *region;
    ringbell_remote_region remote;
    ringbell_address address;
    uint8_t *memory;
};

// Opened once, and closed at exit.
ringbell_device *device(void);
bool is_ethernet(void);

// The memory of each end has a pattern of its own.
struct end open_end(ringbell_qp_options options, uint32_t cq_flags);
void connect_ends(struct end *near, struct end *far);
void open_link(struct end *near, struct end *far, ringbell_qp_options options);
void close_end(struct end *end);

ringbell_completion next_outcome(ringbell_cq *cq);
// The next outcome is a success of this request.
ringbell_completion succeeds(ringbell_cq *cq, uint64_t id, uint32_t operation);

#endif
