/* The plan of one rank's save: its pieces cut into chunks, and the chunks grouped into batches. */
#ifndef ENGINE_PIPELINE_PLAN_H
#define ENGINE_PIPELINE_PLAN_H

#include "backends/storage.h"
#include "engine/gpu/gpu.h"
#include "engine/manifest/manifest.h"

enum {
    BATCH_BYTES = 2 << 20
};

/* Of the `count` ranks that hold a piece, this one is the `index`th. */
struct share {
    uint32_t index, count;
    uint64_t tie; /* of the first one's source, which decides who writes what */
};

/* A piece that the caller added. */
struct source {
    ckpt_entry entry;
    struct region region;
    struct view view;
    uint32_t flags;
    uint64_t key; /* equal on all ranks that hold this piece */
    uint64_t tie; /* the key of the rank's first piece in the same memory */
    struct share holders;
    /* Set by plan_cut: all its chunks, and the range of them that this rank writes. */
    struct chunk *chunks;
    size_t chunk_count, own_first, own_count;
    atomic_bool lacks_deltas; /* the last that was tried did not pay */
};

/* One chunk of a source, and what has been done with it. */
struct planned_chunk {
    struct source *from;
    uint64_t local;
    struct chunk *chunk;
    bool own;           /* otherwise it is only hashed, to compare with the rank that writes it */
    bool hashed;        /* `chunk` has its checksum */
    bool placed;        /* and its location, from the chunk cache */
    bool is_settled;    /* see twins.h */
    bool has_moved;     /* it, or its base, out of a pack that may not be reused */
    bool is_dense;      /* the capture saw too many changes for a delta */
    bool is_chained;    /* its last link is this save's */
    bool is_finite;     /* as its coding showed */
    uint8_t nan;        /* for `chunk`, once that is placed */
    ckpt_bytes delta;   /* if the capture made one */
    uint32_t staged_at; /* within its batch's room in the ring, or in the window */
    const uint8_t *staged; /* its bytes, once captured */
    /* An equal chunk of this save, whose location it takes; or `chunk` itself, if the store had
     * the same bytes. */
    const struct chunk *twin;
    const struct chunk *link_twin; /* likewise, an equal delta of this save for its last link */
};

static inline struct checksum planned_position(const struct planned_chunk *planned)
{
    return chunk_position(&planned->from->entry, &planned->from->region, planned->local);
}

/* Sets `nan`. It reads the bytes only if neither the chunk cache nor the coding has told. */
void planned_note_nan(struct planned_chunk *planned, const uint8_t *raw);

/* The unit of work for a thread: chunks that follow each other, up to BATCH_BYTES. */
struct batch {
    size_t first, count;
    size_t staged_bytes;
    size_t compared_bytes; /* that pass through the stage's window, and not its ring */
};

/* Zero is empty. */
struct plan {
    struct arena arena;
    VEC(struct source) sources;
    VEC(struct planned_chunk) chunks;
    /* The batches of host pieces come first, and those of deferred device pieces last. */
    VEC(struct batch) batches;
    size_t host_batches, prompt_batches; /* where the first and the second kind end */
    struct device_context device_context;
    uint64_t own_bytes;
    /* Set before plan_cut. Tensors then come first, so that they keep their places in the ring. */
    bool keeps_bases;
};

/* Checks one of the caller's pieces and adds it, as held by this rank alone. */
int plan_add(struct plan *plan, const ckpt_piece *given, uint32_t rank);

/* Sets every source's key and tie. */
int plan_name_sources(struct plan *plan);

/* Cuts the sources, once their holders are known. */
int plan_cut(struct plan *plan);

/* Device chunks that other ranks write are brought to the host only to be hashed. The first gives
 * their size, and the second takes them out of the ring. */
uint64_t plan_compared_bytes(const struct plan *plan);
void plan_unstage_compared(struct plan *plan);

/* Fills in the pieces and replicas of the rank's part, once every chunk is placed. They live in the
 * plan. */
int plan_list(struct part *part, struct plan *plan);
void plan_free(struct plan *plan);

/* Copies element `index` of a caller's array, whose stride is its first element's struct_size. */
int piece_read(ckpt_piece *out, const ckpt_piece *pieces, size_t index);

#endif
