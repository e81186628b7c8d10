/* The ranks of a job, and the collective steps that are built on their communicator.
 *
 * A group of one, or one without a communicator, passes through every step on its own. */
#ifndef ENGINE_RANKS_GROUP_H
#define ENGINE_RANKS_GROUP_H

#include "base/buffer.h"

#include <chunkpoint/backend.h>
#include <chunkpoint/chunkpoint.h>

enum {
    GROUP_SLICE_BYTES = 4096 /* the most that a rank sends at once, which bounds what it receives */
};

struct group {
    ckpt_comm comm;
    void *received; /* a slice from each rank, where that is needed */
    struct failure *broken;
};

/* Copies and checks a caller's communicator. NULL gives a world of one. */
int group_read_comm(ckpt_comm *out, const ckpt_comm *given);

/* `broken` keeps the communicator's first failure. It is not called after that, since the other
 * ranks may be in another collective, or have counted a save that this one has not. */
int group_init(struct group *group, const ckpt_comm *comm, struct failure *broken);
void group_free(struct group *group);

/* Whether this rank decides for the group: rank 0, or any rank that cannot ask it. */
bool group_leads(const struct group *group);

/* Whether there are several ranks, which share only a `job` text and the store. */
bool group_lacks_collectives(const struct group *group);

/* Every rank gets the status and message of the lowest one that failed. */
int group_agree(struct group *group, int status);

/* Agrees on `status`, and gives every rank the largest of their numbers. */
int group_max(struct group *group, int status, uint64_t *number);

/* Agrees on `status`, then gives every rank the leader's bytes. */
int group_broadcast(struct group *group, int status, struct buffer *bytes);

/* Likewise for up to a slice, whose size every rank knows, and with nothing to agree on. */
int group_announce(struct group *group, void *bytes, size_t size);

/* Every rank's bytes, one after the other. */
struct rank_bytes {
    struct buffer bytes;
    struct cursor *by_rank;
};

/* Agrees on `status`, then gives every rank the bytes of all, so its cost grows with the world.
 * Free them even if this fails. */
int group_collect(struct rank_bytes *rank_bytes, struct group *group, int status, ckpt_bytes own);
void rank_bytes_free(struct rank_bytes *rank_bytes);

/* Agrees on `status`, then gives rank 0 the bytes of all, as a buffer for each rank, and the others
 * NULL. If rank 0 runs out of memory for them, only it hears of that, from their status. */
int group_gather(struct buffer **by_rank, struct group *group, int status,
                 const struct buffer *own);
void group_free_gathered(struct buffer *by_rank, const struct group *group);

/* Starts the messages and waits for them. A failure breaks the group. */
int group_exchange(struct group *group, const ckpt_message *messages, size_t count);

/* Agrees on `status` and the step, and sets on every rank the flags that are set on any. */
int group_compare(struct group *group, int status, int64_t step, uint32_t *flags);

/* Sets `*flag` on every rank if it is set on any. */
int group_any(struct group *group, bool *flag);

/* Turns what each rank said, `size` bytes for each in rank order, into its answer, in place. */
typedef void (*group_answer_fn)(void *arg, void *all, size_t size, uint32_t world_size);

/* Replaces each rank's bytes, up to a slice, by its answer. It needs a communicator. `answer` runs
 * on the ranks that hear all the others: rank 0 if the communicator fans in, and otherwise all. */
int group_request(struct group *group, void *bytes, size_t size, group_answer_fn answer, void *arg);
bool group_receives_all(const struct group *group);

#endif
