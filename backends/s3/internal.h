/* What the files of the S3 backend share. */
#ifndef BACKENDS_S3_INTERNAL_H
#define BACKENDS_S3_INTERNAL_H

#include "backends/call.h"
#include "backends/s3/checksum.h"
#include "backends/s3/credentials.h"
#include "backends/s3/options.h"
#include "backends/s3/xml.h"
#include "base/system.h"

/* The start of the names of the objects that test the server. Listings leave them out. */
#define S3_PROBE ".chunkpoint-probe-"

enum {
    S3_RETRY_MS = 120000,
    S3_SMALL_BODY = 1 << 20 /* up to here, the work of a checksum is of no account */
};

/* What the server does with If-None-Match. */
enum s3_conditions {
    CONDITIONS_UNTRIED,
    CONDITIONS_KEPT,
    CONDITIONS_IGNORED,
    CONDITIONS_REFUSED
};

struct s3_store {
    pid_t owner;
    struct aws_settings settings; /* its memory holds the strings here */
    const char *address, *bucket;
    const char *root; /* what precedes every key: empty, or ending in a slash */
    struct http_pool *pool;
    struct aws_credentials credentials;
    struct s3_options options;
    atomic_bool has_answered, probing, probes_cleared;
    _Atomic enum s3_conditions conditions;
    atomic_bool probe_had_version; /* so that verdict holds for a versioned bucket */
    atomic_bool checksums_probed, keeps_checksums;
    atomic_bool wants_checksums; /* on every body, as under Object Lock */
    atomic_bool shows_versions;  /* a reply has told that the bucket keeps versions */

    pthread_mutex_t lock;
    struct aws_region region;
};

/* One request and its reply. Set what is asked, leave the rest zero, and free it after sending. */
struct s3_exchange {
    const char *verb; /* for messages: "cannot VERB s3://..." */
    const char *key;  /* below the root; NULL addresses the bucket */
    struct aws_pair query[AWS_MOST_PAIRS];
    struct aws_pair headers[2];  /* beside the checksum and those of the store's options */
    struct http_request http;    /* the method, the body, and the range to read */
    const char *expects;         /* the root element of a good reply, if that is XML */
    struct s3_checksum checksum; /* a PUT gets one by itself, if it needs one */
    bool is_unsigned;            /* its body is guarded by that checksum alone */
    bool creates_object;         /* so that it takes the encryption and the storage class */
    bool puts_object;            /* whole, so that it can be sent again */

    struct http_response response;
    const struct xml_node *xml;
    const char *code; /* of the server's error, or "" */
    struct arena arena;
};

/* Signs and sends, following the bucket to its region and renewing expired credentials. An error
 * from the server, even one inside a 200, becomes a status with a message. */
int s3_send(struct s3_store *store, struct s3_exchange *exchange, const ckpt_call *call);
void s3_exchange_free(struct s3_exchange *exchange);

/* Sends, then frees the exchange. */
int s3_do(struct s3_store *store, struct s3_exchange *exchange, const ckpt_call *call);

/* Whether the error's code says that other keys may be accepted. */
bool s3_new_keys_may_help(const char *code);

/* The status and message for one of S3's errors. `keys` are those that signed, or NULL. */
int s3_explain(const struct s3_store *store, int http_status, const struct xml_node *error,
               const struct aws_keys *keys);

/* A write that failed for a passing reason after it reached the server may have been applied. */
int s3_mark_in_doubt(const struct s3_exchange *exchange, int status);

/* Asks for an object's first byte. Unlike HEAD, that gets an error that says what is wrong. */
int s3_peek(struct s3_store *store, struct s3_exchange *exchange, const char *key,
            const ckpt_call *call);

int s3_stat(void *self, const char *key, uint64_t *size, const ckpt_call *call);
int s3_version(void *self, const char *key, uint64_t *version, const ckpt_call *call);
int s3_get(void *self, const char *key, uint64_t offset, void *bytes, size_t size, size_t *got,
           const ckpt_call *call);

/* CKPT_EUNSUPPORTED unless the server is seen to refuse a conditional write. */
int s3_check_conditions(struct s3_store *store, const ckpt_call *call);

/* Whether the server is seen to refuse a wrong CRC-32C. */
bool s3_keeps_checksums(struct s3_store *store, const ckpt_call *call);

/* The request that writes a whole object. */
struct s3_exchange s3_put_exchange(const char *key, const ckpt_bytes *parts, size_t count,
                                   bool if_absent);

/* Repeats one step of a call through passing errors, for up to `retry_ms`. */
int s3_retry(call_attempt attempt, void *arg, int64_t retry_ms, const ckpt_call *call);

int s3_put(void *self, const char *key, const ckpt_bytes *parts, size_t count, unsigned flags,
           const ckpt_call *call);
int s3_remove(void *self, const char *const *keys, size_t count, const ckpt_call *call);
int s3_list(void *self, const char *prefix, const char *after, ckpt_list_fn found, void *arg,
            const ckpt_call *call);
int s3_clear_debris(void *self, const char *prefix, int64_t age_ms, const ckpt_call *call);

/* Adds the sizes of the versions under `prefix` that are no longer current. */
int s3_add_old_versions(struct s3_store *store, const char *prefix, uint64_t *bytes,
                        const ckpt_call *call);
int s3_old_version_bytes(void *self, const char *const *prefixes, size_t count, uint64_t *bytes,
                         const ckpt_call *call);
void s3_advise_on_versions(struct s3_store *store, char *text, size_t size, const ckpt_call *call);

int s3_upload_begin(void *self, void **out, const char *key, const ckpt_call *call);
int s3_upload_part(void *self, void *handle, uint32_t number, const ckpt_bytes *parts, size_t count,
                   const ckpt_call *call);
int s3_upload_finish(void *self, void *handle, uint32_t count, unsigned flags,
                     const ckpt_call *call);
void s3_upload_end(void *self, void *handle, const ckpt_call *call);
int s3_upload_abort(struct s3_store *store, const char *key, const char *id, const ckpt_call *call);

/* Puts `size` bytes as an upload of several parts. */
int s3_put_in_parts(struct s3_store *store, const char *key, const ckpt_bytes *parts, size_t count,
                    uint64_t size, const ckpt_call *call);

#endif
