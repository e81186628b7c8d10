/* The POSIX backend's table, and its operations on files that are already in place. */
#include "backends/posix/posix.h"

#include "backends/posix/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int posix_open(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                      const ckpt_call *call)
{
    (void)arg;
    (void)call;
    struct posix_store *store = mem_alloc(1, sizeof *store);
    if (!store)
        return CKPT_ENOMEM;
    int rc = path_of_address(store->root, address);
    if (rc == CKPT_OK)
        rc = filesystem_examine(store);
    if (rc != CKPT_OK) {
        mem_free(store);
        return rc;
    }
    pthread_mutex_init(&store->lock, NULL);
    traits->caps = CKPT_CAP_WRITE | CKPT_CAP_FILESYSTEM;
    traits->alignment = DIRECT_ALIGNMENT;
    traits->concurrency = store->local ? 4 : 8;
    traits->address = store->root;
    traits->local_folder = store->local ? store->root : NULL;
    /* Sites purge their shared scratch filesystems, some after as little as three weeks. */
    traits->reuse_ms = store->local ? 0 : INT64_C(14) * 24 * 60 * 60 * 1000;
    *self = store;
    return CKPT_OK;
}

static void posix_close(void *self)
{
    struct posix_store *store = self;
    folder_forget_all(store);
    pthread_mutex_destroy(&store->lock);
    mem_free(store);
}

struct object_file {
    char path[PATH_MAX];
    int fd;
    uint64_t size;
};

/* Only regular files are objects. O_NONBLOCK keeps a stray pipe from hanging us. */
static int open_object(struct object_file *file, const struct posix_store *store, const char *key)
{
    TRY(path_join(file->path, store->root, key));
    /* NFS asks its server at each open. SMB would go on giving a file that has been replaced. */
    struct statx fresh;
    if (store->on_smb)
        statx(AT_FDCWD, file->path, AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &fresh);
    file->fd = path_open(store, file->path, O_RDONLY | O_NONBLOCK);
    if (file->fd < 0)
        return fail_errno(errno, "cannot read %s", file->path);
    /* And it would keep the file open past our close, for the next open to use, unless it has seen
     * a call about locks. This one changes nothing. */
    if (store->on_smb)
        fcntl(file->fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    struct stat info;
    int rc = CKPT_OK;
    if (fstat(file->fd, &info) != 0)
        rc = fail_errno(errno, "cannot read %s", file->path);
    else if (!S_ISREG(info.st_mode))
        rc = fail(CKPT_ENOTFOUND, "cannot read %s: it is not a regular file", file->path);
    else
        file->size = (uint64_t)info.st_size;
    if (rc != CKPT_OK)
        close(file->fd);
    return rc;
}

static int posix_get(void *self, const char *key, uint64_t offset, void *bytes, size_t size,
                     size_t *got, const ckpt_call *call)
{
    struct object_file file = {0};
    TRY(open_object(&file, self, key));
    int rc = transfer_read(file.fd, file.path, file.size, offset, bytes, size, got, call);
    close(file.fd);
    return rc;
}

static int posix_stat(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    (void)call;
    struct object_file file = {0};
    TRY(open_object(&file, self, key));
    close(file.fd);
    *size = file.size;
    return CKPT_OK;
}

static unsigned posix_is_cached(void *self, const char *key)
{
    struct object_file file = {0};
    if (open_object(&file, self, key) != CKPT_OK)
        return false;
    bool is_cached = transfer_is_cached(file.fd, 0, file.size);
    close(file.fd);
    return is_cached;
}

static int remove_object(const struct posix_store *store, const char *key)
{
    char path[PATH_MAX];
    TRY(path_join(path, store->root, key));
    /* Looking first keeps a remembered absence from sparing the file. */
    int fd = store->local ? -1 : path_open(store, path, O_PATH);
    if (fd >= 0)
        close(fd);
    if (unlink(path) != 0 && !errno_is_absence(errno) && errno != EISDIR)
        return fail_errno(errno, "cannot remove %s", path);
    folder_prune(store, key);
    return CKPT_OK;
}

/* One file that cannot be removed must not keep the others' space. */
static int posix_remove(void *self, const char *const *keys, size_t count, const ckpt_call *call)
{
    TRY(filesystem_check_trusted(self));
    struct failure first = {0};
    for (size_t i = 0; i < count; i++) {
        TRY(ckpt_call_check(call));
        failure_keep(&first, remove_object(self, keys[i]));
    }
    return failure_raise(&first);
}

static int sync_name(struct posix_store *store, const char *key, const char *path)
{
    char folder[PATH_MAX];
    path_split(folder, path);
    int fd = path_open(store, folder, O_RDONLY | O_DIRECTORY);
    int rc = fd >= 0 && sync_descriptor(fd) == 0 ? folder_sync_parents(store, fd, key)
                                                 : fail_errno(errno, "cannot sync %s", folder);
    if (fd >= 0)
        close(fd);
    return rc;
}

/* A put syncs the contents before it gives the name, but a store may have come by `cp`. */
static int posix_sync(void *self, const char *key, const ckpt_call *call)
{
    (void)call;
    struct object_file file = {0};
    TRY(open_object(&file, self, key));
    int rc = sync_descriptor(file.fd) == 0 ? sync_name(self, key, file.path)
                                           : fail_errno(errno, "cannot sync %s", file.path);
    close(file.fd);
    return rc;
}

static int posix_free_space(void *self, uint64_t *bytes, const ckpt_call *call)
{
    (void)call;
    struct statfs info;
    TRY(filesystem_describe(self, &info));
    *bytes = info.f_blocks == 0 ? UINT64_MAX : info.f_bavail * (uint64_t)info.f_frsize;
    return CKPT_OK;
}

const ckpt_backend_ops posix_ops = {
    .struct_size = sizeof posix_ops,
    .open = posix_open,
    .close = posix_close,
    .put = posix_put,
    .get = posix_get,
    .stat = posix_stat,
    .list = posix_list,
    .remove = posix_remove,
    .sync = posix_sync,
    .free_space = posix_free_space,
    .clear_debris = posix_clear_debris,
    .is_cached = posix_is_cached,
};
