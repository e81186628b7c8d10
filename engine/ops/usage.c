/* Where a store's space goes, by run. */
#include "base/map.h"
#include "base/table.h"
#include "engine/chunk/pack.h"
#include "engine/ops/gc.h"
#include "engine/ops/list.h"
#include "engine/pipeline/contents.h"

typedef struct tally {
    const char *run;
    uint64_t checkpoints, logical, stored, shared, dead;
} tally;

/* Something that checkpoints use: a chunk, the fixed part of a pack, or a manifest. */
typedef struct asset {
    tally *first_user, *last_user;
    bool shared;
} asset;

/* What is known of one save's folder. */
typedef struct folder {
    tally *run; /* that wrote it */
    bool open;
    uint64_t used;
} folder;

typedef struct census {
    ckpt_store *store;
    arena memory;
    VEC(tally *) runs;
    tally total;
    tally *current;
    ckpt_list *list;
    VEC(tally *) owners; /* of each item of the list */
    map assets, folders;
    object_list found;
} census;

static folder *folder_of(census *count, uid save)
{
    folder *place = map_get(&count->folders, &save, sizeof save);
    if (!place && (place = arena_alloc(&count->memory, 1, sizeof *place)) &&
        map_put(&count->folders, &save, sizeof save, place) != CKPT_OK)
        return NULL;
    return place;
}

static int claim_folder(census *count, uid save, bool open)
{
    folder *place = folder_of(count, save);
    if (!place)
        return CKPT_ENOMEM;
    *place = (folder){.run = count->current, .open = open};
    return CKPT_OK;
}

static int claim_ended(void *count, uid save)
{
    return claim_folder(count, save, false);
}

static int note_checkpoint(census *count, const run_state *run, const checkpoint_state *saved)
{
    if (!checkpoint_exists(saved))
        return CKPT_OK;
    count->current->checkpoints += !*saved->facts.attachment;
    count->current->logical += saved->facts.logical_bytes;
    TRY(VEC_PUSH(&count->owners, count->current));
    return list_add(count->list, run, saved);
}

static int look_at_store(void *arg, state *now)
{
    census *count = arg;
    TRY(state_open_all(now));
    VEC_EACH (slot, &now->runs) {
        const run_state *run = &(*slot)->run;
        tally *row = count->current = arena_alloc(&count->memory, 1, sizeof *row);
        if (!row || !(row->run = arena_strdup(&count->memory, run->name)))
            return CKPT_ENOMEM;
        TRY(VEC_PUSH(&count->runs, row));
        VEC_EACH (saved, &run->checkpoints)
            TRY(note_checkpoint(count, run, saved));
        VEC_EACH (attached, &run->attachments)
            TRY(note_checkpoint(count, run, attached));
        TRY(run_each_ended_save(run, claim_ended, count));
    }
    VEC_EACH (open, &now->open)
        TRY(claim_folder(count, open->save, true));
    return CKPT_OK;
}

/* Runs are counted one after another, so an asset's last user tells whether this run has met it. */
static int use(census *count, location place, uint64_t size)
{
    tally *run = count->current;
    asset *known = map_get(&count->assets, &place, sizeof place);
    if (!known) {
        folder *home = folder_of(count, place.pack.save);
        known = arena_copy(&count->memory, &(asset){.first_user = run}, sizeof *known);
        TRY(home && known ? map_put(&count->assets, &place, sizeof place, known) : CKPT_ENOMEM);
        home->used += size;
        count->total.stored += size;
    }
    if (known->last_user == run)
        return CKPT_OK;
    known->last_user = run;
    run->stored += size;
    if (known->first_user == run)
        return CKPT_OK;
    run->shared += size;
    known->first_user->shared += known->shared ? 0 : size;
    count->total.shared += known->shared ? 0 : size;
    known->shared = true;
    return CKPT_OK;
}

static int use_chunk(void *arg, const stored_piece *piece, chunk *row)
{
    (void)piece;
    TRY(use(arg, (location){row->pack.id, WHOLE_PACK}, pack_overhead(0)));
    return use(arg, chunk_location(row), row->stored_size + CHUNK_ROW_BYTES);
}

static int count_checkpoint(census *count, const listed *one)
{
    contents stored;
    int rc = contents_open_whole(&stored, count->store->io, one->save, &one->root, NULL);
    if (rc == CKPT_ECORRUPT)
        store_warn(count->store, "%s is counted as dead in part: %s", listed_label(one).text,
                   ckpt_error_message());
    uint64_t size = one->root.size;
    for (size_t rank = 0; rank < stored.top.part_count; rank++)
        size += stored.top.parts[rank].size;
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT)
        rc = use(count, (location){{one->save, UINT32_MAX, 0}, 0}, size);
    if (rc == CKPT_OK)
        rc = contents_each_chunk(&stored, use_chunk, count);
    contents_close(&stored);
    return rc;
}

static void count_dead(census *count)
{
    VEC_EACH (each, &count->found.objects) {
        folder *place = map_get(&count->folders, &each->name.pack.save, sizeof(uid));
        if (!place || place->open || !place->run)
            continue;
        /* Of a folder's bytes, as many as are in use are set aside, and the rest are dead. */
        uint64_t dead = each->size - min_u64(each->size, place->used);
        place->used -= each->size - dead;
        place->run->dead += dead;
        count->total.dead += dead;
    }
}

static void add_tally(ckpt_table *table, const tally *row)
{
    const uint64_t cells[] = {row->checkpoints, row->logical, row->stored, row->shared, row->dead};
    table_add_text(table, row->run);
    for (size_t i = 0; i < COUNT_OF(cells); i++)
        table_add_integer(table, (int64_t)cells[i]);
}

static int take_census(census *count, ckpt_table *table)
{
    TRY(list_new(&count->list));
    TRY(log_look(&count->store->log, look_at_store, count, NULL));
    for (size_t i = 0; i < count->owners.count; i++) {
        count->current = count->owners.items[i];
        TRY(count_checkpoint(count, &count->list->checkpoints.items[i]));
    }
    TRY(object_list_read(&count->found, count->store->io, KEY_SAVES, NULL));
    count_dead(count);
    VEC_EACH (row, &count->runs) {
        add_tally(table, *row);
        count->total.checkpoints += (*row)->checkpoints;
        count->total.logical += (*row)->logical;
    }
    add_tally(table, &count->total);
    return CKPT_OK;
}

int ckpt_store_usage(ckpt_table **table, ckpt_store *store)
{
    static const char *const columns[] = {"run",          "checkpoints",  "logical_bytes",
                                          "stored_bytes", "shared_bytes", "dead_bytes"};
    REQUIRE(table);
    *table = NULL;
    TRY(store_check(store));
    TRY(table_new(table, columns, COUNT_OF(columns)));
    census count = {.store = store};
    int rc = take_census(&count, *table);
    VEC_FREE(&count.runs);
    VEC_FREE(&count.owners);
    VEC_FREE(&count.found.objects);
    ckpt_list_free(count.list);
    map_free(&count.assets);
    map_free(&count.folders);
    arena_free(&count.memory);
    return table_finish(table, rc);
}
