/* What the GPU module gives the core: the few CUDA and NCCL calls that it needs, without their
 * headers. The core decides what waits for what. No function here waits for the device, except
 * those that free. */
#ifndef ENGINE_GPU_MODULE_H
#define ENGINE_GPU_MODULE_H

#include <chunkpoint/chunkpoint.h>
#include <stdbool.h>

#define GPU_MODULE_FILE "libchunkpoint-gpu.so"
#define GPU_MODULE_ENTRY "ckpt_gpu_module"

/* `count` rows of `width` bytes, in pinned or device memory. */
struct copy_rows {
    uint8_t *to;
    const uint8_t *from;
    int64_t to_pitch, from_pitch;
    size_t width, count;
};

struct cuda_calls {
    int (*current_device)(int *device);
    /* For the library's own threads, before any other call. */
    int (*adopt_thread)(int device);
    /* The device that has this memory, or -1. */
    int (*locate)(int *device, const void *memory);

    int (*stream_new)(void **stream);
    void (*stream_free)(void *stream);
    int (*stream_is_capturing)(bool *capturing, void *stream);
    int (*stream_wait)(void *stream, void *event);

    int (*event_new)(void **event);
    void (*event_free)(void *event);
    int (*event_record)(void *event, void *stream);
    int (*event_poll)(bool *reached, void *event);

    int (*pin)(void *memory, size_t size);
    void (*unpin)(void *memory);
    int (*device_new)(void **memory, size_t size);
    void (*device_free)(void *memory);

    /* With several rows, each pitch is at least the width and below 2 GiB. */
    int (*copy)(const struct copy_rows *rows, void *stream);
};

enum {
    NCCL_ID_BYTES = 128
};

/* After join, exchange, all_gather or finish, poll until the communicator is idle: only then is the
 * work on the stream. */
struct nccl_calls {
    int (*new_id)(uint8_t id[NCCL_ID_BYTES]);
    int (*join)(void **comm, const uint8_t id[NCCL_ID_BYTES], int rank, int size);
    int (*describe)(int *rank, int *size, int *device, void *comm);
    int (*exchange)(void *comm, const ckpt_message *messages, size_t count, void *stream);
    int (*all_gather)(void *comm, const void *send, void *receive, size_t size, void *stream);
    int (*poll)(bool *idle, void *comm);
    int (*finish)(void *comm);
    void (*destroy)(void *comm); /* once finished */
    void (*abort)(void *comm);
};

/* The module links nothing of the core, so it is told how to set the thread's message. */
typedef int (*gpu_report_fn)(int status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The module's one symbol. Each function may be called again after it has failed, by one thread at
 * a time. */
struct gpu_module {
    const char *version; /* CKPT_VERSION; this field stays first in every release */
    int (*open_cuda)(const struct cuda_calls **calls, gpu_report_fn report);
    int (*open_nccl)(const struct nccl_calls **calls, gpu_report_fn report);
};

#endif
