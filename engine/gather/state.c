/* Releasing what a run keeps between gathers. */
#include "engine/gather/state.h"

void gather_state_free(struct gather_state *gather_state)
{
    schedule_free(&gather_state->tensor_schedule);
    window_close(&gather_state->window);
    writer_set_free(&gather_state->writer_set);
}
