/* What a run keeps from one gather or scatter to the next. */
#ifndef ENGINE_GATHER_STATE_H
#define ENGINE_GATHER_STATE_H

#include "engine/gather/window.h"

/* The caller's thread owns it, but `staff` does not change once the run is open. */
typedef struct gather_state {
    crew staff; /* of a run that gathers */
    window gate;
    route tensor_route;
    checksum tensor_layout; /* of this rank's pieces when it was planned */
} gather_state;

void gather_state_free(gather_state *gathers);

#endif
