/* A round of a mirror's work, which brings it up to date with one run. A round finds its work in
 * the two logs, so one that fails or is cut short loses nothing.
 *
 * Rank 0 decides what to send, and the job's other ranks take their turns in its copies. A drain is
 * a round of a process that has one disk, and no job. */
#ifndef ENGINE_MIRROR_MIRROR_ROUND_H
#define ENGINE_MIRROR_MIRROR_ROUND_H

#include "engine/mirror/joint_copy.h"
#include "engine/mirror/mirror_backlog.h"
#include "engine/mirror/mirror_policy.h"
#include "engine/sync/sync.h"

struct mirror_setup {
    ckpt_store *disk, *remote;
    ckpt_store *history; /* whose log lists the run's whole checkpoints: on one disk, that disk */
    const char *run;
    struct uploaders uploaders;
};

/* A held share of the job's own, which need not wait for the job to hear from the other nodes. */
struct mirror_offer {
    struct uid id;
    enum {
        OFFER_EARLY,    /* other nodes may still be writing theirs */
        OFFER_FINISHED, /* they are not */
        OFFER_WITHDRAWN /* the save has failed */
    } state;
};

struct mirror_rounds {
    struct mirror_setup setup;
    struct meter *meter;
    struct mirror_claim claim;
    struct mirror_backlog backlog;
    atomic_bool audits_all; /* the next round looks for the files of every copy */
    pthread_mutex_t lock;   /* of these two */
    struct mirror_offer offer;
    struct uid withdrawn; /* the last that was, which may still be being copied */

    /* The round's own. */
    struct syncer syncer;
    struct joint_copy joint;
    struct mirror_policy policy;
    bool is_erased;   /* the mirror has removed the history that the last copy was of */
    bool works_alone; /* the others have failed it in this round */
    struct uid tried_offer;
    struct map delivered; /* by a drain: the ids of those checkpoints */
};

/* What `setup` points to, and the meter, must outlive it. */
void mirror_rounds_init(struct mirror_rounds *rounds, const struct mirror_setup *setup,
                        struct meter *meter);
void mirror_rounds_free(struct mirror_rounds *rounds);

/* Before the first round of rank 0 or a drain. `policy` is the mirror's own policy, or NULL, and
 * `job_policy` the one that the job will store. */
int mirror_rounds_prepare(struct mirror_rounds *rounds, const struct policy *policy,
                          struct policy job_policy);

int mirror_round_run(struct mirror_rounds *rounds);

/* The part of a round that finds what the mirror has lost, and what is pending. */
int mirror_round_audit(struct mirror_rounds *rounds);

/* Sends a held share of the disk, or in a drain any share, unless the mirror has it or it is set
 * aside. */
int mirror_round_send_held(struct mirror_rounds *rounds, struct uid id);

#endif
