/* The reader: fetches chunks in merged ranges, decodes them and checks every one.
 *
 * Each thread reads a range and then decodes it, and there are more threads than cores, so some
 * reads are always in flight. A chunk is decoded and checked in the thread's own memory, which
 * stays in the cache, so its destination is written once and never with bad bytes. */
#ifndef ENGINE_PIPELINE_READER_H
#define ENGINE_PIPELINE_READER_H

#include "engine/pipeline/meter.h"
#include "engine/pipeline/workspace.h"

struct fetch {
    const struct chunk *row;
    void *context; /* the rest is the caller's */
    uint64_t local;
};

struct fetch_list {
    VEC_MEMBERS(struct fetch);
};

/* The callbacks run on several threads at once. */
struct read_request {
    struct storage *io;
    struct meter *progress;
    unsigned threads;
    bool by_address; /* check the SHA-256 as well as the checksum */

    /* Takes a good chunk in both forms; NULL if checking was all. */
    int (*take)(void *arg, const struct fetch *wanted, const uint8_t *stored, const uint8_t *raw);

    /* Hears of a bad one, with the thread's message saying how. `place` may be its whole pack.
     * Returning CKPT_OK lets the reading go on. */
    int (*damaged)(void *arg, const struct fetch *wanted, struct location place);
    void *arg;
};

/* Reorders `wanted`. */
int reader_run(const struct read_request *job, struct fetch_list *wanted);

/* Reads one chunk into `own->stored` and decodes it into `own->decoded`; CKPT_ECORRUPT if it is
 * bad. */
int reader_fetch_one(struct storage *io, const struct chunk *row, bool by_address,
                     struct scratch *own, struct meter *progress);

#endif
