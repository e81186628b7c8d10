/* What a run's mirror has, and its backlog. The pending checkpoints are the local checkpoints that
 * its policy would keep and its log lacks. Only that log says what has arrived, never the status of
 * a copy. */
#ifndef ENGINE_SYNC_MIRROR_BACKLOG_H
#define ENGINE_SYNC_MIRROR_BACKLOG_H

#include "base/map.h"
#include "engine/state/admission.h"
#include "engine/store/store.h"

struct mirror_backlog {
    ckpt_store *local, *remote;
    const char *run;

    /* The mirror's thread owns these, which are as of the last mirror_backlog_refresh. */
    struct map pending;
    struct newest {
        struct uid id;
        int64_t step;
    } newest; /* the last local checkpoint */

    struct {
        pthread_mutex_t lock; /* either log's lock comes first */
        bool follows;         /* the run's policy, or else has `policy` */
        struct policy policy;
        struct map settled; /* ids that its log shows as whole, or as removed there */
        struct mirrored_run seen;
        struct run_state remote_run; /* its policy and whole checkpoints */
    } locked;
};

/* The stores and the name must outlive it. */
void mirror_backlog_init(struct mirror_backlog *backlog, ckpt_store *local, ckpt_store *remote,
                         const char *run);
void mirror_backlog_free(struct mirror_backlog *backlog);

/* `policy` must outlive it too. */
void mirror_backlog_set_policy(struct mirror_backlog *backlog, bool follows, struct policy policy);

/* Takes in the mirror's log, as far as anyone has read it. */
int mirror_backlog_look(struct mirror_backlog *backlog, const cancel_flag *cancel);

/* Lets local retention have the checkpoints that are no longer pending. It needs no mirror. */
void mirror_backlog_release_holds(struct mirror_backlog *backlog);

/* Does both, and notes what is pending. */
int mirror_backlog_refresh(struct mirror_backlog *backlog, const cancel_flag *cancel);
bool mirror_backlog_is_pending(const struct mirror_backlog *backlog, struct uid id);

/* These answer from the last look, on any thread. The lag gets its counts and its step. */
struct mirrored_run mirror_backlog_seen(struct mirror_backlog *backlog);
bool mirror_backlog_would_rank(struct mirror_backlog *backlog, const char *metric, double value,
                               int64_t step);
int mirror_backlog_count_lag(ckpt_mirror_lag *lag, struct mirror_backlog *backlog);

#endif
