/* What a run's mirror has, and its backlog. The pending checkpoints are the local checkpoints that
 * its policy would keep, that its log lacks, and that are not set aside. Only that log says what
 * has arrived, never the status of a copy. */
#ifndef ENGINE_MIRROR_MIRROR_BACKLOG_H
#define ENGINE_MIRROR_MIRROR_BACKLOG_H

#include "base/map.h"
#include "engine/mirror/mirror_claim.h"
#include "engine/mirror/standings.h"
#include "engine/state/admission.h"
#include "engine/store/store.h"

struct mirror_backlog {
    ckpt_store *local, *remote;
    const char *run;
    struct mirror_claim *claim;
    bool counts_shares; /* as a drain does; to a job, a share is one that it cannot complete */

    /* The mirror's thread owns these, which are as of the last mirror_backlog_refresh. */
    struct map pending;
    struct newest {
        struct uid id;
        int64_t step;
        bool is_damaged;
    } newest; /* the last local checkpoint */

    struct {
        pthread_mutex_t lock; /* either log's lock comes first */
        bool follows;         /* the run's policy, or else has the one in `remote_run` */
        struct standings standings;
        struct map settled; /* ids that its log shows as whole, or as removed there */
        struct mirrored_run seen;
        struct run_state remote_run; /* its policy and whole checkpoints */
    } locked;
};

/* The store and the claim, which names the mirror and the run, must outlive it. */
void mirror_backlog_init(struct mirror_backlog *backlog, ckpt_store *local,
                         struct mirror_claim *claim);
void mirror_backlog_free(struct mirror_backlog *backlog);

void mirror_backlog_follow(struct mirror_backlog *backlog, bool follows);

/* Takes in the mirror's log, as far as anyone has read it. */
int mirror_backlog_look(struct mirror_backlog *backlog, const cancel_flag *cancel);

/* Lets local retention have the checkpoints that are no longer pending, and removes those that were
 * removed everywhere. It needs no mirror. */
void mirror_backlog_release_holds(struct mirror_backlog *backlog);

/* Does both, and notes what is pending. */
int mirror_backlog_refresh(struct mirror_backlog *backlog, const cancel_flag *cancel);
bool mirror_backlog_is_pending(const struct mirror_backlog *backlog, struct uid id);

/* These answer from the last look, on any thread. The lag gets its counts and its step. */
struct mirrored_run mirror_backlog_seen(struct mirror_backlog *backlog);
bool mirror_backlog_is_current(struct mirror_backlog *backlog);
bool mirror_backlog_is_set_aside(struct mirror_backlog *backlog, struct uid id);
bool mirror_backlog_is_settled(struct mirror_backlog *backlog, struct uid id); /* or removed */
bool mirror_backlog_has(struct mirror_backlog *backlog, struct uid id);        /* whole */
bool mirror_backlog_would_rank(struct mirror_backlog *backlog, const char *metric, double value,
                               int64_t step);
int mirror_backlog_count_lag(ckpt_mirror_lag *lag, struct mirror_backlog *backlog);

/* Records locally which mirror the run has, and that what is set aside has diverged, except for
 * `continued` and its ancestors. For a job that is about to save. */
int mirror_backlog_link(struct mirror_backlog *backlog, struct uid continued);

#endif
