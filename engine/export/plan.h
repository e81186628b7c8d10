/* Deciding which files an export writes, and where each entry of the checkpoint goes in them. */
#ifndef ENGINE_EXPORT_PLAN_H
#define ENGINE_EXPORT_PLAN_H

#include "base/map.h"
#include "engine/export/base.h"
#include "engine/export/base_files.h"
#include "engine/files/files.h"

/* The place in a file of an entry, or of a range of its elements. */
struct export_part {
    const ckpt_entry *entry;
    /* One of the two is set. A blend's part is all of it, and of its entry only the dtype counts.
     */
    const struct tensor_source *source;
    const struct blend *blend;
    uint64_t first, count;
    ckpt_dtype dtype; /* as written */
    /* For a base's entry, the dtypes that the saving job had put it through first, or 0. */
    ckpt_dtype via, held;
    size_t file;
    uint64_t offset;
};

/* Text that starts a file: a header, which follows its length, or all of an index or config. */
struct export_text {
    size_t file;
    const char *text;
    size_t size;
    bool is_header;
};

/* Zero it, then set the request. */
struct export_plan {
    const struct export_request *request;
    VEC(struct destination_file) files;
    VEC(struct export_part) parts;
    VEC(struct export_text) texts;
    struct map stems; /* of the weights among the files */
    struct base_files base_files;
    struct arena arena;
};

int export_plan_make(struct export_plan *plan);
void export_plan_free(struct export_plan *plan);

#endif
