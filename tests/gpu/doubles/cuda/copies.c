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

static size_t reach(const struct copy *job, const struct side *end)
{
    return (job->count - 1) * end->pitch + job->width;
}

static enum step_result step_copy(struct work *self)
{
    struct copy *job = (struct copy *)self;
    struct double_counts *counts = double_tallies();
    if (job->of_library) {
        if (counts->copied_bytes + job->width * job->count > set.hang_after)
            return STEP_BLOCKED;
        counts->copies++;
        counts->copied_bytes += job->width * job->count;
    }
    check_mapped(job->to.held.bytes, reach(job, &job->to));
    if (job->from.memory)
        check_mapped(job->from.held.bytes, reach(job, &job->from));
    for (size_t row = 0; row < job->count; row++) {
        uint8_t *to = job->to.held.bytes + row * job->to.pitch;
        if (job->from.memory)
            memcpy(to, job->from.held.bytes + row * job->from.pitch, job->width);
        else
            memset(to, job->value, job->width);
    }
    return STEP_DONE;
}

static void release_copy(struct work *self)
{
    double_let_go(((struct copy *)self)->to.held);
    double_let_go(((struct copy *)self)->from.held);
}

/* A range must lie within one allocation or one pinning, even if another adjoins it. */
static cudaError_t hold(const struct copy *job, struct side *end, int device)
{
    struct block *found = block_at(end->memory);
    if (!found && !job->allows_pageable)
        double_violation("%p is neither pinned nor device memory", end->memory);
    if (found && found->device >= 0 && found->device != device)
        double_violation("a stream of device %d got memory of device %d", device, found->device);
    if (found && !block_covers(found, end->memory, reach(job, end)))
        return cudaErrorInvalidValue;
    end->held =
        found ? block_hold(found, end->memory) : (struct span){.bytes = (uint8_t *)end->memory};
    return cudaSuccess;
}

static bool is_on_device(const struct side *end)
{
    return end->held.block && end->held.block->device >= 0;
}

static cudaError_t check_direction(const struct copy *job, enum cudaMemcpyKind kind)
{
    static const enum cudaMemcpyKind kinds[2][2] = {
        {cudaMemcpyHostToHost, cudaMemcpyHostToDevice},
        {cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice}};
    enum cudaMemcpyKind real = kinds[is_on_device(&job->from)][is_on_device(&job->to)];
    if (job->from.memory && real == cudaMemcpyHostToHost)
        double_violation("a copy from host to host blocks the caller");
    return kind == cudaMemcpyDefault || kind == real ? cudaSuccess : cudaErrorInvalidValue;
}

static cudaError_t start(struct copy wanted, enum cudaMemcpyKind kind, cudaStream_t handle)
{
    if (wanted.width == 0 || wanted.count == 0)
        return cudaSuccess;
    struct copy *job = double_alloc(sizeof *job);
    *job = wanted;
    job->base = (struct work){.step = step_copy, .release = release_copy};
    job->of_library = double_in_library();
    cudaError_t error = hold(job, &job->to, double_stream_device(handle));
    if (!error && job->from.memory)
        error = hold(job, &job->from, double_stream_device(handle));
    if (!error)
        error = check_direction(job, kind);
    if (!error)
        return double_enqueue(handle, &job->base);
    work_free(&job->base);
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
    struct copy job = one_row(dst, src, width);
    job.to.pitch = dpitch;
    job.from.pitch = spitch;
    job.count = height;
    bool fits = width <= dpitch && width <= spitch && dpitch <= INT_MAX && spitch <= INT_MAX;
    return CALL(0, fits ? start(job, kind, stream) : cudaErrorInvalidPitchValue);
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    struct copy job = one_row(dst, src, count);
    job.allows_pageable = true;
    return CALL(CALL_UNSAFE,
                start(job, kind, NULL) ?: scheduler_finish(stream_end(stream_find(NULL))));
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    struct copy job = one_row(devPtr, NULL, count);
    job.value = value;
    return CALL(0, start(job, cudaMemcpyDefault, stream));
}
