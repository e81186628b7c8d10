/* The commands export and attach. */
#include "tools/cli/command.h"
#include "tools/cli/parse.h"
#include "tools/cli/progress.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <stdlib.h>

static void print_export(const invocation *call, const ckpt_progress *progress)
{
    const ckpt_info *info = call->info;
    const ckpt_table *files = ckpt_op_report(call->op);
    int64_t bytes = 0;
    for (size_t row = 0; row < ckpt_table_rows(files); row++)
        bytes += row_integer(files, row, "bytes");
    if (!call->json) {
        say(stdout, "Exported %s@%" PRId64 " (" SHORT_ID ") to %s: %s, %s in %.2f s", info->run,
            info->step, info->id, call->operands[2],
            show_count(ckpt_table_rows(files), "file").text, show_size((uint64_t)bytes).text,
            seconds_taken(progress));
        return;
    }
    emitter json = {0};
    emit_open(&json, NULL, '{');
    emit_text(&json, "run", info->run);
    emit_integer(&json, "step", info->step);
    emit_text(&json, "id", info->id);
    emit_integer(&json, "bytes", bytes);
    emit_real(&json, "seconds", seconds_taken(progress));
    rows_emit(&json, "files", files);
    emit_close(&json, '}');
}

static int export_with(invocation *call, const ckpt_export_options *options)
{
    const char *attachment = flag_text(call->line, OPT_ATTACHMENT);
    NEED(open_store(&call->store, call, call->operands[0], 0));
    NEED(pin_checkpoint(call, call->operands[1], attachment ? CKPT_LIST_REMOVED : 0));
    NEED(open_pinned(call, attachment));

    ckpt_progress progress;
    catch_interrupts();
    NEED(check(ckpt_checkpoint_export(&call->op, call->checkpoint, call->operands[2], options)));
    NEED(await_operation(&progress, call->op, "Exporting"));
    print_export(call, &progress);
    return DONE;
}

static int run_export(invocation *call)
{
    ckpt_export_options options = CKPT_EXPORT_OPTIONS_INIT;
    const char *dtype = flag_text(call->line, OPT_DTYPE);
    if (dtype)
        NEED(parse_float_dtype(&options.dtype, dtype));
    char **only = flag_values(call->line, OPT_ONLY, &options.only_count);
    options.flags = flag_given(call->line, OPT_OVERWRITE) ? CKPT_EXPORT_OVERWRITE : 0;
    options.only = (const char *const *)only;
    options.strip = flag_text(call->line, OPT_STRIP);
    options.max_shard_bytes = (uint64_t)flag_number(call->line, OPT_MAX_SHARD_SIZE);
    int status = export_with(call, &options);
    free(only);
    return status;
}

const command export_command = {
    .name = "export",
    .operands = "STORE RUN@REF DEST",
    .fewest = 3,
    .most = 3,
    .options = TAKES(ONLY) | TAKES(STRIP) | TAKES(DTYPE) | TAKES(MAX_SHARD_SIZE) |
               TAKES(OVERWRITE) | TAKES(ATTACHMENT),
    .summary = "Write a checkpoint out as safetensors",
    .details = "A DEST that ends in .safetensors is one file of tensors. Any other is a folder,\n"
               "which also gets the checkpoint's files, such as its config and tokenizer.\n"
               "Either may be at s3://...",
    .example = "ckpts sft@best model/ --only model. --strip model. --dtype bf16",
    .run = run_export,
};

static int run_attach(invocation *call)
{
    const char *source = call->operands[2];
    const char *name = flag_text(call->line, OPT_NAME);
    NEED(open_store(&call->store, call, call->operands[0], 0));
    NEED(pin_checkpoint(call, call->operands[1], CKPT_LIST_REMOVED));

    ckpt_progress progress;
    catch_interrupts();
    NEED(check(ckpt_store_attach(&call->op, call->store, call->address, source, name)));
    NEED(await_operation(&progress, call->op, "Attaching"));
    return report_change(call, "Attached %s to", name ? name : source);
}

const command attach_command = {
    .name = "attach",
    .operands = "STORE RUN@REF PATH",
    .fewest = 3,
    .most = 3,
    .options = TAKES(NAME) | TAKES(NO_COMPRESS) | TAKES(MIN_FREE),
    .summary = "Attach results to a checkpoint",
    .details = "PATH is a file or folder. It replaces an attachment of the same name, and stays\n"
               "when the checkpoint is removed. 'export --attachment NAME' gives it back.",
    .example = "ckpts sft@100 results/ --name eval",
    .run = run_attach,
};
