/* The catalog's files: the database, SQLite's -wal and -shm beside it, and our -lock.
 *
 * Nothing here opens the database, since closing any descriptor of it would drop SQLite's locks. */
#ifndef CATALOG_FILES_H
#define CATALOG_FILES_H

#include "base/memory.h"

#include <sys/types.h>

typedef struct catalog_files {
    const char *database, *wal, *shm, *lock; /* absolute paths; all NULL for a private catalog */
    arena memory;
} catalog_files;

int files_name(catalog_files *files, const char *path);

/* What stat says of a file; zero if it is absent. */
typedef struct file_stamp {
    uint64_t inode, size;
    int64_t modified_ns;
} file_stamp;

file_stamp files_stamp(const char *path);

/* Takes the writers' lock, or gives CKPT_ECONFLICT at the steady time `deadline_ms`. */
int files_lock(const catalog_files *files, int *lock, int64_t deadline_ms);

/* Writers leave the database's stamp in the lock file. A database that is not "ours" was deleted or
 * replaced, and does not belong with the -wal file beside it. One that is not "as left" was written
 * over; ask that with a connection open, so that no other client is in the middle of closing. */
bool files_are_ours(const catalog_files *files, int lock);
bool files_are_as_left(const catalog_files *files, int lock);
void files_note_as_left(const catalog_files *files, int lock);
void files_unlock(int lock);

/* Under the lock. Connections that are still open keep the old files, and harm nothing. */
int files_remove(const catalog_files *files);

#endif
