/* How an upload is cut into parts, for the backends and their callers alike. */
#ifndef BACKENDS_PART_SIZE_H
#define BACKENDS_PART_SIZE_H

#include <stdint.h>

enum {
    STORAGE_UPLOAD_MOST_PARTS = 10000
};

/* The size to give every part but the last, for an object of at most `object_size` bytes. */
uint64_t storage_upload_part_size(uint64_t object_size);

#endif
