/* The rules by which a save may begin and commit, as pure functions from the state to a record. */
#ifndef ENGINE_MODEL_ADMISSION_H
#define ENGINE_MODEL_ADMISSION_H

#include "engine/model/state.h"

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

    bool may_go_back; /* it resumed from this run, or has asked to overwrite */
    bool has_saved;   /* since it started or resumed */
    int64_t last_step;
    uid last; /* what it saved or resumed last */
} job_history;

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
    uid replaced_save;         /* for a repair */
    bool sets_policy;
    policy rules;
    job_history job;
    mirrored_run mirrored;
    bool awaits_mirror;
    bool is_base; /* a copy made for another checkpoint's sake, which retention must not undo */
    int64_t lease_ms;
    arena *memory; /* for what admit_begin adds */

    /* Set if there is nothing to write, because this checkpoint stands for the save. */
    uid stands_for;

    /* What admit_commit found. */
    size_t removed_count;
    bool removed_itself;
    const char *warning; /* or NULL */
} intent;

/* Composes a begin record; or, having set `stands_for`, an update or nothing. */
int admit_begin(intent *wish, state *now, record *change);

/* Completes a commit record whose description, root and packs are set, with what it removes. If the
 * save has committed already, it leaves at most the policy to append. */
int admit_commit(intent *wish, state *now, record *change);

/* Adds to a record's removals what interrupted copies left: that of the checkpoint `finished`, and
 * any that has not been taken up again for `life_ms`, or with 0 for a day. */
int remove_unfinished_copies(const run_state *run, uid finished, int64_t life_ms, record *change);

#endif
