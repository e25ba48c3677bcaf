/* A stand-in for libcuda, for tests alone. It follows NVIDIA's Driver API reference, and its
 * memory is the sim's device memory, which faults when the CPU touches it.
 *
 * Settings are words like `name=number`, from STAND_IN_CUDA or stand_in_reset():
 *   gpus, gpudirect, dma_buf, peermem, host_flush, pools   1 by default
 *   ordering   the RDMA write ordering: 0, the default, makes the sim hold writes back
 *   newest     the highest device attribute that the driver knows
 *   cuName     makes that function fail with this code
 * mappings.c and kernels.c have more.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NOT_SUPPORTED = 801,
};
enum { GPU_PAGE = 64 << 10, MAX_GPUS = 4, MAX_BLOCKS = 64, MAX_DEPTH = 8 };

/* ringbell_sim::verbs::GpuCalls. */
struct sim {
    void *self;
    uint64_t (*allocate)(void *, size_t);
    int (*free)(void *, uint64_t);
    int (*export)(void *, uint64_t, size_t);
    void *(*view)(void *, uint64_t, size_t);
    void (*flush)(void *);
    void (*hold_writes)(void *, bool);
    void (*unload_peer_memory)(void *);
};

struct context {
    int retained;
    unsigned flags;
};

enum kind { UNUSED, PLAIN, MANAGED, POOLED, RESERVED, MAPPED };

struct block {
    enum kind kind;
    uint64_t backing, start;
    size_t size;
    struct context *context;
    unsigned sync_memops, rdma_capable, pins;
    int file;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const struct sim *sim;
static char settings[512];
static bool configured, started;
static struct context contexts[MAX_GPUS];
static struct block blocks[MAX_BLOCKS];
static int flushes, copies, default_stream_waits;
/* Streams, and connections to GDRCopy. */
static _Atomic int handles;
static _Thread_local struct context *stack[MAX_DEPTH];
static _Thread_local int depth, capture_mode;

static long setting(const char *name, long otherwise)
{
    size_t len = strlen(name);
    if (!configured && getenv("STAND_IN_CUDA"))
        snprintf(settings, sizeof settings, "%s", getenv("STAND_IN_CUDA"));
    configured = true;
    for (const char *at = settings; (at = strstr(at, name)); at += len)
        if ((at == settings || at[-1] == ' ') && at[len] == '=')
            return strtol(at + len + 1, NULL, 0);
    return otherwise;
}

static void unlock(int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&lock);
}

#define REQUIRE(condition, code) do { if (!(condition)) return code; } while (0)
#define ANY_TIME() \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock); \
    REQUIRE(!setting(__func__, 0), setting(__func__, 0))
#define AFTER_INIT() ANY_TIME(); REQUIRE(started, NOT_INITIALIZED)
#define IN_CONTEXT() AFTER_INIT(); REQUIRE(current() && current()->retained, INVALID_CONTEXT)
#define ON_DEVICE(device) \
    AFTER_INIT(); REQUIRE(device >= 0 && device < setting("gpus", 1), INVALID_DEVICE)

static struct context *current(void) { return depth ? stack[depth - 1] : NULL; }

static struct block *find(uint64_t pointer)
{
    for (struct block *block = blocks; block < blocks + MAX_BLOCKS; block++)
        if (block->kind != UNUSED && pointer - block->start < block->size)
            return block;
    return NULL;
}

#include "kernels.c"
#include "mappings.c"

/* Calls for tests. */

void stand_in_reset(const char *words, const struct sim *calls)
{
    snprintf(settings, sizeof settings, "%s", words);
    memset(contexts, 0, sizeof contexts);
    memset(blocks, 0, sizeof blocks);
    memset(shown, 0, sizeof shown);
    configured = true;
    started = false;
    sim = calls;
    flushes = copies = default_stream_waits = handles = depth = 0;
}

int stand_in_flushes(void) { return flushes; }
int stand_in_copies(void) { return copies; }
int stand_in_default_stream_waits(void) { return default_stream_waits; }

/* Allocations, handles and context references that have not been given back. */
int stand_in_leaks(void)
{
    int count = handles;
    for (int i = 0; i < MAX_BLOCKS; i++)
        count += blocks[i].kind != UNUSED;
    for (int i = 0; i < MAX_GPUS; i++)
        count += contexts[i].retained;
    return count;
}

/* The driver and its devices. */

int cuGetErrorName(int code, const char **name)
{
    switch (code) {
    case INVALID_VALUE: *name = "CUDA_ERROR_INVALID_VALUE"; return OK;
    case OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; return OK;
    case INVALID_CONTEXT: *name = "CUDA_ERROR_INVALID_CONTEXT"; return OK;
    case NOT_SUPPORTED: *name = "CUDA_ERROR_NOT_SUPPORTED"; return OK;
    default: *name = NULL; return INVALID_VALUE;
    }
}

int cuGetErrorString(int code, const char **text) { return cuGetErrorName(code, text); }

int cuDriverGetVersion(int *version)
{
    ANY_TIME();
    *version = 12080;
    return OK;
}

int cuInit(unsigned flags)
{
    ANY_TIME();
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(setting("gpus", 1) > 0, NO_DEVICE);
    const struct sim *(*of_launcher)(void) = dlsym(RTLD_DEFAULT, "ringbell_sim_gpu_calls");
    if (!sim && of_launcher)
        sim = of_launcher();
    if (sim && !started)
        sim->hold_writes(sim->self, setting("ordering", 0) == 0);
    if (sim && !setting("peermem", 1))
        sim->unload_peer_memory(sim->self);
    started = true;
    return OK;
}

int cuDeviceGetCount(int *count)
{
    AFTER_INIT();
    *count = setting("gpus", 1);
    return OK;
}

int cuDeviceGet(int *device, int ordinal)
{
    ON_DEVICE(ordinal);
    *device = ordinal;
    return OK;
}

int cuDeviceGetName(char *name, int len, int device)
{
    ON_DEVICE(device);
    snprintf(name, len, "Stand-in GPU");
    return OK;
}

int cuDeviceGetPCIBusId(char *address, int len, int device)
{
    ON_DEVICE(device);
    snprintf(address, len, "0000:%02X:00.0", 0x3B + device);
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    ON_DEVICE(device);
    REQUIRE(attribute <= setting("newest", setting("mmap", 0) ? 152 : 140), INVALID_VALUE);
    switch (attribute) {
    case 110: /* GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED */
    case 116: *value = setting("gpudirect", 1); return OK;
    case 115: *value = setting("pools", 1); return OK;
    case 117: *value = setting("host_flush", 1); return OK;
    case 118: *value = setting("ordering", 0); return OK;
    case 124: *value = setting("dma_buf", 1); return OK;
    case 152: *value = setting("mmap", 0) != 0; return OK;
    default: return INVALID_VALUE;
    }
}

/* Contexts. Streams and events have no work to wait for. */

int cuDevicePrimaryCtxRetain(struct context **context, int device)
{
    ON_DEVICE(device);
    (*context = &contexts[device])->retained++;
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
    ON_DEVICE(device);
    REQUIRE(contexts[device].retained, INVALID_CONTEXT);
    if (--contexts[device].retained == 0)
        contexts[device].flags = 0;
    return OK;
}

int cuCtxPushCurrent_v2(struct context *context)
{
    AFTER_INIT();
    REQUIRE(context && context->retained && depth < MAX_DEPTH, INVALID_CONTEXT);
    stack[depth++] = context;
    return OK;
}

int cuCtxPopCurrent_v2(struct context **context)
{
    AFTER_INIT();
    REQUIRE(depth, INVALID_CONTEXT);
    *context = stack[--depth];
    return OK;
}

int cuCtxGetCurrent(struct context **context)
{
    AFTER_INIT();
    *context = current();
    return OK;
}

int cuCtxSetCurrent(struct context *context)
{
    AFTER_INIT();
    depth -= depth > 0;
    if (context)
        stack[depth++] = context;
    return OK;
}

int cuCtxGetFlags(unsigned *flags)
{
    IN_CONTEXT();
    *flags = current()->flags;
    return OK;
}

int cuCtxSetFlags(unsigned flags)
{
    IN_CONTEXT();
    current()->flags = flags;
    return OK;
}

#define SUCCEEDS(name) int name(void) { IN_CONTEXT(); return OK; }
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemRelease)

/* A stream is its flags, with a bit that keeps it from being null. */
enum { NON_BLOCKING = 1, CREATED = 8 };

int cuStreamCreate(uintptr_t *stream, unsigned flags)
{
    IN_CONTEXT();
    *stream = CREATED | flags;
    handles++;
    return OK;
}

int cuStreamDestroy_v2(uintptr_t stream)
{
    IN_CONTEXT();
    REQUIRE(stream & CREATED, INVALID_VALUE);
    handles--;
    return OK;
}

int cuStreamSynchronize(uintptr_t stream)
{
    IN_CONTEXT();
    default_stream_waits += stream != (CREATED | NON_BLOCKING);
    return OK;
}

int cuThreadExchangeStreamCaptureMode(int *mode)
{
    AFTER_INIT();
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return OK;
}

int cuEventCreate(void **event)
{
    IN_CONTEXT();
    *event = current();
    return OK;
}

/* Memory. */

static int allocate(uint64_t *pointer, size_t size, enum kind kind)
{
    struct block *block = blocks;
    while (block < blocks + MAX_BLOCKS && block->kind != UNUSED)
        block++;
    REQUIRE(size, INVALID_VALUE);
    REQUIRE(sim && block < blocks + MAX_BLOCKS && size < 1ull << 36, OUT_OF_MEMORY);
    uint64_t backing = sim->allocate(sim->self, size + 3 * GPU_PAGE);
    REQUIRE(backing, OUT_OF_MEMORY);
    int file = back_by_file(backing, size + 3 * GPU_PAGE);
    /* Small allocations share a page, and are aligned only to 512 bytes. */
    *pointer = (backing | (GPU_PAGE - 1)) + 1 + (size < 1 << 20 ? 512 : 0);
    memset(sim->view(sim->self, *pointer, size), 0xa5, size < GPU_PAGE ? size : GPU_PAGE);
    if (setting("on_host", 0))
        *pointer = (uint64_t)sim->view(sim->self, *pointer, size);
    *block = (struct block){
        .kind = kind,
        .backing = backing,
        .file = file,
        .start = *pointer,
        .size = size,
        .context = current(),
        .rdma_capable = kind == PLAIN && setting("gpudirect", 1),
    };
    return OK;
}

/* Refused while the memory is registered or pinned, and it then counts as a leak. */
static int release(uint64_t pointer)
{
    struct block *block = find(pointer);
    REQUIRE(block && block->start == pointer && !block->pins, INVALID_VALUE);
    REQUIRE(sim->free(sim->self, block->backing) == 0, INVALID_VALUE);
    if (block->file >= 0)
        close(block->file);
    block->kind = UNUSED;
    return OK;
}

#define ALLOCATES(name, kind) \
    int name(uint64_t *pointer, size_t size) { IN_CONTEXT(); return allocate(pointer, size, kind); }
ALLOCATES(cuMemAlloc_v2, PLAIN)
ALLOCATES(cuMemAllocManaged, MANAGED)
ALLOCATES(cuMemAllocAsync, POOLED)
ALLOCATES(cuMemAddressReserve, RESERVED)

#define RELEASES(name) int name(uint64_t pointer) { IN_CONTEXT(); return release(pointer); }
RELEASES(cuMemFree_v2)
RELEASES(cuMemFreeAsync)
RELEASES(cuMemAddressFree)

/* A handle records only whether gpuDirectRDMACapable, at byte 25 of the properties, was set. */
int cuMemCreate(uint64_t *handle, size_t size, const unsigned char *properties)
{
    AFTER_INIT();
    REQUIRE(size % (2 << 20) == 0, INVALID_VALUE);
    *handle = 2 + properties[25];
    return OK;
}

int cuMemMap(uint64_t pointer, size_t size, size_t offset, uint64_t handle)
{
    AFTER_INIT();
    struct block *block = find(pointer);
    REQUIRE(block && size <= block->size && offset == 0, INVALID_VALUE);
    block->kind = MAPPED;
    block->rdma_capable = handle & 1;
    return OK;
}

int cuMemUnmap(uint64_t pointer)
{
    AFTER_INIT();
    REQUIRE(find(pointer), INVALID_VALUE);
    find(pointer)->kind = RESERVED;
    return OK;
}

/* Copies see what a running kernel would: they do not flush the NIC's writes. */
static void *view(uint64_t pointer, size_t size)
{
    struct block *block = find(pointer);
    bool inside = block && size <= block->start + block->size - pointer;
    if (!inside)
        return NULL;
    return setting("on_host", 0) ? (void *)pointer : sim->view(sim->self, pointer, size);
}

int cuMemsetD8_v2(uint64_t to, unsigned char value, size_t size)
{
    IN_CONTEXT();
    REQUIRE(view(to, size), INVALID_VALUE);
    memset(view(to, size), value, size);
    return OK;
}

int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size)
{
    IN_CONTEXT();
    REQUIRE(view(to, size), INVALID_VALUE);
    memcpy(view(to, size), from, size);
    return OK;
}

int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size)
{
    IN_CONTEXT();
    REQUIRE(view(from, size), INVALID_VALUE);
    memcpy(to, view(from, size), size);
    return OK;
}

int cuMemcpyAsync(uint64_t to, uint64_t from, size_t size)
{
    IN_CONTEXT();
    void *target = find(to) ? view(to, size) : (void *)to;
    void *source = find(from) ? view(from, size) : (void *)from;
    REQUIRE(target && source, INVALID_VALUE);
    memcpy(target, source, size);
    copies++;
    return OK;
}

/* Takes no lock, because the sim calls it while holding its own. */
int cuPointerGetAttributes(unsigned count, const int *attributes, void **to, uint64_t pointer)
{
    REQUIRE(started, NOT_INITIALIZED);
    REQUIRE(!setting(__func__, 0), setting(__func__, 0));
    const struct block none = {0}, *block = find(pointer);
    if (!block || block->kind == RESERVED)
        block = &none;
    bool owned = block->kind == PLAIN || block->kind == MANAGED;
    for (unsigned i = 0; i < count; i++) {
        switch (attributes[i]) {
        case 1: *(void **)to[i] = owned ? block->context : NULL; break;
        case 2: *(unsigned *)to[i] = block == &none ? 0 : 2; break;
        case 6: *(unsigned *)to[i] = block->sync_memops; break;
        case 8: *(unsigned *)to[i] = block->kind == MANAGED; break;
        case 9: *(int *)to[i] = block == &none ? -2 : block->context - contexts; break;
        case 11: *(uint64_t *)to[i] = block->start; break;
        case 12: *(size_t *)to[i] = block->size; break;
        case 15: *(unsigned *)to[i] = block->rdma_capable; break;
        default: return INVALID_VALUE;
        }
    }
    return OK;
}

int cuPointerSetAttribute(const unsigned *value, int attribute, uint64_t pointer)
{
    AFTER_INIT();
    struct block *block = find(pointer);
    REQUIRE(block && attribute == 6, INVALID_VALUE);
    REQUIRE(block->kind != MAPPED, NOT_SUPPORTED);
    block->sync_memops = *value;
    return OK;
}

int cuMemGetHandleForAddressRange(int *fd, uint64_t start, size_t size, int type, uint64_t flags)
{
    IN_CONTEXT();
    uint64_t page = getpagesize();
    REQUIRE(setting("dma_buf", 1), NOT_SUPPORTED);
    REQUIRE(type == 1 && flags == 0 && size && (start | size) % page == 0, INVALID_VALUE);
    struct block *block = find(start + size - page) ? find(start + size - page) : find(start + 512);
    REQUIRE(block && block->rdma_capable && start + page > block->start, INVALID_VALUE);
    // As seen on driver 580: part of an allocation is refused if its first page starts in freed memory.
    REQUIRE(find(start) || start + size >= block->start + block->size, INVALID_VALUE);
    int file = sim->export(sim->self, start, size);
    REQUIRE(file >= 0, INVALID_VALUE);
    note_export(*fd = file, start);
    return OK;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope)
{
    IN_CONTEXT();
    REQUIRE(target == 0 && (scope == 100 || scope == 200), INVALID_VALUE);
    REQUIRE(setting("host_flush", 1), NOT_SUPPORTED);
    flushes++;
    sim->flush(sim->self);
    return OK;
}
