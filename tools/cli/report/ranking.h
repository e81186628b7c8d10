/* Which metric ranks the report's runs, and their order by it. */
#ifndef TOOLS_CLI_REPORT_RANKING_H
#define TOOLS_CLI_REPORT_RANKING_H

#include "tools/cli/report/store_report.h"

struct ranking {
    char *metric; /* NULL if nothing says what is best */
    bool lowest;
    size_t ranked_count;  /* these runs come first, and the rest follow by name */
    size_t dissent_count; /* the runs whose own rule says otherwise */
    char *problem;        /* why the first run without a rank has none, or NULL */
    struct winner lost;   /* the best of the removed checkpoints, if it beats the first run's */
};

/* Sorts the report's runs and fills in their `best`. `wanted` is METRIC[:min|:max], or NULL for the
 * keep-best rule that most runs have. Returns an exit status. */
int ranking_collect(struct ranking *ranking, struct store_report *report, ckpt_store *store,
                    const char *wanted);
void ranking_free(struct ranking *ranking);

#endif
