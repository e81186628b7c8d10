#include "engine/gpu/stream.h"

#include <unistd.h>

enum {
    LONGEST_POLL_US = 1000,
    CLOSING_WAIT_MS = 1000
};

int lane_open(struct lane *way, const struct site *origin, size_t event_count, int64_t timeout_ms)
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
    lane_close(way);
    *way = (struct lane){.cuda = origin->cuda, .device = origin->device, .timeout_ms = timeout_ms};
    struct failure result = {0};
    failure_keep(&result, way->cuda->stream_new(&way->stream));
    for (size_t i = 0; i < event_count && result.status == CKPT_OK; i++)
        failure_keep(&result, way->cuda->event_new(&way->events[i]));
    if (result.status != CKPT_OK)
        lane_close(way);
    return failure_raise(&result);
}

static void *dismantle(void *arg)
{
    struct lane *way = arg;
    way->cuda->adopt_thread(way->device);
    way->timeout_ms = (int64_t)min_u64((uint64_t)way->timeout_ms, CLOSING_WAIT_MS);
    if (lane_drain(way) == CKPT_OK) {
        lane_unpin(way);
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
void lane_close(struct lane *way)
{
    pthread_t thread;
    if (way->cuda && !way->abandoned && thread_start(&thread, dismantle, way) == CKPT_OK)
        pthread_join(thread, NULL);
    if (way->pinned)
        *way->pinned = (struct pages){0};
    *way = (struct lane){0};
}

int lane_pin(struct lane *way, struct pages *block)
{
    if (way->pinned)
        return CKPT_OK;
    int rc = way->cuda->pin(block->data, block->size);
    if (rc != CKPT_OK)
        return fail_within(rc, "%.0f MiB of buffers", (double)block->size / MIB);
    way->pinned = block;
    return CKPT_OK;
}

void lane_unpin(struct lane *way)
{
    if (way->pinned)
        way->cuda->unpin(way->pinned->data);
    way->pinned = NULL;
}

int lane_follow(struct lane *way, void *stream)
{
    TRY(way->cuda->event_record(way->events[LANE_FOLLOWED], stream));
    return way->cuda->stream_wait(way->stream, way->events[LANE_FOLLOWED]);
}

int lane_mark(struct lane *way, size_t event)
{
    return way->cuda->event_record(way->events[event], way->stream);
}

int lane_reached(bool *reached, struct lane *way, size_t event)
{
    return way->cuda->event_poll(reached, way->events[event]);
}

int lane_poll(int (*ask)(bool *done, void *arg), void *arg, int64_t started_ms, int64_t timeout_ms,
              const char *whom)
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

struct awaited {
    struct lane *way;
    size_t event;
};

static int ask_event(bool *done, void *arg)
{
    const struct awaited *mark = arg;
    return lane_reached(done, mark->way, mark->event);
}

int lane_await(struct lane *way, size_t event)
{
    return lane_poll(ask_event, &(struct awaited){way, event}, clock_steady_ms(), way->timeout_ms,
                     "the GPU");
}

int lane_drain(struct lane *way)
{
    if (!way->busy)
        return CKPT_OK;
    TRY(lane_mark(way, LANE_DRAINED));
    TRY(lane_await(way, LANE_DRAINED));
    way->busy = false;
    return CKPT_OK;
}
