/* A load that the ranks of a run make together, by a relay. */
#ifndef ENGINE_LOAD_RELAYED_H
#define ENGINE_LOAD_RELAYED_H

#include "engine/load/internal.h"

/* Collective, for a checkpoint that is relayed. */
int load_relayed(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count);

#endif
