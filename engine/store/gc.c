/* A sweep is one pass of cleanup. It gives up on saves whose writers are silent, marks what the log
 * and the leases still need, and deletes the rest. It deletes only in the folders of saves that the
 * log shows to have ended, and only once those records are durable. */
#include "engine/store/gc.h"

#include "base/map.h"
#include "base/table.h"
#include "engine/state/admission.h"
#include "engine/store/catalog_sync.h"
#include "engine/store/heartbeat.h"
#include "engine/store/hold.h"
#include "engine/store/lease.h"
#include "engine/store/metadata.h"
#include "engine/store/signal_expiry.h"

enum {
    FENCED = -1, /* in place of when a writer was last heard */
    MOST_FAILURES_IN_A_ROW = 4,
    LEFTOVER_AGE_MS = 24 * 60 * 60 * 1000
};

/* What the log says of one save's folder. */
struct folder {
    struct uid save;
    enum {
        FOLDER_UNKNOWN,
        FOLDER_OPEN,
        FOLDER_HELD,
        FOLDER_ENDED
    } phase;
    bool manifest_needed;
    bool swept;
};

struct sweep {
    ckpt_store *store;
    struct meter *meter;
    ckpt_table *report; /* or NULL */
    int64_t silent_ms;
    bool everything; /* all folders are listed, and not only those that the log names */
    bool abandoning; /* the last append removed unfinished copies */
    struct arena arena;
    VEC(struct open_save) open;
    VEC(struct folder *) folders;
    VEC(const char *) erased_runs; /* since the last sweep */
    struct map by_save, needed_packs, leased;
    uint64_t sweepable; /* 0 unless a sweep record is due */
    struct failure first_failure;
    size_t failures, failures_in_a_row;
};

static void add_row(const struct sweep *sweep, const char *action, const struct uid *save,
                    uint64_t objects, uint64_t bytes)
{
    if (!sweep->report)
        return;
    table_add_text(sweep->report, action);
    table_add_text(sweep->report, save ? uid_hex(*save).text : NULL);
    table_add_integer(sweep->report, (int64_t)objects);
    table_add_integer(sweep->report, (int64_t)bytes);
}

/* ---- Giving up on silent saves ---- */

static bool is_overdue(const struct sweep *sweep, const struct open_save *open, int64_t heard_ms)
{
    return heard_ms == FENCED ||
           clock_wall_ms() - heard_ms >= (sweep->silent_ms ? sweep->silent_ms : open->timeout_ms);
}

/* A fenced save can never commit, so it gets no more time. */
static int look_for_overdue(void *arg, struct state *state)
{
    struct sweep *sweep = arg;
    TRY(state_require_undamaged(state, "cleanup"));
    VEC_EACH (open_save, &state->open) {
        struct run_state *run;
        TRY(state_find_run(&run, state, open_save->run));
        struct open_save open = *open_save;
        open.began_ms = open_save_is_fenced(open_save, run) ? FENCED : open.began_ms;
        if (is_overdue(sweep, &open, open.began_ms))
            TRY(VEC_PUSH(&sweep->open, open));
    }
    return CKPT_OK;
}

static int give_up_on_silent(struct sweep *sweep)
{
    const cancel_flag *cancel = &sweep->meter->cancel;
    TRY(log_look_from(&sweep->store->log, sweep->everything ? UINT64_MAX : 0, look_for_overdue,
                      sweep, cancel));
    VEC_EACH (open, &sweep->open) {
        int64_t heard_ms = open->began_ms;
        if (heard_ms != FENCED)
            TRY(heartbeat_latest(&heard_ms, sweep->store->storage, open->save, cancel));
        if (!is_overdue(sweep, open, heard_ms))
            continue;
        enum record_kind outcome;
        TRY(hold_or_abort(&outcome, sweep->store, open->save, cancel));
        if (outcome == RECORD_ABORT)
            add_row(sweep, "aborted", &open->save, 0, 0);
    }
    return CKPT_OK;
}

/* A record concerns one run, so this takes the first that has any. */
static int compose_abandon_copies(void *arg, struct state *state, struct record *record)
{
    struct sweep *sweep = arg;
    TRY(state_require_undamaged(state, "cleanup"));
    TRY(state_open_all(state));
    for (size_t i = 0; i < state->runs.count && record->id_count == 0; i++) {
        record->run = state->runs.items[i]->run.name;
        TRY(remove_unfinished_copies(&state->runs.items[i]->run, (struct uid){0}, sweep->silent_ms,
                                     record));
    }
    sweep->abandoning = record->id_count > 0;
    record->kind = sweep->abandoning ? RECORD_REMOVE : RECORD_NONE;
    return CKPT_OK;
}

static int abandon_copies(struct sweep *sweep)
{
    do
        TRY(store_append(sweep->store, compose_abandon_copies, sweep, &sweep->meter->cancel));
    while (sweep->abandoning);
    return CKPT_OK;
}

/* ---- Deciding what is dead ---- */

static int add_folder(struct sweep *sweep, struct uid save)
{
    if (map_get(&sweep->by_save, &save, sizeof save))
        return CKPT_OK;
    struct folder *added = arena_copy(&sweep->arena, &(struct folder){.save = save}, sizeof *added);
    TRY(added ? VEC_PUSH(&sweep->folders, added) : CKPT_ENOMEM);
    return map_put(&sweep->by_save, &save, sizeof save, added);
}

static bool is_leased(const struct sweep *sweep, const struct pack_references *references)
{
    return map_get(&sweep->leased, &references->save, sizeof references->save) != NULL;
}

/* The last record up to which all that was retired can go, or 0 if there is none of that. */
static uint64_t find_sweepable(const struct sweep *sweep, const struct state *state)
{
    uint64_t limit = state_sweepable(state), earliest = UINT64_MAX;
    VEC_EACH (slot, &state->runs) {
        VEC_EACH (references, &(*slot)->run.retiring) {
            earliest = min_u64(earliest, references->until);
            limit = is_leased(sweep, references) ? min_u64(limit, references->until - 1) : limit;
        }
    }
    return earliest <= limit ? limit : 0;
}

static int add_retired_folders(struct sweep *sweep, const struct state *state,
                               const struct run_state *run)
{
    if (run->erased_at > state->swept) {
        const char *name = arena_strdup(&sweep->arena, run->name);
        TRY(name ? VEC_PUSH(&sweep->erased_runs, name) : CKPT_ENOMEM);
    }
    VEC_EACH (references, &run->retiring) {
        if (state_is_pinned(state, references) || is_leased(sweep, references))
            continue;
        TRY(add_folder(sweep, references->save));
        for (size_t i = 0; i < references->pack_count; i++)
            TRY(add_folder(sweep, references->packs[i].id.save));
    }
    return CKPT_OK;
}

static struct folder *mark_folder(const struct sweep *sweep, struct uid save, unsigned phase)
{
    struct folder *folder = map_get(&sweep->by_save, &save, sizeof save);
    if (folder)
        folder->phase = phase;
    return folder;
}

static int mark_references(struct sweep *sweep, const struct pack_references *references,
                           bool needed)
{
    struct folder *own = mark_folder(sweep, references->save, FOLDER_ENDED);
    if (own)
        own->manifest_needed |= needed;
    for (size_t i = 0; needed && i < references->pack_count; i++) {
        const struct pack_id *pack = &references->packs[i].id;
        if (map_get(&sweep->by_save, &pack->save, sizeof pack->save))
            TRY(map_mark(&sweep->needed_packs, pack, sizeof *pack));
    }
    return CKPT_OK;
}

static int mark_run(struct sweep *sweep, const struct state *state, const struct run_state *run)
{
    VEC_EACH (checkpoint, &run->checkpoints)
        TRY(mark_references(sweep, &checkpoint->references, checkpoint_exists(checkpoint)));
    VEC_EACH (attached, &run->attachments)
        TRY(mark_references(sweep, &attached->references, checkpoint_exists(attached)));
    VEC_EACH (references, &run->retiring)
        TRY(mark_references(sweep, references,
                            state_is_pinned(state, references) || is_leased(sweep, references)));
    VEC_EACH (save, &run->swept)
        mark_folder(sweep, *save, FOLDER_ENDED);
    VEC_EACH (checkpoint, &run->held_saves) {
        TRY(mark_references(sweep, &checkpoint->references, true));
        mark_folder(sweep, checkpoint->references.save, FOLDER_HELD);
    }
    return CKPT_OK;
}

/* It appends nothing, but going through an append makes durable the records that it acts on. */
static int mark_needed(void *arg, struct state *state, struct record *record)
{
    (void)record;
    struct sweep *sweep = arg;
    TRY(state_require_undamaged(state, "cleanup"));
    TRY(state_open_all(state));
    TRY(lease_list(&sweep->leased, sweep->store->storage, &sweep->meter->cancel));
    sweep->sweepable = find_sweepable(sweep, state);
    VEC_EACH (slot, &state->runs)
        TRY(add_retired_folders(sweep, state, &(*slot)->run));
    VEC_EACH (slot, &state->runs)
        TRY(mark_run(sweep, state, &(*slot)->run));
    VEC_EACH (open, &state->open)
        mark_folder(sweep, open->save, FOLDER_OPEN);
    return CKPT_OK;
}

/* ---- Deleting ---- */

static bool is_dead(const struct sweep *sweep, const struct folder *folder,
                    const struct save_object *name)
{
    if (folder->phase != FOLDER_ENDED)
        return false;
    if (name->kind == SAVE_PACK)
        return !map_get(&sweep->needed_packs, &name->pack, sizeof name->pack);
    return name->kind == SAVE_HEARTBEAT || !folder->manifest_needed;
}

/* Moves the dead objects to the front of the array as it goes. */
static int delete_dead(struct sweep *sweep, struct folder *folder, struct stored_object *objects,
                       size_t count)
{
    const cancel_flag *cancel = &sweep->meter->cancel;
    size_t dead = 0;
    uint64_t bytes = 0, dead_bytes = 0;
    folder->swept = true;
    for (size_t i = 0; i < count; i++) {
        bytes += objects[i].size;
        if (is_dead(sweep, folder, &objects[i].name)) {
            dead_bytes += objects[i].size;
            objects[dead++] = objects[i];
        }
    }
    if (folder->phase != FOLDER_ENDED) {
        static const char *const actions[] = {
            [FOLDER_UNKNOWN] = "unknown", [FOLDER_OPEN] = "open", [FOLDER_HELD] = "held"};
        if (count > 0)
            add_row(sweep, actions[folder->phase], &folder->save, count, bytes);
        return CKPT_OK;
    }
    if (!folder->manifest_needed)
        TRY(storage_clear_debris(sweep->store->storage, key_in_save(folder->save, "").text, 0,
                                 cancel));
    /* Removing a key, even an absent one, takes away a folder that held nothing but leftovers. */
    if (!folder->manifest_needed && count == 0)
        TRY(objects_delete(
            sweep->store->storage,
            &(struct stored_object){.name = {.kind = SAVE_ROOT, .pack.save = folder->save}}, 1,
            cancel));
    TRY(objects_delete(sweep->store->storage, objects, dead, cancel));
    sweep->meter->freed_bytes += dead_bytes;
    if (dead > 0)
        add_row(sweep, "deleted", &folder->save, dead, dead_bytes);
    return CKPT_OK;
}

/* A folder that cannot be cleaned stops no other, unless storage as a whole seems to be failing.
 * One that is another user's is left to a full cleanup, so that it is not tried after every save.
 */
static int continue_after_failure(struct sweep *sweep, struct folder *folder, int status)
{
    sweep->failures_in_a_row = status == CKPT_EIO ? sweep->failures_in_a_row + 1 : 0;
    if ((status != CKPT_EACCESS && status != CKPT_EIO) ||
        sweep->failures_in_a_row == MOST_FAILURES_IN_A_ROW)
        return status;
    failure_keep(&sweep->first_failure, status);
    sweep->failures++;
    sweep->sweepable = status == CKPT_EIO ? 0 : sweep->sweepable;
    add_row(sweep, "failed", &folder->save, 0, 0);
    return CKPT_OK;
}

static int sweep_folder(struct sweep *sweep, struct folder *folder, struct stored_object *objects,
                        size_t count)
{
    return continue_after_failure(sweep, folder, delete_dead(sweep, folder, objects, count));
}

static int sweep_listed(struct sweep *sweep, struct object_list *object_list)
{
    struct stored_object *objects = object_list->objects.items;
    for (size_t first = 0, end; first < object_list->objects.count; first = end) {
        struct uid save = objects[first].name.pack.save;
        for (end = first;
             end < object_list->objects.count && uid_equal(objects[end].name.pack.save, save);)
            end++;
        TRY(sweep_folder(sweep, map_get(&sweep->by_save, &save, sizeof save), objects + first,
                         end - first));
    }
    return CKPT_OK;
}

/* The folders that the log names. One that no listing showed may still hold half-written files. */
static int sweep_unlisted(struct sweep *sweep, struct object_list *objects)
{
    VEC_EACH (folder, &sweep->folders) {
        if ((*folder)->swept)
            continue;
        objects->objects.count = 0;
        int rc = object_list_read(objects, sweep->store->storage,
                                  key_in_save((*folder)->save, "").text, &sweep->meter->cancel);
        TRY(rc == CKPT_OK
                ? sweep_folder(sweep, *folder, objects->objects.items, objects->objects.count)
                : continue_after_failure(sweep, *folder, rc));
    }
    return CKPT_OK;
}

static int sweep_metadata(struct sweep *sweep)
{
    const cancel_flag *cancel = &sweep->meter->cancel;
    struct deleted_objects deleted = {0};
    int rc = sweep->everything ? metadata_sweep(&deleted, sweep->store, NULL, cancel) : CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && !sweep->everything && i < sweep->erased_runs.count; i++)
        rc = metadata_sweep(&deleted, sweep->store, sweep->erased_runs.items[i], cancel);
    failure_keep(&sweep->first_failure, rc);
    TRY(rc == CKPT_EACCESS ? CKPT_OK : rc);
    sweep->meter->freed_bytes += deleted.bytes;
    if (deleted.count > 0)
        add_row(sweep, rc == CKPT_OK ? "deleted" : "failed", NULL, deleted.count, deleted.bytes);
    return CKPT_OK;
}

static int compose_sweep(void *arg, struct state *state, struct record *record)
{
    const struct sweep *sweep = arg;
    bool was_wiped = sweep->sweepable > state->number;
    if (sweep->sweepable > state->swept && sweep->sweepable >= state->reset_at &&
        state->broken_at == 0 && !was_wiped) {
        record->kind = RECORD_SWEEP;
        record->swept = sweep->sweepable;
    }
    return CKPT_OK;
}

/* A sweep record only spares later sweeps some work, so a full disk may refuse it. */
static int finish_sweep(struct sweep *sweep)
{
    TRY(sweep_metadata(sweep));
    int rc = sweep->sweepable
                 ? store_append(sweep->store, compose_sweep, sweep, &sweep->meter->cancel)
                 : CKPT_OK;
    TRY(rc == CKPT_ENOSPACE ? CKPT_OK : rc);
    rc = failure_raise(&sweep->first_failure);
    return sweep->failures > 1
               ? fail_within(rc, "%zu folders were not cleaned; first", sweep->failures)
               : rc;
}

static void free_sweep(struct sweep *sweep)
{
    VEC_FREE(&sweep->open);
    VEC_FREE(&sweep->folders);
    VEC_FREE(&sweep->erased_runs);
    map_free(&sweep->by_save);
    map_free(&sweep->needed_packs);
    map_free(&sweep->leased);
    arena_free(&sweep->arena);
}

struct work_query {
    struct sweep *sweep;
    bool retired;
    VEC(const char *) unsearched; /* runs */
};

static int look_for_work(void *arg, struct state *state)
{
    struct work_query *query = arg;
    query->retired = state->retired_at > state->swept;
    TRY(query->retired ? state_open_all(state) : CKPT_OK);
    for (size_t i = 0; query->retired && i < state->runs.count; i++) {
        const struct run_state *run = &state->runs.items[i]->run;
        if (run->retiring.count == 0 || query->sweep->store->searched[run_first_byte(run->name)])
            continue;
        const char *name = arena_strdup(&query->sweep->arena, run->name);
        TRY(name ? VEC_PUSH(&query->unsearched, name) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

/* In a copy of a store, a save that the log lacks may need what the log has retired. */
static int search_run(ckpt_store *store, const char *run, struct object_list *objects)
{
    objects->objects.count = 0;
    TRY(uncommitted_list_run(objects, store, run, NULL));
    TRY(hold_unknown(store, objects, NULL));
    store->searched[run_first_byte(run)] = true;
    return CKPT_OK;
}

static int sweep_retired(struct sweep *sweep, struct object_list *objects)
{
    ckpt_store *store = sweep->store;
    TRY(give_up_on_silent(sweep));
    struct work_query due = {.sweep = sweep};
    int rc = log_look_from(&store->log, 0, look_for_work, &due, NULL);
    for (size_t i = 0; rc == CKPT_OK && i < due.unsearched.count; i++)
        rc = search_run(store, due.unsearched.items[i], objects);
    VEC_FREE(&due.unsearched);
    if (rc != CKPT_OK || (!due.retired && sweep->folders.count == 0))
        return rc;
    TRY(store_prepare_write(store, NULL));
    TRY(store_append(store, mark_needed, sweep, NULL));
    TRY(sweep_unlisted(sweep, objects));
    return finish_sweep(sweep);
}

static int sweep_retired_and(ckpt_store *store, const struct uid *save, struct meter *meter)
{
    struct sweep sweep = {.store = store, .meter = meter};
    struct object_list objects = {0};
    int rc = save ? add_folder(&sweep, *save) : CKPT_OK;
    if (rc == CKPT_OK)
        rc = sweep_retired(&sweep, &objects);
    VEC_FREE(&objects.objects);
    free_sweep(&sweep);
    return rc;
}

int gc_retired(ckpt_store *store, struct meter *meter)
{
    return sweep_retired_and(store, NULL, meter);
}

void gc_ended(ckpt_store *store, struct uid save)
{
    sweep_retired_and(store, &save, &(struct meter){0});
}

void gc_aborted(ckpt_store *store, struct uid save, uint32_t rank)
{
    struct object_list objects = {0};
    size_t own = 0;
    if (object_list_read(&objects, store->storage, key_in_save(save, "").text, NULL) == CKPT_OK) {
        VEC_EACH (object, &objects.objects)
            if (rank == ALL_RANKS ||
                (object->name.kind != SAVE_HEARTBEAT && object->name.pack.rank == rank))
                objects.objects.items[own++] = *object;
        objects_delete(store->storage, objects.objects.items, own, NULL);
    }
    VEC_FREE(&objects.objects);
}

/* Only under our own keys: a store may share its folder or bucket with other things. */
static int clear_old_leftovers(struct sweep *sweep)
{
    static const char *const prefixes[] = {KEY_SAVES,  KEY_LOG,    KEY_SNAPSHOTS, KEY_SIGNALS,
                                           KEY_LEASES, KEY_MARKER, KEY_METADATA};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        int rc = storage_clear_debris(sweep->store->storage, prefixes[i], LEFTOVER_AGE_MS,
                                      &sweep->meter->cancel);
        TRY(rc == CKPT_EACCESS ? CKPT_OK : rc);
        failure_keep(&sweep->first_failure, rc);
    }
    return CKPT_OK;
}

/* The listing comes before the marking, so the log has the begin record of every object listed. */
static int sweep_everything(struct sweep *sweep, struct object_list *objects)
{
    ckpt_store *store = sweep->store;
    const cancel_flag *cancel = &sweep->meter->cancel;
    TRY(store_prepare_write(store, cancel));
    TRY(give_up_on_silent(sweep));
    TRY(abandon_copies(sweep));
    uint64_t listed_at = 0;
    TRY(log_last_read(&listed_at, &store->log, cancel));
    TRY(object_list_read(objects, store->storage, KEY_SAVES, cancel));
    TRY(hold_unknown(store, objects, cancel));
    VEC_EACH (object, &objects->objects)
        TRY(add_folder(sweep, object->name.pack.save));
    TRY(store_append(store, mark_needed, sweep, cancel));
    /* What was retired after the listing began may have objects that it missed. */
    sweep->sweepable = min_u64(sweep->sweepable, listed_at);
    TRY(sweep_listed(sweep, objects));
    if (objects->foreign_count > 0)
        add_row(sweep, "unknown", NULL, objects->foreign_count, objects->foreign_bytes);
    TRY(sweep_unlisted(sweep, objects));
    TRY(signal_remove_old(store, cancel));
    TRY(clear_old_leftovers(sweep));
    TRY(sweep->erased_runs.count > 0 ? catalog_sync_forget(store) : CKPT_OK);
    return finish_sweep(sweep);
}

static int run_gc(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"action", "save", "objects", "bytes"};
    struct sweep *sweep = arg;
    sweep->meter = op_meter(op);
    TRY(op_new_report(&sweep->report, op, columns, COUNT_OF(columns)));
    struct object_list objects = {0};
    int rc = sweep_everything(sweep, &objects);
    VEC_FREE(&objects.objects);
    if (rc == CKPT_OK && sweep->meter->freed_bytes > 0) /* a bucket may keep them all the same */
        store_warn_of_advice(sweep->store, sweep->store);
    return rc;
}

static void release_gc(void *arg)
{
    struct sweep *sweep = arg;
    ckpt_store_close(sweep->store);
    free_sweep(sweep);
    mem_free(sweep);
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
    struct sweep *sweep = mem_alloc(1, sizeof *sweep);
    if (!sweep)
        return CKPT_ENOMEM;
    *sweep = (struct sweep){
        .store = store_retain(store), .silent_ms = settings.silent_ms, .everything = true};
    return op_start(op, run_gc, release_gc, sweep);
}
