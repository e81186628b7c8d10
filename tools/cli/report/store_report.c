/* Groups the library's listing, policies and usage by run. */
#include "tools/cli/report/store_report.h"

#include "tools/cli/command.h"
#include "tools/cli/rows.h"

#include <stdlib.h>
#include <string.h>

static size_t point_with_id(const struct run_report *run, size_t end, const char *id)
{
    while (id && end-- > 0)
        if (strcmp(run->points[end].info->id, id) == 0)
            return end;
    return NO_POINT;
}

static size_t point_before(const struct run_report *run, size_t index)
{
    if (index == 0)
        return NO_POINT;
    const ckpt_info *info = run->points[index].info;
    const struct point *previous = &run->points[index - 1];
    if (info->generation == previous->info->generation)
        return info->step == previous->info->step ? previous->before : index - 1;
    /* A new job goes on from where it resumed. One that did not may have started over. */
    size_t parent = point_with_id(run, index, info->parent);
    return parent == NO_POINT && info->step > previous->info->step ? index - 1 : parent;
}

static void collect_points(struct run_report *run, const ckpt_list *list, size_t first)
{
    run->name = ckpt_list_get(list, first)->run;
    size_t end = first + 1;
    while (end < ckpt_list_count(list) && strcmp(ckpt_list_get(list, end)->run, run->name) == 0)
        end++;
    run->point_count = end - first;
    run->points = allocate(run->point_count, sizeof *run->points);
    for (size_t i = 0; i < run->point_count; i++) {
        run->points[i] = (struct point){.info = ckpt_list_get(list, first + i), .abandoned = true};
        run->points[i].before = point_before(run, i);
        run->removed_count += run->points[i].info->state == CKPT_STATE_REMOVED;
    }
    for (size_t i = run->point_count - 1; i != NO_POINT; i = run->points[i].before)
        run->points[i].abandoned = false;
}

/* The library decides who is best. A rule that has no winner yet marks nobody. */
static void collect_winner(struct run_report *run, ckpt_store *store, const char *metric)
{
    char *address = formatted("%s@best:%s", run->name, metric);
    ckpt_list *best = NULL;
    size_t index = NO_POINT;
    if (ckpt_store_resolve(&best, store, address, 0) == CKPT_OK)
        index = point_with_id(run, run->point_count, ckpt_list_get(best, 0)->id);
    const ckpt_metric *found =
        index == NO_POINT ? NULL : find_metric(run->points[index].info, metric);
    if (found)
        run->winners[run->winner_count++] =
            (struct winner){metric, &run->points[index], found->value};
    ckpt_list_free(best);
    free(address);
}

static void collect_rules(struct run_report *run, ckpt_store *store, const ckpt_table *policies)
{
    size_t count = rows_matching(policies, "run", run->name);
    run->rules = allocate(count, sizeof *run->rules);
    run->winners = allocate(count, sizeof *run->winners);
    for (size_t row = 0; row < ckpt_table_rows(policies); row++) {
        if (!row_is(policies, row, "run", run->name))
            continue;
        run->rules[run->rule_count++] = row_text(policies, row, "rule");
        if (row_is(policies, row, "kind", "lowest") || row_is(policies, row, "kind", "highest"))
            collect_winner(run, store, row_text(policies, row, "metric"));
    }
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void move_to_front(const char **names, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(names[i], name) == 0) {
            memmove(names + 1, names, i * sizeof *names);
            names[0] = name;
            return;
        }
    }
}

static void collect_metrics(struct run_report *run)
{
    size_t total = 0;
    for (size_t i = 0; i < run->point_count; i++)
        total += run->points[i].info->metric_count;
    const char **names = allocate(total, sizeof *names);
    size_t count = 0;
    for (size_t i = 0; i < run->point_count; i++)
        for (size_t m = 0; m < run->points[i].info->metric_count; m++)
            names[count++] = run->points[i].info->metrics[m].name;
    qsort(names, count, sizeof *names, compare_names);
    size_t distinct = 0;
    for (size_t i = 0; i < count; i++)
        if (distinct == 0 || strcmp(names[distinct - 1], names[i]) != 0)
            names[distinct++] = names[i];
    for (size_t i = run->winner_count; i-- > 0;)
        move_to_front(names, distinct, run->winners[i].metric);
    run->metrics = names;
    run->metric_count = distinct;
}

static void collect_runs(struct store_report *report, ckpt_store *store)
{
    report->checkpoint_count = ckpt_list_count(report->list);
    report->runs = allocate(report->checkpoint_count, sizeof *report->runs);
    for (size_t first = 0; first < report->checkpoint_count;) {
        struct run_report *run = &report->runs[report->run_count++];
        collect_points(run, report->list, first);
        collect_rules(run, store, report->policies);
        collect_metrics(run);
        report->removed_count += run->removed_count;
        first += run->point_count;
    }
    for (size_t i = 0; i < report->checkpoint_count; i++)
        report->damaged_count += ckpt_list_get(report->list, i)->state == CKPT_STATE_DAMAGED;
}

static void take_usage(struct store_report *report, const ckpt_table *usage, size_t row)
{
    const char *name = row_text(usage, row, "run");
    struct space space = {
        .logical_bytes = (uint64_t)row_integer(usage, row, "logical_bytes"),
        .disk_bytes = (uint64_t)row_integer(usage, row, "disk_bytes"),
        .dead_bytes = (uint64_t)row_integer(usage, row, "dead_bytes"),
        .held_bytes = (uint64_t)row_integer(usage, row, "held_bytes"),
    };
    if (!name)
        report->space = space;
    for (size_t i = 0; name && i < report->run_count; i++)
        if (strcmp(report->runs[i].name, name) == 0)
            report->runs[i].space = space;
}

int store_report_collect(struct store_report *report, ckpt_store *store)
{
    *report = (struct store_report){0};
    ckpt_table *usage = NULL;
    NEED(
        check(ckpt_store_list(&report->list, store, NULL, CKPT_LIST_REMOVED | CKPT_LIST_METADATA)));
    NEED(check(ckpt_store_policy(&report->policies, store, NULL)));
    NEED(check(ckpt_store_history(&report->history, store)));
    NEED(check(ckpt_store_usage(&usage, store)));
    collect_runs(report, store);
    for (size_t row = 0; row < ckpt_table_rows(usage); row++)
        take_usage(report, usage, row);
    ckpt_table_free(usage);
    return DONE;
}

void store_report_free(struct store_report *report)
{
    for (size_t i = 0; i < report->run_count; i++) {
        free(report->runs[i].points);
        free(report->runs[i].rules);
        free(report->runs[i].winners);
        free(report->runs[i].metrics);
    }
    free(report->runs);
    ckpt_table_free(report->history);
    ckpt_table_free(report->policies);
    ckpt_list_free(report->list);
}
