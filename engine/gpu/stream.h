/* A lane: the library's own stream on one device, with the events and the memory that its copies
 * use.
 *
 * Waits poll, so a device that hangs gives a timeout. Memory that a copy may still reach is never
 * reused or freed: if the lane cannot be seen to be idle when it closes, that memory is let go. */
#ifndef ENGINE_GPU_STREAM_H
#define ENGINE_GPU_STREAM_H

#include "base/system.h"
#include "engine/gpu/gpu.h"

/* Events are numbered. The first two are the lane's own. */
enum {
    LANE_FOLLOWED,
    LANE_DRAINED,
    LANE_FIRST_EVENT,
    LANE_MOST_EVENTS = 40
};

/* Zero is closed. */
struct lane {
    const struct cuda_calls *cuda;
    int device;
    int64_t timeout_ms;
    void *stream;
    void *events[LANE_MOST_EVENTS];
    struct pages *pinned; /* its owner's, who frees it after lane_unpin or lane_close */
    uint8_t *memory;      /* on the device */
    atomic_bool busy;     /* it has been given work since it was last drained */
    bool abandoned;       /* something else may still give it work, so it is never idle */
};

/* Makes the lane an idle one on the calling thread's current device, with events numbered below
 * `event_count`. One that is such already stays as it is. */
int lane_open(struct lane *way, const struct site *origin, size_t event_count, int64_t timeout_ms);
void lane_close(struct lane *way);

/* An idle lane's one block of pinned memory. */
int lane_pin(struct lane *way, struct pages *block);
void lane_unpin(struct lane *way);

/* The lane's later work comes after what `stream` has been given so far. */
int lane_follow(struct lane *way, void *stream);

int lane_mark(struct lane *way, size_t event);
int lane_reached(bool *reached, struct lane *way, size_t event);
int lane_await(struct lane *way, size_t event);

/* Waits for all the work so far. */
int lane_drain(struct lane *way);

/* Asks until `*done` is set. When the time is up it gives CKPT_ETIMEDOUT, and names `whom`. */
int lane_poll(int (*ask)(bool *done, void *arg), void *arg, int64_t started_ms, int64_t timeout_ms,
              const char *whom);

#endif
