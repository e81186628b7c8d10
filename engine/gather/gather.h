/* A gather: a save in which the ranks send their pieces to a few of them, the writers. Each
 * writer's plan then holds ranges of whole tensors in place of its own pieces, and from there on it
 * is a save like any other. */
#ifndef ENGINE_GATHER_GATHER_H
#define ENGINE_GATHER_GATHER_H

#include "engine/gather/state.h"
#include "engine/pipeline/stage.h"
#include "engine/ranks/replicas.h"

/* Zero is empty. */
struct gather {
    struct gather_state *state;
    struct group *group;
    struct source *offered; /* the caller's pieces, taken from the plan */
    size_t offered_count;
    struct view_list pieces[PIECE_CLASSES];
    struct schedule rest; /* the run keeps that of the tensors */
};

/* Collective. Agrees on `status` and the step, checks the pieces against each other, and takes them
 * out of the plan. */
int gather_plan(struct gather *gather, struct gather_state *gather_state, struct group *group,
                struct plan *plan, int64_t step, int status);

/* Gives the plan what this rank is to write. */
int gather_assign(const struct gather *gather, struct plan *plan);

/* Collective. Moves the data into the writers' stages, and agrees on the result. `stage` is NULL on
 * a rank without one, and `status` is each rank's so far. */
int gather_move(const struct gather *gather, struct stage *stage, int status);
void gather_free(struct gather *gather);

#endif
