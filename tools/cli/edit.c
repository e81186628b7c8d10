/* The commands that change one checkpoint: metric and tag. */
#include "tools/cli/command.h"
#include "tools/cli/parse.h"
#include "tools/cli/text.h"

#include <stdlib.h>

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
