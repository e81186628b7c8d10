/* Saving a chunk as a delta from what the last save had at its position.
 *
 * The capture finds that version in the ring, where it makes the delta in place of a copy. Where it
 * cannot, an encoder reads the version back from the store. */
#ifndef ENGINE_PIPELINE_DELTAS_H
#define ENGINE_PIPELINE_DELTAS_H

#include "engine/pipeline/dedup.h"
#include "engine/pipeline/packer.h"
#include "engine/pipeline/plan.h"

bool deltas_suit(const struct planned_chunk *planned);

/* What the threads of one capture share. */
struct delta_capture {
    struct workspace *workspace;
    bool holds_training; /* so that it may take no longer than a copy */
    atomic_size_t used;  /* of the workspace's `deltas` */
};

/* Brings `room`, in the ring, up to date if few of its elements differ from `raw`, and notes how in
 * the chunk. Returns whether it did. `spare` is the calling thread's own. */
bool deltas_capture(struct delta_capture *capture, struct planned_chunk *planned, uint8_t *room,
                    const uint8_t *raw, struct pages *spare);

/* Makes the chunk a chain, or the same as its last version, and says so in `is_chained`. It does
 * nothing where that does not pay. */
int deltas_encode(struct dedup *dedup, struct packer *packer, struct planned_chunk *planned,
                  const uint8_t *raw, struct scratch *scratch);

#endif
