/* The last step of a load: putting checked bytes where the caller wants them. Those for a device
 * pass through a small ring of pinned slots, which is kept for the next load. */
#ifndef ENGINE_PIPELINE_TO_DEVICE_H
#define ENGINE_PIPELINE_TO_DEVICE_H

#include "engine/gpu/gpu.h"
#include "engine/pipeline/meter.h"

struct uplink;

/* Where a handle keeps an idle uplink. Loads that run at once each make their own. */
typedef _Atomic(struct uplink *) uplink_shelf;

/* On the caller's thread. Gives NULL if the load has no device pieces. */
int uplink_begin(struct uplink **link, uplink_shelf *shelf, const struct site *origin,
                 int64_t timeout_ms);

/* For the library's own threads. Writes the runs of `shared` into `to`; `bytes` holds those of its
 * first region, from the local offset `first` on. */
int uplink_deliver(struct uplink *link, const struct view *to, struct overlap *shared,
                   const uint8_t *bytes, uint64_t first, struct meter *progress);

/* For the operation's thread. Waits for the copies, and returns `status` or else their failure. */
int uplink_finish(struct uplink *link, int status);

void uplink_shelve(struct uplink *link, uplink_shelf *shelf);
void uplink_free(struct uplink *link);

#endif
