/* What a test may ask of the doubles of the CUDA Runtime and NCCL.
 *
 * The doubles answer as NVIDIA's libraries are documented to, as late and in as awkward an order as
 * the documents allow. What would be undefined, or would silently block, is a "violation": they say
 * why and abort. "The library" here means calls that come from Chunkpoint's GPU module, as opposed
 * to the test's own. Everything belongs to one process, and is thread-safe. */
#ifndef TESTS_GPU_DOUBLES_CONTROLS_H
#define TESTS_GPU_DOUBLES_CONTROLS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DOUBLE_SYMBOL "gpu_double"
#define DOUBLE_VIOLATION "GPU double: "

/* These streams run as far as they can before any other takes a step. */
enum favour {
    FAVOUR_CALLER,
    FAVOUR_LIBRARY
};

struct tally {
    uint64_t made, live;
    uint64_t bytes, peak_bytes; /* of memory */
};

/* Of the library alone, apart from `contexts`. */
struct double_counts {
    struct tally allocations, pins, streams, events, communicators;
    uint64_t device_syncs;         /* calls that may wait for the whole device */
    uint64_t waits;                /* cudaStreamWaitEvent */
    uint64_t copies, copied_bytes; /* that have run */
    uint64_t sent_bytes;           /* by ncclSend */
    uint64_t stuck_polls; /* of events that wait for a stream of the caller's, which is stuck */
    unsigned contexts;    /* a bit for each device on which a thread has made a call */
};

/* Polls count only when they have news, so that a sweep comes to an end. A poll that fails is
 * always fatal, as on a card. */
struct double_fault {
    const char *call; /* how the names of the library's calls must start; NULL for any */
    unsigned skip;    /* matches to let through first */
    bool lasts;       /* fail every later match too */
    bool fatal;       /* as after a bad kernel: queued work is lost, and every call fails */
};

struct double_controls {
    void (*favour)(enum favour streams);
    struct double_counts (*counts)(void);

    void (*plan_fault)(struct double_fault fault);
    const char *(*struck)(void); /* the call that was made to fail, or NULL */

    /* The library's streams hang at the first copy that would take `copied_bytes` past this. */
    void (*hang_after)(uint64_t bytes);

    /* Planted bugs: the library's wait with this number in `waits`, from 1, does nothing; or its
     * polls say that an event has been reached when it has not. */
    void (*ignore_wait)(uint64_t number);
    void (*hasten_events)(void);

    /* Ends all faults, hangs and planted bugs. */
    void (*repair)(void);

    void (*remove_driver)(void);
    void (*set_free_bytes)(size_t bytes); /* of the current device */
};

#endif
