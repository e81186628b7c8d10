#include "engine/ops/gc.h"

#include "base/map.h"
#include "base/table.h"
#include "engine/ops/heartbeat.h"
#include "engine/ops/signals.h"

enum {
    DELETE_BATCH = 256,
    DEBRIS_AGE_MS = 24 * 60 * 60 * 1000
};

/* What the log says of one save's folder. */
typedef struct folder {
    uid save;
    enum {
        FOLDER_UNKNOWN,
        FOLDER_OPEN,
        FOLDER_ENDED
    } phase;
    bool manifest_needed;
    bool swept;
} folder;

typedef struct sweep {
    ckpt_store *store;
    meter *progress;
    ckpt_table *report; /* or NULL */
    int64_t silent_ms;
    bool everything; /* all folders are listed, and not only those that the log names */
    bool abandoning; /* the last append removed unfinished copies */
    arena memory;
    VEC(open_save) open;
    VEC(folder *) folders;
    map by_save, needed_packs;
    uint64_t sweepable; /* 0 unless a sweep record is due */
} sweep;

static int note_object(void *arg, const char *key, uint64_t size)
{
    object_list *found = arg;
    save_object name = key_parse_save_object(key);
    if (name.kind != SAVE_FOREIGN)
        return VEC_PUSH(&found->objects, (stored_object){name, size});
    found->foreign_count++;
    found->foreign_bytes += size;
    return CKPT_OK;
}

int object_list_read(object_list *found, storage *io, const char *prefix, const cancel_flag *cancel)
{
    return storage_list(io, prefix, "", note_object, found, cancel);
}

static void add_row(const sweep *job, const char *action, const uid *save, uint64_t objects,
                    uint64_t bytes)
{
    if (!job->report)
        return;
    table_add_text(job->report, action);
    table_add_text(job->report, save ? uid_hex(*save).text : NULL);
    table_add_integer(job->report, (int64_t)objects);
    table_add_integer(job->report, (int64_t)bytes);
}

/* ---- Giving up on silent saves ---- */

static bool is_overdue(const sweep *job, const open_save *open, int64_t heard_ms)
{
    return clock_wall_ms() - heard_ms >= (job->silent_ms ? job->silent_ms : open->lease_ms);
}

static int look_for_overdue(void *arg, state *now)
{
    sweep *job = arg;
    TRY(state_require_whole(now, "cleanup"));
    VEC_EACH (open, &now->open)
        if (is_overdue(job, open, open->began_ms))
            TRY(VEC_PUSH(&job->open, *open));
    return CKPT_OK;
}

typedef struct giving_up {
    uid save;
    bool was_open;
} giving_up;

static int compose_give_up(void *arg, state *now, record *change)
{
    giving_up *job = arg;
    TRY(state_require_whole(now, "cleanup"));
    const open_save *open = state_find_open(now, job->save);
    job->was_open = open != NULL;
    if (!open)
        return CKPT_OK;
    change->kind = RECORD_ABORT;
    change->run = open->run;
    change->save = open->save;
    change->status = CKPT_ETIMEDOUT;
    change->message = "its writer fell silent";
    return CKPT_OK;
}

static int abort_silent(sweep *job)
{
    const cancel_flag *cancel = &job->progress->cancel;
    TRY(log_look_from(&job->store->log, job->everything ? UINT64_MAX : 0, look_for_overdue, job,
                      cancel));
    VEC_EACH (open, &job->open) {
        int64_t heard_ms = open->began_ms;
        TRY(heartbeat_latest(&heard_ms, job->store->io, open->save, cancel));
        if (!is_overdue(job, open, heard_ms))
            continue;
        giving_up attempt = {.save = open->save};
        TRY(store_append(job->store, compose_give_up, &attempt, cancel));
        if (attempt.was_open)
            add_row(job, "aborted", &open->save, 0, 0);
    }
    return CKPT_OK;
}

/* A record concerns one run, so this takes the first that has any. */
static int compose_abandon_copies(void *arg, state *now, record *change)
{
    sweep *job = arg;
    TRY(state_require_whole(now, "cleanup"));
    TRY(state_open_all(now));
    for (size_t i = 0; i < now->runs.count && change->id_count == 0; i++) {
        change->run = now->runs.items[i]->run.name;
        TRY(remove_unfinished_copies(&now->runs.items[i]->run, (uid){0}, job->silent_ms, change));
    }
    job->abandoning = change->id_count > 0;
    change->kind = job->abandoning ? RECORD_REMOVE : RECORD_NONE;
    return CKPT_OK;
}

static int abandon_copies(sweep *job)
{
    do
        TRY(store_append(job->store, compose_abandon_copies, job, &job->progress->cancel));
    while (job->abandoning);
    return CKPT_OK;
}

/* ---- Deciding what is dead ---- */

static int add_folder(sweep *job, uid save)
{
    if (map_get(&job->by_save, &save, sizeof save))
        return CKPT_OK;
    folder *added = arena_copy(&job->memory, &(folder){.save = save}, sizeof *added);
    TRY(added ? VEC_PUSH(&job->folders, added) : CKPT_ENOMEM);
    return map_put(&job->by_save, &save, sizeof save, added);
}

static int add_retired_folders(sweep *job, const state *now, const run_state *run)
{
    VEC_EACH (held, &run->retiring) {
        if (held->until <= state_sweepable(now))
            job->sweepable = state_sweepable(now);
        if (state_is_pinned(now, held))
            continue;
        TRY(add_folder(job, held->save));
        for (size_t i = 0; i < held->pack_count; i++)
            TRY(add_folder(job, held->packs[i].id.save));
    }
    return CKPT_OK;
}

static folder *mark_folder(const sweep *job, uid save, unsigned phase)
{
    folder *found = map_get(&job->by_save, &save, sizeof save);
    if (found)
        found->phase = phase;
    return found;
}

static int mark_holding(sweep *job, const holding *held, bool needed)
{
    folder *own = mark_folder(job, held->save, FOLDER_ENDED);
    if (own)
        own->manifest_needed |= needed;
    for (size_t i = 0; needed && i < held->pack_count; i++) {
        const pack_id *pack = &held->packs[i].id;
        if (map_get(&job->by_save, &pack->save, sizeof pack->save))
            TRY(map_mark(&job->needed_packs, pack, sizeof *pack));
    }
    return CKPT_OK;
}

static int mark_run(sweep *job, const state *now, const run_state *run)
{
    VEC_EACH (saved, &run->checkpoints)
        TRY(mark_holding(job, &saved->held, checkpoint_exists(saved)));
    VEC_EACH (attached, &run->attachments)
        TRY(mark_holding(job, &attached->held, checkpoint_exists(attached)));
    VEC_EACH (held, &run->retiring)
        TRY(mark_holding(job, held, state_is_pinned(now, held)));
    VEC_EACH (save, &run->swept)
        mark_folder(job, *save, FOLDER_ENDED);
    return CKPT_OK;
}

/* It appends nothing, but going through an append makes durable the records that it acts on. */
static int survey(void *arg, state *now, record *change)
{
    (void)change;
    sweep *job = arg;
    TRY(state_require_whole(now, "cleanup"));
    TRY(state_open_all(now));
    VEC_EACH (slot, &now->runs)
        TRY(add_retired_folders(job, now, &(*slot)->run));
    VEC_EACH (slot, &now->runs)
        TRY(mark_run(job, now, &(*slot)->run));
    VEC_EACH (open, &now->open)
        mark_folder(job, open->save, FOLDER_OPEN);
    return CKPT_OK;
}

/* ---- Deleting ---- */

static bool is_dead(const sweep *job, const folder *place, const save_object *name)
{
    if (place->phase != FOLDER_ENDED)
        return false;
    if (name->kind == SAVE_PACK)
        return !map_get(&job->needed_packs, &name->pack, sizeof name->pack);
    return name->kind == SAVE_HEARTBEAT || !place->manifest_needed;
}

static object_key key_of_object(const save_object *name)
{
    if (name->kind == SAVE_PACK)
        return key_of_pack(name->pack);
    if (name->kind == SAVE_PART)
        return key_of_part(name->pack.save, name->pack.rank);
    return name->kind == SAVE_ROOT ? key_of_root(name->pack.save)
                                   : key_of_heartbeat(name->pack.save, name->wall_ms);
}

/* Backwards, so that the root goes first: a repair adopts any save that still has one. */
static int delete_objects(storage *io, const stored_object *objects, size_t count,
                          const cancel_flag *cancel)
{
    while (count > 0) {
        object_key names[DELETE_BATCH];
        const char *keys[DELETE_BATCH];
        size_t batch_size =
            objects[count - 1].name.kind == SAVE_ROOT ? 1 : min_u64(count, DELETE_BATCH);
        for (size_t i = 0; i < batch_size; i++) {
            names[i] = key_of_object(&objects[--count].name);
            keys[i] = names[i].text;
        }
        TRY(storage_remove(io, keys, batch_size, cancel));
    }
    return CKPT_OK;
}

/* Moves the dead objects to the front of the array as it goes. */
static int sweep_folder(sweep *job, folder *place, stored_object *objects, size_t count)
{
    const cancel_flag *cancel = &job->progress->cancel;
    size_t dead = 0;
    uint64_t bytes = 0, dead_bytes = 0;
    place->swept = true;
    for (size_t i = 0; i < count; i++) {
        bytes += objects[i].size;
        if (is_dead(job, place, &objects[i].name)) {
            dead_bytes += objects[i].size;
            objects[dead++] = objects[i];
        }
    }
    if (place->phase != FOLDER_ENDED) {
        if (count > 0)
            add_row(job, place->phase == FOLDER_OPEN ? "open" : "unknown", &place->save, count,
                    bytes);
        return CKPT_OK;
    }
    if (!place->manifest_needed)
        TRY(storage_clear_debris(job->store->io, key_in_save(place->save, "").text, 0, cancel));
    /* Removing a key, even an absent one, takes away a folder that held nothing but debris. */
    if (!place->manifest_needed && count == 0)
        TRY(delete_objects(job->store->io,
                           &(stored_object){.name = {.kind = SAVE_ROOT, .pack.save = place->save}},
                           1, cancel));
    TRY(delete_objects(job->store->io, objects, dead, cancel));
    job->progress->freed_bytes += dead_bytes;
    if (dead > 0)
        add_row(job, "deleted", &place->save, dead, dead_bytes);
    return CKPT_OK;
}

static int sweep_listed(sweep *job, object_list *found)
{
    stored_object *objects = found->objects.items;
    for (size_t first = 0, end; first < found->objects.count; first = end) {
        uid save = objects[first].name.pack.save;
        for (end = first;
             end < found->objects.count && uid_equal(objects[end].name.pack.save, save);)
            end++;
        TRY(sweep_folder(job, map_get(&job->by_save, &save, sizeof save), objects + first,
                         end - first));
    }
    return CKPT_OK;
}

/* The folders that the log names. One that no listing showed may still hold half-written files. */
static int sweep_unlisted(sweep *job, object_list *found)
{
    VEC_EACH (place, &job->folders) {
        if ((*place)->swept)
            continue;
        found->objects.count = 0;
        TRY(object_list_read(found, job->store->io, key_in_save((*place)->save, "").text,
                             &job->progress->cancel));
        TRY(sweep_folder(job, *place, found->objects.items, found->objects.count));
    }
    return CKPT_OK;
}

static int compose_sweep(void *arg, state *now, record *change)
{
    const sweep *job = arg;
    if (job->sweepable > now->swept && job->sweepable >= now->reset_at && now->broken_at == 0) {
        change->kind = RECORD_SWEEP;
        change->swept = job->sweepable;
    }
    return CKPT_OK;
}

/* A sweep record only spares later sweeps some work, so a full disk may refuse it. */
static int note_sweep(sweep *job)
{
    int rc = job->sweepable ? store_append(job->store, compose_sweep, job, &job->progress->cancel)
                            : CKPT_OK;
    return rc == CKPT_ENOSPACE ? CKPT_OK : rc;
}

static void free_sweep(sweep *job)
{
    VEC_FREE(&job->open);
    VEC_FREE(&job->folders);
    map_free(&job->by_save);
    map_free(&job->needed_packs);
    arena_free(&job->memory);
}

static int look_for_work(void *arg, state *now)
{
    *(bool *)arg = now->retired_at > now->swept;
    return CKPT_OK;
}

static int sweep_retired(sweep *job, object_list *found)
{
    ckpt_store *store = job->store;
    bool retired = false;
    TRY(abort_silent(job));
    TRY(log_look_from(&store->log, 0, look_for_work, &retired, NULL));
    if (!retired)
        return CKPT_OK;
    TRY(store_prepare_write(store, NULL));
    TRY(store_append(store, survey, job, NULL));
    TRY(sweep_unlisted(job, found));
    return note_sweep(job);
}

int gc_retired(ckpt_store *store)
{
    meter unwatched = {0};
    sweep job = {.store = store, .progress = &unwatched};
    object_list found = {0};
    int rc = sweep_retired(&job, &found);
    VEC_FREE(&found.objects);
    free_sweep(&job);
    return rc;
}

void gc_aborted(ckpt_store *store, uid save, uint32_t rank)
{
    object_list found = {0};
    size_t own = 0;
    if (object_list_read(&found, store->io, key_in_save(save, "").text, NULL) == CKPT_OK) {
        VEC_EACH (each, &found.objects)
            if (rank == ALL_RANKS ||
                (each->name.kind != SAVE_HEARTBEAT && each->name.pack.rank == rank))
                found.objects.items[own++] = *each;
        delete_objects(store->io, found.objects.items, own, NULL);
    }
    VEC_FREE(&found.objects);
}

static int look_at_number(void *arg, state *now)
{
    *(uint64_t *)arg = now->number;
    return CKPT_OK;
}

/* Only under our own keys: a store may share its folder or bucket with other things. */
static int clear_old_debris(storage *io, const cancel_flag *cancel)
{
    static const char *const prefixes[] = {KEY_SAVES, KEY_LOG, KEY_SNAPSHOTS, KEY_SIGNALS,
                                           KEY_MARKER};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        TRY(storage_clear_debris(io, prefixes[i], DEBRIS_AGE_MS, cancel));
    return CKPT_OK;
}

/* The listing comes before the survey, so the log has the begin record of every object listed. */
static int sweep_everything(sweep *job, object_list *found)
{
    ckpt_store *store = job->store;
    const cancel_flag *cancel = &job->progress->cancel;
    TRY(store_prepare_write(store, cancel));
    TRY(abort_silent(job));
    TRY(abandon_copies(job));
    uint64_t listed_at = 0;
    TRY(log_look_from(&store->log, 0, look_at_number, &listed_at, cancel));
    TRY(object_list_read(found, store->io, KEY_SAVES, cancel));
    VEC_EACH (each, &found->objects)
        TRY(add_folder(job, each->name.pack.save));
    TRY(store_append(store, survey, job, cancel));
    /* What was retired after the listing began may have objects that it missed. */
    job->sweepable = min_u64(job->sweepable, listed_at);
    TRY(sweep_listed(job, found));
    if (found->foreign_count > 0)
        add_row(job, "unknown", NULL, found->foreign_count, found->foreign_bytes);
    TRY(sweep_unlisted(job, found));
    TRY(signal_remove_old(store, cancel));
    TRY(clear_old_debris(store->io, cancel));
    return note_sweep(job);
}

static int run_gc(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"action", "save", "objects", "bytes"};
    sweep *job = arg;
    job->progress = op_meter(op);
    TRY(op_new_report(&job->report, op, columns, COUNT_OF(columns)));
    object_list found = {0};
    int rc = sweep_everything(job, &found);
    VEC_FREE(&found.objects);
    return rc;
}

static void release_gc(void *arg)
{
    sweep *job = arg;
    ckpt_store_close(job->store);
    free_sweep(job);
    mem_free(job);
}

int ckpt_store_gc(ckpt_op **op, ckpt_store *store, const ckpt_gc_options *options)
{
    REQUIRE(op);
    *op = NULL;
    TRY(store_check(store));
    ckpt_gc_options settings;
    TRY(options_copy(&settings, sizeof settings, options, "ckpt_gc_options"));
    if (settings.silent_ms < 0)
        return fail(CKPT_EINVAL, "the time of silence cannot be negative");
    sweep *job = mem_alloc(1, sizeof *job);
    if (!job)
        return CKPT_ENOMEM;
    *job =
        (sweep){.store = store_retain(store), .silent_ms = settings.silent_ms, .everything = true};
    return op_start(op, run_gc, release_gc, job);
}
