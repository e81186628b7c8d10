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

static void print_export(const struct invocation *invocation, const struct written_file *files,
                         size_t count, double seconds)
{
    const ckpt_info *info = invocation->info;
    int64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += files[i].bytes;
    if (!invocation->json) {
        say(stdout, "Exported %s@%" PRId64 " (" SHORT_ID ") to %s: %s, %s in %.2f s", info->run,
            info->step, info->id, invocation->operands[2], show_count(count, "file").text,
            show_size((uint64_t)bytes).text, seconds);
        return;
    }
    struct emitter emitter = {0};
    emit_open(&emitter, NULL, '{');
    emit_text(&emitter, "run", info->run);
    emit_integer(&emitter, "step", info->step);
    emit_text(&emitter, "id", info->id);
    emit_integer(&emitter, "bytes", bytes);
    emit_real(&emitter, "seconds", seconds);
    emit_open(&emitter, "files", '[');
    for (size_t i = 0; i < count; i++) {
        emit_open(&emitter, NULL, '{');
        emit_text(&emitter, "path", files[i].path);
        emit_integer(&emitter, "bytes", files[i].bytes);
        emit_close(&emitter, '}');
    }
    emit_close(&emitter, ']');
    emit_close(&emitter, '}');
}

static int follow_export(struct invocation *invocation)
{
    ckpt_progress progress;
    NEED(await_operation(&progress, invocation->op, "Exporting"));

    const ckpt_table *report = ckpt_op_report(invocation->op);
    size_t count = ckpt_table_rows(report);
    struct written_file *files = allocate(count, sizeof *files);
    for (size_t i = 0; i < count; i++)
        files[i] =
            (struct written_file){row_text(report, i, "path"), row_integer(report, i, "bytes")};
    print_export(invocation, files, count, seconds_taken(&progress));
    free(files);
    return DONE;
}

static int export_by_python(struct invocation *invocation, const ckpt_export_options *options,
                            const char *format)
{
    if (options->max_shard_bytes || flag_given(invocation->line, OPT_ATTACHMENT))
        return misused("the format %s takes neither --max-shard-size nor --attachment", format);
    struct python_job job = {
        .name = "export", .doing = "Exporting", .purpose = "writing PyTorch's formats"};
    python_text(&job, "store", invocation->operands[0]);
    python_text(&job, "address", invocation->address);
    python_text(&job, "destination", invocation->operands[2]);
    python_text(&job, "format", format);
    python_flag_values(&job, "only", invocation, OPT_ONLY);
    for (size_t i = 0; i < options->average_count; i++) {
        const ckpt_info *info = ckpt_checkpoint_info(options->average[i]);
        char address[sizeof invocation->address];
        snprintf(address, sizeof address, "%s@%s", info->run, info->id);
        python_text(&job, "average", address);
    }
    python_text(&job, "strip", options->strip);
    python_number(&job, "dtype", options->dtype);
    python_number(&job, "with_base", flag_given(invocation->line, OPT_WITH_BASE));
    python_number(&job, "overwrite", flag_given(invocation->line, OPT_OVERWRITE));
    json_t *result;
    NEED(python_run(&result, invocation, &job));

    const json_t *report = json_object_get(result, "files");
    size_t count = json_array_size(report);
    struct written_file *files = allocate(count, sizeof *files);
    for (size_t i = 0; i < count; i++) {
        const json_t *file = json_array_get(report, i);
        files[i] = (struct written_file){json_string_value(json_object_get(file, "path")),
                                         json_integer_value(json_object_get(file, "bytes"))};
    }
    print_export(invocation, files, count, json_number_value(json_object_get(result, "seconds")));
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

static int export_opened(struct invocation *invocation, const ckpt_export_options *options)
{
    const char *destination = invocation->operands[2];
    ckpt_export_format format;
    NEED(check(ckpt_export_choose(&format, invocation->checkpoint, destination, options)));
    if (format == CKPT_FORMAT_PT || format == CKPT_FORMAT_DCP)
        return export_by_python(invocation, options, format_names[format]);
    catch_interrupts();
    NEED(check(
        ckpt_checkpoint_export(&invocation->op, invocation->checkpoint, destination, options)));
    return follow_export(invocation);
}

static int export_with(struct invocation *invocation, ckpt_export_options *options)
{
    const char *attachment = flag_text(invocation->line, OPT_ATTACHMENT);
    if (attachment && flag_given(invocation->line, OPT_AVERAGE))
        return misused("--attachment takes no --average");
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(pin_checkpoint(invocation, invocation->operands[1], attachment ? CKPT_LIST_REMOVED : 0));
    NEED(open_pinned(invocation, attachment));
    char **addresses = flag_values(invocation->line, OPT_AVERAGE, &options->average_count);
    ckpt_checkpoint **others = allocate(options->average_count, sizeof(void *));
    int status = DONE;
    for (size_t i = 0; i < options->average_count && status == DONE; i++)
        status = check(ckpt_checkpoint_open(&others[i], invocation->store, addresses[i]));
    options->average = others;
    if (status == DONE)
        status = export_opened(invocation, options);
    for (size_t i = 0; i < options->average_count; i++)
        ckpt_checkpoint_close(others[i]);
    free(others);
    free(addresses);
    return status;
}

static int run_export(struct invocation *invocation)
{
    ckpt_export_options options = CKPT_EXPORT_OPTIONS_INIT;
    const char *dtype = flag_text(invocation->line, OPT_DTYPE);
    const char *format = flag_text(invocation->line, OPT_FORMAT);
    if (dtype)
        NEED(parse_float_dtype(&options.dtype, dtype));
    if (format)
        NEED(parse_format(&options.format, format));
    char **only = flag_values(invocation->line, OPT_ONLY, &options.only_count);
    options.flags =
        (flag_given(invocation->line, OPT_OVERWRITE) ? CKPT_EXPORT_OVERWRITE : 0) |
        (flag_given(invocation->line, OPT_WITH_BASE) ? CKPT_EXPORT_WITH_BASE : 0) |
        (flag_given(invocation->line, OPT_MERGE_ADAPTER) ? CKPT_EXPORT_MERGE_ADAPTER : 0);
    options.only = (const char *const *)only;
    options.strip = flag_text(invocation->line, OPT_STRIP);
    options.max_shard_bytes = (uint64_t)flag_number(invocation->line, OPT_MAX_SHARD_SIZE);
    int status = export_with(invocation, &options);
    free(only);
    return status;
}

const struct command export_command = {
    .name = "export",
    .operands = "STORE RUN@REF DEST",
    .fewest = 3,
    .most = 3,
    .options = TAKES(FORMAT) | TAKES(ONLY) | TAKES(STRIP) | TAKES(DTYPE) | TAKES(MAX_SHARD_SIZE) |
               TAKES(WITH_BASE) | TAKES(AVERAGE) | TAKES(MERGE_ADAPTER) | TAKES(OVERWRITE) |
               TAKES(ATTACHMENT) | TAKES(FORCE),
    .summary = "Write a checkpoint out as a model, safetensors, .pt or DCP",
    .details = "A DEST that ends in .safetensors, .pt, .pth, .bin, .ckpt or .pt[h].tar is one\n"
               "file, and other formats' endings, such as .gguf, are refused. Any other DEST is\n"
               "a folder, with the checkpoint's files too. If --only names a transformers or\n"
               "PEFT model, or the state had no other module, from_pretrained opens that folder.\n"
               "Safetensors may go to s3://...; pt and dcp need the Python package and PyTorch.\n"
               "Each --average names a further checkpoint, and the export is the mean of all.",
    .example = "ckpts sft@best model/ --only model. --dtype bf16",
    .run = run_export,
};

static int run_attach(struct invocation *invocation)
{
    const char *source = invocation->operands[2];
    const char *name = flag_text(invocation->line, OPT_NAME);
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(pin_checkpoint(invocation, invocation->operands[1], CKPT_LIST_REMOVED));

    ckpt_progress progress;
    catch_interrupts();
    NEED(check(
        ckpt_store_attach(&invocation->op, invocation->store, invocation->address, source, name)));
    NEED(await_operation(&progress, invocation->op, "Attaching"));
    return report_change(invocation, "Attached %s to", name ? name : source);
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
