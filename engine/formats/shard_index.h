/* The index of a sharded model: JSON whose "weight_map" gives the file of each tensor. No I/O. */
#ifndef ENGINE_FORMATS_SHARD_INDEX_H
#define ENGINE_FORMATS_SHARD_INDEX_H

#include "base/buffer.h"

struct shard_index_row {
    const char *tensor;
    const char *shard; /* relative to the index, and never outside its folder */
};

struct shard_index_rows {
    VEC_MEMBERS(struct shard_index_row);
};

/* Appends the rows, whose names are put in `arena`. */
int shard_index_parse(struct shard_index_rows *rows, struct arena *arena, const char *json,
                      size_t size);

/* Writes an index as transformers does, after sorting the rows by tensor. */
int shard_index_encode(struct buffer *json, struct shard_index_rows *rows, uint64_t total_size);

#endif
