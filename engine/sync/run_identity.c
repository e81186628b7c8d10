#include "engine/sync/run_identity.h"

#include "base/map.h"

#define OTHER_MIRROR "use another mirror, or resume into a run of another name"

struct comparison {
    const char *run, *as;
    ckpt_store *to;
    bool is_mirror, awaits_mirror;
    struct map ids, lineages, parents; /* of the source's run */
};

static int mark_id(struct map *set, struct uid id)
{
    return uid_is_set(id) ? map_mark(set, &id, sizeof id) : CKPT_OK;
}

static bool has_id(const struct map *set, struct uid id)
{
    return map_get(set, &id, sizeof id) != NULL;
}

static int look_at_source(void *arg, struct state *now)
{
    struct comparison *job = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->run));
    for (size_t i = 0; run && i < run->checkpoints.count; i++) {
        const struct summary *facts = &run->checkpoints.items[i].facts;
        job->awaits_mirror |= run->checkpoints.items[i].awaits_mirror;
        TRY(mark_id(&job->ids, facts->id));
        TRY(mark_id(&job->lineages, facts->lineage));
        TRY(mark_id(&job->parents, facts->parent));
    }
    return CKPT_OK;
}

/* A parent in common is not enough, since every fork of a model has that. */
static bool is_related(const struct comparison *job, const struct summary *facts)
{
    return has_id(&job->ids, facts->id) || has_id(&job->lineages, facts->id) ||
           has_id(&job->parents, facts->id) || has_id(&job->ids, facts->parent) ||
           has_id(&job->ids, facts->lineage) || has_id(&job->lineages, facts->lineage);
}

static int check_namesake(const struct comparison *job, const struct run_state *run)
{
    VEC_EACH (saved, &run->checkpoints)
        if (is_related(job, &saved->facts))
            return CKPT_OK;
    if (!run_last(run, false) || !job->ids.nodes || (job->is_mirror && job->awaits_mirror))
        return CKPT_OK;
    return fail(CKPT_ECONFLICT, "%s has a run \"%s\" that shares no history with \"%s\": %s",
                store_address(job->to), run->name, job->run,
                job->is_mirror ? OTHER_MIRROR : "sync that run under another name, with --as");
}

static int check_other(const struct comparison *job, const struct run_state *run)
{
    VEC_EACH (saved, &run->checkpoints)
        if (has_id(&job->ids, saved->facts.id))
            return fail(CKPT_ECONFLICT, "%s has run \"%s\" under the name \"%s\": %s",
                        store_address(job->to), job->run, run->name,
                        job->is_mirror ? OTHER_MIRROR : "sync it under that name, with --as");
    return CKPT_OK;
}

static int look_at_destination(void *arg, struct state *now)
{
    const struct comparison *job = arg;
    struct run_state *namesake;
    TRY(state_open_all(now));
    TRY(state_find_run(&namesake, now, job->as));
    VEC_EACH (slot, &now->runs)
        if (&(*slot)->run != namesake)
            TRY(check_other(job, &(*slot)->run));
    return namesake ? check_namesake(job, namesake) : CKPT_OK;
}

int run_identity_check(ckpt_store *from, const char *run, ckpt_store *to, const char *as,
                       bool is_mirror, const cancel_flag *cancel)
{
    struct comparison job = {.run = run, .as = as, .to = to, .is_mirror = is_mirror};
    int rc = log_look_from(&from->log, 0, look_at_source, &job, cancel);
    if (rc == CKPT_OK)
        rc = log_look(&to->log, look_at_destination, &job, cancel);
    map_free(&job.ids);
    map_free(&job.lineages);
    map_free(&job.parents);
    return rc;
}

struct search {
    const char *run;
    struct uid id;
    ckpt_list *found;
};

static int look_at_lineage(void *arg, struct state *now)
{
    struct search *job = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, job->run));
    job->id = run ? run_lineage(run) : (struct uid){0};
    return CKPT_OK;
}

int run_identity_lineage(struct uid *lineage, ckpt_store *store, const char *run)
{
    struct search job = {.run = run};
    TRY(log_look_from(&store->log, 0, look_at_lineage, &job, NULL));
    *lineage = job.id;
    return CKPT_OK;
}

static int look_for_id(void *arg, struct state *now)
{
    struct search *job = arg;
    TRY(state_open_all(now));
    VEC_EACH (slot, &now->runs) {
        const struct checkpoint_state *saved = run_find(&(*slot)->run, job->id);
        if (saved)
            return list_add(job->found, &(*slot)->run, saved);
    }
    return CKPT_OK;
}

int run_identity_find(ckpt_list **out, ckpt_store *store, struct uid id, const cancel_flag *cancel)
{
    TRY(list_new(out));
    return log_look(&store->log, look_for_id, &(struct search){.id = id, .found = *out}, cancel);
}
