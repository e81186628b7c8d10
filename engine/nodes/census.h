/* A census: each node reports what its disk has of the run, rank 0 works out which checkpoints the
 * disks make whole between them, and every rank's history takes that on. Shares are matched by
 * their checkpoint's id, and never by its step. A census writes to no disk. */
#ifndef ENGINE_NODES_CENSUS_H
#define ENGINE_NODES_CENSUS_H

#include "engine/nodes/history.h"
#include "engine/nodes/nodes.h"

/* The save whose outcome a census is to decide, once every node holds its share. */
struct census_save {
    const struct description *description;
    bool repeats; /* on this node, and afterwards on rank 0, on all */

    /* Afterwards, on rank 0. */
    bool is_whole, is_balanced;
    uint64_t new_bytes, reach;
    struct nan_note nans;
    struct metric_set metrics; /* with those that it was given meanwhile */

    /* Called on rank 0 once its history has the rest, to commit the save there. */
    int (*decide)(void *arg, struct census_save *save);
    void *arg;
};

/* Collective. `status` is each rank's so far, and `save` may be NULL. A failure of `decide` is its
 * result. */
int census_take(struct nodes *nodes, int status, struct census_save *save);

/* Collective. Whether a checkpoint has been scored or tagged on some disk since the last. */
int census_is_due(bool *is_due, struct nodes *nodes);

/* Collective. A census for a job that is about to choose a checkpoint: it first brings each disk's
 * log up to what that disk has, and looks for the shares that drains have left in the mirror. */
int census_take_afresh(struct nodes *nodes);

#endif
