/* Telling blind ranks how a save ended. */
#include "engine/run/blind.h"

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

/* Rank 0 sends a notice now and then, or the others would take a long save for its death. */
static void await_outcome_notice(struct outcome_notice *notice, ckpt_run *run, int64_t started_ms,
                                 uint64_t timeout_ms)
{
    uint64_t waited_ms = min_u64((uint64_t)(clock_steady_ms() - started_ms), timeout_ms);
    uint64_t silence_ms = min_u64(LONGEST_SILENCE_MS, (uint64_t)run->store->options.timeout_ms / 4);
    if (!op_join(run->in_flight, (int64_t)min_u64(timeout_ms - waited_ms, silence_ms))) {
        notice->result = timeout_ms - waited_ms <= silence_ms ? OUT_OF_TIME : STILL_WAITING;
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
            await_outcome_notice(&notice, run, started_ms, (uint64_t)timeout_ms);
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
