/* Checking all of a catalog: its pages against their checksums, and its rows against those of a
 * catalog that has just been built, which also finds what was wrong when it was written. */
#include "catalog/handle.h"

#include <string.h>
#include <xxhash.h>

/* A sum, since the two catalogs got their rows in different orders. */
static int add_row(void *digest, sqlite3_stmt *row)
{
    uint64_t hash = 0;
    for (int column = 0; column < sqlite3_column_count(row); column++) {
        int type = sqlite3_column_type(row, column);
        double real = type == SQLITE_FLOAT ? sqlite3_column_double(row, column) : 0;
        const void *bytes = type == SQLITE_FLOAT ? &real : sqlite3_column_blob(row, column);
        size_t size =
            type == SQLITE_FLOAT ? sizeof real : (size_t)sqlite3_column_bytes(row, column);
        hash = XXH3_64bits_withSeed(bytes, bytes ? size : 0, hash + (uint64_t)type);
    }
    *(uint64_t *)digest += hash;
    return CKPT_OK;
}

static int compare_rows(struct connection *kept, struct connection *fresh, const char *sql)
{
    uint64_t found = 0, wanted = 0;
    TRY(connection_each(kept, sql, NULL, add_row, &found));
    TRY(connection_each(fresh, sql, NULL, add_row, &wanted));
    kept->corrupt |= found != wanted;
    return found == wanted ? CKPT_OK : fail(CKPT_ECORRUPT, "`%s` gives other rows", sql);
}

static int check_chunk(void *arg, sqlite3_stmt *row)
{
    (void)arg;
    struct catalog_chunk chunk;
    return catalog_read_chunk(&chunk, row);
}

int catalog_check(struct catalog *catalog)
{
    return catalog->files.database ? pagefile_check(&catalog->writer_file) : CKPT_OK;
}

int catalog_audit(struct catalog *catalog, struct catalog *fresh)
{
    static const char *const queries[] = {
        "SELECT type, name, tbl_name, sql FROM sqlite_master",
        "PRAGMA integrity_check(1)", /* for the indexes, which a scan of a view may not use */
        "SELECT * FROM checkpoints",
        "SELECT * FROM metrics",
        "SELECT * FROM nans",
        "SELECT * FROM best",
        "SELECT * FROM tags",
        "SELECT * FROM runs",
        "SELECT * FROM policies",
        "SELECT * FROM attachments"};
    TRY(catalog_check(catalog));
    for (size_t i = 0; i < COUNT_OF(queries); i++)
        TRY(compare_rows(&catalog->writer, &fresh->writer, queries[i]));
    return connection_each(&catalog->writer,
                           "SELECT " CHUNK_COLUMNS
                           " FROM _chunks k LEFT JOIN _packs p ON p.serial = k.pack",
                           NULL, check_chunk, NULL);
}
