/* Every save that has a root and no outcome is adopted, whether or not it verifies. */
#include "engine/repair/rebuild.h"

#include "base/map.h"
#include "base/table.h"
#include "engine/store/uncommitted.h"

struct rebuild {
    ckpt_store *store;
    const cancel_flag *cancel;
    ckpt_table *report;
    size_t bad_records;
    /* For one attempt: */
    const struct record *reset;
    bool broken;
    struct state mended;
    struct object_list found;
    struct map ended, with_manifest, with_root;
    size_t changes;
};

static void add_row(struct rebuild *job, const char *action, const char *run,
                    const struct summary *facts, const char *detail)
{
    job->changes++;
    table_add_text(job->report, action);
    table_add_text(job->report, run);
    if (facts)
        table_add_integer(job->report, facts->step);
    else
        table_add_null(job->report);
    table_add_text(job->report, facts ? uid_hex(facts->id).text : NULL);
    table_add_text(job->report, detail);
}

/* Applies a record that is never stored: the reset record carries its effect. */
static int pretend(struct rebuild *job, struct record *change)
{
    change->number = job->reset->number;
    change->time_ms = job->reset->time_ms;
    return state_apply(&job->mended, change, &(struct buffer){0});
}

static int copy_state(struct state *out, struct state *now)
{
    struct buffer bytes = {0};
    int rc = state_encode(&bytes, now);
    if (rc == CKPT_OK)
        rc = state_decode(out, &bytes, cursor_over(bytes.data, bytes.size));
    buffer_free(&bytes);
    return rc;
}

/* The packs that its readable parts name, and all that lie in its own folder. */
static int list_packs(struct pack_list *packs, const struct rebuild *job,
                      const struct manifest_reader *stored)
{
    TRY(manifest_reader_list_packs(packs, stored));
    size_t named = packs->count;
    VEC_EACH (each, &job->found.objects)
        if (each->name.kind == SAVE_PACK && uid_equal(each->name.pack.save, stored->top.save) &&
            !packs_find(packs->items, named, each->name.pack))
            TRY(VEC_PUSH(packs,
                         (struct pack_ref){.id = each->name.pack, .size = (uint32_t)each->size}));
    packs->count = packs_sort_unique(packs->items, packs->count);
    return CKPT_OK;
}

/* One whose own manifest has been cleaned away was mended by a commit that is lost. */
static bool needs_a_manifest(const struct rebuild *job, const struct checkpoint_state *saved)
{
    return saved->state == CKPT_STATE_DAMAGED ||
           (checkpoint_exists(saved) &&
            !map_get(&job->with_root, &saved->held.save, sizeof(struct uid)));
}

static int recover_save(struct rebuild *job, const struct manifest_reader *stored)
{
    const struct description *said = &stored->top.said;
    struct run_state *run;
    TRY(state_find_run(&run, &job->mended, said->run));
    const struct checkpoint_state *known = run ? run_find(run, said->facts.id) : NULL;
    if (known && !needs_a_manifest(job, known))
        return CKPT_OK; /* a second manifest, from a copy or a mending that was cut short */
    struct record change = {
        .kind = RECORD_COMMIT, .replaces = known != NULL, .merges = known != NULL};
    struct pack_list packs = {0};
    int rc = list_packs(&packs, job, stored);
    uncommitted_describe(&change, stored, &packs);
    /* A tag in use may have been moved since, and it keeps something where it stands now. */
    const char **tags = arena_alloc(&change.memory, said->tags.count, sizeof *tags);
    change.said.tags = (struct label_list){tags, 0};
    for (size_t i = 0; tags && i < said->tags.count; i++)
        if (!run || !run_find_tag(run, said->tags.items[i]))
            tags[change.said.tags.count++] = said->tags.items[i];
    if (rc == CKPT_OK)
        rc = tags ? pretend(job, &change) : CKPT_ENOMEM;
    VEC_FREE(&packs);
    record_free(&change);
    add_row(job, "recovered", said->run, &said->facts, "its manifest was found without its commit");
    return rc;
}

static int recover_if_readable(struct rebuild *job, struct uid save)
{
    struct manifest_reader stored;
    int rc = manifest_reader_open_whole(&stored, job->store->io, save, NULL, job->cancel);
    /* With a bad part it is adopted all the same, and then found to be damaged. */
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT)
        rc = stored.parts ? recover_save(job, &stored) : CKPT_OK;
    manifest_reader_close(&stored);
    return rc;
}

/* Records after the damage that gave metrics or tags to a lost checkpoint did nothing when they
 * were read. The last word on each counts, so all such records can be applied again, in order. */
static int replay_labels(void *arg, uint64_t number, const struct record *change,
                         const struct buffer *object)
{
    (void)number;
    (void)object;
    struct rebuild *job = arg;
    bool commits = change && change->kind == RECORD_COMMIT && (!change->replaces || change->merges);
    if (!commits && !(change && change->kind == RECORD_UPDATE && change->id_count == 1))
        return CKPT_OK;
    struct uid id = commits ? change->said.facts.id : change->ids[0];
    struct run_state *run;
    TRY(state_find_run(&run, &job->mended, change->run));
    const struct checkpoint_state *saved = run ? run_find(run, id) : NULL;
    if (!saved)
        return CKPT_OK;
    struct record again = {.kind = RECORD_UPDATE,
                           .run = change->run,
                           .ids = &id,
                           .id_count = 1,
                           .metrics = change->merges ? change->said.facts.metrics : change->metrics,
                           .tags = commits ? change->said.tags : change->tags,
                           .untags = change->untags,
                           .promotes = change->promotes};
    if (!checkpoint_exists(saved) && again.tags.count > 0) { /* its tags went with it */
        again.untags = again.tags;
        again.tags = (struct label_list){0};
    }
    return pretend(job, &again);
}

static int drop_if_swept(struct rebuild *job, const struct run_state *run,
                         const struct checkpoint_state *saved)
{
    struct uid id = saved->facts.id;
    if (!checkpoint_exists(saved) ||
        map_get(&job->with_manifest, &saved->held.save, sizeof(struct uid)))
        return CKPT_OK;
    add_row(job, "dropped", run->name, &saved->facts, "its removal was among the lost records");
    return pretend(
        job, &(struct record){.kind = RECORD_REMOVE, .run = run->name, .ids = &id, .id_count = 1});
}

/* What only lost records explain: checkpoints that were cleaned away, and saves without an end. */
static int close_loose_ends(struct rebuild *job)
{
    struct state *mended = &job->mended;
    VEC_EACH (slot, &mended->runs) {
        VEC_EACH (saved, &(*slot)->run.checkpoints)
            TRY(drop_if_swept(job, &(*slot)->run, saved));
        VEC_EACH (attached, &(*slot)->run.attachments)
            TRY(drop_if_swept(job, &(*slot)->run, attached));
    }
    while (mended->open.count > 0) {
        struct open_save open = mended->open.items[mended->open.count - 1];
        /* An unreadable root may be a checkpoint's: forgetting its save keeps cleanup away. */
        if (map_get(&job->with_root, &open.save, sizeof(struct uid)))
            mended->open.count--;
        else
            TRY(pretend(
                job, &(struct record){.kind = RECORD_ABORT, .run = open.run, .save = open.save}));
    }
    return CKPT_OK;
}

static int repair_state(struct rebuild *job, struct state *now)
{
    TRY(copy_state(&job->mended, now));
    TRY(uncommitted_mark_ended(&job->ended, &job->mended));
    TRY(object_list_read(&job->found, job->store->io, KEY_SAVES, job->cancel));
    VEC_EACH (each, &job->found.objects) {
        const struct uid *save = &each->name.pack.save;
        bool is_root = each->name.kind == SAVE_ROOT;
        if (is_root || each->name.kind == SAVE_PART)
            TRY(map_mark(&job->with_manifest, save, sizeof *save));
        if (is_root)
            TRY(map_mark(&job->with_root, save, sizeof *save));
    }
    VEC_EACH (each, &job->found.objects)
        if (each->name.kind == SAVE_ROOT &&
            !map_get(&job->ended, &each->name.pack.save, sizeof(struct uid)))
            TRY(recover_if_readable(job, each->name.pack.save));
    if (!job->broken)
        return CKPT_OK;
    if (job->changes > 0)
        TRY(log_scan(job->store->io, now->broken_at, now->number, replay_labels, job, job->cancel));
    return close_loose_ends(job);
}

static int encode_reset(struct rebuild *job, struct record *change)
{
    if (job->broken || job->bad_records > 0)
        add_row(job, "rebuilt", NULL, NULL,
                job->broken ? "the log; a metric, tag or policy that only a lost record set is gone"
                            : "the log, from a snapshot that had what its damaged records said");
    if (job->changes == 0)
        return CKPT_OK;
    struct buffer bytes = {0};
    int rc = state_encode(&bytes, &job->mended);
    change->kind = RECORD_RESET;
    change->state_size = bytes.size;
    change->state = rc == CKPT_OK ? arena_copy(&change->memory, bytes.data, bytes.size) : NULL;
    buffer_free(&bytes);
    return rc == CKPT_OK && !change->state ? CKPT_ENOMEM : rc;
}

static int compose_reset(void *arg, struct state *now, struct record *change)
{
    struct rebuild job = *(const struct rebuild *)arg;
    job.reset = change;
    job.broken = now->broken_at != 0;
    table_truncate(job.report, 0);
    int rc = repair_state(&job, now);
    if (rc == CKPT_OK)
        rc = encode_reset(&job, change);
    state_free(&job.mended);
    VEC_FREE(&job.found.objects);
    map_free(&job.ended);
    map_free(&job.with_manifest);
    map_free(&job.with_root);
    return rc;
}

int rebuild_log(ckpt_store *store, size_t bad_records, ckpt_table *report,
                const cancel_flag *cancel)
{
    struct rebuild job = {
        .store = store, .cancel = cancel, .report = report, .bad_records = bad_records};
    return store_append(store, compose_reset, &job, cancel);
}
