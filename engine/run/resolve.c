/* Resolving refs and listing checkpoints over a run's store and its mirror. */
#include "engine/run/resolve.h"

#include "engine/store/damage_recheck.h"
#include "engine/store/lookup.h"

#include <string.h>

char *run_address(const ckpt_run *run, const char *ref)
{
    ref = ref ? ref : "latest";
    /* A metric's name may hold an '@' too. */
    bool names_run = strchr(ref, '@') && strncmp(ref, "best:", strlen("best:")) != 0;
    return names_run ? mem_strdup(ref) : mem_format("%s@%s", run->name, ref);
}

void resolution_free(struct resolution *resolution)
{
    ckpt_list_free(resolution->list);
    *resolution = (struct resolution){0};
}

struct resolver {
    ckpt_run *run;
    const char *address; /* or NULL for the newest */
    unsigned ref_flags;
    ckpt_state wanted;
    const struct map *passed;
    struct resolution best, offered;
    bool all_damaged; /* the last store was read, but has no whole checkpoint to be "latest" */
    bool settled;
};

static int offer(struct resolver *resolver, const struct run_state *run,
                 const struct checkpoint_state *checkpoint)
{
    TRY(list_new(&resolver->offered.list));
    return list_add(resolver->offered.list, run, checkpoint);
}

static int look_at_address(void *arg, struct state *state)
{
    struct resolver *resolver = arg;
    struct resolved_ref resolved;
    int rc = refs_resolve(&resolved, state, resolver->address,
                          store_ref_flags(resolver->run->store, resolver->ref_flags));
    resolver->all_damaged =
        rc == CKPT_ECORRUPT && resolved.run && resolved.run->checkpoints.count > 0;
    TRY(rc);
    list_warn_of_fallback(resolver->run->store, resolver->address, &resolved);
    resolver->offered.score = resolved.score;
    return offer(resolver, resolved.run, resolved.checkpoint);
}

static int look_at_newest(void *arg, struct state *state)
{
    struct resolver *resolver = arg;
    if (!(store_ref_flags(resolver->run->store, 0) & REF_FORCE))
        TRY(state_require_undamaged(state, "a resume, unless forced,"));
    struct run_state *run;
    TRY(state_find_run(&run, state, resolver->run->name));
    for (size_t i = run ? run->checkpoints.count : 0; i-- > 0;) {
        const struct checkpoint_state *checkpoint = &run->checkpoints.items[i];
        if (checkpoint->state == resolver->wanted &&
            !map_get(resolver->passed, &checkpoint->references.save, sizeof(struct uid)))
            return offer(resolver, run, checkpoint);
    }
    return CKPT_OK;
}

/* Of two copies of one checkpoint: live before damaged, and that before removed. */
static bool is_less_damaged(const struct list_item *a, const struct list_item *b)
{
    return a->info.state < b->info.state;
}

/* Whether the mirror's offer beats the local one, which wins a tie because it is nearer. */
static bool is_preferred(const struct resolver *resolver)
{
    const struct list_item *local = resolution_item(&resolver->best),
                           *remote = resolution_item(&resolver->offered);
    if (!local || !remote)
        return remote != NULL;
    if (uid_equal(local->description.summary.id, remote->description.summary.id))
        return is_less_damaged(remote, local);
    if (!resolver->address || !refs_is_best(resolver->address))
        return summary_is_after(&remote->description.summary, &local->description.summary);
    return resolver->offered.score != resolver->best.score
               ? resolver->offered.score < resolver->best.score
               : remote->info.step < local->info.step;
}

static int consult(ckpt_store *store, struct resolver *resolver, log_look_fn look)
{
    if (!resolver->address)
        return log_look(&store->log, look, resolver, NULL);
    TRY(damage_recheck_for(store, resolver->address));
    return log_look_from(&store->log, 0, look, resolver, NULL);
}

static int consult_mirror(struct resolver *resolver, log_look_fn look)
{
    resolver->all_damaged = false;
    int rc = consult(resolver->run->mirror_store, resolver, look);
    if (resolver->all_damaged)
        return resolver->best.list ? CKPT_OK : fail_within(rc, "the mirror");
    if (rc != CKPT_OK && rc != CKPT_ENOTFOUND)
        return fail_within(rc, "the mirror cannot be read");
    if (rc == CKPT_OK && is_preferred(resolver)) {
        resolution_free(&resolver->best);
        resolver->best = resolver->offered;
        resolver->best.in_mirror = true;
        resolver->offered = (struct resolution){0};
    }
    return CKPT_OK;
}

static int choose(struct resolution *out, struct resolver *resolver, log_look_fn look)
{
    struct failure local = {0};
    int rc = failure_keep(&local, consult(resolver->run->store, resolver, look));
    resolver->best = resolver->offered;
    resolver->offered = (struct resolution){0};
    if (resolver->run->mirror_store &&
        (rc == CKPT_OK || rc == CKPT_ENOTFOUND || resolver->all_damaged)) {
        rc = consult_mirror(resolver, look);
        if (rc == CKPT_OK && !resolver->best.list)
            rc = failure_raise(&local);
    }
    resolution_free(&resolver->offered);
    if (rc != CKPT_OK)
        resolution_free(&resolver->best);
    *out = resolver->best;
    return rc;
}

int resolve_address(struct resolution *out, ckpt_run *run, const char *address)
{
    return choose(out, &(struct resolver){.run = run, .address = address}, look_at_address);
}

int resolve_newest(struct resolution *out, ckpt_run *run, ckpt_state wanted,
                   const struct map *passed)
{
    return choose(out, &(struct resolver){.run = run, .wanted = wanted, .passed = passed},
                  look_at_newest);
}

static bool remembers_base(const ckpt_run *run, const char *address)
{
    return run->mirrored_base && strcmp(run->mirrored_base_address, address) == 0;
}

/* The mirror's log is locked while it is slow, so each base is looked up there only once. */
static int find_mirrored_base(struct resolver *resolver)
{
    ckpt_run *run = resolver->run;
    if (remembers_base(run, resolver->address))
        return CKPT_OK;
    TRY(log_look_from(&run->mirror_store->log, 0, look_at_address, resolver, NULL));
    const char *address = arena_strdup(&resolver->offered.list->arena, resolver->address);
    if (!address)
        return CKPT_ENOMEM;
    ckpt_list_free(run->mirrored_base);
    run->mirrored_base = resolver->offered.list;
    run->mirrored_base_address = address;
    resolver->offered.list = NULL;
    return CKPT_OK;
}

/* Sets `settled` if the base lies where it did for an earlier save. */
static int look_at_base(void *arg, struct state *state)
{
    struct resolver *resolver = arg;
    resolution_free(&resolver->offered);
    int rc = look_at_address(resolver, state);
    resolver->settled =
        rc == CKPT_OK
            ? state_is_base(state, resolution_item(&resolver->offered)->description.summary.id)
            : remembers_base(resolver->run, resolver->address);
    return rc;
}

void resolve_mirrored_base(ckpt_run *run, struct save_request *request)
{
    if (!run->mirror_store || !request->base_address)
        return;
    struct resolver resolver = {.run = run, .address = request->base_address};
    int rc = log_look_from(&run->store->log, 0, look_at_base, &resolver, NULL);
    if (!resolver.settled)
        rc = log_look(&run->store->log, look_at_base, &resolver, NULL);
    resolution_free(&resolver.offered);
    if (rc != CKPT_ENOTFOUND)
        return;
    rc = find_mirrored_base(&resolver);
    resolution_free(&resolver.offered);
    if (rc != CKPT_OK)
        return;
    const struct list_item *base = run->mirrored_base->checkpoints.items;
    request->base_address = NULL;
    request->description.summary.base = base->description.summary.id;
    request->description.summary.base_run = base->description.run;
}

static int check_listing(ckpt_list **list, const ckpt_run *run, unsigned flags)
{
    REQUIRE(run);
    TRY(list_check_arguments(list, run->store, flags));
    return run_is_blind(run) ? run_check_sees(run) : CKPT_OK;
}

int ckpt_run_resolve(ckpt_list **list, ckpt_run *run, const char *ref, unsigned flags)
{
    TRY(check_listing(list, run, flags));
    char *address = run_address(run, ref);
    if (!address)
        return CKPT_ENOMEM;
    struct resolver resolver = {.run = run,
                                .address = address,
                                .ref_flags = flags & CKPT_LIST_REMOVED ? REF_REMOVED_TOO : 0};
    struct resolution resolution;
    int rc = choose(&resolution, &resolver, look_at_address);
    mem_free(address);
    if (rc == CKPT_OK)
        rc = list_read_metadata(resolution.list,
                                resolution.in_mirror ? run->mirror_store : run->store, flags);
    if (rc == CKPT_OK)
        *list = resolution.list;
    else
        resolution_free(&resolution);
    return rc;
}

static int compare_listed(const void *a, const void *b)
{
    const struct summary *x = &((const struct list_item *)a)->description.summary,
                         *y = &((const struct list_item *)b)->description.summary;
    int order = summary_is_after(x, y) - summary_is_after(y, x);
    return order != 0 ? order : COMPARE(x->created_ms, y->created_ms);
}

static int merge_mirror(ckpt_list *list, ckpt_run *run, unsigned flags, struct map *local)
{
    TRY(list_run(&list->merged, run->mirror_store, run->name, flags, NULL));
    TRY(VEC_RESERVE(&list->checkpoints, list->merged->checkpoints.count));
    VEC_EACH (item, &list->checkpoints)
        TRY(map_put(local, &item->description.summary.id, sizeof(struct uid), item));
    VEC_EACH (item, &list->merged->checkpoints) {
        struct list_item *twin = map_get(local, &item->description.summary.id, sizeof(struct uid));
        if (!twin)
            list->checkpoints.items[list->checkpoints.count++] = *item;
        else if (is_less_damaged(item, twin))
            *twin = *item;
    }
    VEC_SORT(&list->checkpoints, compare_listed);
    return CKPT_OK;
}

int ckpt_run_list(ckpt_list **list, ckpt_run *run, unsigned flags)
{
    TRY(check_listing(list, run, flags));
    TRY(list_run(list, run->store, run->name, flags, NULL));
    struct map local = {0};
    int rc = run->mirror_store ? merge_mirror(*list, run, flags, &local) : CKPT_OK;
    map_free(&local);
    if (rc != CKPT_OK) {
        ckpt_list_free(*list);
        *list = NULL;
    }
    return rc;
}

int ckpt_run_set_metrics(ckpt_run *run, const char *ref, const ckpt_metric *metrics, size_t count)
{
    TRY(run_check_sees(run));
    char *address = run_address(run, ref);
    int rc = address ? ckpt_store_set_metrics(run->store, address, metrics, count) : CKPT_ENOMEM;
    mem_free(address);
    if (rc == CKPT_OK)
        mirror_wake(run->mirror);
    return rc;
}
