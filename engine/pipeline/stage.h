/* Staging: the one copy that training waits for.
 *
 * The caller's thread and its helpers copy host batches into a ring, in order, and the feeder or a
 * gather the others; encoders take them out, in order. A ring as large as the state never fills,
 * and a smaller one holds the caller until it has room. */
#ifndef ENGINE_PIPELINE_STAGE_H
#define ENGINE_PIPELINE_STAGE_H

#include "engine/pipeline/dedup.h"
#include "engine/pipeline/plan.h"

typedef struct stage {
    plan *work;
    dedup *finder;
    workspace *space;
    size_t capacity;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct slot *slots; /* one for each batch */
    size_t oldest;      /* the first batch that has not been released */
    bool encoding;      /* encoders may start */
    bool stopped;
    bool on_hold; /* what is captured may yet turn out to be wrong */
    failure capture_failure;
} stage;

/* Lays out a ring of at most `limit` bytes, which feeder_prepare then provides. Call stage_free
 * afterwards, even if this fails. */
int stage_init(stage *ring, plan *work, dedup *finder, workspace *space, size_t limit);
void stage_free(stage *ring);

/* Returns when the caller's host memory is no longer needed. A failure reaches the encoders too. */
int stage_capture(stage *ring);

/* For whatever else fills batches. There is never room once the stage has stopped. */
bool stage_has_room(stage *ring, size_t index);
bool stage_await_room(stage *ring, size_t index);
/* Where the bytes of one of the batch's cuts must be put. The encoders will look for them there. */
uint8_t *stage_place(const stage *ring, size_t index, cut *each);
void stage_fill(stage *ring, size_t index);

/* Stops the stage with this thread's failure, if `status` is one. */
void stage_fail(stage *ring, int status);

/* A stage that is held from the start encodes at once, but stage_await_approval does not return
 * until it is approved or stopped. */
void stage_hold(stage *ring);
void stage_approve(stage *ring);
int stage_await_approval(stage *ring);

/* For encoders: waits until a batch is captured, and later frees its room. */
int stage_await(stage *ring, size_t index);
void stage_release(stage *ring, size_t index);

/* Ends the capture early, because nothing will take its batches. */
void stage_stop(stage *ring);

#endif
