/* Comparing the objects that a checkpoint needs with listings of their folders. */
#include "engine/sync/missing_objects.h"

#include "engine/pipeline/manifest_reader.h"

#include <string.h>

struct object_check {
    struct object_inventory *inventory;
    struct storage *storage;
    const struct list_item *item;
    const cancel_flag *cancel;
    struct pack_list packs;
    bool present;
};

static int note_size(void *arg, const char *key, uint64_t size)
{
    struct map *sizes = arg;
    const uint64_t *copy = arena_copy(&sizes->arena, &size, sizeof size);
    return copy ? map_put(sizes, key, strlen(key), copy) : CKPT_ENOMEM;
}

static int expect(struct object_check *check, struct uid save, struct object_key key, uint64_t size)
{
    struct object_inventory *inventory = check->inventory;
    if (!map_get(&inventory->folders, &save, sizeof save)) {
        TRY(storage_list(check->storage, key_in_save(save, "").text, "", note_size,
                         &inventory->sizes, check->cancel));
        TRY(map_mark(&inventory->folders, &save, sizeof save));
    }
    const uint64_t *found = map_get(&inventory->sizes, key.text, strlen(key.text));
    if (found || !check->present) {
        check->present &= found && *found == size;
        return CKPT_OK;
    }
    /* The listing may lag behind another process's put. */
    uint64_t stored_size;
    int rc = storage_stat(check->storage, key.text, &stored_size, check->cancel);
    check->present = rc == CKPT_OK && stored_size == size;
    return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

static int look_at_packs(void *arg, struct state *state)
{
    struct object_check *check = arg;
    const struct checkpoint_state *checkpoint;
    TRY(list_item_find(&checkpoint, state, check->item));
    for (size_t i = 0; checkpoint && i < checkpoint->references.pack_count; i++)
        TRY(VEC_PUSH(&check->packs, checkpoint->references.packs[i]));
    return CKPT_OK;
}

static int expect_all(struct object_check *check, const struct root *root)
{
    for (uint32_t rank = 0; rank < root->part_count; rank++)
        if (root_has_part(root, rank))
            TRY(expect(check, root->save, key_of_part(root->save, rank), root->parts[rank].size));
    VEC_EACH (pack, &check->packs)
        TRY(expect(check, pack->id.save, key_of_pack(pack->id), pack->size));
    return CKPT_OK;
}

int missing_objects_check(bool *present, struct object_inventory *inventory, ckpt_store *store,
                          const struct list_item *item, const cancel_flag *cancel)
{
    *present = store_is_dry(store) && item->root.size == 0; /* that dry run has copied it */
    if (*present)
        return CKPT_OK;
    struct object_check check = {.inventory = inventory,
                                 .storage = store->storage,
                                 .item = item,
                                 .cancel = cancel,
                                 .present = true};
    struct manifest_reader manifest;
    int rc = manifest_reader_open(&manifest, store->storage, item->save, &item->root, cancel);
    if (rc == CKPT_OK)
        rc = log_look_from(&store->log, 0, look_at_packs, &check, cancel);
    if (rc == CKPT_OK)
        rc = expect_all(&check, &manifest.root);
    *present = rc == CKPT_OK && check.present;
    manifest_reader_close(&manifest);
    VEC_FREE(&check.packs);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

void object_inventory_free(struct object_inventory *inventory)
{
    map_free(&inventory->folders);
    map_free(&inventory->sizes);
}
