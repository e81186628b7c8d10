/* What the jobs on a cluster have done and been told. It is kept by rules that share no code with
 * the engine's, and knows nothing of generations: only descent and time order two checkpoints. */
#ifndef TESTS_SIMULATION_CLUSTER_FACTS_H
#define TESTS_SIMULATION_CLUSTER_FACTS_H

#include "tests/simulation/comm.h"
#include "tests/simulation/request.h"
#include "tests/simulation/site.h"

#define RUN_NAME "run"

enum {
    MOST_LAUNCHES = 12,
    MOST_ATTEMPTS = 80,
    NO_LOSS = 0
};

/* One start of the run's script. */
struct launch {
    struct job job; /* first, since that is what its processes point to */
    enum site disk_of[MOST_RANKS];
    unsigned disks; /* a bit for each site */
    bool has_mirror, has_exchange;

    int64_t began_at, ended_at;
    const struct version *resumed;
    bool has_tried;      /* to save */
    bool has_lost_disk;  /* to a wipe */
    uint64_t granted_at; /* the record by which the mirror granted its claim, or 0 */
};

/* A save that a job has asked for. */
struct attempt {
    struct launch *launch;
    int64_t step;
    struct variants bytes;
    int loss; /* no two have the same, unless it is NO_LOSS */
    bool is_scored_late, has_been_scored;
    struct version *acknowledged; /* as this */
    bool was_refused;             /* some rank was told that it had failed */
    bool was_in_doubt;            /* some rank was not told how it had ended */
    bool has_failed; /* and not for a conflict, of which it may hear once every share is durable */
};

/* A checkpoint, wherever it is stored. */
struct version {
    struct uid id;
    const struct attempt *save; /* the first with its id */
    int64_t acknowledged_at;
    int64_t condemned_at, removed_at; /* when a person asked to remove it, and was told so */
    bool has_other_loss;              /* than that of its save */
    bool is_scored_in_mirror;
    unsigned reached; /* a bit for each site that has ever had some of it */
};

extern struct facts {
    bool has_mirror;
    struct keeping rules, mirror_rules;
    bool mirror_has_own_rules;
    uint64_t record_count;
    struct {
        struct launch items[MOST_LAUNCHES];
        size_t count;
    } launches;
    struct {
        struct attempt items[MOST_ATTEMPTS];
        size_t count;
    } attempts;
    struct {
        struct version items[MOST_ATTEMPTS];
        size_t count;
    } versions;
} facts;

struct launch *launch_new(void);
struct attempt *attempt_new(struct launch *launch);

/* Each save has its place in `attempts` as the metric "serial". */
struct version *version_see(struct uid id, const ckpt_metric *metrics, size_t count);
struct version *version_find(struct uid id); /* or NULL */
struct version *version_named(const char *id);
int version_step(const struct version *version); /* -1 for NULL */

/* Whether `later` came after `earlier` in one job, or in a chain of resumes. */
bool version_descends(const struct version *later, const struct version *earlier);

/* Whether it may take the other's place as the run's latest: by descent, or by a later claim. */
bool version_may_succeed(const struct version *later, const struct version *earlier);

/* Whether another job has been saving at any time since this one began. */
bool launch_has_rival(const struct launch *launch);

/* The last checkpoint that had been acknowledged by then and that nobody has asked to remove, of
 * the job that has no rival; or NULL. */
const struct version *facts_tip(int64_t then);

/* Whether fewer than `count` other saves can have had as low a loss. */
bool version_is_among_best(const struct version *version, int64_t count);

/* Whether a person has been removing a checkpoint at any time since this job began. */
bool launch_meets_removal(const struct launch *launch);

/* Whether more than one job has started afresh and saved. */
bool facts_have_two_roots(void);

#endif
