#include "tests/simulation/recovery.h"

#include "tests/simulation/tally.h"
#include "tests/simulation/trainer.h"

#include <string.h>

struct debts debts_of(enum site where)
{
    struct debts pending = {.where = where, .logged_to = UINT64_MAX};
    const struct manifest *manifest;
    for (size_t i = 0; (manifest = ledger_at(i)); i++) {
        if (manifest->where != HOME || !manifest->live)
            continue;
        pending.has_begun[manifest->first->request->target.run] = true;
        if (manifest_is_whole(manifest, where))
            pending.whole[pending.count++] = manifest;
    }
    return pending;
}

static bool is_logged(const struct debts *pending, const struct manifest *stored)
{
    return stored->committed_at <= pending->logged_to;
}

/* A repeat that the log lacks does not undo the removal of those same contents, which it has. */
static bool was_removed(const struct debts *pending, const struct manifest *stored)
{
    for (int number = 1; !is_logged(pending, stored) && number <= model_checkpoint_count();
         number++)
        if (uid_equal(model_checkpoint(number)->id, stored->id))
            return model_checkpoint(number)->committed_at <= pending->logged_to &&
                   !model_at(pending->logged_to)->live[number];
    return false;
}

/* Only a save that comes after all that the log has is adopted, and an import may be ahead. */
static bool is_behind_log(const struct debts *pending, const struct manifest *stored, int run)
{
    int order[MOST_CHECKPOINTS];
    int count =
        is_logged(pending, stored) ? 0 : model_list(order, model_at(pending->logged_to), run);
    const struct checkpoint_summary *last = count > 0 ? model_checkpoint(order[count - 1]) : NULL;
    return last && last->stored->is_import && order_is_after(&last->order, &stored->first->order);
}

/* An import claims no generation, so one without a commit may look fenced. */
static const struct manifest *newest_pending(const struct debts *pending, int run)
{
    const struct manifest *newest = NULL;
    for (size_t i = 0; i < pending->count; i++) {
        const struct manifest *manifest = pending->whole[i];
        if (manifest->first->request->target.run == run &&
            (is_logged(pending, manifest) || !manifest->is_import) &&
            !was_removed(pending, manifest) && !is_behind_log(pending, manifest, run) &&
            (!newest || order_is_after(&manifest->first->order, &newest->first->order)))
            newest = manifest;
    }
    return newest;
}

/* A repeat of a step may have a later generation than its checkpoint, which a repair then takes. */
static bool is_no_older(const struct manifest *resumed, const struct manifest *pending)
{
    const struct manifest *manifest;
    for (size_t i = 0; resumed && (manifest = ledger_at(i)); i++)
        if (manifest->first == resumed && !order_is_after(&pending->first->order, &manifest->order))
            return true;
    return false;
}

struct recovery {
    const struct debts *pending;
    ckpt_store *store;
    bool repaired;
};

static int resume_or_repair(const struct manifest **resumed, struct recovery *work,
                            const struct trainer *trainer, int run)
{
    struct ref latest = {BY_LATEST, run, 0};
    int rc = trainer_resume(resumed, trainer, latest, (struct horizon){0}, DAMAGED);
    if (rc == CKPT_OK || work->repaired)
        return rc;
    const struct manifest *newest = newest_pending(work->pending, run);
    require(!newest || work->pending->may_need_repair, "a resume failed: %s", ckpt_error_message());
    require(strstr(ckpt_error_message(), "chunkpoint repair"),
            "a resume failed, and did not name the repair: %s", ckpt_error_message());
    ckpt_op *op;
    succeeds("repair", client_finish(ckpt_store_repair(&op, work->store, NULL), &op), DAMAGED);
    work->repaired = true;
    tally(REPAIR, newest);
    return trainer_resume(resumed, trainer, latest, (struct horizon){0}, DAMAGED);
}

static void check_older(const struct recovery *work, int run)
{
    for (size_t i = 0; i < work->pending->count; i++) {
        const struct manifest *manifest = work->pending->whole[i];
        if (manifest->first->request->target.run == run && is_logged(work->pending, manifest))
            check_loads_as(work->store, address_by_id(manifest), manifest);
    }
}

static void recover_run(struct recovery *work, int run)
{
    const struct debts *pending = work->pending;
    struct trainer trainer = trainer_open(work->store, pending->where, run, NULL);
    const struct manifest *resumed, *newest = newest_pending(pending, run);
    int rc = resume_or_repair(&resumed, work, &trainer, run);
    require(rc != CKPT_OK || resumed || !pending->has_begun[run] || work->repaired,
            "\"%s\" started afresh in silence", run_names[run]);
    require(!newest || is_no_older(resumed, newest), "%s is whole, and a resume did not get so far",
            newest ? address_by_id(newest).text : "");
    tally(COPY_RECOVERS, newest && !is_logged(pending, newest));
    check_older(work, run);
    if (pending->has_begun[run]) {
        struct request *request = request_to_save(run, resumed ? resumed->request : NULL);
        request->force = rc != CKPT_OK;
        trainer_save(&trainer, request, 0);
        check_loads_as(work->store, address_of(request->target), ledger_of_request(request));
    }
    trainer_close(&trainer);
}

void recover(const struct debts *pending)
{
    struct recovery work = {.pending = pending, .store = client_open(pending->where, 0)};
    ckpt_op *op;
    if (one_in(2))
        succeeds("gc", client_finish(ckpt_store_gc(&op, work.store, NULL), &op), DAMAGED);
    int first = one_in(2);
    for (int i = 0; i < RUNS; i++)
        recover_run(&work, (first + i) % RUNS);
    ckpt_store_close(work.store);
}
