/* The section about one run: its policy, its curves and its checkpoints. */
#include "tools/cli/command.h"
#include "tools/cli/report/chart.h"
#include "tools/cli/report/html.h"
#include "tools/cli/report/sections.h"

#include <inttypes.h>
#include <stdlib.h>

/* These keep the page of a large store small enough for a browser. */
enum {
    MOST_DETAILS = 1000, /* checkpoints with a row and marks of their own, shared among the runs */
    MOST_METRIC_COLUMNS = 4,
    MOST_OPEN_ROWS = 12,
    MOST_METADATA_BYTES = 2000,
    BRIEF_METADATA_BYTES = 100,
    INLINE_METADATA_BYTES = 36
};

void write_origin(FILE *out, const struct store_report *report, const ckpt_info *origin)
{
    const struct run_report *parent = store_report_find(report, origin->run);
    fputs("<b class='chip fork'>fork of ", out);
    if (parent)
        fprintf(out, "<a href='#run-%td'>", parent - report->runs + 1);
    put_abridged(out, origin->run, MOST_NAME_BYTES);
    fprintf(out, "@%" PRId64 "%s</b> ", origin->step, parent ? "</a>" : "");
}

void write_undrawn(FILE *out, size_t metric_count)
{
    if (metric_count > MOST_CHARTS)
        fprintf(out, "<p class='note'>Not drawn: %s, which chunkpoint sql can list.</p>\n",
                show_count(metric_count - MOST_CHARTS, "more metric").text);
}

/* ---- A run's checkpoints ---- */

/* A run's part of the rows and marks that a page may have. */
static size_t share_of_detail(const struct store_report *report)
{
    return MOST_DETAILS / report->run_count + MOST_OPEN_ROWS;
}

static bool is_notable(const struct run_report *run, const struct point *point)
{
    const ckpt_info *info = point->info;
    bool notable = point == run->best.at || point->origin || info->tag_count > 0 ||
                   info->attachment_count > 0 || info->state == CKPT_STATE_DAMAGED;
    for (size_t i = 0; i < run->winner_count; i++)
        notable |= run->winners[i].at == point;
    return notable;
}

static void write_metadata(FILE *out, const char *metadata, size_t most)
{
    char *whole = compact_document(metadata);
    char *start = formatted("%s", whole);
    if (cut(start, INLINE_METADATA_BYTES)) {
        bool shortened = cut(whole, most);
        put_between(out, "<details><summary><code>", start, "&hellip;</code></summary>");
        put_between(out, "<code>", whole, "</code>");
        fputs(shortened ? "&hellip; (chunkpoint show prints the rest)</details>" : "</details>",
              out);
    } else {
        put_between(out, "<code>", whole, "</code>");
    }
    free(start);
    free(whole);
}

static void write_labels(FILE *out, const struct store_report *report, const struct run_report *run,
                         const struct point *point)
{
    const ckpt_info *info = point->info;
    if (info->state == CKPT_STATE_DAMAGED)
        fputs("<b class='chip alarm'>damaged</b> ", out);
    for (size_t i = 0; i < run->winner_count; i++)
        if (run->winners[i].at == point)
            put_between(out, "<b class='chip gold'>best ", run->winners[i].metric, "</b> ");
    for (size_t i = 0; i < info->tag_count; i++)
        put_between(out, "<b class='chip blue'>", info->tags[i], "</b> ");
    if (point->origin)
        write_origin(out, report, point->origin);
    if (point->abandoned)
        fputs("<b class='chip'>rolled back</b> ", out);
    for (size_t i = 0; i < info->attachment_count; i++)
        put_between(out, "<b class='chip'>attached: ", info->attachments[i], "</b> ");
}

static size_t metric_columns(const struct run_report *run)
{
    return run->metric_count < MOST_METRIC_COLUMNS ? run->metric_count : MOST_METRIC_COLUMNS;
}

static void write_row(FILE *out, const struct store_report *report, const struct run_report *run,
                      const struct point *point)
{
    const ckpt_info *info = point->info;
    fprintf(out, "<tr><td class='n'>%" PRId64 "</td><td>", info->step);
    write_labels(out, report, run, point);
    fputs("</td>", out);
    for (size_t i = 0; i < metric_columns(run); i++) {
        const ckpt_metric *metric = find_metric(info, run->metrics[i]);
        fprintf(out, "<td class='n'>%s</td>", metric ? show_rounded(metric->value).text : "");
    }
    fprintf(out, "<td class='n'>%s</td><td>%s</td><td><code>" SHORT_ID "</code></td><td>",
            show_size(info->new_bytes).text, show_time(info->created_ms).text, info->id);
    bool is_full = report->checkpoint_count <= MOST_DETAILS || point == run_shown_point(run);
    if (info->metadata)
        write_metadata(out, info->metadata, is_full ? MOST_METADATA_BYTES : BRIEF_METADATA_BYTES);
    fputs("</td></tr>\n", out);
}

/* The kept or the removed ones, newest first. */
static void write_checkpoints(FILE *out, const struct store_report *report,
                              const struct run_report *run, bool removed)
{
    size_t count = removed ? run->removed_count : run->point_count - run->removed_count;
    if (count == 0)
        return;
    const char *word = removed ? "removed" : "kept";
    fprintf(out,
            "<details class='%s-list'%s><summary>%zu %s</summary><div class='scroll'><table><tr>"
            "<th class='n'>Step</th><th></th>",
            word, !removed && count <= MOST_OPEN_ROWS ? " open" : "", count, word);
    for (size_t i = 0; i < metric_columns(run); i++)
        put_between(out, "<th class='n'>", run->metrics[i], "</th>");
    fputs("<th class='n'>Added</th><th>Saved (UTC)</th><th>Id</th><th>Metadata</th></tr>\n", out);
    size_t listed = 0;
    for (size_t i = run->point_count; i-- > 0;) {
        const struct point *point = &run->points[i];
        if ((point->info->state == CKPT_STATE_REMOVED) == removed &&
            (listed < share_of_detail(report) || is_notable(run, point))) {
            write_row(out, report, run, point);
            listed++;
        }
    }
    fputs("</table></div>", out);
    if (listed < count)
        fprintf(out, "<p class='note'>And %zu older, which chunkpoint ls --all lists.</p>",
                count - listed);
    fputs("</details>\n", out);
}

/* ---- A run ---- */

static void write_policy(FILE *out, const struct run_report *run)
{
    fputs("<p class='policy'>", out);
    fputs(run->rule_count ? "Policy " : "No rules: everything is kept", out);
    for (size_t i = 0; i < run->rule_count; i++)
        put_between(out, "<b class='chip'>", run->rules[i], "</b> ");
    fputs("</p>", out);
}

static void write_sizes(FILE *out, const struct space *space)
{
    fprintf(out, "<p class='sizes'>%s logical, %s on disk", show_size(space->logical_bytes).text,
            show_size(space->disk_bytes).text);
    if (space->dead_bytes > 0)
        fprintf(out, ", %s dead", show_size(space->dead_bytes).text);
    if (space->held_bytes > 0)
        fprintf(out, ", %s held", show_size(space->held_bytes).text);
    fputs("</p>", out);
}

static void write_chart(FILE *out, const struct store_report *report, const struct run_report *run,
                        const char *metric)
{
    put_between(out, "<figure><figcaption>", metric ? metric : "Bytes added", "</figcaption>");
    chart_metric(out, run, metric, share_of_detail(report));
    fputs("</figure>\n", out);
}

void write_run(FILE *out, const struct store_report *report, size_t place)
{
    const struct run_report *run = &report->runs[place];
    fprintf(out, "<section class='run' id='run-%zu'><div class='title'>", place + 1);
    put_between(out, "<h2>", run->name, "</h2>");
    write_policy(out, run);
    write_sizes(out, &run->space);
    fputs("</div>\n<div class='charts'>", out);
    for (size_t i = 0; i < run->metric_count && i < MOST_CHARTS; i++)
        write_chart(out, report, run, run->metrics[i]);
    if (run->metric_count == 0)
        write_chart(out, report, run, NULL);
    fputs("</div>\n", out);
    write_undrawn(out, run->metric_count);
    write_checkpoints(out, report, run, false);
    write_checkpoints(out, report, run, true);
    fputs("</section>\n", out);
}
