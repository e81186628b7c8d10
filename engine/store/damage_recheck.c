/* Verifying damaged checkpoints, newest first, and clearing the marks of those that are whole. */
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

static int look_for_marks(void *arg, struct state *state)
{
    struct damage_recheck *recheck = arg;
    struct run_state *run = NULL;
    if (recheck->for_latest || recheck->for_best)
        TRY(state_find_run(&run, state, recheck->run.text));
    for (size_t i = run ? run->checkpoints.count : 0; i-- > 0;) {
        const struct checkpoint_state *checkpoint = &run->checkpoints.items[i];
        if (checkpoint->state == CKPT_STATE_LIVE && recheck->for_latest)
            break;
        if (checkpoint->state == CKPT_STATE_DAMAGED)
            TRY(list_add(recheck->marked, run, checkpoint));
    }
    return CKPT_OK;
}

static int clear_if_whole(struct damage_recheck *recheck, const struct list_item *item)
{
    ckpt_store *store = recheck->store;
    struct manifest_reader manifest;
    int rc = manifest_reader_open_whole(&manifest, store->storage, item->save, &item->root, NULL);
    if (rc == CKPT_OK)
        rc = integrity_check(&manifest, &recheck->suspects, store_threads(store),
                             &(struct meter){0});
    if (rc == CKPT_OK)
        rc = damage_clear(store, item, &manifest);
    manifest_reader_close(&manifest);
    return rc;
}

static int recheck(struct damage_recheck *recheck)
{
    TRY(list_new(&recheck->marked));
    TRY(log_look(&recheck->store->log, look_for_marks, recheck, NULL));
    if (recheck->marked->checkpoints.count > 0)
        TRY(damage_list(&recheck->suspects, recheck->store));
    VEC_EACH (item, &recheck->marked->checkpoints) {
        int rc = clear_if_whole(recheck, item);
        if (rc == CKPT_OK ? recheck->for_latest : rc != CKPT_ECORRUPT)
            return rc;
    }
    return CKPT_OK;
}

int damage_recheck_for(ckpt_store *store, const char *address)
{
    struct damage_recheck damage_recheck = {.store = store,
                                            .run = refs_run_name(address),
                                            .for_latest = refs_is_latest(address),
                                            .for_best = refs_is_best(address)};
    int rc = store->disk ? CKPT_OK : recheck(&damage_recheck);
    ckpt_list_free(damage_recheck.marked);
    map_free(&damage_recheck.suspects);
    return rc;
}
