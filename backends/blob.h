/* A blob in the Hub's cache is named by its checksum, in hex: a large file's SHA-256, or the SHA-1
 * that Git gives any other. A local path may lead to one too, so this is outside the Hub's backend.
 */
#ifndef BACKENDS_BLOB_H
#define BACKENDS_BLOB_H

#include "base/system.h"

enum {
    BLOB_GIT_DIGITS = 40,
    BLOB_LARGE_DIGITS = 64,
    BLOB_NAME_SIZE = BLOB_LARGE_DIGITS + 1
};

/* Whether `path`, below the open folder `root`, is a blob or leads to one, and the blob's name. */
bool blob_name_of_path(char name[BLOB_NAME_SIZE], int root, const char *path);

/* Reads the whole of an open file, and says whether it has the checksum `name`. */
int blob_check(bool *good, const char *name, int fd, uint64_t size, const cancel_flag *cancel);

/* The same in steps, for a file that is still arriving. Zero is closed; close it after a failure
 * too. `name` must outlive it. */
struct blob_hasher {
    const char *name;
    struct evp_md_ctx_st *digest;
    uint8_t *scratch;
};

/* Starts, or starts again, on a file of this size. */
int blob_hasher_begin(struct blob_hasher *hasher, const char *name, uint64_t size);
int blob_hasher_add(struct blob_hasher *hasher, int fd, uint64_t offset, uint64_t size,
                    const cancel_flag *cancel);
bool blob_hasher_matches(struct blob_hasher *hasher);
void blob_hasher_close(struct blob_hasher *hasher);

#endif
