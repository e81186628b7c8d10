/* The chart of one metric in all runs. */
#ifndef TOOLS_CLI_REPORT_COMPARISON_H
#define TOOLS_CLI_REPORT_COMPARISON_H

#include "tools/cli/report/ranking.h"

#include <stdio.h>

/* A figure with its caption. */
void comparison_draw(FILE *out, const struct store_report *report, const struct ranking *ranking,
                     const char *metric);

/* Names the runs that have a colour of their own. */
void comparison_legend(FILE *out, const struct store_report *report, const struct ranking *ranking);

/* The class attribute that gives a run's line and its row one colour, and ties them together. */
void put_line_class(FILE *out, const struct ranking *ranking, size_t place);

#endif
