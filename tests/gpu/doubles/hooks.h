/* What the CUDA double lends to the NCCL double, which shares its lock, faults and counts. */
#ifndef TESTS_GPU_DOUBLES_HOOKS_H
#define TESTS_GPU_DOUBLES_HOOKS_H

#include "tests/gpu/doubles/controls.h"

#include <cuda_runtime_api.h>

_Noreturn void double_violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *double_alloc(size_t size); /* zeroed */

/* Every entry point runs between these two. `caller` is its return address. */
void double_lock(const char *call, const void *caller);
void double_unlock(void);
void double_nap(void); /* lets go of the lock for a moment */

bool double_in_library(void);
bool double_fault_strikes(void); /* counts the present call against the planned fault */
int double_current_device(void);
struct double_counts *double_tallies(void);
void tally_add(struct tally *counted, size_t bytes);
void tally_remove(struct tally *counted, size_t bytes);

/* Device memory, and where its bytes really are. It cannot be freed while it is held. */
struct span {
    struct block *block;
    uint8_t *bytes;
};

struct span double_hold_device(const void *memory, size_t size, int device);
void double_let_go(struct span held);

enum step_result {
    STEP_BLOCKED,
    STEP_MOVED,
    STEP_DONE
};

/* The start of a block from double_alloc, which the stream frees. */
struct work {
    enum step_result (*step)(struct work *work);
    void (*release)(struct work *work); /* once it is done or lost; may be NULL */
    struct work *next;
};

int double_stream_device(cudaStream_t handle);

/* Takes the work, even on failure. */
cudaError_t double_enqueue(cudaStream_t handle, struct work *item);

#endif
