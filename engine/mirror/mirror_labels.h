/* What a mirror does with labels beyond a sync, which only adds them at its destination. */
#ifndef ENGINE_MIRROR_MIRROR_LABELS_H
#define ENGINE_MIRROR_MIRROR_LABELS_H

#include "engine/store/store.h"

/* Deletes in the mirror the tags that have been deleted in `history`. With `takes_metrics`, it also
 * gives that the metrics which only the mirror has: where a run is on nodes, an evaluator can score
 * nothing else. */
int mirror_labels_reconcile(ckpt_store *history, ckpt_store *remote, const char *run,
                            bool takes_metrics, const cancel_flag *cancel);

#endif
