/* What the report says about a store, collected before any of the page is written. */
#ifndef TOOLS_CLI_REPORT_STORE_REPORT_H
#define TOOLS_CLI_REPORT_STORE_REPORT_H

#include <chunkpoint/chunkpoint.h>
#include <stdbool.h>

#define NO_POINT SIZE_MAX

/* A checkpoint, and its place in its run's history. */
struct point {
    const ckpt_info *info;
    size_t before;           /* the earlier point that training went on from, or NO_POINT */
    bool abandoned;          /* the run's last checkpoint does not descend from it */
    const ckpt_info *origin; /* of a fork: its parent, which is in another run */
};

/* The winner of one of a run's best rules. */
struct winner {
    const char *metric;
    const struct point *at;
    double value;
};

struct space {
    uint64_t logical_bytes, disk_bytes, dead_bytes, held_bytes;
};

struct run_report {
    const char *name;
    struct point *points; /* oldest first, removed ones too */
    size_t point_count, removed_count, damaged_count;
    const char **rules;
    size_t rule_count;
    struct winner *winners; /* in the policy's order */
    size_t winner_count;
    const char **metrics; /* those with a winner, then the rest by name */
    size_t metric_count;
    struct space space;
    struct winner best;  /* by the metric that ranks all runs; `at` is NULL if it has no rank */
    ckpt_list **answers; /* from run_find_winner */
    size_t answer_count;
};

struct store_report {
    struct run_report *runs; /* in order once ranking_collect has run */
    size_t run_count, store_run_count;
    size_t checkpoint_count, removed_count, damaged_count;
    struct space space; /* this and the history are the whole store's */
    ckpt_table *history;
    /* These own the texts above. */
    ckpt_list **lists; /* one for each pattern, and then one of the whole store */
    size_t list_count;
    ckpt_table *policies;
};

/* Takes the runs that the patterns match, or without any all. Returns an exit status. Free the
 * report also after a failure. */
int store_report_collect(struct store_report *report, ckpt_store *store, char *const *patterns,
                         size_t pattern_count);
void store_report_free(struct store_report *report);

/* NULL if the report leaves that run out. */
struct run_report *store_report_find(const struct store_report *report, const char *name);

/* Asks the library for RUN@best:METRIC, with `mode` appended. A run has room for one call beside
 * those for its rules. Returns an exit status. Where nothing wins, ckpt_error_message says why. */
int run_find_winner(struct winner *winner, struct run_report *run, ckpt_store *store,
                    const char *metric, const char *mode);

/* Fills in the counts, metrics, branches and forks, once the last winner has been found. */
void store_report_finish(struct store_report *report);

/* The checkpoint that stands for a run: its best, or else its last. */
const struct point *run_shown_point(const struct run_report *run);

#endif
