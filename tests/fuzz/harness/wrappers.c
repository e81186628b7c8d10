/* What the linker puts in the way of the library's own calls, by --wrap. */
#include "base/system.h"
#include "tests/fuzz/harness/fuzz.h"

void *__real_arena_alloc(struct arena *arena, size_t count, size_t size);
void *__wrap_arena_alloc(struct arena *arena, size_t count, size_t size);
int __wrap_random_fill(void *bytes, size_t size);
int64_t __wrap_clock_wall_ms(void);
int __wrap_catalog_locate(char **path, const char *local_folder, const char *address);

void __asan_poison_memory_region(const volatile void *start, size_t size) __attribute__((weak));

/* To AddressSanitizer an arena is one allocation, so a gap follows each of its parts. */
void *__wrap_arena_alloc(struct arena *arena, size_t count, size_t size)
{
    enum {
        GAP = 32
    };
    size_t total;
    require(!__builtin_mul_overflow(count, size, &total) && total < PTRDIFF_MAX);
    uint8_t *bytes = __real_arena_alloc(arena, round_up(total, 16) + GAP, 1);
    if (bytes && __asan_poison_memory_region)
        __asan_poison_memory_region(bytes + total, round_up(total, 16) + GAP - total);
    return bytes;
}

/* With the same ids and times in every process, a corpus keeps its meaning from run to run. */
int __wrap_random_fill(void *bytes, size_t size)
{
    static _Atomic uint64_t calls;
    for (size_t at = 0; at < size; at += sizeof(struct checksum)) {
        uint64_t number = ++calls;
        struct checksum noise = checksum_of(&number, sizeof number);
        memcpy((uint8_t *)bytes + at, &noise, min_u64(size - at, sizeof noise));
    }
    return CKPT_OK;
}

int64_t __wrap_clock_wall_ms(void)
{
    return 1700000000000;
}

/* Without a path, a catalog is kept in memory. */
int __wrap_catalog_locate(char **path, const char *local_folder, const char *address)
{
    (void)local_folder, (void)address;
    *path = NULL;
    return CKPT_ENOTFOUND;
}
