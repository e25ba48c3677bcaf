/* The part of the stand-in that QPs for kernels need. It has these settings, which are 0 by default:
 *   io_memory   the GPU may reach a device's registers, as with PeerMappingOverride=1
 *   on_host     the CPU can touch GPU memory, so that threads can play kernels
 */

enum { ALREADY_REGISTERED = 712, NOT_REGISTERED = 713, NOT_PERMITTED = 800 };
enum { PORTABLE = 1, DEVICE_MAP = 2, IO_MEMORY = 4, MAX_SHOWN = 512 };

static struct shown {
    uint64_t start, size;
    unsigned flags;
} shown[MAX_SHOWN];
static int kernels;

static struct shown *find_shown(uint64_t start, uint64_t size)
{
    for (struct shown *it = shown; it < shown + MAX_SHOWN; it++)
        if (it->size && start < it->start + it->size && it->start < start + size)
            return it;
    return NULL;
}

/* The flags with which the driver shows all these bytes to the GPU, or 0. */
int stand_in_shown(uint64_t start, uint64_t size)
{
    ANY_TIME();
    struct shown *first = find_shown(start, 1);
    return first && first == find_shown(start + size - 1, 1) ? first->flags : 0;
}

/* Counts a kernel's threads in and out, and gives how many there then are. */
int stand_in_add_threads(int count)
{
    ANY_TIME();
    return kernels += count;
}

int cuCtxSynchronize(void)
{
    {
        IN_CONTEXT();
    }
    while (stand_in_add_threads(0))
        usleep(200);
    return OK;
}

int cuMemHostRegister_v2(uint64_t start, size_t size, unsigned flags)
{
    IN_CONTEXT();
    REQUIRE(size && (start | size) % getpagesize() == 0 && flags & DEVICE_MAP, INVALID_VALUE);
    REQUIRE(!find_shown(start, size), ALREADY_REGISTERED);
    REQUIRE(!(flags & IO_MEMORY) || setting("io_memory", 0), NOT_PERMITTED);
    struct shown *vacant = shown;
    while (vacant->size)
        REQUIRE(++vacant < shown + MAX_SHOWN, OUT_OF_MEMORY);
    *vacant = (struct shown){start, size, flags};
    handles++;
    return OK;
}

int cuMemHostGetDevicePointer_v2(uint64_t *pointer, uint64_t host, unsigned flags)
{
    IN_CONTEXT();
    REQUIRE(flags == 0 && find_shown(host, 1), INVALID_VALUE);
    *pointer = host;
    return OK;
}

int cuMemHostUnregister(uint64_t start)
{
    IN_CONTEXT();
    struct shown *found = find_shown(start, 1);
    REQUIRE(found && found->start == start, NOT_REGISTERED);
    if (kernels) {
        fputs("stand-in: pages were taken from under a running kernel\n", stderr);
        abort();
    }
    found->size = 0;
    handles--;
    return OK;
}
