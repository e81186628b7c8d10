/* For backend authors: how Chunkpoint reaches storage.
 *
 * A backend is a table of blocking functions over named objects. It knows nothing of tensors.
 * Functions are called from many threads at once. They return a ckpt_status, and on failure set a
 * message with ckpt_error_set. CKPT_ETEMPORARY and CKPT_EUNKNOWN are retried with backoff for you.
 *
 * A key is a relative path: UTF-8 segments joined by '/', none of them empty, "." or "..".
 * It is at most 1024 bytes long. Keys are checked before a backend sees them. Arguments last only
 * for the call.
 *
 * A later release may add optional functions, traits and flags. It never needs one of a backend
 * that has not declared it, so ignore the flags that you do not know. */
#ifndef CHUNKPOINT_BACKEND_H
#define CHUNKPOINT_BACKEND_H

#include <chunkpoint/status.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The deadline and cancel flag of one call. Check it between steps that may take long. */
typedef struct ckpt_call ckpt_call;

/* CKPT_OK, or with the message set CKPT_ECANCELED or CKPT_ETIMEDOUT. */
CKPT_API int ckpt_call_check(const ckpt_call *call);

/* The time left until the deadline, for a wait of the backend's own. */
CKPT_API int64_t ckpt_call_remaining_ms(const ckpt_call *call);

typedef struct ckpt_bytes {
    const void *data;
    size_t size;
} ckpt_bytes;

enum {
    CKPT_CAP_WRITE = 1 << 0, /* put, with CKPT_PUT_IF_ABSENT atomic among all writers, and remove */
    CKPT_CAP_CACHE = 1 << 1, /* fetch and is_cached; objects do not change while it is open */
    CKPT_CAP_OFFLINE = 1 << 2,   /* only what is in that cache can be read */
    CKPT_CAP_FILESYSTEM = 1 << 3 /* reading back is cheap, so a job's saves need no SHA-256 */
};

/* What one opened backend can do and prefers. Zero means the default. */
typedef struct ckpt_backend_traits {
    uint32_t struct_size;
    uint32_t caps;
    uint32_t alignment;   /* of ranges and memory for the fastest I/O; a power of two <= 4096 */
    uint32_t concurrency; /* calls worth having in flight; default 4 */
    uint64_t read_bytes;  /* the preferred size of one get; default 4 MiB */

    /* The backend owns these strings until it is closed. */
    const char *address;      /* canonical, the same however the user spelled it; no secrets */
    const char *local_folder; /* if the objects are files on a filesystem of this host alone */

    /* How long to keep retrying a passing error, within the call's deadline. The default, eight
     * attempts over about two seconds, suits a disk; a network needs longer to come back. */
    int64_t retry_ms;
    /* If the site may delete objects for their age, as on a scratch filesystem: the age past which
     * a new checkpoint must not depend on one. Default: no limit. */
    int64_t reuse_ms;
} ckpt_backend_traits;

enum {
    /* Fail with CKPT_EEXISTS if the key is taken. Of many racing callers exactly one succeeds.
     * Return CKPT_EUNKNOWN when the object may have been made. */
    CKPT_PUT_IF_ABSENT = 1 << 0,
    /* A small object that lets space be freed. It may use a reserve when storage is full. */
    CKPT_PUT_ESSENTIAL = 1 << 1,
    /* With CKPT_PUT_IF_ABSENT: the caller has just seen the key free, so storage that may ignore
     * the condition will do. */
    CKPT_PUT_BEST_EFFORT = 1 << 2
};

/* Return anything but CKPT_OK to end the listing with that status. */
typedef int (*ckpt_list_fn)(void *arg, const char *key, uint64_t size);

typedef struct ckpt_backend_ops {
    uint32_t struct_size;

    /* Creates nothing: an address with nothing behind it opens, and has no objects. `address` is
     * whole, with its scheme; `arg` is what was registered. `traits` arrives zeroed but for its
     * `struct_size`: write no field that lies past that. */
    int (*open)(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                const ckpt_call *call);

    /* Called once no other call is running, and never in a forked child. */
    void (*close)(void *self);

    /* Stores the concatenated parts, replacing any object of that key. Readers see all of it or
     * none. On CKPT_OK it survives power loss. Without CKPT_CAP_WRITE, this and remove may be NULL.
     */
    int (*put)(void *self, const char *key, const ckpt_bytes *parts, size_t count, unsigned flags,
               const ckpt_call *call);

    /* Reads `size` bytes at `offset`; fewer, or none, only where the object ends. From get and
     * stat, CKPT_ENOTFOUND must mean that the object is absent now, never that a request failed or
     * a cache was stale. */
    int (*get)(void *self, const char *key, uint64_t offset, void *bytes, size_t size, size_t *got,
               const ckpt_call *call);
    int (*stat)(void *self, const char *key, uint64_t *size, const ckpt_call *call);

    /* Gives the keys that start with `prefix` and sort above `after` ("" for all), in byte order.
     * It includes every put that finished before the call. A failure is an error, never a short
     * list. */
    int (*list)(void *self, const char *prefix, const char *after, ckpt_list_fn found, void *arg,
                const ckpt_call *call);

    /* An absent key counts as removed. */
    int (*remove)(void *self, const char *const *keys, size_t count, const ckpt_call *call);

    /* The rest may be NULL. */

    /* Makes durable an object that is visible, whoever put it. Needed where visible comes first. */
    int (*sync)(void *self, const char *key, const ckpt_call *call);
    int (*free_space)(void *self, uint64_t *bytes, const ckpt_call *call);

    /* Clears what interrupted puts left under `prefix`, if it is at least `age_ms` old. */
    int (*clear_debris)(void *self, const char *prefix, int64_t age_ms, const ckpt_call *call);

    /* Writes one object in pieces; give all four functions or none. Parts are numbered from 0, are
     * put in any order from many threads, and may be put again. Finishing joins the first `count`
     * of them, with the promises of put. upload_end always comes last: it frees `upload`, and
     * discards the parts unless the upload was finished. CKPT_ECONFLICT from finishing says that
     * only a new upload can succeed. */
    int (*upload_begin)(void *self, void **upload, const char *key, const ckpt_call *call);
    int (*upload_part)(void *self, void *upload, uint32_t number, const ckpt_bytes *parts,
                       size_t count, const ckpt_call *call);
    int (*upload_finish)(void *self, void *upload, uint32_t count, unsigned flags,
                         const ckpt_call *call);
    void (*upload_end)(void *self, void *upload, const ckpt_call *call);

    /* Gives a number that changes when the object is replaced by other bytes. A store's objects
     * never are, but a plain one may be while it is imported. */
    int (*version)(void *self, const char *key, uint64_t *version, const ckpt_call *call);

    /* As open, for the address of a plain file or folder that is to be read. It opens a place that
     * holds it and its neighbours, and gives its key there, or "" for that place itself. The key
     * lasts until close. Without this, open is given the address less its last segment. */
    int (*open_around)(void **self, ckpt_backend_traits *traits, const char **key,
                       const char *address, void *arg, const ckpt_call *call);

    /* Nonzero if the address is well-formed. It does no I/O. */
    unsigned (*accepts)(const char *address, void *arg);

    /* Brings a whole object into the backend's cache on this host, checks it, and gives its file.
     * The text lasts until close. */
    int (*fetch)(void *self, const char *key, const char **path, const ckpt_call *call);

    /* Nonzero if the cache has a copy, good or bad. With CKPT_CAP_FILESYSTEM, if the kernel has all
     * of it in memory. */
    unsigned (*is_cached)(void *self, const char *key);

    /* Where storage keeps what is removed or replaced: the size of that, under these prefixes. */
    int (*old_version_bytes)(void *self, const char *const *prefixes, size_t count, uint64_t *bytes,
                             const ckpt_call *call);

    /* May write a line into `text`, which starts empty, on what a job's owner should change about
     * this storage. It is asked once, with a short deadline, when a job opens a store to write. */
    void (*advise)(void *self, char *text, size_t size, const ckpt_call *call);
} ckpt_backend_ops;

#define CKPT_BACKEND_OPS_INIT CKPT_STRUCT_INIT(ckpt_backend_ops)

/* Serves addresses that start with "SCHEME://" by `ops`, which is copied. A scheme that is taken
 * gives CKPT_EEXISTS. */
CKPT_API int ckpt_backend_register(const char *scheme, const ckpt_backend_ops *ops, void *arg);

/* Stores that are open keep their backend, whose `arg` must outlive them. */
CKPT_API int ckpt_backend_unregister(const char *scheme);

/* The functions registered for a scheme ("file" for plain paths), for a backend that wraps another.
 * `ops` starts as CKPT_BACKEND_OPS_INIT, and `arg` may be NULL. */
CKPT_API int ckpt_backend_find(ckpt_backend_ops *ops, void **arg, const char *scheme);

#ifdef __cplusplus
}
#endif
#endif
