/* What the catalog's tests share. */
#ifndef TESTS_CATALOG_FIXTURE_H
#define TESTS_CATALOG_FIXTURE_H

#include "catalog/handle.h"
#include "tests/support/scratch.h"

struct catalog *open_catalog(const char *path);

/* Begins a transaction and returns the number of the position that it found. */
uint64_t begin_changes(struct catalog *catalog);
void commit_changes(struct catalog *catalog, uint64_t number);

/* A live checkpoint, created `step` seconds after 1970 began. */
struct catalog_checkpoint live_row(const char *id, const char *run, int64_t step);

/* A chunk whose address and offset come from `seed`. */
struct catalog_chunk made_up_chunk(uint32_t seed, uint8_t pack);
size_t copies_of(struct catalog *catalog, uint32_t seed);

/* Commits checkpoint `step` of run "sft" at that position, with chunk `step` in its own pack. */
void commit_step(struct catalog *catalog, uint8_t step);

/* The number of the position that a transaction finds. */
uint64_t position_of(struct catalog *catalog);

/* Somebody else's connection, as the sqlite3 shell would hold one, which has run `sql`. */
sqlite3 *outsider(const char *path, const char *sql);

/* The checkpoints that such a client counts, or -1 after an error. */
int count_through(sqlite3 *client);
int count_in_file(const char *path);

/* A result as text: "1|a;2|null;". */
const char *table_as_text(const ckpt_table *table);
const char *rows_of(struct catalog *catalog, const char *sql);

#define STATEMENT(text) ((struct catalog_statement){.sql = (text)})

#define expect_rows(db, sql, wanted)                                 \
    do {                                                             \
        const char *got = rows_of(db, sql);                          \
        cr_assert(strcmp(got, wanted) == 0, "%s gave %s", sql, got); \
    } while (0)

#endif
