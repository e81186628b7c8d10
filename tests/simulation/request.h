/* What the actors ask for, in the simulation's own terms. */
#ifndef TESTS_SIMULATION_REQUEST_H
#define TESTS_SIMULATION_REQUEST_H

#include "engine/state/policy.h"
#include "tests/simulation/world.h"

enum {
    RUNS = 2,
    TAGS = 2,
    NONE = 0 /* checkpoints are numbered from 1, in order of commit */
};

extern const char *const run_names[RUNS], *const tag_names[TAGS];

struct ref {
    enum {
        BY_LATEST,
        BY_BEST,
        BY_STEP,
        BY_TAG,
        BY_ID
    } kind;
    int run;
    int64_t value; /* a step, a tag or a checkpoint's number */
};

/* A policy. Each count that is not 0 is a rule. */
struct keeping {
    int64_t last, lowest, every;
};

/* Which of a few values each tensor has. There are so few that saves often share chunks. */
struct variants {
    unsigned weights, frozen, cursor;
    unsigned optimizer; /* 0 leaves it out */
    unsigned era;       /* a new one changes every chunk that is large enough to be reused */
};

/* The ranks that save together. */
struct job {
    bool imports, sets_policy;
    struct keeping rules;
    uint32_t world_size, blind_ranks;
    bool met_full_disk;    /* the store sets this */
    bool has_committed;    /* the model sets this */
    bool found_its_policy; /* and this, if another job recovered its save and gave the same */
};

struct request {
    enum {
        ASK_SAVE,
        ASK_TAG,
        ASK_UNTAG,
        ASK_METRIC,
        ASK_REMOVE,
        ASK_PRUNE,
        ASK_POLICY,
        ASK_SYNC,      /* of the checkpoint in `target` */
        ASK_SYNC_WHOLE /* of its run */
    } kind;
    struct ref target; /* for a save, its run and step */
    int tag;           /* or -1 */
    int loss;          /* no two requests have the same */
    bool diverged;     /* a save's other metric is NaN */
    bool force;        /* overwrite, remove although tagged, or prune after a sync */
    struct keeping rules;
    struct variants bytes;
    int base;
    int64_t made_at;

    struct uid checkpoint; /* that a save's root names, or that a metric is for */
    uint64_t applied_at;   /* the record that carried it out, or 0 */
    bool refused;          /* its caller was told that it had failed */
};

void requests_begin(void);

/* It lasts until the next requests_begin, and has its own loss and no tag. */
struct request *request_new(void);
struct request *request_with(const ckpt_metric *metrics, size_t count);

int run_number(const char *name);
int tag_number(const char *name);

struct keeping any_policy(void);
struct keeping keeping_of(struct policy policy);
bool keeping_equal(struct keeping a, struct keeping b);
size_t rules_of(ckpt_rule rules[3], struct keeping wanted);

#endif
