/* What the jobs' store should hold, kept by rules that share no code with the engine's.
 *
 * A change happens at the moment when its record enters the log. The model then checks that
 * somebody asked for it and that its effects are the right ones, and keeps the state after every
 * record: whatever a reader is told must have been true at some moment of its call. */
#ifndef TESTS_SIMULATION_MODEL_H
#define TESTS_SIMULATION_MODEL_H

#include "tests/simulation/ledger.h"

enum {
    MOST_CHECKPOINTS = 80
};

struct checkpoint_summary {
    struct uid id;
    const struct request *save;
    const struct manifest *stored; /* the last that it has had */
    struct summary order;
    int fuller; /* the fallback that it names, for the parts that it lacks */
    uint64_t committed_at, removed_at, marked_at; /* records, or 0 */
    int64_t first_marked;                         /* a time */
    bool has_lost_manifest;                       /* to a removal or to another manifest */
};

/* The store after one record. */
struct moment {
    bool live[MOST_CHECKPOINTS], damaged[MOST_CHECKPOINTS], diverged[MOST_CHECKPOINTS];
    int loss[MOST_CHECKPOINTS];
    int tagged[RUNS][TAGS];
    struct keeping rules[RUNS];
};

void model_begin(void);

/* The model follows the jobs' store until its log is purged. */
void model_end(void);
bool model_follows(enum site where);

/* The store tells of these as they happen. */
void model_see_record(const struct record *record, const struct process *sender,
                      struct request *request);
void model_see_sync(uint64_t number);
void model_see_removal(const char *key, const struct process *sender);
void model_see_miss(const char *key);

/* Holds the engine to what it has told a caller. */
void model_see_answer(struct request *request, int status);

uint64_t model_last_record(void);
const struct moment *model_at(uint64_t record_number);
int model_checkpoint_count(void);
const struct checkpoint_summary *model_checkpoint(int number);
int model_find(struct uid id); /* NONE if it was never committed */
int model_resolve(const struct moment *then, struct ref wanted);

/* Fills `order` with a run's checkpoints, oldest first, and returns their count. They are those
 * that are live then, or with NULL all that it has had. */
int model_list(int order[MOST_CHECKPOINTS], const struct moment *then, int run);

/* Whether a checkpoint or a held save needs an object, counting those whose end is not durable. */
bool model_needs(const char *key);

bool model_holds(struct uid save);
const struct manifest *model_any_held(void); /* or NULL */

#endif
