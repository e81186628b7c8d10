#include "engine/ops/mirror.h"

#include "engine/model/retention.h"
#include "engine/ops/run.h"
#include "engine/ops/sync.h"

#include <stdio.h>

enum {
    FIRST_RETRY_MS = 250,
    LONGEST_RETRY_MS = 30 * 1000,
    CANCEL_CHECK_MS = 50
};

struct mirror {
    ckpt_store *local, *remote;
    const char *run;
    pthread_t thread;
    bool started;

    /* The thread's own. */
    syncer job;
    meter progress;
    enum {
        POLICY_STAYS,   /* as it is stored in the mirror */
        POLICY_FOLLOWS, /* the run's */
        POLICY_GIVEN    /* and not yet stored */
    } policy_source;
    arena policy_memory;
    policy stored_rules; /* what the mirror was last seen to have */
    policy job_rules;
    bool released;

    pthread_mutex_t lock; /* guards the rest; the local log's lock comes first */
    pthread_cond_t changed;
    policy rules; /* what the mirror is to have */
    map settled;  /* ids that need copying no more */
    mirrored_run seen;
    run_state remote_run;            /* its policy and whole checkpoints */
    uint64_t asked, answered, tried; /* rounds: requested, succeeded, and ended either way */
    failure last_failure;
    bool given_up; /* a wait has run out since the last success, so the next gets one attempt */
};

/* ---- Deciding what is still to be copied ---- */

typedef int (*standing_fn)(void *arg, const verdict *each, bool pending);

/* Judges the local checkpoints by the mirror's policy. */
static int each_standing(mirror *copy, state *now, standing_fn visit, void *arg)
{
    run_state *run;
    TRY(state_find_run(&run, now, copy->run));
    if (!run)
        return CKPT_OK;
    pthread_mutex_lock(&copy->lock);
    run_state as_mirrored = *run;
    if (copy->policy_source != POLICY_FOLLOWS)
        as_mirrored.rules = copy->rules;
    judgement result;
    int rc = retention_judge(&result, now, &as_mirrored, NULL, clock_wall_ms());
    for (size_t i = 0; rc == CKPT_OK && i < result.verdicts.count; i++) {
        const verdict *each = &result.verdicts.items[i];
        rc = visit(arg, each,
                   (each->reasons & ~(unsigned)KEPT_FOR_MIRROR) &&
                       !map_get(&copy->settled, &each->facts->id, sizeof(uid)));
    }
    pthread_mutex_unlock(&copy->lock);
    VEC_FREE(&result.verdicts);
    return rc;
}

static int release_unless_pending(void *arg, const verdict *each, bool pending)
{
    return each->awaits_mirror && !pending ? record_add_id(arg, each->facts->id) : CKPT_OK;
}

static int compose_release(void *arg, state *now, record *change)
{
    mirror *copy = arg;
    TRY(each_standing(copy, now, release_unless_pending, change));
    copy->released = change->id_count > 0 && now->broken_at == 0;
    change->kind = copy->released ? RECORD_RELEASE : RECORD_NONE;
    change->run = copy->run;
    return CKPT_OK;
}

/* The commits that were held back would have removed these, so retention is applied now. Failing
 * only leaves more on the local disk until the next round, and must not keep the copying from going
 * on. */
static void release_holds(mirror *copy)
{
    ckpt_table *verdicts = NULL;
    if (store_append(copy->local, compose_release, copy, NULL) == CKPT_OK && copy->released)
        ckpt_store_prune(&verdicts, copy->local, copy->run, 0);
    ckpt_table_free(verdicts);
}

typedef struct question {
    mirror *copy;
    uid id;
    bool pending;
} question;

static int note_if_asked(void *arg, const verdict *each, bool pending)
{
    question *asked = arg;
    asked->pending |= pending && uid_equal(each->facts->id, asked->id);
    return CKPT_OK;
}

static int look_for_answer(void *arg, state *now)
{
    return each_standing(((question *)arg)->copy, now, note_if_asked, arg);
}

static int wants_copied(bool *wanted, void *arg, const listed *one)
{
    mirror *copy = arg;
    question asked = {copy, one->said.facts.id, false};
    TRY(log_look_from(&copy->local->log, 0, look_for_answer, &asked, NULL));
    *wanted = asked.pending;
    return CKPT_OK;
}

static int mark_settled(void *arg, const listed *one)
{
    mirror *copy = arg;
    const uid *id = &one->said.facts.id;
    pthread_mutex_lock(&copy->lock);
    bool is_news = !map_get(&copy->settled, id, sizeof *id);
    int rc = map_mark(&copy->settled, id, sizeof *id);
    pthread_mutex_unlock(&copy->lock);
    if (is_news)
        release_holds(copy);
    return rc;
}

/* ---- Rounds ---- */

static int copy_live(run_state *out, const run_state *run)
{
    run_free(out);
    TRY(policy_copy(&out->rules, run->rules.rules, run->rules.count, &out->memory));
    VEC_EACH (saved, &run->checkpoints) {
        checkpoint_state live = {0};
        if (saved->state != CKPT_STATE_LIVE)
            continue;
        TRY(summary_copy(&live.facts, &saved->facts, &out->memory));
        TRY(VEC_PUSH(&out->checkpoints, live));
    }
    return CKPT_OK;
}

static int look_at_remote(void *arg, state *now)
{
    mirror *copy = arg;
    run_state *run;
    TRY(state_find_run(&run, now, copy->run));
    if (!run)
        return CKPT_OK;
    const checkpoint_state *latest = run_last(run, false);
    int rc = CKPT_OK;
    pthread_mutex_lock(&copy->lock);
    copy->seen = (mirrored_run){run->generation, latest != NULL, latest ? latest->facts.step : -1};
    VEC_EACH (saved, &run->checkpoints)
        if (rc == CKPT_OK)
            rc = map_mark(&copy->settled, &saved->facts.id, sizeof(uid));
    if (rc == CKPT_OK)
        rc = copy_live(&copy->remote_run, run);
    pthread_mutex_unlock(&copy->lock);
    return rc;
}

static int adopt_rules(mirror *copy, policy stored, bool stays)
{
    if (!policy_equal(stored, copy->stored_rules))
        TRY(policy_copy(&copy->stored_rules, stored.rules, stored.count, &copy->policy_memory));
    pthread_mutex_lock(&copy->lock);
    if (stays) {
        copy->policy_source = POLICY_STAYS;
        copy->rules = copy->stored_rules;
    }
    pthread_mutex_unlock(&copy->lock);
    return CKPT_OK;
}

/* A policy that someone has set in the mirror meanwhile is its own, and is left alone. */
static int update_policy(mirror *copy, arena *memory)
{
    const cancel_flag *cancel = &copy->progress.cancel;
    policy there, wanted = copy->rules;
    TRY(sync_read_policy(&there, copy->remote, copy->run, memory, cancel));
    if (copy->policy_source == POLICY_FOLLOWS)
        TRY(sync_read_policy(&wanted, copy->local, copy->run, memory, cancel));
    bool follows = copy->policy_source == POLICY_FOLLOWS;
    bool changed_there = !policy_equal(there, copy->stored_rules) && !policy_equal(there, wanted);
    if (copy->policy_source == POLICY_STAYS || (follows && changed_there))
        return adopt_rules(copy, there, true);
    /* Until its first commit, a run on an empty disk has no policy to follow. */
    if (follows && wanted.count == 0)
        wanted = copy->job_rules;
    if (!policy_equal(there, wanted))
        TRY(ckpt_store_set_policy(copy->remote, copy->run, wanted.rules, wanted.count));
    return adopt_rules(copy, wanted, !follows);
}

static int run_round(mirror *copy)
{
    release_holds(copy);
    arena memory = {0};
    int rc = update_policy(copy, &memory);
    arena_free(&memory);
    copy->job.damaged = 0;
    copy->job.first_damage.status = CKPT_OK;
    if (rc == CKPT_OK)
        rc = sync_run(&copy->job, copy->run);
    if (rc == CKPT_OK)
        rc = log_look_from(&copy->remote->log, 0, look_at_remote, copy, &copy->progress.cancel);
    workspace_free(&copy->job.tool.space);
    return rc == CKPT_OK ? failure_raise(&copy->job.first_damage) : rc;
}

/* Trying again cannot bring back a damaged checkpoint, so that round is over, though it failed. */
static bool ends_round(int status)
{
    return status == CKPT_OK || status == CKPT_ECORRUPT;
}

static void *run_mirror(void *arg)
{
    mirror *copy = arg;
    int64_t delay_ms = FIRST_RETRY_MS, retry_at = 0;
    pthread_mutex_lock(&copy->lock);
    while (!copy->progress.cancel) {
        if (copy->answered == copy->asked) {
            pthread_cond_wait(&copy->changed, &copy->lock);
            continue;
        }
        if (copy->tried == copy->asked && cond_wait_until(&copy->changed, &copy->lock, retry_at))
            continue;
        uint64_t round = copy->asked;
        pthread_mutex_unlock(&copy->lock);
        failure result = {0};
        if (failure_keep(&result, run_round(copy)) != CKPT_OK && !copy->progress.cancel)
            store_warn(copy->local, "the mirror is behind: %s", result.message);
        delay_ms = ends_round(result.status)
                       ? FIRST_RETRY_MS
                       : (int64_t)min_u64(2 * (uint64_t)delay_ms, LONGEST_RETRY_MS);
        retry_at = clock_steady_ms() + delay_ms;
        pthread_mutex_lock(&copy->lock);
        copy->last_failure = result;
        copy->given_up &= result.status != CKPT_OK;
        copy->tried = round;
        copy->answered = ends_round(result.status) ? round : copy->answered;
        pthread_cond_broadcast(&copy->changed);
    }
    pthread_mutex_unlock(&copy->lock);
    return NULL;
}

/* The mirror follows the run's policy unless it has been given another. */
static int choose_policy(mirror *copy, const policy *rules, policy job_rules)
{
    policy here;
    TRY(sync_read_policy(&copy->stored_rules, copy->remote, copy->run, &copy->policy_memory, NULL));
    TRY(sync_read_policy(&here, copy->local, copy->run, &copy->policy_memory, NULL));
    policy there = copy->stored_rules;
    bool follows = there.count == 0 || policy_equal(there, here) || policy_equal(there, job_rules);
    copy->policy_source = rules ? POLICY_GIVEN : follows ? POLICY_FOLLOWS : POLICY_STAYS;
    copy->job_rules = job_rules;
    policy own = rules ? *rules : there;
    return policy_copy(&copy->rules, own.rules, own.count, &copy->policy_memory);
}

static int begin_mirroring(mirror *copy, const policy *rules, policy job_rules)
{
    TRY(store_prepare_write(copy->remote, NULL));
    TRY(choose_policy(copy, rules, job_rules));
    TRY(log_look_from(&copy->remote->log, 0, look_at_remote, copy, NULL));
    TRY(thread_start(&copy->thread, run_mirror, copy));
    copy->started = true;
    return CKPT_OK;
}

int mirror_start(mirror **out, ckpt_store *local, ckpt_store *remote, const char *run,
                 const policy *rules, policy job_rules)
{
    mirror *copy = *out = mem_alloc(1, sizeof *copy);
    if (!copy)
        return CKPT_ENOMEM;
    copy->local = local;
    copy->remote = remote;
    copy->run = run;
    copy->asked = 1;
    copy->seen.latest_step = -1;
    copy->job = (syncer){.progress = &copy->progress,
                         .newest_first = true,
                         .wants = wants_copied,
                         .settled = mark_settled,
                         .arg = copy};
    copier_init(&copy->job.tool, local, remote, NULL);
    pthread_mutex_init(&copy->lock, NULL);
    cond_init(&copy->changed);
    int rc = begin_mirroring(copy, rules, job_rules);
    return rc == CKPT_OK ? rc : fail_within(rc, "the mirror");
}

static uint64_t ask_for_round(mirror *copy)
{
    pthread_cond_broadcast(&copy->changed);
    return ++copy->asked;
}

void mirror_wake(mirror *copy)
{
    if (!copy)
        return;
    pthread_mutex_lock(&copy->lock);
    ask_for_round(copy);
    pthread_mutex_unlock(&copy->lock);
}

void mirror_look(mirror *copy)
{
    if (copy)
        log_look_from(&copy->remote->log, 0, look_at_remote, copy, NULL);
}

mirrored_run mirror_last_seen(mirror *copy)
{
    if (!copy)
        return (mirrored_run){0};
    pthread_mutex_lock(&copy->lock);
    mirrored_run seen = copy->seen;
    pthread_mutex_unlock(&copy->lock);
    return seen;
}

bool mirror_would_rank(mirror *copy, const char *metric, double value, int64_t step)
{
    bool would = true;
    pthread_mutex_lock(&copy->lock);
    const ckpt_rule *rule = policy_best_rule(copy->remote_run.rules, metric);
    if (rule && retention_would_rank(&would, &copy->remote_run, rule, value, step) != CKPT_OK)
        would = true;
    pthread_mutex_unlock(&copy->lock);
    return would;
}

static bool may_pass(int status)
{
    return status == CKPT_EIO || status == CKPT_ETIMEDOUT || status == CKPT_EUNKNOWN ||
           status == CKPT_ECONFLICT;
}

int mirror_await(mirror *copy, const cancel_flag *cancel)
{
    if (!copy)
        return CKPT_OK;
    int64_t deadline = clock_steady_ms() + copy->local->options.timeout_ms;
    int rc = CKPT_OK;
    pthread_mutex_lock(&copy->lock);
    uint64_t round = ask_for_round(copy);
    while (copy->answered < round && rc == CKPT_OK) {
        if (copy->tried >= round && (!may_pass(copy->last_failure.status) || copy->given_up ||
                                     clock_steady_ms() >= deadline)) {
            copy->given_up = true;
            break;
        }
        cond_wait_until(&copy->changed, &copy->lock, clock_steady_ms() + CANCEL_CHECK_MS);
        rc = cancel_check(copy->progress.cancel && copy->answered < round ? &copy->progress.cancel
                                                                          : cancel);
    }
    if (rc == CKPT_OK && (rc = failure_raise(&copy->last_failure)) != CKPT_OK)
        error_prefix("the mirror is behind");
    pthread_mutex_unlock(&copy->lock);
    return rc;
}

void mirror_stop(mirror *copy)
{
    if (!copy || !copy->started)
        return;
    pthread_mutex_lock(&copy->lock);
    copy->progress.cancel = true;
    pthread_cond_broadcast(&copy->changed);
    pthread_mutex_unlock(&copy->lock);
    pthread_join(copy->thread, NULL);
    copy->started = false;
}

void mirror_free(mirror *copy)
{
    if (!copy)
        return;
    mirror_stop(copy);
    copier_free(&copy->job.tool);
    map_free(&copy->settled);
    run_free(&copy->remote_run);
    arena_free(&copy->policy_memory);
    pthread_cond_destroy(&copy->changed);
    pthread_mutex_destroy(&copy->lock);
    mem_free(copy);
}

/* ---- The public calls ---- */

static int check_mirrored(const ckpt_run *run)
{
    TRY(run_check(run));
    return run->remote ? CKPT_OK : fail(CKPT_EINVAL, "the run \"%s\" has no mirror", run->name);
}

typedef struct awaiting {
    ckpt_run *run;
    ckpt_op *save; /* that was in flight, or NULL */
} awaiting;

static int await_mirror(ckpt_op *op, void *arg)
{
    const awaiting *job = arg;
    const cancel_flag *cancel = &op_meter(op)->cancel;
    while (job->save && !op_join(job->save, CANCEL_CHECK_MS))
        TRY(cancel_check(cancel));
    TRY(job->save ? op_take_unseen(job->save) : CKPT_OK);
    return mirror_await(job->run->copy, cancel);
}

static void release_awaiting(void *arg)
{
    awaiting *job = arg;
    op_release(job->save);
    run_release(job->run);
    mem_free(job);
}

int ckpt_run_await_mirror(ckpt_op **op, ckpt_run *run)
{
    REQUIRE(op);
    *op = NULL;
    TRY(check_mirrored(run));
    awaiting *job = mem_alloc(1, sizeof *job);
    if (!job)
        return CKPT_ENOMEM;
    *job = (awaiting){run_retain(run), run->in_flight ? op_retain(run->in_flight) : NULL};
    return op_start(op, await_mirror, release_awaiting, job);
}

typedef struct lagging {
    mirror *copy;
    ckpt_mirror_lag lag;
} lagging;

static int count_if_pending(void *arg, const verdict *each, bool pending)
{
    ckpt_mirror_lag *lag = arg;
    int64_t age_ms = clock_wall_ms() - each->facts->created_ms;
    if (!pending)
        return CKPT_OK;
    lag->checkpoints++;
    lag->logical_bytes += each->facts->logical_bytes;
    lag->behind_ms = age_ms > lag->behind_ms ? age_ms : lag->behind_ms;
    return CKPT_OK;
}

static int look_at_lag(void *arg, state *now)
{
    lagging *job = arg;
    return each_standing(job->copy, now, count_if_pending, &job->lag);
}

int ckpt_run_mirror_lag(ckpt_mirror_lag *lag, ckpt_run *run)
{
    REQUIRE(lag);
    TRY(check_mirrored(run));
    lagging job = {.copy = run->copy};
    if (!job.copy)
        return fail(CKPT_EINVAL, "only rank 0 of a run that can write knows the mirror's lag");
    TRY(log_look_from(&run->store->log, 0, look_at_lag, &job, NULL));
    pthread_mutex_lock(&job.copy->lock);
    job.lag.mirrored_step = job.copy->seen.latest_step;
    job.lag.status = job.copy->last_failure.status;
    snprintf(job.lag.message, sizeof job.lag.message, "%s", job.copy->last_failure.message);
    pthread_mutex_unlock(&job.copy->lock);
    return options_fill(lag, &job.lag, sizeof job.lag, "ckpt_mirror_lag");
}
