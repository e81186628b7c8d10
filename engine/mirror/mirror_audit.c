/* Checking that a mirror still has the objects of the checkpoints that its log lists. */
#include "engine/mirror/mirror_audit.h"

#include "engine/store/damage.h"
#include "engine/sync/missing_objects.h"

struct mirror_audit {
    ckpt_store *remote;
    const char *run;
    const cancel_flag *cancel;
    struct map local_ids;
    ckpt_list *shared; /* as the mirror has them, newest first */
    struct object_inventory inventory;
};

static int look_at_local(void *arg, struct state *state)
{
    struct mirror_audit *audit = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, audit->run));
    for (size_t i = 0; run && i < run->checkpoints.count; i++)
        if (run->checkpoints.items[i].state == CKPT_STATE_LIVE)
            TRY(map_mark(&audit->local_ids, &run->checkpoints.items[i].summary.id,
                         sizeof(struct uid)));
    for (size_t i = 0; run && i < run->held_saves.count; i++)
        if (summary_is_share(&run->held_saves.items[i].summary))
            TRY(map_mark(&audit->local_ids, &run->held_saves.items[i].summary.id,
                         sizeof(struct uid)));
    return CKPT_OK;
}

static int look_at_remote(void *arg, struct state *state)
{
    struct mirror_audit *audit = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, audit->run));
    for (size_t i = run ? run->checkpoints.count : 0; i-- > 0;) {
        const struct checkpoint_state *checkpoint = &run->checkpoints.items[i];
        if (checkpoint->state == CKPT_STATE_LIVE &&
            map_get(&audit->local_ids, &checkpoint->summary.id, sizeof(struct uid)))
            TRY(list_add(audit->shared, run, checkpoint));
    }
    return CKPT_OK;
}

static int mark_lost(const struct mirror_audit *audit, const struct list_item *item)
{
    struct failure unrecorded = {0};
    ckpt_error_set(CKPT_ECORRUPT, "some of its files are missing");
    int rc = damage_record(&unrecorded, audit->remote, item, NULL, 0, true);
    return rc == CKPT_ECORRUPT || rc == CKPT_ENOTFOUND ? failure_raise(&unrecorded) : rc;
}

static int audit_copies(struct mirror_audit *audit, ckpt_store *local, bool all)
{
    TRY(list_new(&audit->shared));
    TRY(log_look_from(&local->log, 0, look_at_local, audit, audit->cancel));
    TRY(log_look_from(&audit->remote->log, 0, look_at_remote, audit, audit->cancel));
    VEC_EACH (item, &audit->shared->checkpoints) {
        bool present;
        TRY(missing_objects_check(&present, &audit->inventory, audit->remote, item, audit->cancel));
        TRY(present ? CKPT_OK : mark_lost(audit, item));
        all |= !present;
        if (!all)
            break;
    }
    return CKPT_OK;
}

int mirror_audit(ckpt_store *local, ckpt_store *remote, const char *run, bool all,
                 const cancel_flag *cancel)
{
    struct mirror_audit audit = {.remote = remote, .run = run, .cancel = cancel};
    int rc = audit_copies(&audit, local, all);
    object_inventory_free(&audit.inventory);
    ckpt_list_free(audit.shared);
    map_free(&audit.local_ids);
    return rc;
}
