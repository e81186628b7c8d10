/* Leases: objects by which a reader keeps cleanup from deleting the checkpoint that it is reading,
 * even if that is removed meanwhile.
 *
 * A reader puts its lease and then reads the log; cleanup reads the log and then lists the leases.
 * So either the reader sees the removal, or cleanup sees the lease. */
#ifndef ENGINE_STORE_LEASE_H
#define ENGINE_STORE_LEASE_H

#include "base/map.h"
#include "engine/store/heartbeat.h"
#include "engine/store/list.h"

/* Leases a checkpoint until heartbeat_stop, if the store allows that. The only failure is
 * CKPT_ENOTFOUND, for one that was removed first. */
int lease_take(struct heartbeat *lease, ckpt_store *store, const struct list_item *item);

/* Marks the saves that readers have leased, and deletes the leases that have expired. */
int lease_list(struct map *saves, struct storage *storage, const cancel_flag *cancel);

#endif
