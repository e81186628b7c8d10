/* The collective steps before a gather or a scatter: choosing its crew, and planning its route. */
#ifndef ENGINE_GATHER_SETUP_H
#define ENGINE_GATHER_SETUP_H

#include "engine/gather/state.h"
#include "engine/ranks/group.h"

/* Agrees on `status` first. Free the crew even if this fails. */
int gather_choose_writers(struct writer_set *out, struct group *group, uint64_t writer_count,
                          bool sees_store, int status);

/* Agrees on `*status`, and plans a route from every rank's claims. That may fail on this rank
 * alone, so its result is left in `*status` for the next collective step. */
int gather_plan_schedule(struct schedule *out, const struct gather_state *gather_state,
                         struct group *group, const struct writer_set *writer_set,
                         const struct buffer *declarations, enum direction direction, int *status);

#endif
