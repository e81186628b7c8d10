/* What a run keeps from one gather or scatter to the next. */
#ifndef ENGINE_GATHER_STATE_H
#define ENGINE_GATHER_STATE_H

#include "engine/gather/window.h"

/* The caller's thread owns it, but `writer_set` does not change once the run is open. */
struct gather_state {
    struct writer_set writer_set; /* of a run that gathers */
    struct window window;
    struct schedule tensor_schedule;
    struct checksum tensor_layout; /* of this rank's pieces when it was planned */
};

void gather_state_free(struct gather_state *gather_state);

#endif
