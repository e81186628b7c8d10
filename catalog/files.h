/* The catalog's files: the database, and beside it our -lock and, during a transaction, -draft. */
#ifndef CATALOG_FILES_H
#define CATALOG_FILES_H

#include "base/memory.h"

struct catalog_files {
    const char *folder, *database, *lock, *draft; /* absolute; all NULL for a private catalog */
    struct arena arena;
};

int files_name(struct catalog_files *files, const char *path);

/* Takes the writers' lock, or gives CKPT_ECONFLICT at the steady time `deadline_ms`. */
int files_lock(const struct catalog_files *files, int *lock, int64_t deadline_ms);
void files_unlock(int lock);

/* Under the lock. It takes the place of any that a killed writer left. */
int files_create_draft(const struct catalog_files *files, int *draft);

/* Under the lock. Removes the journal or WAL of any other SQLite, which its readers would apply. */
void files_remove_journals(const struct catalog_files *files);

#endif
