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

bool block_covers(const struct block *found, const void *memory, size_t size)
{
    uintptr_t offset = (uintptr_t)memory - (uintptr_t)found->start;
    return offset < found->size && size <= found->size - offset;
}

struct block *block_at(const void *memory)
{
    for (struct block *each = all_blocks; each; each = each->next)
        if (!each->is_freed && block_covers(each, memory, 1))
            return each;
    return NULL;
}

struct span block_hold(struct block *found, const void *memory)
{
    found->holders++;
    return (struct span){found, found->bytes + ((const uint8_t *)memory - found->start)};
}

struct span double_hold_device(const void *memory, size_t size, int device)
{
    struct block *found = block_at(memory);
    if (!found || found->device != device || !block_covers(found, memory, size))
        double_violation("%zu bytes at %p are not memory of device %d", size, memory, device);
    return block_hold(found, memory);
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

static struct tally *tally_of(const struct block *found)
{
    return found->device < 0 ? &double_tallies()->pins : &double_tallies()->allocations;
}

static void add_block(void *start, void *bytes, size_t size, int device)
{
    struct block *made = double_alloc(sizeof *made);
    *made =
        (struct block){all_blocks, start, bytes, size, device, .of_library = double_in_library()};
    if (made->of_library)
        tally_add(tally_of(made), size);
    all_blocks = made;
}

/* A card would wait for the work. The library must not count on that, since the work may hang. */
static void remove_block(struct block *found)
{
    if (found->holders > 0)
        double_violation("queued work still uses the memory at %p", (void *)found->start);
    found->is_freed = true;
    if (found->of_library)
        tally_remove(tally_of(found), found->size);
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
    struct block *found = block_at(memory);
    if (!found || found->start != memory || found->device < 0)
        double_violation("%p was not allocated, or has been freed", memory);
    remove_block(found);
    munmap(found->bytes, found->size);
    free_bytes[found->device] += found->size;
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
    for (const struct block *each = all_blocks; each; each = each->next)
        if (!each->is_freed &&
            (block_covers(each, memory, 1) || block_covers(&wanted, each->start, 1)))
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
    struct block *found = block_at(memory);
    if (!found || found->start != memory || found->device >= 0)
        double_violation("%p was not pinned, or has been unpinned", memory);
    check_mapped(memory, found->size);
    remove_block(found);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *ptr)
{
    return CALL(CALL_UNSAFE | CALL_RELEASES, unpin(ptr));
}

static cudaError_t describe(struct cudaPointerAttributes *attributes, const void *memory)
{
    const struct block *found = block_at(memory);
    *attributes = (struct cudaPointerAttributes){.device = cudaInvalidDeviceId};
    if (!found)
        return cudaSuccess;
    attributes->type = found->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = found->device < 0 ? double_current_device() : found->device;
    attributes->devicePointer = (void *)memory;
    attributes->hostPointer = found->device < 0 ? (void *)memory : NULL;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    return CALL(0, describe(attributes, ptr));
}
