/* The import command. It looks at the source first, so that only PyTorch's own formats need Python.
 */
#include "tools/cli/command.h"
#include "tools/cli/parse.h"
#include "tools/cli/progress.h"
#include "tools/cli/python.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <chunkpoint/bindings.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static double saving_of(uint64_t logical_bytes, uint64_t new_bytes)
{
    return logical_bytes ? 1 - (double)new_bytes / (double)logical_bytes : 0;
}

static void print_saving(uint64_t logical_bytes, uint64_t new_bytes)
{
    printf("%s logical, %s added to the store: ", show_size(logical_bytes).text,
           show_size(new_bytes).text);
    if (new_bytes < logical_bytes)
        printf("%.1f%% saved\n", saving_of(logical_bytes, new_bytes) * 100);
    else
        puts("no saving");
}

/* `save` is checked by now. */
static int import_by_python(json_t **result, struct invocation *invocation,
                            const ckpt_save_options *save, struct python_job *job, int64_t step)
{
    char *purpose = formatted("importing %s without --raw", invocation->operands[0]);
    job->doing = "Importing";
    job->purpose = purpose;
    python_text(job, "source", invocation->operands[0]);
    python_text(job, "store", invocation->operands[1]);
    python_text(job, "run", invocation->operands[2]);
    python_number(job, "step", step);
    python_number(job, "flags", save->flags);
    python_number(job, "allow_pickle", flag_given(invocation->line, OPT_ALLOW_PICKLE));
    python_text(job, "metadata", save->metadata);
    python_flag_values(job, "tag", invocation, OPT_TAG);
    for (size_t i = 0; i < save->metric_count; i++) {
        python_text(job, "metric", save->metrics[i].name);
        python_text(job, "value", show_real(save->metrics[i].value).text);
    }
    int status = python_run(result, invocation, job);
    free(purpose);
    return status;
}

/* Python repeats the look, and gives the same warnings again. */
static void drop_warnings(const struct invocation *invocation)
{
    char warning[1024];
    while (ckpt_store_next_warning(invocation->store, warning, sizeof warning))
        continue;
}

static int look_at_source(ckpt_progress *progress, struct invocation *invocation)
{
    catch_interrupts();
    NEED(check(ckpt_import_look(&invocation->op, invocation->import)));
    NEED(await_operation(progress, invocation->op, "Importing"));
    ckpt_op_close(invocation->op);
    invocation->op = NULL;
    return interrupting_signal() ? failed("interrupted") : DONE;
}

/* Returns the library's result. The time adds to what `progress` has. */
static int import_here(ckpt_progress *progress, struct invocation *invocation)
{
    uint64_t before_us = progress->elapsed_us;
    int rc = ckpt_import_submit(&invocation->op, invocation->import);
    invocation->import = NULL;
    if (rc == CKPT_OK)
        rc = follow_operation(progress, invocation->op, "Importing");
    progress->elapsed_us += before_us;
    return rc;
}

/* ---- One checkpoint ---- */

static void print_import(const struct invocation *invocation, const ckpt_progress *progress)
{
    const ckpt_info *info = invocation->info;
    if (invocation->json) {
        struct emitter emitter = {0};
        emit_open(&emitter, NULL, '{');
        emit_checkpoint(&emitter, info);
        emit_integer(&emitter, "written_bytes", (int64_t)progress->written_bytes);
        emit_integer(&emitter, "reused_bytes", (int64_t)progress->reused_bytes);
        emit_real(&emitter, "saving", saving_of(info->logical_bytes, info->new_bytes));
        emit_real(&emitter, "seconds", seconds_taken(progress));
        emit_close(&emitter, '}');
        return;
    }
    say(stdout, "Imported %s@%" PRId64 " (" SHORT_ID ") in %.2f s", info->run, info->step, info->id,
        seconds_taken(progress));
    print_saving(info->logical_bytes, info->new_bytes);
}

static const char *text_of(const json_t *object, const char *name)
{
    return json_string_value(json_object_get(object, name));
}

static uint64_t count_of(const json_t *object, const char *name)
{
    return (uint64_t)json_integer_value(json_object_get(object, name));
}

static int import_checkpoint(struct invocation *invocation, const ckpt_import_options *options)
{
    char *run = invocation->operands[2];
    int64_t step = 0;
    NEED(parse_run_and_step(&step, run));
    NEED(open_or_create_store(invocation, invocation->operands[1]));

    ckpt_progress progress;
    NEED(check(ckpt_import_begin(&invocation->import, invocation->store, invocation->operands[0],
                                 run, step, options)));
    NEED(look_at_source(&progress, invocation));
    if (ckpt_import_has_pickles(invocation->import)) {
        json_t *result;
        struct python_job job = {.name = "import"};
        drop_warnings(invocation);
        NEED(import_by_python(&result, invocation, options->save, &job, step));
        snprintf(progress.id, sizeof progress.id, "%s", text_of(result, "id"));
        progress.written_bytes = count_of(result, "written_bytes");
        progress.reused_bytes = count_of(result, "reused_bytes");
        progress.elapsed_us += job.elapsed_us;
        json_decref(result);
    } else {
        NEED(check_outcome(import_here(&progress, invocation)));
    }
    snprintf(invocation->address, sizeof invocation->address, "%s@%s", run, progress.id);

    NEED(refresh_checkpoint(invocation));
    print_import(invocation, &progress);
    if (invocation->info->state == CKPT_STATE_REMOVED)
        say(stderr,
            "chunkpoint: warning: no rule of its run keeps %s@%" PRId64 ", so it is removed", run,
            step);
    return DONE;
}

/* ---- A whole run ---- */

/* A row of the library's report, which may have come by way of Python. */
struct outcome {
    const char *folder, *action, *id, *problem;
    int64_t step;
    uint64_t logical_bytes, new_bytes;
};

static struct outcome outcome_in_report(const ckpt_table *report, size_t row)
{
    return (struct outcome){row_text(report, row, "folder"),
                            row_text(report, row, "action"),
                            row_text(report, row, "id"),
                            row_text(report, row, "problem"),
                            row_integer(report, row, "step"),
                            (uint64_t)row_integer(report, row, "logical_bytes"),
                            (uint64_t)row_integer(report, row, "new_bytes")};
}

static struct outcome outcome_from_python(const json_t *row)
{
    return (struct outcome){
        text_of(row, "folder"),    text_of(row, "action"),         text_of(row, "id"),
        text_of(row, "problem"),   (int64_t)count_of(row, "step"), count_of(row, "logical_bytes"),
        count_of(row, "new_bytes")};
}

static void emit_outcome(struct emitter *emitter, const struct outcome *outcome)
{
    emit_open(emitter, NULL, '{');
    emit_text(emitter, "folder", outcome->folder);
    emit_integer(emitter, "step", outcome->step);
    emit_text(emitter, "action", outcome->action);
    emit_text(emitter, "id", outcome->id);
    emit_integer(emitter, "logical_bytes", (int64_t)outcome->logical_bytes);
    emit_integer(emitter, "new_bytes", (int64_t)outcome->new_bytes);
    emit_text(emitter, "problem", outcome->problem);
    emit_close(emitter, '}');
}

/* From Python's `rows`, or with NULL from the report of invocation->op. */
static void print_outcomes(const struct invocation *invocation, const json_t *rows, double seconds)
{
    const ckpt_table *report = rows ? NULL : ckpt_op_report(invocation->op);
    size_t count = rows ? json_array_size(rows) : ckpt_table_rows(report);
    if (count == 0)
        return;
    struct emitter emitter = {0};
    uint64_t logical_bytes = 0, new_bytes = 0, imported = 0, present = 0, removed = 0;
    if (invocation->json) {
        emit_open(&emitter, NULL, '{');
        emit_text(&emitter, "run", invocation->operands[2]);
        emit_open(&emitter, "folders", '[');
    }
    for (size_t row = 0; row < count; row++) {
        struct outcome outcome =
            rows ? outcome_from_python(json_array_get(rows, row)) : outcome_in_report(report, row);
        logical_bytes += outcome.logical_bytes;
        new_bytes += outcome.new_bytes;
        imported += strcmp(outcome.action, "imported") == 0;
        present += strcmp(outcome.action, "present") == 0;
        removed += strcmp(outcome.action, "removed") == 0;
        if (outcome.problem)
            say(stderr, "chunkpoint: warning: skipped %s: %s", outcome.folder, outcome.problem);
        if (invocation->json)
            emit_outcome(&emitter, &outcome);
    }
    if (invocation->json) {
        emit_close(&emitter, ']');
        emit_integer(&emitter, "logical_bytes", (int64_t)logical_bytes);
        emit_integer(&emitter, "new_bytes", (int64_t)new_bytes);
        emit_real(&emitter, "saving", saving_of(logical_bytes, new_bytes));
        emit_real(&emitter, "seconds", seconds);
        emit_close(&emitter, '}');
        return;
    }
    say(stdout, "Imported %s into %s in %.2f s", show_count(imported, "checkpoint").text,
        invocation->operands[2], seconds);
    if (present)
        printf("%s had been imported before\n", show_count(present, "checkpoint").text);
    if (removed)
        printf("%s had been removed from the run; --overwrite imports again\n",
               show_count(removed, "step").text);
    print_saving(logical_bytes, new_bytes);
}

/* Whether the source is no output folder at all, so that the step was probably forgotten. */
static bool found_no_steps(const struct invocation *invocation)
{
    int result = invocation->op ? ckpt_op_wait(invocation->op, 0) : CKPT_OK;
    return result == CKPT_EINVAL || result == CKPT_ENOTFOUND;
}

static int import_run_by_python(ckpt_progress *progress, struct invocation *invocation,
                                const ckpt_save_options *save, struct python_job *job)
{
    json_t *result;
    int status = import_by_python(&result, invocation, save, job, 0);
    progress->elapsed_us += job->elapsed_us;
    if (!job->is_unavailable)
        drop_warnings(invocation);
    NEED(status);
    print_outcomes(invocation, json_object_get(result, "rows"), seconds_taken(progress));
    if (text_of(result, "error"))
        status = failed("%s", text_of(result, "error"));
    json_decref(result);
    return status;
}

static int import_run(struct invocation *invocation, const ckpt_import_options *options)
{
    const char *run = invocation->operands[2];
    if (options->save->metric_count || options->save->tag_count)
        return misused("--metric and --tag are for one checkpoint, but '%s' is not RUN@STEP", run);
    NEED(open_or_create_store(invocation, invocation->operands[1]));

    ckpt_progress progress;
    NEED(check(ckpt_import_begin_run(&invocation->import, invocation->store,
                                     invocation->operands[0], run, options)));
    int status = look_at_source(&progress, invocation);
    if (found_no_steps(invocation)) {
        forget_failure();
        return misused("%s, and '%s' is not RUN@STEP", ckpt_op_error(invocation->op), run);
    }
    NEED(status);
    struct python_job job = {.name = "import_run"};
    if (ckpt_import_has_pickles(invocation->import)) {
        status = import_run_by_python(&progress, invocation, options->save, &job);
        if (!job.is_unavailable)
            return status;
    }
    /* Without Python it gets as far as it can. That Python is missing matters only if it stops. */
    int rc = import_here(&progress, invocation);
    if (rc != CKPT_EPICKLED || !job.is_unavailable) {
        forget_failure();
        status = check_outcome(rc);
    }
    print_outcomes(invocation, NULL, seconds_taken(&progress));
    return status;
}

static int run_import(struct invocation *invocation)
{
    ckpt_save_options save = CKPT_SAVE_OPTIONS_INIT;
    char **pairs = flag_values(invocation->line, OPT_METRIC, &save.metric_count);
    char **tags = flag_values(invocation->line, OPT_TAG, &save.tag_count);
    ckpt_metric *metrics = allocate(save.metric_count, sizeof *metrics);
    save.flags = flag_given(invocation->line, OPT_OVERWRITE) ? CKPT_SAVE_OVERWRITE : 0;
    save.metrics = metrics;
    save.tags = (const char *const *)tags;
    save.metadata = flag_text(invocation->line, OPT_META);

    ckpt_import_options options = CKPT_IMPORT_OPTIONS_INIT;
    options.flags = flag_given(invocation->line, OPT_RAW) ? CKPT_IMPORT_RAW : 0;
    options.save = &save;

    int status = parse_metrics(metrics, pairs, save.metric_count);
    if (status == DONE)
        status = strchr(invocation->operands[2], '@') ? import_checkpoint(invocation, &options)
                                                      : import_run(invocation, &options);
    free(metrics);
    free(tags);
    free(pairs);
    return status;
}

const struct command import_command = {
    .name = "import",
    .operands = "SRC STORE RUN[@STEP]",
    .fewest = 3,
    .most = 3,
    .options = TAKES(METRIC) | TAKES(TAG) | TAKES(META) | TAKES(RAW) | TAKES(ALLOW_PICKLE) |
               TAKES(OVERWRITE) | TAKES(DELTAS) | TAKES(NO_COMPRESS) | TAKES(MIN_FREE),
    .summary = "Save a model file or folder as a checkpoint",
    .details = "SRC is a safetensors or PyTorch file, a model or DCP folder, or any other file or\n"
               "folder. It may be at s3://... or hf://ORG/REPO[/PATH]. PyTorch's formats need the\n"
               "Python package. Without @STEP, the checkpoint-N or global_stepN folders in SRC\n"
               "become the run. The store is created if it does not exist.",
    .example = "gpt2/ ckpts sft@100 --metric val_loss=2.31 --tag baseline",
    .run = run_import,
};
