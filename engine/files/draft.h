/* A draft: the hidden folder in which an export writes, before it renames its files into place.
 *
 *     .chunkpoint-export-HEX/lock     locked for as long as the export lives
 *     .chunkpoint-export-HEX/new      what it writes
 *     .chunkpoint-export-HEX/old      what it is replacing
 *
 * Whoever holds the lock owns the folder. The kernel lets go for a process that is killed, and the
 * next export then takes the lock and removes the draft.
 *
 * `new` goes once its contents are in place. So a draft with both `new` and something in `old` has
 * the only copy of files that were not replaced after all. It is renamed to
 * .chunkpoint-replaced-HEX, which nothing removes. */
#ifndef ENGINE_FILES_DRAFT_H
#define ENGINE_FILES_DRAFT_H

#include <stdbool.h>

#define DRAFT_NEW "new"
#define DRAFT_OLD "old"

enum {
    DRAFT_ABANDONED_MS = 24 * 60 * 60 * 1000 /* where no lock can show that an export has died */
};

/* Zero is closed. */
struct draft_folder {
    char name[40];
    int parent, folder, lock;
};

/* Makes one in the open folder `parent`, which must outlive it. Returns an errno value. */
int draft_open(struct draft_folder *out, int parent);

void draft_close(struct draft_folder *folder);

/* Removes the drafts of dead exports from each folder that `path` spells before a slash, and for a
 * relative path from the current one. What cannot be removed stays. */
void draft_sweep(const char *path);

#endif
