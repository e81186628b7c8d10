/* Finding the saves to hold, and composing their hold or abort records. */
#include "engine/store/hold.h"

#include "engine/state/refs.h"

#include <string.h>

struct hold_attempt {
    struct uid save;
    struct manifest_reader manifest; /* closed if there is no root to read */
    struct pack_list packs;
    enum record_kind outcome;
};

/* Whether a checkpoint that was committed since the save began leaves no reason to hold it. */
static bool is_superseded(const struct state *state, const struct run_state *run,
                          const struct root *root)
{
    const struct open_save *open = state_find_open(state, root->save);
    for (size_t i = 0; run && i < run->checkpoints.count; i++) {
        const struct checkpoint_state *checkpoint = &run->checkpoints.items[i];
        /* Without a begin record, another manifest of the same checkpoint may be the older one. */
        bool is_later = open ? checkpoint->references.since > open->began_at
                             : !uid_equal(checkpoint->summary.id, root->description.summary.id);
        if (is_later && summary_supersedes(&checkpoint->summary, &root->description.summary))
            return true;
    }
    return false;
}

static int compose_give_up(void *arg, struct state *state, struct record *record)
{
    struct hold_attempt *attempt = arg;
    TRY(state_require_undamaged(state, "cleanup"));
    const struct root *root = attempt->manifest.parts ? &attempt->manifest.root : NULL;
    const struct open_save *open = state_find_open(state, attempt->save);
    struct run_state *run = NULL;
    if (root || open)
        TRY(state_find_run(&run, state, root ? root->description.run : open->run));
    enum save_status status = save_status_of(state, run, attempt->save);
    if (root && (open || status == SAVE_STATUS_UNKNOWN) && !is_superseded(state, run, root)) {
        record->kind = RECORD_HOLD;
        uncommitted_describe(record, &attempt->manifest, &attempt->packs);
        record->description.metadata = "";
    } else if (open) {
        record->kind = RECORD_ABORT;
        record->run = open->run;
        record->save = open->save;
        bool fenced = open_save_is_fenced(open, run);
        record->status = fenced ? CKPT_ECONFLICT : CKPT_ETIMEDOUT;
        record->message = fenced ? "a newer job has taken over its run" : "its writer fell silent";
    }
    attempt->outcome = record->kind;
    return CKPT_OK;
}

int hold_or_abort(enum record_kind *outcome, ckpt_store *store, struct uid save,
                  const cancel_flag *cancel)
{
    struct hold_attempt attempt = {.save = save};
    int rc = manifest_reader_open_whole(&attempt.manifest, store->storage, save, NULL, cancel);
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT)
        rc = manifest_reader_list_packs(&attempt.packs, &attempt.manifest);
    if (rc == CKPT_OK)
        rc = store_append(store, compose_give_up, &attempt, cancel);
    *outcome = attempt.outcome;
    VEC_FREE(&attempt.packs);
    manifest_reader_close(&attempt.manifest);
    return rc;
}

struct search {
    ckpt_store *store;
    const cancel_flag *cancel;
};

static int hold_if_unknown(void *arg, struct manifest_reader *manifest, enum save_status status,
                           bool known)
{
    (void)known;
    const struct search *search = arg;
    return status == SAVE_STATUS_UNKNOWN ? hold_or_abort(&(enum record_kind){0}, search->store,
                                                         manifest->root.save, search->cancel)
                                         : CKPT_OK;
}

int hold_unknown(ckpt_store *store, const struct object_list *objects, const cancel_flag *cancel)
{
    return uncommitted_each(store, objects, hold_if_unknown, &(struct search){store, cancel},
                            cancel);
}

struct unrecorded_filter {
    ckpt_store *store;
    uncommitted_fn visit;
    void *arg;
    const struct root *root;
    bool superseded;
};

static int look_for_successor(void *arg, struct state *state)
{
    struct unrecorded_filter *filter = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, filter->root->description.run));
    filter->superseded = is_superseded(state, run, filter->root);
    return CKPT_OK;
}

static int visit_if_unrecorded(void *arg, struct manifest_reader *manifest, enum save_status status,
                               bool known)
{
    struct unrecorded_filter *filter = arg;
    filter->root = &manifest->root;
    TRY(log_look_from(&filter->store->log, 0, look_for_successor, filter, NULL));
    return status == SAVE_STATUS_HELD || filter->superseded
               ? CKPT_OK
               : filter->visit(filter->arg, manifest, status, known);
}

int hold_each_unrecorded(ckpt_store *store, const struct object_list *objects, uncommitted_fn visit,
                         void *arg)
{
    struct unrecorded_filter filter = {.store = store, .visit = visit, .arg = arg};
    return uncommitted_each(store, objects, visit_if_unrecorded, &filter, NULL);
}

struct request {
    ckpt_store *store;
    const char *address;
    struct run_name run;
};

static int hold_if_named(void *arg, struct manifest_reader *manifest, enum save_status status,
                         bool known)
{
    (void)status, (void)known;
    const struct request *request = arg;
    const struct root *root = &manifest->root;
    bool named = strcmp(root->description.run, request->run.text) == 0 &&
                 refs_names_save(request->address, &root->description.summary, root->save);
    return named ? hold_or_abort(&(enum record_kind){0}, request->store, root->save, NULL)
                 : CKPT_OK;
}

int hold_named(ckpt_store *store, const char *address)
{
    struct request request = {.store = store, .address = address, .run = refs_run_name(address)};
    struct object_list objects = {0};
    int rc = object_list_read(&objects, store->storage, KEY_SAVES, NULL);
    if (rc == CKPT_OK)
        rc = hold_each_unrecorded(store, &objects, hold_if_named, &request);
    VEC_FREE(&objects.objects);
    return rc;
}
