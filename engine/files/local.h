/* What sources and destinations on a local filesystem share: addresses, listings, descriptors. */
#ifndef ENGINE_FILES_LOCAL_H
#define ENGINE_FILES_LOCAL_H

#include "base/system.h"
#include "engine/formats/paths.h"

/* Whether the address is a path or a file:// URL. */
bool local_is_address(const char *address);

/* The path that such an address spells. */
int local_path(char **path, struct arena *arena, const char *address);

/* Cuts `path` down to the deepest folder on its way that exists, "" or with a final slash, and
 * opens that. Gives -1 with errno set on failure. */
int local_open_deepest(char *path);

/* Makes a file or folder below `root` durable. Returns an errno value. */
int local_sync(int root, const char *path, bool folder);

/* Appends the names in a folder below `root` ("" for `root` itself), sorted. On failure the
 * message is the bare cause. */
int local_list(struct path_list *names, struct arena *arena, int root, const char *folder);

enum {
    DESCRIPTOR_SLOTS = 16
};

/* The most recently used files below one folder stay open, which keeps the kernel's read-ahead. */
struct descriptor_cache {
    int root, flags;
    pthread_mutex_t lock;
    struct descriptor_slot {
        const char *path; /* compared as a pointer */
        int fd;
        unsigned users;
        uint64_t used_at;
    } slots[DESCRIPTOR_SLOTS];
    uint64_t clock;
    int close_error; /* the first; NFS reports failed writes only then */
};

/* `root` stays the caller's. */
void descriptors_init(struct descriptor_cache *cache, int root, int flags);

/* A descriptor to give back, or -1 with errno set. `path` must outlive the cache. */
int descriptors_take(struct descriptor_cache *cache, const char *path);
void descriptors_give(struct descriptor_cache *cache, int fd);

/* Closes the files, and returns the errno value of the first close that ever failed. */
int descriptors_flush(struct descriptor_cache *cache);
void descriptors_free(struct descriptor_cache *cache);

#endif
