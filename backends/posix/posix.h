/* The backend for folders, on a local disk or a shared filesystem. Each object is one file. */
#ifndef BACKENDS_POSIX_POSIX_H
#define BACKENDS_POSIX_POSIX_H

#include <chunkpoint/backend.h>

extern const ckpt_backend_ops posix_ops;

/* The path in an address that is one, or is a file:// URL. `path` holds PATH_MAX bytes. */
int path_as_spelled(char *path, const char *address);

#endif
