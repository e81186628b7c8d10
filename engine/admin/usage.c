/* Where a store's space goes, by run.
 *
 * Only bytes that a listing shows are counted, and each once: checkpoints claim theirs first, then
 * held saves, and what is left over goes by what the log says of its folder. */
#include "base/table.h"
#include "catalog/catalog.h"
#include "engine/chunk/pack.h"
#include "engine/store/hold.h"
#include "engine/store/list.h"

#include <inttypes.h>
#include <string.h>

struct run_usage {
    const char *run;
    uint64_t checkpoints, logical, stored, shared, dead, held, other;
    struct buffer held_saves;
};

/* Something that checkpoints use: a chunk, the fixed part of a pack, or a manifest. */
struct usage_item {
    uint64_t size;
    struct run_usage *first_user, *last_user;
    bool shared;
};

/* What is known of one save's folder. */
struct folder {
    struct run_usage *run; /* that wrote it */
    enum save_status how;
};

struct usage_scan {
    ckpt_store *store;
    struct arena memory;
    VEC(struct run_usage *) runs;
    struct run_usage total;
    struct run_usage *current;
    ckpt_list *checkpoints, *held_saves;
    struct map by_name, assets, folders;
    struct map unclaimed; /* the bytes of each stock */
    struct object_list found;
};

/* A stock is a pack, or all else in a save's folder, which is mostly its manifest. */
static struct pack_id manifest_group(struct uid save)
{
    return (struct pack_id){save, UINT32_MAX, 0};
}

static struct pack_id group_of(const struct save_object *name)
{
    return name->kind == SAVE_PACK ? name->pack : manifest_group(name->pack.save);
}

static int switch_to_run(struct usage_scan *count, const char *name)
{
    if ((count->current = map_get(&count->by_name, name, strlen(name) + 1)))
        return CKPT_OK;
    struct run_usage *row = count->current = arena_alloc(&count->memory, 1, sizeof *row);
    if (!row || !(row->run = arena_strdup(&count->memory, name)))
        return CKPT_ENOMEM;
    TRY(VEC_PUSH(&count->runs, row));
    return map_put(&count->by_name, name, strlen(name) + 1, row);
}

static int note_folder(struct usage_scan *count, struct uid save, enum save_status how)
{
    struct folder *place =
        arena_copy(&count->memory, &(struct folder){count->current, how}, sizeof *place);
    return place ? map_put(&count->folders, &save, sizeof save, place) : CKPT_ENOMEM;
}

static int note_ended(void *count, struct uid save)
{
    return note_folder(count, save, SAVE_STATUS_ENDED);
}

static int note_checkpoint(struct usage_scan *count, const struct run_state *run,
                           const struct checkpoint_state *saved)
{
    if (!checkpoint_exists(saved))
        return CKPT_OK;
    count->current->checkpoints += !*saved->facts.attachment;
    count->current->logical += saved->facts.logical_bytes;
    return list_add(count->checkpoints, run, saved);
}

static int look_at_store(void *arg, struct state *now)
{
    struct usage_scan *count = arg;
    TRY(state_open_all(now));
    VEC_EACH (slot, &now->runs) {
        const struct run_state *run = &(*slot)->run;
        TRY(switch_to_run(count, run->name));
        VEC_EACH (saved, &run->checkpoints)
            TRY(note_checkpoint(count, run, saved));
        VEC_EACH (attached, &run->attachments)
            TRY(note_checkpoint(count, run, attached));
        VEC_EACH (each, &run->held_saves)
            TRY(list_add(count->held_saves, run, each));
        TRY(run_each_ended_save(run, note_ended, count));
    }
    VEC_EACH (open, &now->open) {
        TRY(switch_to_run(count, open->run));
        TRY(note_folder(count, open->save, SAVE_STATUS_OPEN));
    }
    return CKPT_OK;
}

/* ---- What is there ---- */

static int add_size(void *sum, const char *key, uint64_t size)
{
    (void)key;
    *(uint64_t *)sum += size;
    return CKPT_OK;
}

/* Only under our own keys: a store may share its folder or bucket with other things. */
static int sum_listed_sizes(struct usage_scan *count)
{
    static const char *const prefixes[] = {KEY_MARKER,  KEY_LOG,    KEY_SNAPSHOTS,
                                           KEY_SIGNALS, KEY_LEASES, CATALOG_FILE};
    struct storage *io = count->store->io;
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        TRY(storage_list(io, prefixes[i], "", add_size, &count->total.other, NULL));
    TRY(object_list_read(&count->found, io, KEY_SAVES, NULL));
    count->total.other += count->found.foreign_bytes;
    VEC_EACH (each, &count->found.objects) {
        struct pack_id stock = group_of(&each->name);
        uint64_t *left = map_get(&count->unclaimed, &stock, sizeof stock);
        if (!left) {
            left = arena_alloc(&count->memory, 1, sizeof *left);
            TRY(left ? map_put(&count->unclaimed, &stock, sizeof stock, left) : CKPT_ENOMEM);
        }
        *left += each->size;
    }
    return CKPT_OK;
}

/* Returns how many of those bytes the stock had left. */
static uint64_t claim(struct usage_scan *count, struct pack_id stock, uint64_t size)
{
    uint64_t *left = map_get(&count->unclaimed, &stock, sizeof stock);
    if (!left)
        return 0;
    size = min_u64(size, *left);
    *left -= size;
    return size;
}

/* ---- Who needs it ---- */

static int add_item(struct usage_item **out, struct usage_scan *count, struct location place,
                    uint64_t size)
{
    struct usage_item added = {.size = claim(count, place.pack, size),
                               .first_user = count->current};
    *out = arena_copy(&count->memory, &added, sizeof added);
    return *out ? map_put(&count->assets, &place, sizeof place, *out) : CKPT_ENOMEM;
}

/* Runs are counted one after another, so an asset's last user tells whether this run has met it. */
static int use(struct usage_scan *count, struct location place, uint64_t size)
{
    struct run_usage *run = count->current;
    struct usage_item *known = map_get(&count->assets, &place, sizeof place);
    if (!known) {
        TRY(add_item(&known, count, place, size));
        count->total.stored += known->size;
    }
    if (known->last_user == run)
        return CKPT_OK;
    known->last_user = run;
    run->stored += known->size;
    if (known->first_user == run)
        return CKPT_OK;
    run->shared += known->size;
    known->first_user->shared += known->shared ? 0 : known->size;
    count->total.shared += known->shared ? 0 : known->size;
    known->shared = true;
    return CKPT_OK;
}

static int hold(struct usage_scan *count, struct location place, uint64_t size)
{
    struct usage_item *added;
    if (map_get(&count->assets, &place, sizeof place))
        return CKPT_OK;
    TRY(add_item(&added, count, place, size));
    count->current->held += added->size;
    return CKPT_OK;
}

struct chunk_visitor {
    struct usage_scan *count;
    int (*need)(struct usage_scan *count, struct location place, uint64_t size);
};

static int need_chunk(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    (void)piece;
    const struct chunk_visitor *who = arg;
    TRY(who->need(who->count, (struct location){row->pack.id, WHOLE_PACK}, pack_overhead(0)));
    return who->need(who->count, chunk_location(row), row->stored_size + CHUNK_ROW_BYTES);
}

static int count_manifest(struct chunk_visitor who, const struct list_item *one)
{
    ckpt_store *store = who.count->store;
    TRY(switch_to_run(who.count, one->said.run));
    struct manifest_reader stored;
    int rc = manifest_reader_open_whole(&stored, store->io, one->save, &one->root, NULL);
    if (rc == CKPT_ECORRUPT)
        store_warn(store, "%s is counted as dead in part: %s", list_item_label(one).text,
                   ckpt_error_message());
    uint64_t size = one->root.size;
    for (size_t rank = 0; rank < stored.top.part_count; rank++)
        size += stored.top.parts[rank].size;
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT)
        rc = who.need(who.count, (struct location){manifest_group(one->save), 0}, size);
    if (rc == CKPT_OK)
        rc = manifest_reader_each_chunk(&stored, need_chunk, &who);
    manifest_reader_close(&stored);
    return rc;
}

static int count_held(struct usage_scan *count, const struct list_item *one)
{
    TRY(count_manifest((struct chunk_visitor){count, hold}, one));
    struct buffer *names = &count->current->held_saves;
    buffer_printf(names, "%s%" PRId64 ":%s", names->size > 0 ? " " : "", one->said.facts.step,
                  uid_hex(one->save).text);
    TRY(buffer_status(names));
    return note_folder(count, one->save, SAVE_STATUS_HELD);
}

static int count_unrecorded(void *count, struct manifest_reader *stored, enum save_status how,
                            bool known)
{
    (void)how, (void)known;
    return count_held(count, &(struct list_item){.said = stored->top.said,
                                                 .save = stored->top.save,
                                                 .root = stored->stored_root});
}

static void count_leftovers(struct usage_scan *count)
{
    VEC_EACH (each, &count->found.objects) {
        const struct folder *place =
            map_get(&count->folders, &each->name.pack.save, sizeof(struct uid));
        uint64_t left = claim(count, group_of(&each->name), UINT64_MAX);
        if (!place)
            count->total.other += left;
        else if (place->how == SAVE_STATUS_ENDED)
            place->run->dead += left;
        else if (place->how == SAVE_STATUS_HELD)
            place->run->held += left;
        else
            place->run->other += left;
    }
}

static int scan_usage(struct usage_scan *count)
{
    TRY(list_new(&count->checkpoints));
    TRY(list_new(&count->held_saves));
    TRY(log_look(&count->store->log, look_at_store, count, NULL));
    TRY(sum_listed_sizes(count));
    VEC_EACH (one, &count->checkpoints->checkpoints)
        TRY(count_manifest((struct chunk_visitor){count, use}, one));
    VEC_EACH (one, &count->held_saves->checkpoints)
        TRY(count_held(count, one));
    TRY(hold_each_unrecorded(count->store, &count->found, count_unrecorded, count));
    count_leftovers(count);
    return CKPT_OK;
}

/* ---- The table ---- */

static void add_usage(ckpt_table *table, const struct run_usage *row)
{
    uint64_t disk = row->stored + row->dead + row->held + row->other;
    const uint64_t cells[] = {row->checkpoints, row->logical, row->stored, row->shared,
                              row->dead,        row->held,    disk};
    table_add_text(table, row->run);
    for (size_t i = 0; i < COUNT_OF(cells); i++)
        table_add_integer(table, (int64_t)cells[i]);
    table_add_text(table, row->held_saves.size > 0 ? buffer_text(&row->held_saves) : NULL);
}

static int compare_runs(const void *a, const void *b)
{
    return strcmp((*(struct run_usage *const *)a)->run, (*(struct run_usage *const *)b)->run);
}

static void add_usages(ckpt_table *table, struct usage_scan *count)
{
    struct run_usage *total = &count->total;
    VEC_SORT(&count->runs, compare_runs);
    VEC_EACH (row, &count->runs) {
        add_usage(table, *row);
        total->checkpoints += (*row)->checkpoints;
        total->logical += (*row)->logical;
        total->dead += (*row)->dead;
        total->held += (*row)->held;
        total->other += (*row)->other;
    }
    add_usage(table, total);
}

static void free_usage_scan(struct usage_scan *count)
{
    VEC_EACH (row, &count->runs)
        buffer_free(&(*row)->held_saves);
    VEC_FREE(&count->runs);
    VEC_FREE(&count->found.objects);
    ckpt_list_free(count->checkpoints);
    ckpt_list_free(count->held_saves);
    map_free(&count->by_name);
    map_free(&count->assets);
    map_free(&count->folders);
    map_free(&count->unclaimed);
    arena_free(&count->memory);
}

int ckpt_store_usage(ckpt_table **table, ckpt_store *store)
{
    static const char *const columns[] = {"run",          "checkpoints",  "logical_bytes",
                                          "stored_bytes", "shared_bytes", "dead_bytes",
                                          "held_bytes",   "disk_bytes",   "held_saves"};
    REQUIRE(table);
    *table = NULL;
    TRY(store_check(store));
    TRY(table_new(table, columns, COUNT_OF(columns)));
    struct usage_scan count = {.store = store};
    int rc = scan_usage(&count);
    if (rc == CKPT_OK)
        add_usages(*table, &count);
    free_usage_scan(&count);
    return table_finish(table, rc);
}
