/* Taking a lease for a reader, and listing leases for cleanup. */
#include "engine/store/lease.h"

#include "engine/store/marker.h"

#include <stdio.h>

enum {
    LONGEST_LEASE_MS = 10 * 60 * 1000,
    FIRST_BEAT_WAIT_MS = 2000 /* after which the load goes ahead, and the lease follows */
};

/* The first release would pay a lease no heed, and reading must not raise the format. */
static bool takes_leases(ckpt_store *store)
{
    if (store->options.flags & CKPT_STORE_READ_ONLY)
        return false;
    if (store->format < FORMAT_VERSION)
        marker_read(store, NULL);
    return store->format == FORMAT_VERSION;
}

struct removal_query {
    const struct list_item *item;
    bool gone;
};

static int look_for_checkpoint(void *arg, struct state *state)
{
    struct removal_query *query = arg;
    const struct checkpoint_state *checkpoint;
    TRY(list_item_find(&checkpoint, state, query->item));
    query->gone = !checkpoint;
    return CKPT_OK;
}

int lease_take(struct heartbeat *lease, ckpt_store *store, const struct list_item *item)
{
    struct uid reader;
    int64_t lease_ms = (int64_t)min_u64((uint64_t)store->options.timeout_ms, LONGEST_LEASE_MS);
    struct removal_query query = {.item = item};
    if (takes_leases(store) && random_fill(&reader, sizeof reader) == CKPT_OK &&
        heartbeat_start(lease, store->storage, item->save, reader, lease_ms) == CKPT_OK &&
        heartbeat_await_first(lease, FIRST_BEAT_WAIT_MS))
        log_look(&store->log, look_for_checkpoint, &query, NULL);
    return query.gone ? list_item_fail_gone(item) : CKPT_OK;
}

struct leases {
    struct map *saves;
    VEC(struct object_key) expired;
};

static int note_lease(void *arg, const char *key, uint64_t size)
{
    (void)size;
    struct leases *leases = arg;
    struct uid save;
    int64_t until_ms;
    if (!key_parse_lease(&save, &until_ms, key))
        return CKPT_OK;
    if (until_ms > clock_wall_ms())
        return map_mark(leases->saves, &save, sizeof save);
    struct object_key copy;
    snprintf(copy.text, sizeof copy.text, "%s", key);
    return VEC_PUSH(&leases->expired, copy);
}

int lease_list(struct map *saves, struct storage *storage, const cancel_flag *cancel)
{
    struct leases leases = {.saves = saves};
    int rc = storage_list(storage, KEY_LEASES, "", note_lease, &leases, cancel);
    /* One that cannot be deleted protects nothing either. */
    for (size_t i = 0; rc == CKPT_OK && i < leases.expired.count; i++)
        storage_remove(storage, &(const char *){leases.expired.items[i].text}, 1, cancel);
    VEC_FREE(&leases.expired);
    return rc;
}
