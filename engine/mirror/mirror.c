/* The mirror's thread, which copies in rounds, and the calls that ask for a round or wait for one.
 *
 * No lock of the mirror's is held across a round, so a save never waits for the other store. */
#include "engine/mirror/mirror.h"

#include <assert.h>
#include <stdio.h>

enum {
    FIRST_RETRY_MS = 250,
    LONGEST_RETRY_MS = 30 * 1000,
    LONGEST_FOLLOWER_RETRY_MS = 4 * 1000, /* well within rank 0's patience */
    ALERT_MS = 2 * 60 * 1000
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
 *   4  ask_for_round, or run_mirror once the delay is over; from IDLE, only while it is alert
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
    struct meter meter;
    struct mirror_rounds rounds;

    struct {
        pthread_mutex_t lock;
        pthread_cond_t changed;
        enum mirror_state state;
        /* Round numbers, by which a waiter knows its own: the last that was requested, that needs
         * no retry, and that ended either way. */
        uint64_t asked, answered, tried;
        struct failure last_failure;
        bool waiter_gave_up; /* since the last success, so the next wait gets one attempt */
        /* Rank 0 may find that the mirror has lost what only other nodes can send again. So after
         * the run's opening and after each wait, their ranks go on looking until then. */
        int64_t alert_until_ms;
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

static bool leads(const struct mirror *mirror)
{
    return mirror->rounds.setup.uploaders.rank == 0;
}

/* With the lock held. */
static void stay_alert(struct mirror *mirror)
{
    if (!leads(mirror) && mirror->rounds.setup.uploaders.has_nodes)
        mirror->locked.alert_until_ms = clock_steady_ms() + ALERT_MS;
}

/* ---- The thread ---- */

static void destroy(struct mirror *mirror)
{
    ckpt_store *history = mirror->rounds.setup.history;
    mirror_rounds_free(&mirror->rounds);
    ckpt_store_close(history);
    mem_free(mirror->run);
    ckpt_store_close(mirror->local);
    ckpt_store_close(mirror->remote);
    pthread_cond_destroy(&mirror->locked.changed);
    pthread_mutex_destroy(&mirror->locked.lock);
    mem_free(mirror);
}

/* Trying again cannot bring back a damaged checkpoint, a yielded generation or a removed run, so
 * such a round is over, though it failed. */
static bool ends_round(struct mirror *mirror, int status)
{
    return status == CKPT_OK || (status == CKPT_ECORRUPT && leads(mirror)) ||
           (status == CKPT_ECONFLICT &&
            (mirror->rounds.is_erased || mirror_claim_wanted(&mirror->rounds.claim).has_yielded));
}

static uint64_t longest_look_ms(const struct mirror *mirror)
{
    return min_u64(LONGEST_FOLLOWER_RETRY_MS, (uint64_t)joint_patience_ms(mirror->remote) / 3 + 1);
}

/* With the lock held, which it lets go of for the round. Sets the delay before a retry. */
static void copy_once(struct mirror *mirror, int64_t *delay_ms)
{
    uint64_t round = mirror->locked.asked;
    move_to(mirror, MIRROR_COPYING);
    pthread_mutex_unlock(&mirror->locked.lock);
    struct failure result = {0};
    if (failure_keep(&result, mirror_round_run(&mirror->rounds)) != CKPT_OK &&
        !mirror->meter.cancel && (leads(mirror) || result.status != CKPT_ETIMEDOUT))
        store_warn(mirror->local, "the mirror is behind: %s", result.message);
    bool ended = ends_round(mirror, result.status);
    if (!ended)
        mirror_claim_cut_off(&mirror->rounds.claim);
    pthread_mutex_lock(&mirror->locked.lock);
    bool is_news = round > mirror->locked.answered;
    *delay_ms = ended && is_news
                    ? FIRST_RETRY_MS
                    : (int64_t)min_u64(2 * (uint64_t)*delay_ms,
                                       leads(mirror) ? LONGEST_RETRY_MS : longest_look_ms(mirror));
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
        } else if (mirror->locked.state == MIRROR_IDLE &&
                   retry_at >= mirror->locked.alert_until_ms) {
            pthread_cond_wait(&mirror->locked.changed, &mirror->locked.lock);
        } else if (!cond_wait_until(&mirror->locked.changed, &mirror->locked.lock, retry_at) &&
                   is_running(mirror->locked.state)) {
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
    TRY(mirror->run ? CKPT_OK : CKPT_ENOMEM);
    TRY(leads(mirror) ? mirror_rounds_prepare(&mirror->rounds, policy, job_policy) : CKPT_OK);
    pthread_mutex_lock(&mirror->locked.lock);
    stay_alert(mirror);
    int rc = thread_start(&mirror->thread, run_mirror, mirror);
    if (rc == CKPT_OK)
        move_to(mirror, MIRROR_DUE);
    pthread_mutex_unlock(&mirror->locked.lock);
    return rc;
}

int mirror_start(struct mirror **out, const struct mirror_setup *setup, const struct policy *policy,
                 struct policy job_policy)
{
    struct mirror *mirror = *out = mem_alloc(1, sizeof *mirror);
    if (!mirror)
        return CKPT_ENOMEM;
    struct mirror_setup own = *setup;
    mirror->local = store_retain(own.disk);
    mirror->remote = store_retain(own.remote);
    store_retain(own.history);
    own.run = mirror->run = mem_strdup(setup->run);
    mirror_rounds_init(&mirror->rounds, &own, &mirror->meter);
    mirror->locked.asked = 1;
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

int mirror_link(struct mirror *mirror, struct uid continued)
{
    return mirror ? mirror_backlog_link(&mirror->rounds.backlog, continued) : CKPT_OK;
}

void mirror_claim(struct mirror *mirror, const struct save_request *request)
{
    if (mirror && uid_is_set(request->description.summary.claim) &&
        mirror_claim_want(&mirror->rounds.claim, request) && leads(mirror))
        mirror_wake(mirror);
}

void mirror_offer(struct mirror *mirror, struct mirror_offer offer)
{
    if (!mirror)
        return;
    pthread_mutex_lock(&mirror->rounds.lock);
    if (offer.state == OFFER_EARLY || uid_equal(offer.id, mirror->rounds.offer.id))
        mirror->rounds.offer = offer;
    if (offer.state == OFFER_WITHDRAWN)
        mirror->rounds.withdrawn = offer.id;
    pthread_mutex_unlock(&mirror->rounds.lock);
    mirror_wake(mirror);
}

void mirror_look(struct mirror *mirror)
{
    if (mirror && leads(mirror))
        mirror_backlog_look(&mirror->rounds.backlog, NULL);
}

struct mirrored_run mirror_last_seen(struct mirror *mirror)
{
    if (!mirror)
        return (struct mirrored_run){0};
    struct mirrored_run mirrored = mirror_backlog_seen(&mirror->rounds.backlog);
    struct wanted_claim wanted = mirror_claim_wanted(&mirror->rounds.claim);
    mirrored.has_yielded = wanted.has_yielded;
    mirrored.claim = wanted.has_yielded ? wanted.id : mirrored.claim;
    return mirrored;
}

struct uid mirror_own_claim(struct mirror *mirror)
{
    return mirror ? mirror_claim_standing(&mirror->rounds.claim) : (struct uid){0};
}

bool mirror_has(struct mirror *mirror, struct uid id)
{
    return mirror && mirror_backlog_has(&mirror->rounds.backlog, id);
}

bool mirror_would_rank(struct mirror *mirror, const char *metric, double value, int64_t step)
{
    return mirror_backlog_would_rank(&mirror->rounds.backlog, metric, value, step);
}

int mirror_lag(ckpt_mirror_lag *lag, struct mirror *mirror)
{
    TRY(mirror_backlog_count_lag(lag, &mirror->rounds.backlog));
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
    mirror->rounds.audits_all = true;
    stay_alert(mirror);
    uint64_t round = ask_for_round(mirror);
    while (mirror->locked.answered < round && rc == CKPT_OK) {
        if (mirror->locked.tried >= round &&
            (!may_pass(mirror->locked.last_failure.status) || mirror->locked.waiter_gave_up ||
             !leads(mirror) || clock_steady_ms() >= deadline)) {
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
    return leads(mirror) || rc == CKPT_ECANCELED ? rc : CKPT_OK;
}

void mirror_lose_patience(struct mirror *mirror)
{
    if (!mirror)
        return;
    pthread_mutex_lock(&mirror->locked.lock);
    mirror->locked.waiter_gave_up = true;
    pthread_mutex_unlock(&mirror->locked.lock);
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
