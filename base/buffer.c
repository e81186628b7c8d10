#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "tensors are stored as they lie in memory");

uint8_t *buffer_extend(struct buffer *out, size_t size)
{
    size_t needed = out->size + min_u64(size, PTRDIFF_MAX) + 1; /* cannot wrap around */
    if (out->failed || vec_grow(&out->data, &out->capacity, needed, 1) != CKPT_OK) {
        out->failed = true;
        return NULL;
    }
    out->size += size;
    out->data[out->size] = 0;
    return out->data + out->size - size;
}

void buffer_put(struct buffer *out, const void *bytes, size_t size)
{
    uint8_t *room = buffer_extend(out, size);
    if (room && size)
        memcpy(room, bytes, size);
}

void buffer_put_u32(struct buffer *out, uint32_t value)
{
    buffer_put(out, &value, sizeof value);
}

void buffer_put_varint(struct buffer *out, uint64_t value)
{
    uint8_t bytes[10];
    size_t size = 0;
    for (; value >= 0x80; value >>= 7)
        bytes[size++] = (uint8_t)(value | 0x80);
    bytes[size++] = (uint8_t)value;
    buffer_put(out, bytes, size);
}

void buffer_put_double(struct buffer *out, double value)
{
    buffer_put(out, &value, sizeof value);
}

void buffer_put_text(struct buffer *out, const char *text)
{
    size_t size = text ? strlen(text) : 0;
    buffer_put_varint(out, size);
    buffer_put(out, text, size);
}

void buffer_printf(struct buffer *out, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *room = (char *)buffer_extend(out, size);
    if (!room)
        return;
    va_start(args, format);
    vsnprintf(room, size + 1, format, args);
    va_end(args);
}

const char *buffer_text(const struct buffer *out)
{
    return out->size ? (const char *)out->data : "";
}

int buffer_status(const struct buffer *out)
{
    return out->failed ? fail(CKPT_ENOMEM, "out of memory") : CKPT_OK;
}

void buffer_free(struct buffer *out)
{
    mem_free(out->data);
    *out = (struct buffer){0};
}

bool cursor_require(struct cursor *in, bool valid)
{
    if (!valid && in->status == CKPT_OK)
        in->status = CKPT_ECORRUPT;
    return in->status == CKPT_OK;
}

const uint8_t *cursor_skip(struct cursor *in, size_t size)
{
    if (!cursor_require(in, size <= in->left) || !in->at)
        return NULL;
    in->at += size;
    in->left -= size;
    return in->at - size;
}

void cursor_get(struct cursor *in, void *bytes, size_t size)
{
    const uint8_t *from = cursor_skip(in, size);
    if (from)
        memcpy(bytes, from, size);
    else
        memset(bytes, 0, size);
}

uint32_t cursor_u32(struct cursor *in)
{
    uint32_t value;
    cursor_get(in, &value, sizeof value);
    return value;
}

uint64_t cursor_varint(struct cursor *in, uint64_t largest)
{
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        const uint8_t *byte = cursor_skip(in, 1);
        if (!byte || (shift == 63 && *byte > 1))
            break;
        value |= (uint64_t)(*byte & 0x7f) << shift;
        if (*byte < 0x80)
            return cursor_require(in, value <= largest) ? value : 0;
    }
    cursor_require(in, false);
    return 0;
}

double cursor_double(struct cursor *in)
{
    double value;
    cursor_get(in, &value, sizeof value);
    return value;
}

const char *cursor_text(struct cursor *in, struct arena *arena)
{
    size_t size = cursor_varint(in, in->left);
    const uint8_t *bytes = cursor_skip(in, size);
    if (!bytes || size == 0 || !cursor_require(in, !memchr(bytes, 0, size)))
        return "";
    char *text = arena_alloc(arena, size + 1, 1);
    if (!text) {
        in->status = CKPT_ENOMEM;
        return "";
    }
    return memcpy(text, bytes, size);
}

void *cursor_array(struct cursor *in, size_t *count, size_t encoded_size, struct arena *arena,
                   size_t item_size)
{
    *count = cursor_varint(in, in->left / encoded_size);
    if (*count == 0)
        return NULL;
    void *items = arena_alloc(arena, *count, item_size);
    if (!items) {
        in->status = CKPT_ENOMEM;
        *count = 0;
    }
    return items;
}

int cursor_finish(struct cursor *in)
{
    if (cursor_require(in, in->left == 0))
        return CKPT_OK;
    if (in->status == CKPT_ENOMEM)
        return fail(CKPT_ENOMEM, "out of memory");
    return fail(CKPT_ECORRUPT, "its contents are malformed");
}
