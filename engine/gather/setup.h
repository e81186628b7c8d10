/* The collective steps before a gather or a scatter: choosing its writers, and planning its
 * schedule. */
#ifndef ENGINE_GATHER_SETUP_H
#define ENGINE_GATHER_SETUP_H

#include "engine/gather/state.h"
#include "engine/ranks/group.h"

/* Agrees on `status` first. Free the writer set even if this fails. */
int gather_choose_writers(struct writer_set *out, struct group *group, uint64_t writer_count,
                          bool sees_store, int status);

/* Agrees on `*status`, and plans a schedule from every rank's declarations. That may fail on this
 * rank alone, so its result is left in `*status` for the next collective step. */
int gather_plan_schedule(struct schedule *out, const struct gather_state *gather_state,
                         struct group *group, const struct writer_set *writer_set,
                         const struct buffer *declarations, enum direction direction, int *status);

#endif
