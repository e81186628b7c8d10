/* One rank of a run that gathers. Every rank is on the same card, in a process that was forked
 * before any CUDA call. */
#ifndef TESTS_GPU_SUPPORT_GATHERING_H
#define TESTS_GPU_SUPPORT_GATHERING_H

#include "tests/gpu/support/card.h"

#include <nccl.h>

enum {
    WINDOW = 4 << 20
};

enum transport {
    BY_CALLBACKS,
    BY_CREATED_NCCL,
    BY_BLOCKING_NCCL, /* the caller's, beside its all_gather */
    BY_NCCL_ALONE     /* the caller's, which does not block */
};

struct gathering {
    enum transport by;
    const char *folder, *run; /* default: "store" and "run" */
    int64_t timeout_ms;
    uint64_t writers;
    bool others_are_blind; /* than rank 0 */
};

struct member {
    ckpt_comm comm;
    ckpt_store *store;
    ckpt_run *run;
    cudaStream_t stream;
};

/* All but the run, so that a test may change `comm` or plan a fault first. */
struct member member_connect(const ckpt_comm *comm, const struct gathering *gathering);
int member_open_run(struct member *member, const struct gathering *gathering);
struct member member_join(const ckpt_comm *comm, const struct gathering *gathering); /* both */

/* Closes everything, and checks that it has been released. */
void member_leave(struct member *member);

/* Opens the run's latest checkpoint, scatters and closes it. */
int member_scatter(struct member *member, const ckpt_piece *pieces, size_t count);

/* Races as in races.h, over a flat shard of `whole`. The first saves it as `step`. The second
 * says whether this rank got its shard back. */
void member_race_gather(struct member *member, ckpt_piece whole, int64_t step);
bool member_race_scatter(struct member *member, ckpt_piece whole);

#endif
