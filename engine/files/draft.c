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
static void let_go(struct draft_folder *self)
{
    if (self->lock >= 0) {
        flock(self->lock, LOCK_UN);
        close(self->lock);
    }
    if (self->folder >= 0)
        close(self->folder);
}

/* Returns an errno value: EWOULDBLOCK or ENOENT if another has the draft, or has removed it. Where
 * there is no lock to be had, it succeeds without `*locked`. */
static int take(struct draft_folder *self, bool *locked, int create)
{
    *locked = false;
    self->lock = -1;
    self->folder = open_folder(self->parent, self->name);
    if (self->folder < 0)
        return errno;
    self->lock = openat(self->folder, LOCK, O_RDWR | O_NOFOLLOW | O_CLOEXEC | create, 0666);
    int error = self->lock < 0 || flock(self->lock, LOCK_EX | LOCK_NB) != 0 ? errno : 0;
    *locked = !error;
    if (self->lock < 0 ? error == ENOENT && !create
                       : error == ENOSYS || error == ENOLCK || error == EOPNOTSUPP)
        error = 0;
    struct stat status;
    if (*locked && fstat(self->lock, &status) == 0 && status.st_nlink == 0)
        error = ENOENT;
    if (error)
        let_go(self);
    return error;
}

static bool holds(const struct draft_folder *self, const char *name)
{
    struct stat status;
    return fstatat(self->folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

/* The lock file goes last, so that what a kill leaves of the draft still has it. NFS removes it
 * only once it is closed. */
static void remove_draft(struct draft_folder *self)
{
    char kept[sizeof KEPT_PREFIX + sizeof self->name];
    snprintf(kept, sizeof kept, KEPT_PREFIX "%s", self->name + strlen(PREFIX));
    unlinkat(self->folder, DRAFT_OLD, AT_REMOVEDIR);
    if (!holds(self, DRAFT_OLD) || !holds(self, DRAFT_NEW)) {
        empty_folder(self->folder, ".", 0);
        unlinkat(self->folder, LOCK, 0);
    } else if (renameat(self->parent, self->name, self->parent, kept) == 0) {
        empty_folder(self->folder, DRAFT_NEW, 1);
    }
    let_go(self);
    unlinkat(self->parent, self->name, AT_REMOVEDIR);
}

static bool read_boot_id(char id[BOOT_ID_BYTES])
{
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    bool known = fd >= 0 && file_read_fully(fd, id, BOOT_ID_BYTES, 0) == 0;
    if (fd >= 0)
        close(fd);
    return known;
}

static int make_draft(struct draft_folder *self)
{
    uint8_t random[RANDOM_BYTES];
    char digits[2 * sizeof random + 1], boot_id[BOOT_ID_BYTES];
    bool locked;
    if (random_fill(random, sizeof random) != CKPT_OK)
        return EIO;
    snprintf(self->name, sizeof self->name, PREFIX "%s",
             text_from_bytes(digits, random, sizeof random));
    if (mkdirat(self->parent, self->name, 0777) != 0)
        return errno;
    int error = take(self, &locked, O_CREAT);
    if (error)
        unlinkat(self->parent, self->name, AT_REMOVEDIR);
    else if (locked && read_boot_id(boot_id))
        file_write_fully(self->lock, boot_id, sizeof boot_id, 0);
    return error;
}

int draft_open(struct draft_folder *out, int parent)
{
    struct draft_folder made = {.parent = parent};
    int error = ENOENT;
    for (unsigned tries = 0; tries < MOST_TRIES && (error == ENOENT || error == EWOULDBLOCK);
         tries++)
        error = make_draft(&made);
    *out = error ? (struct draft_folder){0} : made;
    return error;
}

void draft_close(struct draft_folder *self)
{
    if (*self->name)
        remove_draft(self);
    *self = (struct draft_folder){0};
}

/* ---- Sweeping ---- */

static bool is_draft_name(const char *name)
{
    uint8_t random[RANDOM_BYTES];
    return text_starts_with(name, PREFIX) && strlen(name) == strlen(PREFIX) + 2 * sizeof random &&
           text_to_bytes(random, sizeof random, name + strlen(PREFIX));
}

static bool is_from_this_kernel(const struct draft_folder *found)
{
    char ours[BOOT_ID_BYTES], theirs[BOOT_ID_BYTES];
    return read_boot_id(ours) && file_read_fully(found->lock, theirs, sizeof theirs, 0) == 0 &&
           memcmp(ours, theirs, sizeof ours) == 0;
}

static bool is_on_this_host_alone(const char *folder)
{
    struct storage *io;
    if (storage_open(&io, folder, OPEN_TIMEOUT_MS) != CKPT_OK)
        return false;
    bool alone = storage_traits(io)->local_folder != NULL;
    storage_close(io);
    return alone;
}

static bool is_old(const struct draft_folder *found)
{
    struct stat status;
    return fstat(found->folder, &status) == 0 &&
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
        struct draft_folder found = {.parent = dirfd(listing)};
        bool locked;
        memcpy(found.name, each->d_name, strlen(each->d_name));
        if (take(&found, &locked, 0) != 0)
            continue;
        if ((locked && (is_from_this_kernel(&found) || is_on_this_host_alone(folder))) ||
            is_old(&found))
            remove_draft(&found);
        else
            let_go(&found);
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
