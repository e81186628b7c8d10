/* CRC-32C, which guards a large upload for a fraction of the work of signing its SHA-256. */
#ifndef BACKENDS_S3_CHECKSUM_H
#define BACKENDS_S3_CHECKSUM_H

#include <chunkpoint/backend.h>
#include <stdbool.h>

#define CHECKSUM_HEADER "x-amz-checksum-crc32c"

struct checksum {
    char base64[9];
};

/* False if this processor has no instruction for it, and so it would be no faster. */
bool checksum_compute(struct checksum *out, const ckpt_bytes *parts, size_t count);

#endif
