/* Casts go through a block of F32. The loops have a fixed length and no branches, so that the
 * compiler vectorises them for any processor. */
#include "engine/formats/cast.h"

#include "base/memory.h"

#include <chunkpoint/bindings.h>
#include <fenv.h>
#include <string.h>
#include <strings.h>

enum {
    BLOCK = 512
};

union block {
    uint16_t halves[BLOCK];
    uint32_t bits[BLOCK];
    float floats[BLOCK];
    uint64_t wide_bits[BLOCK];
    double doubles[BLOCK];
};

union word {
    uint32_t bits;
    float value;
};

#define F32_INFINITY 0x7f800000
#define F16_INFINITY 0x7c00
#define F16_REBIAS ((127 - 15) << 23)

bool cast_supports(ckpt_dtype dtype)
{
    return dtype == CKPT_F16 || dtype == CKPT_BF16 || dtype == CKPT_F32 || dtype == CKPT_F64;
}

int cast_check(ckpt_dtype dtype)
{
    if (cast_supports(dtype))
        return CKPT_OK;
    const char *name = ckpt_dtype_name(dtype);
    return fail(CKPT_EINVAL, "cannot cast to %s: choose F16, BF16, F32 or F64",
                name ? name : "an unknown dtype");
}

/* The first is PyTorch's. */
static const char *const names[][3] = {[CKPT_F16] = {"float16", "f16", "fp16"},
                                       [CKPT_BF16] = {"bfloat16", "bf16"},
                                       [CKPT_F32] = {"float32", "f32", "fp32"},
                                       [CKPT_F64] = {"float64", "f64", "fp64"}};

const char *cast_torch_name(ckpt_dtype dtype)
{
    return names[dtype][0];
}

int ckpt_cast_parse(ckpt_dtype *dtype, const char *text)
{
    if (!dtype || !text)
        return fail(CKPT_EINVAL, "a dtype needs its text and a place for the result");
    const char *name = strncasecmp(text, "torch.", 6) == 0 ? text + 6 : text;
    for (ckpt_dtype each = CKPT_F16; each <= CKPT_F64; each++) {
        for (size_t i = 0; i < COUNT_OF(*names) && names[each][i]; i++) {
            if (strcasecmp(name, names[each][i]) == 0) {
                *dtype = each;
                return CKPT_OK;
            }
        }
    }
    return fail(CKPT_EINVAL, "'%.200s' is not f16, bf16, f32 or f64", text);
}

static inline uint32_t choose(bool first, uint32_t a, uint32_t b)
{
    uint32_t mask = -(uint32_t)first;
    return (a & mask) | (b & ~mask);
}

/* Drops the low `count` bits, to nearest with ties to even. A carry raises the exponent. */
static inline uint32_t round_off(uint32_t bits, unsigned count)
{
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static inline uint32_t widen_f16(uint32_t half)
{
    int32_t size = (int32_t)(half & 0x7fff);
    uint32_t normal = ((uint32_t)size << 13) + F16_REBIAS;
    union word subnormal = {.value = (float)size * 0x1p-24F};
    uint32_t bits = choose(size < 0x400, subnormal.bits, normal);
    return (half & 0x8000) << 16 | choose(size >= F16_INFINITY, bits | F32_INFINITY, bits);
}

static inline uint16_t narrow_to_f16(uint32_t bits)
{
    union word size = {.bits = bits & 0x7fffffff}, half = {.value = 0.5F};
    /* Floats just above 0.5 are 2^-24 apart, as F16's subnormals are, so adding it rounds. */
    union word sum = {.value = size.value + half.value};
    int32_t order = (int32_t)size.bits;
    uint32_t result = round_off(size.bits - F16_REBIAS, 13);
    result = choose(order < (127 - 14) << 23, sum.bits - half.bits, result);
    result = choose(order >= (127 + 16) << 23, F16_INFINITY, result);
    result = choose(order > F32_INFINITY, F16_INFINITY | 0x200, result);
    return (uint16_t)((bits >> 16 & 0x8000) | result);
}

static inline uint16_t narrow_to_bf16(uint32_t bits)
{
    bool nan = (int32_t)(bits & 0x7fffffff) > F32_INFINITY;
    return (uint16_t)choose(nan, bits >> 16 | 0x40, round_off(bits, 16));
}

/* Keeps 13 bits, and sets the last if anything was lost. F32 holds that exactly wherever a 16-bit
 * dtype has more than 0, so a second rounding to one gives what one rounding from F64 would. */
static inline float narrow_to_odd_f32(uint64_t bits)
{
    const uint64_t lost = (UINT64_C(1) << 40) - 1;
    union {
        uint64_t bits;
        double value;
    } odd = {(bits | ((bits & lost) + lost)) & ~lost};
    return (float)odd.value;
}

static void to_f32(union block *restrict out, const union block *restrict in, ckpt_dtype from,
                   ckpt_dtype to)
{
    if (from == CKPT_F16)
        for (size_t i = 0; i < BLOCK; i++)
            out->bits[i] = widen_f16(in->halves[i]);
    else if (from == CKPT_BF16)
        for (size_t i = 0; i < BLOCK; i++)
            out->bits[i] = (uint32_t)in->halves[i] << 16;
    else if (from == CKPT_F64 && to != CKPT_F32)
        for (size_t i = 0; i < BLOCK; i++)
            out->floats[i] = narrow_to_odd_f32(in->wide_bits[i]);
    else if (from == CKPT_F64)
        for (size_t i = 0; i < BLOCK; i++)
            out->floats[i] = (float)in->doubles[i];
    else
        memcpy(out->bits, in->bits, sizeof out->bits);
}

static void from_f32(union block *restrict out, const union block *restrict in, ckpt_dtype to)
{
    if (to == CKPT_F16)
        for (size_t i = 0; i < BLOCK; i++)
            out->halves[i] = narrow_to_f16(in->bits[i]);
    else if (to == CKPT_BF16)
        for (size_t i = 0; i < BLOCK; i++)
            out->halves[i] = narrow_to_bf16(in->bits[i]);
    else if (to == CKPT_F64)
        for (size_t i = 0; i < BLOCK; i++)
            out->doubles[i] = in->floats[i];
    else
        memcpy(out->bits, in->bits, sizeof out->bits);
}

void cast_through(void *out, const void *in, const ckpt_dtype *route, size_t length, size_t count)
{
    /* Threads inherit the host's settings, and a trainer may flush subnormals to zero. */
    fenv_t host;
    fegetenv(&host);
    fesetenv(FE_DFL_ENV);
    size_t in_size = ckpt_dtype_bits(route[0]) / 8;
    union block edge = {.doubles = {0}}, middle;
    for (size_t done = 0; done < count; done += BLOCK) {
        size_t now = min_u64(BLOCK, count - done);
        memcpy(&edge, (const uint8_t *)in + done * in_size, now * in_size);
        ckpt_dtype dtype = route[0];
        for (size_t i = 1; i < length; i++) {
            if (!route[i] || route[i] == dtype)
                continue;
            to_f32(&middle, &edge, dtype, route[i]);
            from_f32(&edge, &middle, dtype = route[i]);
        }
        size_t out_size = ckpt_dtype_bits(dtype) / 8;
        memcpy((uint8_t *)out + done * out_size, &edge, now * out_size);
    }
    fesetenv(&host);
}

void cast_elements(void *out, ckpt_dtype to, const void *in, ckpt_dtype from, size_t count)
{
    cast_through(out, in, (const ckpt_dtype[]){from, to}, 2, count);
}

int ckpt_cast(void *out, ckpt_dtype to, const void *in, ckpt_dtype from, size_t count)
{
    if (!cast_supports(to) || !cast_supports(from) || to == from)
        return fail(CKPT_EINVAL, "a cast is between two of F16, BF16, F32 and F64");
    if (count > 0 && (!out || !in))
        return fail(CKPT_EINVAL, "a cast needs both of its buffers");
    cast_elements(out, to, in, from, count);
    return CKPT_OK;
}
