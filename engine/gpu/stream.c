#include "engine/gpu/stream.h"

#include <unistd.h>

enum {
    LONGEST_POLL_US = 1000,
    CLOSING_WAIT_MS = 1000
};

int device_stream_open(struct device_stream *way, const struct device_context *origin,
                       size_t event_count, int64_t timeout_ms)
{
    /* Since the pieces were added, the device may have changed or a capture begun. */
    int device;
    TRY(origin->cuda->current_device(&device));
    if (device != origin->device)
        return fail(CKPT_EINVAL,
                    "the pieces are on GPU %d, but the current device has changed to GPU %d",
                    origin->device, device);
    TRY(gpu_check_stream(origin->cuda, origin->stream));
    if (way->cuda && way->device == origin->device && !way->busy)
        return CKPT_OK;
    device_stream_close(way);
    *way = (struct device_stream){
        .cuda = origin->cuda, .device = origin->device, .timeout_ms = timeout_ms};
    struct failure result = {0};
    failure_keep(&result, way->cuda->stream_new(&way->stream));
    for (size_t i = 0; i < event_count && result.status == CKPT_OK; i++)
        failure_keep(&result, way->cuda->event_new(&way->events[i]));
    if (result.status != CKPT_OK)
        device_stream_close(way);
    return failure_raise(&result);
}

static void *dismantle(void *arg)
{
    struct device_stream *way = arg;
    way->cuda->adopt_thread(way->device);
    way->timeout_ms = (int64_t)min_u64((uint64_t)way->timeout_ms, CLOSING_WAIT_MS);
    if (device_stream_drain(way) == CKPT_OK) {
        device_stream_unpin(way);
        if (way->memory)
            way->cuda->device_free(way->memory);
    }
    for (size_t i = 0; i < COUNT_OF(way->events) && way->events[i]; i++)
        way->cuda->event_free(way->events[i]);
    if (way->stream)
        way->cuda->stream_free(way->stream);
    return NULL;
}

/* Any thread may close a handle. On a thread of its own this cannot change the caller's current
 * device, or make a context on the device that a thread starts with. */
void device_stream_close(struct device_stream *way)
{
    pthread_t thread;
    if (way->cuda && !way->abandoned && thread_start(&thread, dismantle, way) == CKPT_OK)
        pthread_join(thread, NULL);
    if (way->pinned)
        *way->pinned = (struct pages){0};
    *way = (struct device_stream){0};
}

int device_stream_pin(struct device_stream *way, struct pages *block)
{
    if (way->pinned)
        return CKPT_OK;
    int rc = way->cuda->pin(block->data, block->size);
    if (rc != CKPT_OK)
        return fail_within(rc, "%.0f MiB of buffers", (double)block->size / MIB);
    way->pinned = block;
    return CKPT_OK;
}

void device_stream_unpin(struct device_stream *way)
{
    if (way->pinned)
        way->cuda->unpin(way->pinned->data);
    way->pinned = NULL;
}

int device_stream_follow(struct device_stream *way, void *stream)
{
    TRY(way->cuda->event_record(way->events[DEVICE_STREAM_FOLLOWED], stream));
    return way->cuda->stream_wait(way->stream, way->events[DEVICE_STREAM_FOLLOWED]);
}

int device_stream_mark(struct device_stream *way, size_t event)
{
    return way->cuda->event_record(way->events[event], way->stream);
}

int device_stream_reached(bool *reached, struct device_stream *way, size_t event)
{
    return way->cuda->event_poll(reached, way->events[event]);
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
    struct device_stream *way;
    size_t event;
};

static int ask_event(bool *done, void *arg)
{
    const struct event_wait *mark = arg;
    return device_stream_reached(done, mark->way, mark->event);
}

int device_stream_await(struct device_stream *way, size_t event)
{
    return device_stream_poll(ask_event, &(struct event_wait){way, event}, clock_steady_ms(),
                              way->timeout_ms, "the GPU");
}

int device_stream_drain(struct device_stream *way)
{
    if (!way->busy)
        return CKPT_OK;
    TRY(device_stream_mark(way, DEVICE_STREAM_DRAINED));
    TRY(device_stream_await(way, DEVICE_STREAM_DRAINED));
    way->busy = false;
    return CKPT_OK;
}
