/* The rules by which a save may begin and commit, as pure functions from the state to a record. */
#ifndef ENGINE_STATE_ADMISSION_H
#define ENGINE_STATE_ADMISSION_H

#include "engine/state/state.h"

typedef enum save_purpose {
    SAVE_FOR_JOB,
    SAVE_FOR_IMPORT,
    SAVE_FOR_ATTACHMENT,
    SAVE_FOR_COPY,  /* of a checkpoint from another store, keeping its id and order */
    SAVE_FOR_REPAIR /* a new manifest for a checkpoint of this store */
} save_purpose;

/* What a training job has done in its run. */
typedef struct job_history {
    uint64_t generation; /* 0 until a save claims one */

    bool has_resumed; /* from this run */
    bool has_saved;   /* since it started or resumed */
    int64_t last_step;
    uid last;    /* what it saved or resumed last */
    uid lineage; /* of that, if it was this run's */
} job_history;

/* What to tell a job whose first save is refused because its run has checkpoints. */
const char *job_advice(const job_history *job);

/* What a writer wants of its run's policy. */
typedef struct policy_request {
    bool is_given;
    policy given;
    bool was_given_before; /* by the last job of format 1 that gave any */
    bool has_committed;
    bool was_seen; /* the run had this policy at the writer's last look */
    policy seen;
} policy_request;

/* The run as its mirror was last seen to have it. */
typedef struct mirrored_run {
    uint64_t generation;
    bool has_checkpoints;
    int64_t latest_step;

    /* A generation of this job's that a job on another disk took too, or 0. Having outbid that one,
     * it holds the next generation in the mirror; having yielded, it is fenced. */
    uint64_t outbid, yielded;
} mirrored_run;

typedef struct intent {
    save_purpose purpose;
    uid save;
    description said; /* admit_begin completes it */
    bool overwrite;
    const char *base_address;  /* or NULL */
    const char *owner_address; /* for an attachment */
    uid replaced_save; /* for a repair, or for a copy of a checkpoint that is removed or lost */
    policy_request keeping;
    job_history job;
    mirrored_run mirrored;
    bool awaits_mirror;
    bool prunes; /* the commit applies the policy */
    int64_t lease_ms;
    arena *memory; /* for what admit_begin adds */

    /* What admit_begin found. */
    bool is_needless; /* a copy of what the store has */
    uid same_step;    /* a checkpoint that the job already has at this step */

    /* What admit_commit found. */
    size_t removed_count;
    bool removed_itself;
    const char *warning; /* or NULL */
} intent;

/* Composes a begin record, unless it sets `is_needless`. */
int admit_begin(intent *wish, state *now, record *change);

/* Completes a commit record whose description, root and packs are set, with what it removes. If the
 * save has committed already, it leaves at most the policy to append. A job's save whose id is
 * `same_step` gives that checkpoint its manifest, metrics and tags. */
int admit_commit(intent *wish, state *now, record *change);

/* Sets the policies that a writer's next commit carries. A job's rules replace the run's only if
 * they differ from the last job's, so that a restart leaves a person's change alone. `run` may be
 * NULL. */
void admit_policy(const policy_request *keeping, const run_state *run, record *change);

/* For a save that has committed: a repair or a resume may have done that, without its policy.
 * Composes a record if the policy is still to be stored, and its job has not been fenced. */
int admit_policy_alone(const intent *wish, const run_state *run, record *change);

/* Sets the held saves that a commit leaves no reason to hold. */
int supersede_held_saves(const run_state *run, record *change);

/* Adds to a record's removals what interrupted copies left: that of the checkpoint `finished`, and
 * any that has not been taken up again for `life_ms`, or with 0 for a day. */
int remove_unfinished_copies(const run_state *run, uid finished, int64_t life_ms, record *change);

#endif
