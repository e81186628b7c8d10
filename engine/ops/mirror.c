#include "engine/ops/mirror.h"

#include "engine/model/retention.h"
#include "engine/ops/blind.h"
#include "engine/ops/mirror_policy.h"
#include "engine/ops/run.h"
#include "engine/ops/sync.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    FIRST_RETRY_MS = 250,
    LONGEST_RETRY_MS = 30 * 1000,
    CANCEL_CHECK_MS = 50
};

struct mirror {
    ckpt_store *local, *remote;
    char *run;
    pthread_t thread;

    /* The thread's own. */
    syncer job;
    meter progress;
    mirror_policy keeping;
    bool released;
    map pending; /* ids that the mirror is to keep and lacks, when stock was last taken */
    struct newest {
        uid id;
        int64_t step;
    } newest; /* the last local checkpoint at that time */

    pthread_mutex_t lock; /* guards the rest; either log's lock comes first */
    pthread_cond_t changed;
    bool started, running, orphaned;
    bool follows; /* the run's policy, or else has `rules` */
    policy rules;
    map settled; /* ids that its log shows as whole, or as removed there */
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
    if (!copy->follows)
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

static int note_standing(void *arg, const verdict *each, bool pending)
{
    mirror *copy = arg;
    copy->newest = (struct newest){each->facts->id, each->facts->step};
    return pending ? map_mark(&copy->pending, &each->facts->id, sizeof(uid)) : CKPT_OK;
}

static int look_at_local(void *arg, state *now)
{
    mirror *copy = arg;
    map_free(&copy->pending);
    return each_standing(copy, now, note_standing, copy);
}

static bool is_pending(const mirror *copy, uid id)
{
    return map_get(&copy->pending, &id, sizeof id) != NULL;
}

/* One that is known to be damaged would be sent in vain at every round. */
static bool wants_copied(void *arg, const listed *one)
{
    return is_pending(arg, one->said.facts.id) && one->info.state != CKPT_STATE_DAMAGED;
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

/* Nothing is carried over from the last look, since the mirror may have been wiped since. */
static int look_at_remote(void *arg, state *now)
{
    mirror *copy = arg;
    run_state *run, absent = {0};
    TRY(state_find_run(&run, now, copy->run));
    run = run ? run : &absent;
    const checkpoint_state *latest = run_last(run, false);
    int rc = CKPT_OK;
    pthread_mutex_lock(&copy->lock);
    copy->seen = (mirrored_run){run->generation, latest != NULL, latest ? latest->facts.step : -1};
    map_free(&copy->settled);
    VEC_EACH (saved, &run->checkpoints)
        if (rc == CKPT_OK && saved->state != CKPT_STATE_DAMAGED)
            rc = map_mark(&copy->settled, &saved->facts.id, sizeof(uid));
    if (rc == CKPT_OK)
        rc = copy_live(&copy->remote_run, run);
    pthread_mutex_unlock(&copy->lock);
    return rc;
}

/* Only the mirror's log says what has arrived, never the status of a copy. */
static int take_stock(mirror *copy)
{
    TRY(log_look_from(&copy->remote->log, 0, look_at_remote, copy, &copy->progress.cancel));
    release_holds(copy);
    return log_look_from(&copy->local->log, 0, look_at_local, copy, &copy->progress.cancel);
}

static void publish_policy(mirror *copy)
{
    pthread_mutex_lock(&copy->lock);
    copy->follows = copy->keeping.source == POLICY_FOLLOWS;
    copy->rules = copy->keeping.rules;
    pthread_mutex_unlock(&copy->lock);
}

static int update_policy(mirror *copy)
{
    TRY(mirror_policy_update(&copy->keeping, &copy->progress.cancel));
    publish_policy(copy);
    return CKPT_OK;
}

/* What was saved meanwhile goes ahead of the round's backlog, one for one, so the round ends. */
static int after_copy(void *arg)
{
    mirror *copy = arg;
    uid before = copy->newest.id;
    TRY(take_stock(copy));
    uid newest = copy->newest.id;
    if (copy->job.only || uid_equal(newest, before) || !is_pending(copy, newest))
        return CKPT_OK;
    TRY(update_policy(copy)); /* a job's first commit brings its policy */
    copy->job.only = &newest;
    int rc = sync_run(&copy->job, copy->run);
    copy->job.only = NULL;
    return rc;
}

static int run_round(mirror *copy)
{
    release_holds(copy); /* even if the mirror is down */
    TRY(update_policy(copy));
    TRY(take_stock(copy));
    struct newest owed = copy->newest;
    copy->job.damaged = 0;
    copy->job.first_damage.status = CKPT_OK;
    int rc = sync_run(&copy->job, copy->run);
    workspace_free(&copy->job.tool.space);
    TRY(rc);
    TRY(failure_raise(&copy->job.first_damage));
    if (!is_pending(copy, owed.id))
        return CKPT_OK;
    return fail(CKPT_ECORRUPT,
                "%s@%" PRId64 " is damaged, here or in the mirror: see `chunkpoint repair`",
                copy->run, owed.step);
}

static void destroy(mirror *copy)
{
    copier_free(&copy->job.tool);
    map_free(&copy->pending);
    map_free(&copy->settled);
    run_free(&copy->remote_run);
    arena_free(&copy->keeping.memory);
    mem_free(copy->run);
    ckpt_store_close(copy->local);
    ckpt_store_close(copy->remote);
    pthread_cond_destroy(&copy->changed);
    pthread_mutex_destroy(&copy->lock);
    mem_free(copy);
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
    copy->running = false;
    bool orphaned = copy->orphaned;
    pthread_cond_broadcast(&copy->changed);
    pthread_mutex_unlock(&copy->lock);
    if (orphaned)
        destroy(copy);
    return NULL;
}

static int begin_mirroring(mirror *copy, const char *run, const policy *rules, policy job_rules)
{
    copy->run = mem_strdup(run);
    TRY(copy->run ? store_prepare_write(copy->remote, NULL) : CKPT_ENOMEM);
    copy->keeping = (mirror_policy){.local = copy->local, .remote = copy->remote, .run = copy->run};
    TRY(mirror_policy_choose(&copy->keeping, rules, job_rules));
    publish_policy(copy);
    TRY(log_look_from(&copy->remote->log, 0, look_at_remote, copy, NULL));
    pthread_mutex_lock(&copy->lock);
    int rc = thread_start(&copy->thread, run_mirror, copy);
    copy->started = copy->running = rc == CKPT_OK;
    pthread_mutex_unlock(&copy->lock);
    return rc;
}

int mirror_start(mirror **out, ckpt_store *local, ckpt_store *remote, const char *run,
                 const policy *rules, policy job_rules)
{
    mirror *copy = *out = mem_alloc(1, sizeof *copy);
    if (!copy)
        return CKPT_ENOMEM;
    copy->local = store_retain(local);
    copy->remote = store_retain(remote);
    copy->asked = 1;
    copy->job = (syncer){.progress = &copy->progress,
                         .newest_first = true,
                         .wants = wants_copied,
                         .tried = after_copy,
                         .arg = copy};
    copier_init(&copy->job.tool, local, remote, NULL);
    pthread_mutex_init(&copy->lock, NULL);
    cond_init(&copy->changed);
    int rc = begin_mirroring(copy, run, rules, job_rules);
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

static int check_not_stuck(const mirror *copy)
{
    TRY(storage_check_stuck(copy->remote->io));
    return storage_check_stuck(copy->local->io);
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
        if (copy->answered >= round)
            break;
        rc = cancel_check(copy->progress.cancel ? &copy->progress.cancel : cancel);
        if (rc == CKPT_OK)
            rc = check_not_stuck(copy);
    }
    if (rc == CKPT_OK)
        rc = failure_raise(&copy->last_failure);
    if (rc != CKPT_OK)
        error_prefix("the mirror is behind");
    pthread_mutex_unlock(&copy->lock);
    return rc;
}

void mirror_stop(mirror *copy)
{
    if (!copy)
        return;
    pthread_mutex_lock(&copy->lock);
    copy->progress.cancel = true;
    pthread_cond_broadcast(&copy->changed);
    while (copy->running && check_not_stuck(copy) == CKPT_OK)
        cond_wait_until(&copy->changed, &copy->lock, clock_steady_ms() + CANCEL_CHECK_MS);
    pthread_mutex_unlock(&copy->lock);
}

void mirror_free(mirror *copy)
{
    if (!copy)
        return;
    mirror_stop(copy);
    pthread_t thread = copy->thread;
    pthread_mutex_lock(&copy->lock);
    bool orphaned = copy->orphaned = copy->running;
    pthread_mutex_unlock(&copy->lock);
    if (orphaned) {
        pthread_detach(thread);
        return;
    }
    if (copy->started)
        pthread_join(thread, NULL);
    destroy(copy);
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
    blind_tell_outcome(run, CKPT_FOREVER);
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
