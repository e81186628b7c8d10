/* Reading a source's headers and indexes, and deciding what each file and tensor is saved as. */
#ifndef ENGINE_WEIGHTS_SCAN_H
#define ENGINE_WEIGHTS_SCAN_H

#include "base/map.h"
#include "engine/files/files.h"
#include "engine/formats/layout.h"
#include "engine/formats/shard_index.h"

/* A file of weights that PyTorch has to read. */
typedef struct pickled_file {
    const source_file *file;
    const char *set; /* the path of the file that stands for its set; compared as a pointer */
    const char *prefix;
    const char *names; /* a JSON array of the tensors that its index puts in it, or NULL */
    const char *local; /* NULL until it is fetched */
} pickled_file;

/* Zero it, then set `store` and `source`. */
typedef struct import_scan {
    ckpt_store *store; /* for warnings; import_scan_model does without */
    file_source *source;
    const cancel_flag *cancel;
    const char *named; /* the file or index that the folder's config says to open, or NULL */
    layout layout;
    VEC(pickled_file) pickles; /* if there are any, no safetensors are parsed */
    map parsed; /* path to source_file, for the files that are not saved as they are */
    size_t text_bytes, tensor_count;
} import_scan;

/* Fills the layout. With `raw` it has no weight sets, and nothing is read. */
int import_scan_source(import_scan *scan, bool raw);

/* Fills the layout with the weight sets that someone who loads the source as a model would mean. */
int import_scan_model(import_scan *scan);

/* Adds every weight set to the layout, which checks it, and does no more. */
int import_scan_safetensors(import_scan *scan);

/* NULL for a file that is to be saved as it is. */
const source_file *import_scan_parsed(const import_scan *scan, const char *path);
void import_scan_free(import_scan *scan);

/* For pytorch_scan.c: */

/* Marks a file as parsed, and gives a copy that stays where it is when the listing grows. */
int import_scan_claim(const source_file **claimed, import_scan *scan, const source_file *file);

/* Claims an index, puts its text in `set` and appends its rows, sorted by shard. */
int import_scan_index(index_rows *rows, arena *names, weight_set *set, import_scan *scan,
                      const source_file *file);

/* Finds the file that the index at that path calls `name`. */
int import_scan_find_shard(const source_file **file, import_scan *scan, const char *index,
                           const char *name);

/* Fails, for a file that is named like weights and holds none that can be read. */
int import_scan_refuse(const import_scan *scan, const source_file *file);

#endif
