/* The part of a save that training waits for: laying out its data, starting its thread, and copying
 * the data into the ring.
 *
 * The thread starts before the copy, since a ring that is smaller than the state has room only as
 * the encoders drain it. A refused save starts its thread too, which tells the other ranks. */
#include "engine/save/capture.h"

#include "engine/store/warnings.h"

#include <assert.h>

enum {
    BLOCKING_RING_BYTES = 256 << 20
};

static int provide_ring(ckpt_save *save, size_t limit)
{
    ckpt_run *run = save->run;
    bool was_pageable = run->from_device.stream.is_pageable;
    int rc = stage_init(&save->stage, &save->plan, &save->dedup, &run->workspace, limit);
    if (rc == CKPT_OK)
        rc = from_device_prepare(&run->from_device, &save->stage, run->store->options.timeout_ms);
    if (rc != CKPT_OK)
        stage_free(&save->stage);
    else if (run->from_device.stream.is_pageable && !was_pageable)
        store_warn(run->store,
                   "CUDA refused to pin %.0f MiB, so saves from the GPU hold training for longer; "
                   "a lower `staging_bytes` needs less",
                   (double)run->workspace.ring.size / MIB);
    return rc;
}

/* A blocking save reads host memory in place, unless the ring is to keep it for the next save's
 * deltas. What it cannot reach there passes through a ring of modest size. */
int capture_lay_out(ckpt_save *save)
{
    assert(save->state == SAVE_DESCRIBING);
    ckpt_run *run = save->run;
    if (run_is_blind(run)) {
        save->state = SAVE_IN_PLACE;
        return CKPT_OK;
    }
    if (run_gathers(run))
        TRY(gather_assign(&save->gather, &save->plan));
    save->plan.keeps_bases = store_saves_deltas(run->store) && run_is_job(run) && !run_gathers(run);
    TRY(plan_cut(&save->plan));
    size_t limit = run->workspace.ring_limit;
    if ((save->flags & CKPT_SAVE_BLOCKING) &&
        (!save->plan.keeps_bases || save->plan.device_context.cuda)) {
        if (!save->plan.device_context.cuda && !run_gathers(run)) {
            save->state = SAVE_IN_PLACE;
            return CKPT_OK;
        }
        limit = min_u64(limit, max_u64(run->workspace.ring.size, BLOCKING_RING_BYTES));
    }
    TRY(provide_ring(save, limit));
    save->state = SAVE_STAGED;
    return CKPT_OK;
}

static int write_in_background(ckpt_op *op, void *arg)
{
    return save_write(arg, op);
}

static int start_writing(ckpt_save *save)
{
    save->references++;
    ckpt_run *run = save->run;
    run->outcome_pending = run_has_nodes(run);
    int rc = (run_has_nodes(run) ? op_start_share : op_start)(&run->in_flight, write_in_background,
                                                              save_release, save);
    if (rc != CKPT_OK)
        capture_stop(save);
    return rc;
}

/* A failed capture fails the operation, which is where every rank hears of it. */
static int capture_directly(ckpt_save *save)
{
    ckpt_run *run = save->run;
    const struct plan *plan = &save->plan;
    bool copies = save->state == SAVE_STAGED;
    if (copies)
        from_device_start(&run->from_device, &save->stage);
    TRY(start_writing(save));
    if (copies)
        stage_capture(&save->stage, !(save->flags & CKPT_SAVE_BLOCKING));
    /* A fence that fails has waited for the copy itself, so the save is valid. */
    if (!copies || (save->flags & CKPT_SAVE_BLOCKING))
        op_join_work(run->in_flight, CKPT_FOREVER);
    else if (plan->prompt_batches > plan->host_batches)
        from_device_fence(&run->from_device, COPIES_PROMPT_QUEUED, plan->device_context.stream);
    return CKPT_OK;
}

/* The writers write while the data arrives, but no rank finishes its part until all have agreed
 * that they sent what they should. They hear of a failure here, and not from the operation. */
static int capture_by_gather(ckpt_save *save)
{
    ckpt_run *run = save->run;
    struct stage *stage = save_ring(save);
    if (stage)
        stage_hold(stage);
    struct failure result = {0};
    int rc = run_is_blind(run) ? op_stand_in(&run->in_flight) : start_writing(save);
    rc = gather_move(&save->gather, stage, rc == CKPT_OK ? save_check(save) : rc);
    if (failure_keep(&result, rc) == CKPT_OK) {
        if (stage)
            stage_approve(stage);
        run->outcome_pending = run->part_count < run->group.comm.world_size;
        if (save->flags & CKPT_SAVE_BLOCKING)
            run_join(run);
        return CKPT_OK;
    }
    if (stage)
        stage_fail(stage, rc);
    if (run->in_flight && run_is_blind(run))
        op_conclude(run->in_flight, rc, "");
    if (run->in_flight) {
        /* Rank 0 may be waiting for us in a collective, so we must not wait for its outcome. */
        if (run->gather.window.broken.status != CKPT_OK && !group_leads(&run->group))
            ckpt_op_cancel(run->in_flight);
        op_mark_seen(run->in_flight);
        op_detach(run->in_flight, run->store->storage);
    }
    return failure_raise(&result);
}

int capture_run(ckpt_save *save)
{
    assert(save->state != SAVE_DESCRIBING);
    return run_gathers(save->run) ? capture_by_gather(save) : capture_directly(save);
}
