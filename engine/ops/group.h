/* The ranks of a job, and the collective steps built on their one primitive.
 *
 * A group of one, or one without a communicator, passes through every step on its own. */
#ifndef ENGINE_OPS_GROUP_H
#define ENGINE_OPS_GROUP_H

#include "engine/pipeline/plan.h"

typedef struct group {
    ckpt_comm comm;
    void *received; /* a slice from each rank */
    /* Who holds which piece, as long as no rank's list of pieces changes. */
    checksum layout;
    VEC(share) shares;
} group;

int group_init(group *ranks, const ckpt_comm *comm);
void group_free(group *ranks);

/* Whether this rank decides for the group: rank 0, or any rank that cannot ask it. */
bool group_leads(const group *ranks);

/* Whether there are several ranks, which share only a `job` text and the store. */
bool group_is_apart(const group *ranks);

/* Every rank gets the status and message of the lowest one that failed. */
int group_agree(group *ranks, int status);

/* Agrees on `status`, then gives every rank the leader's bytes. */
int group_broadcast(group *ranks, int status, buffer *bytes);

/* Sets `*flag` on every rank if it is set on any. */
int group_any(group *ranks, bool *flag);

/* Agrees on `status` and the step, then tells each source who else holds it. */
int group_share(group *ranks, int status, int64_t step, plan *work);

#endif
