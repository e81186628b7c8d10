/* The axes of a chart: a range, and round values to label along it. The arithmetic is in long
 * double, which holds any step exactly and the distance between any two doubles. */
#ifndef TOOLS_CLI_REPORT_AXIS_H
#define TOOLS_CLI_REPORT_AXIS_H

#include "tools/cli/text.h"

enum axis_kind {
    AXIS_VALUES,       /* becomes AXIS_DECADES when positive values span several */
    AXIS_CLOSE_VALUES, /* likewise, but sooner, to part curves that end close together */
    AXIS_DECADES,
    AXIS_STEPS,
    AXIS_BYTES,
    AXIS_TIME_MS
};

enum {
    MOST_TICKS = 12
};

/* Starts zeroed but for its kind. Include every value, then call axis_finish. */
struct axis {
    enum axis_kind kind;
    bool used;
    long double low, high;
    size_t tick_count;
    struct {
        long double value;
        struct short_text label;
    } ticks[MOST_TICKS];
};

void axis_include(struct axis *axis, long double value);

/* Widens the range so that it is not empty, and picks the ticks. */
void axis_finish(struct axis *axis);

/* 0 at the low end and 1 at the high end. */
double axis_share(const struct axis *axis, long double value);

#endif
