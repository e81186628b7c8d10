/* Runs a function as every rank of a job, with a real communicator between the ranks. */
#ifndef TESTS_SUPPORT_RANKS_H
#define TESTS_SUPPORT_RANKS_H

#include "tests/support/fixture.h"

typedef void (*rank_fn)(const ckpt_comm *comm, void *arg);

/* Both return when every rank has. Threads share the fault backend's plan and counts; each process
 * has its own. A process that ends by SIGKILL does not fail the test, and is counted in the result.
 * Collectives fail, naming the rank, once one that they need has returned or died. */
void ranks_as_threads(uint32_t world_size, rank_fn body, void *arg);
unsigned ranks_as_processes(uint32_t world_size, rank_fn body, void *arg);

/* In a rank, use this or expect_ok: Criterion's assertions do not work in a forked process. */
#define expect_true(condition) \
    expect_ok((condition) ? CKPT_OK : ckpt_error_set(CKPT_EINVAL, "false"))

/* Opens the run "run" in the store "store", which closes with it. */
ckpt_run *ranks_run(const ckpt_comm *comm, int64_t timeout_ms);

/* This rank's even share of a one-dimensional tensor from fixture_tensor, as a flat range. */
ckpt_piece ranks_shard(const ckpt_comm *comm, ckpt_piece whole);

#endif
