#include "engine/sync/mirror_audit.h"

#include "engine/store/damage.h"
#include "engine/sync/missing_objects.h"

struct mirror_audit {
    ckpt_store *remote;
    const char *run;
    const cancel_flag *cancel;
    struct map local_ids;
    ckpt_list *shared; /* as the mirror has them, newest first */
    struct object_inventory stock;
};

static int look_at_local(void *arg, struct state *now)
{
    struct mirror_audit *job = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->run));
    for (size_t i = 0; run && i < run->checkpoints.count; i++)
        if (run->checkpoints.items[i].state == CKPT_STATE_LIVE)
            TRY(map_mark(&job->local_ids, &run->checkpoints.items[i].facts.id, sizeof(struct uid)));
    return CKPT_OK;
}

static int look_at_remote(void *arg, struct state *now)
{
    struct mirror_audit *job = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->run));
    for (size_t i = run ? run->checkpoints.count : 0; i-- > 0;) {
        const struct checkpoint_state *saved = &run->checkpoints.items[i];
        if (saved->state == CKPT_STATE_LIVE &&
            map_get(&job->local_ids, &saved->facts.id, sizeof(struct uid)))
            TRY(list_add(job->shared, run, saved));
    }
    return CKPT_OK;
}

static int mark_lost(const struct mirror_audit *job, const struct list_item *one)
{
    struct failure unrecorded = {0};
    ckpt_error_set(CKPT_ECORRUPT, "some of its files are missing");
    int rc = damage_record(&unrecorded, job->remote, one, NULL, 0, true);
    return rc == CKPT_ECORRUPT || rc == CKPT_ENOTFOUND ? failure_raise(&unrecorded) : rc;
}

static int audit_copies(struct mirror_audit *job, ckpt_store *local, bool all)
{
    TRY(list_new(&job->shared));
    TRY(log_look_from(&local->log, 0, look_at_local, job, job->cancel));
    TRY(log_look_from(&job->remote->log, 0, look_at_remote, job, job->cancel));
    VEC_EACH (one, &job->shared->checkpoints) {
        bool present;
        TRY(missing_objects_check(&present, &job->stock, job->remote, one, job->cancel));
        TRY(present ? CKPT_OK : mark_lost(job, one));
        all |= !present;
        if (!all)
            break;
    }
    return CKPT_OK;
}

int mirror_audit(ckpt_store *local, ckpt_store *remote, const char *run, bool all,
                 const cancel_flag *cancel)
{
    struct mirror_audit job = {.remote = remote, .run = run, .cancel = cancel};
    int rc = audit_copies(&job, local, all);
    object_inventory_free(&job.stock);
    ckpt_list_free(job.shared);
    map_free(&job.local_ids);
    return rc;
}
