#include "engine/store/hold.h"

#include "engine/state/refs.h"

#include <string.h>

struct hold_attempt {
    struct uid save;
    struct manifest_reader stored; /* closed if there is no root to read */
    struct pack_list packs;
    enum record_kind outcome;
};

/* Whether a checkpoint that was committed since the save began leaves no reason to hold it. */
static bool is_superseded(const struct state *now, const struct run_state *run,
                          const struct root *top)
{
    const struct open_save *open = state_find_open(now, top->save);
    for (size_t i = 0; run && i < run->checkpoints.count; i++) {
        const struct checkpoint_state *saved = &run->checkpoints.items[i];
        /* Without a begin record, another manifest of the same checkpoint may be the older one. */
        bool is_later = open ? saved->held.since > open->began_at
                             : !uid_equal(saved->facts.id, top->said.facts.id);
        if (is_later && summary_supersedes(&saved->facts, &top->said.facts))
            return true;
    }
    return false;
}

static int compose_give_up(void *arg, struct state *now, struct record *change)
{
    struct hold_attempt *job = arg;
    TRY(state_require_whole(now, "cleanup"));
    const struct root *top = job->stored.parts ? &job->stored.top : NULL;
    const struct open_save *open = state_find_open(now, job->save);
    struct run_state *run = NULL;
    if (top || open)
        TRY(state_find_run(&run, now, top ? top->said.run : open->run));
    enum save_status how = save_status_of(now, run, job->save);
    if (top && (open || how == SAVE_STATUS_UNKNOWN) && !is_superseded(now, run, top)) {
        change->kind = RECORD_HOLD;
        uncommitted_describe(change, &job->stored, &job->packs);
        change->said.metadata = "";
    } else if (open) {
        change->kind = RECORD_ABORT;
        change->run = open->run;
        change->save = open->save;
        bool fenced = open_save_is_fenced(open, run);
        change->status = fenced ? CKPT_ECONFLICT : CKPT_ETIMEDOUT;
        change->message = fenced ? "a newer job has taken over its run" : "its writer fell silent";
    }
    job->outcome = change->kind;
    return CKPT_OK;
}

int hold_or_abort(enum record_kind *outcome, ckpt_store *store, struct uid save,
                  const cancel_flag *cancel)
{
    struct hold_attempt job = {.save = save};
    int rc = manifest_reader_open_whole(&job.stored, store->io, save, NULL, cancel);
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT)
        rc = manifest_reader_list_packs(&job.packs, &job.stored);
    if (rc == CKPT_OK)
        rc = store_append(store, compose_give_up, &job, cancel);
    *outcome = job.outcome;
    VEC_FREE(&job.packs);
    manifest_reader_close(&job.stored);
    return rc;
}

struct search {
    ckpt_store *store;
    const cancel_flag *cancel;
};

static int hold_if_unknown(void *arg, struct manifest_reader *stored, enum save_status how,
                           bool known)
{
    (void)known;
    const struct search *job = arg;
    return how == SAVE_STATUS_UNKNOWN
               ? hold_or_abort(&(enum record_kind){0}, job->store, stored->top.save, job->cancel)
               : CKPT_OK;
}

int hold_unknown(ckpt_store *store, const struct object_list *found, const cancel_flag *cancel)
{
    return uncommitted_each(store, found, hold_if_unknown, &(struct search){store, cancel}, cancel);
}

struct unrecorded_filter {
    ckpt_store *store;
    uncommitted_fn visit;
    void *arg;
    const struct root *top;
    bool superseded;
};

static int look_for_successor(void *arg, struct state *now)
{
    struct unrecorded_filter *job = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->top->said.run));
    job->superseded = is_superseded(now, run, job->top);
    return CKPT_OK;
}

static int visit_if_unrecorded(void *arg, struct manifest_reader *stored, enum save_status how,
                               bool known)
{
    struct unrecorded_filter *job = arg;
    job->top = &stored->top;
    TRY(log_look_from(&job->store->log, 0, look_for_successor, job, NULL));
    return how == SAVE_STATUS_HELD || job->superseded ? CKPT_OK
                                                      : job->visit(job->arg, stored, how, known);
}

int hold_each_unrecorded(ckpt_store *store, const struct object_list *found, uncommitted_fn visit,
                         void *arg)
{
    struct unrecorded_filter job = {.store = store, .visit = visit, .arg = arg};
    return uncommitted_each(store, found, visit_if_unrecorded, &job, NULL);
}

struct request {
    ckpt_store *store;
    const char *address;
    struct run_name run;
};

static int hold_if_named(void *arg, struct manifest_reader *stored, enum save_status how,
                         bool known)
{
    (void)how, (void)known;
    const struct request *job = arg;
    const struct root *top = &stored->top;
    bool named = strcmp(top->said.run, job->run.text) == 0 &&
                 refs_names_save(job->address, &top->said.facts, top->save);
    return named ? hold_or_abort(&(enum record_kind){0}, job->store, top->save, NULL) : CKPT_OK;
}

int hold_named(ckpt_store *store, const char *address)
{
    struct request job = {.store = store, .address = address, .run = refs_run_name(address)};
    struct object_list found = {0};
    int rc = object_list_read(&found, store->io, KEY_SAVES, NULL);
    if (rc == CKPT_OK)
        rc = hold_each_unrecorded(store, &found, hold_if_named, &job);
    VEC_FREE(&found.objects);
    return rc;
}
