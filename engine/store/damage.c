#include "engine/store/damage.h"

#include "engine/store/catalog_sync.h"
#include "engine/store/change.h"
#include "engine/store/marker.h"

struct damage_report {
    const struct list_item *one; /* or NULL */
    struct uid finder;           /* without `one`: the save that had the places pinned */
    const struct location *places;
    size_t count;
    bool mark;
    bool judged, gone;
};

static int look_at_places(void *places, struct state *now)
{
    VEC_EACH (place, &now->damaged)
        TRY(map_mark(places, place, sizeof *place));
    return CKPT_OK;
}

int damage_list(struct map *places, ckpt_store *store)
{
    return log_look_from(&store->log, 0, look_at_places, places, NULL);
}

static int add_new_places(struct record *change, const struct damage_report *found,
                          struct state *now, struct map *known)
{
    TRY(look_at_places(known, now));
    change->damaged = arena_alloc(&change->memory, found->count, sizeof(struct location));
    if (!change->damaged)
        return CKPT_ENOMEM;
    for (const struct location *place = found->places; place < found->places + found->count;
         place++) {
        if (!map_get(known, place, sizeof *place))
            change->damaged[change->damaged_count++] = *place;
        TRY(map_mark(known, place, sizeof *place));
    }
    return CKPT_OK;
}

static int compose_damage(void *arg, struct state *now, struct record *change)
{
    struct damage_report *found = arg;
    const struct list_item *one = found->one;
    if (one) {
        const struct checkpoint_state *saved;
        TRY(list_item_find(&saved, now, one));
        found->judged = true;
        found->gone = !saved;
        if (found->gone)
            return CKPT_OK;
        change->run = one->said.run;
        if (found->mark && saved->state == CKPT_STATE_LIVE)
            TRY(record_add_id(change, saved->facts.id));
    } else if (!state_find_open(now, found->finder)) {
        found->gone = true;
        return CKPT_OK;
    }
    struct map known = {0};
    int rc = found->count > 0 ? add_new_places(change, found, now, &known) : CKPT_OK;
    map_free(&known);
    if (change->id_count > 0 || change->damaged_count > 0)
        change->kind = RECORD_DAMAGE;
    return rc;
}

int damage_record(struct failure *unrecorded, ckpt_store *store, const struct list_item *one,
                  const struct location *places, size_t count, bool mark)
{
    struct failure cause = {0};
    failure_keep(&cause, CKPT_ECORRUPT);
    struct damage_report found = {.one = one, .places = places, .count = count, .mark = mark};
    int rc = log_confirm_end(&store->log, NULL);
    if (rc == CKPT_OK)
        rc = store_append(store, compose_damage, &found, NULL);
    if (rc != CKPT_OK && !found.judged)
        return fail_within(rc, "%s is damaged or has been removed (%s), and the log cannot be read",
                           list_item_label(one).text, cause.message);
    failure_keep(unrecorded, rc);
    if (rc == CKPT_OK && !found.gone)
        catalog_sync_follow(store, CATALOG_SYNC_ROWS);
    if (found.gone)
        return list_item_fail_gone(one);
    return fail(CKPT_ECORRUPT, "%s is damaged: %s", list_item_label(one).text, cause.message);
}

int damage_report(ckpt_store *store, const struct list_item *one, const struct location *places,
                  size_t count, bool mark)
{
    /* Loads need no write access, so failing to append is no failure. */
    return damage_record(&(struct failure){0}, store, one, places, count, mark);
}

void damage_bar(ckpt_store *store, struct uid save, const struct location *places, size_t count)
{
    if (count == 0)
        return;
    struct damage_report found = {.finder = save, .places = places, .count = count};
    store_append(store, compose_damage, &found, NULL);
    if (found.gone)
        return;
    store_warn(store,
               "stored chunks were found lost or damaged, the first in %s, and are written afresh: "
               "`chunkpoint verify` shows what they cost",
               key_of_pack(places->pack).text);
}

struct damage_clear {
    const struct list_item *one;
    struct map barred, good;
    bool any;
};

static int note_good(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    (void)piece;
    struct damage_clear *job = arg;
    const struct location places[] = {chunk_location(row), {row->pack.id, WHOLE_PACK}};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (!map_get(&job->barred, &places[i], sizeof(struct location)))
            continue;
        job->any = true;
        TRY(map_mark(&job->good, &places[i], sizeof(struct location)));
    }
    return CKPT_OK;
}

static int compose_clear(void *arg, struct state *now, struct record *change)
{
    const struct damage_clear *job = arg;
    const struct checkpoint_state *saved;
    TRY(list_item_find(&saved, now, job->one));
    if (saved && saved->state == CKPT_STATE_DAMAGED)
        TRY(record_add_id(change, saved->facts.id));
    change->damaged = arena_alloc(&change->memory, now->damaged.count, sizeof(struct location));
    if (!change->damaged)
        return CKPT_ENOMEM;
    VEC_EACH (place, &now->damaged)
        if (map_get(&job->good, place, sizeof *place))
            change->damaged[change->damaged_count++] = *place;
    change->run = job->one->said.run;
    if (change->id_count > 0 || change->damaged_count > 0)
        change->kind = RECORD_CLEAR;
    return CKPT_OK;
}

int damage_clear(ckpt_store *store, const struct list_item *one,
                 const struct manifest_reader *stored)
{
    struct damage_clear job = {.one = one, .any = one->info.state == CKPT_STATE_DAMAGED};
    int rc = damage_list(&job.barred, store);
    if (rc == CKPT_OK && job.barred.nodes)
        rc = manifest_reader_each_chunk(stored, note_good, &job);
    if (rc == CKPT_OK && job.any && store->format < FORMAT_VERSION)
        marker_read(store, NULL); /* another process may have raised it */
    if (rc == CKPT_OK && job.any)
        rc = store_append_or_apply(store, store->format == FORMAT_VERSION, compose_clear, &job,
                                   NULL);
    map_free(&job.barred);
    map_free(&job.good);
    return rc;
}
