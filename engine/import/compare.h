/* Comparing a stored checkpoint, byte for byte, with the pieces that an import would save. */
#ifndef ENGINE_IMPORT_COMPARE_H
#define ENGINE_IMPORT_COMPARE_H

#include "base/map.h"
#include "engine/store/op.h"

/* Zero it, then set `stored`. Any difference gives CKPT_EEXISTS, and a message that names it. */
struct comparison {
    ckpt_checkpoint *stored;
    VEC(ckpt_piece) loads;
    struct map matched; /* the set of stored entries that have a piece */
    struct arena arena;
};

/* Takes whole pieces, as ckpt_save_add does. Their data is read by comparison_finish. */
int comparison_add(struct comparison *comparison, const ckpt_piece *pieces, size_t count);
int comparison_finish(struct comparison *comparison, ckpt_op *op);
void comparison_free(struct comparison *comparison);

#endif
