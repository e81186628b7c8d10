/* The reader: fetches chunks in merged ranges, decodes them and checks every one.
 *
 * Each thread reads a range and then decodes it, and there are more threads than cores, so some
 * reads are always in flight. A chunk is decoded and checked in the thread's own memory, which
 * stays in the cache, so its destination is written once and never with bad bytes. Packs in the
 * page cache need no waiting, so they get a thread for each core, and reads that fit its cache. */
#ifndef ENGINE_PIPELINE_READER_H
#define ENGINE_PIPELINE_READER_H

#include "engine/pipeline/meter.h"
#include "engine/pipeline/spool.h"
#include "engine/pipeline/workspace.h"

struct fetch {
    const struct chunk *chunk;
    void *context; /* the rest is the caller's */
    uint64_t local;
    uint32_t held_links; /* how many of a chain's links its destination has the result of */
};

struct holding {
    uint32_t links;
    bool is_partial; /* it has only some of the chunk's bytes, so they cannot be checked */
};

struct fetch_list {
    VEC_MEMBERS(struct fetch);
};

/* The callbacks run on several threads at once. */
struct read_request {
    struct storage *storage;
    struct meter *meter;
    unsigned threads;
    bool check_sha256; /* as well as the checksum, where a row has one */

    struct spool *spool; /* what it has is taken from there; or NULL */
    bool fills_spool;

    /* Takes a good chunk in both forms; NULL if checking was all. */
    int (*take)(void *arg, const struct fetch *fetch, const uint8_t *stored, const uint8_t *raw);

    /* Hears of a bad one, with the thread's message saying how. `location` may be its whole pack.
     * Returning CKPT_OK lets the reading go on. */
    int (*damaged)(void *arg, const struct fetch *fetch, struct location location);

    /* For fetches with `held_links`: gives the destination's bytes, laid out as the chunk is. */
    int (*recall)(void *arg, const struct fetch *fetch, uint8_t *bytes, struct holding *holding);
    void *arg;
};

/* Reorders `wanted`, which has no chains: see chains.h. */
int reader_run(const struct read_request *request, struct fetch_list *wanted);

/* Decodes and checks stored bytes that came from elsewhere. `*raw` lies in them or in `scratch`. */
int reader_unpack(const uint8_t **raw, const struct chunk *chunk, const uint8_t *stored,
                  struct scratch *scratch);

/* Reads one chunk into `scratch->stored` and decodes it into `scratch->decoded`; CKPT_ECORRUPT if
 * it is bad. */
int reader_fetch_one(struct storage *storage, const struct chunk *chunk, bool check_sha256,
                     struct scratch *scratch, struct meter *meter);

#endif
