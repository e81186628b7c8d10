/* What the store should hold, kept by rules that share no code with the engine's.
 *
 * A change happens at the moment when its record enters the log. The model then checks that
 * somebody asked for it and that its effects are the right ones, and keeps the state after every
 * record: whatever a reader is told must have been true at some moment of its call. */
#ifndef TESTS_SIMULATION_MODEL_H
#define TESTS_SIMULATION_MODEL_H

#include "engine/model/record.h"
#include "tests/simulation/world.h"

enum {
    RUNS = 2,
    TAGS = 2,
    MOST_CHECKPOINTS = 64,
    NONE = 0 /* checkpoints are numbered from 1, in order of commit */
};

extern const char *const run_names[RUNS], *const tag_names[TAGS];

typedef struct ref {
    enum {
        BY_LATEST,
        BY_BEST,
        BY_STEP,
        BY_TAG,
        BY_ID
    } kind;
    int run;
    int64_t value; /* a step, a tag or a checkpoint's number */
} ref;

/* A policy. Each count that is not 0 is a rule. */
typedef struct keeping {
    int64_t last, lowest, every;
} keeping;

/* Which of a few values each tensor has. There are so few that saves often share chunks. */
typedef struct variants {
    unsigned weights, frozen, cursor;
} variants;

/* The ranks that save together. */
typedef struct job {
    bool imports, sets_policy;
    keeping rules;
    uint32_t world_size, blind_ranks;
    bool has_committed; /* the model sets this */
} job;

typedef struct request {
    enum {
        ASK_SAVE,
        ASK_TAG,
        ASK_UNTAG,
        ASK_METRIC,
        ASK_REMOVE,
        ASK_PRUNE,
        ASK_POLICY
    } kind;
    ref target; /* for a save, its run and step */
    int tag;    /* or -1 */
    int loss;   /* no two requests have the same */
    bool force; /* overwrite, or remove although tagged */
    keeping rules;
    variants bytes;
    int base;
    bool may_merge; /* it is a job's second save at one step */

    uint64_t applied_at; /* the record that carried it out, or 0 */
    int checkpoint;      /* that it was carried out on */
    bool refused;        /* its caller was told that it had failed */
} request;

typedef struct checkpoint_facts {
    uid id;
    const request *save;
    uint64_t generation, committed_at, removed_at;
    uint32_t world_size;
    pack_ref packs[16];
    size_t pack_count;
} checkpoint_facts;

/* The store after one record. */
typedef struct moment {
    bool live[MOST_CHECKPOINTS];
    int loss[MOST_CHECKPOINTS];
    int tagged[RUNS][TAGS];
    keeping rules[RUNS];
} moment;

void model_begin(void);

/* It lasts until the next model_begin, and has its own loss and no tag. */
request *request_new(void);

/* The store tells of these as they happen. */
void model_see_record(const buffer *object, const process *sender, request *asked);
void model_see_sync(uint64_t number);
void model_see_removal(const char *key, const process *sender);

/* Holds the engine to what it has told a caller. */
void model_see_answer(request *asked, int status);

uint64_t model_last_record(void);
const moment *model_at(uint64_t record_number);
int model_checkpoint_count(void);
const checkpoint_facts *model_checkpoint(int number);
int model_find(const char *id);
int model_resolve(const moment *then, ref wanted);

/* Fills `order` with a run's live checkpoints, oldest first, and returns their count. */
int model_list(int order[MOST_CHECKPOINTS], const moment *then, int run);

/* The checkpoint that needs an object, if any does, counting those whose removal is not durable. */
int model_user_of(const char *key);

#endif
