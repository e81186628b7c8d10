/* Telling blind ranks how a save ended, and asking them what their own disks hold. */
#include "engine/run/blind.h"

#include <inttypes.h>
#include <string.h>

enum {
    LONGEST_SILENCE_MS = 1000
};

enum wait_result {
    STILL_WAITING,
    OUT_OF_TIME,
    ENDED
};

struct outcome_notice {
    enum wait_result result;
    char id[CKPT_ID_SIZE];
    struct failure outcome;
};

struct outcome_wait outcome_wait_next(const ckpt_run *run, int64_t started_ms, int64_t timeout_ms)
{
    uint64_t left_ms = (uint64_t)timeout_ms -
                       min_u64((uint64_t)(clock_steady_ms() - started_ms), (uint64_t)timeout_ms);
    uint64_t silence_ms = min_u64(LONGEST_SILENCE_MS, (uint64_t)run->store->options.timeout_ms / 4);
    return (struct outcome_wait){(int64_t)min_u64(left_ms, silence_ms), left_ms <= silence_ms};
}

static void await_outcome_notice(struct outcome_notice *notice, ckpt_run *run, int64_t started_ms,
                                 int64_t timeout_ms)
{
    struct outcome_wait wait = outcome_wait_next(run, started_ms, timeout_ms);
    if (!op_join(run->in_flight, wait.ms)) {
        notice->result = wait.is_last ? OUT_OF_TIME : STILL_WAITING;
        return;
    }
    ckpt_progress progress = CKPT_PROGRESS_INIT;
    /* The result comes first: a save that was stuck may succeed at any moment, and gain its id. */
    if (failure_keep(&notice->outcome, op_result(run->in_flight)) == CKPT_OK)
        ckpt_op_progress(&progress, run->in_flight);
    memcpy(notice->id, progress.id, sizeof notice->id);
    notice->result = ENDED;
}

bool blind_tell_outcome(ckpt_run *run, int64_t timeout_ms)
{
    struct outcome_notice notice = {0};
    for (int64_t started_ms = clock_steady_ms(); run->outcome_pending;) {
        if (group_leads(&run->group))
            await_outcome_notice(&notice, run, started_ms, timeout_ms);
        if (group_announce(&run->group, &notice, sizeof notice) != CKPT_OK) {
            notice = (struct outcome_notice){.result = ENDED};
            failure_keep(&notice.outcome, fail_within(CKPT_EUNKNOWN, "outcome unknown"));
        }
        if (notice.result == OUT_OF_TIME)
            return false;
        run->outcome_pending = notice.result != ENDED;
        if (!run->outcome_pending && run_is_blind(run))
            op_conclude(run->in_flight, failure_raise(&notice.outcome), notice.id);
    }
    return true;
}

/* ---- A blind rank's own disk ---- */

struct own_latest {
    const char *run;
    bool exists;
    struct summary summary; /* without its strings and metrics */
};

static int look_at_latest(void *arg, struct state *state)
{
    struct own_latest *latest = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, latest->run));
    const struct checkpoint_state *last = run_last(run, false);
    VEC_EACH (held, &run->held_saves)
        if (summary_is_share(&held->summary) &&
            (!last || summary_is_after(&held->summary, &last->summary)))
            last = held;
    latest->exists = last != NULL;
    latest->summary = last ? last->summary : latest->summary;
    return CKPT_OK;
}

/* A path that cannot be read holds nothing that this job could resume from. */
static struct own_latest find_own_latest(const ckpt_run *run)
{
    struct own_latest latest = {.run = run->name};
    if (run_is_blind(run) && storage_traits(run->store->storage)->local_folder)
        log_look(&run->store->log, look_at_latest, &latest, NULL);
    return latest;
}

int blind_survey_disks(ckpt_run *run)
{
    if (run->part_count == run->group.comm.world_size)
        return CKPT_OK;
    struct own_latest latest = find_own_latest(run);
    uint64_t after = latest.exists ? (uint64_t)latest.summary.step + 1 : 0;
    TRY(group_max(&run->group, CKPT_OK, &after));
    run->blind_step = (int64_t)(after - 1);
    return CKPT_OK;
}

static int check_own_disk(ckpt_run *run, const struct list_item *chosen)
{
    struct own_latest latest = find_own_latest(run);
    const struct summary *own = &latest.summary;
    bool continues = chosen && strcmp(chosen->description.run, run->name) == 0;
    if (!latest.exists || (continues && (own->step <= chosen->info.step ||
                                         own->generation < chosen->info.generation)))
        return CKPT_OK;
    int rc =
        fail(CKPT_ECONFLICT,
             "%s has run \"%s\" at step %" PRId64 ", which rank 0's store has not reached: give "
             "that node rank 0, or sync its folder to rank 0's, or move it away",
             node_label(run->store).text, run->name, own->step);
    if (!continues || !run->mirror_store)
        return rc;
    store_warn(run->store, "%s", ckpt_error_message()); /* the mirror's log decides */
    return CKPT_OK;
}

int blind_check_resume(ckpt_run *run, const struct list_item *chosen)
{
    return run->blind_step < 0 ? CKPT_OK : group_agree(&run->group, check_own_disk(run, chosen));
}
