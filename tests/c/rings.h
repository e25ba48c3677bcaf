// Queues on plain memory, where the test plays the NIC. rdma-core's structs give the formats.
#ifndef RINGS_H
#define RINGS_H

#include "check.h"
#include <infiniband/mlx5dv.h>

enum { BLOCKS = 16, RECEIVES = 8, ENTRIES = 64, QP = 0x123456, LOCAL_KEY = 0x77, REMOTE_KEY = 0x99 };
enum { MAX_SLICES = 3, MAX_INLINE = 92, MTU = 256, ALL_RIGHTS = 15 };

// All that the NIC can see, and the places where calls leave their results.
extern struct visible {
    _Alignas(4096) uint8_t doorbell[512];
    uint8_t uar[64];
    uint8_t sends[BLOCKS][64];
    uint8_t receives[RECEIVES][32];
    uint8_t shared[RECEIVES][64];
    struct mlx5_cqe64 completions[ENTRIES];
    uint8_t memory[1024];
    uint32_t send_record, receive_record, shared_record, cq_record[2];
    struct {
        ringbell_region_table *table;
        ringbell_region *region;
        ringbell_cq *cq;
        ringbell_doorbell *doorbell;
        ringbell_sq *sq;
        ringbell_rq *rq;
        ringbell_slice slice;
        ringbell_remote_address address;
        ringbell_remote_region remote;
        ringbell_destination destination;
        ringbell_blocks blocks;
        ringbell_completion completion;
        ringbell_brief brief;
        uint8_t bytes[48];
        bool answer;
    } out;
} nic;

// The descriptions are valid, and each handle is null until it is attached.
extern struct rings {
    ringbell_registration registration;
    ringbell_completion_ring completion_ring;
    ringbell_send_ring send_ring;
    ringbell_receive_ring receive_ring;
    ringbell_shared_ring shared_ring;
    ringbell_region_table *table;
    ringbell_region *region;
    ringbell_cq *cq;
    ringbell_doorbell *doorbell;
    ringbell_sq *sq;
    ringbell_rq *rq;
    // The peer's region is as long as ours, and `to` is its start.
    ringbell_remote_region remote;
    ringbell_remote_address to;
    ringbell_destination destination;
    ringbell_slice word;
    uint32_t produced;
} rings;

// Starts afresh, with the table, a region, the completion queue and the doorbell attached.
void describe_rings(uint32_t transport);
// Attaches the send and receive rings as they are described by then.
void attach_qp(void);
void attach_rings(uint32_t transport);
ringbell_rq *attach_shared(void);

ringbell_slice slice_of(const ringbell_region *region, size_t offset, size_t length);
ringbell_remote_address place_in(const ringbell_remote_region *remote, uint64_t offset);
ringbell_sq_info sq_info(ringbell_sq *sq);
ringbell_rq_info rq_info(ringbell_rq *rq);

// The blocks that the doorbell record tells the NIC about.
uint32_t rung(void);
struct mlx5_wqe_ctrl_seg *control_at(uint32_t index);

// Writes the next CQE, for the caller to add to.
struct mlx5_cqe64 *complete(uint8_t opcode, uint16_t counter);
ringbell_completion poll_one(void);

void remember_state(void);
void check_state(const char *file, int line);

// The call gives this result, and changes nothing that the NIC or the caller can see.
#define REFUSES(result, call)                                                                      \
    (remember_state(), check_result(__FILE__, __LINE__, #call, call, RINGBELL_##result),           \
     check_state(__FILE__, __LINE__))

#endif
