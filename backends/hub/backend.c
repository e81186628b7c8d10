/* A folder of a repository as a read-only backend. Only gets and fetches use the network: the
 * listing that was made at open answers the rest. */
#include "backends/hub/internal.h"

#include "backends/key.h"

#include <string.h>

struct full_key {
    char text[2 * KEY_LONGEST + 2];
};

static struct full_key path_of_key(const struct hub_repo *repo, const char *key)
{
    struct full_key path;
    snprintf(path.text, sizeof path.text, "%s%s%s", repo->top, *repo->top ? "/" : "", key);
    return path;
}

static int open_around(void **self, ckpt_backend_traits *traits, const char **key,
                       const char *address, void *arg, const ckpt_call *call)
{
    (void)arg;
    struct hub_repo *repo;
    TRY(hub_open(&repo, address, call ? call->timeout_ms : 0, call ? call->cancel : NULL));
    repo->top = "";
    traits->caps = CKPT_CAP_CACHE | (hub_is_offline(repo) ? CKPT_CAP_OFFLINE : 0);
    traits->concurrency = HUB_CONNECTIONS;
    traits->read_bytes = 8 * MIB;
    traits->address = hub_name(repo);
    *key = hub_path(repo);
    *self = repo;
    return CKPT_OK;
}

static int open_store(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                      const ckpt_call *call)
{
    const char *path;
    TRY(open_around(self, traits, &path, address, arg, call));
    struct hub_repo *repo = *self;
    repo->top = path;
    traits->caps = 0; /* a store is read in ranges */
    traits->address = arena_format(&repo->arena, "%s%s%s", hub_name(repo), *path ? "/" : "", path);
    if (traits->address)
        return CKPT_OK;
    hub_close(repo);
    return CKPT_ENOMEM;
}

static unsigned accepts(const char *address, void *arg)
{
    (void)arg;
    const char *mark = strstr(address, "://");
    return mark && hub_is_bare_address(mark + strlen("://"));
}

static void close_store(void *self)
{
    hub_close(self);
}

static int find_object(struct hub_file **file, const struct hub_repo *repo, const char *key)
{
    struct full_key path = path_of_key(repo, key);
    *file = hub_find(repo, path.text);
    return *file ? CKPT_OK : fail(CKPT_ENOTFOUND, "%s has no file %s", hub_name(repo), path.text);
}

static int get_object(void *self, const char *key, uint64_t offset, void *bytes, size_t size,
                      size_t *got, const ckpt_call *call)
{
    struct hub_file *file;
    TRY(find_object(&file, self, key));
    *got = offset < file->size ? min_u64(size, file->size - offset) : 0;
    return hub_read(self, file, offset, bytes, *got, call ? call->cancel : NULL);
}

static int stat_object(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    (void)call;
    struct hub_file *file;
    TRY(find_object(&file, self, key));
    *size = file->size;
    return CKPT_OK;
}

static int fetch_object(void *self, const char *key, const char **path, const ckpt_call *call)
{
    struct hub_file *file;
    TRY(find_object(&file, self, key));
    TRY(hub_download(self, file, call ? call->arrived : NULL, call ? call->cancel : NULL));
    *path = hub_cached_path(file);
    return CKPT_OK;
}

static unsigned is_cached(void *self, const char *key)
{
    const struct hub_file *file = hub_find(self, path_of_key(self, key).text);
    return file && !hub_cache_lacks(self, file);
}

struct listing {
    size_t folder_size;
    const char *after;
    ckpt_list_fn found;
    void *arg;
};

static int forward_key(void *arg, const char *path, uint64_t size)
{
    const struct listing *list = arg;
    const char *key = path + list->folder_size;
    return strcmp(key, list->after) > 0 ? list->found(list->arg, key, size) : CKPT_OK;
}

static int list_objects(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                        void *arg, const ckpt_call *call)
{
    (void)call;
    struct listing list = {strlen(path_of_key(self, "").text), after, found, arg};
    return hub_list(self, path_of_key(self, prefix).text, forward_key, &list);
}

const ckpt_backend_ops hub_ops = {
    .struct_size = sizeof hub_ops,
    .open = open_store,
    .close = close_store,
    .get = get_object,
    .stat = stat_object,
    .list = list_objects,
    .open_around = open_around,
    .accepts = accepts,
    .fetch = fetch_object,
    .is_cached = is_cached,
};
