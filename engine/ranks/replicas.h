/* Finding out which ranks hold each piece of a save, so that they can share the writing of it. */
#ifndef ENGINE_RANKS_REPLICAS_H
#define ENGINE_RANKS_REPLICAS_H

#include "engine/pipeline/plan.h"
#include "engine/ranks/group.h"

/* Tensors keep their shapes from one save to the next, and blobs and files seldom do. So what the
 * ranks have worked out about the first outlasts a change in the others. */
enum piece_class {
    PIECE_CLASS_TENSORS,
    PIECE_CLASS_OTHERS,
    PIECE_CLASSES
};

static inline enum piece_class class_of(const struct source *piece)
{
    return piece->entry.kind == CKPT_TENSOR ? PIECE_CLASS_TENSORS : PIECE_CLASS_OTHERS;
}

/* Stands for the list of a class's sources, once they are named. It is never zero. */
struct checksum class_digest(const struct plan *plan, enum piece_class piece_class);

/* What was found for one class, which holds until some rank's digest changes. */
struct class_shares {
    struct checksum digest;
    VEC(struct share) shares; /* in the order of the plan */
};

/* Zero is empty. */
struct replica_map {
    struct class_shares of[PIECE_CLASSES];
};

/* Collective. Agrees on `status` and the step, then tells each source who else holds it. */
int replica_map_update(struct replica_map *map, struct group *group, struct plan *plan,
                       int64_t step, int status);
void replica_map_free(struct replica_map *map);

#endif
