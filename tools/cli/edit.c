/* The commands that change one checkpoint: metric, tag and rm. */
#include "tools/cli/command.h"
#include "tools/cli/parse.h"
#include "tools/cli/text.h"

#include <stdlib.h>
#include <string.h>

static int set_metrics(struct invocation *invocation, ckpt_metric *metrics, size_t count)
{
    NEED(parse_metrics(metrics, invocation->operands + 2, count));
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(pin_checkpoint(invocation, invocation->operands[1], CKPT_LIST_REMOVED));
    NEED(check(ckpt_store_set_metrics(invocation->store, invocation->address, metrics, count)));
    return report_change(invocation, "Set %s on", show_count(count, "metric").text);
}

static int run_metric(struct invocation *invocation)
{
    size_t count = invocation->operand_count - 2;
    ckpt_metric *metrics = allocate(count, sizeof *metrics);
    int status = set_metrics(invocation, metrics, count);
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

static int run_tag(struct invocation *invocation)
{
    const char *tag = invocation->operands[2];
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(pin_checkpoint(invocation, invocation->operands[1], 0));
    if (flag_given(invocation->line, OPT_DELETE)) {
        NEED(check(ckpt_store_untag(invocation->store, invocation->address, tag)));
        return report_change(invocation, "Took the tag %s off", tag);
    }
    NEED(check(ckpt_store_tag(invocation->store, invocation->address, tag)));
    return report_change(invocation, "The tag %s now names", tag);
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

static unsigned removal_flags(const struct invocation *invocation)
{
    return (flag_given(invocation->line, OPT_TAGGED) ? CKPT_REMOVE_TAGGED : 0) |
           (flag_given(invocation->line, OPT_EVERYWHERE) ? CKPT_REMOVE_EVERYWHERE : 0) |
           (flag_given(invocation->line, OPT_LOCAL_ONLY) ? CKPT_REMOVE_LOCAL_ONLY : 0);
}

/* A held save, or a checkpoint that only the mirror has, is not here to pin or to describe. */
static int remove_unlisted(struct invocation *invocation, const char *address)
{
    unsigned flags = removal_flags(invocation);
    NEED(check(ckpt_store_remove(invocation->store, address, flags)));
    bool is_held = !(flags & CKPT_REMOVE_EVERYWHERE);
    if (!invocation->json) {
        say(stdout, "Removed %s%s", is_held ? "the held save " : "", address);
        return DONE;
    }
    struct emitter emitter = {0};
    emit_open(&emitter, NULL, '{');
    emit_text(&emitter, is_held ? "held_save" : "removed", address);
    emit_close(&emitter, '}');
    return DONE;
}

static int run_rm(struct invocation *invocation)
{
    const char *address = invocation->operands[1];
    const char *attachment = flag_text(invocation->line, OPT_ATTACHMENT);
    /* Elsewhere RUN means RUN@latest. Here it could be read as the whole run. */
    const char *at = strchr(address, '@');
    if (!at || !at[1])
        return misused("'%s' does not say which checkpoint: rm needs RUN@REF", address);
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    if (!attachment &&
        ckpt_store_resolve(&invocation->list, invocation->store, address, 0) == CKPT_ENOTFOUND)
        return remove_unlisted(invocation, address);
    NEED(pin_checkpoint(invocation, address, attachment ? CKPT_LIST_REMOVED : 0));
    if (strncmp(invocation->address, address, (size_t)(at - address) + 1) != 0)
        return misused("rm takes no pattern: '%s' is %s", address, invocation->address);
    if (attachment) {
        NEED(check(ckpt_store_detach(invocation->store, invocation->address, attachment)));
        return report_change(invocation, "Removed the attachment %s of", attachment);
    }
    bool tagged = flag_given(invocation->line, OPT_TAGGED);
    if (ckpt_store_remove(invocation->store, invocation->address, removal_flags(invocation)) !=
        CKPT_OK)
        return failed("%s%s", ckpt_error_message(),
                      invocation->info->tag_count && !tagged ? " (--tagged removes a tagged one)"
                                                             : "");
    return report_change(invocation, "Removed");
}

const struct command rm_command = {
    .name = "rm",
    .operands = "STORE RUN@REF",
    .fewest = 2,
    .most = 2,
    .options = TAKES(TAGGED) | TAKES(EVERYWHERE) | TAKES(LOCAL_ONLY) | TAKES(ATTACHMENT),
    .summary = "Remove a checkpoint or an attachment",
    .details = "The @REF is required. A removed checkpoint's metrics and attachments stay.\n"
               "A step or an id may also name a held save, which 'chunkpoint du' lists.\n"
               "A run that has a mirror needs --everywhere or --local-only.",
    .example = "ckpts sft@100",
    .run = run_rm,
};
