/* The catalog: a SQLite copy of a store's state, for queries and for finding stored chunks.
 *
 * The engine feeds it rows; it reads no objects. Nothing depends on it being there or being right,
 * so callers treat every failure as a miss, and no function waits long for a lock. Ids are hex
 * text. All functions are thread-safe; a transaction belongs to the thread that began it.
 *
 * Whatever is read from the file is what a transaction committed, or gives CKPT_ECORRUPT.
 *
 * A forked process needs handles of its own. They give CKPT_EFORKED if the fork came in the middle
 * of a call or a transaction. */
#ifndef CATALOG_CATALOG_H
#define CATALOG_CATALOG_H

#include <chunkpoint/table.h>
#include <stdbool.h>

struct catalog;

/* Does no I/O: the file is opened on first use, and again if it was deleted or replaced meanwhile.
 * A NULL path gives a private catalog that vanishes on close. */
int catalog_new(struct catalog **out, const char *path);
void catalog_free(struct catalog *catalog);

/* In a store's own folder. The names of the files that go with it start the same. */
#define CATALOG_FILE "catalog.db"

/* The catalog's file for a store, from mem_alloc: in `local_folder` if that is given and writable,
 * else in the user's cache folder under a name made from this host and `address`. A folder that
 * does not exist yet counts as writable. Creates nothing; catalog_begin makes the cache folder. */
int catalog_locate(char **path, const char *local_folder, const char *address);

/* The last log record that the catalog reflects; zero when it is empty. */
struct catalog_position {
    uint64_t number;
    uint8_t checksum[16];
};

/* Begins a write transaction, on an empty catalog if the file is missing, damaged or has another
 * schema. Gives CKPT_ECONFLICT if another writer still has it after `wait_ms`. After a failure
 * there is no transaction to end. */
int catalog_begin(struct catalog *catalog, struct catalog_position *position, int wait_ms);

/* Ends it: commits at `position` if `status` is CKPT_OK, else rolls back. Returns the outcome. A
 * file that any call found corrupt is replaced by the next transaction. */
int catalog_end(struct catalog *catalog, const struct catalog_position *position, int status);

/* ---- Inside a transaction ---- */

int catalog_clear(struct catalog *catalog);

/* Reads the whole file, and gives CKPT_ECORRUPT if any page fails its checksum. */
int catalog_check(struct catalog *catalog);

struct catalog_metric {
    const char *name;
    double value;
};

/* A checkpoint, or an attachment of one. */
struct catalog_checkpoint {
    const char *id, *run;
    int64_t step;
    uint64_t generation;
    uint32_t revision;
    const char *state;              /* "live", "damaged" or "removed" */
    int64_t created_ms, removed_ms; /* removed_ms is 0 unless removed */
    uint64_t logical_bytes, new_bytes;
    uint32_t world_size;
    const char *parent;     /* or NULL; for an attachment, the checkpoint that it belongs to */
    const char *base;       /* an id, or NULL */
    const char *attachment; /* its name, or NULL for a checkpoint */
    const char *metadata;   /* NULL leaves what the catalog has */
    const struct catalog_metric *metrics;
    size_t metric_count;
    int64_t nan_count; /* or -1 */
    const char *const *nan_tensors;
    size_t nan_tensor_count;
    const char *save; /* the save whose manifest lists its chunks */
};

/* Adds or updates one. When it is removed or its save changes, the chunks indexed for it are
 * forgotten, except those in packs that another checkpoint uses. */
int catalog_put_checkpoint(struct catalog *catalog, const struct catalog_checkpoint *checkpoint);

/* Adds or updates a run, and empties its tags, rules and ranking for the calls below to refill. */
int catalog_put_run(struct catalog *catalog, const char *run, uint64_t generation);
int catalog_add_tag(struct catalog *catalog, const char *run, const char *tag, const char *id);
int catalog_add_rule(struct catalog *catalog, const char *run, const char *rule);
int catalog_add_best(struct catalog *catalog, const char *run, const char *metric, const char *mode,
                     uint64_t rank, const char *id, double value);

/* Deletes every row of a run. Bytes of its metadata may stay in the file until catalog_scrub. */
int catalog_delete_run(struct catalog *catalog, const char *run);
int catalog_scrub(struct catalog *catalog);

/* Where a chunk is stored. The catalog does not look inside `id` or `pack`. */
struct catalog_chunk {
    uint8_t checksum[16], id[16];
    uint8_t pack[24];
    uint32_t offset, stored_size;
    uint8_t codec;
};

/* Columns run and id: up to `limit` that are not removed and whose chunks are not indexed, newest
 * first. Costs no more than the rows that it returns. */
int catalog_unindexed(struct catalog *catalog, ckpt_table **table, size_t limit);

/* Notes that checkpoint `id` uses these chunks and their packs. Chunks known already are skipped,
 * and so is a checkpoint that is unknown or removed. */
int catalog_add_chunks(struct catalog *catalog, const char *id, const struct catalog_chunk *chunks,
                       size_t count);
int catalog_mark_indexed(struct catalog *catalog, const char *id);

/* Reads the whole file, and gives CKPT_ECORRUPT if it is unsound or its views differ from those of
 * `fresh`, which is in a transaction too and has had the same rows put. */
int catalog_audit(struct catalog *catalog, struct catalog *fresh);

/* ---- Outside a transaction; these create nothing ---- */

/* A stored copy of a chunk, and a run with a checkpoint that uses its pack. */
struct catalog_hit {
    struct catalog_chunk chunk;
    char run[257];
};

/* Up to `capacity` chunks with the checksum of `wanted`: those with its id first, and then the
 * newest. It waits for no transaction, only for a commit to reach the file. After a failure,
 * `*count` is 0. */
int catalog_find_chunk(size_t *count, struct catalog *catalog, const struct catalog_chunk *wanted,
                       struct catalog_hit *hits, size_t capacity);

enum {
    CATALOG_RESULT_MIB = 256,
    CATALOG_QUERY_SECONDS = 60
};

struct catalog_statement {
    const char *sql;
    const ckpt_value *values; /* one for each parameter */
    size_t count;
};

/* Runs one statement that can only read the catalog. A fault in the statement gives CKPT_EINVAL,
 * one in the file CKPT_ECORRUPT, and passing a limit above CKPT_ELIMIT. A catalog that is short of
 * log record `least` gives CKPT_ECONFLICT. Blobs come as hex text. */
int catalog_query(struct catalog *catalog, ckpt_table **table, struct catalog_statement statement,
                  uint64_t least);

#endif
