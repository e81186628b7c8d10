/* Describing the commands and their flags: as plain text, and as a man page. */
#include "tools/cli/help.h"

#include <stdio.h>
#include <string.h>

const struct command *const commands[] = {
    &import_command, &export_command,
    &ls_command,     &show_command,
    &diff_command,   &du_command,
    &metric_command, &tag_command,
    &attach_command, &policy_command,
    &prune_command,  &rm_command,
    &gc_command,     &verify_command,
    &repair_command, &sync_command,
    &drain_command,  &sql_command,
    &report_command, &completion_command,
    &man_command,    NULL,
};

static const char ADDRESSES[] =
    "A STORE is a path or a URL. A checkpoint is RUN@REF, where REF is a step, latest, best,\n"
    "best:METRIC[:min|:max], a tag or an id. RUN alone means RUN@latest. A pattern before\n"
    "@best, as in 'sweep/*@best', means the best checkpoint of all those runs.";
static const char STATUSES[] = "0 done, 1 failed, 2 wrong usage.";

const struct command *command_named(const char *name)
{
    for (const struct command *const *command = commands; name && *command; command++)
        if (strcmp((*command)->name, name) == 0)
            return *command;
    return NULL;
}

static void each_option(option_set set,
                        void (*print)(const char *usage, const char *help, const char *remark))
{
    for (enum option_id id = 0; id < OPTION_COUNT; id++) {
        const struct option *spec = &option_table[id];
        if (!(set >> id & 1))
            continue;
        char usage[48];
        snprintf(usage, sizeof usage, "%s%s%s%s%s", spec->letter ? spec->letter : "",
                 spec->letter ? ", " : "", spec->name, spec->value ? " " : "",
                 spec->value ? spec->value : "");
        print(usage, spec->help, spec->traits & OPTION_REPEATS ? " (repeatable)" : "");
    }
}

/* ---- Plain text ---- */

static void print_option(const char *usage, const char *help, const char *remark)
{
    printf("  %-23s%s%s\n", usage, help, remark);
}

static void print_overview(void)
{
    puts("Chunkpoint stores training checkpoints.\n\n"
         "Usage: chunkpoint COMMAND OPERAND... [FLAG...]\n\nCommands:");
    for (const struct command *const *command = commands; *command; command++)
        printf("  %-12s%s\n", (*command)->name, (*command)->summary);
    printf("\n%s\n\nFlags:\n", ADDRESSES);
    each_option(COMMON_OPTIONS | TAKES(VERSION), print_option);
    printf("\nExample:\n  chunkpoint import model.safetensors ckpts sft@100\n"
           "  chunkpoint ls ckpts\n\n"
           "'chunkpoint COMMAND --help' says more. Exit status: %s\n",
           STATUSES);
}

void help_print(const struct command *command)
{
    if (!command) {
        print_overview();
        return;
    }
    printf("%s.\n\nUsage: chunkpoint %s %s [FLAG...]\n\n%s\n\nFlags:\n", command->summary,
           command->name, command->operands, command->details);
    each_option(command->options | COMMON_OPTIONS, print_option);
    printf("\nExample:\n  chunkpoint %s %s\n", command->name, command->example);
}

/* ---- The man page ---- */

/* So that what is copied from the page is what the shell takes, and no line is a request. */
static void put_roff(const char *before, const char *text, const char *after)
{
    static const char special[] = "-'\"\\.";
    static const char *const spelled[] = {"\\-", "\\(aq", "\\(dq", "\\e", "\\&."};
    fputs(before, stdout);
    for (; *text; text++) {
        const char *found = strchr(special, *text);
        if (found)
            fputs(spelled[found - special], stdout);
        else
            putchar(*text);
    }
    fputs(after, stdout);
}

static void put_option(const char *usage, const char *help, const char *remark)
{
    put_roff(".TP\n\\fB", usage, "\\fR\n");
    put_roff("", help, remark);
    putchar('\n');
}

static void put_command(const struct command *command)
{
    put_roff(".SS \"chunkpoint ", command->name, " ");
    put_roff("", command->operands, "\"\n");
    put_roff("", command->summary, ".\n");
    put_roff("", command->details, "\n");
    each_option(command->options, put_option);
    put_roff(".PP\nExample:\n.B chunkpoint ", command->name, " ");
    put_roff("", command->example, "\n");
}

static int run_man(struct invocation *invocation)
{
    (void)invocation;
    printf(".TH CHUNKPOINT 1 \"\" \"Chunkpoint %s\"\n.nh\n.ad l\n"
           ".SH NAME\nchunkpoint \\- store training checkpoints\n"
           ".SH SYNOPSIS\n.B chunkpoint\nCOMMAND OPERAND... [FLAG...]\n",
           ckpt_version());
    put_roff(".SH DESCRIPTION\n", ADDRESSES, "\n.SH COMMANDS\n");
    for (const struct command *const *command = commands; *command; command++)
        put_command(*command);
    puts(".SH OPTIONS\nEvery command takes these.");
    each_option(COMMON_OPTIONS | TAKES(VERSION), put_option);
    put_roff(".SH EXIT STATUS\n", STATUSES, "\n");
    return DONE;
}

const struct command man_command = {
    .name = "man",
    .operands = "",
    .summary = "Print the man page",
    .details = "It has the help of every command, in the form that 'man -l -' reads.",
    .example = "| man -l -",
    .run = run_man,
};
