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

/* Where the run that starts at `first` ends. */
static size_t run_end(const ckpt_list *list, size_t first)
{
    const char *name = ckpt_list_get(list, first)->run;
    size_t end = first + 1;
    while (end < ckpt_list_count(list) && strcmp(ckpt_list_get(list, end)->run, name) == 0)
        end++;
    return end;
}

static size_t count_runs(const ckpt_list *list)
{
    size_t count = 0;
    for (size_t first = 0; first < ckpt_list_count(list); first = run_end(list, first))
        count++;
    return count;
}

static size_t add_point(struct run_report *run, const ckpt_info *info)
{
    size_t index = run->point_count++;
    run->points[index] = (struct point){.info = info, .abandoned = true};
    run->points[index].before = point_before(run, index);
    return index;
}

/* A job may have saved or measured its best since the run was listed, so the answer replaces what
 * the listing has. */
int run_find_winner(struct winner *winner, struct run_report *run, ckpt_store *store,
                    const char *metric, const char *mode)
{
    *winner = (struct winner){0};
    char *address = formatted("%s@best:%s%s", run->name, metric, mode);
    int rc =
        ckpt_store_resolve(&run->answers[run->answer_count], store, address, CKPT_LIST_METADATA);
    free(address);
    /* Nothing ranks yet, or the log is damaged: the page is of use all the same. */
    if (rc != CKPT_OK)
        return rc == CKPT_ENOTFOUND || rc == CKPT_ECORRUPT ? DONE : check(rc);
    const ckpt_info *info = ckpt_list_get(run->answers[run->answer_count++], 0);
    size_t index = point_with_id(run, run->point_count, info->id);
    struct point *point = &run->points[index == NO_POINT ? add_point(run, info) : index];
    point->info = info;
    const ckpt_metric *found = find_metric(info, metric);
    if (found)
        *winner = (struct winner){metric, point, found->value};
    return DONE;
}

const struct point *run_shown_point(const struct run_report *run)
{
    return run->best.at ? run->best.at : &run->points[run->point_count - 1];
}

static int collect_run(struct run_report *run, const ckpt_list *list, size_t first,
                       ckpt_store *store, const ckpt_table *policies)
{
    run->name = ckpt_list_get(list, first)->run;
    size_t end = run_end(list, first), rule_count = rows_matching(policies, "run", run->name);
    size_t most_answers = rule_count + 1;
    run->points = allocate(end - first + most_answers, sizeof *run->points);
    run->answers = allocate(most_answers, sizeof(ckpt_list *));
    run->rules = allocate(rule_count, sizeof *run->rules);
    run->winners = allocate(rule_count, sizeof *run->winners);
    for (size_t i = first; i < end; i++)
        add_point(run, ckpt_list_get(list, i));
    for (size_t row = 0; row < ckpt_table_rows(policies); row++) {
        if (!row_is(policies, row, "run", run->name))
            continue;
        run->rules[run->rule_count++] = row_text(policies, row, "rule");
        if (!row_is(policies, row, "kind", "lowest") && !row_is(policies, row, "kind", "highest"))
            continue;
        /* A rule that has no winner yet marks nobody. */
        struct winner *winner = &run->winners[run->winner_count];
        NEED(run_find_winner(winner, run, store, row_text(policies, row, "metric"), ""));
        run->winner_count += winner->at != NULL;
    }
    return DONE;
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

struct run_report *store_report_find(const struct store_report *report, const char *name)
{
    for (size_t i = 0; i < report->run_count; i++)
        if (strcmp(report->runs[i].name, name) == 0)
            return &report->runs[i];
    return NULL;
}

/* Patterns may overlap, so a run that is there already is passed over. */
static int collect_runs(struct store_report *report, ckpt_store *store, const ckpt_list *list)
{
    for (size_t first = 0; first < ckpt_list_count(list); first = run_end(list, first))
        if (!store_report_find(report, ckpt_list_get(list, first)->run))
            NEED(collect_run(&report->runs[report->run_count++], list, first, store,
                             report->policies));
    return DONE;
}

struct listed {
    const char *id; /* first, for compare_names */
    const ckpt_info *info;
};

/* A parent may be in a run that the report leaves out. */
static void collect_origins(struct store_report *report)
{
    const ckpt_list *everything = report->lists[report->list_count - 1];
    size_t count = ckpt_list_count(everything);
    struct listed *by_id = allocate(count, sizeof *by_id);
    for (size_t i = 0; i < count; i++) {
        const ckpt_info *info = ckpt_list_get(everything, i);
        by_id[i] = (struct listed){info->id, info};
    }
    qsort(by_id, count, sizeof *by_id, compare_names);
    for (size_t r = 0; r < report->run_count; r++) {
        for (size_t i = 0; i < report->runs[r].point_count; i++) {
            struct point *point = &report->runs[r].points[i];
            const char *id = point->info->parent;
            const struct listed *parent =
                id ? bsearch(&id, by_id, count, sizeof *by_id, compare_names) : NULL;
            if (parent && strcmp(parent->info->run, point->info->run) != 0)
                point->origin = parent->info;
        }
    }
    free(by_id);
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
    struct run_report *run = name ? store_report_find(report, name) : NULL;
    if (run)
        run->space = space;
    else if (!name)
        report->space = space;
}

int store_report_collect(struct store_report *report, ckpt_store *store, char *const *patterns,
                         size_t pattern_count)
{
    *report = (struct store_report){.list_count = pattern_count + 1};
    report->lists = allocate(report->list_count, sizeof(ckpt_list *));
    unsigned flags = CKPT_LIST_PATTERN | CKPT_LIST_REMOVED | CKPT_LIST_METADATA;
    for (size_t i = 0; i < pattern_count; i++)
        NEED(check(ckpt_store_list(&report->lists[i], store, patterns[i], flags)));
    NEED(check(ckpt_store_list(&report->lists[pattern_count], store, NULL,
                               pattern_count ? CKPT_LIST_REMOVED : flags)));
    NEED(check(ckpt_store_policy(&report->policies, store, NULL)));
    NEED(check(ckpt_store_history(&report->history, store)));
    report->store_run_count = count_runs(report->lists[pattern_count]);
    size_t shown_lists = pattern_count ? pattern_count : 1, most_runs = 0;
    for (size_t i = 0; i < shown_lists; i++)
        most_runs += count_runs(report->lists[i]);
    report->runs = allocate(most_runs, sizeof *report->runs);
    for (size_t i = 0; i < shown_lists; i++)
        NEED(collect_runs(report, store, report->lists[i]));
    ckpt_table *usage = NULL;
    NEED(check(ckpt_store_usage(&usage, store)));
    for (size_t row = 0; row < ckpt_table_rows(usage); row++)
        take_usage(report, usage, row);
    ckpt_table_free(usage);
    return DONE;
}

void store_report_finish(struct store_report *report)
{
    for (size_t r = 0; r < report->run_count; r++) {
        struct run_report *run = &report->runs[r];
        for (size_t i = 0; i < run->point_count; i++) {
            run->removed_count += run->points[i].info->state == CKPT_STATE_REMOVED;
            run->damaged_count += run->points[i].info->state == CKPT_STATE_DAMAGED;
        }
        for (size_t i = run->point_count - 1; i != NO_POINT; i = run->points[i].before)
            run->points[i].abandoned = false;
        collect_metrics(run);
        report->checkpoint_count += run->point_count;
        report->removed_count += run->removed_count;
        report->damaged_count += run->damaged_count;
    }
    collect_origins(report);
}

void store_report_free(struct store_report *report)
{
    for (size_t i = 0; i < report->run_count; i++) {
        for (size_t a = 0; a < report->runs[i].answer_count; a++)
            ckpt_list_free(report->runs[i].answers[a]);
        free(report->runs[i].answers);
        free(report->runs[i].points);
        free(report->runs[i].rules);
        free(report->runs[i].winners);
        free(report->runs[i].metrics);
    }
    free(report->runs);
    ckpt_table_free(report->history);
    ckpt_table_free(report->policies);

    for (size_t i = 0; i < report->list_count; i++)
        ckpt_list_free(report->lists[i]);
    free(report->lists);
}
