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
    struct mirror_backlog backlog;
    struct mirror_generation generation;

    /* The thread's own. */
    struct syncer syncer;
    struct meter meter;
    struct mirror_policy policy;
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

static bool is_running(enum mirror_state state)
{
    return state == MIRROR_DUE || state == MIRROR_COPYING || state == MIRROR_IDLE ||
           state == MIRROR_BACKING_OFF;
}

/* With the lock held. */
static void move_to(struct mirror *mirror, enum mirror_state next)
{
    assert(next != MIRROR_NEW);
    assert(next != MIRROR_DUE || mirror->locked.state == MIRROR_NEW ||
           is_running(mirror->locked.state));
    assert(next != MIRROR_COPYING || mirror->locked.state == MIRROR_DUE);
    assert((next != MIRROR_IDLE && next != MIRROR_BACKING_OFF) ||
           mirror->locked.state == MIRROR_COPYING);
    assert(next != MIRROR_STOPPING || is_running(mirror->locked.state));
    assert((next != MIRROR_STOPPED && next != MIRROR_ORPHANED) ||
           mirror->locked.state == MIRROR_STOPPING);
    mirror->locked.state = next;
    pthread_cond_broadcast(&mirror->locked.changed);
}

/* ---- A round ---- */

/* One that is known to be damaged would be sent in vain at every round. Those of a generation that
 * was yielded would rank among the winner's, and the mirror's policy could remove the winner's. */
static bool wants_copied(void *arg, const struct list_item *item)
{
    const struct mirror *mirror = arg;
    return mirror_backlog_is_pending(&mirror->backlog, item->description.summary.id) &&
           item->info.state != CKPT_STATE_DAMAGED &&
           !mirror_generation_is_yielded(&mirror->generation, item->info.generation);
}

/* The claim comes second, so that it covers the generation of everything that is pending. */
static int refresh_backlog(struct mirror *mirror)
{
    TRY(mirror_backlog_refresh(&mirror->backlog, &mirror->meter.cancel));
    return mirror_generation_claim(&mirror->generation, &mirror->meter.cancel);
}

static void publish_policy(struct mirror *mirror)
{
    mirror_backlog_set_policy(&mirror->backlog, mirror->policy.source == POLICY_FOLLOWS,
                              mirror->policy.policy);
}

static int update_policy(struct mirror *mirror)
{
    TRY(mirror_policy_update(&mirror->policy, &mirror->meter.cancel));
    publish_policy(mirror);
    return CKPT_OK;
}

/* What was saved meanwhile goes ahead of the round's backlog, one for one, so the round ends. */
static int after_copy(void *arg)
{
    struct mirror *mirror = arg;
    struct uid before = mirror->backlog.newest.id;
    TRY(refresh_backlog(mirror));
    struct uid newest = mirror->backlog.newest.id;
    if (mirror->syncer.only || uid_equal(newest, before) ||
        !mirror_backlog_is_pending(&mirror->backlog, newest))
        return CKPT_OK;
    TRY(update_policy(mirror)); /* a job's first commit brings its policy */
    mirror->syncer.only = &newest;
    int rc = sync_run(&mirror->syncer, mirror->run);
    mirror->syncer.only = NULL;
    return rc;
}

static int run_round(struct mirror *mirror)
{
    mirror_backlog_release_holds(&mirror->backlog); /* even if the mirror is down */
    TRY(update_policy(mirror));
    TRY(mirror_audit(mirror->local, mirror->remote, mirror->run, !mirror->has_audited_all,
                     &mirror->meter.cancel));
    mirror->has_audited_all = true;
    TRY(refresh_backlog(mirror));
    struct newest pending = mirror->backlog.newest;
    /* It may have been committed since the first look, and brought a policy that keeps more. */
    if (mirror_backlog_is_pending(&mirror->backlog, pending.id))
        TRY(update_policy(mirror));
    mirror->syncer.damaged = 0;
    mirror->syncer.first_damage.status = CKPT_OK;
    int rc = sync_run(&mirror->syncer, mirror->run);
    workspace_free(&mirror->syncer.copier.workspace);
    TRY(rc);
    TRY(failure_raise(&mirror->syncer.first_damage));
    if (!mirror_backlog_is_pending(&mirror->backlog, pending.id))
        return CKPT_OK;
    if (mirror->generation.yielded)
        return fail(CKPT_ECONFLICT,
                    "another job took over run \"%s\" there, so this job's checkpoints stay local",
                    mirror->run);
    return fail(CKPT_ECORRUPT,
                "%s@%" PRId64 " is damaged, here or in the mirror: see `chunkpoint repair`",
                mirror->run, pending.step);
}

/* ---- The thread ---- */

static void destroy(struct mirror *mirror)
{
    copier_free(&mirror->syncer.copier);
    mirror_backlog_free(&mirror->backlog);
    arena_free(&mirror->policy.arena);
    mem_free(mirror->run);
    ckpt_store_close(mirror->local);
    ckpt_store_close(mirror->remote);
    pthread_cond_destroy(&mirror->locked.changed);
    pthread_mutex_destroy(&mirror->locked.lock);
    mem_free(mirror);
}

/* Trying again cannot bring back a damaged checkpoint or a yielded generation, so such a round is
 * over, though it failed. */
static bool ends_round(const struct mirror *mirror, int status)
{
    return status == CKPT_OK || status == CKPT_ECORRUPT ||
           (status == CKPT_ECONFLICT && mirror->generation.yielded);
}

/* With the lock held, which it lets go of for the round. Sets the delay before a retry. */
static void copy_once(struct mirror *mirror, int64_t *delay_ms)
{
    uint64_t round = mirror->locked.asked;
    move_to(mirror, MIRROR_COPYING);
    pthread_mutex_unlock(&mirror->locked.lock);
    struct failure result = {0};
    if (failure_keep(&result, run_round(mirror)) != CKPT_OK && !mirror->meter.cancel)
        store_warn(mirror->local, "the mirror is behind: %s", result.message);
    bool ended = ends_round(mirror, result.status);
    if (!ended)
        mirror->generation.late = mirror->generation.wanted;
    *delay_ms =
        ended ? FIRST_RETRY_MS : (int64_t)min_u64(2 * (uint64_t)*delay_ms, LONGEST_RETRY_MS);
    pthread_mutex_lock(&mirror->locked.lock);
    mirror->locked.last_failure = result;
    mirror->locked.waiter_gave_up &= result.status != CKPT_OK;
    mirror->locked.tried = round;
    if (ended)
        mirror->locked.answered = round;
    if (mirror->locked.state != MIRROR_COPYING) /* it is being stopped */
        pthread_cond_broadcast(&mirror->locked.changed);
    else if (mirror->locked.asked > round)
        move_to(mirror, MIRROR_DUE);
    else
        move_to(mirror, ended ? MIRROR_IDLE : MIRROR_BACKING_OFF);
}

static void *run_mirror(void *arg)
{
    struct mirror *mirror = arg;
    int64_t delay_ms = FIRST_RETRY_MS, retry_at = 0;
    pthread_mutex_lock(&mirror->locked.lock);
    while (is_running(mirror->locked.state)) {
        if (mirror->locked.state == MIRROR_DUE) {
            copy_once(mirror, &delay_ms);
            retry_at = clock_steady_ms() + delay_ms;
        } else if (mirror->locked.state == MIRROR_IDLE) {
            pthread_cond_wait(&mirror->locked.changed, &mirror->locked.lock);
        } else if (!cond_wait_until(&mirror->locked.changed, &mirror->locked.lock, retry_at) &&
                   mirror->locked.state == MIRROR_BACKING_OFF) {
            move_to(mirror, MIRROR_DUE);
        }
    }
    bool orphaned = mirror->locked.state == MIRROR_ORPHANED;
    if (!orphaned)
        move_to(mirror, MIRROR_STOPPED);
    pthread_mutex_unlock(&mirror->locked.lock);
    if (orphaned)
        destroy(mirror);
    return NULL;
}

/* ---- Starting, asking and stopping ---- */

static int begin_mirroring(struct mirror *mirror, const struct policy *policy,
                           struct policy job_policy)
{
    TRY(mirror->run ? store_prepare_write(mirror->remote, NULL) : CKPT_ENOMEM);
    mirror->policy = (struct mirror_policy){
        .local = mirror->local, .remote = mirror->remote, .run = mirror->run};
    TRY(mirror_policy_choose(&mirror->policy, policy, job_policy));
    TRY(run_identity_check(mirror->local, mirror->run, mirror->remote, mirror->run, true, NULL));
    publish_policy(mirror);
    TRY(mirror_backlog_look(&mirror->backlog, NULL));
    pthread_mutex_lock(&mirror->locked.lock);
    int rc = thread_start(&mirror->thread, run_mirror, mirror);
    if (rc == CKPT_OK)
        move_to(mirror, MIRROR_DUE);
    pthread_mutex_unlock(&mirror->locked.lock);
    return rc;
}

int mirror_start(struct mirror **out, ckpt_store *local, ckpt_store *remote, const char *run,
                 const struct policy *policy, struct policy job_policy)
{
    struct mirror *mirror = *out = mem_alloc(1, sizeof *mirror);
    if (!mirror)
        return CKPT_ENOMEM;
    mirror->local = store_retain(local);
    mirror->remote = store_retain(remote);
    mirror->run = mem_strdup(run);
    mirror_backlog_init(&mirror->backlog, local, remote, mirror->run);
    mirror->generation =
        (struct mirror_generation){.local = local, .remote = remote, .run = mirror->run};
    mirror->locked.asked = 1;
    mirror->syncer = (struct syncer){.meter = &mirror->meter,
                                     .is_mirror = true,
                                     .wants = wants_copied,
                                     .tried = after_copy,
                                     .arg = mirror};
    copier_init(&mirror->syncer.copier, local, remote, NULL);
    mirror->syncer.copier.reads_back = true;
    pthread_mutex_init(&mirror->locked.lock, NULL);
    cond_init(&mirror->locked.changed);
    int rc = begin_mirroring(mirror, policy, job_policy);
    return rc == CKPT_OK ? rc : fail_within(rc, "the mirror");
}

/* With the lock held. Returns the round's number. */
static uint64_t ask_for_round(struct mirror *mirror)
{
    if (mirror->locked.state == MIRROR_IDLE || mirror->locked.state == MIRROR_BACKING_OFF)
        move_to(mirror, MIRROR_DUE);
    return ++mirror->locked.asked;
}

void mirror_wake(struct mirror *mirror)
{
    if (!mirror)
        return;
    pthread_mutex_lock(&mirror->locked.lock);
    ask_for_round(mirror);
    pthread_mutex_unlock(&mirror->locked.lock);
}

void mirror_claim(struct mirror *mirror, uint64_t generation)
{
    if (mirror && mirror_generation_want(&mirror->generation, generation))
        mirror_wake(mirror);
}

void mirror_look(struct mirror *mirror)
{
    if (mirror)
        mirror_backlog_look(&mirror->backlog, NULL);
}

struct mirrored_run mirror_last_seen(struct mirror *mirror)
{
    if (!mirror)
        return (struct mirrored_run){0};
    struct mirrored_run mirrored = mirror_backlog_seen(&mirror->backlog);
    mirrored.outbid = mirror->generation.outbid;
    mirrored.yielded = mirror->generation.yielded;
    if (mirrored.outbid)
        mirrored.generation = max_u64(mirrored.generation, mirrored.outbid + 1);
    return mirrored;
}

bool mirror_would_rank(struct mirror *mirror, const char *metric, double value, int64_t step)
{
    return mirror_backlog_would_rank(&mirror->backlog, metric, value, step);
}

int mirror_lag(ckpt_mirror_lag *lag, struct mirror *mirror)
{
    TRY(mirror_backlog_count_lag(lag, &mirror->backlog));
    pthread_mutex_lock(&mirror->locked.lock);
    lag->status = mirror->locked.last_failure.status;
    snprintf(lag->message, sizeof lag->message, "%s", mirror->locked.last_failure.message);
    pthread_mutex_unlock(&mirror->locked.lock);
    return CKPT_OK;
}

static bool may_pass(int status)
{
    return status == CKPT_EIO || status == CKPT_ETIMEDOUT || status == CKPT_EUNKNOWN ||
           status == CKPT_ECONFLICT;
}

static int check_not_stuck(const struct mirror *mirror)
{
    TRY(storage_check_stuck(mirror->remote->storage));
    return storage_check_stuck(mirror->local->storage);
}

int mirror_await(struct mirror *mirror, const cancel_flag *cancel)
{
    if (!mirror)
        return CKPT_OK;
    int64_t deadline = clock_steady_ms() + mirror->local->options.timeout_ms;
    int rc = CKPT_OK;
    pthread_mutex_lock(&mirror->locked.lock);
    uint64_t round = ask_for_round(mirror);
    while (mirror->locked.answered < round && rc == CKPT_OK) {
        if (mirror->locked.tried >= round &&
            (!may_pass(mirror->locked.last_failure.status) || mirror->locked.waiter_gave_up ||
             clock_steady_ms() >= deadline)) {
            mirror->locked.waiter_gave_up = true;
            break;
        }
        cond_wait_until(&mirror->locked.changed, &mirror->locked.lock,
                        clock_steady_ms() + CANCEL_CHECK_MS);
        if (mirror->locked.answered >= round)
            break;
        rc = cancel_check(mirror->meter.cancel ? &mirror->meter.cancel : cancel);
        if (rc == CKPT_OK)
            rc = check_not_stuck(mirror);
    }
    if (rc == CKPT_OK)
        rc = failure_raise(&mirror->locked.last_failure);
    if (rc != CKPT_OK)
        error_prefix("the mirror is behind");
    pthread_mutex_unlock(&mirror->locked.lock);
    return rc;
}

void mirror_stop(struct mirror *mirror)
{
    if (!mirror)
        return;
    pthread_mutex_lock(&mirror->locked.lock);
    mirror->meter.cancel = true;
    if (is_running(mirror->locked.state))
        move_to(mirror, MIRROR_STOPPING);
    while (mirror->locked.state == MIRROR_STOPPING && check_not_stuck(mirror) == CKPT_OK)
        cond_wait_until(&mirror->locked.changed, &mirror->locked.lock,
                        clock_steady_ms() + CANCEL_CHECK_MS);
    pthread_mutex_unlock(&mirror->locked.lock);
}

void mirror_free(struct mirror *mirror)
{
    if (!mirror)
        return;
    mirror_stop(mirror);
    pthread_t thread = mirror->thread;
    pthread_mutex_lock(&mirror->locked.lock);
    if (mirror->locked.state == MIRROR_STOPPING)
        move_to(mirror, MIRROR_ORPHANED);
    enum mirror_state last = mirror->locked.state;
    pthread_mutex_unlock(&mirror->locked.lock);
    if (last == MIRROR_ORPHANED) {
        pthread_detach(thread);
        return;
    }
    if (last == MIRROR_STOPPED)
        pthread_join(thread, NULL);
    destroy(mirror);
}
