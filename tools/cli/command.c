/* The steps that commands share. */
#include "tools/cli/command.h"

#include "tools/cli/progress.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

enum {
    MOST_THREADS = 1024
};

int store_options(ckpt_store_options *options, const struct invocation *call, uint32_t flags)
{
    *options = (ckpt_store_options)CKPT_STORE_OPTIONS_INIT;
    const struct command_line *line = call->line;
    if (flag_number(line, OPT_THREADS) > MOST_THREADS)
        return misused("--threads: '%s' is more than %d", flag_text(line, OPT_THREADS),
                       MOST_THREADS);
    options->flags = flags | (flag_given(line, OPT_NO_COMPRESS) ? CKPT_STORE_NO_COMPRESSION : 0) |
                     (flag_given(line, OPT_FORCE) ? CKPT_STORE_FORCE : 0);
    options->threads = (uint32_t)flag_number(line, OPT_THREADS);
    options->min_free_bytes = (uint64_t)flag_number(line, OPT_MIN_FREE);
    options->timeout_ms = flag_number(line, OPT_TIMEOUT);
    return DONE;
}

int open_store(ckpt_store **store, const struct invocation *call, const char *address,
               uint32_t flags)
{
    ckpt_store_options options;
    NEED(store_options(&options, call, flags | CKPT_STORE_MUST_EXIST));
    return check(ckpt_store_open(store, address, &options));
}

int open_or_create_store(struct invocation *call, const char *address)
{
    ckpt_store_options options;
    NEED(store_options(&options, call, 0));
    return check(ckpt_store_open(&call->store, address, &options));
}

int pin_checkpoint(struct invocation *call, const char *address, unsigned flags)
{
    ckpt_list *found = NULL;
    NEED(check(ckpt_store_resolve(&found, call->store, address, flags)));
    ckpt_list_free(call->list);
    call->list = found;
    call->info = ckpt_list_get(found, 0);
    snprintf(call->address, sizeof call->address, "%s@%s", call->info->run, call->info->id);
    return DONE;
}

int open_pinned(struct invocation *call, const char *attachment)
{
    if (!attachment)
        return check(ckpt_checkpoint_open(&call->checkpoint, call->store, call->address));
    return check(
        ckpt_checkpoint_open_attachment(&call->checkpoint, call->store, call->address, attachment));
}

int refresh_checkpoint(struct invocation *call)
{
    unsigned flags = CKPT_LIST_REMOVED | (call->json ? CKPT_LIST_METADATA : 0);
    return pin_checkpoint(call, call->address, flags);
}

int report_change(struct invocation *call, const char *what_format, ...)
{
    if (call->json) {
        NEED(refresh_checkpoint(call));
        struct emitter json = {0};
        emit_open(&json, NULL, '{');
        emit_checkpoint(&json, call->info);
        emit_close(&json, '}');
        return DONE;
    }
    char what[2 * CKPT_MAX_LABEL_BYTES];
    va_list arguments;
    va_start(arguments, what_format);
    vsnprintf(what, sizeof what, what_format, arguments);
    va_end(arguments);
    const ckpt_info *info = call->info;
    say(stdout, "%s %s@%" PRId64 " (" SHORT_ID ")", what, info->run, info->step, info->id);
    return DONE;
}

const char *state_name(ckpt_state state)
{
    if (state == CKPT_STATE_LIVE)
        return "live";
    return state == CKPT_STATE_DAMAGED ? "damaged" : "removed";
}

const ckpt_metric *find_metric(const ckpt_info *info, const char *name)
{
    for (size_t i = 0; i < info->metric_count; i++)
        if (strcmp(info->metrics[i].name, name) == 0)
            return &info->metrics[i];
    return NULL;
}

static void emit_time(struct emitter *json, const char *name, int64_t ms)
{
    char text[64];
    snprintf(text, sizeof text, "%s.%03dZ", show_time_as(ms, "%Y-%m-%dT%H:%M:%S").text,
             (int)(ms % 1000));
    emit_text(json, name, ms ? text : NULL);
}

void emit_checkpoint(struct emitter *json, const ckpt_info *info)
{
    emit_text(json, "run", info->run);
    emit_integer(json, "step", info->step);
    emit_text(json, "id", info->id);
    emit_text(json, "state", state_name(info->state));
    emit_integer(json, "generation", (int64_t)info->generation);
    emit_time(json, "created_at", info->created_ms);
    emit_time(json, "removed_at", info->removed_ms);
    emit_integer(json, "logical_bytes", (int64_t)info->logical_bytes);
    emit_integer(json, "new_bytes", (int64_t)info->new_bytes);
    emit_integer(json, "world_size", info->world_size);
    emit_text(json, "parent", info->parent);
    emit_text(json, "base", info->base);
    emit_open(json, "metrics", '{');
    for (size_t i = 0; i < info->metric_count; i++)
        emit_real(json, info->metrics[i].name, info->metrics[i].value);
    emit_close(json, '}');
    emit_texts(json, "tags", info->tags, info->tag_count);
    emit_texts(json, "attachments", info->attachments, info->attachment_count);
    emit_document(json, "metadata", info->metadata);
}

static void close_store(ckpt_store *store)
{
    char warning[1024];
    while (store && ckpt_store_next_warning(store, warning, sizeof warning))
        say(stderr, "chunkpoint: warning: %s", warning);
    ckpt_store_close(store);
}

void invocation_end(struct invocation *call)
{
    ckpt_op_close(call->op);
    ckpt_import_discard(call->import);
    ckpt_table_free(call->table);
    ckpt_list_free(call->list);
    ckpt_checkpoint_close(call->checkpoint);
    ckpt_checkpoint_close(call->other_checkpoint);
    close_store(call->other_store);
    close_store(call->store);
}

int await_findings(ckpt_progress *progress, struct invocation *call, const char *doing)
{
    int status = await_operation(progress, call->op, doing);
    const ckpt_table *findings = ckpt_op_report(call->op);
    /* A check that could not finish must not print the empty array of a clean store. */
    if (status != DONE && ckpt_table_rows(findings) == 0)
        return status;
    if (call->json)
        rows_print_json(findings);
    else
        rows_print_report(findings, NULL);
    return status;
}
