/* Composing the record that erases a run, and finding what stands in its way. */
#include "engine/state/erasure.h"

#include <string.h>

static int add_lineage(struct run_traces *traces, struct uid lineage)
{
    VEC_EACH (known, &traces->lineages)
        if (uid_equal(*known, lineage))
            return CKPT_OK;
    return uid_is_set(lineage) ? VEC_PUSH(&traces->lineages, lineage) : CKPT_OK;
}

int run_traces_add(struct run_traces *out, const struct run_state *run)
{
    const struct summary *last = NULL;
    TRY(add_lineage(out, run_lineage(run)));
    VEC_EACH (checkpoint, &run->checkpoints) {
        TRY(add_lineage(out, checkpoint->summary.lineage));
        last = &checkpoint->summary;
    }
    VEC_EACH (held, &run->held_saves) {
        TRY(add_lineage(out, held->summary.lineage));
        last = !last || summary_is_after(&held->summary, last) ? &held->summary : last;
    }
    out->last_claim = last ? last->claim : out->last_claim;
    return CKPT_OK;
}

const struct erased_history *erasure_find(const struct run_state *run,
                                          const struct run_traces *traces)
{
    const struct erased_history *found = NULL;
    for (size_t i = 0; !found && i < traces->lineages.count; i++)
        found = run_find_erased(run, traces->lineages.items[i]);
    return found;
}

static int list_lineages(struct record *record, struct run_traces *all, const struct run_state *run,
                         const struct run_traces *elsewhere)
{
    TRY(run_traces_add(all, run));
    VEC_EACH (lineage, &elsewhere->lineages)
        TRY(add_lineage(all, *lineage));
    record->lineage_count = all->lineages.count;
    record->lineages =
        arena_copy(&record->arena, all->lineages.items, all->lineages.count * sizeof(struct uid));
    return record->lineages ? CKPT_OK : CKPT_ENOMEM;
}

int erasure_compose(struct record *record, const struct state *state, const struct run_state *run,
                    const struct run_traces *elsewhere)
{
    record->kind = RECORD_ERASE;
    record->run = run->name;
    VEC_EACH (checkpoint, &run->checkpoints)
        if (checkpoint_exists(checkpoint) && uid_is_set(checkpoint->summary.base))
            TRY(record_add_id(record, checkpoint->summary.id));
    struct uid *saves =
        arena_alloc(&record->arena, run->held_saves.count + state->open.count, sizeof *saves);
    TRY(saves ? CKPT_OK : CKPT_ENOMEM);
    record->superseded = saves;
    VEC_EACH (held, &run->held_saves)
        saves[record->superseded_count++] = held->references.save;
    VEC_EACH (open, &state->open)
        if (strcmp(open->run, run->name) == 0)
            saves[record->superseded_count++] = open->save;
    struct run_traces all = {0};
    int rc = list_lineages(record, &all, run, elsewhere);
    VEC_FREE(&all.lineages);
    return rc;
}

static bool is_live_in(const struct run_state *run, struct uid id)
{
    const struct checkpoint_state *found = uid_is_set(id) ? run_find(run, id) : NULL;
    return found && checkpoint_exists(found);
}

static bool depends_on(const struct run_state *user, const struct run_state *run)
{
    VEC_EACH (checkpoint, &user->checkpoints)
        if (checkpoint_exists(checkpoint) && is_live_in(run, checkpoint->summary.base))
            return true;
    VEC_EACH (held, &user->held_saves)
        if (is_live_in(run, held->summary.base))
            return true;
    return false;
}

static bool stays(const char *name, const struct run_state *run, const struct label_list *leaving)
{
    return strcmp(name, run->name) != 0 && !labels_contain(*leaving, name);
}

int erasure_find_dependant(const char **name, struct state *state, const struct run_state *run,
                           const struct label_list *leaving)
{
    *name = NULL;
    VEC_EACH (open, &state->open)
        if (stays(open->run, run, leaving) && is_live_in(run, open->base))
            *name = open->run;
    bool has_base = false;
    VEC_EACH (checkpoint, &run->checkpoints)
        has_base |= checkpoint_exists(checkpoint) && state_is_base(state, checkpoint->summary.id);
    for (size_t i = 0; has_base && !*name && i < state->runs.count; i++) {
        struct run_state *user;
        TRY(state_open_run(&user, state, state->runs.items[i]));
        *name = stays(user->name, run, leaving) && depends_on(user, run) ? user->name : NULL;
    }
    return CKPT_OK;
}
