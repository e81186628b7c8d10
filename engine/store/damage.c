/* Composing the log's damage and clear records. */
#include "engine/store/damage.h"

#include "engine/store/catalog_sync.h"
#include "engine/store/change.h"
#include "engine/store/marker.h"

struct damage_report {
    const struct list_item *item; /* or NULL */
    struct uid reporter;          /* without `item`: the save that had the locations pinned */
    const struct location *locations;
    size_t count;
    bool mark;
    bool checked, gone;
};

static int mark_damaged_locations(void *locations, struct state *state)
{
    VEC_EACH (location, &state->damaged)
        TRY(map_mark(locations, location, sizeof *location));
    return CKPT_OK;
}

int damage_list(struct map *locations, ckpt_store *store)
{
    return log_look_from(&store->log, 0, mark_damaged_locations, locations, NULL);
}

static int add_new_locations(struct record *record, const struct damage_report *report,
                             struct state *state, struct map *known)
{
    TRY(mark_damaged_locations(known, state));
    record->damaged = arena_alloc(&record->arena, report->count, sizeof(struct location));
    if (!record->damaged)
        return CKPT_ENOMEM;
    for (const struct location *location = report->locations;
         location < report->locations + report->count; location++) {
        if (!map_get(known, location, sizeof *location))
            record->damaged[record->damaged_count++] = *location;
        TRY(map_mark(known, location, sizeof *location));
    }
    return CKPT_OK;
}

static int compose_damage(void *arg, struct state *state, struct record *record)
{
    struct damage_report *report = arg;
    const struct list_item *item = report->item;
    if (item) {
        const struct checkpoint_state *checkpoint;
        TRY(list_item_find(&checkpoint, state, item));
        report->checked = true;
        report->gone = !checkpoint;
        if (report->gone)
            return CKPT_OK;
        record->run = item->description.run;
        if (report->mark && checkpoint->state == CKPT_STATE_LIVE)
            TRY(record_add_id(record, checkpoint->summary.id));
    } else if (!state_find_open(state, report->reporter)) {
        report->gone = true;
        return CKPT_OK;
    }
    struct map known = {0};
    int rc = report->count > 0 ? add_new_locations(record, report, state, &known) : CKPT_OK;
    map_free(&known);
    if (record->id_count > 0 || record->damaged_count > 0)
        record->kind = RECORD_DAMAGE;
    return rc;
}

int damage_record(struct failure *unrecorded, ckpt_store *store, const struct list_item *item,
                  const struct location *locations, size_t count, bool mark)
{
    struct failure cause = {0};
    failure_keep(&cause, CKPT_ECORRUPT);
    struct damage_report report = {
        .item = item, .locations = locations, .count = count, .mark = mark};
    int rc = log_confirm_end(&store->log, NULL);
    if (rc == CKPT_OK)
        rc = store_append(store, compose_damage, &report, NULL);
    if (rc != CKPT_OK && !report.checked)
        return fail_within(rc, "%s is damaged or has been removed (%s), and the log cannot be read",
                           list_item_label(item).text, cause.message);
    failure_keep(unrecorded, rc);
    if (rc == CKPT_OK && !report.gone)
        catalog_sync_follow(store, CATALOG_SYNC_ROWS);
    if (report.gone)
        return list_item_fail_gone(item);
    return fail(CKPT_ECORRUPT, "%s is damaged: %s", list_item_label(item).text, cause.message);
}

int damage_report(ckpt_store *store, const struct list_item *item, const struct location *locations,
                  size_t count, bool mark)
{
    /* Loads need no write access, so failing to append is no failure. */
    return damage_record(&(struct failure){0}, store, item, locations, count, mark);
}

void damage_forbid_reuse(ckpt_store *store, struct uid save, const struct location *locations,
                         size_t count)
{
    if (count == 0)
        return;
    struct damage_report report = {.reporter = save, .locations = locations, .count = count};
    store_append(store, compose_damage, &report, NULL);
    if (report.gone)
        return;
    store_warn(store,
               "stored chunks were found lost or damaged, the first in %s, and are written afresh: "
               "`chunkpoint verify` shows what they cost",
               key_of_pack(locations->pack).text);
}

struct damage_clear {
    const struct list_item *item;
    struct map barred, good;
    bool any;
};

static int note_good(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    (void)piece;
    struct damage_clear *clear = arg;
    const struct location locations[] = {chunk_location(chunk), {chunk->pack.id, WHOLE_PACK}};
    for (size_t i = 0; i < COUNT_OF(locations); i++) {
        if (!map_get(&clear->barred, &locations[i], sizeof(struct location)))
            continue;
        clear->any = true;
        TRY(map_mark(&clear->good, &locations[i], sizeof(struct location)));
    }
    return CKPT_OK;
}

static int compose_clear(void *arg, struct state *state, struct record *record)
{
    const struct damage_clear *clear = arg;
    const struct checkpoint_state *checkpoint;
    TRY(list_item_find(&checkpoint, state, clear->item));
    if (checkpoint && checkpoint->state == CKPT_STATE_DAMAGED)
        TRY(record_add_id(record, checkpoint->summary.id));
    record->damaged = arena_alloc(&record->arena, state->damaged.count, sizeof(struct location));
    if (!record->damaged)
        return CKPT_ENOMEM;
    VEC_EACH (location, &state->damaged)
        if (map_get(&clear->good, location, sizeof *location))
            record->damaged[record->damaged_count++] = *location;
    record->run = clear->item->description.run;
    if (record->id_count > 0 || record->damaged_count > 0)
        record->kind = RECORD_CLEAR;
    return CKPT_OK;
}

int damage_clear(ckpt_store *store, const struct list_item *item,
                 const struct manifest_reader *manifest)
{
    struct damage_clear clear = {.item = item, .any = item->info.state == CKPT_STATE_DAMAGED};
    int rc = damage_list(&clear.barred, store);
    if (rc == CKPT_OK && clear.barred.nodes)
        rc = manifest_reader_each_chunk(manifest, note_good, &clear);
    if (rc == CKPT_OK && clear.any && store->format < FORMAT_VERSION)
        marker_read(store, NULL); /* another process may have raised it */
    if (rc == CKPT_OK && clear.any)
        rc = store_append_or_apply(store, store->format == FORMAT_VERSION, compose_clear, &clear,
                                   NULL);
    map_free(&clear.barred);
    map_free(&clear.good);
    return rc;
}
