/* Finding chunks that need not be written: in the job's memo, earlier in this save, or in the
 * store.
 *
 * A stored chunk is reused only if its pack was live at the save's begin record, which pins it. The
 * catalog only suggests candidates; the log and the stored bytes decide. */
#ifndef ENGINE_PIPELINE_DEDUP_H
#define ENGINE_PIPELINE_DEDUP_H

#include "catalog/catalog.h"
#include "engine/log/log.h"
#include "engine/pipeline/memo.h"
#include "engine/pipeline/meter.h"
#include "engine/pipeline/workspace.h"

/* What a writer must know of the log at its begin record. Rank 0 sends it to the others. */
typedef struct ticket {
    uint64_t began_at;
    bool may_reuse;          /* false while the log is damaged */
    uid live[MAX_WITNESSES]; /* the saves of those witnesses that were live and whole */
    size_t live_count;
    VEC(location) damaged;
} ticket;

int ticket_issue(ticket *pass, state *now, uint64_t began_at, memo *seen);

typedef struct dedup {
    store_log *log;
    meter *progress;
    memo *seen;        /* or NULL */
    catalog *index;    /* or NULL; may be set until dedup_find is first called */
    atomic_bool ready; /* the next two are set, and no longer change */
    const ticket *pass;
    map barred;

    pthread_mutex_t lock;
    map first_rows; /* by address */
    map packs;      /* whether each was live */
    VEC(location) found_damaged;
} dedup;

void dedup_init(dedup *finder, store_log *log, memo *seen, meter *progress);
int dedup_admit(dedup *finder, const ticket *pass);
void dedup_free(dedup *finder);

/* Whether a chunk lies where damage has been recorded. */
bool dedup_is_barred(const dedup *finder, const chunk *row);

/* Whether dedup_recall could find anything yet. */
bool dedup_can_recall(dedup *finder);

/* Given its checksum and size, completes a row from the memo. */
bool dedup_recall(dedup *finder, chunk *row);

/* Given its address too, finds another place for a row. It sets `*twin` to an earlier row of this
 * save, or completes the row and sets `*twin` to the row itself; NULL means that it must be
 * written. `raw` may be NULL, and then a candidate is checked by its SHA-256. */
int dedup_find(const chunk **twin, dedup *finder, chunk *row, const void *raw, scratch *own);

/* The catalog's form of a row, and back: `row` keeps its address, checksum and raw size. */
catalog_chunk chunk_for_catalog(const chunk *row);
bool chunk_place_at(chunk *row, const catalog_chunk *place);

#endif
