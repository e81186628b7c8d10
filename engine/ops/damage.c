#include "engine/ops/damage.h"

#include "base/map.h"
#include "engine/ops/index.h"

typedef struct finding {
    const listed *one; /* or NULL */
    uid finder;        /* without `one`: the save that had the places pinned */
    const location *places;
    size_t count;
    bool mark;
    bool judged, gone;
} finding;

static int add_new_places(record *change, const finding *found, const state *now, map *known)
{
    VEC_EACH (place, &now->damaged)
        TRY(map_mark(known, place, sizeof *place));
    change->damaged = arena_alloc(&change->memory, found->count, sizeof(location));
    if (!change->damaged)
        return CKPT_ENOMEM;
    for (const location *place = found->places; place < found->places + found->count; place++) {
        if (!map_get(known, place, sizeof *place))
            change->damaged[change->damaged_count++] = *place;
        TRY(map_mark(known, place, sizeof *place));
    }
    return CKPT_OK;
}

static int compose_damage(void *arg, state *now, record *change)
{
    finding *found = arg;
    const listed *one = found->one;
    if (one) {
        run_state *run;
        TRY(state_find_run(&run, now, one->said.run));
        const checkpoint_state *saved = run ? run_find(run, one->said.facts.id) : NULL;
        found->judged = true;
        found->gone =
            !saved || !checkpoint_exists(saved) || !uid_equal(saved->held.save, one->save);
        if (found->gone)
            return CKPT_OK;
        change->run = one->said.run;
        if (found->mark && saved->state == CKPT_STATE_LIVE)
            TRY(record_add_id(change, saved->facts.id));
    } else if (!state_find_open(now, found->finder)) {
        found->gone = true;
        return CKPT_OK;
    }
    map known = {0};
    int rc = found->count > 0 ? add_new_places(change, found, now, &known) : CKPT_OK;
    map_free(&known);
    if (change->id_count > 0 || change->damaged_count > 0)
        change->kind = RECORD_DAMAGE;
    return rc;
}

int damage_record(failure *unrecorded, ckpt_store *store, const listed *one, const location *places,
                  size_t count, bool mark)
{
    failure cause = {0};
    failure_keep(&cause, CKPT_ECORRUPT);
    finding found = {.one = one, .places = places, .count = count, .mark = mark};
    int rc = log_confirm_end(&store->log, NULL);
    if (rc == CKPT_OK)
        rc = store_append(store, compose_damage, &found, NULL);
    if (rc != CKPT_OK && !found.judged)
        return fail_within(rc, "%s is damaged or has been removed (%s), and the log cannot be read",
                           listed_label(one).text, cause.message);
    failure_keep(unrecorded, rc);
    if (rc == CKPT_OK && !found.gone)
        index_follow(store, INDEX_ROWS);
    if (found.gone)
        return fail(CKPT_ENOTFOUND, "%s was removed or replaced while it was being read",
                    listed_label(one).text);
    return fail(CKPT_ECORRUPT, "%s is damaged: %s", listed_label(one).text, cause.message);
}

int damage_report(ckpt_store *store, const listed *one, const location *places, size_t count,
                  bool mark)
{
    /* Loads need no write access, so failing to append is no failure. */
    return damage_record(&(failure){0}, store, one, places, count, mark);
}

void damage_bar(ckpt_store *store, uid save, const location *places, size_t count)
{
    if (count == 0)
        return;
    finding found = {.finder = save, .places = places, .count = count};
    store_append(store, compose_damage, &found, NULL);
    if (found.gone)
        return;
    store_warn(store,
               "%zu stored chunks were found damaged, the first in %s, and were written afresh: "
               "`chunkpoint repair` mends the checkpoints that use them",
               count, key_of_pack(places->pack).text);
}
