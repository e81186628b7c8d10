/* Rebuilding the log's state, which is then stored as one reset record. Every save that has a root
 * and no outcome is recovered, whether or not it verifies. */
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
    struct state repaired;
    struct object_list objects;
    struct map ended, with_manifest, with_root;
    size_t changes;
};

static void add_row(struct rebuild *rebuild, const char *action, const char *run,
                    const struct summary *summary, const char *detail)
{
    rebuild->changes++;
    table_add_text(rebuild->report, action);
    table_add_text(rebuild->report, run);
    if (summary)
        table_add_integer(rebuild->report, summary->step);
    else
        table_add_null(rebuild->report);
    table_add_text(rebuild->report, summary ? uid_hex(summary->id).text : NULL);
    table_add_text(rebuild->report, detail);
}

/* Applies a record that is never stored: the reset record carries its effect. */
static int apply_unstored(struct rebuild *rebuild, struct record *record)
{
    record->number = rebuild->reset->number;
    record->time_ms = rebuild->reset->time_ms;
    return state_apply(&rebuild->repaired, record, &(struct buffer){0});
}

static int copy_state(struct state *out, struct state *state)
{
    struct buffer bytes = {0};
    int rc = state_encode(&bytes, state);
    if (rc == CKPT_OK)
        rc = state_decode(out, &bytes, cursor_over(bytes.data, bytes.size));
    buffer_free(&bytes);
    return rc;
}

/* The packs that its readable parts name, and all that lie in its own folder. */
static int list_packs(struct pack_list *packs, const struct rebuild *rebuild,
                      const struct manifest_reader *manifest)
{
    TRY(manifest_reader_list_packs(packs, manifest));
    size_t named = packs->count;
    VEC_EACH (object, &rebuild->objects.objects)
        if (object->name.kind == SAVE_PACK &&
            uid_equal(object->name.pack.save, manifest->root.save) &&
            !packs_find(packs->items, named, object->name.pack))
            TRY(VEC_PUSH(
                packs, (struct pack_ref){.id = object->name.pack, .size = (uint32_t)object->size}));
    packs->count = packs_sort_unique(packs->items, packs->count);
    return CKPT_OK;
}

/* One whose own manifest has been cleaned away was repaired by a commit that is lost. */
static bool needs_a_manifest(const struct rebuild *rebuild,
                             const struct checkpoint_state *checkpoint)
{
    return checkpoint->state == CKPT_STATE_DAMAGED ||
           (checkpoint_exists(checkpoint) &&
            !map_get(&rebuild->with_root, &checkpoint->references.save, sizeof(struct uid)));
}

static int recover_save(struct rebuild *rebuild, const struct manifest_reader *manifest)
{
    const struct description *description = &manifest->root.description;
    struct run_state *run;
    TRY(state_find_run(&run, &rebuild->repaired, description->run));
    const struct checkpoint_state *checkpoint = run ? run_find(run, description->summary.id) : NULL;
    if (checkpoint && !needs_a_manifest(rebuild, checkpoint))
        return CKPT_OK; /* a second manifest, from a copy or a repair that was cut short */
    struct record record = {
        .kind = RECORD_COMMIT, .replaces = checkpoint != NULL, .merges = checkpoint != NULL};
    struct pack_list packs = {0};
    int rc = list_packs(&packs, rebuild, manifest);
    uncommitted_describe(&record, manifest, &packs);
    /* A tag in use may have been moved since, and it keeps something where it stands now. */
    const char **tags = arena_alloc(&record.arena, description->tags.count, sizeof *tags);
    record.description.tags = (struct label_list){tags, 0};
    for (size_t i = 0; tags && i < description->tags.count; i++)
        if (!run || !run_find_tag(run, description->tags.items[i]))
            tags[record.description.tags.count++] = description->tags.items[i];
    if (rc == CKPT_OK)
        rc = tags ? apply_unstored(rebuild, &record) : CKPT_ENOMEM;
    VEC_FREE(&packs);
    record_free(&record);
    add_row(rebuild, "recovered", description->run, &description->summary,
            "its manifest was found without its commit");
    return rc;
}

static int recover_if_readable(struct rebuild *rebuild, struct uid save)
{
    struct manifest_reader manifest;
    int rc =
        manifest_reader_open_whole(&manifest, rebuild->store->storage, save, NULL, rebuild->cancel);
    /* With a bad part it is recovered all the same, and then found to be damaged. */
    if (rc == CKPT_OK || rc == CKPT_ECORRUPT)
        rc = manifest.parts ? recover_save(rebuild, &manifest) : CKPT_OK;
    manifest_reader_close(&manifest);
    return rc;
}

/* Records after the damage that gave metrics or tags to a lost checkpoint did nothing when they
 * were read. The last word on each counts, so all such records can be applied again, in order. */
static int replay_labels(void *arg, uint64_t number, const struct record *record,
                         const struct buffer *object)
{
    (void)number;
    (void)object;
    struct rebuild *rebuild = arg;
    bool commits = record && record->kind == RECORD_COMMIT && (!record->replaces || record->merges);
    if (!commits && !(record && record->kind == RECORD_UPDATE && record->id_count == 1))
        return CKPT_OK;
    struct uid id = commits ? record->description.summary.id : record->ids[0];
    struct run_state *run;
    TRY(state_find_run(&run, &rebuild->repaired, record->run));
    const struct checkpoint_state *checkpoint = run ? run_find(run, id) : NULL;
    if (!checkpoint)
        return CKPT_OK;
    struct record again = {.kind = RECORD_UPDATE,
                           .run = record->run,
                           .ids = &id,
                           .id_count = 1,
                           .metrics = record->merges ? record->description.summary.metrics
                                                     : record->metrics,
                           .tags = commits ? record->description.tags : record->tags,
                           .untags = record->untags,
                           .promotes = record->promotes};
    if (!checkpoint_exists(checkpoint) && again.tags.count > 0) { /* its tags went with it */
        again.untags = again.tags;
        again.tags = (struct label_list){0};
    }
    return apply_unstored(rebuild, &again);
}

static int drop_if_swept(struct rebuild *rebuild, const struct run_state *run,
                         const struct checkpoint_state *checkpoint)
{
    struct uid id = checkpoint->summary.id;
    if (!checkpoint_exists(checkpoint) ||
        map_get(&rebuild->with_manifest, &checkpoint->references.save, sizeof(struct uid)))
        return CKPT_OK;
    add_row(rebuild, "dropped", run->name, &checkpoint->summary,
            "its removal was among the lost records");
    return apply_unstored(
        rebuild,
        &(struct record){.kind = RECORD_REMOVE, .run = run->name, .ids = &id, .id_count = 1});
}

/* What only lost records explain: checkpoints that were cleaned away, and saves without an end. */
static int close_loose_ends(struct rebuild *rebuild)
{
    struct state *repaired = &rebuild->repaired;
    VEC_EACH (slot, &repaired->runs) {
        VEC_EACH (checkpoint, &(*slot)->run.checkpoints)
            TRY(drop_if_swept(rebuild, &(*slot)->run, checkpoint));
        VEC_EACH (attached, &(*slot)->run.attachments)
            TRY(drop_if_swept(rebuild, &(*slot)->run, attached));
    }
    while (repaired->open.count > 0) {
        struct open_save open = repaired->open.items[repaired->open.count - 1];
        /* An unreadable root may be a checkpoint's: forgetting its save keeps cleanup away. */
        if (map_get(&rebuild->with_root, &open.save, sizeof(struct uid)))
            repaired->open.count--;
        else
            TRY(apply_unstored(
                rebuild,
                &(struct record){.kind = RECORD_ABORT, .run = open.run, .save = open.save}));
    }
    return CKPT_OK;
}

static int repair_state(struct rebuild *rebuild, struct state *state)
{
    TRY(copy_state(&rebuild->repaired, state));
    TRY(uncommitted_mark_ended(&rebuild->ended, &rebuild->repaired));
    TRY(object_list_read(&rebuild->objects, rebuild->store->storage, KEY_SAVES, rebuild->cancel));
    VEC_EACH (object, &rebuild->objects.objects) {
        const struct uid *save = &object->name.pack.save;
        bool is_root = object->name.kind == SAVE_ROOT;
        if (is_root || object->name.kind == SAVE_PART)
            TRY(map_mark(&rebuild->with_manifest, save, sizeof *save));
        if (is_root)
            TRY(map_mark(&rebuild->with_root, save, sizeof *save));
    }
    VEC_EACH (object, &rebuild->objects.objects)
        if (object->name.kind == SAVE_ROOT &&
            !map_get(&rebuild->ended, &object->name.pack.save, sizeof(struct uid)))
            TRY(recover_if_readable(rebuild, object->name.pack.save));
    if (!rebuild->broken)
        return CKPT_OK;
    if (rebuild->changes > 0)
        TRY(log_scan(rebuild->store->storage, state->broken_at, state->number, replay_labels,
                     rebuild, rebuild->cancel));
    return close_loose_ends(rebuild);
}

static int encode_reset(struct rebuild *rebuild, struct record *record)
{
    if (rebuild->broken || rebuild->bad_records > 0)
        add_row(rebuild, "rebuilt", NULL, NULL,
                rebuild->broken
                    ? "the log; a metric, tag or policy that only a lost record set is gone"
                    : "the log, from a snapshot that had what its damaged records said");
    if (rebuild->changes == 0)
        return CKPT_OK;
    struct buffer bytes = {0};
    int rc = state_encode(&bytes, &rebuild->repaired);
    record->kind = RECORD_RESET;
    record->state_size = bytes.size;
    record->state = rc == CKPT_OK ? arena_copy(&record->arena, bytes.data, bytes.size) : NULL;
    buffer_free(&bytes);
    return rc == CKPT_OK && !record->state ? CKPT_ENOMEM : rc;
}

static int compose_reset(void *arg, struct state *state, struct record *record)
{
    struct rebuild rebuild = *(const struct rebuild *)arg;
    rebuild.reset = record;
    rebuild.broken = state->broken_at != 0;
    table_truncate(rebuild.report, 0);
    int rc = repair_state(&rebuild, state);
    if (rc == CKPT_OK)
        rc = encode_reset(&rebuild, record);
    state_free(&rebuild.repaired);
    VEC_FREE(&rebuild.objects.objects);
    map_free(&rebuild.ended);
    map_free(&rebuild.with_manifest);
    map_free(&rebuild.with_root);
    return rc;
}

int rebuild_log(ckpt_store *store, size_t bad_records, ckpt_table *report,
                const cancel_flag *cancel)
{
    struct rebuild rebuild = {
        .store = store, .cancel = cancel, .report = report, .bad_records = bad_records};
    return store_append(store, compose_reset, &rebuild, cancel);
}
