#include "engine/sync/mirror_backlog.h"

#include "engine/state/retention.h"

void mirror_backlog_init(struct mirror_backlog *stock, ckpt_store *local, ckpt_store *remote,
                         const char *run)
{
    *stock = (struct mirror_backlog){.local = local, .remote = remote, .run = run};
    pthread_mutex_init(&stock->locked.lock, NULL);
}

void mirror_backlog_free(struct mirror_backlog *stock)
{
    map_free(&stock->owed);
    map_free(&stock->locked.settled);
    run_free(&stock->locked.remote_run);
    pthread_mutex_destroy(&stock->locked.lock);
}

void mirror_backlog_set_policy(struct mirror_backlog *stock, bool follows, struct policy rules)
{
    pthread_mutex_lock(&stock->locked.lock);
    stock->locked.follows = follows;
    stock->locked.rules = rules;
    pthread_mutex_unlock(&stock->locked.lock);
}

/* ---- What the mirror has ---- */

static int copy_live(struct run_state *out, const struct run_state *run)
{
    run_free(out);
    TRY(policy_copy(&out->rules, run->rules.rules, run->rules.count, &out->memory));
    VEC_EACH (saved, &run->checkpoints) {
        struct checkpoint_state live = {0};
        if (saved->state != CKPT_STATE_LIVE)
            continue;
        TRY(summary_copy(&live.facts, &saved->facts, &out->memory));
        TRY(VEC_PUSH(&out->checkpoints, live));
    }
    return CKPT_OK;
}

/* Nothing is carried over from the last look, since the mirror may have been wiped since. */
static int look_at_remote(void *arg, struct state *now)
{
    struct mirror_backlog *stock = arg;
    struct run_state *run, absent = {0};
    TRY(state_find_run(&run, now, stock->run));
    run = run ? run : &absent;
    const struct checkpoint_state *latest = run_last(run, false);
    int rc = CKPT_OK;
    pthread_mutex_lock(&stock->locked.lock);
    stock->locked.seen = (struct mirrored_run){.generation = run->generation,
                                               .has_checkpoints = latest != NULL,
                                               .latest_step = latest ? latest->facts.step : -1};
    map_free(&stock->locked.settled);
    VEC_EACH (saved, &run->checkpoints)
        if (rc == CKPT_OK && saved->state != CKPT_STATE_DAMAGED)
            rc = map_mark(&stock->locked.settled, &saved->facts.id, sizeof(struct uid));
    if (rc == CKPT_OK)
        rc = copy_live(&stock->locked.remote_run, run);
    pthread_mutex_unlock(&stock->locked.lock);
    return rc;
}

int mirror_backlog_look(struct mirror_backlog *stock, const cancel_flag *cancel)
{
    return log_look_synced(&stock->remote->log, look_at_remote, stock, cancel);
}

struct mirrored_run mirror_backlog_seen(struct mirror_backlog *stock)
{
    pthread_mutex_lock(&stock->locked.lock);
    struct mirrored_run seen = stock->locked.seen;
    pthread_mutex_unlock(&stock->locked.lock);
    return seen;
}

bool mirror_backlog_would_rank(struct mirror_backlog *stock, const char *metric, double value,
                               int64_t step)
{
    bool would = true;
    pthread_mutex_lock(&stock->locked.lock);
    const ckpt_rule *rule = policy_best_rule(stock->locked.remote_run.rules, metric);
    if (rule &&
        retention_would_rank(&would, &stock->locked.remote_run, rule, value, step) != CKPT_OK)
        would = true;
    pthread_mutex_unlock(&stock->locked.lock);
    return would;
}

/* ---- What it is owed ---- */

struct backlog_visitor {
    struct mirror_backlog *stock;
    int (*visit)(void *arg, const struct retention_decision *each, bool owed);
    void *arg;
};

/* Judges the local checkpoints by the mirror's policy. */
static int evaluate_local(void *arg, struct state *now)
{
    const struct backlog_visitor *job = arg;
    struct mirror_backlog *stock = job->stock;
    struct run_state *run;
    TRY(state_find_run(&run, now, stock->run));
    if (!run)
        return CKPT_OK;
    pthread_mutex_lock(&stock->locked.lock);
    struct run_state as_mirrored = *run;
    if (!stock->locked.follows)
        as_mirrored.rules = stock->locked.rules;
    struct retention_result result;
    int rc = retention_evaluate(&result, now, &as_mirrored, NULL, clock_wall_ms());
    for (size_t i = 0; rc == CKPT_OK && i < result.verdicts.count; i++) {
        const struct retention_decision *each = &result.verdicts.items[i];
        rc = job->visit(job->arg, each,
                        (each->reasons & ~(unsigned)KEPT_FOR_MIRROR) &&
                            !map_get(&stock->locked.settled, &each->facts->id, sizeof(struct uid)));
    }
    pthread_mutex_unlock(&stock->locked.lock);
    VEC_FREE(&result.verdicts);
    return rc;
}

static int release_unless_pending(void *change, const struct retention_decision *each, bool owed)
{
    return each->awaits_mirror && !owed ? record_add_id(change, each->facts->id) : CKPT_OK;
}

struct hold_release {
    struct mirror_backlog *stock;
    bool any;
};

static int compose_release(void *arg, struct state *now, struct record *change)
{
    struct hold_release *job = arg;
    TRY(evaluate_local(&(struct backlog_visitor){job->stock, release_unless_pending, change}, now));
    job->any = change->id_count > 0 && now->broken_at == 0;
    change->kind = job->any ? RECORD_RELEASE : RECORD_NONE;
    change->run = job->stock->run;
    return CKPT_OK;
}

/* The commits that were held back would have removed these, so retention is applied now. Failing
 * only leaves more on the local disk until the next round, and must not stop the copying. */
void mirror_backlog_release_holds(struct mirror_backlog *stock)
{
    struct hold_release job = {stock, false};
    ckpt_table *verdicts = NULL;
    if (store_append(stock->local, compose_release, &job, NULL) == CKPT_OK && job.any)
        ckpt_store_prune(&verdicts, stock->local, stock->run, 0);
    ckpt_table_free(verdicts);
}

static int note_if_pending(void *arg, const struct retention_decision *each, bool owed)
{
    struct mirror_backlog *stock = arg;
    stock->newest = (struct newest){each->facts->id, each->facts->step};
    return owed ? map_mark(&stock->owed, &each->facts->id, sizeof(struct uid)) : CKPT_OK;
}

int mirror_backlog_refresh(struct mirror_backlog *stock, const cancel_flag *cancel)
{
    TRY(mirror_backlog_look(stock, cancel));
    mirror_backlog_release_holds(stock);
    map_free(&stock->owed);
    return log_look_from(&stock->local->log, 0, evaluate_local,
                         &(struct backlog_visitor){stock, note_if_pending, stock}, cancel);
}

bool mirror_backlog_is_pending(const struct mirror_backlog *stock, struct uid id)
{
    return map_get(&stock->owed, &id, sizeof id) != NULL;
}

static int count_if_pending(void *arg, const struct retention_decision *each, bool owed)
{
    ckpt_mirror_lag *lag = arg;
    if (!owed)
        return CKPT_OK;
    int64_t age_ms = clock_wall_ms() - each->facts->created_ms;
    lag->checkpoints++;
    lag->logical_bytes += each->facts->logical_bytes;
    lag->behind_ms = age_ms > lag->behind_ms ? age_ms : lag->behind_ms;
    return CKPT_OK;
}

int mirror_backlog_count_lag(ckpt_mirror_lag *lag, struct mirror_backlog *stock)
{
    TRY(log_look_from(&stock->local->log, 0, evaluate_local,
                      &(struct backlog_visitor){stock, count_if_pending, lag}, NULL));
    lag->mirrored_step = mirror_backlog_seen(stock).latest_step;
    return CKPT_OK;
}
