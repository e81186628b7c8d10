/* The parts of the page. A run is known by its place in the report, from 0. */
#ifndef TOOLS_CLI_REPORT_SECTIONS_H
#define TOOLS_CLI_REPORT_SECTIONS_H

#include "tools/cli/report/ranking.h"

#include <stdio.h>

enum {
    MOST_CHARTS = 12, /* in a section */
    MOST_NAME_BYTES = 48
};

/* The winner, the table of runs, and the charts that compare them. */
void write_sweep(FILE *out, const struct store_report *report, const struct ranking *ranking);
void write_run(FILE *out, const struct store_report *report, size_t place);

/* A label that says where a fork began. */
void write_origin(FILE *out, const struct store_report *report, const ckpt_info *origin);

/* A note on the metrics that are past MOST_CHARTS, if any are. */
void write_undrawn(FILE *out, size_t metric_count);

#endif
