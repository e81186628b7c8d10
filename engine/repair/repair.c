/* Repair: first the log, then each checkpoint that verification finds damaged. */
#include "base/table.h"
#include "engine/repair/rebuild.h"
#include "engine/repair/verify.h"
#include "engine/store/catalog_sync.h"
#include "engine/store/change.h"
#include "engine/store/lookup.h"
#include "engine/store/marker.h"
#include "engine/sync/copy.h"

struct repair {
    struct verifier verifier;
    struct copier copier;
    ckpt_table *report;
    ckpt_list *list;
    VEC(const struct list_item *) damaged;
    bool audited;
    size_t lost;
    struct failure first_loss;
};

/* Good copies of chunks are found through the catalogs, so damage to one can hide them. */
static bool rebuilds_a_catalog(struct repair *repair)
{
    if (repair->audited)
        return false;
    repair->audited = true;
    bool rebuilt = catalog_sync_audit(repair->copier.from);
    return (repair->copier.donor && catalog_sync_audit(repair->copier.donor)) || rebuilt;
}

static int repair_checkpoint(struct repair *repair, const struct list_item *item)
{
    bool copied;
    struct failure result = {0};
    failure_keep(&result,
                 copy_checkpoint(&copied, &repair->copier, item, NULL, repair->verifier.meter));
    if (result.status == CKPT_ECORRUPT && rebuilds_a_catalog(repair))
        return repair_checkpoint(repair, item);
    int rc = failure_raise(&result);
    if (rc == CKPT_ECONFLICT || rc == CKPT_ENOTFOUND)
        return CKPT_OK; /* it was removed or repaired meanwhile */
    if (rc != CKPT_OK && rc != CKPT_ECORRUPT)
        return rc;
    repair->lost += failure_keep(&repair->first_loss, rc) != CKPT_OK;
    table_add_text(repair->report, rc == CKPT_OK ? "mended" : "damaged");
    list_item_add_cells(repair->report, item);
    table_add_text(repair->report, rc == CKPT_OK ? NULL : ckpt_error_message());
    return CKPT_OK;
}

static int look_for_commits(void *arg, struct state *state)
{
    TRY(state_open_all(state));
    VEC_EACH (slot, &state->runs)
        *(bool *)arg |= (*slot)->run.checkpoints.count > 0 || (*slot)->run.erased_at != 0;
    return CKPT_OK;
}

/* If nothing was found, then the store is empty, and jobs may start afresh in it. */
static int repair_marker(struct repair *repair, const cancel_flag *cancel)
{
    ckpt_store *store = repair->verifier.store;
    bool has_commits = false;
    TRY(log_look_from(&store->log, 0, look_for_commits, &has_commits, cancel));
    if (has_commits || !store->has_commits)
        return CKPT_OK;
    table_add_text(repair->report, "rebuilt");
    for (int i = 0; i < 3; i++)
        table_add_null(repair->report);
    table_add_text(repair->report, "as an empty store: none of its checkpoints was found");
    return marker_note_commits(store, false, cancel);
}

static int check(struct repair *repair, const struct list_item *item)
{
    bool damaged, was_marked = item->info.state == CKPT_STATE_DAMAGED;
    if (was_marked)
        TRY(marker_raise(repair->verifier.store, &repair->verifier.meter->cancel));
    TRY(verify_checkpoint(&damaged, &repair->verifier, item));
    if (damaged)
        return VEC_PUSH(&repair->damaged, item);
    if (was_marked) {
        table_add_text(repair->report, "mended");
        list_item_add_cells(repair->report, item);
        table_add_text(repair->report, "its bytes are back");
    }
    return CKPT_OK;
}

static int run_repair(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"action", "run", "step", "id", "detail"};
    struct repair *repair = arg;
    ckpt_store *store = repair->verifier.store;
    const cancel_flag *cancel = &op_meter(op)->cancel;
    repair->verifier.meter = op_meter(op);
    TRY(op_new_report(&repair->report, op, columns, COUNT_OF(columns)));
    TRY(store_prepare_write(store, cancel));
    size_t bad_records;
    TRY(verify_log(&bad_records, &repair->verifier));
    TRY(rebuild_log(store, bad_records, repair->report, cancel));
    TRY(repair_marker(repair, cancel));

    /* All damage is recorded before anything is repaired, so that no repair reuses a bad chunk. */
    TRY(list_store(&repair->list, store, NULL, LIST_ATTACHMENTS, cancel));
    VEC_EACH (item, &repair->list->checkpoints)
        TRY(check(repair, item));
    int rc = failure_raise(&repair->verifier.unrecorded);
    if (rc != CKPT_OK)
        return fail_within(rc, "nothing was mended, because the damage could not be recorded");
    VEC_EACH (item, &repair->damaged)
        TRY(repair_checkpoint(repair, *item));
    store_after_change(store);
    if (repair->lost == 0)
        return CKPT_OK;
    return fail(CKPT_ECORRUPT, "%zu of the checkpoints could not be mended%s; first, %s",
                repair->lost,
                repair->copier.donor ? "" : " without another store to take chunks from",
                repair->first_loss.message);
}

static void release_repair(void *arg)
{
    struct repair *repair = arg;
    copier_free(&repair->copier);
    verifier_free(&repair->verifier);
    ckpt_store_close(repair->copier.donor);
    ckpt_store_close(repair->verifier.store);
    ckpt_list_free(repair->list);
    VEC_FREE(&repair->damaged);
    mem_free(repair);
}

int ckpt_store_repair(ckpt_op **op, ckpt_store *store, ckpt_store *donor)
{
    REQUIRE(op);
    *op = NULL;
    TRY(store_check(store));
    TRY(donor ? store_check(donor) : CKPT_OK);
    struct repair *repair = mem_alloc(1, sizeof *repair);
    if (!repair)
        return CKPT_ENOMEM;
    repair->verifier.store = store_retain(store);
    copier_init(&repair->copier, store, store,
                donor && donor != store ? store_retain(donor) : NULL);
    return op_start(op, run_repair, release_repair, repair);
}
