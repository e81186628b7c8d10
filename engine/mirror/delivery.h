/* Deliveries: single nodes' shares in a mirror. Each is a hidden attachment of its checkpoint,
 * which keeps its packs for a week, or until a copy that joins all the shares has committed. */
#ifndef ENGINE_MIRROR_DELIVERY_H
#define ENGINE_MIRROR_DELIVERY_H

#include "engine/sync/copy.h"

/* Adds those that are whole and were committed before record `before`: of one checkpoint, or with a
 * zero id of all. */
int deliveries_list(ckpt_list *list, const struct run_state *run, struct uid checkpoint,
                    uint64_t before);

/* Replaces `*list` by those of all of a run's checkpoints, as the mirror's log has them now. */
int deliveries_read(ckpt_list **list, ckpt_store *mirror, const char *run,
                    const cancel_flag *cancel);

/* NULL if none of them is of that share. */
const struct list_item *deliveries_find(const ckpt_list *list, struct node_share share);

/* Sends a share of the copier's source, unless the destination has it. `missing` gets the numbers,
 * from 1, of the shares that the destination still lacks, and stays empty if there are none. */
int delivery_send(struct buffer *missing, struct copier *copier, const struct list_item *share,
                  struct meter *meter);

/* Puts the parts of a delivery into an open transaction that began after it, and gives the
 * checkpoint the metrics and tags that it lacks. If it has lost files, that gives `lost_status`. */
int delivery_adopt(struct transaction *transaction, const struct list_item *delivery,
                   int lost_status);

#endif
