/* What the files of the Hub backend share. */
#ifndef BACKENDS_HUB_INTERNAL_H
#define BACKENDS_HUB_INTERNAL_H

#include "backends/blob.h"
#include "backends/call.h"
#include "backends/http/http.h"
#include "backends/hub/hub.h"

#include <jansson.h>
#include <limits.h>

enum {
    COMMIT_DIGITS = 40,
    SMALL_FILE_BYTES = 1 << 20, /* is always fetched whole, in one request */
    HUB_CONNECTIONS = 8
};

struct hub_address {
    const char *type;     /* "model", "dataset" or "space" */
    const char *id;       /* "ORG/REPO" */
    const char *web_path; /* "ORG/REPO" or "datasets/ORG/REPO" */
    const char *revision, *path;
    const char *name; /* the address without its path */
};

struct hub_settings {
    const char *endpoint, *cache, *ca_bundle;
    const char *token, *token_source; /* NULL without a token */
    bool token_is_in_file;            /* which `token_source` is the path of */
    const char *expired_login;        /* why it was not renewed, if there is no token for that */
    int64_t stall_ms;                 /* 0 if it is not set */
    bool offline;
};

/* Tells a file on disk from its replacement, so that the result of a check is not kept past a
 * change. */
struct file_stamp {
    uint64_t inode, size;
    int64_t seconds, nanoseconds;
};

struct listed_file {
    struct hub_file file;
    /* SHA-256 for a large file, else the Git blob id; the file's name in the cache. NULL if the
     * Hub gave none that is well-formed, as for a gated repository. */
    const char *checksum;
    _Atomic(const char *) cached; /* its place in the cache, once it has been found good there */

    pthread_mutex_t lock; /* held while the file is resolved or checked, and guards the rest */
    char *location;       /* where its bytes are served, often by a URL that expires */
    struct file_stamp good, bad; /* the copies in the cache that last passed and failed */
};

struct hub_repo {
    struct hub_address address;
    struct hub_settings settings;
    const char *top; /* the folder that the backend's keys start from, or "" */
    int64_t timeout_ms;
    struct http_pool *pool;
    const char *folder; /* the repository's, in the cache */
    char commit[COMMIT_DIGITS + 1];
    struct listed_file *files; /* sorted by path */
    size_t file_count;
    char *tree_text; /* a whole listing that the cache lacks, or NULL */

    atomic_bool reached;        /* the Hub has answered once */
    atomic_bool ignores_ranges; /* a range was answered with the whole file */
    atomic_bool noted;          /* the cache has the revision and the listing */

    pthread_mutex_t lock; /* guards `arena` once the repository is open */
    struct arena arena;
};

/* address.c and settings.c */

int hub_address_parse(struct hub_address *out, struct arena *arena, const char *text);
int hub_settings_read(struct hub_settings *out, struct arena *arena);

/* Takes the token from `text`, if that is not blank. */
int hub_settings_keep_token(struct hub_settings *out, struct arena *arena, const char *text,
                            const char *source);

/* login.c */

/* The section of the file stored_tokens that holds one token. Its fields are NULL if absent. */
struct stored_login {
    const char *start, *end; /* within the file's text, after the heading */
    const char *refresh_token, *expires_at;
};

int hub_login_find(struct stored_login *out, struct arena *arena, const char *text,
                   const char *token);

/* Renews a browser login that is about to expire. One that has expired and cannot be renewed is
 * dropped, so that public repositories can still be read. */
int hub_login_renew(struct hub_repo *repo, const cancel_flag *cancel);

/* client.c */

/* Repeats an attempt through passing errors. */
int hub_retry(const struct hub_repo *repo, call_attempt attempt, void *arg,
              const cancel_flag *cancel);

/* Gets a JSON reply, with retries. If there is another page, `url` becomes its URL; else empty. */
int hub_get_json(json_t **out, struct hub_repo *repo, struct buffer *url,
                 const cancel_flag *cancel);

/* Gives `sink` the bytes of a range, in order and once each, going on where a reply was cut. */
int hub_stream(struct hub_repo *repo, struct listed_file *file, uint64_t offset, uint64_t size,
               http_sink sink, void *arg, const cancel_flag *cancel);

/* tree.c */

int hub_pin_and_list(struct hub_repo *repo, const cancel_flag *cancel);

/* cache.c. Every `path` that is written to holds PATH_MAX bytes. */

int hub_cache_path(char *path, const struct hub_repo *repo, const char *part, const char *name);
int hub_cache_snapshot_path(char *path, const struct hub_repo *repo, const char *name);

enum cache_state {
    CACHE_ABSENT,
    CACHE_DAMAGED,
    CACHE_GOOD /* and `cached` is set */
};

/* Looks for a copy of the file that passes its checksum. Each copy is hashed once. */
int hub_cache_find(enum cache_state *state, struct hub_repo *repo, struct listed_file *file,
                   const cancel_flag *cancel);

/* Takes note of a blob that a download has just checked, and still has open. */
int hub_cache_adopt(struct hub_repo *repo, struct listed_file *file, const char *blob, int fd);

/* Makes the folders above `path`. */
int hub_cache_make_parents(const char *path);
int hub_cache_failure(int error, const char *path);

/* Takes the lock that huggingface_hub takes for a blob. `*fd` is -1 where there are no locks. */
int hub_cache_lock(int *fd, const struct hub_repo *repo, const struct listed_file *file,
                   const cancel_flag *cancel);
int hub_cache_lock_path(int *fd, const char *path, const cancel_flag *cancel);
void hub_cache_unlock(int fd);

/* Reads at most size - 1 bytes of a file as text without surrounding space. Returns an errno value.
 */
int hub_read_text(char *text, size_t size, const char *path);

#endif
