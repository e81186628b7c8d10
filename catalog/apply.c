/* The changes that the engine makes, inside a transaction, to the rows behind the views. */
#include "catalog/handle.h"

#include <string.h>

/* Milliseconds since 1970 as ISO 8601 text, which also sorts by time. */
#define ISO_TIME(ms) "strftime('%Y-%m-%dT%H:%M:%fZ', " ms " / 1000.0, 'unixepoch')"

int catalog_clear(struct catalog *catalog)
{
    static const char *const deletions[] = {
        "DELETE FROM _chunks",  "DELETE FROM _packs",    "DELETE FROM _uses",
        "DELETE FROM _metrics", "DELETE FROM _metadata", "DELETE FROM _checkpoints",
        "DELETE FROM _tags",    "DELETE FROM _rules",    "DELETE FROM _best",
        "DELETE FROM _runs",    "DELETE FROM _nans"};
    for (size_t i = 0; i < COUNT_OF(deletions); i++)
        TRY(catalog_change(catalog, deletions[i], NULL));
    return catalog_change(catalog, "UPDATE _tally SET kept = 0, added = 0", NULL);
}

static int put_metrics(struct catalog *catalog, int64_t serial,
                       const struct catalog_metric *metrics, size_t count)
{
    TRY(catalog_change(catalog, "DELETE FROM _metrics WHERE checkpoint = ?",
                       WITH(AS_INTEGER(serial))));
    for (size_t i = 0; i < count; i++) {
        int64_t bits;
        memcpy(&bits, &metrics[i].value, sizeof bits);
        TRY(catalog_change(catalog, "INSERT OR REPLACE INTO _metrics VALUES(?, ?, ?, ?)",
                           WITH(AS_INTEGER(serial), AS_TEXT(metrics[i].name),
                                AS_REAL(metrics[i].value), AS_INTEGER(bits))));
    }
    return CKPT_OK;
}

int catalog_put_checkpoint(struct catalog *catalog, const struct catalog_checkpoint *checkpoint)
{
    // clang-format off
    static const char upsert[] =
        "INSERT INTO _checkpoints(id, run, step, generation, state, created_at, removed_at,"
        " logical_bytes, new_bytes, world_size, parent, base, attachment, save, revision,"
        " nan_count, live)"
        " VALUES(?1, ?2, ?3, ?4, ?5, " ISO_TIME("?6") ", " ISO_TIME("nullif(?7, 0)") ","
        " ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, nullif(?16, -1), ?5 = 'live')"
        " ON CONFLICT(id) DO UPDATE SET run = ?2, step = ?3, generation = ?4, state = ?5,"
        " created_at = excluded.created_at, removed_at = excluded.removed_at, logical_bytes = ?8,"
        " new_bytes = ?9, world_size = ?10, parent = ?11, base = ?12, attachment = ?13, save = ?14,"
        " revision = ?15, nan_count = excluded.nan_count, live = excluded.live";
    // clang-format on
    TRY(catalog_change(
        catalog, upsert,
        WITH(AS_TEXT(checkpoint->id), AS_TEXT(checkpoint->run), AS_INTEGER(checkpoint->step),
             AS_INTEGER(checkpoint->generation), AS_TEXT(checkpoint->state),
             AS_INTEGER(checkpoint->created_ms), AS_INTEGER(checkpoint->removed_ms),
             AS_INTEGER(checkpoint->logical_bytes), AS_INTEGER(checkpoint->new_bytes),
             AS_INTEGER(checkpoint->world_size), AS_TEXT(checkpoint->parent),
             AS_TEXT(checkpoint->base), AS_TEXT(checkpoint->attachment), AS_TEXT(checkpoint->save),
             AS_INTEGER(checkpoint->revision), AS_INTEGER(checkpoint->nan_count))));
    int64_t serial;
    TRY(connection_integer(&catalog->writer, &serial,
                           "SELECT serial FROM _checkpoints WHERE id = ?",
                           WITH(AS_TEXT(checkpoint->id))));
    if (checkpoint->metadata)
        TRY(catalog_change(catalog, "INSERT OR REPLACE INTO _metadata VALUES(?, ?)",
                           WITH(AS_INTEGER(serial), AS_TEXT(checkpoint->metadata))));
    for (size_t i = 0; i < checkpoint->nan_tensor_count; i++)
        TRY(catalog_change(catalog, "INSERT OR IGNORE INTO _nans VALUES(?, ?)",
                           WITH(AS_INTEGER(serial), AS_TEXT(checkpoint->nan_tensors[i]))));
    return put_metrics(catalog, serial, checkpoint->metrics, checkpoint->metric_count);
}

int catalog_put_run(struct catalog *catalog, const char *run, uint64_t generation)
{
    TRY(catalog_change(catalog, "DELETE FROM _tags WHERE run = ?", WITH(AS_TEXT(run))));
    TRY(catalog_change(catalog, "DELETE FROM _rules WHERE run = ?", WITH(AS_TEXT(run))));
    TRY(catalog_change(catalog, "DELETE FROM _best WHERE run = ?", WITH(AS_TEXT(run))));
    return catalog_change(catalog, "INSERT OR REPLACE INTO _runs VALUES(?, ?)",
                          WITH(AS_TEXT(run), AS_INTEGER(generation)));
}

#define OF_RUN " IN (SELECT serial FROM _checkpoints WHERE run = ?)"

int catalog_delete_run(struct catalog *catalog, const char *run)
{
    static const char *const deletions[] = {"DELETE FROM _uses WHERE checkpoint" OF_RUN,
                                            "DELETE FROM _metrics WHERE checkpoint" OF_RUN,
                                            "DELETE FROM _metadata WHERE checkpoint" OF_RUN,
                                            "DELETE FROM _nans WHERE checkpoint" OF_RUN,
                                            "DELETE FROM _checkpoints WHERE run = ?",
                                            "DELETE FROM _runs WHERE name = ?"};
    TRY(catalog_put_run(catalog, run, 0));
    for (size_t i = 0; i < COUNT_OF(deletions); i++)
        TRY(catalog_change(catalog, deletions[i], WITH(AS_TEXT(run))));
    return CKPT_OK;
}

/* SQLite zeroes the pages that it frees, but a page in use may keep copies of rows that have moved
 * to another. So the rows that stay are moved out and back, which frees every page. */
int catalog_scrub(struct catalog *catalog)
{
    static const char *const steps[] = {
        "INSERT INTO _scrubbed SELECT * FROM _metadata", "DELETE FROM _metadata",
        "INSERT INTO _metadata SELECT * FROM _scrubbed", "DELETE FROM _scrubbed"};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        TRY(catalog_change(catalog, steps[i], NULL));
    return CKPT_OK;
}

int catalog_add_tag(struct catalog *catalog, const char *run, const char *tag, const char *id)
{
    return catalog_change(catalog, "INSERT OR REPLACE INTO _tags VALUES(?, ?, ?)",
                          WITH(AS_TEXT(run), AS_TEXT(tag), AS_TEXT(id)));
}

int catalog_add_rule(struct catalog *catalog, const char *run, const char *rule)
{
    return catalog_change(catalog, "INSERT INTO _rules VALUES(?, ?)",
                          WITH(AS_TEXT(run), AS_TEXT(rule)));
}

int catalog_add_best(struct catalog *catalog, const char *run, const char *metric, const char *mode,
                     uint64_t rank, const char *id, double value)
{
    /* Of two rules on one metric and mode, the first is the one that defines "best". */
    return catalog_change(catalog, "INSERT OR IGNORE INTO _best VALUES(?, ?, ?, ?, ?, ?)",
                          WITH(AS_TEXT(run), AS_TEXT(metric), AS_TEXT(mode), AS_INTEGER(rank),
                               AS_TEXT(id), AS_REAL(value)));
}
