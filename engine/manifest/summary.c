/* Checking, copying and encoding summaries, metrics and tags. */
#include "engine/manifest/summary.h"

#include "base/text.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

int label_check(const char *label, const char *what)
{
    if (!label || !*label)
        return fail(CKPT_EINVAL, "%s needs a name", what);
    if (strlen(label) > CKPT_MAX_LABEL_BYTES)
        return fail(CKPT_ELIMIT,
                    "the name of %s, \"%.40s...\", is longer than the limit of %d bytes", what,
                    label, CKPT_MAX_LABEL_BYTES);
    if (!text_is_utf8(label) || text_has_control(label))
        return fail(CKPT_EINVAL, "the name of %s, \"%s\", must be UTF-8 without control characters",
                    what, label);
    return CKPT_OK;
}

int run_name_check(const char *name)
{
    TRY(label_check(name, "a run"));
    if (strchr(name, '@'))
        return fail(CKPT_EINVAL, "the run name \"%s\" may not hold '@', which starts a ref", name);
    return CKPT_OK;
}

int tag_check(const char *tag)
{
    TRY(label_check(tag, "a tag"));
    if (strpbrk(tag, ":@") || tag[strspn(tag, "0123456789")] == '\0' ||
        strcmp(tag, "latest") == 0 || strcmp(tag, "best") == 0)
        return fail(
            CKPT_EINVAL,
            "\"%s\" cannot be a tag: a tag is not a number, \"latest\" or \"best\", and has "
            "no ':' or '@'",
            tag);
    return CKPT_OK;
}

int metadata_check(const char *json)
{
    if (strlen(json) > CKPT_MAX_METADATA_BYTES)
        return fail(CKPT_ELIMIT,
                    "the metadata is larger than the limit of %d MiB: save it as a blob",
                    CKPT_MAX_METADATA_BYTES >> 20);
    /* Only the syntax matters, since the text is kept as it is: let integers be of any size. */
    json_error_t error;
    json_t *parsed =
        json_loads(json, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error);
    if (!parsed && json_error_code(&error) == json_error_stack_overflow)
        return fail(CKPT_ELIMIT, "the metadata is nested past the limit of %d levels",
                    JSON_PARSER_MAX_DEPTH);
    if (!parsed)
        return fail(CKPT_EINVAL, "the metadata is not JSON: %s (line %d, column %d)", error.text,
                    error.line, error.column);
    json_decref(parsed);
    return CKPT_OK;
}

static int compare_metrics(const void *a, const void *b)
{
    return strcmp(((const ckpt_metric *)a)->name, ((const ckpt_metric *)b)->name);
}

static int check_count(const void *given, size_t count, const char *what)
{
    if (count > CKPT_MAX_METRICS)
        return fail(CKPT_ELIMIT, "%zu %s are past the limit of %d", count, what, CKPT_MAX_METRICS);
    return count > 0 && !given ? fail(CKPT_EINVAL, "the %s are NULL", what) : CKPT_OK;
}

int metrics_copy(struct metric_set *out, const ckpt_metric *given, size_t count,
                 struct arena *arena)
{
    *out = (struct metric_set){0};
    TRY(check_count(given, count, "metrics"));
    for (size_t i = 0; i < count; i++)
        TRY(label_check(given[i].name, "a metric"));
    return metrics_merge(out, (struct metric_set){given, count}, arena);
}

int tags_copy(struct label_list *out, const char *const *given, size_t count, struct arena *arena)
{
    TRY(check_count(given, count, "tags"));
    *out = (struct label_list){.items = arena_alloc(arena, count, sizeof *out->items)};
    if (!out->items)
        return CKPT_ENOMEM;
    for (; out->count < count; out->count++) {
        TRY(tag_check(given[out->count]));
        out->items[out->count] = arena_strdup(arena, given[out->count]);
        if (!out->items[out->count])
            return CKPT_ENOMEM;
    }
    return CKPT_OK;
}

int metrics_merge(struct metric_set *into, struct metric_set more, struct arena *arena)
{
    if (more.count == 0)
        return CKPT_OK;
    ckpt_metric *merged = arena_alloc(arena, into->count + more.count, sizeof *merged);
    if (!merged)
        return CKPT_ENOMEM;
    size_t count = into->count;
    if (count > 0)
        memcpy(merged, into->items, count * sizeof *merged);
    for (size_t i = 0; i < more.count; i++) {
        size_t at = count;
        while (at > 0 && compare_metrics(&merged[at - 1], &more.items[i]) >= 0)
            at--;
        if (at == count || compare_metrics(&merged[at], &more.items[i]) != 0) {
            memmove(merged + at + 1, merged + at, (count++ - at) * sizeof *merged);
            merged[at].name = arena_strdup(arena, more.items[i].name);
            if (!merged[at].name)
                return CKPT_ENOMEM;
        }
        merged[at].value = more.items[i].value;
    }
    *into = (struct metric_set){merged, count};
    return CKPT_OK;
}

const ckpt_metric *metrics_find(struct metric_set metrics, const char *name)
{
    ckpt_metric key = {.name = name};
    return metrics.count ? bsearch(&key, metrics.items, metrics.count, sizeof key, compare_metrics)
                         : NULL;
}

bool metrics_have(struct metric_set all, const ckpt_metric *metric)
{
    const ckpt_metric *own = metrics_find(all, metric->name);
    return own && (own->value == metric->value || (isnan(own->value) && isnan(metric->value)));
}

bool metrics_include(struct metric_set all, struct metric_set some)
{
    for (size_t i = 0; i < some.count; i++)
        if (!metrics_have(all, &some.items[i]))
            return false;
    return true;
}

bool labels_contain(struct label_list labels, const char *label)
{
    for (size_t i = 0; i < labels.count; i++)
        if (strcmp(labels.items[i], label) == 0)
            return true;
    return false;
}

void metrics_encode(struct buffer *out, struct metric_set metrics)
{
    buffer_put_varint(out, metrics.count);
    for (size_t i = 0; i < metrics.count; i++) {
        buffer_put_text(out, metrics.items[i].name);
        buffer_put_double(out, metrics.items[i].value);
    }
}

struct metric_set metrics_decode(struct cursor *in, struct arena *arena)
{
    size_t count;
    ckpt_metric *items = cursor_array(in, &count, 9, arena, sizeof *items);
    for (size_t i = 0; i < count; i++) {
        items[i].name = cursor_text(in, arena);
        items[i].value = cursor_double(in);
        cursor_require(in, i == 0 || compare_metrics(&items[i - 1], &items[i]) < 0);
    }
    return (struct metric_set){items, count};
}

void labels_encode(struct buffer *out, struct label_list labels)
{
    buffer_put_varint(out, labels.count);
    for (size_t i = 0; i < labels.count; i++)
        buffer_put_text(out, labels.items[i]);
}

struct label_list labels_decode(struct cursor *in, struct arena *arena)
{
    struct label_list labels;
    labels.items = cursor_array(in, &labels.count, 1, arena, sizeof *labels.items);
    for (size_t i = 0; i < labels.count; i++)
        labels.items[i] = cursor_text(in, arena);
    return labels;
}

int summary_copy(struct summary *out, const struct summary *summary, struct arena *arena)
{
    *out = *summary;
    out->metrics = (struct metric_set){0};
    out->base_run = *summary->base_run ? arena_strdup(arena, summary->base_run) : "";
    out->attachment = *summary->attachment ? arena_strdup(arena, summary->attachment) : "";
    if (!out->base_run || !out->attachment)
        return CKPT_ENOMEM;
    out->nans = (struct nan_note){0};
    TRY(nan_note_merge(&out->nans, &summary->nans, arena));
    return metrics_merge(&out->metrics, summary->metrics, arena);
}

enum {
    HAS_PARENT = 1 << 0,
    HAS_BASE = 1 << 1,
    IS_BEST_ONLY = 1 << 2,
    HAS_LINEAGE = 1 << 3,
    HAS_FULLER = 1 << 4,
    HAS_REVISION = 1 << 5,
    CLAIMS = 1 << 6,
    HAS_CLAIM = 1 << 7,
    IS_LATE = 1 << 8,
    IS_SHARE = 1 << 9,
    HAS_REACH = 1 << 10,
    HAS_METADATA_OBJECT = 1 << 11,
    HAS_NAN_NOTE = 1 << 12,
    ALL_FLAGS = (1 << 13) - 1
};

void summary_encode(struct buffer *out, const struct summary *summary)
{
    unsigned flags =
        (uid_is_set(summary->parent) ? HAS_PARENT : 0) |
        (uid_is_set(summary->base) ? HAS_BASE : 0) | (summary->best_only ? IS_BEST_ONLY : 0) |
        (uid_is_set(summary->lineage) ? HAS_LINEAGE : 0) |
        (uid_is_set(summary->fuller) ? HAS_FULLER : 0) | (summary->revision ? HAS_REVISION : 0) |
        (summary->claims_at_commit ? CLAIMS : 0) | (uid_is_set(summary->claim) ? HAS_CLAIM : 0) |
        (summary->is_late ? IS_LATE : 0) | (summary_is_share(summary) ? IS_SHARE : 0) |
        (summary->reach ? HAS_REACH : 0) |
        (summary->has_metadata_object ? HAS_METADATA_OBJECT : 0) |
        (summary->nans.is_known ? HAS_NAN_NOTE : 0);
    buffer_put(out, &summary->id, sizeof summary->id);
    buffer_put_varint(out, flags);
    if (flags & HAS_PARENT)
        buffer_put(out, &summary->parent, sizeof summary->parent);
    if (flags & HAS_BASE) {
        buffer_put(out, &summary->base, sizeof summary->base);
        buffer_put_text(out, summary->base_run);
    }
    if (flags & HAS_LINEAGE)
        buffer_put(out, &summary->lineage, sizeof summary->lineage);
    if (flags & HAS_FULLER)
        buffer_put(out, &summary->fuller, sizeof summary->fuller);
    if (flags & HAS_REVISION)
        buffer_put_varint(out, summary->revision);
    if (flags & HAS_CLAIM)
        buffer_put(out, &summary->claim, sizeof summary->claim);
    if (flags & IS_SHARE) {
        buffer_put_varint(out, summary->share.index);
        buffer_put_varint(out, summary->share.count);
        buffer_put_varint(out, summary->share.part_count);
        buffer_put_varint(out, summary->share.balance);
    }
    if (flags & HAS_REACH)
        buffer_put_varint(out, summary->reach);
    if (flags & HAS_NAN_NOTE)
        nan_note_encode(out, &summary->nans);
    buffer_put_text(out, summary->attachment);
    buffer_put_varint(out, (uint64_t)summary->step);
    buffer_put_varint(out, summary->generation);
    buffer_put_varint(out, summary->world_size);
    buffer_put_varint(out, (uint64_t)summary->created_ms);
    buffer_put_varint(out, summary->logical_bytes);
    buffer_put_varint(out, summary->new_bytes);
    metrics_encode(out, summary->metrics);
}

static void decode_share(struct cursor *in, struct node_share *share)
{
    share->index = (uint32_t)cursor_varint(in, CKPT_MAX_RANKS);
    share->count = (uint32_t)cursor_varint(in, CKPT_MAX_RANKS);
    share->part_count = (uint32_t)cursor_varint(in, CKPT_MAX_RANKS);
    share->balance = cursor_varint(in, UINT64_MAX);
    cursor_require(in, share->index < share->count && share->count <= share->part_count);
}

void summary_decode(struct cursor *in, struct summary *summary, struct arena *arena)
{
    *summary = (struct summary){.base_run = ""};
    cursor_get(in, &summary->id, sizeof summary->id);
    uint64_t flags = cursor_varint(in, ALL_FLAGS);
    summary->best_only = flags & IS_BEST_ONLY;
    summary->claims_at_commit = flags & CLAIMS;
    summary->is_late = flags & IS_LATE;
    summary->has_metadata_object = flags & HAS_METADATA_OBJECT;
    if (flags & HAS_PARENT)
        cursor_get(in, &summary->parent, sizeof summary->parent);
    if (flags & HAS_BASE) {
        cursor_get(in, &summary->base, sizeof summary->base);
        summary->base_run = cursor_text(in, arena);
    }
    if (flags & HAS_LINEAGE)
        cursor_get(in, &summary->lineage, sizeof summary->lineage);
    if (flags & HAS_FULLER)
        cursor_get(in, &summary->fuller, sizeof summary->fuller);
    if (flags & HAS_REVISION)
        summary->revision = (uint32_t)cursor_varint(in, INT32_MAX);
    if (flags & HAS_CLAIM)
        cursor_get(in, &summary->claim, sizeof summary->claim);
    if (flags & IS_SHARE)
        decode_share(in, &summary->share);
    if (flags & HAS_REACH)
        summary->reach = cursor_varint(in, UINT64_MAX);
    if (flags & HAS_NAN_NOTE)
        summary->nans = nan_note_decode(in, arena);
    summary->attachment = cursor_text(in, arena);
    summary->step = (int64_t)cursor_varint(in, INT64_MAX);
    summary->generation = cursor_varint(in, INT64_MAX);
    summary->world_size = (uint32_t)cursor_varint(in, CKPT_MAX_RANKS);
    summary->created_ms = (int64_t)cursor_varint(in, INT64_MAX);
    summary->logical_bytes = cursor_varint(in, INT64_MAX);
    summary->new_bytes = cursor_varint(in, INT64_MAX);
    summary->metrics = metrics_decode(in, arena);
}

void description_encode(struct buffer *out, const struct description *description)
{
    buffer_put_text(out, description->run);
    summary_encode(out, &description->summary);
    labels_encode(out, description->tags);
    buffer_put_text(out, description->metadata);
}

void description_decode(struct cursor *in, struct description *description, struct arena *arena)
{
    description->run = cursor_text(in, arena);
    summary_decode(in, &description->summary, arena);
    description->tags = labels_decode(in, arena);
    description->metadata = cursor_text(in, arena);
}
