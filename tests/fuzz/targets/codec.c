/* A stored chunk, after a byte each for a dtype and its codec, and two for its raw size. The same
 * bytes are also taken as a raw chunk, to be encoded, as a delta, and as two versions of a chunk.
 */
#include "engine/chunk/codec.h"
#include "engine/chunk/delta.h"
#include "engine/chunk/planes.h"
#include "tests/fuzz/harness/fuzz.h"

/* Kept, as a thread's is, so that a failure has to leave it fit for the next chunk. */
static struct coder *the_coder(void)
{
    static struct coder *kept;
    if (!kept)
        require_ok(coder_new(&kept));
    return kept;
}

static enum codec_id encode(struct buffer *out, ckpt_dtype dtype, ckpt_bytes raw)
{
    struct encoded encoded;
    require_ok(coder_encode(the_coder(), &encoded, dtype, raw.data, raw.size, NULL));
    require(encoded.size <= raw.size);
    for (size_t i = 0; i < encoded.part_count; i++)
        seed_put(out, encoded.parts[i]);
    return encoded.codec;
}

static void seed(struct buffer_list *seeds)
{
    static const ckpt_dtype dtypes[] = {CKPT_DTYPE_NONE, CKPT_I8, CKPT_BF16, CKPT_F32, CKPT_F64};
    uint8_t raw[1027];
    for (size_t i = 0; i < sizeof raw; i++) {
        unsigned noise = checksum_of(&i, sizeof i).bytes[0];
        raw[i] = (uint8_t)(i % 4 == 0   ? 0
                           : i % 4 == 1 ? noise
                                        : (unsigned)__builtin_ctz(noise | 256));
    }
    for (size_t i = 0; i < 2 * COUNT_OF(dtypes); i++) {
        if (i == COUNT_OF(dtypes))
            memset(raw, 0, sizeof raw / 2); /* runs, which tiers leave to zstd */
        ckpt_dtype dtype = dtypes[i % COUNT_OF(dtypes)];
        struct buffer *added = seeds_add(seeds);
        buffer_put(added, (uint8_t[]){dtype, 0, sizeof raw % 256, sizeof raw / 256}, 4);
        uint8_t codec = encode(added, dtype, (ckpt_bytes){raw, sizeof raw});
        added->data[1] = codec;
    }
}

/* Decoding over two different fillings shows any byte that it leaves alone. */
static bool decode(struct buffer *out, size_t raw_size, unsigned codec, ckpt_bytes stored)
{
    uint8_t *zeros = mem_alloc(raw_size, 1), *ones = memset(mem_alloc(raw_size, 1), 0xff, raw_size);
    int rc = coder_decode(the_coder(), zeros, raw_size, codec, stored.data, stored.size);
    require(rc == coder_decode(the_coder(), ones, raw_size, codec, stored.data, stored.size));
    require(rc == CKPT_OK ? memcmp(zeros, ones, raw_size) == 0
                          : rc == (codec >= CODEC_COUNT ? CKPT_EVERSION : CKPT_ECORRUPT));
    buffer_put(out, zeros, raw_size);
    mem_free(zeros);
    mem_free(ones);
    return rc == CKPT_OK;
}

static void check_round_trip(ckpt_dtype dtype, ckpt_bytes raw)
{
    struct buffer stored = {0}, again = {0};
    enum codec_id codec = encode(&stored, dtype, raw);
    require(decode(&again, raw.size, codec, (ckpt_bytes){stored.data, stored.size}));
    require(memcmp(again.data, raw.data, raw.size) == 0);
    buffer_free(&stored);
    buffer_free(&again);
}

static void check_kernels_agree(struct planes_layout layout, ckpt_bytes raw)
{
    size_t count = raw.size / layout.width;
    struct arena arena = {0};
    uint8_t *fast[PLANES_MAX], *plain[PLANES_MAX];
    for (unsigned p = 0; p < layout.width; p++) {
        fast[p] = arena_alloc(&arena, count, 1);
        plain[p] = arena_alloc(&arena, count, 1);
    }
    planes_split(fast, raw.data, count, layout);
    planes_split_portable(plain, raw.data, 0, count, layout);
    for (unsigned p = 0; p < layout.width; p++)
        require(memcmp(fast[p], plain[p], count) == 0);
    uint8_t *merged = arena_alloc(&arena, count, layout.width);
    planes_merge(merged, (const uint8_t *const *)plain, count, layout);
    require(memcmp(merged, raw.data, count * layout.width) == 0);
    merged = arena_alloc(&arena, count, layout.width);
    planes_merge_portable(merged, (const uint8_t *const *)fast, 0, count, layout);
    require(memcmp(merged, raw.data, count * layout.width) == 0);
    arena_free(&arena);
}

static void check_deltas(size_t width, size_t raw_size, ckpt_bytes input)
{
    uint8_t *bytes = mem_alloc(raw_size, 1), *zeros = mem_alloc(raw_size, 1);
    if (delta_apply(bytes, raw_size, input))
        require(delta_revert(bytes, raw_size, input) && memcmp(bytes, zeros, raw_size) == 0);
    mem_free(bytes);
    mem_free(zeros);

    size_t half = input.size / 2 / width * width;
    const uint8_t *before = input.data, *after = before + half;
    uint8_t *delta = mem_alloc(4 * half + DELTA_SLACK_BYTES, 1);
    size_t size =
        delta_make(delta, 4 * half + 2, (struct delta_versions){before, after, half, width});
    bytes = memcpy(mem_alloc(half, 1), before, half);
    require(size > 0 && delta_apply(bytes, half, (ckpt_bytes){delta, size}) &&
            memcmp(bytes, after, half) == 0);
    mem_free(bytes);
    mem_free(delta);
}

static bool run(ckpt_bytes input)
{
    unsigned dtype = fuzz_byte(&input) % (CKPT_F6_E3M2 + 1),
             codec = fuzz_byte(&input) % (CODEC_COUNT + 1);
    size_t raw_size = fuzz_byte(&input);
    raw_size += 256 * (size_t)fuzz_byte(&input);
    if (input.size == 0)
        return false;
    check_round_trip(dtype, input);
    check_deltas(1U << dtype % 4, raw_size, input);
    check_kernels_agree((struct planes_layout){1U << dtype % 4, dtype % 4 > 0 && dtype / 4 % 2},
                        input);
    struct buffer raw = {0};
    bool valid = decode(&raw, raw_size, codec, input);
    buffer_free(&raw);
    return valid;
}

const struct fuzz_target fuzz_codec = {"codec", seed, run};
