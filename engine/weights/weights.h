/* The handle of safetensors that are read in place, without a store. */
#ifndef ENGINE_WEIGHTS_WEIGHTS_H
#define ENGINE_WEIGHTS_WEIGHTS_H

#include "engine/pipeline/to_device.h"
#include "engine/weights/scan.h"

struct placed_tensor {
    ckpt_entry entry; /* first, so that a pointer to it leads here */
    size_t shard;     /* among the handle's */
    uint64_t offset;  /* in that file */
};

/* Constant once it is open, but for what is fetched. */
struct ckpt_weights {
    atomic_uint references;
    pid_t owner;
    to_device_shelf shelf; /* except this */
    const char *address;
    struct weights_scan scan;
    VEC(const struct source_file *) shards;
    VEC(struct placed_tensor) tensors;
    pthread_mutex_t fetch_lock; /* guards the pickles' local paths */
    struct buffer metadata;
    struct arena arena;
};

#endif
