/* SQLite connections, and what a fork does to them.
 *
 * If another thread was inside SQLite at the fork, the child may have inherited one of its global
 * mutexes, locked. */
#include "catalog/connection.h"

#include "base/system.h"
#include "catalog/vfs.h"

#include <string.h>

static atomic_uint threads_inside;
static bool forked_inside; /* written only while the child has one thread */

static void note_fork(void)
{
    forked_inside |= atomic_load(&threads_inside) > 0;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}

int connection_enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (forked_inside)
        return fail(CKPT_EFORKED, "the catalog is unavailable in a process that was forked while "
                                  "one was at work: close stores before forking, or spawn it");
    atomic_fetch_add(&threads_inside, 1);
    return CKPT_OK;
}

void connection_leave(void)
{
    atomic_fetch_sub(&threads_inside, 1);
}

static int status_of(int code)
{
    switch (code) {
    case SQLITE_BUSY:
    case SQLITE_LOCKED:
    case SQLITE_PROTOCOL:
        return CKPT_ECONFLICT;
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
    case SQLITE_ERROR: /* our own statements are valid, so the schema is not ours */
        return CKPT_ECORRUPT;
    case SQLITE_CONSTRAINT:
        return CKPT_EINVAL;
    case SQLITE_NOMEM:
        return CKPT_ENOMEM;
    case SQLITE_FULL:
        return CKPT_ENOSPACE;
    case SQLITE_TOOBIG:
        return CKPT_ELIMIT;
    case SQLITE_PERM:
    case SQLITE_READONLY:
        return CKPT_EACCESS;
    default:
        return CKPT_EIO;
    }
}

int connection_fail(struct connection *connection, int code)
{
    if (connection->pagefile)
        TRY(failure_raise(&connection->pagefile->fault));
    int status = status_of(code);
    connection->corrupt |= status == CKPT_ECORRUPT;
    bool detailed = connection->handle && sqlite3_errcode(connection->handle) == code;
    return fail(status, "catalog %s: %s",
                connection->pagefile ? connection->pagefile->files->database : "(private)",
                detailed ? sqlite3_errmsg(connection->handle) : sqlite3_errstr(code));
}

int connection_open(struct connection *connection, struct pagefile *pagefile, int flags)
{
    *connection = (struct connection){.pagefile = pagefile};
    flags |= SQLITE_OPEN_NOMUTEX | SQLITE_OPEN_PRIVATECACHE;
    int code = pagefile ? vfs_open(&connection->handle, pagefile, flags)
                        : sqlite3_open_v2("", &connection->handle, flags, NULL);
    if (code == SQLITE_OK) /* 16 MiB at most, for each connection */
        code = sqlite3_exec(connection->handle, "PRAGMA cache_size = -16384", NULL, NULL, NULL);
    if (code != SQLITE_OK) {
        int rc = connection_fail(connection, code);
        connection_close(connection);
        return rc;
    }
    sqlite3_db_config(connection->handle, SQLITE_DBCONFIG_DEFENSIVE, 1, NULL);
    sqlite3_limit(connection->handle, SQLITE_LIMIT_ATTACHED, 0);
    sqlite3_limit(connection->handle, SQLITE_LIMIT_LENGTH, LONGEST_VALUE);
    return CKPT_OK;
}

void connection_close(struct connection *connection)
{
    if (!connection->handle)
        return;
    VEC_EACH (kept, &connection->statements)
        sqlite3_finalize(kept->prepared);
    VEC_FREE(&connection->statements);
    sqlite3_close(connection->handle);
    *connection = (struct connection){0};
}

static int prepare(struct connection *connection, sqlite3_stmt **prepared, const char *sql)
{
    VEC_EACH (kept, &connection->statements) {
        if (kept->sql == sql) {
            *prepared = kept->prepared;
            return CKPT_OK;
        }
    }
    TRY(VEC_RESERVE(&connection->statements, 1));
    int code =
        sqlite3_prepare_v3(connection->handle, sql, -1, SQLITE_PREPARE_PERSISTENT, prepared, NULL);
    if (code != SQLITE_OK)
        return connection_fail(connection, code);
    return VEC_PUSH(&connection->statements, (struct statement){sql, *prepared});
}

static int bind_parameter(sqlite3_stmt *prepared, int index, const struct parameter *value)
{
    switch (value->type) {
    case SQLITE_INTEGER:
        return sqlite3_bind_int64(prepared, index, value->integer);
    case SQLITE_FLOAT:
        return sqlite3_bind_double(prepared, index, value->real);
    case SQLITE_TEXT:
        return sqlite3_bind_text(prepared, index, value->data, -1, SQLITE_STATIC);
    default:
        return sqlite3_bind_blob(prepared, index, value->data, (int)value->integer, SQLITE_STATIC);
    }
}

int connection_each(struct connection *connection, const char *sql,
                    const struct parameter *parameters, row_reader read, void *arg)
{
    sqlite3_stmt *prepared = NULL;
    TRY(prepare(connection, &prepared, sql));
    int code = SQLITE_OK, rc = CKPT_OK;
    for (int i = 0; code == SQLITE_OK && parameters && parameters[i].type; i++)
        code = bind_parameter(prepared, i + 1, &parameters[i]);
    if (code == SQLITE_OK)
        while (rc == CKPT_OK && (code = sqlite3_step(prepared)) == SQLITE_ROW)
            rc = read ? read(arg, prepared) : CKPT_OK;
    if (rc == CKPT_OK && code != SQLITE_DONE)
        rc = connection_fail(connection, code);
    connection->corrupt |= rc == CKPT_ECORRUPT;
    sqlite3_reset(prepared);
    sqlite3_clear_bindings(prepared);
    return rc;
}

int connection_run(struct connection *connection, const char *sql,
                   const struct parameter *parameters)
{
    return connection_each(connection, sql, parameters, NULL, NULL);
}

static int read_integer(void *value, sqlite3_stmt *row)
{
    *(int64_t *)value = sqlite3_column_int64(row, 0);
    return CKPT_OK;
}

int connection_integer(struct connection *connection, int64_t *value, const char *sql,
                       const struct parameter *parameters)
{
    *value = 0;
    return connection_each(connection, sql, parameters, read_integer, value);
}

int connection_script(struct connection *connection, const char *sql)
{
    int code = sqlite3_exec(connection->handle, sql, NULL, NULL, NULL);
    return code == SQLITE_OK ? CKPT_OK : connection_fail(connection, code);
}

bool row_bytes(void *bytes, size_t size, sqlite3_stmt *row, int column)
{
    const void *blob = sqlite3_column_blob(row, column);
    if (!blob || (size_t)sqlite3_column_bytes(row, column) != size)
        return false;
    memcpy(bytes, blob, size);
    return true;
}
