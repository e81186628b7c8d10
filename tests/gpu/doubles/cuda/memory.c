/* Device memory and pinned host memory. A device pointer is an address that the host can neither
 * read nor write, and that is never given out twice; its bytes are kept elsewhere. */
#include "tests/gpu/doubles/cuda/internal.h"

#include <sys/mman.h>
#include <unistd.h>

static struct block *all_blocks;
static size_t free_bytes[DEVICE_COUNT] = {(size_t)4 << 30, (size_t)4 << 30};

void memory_set_free(size_t bytes)
{
    free_bytes[double_current_device()] = bytes;
}

bool block_covers(const struct block *block, const void *memory, size_t size)
{
    uintptr_t offset = (uintptr_t)memory - (uintptr_t)block->start;
    return offset < block->size && size <= block->size - offset;
}

struct block *block_at(const void *memory)
{
    for (struct block *block = all_blocks; block; block = block->next)
        if (!block->is_freed && block_covers(block, memory, 1))
            return block;
    return NULL;
}

struct span block_hold(struct block *block, const void *memory)
{
    block->holders++;
    return (struct span){block, block->bytes + ((const uint8_t *)memory - block->start)};
}

struct span double_hold_device(const void *memory, size_t size, int device)
{
    struct block *block = block_at(memory);
    if (!block || block->device != device || !block_covers(block, memory, size))
        double_violation("%zu bytes at %p are not memory of device %d", size, memory, device);
    return block_hold(block, memory);
}

void double_let_go(struct span held)
{
    if (held.block)
        held.block->holders--;
}

static bool is_mapped(const void *memory, size_t size)
{
    size_t slack = (uintptr_t)memory % (size_t)getpagesize();
    return msync((uint8_t *)memory - slack, size + slack, MS_ASYNC) == 0;
}

void check_mapped(const void *memory, size_t size)
{
    if (!is_mapped(memory, size))
        double_violation("host memory at %p was unmapped while it was pinned", memory);
}

static struct tally *tally_of(const struct block *block)
{
    return block->device < 0 ? &double_tallies()->pins : &double_tallies()->allocations;
}

static void add_block(void *start, void *bytes, size_t size, int device)
{
    struct block *block = double_alloc(sizeof *block);
    *block =
        (struct block){all_blocks, start, bytes, size, device, .of_library = double_in_library()};
    if (block->of_library)
        tally_add(tally_of(block), size);
    all_blocks = block;
}

/* A card would wait for the work. The library must not count on that, since the work may hang. */
static void remove_block(struct block *block)
{
    if (block->holders > 0)
        double_violation("queued work still uses the memory at %p", (void *)block->start);
    block->is_freed = true;
    if (block->of_library)
        tally_remove(tally_of(block), block->size);
    scheduler_finish_device(double_current_device());
}

static void *map(size_t size, int protection)
{
    void *made = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (made == MAP_FAILED)
        double_violation("the host has no room for %zu bytes", size);
    return made;
}

static cudaError_t allocate(void **memory, size_t size)
{
    int device = double_current_device();
    *memory = NULL;
    if (size > free_bytes[device])
        return cudaErrorMemoryAllocation;
    if (size == 0)
        return cudaSuccess;
    free_bytes[device] -= size;
    /* A spare byte keeps the end of one block from being the start of another. */
    *memory = map(size + 1, PROT_NONE);
    void *bytes = map(size, PROT_READ | PROT_WRITE);
    madvise(bytes, size, MADV_HUGEPAGE);
    add_block(*memory, bytes, size, device);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    return CALL(CALL_UNSAFE, allocate(devPtr, size));
}

static cudaError_t release(void *memory)
{
    struct block *block = block_at(memory);
    if (!block || block->start != memory || block->device < 0)
        double_violation("%p was not allocated, or has been freed", memory);
    remove_block(block);
    munmap(block->bytes, block->size);
    free_bytes[block->device] += block->size;
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr)
{
    return CALL(CALL_UNSAFE | CALL_RELEASES, devPtr ? release(devPtr) : cudaSuccess);
}

static cudaError_t pin(uint8_t *memory, size_t size)
{
    if (size == 0 || !is_mapped(memory, size))
        return cudaErrorInvalidValue;
    const struct block wanted = {.start = memory, .size = size};
    for (const struct block *block = all_blocks; block; block = block->next)
        if (!block->is_freed &&
            (block_covers(block, memory, 1) || block_covers(&wanted, block->start, 1)))
            return cudaErrorHostMemoryAlreadyRegistered;
    add_block(memory, memory, size, -1);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned flags)
{
    (void)flags;
    return CALL(CALL_UNSAFE, pin(ptr, size));
}

static cudaError_t unpin(void *memory)
{
    struct block *block = block_at(memory);
    if (!block || block->start != memory || block->device >= 0)
        double_violation("%p was not pinned, or has been unpinned", memory);
    check_mapped(memory, block->size);
    remove_block(block);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *ptr)
{
    return CALL(CALL_UNSAFE | CALL_RELEASES, unpin(ptr));
}

static cudaError_t describe(struct cudaPointerAttributes *attributes, const void *memory)
{
    const struct block *block = block_at(memory);
    *attributes = (struct cudaPointerAttributes){.device = cudaInvalidDeviceId};
    if (!block)
        return cudaSuccess;
    attributes->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = block->device < 0 ? double_current_device() : block->device;
    attributes->devicePointer = (void *)memory;
    attributes->hostPointer = block->device < 0 ? (void *)memory : NULL;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    return CALL(0, describe(attributes, ptr));
}
