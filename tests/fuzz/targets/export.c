/* A byte of options, then what a checkpoint says of its own files and models: the layout, the notes
 * and a config. A checkpoint with those is exported, and its safetensors must be well-formed. */
#include "engine/formats/layout.h"
#include "engine/weights/models.h"
#include "tests/fuzz/harness/objects.h"

enum {
    CAST = 1 << 0,
    SHARD = 1 << 1,
    STRIP = 1 << 2,
    ONE_FILE = 1 << 3,
    WITH_BASE = 1 << 4,
    AVERAGE = 1 << 5,
    MERGE = 1 << 6
};

static const int64_t shape[] = {2, 4};

static void seed_layout(struct buffer *seed)
{
    struct buffer json[2] = {0};
    struct layout_shard shards[2] = {{.path = "d/1.safetensors"}, {.path = "d/2.safetensors"}};
    for (size_t i = 0; i < 2; i++) {
        struct header_tensor tensor = {i ? "b" : "a", CKPT_F32, 2, shape, 0, 32};
        require_ok(
            safetensors_encode(&json[i], &(struct safetensors_header){.tensors = {&tensor, 1, 1}}));
        shards[i].json = buffer_text(&json[i]);
        shards[i].json_size = json[i].size;
    }
    struct weight_set set = {"m.", "d/model.safetensors.index.json", "{}", 2, shards, 2};
    const char *paths[] = {"t/config.json", "e"};
    require_ok(layout_encode(seed, &(struct layout){.sets = {&set, 1, 1},
                                                    .executables = {paths, 1, 1},
                                                    .empty_folders = {paths + 1, 1, 1}}));
    buffer_free(&json[0]);
    buffer_free(&json[1]);
}

static void seed_adapter(struct buffer *seed)
{
    buffer_printf(
        seed,
        "%c" FIELD_BREAK
        "{\"version\":1,\"models\":{\"m.\":{\"format\":\"peft\",\"files\":{\"adapter_config.json\":"
        "\"{\\\"peft_type\\\":\\\"LORA\\\",\\\"lora_alpha\\\":1,\\\"alpha_pattern\\\":{\\\"[kl]"
        "\\\":2}}\"},"
        "\"weights\":{\"adapter_model\":{\"A\":\"l.lora_A.d.weight\",\"B\":\"l.lora_B.d.weight\"}},"
        "\"base\":{\"files\":{\"config.json\":\"{}\"},\"weights\":{\"model\":{\"w\":\"l.base_layer."
        "weight\","
        "\"y\":[\"l.base_layer.weight\",2,[2,2]]}}}}}}" FIELD_BREAK,
        MERGE | AVERAGE);
}

static void seed(struct buffer_list *seeds)
{
    seed_adapter(seeds_add(seeds));
    static const uint8_t choices[] = {
        0, CAST | SHARD, STRIP, ONE_FILE, ONE_FILE | WITH_BASE | CAST, WITH_BASE | AVERAGE};
    for (size_t i = 0; i < 2 * COUNT_OF(choices); i++) {
        struct buffer *added = seeds_add(seeds);
        uint8_t chosen = i % 2 ? choices[i / 2] & ~WITH_BASE : choices[i / 2];
        buffer_put(added, &chosen, 1);
        if (i % 2)
            seed_layout(added);
        buffer_printf(
            added, FIELD_BREAK "%s" FIELD_BREAK "{\"dtype\": \"float32\"}",
            i % 2
                ? ""
                : "{\"version\":1,\"sole\":\"m.\",\"models\":{\"m.\":{\"format\":"
                  "\"transformers\",\"files\":{\"c.json\":\"{}\"},\"companions\":"
                  "[\"t/\"],\"trunk\":\"t.\",\"weights\":{\"model\":{\"x\":\"a\","
                  "\"y\":[\"b\",2,[2,2]]}}}},\"frozen\":{\"m.\":{\"f\":{\"dtype\":"
                  "\"F32\",\"shape\":[2],\"tied\":[\"g\"]},\"h\":{\"dtype\":\"F64\",\"shape\":[4],"
                  "\"base\":{\"depth\":0,\"names\":[\"n.f\",\"n.h\"],\"via\":\"F16\"}}}}}");
    }
}

static float values[8];

static void save_base(ckpt_store *store)
{
    ckpt_piece pieces[2] = {{sizeof *pieces, .name = "n.f", .dtype = CKPT_F32, .ndim = 1,
                             .shape = shape, .data = values}};
    pieces[1] = pieces[0];
    pieces[1].name = "n.h";
    ckpt_run *writer;
    require_ok(ckpt_run_open(&writer, store, "base", NULL));
    require_ok(ckpt_run_save(writer, 1, pieces, COUNT_OF(pieces), NULL));
    require_ok(ckpt_run_close(writer));
}

static void save(ckpt_store *store, ckpt_bytes rest, bool has_base)
{
    static const char *const tensors[] = {"m.a", "m.b", "m.l.base_layer.weight",
                                          "m.l.lora_A.d.weight", "m.l.lora_B.d.weight"};
    static const int64_t square[] = {2, 2};
    ckpt_piece pieces[COUNT_OF(tensors) + 3];
    size_t count = 0;
    for (; count < COUNT_OF(tensors); count++)
        pieces[count] = (ckpt_piece){.name = tensors[count],
                                     .dtype = CKPT_F32,
                                     .ndim = 2,
                                     .shape = count + 1 < COUNT_OF(tensors) ? shape : square,
                                     .data = values};
    static const char *const names[] = {LAYOUT_BLOB, NOTES_PREFIX "0", "t/config.json"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        ckpt_bytes field = fuzz_field(&rest);
        if (field.size > 0)
            pieces[count++] = (ckpt_piece){.name = names[i],
                                           .kind = i < 2 ? CKPT_BLOB : CKPT_FILE,
                                           .data = (void *)field.data,
                                           .size = field.size};
    }
    for (size_t i = 0; i < count; i++)
        pieces[i].struct_size = sizeof *pieces;
    ckpt_run *writer;
    require_ok(ckpt_run_open(&writer, store, "run", NULL));
    ckpt_save_options options = {sizeof options, .base = has_base ? "base@1" : NULL};
    require_ok(ckpt_run_save(writer, 1, pieces, count, &options));
    require_ok(ckpt_run_close(writer));
}

static int check_file(void *arg, const char *key, uint64_t size)
{
    (void)arg;
    struct buffer file = {0};
    struct safetensors_header header = {0};
    struct arena arena = {0};
    size_t json_size;
    require_ok(storage_get_all(objects_storage(), key, size, size, &file, NULL));
    /* The notes may give that ending to a text of their own. */
    if (path_is_safetensors(key) &&
        safetensors_header_size(&json_size, file.data, size) == CKPT_OK) {
        require_ok(safetensors_parse(&header, &arena, buffer_text(&file) + SAFETENSORS_LENGTH_BYTES,
                                     json_size));
        require_ok(safetensors_check_size(&header, json_size, size));
    }
    safetensors_header_free(&header);
    arena_free(&arena);
    buffer_free(&file);
    return CKPT_OK;
}

static bool run(ckpt_bytes input)
{
    unsigned chosen = fuzz_byte(&input);
    ckpt_export_options options = {.struct_size = sizeof options,
                                   .flags = chosen & WITH_BASE ? CKPT_EXPORT_WITH_BASE : 0,
                                   .dtype = chosen & CAST ? CKPT_BF16 : CKPT_DTYPE_NONE,
                                   .max_shard_bytes = chosen & SHARD ? 16 : 0,
                                   .strip = chosen & STRIP ? "m." : NULL};
    const char *to =
        chosen & ONE_FILE ? OBJECTS_ADDRESS "/out.safetensors" : OBJECTS_ADDRESS "/out/";
    objects_clear();
    ckpt_store *store = objects_open_store(0);
    if (chosen & WITH_BASE)
        save_base(store);
    save(store, input, chosen & WITH_BASE);
    ckpt_checkpoint *checkpoint, *other;
    ckpt_op *op;
    require_ok(ckpt_checkpoint_open(&checkpoint, store, "run"));
    require_ok(ckpt_checkpoint_open(&other, store, "run"));
    options.flags |= chosen & MERGE ? CKPT_EXPORT_MERGE_ADAPTER : 0;
    options.average = &other;
    options.average_count = chosen & AVERAGE ? 1 : 0;
    int rc = fuzz_finish(ckpt_checkpoint_export(&op, checkpoint, to, &options), &op);
    ckpt_checkpoint_close(other);
    ckpt_checkpoint_close(checkpoint);
    ckpt_store_close(store);
    require_ok(storage_list(objects_storage(), "out", "", check_file, NULL, NULL));
    return rc == CKPT_OK;
}

const struct fuzz_target fuzz_export = {"export", seed, run};
