/* Removing whole runs. All of them are checked before any is changed, and each goes from its mirror
 * first, since a run that is left only there would come back with the next resume. */
#include "engine/admin/remove_run.h"

#include "base/table.h"
#include "engine/admin/mirror_link.h"
#include "engine/state/erasure.h"
#include "engine/state/run_patterns.h"
#include "engine/store/catalog_sync.h"
#include "engine/store/gc.h"
#include "engine/store/hold.h"

#include <string.h>

/* One run in one store. */
struct erasure {
    const char *run;
    unsigned flags;
    struct label_list leaving; /* the runs whose need of a base does not count */
    struct run_traces traces;  /* of its copy on the disk */
    bool only_looks;
};

static int check_erasable(const struct erasure *erasure, struct state *state,
                          const struct run_state *run)
{
    const char *dependant;
    TRY(state_require_undamaged(state, "removing runs"));
    TRY(erasure_find_dependant(&dependant, state, run, &erasure->leaving));
    if (dependant)
        return fail(CKPT_ECONFLICT, "run \"%s\" has the base of run \"%s\": remove that one first",
                    run->name, dependant);
    if (run->tags.count > 0 && !(erasure->flags & CKPT_REMOVE_TAGGED))
        return fail(CKPT_ECONFLICT,
                    "run \"%s\" has a checkpoint tagged \"%s\": delete the tag, or ask to remove "
                    "tagged ones",
                    run->name, run->tags.items->name);
    return CKPT_OK;
}

static int compose_erase(void *arg, struct state *state, struct record *record)
{
    const struct erasure *erasure = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, erasure->run));
    TRY(run ? check_erasable(erasure, state, run) : CKPT_OK);
    record->discards = erasure->flags & CKPT_REMOVE_EVERYWHERE;
    return run && !erasure->only_looks ? erasure_compose(record, state, run, &erasure->traces)
                                       : CKPT_OK;
}

static int check_in(ckpt_store *store, struct erasure erasure, const cancel_flag *cancel)
{
    erasure.only_looks = true;
    return store_append(store, compose_erase, &erasure, cancel);
}

/* A save that the log lacks is recorded first, or it would bring the run back. */
static int erase_in(ckpt_store *store, struct erasure erasure, const cancel_flag *cancel)
{
    struct object_list objects = {0};
    int rc = uncommitted_list_run(&objects, store, erasure.run, cancel);
    if (rc == CKPT_OK)
        rc = hold_unknown(store, &objects, cancel);
    VEC_FREE(&objects.objects);
    TRY(rc);
    TRY(store_append(store, compose_erase, &erasure, cancel));
    return storage_clear_debris(store->storage, key_of_run_metadata(erasure.run).text, 0, cancel);
}

/* The caller is told that the metadata has gone, so this is not left to the background. */
static int clean_up(ckpt_store *store, struct meter *meter)
{
    int rc = catalog_sync_forget(store);
    if (rc == CKPT_OK)
        rc = gc_retired(store, meter);
    return rc == CKPT_OK
               ? rc
               : fail_within(rc, "the removal stands, but `chunkpoint gc %s` must finish it",
                             store_address(store));
}

/* ---- On request ---- */

struct chosen_run {
    struct erasure erasure;
    const char *mirror_address;
    ckpt_store *mirror; /* the first run that has it owns it */
    bool owns_mirror, is_done;
    uint64_t checkpoints, attachments, logical_bytes;
};

struct run_removal {
    ckpt_store *store;
    struct arena arena;
    const char *pattern;
    unsigned flags;
    struct meter *meter;
    ckpt_table *report;
    VEC(struct chosen_run) runs;
    VEC(const char *) names;
};

static int choose_run(struct run_removal *removal, const struct run_state *run)
{
    struct chosen_run chosen = {
        .erasure = {.run = arena_strdup(&removal->arena, run->name), .flags = removal->flags}};
    if (run->mirror && !(removal->flags & (CKPT_REMOVE_EVERYWHERE | CKPT_REMOVE_LOCAL_ONLY)))
        return mirror_link_refuse_removal(run->name, run->mirror);
    if (run->mirror && (removal->flags & CKPT_REMOVE_EVERYWHERE) &&
        !(chosen.mirror_address = arena_strdup(&removal->arena, run->mirror)))
        return CKPT_ENOMEM;
    VEC_EACH (checkpoint, &run->checkpoints) {
        chosen.checkpoints += checkpoint_exists(checkpoint);
        chosen.logical_bytes += checkpoint_exists(checkpoint) * checkpoint->summary.logical_bytes;
    }
    VEC_EACH (attached, &run->attachments)
        chosen.attachments +=
            checkpoint_exists(attached) && !is_hidden_attachment(&attached->summary);
    TRY(chosen.erasure.run ? VEC_PUSH(&removal->names, chosen.erasure.run) : CKPT_ENOMEM);
    TRY(VEC_PUSH(&removal->runs, chosen));
    return run_traces_add(&removal->runs.items[removal->runs.count - 1].erasure.traces, run);
}

static int look_for_runs(void *arg, struct state *state)
{
    struct run_removal *removal = arg;
    struct matched_runs runs = {0};
    struct run_state *named, *listed;
    TRY(state_find_run(&named, state, removal->pattern));
    TRY(state_find_listed_run(&listed, state, removal->pattern));
    if (named && !listed) /* or a second call would take the name for a pattern */
        return fail(CKPT_ENOTFOUND, "run \"%s\" has been removed already", named->name);
    int rc = runs_match(&runs, state, removal->pattern);
    VEC_EACH (run, &runs)
        rc = rc == CKPT_OK ? choose_run(removal, *run) : rc;
    VEC_FREE(&runs);
    return rc;
}

static int open_mirror(struct run_removal *removal, struct chosen_run *chosen)
{
    for (const struct chosen_run *other = removal->runs.items; other < chosen; other++)
        if (other->mirror && strcmp(other->mirror_address, chosen->mirror_address) == 0)
            chosen->mirror = other->mirror;
    chosen->owns_mirror = !chosen->mirror;
    return chosen->mirror ? CKPT_OK
                          : mirror_link_open_for_removal(&chosen->mirror, removal->store,
                                                         chosen->mirror_address);
}

static int in_both(struct run_removal *removal, const struct chosen_run *chosen,
                   int (*act)(ckpt_store *store, struct erasure erasure, const cancel_flag *cancel))
{
    int rc =
        chosen->mirror ? act(chosen->mirror, chosen->erasure, &removal->meter->cancel) : CKPT_OK;
    TRY(rc == CKPT_OK ? rc : fail_within(rc, "the mirror %s", chosen->mirror_address));
    return act(removal->store, chosen->erasure, &removal->meter->cancel);
}

/* With `in_order`, a run waits while another has its base there. */
static int erase_some(bool *any, struct run_removal *removal, bool in_order)
{
    *any = false;
    VEC_EACH (chosen, &removal->runs) {
        struct erasure alone = chosen->erasure;
        alone.leaving.count = 0;
        if (chosen->is_done ||
            (in_order && check_in(removal->store, alone, &removal->meter->cancel) != CKPT_OK))
            continue;
        TRY(in_both(removal, chosen, erase_in));
        chosen->is_done = *any = true;
        table_add_text(removal->report, alone.run);
        table_add_integer(removal->report, (int64_t)chosen->checkpoints);
        table_add_integer(removal->report, (int64_t)chosen->attachments);
        table_add_integer(removal->report, (int64_t)chosen->logical_bytes);
        table_add_text(removal->report, chosen->mirror_address);
    }
    return CKPT_OK;
}

static int run_removal(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"run", "checkpoints", "attachments", "logical_bytes",
                                          "mirror"};
    struct run_removal *removal = arg;
    removal->meter = op_meter(op);
    TRY(op_new_report(&removal->report, op, columns, COUNT_OF(columns)));
    TRY(log_look(&removal->store->log, look_for_runs, removal, &removal->meter->cancel));
    VEC_EACH (chosen, &removal->runs) {
        chosen->erasure.leaving = (struct label_list){removal->names.items, removal->names.count};
        TRY(chosen->mirror_address ? open_mirror(removal, chosen) : CKPT_OK);
        TRY(in_both(removal, chosen, check_in));
    }
    bool any = true;
    while (any)
        TRY(erase_some(&any, removal, true));
    TRY(erase_some(&any, removal, false));
    TRY(clean_up(removal->store, removal->meter));
    VEC_EACH (chosen, &removal->runs)
        TRY(chosen->owns_mirror ? clean_up(chosen->mirror, removal->meter) : CKPT_OK);
    store_warn_of_advice(removal->store, removal->store); /* a bucket may keep old versions */
    return CKPT_OK;
}

static void release_removal(void *arg)
{
    struct run_removal *removal = arg;
    VEC_EACH (chosen, &removal->runs) {
        ckpt_store_close(chosen->owns_mirror ? chosen->mirror : NULL);
        VEC_FREE(&chosen->erasure.traces.lineages);
    }
    VEC_FREE(&removal->runs);
    VEC_FREE(&removal->names);
    arena_free(&removal->arena);
    ckpt_store_close(removal->store);
    mem_free(removal);
}

int ckpt_store_remove_run(ckpt_op **op, ckpt_store *store, const char *run, unsigned flags)
{
    REQUIRE(op);
    *op = NULL;
    TRY(mirror_link_check_removal(flags));
    TRY(store_check(store));
    REQUIRE(run);
    if (strchr(run, '@'))
        return fail(CKPT_EINVAL, "\"%.300s\" is a checkpoint's address, and not a run's name", run);
    TRY(store_check_writable(store));
    struct run_removal *removal = mem_alloc(1, sizeof *removal);
    if (!removal)
        return CKPT_ENOMEM;
    *removal = (struct run_removal){.store = store_retain(store), .flags = flags};
    if ((removal->pattern = arena_strdup(&removal->arena, run)))
        return op_start(op, run_removal, release_removal, removal);
    release_removal(removal);
    return CKPT_ENOMEM;
}

/* ---- After the mirror ---- */

static int look_at_disk(void *arg, struct state *state)
{
    struct erasure *erasure = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, erasure->run));
    return run_traces_add(&erasure->traces, run);
}

struct mirror_query {
    const struct erasure *erasure;
    bool is_erased, is_certain;
};

static int look_at_mirror(void *arg, struct state *state)
{
    struct mirror_query *query = arg;
    const struct run_state *run;
    TRY(state_read_run(&run, state, query->erasure->run));
    const struct erased_history *erased = erasure_find(run, &query->erasure->traces);
    uint64_t granted = run_granted_generation(run, query->erasure->traces.last_claim);
    query->is_erased = erased != NULL;
    query->is_certain = erased && erased->discards && granted != 0 && granted < erased->generation;
    return CKPT_OK;
}

static int follow_mirror(bool *is_removed, struct erasure *erasure, ckpt_store *disk,
                         ckpt_store *mirror, const cancel_flag *cancel)
{
    struct mirror_query query = {.erasure = erasure};
    TRY(log_look_from(&disk->log, 0, look_at_disk, erasure, cancel));
    int rc = erasure->traces.lineages.count > 0
                 ? log_look(&mirror->log, look_at_mirror, &query, cancel)
                 : CKPT_OK;
    TRY(rc == CKPT_OK ? rc : fail_within(rc, "the mirror cannot be read"));
    *is_removed = query.is_erased;
    if (!query.is_erased)
        return CKPT_OK;
    if (!query.is_certain || store_check_writable(disk) != CKPT_OK)
        return fail(CKPT_ECONFLICT,
                    "the mirror %s has removed run \"%s\", which %s still has: remove it there too "
                    "with `chunkpoint rm STORE --run RUN --local-only`, or name it to `chunkpoint "
                    "sync` to bring it back",
                    store_address(mirror), erasure->run, store_address(disk));
    TRY(log_look_synced(&mirror->log, NULL, NULL, cancel));
    TRY(erase_in(disk, *erasure, cancel));
    store_warn(disk, "run \"%s\" was removed everywhere, and now from %s too", erasure->run,
               store_address(disk));
    return clean_up(disk, &(struct meter){0});
}

int remove_run_after_mirror(bool *is_removed, ckpt_store *disk, ckpt_store *mirror, const char *run,
                            const cancel_flag *cancel)
{
    struct erasure erasure = {.run = run, .flags = CKPT_REMOVE_TAGGED};
    int rc = follow_mirror(is_removed, &erasure, disk, mirror, cancel);
    VEC_FREE(&erasure.traces.lineages);
    return rc;
}
