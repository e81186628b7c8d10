/* The command ls. */
#include "tools/cli/command.h"
#include "tools/cli/grid.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_METRIC_COLUMNS = 6
};

/* The metrics that get a column in a listing. */
struct metric_columns {
    const char *names[MOST_METRIC_COLUMNS];
    size_t count;
    bool more;
};

static void add_metric_column(struct metric_columns *columns, const char *name)
{
    for (size_t i = 0; i < columns->count; i++)
        if (strcmp(columns->names[i], name) == 0)
            return;
    if (columns->count < MOST_METRIC_COLUMNS)
        columns->names[columns->count++] = name;
    else
        columns->more = true;
}

static void add_list_row(struct grid *out, const ckpt_info *info,
                         const struct metric_columns *metrics, bool with_generation)
{
    char *tags = joined(info->tags, info->tag_count);
    grid_text(out, info->run);
    grid_cell(out, "%" PRId64, info->step);
    if (with_generation)
        grid_cell(out, "%" PRIu64, info->generation);
    grid_cell(out, SHORT_ID, info->id);
    const char *state = info->state == CKPT_STATE_LIVE ? "" : state_name(info->state);
    if (info->share_count > 0)
        grid_cell(out, "%s%sshare %" PRIu32 " of %" PRIu32, state, *state ? " " : "",
                  info->share + 1, info->share_count);
    else
        grid_text(out, state);
    grid_text(out, show_time(info->created_ms).text);
    grid_text(out, show_size(info->logical_bytes).text);
    grid_text(out, show_size(info->new_bytes).text);
    for (size_t i = 0; i < metrics->count; i++) {
        const ckpt_metric *metric = find_metric(info, metrics->names[i]);
        grid_text(out, metric ? show_rounded(metric->value).text : "");
    }
    grid_text(out, tags);
    char *nans = describe_nans(info, 1);
    grid_text(out, nans);
    free(nans);
    free(tags);
}

static void print_list(const ckpt_list *list)
{
    struct metric_columns metrics = {0};
    bool with_generation = false;
    for (size_t i = 0; i < ckpt_list_count(list); i++) {
        const ckpt_info *info = ckpt_list_get(list, i);
        for (size_t m = 0; m < info->metric_count; m++)
            add_metric_column(&metrics, info->metrics[m].name);
        with_generation |= info->generation > 1;
    }
    struct grid out = {.hide_empty = true};
    grid_column(&out, "RUN", LEFT);
    grid_column(&out, "STEP", RIGHT);
    if (with_generation)
        grid_column(&out, "GEN", RIGHT);
    grid_column(&out, "ID", LEFT);
    grid_column(&out, "STATE", LEFT);
    grid_column(&out, "SAVED (UTC)", LEFT);
    grid_column(&out, "SIZE", RIGHT);
    grid_column(&out, "NEW", RIGHT);
    for (size_t i = 0; i < metrics.count; i++)
        grid_column(&out, metrics.names[i], RIGHT);
    grid_column(&out, "TAGS", LEFT);
    grid_column(&out, "NAN IN", LEFT);
    for (size_t i = 0; i < ckpt_list_count(list); i++)
        add_list_row(&out, ckpt_list_get(list, i), &metrics, with_generation);
    grid_finish(&out);
    if (metrics.more)
        puts("There are more metrics: --json and 'chunkpoint show' give them all.");
}

static void emit_list(const ckpt_list *list)
{
    struct emitter emitter = {0};
    emit_open(&emitter, NULL, '[');
    for (size_t i = 0; i < ckpt_list_count(list); i++) {
        emit_open(&emitter, NULL, '{');
        emit_checkpoint(&emitter, ckpt_list_get(list, i));
        emit_close(&emitter, '}');
    }
    emit_close(&emitter, ']');
}

static int run_ls(struct invocation *invocation)
{
    const char *run = invocation->operands[1];
    unsigned flags = (flag_given(invocation->line, OPT_ALL) ? CKPT_LIST_REMOVED : 0) |
                     (invocation->json ? CKPT_LIST_METADATA : 0);
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(check(
        ckpt_store_list(&invocation->list, invocation->store, run, flags | CKPT_LIST_PATTERN)));
    if (invocation->json)
        emit_list(invocation->list);
    else if (ckpt_list_count(invocation->list) == 0)
        puts("No checkpoints");
    else
        print_list(invocation->list);
    return DONE;
}

const struct command ls_command = {
    .name = "ls",
    .operands = "STORE [RUN[@REF]]",
    .fewest = 1,
    .most = 2,
    .options = TAKES(ALL) | TAKES(FORCE),
    .summary = "List checkpoints",
    .details = "Each run's oldest comes first. NEW is what its save added to the store. Removed\n"
               "checkpoints are left out by default. RUN may be a pattern, such as 'sweep/*', and\n"
               "'sweep/*@best' lists the best of each run.",
    .example = "ckpts sft --all",
    .run = run_ls,
};
