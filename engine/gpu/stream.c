/* Opening, waiting for and closing a device stream. */
#include "engine/gpu/stream.h"

#include <unistd.h>

enum {
    LONGEST_POLL_US = 1000,
    CLOSING_WAIT_MS = 1000
};

int device_stream_open(struct device_stream *stream, const struct device_context *device_context,
                       size_t event_count, int64_t timeout_ms)
{
    /* Since the pieces were added, the device may have changed or a capture begun. */
    int device;
    TRY(device_context->cuda->current_device(&device));
    if (device != device_context->device)
        return fail(CKPT_EINVAL,
                    "the pieces are on GPU %d, but the current device has changed to GPU %d",
                    device_context->device, device);
    TRY(gpu_check_stream(device_context->cuda, device_context->stream));
    if (stream->cuda && stream->device == device_context->device && !stream->busy)
        return CKPT_OK;
    device_stream_close(stream);
    *stream = (struct device_stream){
        .cuda = device_context->cuda, .device = device_context->device, .timeout_ms = timeout_ms};
    struct failure result = {0};
    failure_keep(&result, stream->cuda->stream_new(&stream->stream));
    for (size_t i = 0; i < event_count && result.status == CKPT_OK; i++)
        failure_keep(&result, stream->cuda->event_new(&stream->events[i]));
    if (result.status != CKPT_OK)
        device_stream_close(stream);
    return failure_raise(&result);
}

static void *free_resources(void *arg)
{
    struct device_stream *stream = arg;
    stream->cuda->adopt_thread(stream->device);
    stream->timeout_ms = (int64_t)min_u64((uint64_t)stream->timeout_ms, CLOSING_WAIT_MS);
    if (device_stream_drain(stream) == CKPT_OK) {
        device_stream_unpin(stream);
        if (stream->memory)
            stream->cuda->device_free(stream->memory);
    }
    for (size_t i = 0; i < COUNT_OF(stream->events) && stream->events[i]; i++)
        stream->cuda->event_free(stream->events[i]);
    if (stream->stream)
        stream->cuda->stream_free(stream->stream);
    return NULL;
}

/* Any thread may close a handle. On a thread of its own this cannot change the caller's current
 * device, or make a context on the device that a thread starts with. */
void device_stream_close(struct device_stream *stream)
{
    pthread_t thread;
    if (stream->cuda && !stream->abandoned &&
        thread_start(&thread, free_resources, stream) == CKPT_OK)
        pthread_join(thread, NULL);
    if (stream->host)
        *stream->host = (struct pages){0};
    *stream = (struct device_stream){0};
}

void device_stream_pin(struct device_stream *stream, struct pages *block)
{
    if (!stream->host)
        stream->is_pageable = stream->cuda->pin(block->data, block->size) != CKPT_OK;
    stream->host = block;
}

void device_stream_unpin(struct device_stream *stream)
{
    if (stream->host && !stream->is_pageable)
        stream->cuda->unpin(stream->host->data);
    stream->host = NULL;
    stream->is_pageable = false;
}

int device_stream_follow(struct device_stream *device_stream, void *stream)
{
    TRY(device_stream->cuda->event_record(device_stream->events[DEVICE_STREAM_FOLLOWED], stream));
    TRY(device_stream->cuda->stream_wait(device_stream->stream,
                                         device_stream->events[DEVICE_STREAM_FOLLOWED]));
    return device_stream->is_pageable ? device_stream_await(device_stream, DEVICE_STREAM_FOLLOWED)
                                      : CKPT_OK;
}

int device_stream_mark(struct device_stream *stream, size_t event)
{
    return stream->cuda->event_record(stream->events[event], stream->stream);
}

int device_stream_reached(bool *reached, struct device_stream *stream, size_t event)
{
    return stream->cuda->event_poll(reached, stream->events[event]);
}

int device_stream_poll(int (*ask)(bool *done, void *arg), void *arg, int64_t started_ms,
                       int64_t timeout_ms, const char *whom)
{
    for (int64_t first_us = clock_steady_us();;) {
        int64_t now_us = clock_steady_us();
        bool done = false;
        TRY(ask(&done, arg));
        if (done)
            return CKPT_OK;
        if (now_us / 1000 - started_ms >= timeout_ms)
            return fail(CKPT_ETIMEDOUT, "%s did not answer within %.1f s", whom,
                        (double)timeout_ms / 1e3);
        usleep((useconds_t)min_u64((uint64_t)(now_us - first_us) / 16, LONGEST_POLL_US));
    }
}

struct event_wait {
    struct device_stream *stream;
    size_t event;
};

static int ask_event(bool *done, void *arg)
{
    const struct event_wait *wait = arg;
    return device_stream_reached(done, wait->stream, wait->event);
}

int device_stream_await(struct device_stream *stream, size_t event)
{
    return device_stream_poll(ask_event, &(struct event_wait){stream, event}, clock_steady_ms(),
                              stream->timeout_ms, "the GPU");
}

int device_stream_drain(struct device_stream *stream)
{
    if (!stream->busy)
        return CKPT_OK;
    TRY(device_stream_mark(stream, DEVICE_STREAM_DRAINED));
    TRY(device_stream_await(stream, DEVICE_STREAM_DRAINED));
    stream->busy = false;
    return CKPT_OK;
}
