/* Comparing a new checkpoint with the manifests of those before it: whether it is of another model,
 * lacks parts that they have, or repeats one of them. */
#ifndef ENGINE_RUN_PREDECESSORS_H
#define ENGINE_RUN_PREDECESSORS_H

#include "engine/manifest/assemble.h"
#include "engine/manifest/outline.h"
#include "engine/state/admission.h"
#include "engine/store/store.h"

struct known_outline {
    struct uid id; /* none if it is empty */
    int64_t step;
    struct outline outline;
};

/* What a job remembers, so that its saves read no manifests. Zero is empty. */
struct predecessors {
    struct known_outline latest, fuller, own;
    /* The mirror's latest, if the store had none when the run was opened. */
    struct known_outline mirrored;
};

int predecessors_read_mirror(struct predecessors *predecessors, ckpt_store *local,
                             ckpt_store *remote, const char *run);

/* Refuses the first save of a job that did not resume, if its tensors neither include nor are
 * included in those of the run's latest checkpoint. `own` has the outline of rank 0's share. If
 * that is not the whole save, and leaves the answer open, it sets `claims`. */
int predecessors_check_takeover(struct predecessors *predecessors, ckpt_store *store,
                                struct save_request *request, bool is_whole,
                                const cancel_flag *cancel);
bool predecessors_may_take_over(const struct save_request *request);

/* For a finished assembly: does that check, and completes what both descriptions say. A second save
 * of a step with the same contents takes the first one's id. */
int predecessors_place(struct predecessors *predecessors, ckpt_store *store,
                       struct save_request *request, struct assembly *assembly,
                       const cancel_flag *cancel);

void predecessors_free(struct predecessors *predecessors);

#endif
