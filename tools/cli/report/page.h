/* The report as one HTML page that loads nothing and runs no script. */
#ifndef TOOLS_CLI_REPORT_PAGE_H
#define TOOLS_CLI_REPORT_PAGE_H

#include "tools/cli/report/store_report.h"

#include <stdio.h>

void page_write(FILE *out, const struct store_report *report, const char *store_address);

/* Its style sheet, in lines that end at a NULL. */
extern const char *const page_style[];

#endif
