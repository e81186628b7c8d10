/* The store handle, as the operations see it. */
#ifndef ENGINE_STORE_STORE_H
#define ENGINE_STORE_STORE_H

#include "base/map.h"
#include "catalog/catalog.h"
#include "engine/log/log.h"
#include "engine/pipeline/to_device.h"
#include "engine/pipeline/workspace.h"
#include "engine/store/op.h"
#include "engine/store/warnings.h"

enum {
    DEFAULT_TIMEOUT_MS = 10 * 60 * 1000,
    MAX_WARNINGS = 64
};

struct ckpt_store {
    atomic_uint references;
    pid_t owner;
    ckpt_store_options options; /* with the defaults filled in, but for `threads` */
    atomic_uint cores; /* that this process has, once the other ranks on its host have theirs */
    struct storage *storage;
    struct store_log log;
    ckpt_store *disk; /* for one from store_open_in_memory, whose storage and warnings these are */
    to_device_shelf shelf;
    atomic_uint format;      /* as the marker last said; 0 if it is missing or damaged */
    atomic_bool has_commits; /* likewise */
    atomic_bool searched[UINT8_MAX + 1]; /* for roots that the log lacks, by their first byte */
    atomic_bool far_behind; /* the catalog could not catch up in the time that a save allows */

    pthread_mutex_t lock;   /* guards the rest */
    struct map noted_parts; /* see load/held.h */
    struct catalog *catalog;
    char *catalog_path;
    char *warnings[MAX_WARNINGS];
    size_t warning_count;
    pthread_t background;
    bool background_started, background_busy, background_wanted;
};

static inline bool store_saves_deltas(const ckpt_store *store)
{
    return store->options.flags & CKPT_STORE_DELTAS;
}

static inline bool store_is_dry(const ckpt_store *store)
{
    return store->options.flags & CKPT_STORE_DRY_RUN;
}

unsigned store_threads(const ckpt_store *store);

/* For writing to this store. */
void store_init_workspace(const ckpt_store *store, struct workspace *workspace);

/* For the start of each public function: refuses NULL, and a handle from before a fork. */
int store_check(const ckpt_store *store);

/* CKPT_EINVAL naming the argument if it is NULL. */
#define REQUIRE(argument) TRY((argument) ? CKPT_OK : fail(CKPT_EINVAL, "`" #argument "` is NULL"))

/* Refuses flags that this release does not know. */
int flags_check(unsigned flags, unsigned known);

/* A handle whose log starts empty and is kept in memory. It has no objects and no catalog. */
int store_open_in_memory(ckpt_store **out, ckpt_store *disk);

/* Another reference to the handle, dropped by ckpt_store_close. */
ckpt_store *store_retain(ckpt_store *store);

const char *store_address(const ckpt_store *store);

/* Flags for refs_resolve, with the store's own added. */
unsigned store_ref_flags(const ckpt_store *store, unsigned flags);

/* Refuses a store that was opened read-only, or that is a newer release's. It does no I/O. */
int store_check_writable(const ckpt_store *store);

/* The same, and creates the store if need be. */
int store_prepare_write(ckpt_store *store, const cancel_flag *cancel);

/* log_append, which creates the store only if there turns out to be something to append. */
int store_append(ckpt_store *store, log_compose_fn compose, void *arg, const cancel_flag *cancel);

/* Waits for the background thread's passes that were asked for. Nothing else may be using the
 * store. */
void background_finish(ckpt_store *store);

#endif
