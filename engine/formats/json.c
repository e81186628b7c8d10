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

char json_peek(struct json_reader *reader)
{
    for (; reader->at < reader->size; reader->at++) {
        char next = reader->text[reader->at];
        if (next != ' ' && next != '\t' && next != '\r' && next != '\n')
            return next;
    }
    return 0;
}

static bool take(struct json_reader *reader, char wanted)
{
    bool found = json_peek(reader) == wanted;
    reader->at += found;
    return found;
}

static int expected(const struct json_reader *reader, const char *what)
{
    const char *found = reader->text + reader->at;
    char instead[32] = "but the text ends";
    if (reader->at < reader->size && *found >= '!' && *found <= '~')
        snprintf(instead, sizeof instead, "not '%c'", *found);
    else if (reader->at < reader->size)
        snprintf(instead, sizeof instead, "in UTF-8 text");
    return fail(CKPT_EINVAL, "malformed JSON at byte %zu: %s expected, %s", reader->at, what,
                instead);
}

int json_read_value(json_t **value, struct json_reader *reader)
{
    bool string = json_peek(reader) == '"';
    size_t left = reader->size - reader->at;
    size_t window = string ? left : min_u64(left, MAX_VALUE_BYTES);
    size_t flags =
        JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL;
    json_error_t error;
    *value = json_loadb(reader->text + reader->at, window, flags, &error);
    size_t used = (size_t)error.position;
    if (*value) {
        reader->at += used;
        return CKPT_OK;
    }
    if (json_error_code(&error) == json_error_out_of_memory)
        return fail(CKPT_ENOMEM, "out of memory");
    if (json_error_code(&error) == json_error_stack_overflow)
        return fail(CKPT_ELIMIT, "the JSON value at byte %zu is nested past the limit of %d levels",
                    reader->at, JSON_PARSER_MAX_DEPTH);
    if (window < left && used >= window)
        return fail(CKPT_ELIMIT, "the JSON value at byte %zu is past the limit of 1 MiB",
                    reader->at);
    return fail(CKPT_EINVAL, "malformed JSON at byte %zu: %s", reader->at + used, error.text);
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

static int read_member(struct json_reader *reader, struct map *seen, json_member_fn member,
                       void *arg)
{
    if (json_peek(reader) != '"')
        return expected(reader, "a key");
    json_t *key;
    TRY(json_read_value(&key, reader));
    int rc = check_key(key, seen);
    if (rc == CKPT_OK)
        rc = take(reader, ':') ? member(arg, reader, json_string_value(key))
                               : expected(reader, "':'");
    json_decref(key);
    return rc;
}

int json_read_members(struct json_reader *reader, json_member_fn member, void *arg)
{
    if (!take(reader, '{'))
        return expected(reader, "an object");
    if (take(reader, '}'))
        return CKPT_OK;
    struct map seen = {0};
    int rc;
    do
        rc = read_member(reader, &seen, member, arg);
    while (rc == CKPT_OK && take(reader, ','));
    map_free(&seen);
    TRY(rc);
    return take(reader, '}') ? CKPT_OK : expected(reader, "',' or '}'");
}

int json_read_items(struct json_reader *reader, json_member_fn item, void *arg)
{
    if (!take(reader, '['))
        return expected(reader, "an array");
    if (take(reader, ']'))
        return CKPT_OK;
    do
        TRY(item(arg, reader, NULL));
    while (take(reader, ','));
    return take(reader, ']') ? CKPT_OK : expected(reader, "',' or ']'");
}

int json_read_end(struct json_reader *reader)
{
    json_peek(reader);
    return reader->at == reader->size ? CKPT_OK : expected(reader, "the end");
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
