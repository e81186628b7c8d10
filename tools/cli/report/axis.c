/* Ranges and ticks for values, steps, bytes and times. */
#include "tools/cli/report/axis.h"

#include <math.h>
#include <stdlib.h>

enum {
    INTERVALS = 5, /* the most between the ticks of one axis, give or take its ends */
    SECOND = 1000,
    MINUTE = 60 * SECOND,
    HOUR = 60 * MINUTE,
    DAY = 24 * HOUR
};

void axis_include(struct axis *axis, long double value)
{
    axis->low = axis->used ? fminl(axis->low, value) : value;
    axis->high = axis->used ? fmaxl(axis->high, value) : value;
    axis->used = true;
}

/* The smallest of 1, 2 or 5 times a power of ten that is at least `least`. */
static long double round_interval(long double least)
{
    long double power = powl(10, floorl(log10l(least)));
    if (least <= power)
        return power;
    if (least <= 2 * power)
        return 2 * power;
    return least <= 5 * power ? 5 * power : 10 * power;
}

static long double clock_interval(long double least_ms)
{
    static const int intervals[] = {
        SECOND,     2 * SECOND, 5 * SECOND,  15 * SECOND, 30 * SECOND, MINUTE,
        2 * MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE, HOUR,        2 * HOUR,
        3 * HOUR,   6 * HOUR,   12 * HOUR,   DAY,
    };
    for (size_t i = 0; i < sizeof intervals / sizeof *intervals; i++)
        if (intervals[i] >= least_ms)
            return intervals[i];
    return DAY * round_interval(least_ms / DAY);
}

/* With as many digits as tell it from its neighbours. */
static struct short_text label_number(long double value, long double interval)
{
    struct short_text label = {"0"};
    if (value == 0)
        return label;
    int digits = (int)(floorl(log10l(fabsl(value)) + 1e-9L) - floorl(log10l(interval) + 1e-9L)) + 1;
    snprintf(label.text, sizeof label.text, "%.*Lg", digits < 6 ? 6 : digits, value);
    return label;
}

static struct short_text label_step(long double value, long double interval)
{
    struct short_text label;
    const char *suffix = "";
    if (value > 0 && interval >= 1e6L) {
        value /= 1e6L;
        suffix = "M";
    } else if (value > 0 && interval >= 1e3L) {
        value /= 1e3L;
        suffix = "k";
    }
    snprintf(label.text, sizeof label.text, value < 1e9L ? "%.0Lf%s" : "%.4Lg%s", value, suffix);
    return label;
}

/* Ticks are round, so the zeros that line sizes up in a table are dropped. */
static struct short_text label_bytes(long double value)
{
    struct short_text size = show_size((uint64_t)fminl(value, 0x1p63L));
    char *unit = NULL;
    double number = strtod(size.text, &unit);
    struct short_text label;
    snprintf(label.text, sizeof label.text, "%g%.3s", number, unit);
    return label;
}

static struct short_text label_tick(enum axis_kind kind, long double value, long double interval)
{
    if (kind == AXIS_STEPS)
        return label_step(value, interval);
    if (kind == AXIS_BYTES)
        return label_bytes(value);
    if (kind != AXIS_TIME_MS)
        return label_number(value, interval);
    if (interval < MINUTE)
        return show_time_as((int64_t)value, "%H:%M:%S");
    return show_time_as((int64_t)value, interval < DAY ? "%b %d %H:%M" : "%Y-%m-%d");
}

static void add_tick(struct axis *axis, long double value, long double interval)
{
    axis->ticks[axis->tick_count].value = value;
    axis->ticks[axis->tick_count++].label = label_tick(axis->kind, value, interval);
}

/* Ticks at 1, 2 and 5 times the powers of ten, for fewer than three decades. */
static void finish_few_decades(struct axis *axis)
{
    axis->kind = AXIS_DECADES;
    axis->low /= 1.1L;
    long double tick = round_interval(axis->low);
    while (tick <= axis->high && axis->tick_count < MOST_TICKS) {
        add_tick(axis, tick, tick);
        tick = round_interval(tick * 1.5L);
    }
}

static void finish_decades(struct axis *axis)
{
    int first = (int)floorl(log10l(axis->low));
    int last = (int)ceill(log10l(axis->high));
    int stride = (last - first + INTERVALS - 1) / INTERVALS;
    axis->kind = AXIS_DECADES;
    axis->low = powl(10, first);
    axis->high = powl(10, last);
    for (int power = first; power <= last; power += stride)
        add_tick(axis, powl(10, power), powl(10, power));
}

/* Gives room to a single value, or to values that differ only by rounding. */
static void widen(struct axis *axis)
{
    long double size = fmaxl(fabsl(axis->low), fabsl(axis->high));
    long double span = axis->high - axis->low;
    long double margin = 0;
    if (axis->kind == AXIS_VALUES && span <= size * 1e-6L)
        margin = size > 0 ? size / 10 : 1;
    else if (axis->kind == AXIS_TIME_MS && span < SECOND)
        margin = SECOND / 2.0L;
    else if (span == 0)
        margin = 1;
    axis->low = axis->kind == AXIS_VALUES ? axis->low - margin : fmaxl(0, axis->low - margin);
    axis->high += margin;
}

void axis_finish(struct axis *axis)
{
    long double ratio = axis->low > 0 ? axis->high / axis->low : 0;
    bool is_close = axis->kind == AXIS_CLOSE_VALUES;
    if (is_close)
        axis->kind = AXIS_VALUES;
    if (axis->kind == AXIS_VALUES && ratio >= 1000) {
        finish_decades(axis);
        return;
    }
    if (is_close && ratio >= 10) {
        finish_few_decades(axis);
        return;
    }
    widen(axis);
    long double least = (axis->high - axis->low) / INTERVALS;
    long double interval =
        axis->kind == AXIS_TIME_MS
            ? clock_interval(least)
            : round_interval(axis->kind == AXIS_VALUES ? least : fmaxl(1, least));
    long double first = ceill(axis->low / interval);
    long double last = floorl(axis->high / interval);
    if (axis->kind == AXIS_VALUES || axis->kind == AXIS_BYTES) {
        /* A vertical axis starts and ends on a grid line. The slack absorbs rounding. */
        first = floorl(axis->low / interval + 1e-6L);
        last = ceill(axis->high / interval - 1e-6L);
        axis->low = first * interval;
        axis->high = last * interval;
    }
    for (int i = 0; i < MOST_TICKS && i <= last - first; i++)
        add_tick(axis, (first + i) * interval, interval);
}

double axis_share(const struct axis *axis, long double value)
{
    if (axis->kind == AXIS_DECADES)
        return (double)(logl(value / axis->low) / logl(axis->high / axis->low));
    return (double)((value - axis->low) / (axis->high - axis->low));
}
