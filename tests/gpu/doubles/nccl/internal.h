/* What the files of the NCCL double share. Ranks meet in shared memory, where nothing tells of a
 * peer's death: its partners wait until they abort. */
#ifndef TESTS_GPU_DOUBLES_NCCL_INTERNAL_H
#define TESTS_GPU_DOUBLES_NCCL_INTERNAL_H

#include "tests/gpu/doubles/hooks.h"

#include <nccl.h>
#include <stdatomic.h>

enum {
    MOST_RANKS = 8,
    FRAGMENT_BYTES = 1 << 19,
    POLLS_IN_PROGRESS = 2 /* how long a communicator that does not block takes over a call */
};

/* From one rank to another. No message is sent before its receive has been posted, so a program
 * that counts on buffering hangs. */
struct channel {
    atomic_ullong posted, received; /* messages */
    size_t size;                    /* of the posted receive */
    bool is_collective;
    atomic_size_t filled;
    uint8_t fragment[FRAGMENT_BYTES];
};

struct meeting {
    atomic_int joined;
    atomic_uint ranks;                               /* a bit for each */
    struct channel channels[MOST_RANKS][MOST_RANKS]; /* from, to */
};

/* Never freed, so that a use after its end is always seen. */
struct ncclComm {
    struct ncclComm *next;
    ncclUniqueId id;
    struct meeting *shared;
    int rank, size, device;
    bool blocks, of_library;
    bool is_finalised, is_gone;
    ncclResult_t error; /* its work hangs from then on */

    unsigned polls_left;
    struct work *held_back; /* until the polls have been made */
    cudaStream_t held_stream;
    bool has_news; /* for the planned fault */

    unsigned unfinished; /* groups */
    uint64_t sends[MOST_RANKS], receives[MOST_RANKS];
};

void call_begin(const char *call, const void *caller);
ncclResult_t call_end(ncclResult_t result);

/* The body of an entry point. */
#define CALL(body) (call_begin(__func__, __builtin_return_address(0)), call_end(body))

struct ncclComm *comm_ready(ncclComm_t handle);

/* Puts a group on its stream, or holds it back if the communicator does not block. */
ncclResult_t comm_launch(struct ncclComm *comm, struct work *group, cudaStream_t stream);

bool group_is_open(void);

#endif
