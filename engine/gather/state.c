#include "engine/gather/state.h"

void gather_state_free(struct gather_state *gathers)
{
    route_free(&gathers->tensor_route);
    window_close(&gathers->gate);
    crew_free(&gathers->staff);
}
