/* Telling FUSE mounts apart, which all have one magic number. */
#ifndef BACKENDS_MOUNT_H
#define BACKENDS_MOUNT_H

#include <stdbool.h>

enum {
    MOUNT_TYPE_BYTES = 64
};

/* False unless `fd` is on a FUSE mount. Its type is such as "fuse.s3fs", or "fuse" if none is told.
 */
bool mount_find_fuse_type(char type[MOUNT_TYPE_BYTES], int fd);

#endif
