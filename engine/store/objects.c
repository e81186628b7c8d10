/* Listing the objects of saves, and deleting them in batches. */
#include "engine/store/objects.h"

enum {
    DELETE_BATCH = 256
};

static int note_object(void *arg, const char *key, uint64_t size)
{
    struct object_list *objects = arg;
    struct save_object name = key_parse_save_object(key);
    if (name.kind != SAVE_FOREIGN)
        return VEC_PUSH(&objects->objects, (struct stored_object){name, size});
    objects->foreign_count++;
    objects->foreign_bytes += size;
    return CKPT_OK;
}

int object_list_read(struct object_list *objects, struct storage *storage, const char *prefix,
                     const cancel_flag *cancel)
{
    return storage_list(storage, prefix, "", note_object, objects, cancel);
}

static struct object_key key_of_object(const struct save_object *name)
{
    if (name->kind == SAVE_PACK)
        return key_of_pack(name->pack);
    if (name->kind == SAVE_PART)
        return key_of_part(name->pack.save, name->pack.rank);
    return name->kind == SAVE_ROOT ? key_of_root(name->pack.save)
                                   : key_of_heartbeat(name->pack.save, name->wall_ms);
}

int objects_delete(struct storage *storage, const struct stored_object *objects, size_t count,
                   const cancel_flag *cancel)
{
    while (count > 0) {
        struct object_key names[DELETE_BATCH];
        const char *keys[DELETE_BATCH];
        size_t batch_size =
            objects[count - 1].name.kind == SAVE_ROOT ? 1 : min_u64(count, DELETE_BATCH);
        for (size_t i = 0; i < batch_size; i++) {
            names[i] = key_of_object(&objects[--count].name);
            keys[i] = names[i].text;
        }
        TRY(storage_remove(storage, keys, batch_size, cancel));
    }
    return CKPT_OK;
}
