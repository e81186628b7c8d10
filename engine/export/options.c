/* Checking and copying an export's options. */
#include "engine/export/options.h"

#include "engine/formats/cast.h"
#include "engine/load/checkpoint.h"
#include "engine/store/store.h"

int export_options_check(ckpt_export_options *options, const ckpt_export_options *given)
{
    TRY(options_copy(options, sizeof *options, given, "ckpt_export_options"));
    TRY(flags_check(options->flags,
                    CKPT_EXPORT_OVERWRITE | CKPT_EXPORT_WITH_BASE | CKPT_EXPORT_MERGE_ADAPTER));
    if ((unsigned)options->format > CKPT_FORMAT_DCP)
        return fail(CKPT_EINVAL, "%u is not a format to export to", (unsigned)options->format);
    if (options->dtype)
        TRY(cast_check(options->dtype));
    for (size_t i = 0; i < options->only_count; i++)
        if (!options->only || !options->only[i])
            return fail(CKPT_EINVAL, "a prefix in `only` is NULL");
    for (size_t i = 0; i < options->average_count; i++) {
        if (!options->average || !options->average[i])
            return fail(CKPT_EINVAL, "a checkpoint in `average` is NULL");
        TRY(checkpoint_check(options->average[i]));
    }
    return CKPT_OK;
}

int export_options_keep(ckpt_export_options *options, struct arena *arena,
                        const ckpt_export_options *given)
{
    ckpt_export_options kept;
    TRY(export_options_check(&kept, given));
    const char **only = arena_alloc(arena, kept.only_count, sizeof *only);
    ckpt_checkpoint **average = arena_alloc(arena, kept.average_count, sizeof(void *));
    if (!only || !average || (kept.strip && !(kept.strip = arena_strdup(arena, kept.strip))))
        return CKPT_ENOMEM;
    for (size_t i = 0; i < kept.only_count; i++)
        if (!(only[i] = arena_strdup(arena, kept.only[i])))
            return CKPT_ENOMEM;
    for (size_t i = 0; i < kept.average_count; i++)
        average[i] = checkpoint_retain(kept.average[i]);
    kept.only = only;
    kept.average = average;
    *options = kept;
    return CKPT_OK;
}

void export_options_release(ckpt_export_options *options)
{
    for (size_t i = 0; i < options->average_count; i++)
        ckpt_checkpoint_close(options->average[i]);
}
