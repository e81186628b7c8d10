/* Writing a stored checkpoint anew under its own id: into another store, or to repair it in place.
 *
 * Chunks that the destination has are reused. The rest travel in their stored form, through the
 * same packer and transaction as a save. Each is checked against its SHA-256, or is given one.
 *
 * A large checkpoint goes in stages. Each commits the chunks so far as a hidden attachment, so a
 * copy that is interrupted and started again finds them stored. The last stage replaces that with
 * the checkpoint. */
#ifndef ENGINE_SYNC_COPY_H
#define ENGINE_SYNC_COPY_H

#include "engine/pipeline/chunk_cache.h"
#include "engine/pipeline/workspace.h"
#include "engine/store/list.h"
#include "engine/store/read_back.h"
#include "engine/store/transaction.h"

struct copier {
    ckpt_store *from, *to; /* the same store, to repair */
    ckpt_store *donor;     /* where else to look for what is damaged in `from`, or NULL */
    uint64_t stage_bytes;  /* how much to send before committing what has arrived */
    struct workspace workspace;
    struct chunk_cache cache; /* what it last wrote to `to` */
    struct map dry_chunks;    /* what a dry run has counted */
    bool reads_back;          /* it lives long enough for what it reuses to rot */
    struct read_back *read_back;
    struct catalog *indexes[2],
        *spares[2]; /* of `from` and the donor, once damage calls for them */
};

/* The stores must outlive it. */
void copier_init(struct copier *copier, ckpt_store *from, ckpt_store *to, ckpt_store *donor);
void copier_free(struct copier *copier);

/* How a checkpoint enters another store. */
struct copy_options {
    const char *run, *base_run; /* the names that they have there */
    struct uid lineage;         /* for a checkpoint of format 1, which has none */
    struct uid replaced_save;   /* the destination's own copy, if that is removed or lost */
    bool restores;              /* it is known to be removed */
    const struct summary *as;   /* in place of its own, or NULL */
    bool prunes;
    struct mirrored_run seen; /* the run there, when a late copy was given its place */
};

/* `item` is from a list of `from`, and `options` is NULL to repair. `*copied` stays false if the
 * destination had it already. */
int copy_checkpoint(bool *copied, struct copier *copier, const struct list_item *item,
                    const struct copy_options *options, struct meter *meter);

/* Names and describes the save that such a copy is. */
int copy_describe(struct save_request *request, const struct list_item *item,
                  const struct copy_options *options);

/* One rank's turn in a copy that several write. The `peers` ranks that see a disk take the parts
 * that it has in turn, so a rank of the job that saved them takes its own. */
struct copy_turn {
    uint32_t rank; /* names its packs */
    uint32_t place, peers;
    /* Only rank 0 keeps the destination's catalog, which takes a request for every part. The others
     * look for their chunks in their own parts of this checkpoint there, unless it is NULL. */
    const struct list_item *previous;
};

/* Writes those parts and their packs into an open transaction. A rank other than 0 that fails
 * leaves a note. */
int copy_parts(struct transaction *transaction, struct copier *copier, const struct list_item *item,
               const struct copy_turn *turn);

/* CKPT_EINVAL if the two are the same store. */
int copy_check_distinct(const ckpt_store *from, const ckpt_store *to);

#endif
