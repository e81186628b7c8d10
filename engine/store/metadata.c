/* Writing, reading and sweeping the objects that hold metadata. */
#include "engine/store/metadata.h"

#include "engine/pipeline/manifest_reader.h"

#include <inttypes.h>
#include <string.h>

enum {
    SIZE_HINT = 8 << 10
};

int metadata_put(struct description *description, ckpt_store *store, struct uid save,
                 const cancel_flag *cancel)
{
    description->summary.has_metadata_object = *description->metadata != '\0';
    if (!description->summary.has_metadata_object)
        return CKPT_OK;
    struct buffer object = {0};
    envelope_begin(&object, OBJECT_METADATA);
    buffer_put(&object, &save, sizeof save);
    buffer_put_text(&object, description->metadata);
    int rc = envelope_seal(&object);
    if (rc == CKPT_OK)
        rc = storage_put(store->storage, key_of_metadata(description->run, save).text,
                         &(ckpt_bytes){object.data, object.size}, 1, 0, cancel);
    buffer_free(&object);
    return rc;
}

static int read_object(const char **json, struct storage *storage, struct metadata_place place,
                       struct buffer *object, struct arena *arena)
{
    int rc = storage_get_all(storage, key_of_metadata(place.run, place.save).text, SIZE_HINT,
                             CKPT_MAX_METADATA_BYTES + SIZE_HINT, object, NULL);
    TRY(rc == CKPT_ENOTFOUND || rc == CKPT_ELIMIT ? CKPT_ECORRUPT : rc);
    struct cursor in;
    struct uid save;
    TRY(envelope_open(&in, object, OBJECT_METADATA));
    cursor_get(&in, &save, sizeof save);
    cursor_require(&in, uid_equal(save, place.save));
    *json = cursor_text(&in, arena);
    return cursor_finish(&in);
}

/* Where format 1 has it. */
static int read_record(const char **json, struct storage *storage, struct metadata_place place,
                       struct buffer *object, struct arena *arena)
{
    struct record record;
    TRY(log_read(&record, object, storage, place.committed_at, NULL));
    bool is_its =
        record.kind == RECORD_COMMIT && uid_equal(record.description.summary.id, place.summary->id);
    *json = is_its ? arena_strdup(arena, record.description.metadata) : "";
    record_free(&record);
    return !*json ? CKPT_ENOMEM : is_its ? CKPT_OK : CKPT_ECORRUPT;
}

static int read_root(const char **json, struct storage *storage, struct uid save,
                     struct arena *arena)
{
    struct manifest_reader manifest;
    int rc = manifest_reader_open(&manifest, storage, save, NULL, NULL);
    *json = rc == CKPT_OK ? arena_strdup(arena, manifest.root.description.metadata) : "";
    manifest_reader_close(&manifest);
    return *json ? rc : CKPT_ENOMEM;
}

int metadata_read(const char **json, ckpt_store *store, struct metadata_place place,
                  struct arena *arena)
{
    if (place.committed_at == 0)
        return CKPT_OK;
    struct buffer object = {0};
    int rc = (place.summary->has_metadata_object ? read_object : read_record)(
        json, store->storage, place, &object, arena);
    buffer_free(&object);
    if (rc == CKPT_ECORRUPT &&
        (rc = read_root(json, store->storage, place.save, arena)) == CKPT_ECORRUPT)
        store_warn(store, "the metadata of %s@%" PRId64 " is lost or damaged", place.run,
                   place.summary->step);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

/* ---- Sweeping ---- */

struct listed_metadata {
    struct object_key key;
    uint64_t size;
};

struct metadata_sweep {
    const char *run;
    const struct run_state *current;
    VEC(struct listed_metadata) listed;
    struct map ended, needed; /* keys */
};

static int note_listed(void *arg, const char *key, uint64_t size)
{
    struct listed_metadata listed = {.size = size};
    if (strlen(key) >= sizeof listed.key.text)
        return CKPT_OK;
    memcpy(listed.key.text, key, strlen(key));
    return VEC_PUSH(&((struct metadata_sweep *)arg)->listed, listed);
}

static int mark_key(struct map *keys, const char *run, struct uid save)
{
    struct object_key key = key_of_metadata(run, save);
    return map_mark(keys, key.text, strlen(key.text));
}

static int mark_ended(void *arg, struct uid save)
{
    struct metadata_sweep *sweep = arg;
    return mark_key(&sweep->ended, sweep->current->name, save);
}

/* It appends nothing, but going through an append makes durable the records that it acts on. */
static int mark_runs(void *arg, struct state *state, struct record *record)
{
    (void)record;
    struct metadata_sweep *sweep = arg;
    TRY(state_require_undamaged(state, "cleanup"));
    VEC_EACH (slot, &state->runs) {
        struct run_state *run;
        if (sweep->run && strcmp((*slot)->run.name, sweep->run) != 0)
            continue;
        TRY(state_open_run(&run, state, *slot));
        sweep->current = run;
        TRY(run_each_ended_save(run, mark_ended, sweep));
        VEC_EACH (checkpoint, &run->checkpoints)
            TRY(mark_key(&sweep->needed, run->name, checkpoint->references.save));
        VEC_EACH (attached, &run->attachments)
            if (checkpoint_exists(attached))
                TRY(mark_key(&sweep->needed, run->name, attached->references.save));
    }
    return CKPT_OK;
}

static int delete_unneeded(struct deleted_objects *deleted, const struct metadata_sweep *sweep,
                           struct storage *storage, const cancel_flag *cancel)
{
    const char **keys = mem_alloc(sweep->listed.count, sizeof *keys);
    TRY(keys ? CKPT_OK : CKPT_ENOMEM);
    size_t count = 0;
    VEC_EACH (listed, &sweep->listed) {
        const char *key = listed->key.text;
        if (!map_get(&sweep->ended, key, strlen(key)) || map_get(&sweep->needed, key, strlen(key)))
            continue;
        keys[count++] = key;
        deleted->count++;
        deleted->bytes += listed->size;
    }
    int rc = storage_remove(storage, keys, count, cancel);
    mem_free(keys);
    return rc;
}

int metadata_sweep(struct deleted_objects *deleted, ckpt_store *store, const char *run,
                   const cancel_flag *cancel)
{
    struct metadata_sweep sweep = {.run = run};
    int rc = storage_list(store->storage, run ? key_of_run_metadata(run).text : KEY_METADATA, "",
                          note_listed, &sweep, cancel);
    if (rc == CKPT_OK && sweep.listed.count > 0 &&
        (rc = store_append(store, mark_runs, &sweep, cancel)) == CKPT_OK)
        rc = delete_unneeded(deleted, &sweep, store->storage, cancel);
    VEC_FREE(&sweep.listed);
    map_free(&sweep.ended);
    map_free(&sweep.needed);
    return rc;
}
