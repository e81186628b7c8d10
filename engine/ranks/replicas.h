/* Finding out which ranks hold each piece of a save, so that they can share the writing of it. */
#ifndef ENGINE_RANKS_REPLICAS_H
#define ENGINE_RANKS_REPLICAS_H

#include "engine/pipeline/plan.h"
#include "engine/ranks/group.h"

/* Tensors keep their shapes from one save to the next, and blobs and files seldom do. So what the
 * ranks have worked out about the first outlasts a change in the others. */
typedef enum piece_class {
    OF_TENSORS,
    OF_THE_REST,
    PIECE_CLASSES
} piece_class;

static inline piece_class class_of(const source *piece)
{
    return piece->entry.kind == CKPT_TENSOR ? OF_TENSORS : OF_THE_REST;
}

/* Stands for the list of a class's sources, once they are named. It is never zero. */
checksum class_digest(const plan *work, piece_class kind);

/* What was found for one class, which holds until some rank's digest changes. */
typedef struct class_shares {
    checksum digest;
    VEC(share) shares; /* in the order of the plan */
} class_shares;

/* Zero is empty. */
typedef struct census {
    class_shares of[PIECE_CLASSES];
} census;

/* Collective. Agrees on `status` and the step, then tells each source who else holds it. */
int holders_find(census *known, group *ranks, plan *work, int64_t step, int status);
void holders_free(census *known);

#endif
