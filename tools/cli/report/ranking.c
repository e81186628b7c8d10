/* Picks the rule, and puts the runs in order. The library says which checkpoint is a run's best. */
#include "tools/cli/report/ranking.h"

#include "tools/cli/command.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct rule {
    const char *metric; /* NULL for none */
    bool lowest;
};

/* A run's first keep-best rule, or its first for `metric`. */
static struct rule own_rule(const ckpt_table *policies, const char *run, const char *metric)
{
    for (size_t row = 0; row < ckpt_table_rows(policies); row++) {
        if (!row_is(policies, row, "run", run))
            continue;
        bool lowest = row_is(policies, row, "kind", "lowest");
        if ((lowest || row_is(policies, row, "kind", "highest")) &&
            (!metric || row_is(policies, row, "metric", metric)))
            return (struct rule){row_text(policies, row, "metric"), lowest};
    }
    return (struct rule){0};
}

static bool agree(struct rule a, struct rule b)
{
    return a.metric && b.metric && a.lowest == b.lowest && strcmp(a.metric, b.metric) == 0;
}

static void take_commonest_rule(struct ranking *ranking, const struct store_report *report,
                                const char *metric)
{
    struct rule *rules = allocate(report->run_count, sizeof *rules), commonest = {0};
    size_t rule_count = 0, most_votes = 0;
    for (size_t i = 0; i < report->run_count; i++) {
        rules[rule_count] = own_rule(report->policies, report->runs[i].name, metric);
        rule_count += rules[rule_count].metric != NULL;
    }
    for (size_t i = 0; i < rule_count; i++) {
        size_t votes = 0;
        for (size_t other = i; other < rule_count; other++)
            votes += agree(rules[i], rules[other]);
        if (votes > most_votes) {
            most_votes = votes;
            commonest = rules[i];
        }
    }
    ranking->metric = commonest.metric ? formatted("%s", commonest.metric) : NULL;
    ranking->lowest = commonest.lowest;
    ranking->dissent_count = rule_count - most_votes;
    free(rules);
}

static bool has_metric(const struct store_report *report, const char *metric)
{
    for (size_t r = 0; r < report->run_count; r++)
        for (size_t i = 0; i < report->runs[r].point_count; i++)
            if (find_metric(report->runs[r].points[i].info, metric))
                return true;
    return false;
}

static int refuse_metric(struct store_report *report, const char *metric)
{
    enum {
        MOST_SHOWN = 20
    };
    const char *names[MOST_SHOWN + 1];
    size_t count = 0;
    store_report_finish(report);
    for (size_t r = 0; r < report->run_count; r++) {
        for (size_t m = 0; m < report->runs[r].metric_count && count <= MOST_SHOWN; m++) {
            size_t at = 0;
            while (at < count && strcmp(names[at], report->runs[r].metrics[m]) != 0)
                at++;
            names[at] = at < MOST_SHOWN ? report->runs[r].metrics[m] : "and more";
            count += at == count;
        }
    }
    char *known = joined(names, count);
    int status = failed("--rank-by: no run has the metric '%s' (metrics: %s)", metric,
                        count > 0 ? known : "none");
    free(known);
    return status;
}

/* A metric's own name may have a colon in it. */
static int take_stated_rule(struct ranking *ranking, const struct store_report *report,
                            const char *wanted)
{
    const char *mode = strrchr(wanted, ':');
    bool is_direction = mode && (strcmp(mode, ":min") == 0 || strcmp(mode, ":max") == 0);
    if (!is_direction && has_metric(report, wanted))
        return misused("--rank-by: none of the runs has a keep-best rule for '%s', so give "
                       "%s:min or %s:max",
                       wanted, wanted, wanted);
    ranking->metric =
        formatted("%.*s", (int)(mode ? (size_t)(mode - wanted) : strlen(wanted)), wanted);
    ranking->lowest = is_direction && strcmp(mode, ":min") == 0;
    if (mode && !is_direction && has_metric(report, ranking->metric))
        return misused("--rank-by: '%s' is no direction: give %s:min or %s:max", mode + 1,
                       ranking->metric, ranking->metric);
    return DONE;
}

/* As in a ref, a run's own rule leaves out its early steps unless the direction is stated. */
static int find_best(struct ranking *ranking, struct store_report *report, ckpt_store *store,
                     bool is_stated)
{
    struct rule rule = {ranking->metric, ranking->lowest};
    const char *mode = rule.lowest ? ":min" : ":max";
    for (size_t i = 0; i < report->run_count; i++) {
        struct run_report *run = &report->runs[i];
        bool is_own = !is_stated && agree(rule, own_rule(report->policies, run->name, rule.metric));
        NEED(run_find_winner(&run->best, run, store, rule.metric, is_own ? "" : mode));
        if (!run->best.at && !ranking->problem)
            ranking->problem = formatted("%s", ckpt_error_message());
        ranking->ranked_count += run->best.at != NULL;
    }
    return DONE;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct run_report *)a)->name, ((const struct run_report *)b)->name);
}

/* Ties go as for PATTERN@best: to the earlier step, and then to the first name. */
static int by_rank(const void *a, const void *b, void *arg)
{
    const struct winner *x = &((const struct run_report *)a)->best;
    const struct winner *y = &((const struct run_report *)b)->best;
    const struct ranking *ranking = arg;
    if (!x->at || !y->at)
        return x->at || y->at ? (x->at ? -1 : 1) : by_name(a, b);
    if (x->value != y->value)
        return (x->value < y->value) == ranking->lowest ? -1 : 1;
    if (x->at->info->step != y->at->info->step)
        return x->at->info->step < y->at->info->step ? -1 : 1;
    return by_name(a, b);
}

static void find_lost(struct ranking *ranking, const struct store_report *report)
{
    double record = report->runs[0].best.value;
    for (size_t r = 0; r < report->run_count; r++) {
        for (size_t i = 0; i < report->runs[r].point_count; i++) {
            const struct point *point = &report->runs[r].points[i];
            const ckpt_metric *found = find_metric(point->info, ranking->metric);
            if (point->info->state != CKPT_STATE_REMOVED || !found || !isfinite(found->value) ||
                (ranking->lowest ? found->value >= record : found->value <= record))
                continue;
            record = found->value;
            ranking->lost = (struct winner){ranking->metric, point, record};
        }
    }
}

int ranking_collect(struct ranking *ranking, struct store_report *report, ckpt_store *store,
                    const char *wanted)
{
    *ranking = (struct ranking){0};
    qsort(report->runs, report->run_count, sizeof *report->runs, by_name);
    take_commonest_rule(ranking, report, wanted);
    bool is_stated = wanted && !ranking->metric;
    if (is_stated)
        NEED(take_stated_rule(ranking, report, wanted));
    if (wanted && !has_metric(report, ranking->metric))
        return refuse_metric(report, ranking->metric);
    if (!ranking->metric)
        return DONE;
    NEED(find_best(ranking, report, store, is_stated));
    qsort_r(report->runs, report->run_count, sizeof *report->runs, by_rank, ranking);
    if (ranking->ranked_count > 0)
        find_lost(ranking, report);
    else if (wanted && ranking->problem)
        return failed("--rank-by: %s", ranking->problem);
    return DONE;
}

void ranking_free(struct ranking *ranking)
{
    free(ranking->metric);
    free(ranking->problem);
}
