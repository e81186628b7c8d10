/* A model of what a power loss leaves of a folder, beneath the real POSIX backend.
 *
 * While the model watches, each call by which the library changes or syncs a file is a "moment".
 * A file's contents are safe once it has been synced, and a name once its folder has. Anything else
 * may be as it is now or as it has been at any time since, each file and each name on its own.
 * SQLite's syncs go unseen, so nothing of the catalog is ever safe. */
#ifndef TESTS_ENGINE_SWEEPS_DISK_H
#define TESTS_ENGINE_SWEEPS_DISK_H

#include <stdbool.h>
#include <stdint.h>

struct disk_watcher {
    void (*at_moment)(unsigned moment); /* they count from 1 */
    /* An fnmatch pattern for paths within the folder, or NULL. Syncing these does nothing. */
    const char *ignored_syncs;
    const char *unsynced_name; /* a path within the folder, or NULL; all else starts safe */
};

void disk_watch(const char *folder, struct disk_watcher watcher);
unsigned disk_stop(void); /* adds a last moment, and returns it */

/* What survives of all that was not safe. Higher numbers are seeds, for mixtures with torn files.
 */
enum {
    KEEP_NOTHING,
    KEEP_EVERYTHING, /* as after `kill -9` */
    KEEP_NAMES,      /* without their files' contents */
    KEEP_ONLY_LOG,
    KEEP_ALL_BUT_LOG,
    KEEP_AT_RANDOM
};

/* Equal for survivals that differ in nothing but the catalog and the reserve. */
uint64_t disk_fingerprint(unsigned moment, uint64_t keep);

/* Replaces the folder by what survives. */
void disk_rebuild(unsigned moment, uint64_t keep);

#endif
