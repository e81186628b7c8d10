/* Storage as the engine uses it: the backend that an address names, with deadlines and retries.
 *
 * Every call may take up to the timeout given at open. A passing error is retried with backoff; one
 * that persists comes back as CKPT_EIO or CKPT_ETIMEDOUT, never as CKPT_ETEMPORARY. All functions
 * are thread-safe, and keep the contracts of <chunkpoint/backend.h>. */
#ifndef BACKENDS_STORAGE_H
#define BACKENDS_STORAGE_H

#include "backends/part_size.h"
#include "base/buffer.h"
#include "base/system.h"

#include <chunkpoint/backend.h>

struct storage;

int storage_open(struct storage **out, const char *address, int64_t timeout_ms);
int64_t storage_timeout_ms(const struct storage *storage);
void storage_close(struct storage *storage);

/* For reading a plain file or folder, where the backend has open_around. */
bool storage_opens_around(const char *address);
int storage_open_around(struct storage **out, const char **key, const char *address,
                        int64_t timeout_ms, const cancel_flag *cancel);

/* Whether a backend serves the address and finds it well-formed. It does no I/O. */
bool storage_accepts(const char *address);

/* With the defaults filled in; `address` is never NULL. */
const ckpt_backend_traits *storage_traits(const struct storage *storage);

/* CKPT_ETIMEDOUT if some thread's call is well past its deadline, as one on a dead NFS mount can
 * be: no backend can interrupt a system call. */
int storage_check_stuck(struct storage *storage);

/* How many attempts at a call have had to be repeated so far. */
uint64_t storage_retries(struct storage *storage);

/* From now on, deletions succeed and do nothing, and writes are refused. */
void storage_make_dry(struct storage *storage);

/* CKPT_EACCESS if the backend is read-only. It does no I/O. */
int storage_check_writable(const struct storage *storage);

/* After any failure of a put-if-absent, CKPT_EEXISTS included, the object there may be the caller's
 * own from an attempt whose reply was lost: read it to find out. */
int storage_put(struct storage *storage, const char *key, const ckpt_bytes *parts, size_t count,
                unsigned flags, const cancel_flag *cancel);

int storage_get(struct storage *storage, const char *key, uint64_t offset, void *bytes, size_t size,
                size_t *got, const cancel_flag *cancel);

/* Replaces the contents of `out` with a whole object, in one read if it is no larger than
 * `size_hint` (0 if unknown). One larger than `limit` gives CKPT_ELIMIT. */
int storage_get_all(struct storage *storage, const char *key, uint64_t size_hint, uint64_t limit,
                    struct buffer *out, const cancel_flag *cancel);

int storage_stat(struct storage *storage, const char *key, uint64_t *size,
                 const cancel_flag *cancel);

/* Changes when the object does. Where the backend keeps no versions, it is the size. */
int storage_version(struct storage *storage, const char *key, uint64_t *version,
                    const cancel_flag *cancel);

/* Needs CKPT_CAP_CACHE. `arrived`, which may be NULL, grows as the backend counts bytes. */
int storage_fetch(struct storage *storage, const char *key, const char **path,
                  _Atomic uint64_t *arrived, const cancel_flag *cancel);

/* Whether the backend is offline, and its cache lacks the object. */
bool storage_is_out_of_reach(struct storage *storage, const char *key);

/* A retried listing goes on after the last key given, so `found` sees each key once. One that has
 * given keys gets a new deadline and new retries, so a large store is not taken for a failing one.
 */
int storage_list(struct storage *storage, const char *prefix, const char *after, ckpt_list_fn found,
                 void *arg, const cancel_flag *cancel);

int storage_remove(struct storage *storage, const char *const *keys, size_t count,
                   const cancel_flag *cancel);
int storage_sync(struct storage *storage, const char *key, const cancel_flag *cancel);

/* UINT64_MAX where the backend has no limit to report. */
int storage_free_space(struct storage *storage, uint64_t *bytes, const cancel_flag *cancel);

/* What storage keeps of removed and replaced objects under these prefixes; 0 for most. */
int storage_old_version_bytes(struct storage *storage, const char *const *prefixes, size_t count,
                              uint64_t *bytes, const cancel_flag *cancel);

/* True, with a line in `text`, if the backend has advice. Only the first call asks it. */
bool storage_take_advice(struct storage *storage, char *text, size_t size);

int storage_clear_debris(struct storage *storage, const char *prefix, int64_t age_ms,
                         const cancel_flag *cancel);

/* One object written in pieces, for those too large to hold in memory. Nothing shows until it is
 * finished. A backend without uploads gives CKPT_EUNSUPPORTED. */
struct storage_upload;

int storage_upload_begin(struct storage_upload **out, struct storage *storage, const char *key,
                         const cancel_flag *cancel);

/* Parts are numbered from 0, and may be put in any order from many threads. */
int storage_upload_part(struct storage_upload *upload, uint32_t number, const ckpt_bytes *parts,
                        size_t count, const cancel_flag *cancel);

/* Joins parts 0 to count - 1, at least one. `flags` are those of storage_put. */
int storage_upload_finish(struct storage_upload *upload, uint32_t count, unsigned flags,
                          const cancel_flag *cancel);

/* Frees the upload, aborting it unless it was finished. Keeps this thread's message. NULL is fine.
 */
void storage_upload_close(struct storage_upload *upload);

/* Whether reading all of an object would wait for no device. False if that cannot be told. */
bool storage_is_in_memory(struct storage *storage, const char *key);

#endif
