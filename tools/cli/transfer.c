/* The commands export and attach. */
#include "tools/cli/command.h"
#include "tools/cli/parse.h"
#include "tools/cli/progress.h"
#include "tools/cli/python.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char *const format_names[] = {[CKPT_FORMAT_SAFETENSORS] = "safetensors",
                                           [CKPT_FORMAT_TRANSFORMERS] = "transformers",
                                           [CKPT_FORMAT_PEFT] = "peft",
                                           [CKPT_FORMAT_PT] = "pt",
                                           [CKPT_FORMAT_DCP] = "dcp"};

struct written_file {
    const char *path;
    int64_t bytes;
};

static void print_export(const struct invocation *call, const struct written_file *files,
                         size_t count, double seconds)
{
    const ckpt_info *info = call->info;
    int64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += files[i].bytes;
    if (!call->json) {
        say(stdout, "Exported %s@%" PRId64 " (" SHORT_ID ") to %s: %s, %s in %.2f s", info->run,
            info->step, info->id, call->operands[2], show_count(count, "file").text,
            show_size((uint64_t)bytes).text, seconds);
        return;
    }
    struct emitter json = {0};
    emit_open(&json, NULL, '{');
    emit_text(&json, "run", info->run);
    emit_integer(&json, "step", info->step);
    emit_text(&json, "id", info->id);
    emit_integer(&json, "bytes", bytes);
    emit_real(&json, "seconds", seconds);
    emit_open(&json, "files", '[');
    for (size_t i = 0; i < count; i++) {
        emit_open(&json, NULL, '{');
        emit_text(&json, "path", files[i].path);
        emit_integer(&json, "bytes", files[i].bytes);
        emit_close(&json, '}');
    }
    emit_close(&json, ']');
    emit_close(&json, '}');
}

static int follow_export(struct invocation *call)
{
    ckpt_progress progress;
    NEED(await_operation(&progress, call->op, "Exporting"));

    const ckpt_table *report = ckpt_op_report(call->op);
    size_t count = ckpt_table_rows(report);
    struct written_file *files = allocate(count, sizeof *files);
    for (size_t i = 0; i < count; i++)
        files[i] =
            (struct written_file){row_text(report, i, "path"), row_integer(report, i, "bytes")};
    print_export(call, files, count, seconds_taken(&progress));
    free(files);
    return DONE;
}

static int export_by_python(struct invocation *call, const ckpt_export_options *options,
                            const char *format)
{
    if (options->max_shard_bytes || flag_given(call->line, OPT_ATTACHMENT))
        return misused("the format %s takes neither --max-shard-size nor --attachment", format);
    struct python_job job = {
        .name = "export", .doing = "Exporting", .purpose = "writing PyTorch's formats"};
    python_text(&job, "store", call->operands[0]);
    python_text(&job, "address", call->address);
    python_text(&job, "destination", call->operands[2]);
    python_text(&job, "format", format);
    python_flag_values(&job, "only", call, OPT_ONLY);
    python_text(&job, "strip", options->strip);
    python_number(&job, "dtype", options->dtype);
    python_number(&job, "with_base", flag_given(call->line, OPT_WITH_BASE));
    python_number(&job, "overwrite", flag_given(call->line, OPT_OVERWRITE));
    json_t *result;
    NEED(python_run(&result, call, &job));

    const json_t *report = json_object_get(result, "files");
    size_t count = json_array_size(report);
    struct written_file *files = allocate(count, sizeof *files);
    for (size_t i = 0; i < count; i++) {
        const json_t *file = json_array_get(report, i);
        files[i] = (struct written_file){json_string_value(json_object_get(file, "path")),
                                         json_integer_value(json_object_get(file, "bytes"))};
    }
    print_export(call, files, count, json_number_value(json_object_get(result, "seconds")));
    free(files);
    json_decref(result);
    return DONE;
}

static int parse_format(ckpt_export_format *format, const char *name)
{
    for (*format = CKPT_FORMAT_SAFETENSORS; *format <= CKPT_FORMAT_DCP; (*format)++)
        if (strcmp(name, format_names[*format]) == 0)
            return DONE;
    return misused("--format: '%s' is not transformers, peft, safetensors, pt or dcp", name);
}

static int export_with(struct invocation *call, const ckpt_export_options *options)
{
    const char *attachment = flag_text(call->line, OPT_ATTACHMENT);
    NEED(open_store(&call->store, call, call->operands[0], 0));
    NEED(pin_checkpoint(call, call->operands[1], attachment ? CKPT_LIST_REMOVED : 0));
    NEED(open_pinned(call, attachment));
    const char *destination = call->operands[2];
    ckpt_export_format format;
    NEED(check(ckpt_export_choose(&format, call->checkpoint, destination, options)));
    if (format == CKPT_FORMAT_PT || format == CKPT_FORMAT_DCP)
        return export_by_python(call, options, format_names[format]);
    catch_interrupts();
    NEED(check(ckpt_checkpoint_export(&call->op, call->checkpoint, destination, options)));
    return follow_export(call);
}

static int run_export(struct invocation *call)
{
    ckpt_export_options options = CKPT_EXPORT_OPTIONS_INIT;
    const char *dtype = flag_text(call->line, OPT_DTYPE);
    const char *format = flag_text(call->line, OPT_FORMAT);
    if (dtype)
        NEED(parse_float_dtype(&options.dtype, dtype));
    if (format)
        NEED(parse_format(&options.format, format));
    char **only = flag_values(call->line, OPT_ONLY, &options.only_count);
    options.flags = (flag_given(call->line, OPT_OVERWRITE) ? CKPT_EXPORT_OVERWRITE : 0) |
                    (flag_given(call->line, OPT_WITH_BASE) ? CKPT_EXPORT_WITH_BASE : 0);
    options.only = (const char *const *)only;
    options.strip = flag_text(call->line, OPT_STRIP);
    options.max_shard_bytes = (uint64_t)flag_number(call->line, OPT_MAX_SHARD_SIZE);
    int status = export_with(call, &options);
    free(only);
    return status;
}

const struct command export_command = {
    .name = "export",
    .operands = "STORE RUN@REF DEST",
    .fewest = 3,
    .most = 3,
    .options = TAKES(FORMAT) | TAKES(ONLY) | TAKES(STRIP) | TAKES(DTYPE) | TAKES(MAX_SHARD_SIZE) |
               TAKES(WITH_BASE) | TAKES(OVERWRITE) | TAKES(ATTACHMENT) | TAKES(FORCE),
    .summary = "Write a checkpoint out as a model, safetensors, .pt or DCP",
    .details = "A DEST that ends in .safetensors, .pt, .pth, .bin, .ckpt or .pt[h].tar is one\n"
               "file, and other formats' endings, such as .gguf, are refused. Any other DEST is\n"
               "a folder, with the checkpoint's files too. If --only names a transformers or\n"
               "PEFT model, or the state had no other module, from_pretrained opens that folder.\n"
               "Safetensors may go to s3://...; pt and dcp need the Python package and PyTorch.",
    .example = "ckpts sft@best model/ --only model. --dtype bf16",
    .run = run_export,
};

static int run_attach(struct invocation *call)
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

const struct command attach_command = {
    .name = "attach",
    .operands = "STORE RUN@REF PATH",
    .fewest = 3,
    .most = 3,
    .options = TAKES(NAME) | TAKES(NO_COMPRESS) | TAKES(MIN_FREE) | TAKES(FORCE),
    .summary = "Attach results to a checkpoint",
    .details = "PATH is a file or folder. It replaces an attachment of the same name, and stays\n"
               "when the checkpoint is removed. 'export --attachment NAME' gives it back.",
    .example = "ckpts sft@100 results/ --name eval",
    .run = run_attach,
};
