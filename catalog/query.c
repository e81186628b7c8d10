/* Reading the catalog: finding chunks, and running a user's statement.
 *
 * Chunks are found through a connection that stays open, and each statement gets one of its own, so
 * neither waits for the other or for a transaction. A private catalog lends its only connection. */
#include "base/table.h"
#include "base/text.h"
#include "catalog/handle.h"
#include "catalog/schema.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <xxhash.h>

enum {
    QUERY_WAIT_MS = 5000,
    COMMIT_WAIT_MS = 1000,
    LOOKUP_TRUST_MS = 100,
    INSTRUCTIONS_PER_CLOCK_CHECK = 100000
};

/* Holds the file, so that no commit changes it in place, until pagefile_let_go. */
static int open_reader(struct catalog *catalog, struct connection *connection,
                       struct pagefile *pagefile, int wait_ms)
{
    TRY(pagefile_open_and_hold(pagefile, &catalog->files, clock_steady_ms() + wait_ms));
    TRY(connection_open(connection, pagefile, SQLITE_OPEN_READONLY));
    return schema_check(connection);
}

/* ---- Finding chunks ---- */

struct search {
    const struct catalog_chunk *wanted;
    struct catalog_hit *hits;
    size_t count, capacity;
};

uint32_t catalog_chunk_seal(const struct catalog_chunk *chunk)
{
    return XXH32(chunk, offsetof(struct catalog_chunk, codec) + sizeof chunk->codec, 0);
}

int catalog_read_chunk(struct catalog_chunk *chunk, sqlite3_stmt *row)
{
    chunk->offset = (uint32_t)sqlite3_column_int64(row, 2);
    chunk->stored_size = (uint32_t)sqlite3_column_int64(row, 3);
    chunk->codec = (uint8_t)sqlite3_column_int(row, 4);
    if (row_bytes(chunk->checksum, sizeof chunk->checksum, row, 0) &&
        row_bytes(chunk->id, sizeof chunk->id, row, 6) &&
        row_bytes(chunk->pack, sizeof chunk->pack, row, 1) &&
        sqlite3_column_int64(row, 5) == catalog_chunk_seal(chunk))
        return CKPT_OK;
    return fail(CKPT_ECORRUPT, "the catalog has a malformed chunk");
}

static int read_hit(void *arg, sqlite3_stmt *row)
{
    struct search *search = arg;
    if (search->count == search->capacity)
        return CKPT_OK;
    struct catalog_hit *hit = &search->hits[search->count++];
    const unsigned char *run = sqlite3_column_text(row, 7);
    if (!run)
        return fail(CKPT_ECORRUPT, "the catalog has a chunk that no run uses");
    snprintf(hit->run, sizeof hit->run, "%s", run);
    return catalog_read_chunk(&hit->chunk, row);
}

static int find(struct connection *connection, struct search *search)
{
    /* Most lookups miss, and need not pay for setting up a sort. */
    int64_t known;
    TRY(connection_integer(connection, &known, "SELECT 1 FROM _chunks WHERE checksum = ? LIMIT 1",
                           WITH(AS_BYTES(search->wanted->checksum))));
    if (!known)
        return CKPT_OK;
    return connection_each(
        connection,
        "SELECT " CHUNK_COLUMNS ","
        " (SELECT run FROM _uses u CROSS JOIN _checkpoints c"
        "  ON c.serial = u.checkpoint WHERE u.pack = k.pack"
        "  ORDER BY u.checkpoint DESC LIMIT 1)"
        " FROM _chunks k CROSS JOIN _packs p ON p.serial = k.pack"
        " WHERE k.checksum = ? AND EXISTS (SELECT 1 FROM _uses WHERE pack = k.pack)"
        " ORDER BY k.id = ? DESC, p.created_at DESC, p.serial DESC",
        WITH(AS_BYTES(search->wanted->checksum), AS_BYTES(search->wanted->id)), read_hit, search);
}

/* Asking after the file would double the cost of a lookup, and a replaced one still gives hints. */
static bool lookup_is_current(struct catalog *catalog)
{
    int64_t now_ms = clock_steady_ms();
    if (now_ms < atomic_load(&catalog->lookup_trusted_until_ms))
        return true;
    atomic_store(&catalog->lookup_trusted_until_ms, now_ms + LOOKUP_TRUST_MS);
    return pagefile_is_untouched(&catalog->lookup_file);
}

/* Opening costs many lookups, and a save may make a million. So damage is met only once. */
static int open_and_find(struct catalog *catalog, struct search *search)
{
    struct stat named;
    uint64_t stamp = lstat(catalog->files.database, &named) == 0 ? checksum_stamp(&named) : 0;
    if (stamp && stamp == atomic_load(&catalog->lookup_damage))
        return fail(CKPT_ECORRUPT, "catalog %s is still damaged", catalog->files.database);
    int rc = open_reader(catalog, &catalog->lookup, &catalog->lookup_file,
                         catalog->lookup_timed_out ? 0 : COMMIT_WAIT_MS);
    catalog->lookup_timed_out = rc == CKPT_ECONFLICT;
    if (rc == CKPT_OK)
        rc = find(&catalog->lookup, search);
    if (rc == CKPT_ECORRUPT)
        atomic_store(&catalog->lookup_damage, stamp);
    if (rc == CKPT_OK)
        pagefile_let_go(&catalog->lookup_file);
    else
        catalog_disconnect(catalog, &catalog->lookup, &catalog->lookup_file);
    return rc;
}

/* The first try takes no lock. A commit since the lookup connection was opened makes it fail a
 * checksum, so only a failure of the second means damage. */
static int find_in_file(struct catalog *catalog, struct search *search)
{
    if (catalog->lookup.handle && lookup_is_current(catalog) &&
        find(&catalog->lookup, search) == CKPT_OK)
        return CKPT_OK;
    connection_close(&catalog->lookup);
    pagefile_close(&catalog->lookup_file);
    search->count = 0;
    return open_and_find(catalog, search);
}

static int find_in_private(struct catalog *catalog, struct search *search)
{
    TRY(catalog_hold_writer(catalog, 0));
    int rc = catalog->writer.handle ? find(&catalog->writer, search) : CKPT_OK;
    pthread_mutex_unlock(&catalog->writing);
    return rc;
}

int catalog_find_chunk(size_t *count, struct catalog *catalog, const struct catalog_chunk *wanted,
                       struct catalog_hit *hits, size_t capacity)
{
    *count = 0;
    TRY(fork_check(catalog->owner));
    TRY(connection_enter());
    struct search search = {.wanted = wanted, .hits = hits, .capacity = capacity};
    pthread_mutex_lock(&catalog->lookup_lock);
    int rc = catalog->files.database ? find_in_file(catalog, &search)
                                     : find_in_private(catalog, &search);
    pthread_mutex_unlock(&catalog->lookup_lock);
    connection_leave();
    *count = rc == CKPT_OK ? search.count : 0;
    return rc;
}

/* ---- A user's statement ---- */

static bool is_one_of(const char *name, const char *const *names)
{
    while (*names && strcasecmp(name, *names) != 0)
        names++;
    return *names != NULL;
}

static int authorize(void *refused, int action, const char *first, const char *second,
                     const char *database, const char *view)
{
    static const char *const describing[] = {"table_info", "table_xinfo", "table_list", NULL};
    static const char *const unsafe[] = {"load_extension", "fts3_tokenizer", NULL};
    (void)database, (void)view;
    bool allowed = action == SQLITE_SELECT || action == SQLITE_READ || action == SQLITE_RECURSIVE ||
                   (action == SQLITE_FUNCTION && !is_one_of(second, unsafe)) ||
                   (action == SQLITE_PRAGMA && is_one_of(first, describing)) ||
                   /* SQLite asks this when it first sets up a function such as json_each. */
                   (action == SQLITE_UPDATE && strcmp(first, "sqlite_master") == 0);
    *(bool *)refused |= !allowed;
    return allowed ? SQLITE_OK : SQLITE_DENY;
}

static int is_late(void *deadline_ms)
{
    return clock_steady_ms() > *(int64_t *)deadline_ms;
}

static int fail_not_reading(void)
{
    return fail(CKPT_EINVAL, "SQL: the catalog is read-only, and a query can only select from it");
}

/* Tells a fault in the statement from one in the file. */
static int fail_statement(struct connection *connection, int code)
{
    const char *cause = sqlite3_errmsg(connection->handle);
    if (code == SQLITE_INTERRUPT)
        return fail(CKPT_ELIMIT, "SQL: the query ran for over %d seconds", CATALOG_QUERY_SECONDS);
    if (code == SQLITE_TOOBIG)
        return fail(CKPT_ELIMIT, "SQL: %s: the limit of a value is %d MiB", cause,
                    LONGEST_VALUE >> 20);
    if (code != SQLITE_ERROR && code != SQLITE_MISMATCH && code != SQLITE_AUTH)
        return connection_fail(connection, code);
    if (text_starts_with(cause, "no such table") || text_starts_with(cause, "no such column"))
        return fail(CKPT_EINVAL, "SQL: %s (the views are %s; PRAGMA table_info(VIEW) has columns)",
                    cause, schema_view_names);
    return fail(CKPT_EINVAL, "SQL: %s", cause);
}

static int prepare_one(struct connection *connection, sqlite3_stmt **prepared, const char *sql)
{
    const char *rest = NULL;
    int code = sqlite3_prepare_v2(connection->handle, sql, -1, prepared, &rest);
    if (code != SQLITE_OK)
        return fail_statement(connection, code);
    if (!*prepared)
        return fail(CKPT_EINVAL, "SQL: the query is empty");
    if (!sqlite3_stmt_readonly(*prepared)) /* the authorizer is not asked about VACUUM */
        return fail_not_reading();
    sqlite3_stmt *second = NULL;
    bool alone =
        sqlite3_prepare_v2(connection->handle, rest, -1, &second, NULL) == SQLITE_OK && !second;
    sqlite3_finalize(second);
    return alone ? CKPT_OK : fail(CKPT_EINVAL, "SQL: a query is one statement, and more follows");
}

static int bind_values(struct connection *connection, sqlite3_stmt *prepared,
                       struct catalog_statement statement)
{
    int count = sqlite3_bind_parameter_count(prepared), code = SQLITE_OK;
    if ((size_t)count != statement.count)
        return fail(CKPT_EINVAL, "SQL: the query has %d parameter%s, and was given %zu value%s",
                    count, count == 1 ? "" : "s", statement.count, statement.count == 1 ? "" : "s");
    for (int i = 0; code == SQLITE_OK && i < count; i++) {
        const ckpt_value *value = &statement.values[i];
        if (value->type == CKPT_VALUE_INTEGER)
            code = sqlite3_bind_int64(prepared, i + 1, value->integer);
        else if (value->type == CKPT_VALUE_REAL)
            code = sqlite3_bind_double(prepared, i + 1, value->real);
        else if (value->type == CKPT_VALUE_TEXT && value->text)
            code = sqlite3_bind_text(prepared, i + 1, value->text, -1, SQLITE_STATIC);
        else if (value->type != CKPT_VALUE_NULL)
            return fail(CKPT_EINVAL, "SQL: value %d is neither null, a number nor text", i + 1);
    }
    return code == SQLITE_OK ? CKPT_OK : fail_statement(connection, code);
}

static int new_result(ckpt_table **table, sqlite3_stmt *prepared)
{
    int columns = sqlite3_column_count(prepared);
    const char **names = (const char **)mem_alloc((size_t)columns, sizeof *names);
    int rc = names ? CKPT_OK : CKPT_ENOMEM;
    for (int i = 0; rc == CKPT_OK && i < columns; i++) {
        names[i] = sqlite3_column_name(prepared, i);
        if (!names[i])
            rc = fail(CKPT_ENOMEM, "out of memory");
        else if (!text_is_utf8(names[i]))
            rc = fail(CKPT_EINVAL, "SQL: the name of column %d is not UTF-8", i + 1);
    }
    if (rc == CKPT_OK)
        rc = table_new(table, names, (size_t)columns);
    mem_free((void *)names);
    return rc;
}

/* A table's text is UTF-8 without NULs. Other text is shown in hex, as blobs are. */
static int add_bytes(ckpt_table *table, size_t *used, sqlite3_stmt *row, int column)
{
    bool is_text = sqlite3_column_type(row, column) == SQLITE_TEXT;
    const char *bytes =
        is_text ? (const void *)sqlite3_column_text(row, column) : sqlite3_column_blob(row, column);
    size_t size = (size_t)sqlite3_column_bytes(row, column);
    if (!bytes && (is_text || size > 0))
        return fail(CKPT_ENOMEM, "out of memory");
    if (is_text && strlen(bytes) == size && text_is_utf8(bytes)) {
        *used += size + 1;
        table_add_text(table, bytes);
        return CKPT_OK;
    }
    char *hex = mem_alloc(2 * size + 1, 1);
    if (!hex)
        return CKPT_ENOMEM;
    *used += 2 * size + 1;
    table_add_text(table, text_from_bytes(hex, bytes, size));
    mem_free(hex);
    return CKPT_OK;
}

static int add_row(ckpt_table *table, size_t *used, sqlite3_stmt *row)
{
    for (int column = 0; column < sqlite3_column_count(row); column++) {
        int type = sqlite3_column_type(row, column);
        if (type == SQLITE_NULL)
            table_add_null(table);
        else if (type == SQLITE_INTEGER)
            table_add_integer(table, sqlite3_column_int64(row, column));
        else if (type == SQLITE_FLOAT)
            table_add_real(table, sqlite3_column_double(row, column));
        else
            TRY(add_bytes(table, used, row, column));
        *used += sizeof(ckpt_value);
        if (*used > CATALOG_RESULT_MIB * MIB)
            return fail(CKPT_ELIMIT, "SQL: the result is over %d MiB: select less, or add a LIMIT",
                        CATALOG_RESULT_MIB);
    }
    return table_status(table);
}

static int collect(struct connection *connection, ckpt_table **table, sqlite3_stmt *prepared)
{
    TRY(new_result(table, prepared));
    size_t used = 0;
    int code;
    while ((code = sqlite3_step(prepared)) == SQLITE_ROW)
        TRY(add_row(*table, &used, prepared));
    return code == SQLITE_DONE ? CKPT_OK : fail_statement(connection, code);
}

static int query(struct connection *connection, ckpt_table **table,
                 struct catalog_statement statement)
{
    bool refused = false;
    int64_t deadline_ms = clock_steady_ms() + CATALOG_QUERY_SECONDS * INT64_C(1000);
    sqlite3_set_authorizer(connection->handle, authorize, &refused);
    sqlite3_progress_handler(connection->handle, INSTRUCTIONS_PER_CLOCK_CHECK, is_late,
                             &deadline_ms);
    sqlite3_stmt *prepared = NULL;
    int rc = prepare_one(connection, &prepared, statement.sql);
    if (rc == CKPT_OK)
        rc = bind_values(connection, prepared, statement);
    if (rc == CKPT_OK)
        rc = collect(connection, table, prepared);
    sqlite3_finalize(prepared);
    sqlite3_progress_handler(connection->handle, 0, NULL, NULL);
    sqlite3_set_authorizer(connection->handle, NULL, NULL);
    return rc != CKPT_OK && refused ? fail_not_reading() : rc;
}

static int query_file(struct catalog *catalog, ckpt_table **table,
                      struct catalog_statement statement, uint64_t least)
{
    struct connection connection = {0};
    struct pagefile pagefile = PAGEFILE_CLOSED;
    struct catalog_position position = {0};
    int rc = open_reader(catalog, &connection, &pagefile, COMMIT_WAIT_MS);
    if (rc == CKPT_OK)
        rc = catalog_read_position(&connection, &position);
    if (rc == CKPT_OK && position.number < least)
        rc = fail(CKPT_ECONFLICT, "catalog %s has been put back", catalog->files.database);
    if (rc == CKPT_OK)
        rc = query(&connection, table, statement);
    if (pagefile.fault.status != CKPT_OK) /* whatever SQLite made of it */
        rc = failure_raise(&pagefile.fault);
    catalog_disconnect(catalog, &connection, &pagefile);
    return rc;
}

static int query_private(struct catalog *catalog, ckpt_table **table,
                         struct catalog_statement statement)
{
    TRY(catalog_hold_writer(catalog, clock_steady_ms() + QUERY_WAIT_MS));
    int rc = catalog->writer.handle ? query(&catalog->writer, table, statement)
                                    : fail(CKPT_ENOTFOUND, "the catalog has not been built");
    pthread_mutex_unlock(&catalog->writing);
    return rc;
}

int catalog_query(struct catalog *catalog, ckpt_table **table, struct catalog_statement statement,
                  uint64_t least)
{
    *table = NULL;
    TRY(fork_check(catalog->owner));
    TRY(connection_enter());
    int rc = catalog->files.database ? query_file(catalog, table, statement, least)
                                     : query_private(catalog, table, statement);
    connection_leave();
    if (rc != CKPT_OK) {
        ckpt_table_free(*table);
        *table = NULL;
    }
    return rc;
}
