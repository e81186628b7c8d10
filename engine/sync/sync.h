/* Bringing one store up to date with another, a run at a time. A sync and a mirror both do this. */
#ifndef ENGINE_SYNC_SYNC_H
#define ENGINE_SYNC_SYNC_H

#include "engine/sync/copy.h"

struct syncer {
    struct copier copier;
    ckpt_store *history; /* whose log lists the checkpoints, if that is not the source's own */
    struct meter *meter;
    ckpt_table *report;     /* takes the rows of ckpt_store_sync, or is NULL */
    const struct uid *only; /* the one checkpoint of the run to deal with, or NULL for all */
    const char *as;         /* the run's name in the destination, or NULL for its own */
    /* A mirror goes newest first, and applies its policy with each copy. A sync removes nothing,
     * looks for what the destination has lost, and brings back a removed checkpoint if that is
     * `only`. */
    bool is_mirror;
    bool attachments_only; /* for one node's disk, whose checkpoints the job sends together */

    /* Each may be NULL. `shuns` names what is to be left out altogether. `wants` is asked just
     * before each checkpoint would be copied, `copy` stands in for copy_checkpoint, and `tried` is
     * called after that copy, whatever became of it. */
    bool (*shuns)(void *arg, const struct list_item *item);
    bool (*wants)(void *arg, const struct list_item *item);
    int (*copy)(void *arg, bool *copied, const struct list_item *item, struct copy_options options);
    int (*tried)(void *arg);
    void *arg;

    /* Checkpoints that were passed over as damaged. */
    size_t damaged;
    struct failure first_damage;
};

int sync_run(struct syncer *syncer, const char *run);

/* Only the metrics and tags of what both stores have, whatever `only` says. */
int sync_labels(struct syncer *syncer, const char *run);

/* Copies one that no list has yet, such as a held share, with its bases. */
int sync_item(struct syncer *syncer, const struct list_item *item);

int sync_new_report(ckpt_table **report, ckpt_op *op);

/* Adds a row to the report, if there is one. */
void sync_report(const struct syncer *syncer, const char *action, const struct list_item *item,
                 uint64_t sent);

#endif
