/* Hashing the weights in a folder. */
#include "engine/weights/digest.h"

#include "base/text.h"
#include "engine/weights/pytorch_files.h"

#include <openssl/evp.h>
#include <string.h>

struct sum {
    uint8_t bytes[32];
};

struct hasher {
    struct file_source *source;
    EVP_MD_CTX *context;
    uint8_t *block;
    VEC(struct sum) sums;
    const cancel_flag *cancel;
};

static bool is_hidden(const char *path)
{
    return *path == '.' || strstr(path, "/.");
}

bool digest_is_weights(const char *path)
{
    return !is_hidden(path) && (path_is_safetensors(path) || pytorch_file_has_ending(path) ||
                                pytorch_file_is_dcp_data(path) || path_has_ending(path, ".npz") ||
                                path_has_ending(path, ".gguf"));
}

static int checked(int succeeded)
{
    return succeeded ? CKPT_OK : fail(CKPT_ENOMEM, "OpenSSL cannot compute a SHA-256");
}

static int add_file(struct hasher *hasher, const struct source_file *file)
{
    TRY(checked(EVP_DigestInit_ex(hasher->context, EVP_sha256(), NULL)));
    for (uint64_t at = 0; at < file->size; at += MIB) {
        size_t size = min_u64(MIB, file->size - at);
        TRY(source_read(file, at, hasher->block, size, hasher->cancel));
        TRY(checked(EVP_DigestUpdate(hasher->context, hasher->block, size)));
    }
    struct sum result;
    TRY(checked(EVP_DigestFinal_ex(hasher->context, result.bytes, NULL)));
    return VEC_PUSH(&hasher->sums, result);
}

static int compare_sums(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct sum));
}

static int hash_all(char *text, struct hasher *hasher, const char *path)
{
    TRY(checked(hasher->context && hasher->block));
    TRY(source_open(&hasher->source, path,
                    &(struct source_options){.skip_git = true, .cancel = hasher->cancel}));
    const struct source_listing *listing = source_list(hasher->source);
    bool has_weights = false;
    VEC_EACH (file, &listing->files)
        has_weights |= digest_is_weights(file->path);
    VEC_EACH (file, &listing->files)
        if (!listing->is_folder ||
            (has_weights ? digest_is_weights(file->path) : !is_hidden(file->path)))
            TRY(add_file(hasher, file));
    if (hasher->sums.count == 0)
        return fail(CKPT_EINVAL, "%s has no files", path);
    VEC_SORT(&hasher->sums, compare_sums);
    struct sum all;
    TRY(checked(EVP_Digest(hasher->sums.items, hasher->sums.count * sizeof(struct sum), all.bytes,
                           NULL, EVP_sha256(), NULL)));
    text_from_bytes(text, all.bytes, sizeof all.bytes);
    return CKPT_OK;
}

int digest_weights(char text[DIGEST_TEXT_SIZE], const char *path, const cancel_flag *cancel)
{
    struct hasher hasher = {
        .context = EVP_MD_CTX_new(), .block = mem_resize(NULL, MIB), .cancel = cancel};
    int rc = hash_all(text, &hasher, path);
    source_close(hasher.source);
    EVP_MD_CTX_free(hasher.context);
    mem_free(hasher.block);
    VEC_FREE(&hasher.sums);
    return rc;
}
