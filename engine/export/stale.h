/* Which of the files at a destination a loader would mix with those that an export writes. */
#ifndef ENGINE_EXPORT_STALE_H
#define ENGINE_EXPORT_STALE_H

#include "engine/export/plan.h"

/* For destination_options, with the plan as `arg`. */
int export_is_stale(bool *stale, void *arg, const char *path);

#endif
