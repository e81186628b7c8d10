/* Staging: copying a save's bytes out of the caller's memory, which is the one copy that training
 * waits for.
 *
 * The caller's thread and its helpers copy host batches into a ring, in order, and from_device.c or
 * a gather copies the others; encoders take them out, in order. A ring as large as the state never
 * fills, and a smaller one holds the caller until it has room. */
#ifndef ENGINE_PIPELINE_STAGE_H
#define ENGINE_PIPELINE_STAGE_H

#include "engine/pipeline/dedup.h"
#include "engine/pipeline/plan.h"

struct stage {
    struct plan *plan;
    struct dedup *dedup;
    struct workspace *workspace;
    size_t capacity;
    /* A window after the ring, or 0. Through it pass the device chunks that are only compared, so
     * that a rank pins little more than its share of what many ranks hold. */
    size_t window_bytes;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct slot *slots; /* one for each batch */
    size_t oldest;      /* the first batch that has not been released */
    bool encoding;      /* encoders may start */
    bool stopped;
    bool on_hold; /* what is captured may yet turn out to be wrong */
    struct failure capture_failure;
};

/* Lays out a ring and a window of at most `limit` bytes, which from_device_prepare then provides.
 * Call stage_free afterwards, even if this fails. */
int stage_init(struct stage *stage, struct plan *plan, struct dedup *dedup,
               struct workspace *workspace, size_t limit);
void stage_free(struct stage *stage);

/* Returns when the caller's host memory is no longer needed. A failure reaches the encoders too. */
int stage_capture(struct stage *stage, bool holds_training);

/* For whatever else fills batches. There is never room once the stage has stopped. */
bool stage_has_room(struct stage *stage, size_t index);
bool stage_await_room(struct stage *stage, size_t index);
/* Where the bytes of one of the batch's chunks must be put. The encoders will look for them
 * there. */
uint8_t *stage_place(const struct stage *stage, size_t index, struct planned_chunk *planned);
uint8_t *stage_place_in_window(const struct stage *stage, uint64_t position,
                               struct planned_chunk *planned);
void stage_fill(struct stage *stage, size_t index);

/* Stops the stage with this thread's failure, if `status` is one. */
void stage_fail(struct stage *stage, int status);

/* A stage that is held from the start encodes at once, but stage_await_approval does not return
 * until it is approved or stopped. */
void stage_hold(struct stage *stage);
void stage_approve(struct stage *stage);
int stage_await_approval(struct stage *stage);

/* For encoders: waits until a batch is captured, and later frees its room. */
int stage_await(struct stage *stage, size_t index);
void stage_release(struct stage *stage, size_t index);

/* Ends the capture early, because nothing will take its batches. */
void stage_stop(struct stage *stage);

#endif
