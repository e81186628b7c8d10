/* Checking, comparing, encoding and naming entries. */
#include "engine/tensor/entry.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Leaves room to count a tensor in bits, and to add up many, without overflow. */
#define MAX_ELEMENTS ((uint64_t)1 << 52)

static bool is_relative_path(const char *path)
{
    for (;; path++) {
        size_t size = strcspn(path, "/");
        if (size <= 2 && strspn(path, ".") >= size)
            return false;
        path += size;
        if (!*path)
            return true;
    }
}

static int check_name(const ckpt_entry *entry)
{
    if (!entry->name || (unsigned)entry->kind > CKPT_FILE)
        return fail(CKPT_EINVAL, "a piece needs a name and a known kind");
    if (strlen(entry->name) > CKPT_MAX_NAME_BYTES)
        return fail(CKPT_ELIMIT, "%s: the name is longer than the limit of %d bytes",
                    entry_label(entry).text, CKPT_MAX_NAME_BYTES);
    /* A file system's names are bytes, and have to come back as they were. */
    if (entry->kind != CKPT_FILE && !text_is_utf8(entry->name))
        return fail(CKPT_EINVAL, "%s: the name is not UTF-8", entry_label(entry).text);
    if (entry->kind == CKPT_FILE && !is_relative_path(entry->name))
        return fail(CKPT_EINVAL, "%s: the name must be a relative path without \".\" or \"..\"",
                    entry_label(entry).text);
    return CKPT_OK;
}

static int count_elements(uint64_t *count, const ckpt_entry *entry)
{
    /* Zeros are set aside, so that no product of any dimensions can overflow later. */
    uint64_t product = 1;
    bool empty = false;
    for (uint32_t d = 0; d < entry->ndim; d++) {
        int64_t size = entry->shape[d];
        empty |= size == 0;
        if (size < 0)
            return fail(CKPT_EINVAL, "has a negative dimension");
        if (size > 0 &&
            (__builtin_mul_overflow(product, (uint64_t)size, &product) || product > MAX_ELEMENTS))
            return fail(CKPT_ELIMIT, "overflows the limit of 2^52 elements");
    }
    *count = empty ? 0 : product;
    if (*count * ckpt_dtype_bits(entry->dtype) % 8 != 0)
        return fail(CKPT_EINVAL, "does not fill whole bytes of %s", ckpt_dtype_name(entry->dtype));
    return CKPT_OK;
}

int entry_validate(ckpt_entry *entry)
{
    TRY(check_name(entry));
    if (ckpt_dtype_bits(entry->dtype) == 0)
        return fail(CKPT_EINVAL, "%s: unknown dtype %d", entry_label(entry).text,
                    (int)entry->dtype);
    if (entry->ndim > CKPT_MAX_DIMS)
        return fail(CKPT_ELIMIT, "%s: %" PRIu32 " dimensions are past the limit of %d",
                    entry_label(entry).text, entry->ndim, CKPT_MAX_DIMS);
    if (entry->ndim > 0 && !entry->shape)
        return fail(CKPT_EINVAL, "%s: no shape was given", entry_label(entry).text);
    uint64_t count = 0;
    int rc = count_elements(&count, entry);
    if (rc != CKPT_OK)
        return fail(rc, "%s: the shape %s %s", entry_label(entry).text,
                    shape_label(entry->ndim, entry->shape).text, ckpt_error_message());
    entry->size = count * ckpt_dtype_bits(entry->dtype) / 8;
    return CKPT_OK;
}

int entry_keep(ckpt_entry *entry, struct arena *arena)
{
    entry->name = arena_strdup(arena, entry->name);
    entry->shape = arena_copy(arena, entry->shape, entry->ndim * sizeof *entry->shape);
    return entry->name && entry->shape ? CKPT_OK : CKPT_ENOMEM;
}

int entry_compare(const void *a, const void *b)
{
    const ckpt_entry *x = a, *y = b;
    if (x->kind != y->kind)
        return COMPARE(x->kind, y->kind);
    int order = strcmp(x->name, y->name);
    return order != 0 ? order : COMPARE(x->rank, y->rank);
}

bool entry_same_shape(const ckpt_entry *entry, uint32_t ndim, const int64_t *shape)
{
    return entry->ndim == ndim &&
           (ndim == 0 || memcmp(entry->shape, shape, ndim * sizeof *shape) == 0);
}

bool entry_same_type(const ckpt_entry *a, const ckpt_entry *b)
{
    return a->dtype == b->dtype && entry_same_shape(a, b->ndim, b->shape);
}

int entry_require_same_type(const ckpt_entry *a, uint32_t a_rank, const ckpt_entry *b,
                            uint32_t b_rank)
{
    if (entry_same_type(a, b))
        return CKPT_OK;
    return fail(CKPT_EINVAL, "%s is %s %s on rank %" PRIu32 " but %s %s on rank %" PRIu32,
                entry_label(a).text, ckpt_dtype_name(a->dtype), shape_label(a->ndim, a->shape).text,
                a_rank, ckpt_dtype_name(b->dtype), shape_label(b->ndim, b->shape).text, b_rank);
}

int entry_fail_differing(const char *name, uint32_t a_rank, uint32_t b_rank)
{
    return fail(CKPT_EINVAL,
                "ranks %" PRIu32 " and %" PRIu32 " hold different values under the name \"%s\": "
                "give them different names, or mark the entry as per-rank",
                a_rank, b_rank, name);
}

void entry_encode(struct buffer *out, const ckpt_entry *entry)
{
    buffer_put_varint(out, entry->kind);
    buffer_put_text(out, entry->name);
    buffer_put_varint(out, (uint64_t)entry->rank + 1);
    buffer_put_varint(out, entry->dtype);
    buffer_put_varint(out, entry->ndim);
    for (uint32_t d = 0; d < entry->ndim; d++)
        buffer_put_varint(out, (uint64_t)entry->shape[d]);
}

void entry_decode(struct cursor *in, ckpt_entry *entry, struct arena *arena)
{
    entry->kind = (ckpt_kind)cursor_varint(in, CKPT_FILE);
    entry->name = cursor_text(in, arena);
    entry->rank = (int32_t)cursor_varint(in, CKPT_MAX_RANKS) - 1;
    entry->dtype = (ckpt_dtype)cursor_varint(in, UINT8_MAX);
    size_t ndim;
    int64_t *shape = cursor_array(in, &ndim, 1, arena, sizeof *shape);
    for (size_t d = 0; d < ndim; d++)
        shape[d] = (int64_t)cursor_varint(in, INT64_MAX);
    entry->ndim = (uint32_t)ndim;
    entry->shape = shape;
    if (in->status == CKPT_OK)
        cursor_require(in, entry_validate(entry) == CKPT_OK);
}

const char *kind_name(ckpt_kind kind)
{
    static const char *const kinds[] = {"tensor", "blob", "file"};
    return (size_t)kind < COUNT_OF(kinds) ? kinds[kind] : "entry";
}

struct message_text entry_label(const ckpt_entry *entry)
{
    const char *kind = kind_name(entry->kind);
    struct message_text label;
    int size = snprintf(label.text, sizeof label.text, "%s \"%.256s%s\"", kind, entry->name,
                        strlen(entry->name) > 256 ? "..." : "");
    if (entry->rank != CKPT_SHARED)
        snprintf(label.text + size, sizeof label.text - (size_t)size, " of rank %" PRId32,
                 entry->rank);
    return label;
}

struct message_text shape_label(uint32_t ndim, const int64_t *shape)
{
    struct message_text label = {"["};
    size_t size = 1;
    for (uint32_t d = 0; d < ndim && size + 32 < sizeof label.text; d++)
        size += (size_t)snprintf(label.text + size, sizeof label.text - size, "%s%" PRId64,
                                 d ? ", " : "", shape[d]);
    label.text[size] = ']';
    return label;
}

bool entry_is_description(const ckpt_entry *entry)
{
    return entry->kind == CKPT_BLOB && text_starts_with(entry->name, DESCRIPTION_PREFIX);
}
