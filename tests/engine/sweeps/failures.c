/* Each scenario with a fault at its first operation or allocation, then at its second, and so on
 * until a run meets none. */
#include "tests/engine/sweeps/checker.h"

#include <signal.h>
#include <stdlib.h>

TestSuite(sweep, .init = sample_init);

struct mishap {
    const char *name;
    unsigned ops; /* the operations that count, or 0 for allocations */
    bool after;   /* it strikes once the operation has succeeded */
    bool lasts;   /* and at every later one too */
    bool blocks;  /* or at every later operation of any kind */
    bool kills;   /* the process */
    int status;
};

static struct mishap chosen;
static struct trial *place;
static atomic_long left; /* to let through */

static bool strikes(void)
{
    long before = left--;
    if (before > 0 || (before < 0 && !chosen.lasts))
        return false;
    place->struck = true;
    if (chosen.kills)
        raise(SIGKILL);
    return true;
}

static int strike_operation(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (chosen.blocks && place->struck)
        return chosen.status;
    bool counts = (event->op & chosen.ops) && event->after == chosen.after &&
                  event->status == CKPT_OK &&
                  !(chosen.status == CKPT_ENOSPACE && (event->flags & CKPT_PUT_ESSENTIAL));
    return counts && strikes() ? chosen.status : CKPT_OK;
}

static void *strike_allocation(void *memory, size_t size)
{
    return strikes() ? NULL : realloc(memory, size);
}

static int run_with_fault(ckpt_store **store, const struct scenario *play)
{
    if (chosen.ops)
        faults_set_hook(strike_operation, NULL);
    else
        ckpt_allocator_set(strike_allocation, free);
    int rc = scenario_run(store, play);
    faults_set_hook(NULL, NULL);
    ckpt_allocator_set(NULL, NULL);
    return rc;
}

static void run_until_killed(const ckpt_comm *comm, void *play)
{
    (void)comm;
    ckpt_store *store;
    expect_ok(run_with_fault(&store, play));
    ckpt_store_close(store);
}

/* A passing error must never pose as damage, absence or a bad argument. Ranks also give up on each
 * other. */
static bool explains(int status)
{
    return status == chosen.status || status == CKPT_EIO || status == CKPT_EUNKNOWN ||
           status == CKPT_ETIMEDOUT || status == CKPT_ECANCELED || status == CKPT_ECONFLICT;
}

static int try_one(const struct scenario *play)
{
    ckpt_store *survivor = NULL;
    if (chosen.kills) {
        ranks_as_processes(1, run_until_killed, (void *)play);
    } else {
        int rc = run_with_fault(&survivor, play);
        if (rc != CKPT_OK && !(place->struck && explains(rc)))
            return fail_within(rc, "it failed as \"%s\"", ckpt_status_name(rc));
    }
    return check_store(play, place, place->pending, survivor);
}

static void sweep_one(const struct scenario *play, struct mishap kind)
{
    chosen = kind;
    unsigned faults = 0;
    /* There are many more allocations than operations. */
    long stride =
        scenario_stride(play) * (!kind.ops && play->stride && !sweep_is_thorough ? 5L : 1L);
    for (long n = 0;; n += stride, faults++) {
        scenario_reset(play);
        left = n;
        if (try_one(play) != CKPT_OK)
            cr_assert_fail("%s, %s at %ld: %s", play->name, kind.name, n, ckpt_error_message());
        if (!place->struck)
            break;
    }
    cr_assert_gt(faults, 0, "%s never met %s", play->name, kind.name);
    cr_log_info("%s, %s: %u faults", play->name, kind.name, faults);
}

static void sweep(const struct scenario *play)
{
    const unsigned changes = FAULT_PUT | FAULT_REMOVE | FAULT_SYNC | FAULT_CLEAR_DEBRIS;
    /* An end at a read leaves the objects that one at the next change does. */
    const unsigned cuts = sweep_is_thorough ? FAULT_ANY : changes;
    const struct mishap kinds[] = {
        {"one failure", FAULT_ANY, .status = CKPT_EIO},
        {"an outage", cuts, .blocks = true, .status = CKPT_EIO},
        {"a full disk", FAULT_PUT, .lasts = true, .status = CKPT_ENOSPACE},
        {"one lost reply", changes, .after = true, .status = CKPT_EIO},
        {"a put that is made twice", FAULT_PUT, .after = true, .status = CKPT_EUNKNOWN},
        {"an outage after a change", changes, .after = true, .blocks = true, .status = CKPT_EIO},
        {"a kill", cuts, .kills = true},
        {"a failed allocation", .status = CKPT_ENOMEM},
    };
    place = scenario_prepare(play);
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        sweep_one(play, kinds[i]);
}

Test(sweep, a_first_save_survives_any_fault)
{
    sweep(&first_save);
}

Test(sweep, a_save_that_rotates_and_reuses_survives_any_fault)
{
    sweep(&rotation);
}

Test(sweep, a_save_by_ranks_survives_any_fault)
{
    sweep(&save_by_ranks);
}

Test(sweep, a_prune_survives_any_fault)
{
    sweep(&pruning);
}

Test(sweep, a_gc_survives_any_fault)
{
    sweep(&collection);
}

Test(sweep, a_sync_survives_any_fault)
{
    sweep(&synchronization);
}

Test(sweep, a_copy_in_stages_survives_any_fault)
{
    sweep(&staged_copy);
}

Test(sweep, a_mirror_gets_all_that_it_is_pending_after_any_fault)
{
    sweep(&mirroring);
}

Test(sweep, a_repair_survives_any_fault)
{
    sweep(&reparation);
}

Test(sweep, a_save_of_a_delta_survives_any_fault)
{
    sweep(&chain_save);
}

Test(sweep, a_prune_of_a_chain_survives_any_fault)
{
    sweep(&chain_pruning);
}

Test(sweep, a_sync_of_a_chain_survives_any_fault)
{
    sweep(&chain_sync);
}

Test(sweep, a_repair_of_a_chain_survives_any_fault)
{
    sweep(&chain_repair);
}
