/* Checking that every pack and chunk that a manifest names is in storage and undamaged. */
#ifndef ENGINE_PIPELINE_INTEGRITY_H
#define ENGINE_PIPELINE_INTEGRITY_H

#include "base/map.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/pipeline/meter.h"

/* CKPT_ECORRUPT for the first pack or chunk that is bad. Packs come first, and then the chunks
 * whose locations are in `suspects`, so that known damage costs little. All parts must have been
 * read. */
int integrity_check(const struct manifest_reader *manifest, const struct map *suspects,
                    unsigned threads, struct meter *meter);

#endif
