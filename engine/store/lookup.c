/* Listing a store's checkpoints, and resolving an address to one. */
#include "engine/store/lookup.h"

#include "base/table.h"
#include "engine/state/run_patterns.h"
#include "engine/store/catalog_sync.h"
#include "engine/store/damage_recheck.h"

#include <inttypes.h>
#include <string.h>

struct list_query {
    ckpt_store *store;
    ckpt_list *list;
    const char *name; /* of a run, or an address */
    const char *attachment;
    unsigned flags;
    bool is_current; /* the log has just been read */
};

static int add_run(struct list_query *query, const struct run_state *run)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        if (checkpoint_exists(checkpoint) || (query->flags & CKPT_LIST_REMOVED))
            TRY(list_add(query->list, run, checkpoint));
    VEC_EACH (attached, &run->attachments)
        if (checkpoint_exists(attached) && (query->flags & LIST_ATTACHMENTS))
            TRY(list_add(query->list, run, attached));
    return CKPT_OK;
}

static void warn_if_incomplete(ckpt_store *store, const struct state *state)
{
    if (state_require_undamaged(state, "a complete list") != CKPT_OK)
        store_warn(store, "%s", ckpt_error_message());
}

static int look_at_runs(void *arg, struct state *state)
{
    struct list_query *query = arg;
    warn_if_incomplete(query->store, state);
    if (query->name && !(query->flags & CKPT_LIST_PATTERN)) {
        struct run_state *run;
        TRY(refs_find_run(&run, state, query->name));
        return add_run(query, run);
    }
    struct matched_runs runs = {0};
    int rc = runs_match(&runs, state, query->name);
    VEC_EACH (run, &runs)
        rc = rc == CKPT_OK ? add_run(query, *run) : rc;
    VEC_FREE(&runs);
    return rc;
}

void list_warn_of_fallback(ckpt_store *store, const char *address,
                           const struct resolved_ref *resolved)
{
    const struct checkpoint_state *last = run_last(resolved->run, false);
    if (refs_is_latest(address) && last != resolved->checkpoint)
        store_warn(store, "%s@%" PRId64 " is damaged, so the latest checkpoint is step %" PRId64,
                   resolved->run->name, last->summary.step, resolved->checkpoint->summary.step);
    if (resolved->in_doubt)
        store_warn(store,
                   "the store's log is damaged, so if %s was saved more than once, this may not be "
                   "its last save: run `chunkpoint repair`",
                   address);
}

static unsigned ref_flags(const struct list_query *query)
{
    bool removed_too = query->attachment || (query->flags & CKPT_LIST_REMOVED);
    return store_ref_flags(query->store, removed_too ? REF_REMOVED_TOO : 0);
}

static int add_resolved(struct list_query *query, struct resolved_ref *resolved)
{
    list_warn_of_fallback(query->store, query->name, resolved);
    if (query->attachment)
        TRY(refs_find_attachment(resolved, query->attachment));
    return list_add(query->list, resolved->run, resolved->checkpoint);
}

static int look_at_address(void *arg, struct state *state)
{
    struct list_query *query = arg;
    struct resolved_ref resolved;
    TRY(runs_resolve(&resolved, state, query->name, ref_flags(query)));
    return add_resolved(query, &resolved);
}

static int look_at_ref_of_each(void *arg, struct state *state)
{
    struct list_query *query = arg;
    struct resolved_refs each = {0};
    int rc = runs_resolve_each(&each, state, query->name, ref_flags(query));
    VEC_EACH (resolved, &each)
        rc = rc == CKPT_OK ? add_resolved(query, resolved) : rc;
    VEC_FREE(&each);
    return rc;
}

int list_read_metadata(ckpt_list *list, ckpt_store *store, unsigned flags)
{
    if (!(flags & CKPT_LIST_METADATA))
        return CKPT_OK;
    VEC_EACH (item, &list->checkpoints)
        TRY(list_item_read_metadata(item, store, &list->arena));
    return CKPT_OK;
}

static int make_list(ckpt_list **out, struct list_query *query, log_look_fn look,
                     const cancel_flag *cancel)
{
    TRY(list_new(&query->list));
    int rc =
        log_look_from(&query->store->log, query->is_current ? 0 : UINT64_MAX, look, query, cancel);
    if (rc == CKPT_OK)
        rc = list_read_metadata(query->list, query->store, query->flags);
    if (rc == CKPT_OK)
        *out = query->list;
    else
        ckpt_list_free(query->list);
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

struct stored_query {
    ckpt_list *list;
    const char *run;
    struct uid id;
};

static int look_for_stored(void *arg, struct state *state)
{
    const struct stored_query *query = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, query->run));
    const struct checkpoint_state *stored = run_find_stored(run, query->id);
    return stored ? list_add(query->list, run, stored) : CKPT_OK;
}

int list_stored(ckpt_list **out, ckpt_store *store, const char *run, struct uid id,
                const cancel_flag *cancel)
{
    TRY(list_new(out));
    return log_look(&store->log, look_for_stored, &(struct stored_query){*out, run, id}, cancel);
}

int list_resolve(ckpt_list **out, ckpt_store *store, const char *address, const char *attachment,
                 unsigned flags)
{
    struct list_query query = {.store = store,
                               .name = address,
                               .attachment = attachment,
                               .flags = flags,
                               .is_current = true};
    TRY(damage_recheck_for(store, address));
    return make_list(out, &query, flags & CKPT_LIST_PATTERN ? look_at_ref_of_each : look_at_address,
                     NULL);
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
    TRY(list_check_arguments(list, store, flags & ~(unsigned)CKPT_LIST_PATTERN));
    if (flags & CKPT_LIST_PATTERN && run && strchr(run, '@'))
        return list_resolve(list, store, run, NULL, flags);
    TRY(list_store(list, store, run, flags, NULL));
    catalog_sync_restore(store);
    return CKPT_OK;
}

struct name_query {
    ckpt_store *store;
    ckpt_table *table;
    const char *pattern;
};

static int look_at_names(void *arg, struct state *state)
{
    const struct name_query *query = arg;
    warn_if_incomplete(query->store, state);
    struct matched_runs runs = {0};
    int rc = runs_match(&runs, state, query->pattern);
    VEC_EACH (run, &runs)
        table_add_text(query->table, (*run)->name);
    VEC_FREE(&runs);
    return rc == CKPT_OK ? table_status(query->table) : rc;
}

int ckpt_store_runs(ckpt_table **table, ckpt_store *store, const char *pattern)
{
    REQUIRE(table);
    *table = NULL;
    TRY(store_check(store));
    struct name_query query = {.store = store, .pattern = pattern};
    TRY(table_new(&query.table, (const char *const[]){"run"}, 1));
    int rc = log_look(&store->log, look_at_names, &query, NULL);
    if (rc == CKPT_OK)
        *table = query.table;
    else
        ckpt_table_free(query.table);
    return rc;
}

int ckpt_store_resolve(ckpt_list **list, ckpt_store *store, const char *address, unsigned flags)
{
    TRY(list_check_arguments(list, store, flags));
    REQUIRE(address);
    return list_resolve(list, store, address, NULL, flags);
}
