/* The index of a sharded model, and what is read into the names of its files. */
#include "engine/formats/json.h"
#include "engine/formats/paths.h"
#include "engine/formats/shard_index.h"
#include "tests/fuzz/harness/fuzz.h"

static void seed(struct buffer_list *seeds)
{
    static const struct shard_index_row all[] = {
        {"a.weight", "model-00001-of-00002.safetensors"},
        {"b\n", "unet/model.fp16-00002-of-000002.safetensors"},
        {"c", "model.safetensors.index.fp16.json"},
        {"d", "x.safetensors.fp16.index.json"}};
    struct shard_index_rows rows = {0};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        require_ok(VEC_PUSH(&rows, all[i]));
        require_ok(shard_index_encode(seeds_add(seeds), &rows, 100));
    }
    VEC_FREE(&rows);
}

static void check_path(struct arena *arena, const char *path)
{
    const char *padded = arena_format(arena, "/%s/", path);
    require(!strstr(padded, "/../") && !strstr(padded, "/./") && !strstr(padded, "//"));
    const char *stem = path_stem(arena, path);
    require(strlen(stem) <= strlen(path) && path_folder_size(stem) == path_folder_size(path));
    require(path_of_index(arena, stem));
}

static bool rewrite(struct buffer *out, const char *json, size_t size)
{
    struct shard_index_rows rows = {0};
    struct arena arena = {0};
    size_t mark = json_mark_size(json, size);
    bool valid = shard_index_parse(&rows, &arena, json + mark, size - mark) == CKPT_OK;
    VEC_EACH (row, &rows)
        check_path(&arena, row->shard);
    if (valid)
        require_ok(shard_index_encode(out, &rows, 0));
    VEC_FREE(&rows);
    arena_free(&arena);
    return valid;
}

static bool run(ckpt_bytes input)
{
    struct buffer once = {0}, twice = {0};
    bool valid = rewrite(&once, input.data, input.size);
    require(!valid || (rewrite(&twice, buffer_text(&once), once.size) && fuzz_same(&once, &twice)));
    buffer_free(&once);
    buffer_free(&twice);
    return valid;
}

const struct fuzz_target fuzz_index = {"index", seed, run};
