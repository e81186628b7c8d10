/* Events. A wait or a query means the record that is the event's latest at the time of the call. */
#include "tests/gpu/doubles/cuda/internal.h"

struct CUevent_st {
    struct CUevent_st *next;
    int device;
    bool of_library, is_destroyed;
    bool is_captured;
    bool was_seen_reached;
    struct point recorded;
};

static struct CUevent_st *all_events;

static struct CUevent_st *find(cudaEvent_t handle)
{
    for (struct CUevent_st *st = all_events; st; st = st->next)
        if (st == handle && !st->is_destroyed)
            return st;
    double_violation("the event was destroyed, or never made");
}

static cudaError_t create(cudaEvent_t *handle)
{
    struct CUevent_st *st = double_alloc(sizeof *st);
    *st =
        (struct CUevent_st){all_events, double_current_device(), .of_library = double_in_library()};
    if (st->of_library)
        tally_add(&double_tallies()->events, 0);
    *handle = all_events = st;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    (void)flags;
    return CALL(0, create(event));
}

static cudaError_t destroy(struct CUevent_st *mark)
{
    mark->is_destroyed = true;
    if (mark->of_library)
        tally_remove(&double_tallies()->events, 0);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    return CALL(CALL_RELEASES, destroy(find(event)));
}

static cudaError_t record(struct CUevent_st *mark, struct CUstream_st *queue)
{
    if (mark->device != queue->device)
        return cudaErrorInvalidResourceHandle;
    cudaError_t error = stream_wait(queue, (struct point){0});
    if (error)
        return error;
    mark->recorded = stream_end(queue);
    mark->is_captured = queue->capture != cudaStreamCaptureStatusNone;
    mark->was_seen_reached = false;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    return CALL(0, record(find(event), stream_find(stream)));
}

static cudaError_t wait_for(struct CUstream_st *queue, const struct CUevent_st *mark)
{
    if (mark->is_captured)
        double_violation("the wait draws a stream into the capture of a graph");
    if (queue->capture != cudaStreamCaptureStatusNone) {
        queue->capture = cudaStreamCaptureStatusInvalidated;
        return cudaErrorStreamCaptureIsolation;
    }
    if (double_in_library() && ++double_tallies()->waits == set.ignored_wait)
        return cudaSuccess;
    return stream_wait(queue, mark->recorded);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    return CALL(0, flags ? cudaErrorInvalidValue : wait_for(stream_find(stream), find(event)));
}

/* The answer is from before the query let any work run, so the first one is "not ready". */
static cudaError_t query(struct CUevent_st *mark)
{
    if (mark->is_captured)
        return cudaErrorCapturedEvent;
    if (set.hastens_events && double_in_library())
        return cudaSuccess;
    if (!point_reached(mark->recorded)) {
        scheduler_approach(mark->recorded);
        double_tallies()->stuck_polls += double_in_library() && waits_for_caller(mark->recorded);
        return cudaErrorNotReady;
    }
    if (!mark->was_seen_reached && double_fault_strikes())
        scheduler_kill();
    mark->was_seen_reached = true;
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    return CALL(CALL_UNSAFE | CALL_POLLS, query(find(event)));
}
