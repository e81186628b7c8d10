/* A sweeper removes a draft at once only if it gets the lock, and the lock is sure to be the one
 * that the owner held. A shared filesystem may keep its locks within each host, and not say so, so
 * the lock file names the owner's kernel. Any other draft must be old: one from another host, from
 * a filesystem without locks, or from release 0.1.0, which made no lock file. */
#include "engine/files/draft.h"

#include "backends/storage.h"
#include "base/file.h"
#include "base/text.h"
#include "engine/formats/paths.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define PREFIX ".chunkpoint-export-"
#define KEPT_PREFIX ".chunkpoint-replaced-"
#define LOCK "lock"

enum {
    RANDOM_BYTES = 8,
    BOOT_ID_BYTES = 36,
    MOST_TRIES = 100,
    MOST_DEPTH = PATH_MAX / 2,
    OPEN_TIMEOUT_MS = 10000
};

static int open_folder(int parent, const char *name)
{
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

/* Takes the descriptor, even on failure. */
static DIR *list_folder(int fd)
{
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing && fd >= 0)
        close(fd);
    return listing;
}

/* Follows no link. At the top, the lock file stays. */
static void empty_folder(int parent, const char *name, unsigned depth)
{
    DIR *listing = depth < MOST_DEPTH ? list_folder(open_folder(parent, name)) : NULL;
    if (!listing)
        return;
    int fd = dirfd(listing);
    for (const struct dirent *each; (each = readdir(listing));) {
        if (!path_is_contained(each->d_name) || (depth == 0 && strcmp(each->d_name, LOCK) == 0) ||
            unlinkat(fd, each->d_name, 0) == 0 || unlinkat(fd, each->d_name, AT_REMOVEDIR) == 0)
            continue;
        empty_folder(fd, each->d_name, depth + 1);
        unlinkat(fd, each->d_name, AT_REMOVEDIR);
    }
    closedir(listing);
}

/* Closing alone would leave the lock with any child that was forked meanwhile. */
static void unlock_draft(struct draft_folder *folder)
{
    if (folder->lock >= 0) {
        flock(folder->lock, LOCK_UN);
        close(folder->lock);
    }
    if (folder->folder >= 0)
        close(folder->folder);
}

/* Returns an errno value: EWOULDBLOCK or ENOENT if another has the draft, or has removed it. Where
 * there is no lock to be had, it succeeds without `*locked`. */
static int lock_draft(struct draft_folder *folder, bool *locked, int create)
{
    *locked = false;
    folder->lock = -1;
    folder->folder = open_folder(folder->parent, folder->name);
    if (folder->folder < 0)
        return errno;
    folder->lock = openat(folder->folder, LOCK, O_RDWR | O_NOFOLLOW | O_CLOEXEC | create, 0666);
    int error = folder->lock < 0 || flock(folder->lock, LOCK_EX | LOCK_NB) != 0 ? errno : 0;
    *locked = !error;
    if (folder->lock < 0 ? error == ENOENT && !create
                         : error == ENOSYS || error == ENOLCK || error == EOPNOTSUPP)
        error = 0;
    struct stat status;
    if (*locked && fstat(folder->lock, &status) == 0 && status.st_nlink == 0)
        error = ENOENT;
    if (error)
        unlock_draft(folder);
    return error;
}

static bool draft_contains(const struct draft_folder *folder, const char *name)
{
    struct stat status;
    return fstatat(folder->folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

/* The lock file goes last, so that what a kill leaves of the draft still has it. NFS removes it
 * only once it is closed. */
static void remove_draft(struct draft_folder *folder)
{
    char kept[sizeof KEPT_PREFIX + sizeof folder->name];
    snprintf(kept, sizeof kept, KEPT_PREFIX "%s", folder->name + strlen(PREFIX));
    unlinkat(folder->folder, DRAFT_OLD, AT_REMOVEDIR);
    if (!draft_contains(folder, DRAFT_OLD) || !draft_contains(folder, DRAFT_NEW)) {
        empty_folder(folder->folder, ".", 0);
        unlinkat(folder->folder, LOCK, 0);
    } else if (renameat(folder->parent, folder->name, folder->parent, kept) == 0) {
        empty_folder(folder->folder, DRAFT_NEW, 1);
    }
    unlock_draft(folder);
    unlinkat(folder->parent, folder->name, AT_REMOVEDIR);
}

static bool read_boot_id(char id[BOOT_ID_BYTES])
{
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    bool known = fd >= 0 && file_read_fully(fd, id, BOOT_ID_BYTES, 0) == 0;
    if (fd >= 0)
        close(fd);
    return known;
}

static int make_draft(struct draft_folder *folder)
{
    uint8_t random[RANDOM_BYTES];
    char digits[2 * sizeof random + 1], boot_id[BOOT_ID_BYTES];
    bool locked;
    if (random_fill(random, sizeof random) != CKPT_OK)
        return EIO;
    snprintf(folder->name, sizeof folder->name, PREFIX "%s",
             text_from_bytes(digits, random, sizeof random));
    if (mkdirat(folder->parent, folder->name, 0777) != 0)
        return errno;
    int error = lock_draft(folder, &locked, O_CREAT);
    if (error)
        unlinkat(folder->parent, folder->name, AT_REMOVEDIR);
    else if (locked && read_boot_id(boot_id))
        file_write_fully(folder->lock, boot_id, sizeof boot_id, 0);
    return error;
}

int draft_open(struct draft_folder *out, int parent)
{
    struct draft_folder folder = {.parent = parent};
    int error = ENOENT;
    for (unsigned tries = 0; tries < MOST_TRIES && (error == ENOENT || error == EWOULDBLOCK);
         tries++)
        error = make_draft(&folder);
    *out = error ? (struct draft_folder){0} : folder;
    return error;
}

void draft_close(struct draft_folder *folder)
{
    if (*folder->name)
        remove_draft(folder);
    *folder = (struct draft_folder){0};
}

/* ---- Sweeping ---- */

static bool is_draft_name(const char *name)
{
    uint8_t random[RANDOM_BYTES];
    return text_starts_with(name, PREFIX) && strlen(name) == strlen(PREFIX) + 2 * sizeof random &&
           text_to_bytes(random, sizeof random, name + strlen(PREFIX));
}

static bool is_from_this_kernel(const struct draft_folder *folder)
{
    char ours[BOOT_ID_BYTES], theirs[BOOT_ID_BYTES];
    return read_boot_id(ours) && file_read_fully(folder->lock, theirs, sizeof theirs, 0) == 0 &&
           memcmp(ours, theirs, sizeof ours) == 0;
}

static bool is_on_this_host_alone(const char *folder)
{
    struct storage *storage;
    if (storage_open(&storage, folder, OPEN_TIMEOUT_MS) != CKPT_OK)
        return false;
    bool alone = storage_traits(storage)->local_folder != NULL;
    storage_close(storage);
    return alone;
}

static bool is_old(const struct draft_folder *folder)
{
    struct stat status;
    return fstat(folder->folder, &status) == 0 &&
           status.st_mtime < (clock_wall_ms() - DRAFT_ABANDONED_MS) / 1000;
}

static void sweep_folder(const char *folder)
{
    DIR *listing = list_folder(open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!listing)
        return;
    for (const struct dirent *each; (each = readdir(listing));) {
        if (!is_draft_name(each->d_name))
            continue;
        struct draft_folder draft_folder = {.parent = dirfd(listing)};
        bool locked;
        memcpy(draft_folder.name, each->d_name, strlen(each->d_name));
        if (lock_draft(&draft_folder, &locked, 0) != 0)
            continue;
        if ((locked && (is_from_this_kernel(&draft_folder) || is_on_this_host_alone(folder))) ||
            is_old(&draft_folder))
            remove_draft(&draft_folder);
        else
            unlock_draft(&draft_folder);
    }
    closedir(listing);
}

/* A draft lies in the deepest folder that existed then, which may be above the deepest now. */
void draft_sweep(const char *path)
{
    char folder[PATH_MAX];
    if (*path != '/')
        sweep_folder(".");
    for (const char *slash = path; (slash = strchr(slash, '/')); slash++) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash + 1 - path), path);
        sweep_folder(folder);
    }
}
