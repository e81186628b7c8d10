/* The catalog's life cycle and its write transactions.
 *
 * Writers take turns through the lock file. So no checkpoint of the WAL ever runs beside a write,
 * which SQLite before 3.51.3 can get wrong, and a bad file can be replaced without a race. Readers
 * take no part in this: the WAL gives each of them a snapshot. */
#include "catalog/handle.h"
#include "catalog/schema.h"

#include <unistd.h>

/* How far the WAL may outgrow the database while a reader's open transaction pins it. */
#define WAL_ALLOWANCE (64 * MIB)

int catalog_new(catalog **out, const char *path)
{
    *out = NULL;
    catalog *db = mem_alloc(1, sizeof *db);
    if (!db)
        return CKPT_ENOMEM;
    db->owner = getpid();
    db->lock = -1;
    pthread_mutex_init(&db->writing, NULL);
    pthread_mutex_init(&db->finding, NULL);
    int rc = path ? files_name(&db->files, path) : CKPT_OK;
    if (rc == CKPT_OK)
        *out = db;
    else
        catalog_free(db);
    return rc;
}

/* Moves the WAL into the database and empties it, unless a reader is in the way. */
static bool empty_wal(catalog *db)
{
    sqlite3_busy_timeout(db->writer.handle, 0);
    return sqlite3_wal_checkpoint_v2(db->writer.handle, NULL, SQLITE_CHECKPOINT_TRUNCATE, NULL,
                                     NULL) == SQLITE_OK;
}

static bool writer_is_on_current_file(catalog *db)
{
    return db->writer.handle && db->writer.inode == files_stamp(db->files.database).inode;
}

static bool known_corrupt(catalog *db)
{
    return atomic_load(&db->corrupt_inode) == files_stamp(db->files.database).inode ||
           (db->writer.corrupt && writer_is_on_current_file(db));
}

/* Leaves a database that is complete without its WAL, for people who copy it. One that was found
 * corrupt goes, or the next process would not know. */
static void tidy_files(catalog *db)
{
    failure before = {0}; /* closing must not disturb the message of a failure being cleaned up */
    failure_keep(&before, CKPT_EIO);
    int lock;
    if (writer_is_on_current_file(db) && files_lock(&db->files, &lock, 0) == CKPT_OK) {
        if (known_corrupt(db)) {
            files_remove(&db->files);
        } else if (files_are_as_left(&db->files, lock) && files_stamp(db->files.wal).size > 0) {
            empty_wal(db);
            files_note_as_left(&db->files, lock);
        }
        files_unlock(lock);
    }
    failure_raise(&before);
}

void catalog_free(catalog *db)
{
    if (!db || db->owner != getpid())
        return;
    if ((db->writer.handle || db->finder.handle) && connection_enter() == CKPT_OK) {
        connection_close(&db->finder);
        if (db->files.database)
            tidy_files(db);
        connection_close(&db->writer);
        connection_leave();
    }
    pthread_mutex_destroy(&db->writing);
    pthread_mutex_destroy(&db->finding);
    arena_free(&db->files.memory);
    mem_free(db);
}

int catalog_hold_writer(catalog *db, int64_t deadline_ms)
{
    for (int64_t delay_ms = 1; pthread_mutex_trylock(&db->writing) != 0;) {
        if (clock_steady_ms() >= deadline_ms)
            return fail(CKPT_ECONFLICT, "another thread is writing the catalog");
        TRY(backoff_sleep(&delay_ms, 8, NULL));
    }
    return CKPT_OK;
}

static void wait_until(connection *link, int64_t deadline_ms)
{
    int64_t left_ms = deadline_ms - clock_steady_ms();
    sqlite3_busy_timeout(link->handle, left_ms > 0 ? (int)left_ms : 0);
}

static int prepare_writer(connection *link)
{
    int rc = link->path ? schema_check(link) : CKPT_ENOTFOUND;
    if (rc != CKPT_OK && rc != CKPT_ENOTFOUND)
        return rc;
    TRY(connection_script(link, CACHE_PRAGMA
                          "PRAGMA synchronous = NORMAL;"
                          "PRAGMA journal_size_limit = 8388608; PRAGMA secure_delete = OFF"));
    if (rc == CKPT_OK)
        return CKPT_OK;
    /* With no journal for the switch to WAL, a crash leaves no third kind of file to go stale. */
    if (link->path)
        TRY(connection_script(link, "PRAGMA journal_mode = MEMORY; PRAGMA journal_mode = WAL"));
    return schema_create(link);
}

static int open_writer(catalog *db, int64_t deadline_ms)
{
    TRY(connection_open(&db->writer, db->files.database,
                        SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE));
    wait_until(&db->writer, deadline_ms);
    int rc = prepare_writer(&db->writer);
    if (rc != CKPT_OK)
        connection_close(&db->writer);
    else if (db->files.database)
        db->wal_inode = files_stamp(db->files.wal).inode;
    return rc;
}

static int read_position(void *arg, sqlite3_stmt *row)
{
    catalog_position *position = arg;
    position->number = (uint64_t)sqlite3_column_int64(row, 0);
    if (!row_bytes(position->checksum, sizeof position->checksum, row, 1))
        return fail(CKPT_ECORRUPT, "the catalog's position in the log is malformed");
    return CKPT_OK;
}

static void roll_back(connection *link)
{
    if (link->handle && !sqlite3_get_autocommit(link->handle))
        sqlite3_exec(link->handle, "ROLLBACK", NULL, NULL, NULL);
}

/* Leaving the files to a reader that never lets go is the only way to get the WAL's space back. */
static bool wal_is_usable(catalog *db)
{
    file_stamp wal = files_stamp(db->files.wal);
    if (wal.inode != db->wal_inode)
        return false;
    return wal.size <= WAL_ALLOWANCE + 2 * files_stamp(db->files.database).size || empty_wal(db);
}

static int start_transaction(catalog *db, catalog_position *position, int64_t deadline_ms)
{
    if (!db->writer.handle)
        TRY(open_writer(db, deadline_ms));
    wait_until(&db->writer, deadline_ms);
    TRY(connection_run(&db->writer, "BEGIN IMMEDIATE", NULL));
    return connection_each(&db->writer, "SELECT number, checksum FROM _position", NULL,
                           read_position, position);
}

/* Gives CKPT_ECORRUPT, with no message, if the files need replacing. */
static int open_existing(catalog *db, int64_t deadline_ms)
{
    if (!files_are_ours(&db->files, db->lock) || known_corrupt(db))
        return CKPT_ECORRUPT;
    if (!writer_is_on_current_file(db)) {
        connection_close(&db->writer);
        TRY(open_writer(db, deadline_ms));
    }
    return files_are_as_left(&db->files, db->lock) && wal_is_usable(db) ? CKPT_OK : CKPT_ECORRUPT;
}

static int start_on_file(catalog *db, catalog_position *position, int64_t deadline_ms)
{
    TRY(connection_check_files());
    TRY(files_lock(&db->files, &db->lock, deadline_ms));
    int rc = open_existing(db, deadline_ms);
    if (rc == CKPT_OK)
        rc = start_transaction(db, position, deadline_ms);
    if (rc != CKPT_ECORRUPT)
        return rc;
    connection_close(&db->writer);
    TRY(files_remove(&db->files));
    atomic_store(&db->corrupt_inode, 0);
    return start_transaction(db, position, deadline_ms);
}

static void release_writer(catalog *db)
{
    roll_back(&db->writer);
    if (db->lock >= 0) {
        if (writer_is_on_current_file(db))
            files_note_as_left(&db->files, db->lock);
        files_unlock(db->lock);
        db->lock = -1;
    }
    atomic_store(&db->finder_trusted_until_ms, 0);
    pthread_mutex_unlock(&db->writing);
    connection_leave();
}

int catalog_begin(catalog *db, catalog_position *position, int wait_ms)
{
    *position = (catalog_position){0};
    int64_t deadline_ms = clock_steady_ms() + wait_ms;
    TRY(fork_check(db->owner));
    TRY(connection_enter());
    int rc = catalog_hold_writer(db, deadline_ms);
    if (rc != CKPT_OK) {
        connection_leave();
        return rc;
    }
    rc = db->files.database ? start_on_file(db, position, deadline_ms)
                            : start_transaction(db, position, deadline_ms);
    if (rc != CKPT_OK)
        release_writer(db);
    return rc;
}

int catalog_change(catalog *db, const char *sql, const parameter *parameters)
{
    /* SQLite rolls back by itself on a full disk. Later changes must not then commit one by one. */
    if (!db->writer.handle || sqlite3_get_autocommit(db->writer.handle))
        return fail(CKPT_EIO, "the catalog has no open transaction");
    return connection_run(&db->writer, sql, parameters);
}

static int commit(connection *link, const catalog_position *position)
{
    if (sqlite3_get_autocommit(link->handle))
        return fail(CKPT_EIO, "the catalog's transaction was rolled back by an earlier error");
    TRY(connection_run(link,
                       "UPDATE _position SET number = ?1, checksum = ?2"
                       " WHERE number <> ?1 OR checksum <> ?2",
                       WITH(AS_INTEGER(position->number), AS_BYTES(position->checksum))));
    return connection_run(link, "COMMIT", NULL);
}

int catalog_end(catalog *db, const catalog_position *position, int status)
{
    TRY(fork_check(db->owner));
    int rc = status == CKPT_OK ? commit(&db->writer, position) : status;
    release_writer(db);
    return rc;
}
