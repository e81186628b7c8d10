/* What the files of the model share. */
#ifndef TESTS_SIMULATION_MODEL_STATE_H
#define TESTS_SIMULATION_MODEL_STATE_H

#include "tests/simulation/model.h"

enum {
    MOST_RECORDS = 512,
    MOST_SAVES = 128
};

typedef struct save_facts {
    uid id;
    int run, base;
    job *by;
    bool claims_late;   /* a job's, whose begin record names no generation */
    bool mends;         /* it gives an older checkpoint a new manifest */
    bool seen_rootless; /* somebody has looked for its root in vain */
    uint64_t generation;
    uint64_t began_at, held_at, ended_at, released_at; /* records, or 0 */
    const manifest *stored;                            /* once it is held or committed */
} save_facts;

typedef struct model_state {
    bool ended;
    uint64_t last, durable; /* every record up to `durable` is */
    bool synced[MOST_RECORDS + 1];
    struct {
        save_facts items[MOST_SAVES];
        size_t count;
    } saves;
    checkpoint_facts checkpoints[MOST_CHECKPOINTS];
    int checkpoint_count;
    struct {
        uint64_t generation;
        const job *holder;
        const job *last_to_set_policy;
    } runs[RUNS];
} model_state;

extern model_state model;

/* Adds a record's moment to the history, as a copy of the one before. */
moment *model_advance(void);

save_facts *find_save(uid id);
int number_of(uid id); /* which is none, or must have been committed */
int64_t step_of(int number);

/* ---- removals.c ---- */

bool is_tagged(const moment *then, int number);
bool is_base(const moment *then, int number);
bool is_protected(const moment *now, int number);
void remove_checkpoint(moment *now, int number);
void apply_policy(moment *now, int run);

/* Checks that the record removes just what the model has. */
void check_removals(const record *change);

/* ---- saves.c ---- */

void see_begin(const moment *now, const record *change, job *by);
void see_commit(moment *now, const record *change, const job *sender);
void see_hold(const record *change);
void see_abort(const record *change, const job *sender, request *asked);
void see_job_policy(moment *now, const record *change, job *by);

/* ---- records.c ---- */

void carry_out(request *asked, int run);
void set_policy(moment *now, keeping asked, const record *change);

#endif
