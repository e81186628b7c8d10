#include "engine/sync/mirror.h"

#include "engine/sync/mirror_audit.h"
#include "engine/sync/mirror_backlog.h"
#include "engine/sync/mirror_generation.h"
#include "engine/sync/mirror_policy.h"
#include "engine/sync/run_identity.h"
#include "engine/sync/sync.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    FIRST_RETRY_MS = 250,
    LONGEST_RETRY_MS = 30 * 1000
};

struct mirror {
    ckpt_store *local, *remote;
    char *run;
    pthread_t thread;
    mirror_stock stock;
    mirror_generation claim;

    /* The thread's own. */
    syncer job;
    meter progress;
    mirror_policy keeping;
    bool audited; /* it has looked for the files of every copy */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    bool started, running, orphaned;
    uint64_t asked, answered, tried; /* rounds: requested, succeeded, and ended either way */
    failure last_failure;
    bool given_up; /* a wait has run out since the last success, so the next gets one attempt */
};

/* ---- A round ---- */

/* One that is known to be damaged would be sent in vain at every round. Those of a generation that
 * was yielded would rank among the winner's, and the mirror's policy could remove the winner's. */
static bool wants_copied(void *arg, const listed *one)
{
    const mirror *copy = arg;
    return mirror_stock_is_owed(&copy->stock, one->said.facts.id) &&
           one->info.state != CKPT_STATE_DAMAGED &&
           !mirror_generation_is_yielded(&copy->claim, one->info.generation);
}

/* The claim comes second, so that it covers the generation of everything that is owed. */
static int take_stock(mirror *copy)
{
    TRY(mirror_stock_take(&copy->stock, &copy->progress.cancel));
    return mirror_generation_claim(&copy->claim, &copy->progress.cancel);
}

static void publish_policy(mirror *copy)
{
    mirror_stock_set_policy(&copy->stock, copy->keeping.source == POLICY_FOLLOWS,
                            copy->keeping.rules);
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
    uid before = copy->stock.newest.id;
    TRY(take_stock(copy));
    uid newest = copy->stock.newest.id;
    if (copy->job.only || uid_equal(newest, before) || !mirror_stock_is_owed(&copy->stock, newest))
        return CKPT_OK;
    TRY(update_policy(copy)); /* a job's first commit brings its policy */
    copy->job.only = &newest;
    int rc = sync_run(&copy->job, copy->run);
    copy->job.only = NULL;
    return rc;
}

static int run_round(mirror *copy)
{
    mirror_stock_release_holds(&copy->stock); /* even if the mirror is down */
    TRY(update_policy(copy));
    TRY(mirror_audit(copy->local, copy->remote, copy->run, !copy->audited, &copy->progress.cancel));
    copy->audited = true;
    TRY(take_stock(copy));
    struct newest owed = copy->stock.newest;
    /* It may have been committed since the first look, and brought a policy that keeps more. */
    if (mirror_stock_is_owed(&copy->stock, owed.id))
        TRY(update_policy(copy));
    copy->job.damaged = 0;
    copy->job.first_damage.status = CKPT_OK;
    int rc = sync_run(&copy->job, copy->run);
    workspace_free(&copy->job.tool.space);
    TRY(rc);
    TRY(failure_raise(&copy->job.first_damage));
    if (!mirror_stock_is_owed(&copy->stock, owed.id))
        return CKPT_OK;
    if (copy->claim.yielded)
        return fail(CKPT_ECONFLICT,
                    "another job took over run \"%s\" there, so this job's checkpoints stay local",
                    copy->run);
    return fail(CKPT_ECORRUPT,
                "%s@%" PRId64 " is damaged, here or in the mirror: see `chunkpoint repair`",
                copy->run, owed.step);
}

/* ---- The thread ---- */

static void destroy(mirror *copy)
{
    copier_free(&copy->job.tool);
    mirror_stock_free(&copy->stock);
    arena_free(&copy->keeping.memory);
    mem_free(copy->run);
    ckpt_store_close(copy->local);
    ckpt_store_close(copy->remote);
    pthread_cond_destroy(&copy->changed);
    pthread_mutex_destroy(&copy->lock);
    mem_free(copy);
}

/* Trying again cannot bring back a damaged checkpoint or a yielded generation, so such a round is
 * over, though it failed. */
static bool ends_round(const mirror *copy, int status)
{
    return status == CKPT_OK || status == CKPT_ECORRUPT ||
           (status == CKPT_ECONFLICT && copy->claim.yielded);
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
        bool ended = ends_round(copy, result.status);
        if (!ended)
            copy->claim.late = copy->claim.wanted;
        delay_ms =
            ended ? FIRST_RETRY_MS : (int64_t)min_u64(2 * (uint64_t)delay_ms, LONGEST_RETRY_MS);
        retry_at = clock_steady_ms() + delay_ms;
        pthread_mutex_lock(&copy->lock);
        copy->last_failure = result;
        copy->given_up &= result.status != CKPT_OK;
        copy->tried = round;
        copy->answered = ended ? round : copy->answered;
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

static int begin_mirroring(mirror *copy, const policy *rules, policy job_rules)
{
    TRY(copy->run ? store_prepare_write(copy->remote, NULL) : CKPT_ENOMEM);
    copy->keeping = (mirror_policy){.local = copy->local, .remote = copy->remote, .run = copy->run};
    TRY(mirror_policy_choose(&copy->keeping, rules, job_rules));
    TRY(kinship_check(copy->local, copy->run, copy->remote, copy->run, true, NULL));
    publish_policy(copy);
    TRY(mirror_stock_look(&copy->stock, NULL));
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
    copy->run = mem_strdup(run);
    mirror_stock_init(&copy->stock, local, remote, copy->run);
    copy->claim = (mirror_generation){.local = local, .remote = remote, .run = copy->run};
    copy->asked = 1;
    copy->job = (syncer){.progress = &copy->progress,
                         .is_mirror = true,
                         .wants = wants_copied,
                         .tried = after_copy,
                         .arg = copy};
    copier_init(&copy->job.tool, local, remote, NULL);
    copy->job.tool.samples = true;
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

void mirror_claim(mirror *copy, uint64_t generation)
{
    if (copy && mirror_generation_want(&copy->claim, generation))
        mirror_wake(copy);
}

void mirror_look(mirror *copy)
{
    if (copy)
        mirror_stock_look(&copy->stock, NULL);
}

mirrored_run mirror_last_seen(mirror *copy)
{
    if (!copy)
        return (mirrored_run){0};
    mirrored_run seen = mirror_stock_seen(&copy->stock);
    seen.outbid = copy->claim.outbid;
    seen.yielded = copy->claim.yielded;
    if (seen.outbid)
        seen.generation = max_u64(seen.generation, seen.outbid + 1);
    return seen;
}

bool mirror_would_rank(mirror *copy, const char *metric, double value, int64_t step)
{
    return mirror_stock_would_rank(&copy->stock, metric, value, step);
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

int mirror_lag(ckpt_mirror_lag *lag, mirror *copy)
{
    TRY(mirror_stock_count_lag(lag, &copy->stock));
    pthread_mutex_lock(&copy->lock);
    lag->status = copy->last_failure.status;
    snprintf(lag->message, sizeof lag->message, "%s", copy->last_failure.message);
    pthread_mutex_unlock(&copy->lock);
    return CKPT_OK;
}
