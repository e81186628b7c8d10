/* Walking the members of a JSON object, with Jansson decoding each key and value. */
#include "engine/formats/json.h"

#include "base/map.h"

#include <stdio.h>
#include <string.h>

#define MAX_VALUE_BYTES MIB

size_t json_mark_size(const char *text, size_t size)
{
    return size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

char json_peek(struct json_reader *in)
{
    for (; in->at < in->size; in->at++) {
        char next = in->text[in->at];
        if (next != ' ' && next != '\t' && next != '\r' && next != '\n')
            return next;
    }
    return 0;
}

static bool take(struct json_reader *in, char wanted)
{
    bool found = json_peek(in) == wanted;
    in->at += found;
    return found;
}

static int expected(const struct json_reader *in, const char *what)
{
    const char *found = in->text + in->at;
    char instead[32] = "but the text ends";
    if (in->at < in->size && *found >= '!' && *found <= '~')
        snprintf(instead, sizeof instead, "not '%c'", *found);
    else if (in->at < in->size)
        snprintf(instead, sizeof instead, "in UTF-8 text");
    return fail(CKPT_EINVAL, "malformed JSON at byte %zu: %s expected, %s", in->at, what, instead);
}

int json_read_value(json_t **value, struct json_reader *in)
{
    bool string = json_peek(in) == '"';
    size_t left = in->size - in->at;
    size_t window = string ? left : min_u64(left, MAX_VALUE_BYTES);
    size_t flags =
        JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL;
    json_error_t error;
    *value = json_loadb(in->text + in->at, window, flags, &error);
    size_t used = (size_t)error.position;
    if (*value) {
        in->at += used;
        return CKPT_OK;
    }
    if (json_error_code(&error) == json_error_out_of_memory)
        return fail(CKPT_ENOMEM, "out of memory");
    if (json_error_code(&error) == json_error_stack_overflow)
        return fail(CKPT_ELIMIT, "the JSON value at byte %zu is nested past the limit of %d levels",
                    in->at, JSON_PARSER_MAX_DEPTH);
    if (window < left && used >= window)
        return fail(CKPT_ELIMIT, "the JSON value at byte %zu is past the limit of 1 MiB", in->at);
    return fail(CKPT_EINVAL, "malformed JSON at byte %zu: %s", in->at + used, error.text);
}

static int check_key(const json_t *key, struct map *seen)
{
    const char *text = json_string_value(key);
    size_t size = json_string_length(key);
    if (strlen(text) != size)
        return fail(CKPT_EINVAL, "the key that starts '%.200s' holds a NUL character", text);
    if (map_get(seen, text, size))
        return fail(CKPT_EINVAL, "duplicate key '%.200s'", text);
    return map_mark(seen, text, size);
}

static int read_member(struct json_reader *in, struct map *seen, json_member_fn member, void *arg)
{
    if (json_peek(in) != '"')
        return expected(in, "a key");
    json_t *key;
    TRY(json_read_value(&key, in));
    int rc = check_key(key, seen);
    if (rc == CKPT_OK)
        rc = take(in, ':') ? member(arg, in, json_string_value(key)) : expected(in, "':'");
    json_decref(key);
    return rc;
}

int json_read_members(struct json_reader *in, json_member_fn member, void *arg)
{
    if (!take(in, '{'))
        return expected(in, "an object");
    if (take(in, '}'))
        return CKPT_OK;
    struct map seen = {0};
    int rc;
    do
        rc = read_member(in, &seen, member, arg);
    while (rc == CKPT_OK && take(in, ','));
    map_free(&seen);
    TRY(rc);
    return take(in, '}') ? CKPT_OK : expected(in, "',' or '}'");
}

int json_read_items(struct json_reader *in, json_member_fn item, void *arg)
{
    if (!take(in, '['))
        return expected(in, "an array");
    if (take(in, ']'))
        return CKPT_OK;
    do
        TRY(item(arg, in, NULL));
    while (take(in, ','));
    return take(in, ']') ? CKPT_OK : expected(in, "',' or ']'");
}

int json_read_end(struct json_reader *in)
{
    json_peek(in);
    return in->at == in->size ? CKPT_OK : expected(in, "the end");
}

static int append(const char *bytes, size_t size, void *out)
{
    buffer_put(out, bytes, size);
    return 0;
}

void json_put_quoted(struct buffer *out, const char *text)
{
    json_t *string = json_string(text);
    if (!string || json_dump_callback(string, append, out, JSON_ENCODE_ANY) != 0)
        out->failed = true;
    json_decref(string);
}
