/* What the charts share: a frame with axes, marks, and the curve of one run's metric. */
#ifndef TOOLS_CLI_REPORT_PLOT_H
#define TOOLS_CLI_REPORT_PLOT_H

#include "tools/cli/report/axis.h"
#include "tools/cli/report/store_report.h"

/* In SVG units, which are about a pixel. */
enum {
    TOP = 22, /* room for tags, and for values that are off the scale or not finite */
    LETTER_WIDTH = 6
};

struct plot {
    FILE *out;
    struct axis x, y;
    int left, right, bottom;
};

struct spot {
    double x, y;
};

/* Finishes the axes, opens the SVG and draws them. */
void begin_plot(struct plot *plot, int width, int height);

/* A value that is off the scale lies just outside the frame. */
double x_at(const struct plot *plot, long double value);
double y_at(const struct plot *plot, long double value);

enum mark_kind { /* in drawing order: the rare ones go on top */
    MARK_REMOVED,
    MARK_KEPT,
    MARK_NOT_FINITE,
    MARK_DAMAGED,
    MARK_BEST,
    MARK_KINDS
};

/* `tip` is markup-free text, or NULL. A crowded circle shrinks to a dot. */
void draw_mark(FILE *out, enum mark_kind kind, struct spot at, bool crowded, const char *tip);

/* What the marks of a run's chart mean. */
void draw_legend(FILE *out);

/* One for each of a run's points. */
struct sample {
    bool present, finite;
    double value;
    struct spot at;
    size_t joint; /* the nearest point with a finite value on the way back from here, inclusive */
};

/* A NULL metric means the bytes that each save added. The caller frees the result. */
struct sample *take_samples(const struct run_report *run, const char *metric);
void place_samples(struct sample *samples, const struct run_report *run, const struct plot *plot);

/* The part of the curve that training went on from, or the branches that it left behind. */
void draw_curve(FILE *out, const struct run_report *run, const struct sample *samples,
                bool abandoned, const char *class_name);

#endif
