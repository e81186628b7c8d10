#include "engine/gather/state.h"

void gather_state_free(struct gather_state *gathers)
{
    schedule_free(&gathers->tensor_route);
    window_close(&gathers->gate);
    writer_set_free(&gathers->staff);
}
