/* The memory that saves and loads work in: how a budget is divided, and buffers kept for reuse. */
#ifndef ENGINE_PIPELINE_WORKSPACE_H
#define ENGINE_PIPELINE_WORKSPACE_H

#include "backends/storage.h"
#include "engine/chunk/codec.h"
#include "engine/manifest/manifest.h"

enum {
    MAX_THREADS = 64,
    MAX_PACK_BUFFERS = 20,
    MIN_STAGING_BYTES = 16 << 20
};

/* One thread's means of coding chunks. Zero is empty, and each part is made when first needed. */
typedef struct scratch {
    coder *codec;
    pages stored;  /* bytes from storage */
    pages decoded; /* a chunk decoded from those */
    pages raw;     /* a chunk gathered from the caller */
} scratch;

int scratch_coder(coder **codec, scratch *own);
void scratch_free(scratch *own);

/* One save at a time uses a workspace. */
typedef struct workspace {
    unsigned threads;
    unsigned pack_buffers;
    size_t pack_bytes;
    size_t ring_limit; /* SIZE_MAX for a whole copy of the state */
    pages ring;
    pages packs[MAX_PACK_BUFFERS];
    scratch scratches[MAX_THREADS];
} workspace;

/* Allocates nothing. `budget` is 0, or at least MIN_STAGING_BYTES. */
void workspace_init(workspace *space, uint64_t budget, unsigned threads,
                    const ckpt_backend_traits *traits);
void workspace_free(workspace *space);

#endif
