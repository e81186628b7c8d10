#include "engine/store/catalog_sync.h"

#include "base/text.h"
#include "engine/pipeline/dedup.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/state/retention.h"
#include "engine/store/list.h"

#include <string.h>
#include <unistd.h>

enum {
    BRIEF_WAIT_MS = 50,
    BRIEF_WORK_MS = 3000,
    PATIENT_WAIT_MS = 1000,
    MANIFESTS_AT_ONCE = 32
};

struct catalog *store_catalog(ckpt_store *store)
{
    const ckpt_backend_traits *traits = storage_traits(store->io);
    bool inside = !(store->options.flags & CKPT_STORE_READ_ONLY) && store->format <= FORMAT_VERSION;
    pthread_mutex_lock(&store->lock);
    if (!store->index && store->format != 0) {
        if (!store->index_path)
            catalog_locate(&store->index_path, inside ? traits->local_folder : NULL,
                           traits->address);
        catalog_new(&store->index, store->index_path);
    }
    struct catalog *db = store->index;
    pthread_mutex_unlock(&store->lock);
    return db;
}

struct catalog_sync {
    ckpt_store *store;
    struct catalog *db;
    int wait_ms;
    int64_t deadline_ms;
    bool checks_file; /* all of it, and not only what the update reads */
    struct catalog_position position;
};

static int check_deadline(const struct catalog_sync *job)
{
    if (clock_steady_ms() < job->deadline_ms)
        return CKPT_OK;
    return fail(CKPT_EPENDING, "the catalog is far behind");
}

static int put_checkpoint(struct catalog_sync *job, const struct run_state *run,
                          const struct checkpoint_state *saved, struct arena *memory)
{
    static const char *const states[] = {"live", "damaged", "removed"};
    const struct summary *facts = &saved->facts;
    struct uid_text id = uid_hex(facts->id), parent = uid_hex(facts->parent),
                    base = uid_hex(facts->base), save = uid_hex(saved->held.save);
    const char *metadata = "";
    if (saved->metadata_at > job->position.number)
        TRY(metadata_read(&metadata, job->store->io, saved->metadata_at, facts->id,
                          saved->held.save, memory));
    struct catalog_metric *metrics = arena_alloc(memory, facts->metrics.count, sizeof *metrics);
    if (!metrics)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < facts->metrics.count; i++)
        metrics[i] =
            (struct catalog_metric){facts->metrics.items[i].name, facts->metrics.items[i].value};
    struct catalog_checkpoint row = {
        .id = id.text,
        .run = run->name,
        .step = facts->step,
        .generation = facts->generation,
        .revision = facts->revision,
        .state = states[saved->state],
        .created_ms = facts->created_ms,
        .removed_ms = saved->removed_ms,
        .logical_bytes = facts->logical_bytes,
        .new_bytes = facts->new_bytes,
        .world_size = facts->world_size,
        .parent = uid_is_set(facts->parent) ? parent.text : NULL,
        .base = uid_is_set(facts->base) ? base.text : NULL,
        .attachment = *facts->attachment ? facts->attachment : NULL,
        .metadata = *metadata ? metadata : NULL,
        .metrics = metrics,
        .metric_count = facts->metrics.count,
        .save = save.text,
    };
    return catalog_put_checkpoint(job->db, &row);
}

static int put_if_changed(struct catalog_sync *job, const struct run_state *run,
                          const struct checkpoint_state *saved)
{
    if (saved->changed_at <= job->position.number)
        return CKPT_OK;
    TRY(check_deadline(job));
    struct arena memory = {0};
    int rc = put_checkpoint(job, run, saved, &memory);
    arena_free(&memory);
    return rc;
}

static int put_rule(struct catalog *db, const struct run_state *run, const ckpt_rule *rule)
{
    TRY(catalog_add_rule(db, run->name, rule_label(rule).text));
    struct ranking best = {0};
    int rc = rule_ranks(rule) ? retention_rank(&best, run, rule) : CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < best.count; i++)
        rc = catalog_add_best(db, run->name, rule->metric,
                              rule->kind == CKPT_KEEP_LOWEST ? "min" : "max", i + 1,
                              uid_hex(best.items[i].facts->id).text, best.items[i].value);
    VEC_FREE(&best);
    return rc;
}

static int put_run(struct catalog_sync *job, const struct run_state *run)
{
    TRY(catalog_put_run(job->db, run->name, run->generation));
    VEC_EACH (saved, &run->checkpoints)
        TRY(put_if_changed(job, run, saved));
    VEC_EACH (attached, &run->attachments)
        TRY(put_if_changed(job, run, attached));
    VEC_EACH (each, &run->tags)
        TRY(catalog_add_tag(job->db, run->name, each->name, uid_hex(each->id).text));
    for (size_t i = 0; i < run->rules.count; i++)
        TRY(put_rule(job->db, run, &run->rules.rules[i]));
    return CKPT_OK;
}

/* A damaged log hides records. Marking the position with the damage has the catalog rebuilt by a
 * reader that sees them, from a snapshot or once they are put back. The same goes for a state that
 * has had a record which the log lacks. */
static struct checksum mark_position(struct checksum record_check, const struct store_log *log)
{
    const struct state *now = &log->now;
    record_check.bytes[sizeof now->broken_at] ^= log->pretends;
    for (size_t i = 0; i < sizeof now->broken_at; i++)
        record_check.bytes[i] ^= (uint8_t)(now->broken_at >> 8 * i);
    return record_check;
}

/* Whether the catalog's position is a record of this log, with no repair since. */
static int is_on_log(bool *on, const struct catalog_sync *job, const struct state *now)
{
    uint64_t number = job->position.number;
    struct checksum found = now->check;
    *on = number <= now->number && number >= now->reset_at;
    if (*on && number > 0 && number < now->number) {
        struct record change;
        struct buffer object = {0};
        int rc = log_read(&change, &object, job->store->io, number, NULL);
        found = rc == CKPT_OK ? envelope_checksum(&object) : (struct checksum){0};
        record_free(&change);
        buffer_free(&object);
        TRY(rc == CKPT_ECORRUPT ? CKPT_OK : rc);
    }
    found = mark_position(found, &job->store->log);
    *on &= number == 0 || memcmp(&found, job->position.checksum, sizeof found) == 0;
    return CKPT_OK;
}

static int put_rows(void *arg, struct state *now)
{
    struct catalog_sync *job = arg;
    bool on;
    TRY(is_on_log(&on, job, now));
    if (!on) {
        TRY(catalog_clear(job->db));
        job->position.number = 0;
    }
    VEC_EACH (slot, &now->runs) {
        struct run_state *run;
        if ((*slot)->changed_at <= job->position.number)
            continue;
        TRY(state_open_run(&run, now, *slot));
        TRY(put_run(job, run));
    }
    job->position.number = now->number;
    struct checksum mark = mark_position(now->check, &job->store->log);
    memcpy(job->position.checksum, &mark, sizeof mark);
    return CKPT_OK;
}

static int update_rows(struct catalog_sync *job, bool to_the_end)
{
    TRY(catalog_begin(job->db, &job->position, job->wait_ms));
    int rc = job->checks_file ? catalog_check(job->db) : CKPT_OK;
    /* Another process may have taken the catalog past our state. */
    if (rc == CKPT_OK)
        rc = log_look_from(&job->store->log, to_the_end ? UINT64_MAX : job->position.number,
                           put_rows, job, NULL);
    return catalog_end(job->db, &job->position, rc);
}

struct unindexed_checkpoints {
    const ckpt_table *names;
    ckpt_list *list;
};

static int look_up_unindexed(void *arg, struct state *now)
{
    struct unindexed_checkpoints *job = arg;
    for (size_t row = 0; row < ckpt_table_rows(job->names); row++) {
        const char *name = ckpt_table_get(job->names, row, 0)->text;
        const char *hex = ckpt_table_get(job->names, row, 1)->text;
        struct run_state *run = NULL;
        struct uid id;
        if (name && hex && text_to_bytes(&id, sizeof id, hex))
            TRY(state_find_run(&run, now, name));
        const struct checkpoint_state *saved = run ? run_find(run, id) : NULL;
        if (saved)
            TRY(list_add(job->list, run, saved));
    }
    return CKPT_OK;
}

struct catalog_chunks {
    VEC_MEMBERS(struct catalog_chunk);
};

static int collect_chunk(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    (void)piece;
    return VEC_PUSH((struct catalog_chunks *)arg, chunk_for_catalog(row));
}

/* A manifest that is damaged or gone gives what it can. */
static int put_chunks(struct catalog_sync *job, const struct list_item *one)
{
    struct manifest_reader stored;
    struct catalog_chunks chunks = {0};
    int rc = manifest_reader_open_whole(&stored, job->store->io, one->save, &one->root, NULL);
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT)
        rc = manifest_reader_each_chunk(&stored, collect_chunk, &chunks);
    manifest_reader_close(&stored);
    if (rc == CKPT_OK)
        rc = catalog_add_chunks(job->db, one->info.id, chunks.items, chunks.count);
    VEC_FREE(&chunks);
    return rc == CKPT_OK ? catalog_mark_indexed(job->db, one->info.id) : rc;
}

/* Indexes a few manifests in one transaction, and says whether there may be more. */
static int update_some_chunks(bool *more, struct catalog_sync *job)
{
    uint64_t reached = job->position.number;
    TRY(catalog_begin(job->db, &job->position, job->wait_ms));
    ckpt_table *names = NULL;
    struct unindexed_checkpoints found = {0};
    int rc = job->position.number >= reached
                 ? catalog_unindexed(job->db, &names, MANIFESTS_AT_ONCE)
                 : fail(CKPT_ECORRUPT, "the catalog has lost rows that it had a moment ago");
    found.names = names;
    if (rc == CKPT_OK)
        rc = list_new(&found.list);
    if (rc == CKPT_OK)
        rc = log_look_from(&job->store->log, job->position.number, look_up_unindexed, &found, NULL);
    size_t done = 0;
    for (; rc == CKPT_OK && done < ckpt_list_count(found.list); done++)
        if (done == 0 || check_deadline(job) == CKPT_OK)
            rc = put_chunks(job, &found.list->checkpoints.items[done]);
    *more = done == MANIFESTS_AT_ONCE && check_deadline(job) == CKPT_OK;
    ckpt_list_free(found.list);
    ckpt_table_free(names);
    return catalog_end(job->db, &job->position, rc);
}

static int try_update(struct catalog_sync *job, enum catalog_sync_depth depth, bool to_the_end)
{
    int rc = update_rows(job, to_the_end);
    for (bool more = depth == CATALOG_SYNC_CHUNKS; rc == CKPT_OK && more;)
        rc = update_some_chunks(&more, job);
    return rc;
}

/* After damage, the next transaction starts on a new file. */
static int update(struct catalog_sync *job, enum catalog_sync_depth depth, bool to_the_end)
{
    int rc = try_update(job, depth, to_the_end);
    return rc == CKPT_ECORRUPT ? try_update(job, depth, to_the_end) : rc;
}

void catalog_sync_follow(ckpt_store *store, enum catalog_sync_depth depth)
{
    struct catalog_sync job = {.store = store,
                               .db = store_catalog(store),
                               .wait_ms = BRIEF_WAIT_MS,
                               .deadline_ms = clock_steady_ms() + BRIEF_WORK_MS};
    if (!job.db || store->far_behind || update(&job, depth, false) != CKPT_EPENDING)
        return;
    /* An empty file is better than a damaged one, or none, which every listing would restore. */
    if (catalog_begin(job.db, &job.position, job.wait_ms) == CKPT_OK)
        catalog_end(job.db, &job.position, CKPT_OK);
    store->far_behind = true;
    store_warn(store,
               "the catalog of %s is too far behind to catch up beside other work; any "
               "`chunkpoint sql` query rebuilds it",
               store_address(store));
}

/* For a store that store_catalog has given a catalog. */
static bool has_file(const ckpt_store *store)
{
    return store->index_path && access(store->index_path, F_OK) == 0;
}

static struct catalog_sync patiently(ckpt_store *store)
{
    return (struct catalog_sync){.store = store,
                                 .db = store_catalog(store),
                                 .wait_ms = PATIENT_WAIT_MS,
                                 .deadline_ms = INT64_MAX};
}

void catalog_sync_restore(ckpt_store *store)
{
    if (storage_traits(store->io)->local_folder && !(store->options.flags & CKPT_STORE_READ_ONLY) &&
        store_catalog(store) && store->index_path && !has_file(store))
        catalog_sync_follow(store, CATALOG_SYNC_ROWS);
}

static int put_rows_in_both(void *arg, struct state *now)
{
    struct catalog_sync *both = arg;
    TRY(put_rows(&both[0], now));
    return put_rows(&both[1], now);
}

/* One look at the log brings the two to the same record, whoever is appending to it. */
static int compare_catalogs(struct catalog_sync both[2])
{
    struct catalog_sync *kept = &both[0], *fresh = &both[1];
    TRY(catalog_begin(kept->db, &kept->position, kept->wait_ms));
    int rc = catalog_begin(fresh->db, &fresh->position, 0);
    if (rc == CKPT_OK) {
        rc = log_look(&kept->store->log, put_rows_in_both, both, NULL);
        rc = catalog_end(fresh->db, &fresh->position,
                         rc == CKPT_OK ? catalog_audit(kept->db, fresh->db) : rc);
    }
    return catalog_end(kept->db, &kept->position, rc);
}

bool catalog_sync_audit(ckpt_store *store)
{
    struct catalog_sync kept = patiently(store), both[2] = {kept, kept};
    if (!kept.db || !has_file(store) || catalog_new(&both[1].db, NULL) != CKPT_OK)
        return false;
    bool rotten = update_rows(&both[1], true) == CKPT_OK && compare_catalogs(both) == CKPT_ECORRUPT;
    if (rotten) {
        store_warn(store,
                   "%s did not match the log, and is rebuilt: other SQLite clients may have read "
                   "wrong rows, but no checkpoint depends on it",
                   store->index_path);
        update(&both[0], CATALOG_SYNC_CHUNKS, true);
    }
    catalog_free(both[1].db);
    return rotten;
}

static int complete_in_private(struct catalog **spare, struct catalog_sync *job,
                               enum catalog_sync_depth depth)
{
    TRY(catalog_new(spare, NULL));
    job->db = *spare;
    return update(job, depth, true);
}

static bool complete_in_store(struct catalog_sync *job, enum catalog_sync_depth depth)
{
    if (!job->db || update(job, depth, true) != CKPT_OK)
        return false;
    job->store->far_behind = false;
    return true;
}

int catalog_sync_complete(struct catalog **db, struct catalog **spare, ckpt_store *store,
                          enum catalog_sync_depth depth)
{
    *spare = NULL;
    struct catalog_sync job = patiently(store);
    int rc = complete_in_store(&job, depth) ? CKPT_OK : complete_in_private(spare, &job, depth);
    *db = job.db;
    return rc;
}

static bool is_answer(int status)
{
    return status == CKPT_OK || status == CKPT_EINVAL || status == CKPT_ELIMIT ||
           status == CKPT_ENOMEM;
}

int ckpt_store_query(ckpt_table **table, ckpt_store *store, const char *sql)
{
    REQUIRE(table);
    *table = NULL;
    TRY(store_check(store));
    REQUIRE(sql);
    struct catalog_sync job = patiently(store);
    /* Damage that only the query meets has the file rebuilt for a second try. */
    for (int attempt = 0; attempt < 2 && complete_in_store(&job, CATALOG_SYNC_ROWS); attempt++) {
        int rc = catalog_query(job.db, table, sql, job.position.number);
        if (is_answer(rc))
            return rc;
    }
    struct catalog *spare = NULL;
    int rc = complete_in_private(&spare, &job, CATALOG_SYNC_ROWS);
    if (rc == CKPT_OK)
        rc = catalog_query(spare, table, sql, job.position.number);
    catalog_free(spare);
    return rc;
}

int ckpt_store_catalog_path(const char **path, ckpt_store *store)
{
    REQUIRE(path);
    *path = NULL;
    TRY(store_check(store));
    struct catalog_sync job = patiently(store);
    if (!job.db || !store->index_path)
        return fail(CKPT_ENOTFOUND,
                    "the store %s has no catalog file: it is still empty, or there is "
                    "no cache folder to put one in",
                    store_address(store));
    job.checks_file = true; /* the client that reads it next has no checksums */
    TRY(update(&job, CATALOG_SYNC_ROWS, true));
    *path = store->index_path;
    return CKPT_OK;
}
