/* The tiered form of a chunk, which is codec 3 of docs/format.md. */
#ifndef ENGINE_CHUNK_TIERED_H
#define ENGINE_CHUNK_TIERED_H

#include "engine/chunk/planes.h"
#include "engine/chunk/tier.h"

#include <chunkpoint/backend.h>

enum {
    TIERS_MOST = 4,
    TIERED_BLOCK = 16384, /* elements */
    /* Rooms a power of two apart would compete for the same cache sets. */
    TIERED_ROOM_BYTES = TIERED_BLOCK + 320,
    TIERED_SCRATCH_BYTES = (PLANES_MAX + 2) * TIERED_ROOM_BYTES,
    /* What an encoding may write past the raw size, before it finds that it has not paid. */
    TIERED_SLACK_BYTES = 3 * TIERED_BLOCK
};

/* Zero is a plain plane, which is stored as it is. */
struct plane_form {
    bool is_constant;
    uint8_t value; /* if it is */
    unsigned depth;
    struct tier tiers[TIERS_MOST];
};

struct tiered_form {
    struct planes_layout layout;
    struct plane_form planes[PLANES_MAX];
};

/* Returns the stored size. It is 0 if that would be no less than the raw size, or if a plane is not
 * constant after all. `*is_finite` is set if the layout is rotated and no exponent is all ones. */
size_t tiered_encode(uint8_t *stored, bool *is_finite, const struct tiered_form *form,
                     ckpt_bytes raw, uint8_t *scratch);

/* `stored` is untrusted. Returns whether it is well formed. */
bool tiered_decode(uint8_t *raw, size_t raw_size, ckpt_bytes stored, uint8_t *scratch);

#endif
