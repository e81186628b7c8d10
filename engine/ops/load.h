/* The load handle, as a scatter sees it too. */
#ifndef ENGINE_OPS_LOAD_H
#define ENGINE_OPS_LOAD_H

#include "engine/ops/checkpoint.h"
#include "engine/pipeline/reader.h"

/* A region of a stored entry, which is not empty, and the memory that wants it. */
typedef struct target {
    const root_entry *stored;
    region area;
    view memory;
} target;

struct ckpt_load {
    ckpt_checkpoint *checkpoint;
    arena memory;
    VEC(target) targets;
    failure refused;
    site origin;
    uplink *link;
    fetch_list wanted;
    meter *progress;
    pthread_mutex_t lock; /* guards the rest while the reader runs */
    VEC(location) damaged;
    fetch_list lost; /* damaged here, and to be read from the mirror */
};

/* Fills the targets on this thread. */
int load_fill(ckpt_load *load, meter *progress);

#endif
