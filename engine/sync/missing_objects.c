#include "engine/sync/missing_objects.h"

#include "engine/pipeline/manifest_reader.h"

#include <string.h>

struct object_check {
    struct object_inventory *seen;
    struct storage *io;
    const struct list_item *one;
    const cancel_flag *cancel;
    struct pack_list packs;
    bool present;
};

static int note_size(void *arg, const char *key, uint64_t size)
{
    struct map *sizes = arg;
    const uint64_t *copy = arena_copy(&sizes->memory, &size, sizeof size);
    return copy ? map_put(sizes, key, strlen(key), copy) : CKPT_ENOMEM;
}

static int expect(struct object_check *job, struct uid save, struct object_key key, uint64_t size)
{
    struct object_inventory *seen = job->seen;
    if (!map_get(&seen->folders, &save, sizeof save)) {
        TRY(storage_list(job->io, key_in_save(save, "").text, "", note_size, &seen->sizes,
                         job->cancel));
        TRY(map_mark(&seen->folders, &save, sizeof save));
    }
    const uint64_t *found = map_get(&seen->sizes, key.text, strlen(key.text));
    job->present &= found && *found == size;
    return CKPT_OK;
}

static int look_at_packs(void *arg, struct state *now)
{
    struct object_check *job = arg;
    const struct checkpoint_state *saved;
    TRY(list_item_find(&saved, now, job->one));
    for (size_t i = 0; saved && i < saved->held.pack_count; i++)
        TRY(VEC_PUSH(&job->packs, saved->held.packs[i]));
    return CKPT_OK;
}

static int expect_all(struct object_check *job, const struct root *top)
{
    for (uint32_t rank = 0; rank < top->part_count; rank++)
        TRY(expect(job, top->save, key_of_part(top->save, rank), top->parts[rank].size));
    VEC_EACH (pack, &job->packs)
        TRY(expect(job, pack->id.save, key_of_pack(pack->id), pack->size));
    return CKPT_OK;
}

int missing_objects_check(bool *present, struct object_inventory *seen, ckpt_store *store,
                          const struct list_item *one, const cancel_flag *cancel)
{
    struct object_check job = {
        .seen = seen, .io = store->io, .one = one, .cancel = cancel, .present = true};
    struct manifest_reader stored;
    int rc = manifest_reader_open(&stored, store->io, one->save, &one->root, cancel);
    if (rc == CKPT_OK)
        rc = log_look_from(&store->log, 0, look_at_packs, &job, cancel);
    if (rc == CKPT_OK)
        rc = expect_all(&job, &stored.top);
    *present = rc == CKPT_OK && job.present;
    manifest_reader_close(&stored);
    VEC_FREE(&job.packs);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

void object_inventory_free(struct object_inventory *seen)
{
    map_free(&seen->folders);
    map_free(&seen->sizes);
}
