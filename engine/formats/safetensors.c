/* Parsing and writing safetensors headers. Every number in one is untrusted. */
#include "engine/formats/safetensors.h"

#include "base/text.h"
#include "engine/formats/json.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_NOTES = 100000
};

bool safetensors_is_pointer(const void *start, size_t size)
{
    static const char opening[] = "version https://git-lfs";
    return size >= strlen(opening) && memcmp(start, opening, strlen(opening)) == 0;
}

const char *safetensors_stand_in(const void *start, size_t size)
{
    char text[SAFETENSORS_SNIFF_BYTES + 1] = {0};
    memcpy(text, start, min_u64(size, SAFETENSORS_SNIFF_BYTES));
    if (safetensors_is_pointer(start, size))
        return "is a Git LFS pointer, not the real file: run `git lfs pull` in its repository";
    if (strcasestr(text, "<!doctype html") || strcasestr(text, "<html"))
        return "is an HTML page, not weights: its download failed, so fetch it again";
    if (text_starts_with(text, "<?xml"))
        return "is an XML reply, not weights: its download failed, so fetch it again";
    return NULL;
}

int safetensors_header_size(size_t *json_size, const void *start, uint64_t file_size)
{
    uint64_t size;
    if (file_size == 0)
        return fail(CKPT_EINVAL, "the file is empty");
    if (file_size <= sizeof size)
        return fail(CKPT_EINVAL, "truncated: %" PRIu64 " bytes are too few for a safetensors file",
                    file_size);
    memcpy(&size, start, sizeof size);
    if (size > SAFETENSORS_MAX_HEADER_BYTES && memcmp(start, "PK\3\4", 4) == 0)
        return fail(CKPT_EINVAL, "a zip archive, as torch.save writes, not a safetensors file");
    if (size > SAFETENSORS_MAX_HEADER_BYTES && ((const char *)start)[sizeof size] != '{')
        return fail(CKPT_EINVAL, "not a safetensors file: it does not start with a header");
    if (size > SAFETENSORS_MAX_HEADER_BYTES)
        return fail(CKPT_ELIMIT, "a header of %" PRIu64 " bytes is past the limit of 100 MB", size);
    if (size > file_size - sizeof size)
        return fail(CKPT_EINVAL,
                    "truncated: the header needs %" PRIu64 " bytes, and the file has %" PRIu64,
                    size + sizeof size, file_size);
    *json_size = size;
    return CKPT_OK;
}

bool header_counts_add(struct header_counts *counts, const struct header_tensor *tensor)
{
    counts->tensors++;
    counts->listed_bytes += strlen(tensor->name) + tensor->ndim * sizeof *tensor->shape;
    return counts->tensors <= SAFETENSORS_MAX_TENSORS &&
           counts->listed_bytes <= SAFETENSORS_MAX_LISTED_BYTES;
}

static int count_tensor(struct header_counts *counts, const struct header_tensor *tensor,
                        const char *remedy)
{
    if (header_counts_add(counts, tensor))
        return CKPT_OK;
    return fail(CKPT_ELIMIT, "its %s for one safetensors file: %s",
                counts->tensors > SAFETENSORS_MAX_TENSORS
                    ? "tensors are past the limit of 200000"
                    : "tensors' names and shapes are past the limit of 20 MB",
                remedy);
}

struct parser {
    struct safetensors_header *header;
    struct header_counts counts;
    struct arena *arena;
};

static bool is_count(const json_t *value)
{
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static int read_dtype(struct header_tensor *tensor, const json_t *value)
{
    if (!json_is_string(value))
        return fail(CKPT_EINVAL, "\"dtype\" is missing or not a string");
    tensor->dtype = ckpt_dtype_parse(json_string_value(value));
    /* The format has one spelling for each, and no complex128. */
    const char *name = tensor->dtype == CKPT_C128 ? NULL : ckpt_dtype_name(tensor->dtype);
    if (!name || strcmp(name, json_string_value(value)) != 0)
        return fail(CKPT_EINVAL, "unknown dtype '%.200s'", json_string_value(value));
    return CKPT_OK;
}

static int read_shape(struct header_tensor *tensor, struct arena *arena, const json_t *value)
{
    size_t ndim = json_array_size(value);
    if (!json_is_array(value))
        return fail(CKPT_EINVAL, "\"shape\" is missing or not a list");
    if (ndim > CKPT_MAX_DIMS)
        return fail(CKPT_ELIMIT, "%zu dimensions are past the limit of %d", ndim, CKPT_MAX_DIMS);
    int64_t *shape = arena_alloc(arena, ndim, sizeof *shape);
    if (!shape)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < ndim; i++) {
        if (!is_count(json_array_get(value, i)))
            return fail(CKPT_EINVAL, "its shape must be whole numbers, 0 or more");
        shape[i] = json_integer_value(json_array_get(value, i));
    }
    tensor->ndim = (uint32_t)ndim;
    tensor->shape = shape;
    return CKPT_OK;
}

static int read_range(struct header_tensor *tensor, const json_t *value)
{
    const json_t *begin = json_array_get(value, 0), *end = json_array_get(value, 1);
    if (json_array_size(value) != 2 || !is_count(begin) || !is_count(end) ||
        json_integer_value(end) < json_integer_value(begin))
        return fail(CKPT_EINVAL, "\"data_offsets\" must be a start and an end, in that order");
    tensor->offset = (uint64_t)json_integer_value(begin);
    tensor->size = (uint64_t)json_integer_value(end) - tensor->offset;
    return CKPT_OK;
}

static int check_shape_fills_range(const struct header_tensor *tensor)
{
    int64_t bits = ckpt_dtype_bits(tensor->dtype);
    bool empty = false;
    for (uint32_t i = 0; i < tensor->ndim; i++) {
        if (tensor->shape[i] == 0)
            empty = true;
        else if (__builtin_mul_overflow(bits, tensor->shape[i], &bits))
            return fail(CKPT_EINVAL, "its shape overflows a 64-bit size");
    }
    if (empty)
        bits = 0;
    if (bits % 8 != 0)
        return fail(CKPT_EINVAL, "its shape does not fill whole bytes");
    if ((uint64_t)bits / 8 != tensor->size)
        return fail(CKPT_EINVAL, "its shape needs %" PRId64 " bytes, but its range holds %" PRIu64,
                    bits / 8, tensor->size);
    return CKPT_OK;
}

static int describe(struct header_tensor *tensor, struct arena *arena, const json_t *value)
{
    if (!json_is_object(value))
        return fail(CKPT_EINVAL, "its description is not a JSON object");
    TRY(read_dtype(tensor, json_object_get(value, "dtype")));
    TRY(read_shape(tensor, arena, json_object_get(value, "shape")));
    TRY(read_range(tensor, json_object_get(value, "data_offsets")));
    return check_shape_fills_range(tensor);
}

static int read_tensor(struct parser *parser, struct json_reader *reader, const char *name)
{
    if (strlen(name) > CKPT_MAX_NAME_BYTES)
        return fail(CKPT_ELIMIT, "its name is past the limit of %d bytes", CKPT_MAX_NAME_BYTES);
    struct header_tensor tensor = {.name = arena_strdup(parser->arena, name)};
    if (!tensor.name)
        return CKPT_ENOMEM;
    json_t *value;
    TRY(json_read_value(&value, reader));
    int rc = describe(&tensor, parser->arena, value);
    json_decref(value);
    TRY(rc);
    return VEC_PUSH(&parser->header->tensors, tensor);
}

static int skip_value(struct json_reader *reader)
{
    json_t *value;
    TRY(json_read_value(&value, reader));
    json_decref(value);
    return CKPT_OK;
}

static int read_note(void *arg, struct json_reader *reader, const char *key)
{
    struct parser *parser = arg;
    if (parser->header->notes.count == MAX_NOTES)
        return fail(CKPT_ELIMIT, "its keys are past the limit of %d", MAX_NOTES);
    if (json_peek(reader) != '"')
        return fail(CKPT_EINVAL, "the value of '%.200s' is not a string", key);
    size_t start = reader->at;
    TRY(skip_value(reader));
    struct header_note note = {arena_strdup(parser->arena, key), reader->text + start,
                               reader->at - start};
    return note.key ? VEC_PUSH(&parser->header->notes, note) : CKPT_ENOMEM;
}

static int read_member(void *arg, struct json_reader *reader, const char *key)
{
    struct parser *parser = arg;
    const struct safetensors_header *header = parser->header;
    if (strcmp(key, SAFETENSORS_METADATA_KEY) == 0) {
        int rc = json_peek(reader) == 'n' ? skip_value(reader)
                                          : json_read_members(reader, read_note, arg);
        return rc == CKPT_OK ? rc : fail_within(rc, SAFETENSORS_METADATA_KEY);
    }
    int rc = read_tensor(parser, reader, key);
    if (rc != CKPT_OK)
        return fail_within(rc, "tensor '%.200s'", key);
    return count_tensor(&parser->counts, &header->tensors.items[header->tensors.count - 1],
                        "save it as shards, or import it raw");
}

/* Empty tensors share their offset with the next one, and come before it. */
static int compare_ranges(const void *left, const void *right)
{
    const struct header_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return COMPARE(a->offset, b->offset);
    return a->size != b->size ? COMPARE(a->size, b->size) : strcmp(a->name, b->name);
}

static int check_tiling(struct safetensors_header *header)
{
    VEC_SORT(&header->tensors, compare_ranges);
    uint64_t end = 0;
    VEC_EACH (tensor, &header->tensors) {
        if (tensor->offset < end)
            return fail(CKPT_EINVAL, "the ranges of tensors '%s' and '%s' overlap", tensor[-1].name,
                        tensor->name);
        if (tensor->offset > end)
            return fail(CKPT_EINVAL, "a hole of %" PRIu64 " bytes lies before tensor '%s'",
                        tensor->offset - end, tensor->name);
        end += tensor->size;
    }
    header->data_size = end;
    return CKPT_OK;
}

int safetensors_parse(struct safetensors_header *header, struct arena *arena, const char *json,
                      size_t size)
{
    struct parser parser = {.header = header, .arena = arena};
    struct json_reader reader = {.text = json, .size = size};
    if (json_peek(&reader) != '{')
        return fail(CKPT_EINVAL, "not a safetensors file: its header is not a JSON object");
    TRY(json_read_members(&reader, read_member, &parser));
    TRY(json_read_end(&reader));
    return check_tiling(header);
}

int safetensors_check_size(const struct safetensors_header *header, size_t json_size,
                           uint64_t file_size)
{
    uint64_t needed = SAFETENSORS_LENGTH_BYTES + json_size + header->data_size;
    if (file_size < needed)
        return fail(CKPT_EINVAL,
                    "truncated: its tensors need %" PRIu64 " bytes, and the file has %" PRIu64,
                    needed, file_size);
    if (file_size > needed)
        return fail(CKPT_EINVAL, "%" PRIu64 " trailing bytes belong to no tensor",
                    file_size - needed);
    return CKPT_OK;
}

static void encode_notes(struct buffer *json, const struct safetensors_header *header)
{
    buffer_printf(json, "\"" SAFETENSORS_METADATA_KEY "\":{");
    VEC_EACH (note, &header->notes) {
        if (note != header->notes.items)
            buffer_printf(json, ",");
        json_put_quoted(json, note->key);
        buffer_printf(json, ":");
        buffer_put(json, note->quoted, note->quoted_size);
    }
    buffer_printf(json, "}");
}

static int encode_tensor(struct buffer *json, const struct header_tensor *tensor)
{
    if (tensor->dtype == CKPT_C128)
        return fail(CKPT_EUNSUPPORTED, "tensor '%s' is complex128, which safetensors cannot hold",
                    tensor->name);
    if (strcmp(tensor->name, SAFETENSORS_METADATA_KEY) == 0)
        return fail(CKPT_EUNSUPPORTED, "safetensors cannot hold a tensor named '%s'", tensor->name);
    json_put_quoted(json, tensor->name);
    buffer_printf(json, ":{\"dtype\":\"%s\",\"shape\":[", ckpt_dtype_name(tensor->dtype));
    for (uint32_t i = 0; i < tensor->ndim; i++)
        buffer_printf(json, "%s%" PRId64, i ? "," : "", tensor->shape[i]);
    buffer_printf(json, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", tensor->offset,
                  tensor->offset + tensor->size);
    return CKPT_OK;
}

int safetensors_encode(struct buffer *json, const struct safetensors_header *header)
{
    struct header_counts counts = {0};
    VEC_EACH (tensor, &header->tensors)
        TRY(count_tensor(&counts, tensor, "export fewer, or as shards in a folder"));
    buffer_printf(json, "{");
    if (header->notes.count > 0)
        encode_notes(json, header);
    VEC_EACH (tensor, &header->tensors) {
        if (json->size > 1)
            buffer_printf(json, ",");
        TRY(encode_tensor(json, tensor));
        if (json->size >= SAFETENSORS_MAX_HEADER_BYTES)
            return fail(CKPT_ELIMIT, "its header is past the limit of 100 MB: use smaller shards");
    }
    buffer_printf(json, "}%*s", (int)(round_up(json->size + 1, 8) - json->size - 1), "");
    return buffer_status(json);
}

void safetensors_header_free(struct safetensors_header *header)
{
    VEC_FREE(&header->tensors);
    VEC_FREE(&header->notes);
}
