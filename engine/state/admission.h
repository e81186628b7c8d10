/* Admission: the rules by which a save may begin and commit, as pure functions from the log's state
 * to the record to append. */
#ifndef ENGINE_STATE_ADMISSION_H
#define ENGINE_STATE_ADMISSION_H

#include "engine/state/state.h"

enum save_purpose {
    SAVE_FOR_JOB,
    SAVE_FOR_SHARE, /* one node's, of a save that the job's history has admitted */
    SAVE_FOR_IMPORT,
    SAVE_FOR_ATTACHMENT,
    SAVE_FOR_COPY,  /* of a checkpoint from another store, keeping its id and order */
    SAVE_FOR_REPAIR /* a new manifest for a checkpoint of this store */
};

/* What a training job has done in its run. */
struct job_history {
    uint64_t generation; /* 0 until a save claims one */
    struct uid claim;    /* that save */

    bool has_resumed; /* from this run */
    bool has_saved;   /* since it started or resumed */
    int64_t last_step;
    struct uid last;     /* what it saved or resumed last */
    struct uid lineage;  /* of that, if it was this run's */
    uint64_t resumed_at; /* the number of the log's last record at that time */
};

/* Fails if the run has been removed since the record `number`, unless that is 0. */
int job_check_run_stands(const struct run_state *run, uint64_t number);

/* What to tell a job whose first save is refused because its run has checkpoints. */
const char *job_advice(const struct job_history *job);

/* What a writer wants of its run's policy. */
struct policy_request {
    bool is_given;
    struct policy given;
    bool was_given_before; /* by the last job of format 1 that gave any */
    bool has_committed;
    bool was_seen; /* the run had this policy at the writer's last look */
    struct policy seen;
};

/* The run as its mirror was last seen to have it. */
struct mirrored_run {
    uint64_t number; /* of the log's last record */
    uint64_t generation, erased_generation;
    bool has_checkpoints;
    int64_t latest_step;
    struct uid latest; /* for a copy */

    /* What has become of this job's claim there. */
    struct uid claim;
    uint64_t granted; /* a generation, or 0 */
    bool has_yielded;
};

struct save_request {
    enum save_purpose purpose;
    struct uid save;
    struct description description; /* admit_begin completes it */
    bool overwrite;
    const char *base_address;  /* or NULL */
    const char *owner_address; /* for an attachment */
    /* For a repair, or for a copy of a checkpoint that is removed or lost. */
    struct uid replaced_save;
    bool restores;            /* that checkpoint is known to be removed */
    struct joint_order order; /* for a copy */
    struct policy_request policy_request;
    struct job_history job;
    struct mirrored_run mirrored;
    bool awaits_mirror;
    bool prunes; /* the commit applies the policy */
    int64_t timeout_ms;
    struct arena *arena; /* for what admit_begin adds */

    /* What admit_begin found. */
    bool is_needless;     /* a copy of what the store has */
    struct uid same_step; /* a checkpoint that the job already has at this step */

    /* What admit_commit found. */
    size_t removed_count;
    bool removed_itself;
    const char *warning; /* or NULL */
};

/* Makes the save's generation the job's. */
static inline void request_take_claim(struct save_request *request)
{
    request->job.generation = request->description.summary.generation;
    request->job.claim = request->description.summary.claim;
}

/* Composes a begin record, unless it sets `is_needless`. */
int admit_begin(struct save_request *request, struct state *state, struct record *record);

/* Completes a commit record whose description, root and packs are set, with what it removes. If the
 * save has committed already, it leaves at most the policy to append. A job's save whose id is
 * `same_step` gives that checkpoint its manifest, metrics and tags. */
int admit_commit(struct save_request *request, struct state *state, struct record *record);

/* Sets the policies that a writer's next commit carries. A job's rules replace the run's only if
 * they differ from the last job's, so that a restart leaves a person's change alone. `run` may be
 * NULL. */
void admit_policy(const struct policy_request *policy_request, const struct run_state *run,
                  struct record *record);

/* For a save that has committed: a repair or a resume may have done that, without its policy.
 * Composes a record if the policy is still to be stored, and its job has not been fenced. */
int admit_policy_alone(const struct save_request *request, const struct run_state *run,
                       struct record *record);

/* Sets the held saves that a commit leaves no reason to hold. */
int supersede_held_saves(const struct run_state *run, struct record *record);

/* Adds to a record's removals what has arrived of checkpoints that are not whole here: that of the
 * checkpoint `finished`, the shares that were delivered a week ago, and any interrupted copy that
 * has not been taken up again for `life_ms`, or with 0 for a day. */
int remove_unfinished_copies(const struct run_state *run, struct uid finished, int64_t life_ms,
                             struct record *record);

#endif
