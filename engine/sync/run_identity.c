/* Comparing the ids, parents and lineages of two runs' checkpoints. */
#include "engine/sync/run_identity.h"

#include "base/map.h"

#include <string.h>

#define OTHER_MIRROR "use another mirror, or resume into a run of another name"

struct comparison {
    const char *run, *as;
    ckpt_store *to;
    bool is_mirror, is_its_mirror;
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

static int look_at_source(void *arg, struct state *state)
{
    struct comparison *comparison = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, comparison->run));
    for (size_t i = 0; run && i < run->checkpoints.count; i++) {
        const struct summary *summary = &run->checkpoints.items[i].summary;
        /* The first release recorded only that a checkpoint awaited some mirror. */
        comparison->is_its_mirror |= run->mirror
                                         ? strcmp(run->mirror, store_address(comparison->to)) == 0
                                         : run->checkpoints.items[i].awaits_mirror;
        TRY(mark_id(&comparison->ids, summary->id));
        TRY(mark_id(&comparison->lineages, summary->lineage));
        TRY(mark_id(&comparison->parents, summary->parent));
    }
    return CKPT_OK;
}

/* A parent in common is not enough, since every fork of a model has that. */
static bool is_related(const struct comparison *comparison, const struct summary *summary)
{
    return has_id(&comparison->ids, summary->id) || has_id(&comparison->lineages, summary->id) ||
           has_id(&comparison->parents, summary->id) || has_id(&comparison->ids, summary->parent) ||
           has_id(&comparison->ids, summary->lineage) ||
           has_id(&comparison->lineages, summary->lineage);
}

static int check_namesake(const struct comparison *comparison, const struct run_state *run)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        if (is_related(comparison, &checkpoint->summary))
            return CKPT_OK;
    if (!run_last(run, false) || !comparison->ids.nodes ||
        (comparison->is_mirror && comparison->is_its_mirror))
        return CKPT_OK;
    return fail(CKPT_ECONFLICT, "%s has a run \"%s\" that shares no history with \"%s\": %s",
                store_address(comparison->to), run->name, comparison->run,
                comparison->is_mirror ? OTHER_MIRROR
                                      : "sync that run under another name, with --as");
}

static int check_other(const struct comparison *comparison, const struct run_state *run)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        if (has_id(&comparison->ids, checkpoint->summary.id))
            return fail(CKPT_ECONFLICT, "%s has run \"%s\" under the name \"%s\": %s",
                        store_address(comparison->to), comparison->run, run->name,
                        comparison->is_mirror ? OTHER_MIRROR
                                              : "sync it under that name, with --as");
    return CKPT_OK;
}

static int look_at_destination(void *arg, struct state *state)
{
    const struct comparison *comparison = arg;
    struct run_state *namesake;
    TRY(state_open_all(state));
    TRY(state_find_run(&namesake, state, comparison->as));
    VEC_EACH (slot, &state->runs)
        if (&(*slot)->run != namesake)
            TRY(check_other(comparison, &(*slot)->run));
    return namesake ? check_namesake(comparison, namesake) : CKPT_OK;
}

int run_identity_check(ckpt_store *from, const char *run, ckpt_store *to, const char *as,
                       bool is_mirror, const cancel_flag *cancel)
{
    struct comparison comparison = {.run = run, .as = as, .to = to, .is_mirror = is_mirror};
    int rc = log_look_from(&from->log, 0, look_at_source, &comparison, cancel);
    if (rc == CKPT_OK)
        rc = log_look(&to->log, look_at_destination, &comparison, cancel);
    map_free(&comparison.ids);
    map_free(&comparison.lineages);
    map_free(&comparison.parents);
    return rc;
}

struct search {
    const char *run;
    struct uid id;
    ckpt_list *list;
    bool is_erased;
};

static int look_at_lineage(void *arg, struct state *state)
{
    struct search *search = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, search->run));
    search->id = run ? run_lineage(run) : (struct uid){0};
    return CKPT_OK;
}

int run_identity_lineage(struct uid *lineage, ckpt_store *store, const char *run)
{
    struct search search = {.run = run};
    TRY(log_look_from(&store->log, 0, look_at_lineage, &search, NULL));
    *lineage = search.id;
    return CKPT_OK;
}

static int look_for_erasure(void *arg, struct state *state)
{
    struct search *search = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, search->run));
    search->is_erased = run_find_erased(run, search->id) != NULL;
    return CKPT_OK;
}

int run_identity_is_erased(bool *is_erased, ckpt_store *from, const char *run, ckpt_store *to,
                           const char *as)
{
    struct search search = {.run = as};
    TRY(run_identity_lineage(&search.id, from, run));
    TRY(log_look_from(&to->log, 0, look_for_erasure, &search, NULL));
    *is_erased = search.is_erased;
    return CKPT_OK;
}

static int look_for_id(void *arg, struct state *state)
{
    struct search *search = arg;
    TRY(state_open_all(state));
    VEC_EACH (slot, &state->runs) {
        const struct checkpoint_state *checkpoint = run_find(&(*slot)->run, search->id);
        if (checkpoint)
            return list_add(search->list, &(*slot)->run, checkpoint);
    }
    return CKPT_OK;
}

int run_identity_find(ckpt_list **out, ckpt_store *store, struct uid id, const cancel_flag *cancel)
{
    TRY(list_new(out));
    return log_look(&store->log, look_for_id, &(struct search){.id = id, .list = *out}, cancel);
}
