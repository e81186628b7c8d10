/* What a job asks about its run's mirror: how far behind it is, and when it has caught up. */
#include "engine/run/blind.h"
#include "engine/run/run.h"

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
    blind_tell_outcome(run, CKPT_FOREVER);
    struct mirror_wait *wait = mem_alloc(1, sizeof *wait);
    if (!wait)
        return CKPT_ENOMEM;
    *wait =
        (struct mirror_wait){run_retain(run), run->in_flight ? op_retain(run->in_flight) : NULL};
    return op_start(op, await_mirror, release_mirror_wait, wait);
}

int ckpt_run_mirror_lag(ckpt_mirror_lag *lag, ckpt_run *run)
{
    REQUIRE(lag);
    TRY(check_mirrored(run));
    if (!run->mirror)
        return fail(CKPT_EINVAL, "only rank 0 of a run that can write knows the mirror's lag");
    ckpt_mirror_lag found = {0};
    TRY(mirror_lag(&found, run->mirror));
    return options_fill(lag, &found, sizeof found, "ckpt_mirror_lag");
}
