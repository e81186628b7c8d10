/* Reading a checkpoint's layout and notes, and choosing what to export of it. */
#include "engine/export/request.h"

#include "engine/export/base.h"
#include "engine/export/merge.h"
#include "engine/load/checkpoint.h"

int export_request_read(struct export_request *request)
{
    const ckpt_export_options *options = request->options;
    struct tensor_source own = {.checkpoint = request->checkpoint};
    if (!(request->own = arena_copy(&request->bases->arena, &own, sizeof own)))
        return CKPT_ENOMEM;
    TRY(tensor_source_read_layout(&request->layout, &request->arena, request->checkpoint,
                                  request->op));
    if (options->format != CKPT_FORMAT_SAFETENSORS || options->dtype || options->average_count ||
        (options->flags & CKPT_EXPORT_WITH_BASE))
        TRY(notes_read(&request->notes, request->checkpoint, request->op));
    if (export_merges(options))
        return merge_adapters(request);
    return notes_choose(&request->view, &request->notes, checkpoint_store(request->checkpoint),
                        options, !request->is_one_file);
}

void export_request_free(struct export_request *request)
{
    layout_free(&request->layout);
    notes_free(&request->notes);
    map_free(&request->updates);
    arena_free(&request->arena);
}
