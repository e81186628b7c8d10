/* Reads "log_history" one entry at a time, since a long run's has very many. */
#include "engine/formats/trainer_state.h"

#include "engine/formats/json.h"

#include <math.h>
#include <string.h>

enum {
    DEEPEST = 64
};

struct parser {
    struct metric_list *metrics;
    struct arena *arena;
    int64_t step;
    json_t *entry; /* its numbers so far */
    json_t *found;
};

/* Python writes these, which are not JSON, for a loss or a gradient that has overflowed. */
static const struct special {
    const char *word;
    double value;
} specials[] = {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}};

static const struct special *take_special(struct json_reader *reader)
{
    json_peek(reader);
    for (size_t i = 0; i < COUNT_OF(specials); i++) {
        size_t size = strlen(specials[i].word);
        if (reader->size - reader->at >= size &&
            memcmp(reader->text + reader->at, specials[i].word, size) == 0) {
            reader->at += size;
            return &specials[i];
        }
    }
    return NULL;
}

static bool at_number(struct json_reader *reader)
{
    char next = json_peek(reader);
    return next == '-' || (next >= '0' && next <= '9');
}

/* Jansson would refuse a whole number past 2^63, which a count of operations may be. */
static int read_number(json_t **value, struct json_reader *reader)
{
    json_error_t error;
    size_t flags = JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL;
    *value = json_loadb(reader->text + reader->at, reader->size - reader->at, flags, &error);
    reader->at += (size_t)error.position;
    return *value ? CKPT_OK
                  : fail(CKPT_EINVAL, "malformed JSON at byte %zu: %s", reader->at, error.text);
}

/* Jansson cannot be given a container, which may hold a special. */
static int skip_value(void *depth, struct json_reader *reader, const char *key)
{
    (void)key;
    unsigned deeper = depth ? *(unsigned *)depth + 1 : 1;
    if (deeper > DEEPEST)
        return fail(CKPT_ELIMIT, "its nesting is past the limit of %d", DEEPEST);
    if (json_peek(reader) == '{')
        return json_read_members(reader, skip_value, &deeper);
    if (json_peek(reader) == '[')
        return json_read_items(reader, skip_value, &deeper);
    json_t *value = NULL;
    if (!take_special(reader))
        TRY(at_number(reader) ? read_number(&value, reader) : json_read_value(&value, reader));
    json_decref(value);
    return CKPT_OK;
}

/* A callback may log "2.5". Any other text gives NULL. */
static int read_quoted_number(json_t **value, struct json_reader *reader)
{
    json_t *text;
    TRY(json_read_value(&text, reader));
    struct json_reader inner = {.text = json_string_value(text), .size = json_string_length(text)};
    if (at_number(&inner))
        *value =
            json_loadb(inner.text, inner.size, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL);
    json_decref(text);
    return CKPT_OK;
}

/* A special is noted as its word, and nothing else as text. */
static int read_logged(void *arg, struct json_reader *reader, const char *name)
{
    struct parser *parser = arg;
    const struct special *special = take_special(reader);
    json_t *value = NULL;
    if (special)
        value = json_string(special->word);
    else if (at_number(reader))
        TRY(read_number(&value, reader));
    else
        TRY(json_peek(reader) == '"' ? read_quoted_number(&value, reader)
                                     : skip_value(NULL, reader, NULL));
    if (!value && !special)
        return CKPT_OK;
    return json_object_set_new(parser->entry, name, value) == 0
               ? CKPT_OK
               : fail(CKPT_ENOMEM, "out of memory");
}

static int read_entry(void *arg, struct json_reader *reader, const char *key)
{
    (void)key;
    struct parser *parser = arg;
    json_object_clear(parser->entry);
    TRY(json_read_members(reader, read_logged, parser));
    const json_t *step = json_object_get(parser->entry, "step");
    if (!json_is_number(step) || json_number_value(step) != (double)parser->step)
        return CKPT_OK;
    json_object_del(parser->entry, "step");
    return json_object_update(parser->found, parser->entry) == 0
               ? CKPT_OK
               : fail(CKPT_ENOMEM, "out of memory");
}

static int read_member(void *arg, struct json_reader *reader, const char *key)
{
    bool is_history = strcmp(key, "log_history") == 0 && json_peek(reader) == '[';
    return is_history ? json_read_items(reader, read_entry, arg) : skip_value(NULL, reader, NULL);
}

static int collect(struct parser *parser, struct json_reader *reader)
{
    TRY(json_read_members(reader, read_member, parser));
    TRY(json_read_end(reader));
    const char *name;
    json_t *value;
    json_object_foreach (parser->found, name, value) {
        ckpt_metric metric = {arena_strdup(parser->arena, name), json_number_value(value)};
        for (size_t i = 0; i < COUNT_OF(specials) && json_is_string(value); i++)
            if (strcmp(json_string_value(value), specials[i].word) == 0)
                metric.value = specials[i].value;
        TRY(metric.name ? VEC_PUSH(parser->metrics, metric) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

int trainer_state_metrics(struct metric_list *metrics, struct arena *arena, const char *json,
                          size_t size, int64_t step)
{
    struct parser parser = {metrics, arena, step, json_object(), json_object()};
    struct json_reader reader = {.text = json, .size = size, .at = json_mark_size(json, size)};
    int rc = parser.entry && parser.found ? collect(&parser, &reader)
                                          : fail(CKPT_ENOMEM, "out of memory");
    json_decref(parser.entry);
    json_decref(parser.found);
    return rc;
}
