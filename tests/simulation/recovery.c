#include "tests/simulation/recovery.h"

#include "tests/simulation/tally.h"
#include "tests/simulation/trainer.h"

#include <string.h>

struct debts debts_of(enum site where)
{
    struct debts owed = {.where = where, .logged_to = UINT64_MAX};
    const struct manifest *each;
    for (size_t i = 0; (each = ledger_at(i)); i++) {
        if (each->where != HOME || !each->live)
            continue;
        owed.has_begun[each->first->asked->target.run] = true;
        if (manifest_is_whole(each, where))
            owed.whole[owed.count++] = each;
    }
    return owed;
}

static bool is_logged(const struct debts *owed, const struct manifest *stored)
{
    return stored->committed_at <= owed->logged_to;
}

/* A repeat that the log lacks does not undo the removal of those same contents, which it has. */
static bool was_removed(const struct debts *owed, const struct manifest *stored)
{
    for (int number = 1; !is_logged(owed, stored) && number <= model_checkpoint_count(); number++)
        if (uid_equal(model_checkpoint(number)->id, stored->id))
            return model_checkpoint(number)->committed_at <= owed->logged_to &&
                   !model_at(owed->logged_to)->live[number];
    return false;
}

/* An import claims no generation, so one without a commit may look fenced. */
static const struct manifest *newest_pending(const struct debts *owed, int run)
{
    const struct manifest *newest = NULL;
    for (size_t i = 0; i < owed->count; i++) {
        const struct manifest *each = owed->whole[i];
        if (each->first->asked->target.run == run && (is_logged(owed, each) || !each->is_import) &&
            !was_removed(owed, each) &&
            (!newest || order_is_after(&each->first->order, &newest->first->order)))
            newest = each;
    }
    return newest;
}

/* A repeat of a step may have a later generation than its checkpoint, which a repair then takes. */
static bool is_no_older(const struct manifest *resumed, const struct manifest *owed)
{
    const struct manifest *each;
    for (size_t i = 0; resumed && (each = ledger_at(i)); i++)
        if (each->first == resumed && !order_is_after(&owed->first->order, &each->order))
            return true;
    return false;
}

struct recovery {
    const struct debts *owed;
    ckpt_store *store;
    bool repaired;
};

static int resume_or_repair(const struct manifest **resumed, struct recovery *work,
                            const struct trainer *self, int run)
{
    struct ref latest = {BY_LATEST, run, 0};
    int rc = trainer_resume(resumed, self, latest, (struct horizon){0}, DAMAGED);
    if (rc == CKPT_OK || work->repaired)
        return rc;
    const struct manifest *newest = newest_pending(work->owed, run);
    require(!newest || work->owed->may_need_repair, "a resume failed: %s", ckpt_error_message());
    require(strstr(ckpt_error_message(), "chunkpoint repair"),
            "a resume failed, and did not name the repair: %s", ckpt_error_message());
    ckpt_op *op;
    succeeds("repair", client_finish(ckpt_store_repair(&op, work->store, NULL), &op), DAMAGED);
    work->repaired = true;
    tally(REPAIR, newest);
    return trainer_resume(resumed, self, latest, (struct horizon){0}, DAMAGED);
}

static void check_older(const struct recovery *work, int run)
{
    for (size_t i = 0; i < work->owed->count; i++) {
        const struct manifest *each = work->owed->whole[i];
        if (each->first->asked->target.run == run && is_logged(work->owed, each))
            check_loads_as(work->store, address_by_id(each), each);
    }
}

static void recover_run(struct recovery *work, int run)
{
    const struct debts *owed = work->owed;
    struct trainer self = trainer_open(work->store, owed->where, run, NULL);
    const struct manifest *resumed, *newest = newest_pending(owed, run);
    int rc = resume_or_repair(&resumed, work, &self, run);
    require(rc != CKPT_OK || resumed || !owed->has_begun[run] || work->repaired,
            "\"%s\" started afresh in silence", run_names[run]);
    require(!newest || is_no_older(resumed, newest), "%s is whole, and a resume did not get so far",
            newest ? address_by_id(newest).text : "");
    tally(COPY_RECOVERS, newest && !is_logged(owed, newest));
    check_older(work, run);
    if (owed->has_begun[run]) {
        struct request *asked = request_to_save(run, resumed ? resumed->asked : NULL);
        asked->force = rc != CKPT_OK;
        trainer_save(&self, asked, 0);
        check_loads_as(work->store, address_of(asked->target), ledger_of_request(asked));
    }
    trainer_close(&self);
}

void recover(const struct debts *owed)
{
    struct recovery work = {.owed = owed, .store = client_open(owed->where, 0)};
    ckpt_op *op;
    if (one_in(2))
        succeeds("gc", client_finish(ckpt_store_gc(&op, work.store, NULL), &op), DAMAGED);
    int first = one_in(2);
    for (int i = 0; i < RUNS; i++)
        recover_run(&work, (first + i) % RUNS);
    ckpt_store_close(work.store);
}
