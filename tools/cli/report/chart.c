/* The charts of one run, and of the store's size. */
#include "tools/cli/report/chart.h"

#include "tools/cli/command.h"
#include "tools/cli/report/plot.h"
#include "tools/cli/rows.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    HEIGHT = 196,
    METRIC_WIDTH = 360,
    STORAGE_WIDTH = 560,
    CROWD = 50 /* more marks of a kind than this shrink to dots, or they would hide the curve */
};

/* ---- A metric's curve ---- */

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

/* All marks of a kind in one path, without tips. */
static void draw_dots(FILE *out, const struct run_report *run, const struct sample *samples,
                      const char *metric, enum mark_kind kind)
{
    fprintf(out, "<path class='dots %s' d='", kind == MARK_KEPT ? "of-kept" : "of-removed");
    for (size_t i = 0; i < run->point_count; i++)
        if (samples[i].present && mark_for(run, &run->points[i], &samples[i], metric) == kind)
            fprintf(out, "M%.1f %.1fh0", samples[i].at.x, samples[i].at.y);
    fputs("'/>", out);
}

static void draw_marks(FILE *out, const struct run_report *run, const struct sample *samples,
                       const char *metric, size_t most_marks)
{
    size_t counts[MARK_KINDS] = {0};
    for (size_t i = 0; i < run->point_count; i++)
        counts[mark_for(run, &run->points[i], &samples[i], metric)] += samples[i].present;
    for (enum mark_kind kind = 0; kind < MARK_KINDS; kind++) {
        bool plain = kind == MARK_KEPT || kind == MARK_REMOVED;
        bool crowded = plain && counts[kind] > CROWD;
        if (plain && counts[kind] > most_marks) {
            draw_dots(out, run, samples, metric, kind);
            continue;
        }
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

void chart_metric(FILE *out, const struct run_report *run, const char *metric, size_t most_marks)
{
    struct plot plot = {
        .out = out, .x.kind = AXIS_STEPS, .y.kind = metric ? AXIS_VALUES : AXIS_BYTES};
    if (!metric)
        axis_include(&plot.y, 0);
    struct sample *samples = take_samples(run, metric);
    for (size_t i = 0; i < run->point_count; i++) {
        /* Every chart of a run has the same steps. */
        axis_include(&plot.x, (long double)run->points[i].info->step);
        if (samples[i].finite)
            axis_include(&plot.y, samples[i].value);
    }
    begin_plot(&plot, METRIC_WIDTH, HEIGHT);
    place_samples(samples, run, &plot);
    draw_curve(out, run, samples, true, "curve abandoned");
    draw_curve(out, run, samples, false, "curve");
    draw_marks(out, run, samples, metric, most_marks);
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
    fprintf(plot->out, "<path class='%s' d='M%.1f %d", class_name, x, plot->bottom);
    for (size_t row = 0; row < rows; row++) {
        /* The rows are in the log's order, whatever the writers' clocks said. */
        x = fmax(x, x_at(plot, (long double)row_integer(history, row, "time_ms")));
        double y = y_at(plot, (long double)row_integer(history, row, column));
        if (x != drawn)
            fprintf(plot->out, "H%.1f", x);
        fprintf(plot->out, "V%.1f", y);
        drawn = x;
    }
    fprintf(plot->out, "H%dV%d'/>", plot->right, plot->bottom);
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
    begin_plot(&plot, STORAGE_WIDTH, HEIGHT);
    draw_sizes(&plot, history, "logical_bytes", "logical");
    draw_sizes(&plot, history, "stored_bytes", "stored");
    fputs("</svg>", out);
}
