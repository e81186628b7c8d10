/* The packer: gathers encoded chunks into packs, and puts full packs in storage on threads of its
 * own.
 *
 * Encoders never wait for storage unless every pack buffer is taken. Saves, syncs and repairs all
 * write through it. */
#ifndef ENGINE_PIPELINE_PACKER_H
#define ENGINE_PIPELINE_PACKER_H

#include "engine/pipeline/meter.h"
#include "engine/pipeline/workspace.h"

struct packer;

/* Packs are named after `first`, with rising numbers. */
int packer_new(struct packer **out, struct storage *io, struct workspace *space,
               struct pack_id first, uint64_t min_free_bytes, struct meter *progress);

/* Space is reclaimed a pack at a time, so chunks that are likely to live equally long go together.
 */
enum pack_class {
    PACK_CLASS_CHANGING,
    PACK_CLASS_STEADY,     /* frozen, or unchanged since an earlier save */
    PACK_CLASS_SINGLE_USE, /* never reused */
    PACK_CLASS_COUNT
};

/* Thread-safe. Sets the row's codec and location, of which the pack's size follows by
 * packer_finish. The row's address, checksum and raw size are set already, and it must stay where
 * it is. */
int packer_add(struct packer *self, struct chunk *row, const struct encoded *form,
               enum pack_class which);

/* The same, for the stored bytes of a chunk that `source` describes. */
int packer_add_stored(struct packer *self, struct chunk *row, const struct chunk *source,
                      const uint8_t *stored, enum pack_class which);

/* If `status` is CKPT_OK, makes every chunk durable; else stops soon. Either way it frees the
 * packer, and returns the first failure. */
int packer_finish(struct packer *self, int status);

/* CKPT_ENOSPACE if writing `size` bytes would leave less than the floor. */
int check_free_space(struct storage *io, uint64_t min_free_bytes, uint64_t size,
                     const cancel_flag *cancel);

#endif
