/* Waiting for every node's share, committing the save in the job's history, and having the disks
 * follow. */
#include "engine/run/settle.h"

#include "engine/nodes/census.h"
#include "engine/nodes/converge.h"
#include "engine/repair/after_save.h"
#include "engine/run/blind.h"
#include "engine/run/committed.h"

#include <inttypes.h>

enum {
    IS_RUNNING = 1 << 0,
    IS_LATE = 1 << 1
};

/* What rank 0 tells the others. */
struct verdict {
    struct uid id; /* that it committed under */
    struct failure outcome;
    bool is_unbalanced;
    bool drops_shares; /* no job can have taken them for a checkpoint that it needs */
};

struct settling {
    ckpt_run *run;
    struct census_save save;
    struct verdict verdict;
};

/* ---- Rank 0 ---- */

static int compose_commit(void *arg, struct state *state, struct record *record)
{
    const struct settling *settling = arg;
    struct save_request *request = &settling->run->unsettled.request;
    record->description = request->description;
    record->description.metadata = "";
    record->description.summary.new_bytes = settling->save.new_bytes;
    record->description.summary.reach = settling->save.reach;
    record->description.summary.nans = settling->save.nans;
    record->description.summary.metrics = settling->save.metrics;
    return admit_commit(request, state, record);
}

static int annotate(void *arg, struct state *state)
{
    const ckpt_run *run = arg;
    const struct description *description = &run->unsettled.request.description;
    const struct run_state *history;
    TRY(state_read_run(&history, state, run->name));
    return history_annotate(run_find(history, description->summary.id), description->metadata,
                            run->part_count);
}

/* It does nothing if the save has committed there. */
static int compose_abort(void *arg, struct state *state, struct record *record)
{
    const struct save_request *request = arg;
    record->kind = state_find_open(state, request->save) ? RECORD_ABORT : RECORD_NONE;
    record->run = request->description.run;
    record->save = request->save;
    return CKPT_OK;
}

static int commit_in_history(struct settling *settling)
{
    ckpt_run *run = settling->run;
    struct save_request *request = &run->unsettled.request;
    struct verdict *verdict = &settling->verdict;
    if (!settling->save.is_whole)
        return fail(CKPT_ECONFLICT, "a node's share was removed before the others had heard of it");
    verdict->is_unbalanced = !settling->save.is_balanced;
    verdict->drops_shares = verdict->is_unbalanced || settling->save.repeats;
    if (verdict->is_unbalanced)
        return CKPT_OK;
    if (settling->save.repeats)
        request->description.summary.id = request->same_step;
    request->mirrored = mirror_last_seen(run->mirror);
    TRY(store_append(run->history, compose_commit, settling, NULL));
    verdict->id = request->description.summary.id;
    request_warn_of_retention(run->store, request);
    return log_look(&run->history->log, annotate, run, NULL);
}

/* The census goes on to tell the others of the history, whatever became of the save. */
static int decide(void *arg, struct census_save *save)
{
    (void)save;
    struct settling *settling = arg;
    failure_keep(&settling->verdict.outcome, commit_in_history(settling));
    return CKPT_OK;
}

/* ---- Every rank ---- */

/* Whatever fails here, the shares are durable, and the next census finds them. No rank goes
 * on before its disk has followed, since an edit of its own would stop that. */
static void follow_history(ckpt_run *run)
{
    if (run_leads_store(run) && converge_disk(&run->nodes, run->job.generation) != CKPT_OK) {
        node_blame(run->store, CKPT_EIO);
        store_warn(run->store, "retention is behind on %s", ckpt_error_message());
    }
    group_agree(&run->group, CKPT_OK);
}

static int await_shares(bool *is_late, ckpt_run *run, int64_t timeout_ms)
{
    for (int64_t started_ms = clock_steady_ms();;) {
        struct outcome_wait wait = outcome_wait_next(run, started_ms, timeout_ms);
        uint32_t flags = run->in_flight && !op_join_work(run->in_flight, wait.ms) ? IS_RUNNING : 0;
        flags |= run->group.comm.rank == 0 && wait.is_last &&
                         (flags || clock_steady_ms() - started_ms >= timeout_ms)
                     ? IS_LATE
                     : 0;
        TRY(group_compare(&run->group, CKPT_OK, 0, &flags));
        *is_late = flags == (IS_RUNNING | IS_LATE);
        if (*is_late || !(flags & IS_RUNNING))
            return CKPT_OK;
    }
}

static int reach_verdict(struct settling *settling)
{
    ckpt_run *run = settling->run;
    struct group *group = &run->group;
    struct verdict *verdict = &settling->verdict;
    int rc =
        run->in_flight ? op_work_result(run->in_flight) : fail(CKPT_ENOMEM, "it has no thread");
    settling->save = (struct census_save){.description = &run->unsettled.request.description,
                                          .repeats = rc == CKPT_OK && run->unsettled.repeats,
                                          .decide = decide,
                                          .arg = settling};
    rc = group_agree(group, node_blame(run->store, rc));
    verdict->drops_shares = rc != CKPT_OK && rc != CKPT_EUNKNOWN;
    TRY(rc);
    rc = census_take(&run->nodes, CKPT_OK, &settling->save);
    if (rc == CKPT_OK)
        rc = group_announce(group, verdict, sizeof *verdict);
    if (rc != CKPT_OK)
        return fail_within(CKPT_EUNKNOWN, "outcome unknown");
    if (verdict->is_unbalanced)
        return coverage_name_differing(group, run_leads_store(run) ? run->store : NULL,
                                       run->unsettled.request.save);
    return failure_raise(&verdict->outcome);
}

struct generation_query {
    const char *run;
    uint64_t generation;
};

static int look_at_generation(void *arg, struct state *state)
{
    struct generation_query *query = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, query->run));
    query->generation = run->generation;
    return CKPT_OK;
}

/* Whether a conflict was with a job that took the same generation on some disk. Either of the two
 * may then claim the next, but a job that a newer one has fenced stays so. */
static bool has_tied(ckpt_run *run)
{
    struct generation_query query = {.run = run->name};
    int rc = run_leads_store(run) ? log_look(&run->store->log, look_at_generation, &query, NULL)
                                  : CKPT_OK;
    return group_max(&run->group, rc, &query.generation) == CKPT_OK &&
           query.generation <= run->job.generation;
}

static void conclude(ckpt_run *run, const struct verdict *verdict, const struct failure *outcome)
{
    struct save_request *request = &run->unsettled.request;
    struct summary *summary = &request->description.summary;
    run->outcome_pending = false;
    if (run->group.comm.rank == 0)
        store_append(run->history, compose_abort, request, NULL);
    if (verdict->drops_shares && run_leads_store(run))
        converge_abort(&run->nodes, request->save, outcome);
    mirror_offer(run->mirror,
                 (struct mirror_offer){request->save,
                                       verdict->drops_shares ? OFFER_WITHDRAWN : OFFER_FINISHED});
    if (outcome->status == CKPT_OK) {
        summary->id = verdict->id;
        follow_history(run);
        run_note_commit(run, request, run->in_flight, run->unsettled.submitted_us);
        if (run_leads_store(run) && !verdict->drops_shares)
            repair_after_save(run->store, request->save, &run->repaired, op_meter(run->in_flight));
    } else if (outcome->status == CKPT_ECONFLICT && verdict->drops_shares &&
               uid_equal(summary->claim, request->save) && has_tied(run)) {
        run->job.generation = 0;
    }
    if (failure_raise(outcome) != CKPT_OK)
        error_prefix("saving %s@%" PRId64, run->name, summary->step);
    if (run->in_flight)
        op_conclude(run->in_flight, outcome->status,
                    outcome->status == CKPT_OK ? uid_hex(summary->id).text : "");
}

bool settle_outcome(ckpt_run *run, int64_t timeout_ms)
{
    if (!run_has_nodes(run) || !run->outcome_pending)
        return blind_tell_outcome(run, timeout_ms);
    bool is_late = false;
    int rc = await_shares(&is_late, run, timeout_ms);
    if (is_late)
        return false;
    struct settling settling = {.run = run};
    struct failure outcome = {0};
    failure_keep(&outcome, rc == CKPT_OK ? reach_verdict(&settling) : rc);
    if (outcome.status != CKPT_OK && run->group.broken->status != CKPT_OK) {
        if (run->in_flight) /* so that this node's share is there for a resume or a drain */
            op_join_work(run->in_flight, CKPT_FOREVER);
        failure_raise(&outcome);
        rc = outcome.status == CKPT_EUNKNOWN ? CKPT_EUNKNOWN
                                             : fail_within(CKPT_EUNKNOWN, "outcome unknown");
        outcome = (struct failure){0};
        failure_keep(&outcome, rc);
        settling.verdict.drops_shares = false;
    }
    conclude(run, &settling.verdict, &outcome);
    return true;
}

int settle_edits(ckpt_run *run)
{
    /* A node's first rank reports its disk, which the others there may still be editing. */
    TRY(group_agree(&run->group, CKPT_OK));
    TRY(census_take(&run->nodes, CKPT_OK, NULL));
    if (run->job.has_saved)
        follow_history(run);
    return CKPT_OK;
}
