/* The files of each simulated store, as someone with a shell on the file server sees them. */
#ifndef TESTS_SIMULATION_SITE_H
#define TESTS_SIMULATION_SITE_H

#include "engine/object/ids.h"
#include "tests/simulation/world.h"

enum site {
    HOME,    /* where the jobs save */
    COPY,    /* made from it file by file */
    ARCHIVE, /* made from it by syncs */
    MIRROR,  /* of a cluster */
    DISK,    /* the first of its nodes' */
    SITES = DISK + 5
};

struct file {
    struct object_key key;
    struct buffer bytes;
    const struct process *writer;
    int64_t put_at;
    bool rotten;
};

struct file *site_find(enum site where, const char *key);
struct file *site_after(enum site where,
                        const char *key); /* in order of names; NULL past the last */
struct file *site_any(enum site where, const char *text); /* whose key has that text, if any has */

/* Takes the bytes, and replaces what has that key. */
struct file *site_put(enum site where, const char *key, struct buffer *bytes,
                      const struct process *writer);
void site_drop(enum site where, const char *key);
void site_clear(enum site where);

#endif
