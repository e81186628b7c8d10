/* Claiming a job's generation in its mirror, which fences older jobs on other disks and has later
 * ones start above it. The claim is a save that is begun and at once aborted. The generation that
 * it is granted is the one that the job's checkpoints have there, whatever they have on its disk.
 *
 * A job that reaches the mirror with its first save takes the run over, as it would in one store.
 * But saves do not wait for the mirror, and while that is out of a job's reach, others may go on
 * committing. So a job is granted its claim only if nobody has committed there since it last read
 * that log, or if its own step is higher; their latest then stays as a fallback. Otherwise it
 * yields. */
#ifndef ENGINE_MIRROR_MIRROR_CLAIM_H
#define ENGINE_MIRROR_MIRROR_CLAIM_H

#include "base/map.h"
#include "engine/state/admission.h"
#include "engine/store/store.h"

struct wanted_claim {
    struct uid id;
    uint64_t generation;
    int64_t step;     /* of the job's last save */
    uint64_t read_to; /* the mirror's last record when it last read that log */
    uint64_t retries; /* of the mirror's storage, at its first save */
    bool may_read_on; /* nothing has held the claim up yet, so its first read counts */
    bool has_yielded;
};

struct mirror_claim {
    ckpt_store *disk, *remote;
    const char *run;
    pthread_mutex_t lock; /* of these two */
    struct wanted_claim wanted;
    struct map ancestors; /* the ids that the job has gone on from */

    /* The mirror's thread owns these. */
    struct map own;  /* every claim of this job's, and whether it has been granted */
    struct uid save; /* of the attempt */
};

void mirror_claim_init(struct mirror_claim *claim, ckpt_store *disk, ckpt_store *remote,
                       const char *run);
void mirror_claim_free(struct mirror_claim *claim);

/* Such a checkpoint is no rival, however late it reaches the mirror. */
int mirror_claim_add_ancestor(struct mirror_claim *claim, struct uid id);

/* Notes a save that has begun. Returns whether its claim is a new one. */
bool mirror_claim_want(struct mirror_claim *claim, const struct save_request *request);
struct wanted_claim mirror_claim_wanted(struct mirror_claim *claim);

/* The job's claim, or none if it has yielded. */
struct uid mirror_claim_standing(struct mirror_claim *claim);

/* Makes the claim, unless the mirror's log has it. After a failure, call it again. */
int mirror_claim_make(struct mirror_claim *claim, const cancel_flag *cancel);

/* The mirror has failed, so others may have gone on without knowing of the claim. */
void mirror_claim_cut_off(struct mirror_claim *claim);

#endif
