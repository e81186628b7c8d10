/* Reading a source's headers and indexes, and deciding what each file and tensor is saved as. */
#ifndef ENGINE_WEIGHTS_SCAN_H
#define ENGINE_WEIGHTS_SCAN_H

#include "base/map.h"
#include "engine/files/files.h"
#include "engine/formats/layout.h"
#include "engine/formats/shard_index.h"

/* A file of weights that PyTorch has to read. */
struct pickled_file {
    const struct source_file *file;
    const char *set; /* the path of the file that stands for its set; compared as a pointer */
    const char *prefix;
    const char *names; /* a JSON array of the tensors that its index puts in it, or NULL */
    const char *local; /* NULL until it is fetched */
};

/* Zero it, then set `store` and `source`. */
struct import_scan {
    ckpt_store *store; /* for warnings; import_scan_model does without */
    struct file_source *source;
    const cancel_flag *cancel;
    const char *named; /* the file or index that the folder's config says to open, or NULL */
    struct layout layout;
    VEC(struct pickled_file) pickles; /* if there are any, no safetensors are parsed */
    struct map parsed; /* path to source_file, for the files that are not saved as they are */
    size_t text_bytes, tensor_count;
};

/* Fills the layout. With `raw` it has no weight sets, and nothing is read. */
int import_scan_source(struct import_scan *scan, bool raw);

/* Fills the layout with the weight sets that someone who loads the source as a model would mean. */
int import_scan_model(struct import_scan *scan);

/* Adds every weight set to the layout, which checks it, and does no more. */
int import_scan_safetensors(struct import_scan *scan);

/* NULL for a file that is to be saved as it is. */
const struct source_file *import_scan_parsed(const struct import_scan *scan, const char *path);
void import_scan_free(struct import_scan *scan);

/* For pytorch_scan.c: */

/* Marks a file as parsed, and gives a copy that stays where it is when the listing grows. */
int import_scan_claim(const struct source_file **claimed, struct import_scan *scan,
                      const struct source_file *file);

/* Claims an index, puts its text in `set` and appends its rows, sorted by shard. */
int import_scan_index(struct index_rows *rows, struct arena *names, struct weight_set *set,
                      struct import_scan *scan, const struct source_file *file);

/* Finds the file that the index at that path calls `name`. */
int import_scan_find_shard(const struct source_file **file, struct import_scan *scan,
                           const char *index, const char *name);

/* Fails, for a file that is named like weights and holds none that can be read. */
int import_scan_refuse(const struct import_scan *scan, const struct source_file *file);

#endif
