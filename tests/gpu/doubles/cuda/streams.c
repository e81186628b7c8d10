/* Streams: queues in which nothing runs at the call. The legacy stream of a device and its blocking
 * streams wait for each other; otherwise only events order them. */
#include "tests/gpu/doubles/cuda/internal.h"

#include <stdatomic.h>
#include <stdlib.h>

struct CUstream_st *all_streams;
static struct CUstream_st *legacy[DEVICE_COUNT];
static _Thread_local struct CUstream_st *per_thread[DEVICE_COUNT];

static struct CUstream_st *stream_new(bool is_blocking)
{
    struct CUstream_st *st = double_alloc(sizeof *st);
    st->next = all_streams;
    st->device = double_current_device();
    st->is_blocking = is_blocking;
    return all_streams = st;
}

struct CUstream_st *stream_find(cudaStream_t handle)
{
    if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
        struct CUstream_st **slot = handle == cudaStreamPerThread ? per_thread : legacy;
        slot += double_current_device();
        return *slot ? *slot : (*slot = stream_new(true));
    }
    for (struct CUstream_st *st = all_streams; st; st = st->next)
        if (st == handle && !st->is_destroyed)
            return st;
    double_violation("the stream was destroyed, or never made");
}

bool stream_is_legacy(const struct CUstream_st *queue)
{
    return queue == legacy[queue->device];
}

struct point stream_end(struct CUstream_st *queue)
{
    return (struct point){queue, queue->queued};
}

static void append(struct CUstream_st *queue, struct work *item)
{
    *(queue->first ? &queue->last->next : &queue->first) = item;
    queue->last = item;
    queue->queued++;
}

struct waiting {
    struct work base;
    struct point goal;
};

static enum step_result step_wait(struct work *work)
{
    return point_reached(((struct waiting *)work)->goal) ? STEP_DONE : STEP_BLOCKED;
}

bool waits_for_caller(struct point goal)
{
    while (!point_reached(goal) && goal.on->of_library && goal.on->first->step == step_wait)
        goal = ((struct waiting *)goal.on->first)->goal;
    return !point_reached(goal) && !goal.on->of_library;
}

static struct work *new_wait(struct point goal)
{
    struct waiting *waiting = double_alloc(sizeof *waiting);
    *waiting = (struct waiting){{.step = step_wait}, goal};
    return &waiting->base;
}

cudaError_t stream_enqueue(struct CUstream_st *queue, struct work *item)
{
    cudaError_t error = set.is_dead ? cudaErrorIllegalAddress : capture_check_legacy(queue);
    /* Captured work would run only when its graph is launched. */
    if (error || queue->capture != cudaStreamCaptureStatusNone) {
        work_free(item);
        return error;
    }
    for (struct CUstream_st *other = all_streams; other && queue->is_blocking; other = other->next)
        if (other->first && other->is_blocking && other->device == queue->device &&
            stream_is_legacy(other) != stream_is_legacy(queue))
            append(queue, new_wait(stream_end(other)));
    append(queue, item);
    return cudaSuccess;
}

cudaError_t stream_wait(struct CUstream_st *queue, struct point goal)
{
    return stream_enqueue(queue, new_wait(goal));
}

int double_stream_device(cudaStream_t handle)
{
    return stream_find(handle)->device;
}

cudaError_t double_enqueue(cudaStream_t handle, struct work *item)
{
    struct CUstream_st *queue = stream_find(handle);
    check_selected(queue->device);
    return stream_enqueue(queue, item);
}

static cudaError_t create(cudaStream_t *st, unsigned flags)
{
    *st = stream_new(!(flags & cudaStreamNonBlocking));
    (*st)->of_library = double_in_library();
    if ((*st)->of_library)
        tally_add(&double_tallies()->streams, 0);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
    return CALL(0, create(pStream, flags));
}

/* Its work still runs. */
static cudaError_t destroy(struct CUstream_st *queue)
{
    queue->is_destroyed = true;
    if (queue->of_library)
        tally_remove(&double_tallies()->streams, 0);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    return CALL(CALL_RELEASES, destroy(stream_find(stream)));
}

static cudaError_t query(struct CUstream_st *queue)
{
    scheduler_approach(stream_end(queue));
    return queue->first ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    return CALL(CALL_UNSAFE, query(stream_find(stream)));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    return CALL(CALL_UNSAFE, scheduler_finish(stream_end(stream_find(stream))));
}

cudaError_t cudaDeviceSynchronize(void)
{
    return CALL(CALL_UNSAFE, scheduler_finish_device(double_current_device()));
}

/* A host function has a thread of its own, so that it holds up only its stream. */
struct host_call {
    struct work base;
    cudaHostFn_t function;
    void *arg;
    pthread_t thread;
    bool has_started;
    atomic_bool has_returned;
};

static void *run_host_call(void *arg)
{
    struct host_call *call = arg;
    call->function(call->arg);
    call->has_returned = true;
    return NULL;
}

static enum step_result step_host_call(struct work *work)
{
    struct host_call *call = (struct host_call *)work;
    if (!call->has_started && pthread_create(&call->thread, NULL, run_host_call, call) != 0)
        abort();
    call->has_started = true;
    return call->has_returned ? STEP_DONE : STEP_BLOCKED;
}

static void release_host_call(struct work *work)
{
    struct host_call *call = (struct host_call *)work;
    if (call->has_started)
        pthread_join(call->thread, NULL);
}

static cudaError_t launch(cudaStream_t handle, cudaHostFn_t function, void *arg)
{
    struct host_call *call = double_alloc(sizeof *call);
    call->base = (struct work){.step = step_host_call, .release = release_host_call};
    call->function = function;
    call->arg = arg;
    return double_enqueue(handle, &call->base);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void *userData)
{
    return CALL(0, launch(stream, fn, userData));
}
