/* The commands that copy to another store: sync and drain. */
#include "tools/cli/command.h"
#include "tools/cli/progress.h"
#include "tools/cli/text.h"

static int await_sending(struct invocation *invocation, const char *doing)
{
    ckpt_progress progress;
    NEED(await_findings(&progress, invocation, doing));
    if (invocation->json)
        return DONE;
    const char *sent = would_or_did(invocation, "Would send about", "Sent");
    if (progress.total_bytes == 0 && progress.written_bytes == 0)
        puts("Nothing to send");
    else if (progress.total_bytes == 0)
        printf("%s %s\n", sent, show_size(progress.written_bytes).text);
    else
        printf("%s %s for %s\n", sent, show_size(progress.written_bytes).text,
               show_size(progress.total_bytes).text);
    return DONE;
}

static int run_sync(struct invocation *invocation)
{
    NEED(open_store(&invocation->other_store, invocation, invocation->operands[0],
                    CKPT_STORE_READ_ONLY));
    NEED(open_or_create_store(invocation, invocation->operands[1]));
    catch_interrupts();
    ckpt_sync_options options = CKPT_SYNC_OPTIONS_INIT;
    options.flags = flag_given(invocation->line, OPT_PRUNE) ? CKPT_SYNC_PRUNE : 0;
    options.as = flag_text(invocation->line, OPT_AS);
    NEED(check(ckpt_store_sync_with(&invocation->op, invocation->other_store, invocation->store,
                                    (const char *const *)invocation->operands + 2,
                                    invocation->operand_count - 2, &options)));
    return await_sending(invocation, "Syncing");
}

const struct command sync_command = {
    .name = "sync",
    .operands = "SRC DST [RUN[@REF]]...",
    .fewest = 2,
    .most = SIZE_MAX,
    .options = TAKES(AS) | TAKES(PRUNE) | TAKES(DRY_RUN) | TAKES(MIN_FREE) | TAKES(FORCE),
    .summary = "Copy checkpoints to another store",
    .details =
        "It sends only the chunks that DST lacks, checks each, and goes on where it was\n"
        "interrupted. Metrics, tags, attachments and bases come along, and with a whole run\n"
        "that is new in DST, its policy. Nothing is removed without --prune. Without a run it\n"
        "copies them all, and RUN may be a pattern. Naming a checkpoint or a run also brings\n"
        "it back if DST has removed it.",
    .example = "ckpts s3://team/ckpts sft@best",
    .run = run_sync,
};

static int run_drain(struct invocation *invocation)
{
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    catch_interrupts();
    NEED(check(
        ckpt_store_drain(&invocation->op, invocation->store, flag_text(invocation->line, OPT_TO))));
    return await_sending(invocation, "Draining");
}

const struct command drain_command = {
    .name = "drain",
    .operands = "LOCAL",
    .fewest = 1,
    .most = 1,
    .options = TAKES(TO) | TAKES(DRY_RUN),
    .summary = "Send what a dead job has left on this disk to its mirror",
    .details = "Run it on each of the job's nodes, in any order. A node's share is held in the\n"
               "mirror for a week, and the drain that finds every share commits the checkpoint.\n"
               "It is safe beside a job that has taken the run over, and to run again.",
    .example = "/nvme/ckpts",
    .run = run_drain,
};
