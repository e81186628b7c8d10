/* Comparing the roots in storage with what the log says of their saves. */
#include "engine/store/uncommitted.h"

#include <string.h>

enum save_status save_status_of(const struct state *state, const struct run_state *run,
                                struct uid save)
{
    if (state_find_open(state, save))
        return SAVE_STATUS_OPEN;
    if (run && run_find_held(run, save))
        return SAVE_STATUS_HELD;
    return run && run_has_ended(run, save) ? SAVE_STATUS_ENDED : SAVE_STATUS_UNKNOWN;
}

static int mark_save(void *saves, struct uid save)
{
    return map_mark(saves, &save, sizeof save);
}

int uncommitted_mark_ended(struct map *ended, struct state *state)
{
    TRY(state_open_all(state));
    VEC_EACH (slot, &state->runs)
        TRY(run_each_ended_save(&(*slot)->run, mark_save, ended));
    return CKPT_OK;
}

static int look_at_ended(void *ended, struct state *state)
{
    return uncommitted_mark_ended(ended, state);
}

struct root_query {
    const struct root *root;
    enum save_status status;
    bool known;
};

static int look_for_root(void *arg, struct state *state)
{
    struct root_query *query = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, query->root->description.run));
    query->status = save_status_of(state, run, query->root->save);
    query->known = run && run_find(run, query->root->description.summary.id);
    return CKPT_OK;
}

/* The root was read first, so a whole log has the begin record of its save. */
static int visit_if_uncommitted(ckpt_store *store, struct uid save, uncommitted_fn visit, void *arg,
                                const cancel_flag *cancel)
{
    struct manifest_reader manifest;
    int rc = manifest_reader_open(&manifest, store->storage, save, NULL, cancel);
    if (rc != CKPT_OK)
        return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
    struct root_query query = {.root = &manifest.root};
    rc = log_confirm_end(&store->log, cancel);
    if (rc == CKPT_OK)
        rc = log_look_from(&store->log, 0, look_for_root, &query, cancel);
    if (rc == CKPT_OK && query.status != SAVE_STATUS_ENDED)
        rc = visit(arg, &manifest, query.status, query.known);
    manifest_reader_close(&manifest);
    return rc;
}

int uncommitted_each(ckpt_store *store, const struct object_list *objects, uncommitted_fn visit,
                     void *arg, const cancel_flag *cancel)
{
    struct map ended = {0};
    int rc = objects->objects.count > 0
                 ? log_look_from(&store->log, 0, look_at_ended, &ended, cancel)
                 : CKPT_OK;
    VEC_EACH (object, &objects->objects) {
        struct uid save = object->name.pack.save;
        if (rc == CKPT_OK && object->name.kind == SAVE_ROOT && !map_get(&ended, &save, sizeof save))
            rc = visit_if_uncommitted(store, save, visit, arg, cancel);
    }
    map_free(&ended);
    return rc;
}

struct naming_query {
    const char *run;
    bool by_run;
};

/* The first release gave its saves any first byte. */
static int look_at_naming(void *arg, struct state *state)
{
    struct naming_query *query = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, query->run));
    const struct checkpoint_state *latest = run ? run_last(run, false) : NULL;
    query->by_run &= !latest || latest->references.save.bytes[0] == run_first_byte(query->run);
    VEC_EACH (open, &state->open)
        if (strcmp(open->run, query->run) == 0)
            query->by_run &= open->save.bytes[0] == run_first_byte(query->run);
    for (size_t i = 0; run && i < run->held_saves.count; i++)
        query->by_run &=
            run->held_saves.items[i].references.save.bytes[0] == run_first_byte(query->run);
    return CKPT_OK;
}

int uncommitted_list_run(struct object_list *objects, ckpt_store *store, const char *run,
                         const cancel_flag *cancel)
{
    struct naming_query query = {run, store->format >= FORMAT_VERSION};
    TRY(log_look_from(&store->log, 0, look_at_naming, &query, cancel));
    return object_list_read(objects, store->storage,
                            query.by_run ? key_of_run_saves(run).text : KEY_SAVES, cancel);
}

void uncommitted_describe(struct record *record, const struct manifest_reader *manifest,
                          const struct pack_list *packs)
{
    record->run = manifest->root.description.run;
    record->save = manifest->root.save;
    record->description = manifest->root.description;
    record->root = manifest->stored_root;
    record->packs = packs->items;
    record->pack_count = packs->count;
}
