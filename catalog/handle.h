/* The inside of a catalog handle, shared by the files of this folder. */
#ifndef CATALOG_HANDLE_H
#define CATALOG_HANDLE_H

#include "base/system.h"
#include "catalog/catalog.h"
#include "catalog/connection.h"
#include "catalog/files.h"

struct catalog {
    pid_t owner;
    struct catalog_files files;
    _Atomic uint64_t corrupt_digest; /* of contents that were found corrupt, or 0 */

    pthread_mutex_t writing;  /* held from catalog_begin to catalog_end */
    struct connection writer; /* a private catalog has no other connection */
    struct pagefile writer_file;
    int lock;    /* the lock file during a transaction, else -1 */
    bool failed; /* a change in this transaction has */

    pthread_mutex_t lookup_lock; /* taken before `writing` where both are */
    struct connection lookup;
    struct pagefile lookup_file;
    bool lookup_timed_out;          /* so it waits no more, until the file can be had again */
    _Atomic uint64_t lookup_damage; /* the stamp of a file that it need not try again, or 0 */
    /* Until then the lookup connection is taken to be on the current file; a transaction ends
     * that. */
    _Atomic int64_t lookup_trusted_until_ms;
};

/* Closes a connection and its file. If they met damage, the next catalog_begin starts afresh. */
void catalog_disconnect(struct catalog *catalog, struct connection *connection,
                        struct pagefile *pagefile);

int catalog_read_position(struct connection *connection, struct catalog_position *position);

/* Takes `writing`, or gives CKPT_ECONFLICT at the steady time `deadline_ms`. */
int catalog_hold_writer(struct catalog *catalog, int64_t deadline_ms);

/* Runs one statement inside the write transaction. */
int catalog_change(struct catalog *catalog, const char *sql, const struct parameter *parameters);

/* A checksum that is kept with each chunk. A rotten row would lead a save to the wrong bytes of a
 * good pack, which it would then report as damaged. */
uint32_t catalog_chunk_seal(const struct catalog_chunk *chunk);

/* Reads a row that starts with these columns of `_chunks k` and `_packs p`, and checks its seal. */
#define CHUNK_COLUMNS "k.checksum, p.name, k.start, k.stored_size, k.codec, k.seal, k.id"
int catalog_read_chunk(struct catalog_chunk *chunk, sqlite3_stmt *row);

#endif
