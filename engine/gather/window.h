/* The window: the fixed memory through which a rank's fragments come and go, one round at a time.
 *
 * It is a block of host memory, where writers take chunks apart and put them together. Under NCCL
 * it has a second block on the device, in which each fragment has the same place. Everything here
 * runs on the caller's thread. */
#ifndef ENGINE_GATHER_WINDOW_H
#define ENGINE_GATHER_WINDOW_H

#include "engine/gather/schedule.h"
#include "engine/gpu/nccl_comm.h"

enum {
    DEFAULT_WINDOW_BYTES = 256 << 20,
    MIN_WINDOW_BYTES = 4 << 20
};

/* Set the first three, and leave the rest zero. */
struct window {
    ckpt_comm comm;
    size_t size;
    int64_t timeout_ms;

    struct pages host;
    struct device_stream stream;
    struct nccl_comm nccl_comm;
    VEC(ckpt_message) messages;
    struct failure broken; /* the ranks are out of step for good */
};

/* Makes the device block on the current device, with room for `all_gather_bytes` too. `nccl_comm`
 * is then ready to borrow or join a communicator. */
int window_open_on_device(struct window *window, size_t all_gather_bytes);
void window_close(struct window *window);

/* Collective. NCCL connects two ranks at their first message, which takes time and device memory.
 * This has it do so for each writer and every rank, before training has taken that memory. */
int window_connect(struct window *window, const struct rank_list *writers);

/* An all_gather over NCCL, for a ckpt_comm whose `arg` is the window. */
int window_all_gather(void *arg, const void *send, void *receive, size_t size);

/* A rank's pieces, in the order of its declarations. */
struct view_list {
    VEC_MEMBERS(const struct view *);
};

/* Does whatever could fail for want of memory before a schedule, and orders what follows after the
 * work that the pieces' stream has now. */
int window_prepare(struct window *window, size_t most_messages,
                   const struct device_context *device_context);

/* Moves one round. Before it, a writer of a scatter puts its fragments in `host`; after it, a
 * writer of a gather finds them there.
 *
 * A rank that has failed by itself must still send and receive, or its peers would wait. So that
 * kind of failure goes to `own`, after which the pieces are left alone. What is returned is a
 * failure of the communicator. */
int window_move(struct window *window, const struct schedule *schedule, const struct round *round,
                const struct view_list *pieces, enum direction direction, struct failure *own);

/* The checksum of each of some pieces, wherever they are. */
struct fingerprint {
    const struct view *view;
    uint64_t size;
    struct checksum sum;
};

int window_fingerprint(struct window *window, struct fingerprint *all, size_t count);

#endif
