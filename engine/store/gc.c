#include "engine/store/gc.h"

#include "base/map.h"
#include "base/table.h"
#include "engine/state/admission.h"
#include "engine/store/heartbeat.h"
#include "engine/store/hold.h"
#include "engine/store/lease.h"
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
    struct meter *progress;
    ckpt_table *report; /* or NULL */
    int64_t silent_ms;
    bool everything; /* all folders are listed, and not only those that the log names */
    bool abandoning; /* the last append removed unfinished copies */
    struct arena memory;
    VEC(struct open_save) open;
    VEC(struct folder *) folders;
    struct map by_save, needed_packs, leased;
    uint64_t sweepable; /* 0 unless a sweep record is due */
    struct failure first_failure;
    size_t failures, failures_in_a_row;
};

static void add_row(const struct sweep *job, const char *action, const struct uid *save,
                    uint64_t objects, uint64_t bytes)
{
    if (!job->report)
        return;
    table_add_text(job->report, action);
    table_add_text(job->report, save ? uid_hex(*save).text : NULL);
    table_add_integer(job->report, (int64_t)objects);
    table_add_integer(job->report, (int64_t)bytes);
}

/* ---- Giving up on silent saves ---- */

static bool is_overdue(const struct sweep *job, const struct open_save *open, int64_t heard_ms)
{
    return heard_ms == FENCED ||
           clock_wall_ms() - heard_ms >= (job->silent_ms ? job->silent_ms : open->lease_ms);
}

/* A fenced save can never commit, so it gets no more time. */
static int look_for_overdue(void *arg, struct state *now)
{
    struct sweep *job = arg;
    TRY(state_require_whole(now, "cleanup"));
    VEC_EACH (each, &now->open) {
        struct run_state *run;
        TRY(state_find_run(&run, now, each->run));
        struct open_save open = *each;
        open.began_ms = open_save_is_fenced(each, run) ? FENCED : open.began_ms;
        if (is_overdue(job, &open, open.began_ms))
            TRY(VEC_PUSH(&job->open, open));
    }
    return CKPT_OK;
}

static int give_up_on_silent(struct sweep *job)
{
    const cancel_flag *cancel = &job->progress->cancel;
    TRY(log_look_from(&job->store->log, job->everything ? UINT64_MAX : 0, look_for_overdue, job,
                      cancel));
    VEC_EACH (open, &job->open) {
        int64_t heard_ms = open->began_ms;
        if (heard_ms != FENCED)
            TRY(heartbeat_latest(&heard_ms, job->store->io, open->save, cancel));
        if (!is_overdue(job, open, heard_ms))
            continue;
        enum record_kind outcome;
        TRY(hold_or_abort(&outcome, job->store, open->save, cancel));
        if (outcome == RECORD_ABORT)
            add_row(job, "aborted", &open->save, 0, 0);
    }
    return CKPT_OK;
}

/* A record concerns one run, so this takes the first that has any. */
static int compose_abandon_copies(void *arg, struct state *now, struct record *change)
{
    struct sweep *job = arg;
    TRY(state_require_whole(now, "cleanup"));
    TRY(state_open_all(now));
    for (size_t i = 0; i < now->runs.count && change->id_count == 0; i++) {
        change->run = now->runs.items[i]->run.name;
        TRY(remove_unfinished_copies(&now->runs.items[i]->run, (struct uid){0}, job->silent_ms,
                                     change));
    }
    job->abandoning = change->id_count > 0;
    change->kind = job->abandoning ? RECORD_REMOVE : RECORD_NONE;
    return CKPT_OK;
}

static int abandon_copies(struct sweep *job)
{
    do
        TRY(store_append(job->store, compose_abandon_copies, job, &job->progress->cancel));
    while (job->abandoning);
    return CKPT_OK;
}

/* ---- Deciding what is dead ---- */

static int add_folder(struct sweep *job, struct uid save)
{
    if (map_get(&job->by_save, &save, sizeof save))
        return CKPT_OK;
    struct folder *added = arena_copy(&job->memory, &(struct folder){.save = save}, sizeof *added);
    TRY(added ? VEC_PUSH(&job->folders, added) : CKPT_ENOMEM);
    return map_put(&job->by_save, &save, sizeof save, added);
}

static bool is_leased(const struct sweep *job, const struct pack_references *held)
{
    return map_get(&job->leased, &held->save, sizeof held->save) != NULL;
}

/* The last record up to which all that was retired can go, or 0 if there is none of that. */
static uint64_t find_sweepable(const struct sweep *job, const struct state *now)
{
    uint64_t limit = state_sweepable(now), earliest = UINT64_MAX;
    VEC_EACH (slot, &now->runs) {
        VEC_EACH (held, &(*slot)->run.retiring) {
            earliest = min_u64(earliest, held->until);
            limit = is_leased(job, held) ? min_u64(limit, held->until - 1) : limit;
        }
    }
    return earliest <= limit ? limit : 0;
}

static int add_retired_folders(struct sweep *job, const struct state *now,
                               const struct run_state *run)
{
    VEC_EACH (held, &run->retiring) {
        if (state_is_pinned(now, held) || is_leased(job, held))
            continue;
        TRY(add_folder(job, held->save));
        for (size_t i = 0; i < held->pack_count; i++)
            TRY(add_folder(job, held->packs[i].id.save));
    }
    return CKPT_OK;
}

static struct folder *mark_folder(const struct sweep *job, struct uid save, unsigned phase)
{
    struct folder *found = map_get(&job->by_save, &save, sizeof save);
    if (found)
        found->phase = phase;
    return found;
}

static int mark_references(struct sweep *job, const struct pack_references *held, bool needed)
{
    struct folder *own = mark_folder(job, held->save, FOLDER_ENDED);
    if (own)
        own->manifest_needed |= needed;
    for (size_t i = 0; needed && i < held->pack_count; i++) {
        const struct pack_id *pack = &held->packs[i].id;
        if (map_get(&job->by_save, &pack->save, sizeof pack->save))
            TRY(map_mark(&job->needed_packs, pack, sizeof *pack));
    }
    return CKPT_OK;
}

static int mark_run(struct sweep *job, const struct state *now, const struct run_state *run)
{
    VEC_EACH (saved, &run->checkpoints)
        TRY(mark_references(job, &saved->held, checkpoint_exists(saved)));
    VEC_EACH (attached, &run->attachments)
        TRY(mark_references(job, &attached->held, checkpoint_exists(attached)));
    VEC_EACH (held, &run->retiring)
        TRY(mark_references(job, held, state_is_pinned(now, held) || is_leased(job, held)));
    VEC_EACH (save, &run->swept)
        mark_folder(job, *save, FOLDER_ENDED);
    VEC_EACH (each, &run->held_saves) {
        TRY(mark_references(job, &each->held, true));
        mark_folder(job, each->held.save, FOLDER_HELD);
    }
    return CKPT_OK;
}

/* It appends nothing, but going through an append makes durable the records that it acts on. */
static int mark_needed(void *arg, struct state *now, struct record *change)
{
    (void)change;
    struct sweep *job = arg;
    TRY(state_require_whole(now, "cleanup"));
    TRY(state_open_all(now));
    TRY(lease_list(&job->leased, job->store->io, &job->progress->cancel));
    job->sweepable = find_sweepable(job, now);
    VEC_EACH (slot, &now->runs)
        TRY(add_retired_folders(job, now, &(*slot)->run));
    VEC_EACH (slot, &now->runs)
        TRY(mark_run(job, now, &(*slot)->run));
    VEC_EACH (open, &now->open)
        mark_folder(job, open->save, FOLDER_OPEN);
    return CKPT_OK;
}

/* ---- Deleting ---- */

static bool is_dead(const struct sweep *job, const struct folder *place,
                    const struct save_object *name)
{
    if (place->phase != FOLDER_ENDED)
        return false;
    if (name->kind == SAVE_PACK)
        return !map_get(&job->needed_packs, &name->pack, sizeof name->pack);
    return name->kind == SAVE_HEARTBEAT || !place->manifest_needed;
}

/* Moves the dead objects to the front of the array as it goes. */
static int delete_dead(struct sweep *job, struct folder *place, struct stored_object *objects,
                       size_t count)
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
        static const char *const actions[] = {
            [FOLDER_UNKNOWN] = "unknown", [FOLDER_OPEN] = "open", [FOLDER_HELD] = "held"};
        if (count > 0)
            add_row(job, actions[place->phase], &place->save, count, bytes);
        return CKPT_OK;
    }
    if (!place->manifest_needed)
        TRY(storage_clear_debris(job->store->io, key_in_save(place->save, "").text, 0, cancel));
    /* Removing a key, even an absent one, takes away a folder that held nothing but debris. */
    if (!place->manifest_needed && count == 0)
        TRY(objects_delete(
            job->store->io,
            &(struct stored_object){.name = {.kind = SAVE_ROOT, .pack.save = place->save}}, 1,
            cancel));
    TRY(objects_delete(job->store->io, objects, dead, cancel));
    job->progress->freed_bytes += dead_bytes;
    if (dead > 0)
        add_row(job, "deleted", &place->save, dead, dead_bytes);
    return CKPT_OK;
}

/* A folder that cannot be cleaned stops no other, unless storage as a whole seems to be failing.
 * One that is another user's is left to a full cleanup, so that it is not tried after every save.
 */
static int go_on_past(struct sweep *job, struct folder *place, int status)
{
    job->failures_in_a_row = status == CKPT_EIO ? job->failures_in_a_row + 1 : 0;
    if ((status != CKPT_EACCESS && status != CKPT_EIO) ||
        job->failures_in_a_row == MOST_FAILURES_IN_A_ROW)
        return status;
    failure_keep(&job->first_failure, status);
    job->failures++;
    job->sweepable = status == CKPT_EIO ? 0 : job->sweepable;
    add_row(job, "failed", &place->save, 0, 0);
    return CKPT_OK;
}

static int sweep_folder(struct sweep *job, struct folder *place, struct stored_object *objects,
                        size_t count)
{
    return go_on_past(job, place, delete_dead(job, place, objects, count));
}

static int sweep_listed(struct sweep *job, struct object_list *found)
{
    struct stored_object *objects = found->objects.items;
    for (size_t first = 0, end; first < found->objects.count; first = end) {
        struct uid save = objects[first].name.pack.save;
        for (end = first;
             end < found->objects.count && uid_equal(objects[end].name.pack.save, save);)
            end++;
        TRY(sweep_folder(job, map_get(&job->by_save, &save, sizeof save), objects + first,
                         end - first));
    }
    return CKPT_OK;
}

/* The folders that the log names. One that no listing showed may still hold half-written files. */
static int sweep_unlisted(struct sweep *job, struct object_list *found)
{
    VEC_EACH (place, &job->folders) {
        if ((*place)->swept)
            continue;
        found->objects.count = 0;
        int rc = object_list_read(found, job->store->io, key_in_save((*place)->save, "").text,
                                  &job->progress->cancel);
        TRY(rc == CKPT_OK ? sweep_folder(job, *place, found->objects.items, found->objects.count)
                          : go_on_past(job, *place, rc));
    }
    return CKPT_OK;
}

static int compose_sweep(void *arg, struct state *now, struct record *change)
{
    const struct sweep *job = arg;
    bool was_wiped = job->sweepable > now->number;
    if (job->sweepable > now->swept && job->sweepable >= now->reset_at && now->broken_at == 0 &&
        !was_wiped) {
        change->kind = RECORD_SWEEP;
        change->swept = job->sweepable;
    }
    return CKPT_OK;
}

/* A sweep record only spares later sweeps some work, so a full disk may refuse it. */
static int finish_sweep(struct sweep *job)
{
    int rc = job->sweepable ? store_append(job->store, compose_sweep, job, &job->progress->cancel)
                            : CKPT_OK;
    TRY(rc == CKPT_ENOSPACE ? CKPT_OK : rc);
    rc = failure_raise(&job->first_failure);
    return job->failures > 1 ? fail_within(rc, "%zu folders were not cleaned; first", job->failures)
                             : rc;
}

static void free_sweep(struct sweep *job)
{
    VEC_FREE(&job->open);
    VEC_FREE(&job->folders);
    map_free(&job->by_save);
    map_free(&job->needed_packs);
    map_free(&job->leased);
    arena_free(&job->memory);
}

struct work_query {
    struct sweep *job;
    bool retired;
    VEC(const char *) unsearched; /* runs */
};

static int look_for_work(void *arg, struct state *now)
{
    struct work_query *found = arg;
    found->retired = now->retired_at > now->swept;
    TRY(found->retired ? state_open_all(now) : CKPT_OK);
    for (size_t i = 0; found->retired && i < now->runs.count; i++) {
        const struct run_state *run = &now->runs.items[i]->run;
        if (run->retiring.count == 0 || found->job->store->searched[run_first_byte(run->name)])
            continue;
        const char *name = arena_strdup(&found->job->memory, run->name);
        TRY(name ? VEC_PUSH(&found->unsearched, name) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

/* In a copy of a store, a save that the log lacks may need what the log has retired. */
static int search_run(ckpt_store *store, const char *run, struct object_list *found)
{
    found->objects.count = 0;
    TRY(uncommitted_list_run(found, store, run, NULL));
    TRY(hold_unknown(store, found, NULL));
    store->searched[run_first_byte(run)] = true;
    return CKPT_OK;
}

static int sweep_retired(struct sweep *job, struct object_list *found)
{
    ckpt_store *store = job->store;
    TRY(give_up_on_silent(job));
    struct work_query due = {.job = job};
    int rc = log_look_from(&store->log, 0, look_for_work, &due, NULL);
    for (size_t i = 0; rc == CKPT_OK && i < due.unsearched.count; i++)
        rc = search_run(store, due.unsearched.items[i], found);
    VEC_FREE(&due.unsearched);
    if (rc != CKPT_OK || (!due.retired && job->folders.count == 0))
        return rc;
    TRY(store_prepare_write(store, NULL));
    TRY(store_append(store, mark_needed, job, NULL));
    TRY(sweep_unlisted(job, found));
    return finish_sweep(job);
}

static int sweep_retired_and(ckpt_store *store, const struct uid *save)
{
    struct meter unwatched = {0};
    struct sweep job = {.store = store, .progress = &unwatched};
    struct object_list found = {0};
    int rc = save ? add_folder(&job, *save) : CKPT_OK;
    if (rc == CKPT_OK)
        rc = sweep_retired(&job, &found);
    VEC_FREE(&found.objects);
    free_sweep(&job);
    return rc;
}

int gc_retired(ckpt_store *store)
{
    return sweep_retired_and(store, NULL);
}

void gc_ended(ckpt_store *store, struct uid save)
{
    sweep_retired_and(store, &save);
}

void gc_aborted(ckpt_store *store, struct uid save, uint32_t rank)
{
    struct object_list found = {0};
    size_t own = 0;
    if (object_list_read(&found, store->io, key_in_save(save, "").text, NULL) == CKPT_OK) {
        VEC_EACH (each, &found.objects)
            if (rank == ALL_RANKS ||
                (each->name.kind != SAVE_HEARTBEAT && each->name.pack.rank == rank))
                found.objects.items[own++] = *each;
        objects_delete(store->io, found.objects.items, own, NULL);
    }
    VEC_FREE(&found.objects);
}

static int look_at_number(void *arg, struct state *now)
{
    *(uint64_t *)arg = now->number;
    return CKPT_OK;
}

/* Only under our own keys: a store may share its folder or bucket with other things. */
static int clear_old_leftovers(struct sweep *job)
{
    static const char *const prefixes[] = {KEY_SAVES,   KEY_LOG,    KEY_SNAPSHOTS,
                                           KEY_SIGNALS, KEY_LEASES, KEY_MARKER};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        int rc = storage_clear_debris(job->store->io, prefixes[i], LEFTOVER_AGE_MS,
                                      &job->progress->cancel);
        TRY(rc == CKPT_EACCESS ? CKPT_OK : rc);
        failure_keep(&job->first_failure, rc);
    }
    return CKPT_OK;
}

/* The listing comes before the survey, so the log has the begin record of every object listed. */
static int sweep_everything(struct sweep *job, struct object_list *found)
{
    ckpt_store *store = job->store;
    const cancel_flag *cancel = &job->progress->cancel;
    TRY(store_prepare_write(store, cancel));
    TRY(give_up_on_silent(job));
    TRY(abandon_copies(job));
    uint64_t listed_at = 0;
    TRY(log_look_from(&store->log, 0, look_at_number, &listed_at, cancel));
    TRY(object_list_read(found, store->io, KEY_SAVES, cancel));
    TRY(hold_unknown(store, found, cancel));
    VEC_EACH (each, &found->objects)
        TRY(add_folder(job, each->name.pack.save));
    TRY(store_append(store, mark_needed, job, cancel));
    /* What was retired after the listing began may have objects that it missed. */
    job->sweepable = min_u64(job->sweepable, listed_at);
    TRY(sweep_listed(job, found));
    if (found->foreign_count > 0)
        add_row(job, "unknown", NULL, found->foreign_count, found->foreign_bytes);
    TRY(sweep_unlisted(job, found));
    TRY(signal_remove_old(store, cancel));
    TRY(clear_old_leftovers(job));
    return finish_sweep(job);
}

static int run_gc(ckpt_op *op, void *arg)
{
    static const char *const columns[] = {"action", "save", "objects", "bytes"};
    struct sweep *job = arg;
    job->progress = op_meter(op);
    TRY(op_new_report(&job->report, op, columns, COUNT_OF(columns)));
    struct object_list found = {0};
    int rc = sweep_everything(job, &found);
    VEC_FREE(&found.objects);
    return rc;
}

static void release_gc(void *arg)
{
    struct sweep *job = arg;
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
    struct sweep *job = mem_alloc(1, sizeof *job);
    if (!job)
        return CKPT_ENOMEM;
    *job = (struct sweep){
        .store = store_retain(store), .silent_ms = settings.silent_ms, .everything = true};
    return op_start(op, run_gc, release_gc, job);
}
