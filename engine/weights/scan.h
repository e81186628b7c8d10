/* Reading a source's headers and indexes, and deciding what each file and tensor is saved as. */
#ifndef ENGINE_WEIGHTS_SCAN_H
#define ENGINE_WEIGHTS_SCAN_H

#include "base/map.h"
#include "engine/files/files.h"
#include "engine/formats/layout.h"
#include "engine/formats/shard_index.h"

/* A file of weights that PyTorch has to read. */
struct pytorch_file {
    const struct source_file *file;
    const char *set; /* the path of the file that stands for its set; compared as a pointer */
    const char *prefix;
    const char *names; /* a JSON array of the tensors that its index puts in it, or NULL */
    const char *local; /* NULL until it is fetched */
};

/* Zero it, then set `store` and `source`. */
struct weights_scan {
    ckpt_store *store; /* for warnings; weights_scan_model does without */
    struct file_source *source;
    const cancel_flag *cancel;
    const char *named; /* the file or index that the folder's config says to open, or NULL */
    struct layout layout;
    VEC(struct pytorch_file) pickles; /* if there are any, no safetensors are parsed */
    struct map parsed; /* path to source_file, for the files that are not saved as they are */
    size_t text_bytes, tensor_count;
};

/* Fills the layout. With `raw` it has no weight sets, and nothing is read. */
int weights_scan_source(struct weights_scan *scan, bool raw);

/* Fills the layout with the weight sets that someone who loads the source as a model would mean. */
int weights_scan_model(struct weights_scan *scan);

/* Adds every weight set to the layout, which checks it, and does no more. */
int weights_scan_safetensors(struct weights_scan *scan);

/* NULL for a file that is to be saved as it is. */
const struct source_file *weights_scan_parsed(const struct weights_scan *scan, const char *path);
void weights_scan_free(struct weights_scan *scan);

/* For pytorch_scan.c: */

/* Marks a file as parsed, and gives a copy that stays where it is when the listing grows. */
int weights_scan_claim(const struct source_file **claimed, struct weights_scan *scan,
                       const struct source_file *file);

/* Claims an index, puts its text in `set` and appends its rows, sorted by shard. */
int weights_scan_index(struct shard_index_rows *rows, struct arena *names, struct weight_set *set,
                       struct weights_scan *scan, const struct source_file *file);

/* Finds the file that the index at that path calls `name`. */
int weights_scan_find_shard(const struct source_file **file, struct weights_scan *scan,
                            const char *index, const char *name);

/* Fails, for a file that is named like weights and holds none that can be read. */
int weights_scan_refuse(const struct weights_scan *scan, const struct source_file *file);

#endif
