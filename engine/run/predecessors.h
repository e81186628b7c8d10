/* Comparing a new checkpoint with the manifests of those before it: whether it is of another model,
 * lacks parts that they have, or repeats one of them. */
#ifndef ENGINE_RUN_PREDECESSORS_H
#define ENGINE_RUN_PREDECESSORS_H

#include "engine/manifest/assemble.h"
#include "engine/manifest/outline.h"
#include "engine/nodes/coverage.h"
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

/* Its two halves, for a save on several nodes. The first goes by its declared pieces and the job's
 * history, before anything is written. The second compares one node's share with its share of
 * `same_step`.
 */
int predecessors_judge(struct predecessors *predecessors, ckpt_store *history,
                       struct save_request *request, const struct coverage *coverage);
int predecessors_compare(bool *repeats, ckpt_store *store, struct save_request *request,
                         struct assembly *assembly, const cancel_flag *cancel);

/* A history in memory has no roots. So these give the ids of the checkpoints that the next save is
 * to be compared with, or none where their outlines are known, and then take their roots. */
int predecessors_list_unknown(struct uid ids[2], const struct predecessors *predecessors,
                              ckpt_store *history, const char *run);
int predecessors_learn(struct predecessors *predecessors, size_t index, const struct root *root);

void predecessors_free(struct predecessors *predecessors);

#endif
