/* A model's folder, as an import scans it. Fields alternate between a file's name and its text, and
 * a text that is a safetensors header gets its length and its data. The last field is decoded as
 * the layout that an import leaves for export. */
#include "backends/key.h"
#include "engine/formats/shard_index.h"
#include "engine/weights/scan.h"
#include "tests/fuzz/harness/objects.h"

enum {
    MOST_FILES = 16,
    LARGEST_DATA = 1024
};

static void put_file(const char *path, ckpt_bytes text)
{
    struct safetensors_header header = {0};
    struct arena arena = {0};
    struct buffer file = {0};
    bool is_header = safetensors_parse(&header, &arena, text.data, text.size) == CKPT_OK;
    if (is_header)
        buffer_put(&file, &(uint64_t){text.size}, sizeof(uint64_t));
    buffer_put(&file, text.data, text.size);
    for (size_t i = 0; is_header && i < min_u64(header.data_size, LARGEST_DATA); i++)
        buffer_put(&file, "", 1);
    objects_put(path, &file);
    buffer_free(&file);
    safetensors_header_free(&header);
    arena_free(&arena);
}

/* Returns the field that is left over. */
static ckpt_bytes put_files(ckpt_bytes rest)
{
    objects_clear();
    ckpt_bytes name = fuzz_field(&rest);
    for (unsigned count = 0; rest.data && count < MOST_FILES; count++) {
        char *given = fuzz_text(name), *path = mem_format("model/%s", given);
        ckpt_bytes text = fuzz_field(&rest);
        if (key_is_valid(path))
            put_file(path, text);
        mem_free(path);
        mem_free(given);
        name = fuzz_field(&rest);
    }
    return name;
}

static bool scan_folder(struct buffer *encoded)
{
    struct weights_scan scan = {.store = objects_open_store(0)};
    bool valid = source_open(&scan.source, OBJECTS_ADDRESS "/model/",
                             &(struct source_options){0}) == CKPT_OK &&
                 weights_scan_source(&scan, false) == CKPT_OK;
    if (valid)
        require_ok(layout_encode(encoded, &scan.layout));
    weights_scan_free(&scan);
    source_close(scan.source);
    ckpt_store_close(scan.store);
    return valid;
}

static bool rewrite_layout(struct buffer *out, const void *bytes, size_t size)
{
    struct layout layout = {0};
    bool valid = layout_decode(&layout, bytes, size) == CKPT_OK;
    if (valid)
        require_ok(layout_encode(out, &layout));
    layout_free(&layout);
    return valid;
}

static void check_weights(void)
{
    ckpt_weights *weights;
    if (ckpt_weights_open(&weights, OBJECTS_ADDRESS "/model/", NULL) != CKPT_OK)
        return;
    for (size_t i = 0; i < ckpt_weights_count(weights); i++) {
        const ckpt_entry *entry = ckpt_weights_entry(weights, i);
        require(entry->size <= LARGEST_DATA && ckpt_weights_find(weights, entry->name) == entry);
    }
    ckpt_weights_close(weights);
}

static bool run(ckpt_bytes input)
{
    ckpt_bytes stored = put_files(input);
    struct buffer once = {0}, twice = {0}, scanned = {0};
    if (rewrite_layout(&once, stored.data, stored.size))
        require(rewrite_layout(&twice, once.data, once.size) && fuzz_same(&once, &twice));
    twice.size = 0;
    bool valid = scan_folder(&scanned);
    if (valid)
        require(rewrite_layout(&twice, scanned.data, scanned.size) && fuzz_same(&scanned, &twice));
    check_weights();
    buffer_free(&once);
    buffer_free(&twice);
    buffer_free(&scanned);
    return valid;
}

static void seed_shard(struct buffer *seed, const char *path, const char *tensor)
{
    struct safetensors_header header = {0};
    struct buffer json = {0};
    require_ok(VEC_PUSH(&header.notes, (struct header_note){"k", "\"v\"", 3}));
    require_ok(
        VEC_PUSH(&header.tensors, (struct header_tensor){tensor, CKPT_U8, 1, &(int64_t){2}, 0, 2}));
    require_ok(safetensors_encode(&json, &header));
    buffer_printf(seed, "%s" FIELD_BREAK "%s" FIELD_BREAK, path, buffer_text(&json));
    buffer_free(&json);
    safetensors_header_free(&header);
}

static void seed(struct buffer_list *seeds)
{
    struct buffer *sharded = seeds_add(seeds);
    struct shard_index_rows rows = {0};
    require_ok(VEC_PUSH(&rows, (struct shard_index_row){"a", "1.safetensors"}));
    require_ok(VEC_PUSH(&rows, (struct shard_index_row){"b", "2.safetensors"}));
    VEC_EACH (row, &rows)
        seed_shard(sharded, row->shard, row->tensor);
    buffer_printf(sharded, "model.safetensors.index.json" FIELD_BREAK);
    require_ok(shard_index_encode(sharded, &rows, 4));
    seed_break(sharded);
    VEC_FREE(&rows);

    struct buffer *nested = seeds_add(seeds);
    seed_shard(nested, "a/model.safetensors", "w");
    seed_shard(nested, "a/model.fp16.safetensors", "w");
    seed_shard(nested, "b/x.safetensors", "w");
    buffer_printf(nested, "a/model.bin" FIELD_BREAK "version https://git-lfs" FIELD_BREAK);

    VEC_EACH (each, seeds) {
        put_files((ckpt_bytes){each->data, each->size});
        require(scan_folder(each));
    }
}

const struct fuzz_target fuzz_folder = {"folder", seed, run};
