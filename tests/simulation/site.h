/* The files of each simulated store, as someone with a shell on the file server sees them. */
#ifndef TESTS_SIMULATION_SITE_H
#define TESTS_SIMULATION_SITE_H

#include "engine/object/ids.h"
#include "tests/simulation/world.h"

typedef enum site {
    HOME,    /* where the jobs save */
    COPY,    /* made from it file by file */
    ARCHIVE, /* made from it by syncs */
    SITES
} site;

typedef struct file {
    object_key key;
    buffer bytes;
    const process *writer;
    int64_t put_at;
    bool rotten;
} file;

file *site_find(site where, const char *key);
file *site_after(site where, const char *key); /* in order of names; NULL past the last */
file *site_any(site where, const char *text);  /* whose key has that text, if any has */

/* Takes the bytes, and replaces what has that key. */
file *site_put(site where, const char *key, buffer *bytes, const process *writer);
void site_drop(site where, const char *key);
void site_clear(site where);

#endif
