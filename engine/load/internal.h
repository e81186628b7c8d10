/* The checkpoint and load handles, as a scatter, a resume and a watch see them too. */
#ifndef ENGINE_LOAD_INTERNAL_H
#define ENGINE_LOAD_INTERNAL_H

#include "engine/load/checkpoint.h"
#include "engine/load/load.h"
#include "engine/nodes/spread.h"
#include "engine/pipeline/chains.h"
#include "engine/pipeline/manifest_reader.h"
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
    /* If it has places, `store` is this rank's disk, and `manifest` has the joined root and the
     * parts that are not on that disk. */
    struct spread spread;
    struct heartbeat mirror_lease;
    bool is_resumed; /* so its loads read the store, whatever their destinations hold */
    _Atomic(struct spool *) spool; /* of what has been prefetched, or NULL */
    _Atomic uint64_t read_bytes;
};

static inline bool checkpoint_is_spread(const ckpt_checkpoint *checkpoint)
{
    return checkpoint->spread.places != NULL;
}

/* What its store lists of it: for one that is spread, this disk's share, or NULL. */
static inline const struct list_item *checkpoint_stored_item(const ckpt_checkpoint *checkpoint)
{
    return checkpoint_is_spread(checkpoint) ? checkpoint->spread.own->checkpoints.items
                                            : checkpoint->item;
}

/* Whether the ranks of its run pass its bytes to each other when they load it together. */
bool checkpoint_is_relayed(const ckpt_checkpoint *checkpoint);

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

/* A target, and one stored piece that has bytes for it. */
struct piece_pair {
    const struct target *target;
    const struct stored_piece *from;
    uint32_t part;
};

struct ckpt_load {
    ckpt_checkpoint *checkpoint;
    struct arena arena;
    VEC(struct target) targets;
    struct failure refused;
    bool judges;     /* what its destinations hold: see held.h */
    bool prefetches; /* and so writes nothing to them */
    struct device_context device_context;
    struct to_device *to_device;
    struct fetch_list wanted;
    struct fetch_list elsewhere; /* of a spread checkpoint, those that this rank's disk lacks */
    struct meter *meter;
    pthread_mutex_t lock; /* guards the rest while the reader runs */
    VEC(struct location) damaged;
    struct fetch_list lost; /* damaged here, and to be read from the mirror */
};

int load_and_wait(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count,
                  bool prefetches);

/* Fills the targets on this thread. */
int load_fill(ckpt_load *load, struct meter *meter);

/* Its steps, between which a relay comes. They need the load's meter set. */

/* Marks the parts that it needs, in an array that lives in the load. */
int load_mark_parts(bool **out, ckpt_load *load);

/* Reads those that lie on this rank's own disk, and unmarks them. */
int load_read_own_parts(ckpt_load *load, bool *needed);
int load_read_other_parts(ckpt_load *load, const bool *needed);

/* Lists the chunks, once the parts are there. */
int load_plan(ckpt_load *load);
int load_deliver(ckpt_load *load, const struct fetch *fetch, const uint8_t *raw);

/* For a bad chunk on another rank's disk: the mirror may have a good one. */
int load_note_lost(ckpt_load *load, const struct fetch *fetch, struct pack_id pack);

/* For reading its chunks from its own store. */
struct read_request load_request(ckpt_load *load);

/* Reads the chunks that are still listed, unless `status` is a failure, and ends the load. */
int load_finish(ckpt_load *load, int status);

/* Puts a chunk that has been loaded in the chunk cache of the checkpoint's run. */
void load_remember(const ckpt_checkpoint *checkpoint, struct uid source, const struct fetch *fetch);

#endif
