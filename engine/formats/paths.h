/* Relative paths with '/' between their parts, and what the names of model files say. No I/O. */
#ifndef ENGINE_FORMATS_PATHS_H
#define ENGINE_FORMATS_PATHS_H

#include "base/memory.h"

struct path_list {
    VEC_MEMBERS(const char *);
};

/* The last part, and the size of what precedes it, slash included. */
const char *path_name(const char *path);
int path_folder_size(const char *path);

/* The size of the deepest folder within the first `size` bytes of `path` that holds `other`. */
int path_shared_folder_size(const char *path, int size, const char *other);

/* From the last dot of the last part on, or "". */
const char *path_ending(const char *path);

/* Compares without regard to case. */
bool path_has_ending(const char *path, const char *ending);

/* Whether it stays below its folder: not absolute, and no part is empty, "." or "..". */
bool path_is_contained(const char *path);

/* Matches the last part with a shell pattern, in either case. */
bool path_name_matches(const char *path, const char *pattern);

bool path_is_safetensors(const char *path);

/* "model.safetensors.index.json", or a variant's "model.safetensors.index.fp16.json". */
bool path_is_index(const char *path);

bool path_is_safetensors_or_index(const char *path);

/* A PEFT adapter's weights, or their stem. */
bool path_is_adapter(const char *path);

/* The endings of weights in any format but safetensors. */
bool path_is_other_weights(const char *path);

/* What a whole file, its numbered shards and their index have in common: "unet/model.fp16" for
 * "unet/model.fp16-00001-of-00002.safetensors". Any other path is its own stem. */
char *path_stem(struct arena *arena, const char *path);

/* The reverse. Shards count from 1, and the only one is the whole file. */
char *path_of_shard(struct arena *arena, const char *stem, size_t number, size_t count);
char *path_of_index(struct arena *arena, const char *stem);

/* Whether from_pretrained looks for weights of this stem when it is given no variant. */
bool path_stem_is_standard(const char *stem);

#endif
