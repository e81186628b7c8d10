/* Checking stored checkpoints down to the SHA-256 of every chunk. */
#ifndef ENGINE_REPAIR_VERIFY_H
#define ENGINE_REPAIR_VERIFY_H

#include "base/map.h"
#include "engine/store/list.h"

/* Remembers what it has checked, so that a chunk that checkpoints share is read once. Start it
 * zeroed but for the first three fields. */
struct verifier {
    ckpt_store *store;
    struct meter *meter;
    ckpt_table *report;        /* takes the rows of ckpt_store_verify, or is NULL */
    struct map chunks, packs;  /* from a location or a pack_id to its problem, "" if it has none */
    struct failure first;      /* the first finding */
    struct failure unrecorded; /* why the log lacks one of the findings */
};

/* Sets `*damaged`, having recorded the damage or cleared it. A checkpoint that has gone meanwhile
 * is not damaged. */
int verify_checkpoint(bool *damaged, struct verifier *verifier, const struct list_item *item);

/* Reads the whole log since the last repair, and counts the records that are missing or bad. */
int verify_log(size_t *bad, struct verifier *verifier);
void verifier_free(struct verifier *verifier);

#endif
