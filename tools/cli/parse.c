/* Numbers, sizes, durations, metrics and rules, from text. */
#include "tools/cli/parse.h"

#include "tools/cli/failure.h"

#include <chunkpoint/bindings.h>
#include <errno.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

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

static int as_usage(int ckpt_result, const char *what)
{
    return ckpt_result == CKPT_OK ? DONE : misused("%s: %s", what, ckpt_error_message());
}

int parse_size(int64_t *bytes, const char *what, const char *text)
{
    return as_usage(ckpt_size_parse(bytes, text), what);
}

int parse_duration(int64_t *ms, const char *what, const char *text)
{
    return as_usage(ckpt_duration_parse(ms, text), what);
}

int parse_float_dtype(ckpt_dtype *dtype, const char *text)
{
    return as_usage(ckpt_cast_parse(dtype, text), "--dtype");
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
