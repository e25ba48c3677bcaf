// Every call that can post a request writes the bytes that rdma-core's own setters do. The
// differential test holds the Rust calls to libmlx5 likewise.
#include "rings.h"

enum { LOCAL = 40, REMOTE = 72, LENGTH = 8, WAYS = 4 };

// An address that faults, for the fields that an operation must not read.
#define POISON ((void *)0x10)

static void post_by(int way, uint32_t operation)
{
    bool reads = operation == RINGBELL_OP_READ;
    ringbell_slice slice = slice_of(rings.region, LOCAL, LENGTH);
    ringbell_remote_address remote = place_in(&rings.remote, REMOTE);
    size_t count;
    if (way == 0) {
        OK((reads ? ringbell_read : ringbell_write)(rings.sq, &slice, &remote, 1, RINGBELL_SIGNAL));
    } else if (way == 1) {
        OK(ringbell_post(rings.sq, &SIZED(ringbell_request, .operation = operation, .id = 1,
                                          .flags = RINGBELL_SIGNAL, .slices = &slice, .slice_count = 1,
                                          .remote = &remote, .pieces = POISON, .destination = POISON,
                                          .binding = POISON, .key = ~0u, .value = ~0ull, .expected = ~0ull)));
    } else if (way == 2) {
        ringbell_transfer transfer = {LOCAL, REMOTE, LENGTH};
        OK((reads ? ringbell_read_bulk : ringbell_write_bulk)(rings.sq, rings.region, &rings.remote,
                                                              &transfer, 1, 1, 0, &count));
    } else {
        ringbell_pages pages;
        uint32_t index = 1;
        ringbell_page_list ours = {0, &index, LOCAL}, theirs = {0, &index, REMOTE};
        OK(ringbell_pages_init(rings.region, &ours, &rings.remote, &theirs, 1, LENGTH, 1, &pages));
        OK((reads ? ringbell_read_pages : ringbell_write_pages)(rings.sq, &pages, 0, &count));
    }
}

CASE(single_general_bulk_and_paged_calls_write_the_same_bytes)
{
    for (int reads = 0; reads < 2; reads++) {
        attach_rings(RINGBELL_RC);
        memset(nic.sends, 0xa5, sizeof nic.sends);
        for (int way = 0; way < WAYS; way++) {
            struct {
                struct mlx5_wqe_ctrl_seg control;
                struct mlx5_wqe_raddr_seg remote;
                struct mlx5_wqe_data_seg data;
            } wanted = {.remote = {htobe64(rings.remote.address + REMOTE), htobe32(REMOTE_KEY), 0}};
            mlx5dv_set_ctrl_seg(&wanted.control, way, reads ? MLX5_OPCODE_RDMA_READ : MLX5_OPCODE_RDMA_WRITE,
                                0, QP, MLX5_WQE_CTRL_CQ_UPDATE, 3, 0, 0);
            mlx5dv_set_data_seg(&wanted.data, LENGTH, LOCAL_KEY, (uintptr_t)nic.memory + LOCAL);
            post_by(way, reads ? RINGBELL_OP_READ : RINGBELL_OP_WRITE);
            EQUAL(rung(), way + 1);
            CHECK(!memcmp(nic.sends[way], &wanted, sizeof wanted));
        }
    }
}

CASE(a_datagram_reads_no_remote_address)
{
    attach_rings(RINGBELL_UD);
    OK(ringbell_send_to(rings.sq, &rings.word, &rings.destination, 1, 0));
    OK(ringbell_post(rings.sq, &SIZED(ringbell_request, .operation = RINGBELL_OP_SEND_TO,
                                      .slices = &rings.word, .slice_count = 1,
                                      .destination = &rings.destination, .remote = POISON,
                                      .pieces = POISON, .binding = POISON, .key = ~0u, .value = ~0ull)));
    // Each takes two blocks, and they differ only in their index.
    CHECK(!memcmp(nic.sends[0] + 3, nic.sends[2] + 3, 61) && !memcmp(nic.sends[1], nic.sends[3], 16));
}
