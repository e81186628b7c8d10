/* How a new checkpoint stands to those before it, as far as that takes their manifests: whether it
 * is of another model, lacks parts that they have, or repeats one of them. */
#ifndef ENGINE_RUN_PREDECESSORS_H
#define ENGINE_RUN_PREDECESSORS_H

#include "engine/manifest/assemble.h"
#include "engine/manifest/outline.h"
#include "engine/state/admission.h"
#include "engine/store/store.h"

typedef struct known_outline {
    uid id; /* none if it is empty */
    int64_t step;
    outline shape;
} known_outline;

/* What a writer remembers, so that its saves read no manifests. Zero is empty. */
typedef struct succession {
    known_outline latest, fuller, own;
    known_outline mirrored; /* the mirror's latest, if the store had none when the run was opened */
} succession;

int succession_read_mirror(succession *known, ckpt_store *local, ckpt_store *remote,
                           const char *run);

/* Refuses the first save of a job that did not resume, if its tensors neither include nor are
 * included in those of the run's latest checkpoint. `own` has the outline of rank 0's share. If
 * that is not the whole save, and leaves the answer open, it sets `claims`. */
int succession_check_takeover(succession *known, ckpt_store *store, intent *wish, bool is_whole,
                              const cancel_flag *cancel);
bool succession_may_take_over(const intent *wish);

/* For a finished assembly: does that check, and completes what both descriptions say. A second save
 * of a step with the same contents takes the first one's id. */
int succession_place(succession *known, ckpt_store *store, intent *wish, assembly *whole,
                     const cancel_flag *cancel);

void succession_free(succession *known);

#endif
