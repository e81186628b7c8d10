/* The commands that change one checkpoint: metric, tag and rm. */
#include "tools/cli/command.h"
#include "tools/cli/parse.h"
#include "tools/cli/text.h"

#include <stdlib.h>
#include <string.h>

static int set_metrics(struct invocation *call, ckpt_metric *metrics, size_t count)
{
    NEED(parse_metrics(metrics, call->operands + 2, count));
    NEED(open_store(&call->store, call, call->operands[0], 0));
    NEED(pin_checkpoint(call, call->operands[1], CKPT_LIST_REMOVED));
    NEED(check(ckpt_store_set_metrics(call->store, call->address, metrics, count)));
    return report_change(call, "Set %s on", show_count(count, "metric").text);
}

static int run_metric(struct invocation *call)
{
    size_t count = call->operand_count - 2;
    ckpt_metric *metrics = allocate(count, sizeof *metrics);
    int status = set_metrics(call, metrics, count);
    free(metrics);
    return status;
}

const struct command metric_command = {
    .name = "metric",
    .operands = "STORE RUN@REF K=V...",
    .fewest = 3,
    .most = SIZE_MAX,
    .options = TAKES(FORCE),
    .summary = "Add or replace a checkpoint's metrics",
    .details = "A value may be nan or inf, which never ranks. A removed checkpoint takes metrics\n"
               "by its step or id. A metric that --hold awaits also applies the run's policy.",
    .example = "ckpts sft@100 val_loss=2.31 eval/accuracy=0.87",
    .run = run_metric,
};

static int run_tag(struct invocation *call)
{
    const char *tag = call->operands[2];
    NEED(open_store(&call->store, call, call->operands[0], 0));
    NEED(pin_checkpoint(call, call->operands[1], 0));
    if (flag_given(call->line, OPT_DELETE)) {
        NEED(check(ckpt_store_untag(call->store, call->address, tag)));
        return report_change(call, "Took the tag %s off", tag);
    }
    NEED(check(ckpt_store_tag(call->store, call->address, tag)));
    return report_change(call, "The tag %s now names", tag);
}

const struct command tag_command = {
    .name = "tag",
    .operands = "STORE RUN@REF NAME",
    .fewest = 3,
    .most = 3,
    .options = TAKES(DELETE) | TAKES(FORCE),
    .summary = "Name a checkpoint, which also keeps it",
    .details = "A tag names one checkpoint of its run, so tagging another moves it.",
    .example = "ckpts sft@best release",
    .run = run_tag,
};

/* A held save is no checkpoint, so there is none to pin or to describe. */
static int remove_held(struct invocation *call, const char *address)
{
    NEED(check(ckpt_store_remove(call->store, address, 0)));
    if (!call->json) {
        say(stdout, "Removed the held save %s", address);
        return DONE;
    }
    struct emitter json = {0};
    emit_open(&json, NULL, '{');
    emit_text(&json, "held_save", address);
    emit_close(&json, '}');
    return DONE;
}

static int run_rm(struct invocation *call)
{
    const char *address = call->operands[1];
    const char *attachment = flag_text(call->line, OPT_ATTACHMENT);
    /* Elsewhere RUN means RUN@latest. Here it could be read as the whole run. */
    const char *at = strchr(address, '@');
    if (!at || !at[1])
        return misused("'%s' does not say which checkpoint: rm needs RUN@REF", address);
    NEED(open_store(&call->store, call, call->operands[0], 0));
    if (!attachment && ckpt_store_resolve(&call->list, call->store, address, 0) == CKPT_ENOTFOUND)
        return remove_held(call, address);
    NEED(pin_checkpoint(call, address, attachment ? CKPT_LIST_REMOVED : 0));
    if (attachment) {
        NEED(check(ckpt_store_detach(call->store, call->address, attachment)));
        return report_change(call, "Removed the attachment %s of", attachment);
    }
    bool tagged = flag_given(call->line, OPT_TAGGED);
    if (ckpt_store_remove(call->store, call->address, tagged ? CKPT_REMOVE_TAGGED : 0) != CKPT_OK)
        return failed("%s%s", ckpt_error_message(),
                      call->info->tag_count && !tagged ? " (--tagged removes a tagged one)" : "");
    return report_change(call, "Removed");
}

const struct command rm_command = {
    .name = "rm",
    .operands = "STORE RUN@REF",
    .fewest = 2,
    .most = 2,
    .options = TAKES(TAGGED) | TAKES(ATTACHMENT),
    .summary = "Remove a checkpoint or an attachment",
    .details = "The @REF is required. A removed checkpoint's metrics and attachments stay.\n"
               "A step or an id may also name a held save, which 'chunkpoint du' lists.",
    .example = "ckpts sft@100",
    .run = run_rm,
};
