#include "engine/files/bucket_mount.h"

#include "backends/mount.h"
#include "backends/path.h"
#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

/* Mountpoint for S3 tells no type. s3fs keeps a copy of its own, and passes for a disk. */
bool bucket_mount_holds(int folder)
{
    static const char *const types[] = {"fuse", "fuse.gcsfuse", "fuse.goofys", "fuse.rclone"};
    char type[MOUNT_TYPE_BYTES];
    if (!mount_find_fuse_type(type, folder))
        return false;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(type, types[i]) == 0)
            return true;
    return false;
}

/* /tmp is often in memory. */
const char *bucket_mount_draft_folder(void)
{
    const char *folder = secure_getenv("TMPDIR");
    return folder && *folder ? folder : "/var/tmp";
}

/* The upload may fail as late as the close. */
static int copy_file(int source, const struct stat *status, int to, const char *path)
{
    int fd = openat(to, path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, status->st_mode & ALLPERMS);
    if (fd < 0)
        return errno;
    int error = 0;
    for (off_t done = 0; done < status->st_size && !error;) {
        ssize_t sent = sendfile(fd, source, &done, (size_t)(status->st_size - done));
        error = sent == 0 ? ENODATA : sent < 0 && errno != EINTR ? errno : 0;
    }
    if (!error && sync_descriptor(fd) != 0)
        error = errno;
    if (close(fd) != 0 && !error)
        error = errno;
    if (error)
        unlinkat(to, path, 0);
    return error;
}

int bucket_mount_copy(int from, int to, const char *path)
{
    int source = openat(from, path, O_RDONLY | O_CLOEXEC), error;
    if (source < 0)
        return errno;
    struct stat status;
    if (fstat(source, &status) != 0)
        error = errno;
    else if (S_ISDIR(status.st_mode))
        error = mkdirat(to, path, 0777) == 0 ? 0 : errno;
    else
        error = copy_file(source, &status, to, path);
    close(source);
    return error;
}
