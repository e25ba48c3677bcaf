// An MPI program that checks point-to-point, one-sided and all-reduce results.

#include <mpi.h>
#include <stdio.h>

enum { MOST = 40000 };
static int ours[MOST], theirs[MOST], rank, ranks;

static int word(int owner, int at, int count)
{
    return owner * 1000003 + at * 7 + count;
}

static void expect(const char *what, const int *got, int owner, int count)
{
    for (int at = 0; at < count; at++)
        if (got[at] != word(owner, at, count)) {
            fprintf(stderr, "rank %d: %s: word %d of %d is wrong\n", rank, what, at, count);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks, *exposed;
    MPI_Win window;
    MPI_Win_allocate(sizeof ours, sizeof *ours, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);

    for (int count = 1; count <= MOST; count *= 200) {
        for (int at = 0; at < count; at++)
            ours[at] = word(rank, at, count);
        MPI_Sendrecv(ours, count, MPI_INT, next, 0, theirs, count, MPI_INT, previous, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        expect("send", theirs, previous, count);

        MPI_Win_fence(0, window);
        MPI_Put(ours, count, MPI_INT, next, 0, count, MPI_INT, window);
        MPI_Win_fence(0, window);
        expect("put", exposed, previous, count);
        MPI_Get(theirs, count, MPI_INT, next, 0, count, MPI_INT, window);
        MPI_Win_fence(0, window);
        expect("get", theirs, rank, count);

        MPI_Allreduce(ours, theirs, count, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        expect("all-reduce", theirs, ranks - 1, count);
    }
    MPI_Win_free(&window);
    printf("rank %d of %d verified\n", rank, ranks);
    return MPI_Finalize();
}
