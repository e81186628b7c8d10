/* The capture of graphs, as far as it forbids other calls. No graph is ever launched. */
#include "tests/gpu/doubles/cuda/internal.h"

#include <stdlib.h>

static _Thread_local enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static bool forbids_this_thread(const struct CUstream_st *queue)
{
    if (queue->capture == cudaStreamCaptureStatusNone ||
        thread_mode == cudaStreamCaptureModeRelaxed)
        return false;
    if (pthread_equal(queue->capturer, pthread_self()))
        return queue->capture_mode != cudaStreamCaptureModeRelaxed;
    return queue->capture_mode == cudaStreamCaptureModeGlobal &&
           thread_mode == cudaStreamCaptureModeGlobal;
}

cudaError_t capture_check_unsafe(void)
{
    cudaError_t error = cudaSuccess;
    for (struct CUstream_st *st = all_streams; st; st = st->next)
        if (forbids_this_thread(st)) {
            st->capture = cudaStreamCaptureStatusInvalidated;
            error = cudaErrorStreamCaptureUnsupported;
        }
    return error;
}

/* The capturing stream that work on this one would have to wait for, or NULL. */
static struct CUstream_st *implied_capture(const struct CUstream_st *queue)
{
    for (struct CUstream_st *st = all_streams; st && stream_is_legacy(queue); st = st->next)
        if (st->device == queue->device && st->is_blocking &&
            st->capture != cudaStreamCaptureStatusNone)
            return st;
    return NULL;
}

cudaError_t capture_check_legacy(const struct CUstream_st *queue)
{
    struct CUstream_st *capturing = implied_capture(queue);
    if (!capturing)
        return cudaSuccess;
    capturing->capture = cudaStreamCaptureStatusInvalidated;
    return cudaErrorStreamCaptureImplicit;
}

static cudaError_t exchange_mode(enum cudaStreamCaptureMode *mode)
{
    enum cudaStreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    return CALL(CALL_NO_CONTEXT, exchange_mode(mode));
}

static cudaError_t describe(const struct CUstream_st *queue, enum cudaStreamCaptureStatus *status)
{
    *status = queue->capture;
    return implied_capture(queue) ? cudaErrorStreamCaptureImplicit : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *pCaptureStatus)
{
    return CALL(0, describe(stream_find(stream), pCaptureStatus));
}

static cudaError_t begin(struct CUstream_st *queue, enum cudaStreamCaptureMode mode)
{
    if (stream_is_legacy(queue))
        return cudaErrorStreamCaptureUnsupported;
    if (queue->capture != cudaStreamCaptureStatusNone)
        return cudaErrorIllegalState;
    queue->capture = cudaStreamCaptureStatusActive;
    queue->capture_mode = mode;
    queue->capturer = pthread_self();
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    return CALL(0, begin(stream_find(stream), mode));
}

static cudaError_t end(struct CUstream_st *queue, cudaGraph_t *graph)
{
    enum cudaStreamCaptureStatus was = queue->capture;
    queue->capture = cudaStreamCaptureStatusNone;
    *graph = was == cudaStreamCaptureStatusActive ? double_alloc(1) : NULL;
    if (was == cudaStreamCaptureStatusNone)
        return cudaErrorIllegalState;
    return *graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph)
{
    return CALL(0, end(stream_find(stream), pGraph));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    free(graph);
    return cudaSuccess;
}
