/* Updating, auditing and querying the catalog. The catalog stores the number and checksum of the
 * last record that it reflects. If that is not a record of this log, it is cleared and refilled. */
#include "engine/store/catalog_sync.h"

#include "base/text.h"
#include "engine/pipeline/dedup.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/state/retention.h"
#include "engine/store/list.h"
#include "engine/store/metadata.h"

#include <string.h>
#include <unistd.h>

enum {
    BRIEF_WAIT_MS = 50,
    BRIEF_WORK_MS = 3000,
    LONG_WAIT_MS = 1000,
    MANIFESTS_AT_ONCE = 32
};

struct catalog *store_catalog(ckpt_store *store)
{
    const ckpt_backend_traits *traits = storage_traits(store->storage);
    bool inside = !(store->options.flags & CKPT_STORE_READ_ONLY) && store->format <= FORMAT_VERSION;
    pthread_mutex_lock(&store->lock);
    if (!store->catalog && store->format != 0 && !store_is_dry(store)) {
        if (!store->catalog_path)
            catalog_locate(&store->catalog_path, inside ? traits->local_folder : NULL,
                           traits->address);
        catalog_new(&store->catalog, store->catalog_path);
    }
    struct catalog *catalog = store->catalog;
    pthread_mutex_unlock(&store->lock);
    return catalog;
}

struct catalog_sync {
    ckpt_store *store;
    struct catalog *catalog;
    int wait_ms;
    int64_t deadline_ms;
    bool checks_file; /* all of it, and not only what the update reads */
    struct catalog_position position;
};

static int check_deadline(const struct catalog_sync *sync)
{
    if (clock_steady_ms() < sync->deadline_ms)
        return CKPT_OK;
    return fail(CKPT_EPENDING, "the catalog is far behind");
}

static int put_checkpoint(struct catalog_sync *sync, const struct run_state *run,
                          const struct checkpoint_state *checkpoint, struct arena *arena)
{
    const struct summary *summary = &checkpoint->summary;
    struct uid_text id = uid_hex(summary->id), parent = uid_hex(summary->parent),
                    base = uid_hex(summary->base), save = uid_hex(checkpoint->references.save);
    const char *metadata = "";
    if (checkpoint->metadata_at > sync->position.number)
        TRY(metadata_read(&metadata, sync->store,
                          (struct metadata_place){run->name, summary, checkpoint->references.save,
                                                  checkpoint->metadata_at},
                          arena));
    struct catalog_metric *metrics = arena_alloc(arena, summary->metrics.count, sizeof *metrics);
    if (!metrics)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < summary->metrics.count; i++)
        metrics[i] = (struct catalog_metric){summary->metrics.items[i].name,
                                             summary->metrics.items[i].value};
    struct catalog_checkpoint catalog_checkpoint = {
        .id = id.text,
        .run = run->name,
        .step = summary->step,
        .generation = summary->generation,
        .revision = summary->revision,
        .state = checkpoint_state_name(checkpoint),
        .created_ms = summary->created_ms,
        .removed_ms = checkpoint->removed_ms,
        .logical_bytes = summary->logical_bytes,
        .new_bytes = summary->new_bytes,
        .world_size = summary->world_size,
        .parent = uid_is_set(summary->parent) ? parent.text : NULL,
        .base = uid_is_set(summary->base) ? base.text : NULL,
        .attachment = *summary->attachment ? summary->attachment : NULL,
        .metadata = *metadata ? metadata : NULL,
        .metrics = metrics,
        .metric_count = summary->metrics.count,
        .nan_count = summary->nans.is_known ? (int64_t)summary->nans.count : -1,
        .nan_tensors = summary->nans.names,
        .nan_tensor_count = summary->nans.name_count,
        .save = save.text,
    };
    return catalog_put_checkpoint(sync->catalog, &catalog_checkpoint);
}

static int put_if_changed(struct catalog_sync *sync, const struct run_state *run,
                          const struct checkpoint_state *checkpoint)
{
    if (checkpoint->changed_at <= sync->position.number)
        return CKPT_OK;
    TRY(check_deadline(sync));
    struct arena arena = {0};
    int rc = put_checkpoint(sync, run, checkpoint, &arena);
    arena_free(&arena);
    return rc;
}

static int put_rule(struct catalog *catalog, const struct run_state *run, const ckpt_rule *rule)
{
    TRY(catalog_add_rule(catalog, run->name, rule_label(rule).text));
    struct ranking best = {0};
    int rc = rule_ranks(rule) ? retention_rank(&best, run, rule) : CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < best.count; i++)
        rc = catalog_add_best(catalog, run->name, rule->metric,
                              rule->kind == CKPT_KEEP_LOWEST ? "min" : "max", i + 1,
                              uid_hex(best.items[i].summary->id).text, best.items[i].value);
    VEC_FREE(&best);
    return rc;
}

static int put_run(struct catalog_sync *sync, const struct run_state *run)
{
    TRY(catalog_put_run(sync->catalog, run->name, run->generation));
    VEC_EACH (checkpoint, &run->checkpoints)
        TRY(put_if_changed(sync, run, checkpoint));
    VEC_EACH (attached, &run->attachments)
        TRY(put_if_changed(sync, run, attached));
    VEC_EACH (tag, &run->tags)
        TRY(catalog_add_tag(sync->catalog, run->name, tag->name, uid_hex(tag->id).text));
    for (size_t i = 0; i < run->policy.count; i++)
        TRY(put_rule(sync->catalog, run, &run->policy.rules[i]));
    return CKPT_OK;
}

/* A damaged log hides records. Marking the position with the damage has the catalog rebuilt by a
 * reader that sees them, from a snapshot or once they are put back. The same goes for a state that
 * has had a record which the log lacks. */
static struct checksum mark_position(struct checksum record_check, const struct store_log *log)
{
    const struct state *state = &log->state;
    record_check.bytes[sizeof state->broken_at] ^= log->pretends;
    for (size_t i = 0; i < sizeof state->broken_at; i++)
        record_check.bytes[i] ^= (uint8_t)(state->broken_at >> 8 * i);
    return record_check;
}

/* Whether the catalog's position is a record of this log, with no repair since. */
static int is_on_log(bool *on, const struct catalog_sync *sync, const struct state *state)
{
    uint64_t number = sync->position.number;
    struct checksum found = state->check;
    *on = number <= state->number && number >= state->reset_at;
    if (*on && number > 0 && number < state->number) {
        struct record record;
        struct buffer object = {0};
        int rc = log_read(&record, &object, sync->store->storage, number, NULL);
        found = rc == CKPT_OK ? envelope_checksum(&object) : (struct checksum){0};
        record_free(&record);
        buffer_free(&object);
        TRY(rc == CKPT_ECORRUPT ? CKPT_OK : rc);
    }
    found = mark_position(found, &sync->store->log);
    *on &= number == 0 || memcmp(&found, sync->position.checksum, sizeof found) == 0;
    return CKPT_OK;
}

static int put_rows(void *arg, struct state *state)
{
    struct catalog_sync *sync = arg;
    bool on;
    TRY(is_on_log(&on, sync, state));
    if (!on) {
        TRY(catalog_clear(sync->catalog));
        sync->position.number = 0;
    }
    bool has_deleted = !on;
    VEC_EACH (slot, &state->runs) {
        struct run_state *run;
        if ((*slot)->changed_at <= sync->position.number)
            continue;
        TRY(state_open_run(&run, state, *slot));
        has_deleted |= run->erased_at > sync->position.number;
        if (run->erased_at > sync->position.number)
            TRY(catalog_delete_run(sync->catalog, run->name));
        TRY((*slot)->is_erased ? CKPT_OK : put_run(sync, run));
    }
    TRY(has_deleted ? catalog_scrub(sync->catalog) : CKPT_OK);
    sync->position.number = state->number;
    struct checksum mark = mark_position(state->check, &sync->store->log);
    memcpy(sync->position.checksum, &mark, sizeof mark);
    return CKPT_OK;
}

static int update_rows(struct catalog_sync *sync, bool to_the_end)
{
    TRY(catalog_begin(sync->catalog, &sync->position, sync->wait_ms));
    int rc = sync->checks_file ? catalog_check(sync->catalog) : CKPT_OK;
    /* Another process may have taken the catalog past our state. */
    if (rc == CKPT_OK)
        rc = log_look_from(&sync->store->log, to_the_end ? UINT64_MAX : sync->position.number,
                           put_rows, sync, NULL);
    return catalog_end(sync->catalog, &sync->position, rc);
}

struct unindexed_checkpoints {
    const ckpt_table *names;
    ckpt_list *list;
};

static int look_up_unindexed(void *arg, struct state *state)
{
    struct unindexed_checkpoints *unindexed = arg;
    for (size_t row = 0; row < ckpt_table_rows(unindexed->names); row++) {
        const char *name = ckpt_table_get(unindexed->names, row, 0)->text;
        const char *hex = ckpt_table_get(unindexed->names, row, 1)->text;
        struct run_state *run = NULL;
        struct uid id;
        if (name && hex && text_to_bytes(&id, sizeof id, hex))
            TRY(state_find_run(&run, state, name));
        const struct checkpoint_state *checkpoint = run ? run_find(run, id) : NULL;
        if (checkpoint)
            TRY(list_add(unindexed->list, run, checkpoint));
    }
    return CKPT_OK;
}

struct catalog_chunks {
    VEC_MEMBERS(struct catalog_chunk);
};

static int collect_chunk(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    (void)piece;
    return VEC_PUSH((struct catalog_chunks *)arg, chunk_for_catalog(chunk));
}

/* A manifest that is damaged or gone gives what it can. */
static int put_chunks(struct catalog_sync *sync, const struct list_item *item)
{
    struct manifest_reader manifest;
    struct catalog_chunks chunks = {0};
    int rc =
        manifest_reader_open_whole(&manifest, sync->store->storage, item->save, &item->root, NULL);
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT)
        rc = manifest_reader_each_chunk(&manifest, collect_chunk, &chunks);
    manifest_reader_close(&manifest);
    if (rc == CKPT_OK)
        rc = catalog_add_chunks(sync->catalog, item->info.id, chunks.items, chunks.count);
    VEC_FREE(&chunks);
    return rc == CKPT_OK ? catalog_mark_indexed(sync->catalog, item->info.id) : rc;
}

/* Indexes a few manifests in one transaction, and says whether there may be more. */
static int update_some_chunks(bool *more, struct catalog_sync *sync)
{
    uint64_t reached = sync->position.number;
    TRY(catalog_begin(sync->catalog, &sync->position, sync->wait_ms));
    ckpt_table *names = NULL;
    struct unindexed_checkpoints unindexed = {0};
    int rc = sync->position.number >= reached
                 ? catalog_unindexed(sync->catalog, &names, MANIFESTS_AT_ONCE)
                 : fail(CKPT_ECORRUPT, "the catalog has lost rows that it had a moment ago");
    unindexed.names = names;
    if (rc == CKPT_OK)
        rc = list_new(&unindexed.list);
    if (rc == CKPT_OK)
        rc = log_look_from(&sync->store->log, sync->position.number, look_up_unindexed, &unindexed,
                           NULL);
    size_t done = 0;
    for (; rc == CKPT_OK && done < ckpt_list_count(unindexed.list); done++)
        if (done == 0 || check_deadline(sync) == CKPT_OK)
            rc = put_chunks(sync, &unindexed.list->checkpoints.items[done]);
    *more = done == MANIFESTS_AT_ONCE && check_deadline(sync) == CKPT_OK;
    ckpt_list_free(unindexed.list);
    ckpt_table_free(names);
    return catalog_end(sync->catalog, &sync->position, rc);
}

static int try_update(struct catalog_sync *sync, enum catalog_sync_depth depth, bool to_the_end)
{
    int rc = update_rows(sync, to_the_end);
    for (bool more = depth == CATALOG_SYNC_CHUNKS; rc == CKPT_OK && more;)
        rc = update_some_chunks(&more, sync);
    return rc;
}

/* After damage, the next transaction starts on a new file. */
static int update(struct catalog_sync *sync, enum catalog_sync_depth depth, bool to_the_end)
{
    int rc = try_update(sync, depth, to_the_end);
    return rc == CKPT_ECORRUPT ? try_update(sync, depth, to_the_end) : rc;
}

void catalog_sync_follow(ckpt_store *store, enum catalog_sync_depth depth)
{
    struct catalog_sync sync = {.store = store,
                                .catalog = store_catalog(store),
                                .wait_ms = BRIEF_WAIT_MS,
                                .deadline_ms = clock_steady_ms() + BRIEF_WORK_MS};
    if (!sync.catalog || store->far_behind || update(&sync, depth, false) != CKPT_EPENDING)
        return;
    /* An empty file is better than a damaged one, or none, which every listing would restore. */
    if (catalog_begin(sync.catalog, &sync.position, sync.wait_ms) == CKPT_OK)
        catalog_end(sync.catalog, &sync.position, CKPT_OK);
    store->far_behind = true;
    store_warn(store,
               "the catalog of %s is too far behind to catch up beside other work; any "
               "`chunkpoint sql` query rebuilds it",
               store_address(store));
}

/* For a store that store_catalog has given a catalog. */
static bool has_file(const ckpt_store *store)
{
    return store->catalog_path && access(store->catalog_path, F_OK) == 0;
}

static struct catalog_sync sync_without_deadline(ckpt_store *store)
{
    return (struct catalog_sync){.store = store,
                                 .catalog = store_catalog(store),
                                 .wait_ms = LONG_WAIT_MS,
                                 .deadline_ms = INT64_MAX};
}

static int update_if_present(ckpt_store *store, const char *folder)
{
    char *path = NULL;
    struct catalog_sync sync = sync_without_deadline(store);
    int rc = CKPT_OK;
    if (catalog_locate(&path, folder, store_address(store)) == CKPT_OK && access(path, F_OK) == 0 &&
        (rc = catalog_new(&sync.catalog, path)) == CKPT_OK) {
        sync.wait_ms = (int)store->options.timeout_ms;
        rc = update(&sync, CATALOG_SYNC_ROWS, false);
        catalog_free(sync.catalog);
    }
    mem_free(path);
    return rc;
}

int catalog_sync_forget(ckpt_store *store)
{
    const char *folder = storage_traits(store->storage)->local_folder;
    if (store_is_dry(store))
        return CKPT_OK;
    TRY(folder ? update_if_present(store, folder) : CKPT_OK);
    return update_if_present(store, NULL);
}

void catalog_sync_restore(ckpt_store *store)
{
    if (storage_traits(store->storage)->local_folder &&
        !(store->options.flags & CKPT_STORE_READ_ONLY) && store_catalog(store) &&
        store->catalog_path && !has_file(store))
        catalog_sync_follow(store, CATALOG_SYNC_ROWS);
}

static int put_rows_in_both(void *arg, struct state *state)
{
    struct catalog_sync *both = arg;
    TRY(put_rows(&both[0], state));
    return put_rows(&both[1], state);
}

/* One look at the log brings the two to the same record, whoever is appending to it. */
static int compare_catalogs(struct catalog_sync both[2])
{
    struct catalog_sync *kept = &both[0], *fresh = &both[1];
    TRY(catalog_begin(kept->catalog, &kept->position, kept->wait_ms));
    int rc = catalog_begin(fresh->catalog, &fresh->position, 0);
    if (rc == CKPT_OK) {
        rc = log_look(&kept->store->log, put_rows_in_both, both, NULL);
        rc = catalog_end(fresh->catalog, &fresh->position,
                         rc == CKPT_OK ? catalog_audit(kept->catalog, fresh->catalog) : rc);
    }
    return catalog_end(kept->catalog, &kept->position, rc);
}

bool catalog_sync_audit(ckpt_store *store)
{
    struct catalog_sync kept = sync_without_deadline(store), both[2] = {kept, kept};
    if (!kept.catalog || !has_file(store) || catalog_new(&both[1].catalog, NULL) != CKPT_OK)
        return false;
    bool damaged =
        update_rows(&both[1], true) == CKPT_OK && compare_catalogs(both) == CKPT_ECORRUPT;
    if (damaged) {
        store_warn(store,
                   "%s did not match the log, and is rebuilt: other SQLite clients may have read "
                   "wrong rows, but no checkpoint depends on it",
                   store->catalog_path);
        update(&both[0], CATALOG_SYNC_CHUNKS, true);
    }
    catalog_free(both[1].catalog);
    return damaged;
}

static int complete_in_private(struct catalog **spare, struct catalog_sync *sync,
                               enum catalog_sync_depth depth)
{
    TRY(catalog_new(spare, NULL));
    sync->catalog = *spare;
    return update(sync, depth, true);
}

static bool complete_in_store(struct catalog_sync *sync, enum catalog_sync_depth depth)
{
    if (!sync->catalog || update(sync, depth, true) != CKPT_OK)
        return false;
    sync->store->far_behind = false;
    return true;
}

int catalog_sync_complete(struct catalog **catalog, struct catalog **spare, ckpt_store *store,
                          enum catalog_sync_depth depth)
{
    *spare = NULL;
    struct catalog_sync sync = sync_without_deadline(store);
    int rc = complete_in_store(&sync, depth) ? CKPT_OK : complete_in_private(spare, &sync, depth);
    *catalog = sync.catalog;
    return rc;
}

static bool is_answer(int status)
{
    return status == CKPT_OK || status == CKPT_EINVAL || status == CKPT_ELIMIT ||
           status == CKPT_ENOMEM;
}

int ckpt_store_query(ckpt_table **table, ckpt_store *store, const char *sql)
{
    return ckpt_store_query_with(table, store, sql, NULL, 0);
}

int ckpt_store_query_with(ckpt_table **table, ckpt_store *store, const char *sql,
                          const ckpt_value *values, size_t count)
{
    REQUIRE(table);
    *table = NULL;
    TRY(store_check(store));
    REQUIRE(sql);
    REQUIRE(values || count == 0);
    struct catalog_statement statement = {sql, values, count};
    struct catalog_sync sync = sync_without_deadline(store);
    /* Damage that only the query meets has the file rebuilt for a second try. */
    for (int attempt = 0; attempt < 2 && complete_in_store(&sync, CATALOG_SYNC_ROWS); attempt++) {
        int rc = catalog_query(sync.catalog, table, statement, sync.position.number);
        if (is_answer(rc))
            return rc;
    }
    struct catalog *spare = NULL;
    int rc = complete_in_private(&spare, &sync, CATALOG_SYNC_ROWS);
    if (rc == CKPT_OK)
        rc = catalog_query(spare, table, statement, sync.position.number);
    catalog_free(spare);
    return rc;
}

int ckpt_store_catalog_path(const char **path, ckpt_store *store)
{
    REQUIRE(path);
    *path = NULL;
    TRY(store_check(store));
    struct catalog_sync sync = sync_without_deadline(store);
    if (!sync.catalog || !store->catalog_path)
        return fail(CKPT_ENOTFOUND,
                    "the store %s has no catalog file: it is still empty, or there is "
                    "no cache folder to put one in",
                    store_address(store));
    sync.checks_file = true; /* the client that reads it next has no checksums */
    TRY(update(&sync, CATALOG_SYNC_ROWS, true));
    *path = store->catalog_path;
    return CKPT_OK;
}
