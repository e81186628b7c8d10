/* Making, syncing and pruning the folders that hold objects.
 *
 * A file survives power loss only if every name on the way to it does. Whoever made a folder may
 * not have synced it yet, so each handle syncs the whole way up once, and remembers that. */
#include "backends/posix/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The store's own folder, and those above it, are made before there is any sharing. */
static int make_if_absent(const struct posix_store *store, const char *path)
{
    if (access(path, F_OK) == 0)
        return 0;
    struct sharing sharing = sharing_of(store->root);
    return sharing_create(&sharing, path, S_IFDIR) == 0 || errno == EEXIST ? 0 : -1;
}

int folder_make(const struct posix_store *store, const char *path)
{
    int fd = path_open(store, path, O_RDONLY | O_DIRECTORY);
    if (fd >= 0 || errno != ENOENT)
        return fd;
    char partial[PATH_MAX];
    memcpy(partial, path, strlen(path) + 1);
    for (char *end = partial; *end;) {
        end = strchrnul(end + 1, '/');
        char next = *end;
        *end = '\0';
        if (make_if_absent(store, partial) != 0)
            return -1;
        *end = next;
    }
    return path_open(store, path, O_RDONLY | O_DIRECTORY);
}

static struct durable_folder *find_durable(struct posix_store *store, const struct stat *info)
{
    for (struct durable_folder *slot = store->durable; slot < store->durable + DURABLE_FOLDERS;
         slot++)
        if (slot->last_use && slot->device == info->st_dev && slot->inode == info->st_ino)
            return slot;
    return NULL;
}

static bool is_durable(struct posix_store *store, const struct stat *info)
{
    pthread_mutex_lock(&store->lock);
    struct durable_folder *slot = find_durable(store, info);
    if (slot)
        slot->last_use = ++store->uses;
    pthread_mutex_unlock(&store->lock);
    return slot != NULL;
}

static void forget(struct durable_folder *slot)
{
    if (slot->last_use)
        close(slot->fd);
    slot->last_use = 0;
}

static void remember(struct posix_store *store, int fd, const struct stat *info)
{
    pthread_mutex_lock(&store->lock);
    int held = find_durable(store, info) ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (held >= 0) {
        struct durable_folder *oldest = store->durable;
        for (size_t i = 1; i < DURABLE_FOLDERS; i++)
            if (store->durable[i].last_use < oldest->last_use)
                oldest = &store->durable[i];
        forget(oldest);
        *oldest = (struct durable_folder){held, info->st_dev, info->st_ino, ++store->uses};
    }
    pthread_mutex_unlock(&store->lock);
}

void folder_forget_all(struct posix_store *store)
{
    for (size_t i = 0; i < DURABLE_FOLDERS; i++)
        forget(&store->durable[i]);
}

/* `depth` counts from the store's root, and is negative above it. Returns an errno value. */
static int sync_upwards(struct posix_store *store, int fd, const struct stat *info, int depth)
{
    if (is_durable(store, info))
        return 0;
    int error = 0;
    struct stat above;
    int parent = openat(fd, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (parent < 0 || fstat(parent, &above) != 0) {
        /* A folder that we may only pass through was not made by a writer of this store. */
        error = errno == EACCES && depth <= 0 ? 0 : errno;
    } else if (above.st_dev == info->st_dev && above.st_ino != info->st_ino) {
        error =
            sync_descriptor(parent) == 0 ? sync_upwards(store, parent, &above, depth - 1) : errno;
    }
    if (parent >= 0)
        close(parent);
    if (error == 0 && depth >= 0)
        remember(store, fd, info);
    return error;
}

int folder_sync_parents(struct posix_store *store, int fd, const char *key)
{
    int depth = 0;
    for (const char *c = key; *c; c++)
        depth += *c == '/';
    struct stat info;
    int error = fstat(fd, &info) == 0 ? sync_upwards(store, fd, &info, depth) : errno;
    if (error == 0)
        return CKPT_OK;
    return fail_errno(error, "cannot sync the folders above %s/%s", store->root, key);
}

void folder_prune(const struct posix_store *store, const char *key)
{
    char path[PATH_MAX];
    if (path_join(path, store->root, key) != CKPT_OK)
        return;
    const char *top_end = strchrnul(path + strlen(path) - strlen(key), '/');
    for (char *slash; (slash = strrchr(path, '/')) > top_end;) {
        *slash = '\0';
        if (rmdir(path) != 0 && errno != ENOENT)
            break;
    }
}
