/* A folder of a repository as a read-only backend. Only gets use the network: the listing that was
 * made at open answers the rest. */
#include "backends/hub/internal.h"

#include "backends/key.h"

#include <string.h>

typedef struct full_key {
    char text[2 * KEY_LONGEST + 2];
} full_key;

static full_key path_of_key(const hub_repo *repo, const char *key)
{
    full_key path;
    snprintf(path.text, sizeof path.text, "%s%s%s", hub_path(repo), *hub_path(repo) ? "/" : "",
             key);
    return path;
}

static int open_store(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                      const ckpt_call *call)
{
    (void)arg;
    hub_repo *repo;
    TRY(hub_open(&repo, address, call ? call->timeout_ms : 0, call ? call->cancel : NULL));
    traits->concurrency = HUB_CONNECTIONS;
    traits->read_bytes = 8 * MIB;
    traits->address = arena_format(&repo->memory, "%s%s%s", hub_name(repo),
                                   *hub_path(repo) ? "/" : "", hub_path(repo));
    if (!traits->address) {
        hub_close(repo);
        return CKPT_ENOMEM;
    }
    *self = repo;
    return CKPT_OK;
}

static void close_store(void *self)
{
    hub_close(self);
}

static int find_object(hub_file **file, const hub_repo *repo, const char *key)
{
    full_key path = path_of_key(repo, key);
    *file = hub_find(repo, path.text);
    return *file ? CKPT_OK : fail(CKPT_ENOTFOUND, "%s has no file %s", hub_name(repo), path.text);
}

static int get_object(void *self, const char *key, uint64_t offset, void *bytes, size_t size,
                      size_t *got, const ckpt_call *call)
{
    hub_file *file;
    TRY(find_object(&file, self, key));
    *got = offset < file->size ? min_u64(size, file->size - offset) : 0;
    return hub_read(self, file, offset, bytes, *got, call ? call->cancel : NULL);
}

static int stat_object(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    (void)call;
    hub_file *file;
    TRY(find_object(&file, self, key));
    *size = file->size;
    return CKPT_OK;
}

typedef struct listing {
    size_t folder_size;
    const char *after;
    ckpt_list_fn found;
    void *arg;
} listing;

static int pass_on(void *arg, const char *path, uint64_t size)
{
    const listing *list = arg;
    const char *key = path + list->folder_size;
    return strcmp(key, list->after) > 0 ? list->found(list->arg, key, size) : CKPT_OK;
}

static int list_objects(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                        void *arg, const ckpt_call *call)
{
    (void)call;
    listing list = {strlen(path_of_key(self, "").text), after, found, arg};
    return hub_list(self, path_of_key(self, prefix).text, pass_on, &list);
}

const ckpt_backend_ops hub_ops = {
    .struct_size = sizeof hub_ops,
    .open = open_store,
    .close = close_store,
    .get = get_object,
    .stat = stat_object,
    .list = list_objects,
};
