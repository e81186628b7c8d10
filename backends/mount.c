#include "backends/mount.h"

#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#ifndef FUSE_SUPER_MAGIC
#define FUSE_SUPER_MAGIC 0x65735546 /* in the headers from Linux 5.17 */
#endif

bool mount_find_fuse_type(char type[MOUNT_TYPE_BYTES], int fd)
{
    struct statfs filesystem;
    if (fstatfs(fd, &filesystem) != 0 || filesystem.f_type != FUSE_SUPER_MAGIC)
        return false;
    snprintf(type, MOUNT_TYPE_BYTES, "fuse");
    struct stat info;
    FILE *mounts = fstat(fd, &info) == 0 ? fopen("/proc/self/mountinfo", "re") : NULL;
    if (!mounts)
        return true;
    char device[32], its_device[32], *line = NULL;
    snprintf(device, sizeof device, "%u:%u", major(info.st_dev), minor(info.st_dev));
    for (size_t room = 0; getline(&line, &room, mounts) > 0;) {
        const char *rest = strstr(line, " - ");
        _Static_assert(MOUNT_TYPE_BYTES == 64, "the format below");
        if (rest && sscanf(line, "%*s %*s %31s", its_device) == 1 &&
            strcmp(its_device, device) == 0 && sscanf(rest, " - %63s", type) == 1)
            break;
    }
    free(line);
    fclose(mounts);
    return true;
}
