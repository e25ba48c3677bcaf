/* GPU regions through ringbell.h. With no argument it runs what any GPU can, real or stand-in.
 * An argument names a machine that the stand-in has been told to be. */
#include <dlfcn.h>
#include <ringbell.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) CHECK((call) == RINGBELL_OK)
#define REFUSED(call, result, words) CHECK((call) == (result) && strstr(ringbell_last_error(), words))

/* Calls the libcuda that ringbell has loaded. Every argument is passed as 64 bits. */
#define CUDA(name, ...) CHECK(cuda(#name, (uint64_t[5]){__VA_ARGS__}) == 0)
#define AT(object) ((uintptr_t)&(object))

enum { WRITABLE = RINGBELL_ACCESS_LOCAL_WRITE, MIB = 1 << 20 };

static ringbell_device *device;

static void fail(int line, const char *text)
{
    fprintf(stderr, "line %d: %s\nlast error: %s\n", line, text, ringbell_last_error());
    exit(1);
}

static int cuda(const char *name, const uint64_t with[5])
{
    int (*function)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
    *(void **)&function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    CHECK(function);
    return function(with[0], with[1], with[2], with[3], with[4]);
}

static ringbell_gpu_info first_gpu(void)
{
    ringbell_gpu_info info = {.size = sizeof info};
    OK(ringbell_gpu_query(0, &info));
    return info;
}

static ringbell_gpu_region_info place_of(const ringbell_region *region)
{
    ringbell_gpu_region_info info = {.size = sizeof info};
    OK(ringbell_region_query_gpu(region, &info));
    return info;
}

/* A QP that is connected to itself. */
struct loop {
    ringbell_cq *cq;
    ringbell_qp *qp;
};

static struct loop looped(uint32_t flags)
{
    ringbell_qp_options options = {.size = sizeof options, .flags = flags};
    ringbell_address address;
    struct loop loop;
    OK(ringbell_cq_create(device, 256, 0, &loop.cq));
    OK(ringbell_qp_create(device, loop.cq, &options, &loop.qp));
    OK(ringbell_qp_address(loop.qp, &address));
    OK(ringbell_qp_connect(loop.qp, &address, NULL));
    return loop;
}

/* Receives `text` at the start of `region`, and destroys the QP. */
static ringbell_completion receive_on(struct loop loop, const ringbell_region *region, const char *text)
{
    ringbell_completion done;
    ringbell_slice buffer;
    OK(ringbell_region_slice(region, 0, strlen(text), &buffer));
    OK(ringbell_receive(ringbell_qp_rq(loop.qp), &buffer, 1, 7));
    OK(ringbell_send_inline(ringbell_qp_sq(loop.qp), text, strlen(text), 0, 0));
    for (time_t start = time(NULL); ringbell_poll(loop.cq, &done, 1) == 0;)
        CHECK(time(NULL) - start < 120);
    CHECK(done.id == 7 && done.bytes == strlen(text));
    ringbell_qp_destroy(loop.qp);
    OK(ringbell_cq_destroy(loop.cq));
    return done;
}

static ringbell_completion receive(const ringbell_region *region, const char *text, uint32_t flags)
{
    return receive_on(looped(flags), region, text);
}

static bool holds(const ringbell_region *region, const char *text)
{
    char bytes[64];
    OK(ringbell_region_copy_from_gpu(region, 0, bytes, strlen(text)));
    return memcmp(bytes, text, strlen(text)) == 0;
}

static void check_receives(const ringbell_region *region, const char *text)
{
    OK(receive(region, text, 0).result);
    OK(ringbell_region_flush(region));
    CHECK(holds(region, text));
}

static void host_memory_works(void)
{
    ringbell_gpu_region_info info = {.size = sizeof info};
    ringbell_region *region;
    OK(ringbell_region_allocate(device, 4, WRITABLE, &region));
    OK(receive(region, "host", 0).result);
    OK(ringbell_region_flush(region));
    CHECK(memcmp(ringbell_region_data(region), "host", 4) == 0);
    REFUSED(ringbell_region_query_gpu(region, &info), RINGBELL_NOT_GPU_MEMORY, "not from");
    REFUSED(ringbell_region_copy_to_gpu(region, 0, "x", 1), RINGBELL_NOT_GPU_MEMORY, "not from");
    REFUSED(ringbell_region_cpu_route(region, &info.route), RINGBELL_NOT_GPU_MEMORY, "not from");
    ringbell_region_release(region);
}

/* Returns the route by which the CPU reached it. */
static uint32_t memory_may_come_after_a_qp(void)
{
    struct loop early = looped(0);
    ringbell_region *region;
    uint32_t route;
    OK(ringbell_region_allocate_gpu(device, 0, 8, WRITABLE, &region));
    OK(receive_on(early, region, "QP first").result);
    CHECK(holds(region, "QP first"));
    OK(ringbell_region_cpu_route(region, &route));
    CHECK(ringbell_region_cpu_route(region, NULL) == RINGBELL_NULL_POINTER);
    CHECK(ringbell_region_cpu_route(NULL, &route) == RINGBELL_NULL_POINTER);
    ringbell_region_release(region);
    return route;
}

static void allocated_memory_receives(void)
{
    ringbell_registration registration = {.size = sizeof registration};
    ringbell_region *region;
    OK(ringbell_region_allocate_gpu(device, 0, 100, WRITABLE, &region));
    OK(ringbell_region_query(region, &registration));
    CHECK(registration.flags == RINGBELL_REGION_DEVICE_MEMORY && registration.length == 100);
    CHECK(!ringbell_region_data(region) && place_of(region).gpu == 0);
    check_receives(region, "small enough for a CQE");

    OK(receive(region, "inside its CQE", RINGBELL_QP_SCATTER_TO_CQE).result);
    CHECK(holds(region, "inside its CQE"));
    OK(ringbell_region_copy_to_gpu(region, 0, "copied", 6));
    CHECK(holds(region, "copied its CQE"));

    char byte;
    REFUSED(ringbell_region_copy_to_gpu(region, 100, "x", 1), RINGBELL_OUT_OF_BOUNDS, "after 0");
    REFUSED(ringbell_region_copy_from_gpu(region, SIZE_MAX, &byte, 1), RINGBELL_OUT_OF_BOUNDS, "ends");
    CHECK(ringbell_region_copy_to_gpu(region, 0, NULL, 1) == RINGBELL_NULL_POINTER);
    CHECK(ringbell_region_copy_from_gpu(region, 0, NULL, 1) == RINGBELL_NULL_POINTER);
    CHECK(ringbell_region_query_gpu(region, NULL) == RINGBELL_NULL_POINTER);
    OK(ringbell_region_copy_from_gpu(region, 100, NULL, 0));

    /* The same memory, as if other code had registered it. */
    size_t size = ringbell_region_storage_size();
    void *storage = aligned_alloc(ringbell_storage_alignment(), size);
    ringbell_region *attached;
    OK(ringbell_region_attach(ringbell_device_table(device), &registration, storage, size, &attached));
    REFUSED(ringbell_region_flush(attached), RINGBELL_MISMATCH, "did not register");
    ringbell_region_release(attached);
    free(storage);
    ringbell_region_release(region);
}

static void shared_memory_outlives_its_first_region(void)
{
    ringbell_device *nearest;
    ringbell_region *first, *shared;
    ringbell_gpu_info gpu = first_gpu();
    OK(ringbell_device_open_nearest(gpu.pci_address, NULL, &nearest));
    OK(ringbell_region_allocate_gpu(nearest, 0, 100, 0, &first));
    OK(ringbell_region_copy_to_gpu(first, 0, "kept", 4));
    OK(ringbell_region_share_with(first, device, WRITABLE, &shared));
    ringbell_region_release(first);
    ringbell_device_close(nearest);
    CHECK(holds(shared, "kept"));
    check_receives(shared, "through another device");
    ringbell_region_release(shared);
}

static void a_dma_buf_receives(uint64_t pointer)
{
    ringbell_region *region;
    char bytes[7];
    int fd;
    CUDA(cuMemGetHandleForAddressRange, AT(fd), pointer, 2 * MIB, 1);
    REFUSED(ringbell_region_register_dma_buf(device, fd, 9, 7, pointer, WRITABLE, &region),
            RINGBELL_MISMATCH, "host page");
    OK(ringbell_region_register_dma_buf(device, fd, 9, 7, pointer + 9, WRITABLE, &region));
    CHECK(close(fd) == 0);
    OK(receive(region, "dma-buf", 0).result);
    OK(ringbell_region_flush(region));
    CUDA(cuMemcpyDtoH_v2, AT(bytes), pointer + 9, 7);
    CHECK(memcmp(bytes, "dma-buf", 7) == 0);
    OK(ringbell_region_copy_to_gpu(region, 0, "DMA", 3));
    CHECK(holds(region, "DMA-buf"));
    ringbell_region_release(region);
}

static void the_programs_own_memory_receives(void)
{
    uint64_t context, pointer, managed;
    ringbell_region *region;
    CUDA(cuDevicePrimaryCtxRetain, AT(context), 0);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuMemAlloc_v2, AT(pointer), 2 * MIB);
    OK(ringbell_region_register_gpu(device, pointer + 4099, 50, WRITABLE, &region));
    check_receives(region, "at an odd place");
    ringbell_region_release(region);
    if (first_gpu().routes & RINGBELL_ROUTE_DMA_BUF)
        a_dma_buf_receives(pointer);
    else
        puts("not run: a dma-buf, because the driver exports none");

    REFUSED(ringbell_region_register_gpu(device, pointer + 1, 2 * MIB, 0, &region),
            RINGBELL_OUT_OF_BOUNDS, "ends after");
    REFUSED(ringbell_region_register_gpu(device, AT(pointer), 8, 0, &region),
            RINGBELL_NOT_GPU_MEMORY, "host memory");
    CUDA(cuMemAllocManaged, AT(managed), 4096, 1);
    REFUSED(ringbell_region_register_gpu(device, managed, 8, 0, &region), RINGBELL_MANAGED_MEMORY,
            "cudaMallocManaged");
    CUDA(cuMemFree_v2, managed);
    CUDA(cuMemFree_v2, pointer);
}

static void bad_arguments_are_named(void)
{
    ringbell_gpu_info info = {.size = 1};
    ringbell_region *region = NULL;
    uint32_t count;
    OK(ringbell_gpu_count(&count));
    REFUSED(ringbell_region_allocate_gpu(device, count, 8, 0, &region), RINGBELL_NO_GPU, "below");
    REFUSED(ringbell_region_allocate_gpu(device, 0, 0, 0, &region), RINGBELL_OUT_OF_RANGE, "length");
    REFUSED(ringbell_region_allocate_gpu(device, 0, 1ull << 42, 0, &region),
            RINGBELL_OUT_OF_GPU_MEMORY, "no room");
    REFUSED(ringbell_region_register_dma_buf(device, -1, 0, 8, 0, 0, &region),
            RINGBELL_BAD_ARGUMENT, "negative");
    CHECK(ringbell_region_allocate_gpu(device, 0, 8, 1 << 9, &region) == RINGBELL_BAD_ARGUMENT);
    CHECK(ringbell_region_allocate_gpu(NULL, 0, 8, 0, &region) == RINGBELL_NULL_POINTER);
    CHECK(ringbell_region_allocate_gpu(device, 0, 8, 0, NULL) == RINGBELL_NULL_POINTER);
    CHECK(ringbell_region_flush(NULL) == RINGBELL_NULL_POINTER);
    CHECK(ringbell_gpu_count(NULL) == RINGBELL_NULL_POINTER);
    CHECK(ringbell_gpu_query(0, &info) == RINGBELL_BAD_SIZE);
    CHECK(!region);
}

static void check_machine(uint32_t route, const char *why_not_dma_buf, uint32_t flush)
{
    ringbell_gpu_info gpu = first_gpu();
    ringbell_region *region;
    CHECK(!strcmp(gpu.name, "Stand-in GPU") && !strcmp(gpu.pci_address, "0000:3b:00.0"));
    CHECK(gpu.flush == flush && gpu.routes == (route | RINGBELL_ROUTE_PEER_MEMORY));
    OK(ringbell_region_allocate_gpu(device, 0, 8, WRITABLE, &region));
    ringbell_gpu_region_info place = place_of(region);
    CHECK(place.route == route && strstr(place.why_not_dma_buf, why_not_dma_buf));
    CHECK(!*place.why_not_dma_buf == (route == RINGBELL_ROUTE_DMA_BUF));
    OK(receive(region, "arrived", 0).result);
    CHECK(holds(region, "arrived") == (flush == RINGBELL_FLUSH_NOT_NEEDED));
    OK(ringbell_region_flush(region));
    CHECK(holds(region, "arrived"));
    ringbell_region_release(region);
}

static void check_unusable(enum ringbell_result result, const char *words)
{
    ringbell_region *region;
    REFUSED(ringbell_region_allocate_gpu(device, 0, 8, 0, &region), result, words);
}

static void check_pooled(void)
{
    uint64_t context, pooled;
    ringbell_region *region;
    first_gpu();
    CUDA(cuDevicePrimaryCtxRetain, AT(context), 0);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuMemAllocAsync, AT(pooled), MIB, 0);
    REFUSED(ringbell_region_register_gpu(device, pooled, 8, 0, &region), RINGBELL_NOT_RDMA_CAPABLE,
            "memory pool");
}

int main(int count, char **arguments)
{
    const char *name = getenv("RINGBELL_TEST_DEVICE"), *machine = count > 1 ? arguments[1] : "any";
    ringbell_device_options options = {.size = sizeof options, .name = name && *name ? name : NULL};
    OK(ringbell_device_open(&options, &device));
    if (!strcmp(machine, "any")) {
        memory_may_come_after_a_qp();
        allocated_memory_receives();
        shared_memory_outlives_its_first_region();
        the_programs_own_memory_receives();
        bad_arguments_are_named();
    } else if (!strcmp(machine, "mmap=1 cuMemcpyAsync=1")) {
        CHECK(memory_may_come_after_a_qp() == RINGBELL_CPU_ROUTE_DMA_BUF);
    } else if (!strcmp(machine, "gdrdrv=1 cuMemcpyAsync=1")) {
        CHECK(memory_may_come_after_a_qp() == RINGBELL_CPU_ROUTE_GDRCOPY);
    } else if (!strcmp(machine, "ordering=0")) {
        CHECK(memory_may_come_after_a_qp() == RINGBELL_CPU_ROUTE_DRIVER);
        check_machine(RINGBELL_ROUTE_DMA_BUF, "", RINGBELL_FLUSH_DRIVER);
    } else if (!strcmp(machine, "ordering=100")) {
        check_machine(RINGBELL_ROUTE_DMA_BUF, "", RINGBELL_FLUSH_NOT_NEEDED);
    } else if (!strcmp(machine, "dma_buf=0 host_flush=0")) {
        check_machine(RINGBELL_ROUTE_PEER_MEMORY, "open kernel modules", RINGBELL_FLUSH_NIC_READ);
    } else if (!strcmp(machine, "dma_buf=0 peermem=0")) {
        check_unusable(RINGBELL_NO_GPU_ROUTE, "`ringbell doctor` checks both");
        check_pooled();
    } else if (!strcmp(machine, "gpus=0")) {
        check_unusable(RINGBELL_NO_GPU, "nvidia-smi");
    } else if (!strcmp(machine, "cuInit=34")) {
        check_unusable(RINGBELL_NO_GPU_DRIVER, "stub");
    } else {
        CHECK(!strcmp(machine, "cuMemAlloc_v2=1"));
        check_unusable(RINGBELL_CUDA_FAILED, "cuMemAlloc_v2 failed");
    }
    host_memory_works();
    ringbell_device_close(device);
    printf("GPU regions from C: %s: ok\n", machine);
    return 0;
}
