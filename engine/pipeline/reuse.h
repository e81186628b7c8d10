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
    SMALLEST_REUSED_BYTES = 64 << 10,
    READ_BACK_TURNS = 31 /* with the save that first reuses a chunk, that makes 32 */
};

/* What a writer must know of the log at its begin record. Rank 0 sends it to the others. */
typedef struct ticket {
    uint64_t began_at;
    bool may_reuse;          /* false while the log is damaged */
    uid live[MAX_WITNESSES]; /* the saves of those witnesses that were live and whole */
    size_t live_count;
    VEC(location) damaged;
} ticket;

int ticket_issue(ticket *pass, state *now, uint64_t began_at, memo *seen);
bool ticket_shows_live(const ticket *pass, uid save);

/* What one save has learnt of the packs that it might reuse. */
typedef struct reuse {
    store_log *log;
    meter *progress;
    const ticket *pass;
    map barred;

    pthread_mutex_t lock;
    map verdicts; /* by pack */
    VEC(location) found_damaged;
} reuse;

void reuse_init(reuse *rule, store_log *log, meter *progress);
int reuse_admit(reuse *rule, const ticket *pass);
void reuse_free(reuse *rule);

/* False for small chunks and for a checkpoint's description. Those seldom change, so reusing them
 * would make every checkpoint depend on the run's first. */
bool reuse_suits(const ckpt_entry *entry, const chunk *row);

/* Whether a chunk lies where the log has recorded damage. */
bool reuse_is_barred(const reuse *rule, const chunk *row);

/* Whether its pack has been checked, and nothing has been found against either. It does no I/O. */
bool reuse_allows(reuse *rule, const chunk *row);

/* Checks a pack's age, presence and size, unless this save has done so. */
int reuse_check_pack(reuse *rule, pack_ref pack);
int reuse_check_packs(reuse *rule, chunk_list *rows);

typedef VEC(location) location_list;

/* Lists the chunks whose turn it is to be read back. Neighbours share a turn, and so a read. What
 * was written last is left out, since most of that is about to change. */
int reuse_list_due(remembered_list *due, memo *seen);

/* Reads them back, and adds those that are bad. */
int reuse_read_back(location_list *bad, storage *io, const remembered_list *due, meter *progress);

/* One bad chunk makes its whole pack suspect, which is then not allowed. */
int reuse_distrust(reuse *rule, const location_list *bad);

int reuse_note_damage(reuse *rule, location place);

/* Given all the stored chunks that a save would reuse, disallows the packs of which they are under
 * two thirds, unless a checkpoint that outlasts the run's rotation needs that much. So the dead
 * bytes in a pack stay under half of the live ones, and no pack is ever rewritten. */
int reuse_drop_sparse_packs(reuse *rule, chunk_list *rows, const char *run);

/* For the end of a save: CKPT_ECORRUPT if a pack of these chunks has gone since it was checked. */
int reuse_confirm(reuse *rule, chunk_list *rows);

#endif
