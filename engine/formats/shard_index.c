/* Parsing and writing model.safetensors.index.json. */
#include "engine/formats/shard_index.h"

#include "base/text.h"
#include "engine/formats/json.h"
#include "engine/formats/paths.h"

#include <chunkpoint/chunkpoint.h>
#include <inttypes.h>
#include <string.h>

struct parser {
    struct shard_index_rows *rows;
    struct arena *arena;
};

static int add_row(struct parser *parser, const char *tensor, const json_t *value)
{
    const char *shard = json_string_value(value);
    if (!shard || strlen(shard) != json_string_length(value))
        return fail(CKPT_EINVAL, "the shard of tensor '%.200s' is not a file name", tensor);
    while (text_starts_with(shard, "./"))
        shard += 2;
    if (!path_is_contained(shard))
        return fail(CKPT_EINVAL, "shard '%.200s' is outside the index's folder, or no plain path",
                    json_string_value(value));
    if (parser->rows->count == CKPT_MAX_ENTRIES)
        return fail(CKPT_ELIMIT, "its tensors are past the limit of %d", CKPT_MAX_ENTRIES);
    struct shard_index_row row = {arena_strdup(parser->arena, tensor),
                                  arena_strdup(parser->arena, shard)};
    return row.tensor && row.shard ? VEC_PUSH(parser->rows, row) : CKPT_ENOMEM;
}

static int read_row(void *arg, struct json_reader *reader, const char *tensor)
{
    json_t *value;
    TRY(json_read_value(&value, reader));
    int rc = add_row(arg, tensor, value);
    json_decref(value);
    return rc;
}

static int read_member(void *arg, struct json_reader *reader, const char *key)
{
    if (strcmp(key, "weight_map") == 0) {
        int rc = json_read_members(reader, read_row, arg);
        return rc == CKPT_OK ? rc : fail_within(rc, "weight_map");
    }
    json_t *value;
    TRY(json_read_value(&value, reader));
    json_decref(value);
    return CKPT_OK;
}

int shard_index_parse(struct shard_index_rows *rows, struct arena *arena, const char *json,
                      size_t size)
{
    struct parser parser = {rows, arena};
    struct json_reader reader = {.text = json, .size = size};
    if (memchr(json, 0, size))
        return fail(CKPT_EINVAL, "not UTF-8 text, which an index must be");
    TRY(json_read_members(&reader, read_member, &parser));
    TRY(json_read_end(&reader));
    if (rows->count == 0)
        return fail(CKPT_EINVAL, "its \"weight_map\" is missing or empty");
    return CKPT_OK;
}

static int compare_tensors(const void *a, const void *b)
{
    return strcmp(((const struct shard_index_row *)a)->tensor,
                  ((const struct shard_index_row *)b)->tensor);
}

int shard_index_encode(struct buffer *json, struct shard_index_rows *rows, uint64_t total_size)
{
    VEC_SORT(rows, compare_tensors);
    buffer_printf(json, "{\n  \"metadata\": {\n    \"total_size\": %" PRIu64 "\n  },\n",
                  total_size);
    buffer_printf(json, "  \"weight_map\": {");
    VEC_EACH (row, rows) {
        buffer_printf(json, "%s\n    ", row == rows->items ? "" : ",");
        json_put_quoted(json, row->tensor);
        buffer_printf(json, ": ");
        json_put_quoted(json, row->shard);
    }
    buffer_printf(json, "\n  }\n}\n");
    return buffer_status(json);
}
