/* The changes that the engine makes inside a transaction. */
#include "base/table.h"
#include "catalog/handle.h"

#include <string.h>

/* Milliseconds since 1970 as ISO 8601 text, which also sorts by time. */
#define ISO_TIME(ms) "strftime('%Y-%m-%dT%H:%M:%fZ', " ms " / 1000.0, 'unixepoch')"

static int change(catalog *db, const char *sql, const parameter *parameters)
{
    /* SQLite rolls back by itself on a full disk. Later changes must not then commit one by one. */
    if (!db->writer.handle || sqlite3_get_autocommit(db->writer.handle))
        return fail(CKPT_EIO, "the catalog has no open transaction");
    return connection_run(&db->writer, sql, parameters);
}

int catalog_clear(catalog *db)
{
    static const char *const deletions[] = {"DELETE FROM _chunks",   "DELETE FROM _packs",
                                            "DELETE FROM _uses",     "DELETE FROM _metrics",
                                            "DELETE FROM _metadata", "DELETE FROM _checkpoints",
                                            "DELETE FROM _tags",     "DELETE FROM _rules",
                                            "DELETE FROM _best",     "DELETE FROM _runs"};
    for (size_t i = 0; i < COUNT_OF(deletions); i++)
        TRY(change(db, deletions[i], NULL));
    return CKPT_OK;
}

static int put_metrics(catalog *db, int64_t serial, const catalog_metric *metrics, size_t count)
{
    TRY(change(db, "DELETE FROM _metrics WHERE checkpoint = ?", WITH(AS_INTEGER(serial))));
    for (size_t i = 0; i < count; i++) {
        int64_t bits;
        memcpy(&bits, &metrics[i].value, sizeof bits);
        TRY(change(db, "INSERT OR REPLACE INTO _metrics VALUES(?, ?, ?, ?)",
                   WITH(AS_INTEGER(serial), AS_TEXT(metrics[i].name), AS_REAL(metrics[i].value),
                        AS_INTEGER(bits))));
    }
    return CKPT_OK;
}

int catalog_put_checkpoint(catalog *db, const catalog_checkpoint *row)
{
    // clang-format off
    static const char upsert[] =
        "INSERT INTO _checkpoints(id, run, step, generation, state, created_at, removed_at,"
        " logical_bytes, new_bytes, world_size, parent, base, attachment, save)"
        " VALUES(?1, ?2, ?3, ?4, ?5, " ISO_TIME("?6") ", " ISO_TIME("nullif(?7, 0)") ","
        " ?8, ?9, ?10, ?11, ?12, ?13, ?14)"
        " ON CONFLICT(id) DO UPDATE SET run = ?2, step = ?3, generation = ?4, state = ?5,"
        " created_at = excluded.created_at, removed_at = excluded.removed_at, logical_bytes = ?8,"
        " new_bytes = ?9, world_size = ?10, parent = ?11, base = ?12, attachment = ?13, save = ?14";
    // clang-format on
    TRY(change(db, upsert,
               WITH(AS_TEXT(row->id), AS_TEXT(row->run), AS_INTEGER(row->step),
                    AS_INTEGER(row->generation), AS_TEXT(row->state), AS_INTEGER(row->created_ms),
                    AS_INTEGER(row->removed_ms), AS_INTEGER(row->logical_bytes),
                    AS_INTEGER(row->new_bytes), AS_INTEGER(row->world_size), AS_TEXT(row->parent),
                    AS_TEXT(row->base), AS_TEXT(row->attachment), AS_TEXT(row->save))));
    int64_t serial;
    TRY(connection_integer(&db->writer, &serial, "SELECT serial FROM _checkpoints WHERE id = ?",
                           WITH(AS_TEXT(row->id))));
    if (row->metadata)
        TRY(change(db, "INSERT OR REPLACE INTO _metadata VALUES(?, ?)",
                   WITH(AS_INTEGER(serial), AS_TEXT(row->metadata))));
    return put_metrics(db, serial, row->metrics, row->metric_count);
}

int catalog_put_run(catalog *db, const char *run, uint64_t generation)
{
    TRY(change(db, "DELETE FROM _tags WHERE run = ?", WITH(AS_TEXT(run))));
    TRY(change(db, "DELETE FROM _rules WHERE run = ?", WITH(AS_TEXT(run))));
    TRY(change(db, "DELETE FROM _best WHERE run = ?", WITH(AS_TEXT(run))));
    return change(db, "INSERT OR REPLACE INTO _runs VALUES(?, ?)",
                  WITH(AS_TEXT(run), AS_INTEGER(generation)));
}

int catalog_add_tag(catalog *db, const char *run, const char *tag, const char *id)
{
    return change(db, "INSERT OR REPLACE INTO _tags VALUES(?, ?, ?)",
                  WITH(AS_TEXT(run), AS_TEXT(tag), AS_TEXT(id)));
}

int catalog_add_rule(catalog *db, const char *run, const char *rule)
{
    return change(db, "INSERT INTO _rules VALUES(?, ?)", WITH(AS_TEXT(run), AS_TEXT(rule)));
}

int catalog_add_best(catalog *db, const char *run, const char *metric, const char *mode,
                     uint64_t rank, const char *id, double value)
{
    /* Of two rules on one metric and mode, the first is the one that defines "best". */
    return change(db, "INSERT OR IGNORE INTO _best VALUES(?, ?, ?, ?, ?, ?)",
                  WITH(AS_TEXT(run), AS_TEXT(metric), AS_TEXT(mode), AS_INTEGER(rank), AS_TEXT(id),
                       AS_REAL(value)));
}

static int read_unindexed(void *table, sqlite3_stmt *row)
{
    const char *run = (const char *)sqlite3_column_text(row, 0);
    const char *id = (const char *)sqlite3_column_text(row, 1);
    if (!run || !id)
        return fail(CKPT_ECORRUPT, "the catalog has a checkpoint without a run or an id");
    table_add_text(table, run);
    table_add_text(table, id);
    return table_status(table);
}

int catalog_unindexed(catalog *db, ckpt_table **table, size_t limit)
{
    static const char *const columns[] = {"run", "id"};
    TRY(table_new(table, columns, COUNT_OF(columns)));
    int rc = connection_each(&db->writer,
                             "SELECT run, id FROM _checkpoints INDEXED BY _checkpoints_unindexed"
                             " WHERE is_indexed = 0 AND state <> 'removed'"
                             " ORDER BY created_at DESC, serial DESC LIMIT ?",
                             WITH(AS_INTEGER(min_u64(limit, INT64_MAX))), read_unindexed, *table);
    if (rc != CKPT_OK) {
        ckpt_table_free(*table);
        *table = NULL;
    }
    return rc;
}

/* Notes that a checkpoint uses the pack of `chunk`, and gives the pack's serial number. */
static int use_pack(catalog *db, int64_t *pack, int64_t checkpoint, const catalog_chunk *chunk)
{
    TRY(change(db,
               "INSERT INTO _packs(name, created_at)"
               " SELECT ?, created_at FROM _checkpoints WHERE serial = ?"
               " ON CONFLICT(name) DO UPDATE SET created_at = excluded.created_at"
               " WHERE excluded.created_at < created_at",
               WITH(AS_BYTES(chunk->pack), AS_INTEGER(checkpoint))));
    TRY(connection_integer(&db->writer, pack, "SELECT serial FROM _packs WHERE name = ?",
                           WITH(AS_BYTES(chunk->pack))));
    return change(db, "INSERT OR IGNORE INTO _uses VALUES(?, ?)",
                  WITH(AS_INTEGER(checkpoint), AS_INTEGER(*pack)));
}

int catalog_add_chunks(catalog *db, const char *id, const catalog_chunk *chunks, size_t count)
{
    int64_t checkpoint, pack = 0;
    TRY(connection_integer(&db->writer, &checkpoint,
                           "SELECT serial FROM _checkpoints WHERE id = ? AND state <> 'removed'",
                           WITH(AS_TEXT(id))));
    /* Nothing would ever forget the chunks of a checkpoint that is gone already. */
    for (size_t i = 0; checkpoint && i < count; i++) {
        const catalog_chunk *chunk = &chunks[i];
        if (i == 0 || memcmp(chunk->pack, chunks[i - 1].pack, sizeof chunk->pack) != 0)
            TRY(use_pack(db, &pack, checkpoint, chunk));
        TRY(change(db, "INSERT OR IGNORE INTO _chunks VALUES(?, ?, ?, ?, ?, ?)",
                   WITH(AS_BYTES(chunk->address), AS_INTEGER(pack), AS_INTEGER(chunk->offset),
                        AS_INTEGER(chunk->stored_size), AS_INTEGER(chunk->codec),
                        AS_INTEGER(catalog_chunk_seal(chunk)))));
    }
    return CKPT_OK;
}

int catalog_mark_indexed(catalog *db, const char *id)
{
    return change(db, "UPDATE _checkpoints SET is_indexed = 1 WHERE id = ? AND state <> 'removed'",
                  WITH(AS_TEXT(id)));
}
