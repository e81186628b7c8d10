/* The feeder copies a save's device pieces into the staging ring, which it keeps pinned.
 *
 * It has a thread of its own, because queueing a copy can block: on room in the ring, or on the
 * driver's queue. The caller waits at most until the copies are queued, and its stream does the
 * rest of the waiting. */
#ifndef ENGINE_PIPELINE_FROM_DEVICE_H
#define ENGINE_PIPELINE_FROM_DEVICE_H

#include "engine/gpu/stream.h"
#include "engine/pipeline/stage.h"

/* How far the copies have got. */
enum feed_mark {
    FEED_STARTED,
    FEED_PROMPT_QUEUED, /* those of the pieces that are not deferred */
    FEED_ALL_QUEUED,
    FEED_IDLE
};

/* One for each run. */
struct feeder {
    struct lane way;
    struct stage *ring; /* from the start until it is joined */
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum feed_mark reached;
};

void feeder_init(struct feeder *feed);
void feeder_free(struct feeder *feed);

/* Unpins the ring, so that it can be freed. */
void feeder_close(struct feeder *feed);

/* Gives the stage its memory. It is for every staged save, since an earlier one may have pinned
 * that. If the plan has device pieces, their copy is ordered after what their stream has now. */
int feeder_prepare(struct feeder *feed, struct stage *ring, int64_t timeout_ms);

/* These do nothing for a plan without device pieces. A failure goes to the stage. */
void feeder_start(struct feeder *feed, struct stage *ring);
void feeder_join(struct feeder *feed);

/* Makes `stream` wait for the copies up to one of the two queued marks. */
int feeder_fence(struct feeder *feed, enum feed_mark mark, void *stream);

#endif
