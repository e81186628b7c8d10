/* The files that an export writes beside the weights. */
#ifndef ENGINE_EXPORT_SIDE_FILES_H
#define ENGINE_EXPORT_SIDE_FILES_H

#include "engine/export/select.h"

/* A stored file, or else text. */
typedef struct side_file {
    const char *path;
    const ckpt_entry *entry;
    const char *text;
    size_t size;
} side_file;

typedef VEC(side_file) side_files;

/* The checkpoint's files, and a model's configs. A model's tokenizer moves to the top, and a
 * config.json names the new dtype if the weights that it describes are among the cast `tensors`. */
int export_list_files(side_files *files, const export_request *request,
                      const chosen_tensor *tensors, size_t count, arena *memory);

#endif
