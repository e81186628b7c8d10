/* The page's structure. Whatever a user named or wrote goes through put_html. */
#include "tools/cli/report/page.h"

#include "tools/cli/command.h"
#include "tools/cli/report/chart.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* These keep the page of a large store small enough for a browser. */
enum {
    MOST_CHARTS = 12,
    MOST_METRIC_COLUMNS = 4,
    MOST_OPEN_ROWS = 12,
    MOST_METADATA_BYTES = 2000,
    INLINE_METADATA_BYTES = 36
};

static void put_between(FILE *out, const char *open, const char *text, const char *close)
{
    fputs(open, out);
    put_html(out, text);
    fputs(close, out);
}

static void write_head(FILE *out, const char *store_address)
{
    fputs("<!DOCTYPE html>\n<html lang='en'><head><meta charset='utf-8'>\n"
          "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
          "<meta http-equiv='Content-Security-Policy' "
          "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n",
          out);
    put_between(out, "<title>", store_address, " - Chunkpoint report</title>\n<style>\n");
    for (const char *const *line = page_style; *line; line++)
        fprintf(out, "%s\n", *line);
    fputs("</style></head>\n", out);
}

/* ---- The store ---- */

static void write_totals(FILE *out, const struct store_report *report)
{
    size_t kept = report->checkpoint_count - report->removed_count;
    fprintf(out,
            "<dl class='totals'><div><dt>Runs</dt><dd>%zu</dd></div>"
            "<div><dt>Checkpoints kept</dt><dd>%zu <small>of %zu</small></dd></div>",
            report->run_count, kept, report->checkpoint_count);
    if (report->damaged_count > 0)
        fprintf(out, "<div class='alarm'><dt>Damaged</dt><dd>%zu</dd></div>",
                report->damaged_count);
    const struct space *space = &report->space;
    fprintf(out, "<div><dt>Logical size</dt><dd>%s</dd></div><div><dt>On disk</dt><dd>%s",
            show_size(space->logical_bytes).text, show_size(space->disk_bytes).text);
    if (space->disk_bytes < space->logical_bytes)
        fprintf(out, " <small>%.0f%% saved</small>",
                floor(100 - 100 * (double)space->disk_bytes / (double)space->logical_bytes));
    fprintf(out,
            "</dd></div><div title='On disk, though nothing needs them'><dt>Dead</dt><dd>%s</dd>"
            "</div><div title='Saves that were written whole but not committed: see chunkpoint du'>"
            "<dt>Held</dt><dd>%s</dd></div></dl>\n",
            show_size(space->dead_bytes).text, show_size(space->held_bytes).text);
}

static void write_storage(FILE *out, const ckpt_table *history)
{
    fputs("<section id='storage'><div class='title'><h2>Storage over time</h2><p class='legend'>"
          "<span><i class='logical'></i>logical</span><span><i class='stored'></i>in packs</span>"
          "</p></div>\n",
          out);
    if (ckpt_table_rows(history) > 0)
        chart_storage(out, history);
    fputs("</section>\n", out);
}

static void write_index_row(FILE *out, const struct run_report *run, size_t number)
{
    fprintf(out, "<tr><td><a href='#run-%zu'>", number);
    put_between(out, "", run->name, "</a></td><td>");
    if (run->winner_count > 0) {
        const struct winner *best = &run->winners[0];
        put_between(out, "<span class='dim'>", best->metric, "</span>");
        fprintf(out, " %s <span class='dim'>at</span> %" PRId64, show_rounded(best->value).text,
                best->at->info->step);
    }
    fprintf(out, "</td><td class='n'>%zu of %zu</td><td class='n'>%s</td></tr>\n",
            run->point_count - run->removed_count, run->point_count,
            show_size(run->space.disk_bytes).text);
}

static void write_index(FILE *out, const struct store_report *report)
{
    fputs("<section id='runs'><div class='title'><h2>Runs</h2></div><div class='scroll index'>"
          "<table><tr><th>Run</th><th>Best</th><th class='n'>Kept</th><th class='n'>On disk</th>"
          "</tr>\n",
          out);
    for (size_t i = 0; i < report->run_count; i++)
        write_index_row(out, &report->runs[i], i + 1);
    fputs("</table></div></section>\n", out);
}

/* ---- A run's checkpoints ---- */

/* Shortens text to at most `most` bytes, between characters. Returns whether it did. */
static bool cut(char *text, size_t most)
{
    if (strlen(text) <= most)
        return false;
    while (most > 0 && ((unsigned char)text[most] & 0xc0) == 0x80)
        most--;
    text[most] = '\0';
    return true;
}

static void write_metadata(FILE *out, const char *metadata)
{
    char *whole = compact_document(metadata);
    char *start = formatted("%s", whole);
    if (cut(start, INLINE_METADATA_BYTES)) {
        bool shortened = cut(whole, MOST_METADATA_BYTES);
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

static void write_labels(FILE *out, const struct run_report *run, const struct point *point)
{
    const ckpt_info *info = point->info;
    if (info->state == CKPT_STATE_DAMAGED)
        fputs("<b class='chip alarm'>damaged</b> ", out);
    for (size_t i = 0; i < run->winner_count; i++)
        if (run->winners[i].at == point)
            put_between(out, "<b class='chip gold'>best ", run->winners[i].metric, "</b> ");
    for (size_t i = 0; i < info->tag_count; i++)
        put_between(out, "<b class='chip blue'>", info->tags[i], "</b> ");
    if (point->abandoned)
        fputs("<b class='chip'>rolled back</b> ", out);
    for (size_t i = 0; i < info->attachment_count; i++)
        put_between(out, "<b class='chip'>attached: ", info->attachments[i], "</b> ");
}

static size_t metric_columns(const struct run_report *run)
{
    return run->metric_count < MOST_METRIC_COLUMNS ? run->metric_count : MOST_METRIC_COLUMNS;
}

static void write_row(FILE *out, const struct run_report *run, const struct point *point)
{
    const ckpt_info *info = point->info;
    fprintf(out, "<tr><td class='n'>%" PRId64 "</td><td>", info->step);
    write_labels(out, run, point);
    fputs("</td>", out);
    for (size_t i = 0; i < metric_columns(run); i++) {
        const ckpt_metric *metric = find_metric(info, run->metrics[i]);
        fprintf(out, "<td class='n'>%s</td>", metric ? show_rounded(metric->value).text : "");
    }
    fprintf(out, "<td class='n'>%s</td><td>%s</td><td><code>" SHORT_ID "</code></td><td>",
            show_size(info->new_bytes).text, show_time(info->created_ms).text, info->id);
    if (info->metadata)
        write_metadata(out, info->metadata);
    fputs("</td></tr>\n", out);
}

/* The kept or the removed ones, newest first. */
static void write_checkpoints(FILE *out, const struct run_report *run, bool removed)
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
    for (size_t i = run->point_count; i-- > 0;)
        if ((run->points[i].info->state == CKPT_STATE_REMOVED) == removed)
            write_row(out, run, &run->points[i]);
    fputs("</table></div></details>\n", out);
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

static void write_chart(FILE *out, const struct run_report *run, const char *metric)
{
    put_between(out, "<figure><figcaption>", metric ? metric : "Bytes added", "</figcaption>");
    chart_metric(out, run, metric);
    fputs("</figure>\n", out);
}

static void write_run(FILE *out, const struct run_report *run, size_t number)
{
    fprintf(out, "<section class='run' id='run-%zu'><div class='title'>", number);
    put_between(out, "<h2>", run->name, "</h2>");
    write_policy(out, run);
    write_sizes(out, &run->space);
    fputs("</div>\n<div class='charts'>", out);
    for (size_t i = 0; i < run->metric_count && i < MOST_CHARTS; i++)
        write_chart(out, run, run->metrics[i]);
    if (run->metric_count == 0)
        write_chart(out, run, NULL);
    fputs("</div>\n", out);
    if (run->metric_count > MOST_CHARTS)
        fprintf(out, "<p class='dim'>Not drawn: %s, which chunkpoint sql can list.</p>\n",
                show_count(run->metric_count - MOST_CHARTS, "more metric").text);
    write_checkpoints(out, run, false);
    write_checkpoints(out, run, true);
    fputs("</section>\n", out);
}

void page_write(FILE *out, const struct store_report *report, const char *store_address)
{
    write_head(out, store_address);
    put_between(out, "<body><header><div><h1>", store_address, "</h1>");
    fprintf(out, "<p class='dim'>Chunkpoint report, %s UTC</p></div>\n",
            show_time((int64_t)time(NULL) * 1000).text);
    write_totals(out, report);
    fputs("</header>\n<main>", out);
    if (report->run_count == 0) {
        fputs("<section><p>This store has no checkpoints yet.</p></section>\n", out);
    } else {
        fputs("<div class='pair'>", out);
        write_storage(out, report->history);
        write_index(out, report);
        fputs("</div>\n", out);
        chart_legend(out);
    }
    for (size_t i = 0; i < report->run_count; i++)
        write_run(out, &report->runs[i], i + 1);
    fputs("</main></body></html>\n", out);
}
