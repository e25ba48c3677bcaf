// Posts a WRITE and polls its completion on plain memory, with no C library and no start-up code.

#include <ringbell.h>

// The compiler may call these from any code, so a freestanding program supplies them.
void *memset(void *to, int byte, size_t count)
{
    for (volatile char *at = to; count--; at++)
        *at = (char)byte;
    return to;
}

void *memcpy(void *to, const void *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((volatile char *)to)[i] = ((const char *)from)[i];
    return to;
}

static _Alignas(4096) uint8_t arena[1 << 16], sends[16][64], entries[32][64], registers[512];
static uint32_t send_record, cq_record;
static size_t used;

// The two storage arguments of an attach call.
#define STORAGE(size) arena + (used += (size)) - (size), (size)
#define REQUIRE(holds) if (!(holds)) return __LINE__

static int run(void)
{
    ringbell_completion_ring completion_ring = {.size = sizeof completion_ring, .buffer = entries,
                                                .record = &cq_record, .entries = 32, .entry_bytes = 64};
    ringbell_send_ring send_ring = {.size = sizeof send_ring, .buffer = sends, .record = &send_record,
                                    .qp_number = 5, .transport = RINGBELL_RC, .blocks = 16,
                                    .depth = 16, .max_slices = 1, .max_inline = 28};
    for (int i = 0; i < 32; i++)
        entries[i][63] = 0xf0;

    ringbell_region_table *table;
    ringbell_cq *cq;
    ringbell_doorbell *doorbell;
    ringbell_sq *sq;
    REQUIRE(!ringbell_region_table_init(STORAGE(ringbell_region_table_storage_size(1)), &table));
    REQUIRE(!ringbell_cq_attach(table, &completion_ring, STORAGE(ringbell_cq_storage_size(1)), &cq));
    REQUIRE(!ringbell_doorbell_attach(registers, 256, STORAGE(ringbell_doorbell_storage_size()), &doorbell));
    REQUIRE(!ringbell_sq_attach(cq, &send_ring, doorbell, STORAGE(ringbell_sq_storage_size(16)), &sq));
    REQUIRE(used <= sizeof arena);

    ringbell_remote_region remote = {0x1000, 64, 9, RINGBELL_ACCESS_REMOTE_WRITE};
    ringbell_remote_address to;
    REQUIRE(!ringbell_remote_at(&remote, 0, &to));
    REQUIRE(!ringbell_write_inline(sq, "hi", 2, &to, 77, RINGBELL_SIGNAL));
    REQUIRE(send_record == __builtin_bswap32(1) && sends[0][36] == 'h' && registers[37] == 'i');

    // The NIC's part: request 0 of QP 5 was a WRITE, and succeeded.
    ringbell_completion done;
    REQUIRE(ringbell_poll(cq, &done, 1) == 0);
    entries[0][56] = 0x08;
    entries[0][59] = 5;
    entries[0][63] = 0;
    REQUIRE(ringbell_poll(cq, &done, 1) == 1);
    REQUIRE(done.id == 77 && done.result == RINGBELL_OK && done.operation == RINGBELL_OP_WRITE);
    return 0;
}

// Exits with the line of the check that failed.
#if defined(__x86_64__)
__attribute__((force_align_arg_pointer)) void _start(void)
{
    __asm__ volatile("syscall" : : "a"(60), "D"(run()));
}
#else
void _start(void)
{
    register long status __asm__("x0") = run(), call __asm__("x8") = 93;
    __asm__ volatile("svc 0" : : "r"(status), "r"(call));
}
#endif
