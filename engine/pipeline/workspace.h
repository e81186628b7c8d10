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
struct scratch {
    struct coder *coder;
    struct pages stored;  /* bytes from storage */
    struct pages decoded; /* a chunk decoded from those */
    struct pages raw;     /* a chunk gathered from the caller */
    struct pages base;    /* a chunk's last version */
};

int scratch_coder(struct coder **coder, struct scratch *scratch);
void scratch_free(struct scratch *scratch);

/* One save at a time uses a workspace. */
struct workspace {
    unsigned threads, cores;
    unsigned pack_buffers;
    size_t pack_bytes;
    size_t ring_limit; /* SIZE_MAX for a whole copy of the state */
    struct pages ring;
    /* With deltas: the room for those that a capture makes, and which chunks the ring has where. */
    size_t delta_bytes;
    struct pages deltas;
    struct checksum ring_layout;
    struct pages packs[MAX_PACK_BUFFERS];
    struct scratch scratches[MAX_THREADS];
};

/* Allocates nothing. `budget` is 0, or at least MIN_STAGING_BYTES. */
void workspace_init(struct workspace *workspace, uint64_t budget, unsigned threads,
                    const ckpt_backend_traits *traits);
/* Gives some of the pack buffers, which deltas leave idle, to those. */
void workspace_make_room_for_deltas(struct workspace *workspace);
void workspace_free(struct workspace *workspace);

#endif
