/* Each append does the first thing in which the disk's log still differs from the history. */
#include "engine/nodes/converge.h"

#include "engine/nodes/history.h"
#include "engine/state/admission.h"
#include "engine/store/change.h"
#include "engine/store/lookup.h"
#include "engine/store/marker.h"

struct convergence {
    struct nodes *nodes;
    uint64_t generation;
    struct history_report policy;
    ckpt_list *history;
    struct map by_id;
    uint64_t number; /* of the record in hand */
    bool has_appended, has_committed;
};

static const struct list_item *in_history(const struct convergence *convergence,
                                          const struct checkpoint_state *checkpoint)
{
    return map_get(&convergence->by_id, &checkpoint->summary.id, sizeof(struct uid));
}

static void compose_drop(struct record *record, struct uid save, int status, const char *message)
{
    record->kind = RECORD_ABORT;
    record->save = save;
    record->status = status;
    record->message = message;
}

static bool has_child(const struct convergence *convergence, struct uid id)
{
    VEC_EACH (item, &convergence->history->checkpoints)
        if (uid_equal(item->description.summary.parent, id))
            return true;
    return false;
}

/* Oldest first, since a commit supersedes the held saves before it. One that the policy does not
 * keep still leaves its summary if it is a parent, for later jobs to trace descent by. */
static int compose_held(struct record *record, struct convergence *convergence,
                        const struct run_state *run)
{
    const struct checkpoint_state *first = NULL;
    VEC_EACH (held, &run->held_saves) {
        const struct list_item *item =
            summary_is_share(&held->summary) ? in_history(convergence, held) : NULL;
        if (item && !summary_is_share(&item->description.summary) &&
            (!first || summary_is_after(&first->summary, &held->summary)))
            first = held;
    }
    if (!first)
        return CKPT_OK;
    const struct list_item *item = in_history(convergence, first);
    bool is_removed = item->info.state == CKPT_STATE_REMOVED;
    if (is_removed && !has_child(convergence, first->summary.id)) {
        compose_drop(record, first->references.save, CKPT_ECANCELED, "the policy does not keep it");
        return CKPT_OK;
    }
    record->kind = RECORD_COMMIT;
    record->save = first->references.save;
    record->description = item->description;
    record->description.metadata = "";
    record->description.summary = first->summary;
    record->description.summary.metrics = item->description.summary.metrics;
    record->root = first->root;
    record->packs = first->references.packs;
    record->pack_count = first->references.pack_count;
    convergence->has_committed = true;
    TRY(is_removed ? record_add_id(record, first->summary.id) : CKPT_OK);
    return supersede_held_saves(run, record);
}

static int compose_labels(struct record *record, const struct convergence *convergence,
                          const struct run_state *run)
{
    VEC_EACH (checkpoint, &run->checkpoints) {
        const struct list_item *item =
            checkpoint_exists(checkpoint) ? in_history(convergence, checkpoint) : NULL;
        if (!item || item->info.state == CKPT_STATE_REMOVED)
            continue;
        if (!run_compose_labels(record, run, checkpoint, &item->description) &&
            item->has_diverged && !checkpoint->has_diverged)
            record->kind = RECORD_MIRROR;
        if (record->kind != RECORD_NONE)
            return record_add_id(record, checkpoint->summary.id);
    }
    return CKPT_OK;
}

static int compose_removal(struct record *record, const struct convergence *convergence,
                           const struct state *state, const struct run_state *run)
{
    VEC_EACH (checkpoint, &run->checkpoints) {
        const struct list_item *item =
            checkpoint_exists(checkpoint) ? in_history(convergence, checkpoint) : NULL;
        if (item && item->info.state == CKPT_STATE_REMOVED &&
            !state_is_base(state, checkpoint->summary.id))
            TRY(record_add_id(record, checkpoint->summary.id));
    }
    record->kind = record->id_count > 0 && state->broken_at == 0 ? RECORD_REMOVE : RECORD_NONE;
    return CKPT_OK;
}

static bool compose_policy(struct record *record, const struct history_report *policy,
                           const struct run_state *run)
{
    return run_compose_policy(record, run, policy->has_policy ? &policy->policy : NULL,
                              policy->has_job_policy ? &policy->job_policy : NULL);
}

static int compose_next(void *arg, struct state *state, struct record *record)
{
    struct convergence *convergence = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, convergence->nodes->run));
    convergence->has_appended = false;
    if (run->generation > convergence->generation || nodes_see_any_edit(convergence->nodes, run))
        return CKPT_OK;
    record->run = convergence->nodes->run;
    if (!compose_policy(record, &convergence->policy, run))
        TRY(compose_held(record, convergence, run));
    if (record->kind == RECORD_NONE)
        TRY(compose_labels(record, convergence, run));
    if (record->kind == RECORD_NONE)
        TRY(run_compose_untag(record, run, &convergence->policy.deleted_tags));
    if (record->kind == RECORD_NONE)
        TRY(compose_removal(record, convergence, state, run));
    convergence->has_appended = record->kind != RECORD_NONE;
    convergence->number = record->number;
    return CKPT_OK;
}

static int look_at_policy(void *arg, struct state *state)
{
    struct convergence *convergence = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, convergence->nodes->run));
    return history_report_run(&convergence->policy, run);
}

static int converge(struct convergence *convergence)
{
    struct nodes *nodes = convergence->nodes;
    TRY(log_look(&nodes->history->log, look_at_policy, convergence, NULL));
    TRY(list_run(&convergence->history, nodes->history, nodes->run, CKPT_LIST_REMOVED, NULL));
    VEC_EACH (item, &convergence->history->checkpoints)
        TRY(map_put(&convergence->by_id, &item->description.summary.id, sizeof(struct uid), item));
    do {
        TRY(store_append(nodes->disk, compose_next, convergence, NULL));
        nodes->counted_at = convergence->has_appended ? convergence->number : nodes->counted_at;
    } while (convergence->has_appended);
    return CKPT_OK;
}

int converge_disk(struct nodes *nodes, uint64_t generation)
{
    struct convergence convergence = {.nodes = nodes, .generation = generation};
    struct failure result = {0};
    failure_keep(&result, converge(&convergence));
    if (convergence.has_committed && result.status == CKPT_OK)
        marker_note_commits(nodes->disk, true, NULL);
    store_after_change(nodes->disk);
    history_report_free(&convergence.policy);
    ckpt_list_free(convergence.history);
    map_free(&convergence.by_id);
    return failure_raise(&result);
}

static int compose_policy_alone(void *arg, struct state *state, struct record *record)
{
    const struct convergence *convergence = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, convergence->nodes->run));
    record->run = convergence->nodes->run;
    if (run->generation < convergence->generation && !nodes_see_new_policy(convergence->nodes, run))
        compose_policy(record, &convergence->policy, run);
    return CKPT_OK;
}

int converge_policy(struct nodes *nodes, uint64_t generation)
{
    struct convergence convergence = {.nodes = nodes, .generation = generation};
    int rc = log_look(&nodes->history->log, look_at_policy, &convergence, NULL);
    if (rc == CKPT_OK)
        rc = store_append(nodes->disk, compose_policy_alone, &convergence, NULL);
    history_report_free(&convergence.policy);
    return rc;
}

struct dropped_save {
    const char *run;
    struct uid save;
    const struct failure *cause;
};

static int compose_abort(void *arg, struct state *state, struct record *record)
{
    const struct dropped_save *dropped = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, dropped->run));
    record->run = dropped->run;
    if (run_find_held(run, dropped->save))
        compose_drop(record, dropped->save, dropped->cause->status, dropped->cause->message);
    return CKPT_OK;
}

int converge_abort(struct nodes *nodes, struct uid save, const struct failure *cause)
{
    return store_change(nodes->disk, compose_abort, &(struct dropped_save){nodes->run, save, cause},
                        NULL);
}
