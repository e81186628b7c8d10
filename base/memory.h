/* Allocation. Whatever returns NULL here has set the thread's message: return CKPT_ENOMEM. */
#ifndef BASE_MEMORY_H
#define BASE_MEMORY_H

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

#define COUNT_OF(array) (sizeof(array) / sizeof(__typeof__(*(array))))

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t round_up(uint64_t value, uint64_t multiple)
{
    return (value + multiple - 1) / multiple * multiple;
}

/* Three-way comparison of two numbers, for sorting. */
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

void *mem_alloc(size_t count, size_t size); /* zeroed */
void *mem_resize(void *memory, size_t size);
void mem_free(void *memory);
char *mem_strdup(const char *text);
char *mem_format(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Page-aligned memory for staging and direct I/O, on huge pages where the kernel has them. A child
 * process does not inherit it: copy-on-write would slow the next fill tenfold, and would corrupt
 * direct I/O in flight. */
struct pages {
    uint8_t *data;
    size_t size;
};

/* Makes `block` at least `size` bytes. Its contents are lost if it has to grow. */
int pages_reserve(struct pages *block, size_t size);
void pages_free(struct pages *block);

/* Many allocations that are freed together. Zero is an empty arena. */
struct arena {
    struct arena_block *blocks;
};

void *arena_alloc(struct arena *arena, size_t count, size_t size); /* zeroed */
void *arena_copy(struct arena *arena, const void *bytes, size_t size);
char *arena_strdup(struct arena *arena, const char *text);
char *arena_format(struct arena *arena, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void arena_free(struct arena *arena);

/* A growable array. Zero is empty. Pushing may move the items. */
#define VEC(type)          \
    struct {               \
        VEC_MEMBERS(type); \
    }

/* The members of such an array, for one whose struct has a name. */
#define VEC_MEMBERS(type) \
    type *items;          \
    size_t count;         \
    size_t capacity

/* Room for `extra` more items; yields a status. */
#define VEC_RESERVE(vec, extra)                                       \
    vec_grow(&(vec)->items, &(vec)->capacity, (vec)->count + (extra), \
             sizeof(__typeof__(*(vec)->items)))

/* Appends a value; yields a status. */
#define VEC_PUSH(vec, ...)                                                                  \
    (VEC_RESERVE(vec, 1) == CKPT_OK ? ((vec)->items[(vec)->count++] = __VA_ARGS__, CKPT_OK) \
                                    : CKPT_ENOMEM)

/* Loops with `item` pointing at each element. */
#define VEC_EACH(item, vec)                                \
    for (__typeof__(*(vec)->items) *(item) = (vec)->items; \
         (item) && (item) < (vec)->items + (vec)->count; (item)++)

#define VEC_SORT(vec, compare) \
    sort_items((vec)->items, (vec)->count, sizeof(__typeof__(*(vec)->items)), compare)

#define VEC_FREE(vec) \
    (mem_free((vec)->items), (vec)->items = NULL, (vec)->count = (vec)->capacity = 0)

int vec_grow(void *items, size_t *capacity, size_t needed, size_t item_size);

/* qsort that accepts an empty array. */
void sort_items(void *items, size_t count, size_t size, int (*compare)(const void *, const void *));

/* Copies a caller's size-prefixed struct into ours, zeroing the fields that it lacks. NULL gives
 * all defaults. Fields beyond ours must be zero, since we could not honour them. */
int options_copy(void *ours, size_t our_size, const void *theirs, const char *type_name);

/* The reverse, for a struct that we fill in. */
int options_fill(void *theirs, const void *ours, size_t our_size, const char *type_name);

#endif
