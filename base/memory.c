#include "base/memory.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void *(*resize_hook)(void *, size_t) = realloc;
static void (*release_hook)(void *) = free;

void ckpt_allocator_set(void *(*resize)(void *, size_t), void (*release)(void *))
{
    resize_hook = resize ? resize : realloc;
    release_hook = release ? release : free;
}

/* An overflow becomes a size that no allocation satisfies. */
static size_t product(size_t count, size_t size)
{
    size_t total;
    return __builtin_mul_overflow(count, size, &total) || total > PTRDIFF_MAX ? PTRDIFF_MAX : total;
}

void *mem_resize(void *memory, size_t size)
{
    void *resized = size < PTRDIFF_MAX ? resize_hook(memory, size ? size : 1) : NULL;
    if (!resized)
        ckpt_error_set(CKPT_ENOMEM, "out of memory (%zu bytes wanted)", size);
    return resized;
}

void *mem_alloc(size_t count, size_t size)
{
    size_t total = product(count, size);
    void *memory = mem_resize(NULL, total);
    return memory ? memset(memory, 0, total) : NULL;
}

void mem_free(void *memory)
{
    if (memory)
        release_hook(memory);
}

/* Formats into the arena, or without one into the heap. */
static char *format_into(struct arena *arena, const char *format, va_list args)
{
    va_list again;
    va_copy(again, args);
    size_t size = (size_t)vsnprintf(NULL, 0, format, again) + 1;
    va_end(again);
    char *text = arena ? arena_alloc(arena, size, 1) : mem_resize(NULL, size);
    if (text)
        vsnprintf(text, size, format, args);
    return text;
}

char *mem_format(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text = format_into(NULL, format, args);
    va_end(args);
    return text;
}

char *mem_strdup(const char *text)
{
    return mem_format("%s", text);
}

int pages_reserve(struct pages *block, size_t size)
{
    if (size <= block->size)
        return CKPT_OK;
    pages_free(block);
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return fail(CKPT_ENOMEM, "out of memory (%zu bytes of buffers wanted)", size);
    madvise(data, size, MADV_HUGEPAGE);
    madvise(data, size, MADV_DONTFORK);
    *block = (struct pages){data, size};
    return CKPT_OK;
}

void pages_free(struct pages *block)
{
    if (block->data)
        munmap(block->data, block->size);
    *block = (struct pages){0};
}

struct arena_block {
    struct arena_block *next;
    size_t size, used;
    alignas(16) uint8_t data[];
};

void *arena_alloc(struct arena *arena, size_t count, size_t size)
{
    size_t total = round_up(product(count, size), 16);
    struct arena_block *block = arena->blocks;
    if (!block || block->size - block->used < total) {
        size_t room = max_u64(total, block ? min_u64(2 * block->size, 256 * KIB) : 512);
        block = mem_resize(NULL, sizeof *block + room);
        if (!block)
            return NULL;
        *block = (struct arena_block){.next = arena->blocks, .size = room};
        arena->blocks = block;
    }
    block->used += total;
    return memset(block->data + block->used - total, 0, total);
}

void *arena_copy(struct arena *arena, const void *bytes, size_t size)
{
    void *copy = arena_alloc(arena, size, 1);
    return copy && size ? memcpy(copy, bytes, size) : copy;
}

char *arena_strdup(struct arena *arena, const char *text)
{
    return arena_copy(arena, text, strlen(text) + 1);
}

char *arena_format(struct arena *arena, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text = format_into(arena, format, args);
    va_end(args);
    return text;
}

void arena_free(struct arena *arena)
{
    while (arena->blocks) {
        struct arena_block *next = arena->blocks->next;
        mem_free(arena->blocks);
        arena->blocks = next;
    }
}

int vec_grow(void *items, size_t *capacity, size_t needed, size_t item_size)
{
    if (needed <= *capacity)
        return CKPT_OK;
    size_t grown = max_u64(needed, max_u64(2 * *capacity, 4));
    void *memory;
    memcpy(&memory, items, sizeof memory);
    memory = mem_resize(memory, product(grown, item_size));
    if (!memory)
        return CKPT_ENOMEM;
    memcpy(items, &memory, sizeof memory);
    *capacity = grown;
    return CKPT_OK;
}

void sort_items(void *items, size_t count, size_t size, int (*compare)(const void *, const void *))
{
    if (count > 1)
        qsort(items, count, size, compare);
}

static int read_struct_size(uint32_t *size, const void *theirs, const char *type_name)
{
    memcpy(size, theirs, sizeof *size);
    if (*size < sizeof *size || *size > 4 * KIB)
        return fail(CKPT_EINVAL, "struct_size of a %s is %u: set it to sizeof(%s)", type_name,
                    *size, type_name);
    return CKPT_OK;
}

int options_copy(void *ours, size_t our_size, const void *theirs, const char *type_name)
{
    memset(ours, 0, our_size);
    if (!theirs)
        return CKPT_OK;
    uint32_t size;
    TRY(read_struct_size(&size, theirs, type_name));
    for (size_t i = our_size; i < size; i++)
        if (((const uint8_t *)theirs)[i])
            return fail(CKPT_EUNSUPPORTED, "a %s sets a field that this release lacks", type_name);
    memcpy(ours, theirs, min_u64(size, our_size));
    return CKPT_OK;
}

int options_fill(void *theirs, const void *ours, size_t our_size, const char *type_name)
{
    uint32_t size;
    TRY(read_struct_size(&size, theirs, type_name));
    memset(theirs, 0, size);
    memcpy(theirs, ours, min_u64(size, our_size));
    memcpy(theirs, &size, sizeof size);
    return CKPT_OK;
}
