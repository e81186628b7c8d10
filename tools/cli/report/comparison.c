/* Draws a line for each run, the best on top, on a scale that a diverged run does not flatten. */
#include "tools/cli/report/comparison.h"

#include "tools/cli/command.h"
#include "tools/cli/report/html.h"
#include "tools/cli/report/plot.h"
#include "tools/cli/report/sections.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    WIDTH = 480,
    HEIGHT = 240,
    COLOURS = 8,
    OUTLIER = 4 /* times the peak of the median run */
};

struct line {
    const struct run_report *run;
    struct sample *samples;
    bool present;
    double peak; /* the largest magnitude among its finite values */
};

/* Colours are for the leaders. Where there are none, the runs take turns. */
void put_line_class(FILE *out, const struct ranking *ranking, size_t place)
{
    fprintf(out, "class='line r%zu", place + 1);
    if (place < COLOURS || ranking->ranked_count == 0)
        fprintf(out, " top c%zu", place % COLOURS + 1);
    fputs(place == 0 && ranking->ranked_count > 0 ? " first'" : "'", out);
}

void comparison_legend(FILE *out, const struct store_report *report, const struct ranking *ranking)
{
    fputs("<p class='legend names'>", out);
    for (size_t place = 0; place < report->run_count && place < COLOURS; place++) {
        fputs("<span ", out);
        put_line_class(out, ranking, place);
        fputs("><i></i>", out);
        put_abridged(out, report->runs[place].name, MOST_NAME_BYTES);
        fputs("</span>", out);
    }
    if (report->run_count > COLOURS)
        fprintf(out, "<span>and %zu more</span>", report->run_count - COLOURS);
    fputs("</p>\n", out);
}

/* ---- The scale ---- */

static struct line take_line(const struct run_report *run, const char *metric)
{
    struct line line = {.run = run, .samples = take_samples(run, metric)};
    for (size_t i = 0; i < run->point_count; i++) {
        line.present |= line.samples[i].present;
        if (line.samples[i].finite)
            line.peak = fmax(line.peak, fabs(line.samples[i].value));
    }
    return line;
}

static int compare_doubles(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* The largest magnitude that the scale takes in: that of all runs but the outliers, and of the
 * winning checkpoint in any case. */
static double scale_limit(const struct line *lines, size_t count, const struct ranking *ranking)
{
    double *peaks = allocate(count, sizeof *peaks), limit = 0;
    size_t peak_count = 0;
    for (size_t i = 0; i < count; i++)
        if (lines[i].peak > 0)
            peaks[peak_count++] = lines[i].peak;
    qsort(peaks, peak_count, sizeof *peaks, compare_doubles);
    for (size_t i = 0; i < peak_count && peaks[i] / OUTLIER <= peaks[(peak_count - 1) / 2]; i++)
        limit = peaks[i];
    free(peaks);
    if (ranking->ranked_count == 0)
        return limit;
    const struct sample *best = &lines[0].samples[lines[0].run->best.at - lines[0].run->points];
    return best->finite ? fmax(limit, fabs(best->value)) : limit;
}

/* The parent's value, if a line can be drawn forward from there to this first point of a fork. */
static const ckpt_metric *branch_from(const struct line *line, size_t index, const char *metric)
{
    const struct point *point = &line->run->points[index];
    if (!point->origin || point->origin->step > point->info->step || !line->samples[index].finite)
        return NULL;
    const ckpt_metric *found = find_metric(point->origin, metric);
    return found && isfinite(found->value) ? found : NULL;
}

static void include_value(struct plot *plot, int64_t step, double value, double limit)
{
    axis_include(&plot->x, (long double)step);
    if (fabs(value) <= limit)
        axis_include(&plot->y, value);
}

static void include_line(struct plot *plot, const struct line *line, const char *metric,
                         double limit)
{
    for (size_t i = 0; i < line->run->point_count; i++) {
        const struct point *point = &line->run->points[i];
        const ckpt_metric *from = branch_from(line, i, metric);
        if (line->samples[i].present)
            include_value(plot, point->info->step, line->samples[i].value, limit);
        if (from)
            include_value(plot, point->origin->step, from->value, limit);
    }
}

/* ---- The lines ---- */

static void draw_branches(const struct plot *plot, const struct line *line, const char *metric)
{
    for (size_t i = 0; i < line->run->point_count; i++) {
        const ckpt_metric *from = branch_from(line, i, metric);
        if (from)
            fprintf(plot->out, "<path class='curve branch' d='M%.1f %.1fL%.1f %.1f'/>",
                    x_at(plot, (long double)line->run->points[i].origin->step),
                    y_at(plot, from->value), line->samples[i].at.x, line->samples[i].at.y);
    }
}

/* The sample that the label quotes: the run's best, or else the last that has the metric. */
static size_t quoted_sample(const struct line *line)
{
    size_t index = (size_t)(run_shown_point(line->run) - line->run->points);
    if (!line->samples[index].present)
        for (index = line->run->point_count - 1; !line->samples[index].present;)
            index--;
    return index;
}

static void put_label(FILE *out, const struct line *line, size_t place)
{
    size_t index = quoted_sample(line);
    if (line->run->best.at)
        fprintf(out, "#%zu ", place + 1);
    put_shortened(out, line->run->name, MOST_NAME_BYTES);
    fprintf(out, ": %s at step %" PRId64, show_rounded(line->samples[index].value).text,
            line->run->points[index].info->step);
}

static void draw_marks(FILE *out, const struct line *line, bool is_winner)
{
    size_t index = quoted_sample(line);
    if (line->samples[index].finite)
        draw_mark(out,
                  is_winner && line->run->best.at == &line->run->points[index] ? MARK_BEST
                                                                               : MARK_KEPT,
                  line->samples[index].at, true, NULL);
    for (size_t i = 0; i < line->run->point_count; i++) {
        if (line->samples[i].present && !line->samples[i].finite) {
            draw_mark(out, MARK_NOT_FINITE, line->samples[i].at, false, NULL);
            return;
        }
    }
}

static void draw_line(const struct plot *plot, const struct line *line, const char *metric,
                      const struct ranking *ranking, size_t place)
{
    FILE *out = plot->out;
    fprintf(out, "<a href='#run-%zu' tabindex='-1' ", place + 1);
    put_line_class(out, ranking, place);
    fputs("><title>", out);
    put_label(out, line, place);
    fprintf(out, "</title><text class='label' x='%d' y='0' dy='-5'>", plot->right);
    put_label(out, line, place);
    fputs("</text>", out);
    draw_branches(plot, line, metric);
    draw_curve(out, line->run, line->samples, true, "curve abandoned");
    draw_curve(out, line->run, line->samples, false, "curve");
    draw_curve(out, line->run, line->samples, false, "hit");
    draw_marks(out, line, place == 0);
    fputs("</a>\n", out);
}

static bool leaves_scale(const struct plot *plot, const struct line *line)
{
    for (size_t i = 0; i < line->run->point_count; i++) {
        const struct sample *sample = &line->samples[i];
        if (sample->finite && (sample->at.y < TOP - 1 || sample->at.y > plot->bottom + 1))
            return true;
    }
    return false;
}

void comparison_draw(FILE *out, const struct store_report *report, const struct ranking *ranking,
                     const char *metric)
{
    struct line *lines = allocate(report->run_count, sizeof *lines);
    for (size_t place = 0; place < report->run_count; place++)
        lines[place] = take_line(&report->runs[place], metric);
    struct plot plot = {.out = out, .x.kind = AXIS_STEPS, .y.kind = AXIS_CLOSE_VALUES};
    double limit = scale_limit(lines, report->run_count, ranking);
    for (size_t place = 0; place < report->run_count; place++)
        include_line(&plot, &lines[place], metric, limit);

    put_between(out, "<figure><figcaption>", metric, "</figcaption>");
    begin_plot(&plot, WIDTH, HEIGHT);
    size_t off_scale = 0;
    for (size_t place = report->run_count; place-- > 0;) {
        struct line *line = &lines[place];
        place_samples(line->samples, line->run, &plot);
        if (line->present)
            draw_line(&plot, line, metric, ranking, place);
        off_scale += leaves_scale(&plot, line);
        free(line->samples);
    }
    fputs("</svg>", out);
    if (off_scale > 0)
        fprintf(out, "<p class='note'>Off the scale, and drawn along its edge: %s</p>",
                show_count(off_scale, "run").text);
    fputs("</figure>\n", out);
    free(lines);
}
