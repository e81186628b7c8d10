/* The header of a safetensors file: eight bytes of length, then JSON that places each tensor in the
 * data that follows. No I/O. Messages name the cause, and the caller adds the file. */
#ifndef ENGINE_FORMATS_SAFETENSORS_H
#define ENGINE_FORMATS_SAFETENSORS_H

#include "base/buffer.h"

#include <chunkpoint/chunkpoint.h>

enum {
    SAFETENSORS_LENGTH_BYTES = 8,
    SAFETENSORS_MAX_HEADER_BYTES = 100000000,
    /* A save holds about 1.3 KB for each tensor, and seven copies of its name. These two keep the
     * import and the export of one file under 512 MiB. */
    SAFETENSORS_MAX_TENSORS = 200000,
    SAFETENSORS_MAX_LISTED_BYTES = 20000000,
    SAFETENSORS_SNIFF_BYTES = 64
};

#define SAFETENSORS_METADATA_KEY "__metadata__"

struct header_tensor {
    const char *name;
    ckpt_dtype dtype;
    uint32_t ndim;
    const int64_t *shape;
    uint64_t offset, size; /* in bytes, from the start of the data */
};

struct header_note {
    const char *key;
    const char *quoted; /* the value as JSON, without a terminator */
    size_t quoted_size;
};

/* Zero is empty. */
struct safetensors_header {
    VEC(struct header_tensor) tensors; /* in the order of their data */
    VEC(struct header_note) notes;     /* the members of __metadata__ */
    uint64_t data_size;
};

/* The tensors of one file so far, as its limits count them. Zero is empty. */
struct header_counts {
    size_t tensors, listed_bytes; /* of names, and 8 for each dimension */
};

/* Counts one more tensor, and says whether the file is still within its limits. */
bool header_counts_add(struct header_counts *counts, const struct header_tensor *tensor);

/* Whether a file that starts with these bytes is a Git LFS pointer. */
bool safetensors_is_pointer(const void *start, size_t size);

/* If a file that starts with these bytes is a known stand-in for weights, says which and what to
 * do, as words to follow the file's name. Else NULL. */
const char *safetensors_stand_in(const void *start, size_t size);

/* Gives the size of the JSON, from the first SAFETENSORS_SNIFF_BYTES of a file (or all of it). */
int safetensors_header_size(size_t *json_size, const void *start, uint64_t file_size);

/* Checks everything, and that the ranges tile the data. Names and shapes are put in `arena`, and
 * the notes point into `json`. Free the header after a failure too. */
int safetensors_parse(struct safetensors_header *header, struct arena *arena, const char *json,
                      size_t size);

/* Checks the size of a file against its parsed header. */
int safetensors_check_size(const struct safetensors_header *header, size_t json_size,
                           uint64_t file_size);

/* Writes the JSON for tensors that have their offsets, padded so that the data is aligned. */
int safetensors_encode(struct buffer *json, const struct safetensors_header *header);

void safetensors_header_free(struct safetensors_header *header);

#endif
