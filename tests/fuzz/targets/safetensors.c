/* The JSON of a safetensors header; the same bytes also serve as the start of a file. */
#include "engine/formats/safetensors.h"
#include "tests/fuzz/harness/fuzz.h"

static void seed(struct buffer_list *seeds)
{
    static const int64_t shape[] = {2, 4, 0};
    struct safetensors_header header = {0};
    require_ok(safetensors_encode(seeds_add(seeds), &header));
    require_ok(VEC_PUSH(&header.notes, (struct header_note){"format", "\"p\\u0074\"", 9}));
    require_ok(
        VEC_PUSH(&header.tensors, (struct header_tensor){"a.\"é\"", CKPT_BF16, 2, shape, 0, 16}));
    require_ok(safetensors_encode(seeds_add(seeds), &header));
    require_ok(
        VEC_PUSH(&header.tensors, (struct header_tensor){"empty", CKPT_I64, 3, shape, 16, 0}));
    require_ok(
        VEC_PUSH(&header.tensors, (struct header_tensor){"packed", CKPT_F4, 1, shape, 16, 1}));
    require_ok(
        VEC_PUSH(&header.tensors, (struct header_tensor){"scalar", CKPT_F32, 0, shape, 17, 4}));
    require_ok(safetensors_encode(seeds_add(seeds), &header));
    safetensors_header_free(&header);
}

static void check_tensors(const struct safetensors_header *header)
{
    uint64_t end = 0;
    VEC_EACH (tensor, &header->tensors) {
        require(tensor->ndim <= CKPT_MAX_DIMS && strlen(tensor->name) <= CKPT_MAX_NAME_BYTES);
        long double bits = ckpt_dtype_bits(tensor->dtype);
        for (uint32_t d = 0; d < tensor->ndim; d++)
            bits *= (long double)tensor->shape[d];
        require(tensor->offset == end && bits == 8 * (long double)tensor->size);
        require(!__builtin_add_overflow(end, tensor->size, &end));
    }
    require(end == header->data_size);
}

static bool rewrite(struct buffer *out, const void *json, size_t size)
{
    struct safetensors_header header = {0};
    struct arena arena = {0};
    bool valid = safetensors_parse(&header, &arena, json, size) == CKPT_OK;
    if (valid) {
        check_tensors(&header);
        require_ok(safetensors_encode(out, &header));
    }
    safetensors_header_free(&header);
    arena_free(&arena);
    return valid;
}

static bool run(ckpt_bytes input)
{
    size_t json_size;
    safetensors_stand_in(input.data, input.size);
    if (safetensors_header_size(&json_size, input.data, input.size) == CKPT_OK)
        require(json_size <= input.size - SAFETENSORS_LENGTH_BYTES);

    struct buffer once = {0}, twice = {0};
    bool valid = rewrite(&once, input.data, input.size);
    require(!valid || (rewrite(&twice, once.data, once.size) && fuzz_same(&once, &twice)));
    buffer_free(&once);
    buffer_free(&twice);
    return valid;
}

const struct fuzz_target fuzz_safetensors = {"safetensors", seed, run};
