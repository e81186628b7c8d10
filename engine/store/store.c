/* Opening, creating and closing a store, and appending to its log. */
#include "engine/store/store.h"

#include "base/cores.h"
#include "engine/pipeline/workspace.h"
#include "engine/state/refs.h"
#include "engine/store/marker.h"

#include <unistd.h>

enum {
    DEFAULT_MOST_THREADS = 8
};

const char *ckpt_version(void)
{
    return CKPT_VERSION;
}

int store_check(const ckpt_store *store)
{
    REQUIRE(store);
    return fork_check(store->owner);
}

int flags_check(unsigned flags, unsigned known)
{
    if (flags & ~known)
        return fail(CKPT_EUNSUPPORTED, "this release lacks the flags 0x%x", flags & ~known);
    return CKPT_OK;
}

const char *store_address(const ckpt_store *store)
{
    return storage_traits(store->storage)->address;
}

unsigned store_ref_flags(const ckpt_store *store, unsigned flags)
{
    return flags | (store->options.flags & CKPT_STORE_FORCE ? REF_FORCE : 0);
}

unsigned store_threads(const ckpt_store *store)
{
    return store->options.threads ? store->options.threads
                                  : (unsigned)min_u64(store->cores, DEFAULT_MOST_THREADS);
}

void store_init_workspace(const ckpt_store *store, struct workspace *workspace)
{
    workspace_init(workspace, store->options.staging_bytes, store_threads(store),
                   storage_traits(store->storage));
    workspace->cores = store->cores;
}

static int read_options(ckpt_store_options *out, const ckpt_store_options *given)
{
    TRY(options_copy(out, sizeof *out, given, "ckpt_store_options"));
    TRY(flags_check(out->flags, CKPT_STORE_MUST_EXIST | CKPT_STORE_READ_ONLY |
                                    CKPT_STORE_NO_COMPRESSION | CKPT_STORE_FORCE |
                                    CKPT_STORE_DELTAS | CKPT_STORE_DRY_RUN));
    if (out->staging_bytes != 0 && out->staging_bytes < MIN_STAGING_BYTES)
        return fail(CKPT_EINVAL, "the staging budget must be at least %d MiB",
                    MIN_STAGING_BYTES >> 20);
    if (out->timeout_ms < 0)
        return fail(CKPT_EINVAL, "the timeout cannot be negative");
    out->timeout_ms = out->timeout_ms ? (int64_t)min_u64((uint64_t)out->timeout_ms, INT32_MAX)
                                      : DEFAULT_TIMEOUT_MS;
    out->threads = (uint32_t)min_u64(out->threads, MAX_THREADS);
    return CKPT_OK;
}

static int look_for_records(void *arg, struct state *state)
{
    *(bool *)arg = state->number > 0;
    return CKPT_OK;
}

/* Every object states its own format, so a store that has lost its marker is still safe to use. */
static int find_store(ckpt_store *store)
{
    int rc = marker_read(store, NULL);
    if (rc != CKPT_ENOTFOUND && rc != CKPT_ECORRUPT)
        return rc;
    if (rc == CKPT_ECORRUPT)
        store_warn(store, "%s/" KEY_MARKER " is damaged; the next write replaces it",
                   store_address(store));
    if (!(store->options.flags & CKPT_STORE_MUST_EXIST))
        return CKPT_OK;
    bool has_records = false;
    TRY(log_look(&store->log, look_for_records, &has_records, NULL));
    if (has_records || rc == CKPT_ECORRUPT)
        return CKPT_OK;
    return fail(CKPT_ENOTFOUND, "there is no Chunkpoint store at %s", store_address(store));
}

static ckpt_store *new_store(const ckpt_store_options *options, struct storage *storage,
                             bool stores_log)
{
    ckpt_store *store = mem_alloc(1, sizeof *store);
    if (!store)
        return NULL;
    store->references = 1;
    store->owner = getpid();
    store->options = *options;
    struct core_limits limits;
    core_limits_read(&limits);
    store->cores = core_limits_least(&limits);
    store->storage = storage;
    log_init(&store->log, stores_log ? storage : NULL);
    pthread_mutex_init(&store->lock, NULL);
    return store;
}

int store_open_in_memory(ckpt_store **out, ckpt_store *disk)
{
    *out = new_store(&disk->options, disk->storage, false);
    if (!*out)
        return CKPT_ENOMEM;
    (*out)->disk = store_retain(disk);
    return CKPT_OK;
}

int ckpt_store_open(ckpt_store **store, const char *address, const ckpt_store_options *options)
{
    REQUIRE(store);
    *store = NULL;
    REQUIRE(address);
    ckpt_store_options settings;
    TRY(read_options(&settings, options));
    struct storage *storage;
    TRY(storage_open(&storage, address, settings.timeout_ms));
    ckpt_store *opened = new_store(&settings, storage, true);
    if (!opened) {
        storage_close(storage);
        return CKPT_ENOMEM;
    }
    int rc = find_store(opened);
    if (rc == CKPT_OK && store_is_dry(opened)) {
        storage_make_dry(storage);
        rc = log_detach(&opened->log);
    }
    if (rc == CKPT_OK)
        *store = opened;
    else
        ckpt_store_close(opened);
    return rc;
}

ckpt_store *store_retain(ckpt_store *store)
{
    store->references++;
    return store;
}

void background_finish(ckpt_store *store)
{
    if (store->background_started)
        pthread_join(store->background, NULL);
    store->background_started = false;
}

void ckpt_store_close(ckpt_store *store)
{
    if (!store || store->owner != getpid() || --store->references > 0)
        return;
    background_finish(store);
    to_device_free(store->shelf);
    map_free(&store->noted_parts);
    catalog_free(store->catalog);
    mem_free(store->catalog_path);
    for (size_t i = 0; i < store->warning_count; i++)
        mem_free(store->warnings[i]);
    log_free(&store->log);
    if (!store->disk)
        storage_close(store->storage);
    ckpt_store_close(store->disk);
    pthread_mutex_destroy(&store->lock);
    mem_free(store);
}

int store_check_writable(const ckpt_store *store)
{
    if (store->options.flags & CKPT_STORE_READ_ONLY)
        return fail(CKPT_EACCESS, "the store %s was opened read-only", store_address(store));
    if (store->format > FORMAT_VERSION)
        return fail(CKPT_EVERSION,
                    "the store %s has a newer format, which this release can read but not change: "
                    "upgrade Chunkpoint",
                    store_address(store));
    return CKPT_OK;
}

int store_prepare_write(ckpt_store *store, const cancel_flag *cancel)
{
    TRY(store_check_writable(store));
    return marker_create(store, cancel);
}

struct append_context {
    ckpt_store *store;
    log_compose_fn compose;
    void *arg;
    const cancel_flag *cancel;
};

static int compose_and_prepare(void *arg, struct state *state, struct record *record)
{
    struct append_context *context = arg;
    TRY(context->compose(context->arg, state, record));
    if (record->kind == RECORD_NONE || context->store->disk)
        return CKPT_OK;
    TRY(store_check_writable(context->store));
    if (record->number == 1)
        context->store->format = 0; /* the store may have been deleted since it was opened */
    return record_fits_first_format(record) ? CKPT_OK
                                            : marker_raise(context->store, context->cancel);
}

int store_append(ckpt_store *store, log_compose_fn compose, void *arg, const cancel_flag *cancel)
{
    return log_append(&store->log, compose_and_prepare,
                      &(struct append_context){store, compose, arg, cancel}, cancel);
}
