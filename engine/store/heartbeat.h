/* Heartbeats: small objects that show that an open save's writer, or a checkpoint's reader, is
 * alive.
 *
 * They only decide when to give up on someone. Giving up too early fails a save or a load, and
 * loses nothing. */
#ifndef ENGINE_STORE_HEARTBEAT_H
#define ENGINE_STORE_HEARTBEAT_H

#include "backends/storage.h"
#include "engine/object/ids.h"

/* Zero is stopped. */
struct heartbeat {
    struct storage *storage;
    struct uid save, reader;
    int64_t timeout_ms;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool has_tried, has_beaten;
    cancel_flag stop;
};

/* Beats on a thread of its own, so that it never queues behind packs. A writer has no `reader` id.
 * A reader's beats are leases, and the first comes at once. */
int heartbeat_start(struct heartbeat *heartbeat, struct storage *storage, struct uid save,
                    struct uid reader, int64_t timeout_ms);

/* Whether the first beat is stored within this time. */
bool heartbeat_await_first(struct heartbeat *heartbeat, int64_t timeout_ms);
void heartbeat_stop(struct heartbeat *heartbeat);

/* Raises `*wall_ms` to the time of the save's latest heartbeat, by its writer's clock. */
int heartbeat_latest(int64_t *wall_ms, struct storage *storage, struct uid save,
                     const cancel_flag *cancel);

#endif
