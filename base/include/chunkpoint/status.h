/* Status codes, error messages and the allocator: what users and backend authors share. */
#ifndef CHUNKPOINT_STATUS_H
#define CHUNKPOINT_STATUS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CKPT_API __attribute__((visibility("default")))

/* Public structs start with their size and grow at the end; zero always means the default. */
#ifdef __cplusplus
#define CKPT_STRUCT_INIT(type)          \
    ([] {                               \
        type made{};                    \
        made.struct_size = sizeof made; \
        return made;                    \
    }())
#else
#define CKPT_STRUCT_INIT(type)      \
    {                               \
        .struct_size = sizeof(type) \
    }
#endif

/* Every function that returns `int` returns one of these. The numbers never change. */
typedef enum ckpt_status {
    CKPT_OK = 0,
    CKPT_EINVAL = 1,        /* a bad argument or malformed input */
    CKPT_ENOMEM = 2,        /* out of memory or threads */
    CKPT_ENOTFOUND = 3,     /* no such store, run, checkpoint, tensor or object */
    CKPT_EEXISTS = 4,       /* it is there already, and replacing it was not asked for */
    CKPT_ECORRUPT = 5,      /* stored bytes are damaged or gone */
    CKPT_ECONFLICT = 6,     /* another job or person got there first */
    CKPT_EIO = 7,           /* storage failed, and retrying did not or would not help */
    CKPT_ETEMPORARY = 8,    /* storage failed in a way that may pass */
    CKPT_ENOSPACE = 9,      /* the disk is full, or below the free-space floor */
    CKPT_EACCESS = 10,      /* permission denied, or a read-only store */
    CKPT_ETIMEDOUT = 11,    /* storage or a rank did not answer in time */
    CKPT_ECANCELED = 12,    /* stopped on request */
    CKPT_EVERSION = 13,     /* written by a newer release */
    CKPT_ELIMIT = 14,       /* past a stated limit */
    CKPT_EUNKNOWN = 15,     /* a change may or may not have been made */
    CKPT_EFORKED = 16,      /* the handle belongs to the parent process */
    CKPT_EPENDING = 17,     /* the wait ran out; the operation goes on */
    CKPT_EUNSUPPORTED = 18, /* not possible with this backend or build */
    CKPT_EDEVICE = 19,      /* CUDA or NCCL failed, or there is no GPU */
    CKPT_EPICKLED = 20,     /* the weights are in a format that only PyTorch reads */
    CKPT_EINCOMPLETE = 21   /* part of the work was skipped, and the report says which */
} ckpt_status;

/* A short fixed name such as "not found". */
CKPT_API const char *ckpt_status_name(int status);

/* One line on this thread's latest failure, naming the object and the cause. It is valid until the
 * thread's next call into the library. */
CKPT_API const char *ckpt_error_message(void);

/* Sets this thread's message and returns `status`. Callbacks and backends report failures with it.
 * The arguments may include ckpt_error_message(). */
CKPT_API int ckpt_error_set(int status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Replaces the allocator, or with NULLs restores realloc and free. Call it while no handle is open.
 * Staging and I/O buffers are mapped from the kernel and do not pass through it. */
CKPT_API void ckpt_allocator_set(void *(*resize)(void *, size_t), void (*release)(void *));

#ifdef __cplusplus
}
#endif
#endif
