// One thread registers memory while another forks. Each child opens the device and registers too.

#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #holds), exit(1)))

static atomic_bool stop;

static struct ibv_pd *open_device(struct ibv_device *device)
{
    struct ibv_context *context = ibv_open_device(device);
    CHECK(context);
    return ibv_alloc_pd(context);
}

static void register_both_ways(struct ibv_pd *pd)
{
    static char bytes[4096];
    struct ibv_mr *mr = ibv_reg_mr(pd, bytes, sizeof bytes, IBV_ACCESS_LOCAL_WRITE);
    CHECK(mr && !ibv_dereg_mr(mr));
    // The sim asks whether a GPU has this address, and then prints a refusal.
    CHECK(!ibv_reg_mr(pd, (void *)4096, 1, 0));
}

static void *churn(void *pd)
{
    while (!stop)
        register_both_ways(pd);
    return NULL;
}

int main(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    pthread_t thread;
    CHECK(devices && !pthread_create(&thread, NULL, churn, open_device(devices[0])));
    for (int round = 0, status; round < 200; round++) {
        pid_t child = fork();
        if (!child) {
            register_both_ways(open_device(devices[0]));
            _exit(0);
        }
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    stop = 1;
    CHECK(!pthread_join(thread, NULL));
    puts("all children ended");
    return 0;
}
