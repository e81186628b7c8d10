/* Addresses, folder listings and a bounded cache of descriptors. */
#include "engine/files/local.h"

#include "backends/path.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

bool local_is_address(const char *address)
{
    return !text_starts_with(address + strcspn(address, ":/"), ":/") ||
           strncasecmp(address, "file://", strlen("file://")) == 0;
}

int local_path(char **path, struct arena *arena, const char *address)
{
    char spelled[PATH_MAX];
    TRY(path_as_spelled(spelled, address));
    *path = arena_strdup(arena, spelled);
    return *path ? CKPT_OK : CKPT_ENOMEM;
}

int local_open_deepest(char *path)
{
    for (;;) {
        path[path_folder_size(path)] = '\0';
        int fd = open(*path ? path : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (fd >= 0 || !*path || (errno != ENOENT && errno != ENOTDIR))
            return fd;
        path[strlen(path) - 1] = '\0';
    }
}

int local_sync(int root, const char *path, bool folder)
{
    int fd = openat(root, path, (folder ? O_RDONLY : O_WRONLY) | O_CLOEXEC);
    if (fd < 0)
        return errno;
    int error = fsync(fd) != 0 ? errno : 0;
    close(fd);
    /* Some network and FUSE filesystems have no sync for folders. */
    return folder && error == EINVAL ? 0 : error;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static int read_names(struct path_list *names, struct arena *arena, DIR *folder)
{
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry)
            return errno ? fail_errno(errno, "cannot list it") : CKPT_OK;
        if (!path_is_contained(entry->d_name))
            continue;
        const char *name = arena_strdup(arena, entry->d_name);
        TRY(name ? VEC_PUSH(names, name) : CKPT_ENOMEM);
    }
}

int local_list(struct path_list *names, struct arena *arena, int root, const char *folder)
{
    int fd = openat(root, *folder ? folder : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = fd < 0 ? NULL : fdopendir(fd);
    if (!stream) {
        int rc = fail_errno(errno, "cannot list it");
        if (fd >= 0)
            close(fd);
        return rc;
    }
    int rc = read_names(names, arena, stream);
    closedir(stream);
    VEC_SORT(names, compare_names);
    return rc;
}

void descriptors_init(struct descriptor_cache *cache, int root, int flags)
{
    *cache = (struct descriptor_cache){.root = root, .flags = flags | O_CLOEXEC};
    pthread_mutex_init(&cache->lock, NULL);
}

static void close_file(struct descriptor_cache *cache, int fd)
{
    if (close(fd) != 0 && !cache->close_error)
        cache->close_error = errno;
}

static void empty_slot(struct descriptor_cache *cache, struct descriptor_slot *slot)
{
    if (slot->path)
        close_file(cache, slot->fd);
    *slot = (struct descriptor_slot){0};
}

/* The slot that holds the file, or else the one idle for longest, or else NULL. */
static struct descriptor_slot *pick_slot(struct descriptor_cache *cache, const char *path)
{
    struct descriptor_slot *idle = NULL;
    for (struct descriptor_slot *slot = cache->slots; slot < cache->slots + DESCRIPTOR_SLOTS;
         slot++) {
        if (slot->path == path)
            return slot;
        if (slot->users == 0 && (!idle || slot->used_at < idle->used_at))
            idle = slot;
    }
    return idle;
}

int descriptors_take(struct descriptor_cache *cache, const char *path)
{
    pthread_mutex_lock(&cache->lock);
    struct descriptor_slot *slot = pick_slot(cache, path);
    int fd = slot && slot->path == path ? slot->fd : openat(cache->root, path, cache->flags);
    int error = errno;
    if (slot && fd >= 0) {
        if (slot->path != path)
            empty_slot(cache, slot);
        *slot = (struct descriptor_slot){path, fd, slot->users + 1, ++cache->clock};
    }
    pthread_mutex_unlock(&cache->lock);
    errno = error;
    return fd;
}

void descriptors_give(struct descriptor_cache *cache, int fd)
{
    pthread_mutex_lock(&cache->lock);
    size_t i = 0;
    while (i < DESCRIPTOR_SLOTS && !(cache->slots[i].path && cache->slots[i].fd == fd))
        i++;
    if (i < DESCRIPTOR_SLOTS)
        cache->slots[i].users--;
    else
        close_file(cache, fd);
    pthread_mutex_unlock(&cache->lock);
}

int descriptors_flush(struct descriptor_cache *cache)
{
    for (size_t i = 0; i < DESCRIPTOR_SLOTS; i++)
        empty_slot(cache, &cache->slots[i]);
    return cache->close_error;
}

void descriptors_free(struct descriptor_cache *cache)
{
    descriptors_flush(cache);
    pthread_mutex_destroy(&cache->lock);
}
