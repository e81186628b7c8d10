/* Noting a commit in the job's history, and telling the mirror and the application. */
#include "engine/run/committed.h"

#include "engine/state/retention.h"

static void remember(ckpt_run *run, const struct save_request *request)
{
    const struct summary *summary = &request->description.summary;
    if (run->group.comm.rank == 0)
        job_policy_observe(&run->job_policy, run->history, run->name, true);
    if (!run_is_job(run))
        return;
    /* Saving an earlier step again does not take the job back to it. */
    if (!uid_is_set(request->same_step) || summary->step >= run->job.last_step) {
        run->job.last_step = summary->step;
        run->job.last = summary->id;
    }
    run->job.has_saved = true;
    run->job.lineage = summary->lineage;
    run->last_save = request->save;
    uint64_t number;
    if (run->group.comm.rank == 0 && log_last_read(&number, &run->history->log, NULL) == CKPT_OK)
        run->active_at = number;
}

struct commit_notice {
    const struct save_request *request;
    ckpt_list *list; /* the checkpoint, then the best one */
    ckpt_commit_event event;
};

static int look_at_commit(void *arg, struct state *state)
{
    struct commit_notice *notice = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, notice->request->description.run));
    const struct checkpoint_state *checkpoint =
        run ? run_find(run, notice->request->description.summary.id) : NULL;
    if (!checkpoint)
        return fail(CKPT_ENOTFOUND, "the store was replaced");
    TRY(list_add(notice->list, run, checkpoint));
    const ckpt_rule *rule = policy_best_rule(run->policy, NULL);
    struct ranking best = {0};
    int rc = rule ? retention_rank(&best, run, rule) : CKPT_OK;
    if (rc == CKPT_OK && rule && best.count > 0) {
        notice->event.best_value = best.items[0].value;
        notice->event.best_count = best.count;
        notice->event.best_metric = arena_strdup(&notice->list->arena, rule->metric);
        rc = notice->event.best_metric
                 ? list_add(notice->list, run, run_find(run, best.items[0].summary->id))
                 : CKPT_ENOMEM;
    }
    VEC_FREE(&best);
    return rc;
}

static void notify(const ckpt_run *run, const struct save_request *request, ckpt_op *op,
                   int64_t submitted_us)
{
    struct commit_notice notice = {.request = request,
                                   .event.removed_count = request->removed_count};
    if (list_new(&notice.list) == CKPT_OK &&
        log_look_from(&run->history->log, 0, look_at_commit, &notice, NULL) == CKPT_OK) {
        if (*request->description.metadata)
            notice.list->checkpoints.items[0].info.metadata = request->description.metadata;
        notice.event.saved = ckpt_list_get(notice.list, 0);
        notice.event.best = ckpt_list_get(notice.list, 1);
        uint64_t stall_us = op_meter(op)->stall_us; /* 0 while the caller is still held */
        notice.event.elapsed_us = (uint64_t)(clock_steady_us() - submitted_us);
        notice.event.stall_us = stall_us ? stall_us : notice.event.elapsed_us;
        run->options.on_commit(run->options.on_commit_arg, &notice.event);
    } else {
        store_warn(run->store, "the commit callback was not called: %s", ckpt_error_message());
    }
    ckpt_list_free(notice.list);
}

void run_note_commit(ckpt_run *run, const struct save_request *request, ckpt_op *op,
                     int64_t submitted_us)
{
    remember(run, request);
    mirror_wake(run->mirror);
    if (run->group.comm.rank == 0 && run->options.on_commit)
        notify(run, request, op, submitted_us);
}
