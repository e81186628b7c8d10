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

void resolution_free(struct resolution *chosen)
{
    ckpt_list_free(chosen->list);
    *chosen = (struct resolution){0};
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

static int offer(struct resolver *job, const struct run_state *run,
                 const struct checkpoint_state *saved)
{
    TRY(list_new(&job->offered.list));
    return list_add(job->offered.list, run, saved);
}

static int look_at_address(void *arg, struct state *now)
{
    struct resolver *job = arg;
    struct resolved_ref found;
    int rc =
        refs_resolve(&found, now, job->address, store_ref_flags(job->run->store, job->ref_flags));
    job->all_damaged = rc == CKPT_ECORRUPT && found.run && found.run->checkpoints.count > 0;
    TRY(rc);
    list_warn_of_fallback(job->run->store, job->address, &found);
    job->offered.score = found.score;
    return offer(job, found.run, found.saved);
}

static int look_at_newest(void *arg, struct state *now)
{
    struct resolver *job = arg;
    if (!(store_ref_flags(job->run->store, 0) & REF_FORCE))
        TRY(state_require_whole(now, "a resume, unless forced,"));
    struct run_state *run;
    TRY(state_find_run(&run, now, job->run->name));
    for (size_t i = run ? run->checkpoints.count : 0; i-- > 0;) {
        const struct checkpoint_state *saved = &run->checkpoints.items[i];
        if (saved->state == job->wanted &&
            !map_get(job->passed, &saved->held.save, sizeof(struct uid)))
            return offer(job, run, saved);
    }
    return CKPT_OK;
}

/* Of two copies of one checkpoint: live before damaged, and that before removed. */
static bool is_less_damaged(const struct list_item *a, const struct list_item *b)
{
    return a->info.state < b->info.state;
}

/* Whether the mirror's offer beats the local one, which wins a tie because it is nearer. */
static bool is_preferred(const struct resolver *job)
{
    const struct list_item *local = chosen_item(&job->best), *remote = chosen_item(&job->offered);
    if (!local || !remote)
        return remote != NULL;
    if (uid_equal(local->said.facts.id, remote->said.facts.id))
        return is_less_damaged(remote, local);
    if (!job->address || !refs_is_best(job->address))
        return summary_is_after(&remote->said.facts, &local->said.facts);
    return job->offered.score != job->best.score ? job->offered.score < job->best.score
                                                 : remote->info.step < local->info.step;
}

static int consult(ckpt_store *store, struct resolver *job, log_look_fn look)
{
    if (!job->address)
        return log_look(&store->log, look, job, NULL);
    TRY(damage_recheck_for(store, job->address));
    return log_look_from(&store->log, 0, look, job, NULL);
}

static int consult_mirror(struct resolver *job, log_look_fn look)
{
    job->all_damaged = false;
    int rc = consult(job->run->remote, job, look);
    if (job->all_damaged)
        return job->best.list ? CKPT_OK : fail_within(rc, "the mirror");
    if (rc != CKPT_OK && rc != CKPT_ENOTFOUND)
        return fail_within(rc, "the mirror cannot be read");
    if (rc == CKPT_OK && is_preferred(job)) {
        resolution_free(&job->best);
        job->best = job->offered;
        job->best.in_mirror = true;
        job->offered = (struct resolution){0};
    }
    return CKPT_OK;
}

static int choose(struct resolution *out, struct resolver *job, log_look_fn look)
{
    struct failure local = {0};
    int rc = failure_keep(&local, consult(job->run->store, job, look));
    job->best = job->offered;
    job->offered = (struct resolution){0};
    if (job->run->remote && (rc == CKPT_OK || rc == CKPT_ENOTFOUND || job->all_damaged)) {
        rc = consult_mirror(job, look);
        if (rc == CKPT_OK && !job->best.list)
            rc = failure_raise(&local);
    }
    resolution_free(&job->offered);
    if (rc != CKPT_OK)
        resolution_free(&job->best);
    *out = job->best;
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
static int find_mirrored_base(struct resolver *job)
{
    ckpt_run *run = job->run;
    if (remembers_base(run, job->address))
        return CKPT_OK;
    TRY(log_look_from(&run->remote->log, 0, look_at_address, job, NULL));
    const char *address = arena_strdup(&job->offered.list->memory, job->address);
    if (!address)
        return CKPT_ENOMEM;
    ckpt_list_free(run->mirrored_base);
    run->mirrored_base = job->offered.list;
    run->mirrored_base_address = address;
    job->offered.list = NULL;
    return CKPT_OK;
}

/* Sets `settled` if the base lies where it did for an earlier save. */
static int look_at_base(void *arg, struct state *now)
{
    struct resolver *job = arg;
    resolution_free(&job->offered);
    int rc = look_at_address(job, now);
    job->settled = rc == CKPT_OK ? state_is_base(now, chosen_item(&job->offered)->said.facts.id)
                                 : remembers_base(job->run, job->address);
    return rc;
}

void resolve_mirrored_base(ckpt_run *run, struct save_request *wish)
{
    if (!run->remote || !wish->base_address)
        return;
    struct resolver job = {.run = run, .address = wish->base_address};
    int rc = log_look_from(&run->store->log, 0, look_at_base, &job, NULL);
    if (!job.settled)
        rc = log_look(&run->store->log, look_at_base, &job, NULL);
    resolution_free(&job.offered);
    if (rc != CKPT_ENOTFOUND)
        return;
    rc = find_mirrored_base(&job);
    resolution_free(&job.offered);
    if (rc != CKPT_OK)
        return;
    const struct list_item *base = run->mirrored_base->checkpoints.items;
    wish->base_address = NULL;
    wish->said.facts.base = base->said.facts.id;
    wish->said.facts.base_run = base->said.run;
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
    struct resolver job = {.run = run,
                           .address = address,
                           .ref_flags = flags & CKPT_LIST_REMOVED ? REF_REMOVED_TOO : 0};
    struct resolution chosen;
    int rc = choose(&chosen, &job, look_at_address);
    mem_free(address);
    if (rc == CKPT_OK)
        rc = list_read_metadata(chosen.list, chosen.in_mirror ? run->remote : run->store, flags);
    if (rc == CKPT_OK)
        *list = chosen.list;
    else
        resolution_free(&chosen);
    return rc;
}

static int compare_listed(const void *a, const void *b)
{
    const struct summary *x = &((const struct list_item *)a)->said.facts,
                         *y = &((const struct list_item *)b)->said.facts;
    int order = summary_is_after(x, y) - summary_is_after(y, x);
    return order != 0 ? order : COMPARE(x->created_ms, y->created_ms);
}

static int merge_mirror(ckpt_list *list, ckpt_run *run, unsigned flags, struct map *local)
{
    TRY(list_run(&list->merged, run->remote, run->name, flags, NULL));
    TRY(VEC_RESERVE(&list->checkpoints, list->merged->checkpoints.count));
    VEC_EACH (one, &list->checkpoints)
        TRY(map_put(local, &one->said.facts.id, sizeof(struct uid), one));
    VEC_EACH (one, &list->merged->checkpoints) {
        struct list_item *twin = map_get(local, &one->said.facts.id, sizeof(struct uid));
        if (!twin)
            list->checkpoints.items[list->checkpoints.count++] = *one;
        else if (is_less_damaged(one, twin))
            *twin = *one;
    }
    VEC_SORT(&list->checkpoints, compare_listed);
    return CKPT_OK;
}

int ckpt_run_list(ckpt_list **list, ckpt_run *run, unsigned flags)
{
    TRY(check_listing(list, run, flags));
    TRY(list_run(list, run->store, run->name, flags, NULL));
    struct map local = {0};
    int rc = run->remote ? merge_mirror(*list, run, flags, &local) : CKPT_OK;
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
        mirror_wake(run->copy);
    return rc;
}
