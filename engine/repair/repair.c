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
    struct verifier checker;
    struct copier tool;
    ckpt_table *report;
    ckpt_list *list;
    VEC(const struct list_item *) damaged;
    bool audited;
    size_t lost;
    struct failure first_loss;
};

/* Good copies of chunks are found through the catalogs, so rot in one can hide them. */
static bool rebuilds_a_catalog(struct repair *job)
{
    if (job->audited)
        return false;
    job->audited = true;
    bool rebuilt = catalog_sync_audit(job->tool.from);
    return (job->tool.donor && catalog_sync_audit(job->tool.donor)) || rebuilt;
}

static int repair_checkpoint(struct repair *job, const struct list_item *one)
{
    bool copied;
    struct failure result = {0};
    failure_keep(&result, copy_checkpoint(&copied, &job->tool, one, NULL, job->checker.progress));
    if (result.status == CKPT_ECORRUPT && rebuilds_a_catalog(job))
        return repair_checkpoint(job, one);
    int rc = failure_raise(&result);
    if (rc == CKPT_ECONFLICT || rc == CKPT_ENOTFOUND)
        return CKPT_OK; /* it was removed or mended meanwhile */
    if (rc != CKPT_OK && rc != CKPT_ECORRUPT)
        return rc;
    job->lost += failure_keep(&job->first_loss, rc) != CKPT_OK;
    table_add_text(job->report, rc == CKPT_OK ? "mended" : "damaged");
    list_item_add_cells(job->report, one);
    table_add_text(job->report, rc == CKPT_OK ? NULL : ckpt_error_message());
    return CKPT_OK;
}

static int look_for_commits(void *arg, struct state *now)
{
    TRY(state_open_all(now));
    VEC_EACH (slot, &now->runs)
        *(bool *)arg |= (*slot)->run.checkpoints.count > 0;
    return CKPT_OK;
}

/* If nothing was found, then the store is empty, and jobs may start afresh in it. */
static int repair_marker(struct repair *job, const cancel_flag *cancel)
{
    ckpt_store *store = job->checker.store;
    bool has_commits = false;
    TRY(log_look_from(&store->log, 0, look_for_commits, &has_commits, cancel));
    if (has_commits || !store->has_commits)
        return CKPT_OK;
    table_add_text(job->report, "rebuilt");
    for (int i = 0; i < 3; i++)
        table_add_null(job->report);
    table_add_text(job->report, "as an empty store: none of its checkpoints was found");
    return marker_note_commits(store, false, cancel);
}

static int check(struct repair *job, const struct list_item *one)
{
    bool damaged, was_marked = one->info.state == CKPT_STATE_DAMAGED;
    if (was_marked)
        TRY(marker_raise(job->checker.store, &job->checker.progress->cancel));
    TRY(verify_checkpoint(&damaged, &job->checker, one));
    if (damaged)
        return VEC_PUSH(&job->damaged, one);
    if (was_marked) {
        table_add_text(job->report, "mended");
        list_item_add_cells(job->report, one);
        table_add_text(job->report, "its bytes are back");
    }
    return CKPT_OK;
}

static int run_repair(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"action", "run", "step", "id", "detail"};
    struct repair *job = arg;
    ckpt_store *store = job->checker.store;
    const cancel_flag *cancel = &op_meter(op)->cancel;
    job->checker.progress = op_meter(op);
    TRY(op_new_report(&job->report, op, columns, COUNT_OF(columns)));
    TRY(store_prepare_write(store, cancel));
    size_t bad_records;
    TRY(verify_log(&bad_records, &job->checker));
    TRY(rebuild_log(store, bad_records, job->report, cancel));
    TRY(repair_marker(job, cancel));

    /* All damage is recorded before anything is mended, so that no mending reuses a bad chunk. */
    TRY(list_store(&job->list, store, NULL, LIST_ATTACHMENTS, cancel));
    VEC_EACH (one, &job->list->checkpoints)
        TRY(check(job, one));
    int rc = failure_raise(&job->checker.unrecorded);
    if (rc != CKPT_OK)
        return fail_within(rc, "nothing was mended, because the damage could not be recorded");
    VEC_EACH (one, &job->damaged)
        TRY(repair_checkpoint(job, *one));
    store_after_change(store);
    if (job->lost == 0)
        return CKPT_OK;
    return fail(CKPT_ECORRUPT, "%zu of the checkpoints could not be mended%s; first, %s", job->lost,
                job->tool.donor ? "" : " without another store to take chunks from",
                job->first_loss.message);
}

static void release_repair(void *arg)
{
    struct repair *job = arg;
    copier_free(&job->tool);
    verifier_free(&job->checker);
    ckpt_store_close(job->tool.donor);
    ckpt_store_close(job->checker.store);
    ckpt_list_free(job->list);
    VEC_FREE(&job->damaged);
    mem_free(job);
}

int ckpt_store_repair(ckpt_op **op, ckpt_store *store, ckpt_store *donor)
{
    REQUIRE(op);
    *op = NULL;
    TRY(store_check(store));
    TRY(donor ? store_check(donor) : CKPT_OK);
    struct repair *job = mem_alloc(1, sizeof *job);
    if (!job)
        return CKPT_ENOMEM;
    job->checker.store = store_retain(store);
    copier_init(&job->tool, store, store, donor && donor != store ? store_retain(donor) : NULL);
    return op_start(op, run_repair, release_repair, job);
}
