/* The files that an import reads and an export writes. Nothing else in either knows where they
 * live: on a disk, in a backend's objects or on the Hub. Paths are relative, and messages name the
 * file as the user would.
 *
 * Reads and writes may come from many threads, and keep few descriptors open. */
#ifndef ENGINE_FILES_FILES_H
#define ENGINE_FILES_FILES_H

#include "base/system.h"
#include "engine/formats/paths.h"

#define HUB_SCHEME "hf://"

bool address_is_hub(const char *address);

struct file_source;

struct source_file {
    struct file_source *owner;
    const char *path;
    uint64_t size;
    bool executable;
    bool unavailable;         /* the Hub's cache lacks it, and we are offline */
    uint64_t version;         /* of a local file: changes when the file does */
    struct linked_blob *blob; /* of a local file that leads into the Hub's cache */
    struct remote_file *remote;
};

struct source_listing {
    const char *root; /* what goes before a path to show it: "" or "models/gpt2/" */
    const char *name; /* of the file or folder that was opened */
    bool is_folder;   /* otherwise the first file is the one that was opened */
    bool is_remote, is_hub;
    bool has_cache;                /* its backend keeps whole files on this host */
    VEC(struct source_file) files; /* a folder's are sorted by path */
    struct path_list empty_folders, skipped;
};

struct source_options {
    const char *store; /* the address of a store: its folder is skipped */
    bool skip_git;
    const cancel_flag *cancel; /* for all that takes no flag of its own */
    int64_t timeout_ms;
};

/* Lists a file, or a folder with all below it, following links. */
int source_open(struct file_source **out, const char *address,
                const struct source_options *options);
const struct source_listing *source_list(const struct file_source *source);

/* The names in one folder of an open source, whose path ends in a slash. It does no I/O. Its files
 * cannot be read, and it is closed before `whole`. */
int source_open_names(struct file_source **out, const struct file_source *whole,
                      const char *folder);

/* For a source that outlives the operation that opened it. */
void source_set_cancel(struct file_source *source, const cancel_flag *cancel);

/* Gives NULL if the file is absent. If the source is one file, this lists a neighbour of it too,
 * and earlier pointers to files become invalid. */
int source_find(const struct source_file **file, struct file_source *source, const char *path);

typedef bool (*source_filter)(const void *arg, const struct source_file *file);

/* Takes the files that match out of the listing, and appends their paths to `dropped`. */
int source_drop(struct path_list *dropped, struct file_source *source, source_filter matches,
                const void *arg);

/* Fails if the file is no longer as it was listed, or is a blob of the Hub's cache that does not
 * match its name. Of an object, only the read that completes what was expected can tell for sure;
 * after other reads, call source_confirm. */
int source_read(const struct source_file *file, uint64_t offset, void *bytes, size_t size,
                const cancel_flag *cancel);
int source_confirm(const struct source_file *file, const cancel_flag *cancel);
void source_close(struct file_source *source);

/* The rest hides the latency of a network, and costs a local source nothing. */

/* Reads part of a header, on one thread at a time. A remote file's start is kept. */
int source_read_start(const struct source_file *file, uint64_t offset, void *bytes, size_t size);

/* Fetches in parallel the starts of the files that match. */
int source_prefetch_headers(struct file_source *source, source_filter matches, const void *arg);

/* Where progress is counted. */
struct source_meter {
    _Atomic uint64_t *done_bytes, *total_bytes;
    const cancel_flag *cancel;
};

/* Downloads Hub files into the cache and checks them, and the starts that were read before. */
int source_download(const struct source_file *const *files, size_t count,
                    const struct source_meter *meter);

/* Gives a local path that lasts as long as the source: the file's own, its place in the Hub's
 * cache, or a copy under TMPDIR. For one thread at a time. */
int source_fetch(const char **local, const struct source_file *file,
                 const struct source_meter *meter);

/* Announces that a file will be read once from `offset` to its end, after those announced before.
 * Objects are then fetched ahead of the reads, from the first read on. */
int source_expect(const struct source_file *file, uint64_t offset);

struct file_destination;

struct destination_file {
    const char *path; /* "" for the destination itself, which is then the only file */
    uint64_t size;
    bool executable;
    bool is_folder; /* an empty one */
};

struct destination_options {
    /* Must outlive the destination; they appear in this order. */
    const struct destination_file *files;
    size_t count;
    bool overwrite;
    /* Whether a file that is there already, in a folder that gets a new one, has to go as well. */
    int (*is_stale)(bool *stale, void *arg, const char *path);
    void *is_stale_arg;
    const cancel_flag *cancel;
    int64_t timeout_ms;
    /* May refuse the replacing or removing of a file on disk, which it is given the path of. */
    int (*check_replace)(void *arg, const char *path);
    void *check_replace_arg;
};

/* Whether the address is a folder already, or is spelled as one. */
bool destination_is_folder(const char *address);

/* Checks that nothing is in the way, and makes room for the files under temporary names. */
int destination_open(struct file_destination **out, const char *address,
                     const struct destination_options *options);
int destination_write(struct file_destination *destination, const struct destination_file *file,
                      uint64_t offset, const void *bytes, size_t size);

/* Each byte is written once. Writes may come in any order within a window of this many bytes, and
 * the windows go through the files in order. UINT64_MAX if the order is free. */
uint64_t destination_window_bytes(const struct file_destination *destination);

/* Makes the files durable, then gives them their names. */
int destination_commit(struct file_destination *destination);

/* Without a commit, this removes all that was made. */
void destination_close(struct file_destination *destination);

#endif
