/* Bringing one store up to date with another, a run at a time. A sync and a mirror both do this. */
#ifndef ENGINE_SYNC_SYNC_H
#define ENGINE_SYNC_SYNC_H

#include "engine/sync/copy.h"

struct syncer {
    struct copier copier;
    struct meter *meter;
    ckpt_table *report;     /* takes the rows of ckpt_store_sync, or is NULL */
    const struct uid *only; /* the one checkpoint of the run to deal with, or NULL for all */
    const char *as;         /* the run's name in the destination, or NULL for its own */
    /* A mirror goes newest first, and applies its policy with each copy. A sync removes nothing,
     * looks for what the destination has lost, and brings back a removed checkpoint if that is
     * `only`. */
    bool is_mirror;

    /* Either may be NULL. `wants` is asked just before each checkpoint would be copied, and
     * `tried` is called after that copy, whatever became of it. */
    bool (*wants)(void *arg, const struct list_item *item);
    int (*tried)(void *arg);
    void *arg;

    /* Checkpoints that were passed over as damaged. */
    size_t damaged;
    struct failure first_damage;
};

int sync_run(struct syncer *syncer, const char *run);

#endif
