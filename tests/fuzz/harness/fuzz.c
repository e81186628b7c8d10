#include "tests/fuzz/harness/fuzz.h"

#include "tests/fuzz/harness/objects.h"

#include <stdio.h>
#include <stdlib.h>

#define TARGET(name) &fuzz_##name,
static const struct fuzz_target *const targets[] = {FUZZ_TARGETS};

/* No target sees the user's files or keys, or looks for others. */
static void replace_environment(void)
{
    static const char *const variables[][2] = {
        {"AWS_ACCESS_KEY_ID", "id"},
        {"AWS_SECRET_ACCESS_KEY", "secret-of-the-test"},
        {"AWS_EC2_METADATA_DISABLED", "true"},
        {"AWS_ENDPOINT_URL", "http://127.0.0.1"},
        {"HF_ENDPOINT", "http://127.0.0.1"},
        {"HF_TOKEN", "token-of-the-test"},
        {"HOME", "/dev/null"},
    };
    clearenv();
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        require(setenv(variables[i][0], variables[i][1], 1) == 0);
}

const struct fuzz_target *fuzz_start(const char *name)
{
    replace_environment();
    objects_register();
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        if (strcmp(targets[i]->name, name) == 0)
            return targets[i];
    return NULL;
}

void fuzz_fail(const char *claim, const char *file, int line)
{
    fprintf(stderr, "%s:%d: false: %s\nthe last error: %s\n", file, line, claim,
            ckpt_error_message());
    abort();
}

ckpt_bytes fuzz_field(ckpt_bytes *rest)
{
    const char *start = rest->data ? rest->data : "";
    const char *end = memmem(start, rest->size, FIELD_BREAK, strlen(FIELD_BREAK));
    ckpt_bytes field = {start, end ? (size_t)(end - start) : rest->size};
    size_t used = field.size + strlen(FIELD_BREAK);
    *rest = end ? (ckpt_bytes){start + used, rest->size - used} : (ckpt_bytes){0};
    return field;
}

uint8_t fuzz_byte(ckpt_bytes *rest)
{
    if (rest->size == 0)
        return 0;
    const uint8_t *first = rest->data;
    *rest = (ckpt_bytes){first + 1, rest->size - 1};
    return *first;
}

void *fuzz_copy(ckpt_bytes bytes)
{
    void *copy = mem_alloc(bytes.size, 1);
    require(copy);
    return bytes.size ? memcpy(copy, bytes.data, bytes.size) : copy;
}

char *fuzz_text(ckpt_bytes bytes)
{
    size_t size = bytes.size ? strnlen(bytes.data, bytes.size) : 0;
    char *text = mem_alloc(size + 1, 1);
    require(text);
    return size ? memcpy(text, bytes.data, size) : text;
}

void fuzz_seal(struct buffer *out, enum object_kind kind, ckpt_bytes body)
{
    envelope_begin(out, kind);
    buffer_put(out, body.data, body.size);
    require_ok(envelope_seal(out));
}

ckpt_bytes fuzz_body(const struct buffer *object)
{
    struct cursor body;
    require_ok(envelope_open(&body, object, object->data[4]));
    return (ckpt_bytes){body.at, body.left};
}

unsigned fuzz_version(enum object_kind kind, uint8_t choice)
{
    return 1 + choice % 16 % envelope_version(kind);
}

void fuzz_seal_versioned(struct buffer *out, enum object_kind kind, ckpt_bytes input)
{
    uint8_t choice = fuzz_byte(&input);
    envelope_begin_as(out, kind, fuzz_version(kind, choice), choice / 16);
    buffer_put(out, input.data, input.size);
    require_ok(envelope_seal(out));
}

void seed_put_versioned(struct buffer *seed, const struct buffer *object)
{
    struct cursor body;
    require_ok(envelope_open(&body, object, object->data[4]));
    buffer_put(seed, &(uint8_t){(uint8_t)(body.version - 1 + 16 * envelope_flags(object))}, 1);
    buffer_put(seed, body.at, body.left);
}

bool fuzz_same(const struct buffer *a, const struct buffer *b)
{
    return a->size == b->size && (a->size == 0 || memcmp(a->data, b->data, a->size) == 0);
}

struct buffer *seeds_add(struct buffer_list *seeds)
{
    require_ok(VEC_PUSH(seeds, (struct buffer){0}));
    return &seeds->items[seeds->count - 1];
}

void seeds_add_text(struct buffer_list *seeds, const char *text)
{
    buffer_printf(seeds_add(seeds), "%s", text);
}

void seed_put(struct buffer *seed, ckpt_bytes bytes)
{
    buffer_put(seed, bytes.data, bytes.size);
}

void seed_break(struct buffer *seed)
{
    buffer_printf(seed, FIELD_BREAK);
}

void buffers_free(struct buffer_list *list)
{
    VEC_EACH (each, list)
        buffer_free(each);
    VEC_FREE(list);
}
