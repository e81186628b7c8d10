/* Reading chunks that are stored as chains: a base, and the deltas that lead on from it.
 *
 * One save's deltas lie together, apart from their bases. So chains are read in batches: first all
 * their deltas, in merged ranges and into memory, and then each base, to which they are applied. */
#ifndef ENGINE_PIPELINE_CHAINS_H
#define ENGINE_PIPELINE_CHAINS_H

#include "engine/pipeline/reader.h"

/* One wanted chain. The fetches of its links have it as their context. */
struct chain_job {
    const struct fetch *fetch;
    uint8_t *deltas; /* back to back, from the first that is needed */
    atomic_bool has_failed;
};

struct chain_batch {
    const struct read_request *request;
    VEC(struct chain_job) jobs;
    struct fetch_list deltas, bases;
    struct pages memory;

    pthread_mutex_t lock;    /* guards the rest */
    VEC(uint8_t *) spares;   /* room for a chunk */
    struct fetch_list again; /* whose destinations did not hold what they were thought to */
};

void chain_batch_init(struct chain_batch *batch, const struct read_request *request);
void chain_batch_free(struct chain_batch *batch);

/* Moves the chains to `chained`. */
int chains_set_apart(struct fetch_list *chained, struct fetch_list *wanted);

/* Starts the next batch, with the chains from number `*next` on that fit in it. */
int chain_batch_fill(struct chain_batch *batch, const struct fetch_list *chained, size_t *next);

/* Thread-safe. Takes a fetch of `deltas`, or once they have all come, of `bases`. A finished chunk
 * goes to the request's `take`, with no stored form. */
int chain_batch_take(struct chain_batch *batch, const struct fetch *link, const uint8_t *raw);

/* Finishes the chains whose destinations hold an earlier version, once the deltas have come. */
int chain_batch_update_held(struct chain_batch *batch);

/* Adds to `chained` those that must be read again, from their bases. */
int chain_batch_end(struct chain_batch *batch, struct fetch_list *chained);

/* As reader_run, for chunks of either kind. It leaves `wanted` as it is. */
int chains_read(const struct read_request *request, const struct fetch_list *wanted);

/* Reads one chunk of either kind into `bytes`, a link at a time. `read_link` leaves each in
 * `scratch->decoded`, as reader_fetch_one does. */
struct link_source {
    int (*read_link)(const struct link_source *source, const struct chunk *stored);
    struct storage *storage;
    struct scratch *scratch;
    struct meter *meter;
    void *arg;
};

int chain_read_one(uint8_t *bytes, const struct chunk *chunk, const struct link_source *source);

/* The usual `read_link`. */
int link_from_storage(const struct link_source *source, const struct chunk *stored);

#endif
