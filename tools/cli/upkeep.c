/* The commands that look after a store: gc, verify and repair. */
#include "tools/cli/command.h"
#include "tools/cli/progress.h"
#include "tools/cli/text.h"

#include <string.h>

static int run_gc(struct invocation *invocation)
{
    ckpt_gc_options options = CKPT_GC_OPTIONS_INIT;
    options.silent_ms = flag_number(invocation->line, OPT_SILENT_FOR);
    ckpt_progress progress;
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    catch_interrupts();
    NEED(check(ckpt_store_gc(&invocation->op, invocation->store, &options)));
    NEED(await_findings(&progress, invocation, "Collecting"));
    if (!invocation->json)
        printf("%s %s\n", would_or_did(invocation, "Would free", "Freed"),
               show_size(progress.freed_bytes).text);
    return DONE;
}

const struct command gc_command = {
    .name = "gc",
    .operands = "STORE",
    .fewest = 1,
    .most = 1,
    .options = TAKES(SILENT_FOR) | TAKES(DRY_RUN),
    .summary = "Delete what no checkpoint or open save needs",
    .details = "This clears up after killed jobs. It is safe beside writers, readers and other\n"
               "collectors. Objects that the log does not know are reported, not deleted.",
    .example = "ckpts --silent-for 1h",
    .run = run_gc,
};

static int run_verify(struct invocation *invocation)
{
    const char *address = invocation->operands[1];
    ckpt_progress progress;
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    catch_interrupts();
    NEED(check(ckpt_store_verify(&invocation->op, invocation->store, address)));
    NEED(await_findings(&progress, invocation, "Verifying"));
    /* RUN alone must not be taken for the whole run. */
    if (!invocation->json)
        say(stdout, "Verified %s of %s%s: no damage", show_size(progress.done_bytes).text,
            address ? address : "the whole store",
            address && !strchr(address, '@') ? "@latest" : "");
    return DONE;
}

const struct command verify_command = {
    .name = "verify",
    .operands = "STORE [RUN@REF]",
    .fewest = 1,
    .most = 2,
    .options = TAKES(FORCE),
    .summary = "Check stored bytes against their hashes",
    .details = "Without a checkpoint, it checks the whole store and its log. Damage is listed by\n"
               "checkpoint and tensor, recorded in the store, and gives exit status 1.",
    .example = "ckpts sft@best",
    .run = run_verify,
};

static int run_repair(struct invocation *invocation)
{
    const char *donor = flag_text(invocation->line, OPT_FROM);
    ckpt_progress progress;
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    if (donor)
        NEED(open_store(&invocation->other_store, invocation, donor, CKPT_STORE_READ_ONLY));
    catch_interrupts();
    NEED(check(ckpt_store_repair(&invocation->op, invocation->store, invocation->other_store)));
    NEED(await_findings(&progress, invocation, "Repairing"));
    if (!invocation->json)
        puts(ckpt_table_rows(ckpt_op_report(invocation->op)) ? "Repaired" : "Nothing to repair");
    return DONE;
}

const struct command repair_command = {
    .name = "repair",
    .operands = "STORE",
    .fewest = 1,
    .most = 1,
    .options = TAKES(FROM),
    .summary = "Rebuild a damaged log and mend damaged checkpoints",
    .details =
        "Good copies of chunks come from the store itself, and from the --from store, which\n"
        "is only read. Damage that remains gives exit status 1.",
    .example = "ckpts --from /backup/ckpts",
    .run = run_repair,
};
