/* Short ways to save, load and look inside a store, for the engine's tests.
 *
 *     ckpt_store *store = fixture_store("store");
 *     ckpt_run *run = fixture_run(store, "run");
 *     ckpt_piece w = fixture_tensor("w", 3 * MIB, 1);
 *     expect_ok(ckpt_run_save(run, 10, &w, 1, NULL));
 *     expect_ok(fixture_compare(store, "run@10", &w, 1));
 *
 * A store is named by its folder in the test's scratch folder, and lies behind the fault backend.
 * The caller closes handles; memory and strings last until the test ends. */
#ifndef TESTS_SUPPORT_FIXTURE_H
#define TESTS_SUPPORT_FIXTURE_H

#include "base/memory.h"
#include "tests/support/faults.h"
#include "tests/support/scratch.h"

#include <chunkpoint/chunkpoint.h>

/* These end the test on failure. They fill in `struct_size`. */
ckpt_store *fixture_store(const char *folder);
ckpt_store *fixture_store_with(const char *folder, ckpt_store_options options);
ckpt_run *fixture_run(ckpt_store *store, const char *name);
ckpt_run *fixture_run_with(ckpt_store *store, const char *name, ckpt_run_options options);

/* Puts this test's scratch folder in memory from now on, for tests that make many small saves. */
void fixture_in_memory(void);

void *fixture_alloc(size_t size); /* zeroed */

/* The next number of a seeded sequence, and bytes from one, which do not compress. */
uint64_t fixture_random(uint64_t *seed);
void fixture_fill(void *bytes, size_t size, uint64_t seed);

/* A whole one-dimensional U8 tensor of `size` seeded bytes. */
ckpt_piece fixture_tensor(const char *name, size_t size, uint64_t seed);

/* Begins, adds and submits a captured save. */
int fixture_submit(ckpt_op **op, ckpt_run *run, int64_t step, const ckpt_piece *pieces,
                   size_t count);

/* Loads row-major pieces whose `size` is set into fresh memory, and returns the status. If the load
 * succeeds with other bytes than the pieces hold, the test fails. */
int fixture_compare(ckpt_store *store, const char *address, const ckpt_piece *pieces, size_t count);

/* Waits for an operation and closes it. Returns its status, with its message. */
int fixture_finish(ckpt_op *op);

/* Waits for an operation that must succeed, and closes it. */
ckpt_progress fixture_progress(ckpt_op *op);

/* The steps of a run's checkpoints as "10 20 30", or "" if there are none. */
const char *fixture_steps(ckpt_store *store, const char *run);

/* The files of a store whose keys contain `part`, such as "/pack-" or "log/", sorted by key. */
struct fixture_files {
    const char **paths;
    size_t count;
    uint64_t bytes;
};

struct fixture_files fixture_objects(const char *folder, const char *part);

/* Inverts one byte of a file, so a second call restores it. A negative offset counts from the
 * end. */
void fixture_flip(const char *path, int64_t offset);

#endif
