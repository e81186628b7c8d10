/* What the files of the model share. */
#ifndef TESTS_SIMULATION_MODEL_STATE_H
#define TESTS_SIMULATION_MODEL_STATE_H

#include "tests/simulation/model.h"

enum {
    MOST_RECORDS = 512,
    MOST_SAVES = 128
};

struct save_summary {
    struct uid id;
    int run, base;
    struct job *by;
    bool claims_late;   /* a job's, whose begin record names no generation */
    bool repairs;       /* it gives an older checkpoint a new manifest */
    bool seen_rootless; /* somebody has looked for its root in vain */
    uint64_t generation;
    uint64_t began_at, held_at, ended_at, released_at; /* records, or 0 */
    const struct manifest *stored;                     /* once it is held or committed */
};

struct model_state {
    bool ended;
    uint64_t last, durable; /* every record up to `durable` is */
    bool synced[MOST_RECORDS + 1];
    struct {
        struct save_summary items[MOST_SAVES];
        size_t count;
    } saves;
    struct checkpoint_summary checkpoints[MOST_CHECKPOINTS];
    int checkpoint_count;
    struct {
        uint64_t generation;
        const struct job *holder;
        const struct job *last_to_set_policy;
    } runs[RUNS];
};

extern struct model_state model;

/* Adds a record's moment to the history, as a copy of the one before. */
struct moment *model_advance(void);

struct save_summary *find_save(struct uid id);
int number_of(struct uid id); /* which is none, or must have been committed */
int64_t step_of(int number);

/* ---- removals.c ---- */

bool is_tagged(const struct moment *then, int number);
bool is_base(const struct moment *then, int number);
bool is_protected(const struct moment *moment, int number);
void remove_checkpoint(struct moment *moment, int number);
void apply_policy(struct moment *moment, int run);

/* Checks that the record removes just what the model has. */
void check_removals(const struct record *record);

/* ---- saves.c ---- */

void see_begin(const struct moment *moment, const struct record *record, struct job *by);
void see_commit(struct moment *moment, const struct record *record, const struct job *sender);
void see_hold(const struct record *record);
void see_abort(const struct record *record, const struct job *sender, struct request *request);
void see_job_policy(struct moment *moment, const struct record *record, struct job *by);

/* ---- records.c ---- */

void carry_out(struct request *request, int run);
void set_policy(struct moment *moment, struct keeping keeping, const struct record *record);

#endif
