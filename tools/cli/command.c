/* The steps that commands share. */
#include "tools/cli/command.h"

#include "tools/cli/progress.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_THREADS = 1024
};

int store_options(ckpt_store_options *options, const struct invocation *invocation, uint32_t flags)
{
    *options = (ckpt_store_options)CKPT_STORE_OPTIONS_INIT;
    const struct command_line *line = invocation->line;
    if (flag_number(line, OPT_THREADS) > MOST_THREADS)
        return misused("--threads: '%s' is more than %d", flag_text(line, OPT_THREADS),
                       MOST_THREADS);
    options->flags = flags | (flag_given(line, OPT_DELTAS) ? CKPT_STORE_DELTAS : 0) |
                     (flag_given(line, OPT_NO_COMPRESS) ? CKPT_STORE_NO_COMPRESSION : 0) |
                     (flag_given(line, OPT_FORCE) ? CKPT_STORE_FORCE : 0) |
                     (flag_given(line, OPT_DRY_RUN) ? CKPT_STORE_DRY_RUN : 0);
    options->threads = (uint32_t)flag_number(line, OPT_THREADS);
    options->min_free_bytes = (uint64_t)flag_number(line, OPT_MIN_FREE);
    options->timeout_ms = flag_number(line, OPT_TIMEOUT);
    return DONE;
}

int open_store(ckpt_store **store, const struct invocation *invocation, const char *address,
               uint32_t flags)
{
    ckpt_store_options options;
    NEED(store_options(&options, invocation, flags | CKPT_STORE_MUST_EXIST));
    return check(ckpt_store_open(store, address, &options));
}

int open_or_create_store(struct invocation *invocation, const char *address)
{
    ckpt_store_options options;
    NEED(store_options(&options, invocation, 0));
    return check(ckpt_store_open(&invocation->store, address, &options));
}

int pin_checkpoint(struct invocation *invocation, const char *address, unsigned flags)
{
    ckpt_list *list = NULL;
    NEED(check(ckpt_store_resolve(&list, invocation->store, address, flags)));
    ckpt_list_free(invocation->list);
    invocation->list = list;
    invocation->info = ckpt_list_get(list, 0);
    snprintf(invocation->address, sizeof invocation->address, "%s@%s", invocation->info->run,
             invocation->info->id);
    return DONE;
}

int open_pinned(struct invocation *invocation, const char *attachment)
{
    if (!attachment)
        return check(
            ckpt_checkpoint_open(&invocation->checkpoint, invocation->store, invocation->address));
    return check(ckpt_checkpoint_open_attachment(&invocation->checkpoint, invocation->store,
                                                 invocation->address, attachment));
}

int refresh_checkpoint(struct invocation *invocation)
{
    unsigned flags = CKPT_LIST_REMOVED | (invocation->json ? CKPT_LIST_METADATA : 0);
    return pin_checkpoint(invocation, invocation->address, flags);
}

int report_change(struct invocation *invocation, const char *what_format, ...)
{
    if (invocation->json) {
        NEED(refresh_checkpoint(invocation));
        struct emitter emitter = {0};
        emit_open(&emitter, NULL, '{');
        emit_checkpoint(&emitter, invocation->info);
        emit_close(&emitter, '}');
        return DONE;
    }
    char what[2 * CKPT_MAX_LABEL_BYTES];
    va_list arguments;
    va_start(arguments, what_format);
    vsnprintf(what, sizeof what, what_format, arguments);
    va_end(arguments);
    const ckpt_info *info = invocation->info;
    say(stdout, "%s %s@%" PRId64 " (" SHORT_ID ")", what, info->run, info->step, info->id);
    return DONE;
}

const char *would_or_did(const struct invocation *invocation, const char *would, const char *did)
{
    return flag_given(invocation->line, OPT_DRY_RUN) ? would : did;
}

char *describe_nans(const ckpt_info *info, size_t most)
{
    size_t named = info->nan_tensor_count < most ? info->nan_tensor_count : most;
    char *names = joined(info->nan_tensors, named);
    if (info->nan_count <= (int64_t)named)
        return names;
    char *all = formatted("%s and %" PRId64 " more", names, info->nan_count - (int64_t)named);
    free(names);
    return all;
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

static void emit_time(struct emitter *emitter, const char *name, int64_t ms)
{
    char text[64];
    snprintf(text, sizeof text, "%s.%03dZ", show_time_as(ms, "%Y-%m-%dT%H:%M:%S").text,
             (int)(ms % 1000));
    emit_text(emitter, name, ms ? text : NULL);
}

void emit_checkpoint(struct emitter *emitter, const ckpt_info *info)
{
    emit_text(emitter, "run", info->run);
    emit_integer(emitter, "step", info->step);
    emit_text(emitter, "id", info->id);
    emit_text(emitter, "state", state_name(info->state));
    emit_integer(emitter, "generation", (int64_t)info->generation);
    emit_time(emitter, "created_at", info->created_ms);
    emit_time(emitter, "removed_at", info->removed_ms);
    emit_integer(emitter, "logical_bytes", (int64_t)info->logical_bytes);
    emit_integer(emitter, "new_bytes", (int64_t)info->new_bytes);
    emit_integer(emitter, "world_size", info->world_size);
    if (info->share_count > 0) {
        emit_integer(emitter, "share", info->share + 1);
        emit_integer(emitter, "shares", info->share_count);
    }
    emit_text(emitter, "parent", info->parent);
    emit_text(emitter, "base", info->base);
    emit_open(emitter, "metrics", '{');
    for (size_t i = 0; i < info->metric_count; i++)
        emit_real(emitter, info->metrics[i].name, info->metrics[i].value);
    emit_close(emitter, '}');
    emit_texts(emitter, "tags", info->tags, info->tag_count);
    emit_texts(emitter, "attachments", info->attachments, info->attachment_count);
    if (info->nan_count < 0)
        emit_text(emitter, "nan_count", NULL);
    else
        emit_integer(emitter, "nan_count", info->nan_count);
    emit_texts(emitter, "nan_tensors", info->nan_tensors, info->nan_tensor_count);
    emit_document(emitter, "metadata", info->metadata);
}

static void close_store(ckpt_store *store)
{
    char warning[1024];
    while (store && ckpt_store_next_warning(store, warning, sizeof warning))
        say(stderr, "chunkpoint: warning: %s", warning);
    ckpt_store_close(store);
}

void invocation_end(struct invocation *invocation)
{
    ckpt_op_close(invocation->op);
    ckpt_import_discard(invocation->import);
    ckpt_table_free(invocation->table);
    ckpt_list_free(invocation->list);
    ckpt_checkpoint_close(invocation->checkpoint);
    ckpt_checkpoint_close(invocation->other_checkpoint);
    close_store(invocation->other_store);
    close_store(invocation->store);
}

int await_findings(ckpt_progress *progress, struct invocation *invocation, const char *doing)
{
    int status = await_operation(progress, invocation->op, doing);
    const ckpt_table *findings = ckpt_op_report(invocation->op);
    /* A check that could not finish must not print the empty array of a clean store. */
    if (status != DONE && ckpt_table_rows(findings) == 0)
        return status;
    if (invocation->json)
        rows_print_json(findings);
    else
        rows_print_report(findings, NULL);
    return status;
}
