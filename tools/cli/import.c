/* The import command. */
#include "tools/cli/command.h"
#include "tools/cli/parse.h"
#include "tools/cli/progress.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <stdlib.h>

static void print_import(const invocation *call, const ckpt_progress *progress)
{
    const ckpt_info *info = call->info;
    double saving =
        info->logical_bytes ? 1 - (double)info->new_bytes / (double)info->logical_bytes : 0;
    if (call->json) {
        emitter json = {0};
        emit_open(&json, NULL, '{');
        emit_checkpoint(&json, info);
        emit_integer(&json, "written_bytes", (int64_t)progress->written_bytes);
        emit_integer(&json, "reused_bytes", (int64_t)progress->reused_bytes);
        emit_real(&json, "saving", saving);
        emit_real(&json, "seconds", seconds_taken(progress));
        emit_close(&json, '}');
        return;
    }
    say(stdout, "Imported %s@%" PRId64 " (" SHORT_ID ") in %.2f s", info->run, info->step, info->id,
        seconds_taken(progress));
    printf("%s logical, %s added to the store: ", show_size(info->logical_bytes).text,
           show_size(info->new_bytes).text);
    if (saving > 0)
        printf("%.1f%% saved\n", saving * 100);
    else
        puts("no saving");
}

static int import_with(invocation *call, const ckpt_save_options *save)
{
    const char *source = call->operands[0];
    char *run = call->operands[2];
    int64_t step = 0;
    NEED(parse_run_and_step(&step, run));
    NEED(open_store(&call->store, call, call->operands[1], CKPT_STORE_CREATE));

    ckpt_import_options options = CKPT_IMPORT_OPTIONS_INIT;
    options.flags = flag_given(call->line, OPT_RAW) ? CKPT_IMPORT_RAW : 0;
    options.save = save;
    ckpt_progress progress;
    catch_interrupts();
    NEED(check(ckpt_store_import(&call->op, call->store, source, run, step, &options)));
    NEED(await_operation(&progress, call->op, "Importing"));

    snprintf(call->address, sizeof call->address, "%s@%s", run, progress.id);
    NEED(refresh_checkpoint(call));
    print_import(call, &progress);
    if (call->info->state == CKPT_STATE_REMOVED)
        say(stderr,
            "chunkpoint: warning: no rule of its run keeps %s@%" PRId64 ", so it is removed", run,
            step);
    return DONE;
}

static int run_import(invocation *call)
{
    ckpt_save_options save = CKPT_SAVE_OPTIONS_INIT;
    char **pairs = flag_values(call->line, OPT_METRIC, &save.metric_count);
    char **tags = flag_values(call->line, OPT_TAG, &save.tag_count);
    ckpt_metric *metrics = allocate(save.metric_count, sizeof *metrics);
    save.flags = flag_given(call->line, OPT_OVERWRITE) ? CKPT_SAVE_OVERWRITE : 0;
    save.metrics = metrics;
    save.tags = (const char *const *)tags;
    save.metadata = flag_text(call->line, OPT_META);

    int status = parse_metrics(metrics, pairs, save.metric_count);
    if (status == DONE)
        status = import_with(call, &save);
    free(metrics);
    free(tags);
    free(pairs);
    return status;
}

const command import_command = {
    .name = "import",
    .operands = "SRC STORE RUN@STEP",
    .fewest = 3,
    .most = 3,
    .options = TAKES(METRIC) | TAKES(TAG) | TAKES(META) | TAKES(RAW) | TAKES(OVERWRITE) |
               TAKES(NO_COMPRESS) | TAKES(MIN_FREE),
    .summary = "Save a model file or folder as a checkpoint",
    .details = "SRC is a safetensors file, a model folder, or any other file or folder. It may\n"
               "be at s3://... or hf://ORG/REPO[/PATH]. The store is created if it does not exist.",
    .example = "gpt2/ ckpts sft@100 --metric val_loss=2.31 --tag baseline",
    .run = run_import,
};
