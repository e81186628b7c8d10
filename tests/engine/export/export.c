/* Exporting checkpoints that a program saved, which have no layout to go by. */
#include "engine/formats/layout.h"
#include "engine/weights/models.h"
#include "tests/support/scratch.h"

#include <chunkpoint/bindings.h>
#include <stdio.h>
#include <unistd.h>

static ckpt_store *store;
static const float weights[] = {1, -2, 0.5F, 4};

static void open_store(void)
{
    expect_ok(ckpt_store_open(&store, scratch_path("store"), NULL));
}

static void close_store(void)
{
    ckpt_store_close(store);
}

TestSuite(export, .init = open_store, .fini = close_store);

static ckpt_piece scalar(const char *name, ckpt_dtype dtype, const void *data)
{
    return (ckpt_piece){sizeof(ckpt_piece), .name = name, .dtype = dtype, .data = (void *)data};
}

static ckpt_piece bytes(ckpt_kind kind, const char *name, const char *text)
{
    return (ckpt_piece){sizeof(ckpt_piece), .name = name, .kind = kind, .data = (void *)text,
                        .size = strlen(text)};
}

static void save(const ckpt_piece *pieces, size_t count)
{
    ckpt_run *run;
    expect_ok(ckpt_run_open(&run, store, "run", NULL));
    expect_ok(ckpt_run_save(run, 1, pieces, count, NULL));
    expect_ok(ckpt_run_close(run));
}

static int export_with(const char *name, ckpt_export_options options)
{
    ckpt_checkpoint *checkpoint;
    ckpt_op *op;
    expect_ok(ckpt_checkpoint_open(&checkpoint, store, "run@1"));
    expect_ok(ckpt_checkpoint_export(&op, checkpoint, scratch_path(name), &options));
    ckpt_checkpoint_close(checkpoint);
    struct failure kept = {0};
    failure_keep(&kept, ckpt_op_wait(op, CKPT_FOREVER));
    ckpt_op_close(op);
    return failure_raise(&kept);
}

static int export_to(const char *name, uint64_t max_shard_bytes)
{
    ckpt_export_options options = CKPT_EXPORT_OPTIONS_INIT;
    options.max_shard_bytes = max_shard_bytes;
    return export_with(name, options);
}

static void expect_file(const char *name, const char *json, const void *data, size_t size)
{
    struct buffer wanted = {0};
    if (json) {
        uint64_t length = round_up(strlen(json), 8);
        buffer_put(&wanted, &length, sizeof length);
        buffer_printf(&wanted, "%-*s", (int)length, json);
    }
    buffer_put(&wanted, data, size);
    char got[1024];
    FILE *file = fopen(scratch_path(name), "re");
    cr_assert_not_null(file, "%s is missing", name);
    cr_assert_eq(fread(got, 1, sizeof got, file), wanted.size, "%s", name);
    fclose(file);
    cr_assert_arr_eq(got, wanted.data, wanted.size, "%s", name);
    buffer_free(&wanted);
}

static void expect_warning(const char *words)
{
    char text[1024] = "";
    cr_assert(ckpt_store_next_warning(store, text, sizeof text));
    cr_assert_not_null(strstr(text, words), "%s", text);
}

Test(export, gives_an_aligned_model_with_its_files_and_names_what_is_left_out)
{
    ckpt_piece pieces[] = {scalar("a", CKPT_U8, "\7"), scalar("b", CKPT_F32, weights),
                           scalar("rng", CKPT_U8, "\1"), bytes(CKPT_BLOB, "cursor", "17"),
                           bytes(CKPT_FILE, "in/c.json", "{}")};
    pieces[2].flags = CKPT_PIECE_PER_RANK;
    save(pieces, COUNT_OF(pieces));
    const char *json = "{\"__metadata__\":{\"format\":\"pt\"},"
                       "\"b\":{\"dtype\":\"F32\",\"shape\":[],\"data_offsets\":[0,4]},"
                       "\"a\":{\"dtype\":\"U8\",\"shape\":[],\"data_offsets\":[4,5]}}";
    expect_ok(export_to("out", 0));
    expect_file("out/model.safetensors", json, "\0\0\x80\x3f\7", 5);
    expect_file("out/in/c.json", NULL, "{}", 2);
    expect_warning("'rng' and 1 more: blobs and per-rank entries");

    expect_ok(export_to("one.safetensors", 0));
    expect_file("one.safetensors", json, "\0\0\x80\x3f\7", 5);
    expect_warning("'in/c.json': export to a folder");
}

Test(export, averages_with_a_checkpoint_of_another_store_that_is_closed_meanwhile)
{
    ckpt_piece piece = scalar("w", CKPT_F32, &weights[0]);
    save(&piece, 1);
    ckpt_store *elsewhere;
    ckpt_run *run;
    piece.data = (void *)&weights[3];
    expect_ok(ckpt_store_open(&elsewhere, scratch_path("elsewhere"), NULL));
    expect_ok(ckpt_run_open(&run, elsewhere, "run", NULL));
    expect_ok(ckpt_run_save(run, 1, &piece, 1, NULL));
    expect_ok(ckpt_run_close(run));

    ckpt_checkpoint *first, *other = NULL;
    ckpt_op *op;
    ckpt_export_options options = {sizeof options, .average = &other, .average_count = 1};
    expect_ok(ckpt_checkpoint_open(&first, store, "run@1"));
    cr_assert_eq(ckpt_checkpoint_export(&op, first, scratch_path("out"), &options), CKPT_EINVAL);
    expect_ok(ckpt_checkpoint_open(&other, elsewhere, "run@1"));
    expect_ok(ckpt_checkpoint_export(&op, first, scratch_path("out"), &options));
    ckpt_checkpoint_close(first);
    ckpt_checkpoint_close(other);
    ckpt_store_close(elsewhere);
    expect_ok(ckpt_op_wait(op, CKPT_FOREVER));
    ckpt_op_close(op);
    expect_file("out/model.safetensors",
                "{\"__metadata__\":{\"format\":\"pt\"},"
                "\"w\":{\"dtype\":\"F32\",\"shape\":[],\"data_offsets\":[0,4]}}",
                &(float){2.5F}, sizeof(float));
}

Test(export, names_what_is_left_out_of_the_chosen_part_alone)
{
    ckpt_piece pieces[] = {scalar("a.w", CKPT_U8, "\7"), scalar("a.own", CKPT_U8, "\1"),
                           bytes(CKPT_BLOB, "cursor", "17")};
    pieces[1].flags = CKPT_PIECE_PER_RANK;
    save(pieces, COUNT_OF(pieces));
    ckpt_export_options options = {sizeof options, .only = (const char *[]){"a."}, .only_count = 1};
    expect_ok(export_with("out", options));
    expect_warning("left out 'a.own': blobs and per-rank entries");
}

Test(export, shards_follow_the_order_of_the_layers)
{
    ckpt_piece pieces[] = {scalar("h.10", CKPT_F32, weights), scalar("h.2", CKPT_F32, weights + 1)};
    save(pieces, COUNT_OF(pieces));
    expect_ok(export_to("out", 7));
    expect_file("out/model-00001-of-00002.safetensors",
                "{\"__metadata__\":{\"format\":\"pt\"},"
                "\"h.2\":{\"dtype\":\"F32\",\"shape\":[],\"data_offsets\":[0,4]}}",
                weights + 1, 4);
    cr_assert_eq(access(scratch_path("out/model.safetensors.index.json"), F_OK), 0);
}

static void expect_refusal(const ckpt_piece *pieces, size_t count, int status, const char *words)
{
    save(pieces, count);
    expect_error(export_to("out", 0), status, words);
    cr_assert_neq(access(scratch_path("out"), F_OK), 0);
}

Test(export, complex128_is_refused)
{
    ckpt_piece piece = scalar("z", CKPT_C128, weights);
    expect_refusal(&piece, 1, CKPT_EUNSUPPORTED, "'z' is complex128");
}

Test(export, a_checkpoint_of_blobs_has_nothing_to_export)
{
    ckpt_piece piece = bytes(CKPT_BLOB, "cursor", "17");
    expect_refusal(&piece, 1, CKPT_EINVAL, "nothing to export");
}

Test(export, a_stored_file_never_replaces_the_weights)
{
    ckpt_piece pieces[] = {scalar("w", CKPT_F32, weights),
                           bytes(CKPT_FILE, "model.safetensors", "old")};
    expect_refusal(pieces, 2, CKPT_EINVAL, "model.safetensors would be written twice");
}

Test(export, a_layout_cannot_make_folders_outside_the_destination)
{
    ckpt_piece pieces[] = {scalar("w", CKPT_F32, weights), bytes(CKPT_BLOB, LAYOUT_BLOB, "")};
    static char encoded[] = {1, 0, 0, 1, 4, '.', '.', '/', 'x', 0};
    pieces[1].data = encoded;
    pieces[1].size = sizeof encoded;
    expect_refusal(pieces, 2, CKPT_EINVAL, "'../x' leads outside");
}

Test(export, a_layout_of_a_newer_release_is_refused)
{
    ckpt_piece pieces[] = {scalar("w", CKPT_F32, weights), bytes(CKPT_BLOB, LAYOUT_BLOB, "\2")};
    expect_refusal(pieces, 2, CKPT_EVERSION, "newer release");
}

#define MODEL(members) \
    "{\"sole\":\"m.\",\"models\":{\"m.\":{\"format\":\"transformers\"," members "}}}"

static void save_described(const char *one, const char *other)
{
    ckpt_piece fused = scalar("m.w", CKPT_F32, weights);
    fused.ndim = 1;
    fused.shape = (const int64_t[]){4};
    ckpt_piece pieces[] = {fused, bytes(CKPT_FILE, "words/vocab.txt", "a b"),
                           bytes(CKPT_BLOB, NOTES_PREFIX "0", one),
                           bytes(CKPT_BLOB, NOTES_PREFIX "1", other)};
    save(pieces, COUNT_OF(pieces));
}

Test(export, the_notes_of_all_ranks_make_one_model)
{
    save_described(MODEL("\"files\":{\"config.json\":\"{}\"},\"companions\":[\"words/\"],"
                         "\"weights\":{\"model\":{\"b\":[\"w\",0,[1]]}}"),
                   MODEL("\"weights\":{\"model\":{\"a\":[\"w\",2,[2]]}}"));
    expect_ok(export_to("out", 0));
    expect_file("out/config.json", NULL, "{}", 2);
    expect_file("out/vocab.txt", NULL, "a b", 3);
    expect_file("out/model.safetensors",
                "{\"__metadata__\":{\"format\":\"pt\"},"
                "\"a\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[0,8]},"
                "\"b\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[8,12]}}",
                (const float[]){0.5F, 4, 1}, 12);
}

Test(export, bad_notes_are_refused_before_anything_is_written)
{
    static const char *const notes[] = {
        "[",
        "{\"version\":2}",
        "{\"frozen\":{\"m.\":{\"x\":{\"dtype\":\"F31\",\"shape\":[1]}}}}",
        "{\"frozen\":{\"m.\":{\"x\":{\"dtype\":\"F32\",\"shape\":[-1]}}}}",
        MODEL("\"weights\":{}"),
        MODEL("\"weights\":{\"../model\":{\"a\":\"w\"}}"),
        MODEL("\"weights\":{\"model\":{\"a\":\"absent\"}}"),
        MODEL("\"weights\":{\"model\":{\"a\":7}}"),
        MODEL("\"weights\":{\"model\":{\"a\":[\"w\",3,[2]]}}"),
        MODEL("\"weights\":{\"model\":{\"a\":[\"w\",-1,[1]]}}"),
        MODEL("\"weights\":{\"model\":{\"a\":\"w\"}},\"files\":{\"../config.json\":\"\"}"),
        MODEL("\"weights\":{\"model\":{\"a\":\"w\"}},\"files\":{\"model.safetensors\":\"\"}"),
        MODEL("\"weights\":{\"model\":{\"a\":\"w\"}},\"companions\":[\"words\"]"),
    };
    for (size_t i = 0; i < COUNT_OF(notes); i++) {
        save_described("{}", notes[i]);
        cr_assert_neq(export_to("out", 0), CKPT_OK, "%s", notes[i]);
        cr_assert_neq(access(scratch_path("out"), F_OK), 0, "%s", notes[i]);
        expect_ok(ckpt_store_remove(store, "run@1", 0));
    }
}

Test(export, a_frozen_tensor_comes_from_the_base)
{
    ckpt_piece kept[] = {scalar("net.x", CKPT_F32, &weights[1]),
                         scalar("net.w", CKPT_F32, weights)};
    ckpt_piece trained[] = {
        scalar("m.w", CKPT_F32, &weights[3]),
        bytes(CKPT_BLOB, NOTES_PREFIX "0",
              MODEL("\"weights\":{\"model\":{\"w\":\"w\",\"x\":\"x\"}}")),
        bytes(CKPT_BLOB, NOTES_PREFIX "1",
              "{\"frozen\":{\"m.\":{\"x\":{\"dtype\":\"F32\",\"shape\":[]}}}}")};
    ckpt_save_options options = CKPT_SAVE_OPTIONS_INIT;
    options.base = "run@0";
    ckpt_run *run;
    expect_ok(ckpt_run_open(&run, store, "run", NULL));
    expect_ok(ckpt_run_save(run, 0, kept, COUNT_OF(kept), NULL));
    expect_ok(ckpt_run_save(run, 1, trained, COUNT_OF(trained), &options));
    expect_ok(ckpt_run_close(run));
    expect_ok(export_to("out", 0));
    expect_file("out/model.safetensors",
                "{\"__metadata__\":{\"format\":\"pt\"},"
                "\"w\":{\"dtype\":\"F32\",\"shape\":[],\"data_offsets\":[0,4]},"
                "\"x\":{\"dtype\":\"F32\",\"shape\":[],\"data_offsets\":[4,8]}}",
                (const float[]){4, -2}, 8);
}

static int export_as_bf16(const char *name, const char *only)
{
    ckpt_export_options options = CKPT_EXPORT_OPTIONS_INIT;
    options.dtype = CKPT_BF16;
    options.only = &only;
    options.only_count = only != NULL;
    return export_with(name, options);
}

Test(export, what_the_notes_call_quantized_is_not_cast)
{
    ckpt_piece pieces[] = {scalar("m.fc.weight.factor", CKPT_F32, weights),
                           scalar("m.fc2.w", CKPT_F32, weights),
                           bytes(CKPT_BLOB, NOTES_PREFIX "0", "{\"quantized\":{\"m.fc.\":true}}")};
    save(pieces, COUNT_OF(pieces));
    expect_error(export_as_bf16("all", NULL), CKPT_EINVAL,
                 "'m.fc.weight.factor', which belongs to a quantized model");
    expect_error(export_as_bf16("all.safetensors", NULL), CKPT_EINVAL, "quantized model");
    expect_ok(export_to("as_it_is", 0));
    expect_ok(export_as_bf16("rest.safetensors", "m.fc2."));
    expect_file("rest.safetensors",
                "{\"__metadata__\":{\"format\":\"pt\"},"
                "\"m.fc2.w\":{\"dtype\":\"BF16\",\"shape\":[],\"data_offsets\":[0,2]}}",
                (const uint16_t[]){0x3f80}, 2);
}

static ckpt_dtype chosen_for(const char *name, ckpt_dtype stored, ckpt_dtype asked)
{
    ckpt_checkpoint *checkpoint;
    ckpt_casts *casts;
    ckpt_dtype written;
    expect_ok(ckpt_checkpoint_open(&checkpoint, store, "run@1"));
    expect_ok(ckpt_casts_open(&casts, checkpoint, asked));
    expect_ok(ckpt_casts_choose(&written, casts, name, stored, 0));
    ckpt_casts_close(casts);
    ckpt_checkpoint_close(checkpoint);
    return written;
}

#define T5_FILES "\"files\":{\"config.json\":\"{\\\"model_type\\\": \\\"t5\\\"}\"}"

Test(export, the_notes_say_what_a_cast_leaves_alone)
{
    ckpt_piece pieces[] = {scalar("m.wi", CKPT_F32, weights), scalar("m.wo", CKPT_F32, weights),
                           bytes(CKPT_BLOB, NOTES_PREFIX "0",
                                 MODEL(T5_FILES ",\"dtypes\":{\"F16\":{\"wi\":\"F32\"}}"))};
    save(pieces, COUNT_OF(pieces));
    cr_assert_eq(chosen_for("m.wi", CKPT_F32, CKPT_F16), CKPT_F32);
    cr_assert_eq(chosen_for("m.wi", CKPT_F32, CKPT_BF16), CKPT_BF16);
    cr_assert_eq(chosen_for("m.wo", CKPT_F32, CKPT_F16), CKPT_F16);
}

Test(export, notes_without_dtypes_leave_a_cast_to_the_config)
{
    ckpt_piece pieces[] = {scalar("m.wi", CKPT_F32, weights), scalar("m.wo", CKPT_F32, weights),
                           bytes(CKPT_BLOB, NOTES_PREFIX "0", MODEL(T5_FILES))};
    save(pieces, COUNT_OF(pieces));
    cr_assert_eq(chosen_for("m.wi", CKPT_F32, CKPT_F16), CKPT_F16);
    cr_assert_eq(chosen_for("m.wo", CKPT_F32, CKPT_F16), CKPT_F32);
    cr_assert_eq(chosen_for("m.wo", CKPT_F32, CKPT_BF16), CKPT_BF16);
}
