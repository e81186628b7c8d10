/* The sync command. */
#include "tools/cli/command.h"
#include "tools/cli/progress.h"
#include "tools/cli/text.h"

static int run_sync(invocation *call)
{
    ckpt_progress progress;
    NEED(open_store(&call->other_store, call, call->operands[0], CKPT_STORE_READ_ONLY));
    NEED(open_or_create_store(call, call->operands[1]));
    catch_interrupts();
    NEED(check(ckpt_store_sync(&call->op, call->other_store, call->store,
                               (const char *const *)call->operands + 2, call->operand_count - 2)));
    NEED(await_findings(&progress, call, "Syncing"));
    if (call->json)
        return DONE;
    if (progress.total_bytes == 0)
        puts("Nothing to send");
    else
        printf("Sent %s for %s\n", show_size(progress.written_bytes).text,
               show_size(progress.total_bytes).text);
    return DONE;
}

const command sync_command = {
    .name = "sync",
    .operands = "SRC DST [RUN[@REF]]...",
    .fewest = 2,
    .most = SIZE_MAX,
    .options = TAKES(MIN_FREE) | TAKES(FORCE),
    .summary = "Copy checkpoints to another store",
    .details =
        "It sends only the chunks that DST lacks, checks each, and goes on where it was\n"
        "interrupted. Metrics, tags, attachments, bases and the policy come along; removals\n"
        "do not. Without a run it copies them all, and RUN alone means the whole run.",
    .example = "ckpts s3://team/ckpts sft@best",
    .run = run_sync,
};
