/* The settings that differ between runs. A setting is a member of the checkpoints' metadata, named
 * by its path, as in "optim.lr". What a job changes as it goes, such as the epoch, is progress. */
#ifndef TOOLS_CLI_REPORT_SETTINGS_H
#define TOOLS_CLI_REPORT_SETTINGS_H

#include "tools/cli/report/store_report.h"

#include <jansson.h>

struct settings {
    const char **names; /* the most telling first */
    size_t count;
    const char **progress; /* these are left out */
    size_t progress_count;
    json_t *values, *paths; /* they own the texts */
};

void settings_collect(struct settings *settings, const struct store_report *report);
void settings_free(struct settings *settings);

/* As the run had it at run_shown_point, or NULL if it never had it. */
const char *settings_value(const struct settings *settings, size_t place, const char *name);

#endif
