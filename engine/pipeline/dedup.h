/* Deduplication: finding chunks that need not be written, because they are in the job's chunk
 * cache or in the store.
 *
 * A stored chunk is reused only if its pack was live at the save's begin record, which pins it. The
 * catalog only suggests candidates; the log, the rule in reuse.h and the stored bytes decide. */
#ifndef ENGINE_PIPELINE_DEDUP_H
#define ENGINE_PIPELINE_DEDUP_H

#include "catalog/catalog.h"
#include "engine/log/log.h"
#include "engine/pipeline/chain_limits.h"
#include "engine/pipeline/meter.h"
#include "engine/pipeline/reuse.h"
#include "engine/pipeline/workspace.h"

struct dedup {
    struct reuse reuse;
    struct chunk_cache *cache; /* or NULL */
    struct catalog *catalog;   /* or NULL; may be set until dedup_find is first called */
    atomic_bool ready;         /* `reuse` has its reuse set, and has checked the cache's packs */

    bool cache_is_unread; /* this process has neither written nor read what the cache lists */

    struct chain_limits chain_limits;
    struct arena chains; /* that the cache has given, under its lock */

    pthread_mutex_t lock;
    struct map first_rows; /* for dedup_find_twin */
    struct map packs;      /* whether each was live */
};

void dedup_init(struct dedup *dedup, struct store_log *log, struct chunk_cache *cache,
                struct meter *meter);
int dedup_admit(struct dedup *dedup, const struct reuse_set *reuse_set);
void dedup_free(struct dedup *dedup);

/* Whether dedup_recall could find anything yet. */
bool dedup_can_recall(struct dedup *dedup);

/* Given its checksum and size, completes a chunk from the one that the cache has under `key`. If
 * that may not be reused, it takes only its id. */
bool dedup_recall(struct dedup *dedup, struct chunk *chunk, struct checksum key);

/* What the cache last had at a chunk's position, as a chain that may gain a link; or NULL. */
struct chain *dedup_find_base(struct dedup *dedup, const struct chunk *chunk,
                              struct checksum position);

/* For deltas, and chunks that are stored already and are to move. Sets `*twin` to an earlier one
 * that is known to be the same, or NULL. */
int dedup_find_twin(const struct chunk **twin, struct dedup *dedup, const struct chunk *chunk);

/* Looks for the same bytes anywhere in the store, and points the chunk to them if they are found.
 * Without `raw`, only a SHA-256 or an id can confirm a candidate, and the chunk gains the first. */
int dedup_find(enum chunk_likeness *found, struct dedup *dedup, const ckpt_entry *entry,
               struct chunk *chunk, const void *raw, struct scratch *scratch);

/* The catalog's form of a chunk, and back: `chunk` keeps its hashes and raw size. */
struct catalog_chunk chunk_for_catalog(const struct chunk *chunk);
bool chunk_place_at(struct chunk *chunk, const struct catalog_chunk *place);

#endif
