/* The shard map of a gather or a scatter: which ranks hold, or want, which regions of each entry.
 * Each rank declares its own pieces, and every rank builds the same map from all the
 * declarations. */
#ifndef ENGINE_GATHER_SHARD_MAP_H
#define ENGINE_GATHER_SHARD_MAP_H

#include "engine/tensor/region.h"

#define NOT_OURS SIZE_MAX

/* A set of ranks. Equal sets are one object, which has the same number on every rank. */
struct rank_set {
    size_t number, count;
    const uint32_t *ranks;
};

/* A region that is not empty, and the ranks that declare it. */
struct shard {
    struct region region;
    uint64_t end;
    const struct rank_set *holders;
    /* In a scatter all the holders receive; in a gather one sends. */
    const struct rank_set *transfer_ranks;
    size_t own;         /* which of this rank's declarations it is, or NOT_OURS */
    bool transfers_own; /* this rank is among the transfer ranks */
    bool compared;      /* the holders' copies must be equal */
};

struct shard_map_entry {
    ckpt_entry entry;
    uint32_t flags;             /* of its first piece */
    uint64_t tie;               /* equal for tied tensors */
    const struct shard *shards; /* by where they start */
    size_t shard_count;
};

/* Zero is empty. */
struct shard_map {
    struct arena arena;
    VEC(struct shard_map_entry) entries; /* sorted */
};

enum direction {
    TO_WRITERS,  /* a gather */
    FROM_WRITERS /* a scatter */
};

/* Adds to a rank's declarations. `flags` are a piece's. */
void shard_map_declare(struct buffer *declarations, const ckpt_entry *entry,
                       const struct region *region, uint32_t flags, uint64_t tie);

/* `declarations` has each rank's. For a gather they must tile every entry. Free the shard map even
 * if this fails. */
int shard_map_build(struct shard_map *out, const struct cursor *declarations, uint32_t world_size,
                    uint32_t rank, enum direction direction);
void shard_map_free(struct shard_map *shard_map);

#endif
