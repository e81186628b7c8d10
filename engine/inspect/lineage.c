/* Where a checkpoint came from, and the runs that were forked from it. */
#include "base/table.h"
#include "engine/state/run_patterns.h"
#include "engine/store/store.h"

struct place {
    const struct run_state *run;
    const struct checkpoint_state *checkpoint;
};

struct lineage {
    ckpt_store *store;
    const char *address;
    ckpt_table *table;
    struct state *state;
    struct map visited; /* the checkpoints of the way back, in case a log has a loop */
};

/* Leaves `out` empty if the store lacks it. It is most often just before `near`. */
static int find_place(struct place *out, const struct lineage *lineage, struct place near,
                      struct uid id)
{
    *out = (struct place){0};
    if (near.checkpoint > near.run->checkpoints.items &&
        uid_equal(near.checkpoint[-1].summary.id, id))
        *out = (struct place){near.run, near.checkpoint - 1};
    for (size_t i = 0; uid_is_set(id) && !out->checkpoint && i < lineage->state->runs.count; i++) {
        struct run_state *run;
        if (!slot_may_name(lineage->state->runs.items[i], id))
            continue;
        TRY(state_open_run(&run, lineage->state, lineage->state->runs.items[i]));
        const struct checkpoint_state *found = run_find(run, id);
        *out = (struct place){run, found && !*found->summary.attachment ? found : NULL};
    }
    return CKPT_OK;
}

static void add_row(const struct lineage *lineage, const char *relation, struct uid id,
                    struct place place)
{
    const struct checkpoint_state *checkpoint = place.checkpoint;
    table_add_text(lineage->table, relation);
    table_add_text(lineage->table, checkpoint ? place.run->name : NULL);
    if (checkpoint)
        table_add_integer(lineage->table, checkpoint->summary.step);
    else
        table_add_null(lineage->table);
    table_add_text(lineage->table, uid_hex(id).text);
    table_add_text(lineage->table, checkpoint ? checkpoint_state_name(checkpoint) : NULL);
}

static int add_relative(const struct lineage *lineage, const char *relation, struct place near,
                        struct uid id)
{
    struct place place;
    TRY(find_place(&place, lineage, near, id));
    if (uid_is_set(id))
        add_row(lineage, relation, id, place);
    return CKPT_OK;
}

/* A copy may lack a parent in the same run, so the checkpoint before it then stands in. */
static int add_origins(struct lineage *lineage, struct place at)
{
    while (!map_get(&lineage->visited, &at.checkpoint->summary.id, sizeof(struct uid))) {
        const struct summary *summary = &at.checkpoint->summary;
        struct place parent;
        TRY(map_mark(&lineage->visited, &summary->id, sizeof summary->id));
        TRY(find_place(&parent, lineage, at, summary->parent));
        bool begins = uid_equal(summary->lineage, summary->id);
        if (parent.checkpoint ? parent.run != at.run : begins && uid_is_set(summary->parent))
            add_row(lineage, "origin", summary->parent, parent);
        if (parent.checkpoint)
            at = parent;
        else if (!begins && at.checkpoint > at.run->checkpoints.items)
            at.checkpoint--;
    }
    return CKPT_OK;
}

static int add_forks(const struct lineage *lineage, struct place at)
{
    struct uid id = at.checkpoint->summary.id;
    VEC_EACH (slot, &lineage->state->runs) {
        struct run_state *run;
        if (&(*slot)->run == at.run || !slot_may_name(*slot, id))
            continue;
        TRY(state_open_run(&run, lineage->state, *slot));
        VEC_EACH (other, &run->checkpoints)
            if (uid_equal(other->summary.parent, id))
                add_row(lineage, "fork", other->summary.id, (struct place){run, other});
    }
    return CKPT_OK;
}

static int look_at_lineage(void *arg, struct state *state)
{
    struct lineage *lineage = arg;
    struct resolved_ref resolved;
    lineage->state = state;
    TRY(runs_resolve(&resolved, state, lineage->address,
                     store_ref_flags(lineage->store, REF_REMOVED_TOO)));
    struct place at = {resolved.run, resolved.checkpoint};
    TRY(add_relative(lineage, "parent", at, at.checkpoint->summary.parent));
    TRY(add_origins(lineage, at));
    TRY(add_relative(lineage, "base", at, at.checkpoint->summary.base));
    return add_forks(lineage, at);
}

int ckpt_store_lineage(ckpt_table **table, ckpt_store *store, const char *address)
{
    static const char *const columns[] = {"relation", "run", "step", "id", "state"};
    REQUIRE(table);
    *table = NULL;
    TRY(store_check(store));
    REQUIRE(address);
    TRY(table_new(table, columns, COUNT_OF(columns)));
    struct lineage lineage = {.store = store, .address = address, .table = *table};
    int rc = log_look(&store->log, look_at_lineage, &lineage, NULL);
    map_free(&lineage.visited);
    return table_finish(table, rc);
}
