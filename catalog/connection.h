/* One SQLite connection with its prepared statements. It is used by one thread at a time. */
#ifndef CATALOG_CONNECTION_H
#define CATALOG_CONNECTION_H

#include "catalog/pagefile.h"

#include <sqlite3.h>

enum {
    LONGEST_VALUE = 64 << 20
};

struct statement {
    const char *sql;
    sqlite3_stmt *prepared;
};

/* Zero is closed. */
struct connection {
    sqlite3 *handle;
    struct pagefile *pagefile; /* the caller's; NULL for a private database */
    bool corrupt;              /* a call has found the file to be so */
    VEC(struct statement) statements;
};

/* Every use of a connection, closing included, lies between these two, so that a forked child can
 * tell whether SQLite is safe for it. Entering gives CKPT_EFORKED where it is not. */
int connection_enter(void);
void connection_leave(void);

/* `flags` are SQLITE_OPEN_* flags. Close the connection before `pagefile` moves to other contents.
 */
int connection_open(struct connection *connection, struct pagefile *pagefile, int flags);
void connection_close(struct connection *connection);

/* Fails with the status and message that fit a SQLite result code. */
int connection_fail(struct connection *connection, int code);

/* A value to bind. Text and bytes are borrowed; a NULL pointer binds a null. */
struct parameter {
    int type; /* SQLITE_INTEGER and so on; 0 ends a list */
    int64_t integer;
    double real;
    const void *data;
};

#define AS_INTEGER(value) ((struct parameter){.type = SQLITE_INTEGER, .integer = (int64_t)(value)})
#define AS_REAL(value) ((struct parameter){.type = SQLITE_FLOAT, .real = (value)})
#define AS_TEXT(text) ((struct parameter){.type = SQLITE_TEXT, .data = (text)})
#define AS_BYTES(array) \
    ((struct parameter){.type = SQLITE_BLOB, .integer = sizeof(array), .data = (array)})
#define WITH(...) ((const struct parameter[]){__VA_ARGS__, {0}})

typedef int (*row_reader)(void *arg, sqlite3_stmt *row);

/* Runs one statement and hands each row to `read`. The statement stays prepared under the address
 * of `sql`, which must therefore be a constant. `parameters` and `read` may be NULL. */
int connection_each(struct connection *connection, const char *sql,
                    const struct parameter *parameters, row_reader read, void *arg);
int connection_run(struct connection *connection, const char *sql,
                   const struct parameter *parameters);

/* The first column of the last row, or 0 if there is none. */
int connection_integer(struct connection *connection, int64_t *value, const char *sql,
                       const struct parameter *parameters);

/* Runs several statements, once. */
int connection_script(struct connection *connection, const char *sql);

/* Copies a blob column; false unless it has exactly that size. */
bool row_bytes(void *bytes, size_t size, sqlite3_stmt *row, int column);

#endif
