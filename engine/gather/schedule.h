/* The route of a gather or a scatter: this rank's part in moving a roster through fixed windows.
 *
 * Each entry's chunks, on the whole tensor's grid, are shared out among the hubs. They travel in
 * laps, each as full as the fullest window allows. Every rank works out the same laps, so both ends
 * of a message agree on its lap, its size and its order without a word between them. */
#ifndef ENGINE_GATHER_SCHEDULE_H
#define ENGINE_GATHER_SCHEDULE_H

#include "engine/gather/shard_map.h"
#include "engine/gather/writers.h"

/* The bytes that one stake has in one chunk. They follow on in the stake's own order. */
struct fragment {
    const struct shard *held;
    uint64_t local; /* in the stake */
    uint64_t at;    /* in this rank's window */
    uint32_t size;
    uint32_t hub; /* its rank */
};

/* A chunk of which this rank is the hub, and its parcels. */
struct owned_chunk {
    const struct shard_map_entry *of;
    struct region area;
    size_t first, count;
};

/* A message between a hub and a mover. A rank's parcels for itself stay where they are. */
struct peer_message {
    uint32_t peer;
    bool as_hub;
    uint64_t at, size;
};

struct index_range {
    size_t first, end;
};

/* Of the route's lists. A lap in which this rank has no part is left out. */
struct round {
    struct index_range parcels, stops, legs;
};

/* Zero is empty. */
struct schedule {
    struct shard_map all;
    uint32_t rank;
    VEC(struct fragment) parcels;
    VEC(struct owned_chunk) stops;
    VEC(struct peer_message) legs;
    VEC(struct round) laps;
    size_t most_legs; /* in one lap */
};

/* Takes what shard_map_build does. Free the route even if this fails. */
int schedule_plan(struct schedule *out, const struct cursor *claims, uint32_t world_size,
                  uint32_t rank, enum direction way, const struct rank_list *hubs,
                  uint64_t window_bytes);
void schedule_free(struct schedule *path);

/* The range of an entry that falls to the `hub`th of `hub_count`. It may be empty. */
struct region schedule_share(const struct shard_map_entry *of, size_t hub, size_t hub_count);

/* Copies `size` of a chunk's bytes, from `offset` in it, out of its parcels or into them. */
void schedule_shuffle(const struct schedule *path, const struct owned_chunk *place, uint8_t *window,
                      uint64_t offset, uint8_t *bytes, size_t size, enum direction way);

#endif
