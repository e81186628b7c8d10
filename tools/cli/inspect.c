/* The commands that list checkpoints and look inside one: ls and show. */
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

static const char *kind_name(ckpt_kind kind)
{
    if (kind == CKPT_TENSOR)
        return "tensor";
    return kind == CKPT_BLOB ? "blob" : "file";
}

static void emit_entry(struct emitter *emitter, const ckpt_entry *entry)
{
    emit_open(emitter, NULL, '{');
    emit_text(emitter, "name", entry->name);
    emit_text(emitter, "kind", kind_name(entry->kind));
    emit_text(emitter, "dtype", ckpt_dtype_name(entry->dtype));
    emit_open(emitter, "shape", '[');
    for (uint32_t i = 0; i < entry->ndim; i++)
        emit_integer(emitter, NULL, entry->shape[i]);
    emit_close(emitter, ']');
    emit_integer(emitter, "bytes", (int64_t)entry->size);
    if (entry->rank == CKPT_SHARED)
        emit_text(emitter, "rank", NULL);
    else
        emit_integer(emitter, "rank", entry->rank);
    emit_close(emitter, '}');
}

static void emit_shown(const ckpt_info *info, const ckpt_checkpoint *contents)
{
    struct emitter emitter = {0};
    emit_open(&emitter, NULL, '{');
    emit_checkpoint(&emitter, info);
    emit_open(&emitter, "entries", '[');
    for (size_t i = 0; contents && i < ckpt_checkpoint_count(contents); i++)
        emit_entry(&emitter, ckpt_checkpoint_entry(contents, i));
    emit_close(&emitter, ']');
    emit_close(&emitter, '}');
}

/* A field without a value is left out. */
static void print_field(const char *label, const char *value)
{
    if (value && value[0])
        say(stdout, "%-13s%s", label, value);
}

static void print_and_free(const char *label, char *value)
{
    print_field(label, value);
    free(value);
}

static void print_details(const ckpt_info *info)
{
    print_and_free("Checkpoint", formatted("%s@%" PRId64, info->run, info->step));
    print_field("Id", info->id);
    print_field("State", state_name(info->state));
    if (info->share_count > 0)
        print_and_free("Share",
                       formatted("%" PRIu32 " of %" PRIu32 "; the others are on other nodes",
                                 info->share + 1, info->share_count));
    print_and_free("Saved",
                   formatted("%s UTC by %s, generation %" PRIu64, show_time(info->created_ms).text,
                             show_count(info->world_size, "rank").text, info->generation));
    if (info->removed_ms)
        print_and_free("Removed", formatted("%s UTC", show_time(info->removed_ms).text));
    print_and_free("Size",
                   formatted("%s logical, %s added to the store",
                             show_size(info->logical_bytes).text, show_size(info->new_bytes).text));
    print_field("Parent", info->parent);
    print_field("Base", info->base);
    for (size_t i = 0; i < info->metric_count; i++)
        print_and_free(i ? "" : "Metrics", formatted("%s = %s", info->metrics[i].name,
                                                     show_real(info->metrics[i].value).text));
    print_and_free("Tags", joined(info->tags, info->tag_count));
    print_and_free("Attachments", joined(info->attachments, info->attachment_count));
    if (info->metadata)
        print_and_free("Metadata", compact_document(info->metadata));
}

static void add_entry_row(struct grid *out, const ckpt_entry *entry)
{
    char shape[CKPT_MAX_DIMS * 24] = "";
    size_t used = 0;
    for (uint32_t i = 0; i < entry->ndim; i++)
        used += (size_t)snprintf(shape + used, sizeof shape - used, "%s%" PRId64, i ? ", " : "",
                                 entry->shape[i]);
    bool tensor = entry->kind == CKPT_TENSOR;
    grid_text(out, entry->name);
    grid_text(out, tensor ? ckpt_dtype_name(entry->dtype) : kind_name(entry->kind));
    if (tensor)
        grid_cell(out, "[%s]", shape);
    else
        grid_text(out, "");
    grid_text(out, show_size(entry->size).text);
    if (entry->rank == CKPT_SHARED)
        grid_text(out, "");
    else
        grid_cell(out, "%" PRId32, entry->rank);
}

static void print_entries(const ckpt_checkpoint *contents)
{
    struct grid out = {.hide_empty = true};
    grid_column(&out, "NAME", LEFT);
    grid_column(&out, "TYPE", LEFT);
    grid_column(&out, "SHAPE", LEFT);
    grid_column(&out, "SIZE", RIGHT);
    grid_column(&out, "RANK", RIGHT);
    for (size_t i = 0; i < ckpt_checkpoint_count(contents); i++)
        add_entry_row(&out, ckpt_checkpoint_entry(contents, i));
    putchar('\n');
    grid_finish(&out);
}

static int run_show(struct invocation *invocation)
{
    const char *attachment = flag_text(invocation->line, OPT_ATTACHMENT);
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(pin_checkpoint(invocation, invocation->operands[1],
                        CKPT_LIST_REMOVED | CKPT_LIST_METADATA));
    if (attachment ||
        (invocation->info->state != CKPT_STATE_REMOVED && !invocation->info->share_count))
        NEED(open_pinned(invocation, attachment));
    if (invocation->json) {
        emit_shown(invocation->info, invocation->checkpoint);
        return DONE;
    }
    print_details(invocation->info);
    if (invocation->checkpoint && ckpt_checkpoint_count(invocation->checkpoint) > 0)
        print_entries(invocation->checkpoint);
    return DONE;
}

const struct command show_command = {
    .name = "show",
    .operands = "STORE RUN@REF",
    .fewest = 2,
    .most = 2,
    .options = TAKES(ATTACHMENT) | TAKES(FORCE),
    .summary = "Describe a checkpoint and list its tensors",
    .details = "No tensor is read. A removed checkpoint can be shown by its step or id.",
    .example = "ckpts sft@best:val_loss",
    .run = run_show,
};
