/* The checksums of a request's body, in the form that S3 takes them. */
#ifndef BACKENDS_S3_CHECKSUM_H
#define BACKENDS_S3_CHECKSUM_H

#include <chunkpoint/backend.h>
#include <stdbool.h>

#define CHECKSUM_CRC_HEADER "x-amz-checksum-crc32c"

struct s3_checksum {
    const char *header;
    char base64[25];
};

/* Whether this processor computes CRC-32C for a fraction of the work of a SHA-256. */
bool checksum_crc_is_fast(void);
void checksum_crc(struct s3_checksum *out, const ckpt_bytes *parts, size_t count);

/* MD5, which every server takes; or CRC-32C where OpenSSL has no MD5, as in FIPS mode. */
void checksum_portable(struct s3_checksum *out, const ckpt_bytes *parts, size_t count);

#endif
