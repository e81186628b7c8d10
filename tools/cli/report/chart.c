/* Draws curves, marks and axes. */
#include "tools/cli/report/chart.h"

#include "tools/cli/command.h"
#include "tools/cli/report/axis.h"
#include "tools/cli/rows.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* In SVG units, which are about a pixel. */
enum {
    HEIGHT = 196,
    METRIC_WIDTH = 360,
    STORAGE_WIDTH = 560,
    TOP = 22, /* room for tags, and for the marks of values that are not finite */
    BOTTOM = HEIGHT - 24,
    INSET = 12, /* keeps the first and last marks off the edges */
    LETTER_WIDTH = 6,
    CROWD = 50 /* more marks of a kind than this shrink to dots, or they would hide the curve */
};

struct plot {
    FILE *out;
    struct axis x, y;
    int left, right;
};

struct spot {
    double x, y;
};

static double x_at(const struct plot *plot, long double value)
{
    return plot->left + INSET +
           axis_share(&plot->x, value) * (plot->right - plot->left - 2 * INSET);
}

static double y_at(const struct plot *plot, long double value)
{
    return BOTTOM - axis_share(&plot->y, value) * (BOTTOM - TOP);
}

static void draw_x_labels(const struct plot *plot, int width)
{
    double free_from = 0;
    for (size_t i = 0; i < plot->x.tick_count; i++) {
        const char *label = plot->x.ticks[i].label.text;
        double half = (double)strlen(label) * LETTER_WIDTH / 2;
        double x = fmin(x_at(plot, plot->x.ticks[i].value), width - half - 2);
        if (x - half < free_from)
            continue;
        fprintf(plot->out, "<text class='x' x='%.1f' y='%d'>%s</text>", x, BOTTOM + 17, label);
        free_from = x + half + LETTER_WIDTH;
    }
}

/* Finishes the axes, opens the SVG and draws them. */
static void begin_plot(struct plot *plot, int width)
{
    if (plot->y.used)
        axis_finish(&plot->y);
    axis_finish(&plot->x);
    size_t letters = 3;
    for (size_t i = 0; i < plot->y.tick_count; i++)
        if (strlen(plot->y.ticks[i].label.text) > letters)
            letters = strlen(plot->y.ticks[i].label.text);
    plot->left = (int)letters * LETTER_WIDTH + 14;
    plot->right = width - 2;

    fprintf(plot->out, "<svg viewBox='0 0 %d %d'>", width, HEIGHT);
    for (size_t i = 0; i < plot->y.tick_count; i++) {
        double y = y_at(plot, plot->y.ticks[i].value);
        fprintf(plot->out,
                "<path class='grid' d='M%d %.1fH%d'/><text class='y' x='%d' y='%.1f'>%s</text>",
                plot->left, y, plot->right, plot->left - 6, y + 3.5, plot->y.ticks[i].label.text);
    }
    fprintf(plot->out, "<path class='base' d='M%d %dH%d'/>", plot->left, BOTTOM, plot->right);
    draw_x_labels(plot, width);
}

/* ---- Marks ---- */

enum mark_kind { /* in drawing order: the rare ones go on top */
    MARK_REMOVED,
    MARK_KEPT,
    MARK_NOT_FINITE,
    MARK_DAMAGED,
    MARK_BEST,
    MARK_KINDS
};

static const struct {
    const char *name, *caption;
    double radius;     /* of a circle */
    const char *shape; /* or a path, relative to the centre */
} marks[MARK_KINDS] = {
    [MARK_REMOVED] = {"removed", "removed", 2.3, NULL},
    [MARK_KEPT] = {"kept", "kept", 4, NULL},
    [MARK_NOT_FINITE] = {"nan", "NaN or infinite", 0, "m-3-3l6 6m0-6l-6 6"},
    [MARK_DAMAGED] = {"damaged", "damaged", 0, "m0-6l6 10h-12z"},
    [MARK_BEST] = {"best", "best", 0,
                   "m0-8l2.3 4.9 5.3.6-3.9 3.7 1 5.3-4.7-2.6-4.7 2.6 1-5.3-3.9-3.7 5.3-.6z"},
};

/* `tip` is markup-free text, or NULL. */
static void draw_mark(FILE *out, enum mark_kind kind, struct spot at, bool crowded, const char *tip)
{
    const char *element = marks[kind].shape ? "path" : "circle";
    fprintf(out, "<%s class='%s' ", element, marks[kind].name);
    if (marks[kind].shape)
        fprintf(out, "d='M%.1f %.1f%s'>", at.x, at.y, marks[kind].shape);
    else
        fprintf(out, "cx='%.1f' cy='%.1f' r='%g'>", at.x, at.y,
                marks[kind].radius / (crowded ? 2 : 1));
    if (tip)
        fprintf(out, "<title>%s</title>", tip);
    fprintf(out, "</%s>", element);
}

void chart_legend(FILE *out)
{
    static const enum mark_kind order[] = {MARK_KEPT, MARK_REMOVED, MARK_BEST, MARK_DAMAGED,
                                           MARK_NOT_FINITE};
    fputs("<p class='legend'>", out);
    for (size_t i = 0; i < MARK_KINDS; i++) {
        fputs("<span><svg viewBox='0 0 18 18'>", out);
        draw_mark(out, order[i], (struct spot){9, 9}, false, NULL);
        fprintf(out, "</svg>%s</span>", marks[order[i]].caption);
    }
    fputs("<span><svg viewBox='0 0 18 18'><path class='curve abandoned' d='M0 9h18'/></svg>"
          "rolled back</span></p>\n",
          out);
}

/* ---- A metric's curve ---- */

struct sample {
    bool present, finite;
    double value;
    struct spot at;
    size_t joint; /* the nearest point with a finite value on the way back from here, inclusive */
};

static struct sample *take_samples(struct plot *plot, const struct run_report *run,
                                   const char *metric)
{
    struct sample *samples = allocate(run->point_count, sizeof *samples);
    for (size_t i = 0; i < run->point_count; i++) {
        const struct point *point = &run->points[i];
        const ckpt_metric *found = metric ? find_metric(point->info, metric) : NULL;
        struct sample *sample = &samples[i];
        sample->present = found || !metric;
        sample->value = found ? found->value : (double)point->info->new_bytes;
        sample->finite = sample->present && isfinite(sample->value);
        sample->joint = point->before == NO_POINT ? NO_POINT : samples[point->before].joint;
        /* Every chart of a run has the same steps. */
        axis_include(&plot->x, (long double)point->info->step);
        if (sample->finite) {
            sample->joint = i;
            axis_include(&plot->y, sample->value);
        }
    }
    return samples;
}

static void draw_curve(FILE *out, const struct run_report *run, const struct sample *samples,
                       bool abandoned)
{
    size_t pen = NO_POINT;
    for (size_t i = 0; i < run->point_count; i++) {
        size_t before = run->points[i].before;
        size_t from = before == NO_POINT ? NO_POINT : samples[before].joint;
        if (!samples[i].finite || from == NO_POINT || run->points[i].abandoned != abandoned)
            continue;
        if (pen == NO_POINT)
            fprintf(out, "<path class='curve%s' d='", abandoned ? " abandoned" : "");
        if (pen != from)
            fprintf(out, "M%.1f %.1f", samples[from].at.x, samples[from].at.y);
        fprintf(out, "L%.1f %.1f", samples[i].at.x, samples[i].at.y);
        pen = i;
    }
    if (pen != NO_POINT)
        fputs("'/>", out);
}

static bool is_winner(const struct run_report *run, const struct point *point, const char *metric)
{
    for (size_t i = 0; i < run->winner_count; i++)
        if (run->winners[i].at == point && strcmp(run->winners[i].metric, metric) == 0)
            return true;
    return false;
}

static enum mark_kind mark_for(const struct run_report *run, const struct point *point,
                               const struct sample *sample, const char *metric)
{
    if (point->info->state == CKPT_STATE_DAMAGED)
        return MARK_DAMAGED;
    if (!sample->finite)
        return MARK_NOT_FINITE;
    if (metric && is_winner(run, point, metric))
        return MARK_BEST;
    return point->info->state == CKPT_STATE_REMOVED ? MARK_REMOVED : MARK_KEPT;
}

static void draw_marks(FILE *out, const struct run_report *run, const struct sample *samples,
                       const char *metric)
{
    size_t counts[MARK_KINDS] = {0};
    for (size_t i = 0; i < run->point_count; i++)
        counts[mark_for(run, &run->points[i], &samples[i], metric)] += samples[i].present;
    for (enum mark_kind kind = 0; kind < MARK_KINDS; kind++) {
        bool crowded = counts[kind] > CROWD && !marks[kind].shape;
        fputs(crowded ? "<g class='crowd'>" : "<g>", out);
        for (size_t i = 0; i < run->point_count; i++) {
            const struct point *point = &run->points[i];
            if (!samples[i].present || mark_for(run, point, &samples[i], metric) != kind)
                continue;
            struct short_text value =
                metric ? show_rounded(samples[i].value) : show_size(point->info->new_bytes);
            char tip[96];
            snprintf(tip, sizeof tip, "step %" PRId64 ": %s", point->info->step, value.text);
            draw_mark(out, kind, samples[i].at, crowded, tip);
        }
        fputs("</g>", out);
    }
}

/* Newest first. A label that would run into the one before is left to the table. */
static void draw_tags(const struct plot *plot, const struct run_report *run,
                      const struct sample *samples)
{
    struct spot last = {-HEIGHT, -HEIGHT};
    double last_half = 0;
    for (size_t i = run->point_count; i-- > 0;) {
        const ckpt_info *info = run->points[i].info;
        if (!samples[i].present || info->tag_count == 0)
            continue;
        char *tags = joined(info->tags, info->tag_count);
        double half = (double)put_plain(NULL, tags) * LETTER_WIDTH / 2;
        struct spot at = samples[i].at;
        double margin = fmin(half, (plot->right - plot->left) / 2.0);
        at.x = fmax(fmin(at.x, plot->right - margin), plot->left + margin);
        at.y += at.y < TOP ? 17 : -11;
        if (fabs(at.x - last.x) > half + last_half || fabs(at.y - last.y) > 2 * LETTER_WIDTH) {
            fprintf(plot->out, "<text class='tag' x='%.1f' y='%.1f'>", at.x, at.y);
            put_html(plot->out, tags);
            fputs("</text>", plot->out);
            last = at;
            last_half = half;
        }
        free(tags);
    }
}

void chart_metric(FILE *out, const struct run_report *run, const char *metric)
{
    struct plot plot = {
        .out = out, .x.kind = AXIS_STEPS, .y.kind = metric ? AXIS_VALUES : AXIS_BYTES};
    if (!metric)
        axis_include(&plot.y, 0);
    struct sample *samples = take_samples(&plot, run, metric);
    begin_plot(&plot, METRIC_WIDTH);
    for (size_t i = 0; i < run->point_count; i++)
        samples[i].at =
            (struct spot){x_at(&plot, (long double)run->points[i].info->step),
                          samples[i].finite ? y_at(&plot, samples[i].value) : TOP / 2.0};
    if (plot.y.kind == AXIS_DECADES)
        fprintf(out, "<text x='0' y='9'>log scale</text>");
    draw_curve(out, run, samples, true);
    draw_curve(out, run, samples, false);
    draw_marks(out, run, samples, metric);
    draw_tags(&plot, run, samples);
    fputs("</svg>", out);
    free(samples);
}

/* ---- Storage over time ---- */

/* A size holds until the next change, so the line goes in steps. */
static void draw_sizes(const struct plot *plot, const ckpt_table *history, const char *column,
                       const char *class_name)
{
    size_t rows = ckpt_table_rows(history);
    double x = x_at(plot, (long double)row_integer(history, 0, "time_ms"));
    double drawn = -1;
    fprintf(plot->out, "<path class='%s' d='M%.1f %d", class_name, x, BOTTOM);
    for (size_t row = 0; row < rows; row++) {
        /* The rows are in the log's order, whatever the writers' clocks said. */
        x = fmax(x, x_at(plot, (long double)row_integer(history, row, "time_ms")));
        double y = y_at(plot, (long double)row_integer(history, row, column));
        if (x != drawn)
            fprintf(plot->out, "H%.1f", x);
        fprintf(plot->out, "V%.1f", y);
        drawn = x;
    }
    fprintf(plot->out, "H%dV%d'/>", plot->right, BOTTOM);
}

void chart_storage(FILE *out, const ckpt_table *history)
{
    struct plot plot = {.out = out, .x.kind = AXIS_TIME_MS, .y.kind = AXIS_BYTES};
    axis_include(&plot.y, 0);
    for (size_t row = 0; row < ckpt_table_rows(history); row++) {
        axis_include(&plot.x, (long double)row_integer(history, row, "time_ms"));
        axis_include(&plot.y, (long double)row_integer(history, row, "logical_bytes"));
        axis_include(&plot.y, (long double)row_integer(history, row, "stored_bytes"));
    }
    begin_plot(&plot, STORAGE_WIDTH);
    draw_sizes(&plot, history, "logical_bytes", "logical");
    draw_sizes(&plot, history, "stored_bytes", "stored");
    fputs("</svg>", out);
}
