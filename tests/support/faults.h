/* A backend that wraps the real POSIX one and misbehaves on request.
 *
 *     const char *address = faults_address(scratch_path("store"));
 *     faults_add((fault){.ops = FAULT_PUT, .key = "log/", .times = 1, .status = CKPT_EIO});
 *
 * Faults and counts belong to the process, and cover every store opened at a fault:// address.
 * They lie below the retries, so each attempt is an operation. Everything here is thread-safe. */
#ifndef TESTS_SUPPORT_FAULTS_H
#define TESTS_SUPPORT_FAULTS_H

#include <chunkpoint/backend.h>
#include <stdbool.h>

/* A remove of several keys is one operation for each. The key of a listing is its prefix. */
enum {
    FAULT_PUT = 1 << 0,
    FAULT_GET = 1 << 1,
    FAULT_STAT = 1 << 2,
    FAULT_LIST = 1 << 3,
    FAULT_REMOVE = 1 << 4,
    FAULT_SYNC = 1 << 5,
    FAULT_FREE_SPACE = 1 << 6,
    FAULT_CLEAR_DEBRIS = 1 << 7,
    FAULT_ANY = (1 << 8) - 1
};

/* Registers the backend if need be, and returns "fault://PATH". */
const char *faults_address(const char *path);

struct fault {
    unsigned ops;    /* which operations match; 0 for any */
    const char *key; /* what the key must contain; NULL for any */
    unsigned skip;   /* matches to let through first */
    unsigned times;  /* matches to strike after those; 0 for all */

    bool after; /* strike once the real operation has succeeded: a lost reply */
    bool hang;  /* wait for faults_release, or fail at the call's deadline or cancel */
    int status; /* then fail with this, unless it is CKPT_OK */
};

void faults_add(struct fault rule);
unsigned faults_struck(void); /* how often any fault has struck */

void faults_await_hung(unsigned count); /* until that many operations hang at once */
void faults_release(void);              /* they go on, and faults added so far hang no more */

struct fault_event {
    unsigned op;
    const char *key;
    unsigned flags; /* of a put */
    uint64_t bytes; /* to put or to get; after a get, those that were read */
    bool after;
    int status; /* of the real operation, when `after` */
    const ckpt_call *call;
};

/* Called before and after each operation, on its thread and with no lock held, so it may use the
 * library. Anything but CKPT_OK becomes the operation's result. NULL removes the hook. */
typedef int (*fault_hook)(void *arg, const struct fault_event *event);
void faults_set_hook(fault_hook hook, void *arg);

/* What free_space reports from now on. Puts are not affected. */
void faults_set_free_space(uint64_t bytes);

/* Operations begun, and bytes really put or got, with `ops` and `key` as in a fault. */
uint64_t faults_count(unsigned ops, const char *key);
uint64_t faults_bytes(unsigned ops, const char *key);

/* Releases what hangs, and forgets the faults, the hook, the free space and the counts. */
void faults_reset(void);

#endif
