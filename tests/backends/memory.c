/* Objects lie in one shared mapping, sorted by key. Their bytes are never reused, so they can be
 * read after the lock is released. */
#include "tests/backends/memory.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MOST_OBJECTS = 4096,
    HEAP_BYTES = 256 << 20
};

struct object {
    const char *key, *bytes;
    size_t size;
};

struct memory_store {
    pthread_mutex_t lock;
    size_t count, used;
    struct object objects[MOST_OBJECTS];
    char heap[HEAP_BYTES];
};

void *memory_new_store(void)
{
    struct memory_store *store = mmap(NULL, sizeof *store, PROT_READ | PROT_WRITE,
                                      MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (store == MAP_FAILED)
        abort();
    pthread_mutexattr_t shared;
    pthread_mutexattr_init(&shared);
    pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&store->lock, &shared);
    return store;
}

void memory_clear(void *store)
{
    struct memory_store *memory_store = store;
    memory_store->count = memory_store->used = 0;
}

static int memory_open(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                       const ckpt_call *call)
{
    (void)address;
    *self = arg;
    traits->caps = CKPT_CAP_WRITE;
    return ckpt_call_check(call);
}

static void memory_close(void *self)
{
    (void)self;
}

/* Whether the key is there, and where it is or would go. */
static bool find(const struct memory_store *store, const char *key, size_t *index)
{
    for (*index = 0; *index < store->count; ++*index) {
        int order = strcmp(store->objects[*index].key, key);
        if (order >= 0)
            return order == 0;
    }
    return false;
}

static const char *append(struct memory_store *store, const void *bytes, size_t size)
{
    char *copy = store->heap + store->used;
    store->used += size;
    return size ? memcpy(copy, bytes, size) : copy;
}

static int insert(struct memory_store *store, const char *key, const ckpt_bytes *parts,
                  size_t count, unsigned flags)
{
    size_t index, size = 0;
    bool exists = find(store, key, &index);
    if (exists && (flags & CKPT_PUT_IF_ABSENT))
        return ckpt_error_set(CKPT_EEXISTS, "%s exists already", key);
    for (size_t i = 0; i < count; i++)
        size += parts[i].size;
    if (store->count == MOST_OBJECTS || strlen(key) + size >= HEAP_BYTES - store->used)
        return ckpt_error_set(CKPT_ENOSPACE, "no room for %s", key);
    struct object *slot = &store->objects[index];
    if (!exists)
        memmove(slot + 1, slot, (store->count++ - index) * sizeof *slot);
    slot->key = append(store, key, strlen(key) + 1);
    slot->bytes = store->heap + store->used;
    slot->size = size;
    for (size_t i = 0; i < count; i++)
        append(store, parts[i].data, parts[i].size);
    return CKPT_OK;
}

static int memory_put(void *self, const char *key, const ckpt_bytes *parts, size_t count,
                      unsigned flags, const ckpt_call *call)
{
    (void)call;
    struct memory_store *store = self;
    pthread_mutex_lock(&store->lock);
    int rc = insert(store, key, parts, count, flags);
    pthread_mutex_unlock(&store->lock);
    return rc;
}

/* The object at `key`, or with `next` the first one above it. Its key is NULL if there is none. */
static struct object fetch(struct memory_store *store, const char *key, bool next)
{
    size_t index;
    pthread_mutex_lock(&store->lock);
    bool exists = find(store, key, &index);
    index += next && exists;
    struct object object =
        (exists || next) && index < store->count ? store->objects[index] : (struct object){0};
    pthread_mutex_unlock(&store->lock);
    return object;
}

static int memory_get(void *self, const char *key, uint64_t offset, void *bytes, size_t size,
                      size_t *got, const ckpt_call *call)
{
    struct object object = fetch(self, key, false);
    if (!object.key)
        return ckpt_error_set(CKPT_ENOTFOUND, "there is no %s", key);
    size_t left = offset < object.size ? object.size - offset : 0;
    *got = size < left ? size : left;
    if (*got)
        memcpy(bytes, object.bytes + offset, *got);
    return ckpt_call_check(call);
}

static int memory_stat(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    struct object object = fetch(self, key, false);
    *size = object.size;
    return object.key ? ckpt_call_check(call)
                      : ckpt_error_set(CKPT_ENOTFOUND, "there is no %s", key);
}

static int memory_list(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                       void *arg, const ckpt_call *call)
{
    int rc = CKPT_OK;
    for (struct object object = fetch(self, after, true); object.key && rc == CKPT_OK;
         object = fetch(self, object.key, true)) {
        rc = ckpt_call_check(call);
        if (rc == CKPT_OK && strncmp(object.key, prefix, strlen(prefix)) == 0)
            rc = found(arg, object.key, object.size);
    }
    return rc;
}

static int memory_remove(void *self, const char *const *keys, size_t count, const ckpt_call *call)
{
    (void)call;
    struct memory_store *store = self;
    pthread_mutex_lock(&store->lock);
    for (size_t i = 0, index; i < count; i++)
        if (find(store, keys[i], &index))
            memmove(&store->objects[index], &store->objects[index + 1],
                    (--store->count - index) * sizeof(struct object));
    pthread_mutex_unlock(&store->lock);
    return CKPT_OK;
}

const ckpt_backend_ops memory_ops = {
    .struct_size = sizeof memory_ops,
    .open = memory_open,
    .close = memory_close,
    .put = memory_put,
    .get = memory_get,
    .stat = memory_stat,
    .list = memory_list,
    .remove = memory_remove,
};
