/* Filling the index of chunks, inside a transaction.
 *
 * A checkpoint of a terabyte has a million chunks, whose checksums scatter them over more pages
 * than the cache holds. So rows are added and deleted only in the table's own order. Removing a
 * checkpoint, which a commit waits for, touches none of them. */
#include "base/map.h"
#include "base/table.h"
#include "catalog/handle.h"

#include <endian.h>
#include <string.h>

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

int catalog_unindexed(struct catalog *catalog, ckpt_table **table, size_t limit)
{
    static const char *const columns[] = {"run", "id"};
    TRY(table_new(table, columns, COUNT_OF(columns)));
    int rc = connection_each(&catalog->writer,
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

/* A chunk on its way into the table. */
struct pending_chunk {
    uint64_t order; /* the start of its checksum */
    int64_t pack;   /* a serial number */
    const struct catalog_chunk *chunk;
};

static int compare_pending_chunks(const void *a, const void *b)
{
    return COMPARE(((const struct pending_chunk *)a)->order,
                   ((const struct pending_chunk *)b)->order);
}

/* Notes that a checkpoint uses the pack of a chunk, and fills in the pack's serial number. */
static int use_pack(struct catalog *catalog, struct pending_chunk *chunk, int64_t checkpoint)
{
    TRY(catalog_change(catalog,
                       "INSERT INTO _packs(name, created_at)"
                       " SELECT ?, created_at FROM _checkpoints WHERE serial = ?"
                       " ON CONFLICT(name) DO UPDATE SET created_at = excluded.created_at"
                       " WHERE excluded.created_at < created_at",
                       WITH(AS_BYTES(chunk->chunk->pack), AS_INTEGER(checkpoint))));
    TRY(connection_integer(&catalog->writer, &chunk->pack,
                           "SELECT serial FROM _packs WHERE name = ?",
                           WITH(AS_BYTES(chunk->chunk->pack))));
    return catalog_change(catalog, "INSERT OR IGNORE INTO _uses VALUES(?, ?)",
                          WITH(AS_INTEGER(checkpoint), AS_INTEGER(chunk->pack)));
}

static int use_packs(struct catalog *catalog, struct pending_chunk *pending_chunks, size_t count,
                     int64_t checkpoint)
{
    struct map first_in_pack = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; i < count && rc == CKPT_OK; i++) {
        const struct catalog_chunk *chunk = pending_chunks[i].chunk;
        const struct pending_chunk *first =
            map_get(&first_in_pack, chunk->pack, sizeof chunk->pack);
        if (first)
            pending_chunks[i].pack = first->pack;
        else if ((rc = use_pack(catalog, &pending_chunks[i], checkpoint)) == CKPT_OK)
            rc = map_put(&first_in_pack, chunk->pack, sizeof chunk->pack, &pending_chunks[i]);
    }
    map_free(&first_in_pack);
    return rc;
}

/* A sweep reads every row, so it waits until the table has grown by half. */
static int sweep_if_due(struct catalog *catalog)
{
    int64_t due;
    TRY(connection_integer(&catalog->writer, &due, "SELECT added > kept / 2 FROM _tally", NULL));
    if (!due)
        return CKPT_OK;
    TRY(catalog_change(catalog, "DELETE FROM _chunks WHERE pack NOT IN (SELECT pack FROM _uses)",
                       NULL));
    TRY(catalog_change(catalog, "DELETE FROM _packs WHERE serial NOT IN (SELECT pack FROM _uses)",
                       NULL));
    return catalog_change(
        catalog, "UPDATE _tally SET kept = (SELECT count(*) FROM _chunks), added = 0", NULL);
}

static int insert_chunks(struct catalog *catalog, struct pending_chunk *pending_chunks,
                         size_t count)
{
    sort_items(pending_chunks, count, sizeof *pending_chunks, compare_pending_chunks);
    int64_t added = 0;
    for (size_t i = 0; i < count; i++) {
        const struct catalog_chunk *chunk = pending_chunks[i].chunk;
        TRY(catalog_change(catalog, "INSERT OR IGNORE INTO _chunks VALUES(?, ?, ?, ?, ?, ?, ?)",
                           WITH(AS_BYTES(chunk->checksum), AS_BYTES(chunk->id),
                                AS_INTEGER(pending_chunks[i].pack), AS_INTEGER(chunk->offset),
                                AS_INTEGER(chunk->stored_size), AS_INTEGER(chunk->codec),
                                AS_INTEGER(catalog_chunk_seal(chunk)))));
        added += sqlite3_changes(catalog->writer.handle);
    }
    return catalog_change(catalog, "UPDATE _tally SET added = added + ?", WITH(AS_INTEGER(added)));
}

int catalog_add_chunks(struct catalog *catalog, const char *id, const struct catalog_chunk *chunks,
                       size_t count)
{
    int64_t checkpoint;
    TRY(connection_integer(&catalog->writer, &checkpoint,
                           "SELECT serial FROM _checkpoints WHERE id = ? AND state <> 'removed'",
                           WITH(AS_TEXT(id))));
    /* Nothing would ever forget the chunks of a checkpoint that is gone already. */
    if (!checkpoint || count == 0)
        return CKPT_OK;
    struct pending_chunk *pending_chunks = mem_alloc(count, sizeof *pending_chunks);
    if (!pending_chunks)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < count; i++) {
        uint64_t start;
        memcpy(&start, chunks[i].checksum, sizeof start);
        pending_chunks[i] = (struct pending_chunk){.order = be64toh(start), .chunk = &chunks[i]};
    }
    /* The sweep then spares the packs that are taken over, and frees pages for the new rows. */
    int rc = use_packs(catalog, pending_chunks, count, checkpoint);
    if (rc == CKPT_OK)
        rc = sweep_if_due(catalog);
    if (rc == CKPT_OK)
        rc = insert_chunks(catalog, pending_chunks, count);
    mem_free(pending_chunks);
    return rc;
}

int catalog_mark_indexed(struct catalog *catalog, const char *id)
{
    return catalog_change(
        catalog, "UPDATE _checkpoints SET is_indexed = 1 WHERE id = ? AND state <> 'removed'",
        WITH(AS_TEXT(id)));
}
