#include "engine/log/snapshot.h"

struct listed_snapshot {
    uint64_t number, size;
};

struct snapshot_list {
    VEC_MEMBERS(struct listed_snapshot);
};

static int collect(void *arg, const char *key, uint64_t size)
{
    uint64_t number = key_snapshot_number(key);
    return number ? VEC_PUSH((struct snapshot_list *)arg, (struct listed_snapshot){number, size})
                  : CKPT_OK;
}

static int read_one(struct state *out, struct storage *io, struct listed_snapshot which,
                    const cancel_flag *cancel)
{
    struct buffer object = {0};
    struct cursor body;
    int rc = storage_get_all(io, key_of_snapshot(which.number).text, which.size, OBJECT_MAX_BYTES,
                             &object, cancel);
    if (rc == CKPT_OK)
        rc = envelope_open(&body, &object, OBJECT_SNAPSHOT);
    if (rc == CKPT_OK)
        rc = state_decode(out, &object, body);
    buffer_free(&object);
    if (rc == CKPT_OK && out->number != which.number)
        state_free(out);
    return rc == CKPT_ECORRUPT || rc == CKPT_ENOTFOUND || rc == CKPT_ELIMIT ? CKPT_OK : rc;
}

int snapshot_read(struct state *out, struct storage *io, const cancel_flag *cancel)
{
    struct snapshot_list found = {0};
    int rc = storage_list(io, KEY_SNAPSHOTS, "", collect, &found, cancel);
    while (rc == CKPT_OK && out->number == 0 && found.count > 0)
        rc = read_one(out, io, found.items[--found.count], cancel);
    VEC_FREE(&found);
    return rc;
}

void snapshot_write(struct state *now, struct storage *io)
{
    struct buffer object = {0};
    struct snapshot_list found = {0};
    envelope_begin(&object, OBJECT_SNAPSHOT);
    if (state_encode(&object, now) == CKPT_OK && envelope_seal(&object) == CKPT_OK &&
        storage_put(io, key_of_snapshot(now->number).text, &(ckpt_bytes){object.data, object.size},
                    1, 0, NULL) == CKPT_OK &&
        storage_list(io, KEY_SNAPSHOTS, "", collect, &found, NULL) == CKPT_OK) {
        for (size_t i = 0; i + 2 < found.count; i++) {
            struct object_key key = key_of_snapshot(found.items[i].number);
            storage_remove(io, &(const char *){key.text}, 1, NULL);
        }
    }
    VEC_FREE(&found);
    buffer_free(&object);
}
