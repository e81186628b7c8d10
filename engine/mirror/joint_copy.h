/* A copy into a mirror that the ranks of a job write together. It is a save by many writers whose
 * source is their disks: rank 0 begins it in the mirror's log, which tells the others what to send;
 * each sends its own packs and parts; and rank 0 commits. Shares that have been delivered already
 * are not sent again, so a drain that finds them all makes this copy by itself.
 *
 * The others hold a lease on the save while they work, which tells a slow link from a dead rank. */
#ifndef ENGINE_MIRROR_JOINT_COPY_H
#define ENGINE_MIRROR_JOINT_COPY_H

#include "engine/sync/copy.h"

/* The ranks that send a run to its mirror.  */
struct uploaders {
    struct uid job;
    uint32_t rank, count;
    uint32_t place, peers; /* among those that see this rank's disk */
    bool has_nodes;        /* they see several disks, so rank 0 cannot do without the others */
    bool is_drain;         /* one process that works alone, for a job that has died */
};

struct joint_copy {
    struct copier *copier;
    const struct uploaders *uploaders;
    struct meter *meter;

    /* For rank 0, or NULL: sets `*is_early` while the others may still be saving the checkpoint,
     * and fails if that save has. */
    int (*check_source)(void *arg, bool *is_early, struct uid id);
    void *arg;
    bool others_failed; /* the last copy failed in the wait for their parts */

    struct uid served; /* the last save that another rank has done its turn in */
};

/* How long one side goes on waiting for the other to show any sign of the copy. */
int64_t joint_patience_ms(const ckpt_store *mirror);

/* As copy_checkpoint, for rank 0. `item` need not be from its disk, which may have no share of it.
 */
int joint_lead(bool *copied, struct joint_copy *joint, const struct list_item *item,
               const struct copy_options *options);

/* For the others. Reads the mirror's log on, and does this rank's turn in the copy that rank 0 has
 * open there, if there is one. */
int joint_follow(bool *is_open, struct joint_copy *joint);

#endif
