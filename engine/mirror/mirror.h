/* A run's mirror: a thread on each rank, which together keep a second store up to date with it.
 *
 * Each commit holds its checkpoint for the mirror. The hold is released once the checkpoint is
 * copied, or once the mirror's own policy would no longer keep it. So a mirror that is slow or down
 * costs a bounded amount of local space, and the newest and the best still arrive. Saves never wait
 * for it. */
#ifndef ENGINE_MIRROR_MIRROR_H
#define ENGINE_MIRROR_MIRROR_H

#include "engine/mirror/mirror_round.h"

enum {
    CANCEL_CHECK_MS = 50
};

struct mirror;

/* Reads the run's state in both stores, and starts copying what the mirror lacks. The policies are
 * as for mirror_rounds_prepare, and count on rank 0. */
int mirror_start(struct mirror **out, const struct mirror_setup *setup, const struct policy *policy,
                 struct policy job_policy);

/* The rest but mirror_would_rank and mirror_lag accept NULL, for a run or a rank that copies
 * nothing. */

/* Asks for another round of copying, and returns at once. */
void mirror_wake(struct mirror *mirror);

/* On rank 0, before a save that claims a generation: see mirror_backlog_link. */
int mirror_link(struct mirror *mirror, struct uid continued);

/* For a save that has its generation. Rank 0 claims that in the mirror too. It returns at once. */
void mirror_claim(struct mirror *mirror, const struct save_request *request);

/* Makes an offer or, unless it is OFFER_EARLY, tells what has become of one. */
void mirror_offer(struct mirror *mirror, struct mirror_offer offer);

/* Takes in what has been read of the mirror's log by others, such as a resume. */
void mirror_look(struct mirror *mirror);

/* These answer from what was last seen of the mirror, so they do not wait for it. */
struct mirrored_run mirror_last_seen(struct mirror *mirror);
struct uid mirror_own_claim(struct mirror *mirror); /* none if it has yielded */
bool mirror_has(struct mirror *mirror, struct uid id);
bool mirror_would_rank(struct mirror *mirror, const char *metric, double value, int64_t step);

/* Fills a zeroed `lag` with what is still to be copied, and the last failure. */
int mirror_lag(ckpt_mirror_lag *lag, struct mirror *mirror);

/* Waits until a round that begins after this call succeeds. Only rank 0 reports a failure: the
 * others stay for as long as they seem to be needed. */
int mirror_await(struct mirror *mirror, const cancel_flag *cancel);

/* The job is ending without some of its ranks, so the next wait gets one attempt. */
void mirror_lose_patience(struct mirror *mirror);

/* A thread that is stuck in storage is left behind, and frees the mirror if it ever returns. */
void mirror_stop(struct mirror *mirror);
void mirror_free(struct mirror *mirror);

#endif
