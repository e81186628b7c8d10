/* Chunkpoint: an embeddable checkpoint storage engine.
 *
 * A store holds runs, a run holds checkpoints, and a checkpoint holds tensors, blobs and files.
 *
 * Errors. Functions that return `int` return a ckpt_status, and ckpt_error_message() says why. On
 * failure an output handle is NULL. Callbacks that return `int` return one too, and set the message
 * with ckpt_error_set. The library never exits, prints or installs a signal handler.
 *
 * Ownership. Arguments are copied unless a comment says otherwise. Each close or free function
 * accepts NULL. Handles keep alive what they were opened from, so they close in any order. A call
 * that gives a ckpt_op has only started the work: wait for its result, then close it.
 *
 * Growth. Start a struct that has a `struct_size` from its CKPT_*_INIT. Zero is the default of each
 * field, and NULL options are all defaults. In an array, every element has the first one's size. A
 * later release may add fields at the end, and values to any enum; a flag or field that the linked
 * release lacks gives CKPT_EUNSUPPORTED.
 *
 * Threads. Stores, checkpoints and operations may be shared by threads. A run, a save or a load is
 * used by one thread at a time. Every rank must call a "collective" function, in the same order;
 * if it fails on one rank it fails on all.
 *
 * Fork. In a child process an inherited handle gives CKPT_EFORKED, and closing it does nothing. The
 * child may open the store again.
 *
 * Addresses. A checkpoint is "RUN@REF", or "RUN" for "RUN@latest". REF is a step, "latest", "best",
 * "best:METRIC", "best:METRIC:min", "best:METRIC:max", a tag, or 8 or more digits of an id. */
#ifndef CHUNKPOINT_CHUNKPOINT_H
#define CHUNKPOINT_CHUNKPOINT_H

#include <chunkpoint/core.h>
#include <chunkpoint/files.h>
#include <chunkpoint/load.h>
#include <chunkpoint/manage.h>
#include <chunkpoint/run.h>
#include <chunkpoint/store.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CKPT_VERSION "0.2.0"

/* The version of the library that is linked. */
CKPT_API const char *ckpt_version(void);

#ifdef __cplusplus
}
#endif
#endif
