/* What the files of the CUDA double share. All of it is used with the lock held. Streams, events
 * and blocks of memory are never freed, so that a use after their end is always seen. */
#ifndef TESTS_GPU_DOUBLES_CUDA_INTERNAL_H
#define TESTS_GPU_DOUBLES_CUDA_INTERNAL_H

#include "tests/gpu/doubles/hooks.h"

#include <pthread.h>

enum {
    DEVICE_COUNT = 2
};

/* ---- calls.c ---- */

enum {
    CALL_NO_CONTEXT = 1 << 0, /* it does not touch the current device */
    CALL_UNSAFE = 1 << 1,     /* it is forbidden beside a graph capture */
    CALL_RELEASES = 1 << 2,   /* it does its work even when it fails */
    CALL_POLLS = 1 << 3       /* it meets the planned fault itself */
};

cudaError_t call_enter(const char *call, const void *caller, unsigned traits);
cudaError_t call_leave(cudaError_t result);
const char *call_name(void);
void check_selected(int device);

/* The body of an entry point. */
#define CALL(traits, body) \
    call_leave(call_enter(__func__, __builtin_return_address(0), traits) ?: (body))

/* ---- controls.c ---- */

struct settings {
    enum favour favoured;
    uint64_t hang_after, ignored_wait;
    bool hastens_events, has_no_driver;
    bool is_dead;         /* after a fatal fault */
    bool has_refused_pin; /* so the library may copy pageable memory, as late as any other */
};

extern struct settings set;

/* ---- streams.c ---- */

struct CUstream_st {
    struct CUstream_st *next;
    int device;
    bool of_library, is_blocking, is_destroyed;
    struct work *first, *last;
    uint64_t queued, done;

    enum cudaStreamCaptureStatus capture;
    enum cudaStreamCaptureMode capture_mode;
    pthread_t capturer;
};

/* Reached once a stream has done this much work. Zero has always been reached. */
struct point {
    struct CUstream_st *on;
    uint64_t count;
};

extern struct CUstream_st *all_streams;

struct CUstream_st *stream_find(cudaStream_t handle);
bool stream_is_legacy(const struct CUstream_st *queue);
cudaError_t stream_enqueue(struct CUstream_st *queue, struct work *item);
cudaError_t stream_wait(struct CUstream_st *queue, struct point goal);
struct point stream_end(struct CUstream_st *queue);
bool waits_for_caller(struct point goal);

/* ---- scheduler.c ---- */

void work_free(struct work *item);
bool point_reached(struct point goal);
void scheduler_start(void);
void scheduler_approach(struct point goal); /* as far as is possible without waiting */
cudaError_t scheduler_finish(struct point goal);
cudaError_t scheduler_finish_device(int device);
void scheduler_kill(void);

/* ---- capture.c ---- */

/* These invalidate the captures that they offend. */
cudaError_t capture_check_unsafe(void);
cudaError_t capture_check_legacy(const struct CUstream_st *queue);

/* ---- memory.c ---- */

struct block {
    struct block *next;
    uint8_t *start, *bytes; /* the same for host memory */
    size_t size;
    int device; /* -1 for pinned host memory */
    bool of_library, is_freed;
    unsigned holders;
};

struct block *block_at(const void *memory); /* NULL for pageable memory */
bool block_covers(const struct block *block, const void *memory, size_t size);
struct span block_hold(struct block *block, const void *memory);
void check_mapped(const void *memory, size_t size);
void memory_set_free(size_t bytes);

#endif
