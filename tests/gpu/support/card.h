/* Short ways to use the GPU, which may be a real card or the doubles. They end the test on failure,
 * also in a forked process. Streams and memory last until the test ends. */
#ifndef TESTS_GPU_SUPPORT_CARD_H
#define TESTS_GPU_SUPPORT_CARD_H

#include "tests/gpu/doubles/controls.h"
#include "tests/support/ranks.h"

#include <cuda_runtime_api.h>

int card_status(cudaError_t error);
#define expect_cuda(call) expect_ok(card_status(call))

/* NULL on a real card. */
const struct double_controls *doubles(void);
void card_favour(enum favour streams); /* does nothing on a real card */

cudaStream_t card_stream(void); /* one that does not block */

/* Device memory with these bytes, or with NULL zeros. They are there for every stream. */
void *card_memory(const void *bytes, size_t size);

/* Reads at once, after no stream's work but the legacy one's. */
bool card_holds(const void *memory, const void *bytes, size_t size);

/* A row-major host piece whose `size` is set, moved to the device; or room for it there. */
ckpt_piece card_piece(ckpt_piece host, cudaStream_t stream);
ckpt_piece card_room(ckpt_piece host, cudaStream_t stream);

/* Stand-ins for kernels: they give a piece other bytes, when its stream gets that far. */
void card_assign(const ckpt_piece *piece, const ckpt_piece *from);
void card_spoil(const ckpt_piece *piece);

/* A gate holds up a stream. There is one at a time. */
void gate_close(cudaStream_t stream);
void gate_open(void);

/* Gives the operation the chance to run past the gate, and says whether it has ended. */
bool gate_is_passed_by(ckpt_op *op);

/* For calls that block: a gate that also opens once the library has had that chance. */
void gate_close_for_a_while(cudaStream_t stream);

/* A store with the run "run", and a stream. */
struct rig {
    const char *folder;
    ckpt_store *store;
    ckpt_run *run;
    cudaStream_t stream;
};

struct rig rig_open(ckpt_store_options options);
void rig_close(struct rig *on); /* and checks as below */

/* The library has left no error for cudaGetLastError, and on the doubles holds nothing. */
void expect_all_released(void);

/* Loads host pieces as card_room would place them, and compares. */
int card_compare(struct rig *on, const char *address, const ckpt_piece *pieces, size_t count);

/* Exports a checkpoint as a safetensors file, and opens that. */
ckpt_weights *card_weights(struct rig *on, const char *address);

#endif
