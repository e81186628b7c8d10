/* The commands that set and apply a run's keep rules: policy and prune. */
#include "tools/cli/command.h"
#include "tools/cli/grid.h"
#include "tools/cli/parse.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <stdlib.h>

/* Leaves the kind 0 if the flag is not a rule. */
static int rule_from_flag(ckpt_rule *rule, const struct command_line *line, const struct flag *flag)
{
    *rule = (ckpt_rule)CKPT_RULE_INIT;
    rule->count = flag->number;
    switch (flag->id) {
    case OPT_KEEP_BEST:
        return parse_best_rule(rule, flag->text);
    case OPT_KEEP_LAST:
        rule->kind = CKPT_KEEP_LAST;
        break;
    case OPT_KEEP_EVERY:
        rule->kind = CKPT_KEEP_EVERY;
        break;
    case OPT_KEEP_YOUNGER:
        rule->kind = CKPT_KEEP_YOUNGER;
        rule->count = (flag->number + 999) / 1000;
        break;
    case OPT_HOLD:
        rule->kind = CKPT_KEEP_UNMEASURED;
        rule->metric = flag->text;
        rule->from_step = flag_number(line, OPT_HOLD_FROM);
        break;
    default:
        break;
    }
    return DONE;
}

static int print_policy(struct invocation *invocation, const char *run)
{
    NEED(check(ckpt_store_policy(&invocation->table, invocation->store, run)));
    const ckpt_table *rules = invocation->table;
    if (invocation->json) {
        rows_print_json(rules);
        return DONE;
    }
    if (ckpt_table_rows(rules) == 0) {
        puts("No rules: every checkpoint is kept");
        return DONE;
    }
    struct grid out = {0};
    grid_column(&out, "RUN", LEFT);
    grid_column(&out, "RULE", LEFT);
    for (size_t row = 0; row < ckpt_table_rows(rules); row++) {
        grid_text(&out, row_text(rules, row, "run"));
        grid_text(&out, row_text(rules, row, "rule"));
    }
    grid_finish(&out);
    return DONE;
}

/* `rules` has room for one from each flag. */
static int policy_with(struct invocation *invocation, ckpt_rule *rules)
{
    const struct command_line *line = invocation->line;
    const char *run = invocation->operands[1];
    size_t count = 0;
    for (size_t i = 0; i < line->flag_count; i++) {
        NEED(rule_from_flag(&rules[count], line, &line->flags[i]));
        count += rules[count].kind != 0;
    }
    bool clear = flag_given(line, OPT_CLEAR);
    bool change = clear || count > 0;
    if (clear && count > 0)
        return misused("--clear does not go with rules: new rules replace the old ones");
    if (flag_given(line, OPT_HOLD_FROM) && !flag_given(line, OPT_HOLD))
        return misused("--hold-from needs --hold");
    if (change && !run)
        return misused("changing a policy needs STORE RUN");

    NEED(count > 0 ? open_or_create_store(invocation, invocation->operands[0])
                   : open_store(&invocation->store, invocation, invocation->operands[0], 0));
    /* Clearing the policy of a misspelt run would leave the real one pruning. */
    if (clear)
        NEED(check(ckpt_store_list(&invocation->list, invocation->store, run, 0)));
    if (change)
        NEED(check(ckpt_store_set_policy(invocation->store, run, rules, count)));
    NEED(print_policy(invocation, run));
    if (count > 0 && !invocation->json)
        puts("These rules apply from the run's next save, or from 'chunkpoint prune'.");
    return DONE;
}

static int run_policy(struct invocation *invocation)
{
    ckpt_rule *rules = allocate(invocation->line->flag_count, sizeof *rules);
    int status = policy_with(invocation, rules);
    free(rules);
    return status;
}

const struct command policy_command = {
    .name = "policy",
    .operands = "STORE [RUN]",
    .fewest = 1,
    .most = 2,
    .options = TAKES(KEEP_LAST) | TAKES(KEEP_BEST) | TAKES(KEEP_EVERY) | TAKES(KEEP_YOUNGER) |
               TAKES(HOLD) | TAKES(HOLD_FROM) | TAKES(CLEAR),
    .summary = "Print or replace a run's keep rules",
    .details =
        "The rules given replace all of the run's rules; with none, they are printed. A\n"
        "checkpoint stays if any rule keeps it, or if it is the latest, tagged or a base in\n"
        "use. A count of 0 keeps everything. The first --keep-best defines RUN@best.",
    .example = "ckpts sft --keep-last 3 --keep-best val_loss:min:2 --keep-younger 12h",
    .run = run_policy,
};

static bool is_removal(const ckpt_table *table, size_t row)
{
    return row_is(table, row, "action", "remove");
}

static int run_prune(struct invocation *invocation)
{
    bool dry_run = flag_given(invocation->line, OPT_DRY_RUN);
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(
        check(ckpt_store_prune(&invocation->table, invocation->store, invocation->operands[1], 0)));
    if (invocation->json) {
        rows_print_json(invocation->table);
        return DONE;
    }
    rows_print_report(invocation->table, dry_run ? NULL : is_removal);
    printf("%s %zu of %s\n", dry_run ? "Would remove" : "Removed",
           rows_matching(invocation->table, "action", "remove"),
           show_count(ckpt_table_rows(invocation->table), "checkpoint").text);
    return DONE;
}

const struct command prune_command = {
    .name = "prune",
    .operands = "STORE [RUN]",
    .fewest = 1,
    .most = 2,
    .options = TAKES(DRY_RUN),
    .summary = "Remove the checkpoints that no rule keeps",
    .details = "Every save does this for its own run. Use it after changing a policy or adding\n"
               "metrics. RUN may be a pattern. --dry-run shows which rule keeps each checkpoint.",
    .example = "ckpts sft --dry-run",
    .run = run_prune,
};
