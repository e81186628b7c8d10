/* The page's structure: the runs side by side, the store's size, and then each run. */
#include "tools/cli/report/page.h"

#include "tools/cli/report/chart.h"
#include "tools/cli/report/html.h"
#include "tools/cli/report/plot.h"
#include "tools/cli/report/sections.h"

#include <math.h>
#include <time.h>

static void write_head(FILE *out, const char *store_address, size_t run_count)
{
    fputs("<!DOCTYPE html>\n<html lang='en'><head><meta charset='utf-8'>\n"
          "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
          "<meta http-equiv='Content-Security-Policy' "
          "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n",
          out);
    put_between(out, "<title>", store_address, " - Chunkpoint report</title>\n<style>\n");
    for (const char *const *line = page_style; *line; line++)
        fprintf(out, "%s\n", *line);
    write_hover_rules(out, run_count);
    fputs("</style></head>\n", out);
}

static void write_counts(FILE *out, const struct store_report *report)
{
    fprintf(out, "<dl class='totals'><div><dt>Runs</dt><dd>%zu", report->run_count);
    if (report->run_count < report->store_run_count)
        fprintf(out, " <small>of %zu</small>", report->store_run_count);
    fprintf(out,
            "</dd></div><div><dt>Checkpoints kept</dt><dd>%zu <small>of %zu</small></dd></div>",
            report->checkpoint_count - report->removed_count, report->checkpoint_count);
    if (report->damaged_count > 0)
        fprintf(out, "<div class='alarm'><dt>Damaged</dt><dd>%zu</dd></div>",
                report->damaged_count);
    fputs("</dl>", out);
}

static void write_space(FILE *out, const struct space *space)
{
    fprintf(
        out,
        "<dl class='totals'><div><dt>Logical size</dt><dd>%s</dd></div><div><dt>On disk</dt><dd>%s",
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

static void write_storage(FILE *out, const struct store_report *report)
{
    fputs("<section id='storage'><div class='title'><h2>Size of the whole store</h2>"
          "<p class='legend'><span><i class='logical'></i>logical</span>"
          "<span><i class='stored'></i>in packs</span></p></div>\n<div class='pair'>",
          out);
    write_space(out, &report->space);
    if (ckpt_table_rows(report->history) > 0)
        chart_storage(out, report->history);
    fputs("</div></section>\n", out);
}

void page_write(FILE *out, const struct store_report *report, const struct ranking *ranking,
                const char *store_address)
{
    write_head(out, store_address, report->run_count);
    put_between(out, "<body><header><div><h1>", store_address, "</h1>");
    fprintf(out, "<p class='dim'>Chunkpoint report, %s UTC</p></div>\n",
            show_time((int64_t)time(NULL) * 1000).text);
    write_counts(out, report);
    fputs("</header>\n<main>", out);
    if (report->run_count == 0) {
        fputs("<section><p>There are no checkpoints yet.</p></section>\n", out);
    } else {
        write_sweep(out, report, ranking);
        write_storage(out, report);
        draw_legend(out);
    }
    for (size_t place = 0; place < report->run_count; place++)
        write_run(out, report, place);
    fputs("</main></body></html>\n", out);
}
