/* What the ranks tell each other of a run, and how the log in memory takes it on. */
#ifndef ENGINE_NODES_HISTORY_H
#define ENGINE_NODES_HISTORY_H

#include "base/map.h"
#include "engine/store/list.h"

/* A checkpoint, as one disk or the job's history has it. In the history, one that the job's disks
 * cannot make whole stays a share. */
struct history_item {
    struct description description; /* with metadata only for one that is new to the history */
    uint32_t part_count;
    ckpt_state state;
    bool is_held, is_base, has_diverged;
    bool is_edited; /* its labels have changed on that disk since the last census */
};

/* Zero is empty. */
struct history_report {
    struct arena arena;
    uint64_t generation;
    bool has_policy, has_job_policy;
    struct policy policy, job_policy;
    VEC(struct history_item) items;
    struct run_tags deleted_tags;

    /* Only in a disk's. */
    const char *node;
    struct uid last_claim;
    struct run_tags tags; /* for their times */
    int64_t policy_ms;
    bool has_new_policy; /* that a person has set there since the last census */
    bool has_jobs_mirror;
    bool repeats; /* its share of the save in hand has the contents of the step's first */
};

void history_report_encode(struct buffer *out, const struct history_report *report);
int history_report_decode(struct history_report *out, const struct buffer *bytes);
void history_report_free(struct history_report *report);

/* These copy from a run's state. */
int history_report_run(struct history_report *report, const struct run_state *run);
int history_report_add(struct history_report *report, const struct state *state,
                       const struct run_state *run, const struct checkpoint_state *checkpoint);

/* Makes the run in the state of a log in memory what the report says, whose items are in order.
 * Whatever it leaves out counts as removed, and what is removed there stays so. */
int history_adopt(struct state *state, const char *name, const struct history_report *report,
                  bool awaits_mirror);

/* Gives a checkpoint of that state what its log keeps beside the commit record. */
int history_annotate(struct checkpoint_state *checkpoint, const char *metadata,
                     uint32_t part_count);

#endif
