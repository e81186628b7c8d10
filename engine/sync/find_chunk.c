/* Asking a store's catalog where else a chunk lies, and reading those copies until one is good. */
#include "engine/sync/find_chunk.h"

#include "engine/pipeline/dedup.h"
#include "engine/pipeline/reader.h"
#include "engine/store/catalog_sync.h"

enum {
    MOST_COPIES = 8, /* of a chunk, that are tried in place of a damaged one */
    LOOKUP_PATIENCE_MS = 10 * 1000
};

/* A catalog in memory has one connection, which the background thread or another lookup may be
 * using. */
static int await_lookup(size_t *count, struct catalog_hit *hits, const struct chunk *chunk,
                        struct catalog *catalog)
{
    int64_t due = clock_steady_ms() + LOOKUP_PATIENCE_MS, delay_ms = 1;
    struct catalog_chunk wanted = chunk_for_catalog(chunk);
    for (;;) {
        int rc = catalog_find_chunk(count, catalog, &wanted, hits, MOST_COPIES);
        if (rc != CKPT_ECONFLICT || clock_steady_ms() >= due)
            return rc;
        TRY(backoff_sleep(&delay_ms, 64, NULL));
    }
}

/* A lookup that meets damage has marked the catalog, which is then rebuilt for a second try. */
static int look_up(size_t *count, struct catalog_hit *hits, const struct chunk *chunk,
                   ckpt_store *store, struct catalog *catalog)
{
    int rc = await_lookup(count, hits, chunk, catalog);
    if (rc != CKPT_ECORRUPT)
        return rc;
    struct catalog *spare;
    rc = catalog_sync_complete(&catalog, &spare, store, CATALOG_SYNC_CHUNKS);
    if (rc == CKPT_OK)
        rc = await_lookup(count, hits, chunk, catalog);
    catalog_free(spare);
    return rc;
}

int find_chunk(struct chunk *chunk, ckpt_store *store, struct catalog *catalog,
               struct scratch *scratch, struct meter *meter)
{
    struct catalog_hit hits[MOST_COPIES];
    size_t count;
    int looked = look_up(&count, hits, chunk, store, catalog);
    /* Callers would take the catalog's "damaged" or "not found" for news of the checkpoint. */
    if (looked != CKPT_OK)
        return fail_within(looked == CKPT_ENOMEM ? looked : CKPT_EIO,
                           "cannot look for another copy of a chunk");
    for (size_t i = 0; i < count; i++) {
        struct chunk candidate = *chunk;
        if (!chunk_place_at(&candidate, &hits[i].chunk) ||
            !(chunk_has_sha256(chunk) || uid_equal(candidate.id, chunk->id)))
            continue;
        int rc = reader_fetch_one(store->storage, &candidate, true, scratch, meter);
        if (rc == CKPT_OK)
            *chunk = candidate;
        if (rc != CKPT_ECORRUPT)
            return rc;
    }
    return fail(CKPT_ECORRUPT, "no good copy of the chunk was found");
}
