/* The report as one HTML page that loads nothing and runs no script. */
#ifndef TOOLS_CLI_REPORT_PAGE_H
#define TOOLS_CLI_REPORT_PAGE_H

#include "tools/cli/report/ranking.h"

#include <stdio.h>

void page_write(FILE *out, const struct store_report *report, const struct ranking *ranking,
                const char *store_address);

/* Its style sheet, in lines that end at a NULL. */
extern const char *const page_style[];

/* The rules by which hovering on a run's row or line picks the run out everywhere. */
void write_hover_rules(FILE *out, size_t run_count);

#endif
