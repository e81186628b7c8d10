/* Copying a save's device pieces from the GPU into the staging ring, which is kept pinned.
 *
 * This has a thread of its own, because queueing a copy can block: on room in the ring, or on the
 * driver's queue. The caller waits at most until the copies are queued, and its stream does the
 * rest of the waiting. */
#ifndef ENGINE_PIPELINE_FROM_DEVICE_H
#define ENGINE_PIPELINE_FROM_DEVICE_H

#include "engine/gpu/stream.h"
#include "engine/pipeline/stage.h"

/* How far the copies have got. */
enum copy_progress {
    COPIES_STARTED,
    COPIES_PROMPT_QUEUED, /* those of the pieces that are not deferred */
    COPIES_ALL_QUEUED,
    COPIES_IDLE
};

/* One for each run. */
struct from_device {
    struct device_stream stream;
    struct stage *stage; /* from the start until it is joined */
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum copy_progress reached;
};

void from_device_init(struct from_device *from_device);
void from_device_free(struct from_device *from_device);

/* Unpins the ring, so that it can be freed. */
void from_device_close(struct from_device *from_device);

/* Gives the stage its memory. It is for every staged save, since an earlier one may have pinned
 * that. If the plan has device pieces, their copy is ordered after what their stream has now. */
int from_device_prepare(struct from_device *from_device, struct stage *stage, int64_t timeout_ms);

/* These do nothing for a plan without device pieces. A failure goes to the stage. */
void from_device_start(struct from_device *from_device, struct stage *stage);
void from_device_join(struct from_device *from_device);

/* Makes `stream` wait for the copies up to COPIES_PROMPT_QUEUED or COPIES_ALL_QUEUED. */
int from_device_fence(struct from_device *from_device, enum copy_progress progress, void *stream);

#endif
