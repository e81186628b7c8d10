/* What the files of the POSIX backend share. */
#ifndef BACKENDS_POSIX_INTERNAL_H
#define BACKENDS_POSIX_INTERNAL_H

#include "backends/mount.h"
#include "backends/path.h"
#include "backends/sharing.h"
#include "base/memory.h"

#include <chunkpoint/backend.h>
#include <limits.h>
#include <pthread.h>
#include <sys/types.h>
#include <sys/vfs.h>

#define WHAT_TO_DO_INSTEAD                                                                      \
    "Give a bucket's s3:// address in place of its mount, or keep the store on a disk, NFS or " \
    "Lustre and export to here"

enum {
    DIRECT_ALIGNMENT = 4096,
    DIRECT_SMALLEST = 256 * KIB, /* below this, the page cache costs little */
    SLICE_BYTES = 32 * MIB,      /* moved between two looks at the deadline */
    DURABLE_FOLDERS = 12
};

/* A folder whose own name, and its parents' names, are known to be on disk. It is held open so
 * that a folder made later cannot take its inode number and be mistaken for it. */
struct durable_folder {
    int fd;
    dev_t device;
    ino_t inode;
    uint64_t last_use; /* 0 in a free slot */
};

struct posix_store {
    char root[PATH_MAX]; /* absolute, with no symbolic links */
    bool local, on_smb;
    char untrusted_type[MOUNT_TYPE_BYTES]; /* of a FUSE mount that is only read, or empty */

    pthread_mutex_t lock; /* guards the rest */
    struct durable_folder durable[DURABLE_FOLDERS];
    uint64_t uses;
};

/* filesystem.c. It is the one that holds the store, or will once that is made. */

int filesystem_examine(struct posix_store *store); /* fills in what the store knows of it */
int filesystem_describe(const struct posix_store *store, struct statfs *info);

/* Comes before every change. A refusal is that of a read-only disk, which readers put up with. */
int filesystem_check_trusted(const struct posix_store *store);

/* path.c. Every `path` that is written to holds PATH_MAX bytes. */

int path_of_address(char *path, const char *address);

/* As open(2), but never gives ENOENT merely because a network filesystem remembers an absence. */
int path_open(const struct posix_store *store, const char *path, int flags);

/* Makes the next lookup of a missing name as good as the server's. Returns 0, or -1 and errno. */
int path_forget_absence(int folder, const char *name);

bool errno_is_absence(int error);

/* folder.c */

/* Opens a folder, making it and its parents if need be. As open(2). */
int folder_make(const struct posix_store *store, const char *path);

/* Makes durable the name of `fd`, the folder that holds `key`, and of each folder above it. */
int folder_sync_parents(struct posix_store *store, int fd, const char *key);
void folder_forget_all(struct posix_store *store);

/* Removes the folders on the way to `key` that are empty, apart from the top-level one. */
void folder_prune(const struct posix_store *store, const char *key);

/* transfer.c */

int transfer_write(int fd, const char *path, const ckpt_bytes *parts, size_t count,
                   const ckpt_call *call);
int transfer_read(int fd, const char *path, uint64_t file_size, uint64_t offset, void *bytes,
                  size_t size, size_t *got, const ckpt_call *call);

/* False too where the kernel cannot tell. */
bool transfer_is_cached(int fd, uint64_t offset, uint64_t size);

/* reserve.c */

void reserve_refill(const struct posix_store *store);
bool reserve_spend(const struct posix_store *store); /* false once nothing is left */

/* put.c and list.c */

int posix_put(void *self, const char *key, const ckpt_bytes *parts, size_t count, unsigned flags,
              const ckpt_call *call);
int posix_list(void *self, const char *prefix, const char *after, ckpt_list_fn found, void *arg,
               const ckpt_call *call);
int posix_clear_debris(void *self, const char *prefix, int64_t age_ms, const ckpt_call *call);

#endif
