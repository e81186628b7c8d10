/* Numbers, sizes, durations, metrics and rules, from text. */
#include "tools/cli/parse.h"

#include "tools/cli/failure.h"

#include <errno.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char digits[] = "0123456789";

/* Reads digits up to the character `end`. */
static bool read_count(int64_t *count, const char *text, char end)
{
    size_t size = strspn(text, digits);
    errno = 0;
    *count = strtoll(text, NULL, 10);
    return size > 0 && text[size] == end && errno == 0;
}

int parse_count(int64_t *count, const char *what, const char *text)
{
    if (!read_count(count, text, '\0'))
        return misused("%s: '%.200s' is not a whole number from 0 to 2^63 - 1", what, text);
    return DONE;
}

typedef struct unit {
    const char *name;
    int64_t factor;
} unit;

/* Reads a decimal and one of `units`, which end at a NULL name. */
static bool read_quantity(int64_t *out, const char *text, const unit *units,
                          int (*compare)(const char *, const char *))
{
    const char *name = text + strspn(text, digits);
    if (name == text)
        return false;
    if (name[0] == '.' && strspn(name + 1, digits) > 0)
        name += 1 + strspn(name + 1, digits);
    if (name[0] == ' ' && name[1])
        name++;
    for (; units->name; units++) {
        if (compare(name, units->name) != 0)
            continue;
        long double value = strtold(text, NULL) * (long double)units->factor;
        if (value > 0x1p62L || (units->factor == 1 && value != floorl(value)))
            return false;
        *out = llroundl(value);
        return *out > 0 || value == 0;
    }
    return false;
}

int parse_size(int64_t *bytes, const char *what, const char *text)
{
    static const unit units[] = {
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
    if (!read_quantity(bytes, text, units, strcasecmp))
        return misused("%s: '%.200s' is not a size, such as 4GB or 512MiB", what, text);
    return DONE;
}

int parse_duration(int64_t *ms, const char *what, const char *text)
{
    static const unit units[] = {
        {"ms", 1},      {"s", 1000},     {"m", 60000},     {"min", 60000},
        {"h", 3600000}, {"d", 86400000}, {"w", 604800000}, {NULL, 0},
    };
    /* Case counts here: "1M" may have been meant as a month. */
    if (!read_quantity(ms, text, units, strcmp))
        return misused("%s: '%.200s' is not a duration, such as 30s, 10m, 12h or 7d", what, text);
    return DONE;
}

int parse_float_dtype(ckpt_dtype *dtype, const char *text)
{
    static const struct {
        ckpt_dtype dtype;
        const char *names[3];
    } types[] = {
        {CKPT_F16, {"f16", "fp16", "float16"}},
        {CKPT_BF16, {"bf16", "bfloat16"}},
        {CKPT_F32, {"f32", "fp32", "float32"}},
        {CKPT_F64, {"f64", "fp64", "float64"}},
    };
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        *dtype = types[i].dtype;
        for (size_t n = 0; n < 3 && types[i].names[n]; n++)
            if (strcasecmp(text, types[i].names[n]) == 0)
                return DONE;
    }
    return misused("--dtype: '%.200s' is not f16, bf16, f32 or f64", text);
}

static int parse_metric(ckpt_metric *metric, char *text)
{
    char *equals = strrchr(text, '=');
    if (!equals || equals == text)
        return misused("metric '%.200s' is not NAME=VALUE", text);
    const char *number = equals + 1;
    char *end = NULL;
    errno = 0;
    double value = strtod(number, &end);
    /* strtod would also take leading space, hexadecimal and "nan(...)". */
    if (end == number || *end || strpbrk(number, " \t\n\v\f\rxX("))
        return misused("metric '%.200s': '%.200s' is not a number", text, number);
    if (errno == ERANGE && isinf(value))
        return misused("metric '%.200s': '%.200s' is too large for a double", text, number);
    *equals = '\0';
    *metric = (ckpt_metric){.name = text, .value = value};
    return DONE;
}

int parse_metrics(ckpt_metric *metrics, char *const *texts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        NEED(parse_metric(&metrics[i], texts[i]));
    return DONE;
}

/* Reads ":min|max:K[:FROM_STEP]" to the end of the text. */
static bool read_ranking(ckpt_rule *rule, const char *text)
{
    bool lowest = strncmp(text, ":min:", 5) == 0;
    if (!lowest && strncmp(text, ":max:", 5) != 0)
        return false;
    const char *count = text + 5;
    const char *from = strchr(count, ':');
    rule->kind = lowest ? CKPT_KEEP_LOWEST : CKPT_KEEP_HIGHEST;
    rule->from_step = 0;
    return read_count(&rule->count, count, from ? ':' : '\0') &&
           (!from || read_count(&rule->from_step, from + 1, '\0'));
}

int parse_best_rule(ckpt_rule *rule, char *text)
{
    for (char *colon = strchr(text, ':'); colon; colon = strchr(colon + 1, ':')) {
        if (colon > text && read_ranking(rule, colon)) {
            *colon = '\0';
            rule->metric = text;
            return DONE;
        }
    }
    return misused("--keep-best: '%.200s' is not METRIC:min|max:K[:FROM_STEP]", text);
}

int parse_run_and_step(int64_t *step, char *text)
{
    char *at = strchr(text, '@');
    if (!at || at == text || !read_count(step, at + 1, '\0'))
        return misused(
            "'%.200s' is not RUN@STEP with a whole number from 0 to 2^63 - 1 as the step", text);
    *at = '\0';
    return DONE;
}
