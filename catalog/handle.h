/* The inside of a catalog handle, shared by the files of this folder. */
#ifndef CATALOG_HANDLE_H
#define CATALOG_HANDLE_H

#include "base/system.h"
#include "catalog/catalog.h"
#include "catalog/connection.h"
#include "catalog/files.h"

#define CACHE_PRAGMA "PRAGMA cache_size = -16384;" /* 16 MiB at most, for each connection */

struct catalog {
    pid_t owner;
    catalog_files files;
    _Atomic uint64_t corrupt_inode; /* a file that a reader found corrupt, or 0 */

    pthread_mutex_t writing; /* held from catalog_begin to catalog_end */
    connection writer;       /* a private catalog has no other connection */
    int lock;                /* the lock file during a transaction, else -1 */
    uint64_t wal_inode;

    pthread_mutex_t finding; /* taken before `writing` where both are */
    connection finder;
    _Atomic int64_t
        finder_trusted_until_ms; /* to be on the current file; a transaction ends that */
};

/* Takes `writing`, or gives CKPT_ECONFLICT at the steady time `deadline_ms`. */
int catalog_hold_writer(catalog *db, int64_t deadline_ms);

#endif
