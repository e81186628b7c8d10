#include "engine/store/damage_recheck.h"

#include "engine/pipeline/integrity.h"
#include "engine/store/damage.h"

struct damage_recheck {
    ckpt_store *store;
    struct run_name run;
    bool for_latest, for_best;
    ckpt_list *marked; /* newest first */
    struct map suspects;
};

static int look_for_marks(void *arg, struct state *now)
{
    struct damage_recheck *job = arg;
    struct run_state *run = NULL;
    if (job->for_latest || job->for_best)
        TRY(state_find_run(&run, now, job->run.text));
    for (size_t i = run ? run->checkpoints.count : 0; i-- > 0;) {
        const struct checkpoint_state *saved = &run->checkpoints.items[i];
        if (saved->state == CKPT_STATE_LIVE && job->for_latest)
            break;
        if (saved->state == CKPT_STATE_DAMAGED)
            TRY(list_add(job->marked, run, saved));
    }
    return CKPT_OK;
}

static int clear_if_whole(struct damage_recheck *job, const struct list_item *one)
{
    ckpt_store *store = job->store;
    struct manifest_reader stored;
    int rc = manifest_reader_open_whole(&stored, store->io, one->save, &one->root, NULL);
    if (rc == CKPT_OK)
        rc = integrity_check(&stored, &job->suspects, store->options.threads, &(struct meter){0});
    if (rc == CKPT_OK)
        rc = damage_clear(store, one, &stored);
    manifest_reader_close(&stored);
    return rc;
}

static int recheck(struct damage_recheck *job)
{
    TRY(list_new(&job->marked));
    TRY(log_look(&job->store->log, look_for_marks, job, NULL));
    if (job->marked->checkpoints.count > 0)
        TRY(damage_list(&job->suspects, job->store));
    VEC_EACH (one, &job->marked->checkpoints) {
        int rc = clear_if_whole(job, one);
        if (rc == CKPT_OK ? job->for_latest : rc != CKPT_ECORRUPT)
            return rc;
    }
    return CKPT_OK;
}

int damage_recheck_for(ckpt_store *store, const char *address)
{
    struct damage_recheck job = {.store = store,
                                 .run = refs_run_name(address),
                                 .for_latest = refs_is_latest(address),
                                 .for_best = refs_is_best(address)};
    int rc = recheck(&job);
    ckpt_list_free(job.marked);
    map_free(&job.suspects);
    return rc;
}
