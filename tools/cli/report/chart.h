/* The report's charts, as inline SVG that the page's style sheet colours. */
#ifndef TOOLS_CLI_REPORT_CHART_H
#define TOOLS_CLI_REPORT_CHART_H

#include "tools/cli/report/store_report.h"

#include <stdio.h>

/* One metric against the step, with a mark for each checkpoint that has it. A NULL metric draws the
 * bytes that each save added. More than `most_marks` kept or removed ones are dots without tips. */
void chart_metric(FILE *out, const struct run_report *run, const char *metric, size_t most_marks);

/* Logical and stored bytes against time, from ckpt_store_history. */
void chart_storage(FILE *out, const ckpt_table *history);

#endif
