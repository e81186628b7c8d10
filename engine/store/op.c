/* Operations: starting their threads, waiting for them, and giving up on one that is stuck in
 * storage. */
#include "engine/store/op.h"

#include "base/memory.h"
#include "base/table.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    SHORTEST_WATCH_MS = 100,
    LONGEST_WATCH_MS = 2000
};

/* The thread holds no reference: whoever drops the last one joins it, so that only a stuck thread
 * outlives its handle. */
struct ckpt_op {
    atomic_uint references;
    pid_t owner;
    pthread_t thread;
    int (*work)(ckpt_op *op, void *arg); /* NULL in a stand-in, which has no thread */
    void (*release)(void *arg);
    void *arg;
    int64_t started_us;
    struct meter meter;
    bool is_concluded_by_others;
    struct failure work_result; /* the work's own until `has_worked` */

    /* The work's own until `ended`, and constant from then on. */
    struct failure result;
    ckpt_table *report;
    char id[CKPT_ID_SIZE];

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool released;               /* the work has let go of `arg`, or is about to */
    bool has_worked, has_result; /* it has ended once it has both */
    bool ended, seen, detached;
    bool orphaned;           /* stuck and without references: its thread frees it */
    struct storage *watched; /* until released */
    struct failure given_up;
    int64_t ended_us;
};

static void free_op(ckpt_op *op)
{
    ckpt_table_free(op->report);
    pthread_cond_destroy(&op->changed);
    pthread_mutex_destroy(&op->lock);
    mem_free(op);
}

/* Sets one of the two flags. Returns whether the handle has been orphaned. */
static bool advance(ckpt_op *op, bool *flag)
{
    pthread_mutex_lock(&op->lock);
    *flag = true;
    op->ended = op->has_worked && op->has_result;
    op->ended_us = clock_steady_us();
    bool orphaned = op->orphaned;
    pthread_cond_broadcast(&op->changed);
    pthread_mutex_unlock(&op->lock);
    return orphaned;
}

static void *run_op(void *arg)
{
    ckpt_op *op = arg;
    struct failure *result = op->is_concluded_by_others ? &op->work_result : &op->result;
    failure_keep(result, op->work(op, op->arg));
    if (op->report)
        failure_keep(result, table_status(op->report));
    pthread_mutex_lock(&op->lock);
    op->released = true;
    pthread_mutex_unlock(&op->lock);
    op->release(op->arg);
    if (advance(op, &op->has_worked))
        free_op(op);
    return NULL;
}

static ckpt_op *new_op(void)
{
    ckpt_op *op = mem_alloc(1, sizeof *op);
    if (!op)
        return NULL;
    op->references = 1;
    op->owner = getpid();
    op->started_us = clock_steady_us();
    pthread_mutex_init(&op->lock, NULL);
    cond_init(&op->changed);
    return op;
}

static int start(ckpt_op **out, int (*work)(ckpt_op *op, void *arg), void (*release)(void *arg),
                 void *arg, bool is_concluded_by_others)
{
    ckpt_op *op = new_op();
    struct failure refused = {0};
    if (op) {
        op->work = work;
        op->release = release;
        op->arg = arg;
        op->is_concluded_by_others = is_concluded_by_others;
        op->has_result = !is_concluded_by_others;
    }
    failure_keep(&refused, op ? thread_start(&op->thread, run_op, op) : CKPT_ENOMEM);
    *out = refused.status == CKPT_OK ? op : NULL;
    if (*out)
        return CKPT_OK;
    if (op)
        free_op(op);
    release(arg);
    return fail(CKPT_ENOMEM, "%s", refused.message);
}

int op_start(ckpt_op **out, int (*work)(ckpt_op *op, void *arg), void (*release)(void *arg),
             void *arg)
{
    return start(out, work, release, arg, false);
}

int op_start_share(ckpt_op **out, int (*work)(ckpt_op *op, void *arg), void (*release)(void *arg),
                   void *arg)
{
    return start(out, work, release, arg, true);
}

int op_stand_in(ckpt_op **out)
{
    *out = new_op();
    if (!*out)
        return CKPT_ENOMEM;
    (*out)->released = (*out)->has_worked = (*out)->is_concluded_by_others = true;
    return CKPT_OK;
}

void op_conclude(ckpt_op *op, int status, const char *id)
{
    failure_keep(&op->result, status);
    op_set_id(op, id);
    advance(op, &op->has_result);
}

struct meter *op_meter(ckpt_op *op)
{
    return &op->meter;
}

int op_new_report(ckpt_table **report, ckpt_op *op, const char *const *columns, size_t count)
{
    TRY(table_new(&op->report, columns, count));
    *report = op->report;
    return CKPT_OK;
}

void op_set_id(ckpt_op *op, const char *id)
{
    snprintf(op->id, sizeof op->id, "%s", id);
}

ckpt_op *op_retain(ckpt_op *op)
{
    op->references++;
    return op;
}

void op_release(ckpt_op *op)
{
    if (!op || op->owner != getpid() || --op->references > 0)
        return;
    pthread_t thread = op->thread;
    pthread_mutex_lock(&op->lock);
    bool orphaned = op->orphaned = !op->has_worked && op->given_up.status != CKPT_OK;
    pthread_mutex_unlock(&op->lock);
    if (orphaned) {
        pthread_detach(thread);
        return;
    }
    if (op->work)
        pthread_join(thread, NULL);
    free_op(op);
}

void op_detach(ckpt_op *op, struct storage *storage)
{
    pthread_mutex_lock(&op->lock);
    op->detached = true;
    op->watched = storage;
    pthread_mutex_unlock(&op->lock);
}

bool op_is_stuck(ckpt_op *op)
{
    pthread_mutex_lock(&op->lock);
    bool stuck = !op->has_worked && op->given_up.status != CKPT_OK;
    pthread_mutex_unlock(&op->lock);
    return stuck;
}

/* With the lock held. */
static bool is_over(ckpt_op *op, bool awaits_result)
{
    if (!op->released && op->watched && storage_check_stuck(op->watched) != CKPT_OK) {
        op->meter.cancel = true;
        failure_keep(&op->given_up,
                     fail(CKPT_ETIMEDOUT,
                          "%s; the save was canceled, and counts only if it was already committing",
                          ckpt_error_message()));
    }
    return (op->has_worked || op->given_up.status != CKPT_OK) && (op->has_result || !awaits_result);
}

/* With the lock held. A call is stuck only after the store's timeout, so there is no hurry. */
static uint64_t watch_interval_ms(const ckpt_op *op)
{
    if (op->released || !op->watched)
        return LONGEST_WATCH_MS;
    uint64_t share_ms = (uint64_t)storage_timeout_ms(op->watched) / 16;
    return min_u64(max_u64(share_ms, SHORTEST_WATCH_MS), LONGEST_WATCH_MS);
}

static bool join(ckpt_op *op, int64_t timeout_ms, bool awaits_result)
{
    int64_t now = clock_steady_ms();
    int64_t deadline = now + (int64_t)min_u64((uint64_t)timeout_ms, (uint64_t)1 << 40);
    pthread_mutex_lock(&op->lock);
    bool over;
    for (; !(over = is_over(op, awaits_result)) && now < deadline; now = clock_steady_ms())
        cond_wait_until(&op->changed, &op->lock,
                        now + (int64_t)min_u64((uint64_t)(deadline - now), watch_interval_ms(op)));
    pthread_mutex_unlock(&op->lock);
    return over;
}

bool op_join(ckpt_op *op, int64_t timeout_ms)
{
    return join(op, timeout_ms, true);
}

bool op_join_work(ckpt_op *op, int64_t timeout_ms)
{
    return join(op, timeout_ms, false);
}

int op_work_result(ckpt_op *op)
{
    pthread_mutex_lock(&op->lock);
    bool own =
        op->has_worked && (op->given_up.status == CKPT_OK || op->work_result.status == CKPT_OK);
    pthread_mutex_unlock(&op->lock);
    return failure_raise(own ? &op->work_result : &op->given_up);
}

/* Of work that is over. Having been given up on, it keeps that result unless it succeeded after
 * all. */
static const struct failure *outcome(ckpt_op *op)
{
    pthread_mutex_lock(&op->lock);
    bool own = op->ended && (op->given_up.status == CKPT_OK || op->result.status == CKPT_OK);
    pthread_mutex_unlock(&op->lock);
    return own ? &op->result : &op->given_up;
}

int op_result(ckpt_op *op)
{
    return failure_raise(outcome(op));
}

bool op_mark_seen(ckpt_op *op)
{
    pthread_mutex_lock(&op->lock);
    bool before = op->seen;
    op->seen = true;
    pthread_mutex_unlock(&op->lock);
    return before;
}

int op_take_unseen(ckpt_op *op)
{
    return op_mark_seen(op) && !op_is_stuck(op) ? CKPT_OK : op_result(op);
}

static int check_op(const ckpt_op *op)
{
    return op ? fork_check(op->owner) : fail(CKPT_EINVAL, "the operation is NULL");
}

int ckpt_op_wait(ckpt_op *op, int64_t timeout_ms)
{
    TRY(check_op(op));
    if (op->is_concluded_by_others && timeout_ms < 0 && !op_join(op, 0))
        return fail(CKPT_EUNKNOWN,
                    "this rank cannot see all of the save, so it learns how that ended "
                    "when every rank calls ckpt_run_wait");
    if (!op_join(op, timeout_ms))
        return fail(CKPT_EPENDING, "the operation is still running");
    op_mark_seen(op);
    return op_result(op);
}

void ckpt_op_cancel(ckpt_op *op)
{
    if (op)
        op->meter.cancel = true;
}

int ckpt_op_progress(ckpt_progress *progress, ckpt_op *op)
{
    TRY(check_op(op));
    if (!progress)
        return fail(CKPT_EINVAL, "the progress is NULL");
    bool ended = op_join(op, 0) && !op_is_stuck(op);
    const struct meter *from = &op->meter;
    ckpt_progress now = {
        .done_bytes = from->done_bytes,
        .total_bytes = from->total_bytes,
        .written_bytes = from->written_bytes,
        .read_bytes = from->read_bytes,
        .reused_bytes = from->reused_bytes,
        .freed_bytes = from->freed_bytes,
        .stall_us = from->stall_us,
        .elapsed_us = (uint64_t)((ended ? op->ended_us : clock_steady_us()) - op->started_us),
    };
    if (ended)
        memcpy(now.id, op->id, sizeof now.id);
    return options_fill(progress, &now, sizeof now, "ckpt_progress");
}

static bool has_ended(ckpt_op *op)
{
    return op && op->owner == getpid() && op_join(op, 0);
}

const char *ckpt_op_error(ckpt_op *op)
{
    return has_ended(op) ? outcome(op)->message : "";
}

const ckpt_table *ckpt_op_report(ckpt_op *op)
{
    return has_ended(op) && !op_is_stuck(op) ? op->report : NULL;
}

void ckpt_op_close(ckpt_op *op)
{
    if (op && op->owner == getpid() && !op->detached)
        op_join(op, CKPT_FOREVER);
    op_release(op);
}
