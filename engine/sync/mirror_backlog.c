/* Working out which checkpoints are pending for a mirror, and releasing the holds on the rest. */
#include "engine/sync/mirror_backlog.h"

#include "engine/state/retention.h"

void mirror_backlog_init(struct mirror_backlog *backlog, ckpt_store *local, ckpt_store *remote,
                         const char *run)
{
    *backlog = (struct mirror_backlog){.local = local, .remote = remote, .run = run};
    pthread_mutex_init(&backlog->locked.lock, NULL);
}

void mirror_backlog_free(struct mirror_backlog *backlog)
{
    map_free(&backlog->pending);
    map_free(&backlog->locked.settled);
    run_free(&backlog->locked.remote_run);
    pthread_mutex_destroy(&backlog->locked.lock);
}

void mirror_backlog_set_policy(struct mirror_backlog *backlog, bool follows, struct policy policy)
{
    pthread_mutex_lock(&backlog->locked.lock);
    backlog->locked.follows = follows;
    backlog->locked.policy = policy;
    pthread_mutex_unlock(&backlog->locked.lock);
}

/* ---- What the mirror has ---- */

static int copy_live(struct run_state *out, const struct run_state *run)
{
    run_free(out);
    TRY(policy_copy(&out->policy, run->policy.rules, run->policy.count, &out->arena));
    VEC_EACH (checkpoint, &run->checkpoints) {
        struct checkpoint_state live = {0};
        if (checkpoint->state != CKPT_STATE_LIVE)
            continue;
        TRY(summary_copy(&live.summary, &checkpoint->summary, &out->arena));
        TRY(VEC_PUSH(&out->checkpoints, live));
    }
    return CKPT_OK;
}

/* Nothing is carried over from the last look, since the mirror may have been wiped since. */
static int look_at_remote(void *arg, struct state *state)
{
    struct mirror_backlog *backlog = arg;
    struct run_state *run, absent = {0};
    TRY(state_find_run(&run, state, backlog->run));
    run = run ? run : &absent;
    const struct checkpoint_state *latest = run_last(run, false);
    int rc = CKPT_OK;
    pthread_mutex_lock(&backlog->locked.lock);
    backlog->locked.seen = (struct mirrored_run){.generation = run->generation,
                                                 .has_checkpoints = latest != NULL,
                                                 .latest_step = latest ? latest->summary.step : -1};
    map_free(&backlog->locked.settled);
    VEC_EACH (checkpoint, &run->checkpoints)
        if (rc == CKPT_OK && checkpoint->state != CKPT_STATE_DAMAGED)
            rc = map_mark(&backlog->locked.settled, &checkpoint->summary.id, sizeof(struct uid));
    if (rc == CKPT_OK)
        rc = copy_live(&backlog->locked.remote_run, run);
    pthread_mutex_unlock(&backlog->locked.lock);
    return rc;
}

int mirror_backlog_look(struct mirror_backlog *backlog, const cancel_flag *cancel)
{
    return log_look_synced(&backlog->remote->log, look_at_remote, backlog, cancel);
}

struct mirrored_run mirror_backlog_seen(struct mirror_backlog *backlog)
{
    pthread_mutex_lock(&backlog->locked.lock);
    struct mirrored_run mirrored = backlog->locked.seen;
    pthread_mutex_unlock(&backlog->locked.lock);
    return mirrored;
}

bool mirror_backlog_would_rank(struct mirror_backlog *backlog, const char *metric, double value,
                               int64_t step)
{
    bool would = true;
    pthread_mutex_lock(&backlog->locked.lock);
    const ckpt_rule *rule = policy_best_rule(backlog->locked.remote_run.policy, metric);
    if (rule &&
        retention_would_rank(&would, &backlog->locked.remote_run, rule, value, step) != CKPT_OK)
        would = true;
    pthread_mutex_unlock(&backlog->locked.lock);
    return would;
}

/* ---- What is pending ---- */

struct backlog_visitor {
    struct mirror_backlog *backlog;
    int (*visit)(void *arg, const struct retention_decision *decision, bool pending);
    void *arg;
};

/* Evaluates the local checkpoints by the mirror's policy. */
static int evaluate_local(void *arg, struct state *state)
{
    const struct backlog_visitor *visitor = arg;
    struct mirror_backlog *backlog = visitor->backlog;
    struct run_state *run;
    TRY(state_find_run(&run, state, backlog->run));
    if (!run)
        return CKPT_OK;
    pthread_mutex_lock(&backlog->locked.lock);
    struct run_state as_mirrored = *run;
    if (!backlog->locked.follows)
        as_mirrored.policy = backlog->locked.policy;
    struct retention_result result;
    int rc = retention_evaluate(&result, state, &as_mirrored, NULL, clock_wall_ms());
    for (size_t i = 0; rc == CKPT_OK && i < result.decisions.count; i++) {
        const struct retention_decision *decision = &result.decisions.items[i];
        rc = visitor->visit(
            visitor->arg, decision,
            (decision->reasons & ~(unsigned)KEPT_FOR_MIRROR) &&
                !map_get(&backlog->locked.settled, &decision->summary->id, sizeof(struct uid)));
    }
    pthread_mutex_unlock(&backlog->locked.lock);
    VEC_FREE(&result.decisions);
    return rc;
}

static int release_unless_pending(void *record, const struct retention_decision *decision,
                                  bool pending)
{
    return decision->awaits_mirror && !pending ? record_add_id(record, decision->summary->id)
                                               : CKPT_OK;
}

struct hold_release {
    struct mirror_backlog *backlog;
    bool any;
};

static int compose_release(void *arg, struct state *state, struct record *record)
{
    struct hold_release *release = arg;
    TRY(evaluate_local(&(struct backlog_visitor){release->backlog, release_unless_pending, record},
                       state));
    release->any = record->id_count > 0 && state->broken_at == 0;
    record->kind = release->any ? RECORD_RELEASE : RECORD_NONE;
    record->run = release->backlog->run;
    return CKPT_OK;
}

/* The commits that were held back would have removed these, so retention is applied now. Failing
 * only leaves more on the local disk until the next round, and must not stop the copying. */
void mirror_backlog_release_holds(struct mirror_backlog *backlog)
{
    struct hold_release release = {backlog, false};
    ckpt_table *decisions = NULL;
    if (store_append(backlog->local, compose_release, &release, NULL) == CKPT_OK && release.any)
        ckpt_store_prune(&decisions, backlog->local, backlog->run, 0);
    ckpt_table_free(decisions);
}

static int note_if_pending(void *arg, const struct retention_decision *decision, bool pending)
{
    struct mirror_backlog *backlog = arg;
    backlog->newest = (struct newest){decision->summary->id, decision->summary->step};
    return pending ? map_mark(&backlog->pending, &decision->summary->id, sizeof(struct uid))
                   : CKPT_OK;
}

int mirror_backlog_refresh(struct mirror_backlog *backlog, const cancel_flag *cancel)
{
    TRY(mirror_backlog_look(backlog, cancel));
    mirror_backlog_release_holds(backlog);
    map_free(&backlog->pending);
    return log_look_from(&backlog->local->log, 0, evaluate_local,
                         &(struct backlog_visitor){backlog, note_if_pending, backlog}, cancel);
}

bool mirror_backlog_is_pending(const struct mirror_backlog *backlog, struct uid id)
{
    return map_get(&backlog->pending, &id, sizeof id) != NULL;
}

static int count_if_pending(void *arg, const struct retention_decision *decision, bool pending)
{
    ckpt_mirror_lag *lag = arg;
    if (!pending)
        return CKPT_OK;
    int64_t age_ms = clock_wall_ms() - decision->summary->created_ms;
    lag->checkpoints++;
    lag->logical_bytes += decision->summary->logical_bytes;
    lag->behind_ms = age_ms > lag->behind_ms ? age_ms : lag->behind_ms;
    return CKPT_OK;
}

int mirror_backlog_count_lag(ckpt_mirror_lag *lag, struct mirror_backlog *backlog)
{
    TRY(log_look_from(&backlog->local->log, 0, evaluate_local,
                      &(struct backlog_visitor){backlog, count_if_pending, lag}, NULL));
    lag->mirrored_step = mirror_backlog_seen(backlog).latest_step;
    return CKPT_OK;
}
