/* A run's mirror: a thread on rank 0 that keeps a second store up to date with it.
 *
 * Each commit holds its checkpoint for the mirror. The hold is released once the checkpoint is
 * copied, or once the mirror's own policy would no longer keep it. So a mirror that is slow or down
 * costs a bounded amount of local space, and the newest and the best still arrive. Saves never wait
 * for it. */
#ifndef ENGINE_SYNC_MIRROR_H
#define ENGINE_SYNC_MIRROR_H

#include "engine/state/admission.h"
#include "engine/store/store.h"

enum {
    CANCEL_CHECK_MS = 50
};

struct mirror;

/* Reads the run's state in both stores, and starts copying what the mirror lacks. `policy` is the
 * mirror's own policy, or NULL. `job_policy` is the policy that the job will store. */
int mirror_start(struct mirror **out, ckpt_store *local, ckpt_store *remote, const char *run,
                 const struct policy *policy, struct policy job_policy);

/* The rest but mirror_would_rank and mirror_lag accept NULL, for a run or a rank that copies
 * nothing. */

/* Asks for another round of copying, and returns at once. */
void mirror_wake(struct mirror *mirror);

/* Has the job's generation claimed in the mirror too, and returns at once. It ignores 0. */
void mirror_claim(struct mirror *mirror, uint64_t generation);

/* Takes in what has been read of the mirror's log by others, such as a resume. */
void mirror_look(struct mirror *mirror);

/* These answer from what was last seen of the mirror, so they do not wait for it. */
struct mirrored_run mirror_last_seen(struct mirror *mirror);
bool mirror_would_rank(struct mirror *mirror, const char *metric, double value, int64_t step);

/* Fills a zeroed `lag` with what is still to be copied, and the last failure. */
int mirror_lag(ckpt_mirror_lag *lag, struct mirror *mirror);

/* Waits until a round that begins after this call succeeds. */
int mirror_await(struct mirror *mirror, const cancel_flag *cancel);

/* A thread that is stuck in storage is left behind, and frees the mirror if it ever returns. */
void mirror_stop(struct mirror *mirror);
void mirror_free(struct mirror *mirror);

#endif
