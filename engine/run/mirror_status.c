/* What a job asks about its run's mirror: how far behind it is, and when it has caught up. */
#include "engine/run/mirror_status.h"

#include "base/text.h"
#include "engine/run/blind.h"
#include "engine/run/settle.h"

#include <string.h>

static int check_mirrored(const ckpt_run *run)
{
    TRY(run_check(run));
    return run->mirror_store ? CKPT_OK
                             : fail(CKPT_EINVAL, "the run \"%s\" has no mirror", run->name);
}

struct mirror_wait {
    ckpt_run *run;
    ckpt_op *save; /* that was in flight, or NULL */
};

static int await_mirror(ckpt_op *op, void *arg)
{
    const struct mirror_wait *wait = arg;
    const cancel_flag *cancel = &op_meter(op)->cancel;
    while (wait->save && !op_join(wait->save, CANCEL_CHECK_MS))
        TRY(cancel_check(cancel));
    TRY(wait->save ? op_take_unseen(wait->save) : CKPT_OK);
    return mirror_await(wait->run->mirror, cancel);
}

static void release_mirror_wait(void *arg)
{
    struct mirror_wait *wait = arg;
    op_release(wait->save);
    run_release(wait->run);
    mem_free(wait);
}

int ckpt_run_await_mirror(ckpt_op **op, ckpt_run *run)
{
    REQUIRE(op);
    *op = NULL;
    TRY(check_mirrored(run));
    if (run_has_nodes(run) && !run->outcome_pending)
        TRY(settle_edits(run));
    settle_outcome(run, CKPT_FOREVER);
    struct mirror_wait *wait = mem_alloc(1, sizeof *wait);
    if (!wait)
        return CKPT_ENOMEM;
    *wait =
        (struct mirror_wait){run_retain(run), run->in_flight ? op_retain(run->in_flight) : NULL};
    return op_start(op, await_mirror, release_mirror_wait, wait);
}

static int await_own_part(ckpt_op *op, void *mirror)
{
    return mirror_await(mirror, &op_meter(op)->cancel);
}

static void release_nothing(void *arg)
{
    (void)arg;
}

/* No rank leaves while rank 0 may yet need its disk. If some are gone, nothing more can be whole.
 */
int mirror_await_at_close(ckpt_run *run)
{
    struct group *group = &run->group;
    bool is_together = run_has_nodes(run) && (run->saves > 0 || run->mirror);
    if (is_together)
        settle_edits(run); /* each disk keeps its own, if this fails */
    if (run_has_nodes(run) && group->broken->status != CKPT_OK)
        mirror_lose_patience(run->mirror);
    if (!is_together || !run->mirror || group->broken->status != CKPT_OK)
        return mirror_await(run->mirror, NULL);
    ckpt_op *op;
    struct failure own = {0};
    failure_keep(&own, op_start(&op, await_own_part, release_nothing, run->mirror));
    int rc = CKPT_OK;
    for (bool is_waiting = true; is_waiting && rc == CKPT_OK;) {
        is_waiting = op && !op_join(op, outcome_wait_next(run, 0, CKPT_FOREVER).ms);
        rc = group_any(group, &is_waiting);
    }
    if (rc != CKPT_OK)
        mirror_lose_patience(run->mirror);
    if (op && op_join(op, CKPT_FOREVER))
        failure_keep(&own, op_result(op));
    op_release(op);
    TRY(rc == CKPT_OK ? group_agree(group, failure_raise(&own)) : failure_raise(&own));
    if (rc == CKPT_OK && run->saves > 0)
        settle_edits(run); /* the disks drop what they kept only for the mirror */
    return CKPT_OK;
}

int ckpt_run_is_mirrored(unsigned *mirrored, ckpt_run *run, const char *id)
{
    REQUIRE(mirrored);
    REQUIRE(id);
    TRY(run_check(run));
    struct uid wanted;
    if (strlen(id) != 2 * sizeof wanted || !text_to_bytes(&wanted, sizeof wanted, id))
        return fail(CKPT_EINVAL, "\"%.100s\" is not a checkpoint's id", id);
    *mirrored = mirror_has(run->mirror, wanted);
    return CKPT_OK;
}

int ckpt_run_mirror_lag(ckpt_mirror_lag *lag, ckpt_run *run)
{
    REQUIRE(lag);
    TRY(check_mirrored(run));
    if (!run->mirror || run->group.comm.rank != 0)
        return fail(CKPT_EINVAL, "only rank 0 of a run that can write knows the mirror's lag");
    ckpt_mirror_lag found = {0};
    TRY(mirror_lag(&found, run->mirror));
    return options_fill(lag, &found, sizeof found, "ckpt_mirror_lag");
}
