/* The command rm. */
#include "tools/cli/command.h"
#include "tools/cli/progress.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <stdlib.h>
#include <string.h>

static unsigned removal_flags(const struct invocation *invocation)
{
    return (flag_given(invocation->line, OPT_TAGGED) ? CKPT_REMOVE_TAGGED : 0) |
           (flag_given(invocation->line, OPT_EVERYWHERE) ? CKPT_REMOVE_EVERYWHERE : 0) |
           (flag_given(invocation->line, OPT_LOCAL_ONLY) ? CKPT_REMOVE_LOCAL_ONLY : 0);
}

/* The library's messages say what to ask for, and only the command has flags for it. */
static int check_removal(int status)
{
    const char *message = ckpt_error_message();
    if (status == CKPT_OK)
        return DONE;
    return failed("%s%s", message,
                  status == CKPT_ECONFLICT && strstr(message, "remove tagged ones") ? " (--tagged)"
                  : status == CKPT_EINVAL && strstr(message, "everywhere, or local only")
                      ? " (--everywhere or --local-only)"
                      : "");
}

static const char *removed(const struct invocation *invocation)
{
    return would_or_did(invocation, "Would remove", "Removed");
}

/* A held save, or a checkpoint that only the mirror has, is not here to pin or to describe. */
static int remove_unlisted(struct invocation *invocation, const char *address)
{
    unsigned flags = removal_flags(invocation);
    NEED(check_removal(ckpt_store_remove(invocation->store, address, flags)));
    bool is_held = !(flags & CKPT_REMOVE_EVERYWHERE);
    if (!invocation->json) {
        say(stdout, "%s %s%s", removed(invocation), is_held ? "the held save " : "", address);
        return DONE;
    }
    struct emitter emitter = {0};
    emit_open(&emitter, NULL, '{');
    emit_text(&emitter, is_held ? "held_save" : "removed", address);
    emit_close(&emitter, '}');
    return DONE;
}

static int remove_runs(struct invocation *invocation, const char *run)
{
    if (invocation->operand_count > 1 || flag_given(invocation->line, OPT_ATTACHMENT))
        return misused("--run takes one name or one quoted pattern, and goes with neither a "
                       "checkpoint nor --attachment");
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    catch_interrupts();
    NEED(check(
        ckpt_store_remove_run(&invocation->op, invocation->store, run, removal_flags(invocation))));
    ckpt_progress progress;
    if (await_findings(&progress, invocation, "Removing") != DONE) {
        forget_failure();
        return check_removal(ckpt_op_wait(invocation->op, 0));
    }
    if (!invocation->json)
        printf("%s %s, freeing %s\n", removed(invocation),
               show_count(ckpt_table_rows(ckpt_op_report(invocation->op)), "run").text,
               show_size(progress.freed_bytes).text);
    return DONE;
}

static int run_rm(struct invocation *invocation)
{
    if (flag_given(invocation->line, OPT_RUN))
        return remove_runs(invocation, flag_text(invocation->line, OPT_RUN));
    if (invocation->operand_count < 2)
        return misused("rm needs STORE RUN@REF, or STORE --run RUN");
    const char *address = invocation->operands[1];
    const char *attachment = flag_text(invocation->line, OPT_ATTACHMENT);
    /* Elsewhere RUN means RUN@latest. Here it could be read as the whole run. */
    const char *at = strchr(address, '@');
    if (!at || !at[1])
        return misused(
            "'%s' does not say which checkpoint: rm needs RUN@REF, or --run for all of a run",
            address);
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    if (!attachment &&
        ckpt_store_resolve(&invocation->list, invocation->store, address, 0) == CKPT_ENOTFOUND)
        return remove_unlisted(invocation, address);
    NEED(pin_checkpoint(invocation, address, attachment ? CKPT_LIST_REMOVED : 0));
    if (strncmp(invocation->address, address, (size_t)(at - address) + 1) != 0)
        return misused("rm takes no pattern: '%s' is %s", address, invocation->address);
    if (attachment) {
        NEED(check(ckpt_store_detach(invocation->store, invocation->address, attachment)));
        return report_change(invocation, "%s the attachment %s of", removed(invocation),
                             attachment);
    }
    NEED(check_removal(
        ckpt_store_remove(invocation->store, invocation->address, removal_flags(invocation))));
    return report_change(invocation, "%s", removed(invocation));
}

const struct command rm_command = {
    .name = "rm",
    .operands = "STORE [RUN@REF]",
    .fewest = 1,
    .most = 2,
    .options = TAKES(RUN) | TAKES(TAGGED) | TAKES(EVERYWHERE) | TAKES(LOCAL_ONLY) |
               TAKES(ATTACHMENT) | TAKES(DRY_RUN),
    .summary = "Remove a checkpoint, an attachment or whole runs",
    .details = "The @REF is required. A removed checkpoint's metrics and attachments stay.\n"
               "A step or an id may also name a held save, which 'chunkpoint du' lists.\n"
               "--run removes the metrics, metadata and attachments too, and frees the name.\n"
               "A run that has a mirror needs --everywhere or --local-only.",
    .example = "ckpts sft@100",
    .run = run_rm,
};
