/* The umask belongs to the whole process, so bits are set after the fact, under a temporary name.
 * A teammate therefore never meets a name that lacks them, even if its maker was killed. */
#include "backends/sharing.h"

#include "backends/path.h"
#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

struct sharing sharing_of(const char *store_folder)
{
    struct stat info;
    if (stat(store_folder, &info) != 0 || !(info.st_mode & S_ISGID) || !(info.st_mode & S_IWGRP))
        return (struct sharing){0};
    return (struct sharing){true, info.st_gid, info.st_mode & S_IRWXG};
}

void sharing_apply(const struct sharing *sharing, int fd)
{
    struct stat info;
    if (!sharing->is_shared || fstat(fd, &info) != 0)
        return;
    /* A folder that is older than the sharing hands down no group, and no other gets the bits. */
    if (info.st_gid != sharing->group && fchown(fd, (uid_t)-1, sharing->group) != 0)
        return;
    mode_t had = info.st_mode & ALLPERMS, mode = had & ~(mode_t)S_IRWXG;
    mode |= S_ISDIR(info.st_mode) ? sharing->group_bits | S_ISGID
                                  : sharing->group_bits & ~(mode_t)S_IXGRP;
    if (mode != had)
        fchmod(fd, mode);
}

static int make_empty(const char *path, mode_t type)
{
    if (type == S_IFDIR)
        return mkdir(path, 0777);
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return fd < 0 ? -1 : close(fd);
}

/* The bits must also reach the disk before the name does. */
static int share(const struct sharing *sharing, const char *path)
{
    int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return -1;
    sharing_apply(sharing, fd);
    int error = sync_descriptor(fd) == 0 ? 0 : errno;
    close(fd);
    errno = error;
    return error ? -1 : 0;
}

/* Without exclusive renames, a folder can replace only an empty one, and puts allow for that. */
static int give_name(const char *temporary, const char *path, mode_t type)
{
    int rc = renameat2(AT_FDCWD, temporary, AT_FDCWD, path, RENAME_NOREPLACE);
    if (rc != 0 && (errno == EINVAL || errno == ENOSYS))
        rc = type == S_IFDIR ? rename(temporary, path) : link(temporary, path);
    return rc;
}

int sharing_create(const struct sharing *sharing, const char *path, mode_t type)
{
    if (!sharing->is_shared)
        return make_empty(path, type);
    char folder[PATH_MAX], name[NAME_MAX + 1], temporary[PATH_MAX];
    if (path_name_temporary(name, path_split(folder, path)) != CKPT_OK)
        return -1;
    if (path_join(temporary, folder, name) != CKPT_OK) {
        errno = ENAMETOOLONG;
        return -1;
    }
    if (make_empty(temporary, type) != 0)
        return -1;
    int error = share(sharing, temporary) == 0 && give_name(temporary, path, type) == 0 ? 0 : errno;
    remove(temporary);
    errno = error == ENOTEMPTY ? EEXIST : error;
    return error ? -1 : 0;
}
