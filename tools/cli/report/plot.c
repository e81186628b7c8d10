/* Draws axes, marks and curves. */
#include "tools/cli/report/plot.h"

#include "tools/cli/command.h"

#include <math.h>
#include <string.h>

enum {
    INSET = 12 /* keeps the first and last marks off the edges */
};

double x_at(const struct plot *plot, long double value)
{
    return plot->left + INSET +
           axis_share(&plot->x, value) * (plot->right - plot->left - 2 * INSET);
}

double y_at(const struct plot *plot, long double value)
{
    double y = plot->bottom - axis_share(&plot->y, value) * (plot->bottom - TOP);
    return fmax(fmin(y, plot->bottom + 4), TOP / 2.0);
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
        fprintf(plot->out, "<text class='x' x='%.1f' y='%d'>%s</text>", x, plot->bottom + 17,
                label);
        free_from = x + half + LETTER_WIDTH;
    }
}

void begin_plot(struct plot *plot, int width, int height)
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
    plot->bottom = height - 24;

    fprintf(plot->out, "<svg viewBox='0 0 %d %d'>", width, height);
    for (size_t i = 0; i < plot->y.tick_count; i++) {
        double y = y_at(plot, plot->y.ticks[i].value);
        fprintf(plot->out,
                "<path class='grid' d='M%d %.1fH%d'/><text class='y' x='%d' y='%.1f'>%s</text>",
                plot->left, y, plot->right, plot->left - 6, y + 3.5, plot->y.ticks[i].label.text);
    }
    fprintf(plot->out, "<path class='base' d='M%d %dH%d'/>", plot->left, plot->bottom, plot->right);
    draw_x_labels(plot, width);
    if (plot->y.kind == AXIS_DECADES)
        fputs("<text x='0' y='9'>log scale</text>", plot->out);
}

/* ---- Marks ---- */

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

void draw_mark(FILE *out, enum mark_kind kind, struct spot at, bool crowded, const char *tip)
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

void draw_legend(FILE *out)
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

/* ---- Curves ---- */

struct sample *take_samples(const struct run_report *run, const char *metric)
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
        if (sample->finite)
            sample->joint = i;
    }
    return samples;
}

void place_samples(struct sample *samples, const struct run_report *run, const struct plot *plot)
{
    for (size_t i = 0; i < run->point_count; i++)
        samples[i].at = (struct spot){x_at(plot, (long double)run->points[i].info->step),
                                      samples[i].finite ? y_at(plot, samples[i].value) : TOP / 2.0};
}

void draw_curve(FILE *out, const struct run_report *run, const struct sample *samples,
                bool abandoned, const char *class_name)
{
    size_t pen = NO_POINT;
    for (size_t i = 0; i < run->point_count; i++) {
        size_t before = run->points[i].before;
        size_t from = before == NO_POINT ? NO_POINT : samples[before].joint;
        if (!samples[i].finite || from == NO_POINT || run->points[i].abandoned != abandoned)
            continue;
        if (pen == NO_POINT)
            fprintf(out, "<path class='%s' d='", class_name);
        if (pen != from)
            fprintf(out, "M%.1f %.1f", samples[from].at.x, samples[from].at.y);
        fprintf(out, "L%.1f %.1f", samples[i].at.x, samples[i].at.y);
        pen = i;
    }
    if (pen != NO_POINT)
        fputs("'/>", out);
}
