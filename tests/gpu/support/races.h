/* Races between a training stream and the library's copies. A gate holds the stream while both
 * sides queue their work, so only the waits between them decide what the data will be. */
#ifndef TESTS_GPU_SUPPORT_RACES_H
#define TESTS_GPU_SUPPORT_RACES_H

#include "tests/gpu/support/card.h"

/* Two tensors that have been saved as step 1 and loaded, so that the library has its buffers: a
 * card may make pinning wait for the gate. */
struct track {
    struct rig on;
    ckpt_piece old[2], fresh[2];    /* on the host */
    ckpt_piece live[2], updates[2]; /* on the device, with those bytes */
    ckpt_checkpoint *checkpoint;
    ckpt_weights *weights;
};

struct track track_open(cudaStream_t stream);
void track_close(struct track *track);

/* Each says whether the data came out right. */
typedef bool (*race_fn)(struct track *track);

bool race_save(struct track *track);
bool race_deferred_save(struct track *track);
bool race_fence_of_another_stream(struct track *track);
bool race_blocking_save(struct track *track);
bool race_load(struct track *track);
bool race_weights_load(struct track *track);

/* Whether a checkpoint has the bytes of these row-major host pieces. */
bool race_was_saved(ckpt_store *store, const char *address, const ckpt_piece *pieces, size_t count);

#endif
