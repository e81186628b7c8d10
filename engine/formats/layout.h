/* The layout blob: what export needs, beside a checkpoint's tensors and files, to write an imported
 * source again byte for byte. docs/format.md gives its encoding. No I/O. */
#ifndef ENGINE_FORMATS_LAYOUT_H
#define ENGINE_FORMATS_LAYOUT_H

#include "engine/formats/paths.h"
#include "engine/formats/safetensors.h"

#define LAYOUT_BLOB "chunkpoint/layout"

enum {
    LAYOUT_MAX_BYTES = 128000000
};

struct layout_shard {
    const char *path;
    const char *json; /* the file's header as it was, without a terminator */
    size_t json_size;
    struct safetensors_header header; /* parsed from `json` */
};

/* One safetensors file, or the shards of one index. */
struct weight_set {
    const char *prefix;     /* that the checkpoint puts before the names in the headers */
    const char *index_path; /* "" if it has none */
    const char *index;
    size_t index_size;
    struct layout_shard *shards;
    size_t shard_count; /* at least one */
};

/* Zero is empty. */
struct layout {
    bool lone_file; /* the source was one file, not a folder or an index */
    VEC(struct weight_set) sets;
    struct path_list executables, empty_folders;
    struct arena arena;
};

/* The file that stands for a set in messages: its index, or else its only shard. */
const char *weight_set_path(const struct weight_set *set);

int layout_encode(struct buffer *out, const struct layout *from);

/* Parses the headers too. The layout points into `bytes`; free it after a failure as well. */
int layout_decode(struct layout *out, const void *bytes, size_t size);

void layout_free(struct layout *layout);

#endif
