/* Log records: every change to a store is one of these.
 *
 * A record states its effects outright, such as the checkpoints that retention removed. Applying it
 * takes no decision, so every release and every reader reaches the same state. */
#ifndef ENGINE_STATE_RECORD_H
#define ENGINE_STATE_RECORD_H

#include "engine/manifest/manifest.h"
#include "engine/state/policy.h"

enum record_kind {
    RECORD_NONE = 0,
    RECORD_BEGIN = 1,  /* opens `save`; in format 1 it also aborts the saves in `ids` */
    RECORD_COMMIT = 2, /* ends `save` with a checkpoint, and removes the checkpoints in `ids` */
    RECORD_ABORT = 3,  /* ends `save`, open or held, with nothing */
    RECORD_UPDATE = 4, /* changes the metrics and tags of the checkpoint in `ids` */
    RECORD_POLICY = 5,
    RECORD_REMOVE = 6,   /* removes the checkpoints in `ids` */
    RECORD_DAMAGE = 7,   /* bars `damaged` from reuse, and marks the checkpoints in `ids` */
    RECORD_SWEEP = 8,    /* notes how far cleanup has come */
    RECORD_RESET = 9,    /* replaces the whole state, after a repair */
    RECORD_RELEASE = 10, /* the checkpoints in `ids` await the mirror no longer */
    RECORD_HOLD = 11,    /* keeps `save`, which has a root and no outcome from its writer */
    RECORD_CLEAR = 12,   /* undoes a damage record, for `damaged` and the checkpoints in `ids` */
    RECORD_MIRROR = 13, /* names the run's mirror, and marks the checkpoints in `ids` as diverged */
    RECORD_ERASE = 14,  /* removes the whole run; `ids` has its checkpoints that have a base */
    RECORD_SKIPPED = 15 /* never stored: a newer kind, which says that it may be skipped */
};

/* A copy into a mirror that the ranks of a job write together. Zero is none. */
struct joint_order {
    struct uid checkpoint;
    struct uid job; /* only its ranks take part */
};

struct record {
    struct arena arena;
    enum record_kind kind;
    uint64_t number;
    struct checksum previous;
    struct uid nonce; /* lets a writer tell its own record from another's with the same effect */
    int64_t time_ms;
    const char *run; /* NULL or "" for a record of the whole store */
    struct uid save;
    struct uid *ids;
    size_t id_count;

    /* BEGIN */
    uint64_t generation; /* a job's, which the run takes if it is higher; 0 for other writers */
    int64_t timeout_ms;  /* how long the save may be silent before cleanup gives up on it */
    struct uid base;
    struct uid claim; /* that the generation is granted to, or none */
    struct joint_order order;

    /* COMMIT and HOLD */
    struct description description;
    struct object_ref root;
    const struct pack_ref *packs;
    size_t pack_count;
    /* COMMIT */
    bool replaces; /* a checkpoint of that id gets this manifest, and is live again */
    bool merges;   /* and it takes these metrics and tags too */
    const struct uid *superseded; /* held saves, and for ERASE open ones, which are aborted */
    size_t superseded_count;
    bool awaits_mirror; /* retention keeps it until a release record names it */
    bool first_version; /* it is of a save of the first release, and uses nothing newer */

    /* COMMIT and POLICY */
    bool sets_policy;
    struct policy policy;
    bool notes_job_policy; /* what a job asked for, which a person may have changed since */
    struct policy job_policy;

    /* POLICY */
    enum policy_source policy_source;

    /* ERASE: the histories that end. */
    const struct uid *lineages;
    size_t lineage_count;

    /* REMOVE and ERASE */
    bool discards; /* their copies on the disks that this store mirrors are to go too */

    /* MIRROR: an address, or NULL or "" to leave the one that the run has. */
    const char *mirror;

    /* ABORT */
    int status;
    const char *message;

    /* UPDATE */
    struct metric_set metrics;
    struct label_list tags, untags;
    bool promotes; /* it was saved only for its metric, and takes a keep-last slot from now on */

    /* DAMAGE and CLEAR */
    struct location *damaged;
    size_t damaged_count;

    /* SWEEP: what was retired up to this record has been deleted. */
    uint64_t swept;

    /* RESET: an encoded state. */
    const void *state;
    size_t state_size;
    unsigned state_version;
};

int record_add_id(struct record *record, struct uid id);
/* Whether a record can be added to a store of format 1 and leave it so. Those that readers write
 * can: a note of damage, and the recovery of a save of that format. */
static inline bool record_fits_first_format(const struct record *record)
{
    return record->kind == RECORD_DAMAGE || record->first_version;
}

int record_encode(struct buffer *out, const struct record *record);
int record_decode(struct record *out, const struct buffer *object);
void record_free(struct record *record);

#endif
