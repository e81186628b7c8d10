/* Stored forms give back their bytes, shrink what can shrink, and are safe to read when damaged. */
#include "engine/chunk/codec.h"

#include "base/buffer.h"
#include "engine/chunk/tiered.h"
#include "tests/support/scratch.h"

#include <math.h>
#include <stdlib.h>
#include <zstd.h>

enum {
    CHUNK = CODEC_MAX_RAW_BYTES
};

static struct coder *coding;
static uint8_t data[CHUNK + 8];

static void set_up(void)
{
    expect_ok(coder_new(&coding));
}

static void tear_down(void)
{
    coder_free(coding);
}

TestSuite(codec, .init = set_up, .fini = tear_down);

static float weight(void)
{
    double u = 1 - drand48(), v = drand48();
    return (float)(0.02 * sqrt(-2 * log(u)) * cos(2 * M_PI * v));
}

/* Fills `data` with the top `width` bytes of f32 weights: 2 gives bf16. */
static void fill_weights(size_t width)
{
    for (size_t at = 0; at < sizeof data; at += width) {
        float value = weight();
        memcpy(data + at, (uint8_t *)&value + sizeof value - width, width);
    }
}

static void fill_noise(size_t size, unsigned mask)
{
    for (size_t i = 0; i < size; i++)
        data[i] = (uint8_t)(random() & mask);
}

/* Both sides get allocations of their exact size, so that a sanitizer sees any overrun. */
static int decode(const uint8_t *wanted, size_t raw_size, unsigned codec, const void *stored,
                  size_t stored_size)
{
    uint8_t *raw = mem_alloc(raw_size, 1), *copy = mem_alloc(stored_size, 1);
    if (stored)
        memcpy(copy, stored, stored_size);
    int rc = coder_decode(coding, raw, raw_size, codec, copy, stored_size);
    if (rc == CKPT_OK && wanted && memcmp(raw, wanted, raw_size) != 0)
        rc = fail(CKPT_EINVAL, "%zu bytes came back changed", raw_size);
    mem_free(raw);
    mem_free(copy);
    return rc;
}

static struct buffer encode(enum codec_id *codec, ckpt_dtype dtype, const uint8_t *raw, size_t size)
{
    struct encoded encoded;
    expect_ok(coder_encode(coding, &encoded, dtype, raw, size, NULL));
    struct buffer stored = {0};
    for (size_t i = 0; i < encoded.part_count; i++)
        buffer_put(&stored, encoded.parts[i].data, encoded.parts[i].size);
    cr_assert(stored.size == encoded.size && encoded.size <= size);
    *codec = encoded.codec;
    return stored;
}

/* Returns the stored size over the raw size. */
static double round_trip(ckpt_dtype dtype, const uint8_t *raw, size_t size)
{
    enum codec_id codec;
    struct buffer stored = encode(&codec, dtype, raw, size);
    expect_ok(decode(raw, size, codec, stored.data, stored.size));
    double ratio = (double)stored.size / (double)size;
    buffer_free(&stored);
    return ratio;
}

static void expect_ratio(ckpt_dtype dtype, double most)
{
    double ratio = round_trip(dtype, data, CHUNK);
    cr_assert_leq(ratio, most, "dtype %d is stored in %f, not %f", dtype, ratio, most);
}

Test(codec, every_dtype_comes_back_at_awkward_sizes_and_alignments)
{
    const size_t sizes[] = {1, 2, 7, 63, 64, 65, 127, 129, 511, 519, 4099, CHUNK - 1, CHUNK};
    const unsigned masks[] = {0, 0x83, 0xff};
    for (size_t m = 0; m < COUNT_OF(masks); m++) {
        fill_noise(sizeof data, masks[m]);
        for (ckpt_dtype dtype = CKPT_DTYPE_NONE; dtype <= CKPT_F6_E3M2; dtype++)
            for (size_t s = 0; s < COUNT_OF(sizes); s++)
                round_trip(dtype, data + (s + dtype) % 8, sizes[s]);
    }
}

Test(codec, planes_that_barely_shrink_leave_room_for_the_last_frame)
{
    for (size_t width = 1; width <= 8; width *= 2) {
        fill_noise(CHUNK, 0xff);
        memset(data, 0, CHUNK / 16);
        const ckpt_dtype dtypes[] = {[1] = CKPT_I8, [2] = CKPT_I16, [4] = CKPT_I32, [8] = CKPT_I64};
        expect_ratio(dtypes[width], 0.96);
    }
}

Test(codec, weights_shrink_to_about_their_entropy)
{
    fill_weights(2);
    expect_ratio(CKPT_BF16, 0.668);
    fill_weights(4);
    expect_ratio(CKPT_F32, 0.834);
    expect_ratio(CKPT_C64, 0.834);
    for (size_t at = 0; at < CHUNK; at += 8)
        memcpy(data + at, &(double){weight() * M_PI}, 8);
    expect_ratio(CKPT_F64, 0.92);
    for (size_t i = 0; i < CHUNK; i++)
        data[i] = (uint8_t)lrintf(weight() * 1700); /* 7.1 bits, as when scaled to fill int8 */
    expect_ratio(CKPT_I8, 0.905);
}

Test(codec, bf16_values_cost_no_more_when_upcast_to_f32)
{
    fill_weights(4);
    for (size_t at = 0; at < CHUNK; at += 4)
        data[at] = data[at + 1] = 0;
    expect_ratio(CKPT_F32, 0.334);
}

Test(codec, rows_of_zeros_cost_next_to_nothing)
{
    enum {
        ROW = 768 * 4
    };
    for (size_t kept = 1; kept < 10; kept += 4) {
        fill_weights(4);
        for (size_t row = 0; row < CHUNK / ROW; row++)
            if (row % 10 >= kept)
                memset(data + row * ROW, 0, ROW);
        expect_ratio(CKPT_F32, (double)kept / 10 * 0.84 + 0.02);
    }
}

Test(codec, constants_masks_and_small_integers_almost_vanish)
{
    for (ckpt_dtype dtype = CKPT_DTYPE_NONE; dtype <= CKPT_F6_E3M2; dtype++)
        expect_ratio(dtype, 0.0001);
    for (size_t i = 0; i < CHUNK; i++)
        data[i] = i % 1024 <= i / 1024;
    expect_ratio(CKPT_BOOL, 0.01);
    for (size_t i = 0; i < CHUNK / 4; i++)
        memcpy(data + 4 * i, &(float){i % 1024 <= i / 1024 + 300}, 4);
    expect_ratio(CKPT_F32, 0.01);
    for (size_t i = 0; i < CHUNK / 8; i++)
        memcpy(data + 8 * i, &(int64_t){random() % 50000}, 8);
    expect_ratio(CKPT_I64, 0.251);
}

Test(codec, noise_is_handed_back_without_a_copy)
{
    fill_noise(CHUNK, 0xff);
    for (ckpt_dtype dtype = CKPT_DTYPE_NONE; dtype <= CKPT_F6_E3M2; dtype++) {
        struct encoded form;
        expect_ok(coder_encode(coding, &form, dtype, data, CHUNK, NULL));
        cr_assert(form.codec == CODEC_RAW && form.part_count == 1 && form.parts[0].data == data);
    }
}

static enum codec_id codec_for(ckpt_dtype dtype)
{
    enum codec_id codec;
    struct buffer stored = encode(&codec, dtype, data, CHUNK);
    expect_ok(decode(data, CHUNK, codec, stored.data, stored.size));
    buffer_free(&stored);
    return codec;
}

/* Exponents that are spread too evenly for tiers. */
static void fill_wide_bf16(void)
{
    fill_noise(CHUNK, 0xff);
    for (size_t at = 1; at < CHUNK; at += 2)
        data[at] &= 0x9f;
}

Test(codec, tiers_code_weights_and_leave_runs_and_even_spreads_to_zstd)
{
    fill_weights(2);
    cr_assert_eq(codec_for(CKPT_BF16), CODEC_TIERS);
    fill_weights(4);
    cr_assert_eq(codec_for(CKPT_F32), CODEC_TIERS);
    memset(data, 0, CHUNK / 4);
    cr_assert_eq(codec_for(CKPT_F32), CODEC_PLANES);
    fill_wide_bf16();
    cr_assert_eq(codec_for(CKPT_BF16), CODEC_PLANES);
}

Test(codec, a_byte_that_the_sample_misses_is_kept_wherever_it_lies)
{
    fill_weights(4);
    for (size_t at = 0; at < CHUNK; at += 4)
        data[at] = data[at + 1] = 0;
    const size_t places[] = {4 * 40, 4 * 16383 + 1, 4 * 16384, CHUNK / 2 + 3, CHUNK - 4, CHUNK - 1};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        data[places[i]] ^= 0x55;
        expect_ratio(CKPT_F32, 0.335);
        data[places[i]] ^= 0x55;
    }
}

Test(codec, an_encoding_that_does_not_pay_gives_up_within_its_slack)
{
    for (unsigned width = 1; width <= 8; width *= 2) {
        struct tiered_form form = {.layout = {.width = width}};
        for (unsigned p = 0; p < width; p++)
            for (; form.planes[p].depth < TIERS_MOST; form.planes[p].depth++)
                form.planes[p].tiers[form.planes[p].depth] =
                    (struct tier){3, {0, 1, 2, 3, 4, 5, 6, 7}};
        fill_noise(CHUNK, 0xf8);
        for (size_t size = 64; size <= CHUNK; size *= 4) {
            uint8_t *stored = mem_alloc(size + TIERED_SLACK_BYTES, 1);
            uint8_t *scratch = mem_alloc(TIERED_SCRATCH_BYTES, 1);
            cr_assert_eq(
                tiered_encode(stored, &(bool){false}, &form, (ckpt_bytes){data, size}, scratch), 0);
            mem_free(stored);
            mem_free(scratch);
        }
    }
}

Test(codec, frames_are_ordinary_zstd)
{
    static uint8_t exponents[CHUNK / 2];
    fill_wide_bf16();
    enum codec_id codec;
    struct buffer stored = encode(&codec, CKPT_BF16, data, CHUNK);
    const uint8_t header[] = {2, 1, 0, 0, 8, 0};
    cr_assert(codec == CODEC_PLANES && memcmp(stored.data, header, sizeof header) == 0);
    size_t start = 10 + CHUNK / 2;
    cr_assert_eq(ZSTD_decompress(exponents, CHUNK / 2, stored.data + start, stored.size - start),
                 CHUNK / 2);
    size_t same = 0;
    for (size_t i = 0; i < CHUNK / 2; i++)
        same += exponents[i] == (uint8_t)((data[2 * i] | data[2 * i + 1] << 8) >> 7);
    cr_assert_eq(same, CHUNK / 2);
    buffer_free(&stored);
}

/* 33 bytes: sixteen bf16 with the exponent 0x7f, and a tail. Releases to come must read it too. */
static const uint8_t documented[] = {2, 1, 16, 0, 0, 0, 1,  0,  0,  0,  0,  1,  2,    3,
                                     4, 5, 6,  7, 8, 9, 10, 11, 12, 13, 14, 15, 0x7f, 0xee};

Test(codec, a_form_written_from_the_manual_decodes)
{
    for (size_t i = 0; i < 16; i++) {
        data[2 * i] = (uint8_t)(0x80 | i / 2);
        data[2 * i + 1] = i % 2 ? 0xbf : 0x3f;
    }
    data[32] = 0xee;
    expect_ok(decode(data, 33, CODEC_PLANES, documented, sizeof documented));
}

Test(codec, malformed_forms_are_refused)
{
    const uint8_t changes[][2] = {{0, 0},  {0, 3},    {0, 16}, {1, 2},
                                  {2, 17}, {5, 0xff}, {6, 0},  {6, 2}};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        uint8_t form[sizeof documented];
        memcpy(form, documented, sizeof form);
        form[changes[i][0]] = changes[i][1];
        expect_error(decode(NULL, 33, CODEC_PLANES, form, sizeof form), CKPT_ECORRUPT, "planes");
    }
    const uint8_t rotated_bytes[] = {1, 1, 1, 0, 0, 0, 7};
    expect_error(decode(NULL, 33, CODEC_PLANES, rotated_bytes, 7), CKPT_ECORRUPT, "planes");
    expect_error(decode(NULL, 33, CODEC_RAW, data, 32), CKPT_ECORRUPT, "33 bytes");
    expect_error(decode(NULL, CHUNK + 1, CODEC_PLANES, data, 32), CKPT_ECORRUPT, "cannot be");
    expect_error(decode(NULL, 33, 200, data, 32), CKPT_EVERSION, "codec 200");
    struct encoded form;
    expect_error(coder_encode(coding, &form, CKPT_F32, data, CHUNK + 1, NULL), CKPT_ELIMIT,
                 "too large");
}

/* 69 bytes: 34 elements whose low byte is 9, and a tail. The high bytes are 0x40, except that
 * elements 1, 8 and 33 have 0x41, 0x43 and 0x77. */
/* clang-format off */
static const uint8_t documented_tiers[] = {
    2, 0,  255, 9,  2,  1, 0x40,  2, 0x41, 0x42, 0x43,  0xee,
    3, 0,  0xfd, 0xfe, 0xff, 0xff,  0xfd, 0xff, 0xff, 0xff,
    1, 0,  0xfb, 0xff, 0xff, 0xff,  0x02, 0, 0, 0,
    0x77};
/* clang-format on */

Test(codec, tiers_written_from_the_manual_decode)
{
    for (size_t i = 0; i < 34; i++) {
        data[2 * i] = 9;
        data[2 * i + 1] = i == 1 ? 0x41 : i == 8 ? 0x43 : i == 33 ? 0x77 : 0x40;
    }
    data[68] = 0xee;
    expect_ok(decode(data, 69, CODEC_TIERS, documented_tiers, sizeof documented_tiers));
}

Test(codec, malformed_tiers_are_refused)
{
    const uint8_t changes[][2] = {{0, 3},     {1, 2},   {4, 5},  {5, 0},  {5, 4},
                                  {12, 2},    {12, 35}, {13, 1}, {14, 0}, {14, 0xff},
                                  {21, 0x7f}, {22, 4},  {24, 0}};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        uint8_t form[sizeof documented_tiers];
        memcpy(form, documented_tiers, sizeof form);
        form[changes[i][0]] = changes[i][1];
        expect_error(decode(NULL, 69, CODEC_TIERS, form, sizeof form), CKPT_ECORRUPT, "tiers");
    }
}

static void expect_safe_when_damaged(ckpt_dtype dtype, size_t size)
{
    enum codec_id codec;
    struct buffer stored = encode(&codec, dtype, data, size);
    cr_assert_neq(codec, CODEC_RAW);
    size_t wrong = 0;
    for (size_t at = 0; at < stored.size; at++) {
        wrong += decode(NULL, size, codec, stored.data, at) != CKPT_ECORRUPT;
        for (unsigned bit = 0; bit < 8; bit++) {
            stored.data[at] ^= 1 << bit;
            int rc = decode(NULL, size, codec, stored.data, stored.size);
            wrong += rc != CKPT_OK && rc != CKPT_ECORRUPT; /* a checksum catches the others */
            stored.data[at] ^= 1 << bit;
        }
    }
    cr_assert_eq(wrong, 0, "dtype %d", dtype);
    size_t off = codec == CODEC_TIERS ? PLANES_MAX * TIER_GROUP : 1; /* less may be padding */
    cr_assert_eq(decode(NULL, size - off, codec, stored.data, stored.size), CKPT_ECORRUPT);
    cr_assert_eq(decode(NULL, size + off, codec, stored.data, stored.size), CKPT_ECORRUPT);
    expect_ok(decode(data, size, codec, stored.data, stored.size));
    buffer_put(&stored, "", 1);
    cr_assert_eq(decode(NULL, size, codec, stored.data, stored.size), CKPT_ECORRUPT);
    buffer_free(&stored);
}

Test(codec, every_truncation_is_refused_and_every_flipped_bit_is_safe)
{
    fill_weights(2);
    expect_safe_when_damaged(CKPT_BF16, 1201);
    fill_noise(3000, 0x07);
    expect_safe_when_damaged(CKPT_I8, 3000);
    expect_safe_when_damaged(CKPT_I32, 3002);
    memset(data + 1000, 0, 1000);
    expect_safe_when_damaged(CKPT_DTYPE_NONE, 3000);
    expect_safe_when_damaged(CKPT_I8, 3000);
    expect_safe_when_damaged(CKPT_F32, 3000);
    expect_safe_when_damaged(CKPT_I64, 3003);
}
