/* A device stream: the library's own CUDA stream on one device, with the events and the memory that
 * its copies use.
 *
 * Waits poll, so a device that hangs gives a timeout. Memory that a copy may still reach is never
 * reused or freed: if the stream cannot be seen to be idle when it closes, that memory is
 * leaked. */
#ifndef ENGINE_GPU_STREAM_H
#define ENGINE_GPU_STREAM_H

#include "base/system.h"
#include "engine/gpu/gpu.h"

/* Events are numbered. The first two are the stream's own. */
enum {
    DEVICE_STREAM_FOLLOWED,
    DEVICE_STREAM_DRAINED,
    DEVICE_STREAM_FIRST_EVENT,
    DEVICE_STREAM_MOST_EVENTS = 40
};

/* Zero is closed. */
struct device_stream {
    const struct cuda_calls *cuda;
    int device;
    int64_t timeout_ms;
    void *stream;
    void *events[DEVICE_STREAM_MOST_EVENTS];
    /* Its owner's, who frees it after device_stream_unpin or device_stream_close. */
    struct pages *host;
    bool is_pageable; /* CUDA has refused to pin it */
    uint8_t *memory;  /* on the device */
    atomic_bool busy; /* it has been given work since it was last drained */
    bool abandoned;   /* something else may still give it work, so it is never idle */
};

/* Makes the stream an idle one on the calling thread's current device, with events numbered below
 * `event_count`. One that is such already stays as it is. */
int device_stream_open(struct device_stream *stream, const struct device_context *device_context,
                       size_t event_count, int64_t timeout_ms);
void device_stream_close(struct device_stream *stream);

/* An idle stream's one block of host memory. If CUDA refuses to pin it, copies still work, but
 * each holds the thread that queues it. */
void device_stream_pin(struct device_stream *stream, struct pages *block);
void device_stream_unpin(struct device_stream *stream);

/* The device stream's later work comes after what `stream` has been given so far. A copy that holds
 * its thread has no timeout, so with pageable memory this waits for that work. */
int device_stream_follow(struct device_stream *device_stream, void *stream);

int device_stream_mark(struct device_stream *stream, size_t event);
int device_stream_reached(bool *reached, struct device_stream *stream, size_t event);
int device_stream_await(struct device_stream *stream, size_t event);

/* Waits for all the work so far. */
int device_stream_drain(struct device_stream *stream);

/* Asks until `*done` is set. When the time is up it gives CKPT_ETIMEDOUT, and names `whom`. */
int device_stream_poll(int (*ask)(bool *done, void *arg), void *arg, int64_t started_ms,
                       int64_t timeout_ms, const char *whom);

#endif
