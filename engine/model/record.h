/* Log records: every change to a store is one of these.
 *
 * A record states its effects outright, such as the checkpoints that retention removed. Applying it
 * takes no decision, so every release and every reader reaches the same state. */
#ifndef ENGINE_MODEL_RECORD_H
#define ENGINE_MODEL_RECORD_H

#include "engine/model/manifest.h"
#include "engine/model/policy.h"

typedef enum record_kind {
    RECORD_NONE = 0,
    RECORD_BEGIN = 1,  /* opens `save`, and aborts the saves in `ids` */
    RECORD_COMMIT = 2, /* ends `save` with a checkpoint, and removes the checkpoints in `ids` */
    RECORD_ABORT = 3,  /* ends `save` with nothing */
    RECORD_UPDATE = 4, /* changes the metrics and tags of the checkpoint in `ids` */
    RECORD_POLICY = 5,
    RECORD_REMOVE = 6,  /* removes the checkpoints in `ids` */
    RECORD_DAMAGE = 7,  /* bars `damaged` from reuse, and marks the checkpoints in `ids` */
    RECORD_SWEEP = 8,   /* notes how far cleanup has come */
    RECORD_RESET = 9,   /* replaces the whole state, after a repair */
    RECORD_RELEASE = 10 /* the checkpoints in `ids` await the mirror no longer */
} record_kind;

typedef struct record {
    arena memory;
    record_kind kind;
    uint64_t number;
    checksum previous;
    uid nonce; /* lets a writer tell its own record from another's with the same effect */
    int64_t time_ms;
    const char *run; /* NULL or "" for a record of the whole store */
    uid save;
    uid *ids;
    size_t id_count;

    /* BEGIN */
    uint64_t generation; /* a job's, which the run takes if it is higher; 0 for other writers */
    int64_t lease_ms;    /* how long the save may be silent before cleanup gives up on it */
    uid base;

    /* COMMIT. Committing an id that is live gives that checkpoint a new manifest. */
    description said;
    object_ref root;
    const pack_ref *packs;
    size_t pack_count;
    bool replaces;
    bool awaits_mirror; /* retention keeps it until a release record names it */

    /* COMMIT and POLICY */
    bool sets_policy;
    policy rules;

    /* ABORT */
    int status;
    const char *message;

    /* UPDATE */
    metric_set metrics;
    label_list tags, untags;
    bool promotes; /* it was saved only for its metric, and takes a keep-last slot from now on */

    /* DAMAGE */
    location *damaged;
    size_t damaged_count;

    /* SWEEP: what was retired up to this record has been deleted. */
    uint64_t swept;

    /* RESET: an encoded state. */
    const void *state;
    size_t state_size;
} record;

int record_add_id(record *change, uid id);
int record_encode(buffer *out, const record *change);
int record_decode(record *out, const buffer *object);
void record_free(record *change);

#endif
