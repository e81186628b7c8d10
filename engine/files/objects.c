/* Plain objects, reached through the backends that serve stores. */
#include "engine/files/objects.h"

#include <string.h>

int objects_open_parent(struct storage **storage, const char **name, struct arena *arena,
                        const char *address, int64_t timeout_ms)
{
    char *parent = arena_strdup(arena, address);
    if (!parent)
        return CKPT_ENOMEM;
    char *mark = strstr(parent, "://"), *rest = mark ? mark + 3 : parent + strlen(parent);
    for (size_t size = strlen(rest); size > 0 && rest[size - 1] == '/';)
        rest[--size] = '\0';
    char *slash = strrchr(rest, '/');
    *name = slash ? slash + 1 : "";
    if (slash)
        *slash = '\0';
    return storage_open(storage, parent, timeout_ms);
}

int objects_exists(bool *exists, uint64_t *size, struct storage *storage, const char *key,
                   const cancel_flag *cancel)
{
    int rc = storage_stat(storage, key, size, cancel);
    *exists = rc == CKPT_OK;
    return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
}

int objects_changed(const struct storage *storage, const char *key)
{
    return fail(CKPT_ECONFLICT, "%s/%s changed while it was being read: try again once it is whole",
                storage_traits(storage)->address, key);
}

int objects_read(struct storage *storage, const char *key, uint64_t offset, void *bytes,
                 size_t size, bool must_end, const cancel_flag *cancel)
{
    size_t got = 0;
    int rc =
        size ? storage_get(storage, key, offset, bytes, size + must_end, &got, cancel) : CKPT_OK;
    return rc == CKPT_ENOTFOUND || (rc == CKPT_OK && got != size) ? objects_changed(storage, key)
                                                                  : rc;
}
