/* Finding chunks that need not be written: in the job's memo, earlier in this save, or in the
 * store.
 *
 * A stored chunk is reused only if its pack was live at the save's begin record, which pins it. The
 * catalog only suggests candidates; the log, the rule in reuse.h and the stored bytes decide. */
#ifndef ENGINE_PIPELINE_DEDUP_H
#define ENGINE_PIPELINE_DEDUP_H

#include "catalog/catalog.h"
#include "engine/log/log.h"
#include "engine/pipeline/meter.h"
#include "engine/pipeline/reuse.h"
#include "engine/pipeline/workspace.h"

typedef struct dedup {
    reuse rule;
    memo *seen;        /* or NULL */
    catalog *index;    /* or NULL; may be set until dedup_find is first called */
    atomic_bool ready; /* the rule has its ticket, and has checked the memo's packs */

    pthread_mutex_t lock;
    map first_rows; /* by address */
    map packs;      /* whether each was live */
} dedup;

void dedup_init(dedup *finder, store_log *log, memo *seen, meter *progress);
int dedup_admit(dedup *finder, const ticket *pass);
void dedup_free(dedup *finder);

/* Whether dedup_recall could find anything yet. */
bool dedup_can_recall(dedup *finder);

/* Given its checksum and size, completes a row from the memo. */
bool dedup_recall(dedup *finder, chunk *row);

/* Given its address too, sets `*twin` to an earlier row of this save with that address, or NULL. */
int dedup_find_twin(const chunk **twin, dedup *finder, const chunk *row);

/* The same, or failing that it completes the row from the store and sets `*twin` to the row itself;
 * NULL means that it must be written. `raw` may be NULL, and then a candidate is checked by its
 * SHA-256. */
int dedup_find(const chunk **twin, dedup *finder, const ckpt_entry *entry, chunk *row,
               const void *raw, scratch *own);

/* The catalog's form of a row, and back: `row` keeps its address, checksum and raw size. */
catalog_chunk chunk_for_catalog(const chunk *row);
bool chunk_place_at(chunk *row, const catalog_chunk *place);

#endif
