/* Reading, writing and pruning snapshots of the log's state. */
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

static int read_one(struct state *out, struct storage *storage, struct listed_snapshot snapshot,
                    const cancel_flag *cancel)
{
    struct buffer object = {0};
    struct cursor body;
    int rc = storage_get_all(storage, key_of_snapshot(snapshot.number).text, snapshot.size,
                             OBJECT_MAX_BYTES, &object, cancel);
    if (rc == CKPT_OK)
        rc = envelope_open(&body, &object, OBJECT_SNAPSHOT);
    if (rc == CKPT_OK)
        rc = state_decode(out, &object, body);
    buffer_free(&object);
    if (rc == CKPT_OK && out->number != snapshot.number)
        state_free(out);
    return rc == CKPT_ECORRUPT || rc == CKPT_ENOTFOUND || rc == CKPT_ELIMIT ? CKPT_OK : rc;
}

int snapshot_read(struct state *out, struct storage *storage, const cancel_flag *cancel)
{
    struct snapshot_list snapshots = {0};
    int rc = storage_list(storage, KEY_SNAPSHOTS, "", collect, &snapshots, cancel);
    while (rc == CKPT_OK && out->number == 0 && snapshots.count > 0)
        rc = read_one(out, storage, snapshots.items[--snapshots.count], cancel);
    VEC_FREE(&snapshots);
    return rc;
}

void snapshot_write(struct state *state, struct storage *storage)
{
    struct buffer object = {0};
    struct snapshot_list snapshots = {0};
    envelope_begin(&object, OBJECT_SNAPSHOT);
    if (state_encode(&object, state) == CKPT_OK && envelope_seal(&object) == CKPT_OK &&
        storage_put(storage, key_of_snapshot(state->number).text,
                    &(ckpt_bytes){object.data, object.size}, 1, 0, NULL) == CKPT_OK &&
        storage_list(storage, KEY_SNAPSHOTS, "", collect, &snapshots, NULL) == CKPT_OK) {
        for (size_t i = 0; i + 2 < snapshots.count; i++) {
            struct object_key key = key_of_snapshot(snapshots.items[i].number);
            storage_remove(storage, &(const char *){key.text}, 1, NULL);
        }
    }
    VEC_FREE(&snapshots);
    buffer_free(&object);
}
