/* The metrics in the trainer_state.json of the Hugging Face Trainer. No I/O. */
#ifndef ENGINE_FORMATS_TRAINER_STATE_H
#define ENGINE_FORMATS_TRAINER_STATE_H

#include "base/memory.h"

#include <chunkpoint/chunkpoint.h>

#define TRAINER_STATE_FILE "trainer_state.json"

struct metric_list {
    VEC_MEMBERS(ckpt_metric);
};

/* Appends the numbers, quoted or not, that were logged at `step`, with their names in `arena`. Of
 * a name that was logged twice, the later value counts. */
int trainer_state_metrics(struct metric_list *metrics, struct arena *arena, const char *json,
                          size_t size, int64_t step);

#endif
