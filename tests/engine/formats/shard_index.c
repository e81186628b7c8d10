/* The index of a sharded model, and the names of its files. */
#include "engine/formats/shard_index.h"
#include "engine/formats/paths.h"
#include "tests/support/scratch.h"

static struct shard_index_rows rows;
static struct arena memory;

static void clean_up(void)
{
    VEC_FREE(&rows);
    arena_free(&memory);
}

TestSuite(shard_index, .fini = clean_up);

static int parse(const char *json)
{
    clean_up();
    return shard_index_parse(&rows, &memory, json, strlen(json));
}

Test(shard_index, is_read_in_any_order_and_written_as_transformers_does)
{
    expect_ok(parse("{\"weight_map\": {\"z\": \"./a b\",\r\n\"q\\\"\": \"sub/c\"}, \"metadata\": "
                    "{\"total_size\": 1.5e3}, \"more\": [1, {}]}\r\n"));
    struct buffer json = {0};
    expect_ok(shard_index_encode(&json, &rows, 12));
    cr_assert_str_eq(buffer_text(&json),
                     "{\n  \"metadata\": {\n    \"total_size\": 12\n  },\n  \"weight_map\": {\n"
                     "    \"q\\\"\": \"sub/c\",\n    \"z\": \"a b\"\n  }\n}\n");
    buffer_free(&json);
}

Test(shard_index, refuses_shards_outside_its_folder)
{
    const char *paths[] = {"../x", "/x", "a/../../x", "..", "", ".//x", "a/"};
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        expect_error(parse(scratch_format("{\"weight_map\":{\"w\":\"%s\"}}", paths[i])),
                     CKPT_EINVAL, "outside the index's folder");
    expect_ok(parse("{\"weight_map\":{\"w\":\"..a/...\"}}"));
}

Test(shard_index, refuses_a_malformed_map)
{
    expect_error(parse("{}"), CKPT_EINVAL, "missing or empty");
    expect_error(parse("{\"weight_map\":[]}"), CKPT_EINVAL, "weight_map: malformed");
    expect_error(parse("{\"weight_map\":{\"w\":3}}"), CKPT_EINVAL, "not a file name");
    expect_error(parse("{\"weight_map\":{\"w\":\"a\\u0000b\"}}"), CKPT_EINVAL, "not a file name");
    expect_error(parse("{\"weight_map\":{\"w\":\"a\",\"w\":\"b\"}}"), CKPT_EINVAL, "duplicate key");
}

Test(shard_index, all_forms_of_one_model_share_a_stem)
{
    static const char *const cases[][2] = {
        {"model.safetensors", "model"},
        {"model-00001-of-00012.safetensors", "model"},
        {"model-00001-of-000163.safetensors", "model"},
        {"model.safetensors.index.json", "model"},
        {"a.b/My Model.SAFETENSORS.INDEX.JSON", "a.b/My Model"},
        {"unet/model.fp16-00001-of-00002.safetensors", "unet/model.fp16"},
        {"model.safetensors.index.fp16.json", "model.fp16"},
        {"model.safetensors.fp16.index.json", "model.fp16"},
        {"._model.safetensors", "._model.safetensors"},
        {"pytorch_model.bin.index.json", "pytorch_model.bin.index.json"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cr_assert_str_eq(path_stem(&memory, cases[i][0]), cases[i][1]);
    cr_assert_str_eq(path_of_shard(&memory, "model", 1, 1), "model.safetensors");
    cr_assert_str_eq(path_of_shard(&memory, "a/m", 2, 10), "a/m-00002-of-00010.safetensors");
    cr_assert_str_eq(path_of_index(&memory, "a/model.fp16"), "a/model.safetensors.index.fp16.json");
    cr_assert_str_eq(path_of_index(&memory, "sd.v1.5"), "sd.v1.5.safetensors.index.json");
}
