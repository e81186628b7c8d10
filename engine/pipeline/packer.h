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
int packer_new(struct packer **out, struct storage *storage, struct workspace *workspace,
               struct pack_id first, uint64_t min_free_bytes, struct meter *meter);

/* Space is reclaimed a pack at a time, so chunks that are likely to live equally long go together.
 */
enum pack_class {
    PACK_CLASS_CHANGING,
    PACK_CLASS_STEADY,     /* frozen, or unchanged since an earlier save */
    PACK_CLASS_SINGLE_USE, /* never reused */
    PACK_CLASS_DELTA,
    PACK_CLASS_COUNT
};

/* Thread-safe. Sets the chunk's codec and location, of which the pack's size follows by
 * packer_finish. The chunk's hashes and raw size are set already, and it must stay where it
 * is. It gets an id if it has none. */
int packer_add(struct packer *packer, struct chunk *chunk, const struct encoded *encoded,
               enum pack_class pack_class);

/* Encodes a chunk and adds it. */
int packer_encode(bool *is_finite, struct packer *packer, struct chunk *chunk, struct coder *coder,
                  ckpt_dtype dtype, const uint8_t *raw, enum pack_class pack_class);

/* Adds the stored bytes of a chunk that `source` describes. */
int packer_add_stored(struct packer *packer, struct chunk *chunk, const struct chunk *source,
                      const uint8_t *stored, enum pack_class pack_class);

/* Copies the stored bytes of a chunk, unless it is of another packer or its pack has been written.
 */
bool packer_recall(struct packer *packer, const struct chunk *chunk, uint8_t *stored);

/* If `status` is CKPT_OK, makes every chunk durable; else stops soon. Either way it frees the
 * packer, and returns the first failure. */
int packer_finish(struct packer *packer, int status);

/* CKPT_ENOSPACE if writing `size` bytes would leave less than the floor. */
int check_free_space(struct storage *storage, uint64_t min_free_bytes, uint64_t size,
                     const cancel_flag *cancel);

#endif
