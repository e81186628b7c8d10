/* The files that an export writes beside the weights. */
#ifndef ENGINE_EXPORT_SIDE_FILES_H
#define ENGINE_EXPORT_SIDE_FILES_H

#include "engine/export/select.h"

/* A stored file, or else text. */
struct side_file {
    const char *path;
    const ckpt_entry *entry;
    const char *text;
    size_t size;
};

struct side_files {
    VEC_MEMBERS(struct side_file);
};

/* The checkpoint's files, and a model's configs. A model's tokenizer moves to the top, and a
 * config.json names the new dtype if the weights that it describes are among the cast `tensors`. */
int side_files_list(struct side_files *files, const struct export_request *request,
                    const struct export_tensor *tensors, size_t count, struct arena *arena);

#endif
