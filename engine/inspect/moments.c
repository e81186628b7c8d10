/* Values are widened to doubles a block at a time. The loops have a fixed length, so that the
 * compiler vectorises them, and only a block that is short or not finite is taken value by value.
 */
#include "engine/inspect/moments.h"

#include "base/memory.h"
#include "engine/formats/cast.h"
#include "engine/tensor/nan.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum {
    BLOCK = 1024,
    LANES = 8
};

bool dtype_is_numeric(ckpt_dtype dtype)
{
    return ckpt_dtype_bits(dtype) >= 8;
}

bool dtype_is_complex(ckpt_dtype dtype)
{
    return dtype == CKPT_C64 || dtype == CKPT_C128;
}

size_t dtype_part_bytes(ckpt_dtype dtype)
{
    return ckpt_dtype_bits(dtype) / (dtype_is_complex(dtype) ? 16 : 8);
}

/* ---- Widening ---- */

static double small_floats[CKPT_F8_E5M2FNUZ - CKPT_F8_E4M3 + 1][256];

static float halves[1 << 16];

static double small_float(ckpt_dtype dtype, uint8_t bits)
{
    if (nan_find(dtype, &bits, 1))
        return NAN;
    if (dtype == CKPT_F8_E8M0)
        return ldexp(1, bits - 127);
    int width = dtype == CKPT_F8_E4M3 || dtype == CKPT_F8_E4M3FNUZ ? 3 : 2;
    int bias = (64 >> width) - (dtype == CKPT_F8_E4M3 || dtype == CKPT_F8_E5M2);
    int exponent = (bits & 0x7f) >> width, mantissa = bits & ((1 << width) - 1);
    double size = dtype == CKPT_F8_E5M2 && exponent == 31 ? INFINITY
                  : exponent == 0                         ? ldexp(mantissa, 1 - bias - width)
                                  : ldexp(mantissa + (1 << width), exponent - bias - width);
    return bits & 0x80 ? -size : size;
}

static void tabulate_floats(void)
{
    uint16_t some[BLOCK];
    for (size_t first = 0; first < COUNT_OF(halves); first += BLOCK) {
        for (size_t i = 0; i < BLOCK; i++)
            some[i] = (uint16_t)(first + i);
        cast_elements(halves + first, CKPT_F32, some, CKPT_F16, BLOCK);
    }
    for (size_t kind = 0; kind < COUNT_OF(small_floats); kind++)
        for (size_t bits = 0; bits < COUNT_OF(*small_floats); bits++)
            small_floats[kind][bits] =
                small_float((ckpt_dtype)(CKPT_F8_E4M3 + kind), (uint8_t)bits);
}

INLINE float widen_bf16(uint16_t half)
{
    union {
        uint32_t bits;
        float value;
    } word = {(uint32_t)half << 16};
    return word.value;
}

#define WIDEN(type, convert)                                    \
    for (size_t i = 0; i < BLOCK; i++) {                        \
        type value;                                             \
        memcpy(&value, bytes + i * sizeof value, sizeof value); \
        out[i] = (double)(convert);                             \
    }                                                           \
    return

INLINE void widen_block(double *restrict out, ckpt_dtype dtype, const uint8_t *restrict bytes)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    switch (dtype) {
    case CKPT_BOOL:
    case CKPT_U8:
        WIDEN(uint8_t, value);
    case CKPT_I8:
        WIDEN(int8_t, value);
    case CKPT_U16:
        WIDEN(uint16_t, value);
    case CKPT_I16:
        WIDEN(int16_t, value);
    case CKPT_U32:
        WIDEN(uint32_t, value);
    case CKPT_I32:
        WIDEN(int32_t, value);
    case CKPT_U64:
        WIDEN(uint64_t, value);
    case CKPT_I64:
        WIDEN(int64_t, value);
    case CKPT_BF16:
        WIDEN(uint16_t, widen_bf16(value));
    case CKPT_F32:
    case CKPT_C64:
        WIDEN(float, value);
    case CKPT_F64:
    case CKPT_C128:
        WIDEN(double, value);
    case CKPT_F16:
        pthread_once(&once, tabulate_floats);
        WIDEN(uint16_t, halves[value]);
    default:
        pthread_once(&once, tabulate_floats);
        WIDEN(uint8_t, small_floats[dtype - CKPT_F8_E4M3][value]);
    }
}

/* Gives `count` parts from number `first` on, which is at most a block. */
INLINE void widen(double *out, struct elements elements, size_t first, size_t count)
{
    size_t width = dtype_part_bytes(elements.dtype);
    const uint8_t *bytes = elements.bytes + first * width;
    uint8_t padded[BLOCK * sizeof(double)];
    if (count < BLOCK) {
        memset(mempcpy(padded, bytes, count * width), 0, (BLOCK - count) * width);
        bytes = padded;
    }
    widen_block(out, elements.dtype, bytes);
}

/* ---- Summing ---- */

void moments_merge(struct moments *into, const struct moments *more)
{
    if (more->count > 0) {
        into->least = into->count > 0 && into->least < more->least ? into->least : more->least;
        into->most = into->count > 0 && into->most > more->most ? into->most : more->most;
    }
    into->count += more->count;
    into->sum += more->sum;
    into->squares += more->squares;
    into->nans += more->nans;
    into->infinities += more->infinities;
}

static void add_each(struct moments *moments, const double *values, size_t count)
{
    struct moments own = {.least = INFINITY, .most = -INFINITY};
    for (const double *value = values; value < values + count; value++) {
        own.nans += isnan(*value) != 0;
        own.infinities += isinf(*value) != 0;
        if (!isfinite(*value))
            continue;
        own.count++;
        own.sum += *value;
        own.squares += (long double)*value * *value;
        own.least = *value < own.least ? *value : own.least;
        own.most = *value > own.most ? *value : own.most;
    }
    moments_merge(moments, &own);
}

INLINE void add_block(struct moments *moments, const double *values, size_t count)
{
    double sums[LANES] = {0}, squares[LANES] = {0}, least[LANES], most[LANES];
    memcpy(least, values, sizeof least);
    memcpy(most, values, sizeof most);
    for (size_t first = 0; first < BLOCK; first += LANES) {
#pragma GCC unroll 2
        for (size_t lane = 0; lane < LANES; lane++) {
            double value = values[first + lane];
            sums[lane] += value;
            squares[lane] += value * value;
            least[lane] = least[lane] < value ? least[lane] : value;
            most[lane] = most[lane] > value ? most[lane] : value;
        }
    }
    for (size_t lane = 1; lane < LANES; lane++) {
        sums[0] += sums[lane];
        squares[0] += squares[lane];
        least[0] = least[0] < least[lane] ? least[0] : least[lane];
        most[0] = most[0] > most[lane] ? most[0] : most[lane];
    }
    if (count == BLOCK && isfinite(squares[0]))
        moments_merge(moments,
                      &(struct moments){BLOCK, sums[0], squares[0], least[0], most[0], 0, 0});
    else
        add_each(moments, values, count);
}

INLINE void add_blocks(struct moments *moments, struct elements elements, size_t parts)
{
    _Alignas(64) double values[BLOCK];
    for (size_t first = 0; first < parts; first += BLOCK) {
        size_t count = min_u64(BLOCK, parts - first);
        widen(values, elements, first, count);
        add_block(moments, values, count);
    }
}

/* ---- Comparing ---- */

/* Doubles cannot tell large integers apart. */
static size_t subtract_exactly(double *out, struct elements before, struct elements after,
                               size_t first, size_t count)
{
    size_t changed = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t old, new, sign = before.dtype == CKPT_I64 ? (uint64_t)1 << 63 : 0;
        memcpy(&old, before.bytes + (first + i) * sizeof old, sizeof old);
        memcpy(&new, after.bytes + (first + i) * sizeof new, sizeof new);
        out[i] = (new ^ sign) >= (old ^ sign) ? (double)(new - old) : -(double)(old - new);
        changed += new != old;
    }
    return changed;
}

/* The padding of a short block is the same on both sides. */
INLINE uint64_t subtract(double *restrict values, const double *restrict before)
{
    double changed[LANES] = {0}, all = 0;
    for (size_t first = 0; first < BLOCK; first += LANES) {
        for (size_t lane = 0; lane < LANES; lane++) {
            double old = before[first + lane], new = values[first + lane];
            changed[lane] += new != old ? 1 : 0;
            values[first + lane] = new - old;
        }
    }
    for (size_t lane = 0; lane < LANES; lane++)
        all += changed[lane];
    return (uint64_t)all;
}

static uint64_t subtract_each(double *values, const double *before, size_t count)
{
    uint64_t changed = 0;
    for (size_t i = 0; i < count; i++) {
        bool is_same = values[i] == before[i] || (isnan(values[i]) && isnan(before[i]));
        values[i] = is_same ? 0 : values[i] - before[i];
        changed += !is_same;
    }
    return changed;
}

/* Leaves each modulus in the real part. */
static uint64_t subtract_complex(double *values, const double *before, size_t count)
{
    uint64_t changed = 0;
    subtract_each(values, before, count);
    for (size_t i = 0; i + 1 < count; i += 2) {
        values[i] = isunordered(values[i], values[i + 1]) ? NAN : hypot(values[i], values[i + 1]);
        values[i + 1] = 0;
        changed += values[i] != 0;
    }
    return changed;
}

INLINE void compare_blocks(struct distance *distance, struct elements before, struct elements after,
                           size_t parts)
{
    bool is_large =
        before.dtype == after.dtype && (after.dtype == CKPT_I64 || after.dtype == CKPT_U64);
    _Alignas(64) double old[BLOCK], values[BLOCK];
    for (size_t first = 0; first < parts; first += BLOCK) {
        size_t count = min_u64(BLOCK, parts - first);
        uint64_t finite = distance->before.count;
        widen(old, before, first, count);
        widen(values, after, first, count);
        add_block(&distance->before, old, count);
        distance->changed += is_large ? subtract_exactly(values, before, after, first, count)
                             : dtype_is_complex(after.dtype) ? subtract_complex(values, old, count)
                             : distance->before.count - finite == count
                                 ? subtract(values, old)
                                 : subtract_each(values, old, count);
        add_block(&distance->differences, values, count);
    }
}

/* ---- For the processor at hand ---- */

#ifdef __x86_64__
#define WIDE __attribute__((target("avx2")))
#define HAS_WIDE __builtin_cpu_supports("avx2")
#else
#define WIDE
#define HAS_WIDE true
#endif

WIDE static void add_wide(struct moments *moments, struct elements elements, size_t parts)
{
    add_blocks(moments, elements, parts);
}

WIDE static void compare_wide(struct distance *distance, struct elements before,
                              struct elements after, size_t parts)
{
    compare_blocks(distance, before, after, parts);
}

void moments_add(struct moments *moments, struct elements elements, size_t parts)
{
    if (HAS_WIDE)
        add_wide(moments, elements, parts);
    else
        add_blocks(moments, elements, parts);
}

void distance_add(struct distance *distance, struct elements before, struct elements after,
                  size_t parts)
{
    if (HAS_WIDE)
        compare_wide(distance, before, after, parts);
    else
        compare_blocks(distance, before, after, parts);
}

void distance_merge(struct distance *into, const struct distance *more)
{
    moments_merge(&into->before, &more->before);
    moments_merge(&into->differences, &more->differences);
    into->changed += more->changed;
}
