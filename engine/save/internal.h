/* A save: described in save.c, captured in capture.c, then written and committed in commit.c. */
#ifndef ENGINE_SAVE_INTERNAL_H
#define ENGINE_SAVE_INTERNAL_H

#include "engine/gather/gather.h"
#include "engine/run/run.h"
#include "engine/save/save.h"
#include "engine/store/transaction.h"

struct ckpt_save {
    atomic_uint references; /* the capture and the writing each hold one */
    ckpt_run *run;
    uint32_t flags;
    int64_t submitted_us;
    failure refused; /* the first piece that could not be added */
    plan work;
    gather haul;
    transaction change;
    dedup finder;
    stage ring;
    bool staged;
};

/* Drops one reference to a ckpt_save. */
void save_release(void *arg);

/* Writes this rank's share, and returns the outcome of the whole save. */
int save_commit(ckpt_save *save, ckpt_op *op);

/* For the save's own thread: ends the capture, and waits for the device to leave the ring alone. */
void capture_stop(ckpt_save *save);

#endif
