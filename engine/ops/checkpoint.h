/* The checkpoint handle: a ref resolved once, and the manifest that it led to. */
#ifndef ENGINE_OPS_CHECKPOINT_H
#define ENGINE_OPS_CHECKPOINT_H

#include "engine/ops/choice.h"
#include "engine/ops/heartbeat.h"
#include "engine/pipeline/contents.h"

struct ckpt_checkpoint {
    atomic_uint references;
    ckpt_store *store;
    ckpt_run *run; /* whose memo learns of what is loaded, or NULL */
    ckpt_list *list;
    listed *one; /* the list's only item */
    contents stored;
    heartbeat lease; /* on the rank that leads */
    /* If the run gathers, who can read it, which a mirror may make more than can write. */
    crew readers;
    bool out_of_sight;
};

int checkpoint_check(const ckpt_checkpoint *checkpoint);

/* Collective. Opens on every rank the checkpoint that the leader chose, and frees the choice.
 * `status` is each rank's so far. If the leader chose nothing, it gives NULL. */
int checkpoint_open_together(ckpt_checkpoint **out, ckpt_run *run, choice *chosen, int status);

/* Reads the marked parts, or with NULL all, and reports any damage. */
int checkpoint_read_parts(ckpt_checkpoint *checkpoint, const bool *wanted,
                          const cancel_flag *cancel);

#endif
