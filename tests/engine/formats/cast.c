/* Casts, against the definition of each format rather than against other bit tricks. */
#include "engine/formats/cast.h"

#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

struct format {
    ckpt_dtype dtype;
    int fraction_bits, bias;
    uint16_t infinity;
};

static const struct format formats[] = {{CKPT_F16, 10, 15, 0x7c00}, {CKPT_BF16, 7, 127, 0x7f80}};

/* For positive codes. Infinity's gives the power of two that would come next. */
static double value_of(const struct format *type, unsigned code)
{
    int exponent = (int)(code >> type->fraction_bits);
    unsigned fraction = code & ((1U << type->fraction_bits) - 1);
    if (exponent == 0)
        return ldexp(fraction, 1 - type->bias - type->fraction_bits);
    return ldexp(fraction + (1U << type->fraction_bits),
                 exponent - type->bias - type->fraction_bits);
}

static uint16_t narrow(const struct format *type, float value)
{
    uint16_t code;
    cast_elements(&code, type->dtype, &value, CKPT_F32, 1);
    return code;
}

Test(cast, widens_every_16_bit_value_exactly)
{
    static uint16_t codes[1 << 16];
    static double values[1 << 16];
    for (unsigned code = 0; code < 1 << 16; code++)
        codes[code] = (uint16_t)code;
    for (const struct format *type = formats; type < formats + 2; type++) {
        cast_elements(values, CKPT_F64, codes, type->dtype, 1 << 16);
        unsigned wrong = 0;
        for (unsigned code = 0; code < 1 << 16; code++) {
            unsigned size = code & 0x7fff;
            double wanted = size < type->infinity ? value_of(type, size) : INFINITY;
            wrong += size > type->infinity ? !isnan(values[code]) : fabs(values[code]) != wanted;
            wrong += (signbit(values[code]) != 0) != code >> 15;
        }
        cr_assert_eq(wrong, 0);
    }
}

Test(cast, rounds_to_nearest_and_every_tie_to_even)
{
    for (const struct format *type = formats; type < formats + 2; type++) {
        for (unsigned code = 0; code < type->infinity; code++) {
            float exact = (float)value_of(type, code);
            float tie = (float)((value_of(type, code) + value_of(type, code + 1)) / 2);
            float values[] = {exact, -exact, nextafterf(tie, 0), tie, nextafterf(tie, INFINITY)};
            uint16_t wanted[] = {code, code | 0x8000, code, code + (code & 1), code + 1}, got[5];
            cast_elements(got, type->dtype, values, CKPT_F32, 5);
            if (memcmp(got, wanted, sizeof got) != 0)
                cr_assert_fail("%s, code %#x", ckpt_dtype_name(type->dtype), code);
        }
    }
}

Test(cast, rounds_f64_once)
{
    for (const struct format *type = formats; type < formats + 2; type++) {
        for (unsigned code = 0; code < type->infinity; code++) {
            double tie = (value_of(type, code) + value_of(type, code + 1)) / 2;
            double values[] = {nextafter(tie, 0), tie, nextafter(tie, INFINITY), 1e300, -1e-300};
            uint16_t wanted[] = {code, code + (code & 1), code + 1, type->infinity, 0x8000}, got[5];
            cast_elements(got, type->dtype, values, CKPT_F64, 5);
            if (memcmp(got, wanted, sizeof got) != 0)
                cr_assert_fail("%s, code %#x", ckpt_dtype_name(type->dtype), code);
        }
    }
}

Test(cast, keeps_infinities_and_nans_apart)
{
    uint32_t barely_nan = 0x7f800001, full_nan = 0xffffffff;
    float nans[2];
    memcpy(&nans[0], &barely_nan, sizeof(float));
    memcpy(&nans[1], &full_nan, sizeof(float));
    for (const struct format *type = formats; type < formats + 2; type++) {
        cr_assert_eq(narrow(type, -INFINITY), type->infinity | 0x8000);
        cr_assert_eq(narrow(type, 3.4028235e38F), type->infinity);
        cr_assert_gt(narrow(type, nans[0]) & 0x7fff, type->infinity);
        cr_assert_gt(narrow(type, nans[1]) & 0x7fff, type->infinity);
    }
}

Test(cast, writes_only_the_elements_asked_for_at_any_alignment)
{
    enum {
        COUNT = 1031
    };
    static uint8_t in[1 + COUNT * sizeof(double)], out[2 + COUNT * sizeof(float)];
    for (size_t i = 0; i < COUNT; i++)
        memcpy(in + 1 + i * sizeof(double), &(double){(double)i + 1e-12}, sizeof(double));
    memset(out, 0xaa, sizeof out);
    cast_elements(out + 1, CKPT_F32, in + 1, CKPT_F64, COUNT);
    cr_assert(out[0] == 0xaa && out[sizeof out - 1] == 0xaa);
    for (size_t i = 1; i < COUNT; i++) {
        float value;
        memcpy(&value, out + 1 + i * sizeof value, sizeof value);
        cr_assert_eq(value, (float)i);
    }
}
