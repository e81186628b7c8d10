/* A caller's ckpt_export_options: checking them, and keeping them for an operation. */
#ifndef ENGINE_EXPORT_OPTIONS_H
#define ENGINE_EXPORT_OPTIONS_H

#include "base/memory.h"

#include <chunkpoint/chunkpoint.h>

/* The copy points to what the caller's options do. */
int export_options_check(ckpt_export_options *options, const ckpt_export_options *given);

/* Checks them too, copies their texts into `arena` and holds their checkpoints. `options` starts as
 * zero, and is released after a failure too, before the arena is freed. */
int export_options_keep(ckpt_export_options *options, struct arena *arena,
                        const ckpt_export_options *given);
void export_options_release(ckpt_export_options *options);

#endif
