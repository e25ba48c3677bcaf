// An all-to-all inside one kernel: each rank sends every rank a chunk, round after round, with no help
// from the CPU. The ranks are processes of this machine, on its GPUs in turn.
//
//     nvcc -arch=sm_90 all_to_all.cu $(pkg-config --cflags --libs ringbell) -o all_to_all
//     ./all_to_all [RANKS]        # with no NIC: ringbell sim -- ./all_to_all

#include "example.h"
#include <ringbell_device.cuh>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

using ringbell::warp;

enum { MOST_RANKS = 8, ROUNDS = 10, LANES = 32, WORDS = 64 };

// Each rank has one of these in its GPU's memory.
struct board {
    // A peer can be one round ahead, so rounds take two inboxes in turn.
    unsigned inbox[2][MOST_RANKS][LANES][WORDS];
    unsigned outbox[MOST_RANKS][LANES][WORDS];
    unsigned long long arrived[MOST_RANKS];
    unsigned right[MOST_RANKS][LANES];
};

struct peers {
    ringbell::queue queue[MOST_RANKS];
    ringbell::remote board[MOST_RANKS];
};

__device__ unsigned word(unsigned round, unsigned from, unsigned to, unsigned nth)
{
    return round << 24 | from << 20 | to << 16 | nth;
}

// A block of one warp serves each peer, and each lane has a part of the chunk.
__global__ void all_to_all(peers all, ringbell::region own, unsigned rank)
{
    unsigned peer = blockIdx.x, lane = threadIdx.x;
    ringbell::queue queue = all.queue[peer];
    ringbell::remote theirs = all.board[peer];
    board *mine = own.data<board>();
    auto offset = [=](void *place) { return (char *)place - (char *)mine; };

    for (unsigned round = 0; round < ROUNDS; round++) {
        unsigned *out = mine->outbox[peer][lane], *in = mine->inbox[round % 2][peer][lane];
        for (unsigned nth = 0; nth < WORDS; nth++)
            out[nth] = word(round, rank, peer, lane * WORDS + nth);
        ringbell::ticket sent = queue.write_signal<warp>(
            own.at(offset(out)), theirs.at(offset(mine->inbox[round % 2][rank][lane])),
            WORDS * sizeof *out, theirs.at(offset(&mine->arrived[rank])));

        // After an error, the host reads its cause.
        if (queue.wait<warp>(sent) != ringbell::ok ||
            queue.wait_signal<warp>(own.at(offset(&mine->arrived[peer])), LANES * (round + 1)) != ringbell::ok)
            return;
        for (unsigned nth = 0; nth < WORDS; nth++)
            mine->right[peer][lane] += in[nth] == word(round, peer, rank, lane * WORDS + nth);
    }
}

#define CUDA(call) check_cuda(#call, call)

static void check_cuda(const char *what, cudaError_t error)
{
    if (error != cudaSuccess)
        fail(what, cudaGetErrorString(error));
}

static void run(unsigned rank, unsigned ranks, const int *sockets)
{
    uint32_t gpus;
    ringbell_device *device;
    ringbell_region *region;
    ringbell_kernel_region own;
    ringbell_remote_region remote;
    SET_UP(ringbell_gpu_count(&gpus));
    SET_UP(ringbell_device_open(NULL, &device));
    SET_UP(ringbell_region_allocate_gpu(device, rank % gpus, sizeof(board),
                                        RINGBELL_ACCESS_REMOTE_WRITE | RINGBELL_ACCESS_REMOTE_ATOMIC, &region));
    SET_UP(ringbell_region_for_kernel(region, &own));

    peers all = {};
    ringbell_kernel_qp *qps[MOST_RANKS];
    for (unsigned peer = 0; peer < ranks; peer++) {
        SET_UP(ringbell_kernel_qp_create(device, rank % gpus, NULL, &qps[peer]));
        SET_UP(ringbell_region_remote(region, &remote));
        if (peer == rank) {
            ringbell_address address;
            SET_UP(ringbell_kernel_qp_address(qps[peer], &address));
            SET_UP(ringbell_kernel_qp_connect(qps[peer], &address, NULL));
        } else {
            SET_UP(ringbell_kernel_qp_connect_over(qps[peer], sockets[peer], NULL));
            SET_UP(ringbell_remote_send_over(&remote, sockets[peer]));
            SET_UP(ringbell_remote_receive_over(sockets[peer], &remote));
        }
        ringbell_kernel_handle handle;
        SET_UP(ringbell_kernel_qp_handle(qps[peer], &handle));
        all.queue[peer] = handle, all.board[peer] = remote;
    }

    CUDA(cudaSetDevice(rank % gpus));
    all_to_all<<<ranks, LANES>>>(all, own, rank);
    CUDA(cudaGetLastError());
    CUDA(cudaDeviceSynchronize());

    // A peer's last requests need this rank's QPs until they are complete.
    for (unsigned peer = 0; peer < ranks; peer++)
        if (peer != rank)
            shutdown(sockets[peer], SHUT_WR);
    ringbell_kernel_qp_info info = {sizeof info, NULL, 0, 0};
    SET_UP(ringbell_kernel_qp_query(qps[0], &info));
    printf("rank %u: the %s rings, since %s\n", rank, info.ringer == RINGBELL_RINGER_GPU ? "GPU" : "CPU", info.ringer_reason);
    for (unsigned peer = 0; peer < ranks; peer++) {
        char nothing;
        if (peer != rank && read(sockets[peer], &nothing, 1) != 0)
            fail("read", "a peer did not say goodbye");
        SET_UP(ringbell_kernel_qp_close(qps[peer]));
    }

    unsigned right[MOST_RANKS * LANES];
    SET_UP(ringbell_region_copy_from_gpu(region, offsetof(board, right), right, sizeof right));
    for (unsigned nth = 0; nth < ranks * LANES; nth++)
        if (right[nth] != ROUNDS * WORDS)
            fail("the all-to-all", "some words were wrong");
    ringbell_region_release(region);
    ringbell_device_close(device);
}

int main(int argc, char **argv)
{
    int ranks = argc > 1 ? atoi(argv[1]) : 2, sockets[MOST_RANKS][MOST_RANKS], pair[2], status;
    if (ranks < 1 || ranks > MOST_RANKS)
        fail("RANKS", "it must be from 1 to 8");
    for (int a = 0; a < ranks; a++)
        for (int b = 0; b < a; b++) {
            if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair))
                fail("socketpair", "it failed");
            sockets[a][b] = pair[0], sockets[b][a] = pair[1];
        }
    // CUDA does not survive a fork, so it has not been started yet. The parent is rank `ranks`.
    int rank = 0;
    for (pid_t child; rank < ranks && (child = fork()); rank++)
        if (child < 0)
            fail("fork", "it failed");
    for (int a = 0; a < ranks; a++)
        for (int b = 0; b < ranks; b++)
            if (a != rank && a != b)
                close(sockets[a][b]);
    if (rank < ranks) {
        run(rank, ranks, sockets[rank]);
        return 0;
    }
    while (wait(&status) > 0)
        if (status)
            fail("the all-to-all", "a rank failed");
    printf("%d ranks verified %d rounds\n", ranks, ROUNDS);
}
