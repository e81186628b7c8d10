/* Staging: the one copy that training waits for.
 *
 * The caller's thread and its helpers copy batches into a ring, in order; encoders take them out,
 * in order. A ring as large as the state never fills, and a smaller one holds the caller until it
 * has room. */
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
    failure capture_failure;
} stage;

/* Call stage_free afterwards, even if this fails. */
int stage_init(stage *ring, plan *work, dedup *finder, workspace *space);
void stage_free(stage *ring);

/* Returns when the caller's memory is no longer needed. A failure reaches the encoders too. */
int stage_capture(stage *ring);

/* For encoders: waits until a batch is captured, and later frees its room. */
int stage_await(stage *ring, size_t index);
void stage_release(stage *ring, size_t index);

/* Ends the capture early, because nothing will take its batches. */
void stage_stop(stage *ring);

#endif
