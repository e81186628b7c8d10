/* The runs side by side: the winner, a table in order of rank, and a chart for each metric. */
#include "tools/cli/command.h"
#include "tools/cli/report/comparison.h"
#include "tools/cli/report/html.h"
#include "tools/cli/report/sections.h"
#include "tools/cli/report/settings.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_ROWS_IN_VIEW = 12,
    MOST_METRIC_COLUMNS = 3,
    MOST_SETTING_COLUMNS = 8,
    MOST_FOLDED_SETTINGS = 100,
    MOST_VALUE_BYTES = 27
};

struct sweep {
    FILE *out;
    const struct store_report *report;
    const struct ranking *ranking;
    struct settings settings;
    struct metric_use {
        const char *name;
        size_t run_count;
    } * metrics; /* the one that ranks, and then those that most runs have */
    size_t metric_count;
};

static size_t at_most(size_t count, size_t most)
{
    return count < most ? count : most;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct metric_use *)a)->name, ((const struct metric_use *)b)->name);
}

static int by_use(const void *a, const void *b)
{
    const struct metric_use *x = a, *y = b;
    return x->run_count == y->run_count ? by_name(a, b) : x->run_count > y->run_count ? -1 : 1;
}

static void collect_metrics(struct sweep *sweep)
{
    const struct store_report *report = sweep->report;
    size_t total = 0;
    for (size_t r = 0; r < report->run_count; r++)
        total += report->runs[r].metric_count;
    struct metric_use *uses = allocate(total, sizeof *uses), *next = uses;
    for (size_t r = 0; r < report->run_count; r++)
        for (size_t m = 0; m < report->runs[r].metric_count; m++)
            *next++ = (struct metric_use){report->runs[r].metrics[m], 1};
    qsort(uses, total, sizeof *uses, by_name);
    size_t count = 0;
    for (size_t i = 0; i < total; i++) {
        if (count > 0 && by_name(&uses[count - 1], &uses[i]) == 0)
            uses[count - 1].run_count++;
        else
            uses[count++] = uses[i];
    }
    for (size_t i = 0; i < count && sweep->ranking->metric; i++)
        if (strcmp(uses[i].name, sweep->ranking->metric) == 0)
            uses[i].run_count = SIZE_MAX;
    qsort(uses, count, sizeof *uses, by_use);
    sweep->metrics = uses;
    sweep->metric_count = count;
}

/* Those from `first` to before `end` that the run has, as "name value". */
static void write_settings(const struct sweep *sweep, size_t place, size_t first, size_t end,
                           const char *open, const char *close)
{
    for (size_t i = first; i < at_most(sweep->settings.count, end); i++) {
        const char *value = settings_value(&sweep->settings, place, sweep->settings.names[i]);
        if (!value)
            continue;
        fprintf(sweep->out, "%s<span class='dim'>", open);
        put_abridged(sweep->out, sweep->settings.names[i], MOST_NAME_BYTES);
        fputs("</span> ", sweep->out);
        put_abridged(sweep->out, value, MOST_NAME_BYTES);
        fputs(close, sweep->out);
    }
}

static void write_fork(const struct sweep *sweep, const struct run_report *run)
{
    const struct point *point = run_shown_point(run);
    while (point > run->points && !point->origin)
        point--;
    if (point->origin)
        write_origin(sweep->out, sweep->report, point->origin);
}

/* ---- The winner ---- */

static void write_no_winner(const struct sweep *sweep)
{
    FILE *out = sweep->out;
    fputs("<section id='winner' class='none'><h2>Not ranked</h2><p class='note'>", out);
    if (sweep->ranking->problem)
        put_html(out, sweep->ranking->problem);
    else if (sweep->metric_count == 0)
        fputs("These runs have no metrics.", out);
    else
        fputs("No run has a keep-best rule to say what is best. Make the report with "
              "--rank-by METRIC:min or --rank-by METRIC:max.",
              out);
    fputs("</p></section>\n", out);
}

static void write_winner(const struct sweep *sweep)
{
    FILE *out = sweep->out;
    const struct ranking *ranking = sweep->ranking;
    const struct run_report *run = &sweep->report->runs[0];
    const ckpt_info *info = run->best.at->info;
    put_between(out, "<section id='winner'><div class='title'><h2>", run->name, "</h2>");
    fprintf(out, "<p class='verdict'>has the %s ", ranking->lowest ? "lowest" : "highest");
    put_between(out, "<b>", ranking->metric, "</b>");
    fprintf(out, ", <b>%s</b>, at step <b>%" PRId64 "</b></p><code>" SHORT_ID "</code></div>",
            show_rounded(run->best.value).text, info->step, info->id);
    fputs("<p class='settings'>", out);
    write_settings(sweep, 0, 0, MOST_SETTING_COLUMNS, "<b class='chip'>", "</b>");
    write_fork(sweep, run);
    fputs("</p>", out);
    if (ranking->lost.at) {
        put_between(out, "<p class='note'>", ranking->lost.at->info->run, "");
        fprintf(out, " had %s at step %" PRId64 ", but that checkpoint was removed.</p>",
                show_rounded(ranking->lost.value).text, ranking->lost.at->info->step);
    }
    if (ranking->dissent_count > 0)
        fprintf(out,
                "<p class='note'>The keep-best rule of %s says otherwise what is best. "
                "--rank-by METRIC:min|max chooses another ranking.</p>",
                show_count(ranking->dissent_count, "run").text);
    fputs("</section>\n", out);
}

/* ---- The table ---- */

/* The last part of a long path stands alone, under the rest. */
static void write_setting_head(FILE *out, const char *path)
{
    const char *dot = strrchr(path, '.');
    fputs("<th class='setting'>", out);
    if (dot) {
        char *start = formatted("%.*s", (int)(dot + 1 - path), path);
        fputs("<small>", out);
        put_abridged(out, start, MOST_VALUE_BYTES);
        fputs("</small>", out);
        free(start);
    }
    put_abridged(out, dot ? dot + 1 : path, MOST_VALUE_BYTES);
    fputs("</th>", out);
}

static void write_metric_heads(const struct sweep *sweep, size_t first, size_t end)
{
    for (size_t i = first; i < at_most(sweep->metric_count, end); i++) {
        fputs("<th class='n'>", sweep->out);
        put_abridged(sweep->out, sweep->metrics[i].name, MOST_VALUE_BYTES);
        fputs("</th>", sweep->out);
    }
}

static void write_heads(const struct sweep *sweep)
{
    FILE *out = sweep->out;
    fputs("<tr><th class='n'>#</th><th>Run</th>", out);
    write_metric_heads(sweep, 0, 1);
    fputs("<th class='n'>Step</th>", out);
    for (size_t i = 0; i < at_most(sweep->settings.count, MOST_SETTING_COLUMNS); i++)
        write_setting_head(out, sweep->settings.names[i]);
    if (sweep->settings.count > MOST_SETTING_COLUMNS)
        fputs("<th class='setting'>Other settings</th>", out);

    write_metric_heads(sweep, 1, MOST_METRIC_COLUMNS);
    fputs("<th class='n'>Kept</th><th class='n'>On disk</th></tr>\n", out);
}

static void write_metric_cells(const struct sweep *sweep, const struct run_report *run,
                               size_t first, size_t end)
{
    for (size_t i = first; i < at_most(sweep->metric_count, end); i++) {
        const ckpt_metric *found = find_metric(run_shown_point(run)->info, sweep->metrics[i].name);
        fprintf(sweep->out, "<td class='n%s'>%s</td>", i == 0 && run->best.at ? " score" : "",
                found ? show_rounded(found->value).text : "");
    }
}

static void write_setting_cells(const struct sweep *sweep, size_t place)
{
    FILE *out = sweep->out;
    const struct settings *settings = &sweep->settings;
    for (size_t i = 0; i < at_most(settings->count, MOST_SETTING_COLUMNS); i++) {
        const char *value = settings_value(settings, place, settings->names[i]);
        fputs(value ? "<td>" : "<td class='dim' title='Not set'>&ndash;", out);
        put_abridged(out, value ? value : "", MOST_VALUE_BYTES);
        fputs("</td>", out);
    }
    if (settings->count <= MOST_SETTING_COLUMNS)
        return;
    size_t more = settings->count - MOST_SETTING_COLUMNS;
    fprintf(out, "<td><details><summary>%zu more</summary>", more);
    write_settings(sweep, place, MOST_SETTING_COLUMNS, MOST_SETTING_COLUMNS + MOST_FOLDED_SETTINGS,
                   "<p>", "</p>");
    if (more > MOST_FOLDED_SETTINGS)
        fputs("<p class='dim'>&hellip; (chunkpoint show prints the rest)</p>", out);
    fputs("</details></td>", out);
}

/* The first metric that is not finite, on the way to the run's last checkpoint. */
static void write_divergence(FILE *out, const struct run_report *run)
{
    for (size_t i = 0; i < run->point_count; i++) {
        const ckpt_info *info = run->points[i].info;
        for (size_t m = 0; m < info->metric_count && !run->points[i].abandoned; m++) {
            if (isfinite(info->metrics[m].value))
                continue;
            put_between(out, "<b class='chip alarm' title='", info->metrics[m].name, "'>");
            fprintf(out, "%s at %" PRId64 "</b> ", show_rounded(info->metrics[m].value).text,
                    info->step);
            return;
        }
    }
}

static void write_notes(const struct sweep *sweep, const struct run_report *run)
{
    FILE *out = sweep->out;
    fputs("<p class='notes'>", out);
    if (run_shown_point(run)->info->state == CKPT_STATE_REMOVED)
        fputs("<b class='chip'>removed</b> ", out);
    write_fork(sweep, run);
    write_divergence(out, run);
    if (run->damaged_count > 0)
        fprintf(out, "<b class='chip alarm'>%zu damaged</b>", run->damaged_count);
    fputs("</p>", out);
}

static void write_row(const struct sweep *sweep, size_t place)
{
    FILE *out = sweep->out;
    const struct run_report *run = &sweep->report->runs[place];
    fputs("<tr ", out);
    put_line_class(out, sweep->ranking, place);
    fputs("><td class='n dim'>", out);
    if (run->best.at)
        fprintf(out, "%zu", place + 1);
    fprintf(out, "</td><td><i></i><a class='name' href='#run-%zu'>", place + 1);
    put_abridged(out, run->name, MOST_NAME_BYTES);
    fputs("</a>", out);
    write_notes(sweep, run);
    fputs("</td>", out);
    write_metric_cells(sweep, run, 0, 1);
    fprintf(out, "<td class='n'>%" PRId64 "</td>", run_shown_point(run)->info->step);
    write_setting_cells(sweep, place);
    write_metric_cells(sweep, run, 1, MOST_METRIC_COLUMNS);
    fprintf(out, "<td class='n'>%zu of %zu</td><td class='n'>%s</td></tr>\n",
            run->point_count - run->removed_count, run->point_count,
            show_size(run->space.disk_bytes).text);
}

static void write_table(const struct sweep *sweep)
{
    FILE *out = sweep->out;
    size_t run_count = sweep->report->run_count, ranked_count = sweep->ranking->ranked_count;
    fprintf(out, "<section id='runs'><div class='title'><h2>Runs</h2><p class='legend'>%s%s</p>",
            ranked_count ? "Each at its best kept checkpoint" : "Each at its last checkpoint",
            ranked_count && ranked_count < run_count ? ", or without a rank at its last" : "");
    if (run_count > MOST_ROWS_IN_VIEW)
        fprintf(out, "<label><input type='checkbox'/> Show all %zu</label>", run_count);
    fprintf(out, "</div><div class='scroll%s'><table>",
            run_count > MOST_ROWS_IN_VIEW ? " long" : "");
    write_heads(sweep);
    for (size_t place = 0; place < run_count; place++)
        write_row(sweep, place);
    fputs("</table></div>", out);
    if (sweep->settings.progress_count > 0) {
        char *names = joined(sweep->settings.progress, sweep->settings.progress_count);
        fputs("<p class='note'>Not compared, since jobs change them as they go: ", out);
        put_abridged(out, names, 4 * MOST_NAME_BYTES);
        fputs("</p>", out);
        free(names);
    }
    fputs("</section>\n", out);
}

/* ---- The charts ---- */

static void write_charts(const struct sweep *sweep)
{
    FILE *out = sweep->out;
    fputs("<section id='metrics'><div class='title'><h2>Metrics by step</h2><p class='legend'>"
          "<span>&#9733; winner</span><span>&bull; as in the table</span>"
          "<span>&times; first NaN or infinity</span><span>&#8943; fork</span>"
          "<span>Hover on a line or a row</span></p></div>\n",
          out);
    comparison_legend(out, sweep->report, sweep->ranking);
    fputs("<div class='charts'>", out);
    for (size_t i = 0; i < at_most(sweep->metric_count, MOST_CHARTS); i++)
        comparison_draw(out, sweep->report, sweep->ranking, sweep->metrics[i].name);
    fputs("</div>", out);
    write_undrawn(out, sweep->metric_count);
    fputs("</section>\n", out);
}

void write_sweep(FILE *out, const struct store_report *report, const struct ranking *ranking)
{
    struct sweep sweep = {.out = out, .report = report, .ranking = ranking};
    settings_collect(&sweep.settings, report);
    collect_metrics(&sweep);
    fputs("<div id='sweep'>", out);
    if (ranking->ranked_count > 0)
        write_winner(&sweep);
    else if (report->run_count > 1)
        write_no_winner(&sweep);
    write_table(&sweep);
    if (report->run_count > 1 && sweep.metric_count > 0)
        write_charts(&sweep);
    fputs("</div>\n", out);
    free(sweep.metrics);
    settings_free(&sweep.settings);
}
