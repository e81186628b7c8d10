/* What the report says about a store, collected before any of the page is written. */
#ifndef TOOLS_CLI_REPORT_STORE_REPORT_H
#define TOOLS_CLI_REPORT_STORE_REPORT_H

#include <chunkpoint/chunkpoint.h>
#include <stdbool.h>

#define NO_POINT SIZE_MAX

/* A checkpoint, and its place in its run's history. */
struct point {
    const ckpt_info *info;
    size_t before;  /* the earlier point that training went on from, or NO_POINT */
    bool abandoned; /* the run's last checkpoint does not descend from it */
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
    size_t point_count, removed_count;
    const char **rules;
    size_t rule_count;
    struct winner *winners; /* in the policy's order */
    size_t winner_count;
    const char **metrics; /* those with a winner, then the rest by name */
    size_t metric_count;
    struct space space;
};

struct store_report {
    struct run_report *runs; /* by name */
    size_t run_count;
    size_t checkpoint_count, removed_count, damaged_count;
    struct space space;
    ckpt_table *history;
    /* These own the texts above. */
    ckpt_list *list;
    ckpt_table *policies;
};

/* Returns an exit status. Free the report also after a failure. */
int store_report_collect(struct store_report *report, ckpt_store *store);
void store_report_free(struct store_report *report);

#endif
