/* Deciding how each tensor of an export is made from those of several checkpoints. The export is
 * the mean of what each would give by itself, with its adapter merged if that is asked for. */
#ifndef ENGINE_EXPORT_AVERAGE_H
#define ENGINE_EXPORT_AVERAGE_H

#include "engine/export/select.h"

/* Gives a blend to each of `tensors` that is not simply copied, or fails if the checkpoints do not
 * fit together. The blends live in `arena`. */
int average_plan(struct export_tensors *tensors, const struct export_request *request,
                 struct arena *arena);

#endif
