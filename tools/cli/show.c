/* The command show. */
#include "tools/cli/command.h"
#include "tools/cli/progress.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    FIRST_STATISTIC =
        3 /* of the columns of ckpt_checkpoint_stats, whose rows are the first entries */
};

static const char *kind_name(ckpt_kind kind)
{
    if (kind == CKPT_TENSOR)
        return "tensor";
    return kind == CKPT_BLOB ? "blob" : "file";
}

static void emit_entry(struct emitter *emitter, const ckpt_checkpoint *contents, size_t index,
                       const ckpt_table *stats)
{
    const ckpt_entry *entry = ckpt_checkpoint_entry(contents, index);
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
    if (ckpt_checkpoint_has_nan(contents, index))
        emit_document(emitter, "has_nan", "true");
    if (index < ckpt_table_rows(stats))
        row_emit(emitter, stats, index, FIRST_STATISTIC);
    emit_close(emitter, '}');
}

static void emit_shown(const struct invocation *invocation, const ckpt_table *stats)
{
    const ckpt_checkpoint *contents = invocation->checkpoint;
    struct emitter emitter = {0};
    emit_open(&emitter, NULL, '{');
    emit_checkpoint(&emitter, invocation->info);
    rows_emit(&emitter, "lineage", invocation->table);
    emit_open(&emitter, "entries", '[');
    for (size_t i = 0; contents && i < ckpt_checkpoint_count(contents); i++)
        emit_entry(&emitter, contents, i, stats);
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

static void print_relatives(const ckpt_table *lineage, const char *relation, const char *label)
{
    for (size_t row = 0; row < ckpt_table_rows(lineage); row++) {
        if (!row_is(lineage, row, "relation", relation))
            continue;
        const char *run = row_text(lineage, row, "run"), *id = row_text(lineage, row, "id");
        bool is_live = row_is(lineage, row, "state", "live");
        print_and_free(label,
                       run ? formatted("%s@%" PRId64 " (" SHORT_ID "%s%s)", run,
                                       row_integer(lineage, row, "step"), id, is_live ? "" : ", ",
                                       is_live ? "" : row_text(lineage, row, "state"))
                           : formatted(SHORT_ID ", which is not in this store", id));
        label = "";
    }
}

static void print_details(const ckpt_info *info, const ckpt_table *lineage)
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
    print_relatives(lineage, "parent", "Parent");
    print_relatives(lineage, "origin", "Forked from");
    print_relatives(lineage, "base", "Base");
    print_relatives(lineage, "fork", "Forks");
    print_and_free("NaN in", describe_nans(info, CKPT_MAX_NAN_NAMES));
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

static void print_entries(const ckpt_checkpoint *contents, const ckpt_table *stats)
{
    struct grid out = {.hide_empty = true};
    grid_column(&out, "NAME", LEFT);
    grid_column(&out, "TYPE", LEFT);
    grid_column(&out, "SHAPE", LEFT);
    grid_column(&out, "SIZE", RIGHT);
    grid_column(&out, "RANK", RIGHT);
    grid_column(&out, "HOLDS", LEFT);
    row_add_headings(&out, stats, FIRST_STATISTIC);
    for (size_t i = 0; i < ckpt_checkpoint_count(contents); i++) {
        add_entry_row(&out, ckpt_checkpoint_entry(contents, i));
        grid_text(&out, !stats && ckpt_checkpoint_has_nan(contents, i) ? "NaN" : "");
        row_add_cells(&out, stats, i, FIRST_STATISTIC);
    }
    putchar('\n');
    grid_finish(&out);
}

static int run_show(struct invocation *invocation)
{
    const char *attachment = flag_text(invocation->line, OPT_ATTACHMENT);
    bool with_stats = flag_given(invocation->line, OPT_STATS);
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(pin_checkpoint(invocation, invocation->operands[1],
                        CKPT_LIST_REMOVED | CKPT_LIST_METADATA));
    NEED(check(ckpt_store_lineage(&invocation->table, invocation->store, invocation->address)));
    if (attachment || with_stats ||
        (invocation->info->state != CKPT_STATE_REMOVED && !invocation->info->share_count))
        NEED(open_pinned(invocation, attachment));
    if (with_stats) {
        catch_interrupts();
        NEED(check(ckpt_checkpoint_stats(&invocation->op, invocation->checkpoint)));
        NEED(await_operation(&(ckpt_progress){0}, invocation->op, "Reading"));
    }
    const ckpt_table *stats = with_stats ? ckpt_op_report(invocation->op) : NULL;
    if (invocation->json) {
        emit_shown(invocation, stats);
        return DONE;
    }
    print_details(invocation->info, invocation->table);
    if (invocation->checkpoint && ckpt_checkpoint_count(invocation->checkpoint) > 0)
        print_entries(invocation->checkpoint, stats);
    return DONE;
}

const struct command show_command = {
    .name = "show",
    .operands = "STORE RUN@REF",
    .fewest = 2,
    .most = 2,
    .options = TAKES(STATS) | TAKES(ATTACHMENT) | TAKES(FORCE),
    .summary = "Describe a checkpoint and list its tensors",
    .details = "No tensor is read without --stats, whose figures are of the finite values.\n"
               "A removed checkpoint can be shown by its step or id.",
    .example = "ckpts sft@best:val_loss",
    .run = run_show,
};
