/* From an address to the one true path of its folder, and from a path to a descriptor. */
#include "backends/posix/internal.h"

#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool errno_is_absence(int error)
{
    return error == ENOENT || error == ENOTDIR;
}

/* Moves `path` on by one name. One that does not exist yet is taken as it is written. */
static int descend(char *path, const char *name)
{
    if (strcmp(name, ".") == 0)
        return CKPT_OK;
    if (strcmp(name, "..") == 0) {
        path_split(path, path);
        return CKPT_OK;
    }
    char next[PATH_MAX];
    TRY(path_join(next, path, name));
    struct stat info;
    if (lstat(next, &info) != 0) {
        if (errno != ENOENT)
            return fail_errno(errno, "cannot open %s", next);
        memcpy(path, next, strlen(next) + 1);
        return CKPT_OK;
    }
    if (!realpath(next, path) || stat(path, &info) != 0) {
        if (errno_is_absence(errno))
            return fail(CKPT_EINVAL, "%s is a link to a folder that does not exist", next);
        return fail_errno(errno, "cannot open %s", next);
    }
    if (!S_ISDIR(info.st_mode))
        return fail(CKPT_EINVAL, "%s is a file, but a store is a folder", next);
    return CKPT_OK;
}

int path_of_address(char *path, const char *address)
{
    char spelled[PATH_MAX];
    TRY(path_as_spelled(spelled, address));
    memcpy(path, "/", sizeof "/");
    if (spelled[0] != '/' && !getcwd(path, PATH_MAX))
        return fail_errno(errno, "cannot find the current folder, to open %s", address);
    char *rest;
    for (char *name = strtok_r(spelled, "/", &rest); name; name = strtok_r(NULL, "/", &rest))
        TRY(descend(path, name));
    return CKPT_OK;
}

/* An NFS client forgets the names that it found missing once it sees that their folder has changed.
 * SMB and FUSE clients keep them for a set time, but look a name up afresh if it is to be created.
 * Linking a folder to it does that, needs no right to write, and then always fails. */
int path_forget_absence(int folder, const char *name)
{
    struct statx fresh;
    if (linkat(folder, ".", folder, name, 0) != 0 && errno == EEXIST)
        return 0;
    return statx(folder, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &fresh);
}

/* The folder may be wrongly missing too. */
int path_open(const struct posix_store *store, const char *path, int flags)
{
    int fd = open(path, flags | O_CLOEXEC);
    if (fd >= 0 || errno != ENOENT || store->local || !path[1])
        return fd;
    char folder[PATH_MAX];
    const char *name = path_split(folder, path);
    int parent = path_open(store, folder, O_PATH | O_DIRECTORY);
    if (parent < 0)
        return -1;
    if (path_forget_absence(parent, name) == 0)
        fd = openat(parent, name, flags | O_CLOEXEC);
    int error = errno;
    close(parent);
    errno = error;
    return fd;
}
