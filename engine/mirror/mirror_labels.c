/* Each side is copied before the other is changed, so that nobody holds the locks of both logs. */
#include "engine/mirror/mirror_labels.h"

#include "engine/store/change.h"
#include "engine/store/lookup.h"

struct deletions {
    const char *run;
    struct arena arena;
    struct run_tags tags;
    bool has_appended;
};

static int look_at_deletions(void *arg, struct state *state)
{
    struct deletions *deletions = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, deletions->run));
    return run_tags_copy(&deletions->tags, &run->deleted_tags, &deletions->arena);
}

static int compose_untag(void *arg, struct state *state, struct record *record)
{
    struct deletions *deletions = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, deletions->run));
    TRY(run_compose_untag(record, run, &deletions->tags));
    deletions->has_appended = record->kind != RECORD_NONE;
    return CKPT_OK;
}

static int send_deletions(ckpt_store *history, ckpt_store *remote, const char *run,
                          const cancel_flag *cancel)
{
    struct deletions deletions = {.run = run};
    int rc = log_look(&history->log, look_at_deletions, &deletions, cancel);
    for (bool more = deletions.tags.count > 0; rc == CKPT_OK && more; more = deletions.has_appended)
        rc = store_append(remote, compose_untag, &deletions, cancel);
    VEC_FREE(&deletions.tags);
    arena_free(&deletions.arena);
    return rc;
}

struct scores {
    const char *run;
    ckpt_list *mirrored;
    const struct summary *next;
};

static int look_at_scores(void *arg, struct state *state)
{
    struct scores *scores = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, scores->run));
    VEC_EACH (checkpoint, &run->checkpoints)
        if (checkpoint->summary.metrics.count > 0)
            TRY(list_add(scores->mirrored, run, checkpoint));
    return CKPT_OK;
}

static int compose_metrics(void *arg, struct state *state, struct record *record)
{
    const struct scores *scores = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, scores->run));
    const struct checkpoint_state *own = run_find(run, scores->next->id);
    if (!own || !checkpoint_exists(own))
        return CKPT_OK;
    record->metrics = scores->next->metrics;
    TRY(metrics_merge(&record->metrics, own->summary.metrics, &record->arena));
    record->kind = record->metrics.count > own->summary.metrics.count ? RECORD_UPDATE : RECORD_NONE;
    record->run = scores->run;
    return record_add_id(record, own->summary.id);
}

static int take_metrics(ckpt_store *history, ckpt_store *remote, const char *run,
                        const cancel_flag *cancel)
{
    struct scores scores = {.run = run};
    TRY(list_new(&scores.mirrored));
    int rc = log_look_from(&remote->log, 0, look_at_scores, &scores, cancel);
    for (size_t i = 0; rc == CKPT_OK && i < scores.mirrored->checkpoints.count; i++) {
        scores.next = &scores.mirrored->checkpoints.items[i].description.summary;
        rc = store_append(history, compose_metrics, &scores, cancel);
    }
    ckpt_list_free(scores.mirrored);
    return rc;
}

int mirror_labels_reconcile(ckpt_store *history, ckpt_store *remote, const char *run,
                            bool takes_metrics, const cancel_flag *cancel)
{
    TRY(send_deletions(history, remote, run, cancel));
    return takes_metrics ? take_metrics(history, remote, run, cancel) : CKPT_OK;
}
