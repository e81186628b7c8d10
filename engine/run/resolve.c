/* Resolving refs and listing checkpoints over a run's store and its mirror. */
#include "engine/run/resolve.h"

#include "engine/state/run_patterns.h"
#include "engine/store/damage_recheck.h"
#include "engine/store/lookup.h"

#include <inttypes.h>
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
    ckpt_state worst;
    bool wants_share;
    const struct map *passed;
    struct standings standings; /* of the run, if it has a mirror */
    struct summary placed;      /* the local offer, as it stands in the mirror */
    struct resolution best, offered;
    bool all_damaged; /* the last store was read, but has no whole checkpoint to be "latest" */
    bool settled;
};

/* A run's own checkpoints are in its history, and those of other runs on rank 0's disk. */
static ckpt_store *local_log_of(const ckpt_run *run, const char *address)
{
    return !address || strcmp(refs_run_name(address).text, run->name) == 0 ? run->history
                                                                           : run->store;
}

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
    int rc = runs_resolve(&resolved, state, resolver->address,
                          store_ref_flags(resolver->run->store, resolver->ref_flags));
    resolver->all_damaged =
        rc == CKPT_ECORRUPT && resolved.run && resolved.run->checkpoints.count > 0;
    TRY(rc);
    list_warn_of_fallback(resolver->run->store, resolver->address, &resolved);
    resolver->offered.score = resolved.score;
    return offer(resolver, resolved.run, resolved.checkpoint);
}

static bool is_wanted(const struct resolver *resolver, const struct checkpoint_state *checkpoint)
{
    return (resolver->wants_share ? checkpoint_exists(checkpoint)
                                  : checkpoint->state <= resolver->worst) &&
           summary_is_share(&checkpoint->summary) == resolver->wants_share &&
           !standings_set_aside(&resolver->standings, checkpoint->summary.id) &&
           !map_get(resolver->passed, &checkpoint->references.save, sizeof(struct uid));
}

static int look_at_newest(void *arg, struct state *state)
{
    struct resolver *resolver = arg;
    if (!(store_ref_flags(resolver->run->store, 0) & REF_FORCE))
        TRY(state_require_undamaged(state, "a resume, unless forced,"));
    struct run_state *run;
    TRY(state_find_run(&run, state, resolver->run->name));
    const struct checkpoint_state *newest = NULL;
    for (size_t i = run ? run->checkpoints.count : 0; !newest && i-- > 0;)
        if (is_wanted(resolver, &run->checkpoints.items[i]))
            newest = &run->checkpoints.items[i];
    /* A share may have been acknowledged while it was only held. */
    for (size_t i = run && resolver->wants_share ? run->held_saves.count : 0; i-- > 0;) {
        const struct checkpoint_state *held = &run->held_saves.items[i];
        if (is_wanted(resolver, held) &&
            (!newest || summary_is_after(&held->summary, &newest->summary)))
            newest = held;
    }
    return newest ? offer(resolver, run, newest) : CKPT_OK;
}

/* Of two copies of one checkpoint: whole before a share, live before damaged, and that before
 * removed. */
static bool is_less_damaged(const struct list_item *a, const struct list_item *b)
{
    return a->info.state < b->info.state ||
           (b->info.share_count > 0 && a->info.state != CKPT_STATE_REMOVED);
}

/* Only a job on several nodes can put another run's shares together. */
static bool is_usable(const struct resolver *resolver, const struct list_item *local)
{
    const ckpt_run *run = resolver->run;
    if (local->info.share_count > 0)
        return run_has_nodes(run) && local_log_of(run, resolver->address) == run->store;
    return !standings_set_aside(&resolver->standings, local->description.summary.id);
}

/* Disks that have had different saves of a step number its revisions differently, so two saves of
 * one job stand as they do here. */
static bool is_later(const struct resolver *resolver, const struct summary *remote)
{
    const struct summary *local = &resolution_item(&resolver->best)->description.summary;
    const struct standing *here = standings_find(&resolver->standings, remote->id);
    return here && uid_is_set(local->claim) && uid_equal(here->summary.claim, local->claim)
               ? summary_is_after(&here->summary, local)
               : summary_is_after(remote, &resolver->placed);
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
    if (!is_usable(resolver, local))
        return true;
    if (!resolver->address || !refs_is_best(resolver->address))
        return is_later(resolver, &remote->description.summary);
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

static int look_at_generation(void *arg, struct state *state)
{
    struct resolver *resolver = arg;
    const struct list_item *local = resolution_item(&resolver->best);
    const struct run_state *mirrored;
    TRY(state_read_run(&mirrored, state, local->description.run));
    resolver->placed = local->description.summary;
    standings_place(&resolver->placed, &resolver->standings, mirrored);
    return CKPT_OK;
}

struct placing {
    const char *run;
    ckpt_list *list;
    const struct standings *standings;
};

static int look_at_generations(void *arg, struct state *state)
{
    const struct placing *placing = arg;
    const struct run_state *mirrored;
    TRY(state_read_run(&mirrored, state, placing->run));
    VEC_EACH (item, &placing->list->checkpoints) {
        standings_place(&item->description.summary, placing->standings, mirrored);
        item->info.generation = item->description.summary.generation;
    }
    return CKPT_OK;
}

static int read_standings(struct resolver *resolver)
{
    ckpt_run *run = resolver->run;
    if (!run->mirror_store)
        return CKPT_OK;
    struct run_name name = refs_run_name(resolver->address ? resolver->address : run->name);
    ckpt_store *local = local_log_of(run, resolver->address);
    TRY(log_read_on(&local->log, NULL));
    int rc = log_read_on(&run->mirror_store->log, NULL);
    TRY(rc == CKPT_OK ? rc : fail_within(rc, "the mirror cannot be read"));
    return standings_read(&resolver->standings, local, run->mirror_store, name.text,
                          mirror_own_claim(run->mirror));
}

/* Another job may have committed the local offer since the standings were read. */
static int find_standing(struct resolver *resolver)
{
    const struct list_item *local = resolution_item(&resolver->best);
    if (!local || standings_find(&resolver->standings, local->description.summary.id))
        return CKPT_OK;
    standings_free(&resolver->standings);
    return read_standings(resolver);
}

static int consult_mirror(struct resolver *resolver, log_look_fn look)
{
    TRY(find_standing(resolver));
    resolver->all_damaged = false;
    int rc = consult(resolver->run->mirror_store, resolver, look);
    if (resolver->all_damaged)
        return resolver->best.list ? CKPT_OK : fail_within(rc, "the mirror");
    if (rc != CKPT_OK && rc != CKPT_ENOTFOUND)
        return fail_within(rc, "the mirror cannot be read");
    if (rc == CKPT_OK && resolver->best.list)
        TRY(log_look_from(&resolver->run->mirror_store->log, 0, look_at_generation, resolver,
                          NULL));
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
    int rc = read_standings(resolver);
    if (rc == CKPT_OK)
        rc = failure_keep(&local,
                          consult(local_log_of(resolver->run, resolver->address), resolver, look));
    resolver->best = resolver->offered;
    resolver->offered = (struct resolution){0};
    if (resolver->run->mirror_store && !resolver->wants_share &&
        (rc == CKPT_OK || rc == CKPT_ENOTFOUND || resolver->all_damaged)) {
        rc = consult_mirror(resolver, look);
        if (rc == CKPT_OK && !resolver->best.list)
            rc = failure_raise(&local);
    }
    if (rc == CKPT_OK && resolver->run->mirror_store && resolver->wants_share &&
        resolver->best.list)
        rc = log_look_from(
            &resolver->run->mirror_store->log, 0, look_at_generations,
            &(struct placing){resolver->run->name, resolver->best.list, &resolver->standings},
            NULL);
    resolution_free(&resolver->offered);
    standings_free(&resolver->standings);
    if (rc != CKPT_OK)
        resolution_free(&resolver->best);
    *out = resolver->best;
    return rc;
}

int resolve_address(struct resolution *out, ckpt_run *run, const char *address)
{
    return choose(out, &(struct resolver){.run = run, .address = address}, look_at_address);
}

int resolve_newest(struct resolution *out, ckpt_run *run, ckpt_state worst,
                   const struct map *passed)
{
    return choose(out, &(struct resolver){.run = run, .worst = worst, .passed = passed},
                  look_at_newest);
}

int resolve_newest_share(struct resolution *out, ckpt_run *run)
{
    return choose(out,
                  &(struct resolver){.run = run, .wants_share = true, .passed = &(struct map){0}},
                  look_at_newest);
}

int resolve_check_none_set_aside(ckpt_run *run)
{
    struct resolver resolver = {.run = run};
    int rc = read_standings(&resolver);
    const struct standing *last = standings_last_set_aside(&resolver.standings);
    if (rc == CKPT_OK && last)
        rc = fail(CKPT_ECONFLICT,
                  "run \"%s\" cannot start fresh: %s has %s@%" PRId64
                  " (%.8s), which is not part of "
                  "the history that the mirror has. Resume from it by its id, or remove it, or use "
                  "a new run",
                  run->name, store_address(run->store), run->name, last->summary.step,
                  uid_hex(last->summary.id).text);
    standings_free(&resolver.standings);
    return rc;
}

/* Whether an address of the run may come to mean the save whose outcome is pending. */
static bool names_unsettled(const ckpt_run *run, const char *address)
{
    const struct save_request *request = &run->unsettled.request;
    const char *at = strchr(address, '@');
    return run_has_nodes(run) && run->outcome_pending &&
           local_log_of(run, address) == run->history &&
           (refs_is_latest(address) || labels_contain(request->description.tags, at + 1) ||
            refs_names_save(address, &request->description.summary, request->save));
}

char *run_disk_address(ckpt_run *run, const char *ref)
{
    char *address = run_address(run, ref);
    if (!address || !run_has_nodes(run))
        return address;
    struct resolver resolver = {.run = run, .address = address};
    struct uid id = {0};
    if (names_unsettled(run, address) && run->in_flight &&
        op_join_work(run->in_flight, CKPT_FOREVER))
        id = run->unsettled.request.save;
    else if (log_look(&run->history->log, look_at_address, &resolver, NULL) == CKPT_OK)
        id = resolution_item(&resolver.offered)->description.summary.id;
    resolution_free(&resolver.offered);
    if (!uid_is_set(id))
        return address;
    mem_free(address);
    return mem_format("%s@%s", run->name, uid_hex(id).text);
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
    struct store_log *log = &local_log_of(run, request->base_address)->log;
    int rc = log_look_from(log, 0, look_at_base, &resolver, NULL);
    if (!resolver.settled)
        rc = log_look(log, look_at_base, &resolver, NULL);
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

int resolve_base_for_nodes(ckpt_run *run, struct save_request *request)
{
    resolve_mirrored_base(run, request);
    if (!request->base_address)
        return CKPT_OK;
    struct resolver resolver = {.run = run, .address = request->base_address};
    int rc = log_look(&local_log_of(run, resolver.address)->log, look_at_address, &resolver, NULL);
    const struct list_item *base = resolution_item(&resolver.offered);
    struct summary *summary = &request->description.summary;
    if (rc == CKPT_OK) {
        request->base_address = NULL;
        summary->base = base->description.summary.id;
        summary->base_run = arena_strdup(request->arena, base->description.run);
        rc = summary->base_run ? CKPT_OK : CKPT_ENOMEM;
    }
    resolution_free(&resolver.offered);
    return rc == CKPT_OK ? rc : fail_within(rc, "the base");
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
    struct resolution resolution = {0};
    const struct summary *unsettled = &run->unsettled.request.description.summary;
    bool may_change =
        names_unsettled(run, address) || (run_has_nodes(run) && run->outcome_pending &&
                                          refs_is_best(address) && unsettled->metrics.count > 0);
    int rc = may_change ? fail(CKPT_EINVAL,
                               "the nodes have yet to tell each other whether step %" PRId64
                               " is whole: wait for it on every rank first",
                               unsettled->step)
                        : choose(&resolution, &resolver, look_at_address);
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
    return summary_compare(&((const struct list_item *)a)->description.summary,
                           &((const struct list_item *)b)->description.summary);
}

/* What a job lists, it can load, and the last is its "latest". */
static void drop_unusable(ckpt_list *list, const struct standings *standings)
{
    size_t kept = 0;
    VEC_EACH (item, &list->checkpoints)
        if (item->info.state == CKPT_STATE_REMOVED ||
            (item->info.share_count == 0 &&
             !standings_set_aside(standings, item->description.summary.id)))
            list->checkpoints.items[kept++] = *item;
    list->checkpoints.count = kept;
}

static int merge_mirror(ckpt_list *list, ckpt_run *run, unsigned flags,
                        const struct standings *standings, struct map *local)
{
    TRY(list_run(&list->merged, run->mirror_store, run->name, flags, NULL));
    TRY(log_look_from(&run->mirror_store->log, 0, look_at_generations,
                      &(struct placing){run->name, list, standings}, NULL));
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
    struct resolver resolver = {.run = run};
    struct map local = {0};
    int rc = read_standings(&resolver);
    if (rc == CKPT_OK && (rc = list_run(list, run->history, run->name, flags, NULL)) == CKPT_OK)
        drop_unusable(*list, &resolver.standings);
    if (rc == CKPT_OK && run->mirror_store)
        rc = merge_mirror(*list, run, flags, &resolver.standings, &local);
    standings_free(&resolver.standings);
    map_free(&local);
    if (rc != CKPT_OK) {
        ckpt_list_free(*list);
        *list = NULL;
    }
    return rc;
}

static int look_for_address(void *arg, struct state *state)
{
    struct resolved_ref resolved;
    return refs_resolve(&resolved, state, arg, REF_REMOVED_TOO | REF_HELD_SHARE_TOO | REF_FORCE);
}

static bool lacks(ckpt_store *store, char *address)
{
    return log_look(&store->log, look_for_address, address, NULL) == CKPT_ENOTFOUND;
}

static int look_for_removal(void *arg, struct state *state)
{
    const ckpt_run *run = arg;
    const struct run_state *stored;
    TRY(state_read_run(&stored, state, run->name));
    return job_check_run_stands(stored, run->active_at);
}

int run_store_to_edit(ckpt_store **out, ckpt_run *run, char *address)
{
    *out = run->store;
    if (!address)
        return CKPT_ENOMEM;
    if (run->active_at != 0) /* or the step may be that of a new run of this name */
        TRY(log_look(&run->history->log, look_for_removal, run, NULL));
    if ((!run->mirror_store && !run_has_nodes(run)) || !lacks(run->store, address))
        return CKPT_OK;
    if (run->mirror_store && !lacks(run->mirror_store, address))
        *out = run->mirror_store;
    else if (run_has_nodes(run) && !lacks(run->history, address))
        return fail(CKPT_ENOTFOUND, "%s has no share of %s: call this on a node that saved it",
                    node_label(run->store).text, address);
    return CKPT_OK;
}

int ckpt_run_set_metrics(ckpt_run *run, const char *ref, const ckpt_metric *metrics, size_t count)
{
    TRY(run_check_sees(run));
    char *address = run_disk_address(run, ref);
    ckpt_store *store;
    int rc = run_store_to_edit(&store, run, address);
    if (rc == CKPT_OK)
        rc = ckpt_store_set_metrics(store, address, metrics, count);
    if (rc == CKPT_OK && run_has_nodes(run)) /* the next census would bring it there too */
        ckpt_store_set_metrics(run->history, address, metrics, count);
    mem_free(address);
    if (rc == CKPT_OK)
        mirror_wake(run->mirror);
    return rc;
}
