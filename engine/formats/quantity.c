/* Parsing sizes such as "4GB" and durations such as "10m". */
#include "base/error.h"

#include <chunkpoint/bindings.h>
#include <math.h>
#include <string.h>
#include <strings.h>

struct unit {
    const char *name;
    int64_t factor;
};

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

/* Gives what follows the number. strtold would go by the host's locale, which may want a comma. */
static const char *read_decimal(long double *value, const char *text)
{
    long double digits = 0, divisor = 1;
    for (; is_digit(*text); text++)
        digits = digits * 10 + (*text - '0');
    if (text[0] == '.' && is_digit(text[1])) {
        for (text++; is_digit(*text); text++) {
            digits = digits * 10 + (*text - '0');
            divisor *= 10;
        }
    }
    *value = digits / divisor;
    return text;
}

/* Reads a decimal and one of `units`, which end at a NULL name. */
static bool read_quantity(int64_t *out, const char *text, const struct unit *units,
                          int (*compare)(const char *, const char *))
{
    if (!is_digit(*text))
        return false;
    long double value;
    const char *name = read_decimal(&value, text);
    if (name[0] == ' ' && name[1])
        name++;
    while (units->name && compare(name, units->name) != 0)
        units++;
    value *= (long double)units->factor;
    if (!units->name || !(value <= 0x1p62L) || (units->factor == 1 && value != floorl(value)))
        return false;
    *out = llroundl(value);
    return *out > 0 || value == 0;
}

int ckpt_size_parse(int64_t *bytes, const char *text)
{
    /* A bare "G" is a power of 1024 to most programs, and of 1000 to others. */
    static const struct unit units[] = {
        {"", 1},
        {"B", 1},
        {"kB", 1000},
        {"MB", 1000000},
        {"GB", 1000000000},
        {"TB", 1000000000000},
        {"PB", 1000000000000000},
        {"KiB", 1LL << 10},
        {"MiB", 1LL << 20},
        {"GiB", 1LL << 30},
        {"TiB", 1LL << 40},
        {"PiB", 1LL << 50},
        {NULL, 0},
    };
    if (!bytes || !text)
        return fail(CKPT_EINVAL, "a size needs its text and a place for the result");
    if (!read_quantity(bytes, text, units, strcasecmp))
        return fail(CKPT_EINVAL, "'%.200s' is not a size, such as 4GB or 512MiB", text);
    return CKPT_OK;
}

int ckpt_duration_parse(int64_t *ms, const char *text)
{
    static const struct unit units[] = {
        {"ms", 1},      {"s", 1000},     {"m", 60000},     {"min", 60000},
        {"h", 3600000}, {"d", 86400000}, {"w", 604800000}, {NULL, 0},
    };
    if (!ms || !text)
        return fail(CKPT_EINVAL, "a duration needs its text and a place for the result");
    /* Case counts here: "1M" may have been meant as a month. */
    if (!read_quantity(ms, text, units, strcmp))
        return fail(CKPT_EINVAL, "'%.200s' is not a duration, such as 30s, 10m, 12h or 7d", text);
    return CKPT_OK;
}
