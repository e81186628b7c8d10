/* Descriptors of the database, and the locks that are taken through them.
 *
 * The locks belong to the descriptor and not to the process. So they hold against another SQLite in
 * this process, and last when something else here closes the file. Call these between
 * connection_enter and connection_leave. */
#ifndef CATALOG_DESCRIPTOR_H
#define CATALOG_DESCRIPTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

/* For reading and writing. As open(2). */
int descriptor_open(const char *path);

/* Whether `path` leads to its file, which `named` then describes. */
bool descriptor_is_at(int fd, const char *path, struct stat *named);

/* Unlocks it and gives it up. Closing it could cost another SQLite in this process its lock. */
void descriptor_park(int fd, const char *path);

/* Except those whose files are locked, which a later call closes. */
void descriptor_close_parked(void);

/* These give false if somebody is still in the way at the steady time `deadline_ms`. Only our own
 * commits are in a reader's way. A writer waits for every SQLite client and for our readers. */
bool descriptor_lock_to_read(int fd, int64_t deadline_ms);
bool descriptor_lock_to_write(int fd, int64_t deadline_ms);
void descriptor_unlock(int fd);

#endif
