/* The window: the fixed memory through which a rank's parcels come and go, one lap at a time.
 *
 * It is a block of host memory, where hubs take chunks apart and put them together. Under NCCL it
 * has a twin on the device, in which each parcel has the same place. Everything here runs on the
 * caller's thread. */
#ifndef ENGINE_GATHER_WINDOW_H
#define ENGINE_GATHER_WINDOW_H

#include "engine/gather/schedule.h"
#include "engine/gpu/nccl_comm.h"

enum {
    DEFAULT_WINDOW_BYTES = 256 << 20,
    MIN_WINDOW_BYTES = 4 << 20
};

/* Set the first three, and leave the rest zero. */
typedef struct window {
    ckpt_comm comm;
    size_t size;
    int64_t timeout_ms;

    pages host;
    lane way;
    fabric net;
    VEC(ckpt_message) messages;
    failure broken; /* the ranks are out of step for good */
} window;

/* Makes the twin on the current device, with room for `all_gather_bytes` too. `net` is then ready
 * to borrow or join a communicator. */
int window_open_on_device(window *gate, size_t all_gather_bytes);
void window_close(window *gate);

/* An all_gather over NCCL, for a ckpt_comm whose `arg` is the window. */
int window_all_gather(void *arg, const void *send, void *receive, size_t size);

/* A rank's pieces, in the order of its claims. */
typedef VEC(const view *) view_list;

/* Does whatever could fail for want of memory before a route, and orders what follows after the
 * work that the pieces' stream has now. */
int window_prepare(window *gate, size_t most_legs, const site *origin);

/* Moves one lap. Before it, a hub of a scatter puts its parcels in `host`; after it, a hub of a
 * gather finds them there.
 *
 * A rank that has failed by itself must still send and receive, or its peers would wait. So that
 * kind of failure goes to `own`, after which the pieces are left alone. What is returned is a
 * failure of the communicator. */
int window_move(window *gate, const route *path, const lap *turn, const view_list *pieces,
                direction way, failure *own);

/* The checksum of each of some pieces, wherever they are. */
typedef struct fingerprint {
    const view *memory;
    uint64_t size;
    checksum sum;
} fingerprint;

int window_fingerprint(window *gate, fingerprint *all, size_t count);

#endif
