/* The backend for folders, on a local disk or a shared filesystem. Each object is one file. */
#ifndef BACKENDS_POSIX_POSIX_H
#define BACKENDS_POSIX_POSIX_H

#include <chunkpoint/backend.h>

extern const ckpt_backend_ops posix_ops;

#endif
