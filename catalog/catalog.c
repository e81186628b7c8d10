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
    struct catalog *db = mem_alloc(1, sizeof *db);
    if (!db)
        return CKPT_ENOMEM;
    db->owner = getpid();
    db->lock = -1;
    db->writer_file = db->finder_file = PAGEFILE_CLOSED;
    pthread_mutex_init(&db->writing, NULL);
    pthread_mutex_init(&db->finding, NULL);
    int rc = path ? files_name(&db->files, path) : CKPT_OK;
    if (rc == CKPT_OK)
        *out = db;
    else
        catalog_free(db);
    return rc;
}

void catalog_disconnect(struct catalog *db, struct connection *link, struct pagefile *file)
{
    if (file->sums.digest && (link->corrupt || file->fault.status == CKPT_ECORRUPT))
        atomic_store(&db->corrupt_digest, file->sums.digest);
    connection_close(link);
    pagefile_close(file);
}

void catalog_free(struct catalog *db)
{
    if (!db || db->owner != getpid())
        return;
    struct failure before = {
        0}; /* closing must not disturb the message of a failure being cleaned up */
    failure_keep(&before, CKPT_EIO);
    if (connection_enter() == CKPT_OK) {
        catalog_disconnect(db, &db->finder, &db->finder_file);
        catalog_disconnect(db, &db->writer, &db->writer_file);
        descriptor_close_parked();
        connection_leave();
    }
    failure_raise(&before);
    pthread_mutex_destroy(&db->writing);
    pthread_mutex_destroy(&db->finding);
    arena_free(&db->files.memory);
    mem_free(db);
}

int catalog_hold_writer(struct catalog *db, int64_t deadline_ms)
{
    for (int64_t delay_ms = 1; pthread_mutex_trylock(&db->writing) != 0;) {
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

int catalog_read_position(struct connection *link, struct catalog_position *position)
{
    return connection_each(link, "SELECT number, checksum FROM _position", NULL, read_position,
                           position);
}

static int open_writer(struct catalog *db, struct pagefile *file)
{
    TRY(connection_open(&db->writer, file, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE));
    bool is_new = !file || file->sums.pages.count == 0;
    int rc = connection_script(&db->writer, "PRAGMA secure_delete = OFF");
    if (rc == CKPT_OK)
        rc = is_new ? schema_create(&db->writer) : schema_check(&db->writer);
    if (rc != CKPT_OK)
        connection_close(&db->writer);
    return rc;
}

static int start_transaction(struct catalog *db, struct pagefile *file,
                             struct catalog_position *position)
{
    if (!db->writer.handle)
        TRY(open_writer(db, file));
    TRY(connection_run(&db->writer, "BEGIN IMMEDIATE", NULL));
    return catalog_read_position(&db->writer, position);
}

static int start_on_existing(struct catalog *db, struct catalog_position *position)
{
    struct pagefile *file = &db->writer_file;
    if (!pagefile_is_current(file, db->lock)) {
        catalog_disconnect(db, &db->writer, file);
        TRY(pagefile_open(file, &db->files, db->lock));
    }
    if (file->sums.digest == atomic_load(&db->corrupt_digest))
        return fail(CKPT_ECORRUPT, "catalog %s is damaged", db->files.database);
    return start_transaction(db, file, position);
}

static int start_on_file(struct catalog *db, struct catalog_position *position, int64_t deadline_ms)
{
    TRY(files_lock(&db->files, &db->lock, deadline_ms));
    int rc = start_on_existing(db, position);
    if (rc != CKPT_ECORRUPT && rc != CKPT_ENOTFOUND)
        return rc;
    catalog_disconnect(db, &db->writer, &db->writer_file);
    pagefile_open_empty(&db->writer_file, &db->files);
    *position = (struct catalog_position){0};
    return start_transaction(db, &db->writer_file, position);
}

static void release_writer(struct catalog *db, int status)
{
    if (status != CKPT_OK && db->files.database)
        catalog_disconnect(db, &db->writer, &db->writer_file);
    else if (status != CKPT_OK && db->writer.handle)
        sqlite3_exec(db->writer.handle, "ROLLBACK", NULL, NULL, NULL);
    if (db->lock >= 0)
        files_unlock(db->lock);
    db->lock = -1;
    db->failed = false;
    atomic_store(&db->finder_damage, 0);
    atomic_store(&db->finder_trusted_until_ms, 0);
    pthread_mutex_unlock(&db->writing);
    connection_leave();
}

int catalog_begin(struct catalog *db, struct catalog_position *position, int wait_ms)
{
    *position = (struct catalog_position){0};
    int64_t deadline_ms = clock_steady_ms() + wait_ms;
    TRY(fork_check(db->owner));
    TRY(connection_enter());
    int rc = catalog_hold_writer(db, deadline_ms);
    if (rc != CKPT_OK) {
        connection_leave();
        return rc;
    }
    rc = db->files.database ? start_on_file(db, position, deadline_ms)
                            : start_transaction(db, NULL, position);
    if (rc != CKPT_OK)
        release_writer(db, rc);
    return rc;
}

/* A statement that failed may be half done, or SQLite may have ended the transaction by itself. */
static int check_transaction(struct catalog *db)
{
    if (db->failed || !db->writer.handle || sqlite3_get_autocommit(db->writer.handle))
        return fail(CKPT_EIO, "the catalog has no open transaction, or an error has ended it");
    return CKPT_OK;
}

int catalog_change(struct catalog *db, const char *sql, const struct parameter *parameters)
{
    TRY(check_transaction(db));
    int rc = connection_run(&db->writer, sql, parameters);
    db->failed = rc != CKPT_OK;
    return rc;
}

static int commit(struct catalog *db, const struct catalog_position *position)
{
    TRY(catalog_change(db,
                       "UPDATE _position SET number = ?1, checksum = ?2"
                       " WHERE number <> ?1 OR checksum <> ?2",
                       WITH(AS_INTEGER(position->number), AS_BYTES(position->checksum))));
    TRY(connection_run(&db->writer, "COMMIT", NULL));
    if (!db->files.database)
        return CKPT_OK;
    bool is_new = db->writer_file.fd < 0;
    TRY(publish_draft(&db->writer_file, db->lock));
    if (is_new) /* a rebuild may give the very contents that had rotted */
        atomic_store(&db->corrupt_digest, 0);
    return CKPT_OK;
}

int catalog_end(struct catalog *db, const struct catalog_position *position, int status)
{
    TRY(fork_check(db->owner));
    int rc = status == CKPT_OK ? commit(db, position) : status;
    release_writer(db, rc);
    return rc;
}
