/* Heartbeats: small objects that show that an open save's writer is alive.
 *
 * They only decide when to give up on a writer. Giving up too early fails its save and loses
 * nothing. */
#ifndef ENGINE_OPS_HEARTBEAT_H
#define ENGINE_OPS_HEARTBEAT_H

#include "backends/storage.h"
#include "engine/model/ids.h"

/* Zero is stopped. */
typedef struct heartbeat {
    storage *io;
    uid save;
    int64_t every_ms;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    cancel_flag stop;
} heartbeat;

/* Beats on a thread of its own, so that it never queues behind packs. */
int heartbeat_start(heartbeat *beat, storage *io, uid save, int64_t lease_ms);
void heartbeat_stop(heartbeat *beat);

/* Raises `*wall_ms` to the time of the save's latest heartbeat, by its writer's clock. */
int heartbeat_latest(int64_t *wall_ms, storage *io, uid save, const cancel_flag *cancel);

#endif
