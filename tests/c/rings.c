#include "rings.h"

struct visible nic;
struct rings rings;

void describe_rings(uint32_t transport)
{
    memset(&nic, 0, sizeof nic);
    memset(&nic.out, 0xa5, sizeof nic.out);
    for (int i = 0; i < ENTRIES; i++)
        nic.completions[i].op_own = MLX5_CQE_INVALID << 4;
    rings = (struct rings){
        .registration = SIZED(ringbell_registration, .host = nic.memory, .length = sizeof nic.memory,
                              .address = (uintptr_t)nic.memory, .local_key = LOCAL_KEY,
                              .remote_key = REMOTE_KEY, .access = ALL_RIGHTS),
        .completion_ring = SIZED(ringbell_completion_ring, .buffer = nic.completions,
                                 .record = nic.cq_record, .entries = ENTRIES, .entry_bytes = 64,
                                 .uar = nic.uar, .cq_number = 5),
        .send_ring = SIZED(ringbell_send_ring, .buffer = nic.sends, .record = &nic.send_record,
                           .qp_number = QP, .transport = transport, .blocks = BLOCKS,
                           .depth = BLOCKS, .max_slices = MAX_SLICES, .max_inline = MAX_INLINE,
                           .mtu = MTU, .atomics = RINGBELL_ATOMICS_HOST_ORDER),
        .receive_ring = SIZED(ringbell_receive_ring, .buffer = nic.receives, .qp_number = QP,
                              .record = &nic.receive_record, .entries = RECEIVES, .entry_bytes = 32,
                              .depth = RECEIVES),
        .shared_ring = SIZED(ringbell_shared_ring, .buffer = nic.shared, .entries = RECEIVES,
                             .record = &nic.shared_record, .entry_bytes = 64, .depth = RECEIVES - 1),
        .remote = {0x70000, sizeof nic.memory, REMOTE_KEY, ALL_RIGHTS},
    };

    size_t size = ringbell_region_table_storage_size(4);
    OK(ringbell_region_table_init(storage(size), size, &rings.table));
    size = ringbell_region_storage_size();
    OK(ringbell_region_attach(rings.table, &rings.registration, storage(size), size, &rings.region));
    size = ringbell_cq_storage_size(1);
    OK(ringbell_cq_attach(rings.table, &rings.completion_ring, storage(size), size, &rings.cq));
    size = ringbell_doorbell_storage_size();
    OK(ringbell_doorbell_attach(nic.doorbell, 256, storage(size), size, &rings.doorbell));

    struct mlx5_wqe_av vector = {.rlid = htobe16(0x42)};
    OK(ringbell_destination_init(&vector, 0xabc, 0x11111111, &rings.destination));
    rings.to = place_in(&rings.remote, 0);
    rings.word = slice_of(rings.region, 0, 8);
}

void attach_qp(void)
{
    size_t size = ringbell_sq_storage_size(rings.send_ring.blocks);
    OK(ringbell_sq_attach(rings.cq, &rings.send_ring, rings.doorbell, storage(size), size, &rings.sq));
    size = ringbell_rq_storage_size(rings.receive_ring.entries);
    OK(ringbell_rq_attach(rings.cq, &rings.receive_ring, storage(size), size, &rings.rq));
}

void attach_rings(uint32_t transport)
{
    describe_rings(transport);
    attach_qp();
}

ringbell_rq *attach_shared(void)
{
    ringbell_rq *srq;
    size_t size = ringbell_srq_storage_size(rings.shared_ring.entries);
    OK(ringbell_srq_attach(&rings.shared_ring, storage(size), size, &srq));
    return srq;
}

ringbell_slice slice_of(const ringbell_region *region, size_t offset, size_t length)
{
    ringbell_slice slice;
    OK(ringbell_region_slice(region, offset, length, &slice));
    return slice;
}

ringbell_remote_address place_in(const ringbell_remote_region *remote, uint64_t offset)
{
    ringbell_remote_address address;
    OK(ringbell_remote_at(remote, offset, &address));
    return address;
}

ringbell_sq_info sq_info(ringbell_sq *sq)
{
    ringbell_sq_info info = {.size = sizeof info};
    OK(ringbell_sq_query(sq, &info));
    return info;
}

ringbell_rq_info rq_info(ringbell_rq *rq)
{
    ringbell_rq_info info = {.size = sizeof info};
    OK(ringbell_rq_query(rq, &info));
    return info;
}

uint32_t rung(void)
{
    return be32toh(nic.send_record);
}

struct mlx5_wqe_ctrl_seg *control_at(uint32_t index)
{
    return (void *)nic.sends[index % BLOCKS];
}

struct mlx5_cqe64 *complete(uint8_t opcode, uint16_t counter)
{
    struct mlx5_cqe64 *entry = &nic.completions[rings.produced % ENTRIES];
    uint32_t request = opcode == MLX5_CQE_REQ ? be32toh(control_at(counter)->opmod_idx_opcode) : 0;
    *entry = (struct mlx5_cqe64){
        .sop_drop_qpn = htobe32(request << 24 | QP),
        .wqe_counter = htobe16(counter),
        .op_own = opcode << 4 | (rings.produced++ / ENTRIES & 1),
    };
    return entry;
}

ringbell_completion poll_one(void)
{
    ringbell_completion found[2];
    EQUAL(ringbell_poll(rings.cq, found, 2), 1);
    return found[0];
}

static struct visible remembered;
static uint64_t remembered_counts;

static uint64_t counts(void)
{
    uint64_t sends = rings.sq ? sq_info(rings.sq).outstanding : 0;
    uint64_t receives = rings.rq ? rq_info(rings.rq).outstanding : 0;
    return sends << 48 | receives << 32 | ringbell_cq_unreserved(rings.cq);
}

void remember_state(void)
{
    memcpy(&remembered, &nic, sizeof nic);
    remembered_counts = counts();
}

void check_state(const char *file, int line)
{
    if (memcmp(&remembered, &nic, sizeof nic) || remembered_counts != counts())
        failed(file, line, "the refused call changed something");
}
