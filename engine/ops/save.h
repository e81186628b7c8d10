/* A save: described in save.c, captured in capture.c, then written and committed in commit.c. */
#ifndef ENGINE_OPS_SAVE_H
#define ENGINE_OPS_SAVE_H

#include "engine/ops/gather.h"
#include "engine/ops/transaction.h"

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

/* For ranks that are apart. A `job` text that was used before would give new saves the names of
 * old ones, and overwrite their objects. */
int save_check_job_is_new(const ckpt_run *run);

/* Drops one reference to a ckpt_save. */
void save_release(void *arg);

/* Writes this rank's share, and returns the outcome of the whole save. */
int save_commit(ckpt_save *save, ckpt_op *op);

#endif
