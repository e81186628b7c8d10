/* Checking stored checkpoints down to the SHA-256 of every chunk. */
#ifndef ENGINE_REPAIR_VERIFY_H
#define ENGINE_REPAIR_VERIFY_H

#include "base/map.h"
#include "engine/store/list.h"

/* Remembers what it has checked, so that a chunk that checkpoints share is read once. Start it
 * zeroed but for the first three fields. */
typedef struct verifier {
    ckpt_store *store;
    meter *progress;
    ckpt_table *report; /* takes the rows of ckpt_store_verify, or is NULL */
    map chunks, packs;  /* from a location or a pack_id to its problem, "" if it has none */
    failure first;      /* the first finding */
    failure unrecorded; /* why the log lacks one of the findings */
} verifier;

/* Sets `*damaged`, having recorded the damage or cleared it. A checkpoint that has gone meanwhile
 * is not damaged. */
int verify_checkpoint(bool *damaged, verifier *checker, const listed *one);

/* Reads the whole log since the last repair, and counts the records that are missing or bad. */
int verify_log(size_t *bad, verifier *checker);
void verifier_free(verifier *checker);

#endif
