/* Repositories on the Hugging Face Hub, read-only: hf://[datasets/|spaces/]ORG/REPO[@REV][/PATH].
 *
 * Opening pins the revision to a commit and lists its files, so a later push changes nothing that
 * a reader sees. Passing errors are retried here. All functions are thread-safe. */
#ifndef BACKENDS_HUB_HUB_H
#define BACKENDS_HUB_HUB_H

#include "base/memory.h"
#include "base/system.h"

#include <chunkpoint/backend.h>

/* Serves a repository's files, and a store that was uploaded to one. */
extern const ckpt_backend_ops hub_ops;

struct hub_repo;

struct hub_file {
    const char *path; /* from the top of the repository */
    uint64_t size;
};

/* Whether "hf://" before this text would give a well-formed address. */
bool hub_is_bare_address(const char *text);

int hub_open(struct hub_repo **out, const char *address, int64_t timeout_ms,
             const cancel_flag *cancel);
void hub_close(struct hub_repo *repo);

/* The address's PATH, or "". */
const char *hub_path(const struct hub_repo *repo);

/* The address without it. */
const char *hub_name(const struct hub_repo *repo);

/* These know at least the files at or below PATH, and if that is a file, those beside it. */
struct hub_file *hub_find(const struct hub_repo *repo, const char *path); /* NULL if absent */
int hub_list(const struct hub_repo *repo, const char *prefix, ckpt_list_fn found, void *arg);

/* Whether HF_HUB_OFFLINE is set, and whether the cache has no copy of a file, good or bad. */
bool hub_is_offline(const struct hub_repo *repo);
bool hub_cache_lacks(const struct hub_repo *repo, const struct hub_file *file);

/* Where the cache has it, after hub_download. */
const char *hub_cached_path(struct hub_file *file);

/* These two use a cached file only once all of it has passed its checksum. One that fails is
 * downloaded again, or offline gives CKPT_EIO. */

/* Reads a range that lies inside the file: from the cache if the file is there, else by itself. */
int hub_read(struct hub_repo *repo, struct hub_file *file, uint64_t offset, void *bytes,
             size_t size, const cancel_flag *cancel);

/* Brings a whole file into the cache, unless it fails its checksum. `arrived`, which may be NULL,
 * has grown by the file's size on success. */
int hub_download(struct hub_repo *repo, struct hub_file *file, _Atomic uint64_t *arrived,
                 const cancel_flag *cancel);

#endif
