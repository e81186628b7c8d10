/* Checking a blob's bytes against its name. */
#include "backends/blob.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    SCRATCH_BYTES = 256 << 10,
    MOST_LINKS = 40
};

/* `name` points at the last part of `path`. Other programs name files in hex too, by other sums. */
static bool is_blob(int root, const char *path, const char *name)
{
    char probe[PATH_MAX + sizeof "../snapshots/../blobs/"];
    if (!text_is_hex(name, BLOB_LARGE_DIGITS) && !text_is_hex(name, BLOB_GIT_DIGITS))
        return false;
    snprintf(probe, sizeof probe, "%.*s../snapshots/../blobs/%s", (int)(name - path), path, name);
    return faccessat(root, probe, F_OK, 0) == 0;
}

/* One link at a time, since a blob may itself be a link to a file of another name. */
bool blob_name_of_path(char name[BLOB_NAME_SIZE], int root, const char *path)
{
    char at[PATH_MAX], target[PATH_MAX];
    snprintf(at, sizeof at, "%s", path);
    for (unsigned links = 0; links <= MOST_LINKS; links++) {
        char *slash = strrchr(at, '/'), *last = slash ? slash + 1 : at;
        if (is_blob(root, at, last)) {
            memcpy(name, last, strlen(last) + 1);
            return true;
        }
        ssize_t size = readlinkat(root, at, target, sizeof target);
        if (size > 0 && *target == '/')
            last = at;
        if (size <= 0 || size >= at + sizeof at - last)
            break;
        *(char *)mempcpy(last, target, (size_t)size) = '\0';
    }
    return false;
}

/* Git hashes a file behind a header that gives its size. */
int blob_hasher_begin(struct blob_hasher *hasher, const char *name, uint64_t size)
{
    bool large = strlen(name) == BLOB_LARGE_DIGITS;
    char header[32];
    int header_size = snprintf(header, sizeof header, "blob %" PRIu64, size) + 1;
    blob_hasher_close(hasher);
    *hasher = (struct blob_hasher){name, EVP_MD_CTX_new(), mem_resize(NULL, SCRATCH_BYTES)};
    if (!hasher->digest || !hasher->scratch)
        return fail(CKPT_ENOMEM, "out of memory for a checksum");
    if (EVP_DigestInit_ex(hasher->digest, large ? EVP_sha256() : EVP_sha1(), NULL) != 1)
        return fail(CKPT_EUNSUPPORTED, "OpenSSL refuses to compute the file's checksum");
    EVP_DigestUpdate(hasher->digest, header, large ? 0 : (size_t)header_size);
    return CKPT_OK;
}

int blob_hasher_add(struct blob_hasher *hasher, int fd, uint64_t offset, uint64_t size,
                    const cancel_flag *cancel)
{
    for (uint64_t done = 0; done < size; done += SCRATCH_BYTES) {
        size_t step = min_u64(SCRATCH_BYTES, size - done);
        TRY(cancel_check(cancel));
        int error = file_read_fully(fd, hasher->scratch, step, offset + done);
        if (error) {
            fail_errno(error, "cannot read it from the cache");
            return CKPT_EIO;
        }
        EVP_DigestUpdate(hasher->digest, hasher->scratch, step);
    }
    return CKPT_OK;
}

bool blob_hasher_matches(struct blob_hasher *hasher)
{
    uint8_t sum[EVP_MAX_MD_SIZE];
    char digits[2 * sizeof sum + 1];
    unsigned size = 0;
    EVP_DigestFinal_ex(hasher->digest, sum, &size);
    return strcmp(text_from_bytes(digits, sum, size), hasher->name) == 0;
}

void blob_hasher_close(struct blob_hasher *hasher)
{
    EVP_MD_CTX_free(hasher->digest);
    mem_free(hasher->scratch);
    *hasher = (struct blob_hasher){0};
}

int blob_check(bool *good, const char *name, int fd, uint64_t size, const cancel_flag *cancel)
{
    struct blob_hasher hasher = {0};
    int rc = blob_hasher_begin(&hasher, name, size);
    if (rc == CKPT_OK)
        rc = blob_hasher_add(&hasher, fd, 0, size, cancel);
    *good = rc == CKPT_OK && blob_hasher_matches(&hasher);
    blob_hasher_close(&hasher);
    return rc;
}
