#include "engine/store/lookup.h"

#include "engine/store/catalog_sync.h"
#include "engine/store/damage_recheck.h"

#include <inttypes.h>

struct list_query {
    ckpt_store *store;
    ckpt_list *list;
    const char *name; /* of a run, or an address */
    const char *attachment;
    unsigned flags;
    bool is_current; /* the log has just been read */
};

static int add_run(struct list_query *job, const struct run_state *run)
{
    VEC_EACH (saved, &run->checkpoints)
        if (checkpoint_exists(saved) || (job->flags & CKPT_LIST_REMOVED))
            TRY(list_add(job->list, run, saved));
    VEC_EACH (attached, &run->attachments)
        if (checkpoint_exists(attached) && (job->flags & LIST_ATTACHMENTS))
            TRY(list_add(job->list, run, attached));
    return CKPT_OK;
}

static int look_at_runs(void *arg, struct state *now)
{
    struct list_query *job = arg;
    if (state_require_whole(now, "a complete list") != CKPT_OK)
        store_warn(job->store, "%s", ckpt_error_message());
    if (job->name) {
        struct run_state *run;
        TRY(refs_find_run(&run, now, job->name));
        return add_run(job, run);
    }
    TRY(state_open_all(now));
    VEC_EACH (slot, &now->runs)
        TRY(add_run(job, &(*slot)->run));
    return CKPT_OK;
}

void list_warn_of_fallback(ckpt_store *store, const char *address, const struct resolved_ref *found)
{
    const struct checkpoint_state *last = run_last(found->run, false);
    if (refs_is_latest(address) && last != found->saved)
        store_warn(store, "%s@%" PRId64 " is damaged, so the latest checkpoint is step %" PRId64,
                   found->run->name, last->facts.step, found->saved->facts.step);
    if (found->in_doubt)
        store_warn(store,
                   "the store's log is damaged, so if %s was saved more than once, this may not be "
                   "its last save: run `chunkpoint repair`",
                   address);
}

static int look_at_address(void *arg, struct state *now)
{
    struct list_query *job = arg;
    bool removed_too = job->attachment || (job->flags & CKPT_LIST_REMOVED);
    struct resolved_ref found;
    TRY(refs_resolve(&found, now, job->name,
                     store_ref_flags(job->store, removed_too ? REF_REMOVED_TOO : 0)));
    list_warn_of_fallback(job->store, job->name, &found);
    if (job->attachment)
        TRY(refs_find_attachment(&found, job->attachment));
    return list_add(job->list, found.run, found.saved);
}

int list_read_metadata(ckpt_list *list, ckpt_store *store, unsigned flags)
{
    if (!(flags & CKPT_LIST_METADATA))
        return CKPT_OK;
    VEC_EACH (one, &list->checkpoints) {
        TRY(metadata_read(&one->said.metadata, store->io, one->metadata_at, one->said.facts.id,
                          one->save, &list->memory));
        one->info.metadata = *one->said.metadata ? one->said.metadata : NULL;
    }
    return CKPT_OK;
}

static int make_list(ckpt_list **out, struct list_query *job, log_look_fn look,
                     const cancel_flag *cancel)
{
    TRY(list_new(&job->list));
    int rc = log_look_from(&job->store->log, job->is_current ? 0 : UINT64_MAX, look, job, cancel);
    if (rc == CKPT_OK)
        rc = list_read_metadata(job->list, job->store, job->flags);
    if (rc == CKPT_OK)
        *out = job->list;
    else
        ckpt_list_free(job->list);
    return rc;
}

int list_store(ckpt_list **out, ckpt_store *store, const char *run, unsigned flags,
               const cancel_flag *cancel)
{
    return make_list(out, &(struct list_query){.store = store, .name = run, .flags = flags},
                     look_at_runs, cancel);
}

int list_run(ckpt_list **out, ckpt_store *store, const char *run, unsigned flags,
             const cancel_flag *cancel)
{
    int rc = list_store(out, store, run, flags, cancel);
    return rc == CKPT_ENOTFOUND ? list_new(out) : rc;
}

int list_resolve(ckpt_list **out, ckpt_store *store, const char *address, const char *attachment,
                 unsigned flags)
{
    struct list_query job = {.store = store,
                             .name = address,
                             .attachment = attachment,
                             .flags = flags,
                             .is_current = true};
    TRY(damage_recheck_for(store, address));
    return make_list(out, &job, look_at_address, NULL);
}

int list_check_arguments(ckpt_list **list, const ckpt_store *store, unsigned flags)
{
    REQUIRE(list);
    *list = NULL;
    TRY(store_check(store));
    return flags_check(flags, CKPT_LIST_REMOVED | CKPT_LIST_METADATA);
}

int ckpt_store_list(ckpt_list **list, ckpt_store *store, const char *run, unsigned flags)
{
    TRY(list_check_arguments(list, store, flags));
    TRY(list_store(list, store, run, flags, NULL));
    catalog_sync_restore(store);
    return CKPT_OK;
}

int ckpt_store_resolve(ckpt_list **list, ckpt_store *store, const char *address, unsigned flags)
{
    TRY(list_check_arguments(list, store, flags));
    REQUIRE(address);
    return list_resolve(list, store, address, NULL, flags);
}
