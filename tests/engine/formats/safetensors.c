/* The safetensors header: what is accepted, what is refused and why, and what is written. */
#include "engine/formats/safetensors.h"
#include "tests/support/scratch.h"

#include <stdlib.h>

#define TENSOR(name, dtype, shape, range) \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" range "]}"

static struct safetensors_header header;
static struct arena memory;

static void clean_up(void)
{
    safetensors_header_free(&header);
    arena_free(&memory);
}

TestSuite(safetensors, .fini = clean_up);

static int parse_bytes(const char *json, size_t size)
{
    clean_up();
    return safetensors_parse(&header, &memory, json, size);
}

static int parse(const char *json)
{
    return parse_bytes(json, strlen(json));
}

Test(safetensors, orders_tensors_by_their_data_not_by_their_keys)
{
    expect_ok(parse(scratch_format("{%s,%s,\r\n %s,%s}   ", TENSOR("late", "I16", "2,3", "8,20"),
                                   TENSOR("scalar", "F64", "", "0,8"),
                                   TENSOR("nothing", "F32", "4,0", "8,8"),
                                   TENSOR("caf\\u00e9", "F6_E2M3", "4", "20,23"))));
    const char *names[] = {"scalar", "nothing", "late", "caf\xc3\xa9"};
    cr_assert_eq(header.tensors.count, COUNT_OF(names));
    for (size_t i = 0; i < COUNT_OF(names); i++)
        cr_assert_str_eq(header.tensors.items[i].name, names[i]);
    const struct header_tensor *late = &header.tensors.items[2];
    cr_assert(late->dtype == CKPT_I16 && late->ndim == 2 && late->shape[1] == 3);
    cr_assert(late->offset == 8 && late->size == 12 && header.data_size == 23);
}

Test(safetensors, accepts_a_file_without_tensors_or_with_null_metadata)
{
    expect_ok(parse("{}"));
    expect_ok(parse("{\"__metadata__\":null}"));
    cr_assert(header.tensors.count == 0 && header.notes.count == 0 && header.data_size == 0);
}

Test(safetensors, refuses_each_malformation_with_its_cause)
{
    static const char *const cases[][2] = {
        {"", "not a JSON object"},
        {"[]", "not a JSON object"},
        {"{", "a key expected, but the text ends"},
        {"{} x", "the end expected"},
        {"{\"a\" 1}", "':' expected"},
        {"{\"a\":1}", "tensor 'a': its description is not"},
        {"{\"\xff\":{}}", "malformed JSON"},
        {"{\"a\\u0000b\":{}}", "NUL"},
        {"{\"a\":{}}", "\"dtype\" is missing"},
        {"{\"a\":{\"dtype\":\"U8\"}}", "\"shape\" is missing"},
        {"{\"a\":{\"dtype\":\"U8\",\"dtype\":\"I8\"}}", "duplicate"},
        {"{" TENSOR("a", "U8", "1", "0,1") ",}", "a key expected, not '}'"},
        {"{" TENSOR("a", "U8", "1", "0,1") TENSOR("b", "U8", "1", "1,2") "}", "',' or '}'"},
        {"{" TENSOR("a", "U8", "1", "0,1") "," TENSOR("\\u0061", "U8", "1", "1,2") "}",
         "duplicate key 'a'"},
        {"{" TENSOR("a", "Q4", "1", "0,1") "}", "unknown dtype 'Q4'"},
        {"{" TENSOR("a", "u8", "1", "0,1") "}", "unknown dtype 'u8'"},
        {"{" TENSOR("a", "C128", "1", "0,16") "}", "unknown dtype 'C128'"},
        {"{" TENSOR("a", "U8", "-1", "0,1") "}", "whole numbers"},
        {"{" TENSOR("a", "U8", "1.0", "0,1") "}", "whole numbers"},
        {"{" TENSOR("a", "U8", "18446744073709551617", "0,1") "}", "too big"},
        {"{" TENSOR("a", "U8", "4294967296,4294967296", "0,0") "}", "overflows"},
        {"{" TENSOR("a", "U8", "0,4294967296,4294967296", "0,0") "}", "overflows"},
        {"{" TENSOR("a", "F4", "3", "0,2") "}", "whole bytes"},
        {"{" TENSOR("a", "F32", "2", "0,4") "}", "needs 8 bytes, but its range holds 4"},
        {"{" TENSOR("a", "U8", "1", "1,0") "}", "a start and an end"},
        {"{" TENSOR("a", "U8", "1", "0,1,2") "}", "a start and an end"},
        {"{" TENSOR("a", "U8", "1", "3,4") "}", "a hole of 3 bytes lies before tensor 'a'"},
        {"{" TENSOR("a", "U8", "2", "0,2") "," TENSOR("b", "U8", "2", "1,3") "}",
         "'a' and 'b' overlap"},
        {"{\"__metadata__\":{\"step\":1}}", "the value of 'step' is not a string"},
        {"{\"__metadata__\":{\"k\":\"1\",\"k\":\"2\"}}", "duplicate key 'k'"},
        {"{\"__metadata__\":[]}", "__metadata__: malformed"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_error(parse(cases[i][0]), CKPT_EINVAL, cases[i][1]);
}

static const char *repeat(const char *text, size_t count)
{
    struct buffer out = {0};
    while (count-- > 0)
        buffer_put(&out, text, strlen(text));
    const char *kept = scratch_format("%s", buffer_text(&out));
    buffer_free(&out);
    return kept;
}

static int parse_tensor(size_t name_size, size_t ndim)
{
    return parse(scratch_format("{" TENSOR("%s", "U8", "%s1", "0,1") "}", repeat("n", name_size),
                                repeat("1,", ndim - 1)));
}

Test(safetensors, takes_input_at_its_limits_and_refuses_more)
{
    expect_ok(parse_tensor(CKPT_MAX_NAME_BYTES, CKPT_MAX_DIMS));
    expect_error(parse_tensor(CKPT_MAX_NAME_BYTES + 1, 1), CKPT_ELIMIT, "limit of 4096 bytes");
    expect_error(parse_tensor(1, CKPT_MAX_DIMS + 1), CKPT_ELIMIT, "33 dimensions");
    expect_error(parse_tensor(1, MIB), CKPT_ELIMIT, "limit of 1 MiB");
    expect_error(parse(scratch_format("{\"w\":%s", repeat("[", 2049))), CKPT_ELIMIT, "2048 levels");
    expect_ok(parse(scratch_format("{\"__metadata__\":{\"k\":\"%s\"}}", repeat("x", 2 * MIB))));
    cr_assert_eq(header.notes.items[0].quoted_size, 2 * MIB + 2);
}

Test(safetensors, a_file_holds_200000_tensors_or_20_mb_of_names_and_shapes)
{
    struct header_tensor tensor = {.name = "w", .dtype = CKPT_U8};
    struct header_counts counts = {.tensors = 199999};
    cr_assert(header_counts_add(&counts, &tensor));
    cr_assert_not(header_counts_add(&counts, &tensor));
    tensor.ndim = 2;
    counts = (struct header_counts){.listed_bytes = 20000000 - 17};
    cr_assert(header_counts_add(&counts, &tensor));
    counts.listed_bytes -= 16;
    cr_assert_not(header_counts_add(&counts, &tensor));
}

Test(safetensors, checks_the_length_against_the_file)
{
    struct {
        uint64_t length;
        char json[8];
    } start = {100000000, "{"};
    size_t size = 0;
    expect_ok(safetensors_header_size(&size, &start, 100000008));
    cr_assert_eq(size, 100000000);
    expect_error(safetensors_header_size(&size, &start, 100000007), CKPT_EINVAL, "truncated");
    expect_error(safetensors_header_size(&size, &start, 5), CKPT_EINVAL, "truncated");
    start.length++;
    expect_error(safetensors_header_size(&size, &start, 1 << 30), CKPT_ELIMIT, "100 MB");

    expect_ok(parse("{" TENSOR("a", "U8", "5", "0,5") "}"));
    expect_ok(safetensors_check_size(&header, 56, 69));
    expect_error(safetensors_check_size(&header, 56, 68), CKPT_EINVAL, "truncated");
    expect_error(safetensors_check_size(&header, 56, 71), CKPT_EINVAL, "2 trailing bytes");
}

static const char sample[] =
    "{\"__metadata__\":{\"a\\\"b\":\"\\u0000\\n\",\"format\":\"pt\"}," TENSOR(
        "w\\\\\\n", "BF16", "2,3", "0,12") "," TENSOR("s", "BOOL", "", "12,13") "}";

Test(safetensors, writes_what_it_read_padded_to_eight_bytes)
{
    expect_ok(parse(sample));
    struct buffer json = {0};
    expect_ok(safetensors_encode(&json, &header));
    cr_assert_eq(json.size, round_up(strlen(sample), 8));
    cr_assert_str_eq(buffer_text(&json), scratch_format("%-*s", (int)json.size, sample));
    buffer_free(&json);
}

Test(safetensors, refuses_to_write_what_the_format_cannot_hold)
{
    struct buffer json = {0};
    expect_ok(VEC_PUSH(&header.tensors, (struct header_tensor){.name = "z", .dtype = CKPT_C128}));
    expect_error(safetensors_encode(&json, &header), CKPT_EUNSUPPORTED, "'z' is complex128");
    header.tensors.items[0] = (struct header_tensor){.name = "__metadata__", .dtype = CKPT_U8};
    expect_error(safetensors_encode(&json, &header), CKPT_EUNSUPPORTED, "'__metadata__'");
    buffer_free(&json);
}

Test(safetensors, a_damaged_header_is_refused_or_still_tiles_its_data)
{
    char text[sizeof sample - 1];
    for (size_t size = 0; size < sizeof text; size++)
        cr_assert_eq(parse_bytes(sample, size), CKPT_EINVAL, "cut at %zu", size);
    srand(1);
    for (int round = 0; round < 5000; round++) {
        memcpy(text, sample, sizeof text);
        text[(size_t)rand() % sizeof text] = (char)rand();
        if (parse_bytes(text, sizeof text) == CKPT_OK)
            cr_assert(header.tensors.count == 2 && header.data_size == 13, "round %d", round);
    }
}
