/* Flattens metadata into paths and texts, and compares those within runs and between them. */
#include "tools/cli/report/settings.h"

#include "tools/cli/failure.h"
#include "tools/cli/text.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

/* ---- One checkpoint's metadata ---- */

/* Puts quotes around the integers that a double would round, such as seeds. */
static char *with_long_integers_quoted(const char *text)
{
    char *quoted = NULL;
    size_t size = 0;
    FILE *out = present(open_memstream(&quoted, &size));
    for (bool in_string = false; *text;) {
        size_t step = strcspn(text, in_string ? "\"\\" : "\"-0123456789");
        bool is_long = false;
        if (*text == '"') {
            in_string = !in_string;
            step = 1;
        } else if (step == 0 && in_string) {
            step = strnlen(text, 2);
        } else if (step == 0) {
            step = strspn(text, "-+.eE0123456789");
            is_long = step > DBL_DIG && strspn(text, "-0123456789") == step;
        }
        fprintf(out, is_long ? "\"%.*s\"" : "%.*s", (int)step, text);
        text += step;
    }
    fclose(out);
    return present(quoted);
}

/* Equal numbers get equal texts, however they were written. */
static void put_scalar(FILE *out, const json_t *value)
{
    if (json_is_real(value)) {
        struct short_text number = show_real(json_real_value(value));
        size_t size = strlen(number.text);
        bool is_whole = strcmp(number.text + size - 2, ".0") == 0;
        fwrite(number.text, 1, is_whole ? size - 2 : size, out);
    } else if (json_string_length(value) > 0) {
        const char *text = json_string_value(value);
        for (size_t at = 0; at <= json_string_length(value); at += strlen(text + at) + 1)
            fprintf(out, "%s%s", at ? "\\x00" : "", text + at);
    } else {
        json_dumpf(value, out, JSON_ENCODE_ANY);
    }
}

static json_t *leaf_text(const json_t *value)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = present(open_memstream(&text, &size));
    for (size_t i = 0; i < json_array_size(value); i++) {
        fputs(i ? ", " : "[", out);
        put_scalar(out, json_array_get(value, i));
    }
    if (json_array_size(value) > 0)
        putc(']', out);
    else
        put_scalar(out, value);
    fclose(out);
    json_t *leaf = present(json_string_nocheck(text));
    free(text);
    return leaf;
}

/* A list of plain values, such as Adam's betas, is one setting. */
static bool is_leaf(const json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_is_object(json_array_get(value, i)) || json_is_array(json_array_get(value, i)))
            return false;
    return !json_is_object(value);
}

static void flatten(json_t *flat, const char *path, json_t *value)
{
    if (is_leaf(value)) {
        json_object_set_new_nocheck(flat, *path ? path : "metadata", leaf_text(value));
        return;
    }
    const char *key, *dot = *path ? "." : "";
    json_t *member;
    json_object_foreach (value, key, member) {
        char *longer = formatted("%s%s%s", path, dot, key);
        flatten(flat, longer, member);
        free(longer);
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        char *longer = formatted("%s%s%zu", path, dot, i);
        flatten(flat, longer, json_array_get(value, i));
        free(longer);
    }
}

/* Text that does not parse is one value. */
static json_t *read_flat(const char *metadata)
{
    char *quoted = with_long_integers_quoted(metadata);
    json_t *parsed =
        json_loads(quoted, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
    json_t *document = parsed ? parsed : present(json_string_nocheck(metadata));
    json_t *flat = present(json_object());
    flatten(flat, "", document);
    json_decref(document);
    free(quoted);
    return flat;
}

/* ---- Within a run ---- */

/* Returns the run's values, and fills `changed` with whether each path changed in the course of a
 * job. A path that no job saved twice is not in it. */
static json_t *read_run(json_t *changed, const struct run_report *run)
{
    json_t *values = present(json_object()), *job = present(json_object()), *flat = NULL;
    const ckpt_info *previous = NULL;
    for (const struct point *point = run->points; point < run->points + run->point_count; point++) {
        const ckpt_info *info = point->info;
        if (!info->metadata)
            continue;
        if (!previous || strcmp(previous->metadata, info->metadata) != 0) {
            json_decref(flat);
            flat = read_flat(info->metadata);
        }
        if (previous && previous->generation != info->generation)
            json_object_clear(job);
        const char *path;
        json_t *value;
        json_object_foreach (flat, path, value) {
            const json_t *before = json_object_get(job, path);
            if (before && !json_is_true(json_object_get(changed, path)))
                json_object_set_new_nocheck(changed, path,
                                            json_boolean(!json_equal(before, value)));
        }
        json_object_update(job, flat);
        if (point <= run_shown_point(run))
            json_object_update(values, flat);
        else
            json_object_update_missing(values, flat);
        previous = info;
    }
    json_decref(flat);
    json_decref(job);
    return values;
}

/* ---- Between runs ---- */

enum relevance { /* in the order of the columns */
    VARIED,
    LABEL,  /* a text of its own in every run, such as a folder */
    ABSENT, /* the same in the runs that have it */
    PROGRESS,
    SAME
};

struct tally {
    const char *path;
    size_t run_count;
    enum relevance relevance;
};

static bool is_number(const char *text)
{
    char *end = NULL;
    (void)strtod(text, &end);
    return !*end;
}

static struct tally tally_path(const char *path, const json_t *values, const json_t *changes)
{
    struct tally tally = {.path = path, .relevance = VARIED};
    json_t *distinct = present(json_object());
    size_t moving = 0, steady = 0, numbers = 0;
    for (size_t place = 0; place < json_array_size(values); place++) {
        const json_t *value = json_object_get(json_array_get(values, place), path);
        if (!value)
            continue;
        const char *text = json_string_value(value);
        json_object_set_new_nocheck(distinct, text, json_null());
        const json_t *changed = json_object_get(json_array_get(changes, place), path);
        moving += json_is_true(changed);
        steady += json_is_false(changed);
        numbers += is_number(text);
        tally.run_count++;
    }
    if (moving > steady)
        tally.relevance = PROGRESS;
    else if (json_object_size(distinct) == 1)
        tally.relevance = tally.run_count < json_array_size(values) ? ABSENT : SAME;
    else if (json_object_size(distinct) == tally.run_count && numbers == 0)
        tally.relevance = LABEL;
    json_decref(distinct);
    return tally;
}

static int by_relevance(const void *a, const void *b)
{
    const struct tally *x = a, *y = b;
    if (x->relevance != y->relevance)
        return x->relevance < y->relevance ? -1 : 1;
    if (x->run_count != y->run_count)
        return x->run_count > y->run_count ? -1 : 1;
    return strcmp(x->path, y->path);
}

void settings_collect(struct settings *settings, const struct store_report *report)
{
    *settings = (struct settings){.values = present(json_array()), .paths = present(json_object())};
    json_t *changes = present(json_array());
    for (size_t place = 0; place < report->run_count; place++) {
        json_t *changed = present(json_object()), *values = read_run(changed, &report->runs[place]);
        json_object_update(settings->paths, values);
        json_array_append_new(settings->values, values);
        json_array_append_new(changes, changed);
    }
    size_t count = 0;
    struct tally *tallies = allocate(json_object_size(settings->paths), sizeof *tallies);
    for (void *at = json_object_iter(settings->paths); at;
         at = json_object_iter_next(settings->paths, at))
        tallies[count++] = tally_path(json_object_iter_key(at), settings->values, changes);
    qsort(tallies, count, sizeof *tallies, by_relevance);
    settings->names = allocate(count, sizeof *settings->names);
    for (size_t i = 0; i < count; i++) {
        settings->names[i] = tallies[i].path;
        settings->count += tallies[i].relevance < PROGRESS;
        settings->progress_count += tallies[i].relevance == PROGRESS;
    }
    settings->progress = settings->names + settings->count;
    free(tallies);
    json_decref(changes);
}

const char *settings_value(const struct settings *settings, size_t place, const char *name)
{
    return json_string_value(json_object_get(json_array_get(settings->values, place), name));
}

void settings_free(struct settings *settings)
{
    free(settings->names);
    json_decref(settings->values);
    json_decref(settings->paths);
}
