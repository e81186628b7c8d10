/* When a stored chunk may be reused: the one rule of saves, syncs and mirrors.
 *
 * Whatever the rule refuses is written afresh, so that a checkpoint needs no older object but packs
 * that are there, are mostly in use, and have been read not long ago. Every function but the first
 * two is thread-safe. */
#ifndef ENGINE_PIPELINE_REUSE_H
#define ENGINE_PIPELINE_REUSE_H

#include "base/map.h"
#include "engine/log/log.h"
#include "engine/pipeline/chunk_cache.h"
#include "engine/pipeline/meter.h"

enum {

    READ_BACK_TURNS = 31 /* with the save that first reuses a chunk, that makes 32 */
};

/* What a writer must know of the log at its begin record. Rank 0 sends it to the others. */
struct reuse_set {
    uint64_t began_at;
    bool may_reuse; /* false while the log is damaged */
    struct uid
        live[MAX_CACHE_SOURCES]; /* the saves of the cache sources that were live and whole */
    size_t live_count;
    VEC(struct location) damaged;
};

int reuse_set_build(struct reuse_set *reuse_set, struct state *state, uint64_t began_at,
                    struct chunk_cache *cache);
bool reuse_set_shows_live(const struct reuse_set *reuse_set, struct uid save);

/* What one save has learnt of the packs that it might reuse. */
struct reuse {
    struct store_log *log;
    struct meter *meter;
    const struct reuse_set *reuse_set;
    struct map barred;

    pthread_mutex_t lock;
    struct map pack_statuses; /* by pack */
    VEC(struct location) found_damaged;
};

void reuse_init(struct reuse *reuse, struct store_log *log, struct meter *meter);
int reuse_admit(struct reuse *reuse, const struct reuse_set *reuse_set);
void reuse_free(struct reuse *reuse);

/* False for small chunks and for a checkpoint's description. Those seldom change, so reusing them
 * would make every checkpoint depend on the run's first. */
bool reuse_suits(const ckpt_entry *entry, const struct chunk *chunk);

/* Whether a chunk lies where the log has recorded damage. */
bool reuse_is_forbidden(const struct reuse *reuse, const struct chunk *chunk);

/* Whether its pack has been checked, and nothing has been found against either. It does no I/O. */
bool reuse_allows(struct reuse *reuse, const struct chunk *chunk);

/* Checks a pack's age, presence and size, unless this save has done so. */
int reuse_check_pack(struct reuse *reuse, struct pack_ref pack);
int reuse_check_packs(struct reuse *reuse, struct chunk_list *chunks);

struct location_list {
    VEC_MEMBERS(struct location);
};

/* Lists the chunks whose turn it is to be read back. Neighbours share a turn, and so a read. What
 * was written last is left out, since most of that is about to change. */
int reuse_list_due(struct cached_chunk_list *due, struct chunk_cache *cache);

/* Reads them back, and adds those that are bad. */
int reuse_read_back(struct location_list *damaged, struct storage *storage,
                    const struct cached_chunk_list *due, struct meter *meter);

/* One bad chunk makes its whole pack suspect, which is then not allowed. */
int reuse_distrust(struct reuse *reuse, const struct location_list *damaged);

int reuse_note_damage(struct reuse *reuse, struct location location);

/* Given all the stored chunks that a save would reuse, disallows the packs of which they are under
 * two thirds, unless a checkpoint that outlasts the run's rotation needs that much. So the dead
 * bytes in a pack stay under half of the live ones, and no pack is ever rewritten. Packs
 * of deltas are exempt, since each goes within a bounded number of saves. */
int reuse_drop_sparse_packs(struct reuse *reuse, struct chunk_list *chunks, const char *run);

/* For the end of a save: CKPT_ECORRUPT if a pack of these chunks has gone since it was checked. */
int reuse_confirm(struct reuse *reuse, struct chunk_list *chunks);

#endif
