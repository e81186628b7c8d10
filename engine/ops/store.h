/* The store handle, as the operations see it. */
#ifndef ENGINE_OPS_STORE_H
#define ENGINE_OPS_STORE_H

#include "catalog/catalog.h"
#include "engine/log/log.h"
#include "engine/ops/inline.h"
#include "engine/pipeline/uplink.h"

enum {
    DEFAULT_TIMEOUT_MS = 10 * 60 * 1000,
    MAX_WARNINGS = 64
};

struct ckpt_store {
    atomic_uint references;
    pid_t owner;
    ckpt_store_options options; /* with the defaults filled in */
    storage *io;
    store_log log;
    uplink_shelf shelf;
    atomic_bool marked;     /* the marker has been seen or written */
    atomic_bool bad_marker; /* it is damaged, and the next write replaces it */
    atomic_bool newer;      /* only a newer release may write here */
    atomic_bool far_behind; /* the catalog could not catch up in the time that a save allows */

    pthread_mutex_t lock; /* guards the rest */
    catalog *index;
    char *index_path;
    char *warnings[MAX_WARNINGS];
    size_t warning_count;
    pthread_t janitor;
    bool janitor_started, janitor_busy, janitor_wanted;
};

/* For the start of each public function: refuses NULL, and a handle from before a fork. */
int store_check(const ckpt_store *store);

/* CKPT_EINVAL naming the argument if it is NULL. */
#define REQUIRE(argument) TRY((argument) ? CKPT_OK : fail(CKPT_EINVAL, "`" #argument "` is NULL"))

/* Refuses flags that this release does not know. */
int flags_check(unsigned flags, unsigned known);

const char *store_address(const ckpt_store *store);

/* Flags for refs_resolve, with the store's own added. */
unsigned store_ref_flags(const ckpt_store *store, unsigned flags);

/* Checks that the store may be written to, and creates it if need be. */
int store_prepare_write(ckpt_store *store, const cancel_flag *cancel);

/* log_append, which creates the store only if there turns out to be something to append. */
int store_append(ckpt_store *store, log_compose_fn compose, void *arg, const cancel_flag *cancel);

/* store_append, then store_settle. */
int store_change(ckpt_store *store, log_compose_fn compose, void *arg, const cancel_flag *cancel);

/* What follows a change: brings the catalog up to date if it can, and wakes the janitor. */
void store_settle(ckpt_store *store);

#endif
