/* The schedule of a gather or a scatter: what this rank sends and receives, and in which order, so
 * that all the data passes through windows of a fixed size.
 *
 * Each entry is cut into chunks as a whole tensor, and its chunks are shared out among the writers.
 * They travel in rounds, each as full as the fullest window allows. Every rank works out the same
 * rounds from the shard map, so both ends of a message agree on its round, its size and its order
 * without communicating. */
#ifndef ENGINE_GATHER_SCHEDULE_H
#define ENGINE_GATHER_SCHEDULE_H

#include "engine/gather/shard_map.h"
#include "engine/gather/writers.h"

/* The bytes that one shard has in one chunk. They are contiguous in the shard's own order. */
struct fragment {
    const struct shard *shard;
    uint64_t local; /* in the shard */
    uint64_t at;    /* in this rank's window */
    uint32_t size;
    uint32_t writer; /* its rank */
};

/* A chunk of which this rank is the writer, and its fragments. */
struct owned_chunk {
    const struct shard_map_entry *entry;
    struct region region;
    size_t first, count;
};

/* A message between a writer and one of a shard's transfer ranks. A rank's fragments for itself
 * stay where they are. */
struct peer_message {
    uint32_t peer;
    bool as_writer;
    uint64_t at, size;
};

struct index_range {
    size_t first, end;
};

/* Of the schedule's lists. A round in which this rank has no part is left out. */
struct round {
    struct index_range fragments, owned_chunks, messages;
};

/* Zero is empty. */
struct schedule {
    struct shard_map shard_map;
    uint32_t rank;
    VEC(struct fragment) fragments;
    VEC(struct owned_chunk) owned_chunks;
    VEC(struct peer_message) messages;
    VEC(struct round) rounds;
    size_t most_messages; /* in one round */
};

/* Takes what shard_map_build does. Free the schedule even if this fails. */
int schedule_plan(struct schedule *out, const struct cursor *declarations, uint32_t world_size,
                  uint32_t rank, enum direction direction, const struct rank_list *writers,
                  uint64_t window_bytes);
void schedule_free(struct schedule *schedule);

/* The range of an entry that falls to the `writer`th of `writer_count`. It may be empty. */
struct region schedule_share(const struct shard_map_entry *entry, size_t writer,
                             size_t writer_count);

/* Copies `size` of a chunk's bytes, from `offset` in it, out of its fragments or into them. */
void schedule_copy_fragments(const struct schedule *schedule, const struct owned_chunk *owned_chunk,
                             uint8_t *window, uint64_t offset, uint8_t *bytes, size_t size,
                             enum direction direction);

#endif
