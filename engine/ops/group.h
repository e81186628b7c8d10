/* The ranks of a job, and the collective steps built on their one primitive.
 *
 * A group of one, or one without a communicator, passes through every step on its own. */
#ifndef ENGINE_OPS_GROUP_H
#define ENGINE_OPS_GROUP_H

#include "engine/pipeline/plan.h"

#include <chunkpoint/backend.h>

enum {
    GROUP_SLICE_BYTES = 4096 /* the most that a rank sends at once, which bounds what it receives */
};

typedef struct group {
    ckpt_comm comm;
    void *received; /* a slice from each rank */
    /* Who holds which piece, as long as no rank's list of pieces changes. */
    checksum layout;
    VEC(share) shares;
} group;

/* Copies and checks a caller's communicator. NULL gives a world of one. */
int group_read_comm(ckpt_comm *out, const ckpt_comm *given);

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

/* Likewise for up to a slice, whose size every rank knows, and with nothing to agree on. */
int group_announce(group *ranks, void *bytes, size_t size);

/* Every rank's bytes, one after the other. */
typedef struct collected {
    buffer bytes;
    cursor *by_rank;
} collected;

/* Agrees on `status`, then gives every rank the bytes of all. Free them even if this fails. */
int group_collect(collected *all, group *ranks, int status, ckpt_bytes own);
void collected_free(collected *all);

/* Agrees on `status` and the step, and makes one checksum of every rank's. */
int group_compare(checksum *all, group *ranks, int status, int64_t step, checksum own);

/* Sets `*flag` on every rank if it is set on any. */
int group_any(group *ranks, bool *flag);

/* Agrees on `status` and the step, then tells each source who else holds it. */
int group_share(group *ranks, int status, int64_t step, plan *work);

#endif
