/* A relay: the ranks of a load pass stored bytes to each other, so that what lies on one node's
 * disk reaches the others, and what many want from remote storage is read from there once.
 *
 * Wants are grouped into spans, which are the same on every rank. In each round the ranks ask rank
 * 0 about their next spans. For each, one rank reads it, and it goes down a binary tree of those
 * that asked. So what a rank sends and receives does not grow with the world. Bytes travel in their
 * stored form, and whoever wanted them checks them. */
#ifndef ENGINE_NODES_RELAY_H
#define ENGINE_NODES_RELAY_H

#include "backends/storage.h"
#include "engine/object/ids.h"
#include "engine/pipeline/meter.h"
#include "engine/ranks/group.h"

#define RELAY_REMOTE UINT32_MAX

struct relay_want {
    struct pack_id object; /* a pack; or with `is_part`, the part of that save and rank */
    bool is_part;
    uint32_t server; /* a rank whose disk has the object, or RELAY_REMOTE */
    uint32_t offset, size;
    const void *context;
    /* Set for one in remote storage that no other rank wants, or that did not arrive good. The
     * caller is to read it by itself. */
    bool is_left;
};

struct relay_wants {
    VEC_MEMBERS(struct relay_want);
};

struct relay {
    struct group *group;
    struct storage *disk, *remote;
    struct meter *meter;
    unsigned threads;

    /* These run on up to `threads` threads. `take` gives CKPT_ECORRUPT for bad bytes. `damaged`
     * hears of a want that is bad on its server's disk, and may let the relay go on. */
    int (*take)(void *arg, unsigned worker, const struct relay_want *want, const uint8_t *bytes);
    int (*damaged)(void *arg, const struct relay_want *want);
    void *arg;
};

/* Collective. Reorders the wants. A rank that has failed, as `own` says or comes to say, goes on
 * serving the others. What is returned is a failure of them all. */
int relay_run(const struct relay *relay, struct relay_wants *wants, struct failure *own);

#endif
