/* The last step of a load: putting checked bytes where the caller wants them. Those for a device
 * pass through a small ring of pinned slots, which is kept for the next load. */
#ifndef ENGINE_PIPELINE_TO_DEVICE_H
#define ENGINE_PIPELINE_TO_DEVICE_H

#include "engine/gpu/gpu.h"
#include "engine/pipeline/meter.h"

struct to_device;

/* Where a handle keeps an idle to_device. Loads that run at once each make their own. */
typedef _Atomic(struct to_device *) to_device_shelf;

/* On the caller's thread. Gives NULL if the load has no device pieces. */
int to_device_begin(struct to_device **to_device, to_device_shelf *shelf,
                    const struct device_context *device_context, int64_t timeout_ms);

/* For the library's own threads. Writes the runs of `overlap` into `to`; `bytes` holds those of its
 * first region, from the local offset `first` on. */
int deliver_overlap(struct to_device *to_device, const struct view *to, struct overlap *overlap,
                    const uint8_t *bytes, uint64_t first, struct meter *meter);

/* The reverse, for a view that is no stream. */
int gather_overlap(struct to_device *to_device, const struct view *from, struct overlap overlap,
                   uint8_t *bytes, uint64_t first);

/* For the operation's thread. Waits for the copies, and returns `status` or else their failure. */
int to_device_finish(struct to_device *to_device, int status);

void to_device_shelve(struct to_device *to_device, to_device_shelf *shelf);
void to_device_free(struct to_device *to_device);

#endif
