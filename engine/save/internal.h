/* One save, from the first call to the commit.
 *
 *   The caller's thread                              The save's thread
 *   save.c     ckpt_save_begin, ckpt_save_add
 *              ckpt_save_submit: waits for the last
 *                save, agrees with the other ranks
 *   capture.c  capture_lay_out
 *              capture_run: starts the thread -----> write.c   save_write: begin record
 *                copies the data into the ring ....>             packs, part
 *                returns to training                             root, commit record
 *
 * An import or an attachment has no second thread: save_run_inline calls save_write itself. */
#ifndef ENGINE_SAVE_INTERNAL_H
#define ENGINE_SAVE_INTERNAL_H

#include "engine/gather/gather.h"
#include "engine/run/run.h"
#include "engine/save/save.h"
#include "engine/store/transaction.h"

/* Where the save's bytes are to come from.
 *
 *   ckpt_save_begin --> DESCRIBING --capture_lay_out--> IN_PLACE or STAGED
 *                           |
 *                           +--------save_refuse------> REFUSED
 *
 * DESCRIBING  It takes pieces, and has read none of the tensors' bytes.
 * IN_PLACE    It has no ring. The encoders read the caller's memory while the caller waits, or this
 *             rank cannot see the store and only sends its pieces to a gather.
 * STAGED      It has a ring, which the capture fills and the encoders drain.
 * REFUSED     Its options, a piece, the run or the layout failed, as `refusal` says. It stores no
 *             data, but is still submitted, since the other ranks must hear of the failure.
 *
 * None of these moves makes anything durable. The caller's thread makes them all before the save's
 * thread starts, so both read the state without a lock. What is durable from then on is told by the
 * state of the transaction, which engine/store/transaction.h draws. */
enum save_state {
    SAVE_DESCRIBING,
    SAVE_IN_PLACE,
    SAVE_STAGED,
    SAVE_REFUSED
};

struct ckpt_save {
    atomic_uint references; /* the capture and the writing each hold one */

    /* Constant once the save's thread has started. */
    enum save_state state;
    struct failure refusal; /* if REFUSED */
    ckpt_run *run;
    uint32_t flags;
    int64_t submitted_us;

    /* Both threads use these. The ring hands each batch of the plan from one to the other. */
    struct plan plan;
    struct dedup dedup;
    struct stage stage; /* if STAGED */

    struct gather gather;           /* the caller's thread's */
    struct transaction transaction; /* the save's thread's, once that has started */
};

/* Raises the refusal, if there is one. */
static inline int save_check(const ckpt_save *save)
{
    return save->state == SAVE_REFUSED ? failure_raise(&save->refusal) : CKPT_OK;
}

static inline struct stage *save_ring(ckpt_save *save)
{
    return save->state == SAVE_STAGED ? &save->stage : NULL;
}

/* Drops one reference to a ckpt_save. */
void save_release(void *arg);

/* Writes this rank's share, and returns the outcome of the whole save. */
int save_write(ckpt_save *save, ckpt_op *op);

/* For the save's own thread: ends the capture, and waits for the device to leave the ring alone. */
void capture_stop(ckpt_save *save);

#endif
