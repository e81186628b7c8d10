/* Reading a source's headers and indexes, and deciding what each file and tensor is saved as. */
#ifndef ENGINE_OPS_IMPORT_SCAN_H
#define ENGINE_OPS_IMPORT_SCAN_H

#include "base/map.h"
#include "engine/formats/files.h"
#include "engine/formats/layout.h"

/* Zero it, then set `store` and `source`. */
typedef struct import_scan {
    ckpt_store *store; /* for warnings; import_scan_model does without */
    file_source *source;
    const cancel_flag *cancel;
    layout layout;
    map parsed; /* path to source_file, for the files that the layout stands in for */
    size_t text_bytes, tensor_count;
} import_scan;

/* Fills the layout. With `raw` it has no weight sets, and nothing is read. */
int import_scan_source(import_scan *scan, bool raw);

/* Fills the layout with the weight sets that someone who loads the source as a model would mean. */
int import_scan_model(import_scan *scan);

/* NULL for a file that is to be saved as it is. */
const source_file *import_scan_parsed(const import_scan *scan, const char *path);
void import_scan_free(import_scan *scan);

#endif
