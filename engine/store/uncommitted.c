#include "engine/store/uncommitted.h"

#include <string.h>

enum save_status save_status_of(const struct state *now, const struct run_state *run,
                                struct uid save)
{
    if (state_find_open(now, save))
        return SAVE_STATUS_OPEN;
    if (run && run_find_held(run, save))
        return SAVE_STATUS_HELD;
    return run && run_has_ended(run, save) ? SAVE_STATUS_ENDED : SAVE_STATUS_UNKNOWN;
}

static int mark_save(void *saves, struct uid save)
{
    return map_mark(saves, &save, sizeof save);
}

int uncommitted_mark_ended(struct map *ended, struct state *now)
{
    TRY(state_open_all(now));
    VEC_EACH (slot, &now->runs)
        TRY(run_each_ended_save(&(*slot)->run, mark_save, ended));
    return CKPT_OK;
}

static int look_at_ended(void *ended, struct state *now)
{
    return uncommitted_mark_ended(ended, now);
}

struct root_query {
    const struct root *top;
    enum save_status how;
    bool known;
};

static int look_for_root(void *arg, struct state *now)
{
    struct root_query *seen = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, seen->top->said.run));
    seen->how = save_status_of(now, run, seen->top->save);
    seen->known = run && run_find(run, seen->top->said.facts.id);
    return CKPT_OK;
}

/* The root was read first, so a whole log has the begin record of its save. */
static int visit_if_uncommitted(ckpt_store *store, struct uid save, uncommitted_fn visit, void *arg,
                                const cancel_flag *cancel)
{
    struct manifest_reader stored;
    int rc = manifest_reader_open(&stored, store->io, save, NULL, cancel);
    if (rc != CKPT_OK)
        return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
    struct root_query seen = {.top = &stored.top};
    rc = log_confirm_end(&store->log, cancel);
    if (rc == CKPT_OK)
        rc = log_look_from(&store->log, 0, look_for_root, &seen, cancel);
    if (rc == CKPT_OK && seen.how != SAVE_STATUS_ENDED)
        rc = visit(arg, &stored, seen.how, seen.known);
    manifest_reader_close(&stored);
    return rc;
}

int uncommitted_each(ckpt_store *store, const struct object_list *found, uncommitted_fn visit,
                     void *arg, const cancel_flag *cancel)
{
    struct map ended = {0};
    int rc = found->objects.count > 0 ? log_look_from(&store->log, 0, look_at_ended, &ended, cancel)
                                      : CKPT_OK;
    VEC_EACH (each, &found->objects) {
        struct uid save = each->name.pack.save;
        if (rc == CKPT_OK && each->name.kind == SAVE_ROOT && !map_get(&ended, &save, sizeof save))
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
static int look_at_naming(void *arg, struct state *now)
{
    struct naming_query *asked = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, asked->run));
    const struct checkpoint_state *latest = run ? run_last(run, false) : NULL;
    asked->by_run &= !latest || latest->held.save.bytes[0] == run_first_byte(asked->run);
    VEC_EACH (open, &now->open)
        if (strcmp(open->run, asked->run) == 0)
            asked->by_run &= open->save.bytes[0] == run_first_byte(asked->run);
    for (size_t i = 0; run && i < run->held_saves.count; i++)
        asked->by_run &= run->held_saves.items[i].held.save.bytes[0] == run_first_byte(asked->run);
    return CKPT_OK;
}

int uncommitted_list_run(struct object_list *found, ckpt_store *store, const char *run,
                         const cancel_flag *cancel)
{
    struct naming_query asked = {run, store->format >= FORMAT_VERSION};
    TRY(log_look_from(&store->log, 0, look_at_naming, &asked, cancel));
    return object_list_read(found, store->io, asked.by_run ? key_of_run_saves(run).text : KEY_SAVES,
                            cancel);
}

void uncommitted_describe(struct record *change, const struct manifest_reader *stored,
                          const struct pack_list *packs)
{
    change->run = stored->top.said.run;
    change->save = stored->top.save;
    change->said = stored->top.said;
    change->root = stored->stored_root;
    change->packs = packs->items;
    change->pack_count = packs->count;
}
