/* Copies and fills. Their arguments are checked at the call, and the bytes move later. */
#include "tests/gpu/doubles/cuda/internal.h"

#include <limits.h>
#include <string.h>

struct side {
    const void *memory; /* NULL for the source of a fill */
    size_t pitch;
    struct span held;
};

struct copy {
    struct work base;
    struct side to, from;
    size_t width, count;
    int value; /* of a fill */
    bool allows_pageable, of_library;
};

static size_t reach(const struct copy *copy, const struct side *end)
{
    return (copy->count - 1) * end->pitch + copy->width;
}

static enum step_result step_copy(struct work *work)
{
    struct copy *copy = (struct copy *)work;
    struct double_counts *counts = double_tallies();
    if (copy->of_library) {
        if (counts->copied_bytes + copy->width * copy->count > set.hang_after)
            return STEP_BLOCKED;
        counts->copies++;
        counts->copied_bytes += copy->width * copy->count;
    }
    check_mapped(copy->to.held.bytes, reach(copy, &copy->to));
    if (copy->from.memory)
        check_mapped(copy->from.held.bytes, reach(copy, &copy->from));
    for (size_t row = 0; row < copy->count; row++) {
        uint8_t *to = copy->to.held.bytes + row * copy->to.pitch;
        if (copy->from.memory)
            memcpy(to, copy->from.held.bytes + row * copy->from.pitch, copy->width);
        else
            memset(to, copy->value, copy->width);
    }
    return STEP_DONE;
}

static void release_copy(struct work *work)
{
    double_let_go(((struct copy *)work)->to.held);
    double_let_go(((struct copy *)work)->from.held);
}

/* A range must lie within one allocation or one pinning, even if another adjoins it. */
static cudaError_t hold(const struct copy *copy, struct side *end, int device)
{
    struct block *block = block_at(end->memory);
    if (!block && !copy->allows_pageable && !(copy->of_library && set.has_refused_pin))
        double_violation("%p is neither pinned nor device memory", end->memory);
    if (block && block->device >= 0 && block->device != device)
        double_violation("a stream of device %d got memory of device %d", device, block->device);
    if (block && !block_covers(block, end->memory, reach(copy, end)))
        return cudaErrorInvalidValue;
    end->held =
        block ? block_hold(block, end->memory) : (struct span){.bytes = (uint8_t *)end->memory};
    return cudaSuccess;
}

static bool is_on_device(const struct side *end)
{
    return end->held.block && end->held.block->device >= 0;
}

static cudaError_t check_direction(const struct copy *copy, enum cudaMemcpyKind kind)
{
    static const enum cudaMemcpyKind kinds[2][2] = {
        {cudaMemcpyHostToHost, cudaMemcpyHostToDevice},
        {cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice}};
    enum cudaMemcpyKind real = kinds[is_on_device(&copy->from)][is_on_device(&copy->to)];
    if (copy->from.memory && real == cudaMemcpyHostToHost)
        double_violation("a copy from host to host blocks the caller");
    return kind == cudaMemcpyDefault || kind == real ? cudaSuccess : cudaErrorInvalidValue;
}

static cudaError_t start(struct copy wanted, enum cudaMemcpyKind kind, cudaStream_t handle)
{
    if (wanted.width == 0 || wanted.count == 0)
        return cudaSuccess;
    struct copy *copy = double_alloc(sizeof *copy);
    *copy = wanted;
    copy->base = (struct work){.step = step_copy, .release = release_copy};
    copy->of_library = double_in_library();
    cudaError_t error = hold(copy, &copy->to, double_stream_device(handle));
    if (!error && copy->from.memory)
        error = hold(copy, &copy->from, double_stream_device(handle));
    if (!error)
        error = check_direction(copy, kind);
    if (!error)
        return double_enqueue(handle, &copy->base);
    work_free(&copy->base);
    return error;
}

static struct copy one_row(void *to, const void *from, size_t size)
{
    return (struct copy){.to.memory = to, .from.memory = from, .width = size, .count = 1};
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    return CALL(0, src ? start(one_row(dst, src, count), kind, stream) : cudaErrorInvalidValue);
}

cudaError_t cudaMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream)
{
    struct copy copy = one_row(dst, src, width);
    copy.to.pitch = dpitch;
    copy.from.pitch = spitch;
    copy.count = height;
    bool fits = width <= dpitch && width <= spitch && dpitch <= INT_MAX && spitch <= INT_MAX;
    return CALL(0, fits ? start(copy, kind, stream) : cudaErrorInvalidPitchValue);
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    struct copy copy = one_row(dst, src, count);
    copy.allows_pageable = true;
    return CALL(CALL_UNSAFE,
                start(copy, kind, NULL) ?: scheduler_finish(stream_end(stream_find(NULL))));
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    struct copy copy = one_row(devPtr, NULL, count);
    copy.value = value;
    return CALL(0, start(copy, cudaMemcpyDefault, stream));
}
