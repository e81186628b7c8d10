/* The catalog's life cycle and its write transactions.
 *
 * Writers take turns through the lock file. Nothing that a transaction does reaches the database
 * before it commits, so rolling back is closing the connection and dropping its draft. */
#include "catalog/descriptor.h"
#include "catalog/handle.h"
#include "catalog/publish.h"
#include "catalog/schema.h"

#include <unistd.h>

int catalog_new(struct catalog **out, const char *path)
{
    *out = NULL;
    struct catalog *catalog = mem_alloc(1, sizeof *catalog);
    if (!catalog)
        return CKPT_ENOMEM;
    catalog->owner = getpid();
    catalog->lock = -1;
    catalog->writer_file = catalog->lookup_file = PAGEFILE_CLOSED;
    pthread_mutex_init(&catalog->writing, NULL);
    pthread_mutex_init(&catalog->lookup_lock, NULL);
    int rc = path ? files_name(&catalog->files, path) : CKPT_OK;
    if (rc == CKPT_OK)
        *out = catalog;
    else
        catalog_free(catalog);
    return rc;
}

void catalog_disconnect(struct catalog *catalog, struct connection *connection,
                        struct pagefile *pagefile)
{
    if (pagefile->checksums.digest &&
        (connection->corrupt || pagefile->fault.status == CKPT_ECORRUPT))
        atomic_store(&catalog->corrupt_digest, pagefile->checksums.digest);
    connection_close(connection);
    pagefile_close(pagefile);
}

void catalog_free(struct catalog *catalog)
{
    if (!catalog || catalog->owner != getpid())
        return;
    struct failure before = {
        0}; /* closing must not disturb the message of a failure being cleaned up */
    failure_keep(&before, CKPT_EIO);
    if (connection_enter() == CKPT_OK) {
        catalog_disconnect(catalog, &catalog->lookup, &catalog->lookup_file);
        catalog_disconnect(catalog, &catalog->writer, &catalog->writer_file);
        descriptor_close_parked();
        connection_leave();
    }
    failure_raise(&before);
    pthread_mutex_destroy(&catalog->writing);
    pthread_mutex_destroy(&catalog->lookup_lock);
    arena_free(&catalog->files.arena);
    mem_free(catalog);
}

int catalog_hold_writer(struct catalog *catalog, int64_t deadline_ms)
{
    for (int64_t delay_ms = 1; pthread_mutex_trylock(&catalog->writing) != 0;) {
        if (clock_steady_ms() >= deadline_ms)
            return fail(CKPT_ECONFLICT, "another thread is writing the catalog");
        TRY(backoff_sleep(&delay_ms, 8, NULL));
    }
    return CKPT_OK;
}

static int read_position(void *arg, sqlite3_stmt *row)
{
    struct catalog_position *position = arg;
    position->number = (uint64_t)sqlite3_column_int64(row, 0);
    if (!row_bytes(position->checksum, sizeof position->checksum, row, 1))
        return fail(CKPT_ECORRUPT, "the catalog's position in the log is malformed");
    return CKPT_OK;
}

int catalog_read_position(struct connection *connection, struct catalog_position *position)
{
    return connection_each(connection, "SELECT number, checksum FROM _position", NULL,
                           read_position, position);
}

static int open_writer(struct catalog *catalog, struct pagefile *pagefile)
{
    TRY(connection_open(&catalog->writer, pagefile, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE));
    bool is_new = !pagefile || pagefile->checksums.pages.count == 0;
    int rc = connection_script(&catalog->writer, "PRAGMA secure_delete = ON");
    if (rc == CKPT_OK)
        rc = is_new ? schema_create(&catalog->writer) : schema_check(&catalog->writer);
    if (rc != CKPT_OK)
        connection_close(&catalog->writer);
    return rc;
}

static int start_transaction(struct catalog *catalog, struct pagefile *pagefile,
                             struct catalog_position *position)
{
    if (!catalog->writer.handle)
        TRY(open_writer(catalog, pagefile));
    TRY(connection_run(&catalog->writer, "BEGIN IMMEDIATE", NULL));
    return catalog_read_position(&catalog->writer, position);
}

static int start_on_existing(struct catalog *catalog, struct catalog_position *position)
{
    struct pagefile *pagefile = &catalog->writer_file;
    if (!pagefile_is_current(pagefile, catalog->lock)) {
        catalog_disconnect(catalog, &catalog->writer, pagefile);
        TRY(pagefile_open(pagefile, &catalog->files, catalog->lock));
    }
    if (pagefile->checksums.digest == atomic_load(&catalog->corrupt_digest))
        return fail(CKPT_ECORRUPT, "catalog %s is damaged", catalog->files.database);
    return start_transaction(catalog, pagefile, position);
}

static int start_on_file(struct catalog *catalog, struct catalog_position *position,
                         int64_t deadline_ms)
{
    TRY(files_lock(&catalog->files, &catalog->lock, deadline_ms));
    int rc = start_on_existing(catalog, position);
    if (rc != CKPT_ECORRUPT && rc != CKPT_ENOTFOUND)
        return rc;
    catalog_disconnect(catalog, &catalog->writer, &catalog->writer_file);
    pagefile_open_empty(&catalog->writer_file, &catalog->files);
    *position = (struct catalog_position){0};
    return start_transaction(catalog, &catalog->writer_file, position);
}

static void release_writer(struct catalog *catalog, int status)
{
    if (status != CKPT_OK && catalog->files.database)
        catalog_disconnect(catalog, &catalog->writer, &catalog->writer_file);
    else if (status != CKPT_OK && catalog->writer.handle)
        sqlite3_exec(catalog->writer.handle, "ROLLBACK", NULL, NULL, NULL);
    if (catalog->lock >= 0)
        files_unlock(catalog->lock);
    catalog->lock = -1;
    catalog->failed = false;
    atomic_store(&catalog->lookup_damage, 0);
    atomic_store(&catalog->lookup_trusted_until_ms, 0);
    pthread_mutex_unlock(&catalog->writing);
    connection_leave();
}

int catalog_begin(struct catalog *catalog, struct catalog_position *position, int wait_ms)
{
    *position = (struct catalog_position){0};
    int64_t deadline_ms = clock_steady_ms() + wait_ms;
    TRY(fork_check(catalog->owner));
    TRY(connection_enter());
    int rc = catalog_hold_writer(catalog, deadline_ms);
    if (rc != CKPT_OK) {
        connection_leave();
        return rc;
    }
    rc = catalog->files.database ? start_on_file(catalog, position, deadline_ms)
                                 : start_transaction(catalog, NULL, position);
    if (rc != CKPT_OK)
        release_writer(catalog, rc);
    return rc;
}

/* A statement that failed may be half done, or SQLite may have ended the transaction by itself. */
static int check_transaction(struct catalog *catalog)
{
    if (catalog->failed || !catalog->writer.handle ||
        sqlite3_get_autocommit(catalog->writer.handle))
        return fail(CKPT_EIO, "the catalog has no open transaction, or an error has ended it");
    return CKPT_OK;
}

int catalog_change(struct catalog *catalog, const char *sql, const struct parameter *parameters)
{
    TRY(check_transaction(catalog));
    int rc = connection_run(&catalog->writer, sql, parameters);
    catalog->failed = rc != CKPT_OK;
    return rc;
}

static int commit(struct catalog *catalog, const struct catalog_position *position)
{
    TRY(catalog_change(catalog,
                       "UPDATE _position SET number = ?1, checksum = ?2"
                       " WHERE number <> ?1 OR checksum <> ?2",
                       WITH(AS_INTEGER(position->number), AS_BYTES(position->checksum))));
    TRY(connection_run(&catalog->writer, "COMMIT", NULL));
    if (!catalog->files.database)
        return CKPT_OK;
    bool is_new = catalog->writer_file.fd < 0;
    TRY(publish_draft(&catalog->writer_file, catalog->lock));
    if (is_new) /* a rebuild may give the very contents that had rotted */
        atomic_store(&catalog->corrupt_digest, 0);
    return CKPT_OK;
}

int catalog_end(struct catalog *catalog, const struct catalog_position *position, int status)
{
    TRY(fork_check(catalog->owner));
    int rc = status == CKPT_OK ? commit(catalog, position) : status;
    release_writer(catalog, rc);
    return rc;
}
