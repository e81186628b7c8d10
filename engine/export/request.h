/* What an export is asked for, and what one checkpoint says of itself. */
#ifndef ENGINE_EXPORT_REQUEST_H
#define ENGINE_EXPORT_REQUEST_H

#include "engine/formats/layout.h"
#include "engine/weights/models.h"
#include "engine/weights/tensor_source.h"

struct export_bases;

/* Zero it, then set the first group. */
struct export_request {
    ckpt_checkpoint *checkpoint;
    const ckpt_export_options *options;
    const char *destination;
    bool is_one_file; /* so the names keep the prefixes of their sets */
    /* PyTorch writes it: per-rank tensors count too, and `only` may name other things. */
    bool is_whole_state;
    struct export_bases *bases; /* which the checkpoints of an average share */
    ckpt_op *op;

    const struct tensor_source *own;  /* the checkpoint; it lasts as long as the bases */
    const struct tensor_source *base; /* an imported adapter's, or NULL */
    struct layout layout;             /* empty unless the checkpoint was imported */
    struct model_notes notes;
    struct model_view view;
    struct map updates; /* by a tensor's stored name, the first lora_update that is merged in */
    struct arena arena;
};

/* Reads the rest. Free it after a failure too. */
int export_request_read(struct export_request *request);
void export_request_free(struct export_request *request);

static inline bool export_merges(const ckpt_export_options *options)
{
    return options->flags & CKPT_EXPORT_MERGE_ADAPTER;
}

#endif
