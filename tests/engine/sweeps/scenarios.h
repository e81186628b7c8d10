/* The work that the sweeps interrupt, and what the store owes its user at each moment of it. */
#ifndef TESTS_ENGINE_SWEEPS_SCENARIOS_H
#define TESTS_ENGINE_SWEEPS_SCENARIOS_H

#include "tests/engine/sweeps/sample.h"

#include <stdatomic.h>

struct scenario {
    const char *name;
    void (*prepare)(const char *folder); /* or NULL, to start with no store */
    int (*act)(ckpt_store *store);
    /* The steps that the run lists, as digits, before the first change and after each. */
    const char *stages[5];
    unsigned first_stage; /* 1 if the last record was not yet synced when its writer died */
    bool repeats;         /* whoever it fails for runs it again */
    char damaged_step;    /* need not load until the act has succeeded */
    char held_step;       /* has a root and no commit, so the next job recovers it */
    bool has_deltas;
    unsigned stride; /* if set, only one in so many of its faults is tried, unless thoroughly */
};

extern const struct scenario first_save, rotation, save_by_ranks, hundredth_record, pruning,
    collection, collection_after_commit, synchronization, staged_copy, mirroring, reparation;

/* In these, each checkpoint is a chain from step 1. */
extern const struct scenario chain_save, chain_pruning, chain_sync, chain_repair;

/* The store must be at a stage from `least`, which was acknowledged, to `most`, which was tried. */
struct promise {
    unsigned least, most;
    bool finished; /* the act succeeded */
};

/* What a scenario's process shares with its sweep, even across a fork. */
struct trial {
    struct promise pending;
    atomic_bool struck; /* the sweep's fault has happened */
    const char *folder; /* of the store */
    const char *address;
};

/* One in how many of the scenario's faults to try. */
unsigned scenario_stride(const struct scenario *play);

/* Makes the scenario's starting store. Each scenario_reset then gives a fresh copy of it. */
struct trial *scenario_prepare(const struct scenario *play);
void scenario_reset(const struct scenario *play);

/* Opens the store, acts, and waits for background cleanup. The caller closes `*store`. */
int scenario_run(ckpt_store **store, const struct scenario *play);

#endif
