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
    uint64_t old_versions; /* of the whole store */
    bool knows_old_versions;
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
    enum save_status status;
};

struct usage_scan {
    ckpt_store *store;
    struct arena arena;
    VEC(struct run_usage *) runs;
    struct run_usage total, erased; /* the second is what removed runs have left */
    struct run_usage *current;
    ckpt_list *checkpoints, *held_saves;
    struct map by_name, items, folders;
    struct map unclaimed; /* the bytes of each group */
    struct object_list objects;
};

/* A group is a pack, or all else in a save's folder, which is mostly its manifest. */
static struct pack_id manifest_group(struct uid save)
{
    return (struct pack_id){save, UINT32_MAX, 0};
}

static struct pack_id group_of(const struct save_object *name)
{
    return name->kind == SAVE_PACK ? name->pack : manifest_group(name->pack.save);
}

static int switch_to_run(struct usage_scan *scan, const char *name)
{
    if ((scan->current = map_get(&scan->by_name, name, strlen(name) + 1)))
        return CKPT_OK;
    struct run_usage *usage = scan->current = arena_alloc(&scan->arena, 1, sizeof *usage);
    if (!usage || !(usage->run = arena_strdup(&scan->arena, name)))
        return CKPT_ENOMEM;
    TRY(VEC_PUSH(&scan->runs, usage));
    return map_put(&scan->by_name, name, strlen(name) + 1, usage);
}

static int note_folder(struct usage_scan *scan, struct uid save, enum save_status status)
{
    struct folder *folder =
        arena_copy(&scan->arena, &(struct folder){scan->current, status}, sizeof *folder);
    return folder ? map_put(&scan->folders, &save, sizeof save, folder) : CKPT_ENOMEM;
}

static int note_ended(void *scan, struct uid save)
{
    return note_folder(scan, save, SAVE_STATUS_ENDED);
}

static int note_checkpoint(struct usage_scan *scan, const struct run_state *run,
                           const struct checkpoint_state *checkpoint)
{
    if (!checkpoint_exists(checkpoint))
        return CKPT_OK;
    scan->current->checkpoints += !*checkpoint->summary.attachment;
    scan->current->logical += checkpoint->summary.logical_bytes;
    return list_add(scan->checkpoints, run, checkpoint);
}

static int look_at_store(void *arg, struct state *state)
{
    struct usage_scan *scan = arg;
    TRY(state_open_all(state));
    VEC_EACH (slot, &state->runs) {
        const struct run_state *run = &(*slot)->run;
        scan->current = &scan->erased;
        TRY((*slot)->is_erased ? CKPT_OK : switch_to_run(scan, run->name));
        VEC_EACH (checkpoint, &run->checkpoints)
            TRY(note_checkpoint(scan, run, checkpoint));
        VEC_EACH (attached, &run->attachments)
            TRY(note_checkpoint(scan, run, attached));
        VEC_EACH (checkpoint, &run->held_saves)
            TRY(list_add(scan->held_saves, run, checkpoint));
        TRY(run_each_ended_save(run, note_ended, scan));
    }
    VEC_EACH (open, &state->open) {
        TRY(switch_to_run(scan, open->run));
        TRY(note_folder(scan, open->save, SAVE_STATUS_OPEN));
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

/* Only our own keys count: a store may share its folder or bucket with other things. */
static const char *const own_prefixes[] = {KEY_MARKER, KEY_LOG,      KEY_SNAPSHOTS, KEY_SIGNALS,
                                           KEY_LEASES, KEY_METADATA, CATALOG_FILE,  KEY_SAVES};

static void sum_old_versions(struct usage_scan *scan)
{
    scan->total.knows_old_versions =
        storage_old_version_bytes(scan->store->storage, own_prefixes, COUNT_OF(own_prefixes),
                                  &scan->total.old_versions, NULL) == CKPT_OK;
    if (!scan->total.knows_old_versions)
        store_warn(scan->store, "the old versions in %s are not counted: %s",
                   store_address(scan->store), ckpt_error_message());
}

static int sum_listed_sizes(struct usage_scan *scan)
{
    struct storage *storage = scan->store->storage;
    for (size_t i = 0; i < COUNT_OF(own_prefixes); i++)
        if (strcmp(own_prefixes[i], KEY_SAVES) != 0)
            TRY(storage_list(storage, own_prefixes[i], "", add_size, &scan->total.other, NULL));
    TRY(object_list_read(&scan->objects, storage, KEY_SAVES, NULL));
    scan->total.other += scan->objects.foreign_bytes;
    VEC_EACH (object, &scan->objects.objects) {
        struct pack_id group = group_of(&object->name);
        uint64_t *left = map_get(&scan->unclaimed, &group, sizeof group);
        if (!left) {
            left = arena_alloc(&scan->arena, 1, sizeof *left);
            TRY(left ? map_put(&scan->unclaimed, &group, sizeof group, left) : CKPT_ENOMEM);
        }
        *left += object->size;
    }
    return CKPT_OK;
}

/* Returns how many of those bytes the group had left. */
static uint64_t claim(struct usage_scan *scan, struct pack_id group, uint64_t size)
{
    uint64_t *left = map_get(&scan->unclaimed, &group, sizeof group);
    if (!left)
        return 0;
    size = min_u64(size, *left);
    *left -= size;
    return size;
}

/* ---- Who needs it ---- */

static int add_item(struct usage_item **out, struct usage_scan *scan, struct location location,
                    uint64_t size)
{
    struct usage_item added = {.size = claim(scan, location.pack, size),
                               .first_user = scan->current};
    *out = arena_copy(&scan->arena, &added, sizeof added);
    return *out ? map_put(&scan->items, &location, sizeof location, *out) : CKPT_ENOMEM;
}

/* Runs are counted one after another, so an item's last user tells whether this run has met it. */
static int use(struct usage_scan *scan, struct location location, uint64_t size)
{
    struct run_usage *run = scan->current;
    struct usage_item *item = map_get(&scan->items, &location, sizeof location);
    if (!item) {
        TRY(add_item(&item, scan, location, size));
        scan->total.stored += item->size;
    }
    if (item->last_user == run)
        return CKPT_OK;
    item->last_user = run;
    run->stored += item->size;
    if (item->first_user == run)
        return CKPT_OK;
    run->shared += item->size;
    item->first_user->shared += item->shared ? 0 : item->size;
    scan->total.shared += item->shared ? 0 : item->size;
    item->shared = true;
    return CKPT_OK;
}

static int hold(struct usage_scan *scan, struct location location, uint64_t size)
{
    struct usage_item *added;
    if (map_get(&scan->items, &location, sizeof location))
        return CKPT_OK;
    TRY(add_item(&added, scan, location, size));
    scan->current->held += added->size;
    return CKPT_OK;
}

struct chunk_visitor {
    struct usage_scan *scan;
    int (*need)(struct usage_scan *scan, struct location location, uint64_t size);
};

static int need_chunk(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    (void)piece;
    const struct chunk_visitor *visitor = arg;
    TRY(visitor->need(visitor->scan, (struct location){chunk->pack.id, WHOLE_PACK},
                      pack_overhead(0)));
    return visitor->need(visitor->scan, chunk_location(chunk),
                         chunk->stored_size + CHUNK_ROW_BYTES);
}

static int count_manifest(struct chunk_visitor visitor, const struct list_item *item)
{
    ckpt_store *store = visitor.scan->store;
    TRY(switch_to_run(visitor.scan, item->description.run));
    struct manifest_reader manifest;
    int rc = manifest_reader_open_whole(&manifest, store->storage, item->save, &item->root, NULL);
    if (rc == CKPT_ECORRUPT)
        store_warn(store, "%s is counted as dead in part: %s", list_item_label(item).text,
                   ckpt_error_message());
    uint64_t size = item->root.size;
    for (size_t rank = 0; rank < manifest.root.part_count; rank++)
        size += manifest.root.parts[rank].size;
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT)
        rc = visitor.need(visitor.scan, (struct location){manifest_group(item->save), 0}, size);
    if (rc == CKPT_OK)
        rc = manifest_reader_each_chunk(&manifest, need_chunk, &visitor);
    manifest_reader_close(&manifest);
    return rc;
}

static int count_held(struct usage_scan *scan, const struct list_item *item)
{
    TRY(count_manifest((struct chunk_visitor){scan, hold}, item));
    struct buffer *names = &scan->current->held_saves;
    buffer_printf(names, "%s%" PRId64 ":%s", names->size > 0 ? " " : "",
                  item->description.summary.step, uid_hex(item->save).text);
    TRY(buffer_status(names));
    return note_folder(scan, item->save, SAVE_STATUS_HELD);
}

static int count_unrecorded(void *scan, struct manifest_reader *manifest, enum save_status status,
                            bool known)
{
    (void)status, (void)known;
    return count_held(scan, &(struct list_item){.description = manifest->root.description,
                                                .save = manifest->root.save,
                                                .root = manifest->stored_root});
}

static void count_leftovers(struct usage_scan *scan)
{
    VEC_EACH (object, &scan->objects.objects) {
        const struct folder *folder =
            map_get(&scan->folders, &object->name.pack.save, sizeof(struct uid));
        uint64_t left = claim(scan, group_of(&object->name), UINT64_MAX);
        if (!folder)
            scan->total.other += left;
        else if (folder->status == SAVE_STATUS_ENDED)
            folder->run->dead += left;
        else if (folder->status == SAVE_STATUS_HELD)
            folder->run->held += left;
        else
            folder->run->other += left;
    }
}

static int scan_usage(struct usage_scan *scan)
{
    TRY(list_new(&scan->checkpoints));
    TRY(list_new(&scan->held_saves));
    TRY(log_look(&scan->store->log, look_at_store, scan, NULL));
    TRY(sum_listed_sizes(scan));
    VEC_EACH (item, &scan->checkpoints->checkpoints)
        TRY(count_manifest((struct chunk_visitor){scan, use}, item));
    VEC_EACH (item, &scan->held_saves->checkpoints)
        TRY(count_held(scan, item));
    TRY(hold_each_unrecorded(scan->store, &scan->objects, count_unrecorded, scan));
    count_leftovers(scan);
    sum_old_versions(scan);
    return CKPT_OK;
}

/* ---- The table ---- */

static void add_usage(ckpt_table *table, const struct run_usage *usage)
{
    uint64_t disk = usage->stored + usage->dead + usage->held + usage->other + usage->old_versions;
    const uint64_t cells[] = {usage->checkpoints, usage->logical, usage->stored, usage->shared,
                              usage->dead,        usage->held,    disk};
    table_add_text(table, usage->run);
    for (size_t i = 0; i < COUNT_OF(cells); i++)
        table_add_integer(table, (int64_t)cells[i]);
    table_add_text(table, usage->held_saves.size > 0 ? buffer_text(&usage->held_saves) : NULL);
    if (usage->knows_old_versions)
        table_add_integer(table, (int64_t)usage->old_versions);
    else
        table_add_text(table, NULL);
}

static int compare_runs(const void *a, const void *b)
{
    return strcmp((*(struct run_usage *const *)a)->run, (*(struct run_usage *const *)b)->run);
}

static void add_usages(ckpt_table *table, struct usage_scan *scan)
{
    struct run_usage *total = &scan->total;
    VEC_SORT(&scan->runs, compare_runs);
    VEC_EACH (usage, &scan->runs) {
        add_usage(table, *usage);
        total->checkpoints += (*usage)->checkpoints;
        total->logical += (*usage)->logical;
        total->dead += (*usage)->dead;
        total->held += (*usage)->held;
        total->other += (*usage)->other;
    }
    total->dead += scan->erased.dead;
    add_usage(table, total);
}

static void free_usage_scan(struct usage_scan *scan)
{
    VEC_EACH (usage, &scan->runs)
        buffer_free(&(*usage)->held_saves);
    VEC_FREE(&scan->runs);
    VEC_FREE(&scan->objects.objects);
    ckpt_list_free(scan->checkpoints);
    ckpt_list_free(scan->held_saves);
    map_free(&scan->by_name);
    map_free(&scan->items);
    map_free(&scan->folders);
    map_free(&scan->unclaimed);
    arena_free(&scan->arena);
}

int ckpt_store_usage(ckpt_table **table, ckpt_store *store)
{
    static const char *const columns[] = {
        "run",        "checkpoints", "logical_bytes", "stored_bytes", "shared_bytes",
        "dead_bytes", "held_bytes",  "disk_bytes",    "held_saves",   "old_version_bytes"};
    REQUIRE(table);
    *table = NULL;
    TRY(store_check(store));
    TRY(table_new(table, columns, COUNT_OF(columns)));
    struct usage_scan scan = {.store = store};
    int rc = scan_usage(&scan);
    if (rc == CKPT_OK)
        add_usages(*table, &scan);
    free_usage_scan(&scan);
    return table_finish(table, rc);
}
