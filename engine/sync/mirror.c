/* The mirror's thread, which copies in rounds, and the calls that ask for a round or wait for one.
 *
 * No lock of the mirror's is held across a round, so a save never waits for the other store. A
 * round finds its work in the two logs, so one that fails or is cut short loses nothing. */
#include "engine/sync/mirror.h"

#include "engine/sync/mirror_audit.h"
#include "engine/sync/mirror_backlog.h"
#include "engine/sync/mirror_generation.h"
#include "engine/sync/mirror_policy.h"
#include "engine/sync/run_identity.h"
#include "engine/sync/sync.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

enum {
    FIRST_RETRY_MS = 250,
    LONGEST_RETRY_MS = 30 * 1000
};

/*   NEW --1--> DUE --2--> COPYING --3--> IDLE or BACKING_OFF
 *               ^            |                    |
 *               +-----3------+                    |
 *               +----------------4----------------+
 *
 *   DUE, COPYING, IDLE or BACKING_OFF --5--> STOPPING --6--> STOPPED
 *                                                +------7--> ORPHANED
 *
 *   1  begin_mirroring
 *   2  copy_once
 *   3  copy_once, to DUE if another round was asked for meanwhile
 *   4  ask_for_round, or run_mirror once the delay is over
 *   5  mirror_stop
 *   6  run_mirror
 *   7  mirror_free
 *
 * NEW          There is no thread. A mirror that fails to start stays so.
 * DUE          A round is to begin at once.
 * COPYING      The thread is in a round, without the lock.
 * IDLE         The last round did all that trying can do, and no other has been asked for.
 * BACKING_OFF  The last round failed, and is tried again after a delay.
 * STOPPING     The round, if any, is canceled, and no other will begin.
 * STOPPED      The thread is done, and mirror_free joins it.
 * ORPHANED     The thread is stuck in storage and has no owner. It frees the mirror if it returns.
 *
 * None of this is stored. What is durable in every state is in the logs: the local one holds each
 * checkpoint until it needs no copy, and each copy is a transaction in the mirror's. */
enum mirror_state {
    MIRROR_NEW,
    MIRROR_DUE,
    MIRROR_COPYING,
    MIRROR_IDLE,
    MIRROR_BACKING_OFF,
    MIRROR_STOPPING,
    MIRROR_STOPPED,
    MIRROR_ORPHANED
};

struct mirror {
    ckpt_store *local, *remote;
    char *run;
    pthread_t thread;
    struct mirror_backlog stock;
    struct mirror_generation claim;

    /* The thread's own. */
    struct syncer job;
    struct meter progress;
    struct mirror_policy keeping;
    bool has_audited_all; /* it has looked for the files of every copy */

    struct {
        pthread_mutex_t lock;
        pthread_cond_t changed;
        enum mirror_state state;
        /* Round numbers, by which a waiter knows its own: the last that was requested, that needs
         * no retry, and that ended either way. */
        uint64_t asked, answered, tried;
        struct failure last_failure;
        bool waiter_gave_up; /* since the last success, so the next wait gets one attempt */
    } locked;
};

static bool is_running(enum mirror_state now)
{
    return now == MIRROR_DUE || now == MIRROR_COPYING || now == MIRROR_IDLE ||
           now == MIRROR_BACKING_OFF;
}

/* With the lock held. */
static void move_to(struct mirror *copy, enum mirror_state next)
{
    assert(next != MIRROR_NEW);
    assert(next != MIRROR_DUE || copy->locked.state == MIRROR_NEW ||
           is_running(copy->locked.state));
    assert(next != MIRROR_COPYING || copy->locked.state == MIRROR_DUE);
    assert((next != MIRROR_IDLE && next != MIRROR_BACKING_OFF) ||
           copy->locked.state == MIRROR_COPYING);
    assert(next != MIRROR_STOPPING || is_running(copy->locked.state));
    assert((next != MIRROR_STOPPED && next != MIRROR_ORPHANED) ||
           copy->locked.state == MIRROR_STOPPING);
    copy->locked.state = next;
    pthread_cond_broadcast(&copy->locked.changed);
}

/* ---- A round ---- */

/* One that is known to be damaged would be sent in vain at every round. Those of a generation that
 * was yielded would rank among the winner's, and the mirror's policy could remove the winner's. */
static bool wants_copied(void *arg, const struct list_item *one)
{
    const struct mirror *copy = arg;
    return mirror_backlog_is_pending(&copy->stock, one->said.facts.id) &&
           one->info.state != CKPT_STATE_DAMAGED &&
           !mirror_generation_is_yielded(&copy->claim, one->info.generation);
}

/* The claim comes second, so that it covers the generation of everything that is owed. */
static int refresh_backlog(struct mirror *copy)
{
    TRY(mirror_backlog_refresh(&copy->stock, &copy->progress.cancel));
    return mirror_generation_claim(&copy->claim, &copy->progress.cancel);
}

static void publish_policy(struct mirror *copy)
{
    mirror_backlog_set_policy(&copy->stock, copy->keeping.source == POLICY_FOLLOWS,
                              copy->keeping.rules);
}

static int update_policy(struct mirror *copy)
{
    TRY(mirror_policy_update(&copy->keeping, &copy->progress.cancel));
    publish_policy(copy);
    return CKPT_OK;
}

/* What was saved meanwhile goes ahead of the round's backlog, one for one, so the round ends. */
static int after_copy(void *arg)
{
    struct mirror *copy = arg;
    struct uid before = copy->stock.newest.id;
    TRY(refresh_backlog(copy));
    struct uid newest = copy->stock.newest.id;
    if (copy->job.only || uid_equal(newest, before) ||
        !mirror_backlog_is_pending(&copy->stock, newest))
        return CKPT_OK;
    TRY(update_policy(copy)); /* a job's first commit brings its policy */
    copy->job.only = &newest;
    int rc = sync_run(&copy->job, copy->run);
    copy->job.only = NULL;
    return rc;
}

static int run_round(struct mirror *copy)
{
    mirror_backlog_release_holds(&copy->stock); /* even if the mirror is down */
    TRY(update_policy(copy));
    TRY(mirror_audit(copy->local, copy->remote, copy->run, !copy->has_audited_all,
                     &copy->progress.cancel));
    copy->has_audited_all = true;
    TRY(refresh_backlog(copy));
    struct newest owed = copy->stock.newest;
    /* It may have been committed since the first look, and brought a policy that keeps more. */
    if (mirror_backlog_is_pending(&copy->stock, owed.id))
        TRY(update_policy(copy));
    copy->job.damaged = 0;
    copy->job.first_damage.status = CKPT_OK;
    int rc = sync_run(&copy->job, copy->run);
    workspace_free(&copy->job.tool.space);
    TRY(rc);
    TRY(failure_raise(&copy->job.first_damage));
    if (!mirror_backlog_is_pending(&copy->stock, owed.id))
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

static void destroy(struct mirror *copy)
{
    copier_free(&copy->job.tool);
    mirror_backlog_free(&copy->stock);
    arena_free(&copy->keeping.memory);
    mem_free(copy->run);
    ckpt_store_close(copy->local);
    ckpt_store_close(copy->remote);
    pthread_cond_destroy(&copy->locked.changed);
    pthread_mutex_destroy(&copy->locked.lock);
    mem_free(copy);
}

/* Trying again cannot bring back a damaged checkpoint or a yielded generation, so such a round is
 * over, though it failed. */
static bool ends_round(const struct mirror *copy, int status)
{
    return status == CKPT_OK || status == CKPT_ECORRUPT ||
           (status == CKPT_ECONFLICT && copy->claim.yielded);
}

/* With the lock held, which it lets go of for the round. Sets the delay before a retry. */
static void copy_once(struct mirror *copy, int64_t *delay_ms)
{
    uint64_t round = copy->locked.asked;
    move_to(copy, MIRROR_COPYING);
    pthread_mutex_unlock(&copy->locked.lock);
    struct failure result = {0};
    if (failure_keep(&result, run_round(copy)) != CKPT_OK && !copy->progress.cancel)
        store_warn(copy->local, "the mirror is behind: %s", result.message);
    bool ended = ends_round(copy, result.status);
    if (!ended)
        copy->claim.late = copy->claim.wanted;
    *delay_ms =
        ended ? FIRST_RETRY_MS : (int64_t)min_u64(2 * (uint64_t)*delay_ms, LONGEST_RETRY_MS);
    pthread_mutex_lock(&copy->locked.lock);
    copy->locked.last_failure = result;
    copy->locked.waiter_gave_up &= result.status != CKPT_OK;
    copy->locked.tried = round;
    if (ended)
        copy->locked.answered = round;
    if (copy->locked.state != MIRROR_COPYING) /* it is being stopped */
        pthread_cond_broadcast(&copy->locked.changed);
    else if (copy->locked.asked > round)
        move_to(copy, MIRROR_DUE);
    else
        move_to(copy, ended ? MIRROR_IDLE : MIRROR_BACKING_OFF);
}

static void *run_mirror(void *arg)
{
    struct mirror *copy = arg;
    int64_t delay_ms = FIRST_RETRY_MS, retry_at = 0;
    pthread_mutex_lock(&copy->locked.lock);
    while (is_running(copy->locked.state)) {
        if (copy->locked.state == MIRROR_DUE) {
            copy_once(copy, &delay_ms);
            retry_at = clock_steady_ms() + delay_ms;
        } else if (copy->locked.state == MIRROR_IDLE) {
            pthread_cond_wait(&copy->locked.changed, &copy->locked.lock);
        } else if (!cond_wait_until(&copy->locked.changed, &copy->locked.lock, retry_at) &&
                   copy->locked.state == MIRROR_BACKING_OFF) {
            move_to(copy, MIRROR_DUE);
        }
    }
    bool orphaned = copy->locked.state == MIRROR_ORPHANED;
    if (!orphaned)
        move_to(copy, MIRROR_STOPPED);
    pthread_mutex_unlock(&copy->locked.lock);
    if (orphaned)
        destroy(copy);
    return NULL;
}

/* ---- Starting, asking and stopping ---- */

static int begin_mirroring(struct mirror *copy, const struct policy *rules, struct policy job_rules)
{
    TRY(copy->run ? store_prepare_write(copy->remote, NULL) : CKPT_ENOMEM);
    copy->keeping =
        (struct mirror_policy){.local = copy->local, .remote = copy->remote, .run = copy->run};
    TRY(mirror_policy_choose(&copy->keeping, rules, job_rules));
    TRY(run_identity_check(copy->local, copy->run, copy->remote, copy->run, true, NULL));
    publish_policy(copy);
    TRY(mirror_backlog_look(&copy->stock, NULL));
    pthread_mutex_lock(&copy->locked.lock);
    int rc = thread_start(&copy->thread, run_mirror, copy);
    if (rc == CKPT_OK)
        move_to(copy, MIRROR_DUE);
    pthread_mutex_unlock(&copy->locked.lock);
    return rc;
}

int mirror_start(struct mirror **out, ckpt_store *local, ckpt_store *remote, const char *run,
                 const struct policy *rules, struct policy job_rules)
{
    struct mirror *copy = *out = mem_alloc(1, sizeof *copy);
    if (!copy)
        return CKPT_ENOMEM;
    copy->local = store_retain(local);
    copy->remote = store_retain(remote);
    copy->run = mem_strdup(run);
    mirror_backlog_init(&copy->stock, local, remote, copy->run);
    copy->claim = (struct mirror_generation){.local = local, .remote = remote, .run = copy->run};
    copy->locked.asked = 1;
    copy->job = (struct syncer){.progress = &copy->progress,
                                .is_mirror = true,
                                .wants = wants_copied,
                                .tried = after_copy,
                                .arg = copy};
    copier_init(&copy->job.tool, local, remote, NULL);
    copy->job.tool.samples = true;
    pthread_mutex_init(&copy->locked.lock, NULL);
    cond_init(&copy->locked.changed);
    int rc = begin_mirroring(copy, rules, job_rules);
    return rc == CKPT_OK ? rc : fail_within(rc, "the mirror");
}

/* With the lock held. Returns the round's number. */
static uint64_t ask_for_round(struct mirror *copy)
{
    if (copy->locked.state == MIRROR_IDLE || copy->locked.state == MIRROR_BACKING_OFF)
        move_to(copy, MIRROR_DUE);
    return ++copy->locked.asked;
}

void mirror_wake(struct mirror *copy)
{
    if (!copy)
        return;
    pthread_mutex_lock(&copy->locked.lock);
    ask_for_round(copy);
    pthread_mutex_unlock(&copy->locked.lock);
}

void mirror_claim(struct mirror *copy, uint64_t generation)
{
    if (copy && mirror_generation_want(&copy->claim, generation))
        mirror_wake(copy);
}

void mirror_look(struct mirror *copy)
{
    if (copy)
        mirror_backlog_look(&copy->stock, NULL);
}

struct mirrored_run mirror_last_seen(struct mirror *copy)
{
    if (!copy)
        return (struct mirrored_run){0};
    struct mirrored_run seen = mirror_backlog_seen(&copy->stock);
    seen.outbid = copy->claim.outbid;
    seen.yielded = copy->claim.yielded;
    if (seen.outbid)
        seen.generation = max_u64(seen.generation, seen.outbid + 1);
    return seen;
}

bool mirror_would_rank(struct mirror *copy, const char *metric, double value, int64_t step)
{
    return mirror_backlog_would_rank(&copy->stock, metric, value, step);
}

int mirror_lag(ckpt_mirror_lag *lag, struct mirror *copy)
{
    TRY(mirror_backlog_count_lag(lag, &copy->stock));
    pthread_mutex_lock(&copy->locked.lock);
    lag->status = copy->locked.last_failure.status;
    snprintf(lag->message, sizeof lag->message, "%s", copy->locked.last_failure.message);
    pthread_mutex_unlock(&copy->locked.lock);
    return CKPT_OK;
}

static bool may_pass(int status)
{
    return status == CKPT_EIO || status == CKPT_ETIMEDOUT || status == CKPT_EUNKNOWN ||
           status == CKPT_ECONFLICT;
}

static int check_not_stuck(const struct mirror *copy)
{
    TRY(storage_check_stuck(copy->remote->io));
    return storage_check_stuck(copy->local->io);
}

int mirror_await(struct mirror *copy, const cancel_flag *cancel)
{
    if (!copy)
        return CKPT_OK;
    int64_t deadline = clock_steady_ms() + copy->local->options.timeout_ms;
    int rc = CKPT_OK;
    pthread_mutex_lock(&copy->locked.lock);
    uint64_t round = ask_for_round(copy);
    while (copy->locked.answered < round && rc == CKPT_OK) {
        if (copy->locked.tried >= round &&
            (!may_pass(copy->locked.last_failure.status) || copy->locked.waiter_gave_up ||
             clock_steady_ms() >= deadline)) {
            copy->locked.waiter_gave_up = true;
            break;
        }
        cond_wait_until(&copy->locked.changed, &copy->locked.lock,
                        clock_steady_ms() + CANCEL_CHECK_MS);
        if (copy->locked.answered >= round)
            break;
        rc = cancel_check(copy->progress.cancel ? &copy->progress.cancel : cancel);
        if (rc == CKPT_OK)
            rc = check_not_stuck(copy);
    }
    if (rc == CKPT_OK)
        rc = failure_raise(&copy->locked.last_failure);
    if (rc != CKPT_OK)
        error_prefix("the mirror is behind");
    pthread_mutex_unlock(&copy->locked.lock);
    return rc;
}

void mirror_stop(struct mirror *copy)
{
    if (!copy)
        return;
    pthread_mutex_lock(&copy->locked.lock);
    copy->progress.cancel = true;
    if (is_running(copy->locked.state))
        move_to(copy, MIRROR_STOPPING);
    while (copy->locked.state == MIRROR_STOPPING && check_not_stuck(copy) == CKPT_OK)
        cond_wait_until(&copy->locked.changed, &copy->locked.lock,
                        clock_steady_ms() + CANCEL_CHECK_MS);
    pthread_mutex_unlock(&copy->locked.lock);
}

void mirror_free(struct mirror *copy)
{
    if (!copy)
        return;
    mirror_stop(copy);
    pthread_t thread = copy->thread;
    pthread_mutex_lock(&copy->locked.lock);
    if (copy->locked.state == MIRROR_STOPPING)
        move_to(copy, MIRROR_ORPHANED);
    enum mirror_state last = copy->locked.state;
    pthread_mutex_unlock(&copy->locked.lock);
    if (last == MIRROR_ORPHANED) {
        pthread_detach(thread);
        return;
    }
    if (last == MIRROR_STOPPED)
        pthread_join(thread, NULL);
    destroy(copy);
}
