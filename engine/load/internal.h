/* The checkpoint and load handles, as a scatter, a resume and a watch see them too. */
#ifndef ENGINE_LOAD_INTERNAL_H
#define ENGINE_LOAD_INTERNAL_H

#include "engine/load/checkpoint.h"
#include "engine/load/load.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/pipeline/reader.h"
#include "engine/run/resolve.h"
#include "engine/store/heartbeat.h"

struct ckpt_checkpoint {
    atomic_uint references;
    ckpt_store *store;
    ckpt_run *run; /* whose chunk cache learns of what is loaded, or NULL */
    ckpt_list *list;
    struct list_item *item; /* the list's only item */
    struct manifest_reader manifest;
    struct heartbeat lease; /* on the rank that leads */
    /* If the run gathers, the ranks that can read it. With a mirror they may be more than can
     * write. */
    struct writer_set readers;
    bool is_unreachable;
};

/* Collective. Opens on every rank the checkpoint that the leader chose, and frees the resolution.
 * `status` is each rank's so far. If the leader chose nothing, it gives NULL. */
int checkpoint_open_together(ckpt_checkpoint **out, ckpt_run *run, struct resolution *resolution,
                             int status);

/* A region of a stored entry, which is not empty, and the memory that wants it. */
struct target {
    const struct root_entry *stored;
    struct region region;
    struct view view;
};

struct ckpt_load {
    ckpt_checkpoint *checkpoint;
    struct arena arena;
    VEC(struct target) targets;
    struct failure refused;
    struct device_context device_context;
    struct to_device *to_device;
    struct fetch_list wanted;
    struct meter *meter;
    pthread_mutex_t lock; /* guards the rest while the reader runs */
    VEC(struct location) damaged;
    struct fetch_list lost; /* damaged here, and to be read from the mirror */
};

/* Fills the targets on this thread. */
int load_fill(ckpt_load *load, struct meter *meter);

#endif
