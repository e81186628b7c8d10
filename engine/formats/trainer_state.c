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
    struct arena *memory;
    int64_t step;
    json_t *entry; /* its numbers so far */
    json_t *found;
};

/* Python writes these, which are not JSON, for a loss or a gradient that has overflowed. */
static const struct special {
    const char *word;
    double value;
} specials[] = {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}};

static const struct special *take_special(struct json_reader *in)
{
    json_peek(in);
    for (size_t i = 0; i < COUNT_OF(specials); i++) {
        size_t size = strlen(specials[i].word);
        if (in->size - in->at >= size && memcmp(in->text + in->at, specials[i].word, size) == 0) {
            in->at += size;
            return &specials[i];
        }
    }
    return NULL;
}

static bool at_number(struct json_reader *in)
{
    char next = json_peek(in);
    return next == '-' || (next >= '0' && next <= '9');
}

/* Jansson would refuse a whole number past 2^63, which a count of operations may be. */
static int read_number(json_t **value, struct json_reader *in)
{
    json_error_t error;
    size_t flags = JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL;
    *value = json_loadb(in->text + in->at, in->size - in->at, flags, &error);
    in->at += (size_t)error.position;
    return *value ? CKPT_OK
                  : fail(CKPT_EINVAL, "malformed JSON at byte %zu: %s", in->at, error.text);
}

/* Jansson cannot be given a container, which may hold a special. */
static int skip_value(void *depth, struct json_reader *in, const char *key)
{
    (void)key;
    unsigned deeper = depth ? *(unsigned *)depth + 1 : 1;
    if (deeper > DEEPEST)
        return fail(CKPT_ELIMIT, "its nesting is past the limit of %d", DEEPEST);
    if (json_peek(in) == '{')
        return json_read_members(in, skip_value, &deeper);
    if (json_peek(in) == '[')
        return json_read_items(in, skip_value, &deeper);
    json_t *value = NULL;
    if (!take_special(in))
        TRY(at_number(in) ? read_number(&value, in) : json_read_value(&value, in));
    json_decref(value);
    return CKPT_OK;
}

/* A callback may log "2.5". Any other text gives NULL. */
static int read_quoted_number(json_t **value, struct json_reader *in)
{
    json_t *text;
    TRY(json_read_value(&text, in));
    struct json_reader inner = {.text = json_string_value(text), .size = json_string_length(text)};
    if (at_number(&inner))
        *value =
            json_loadb(inner.text, inner.size, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL);
    json_decref(text);
    return CKPT_OK;
}

/* A special is noted as its word, and nothing else as text. */
static int read_logged(void *arg, struct json_reader *in, const char *name)
{
    struct parser *state = arg;
    const struct special *special = take_special(in);
    json_t *value = NULL;
    if (special)
        value = json_string(special->word);
    else if (at_number(in))
        TRY(read_number(&value, in));
    else
        TRY(json_peek(in) == '"' ? read_quoted_number(&value, in) : skip_value(NULL, in, NULL));
    if (!value && !special)
        return CKPT_OK;
    return json_object_set_new(state->entry, name, value) == 0 ? CKPT_OK
                                                               : fail(CKPT_ENOMEM, "out of memory");
}

static int read_entry(void *arg, struct json_reader *in, const char *key)
{
    (void)key;
    struct parser *state = arg;
    json_object_clear(state->entry);
    TRY(json_read_members(in, read_logged, state));
    const json_t *step = json_object_get(state->entry, "step");
    if (!json_is_number(step) || json_number_value(step) != (double)state->step)
        return CKPT_OK;
    json_object_del(state->entry, "step");
    return json_object_update(state->found, state->entry) == 0 ? CKPT_OK
                                                               : fail(CKPT_ENOMEM, "out of memory");
}

static int read_member(void *arg, struct json_reader *in, const char *key)
{
    bool is_history = strcmp(key, "log_history") == 0 && json_peek(in) == '[';
    return is_history ? json_read_items(in, read_entry, arg) : skip_value(NULL, in, NULL);
}

static int collect(struct parser *state, struct json_reader *in)
{
    TRY(json_read_members(in, read_member, state));
    TRY(json_read_end(in));
    const char *name;
    json_t *value;
    json_object_foreach (state->found, name, value) {
        ckpt_metric metric = {arena_strdup(state->memory, name), json_number_value(value)};
        for (size_t i = 0; i < COUNT_OF(specials) && json_is_string(value); i++)
            if (strcmp(json_string_value(value), specials[i].word) == 0)
                metric.value = specials[i].value;
        TRY(metric.name ? VEC_PUSH(state->metrics, metric) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

int trainer_state_metrics(struct metric_list *metrics, struct arena *memory, const char *json,
                          size_t size, int64_t step)
{
    struct parser state = {metrics, memory, step, json_object(), json_object()};
    struct json_reader in = {.text = json, .size = size, .at = json_mark_size(json, size)};
    int rc = state.entry && state.found ? collect(&state, &in) : fail(CKPT_ENOMEM, "out of memory");
    json_decref(state.entry);
    json_decref(state.found);
    return rc;
}
