/* A source across a network: an object or prefix in any backend. Files that are wanted whole go
 * through the backend's cache if it has one, as the Hub does, and are otherwise read ahead. */
#include "base/pool.h"
#include "base/text.h"
#include "engine/files/objects.h"
#include "engine/files/read_ahead.h"
#include "engine/files/source.h"

#include <chunkpoint/chunkpoint.h>
#include <string.h>

enum {
    HEADER_PREFETCH_BYTES = 128 << 10, /* holds the header of a thousand tensors */
    ALL_PREFETCH_BYTES = 64 << 20,
    PREFETCH_THREADS = 12,
    DOWNLOADERS = 3 /* files at once; each has several connections */
};

struct remote_file {
    const char *key;
    const char *cached; /* once it has been downloaded */
    struct buffer start;
    struct read_ahead_span *expected;
    _Atomic uint64_t unread; /* of what is expected */
    bool has_version;        /* an object that takes several requests could change between them */
    uint64_t version;
};

struct remote_source {
    struct storage *storage;
    const char *prefix; /* of the keys of the listed files */
    struct read_ahead *read_ahead;
    VEC(struct remote_file *) files;
};

/* ---- Listing ---- */

static bool is_in_store(const struct file_source *source, const char *path)
{
    const char *store = source->options.store;
    size_t size = strlen(source->listing.root);
    if (!store || !source->listing.is_folder || strncmp(store, source->listing.root, size) != 0)
        return false;
    return text_starts_with(path, store + size) && path[strlen(store + size)] == '/';
}

static int add_file(void *arg, const char *key, uint64_t size)
{
    struct file_source *source = arg;
    struct remote_source *remote = source->remote;
    struct source_listing *listing = &source->listing;
    if (listing->files.count >= CKPT_MAX_ENTRIES)
        return fail(CKPT_ELIMIT, "%s: its files are past the limit of %d", listing->root,
                    CKPT_MAX_ENTRIES);
    if (is_in_store(source, key + strlen(remote->prefix)))
        return listing->skipped.count
                   ? CKPT_OK
                   : VEC_PUSH(&listing->skipped, source->options.store + strlen(listing->root));
    struct remote_file *detail = arena_alloc(&source->arena, 1, sizeof *detail);
    if (!detail || !(detail->key = arena_strdup(&source->arena, key)))
        return CKPT_ENOMEM;
    struct source_file file = {.owner = source,
                               .path = detail->key + strlen(remote->prefix),
                               .size = size,
                               .unavailable = storage_is_out_of_reach(remote->storage, key),
                               .remote = detail};
    TRY(VEC_PUSH(&remote->files, detail));
    return VEC_PUSH(&listing->files, file);
}

static int add_if_present(bool *present, struct file_source *source, const char *key)
{
    const struct remote_source *remote = source->remote;
    uint64_t size = 0;
    TRY(objects_exists(present, &size, remote->storage, key, source->options.cancel));
    return *present ? add_file(source, key, size) : CKPT_OK;
}

static int set_prefix(struct file_source *source, const char *base, const char *path, int size,
                      bool slash)
{
    source->remote->prefix = arena_format(&source->arena, "%.*s%s", size, path, slash ? "/" : "");
    source->listing.root = source->remote->prefix
                               ? arena_format(&source->arena, "%s/%s", base, source->remote->prefix)
                               : NULL;
    return source->listing.root ? CKPT_OK : CKPT_ENOMEM;
}

/* An address that ends in a slash is a folder even if a file has the same name. */
static int list(struct file_source *source, const char *base, const char *path,
                bool spelled_as_folder)
{
    struct remote_source *remote = source->remote;
    struct source_listing *listing = &source->listing;
    bool is_file = false;
    TRY(set_prefix(source, base, path, path_folder_size(path), false));
    if (*path && !spelled_as_folder)
        TRY(add_if_present(&is_file, source, path));
    if (is_file)
        return CKPT_OK;
    listing->is_folder = true;
    TRY(set_prefix(source, base, path, (int)strlen(path), *path));
    const char *store = source->options.store;
    if (store && strlen(store) + 1 == strlen(listing->root) &&
        text_starts_with(listing->root, store))
        return fail(CKPT_EINVAL, "%s is the store itself", listing->root);
    TRY(storage_list(remote->storage, remote->prefix, "", add_file, source,
                     source->options.cancel));
    if (listing->files.count > 0)
        return CKPT_OK;
    return fail(CKPT_ENOTFOUND, "%s has no file%s%s%s", base, *path ? " or folder " : "s", path,
                storage_traits(remote->storage)->caps & CKPT_CAP_OFFLINE
                    ? " in the cache, and HF_HUB_OFFLINE is set"
                    : "");
}

int remote_source_open(struct file_source *source, const char *address)
{
    struct remote_source *remote = source->remote = arena_alloc(&source->arena, 1, sizeof *remote);
    struct source_listing *listing = &source->listing;
    const struct source_options *options = &source->options;
    if (!remote)
        return CKPT_ENOMEM;
    listing->is_remote = true;
    listing->is_hub = address_is_hub(address);
    const char *path = "";
    TRY(storage_opens_around(address) ? storage_open_around(&remote->storage, &path, address,
                                                            options->timeout_ms, options->cancel)
                                      : objects_open_parent(&remote->storage, &path, &source->arena,
                                                            address, options->timeout_ms));
    listing->has_cache = storage_traits(remote->storage)->caps & CKPT_CAP_CACHE;
    const char *base = storage_traits(remote->storage)->address;
    const char *top = arena_format(&source->arena, "%.*s", (int)strcspn(base, "@"), base);
    if (!top)
        return CKPT_ENOMEM;
    listing->name = path_name(*path ? path : top);
    return list(source, base, path, !*path_name(address));
}

int remote_source_find(const struct source_file **file, struct file_source *source,
                       const char *path)
{
    const char *key = arena_format(&source->arena, "%s%s", source->remote->prefix, path);
    bool present = false;
    TRY(key ? add_if_present(&present, source, key) : CKPT_ENOMEM);
    *file = present ? &source->listing.files.items[source->listing.files.count - 1] : NULL;
    return CKPT_OK;
}

void remote_source_close(struct remote_source *source)
{
    if (!source)
        return;
    read_ahead_free(source->read_ahead);
    for (size_t i = 0; i < source->files.count; i++)
        buffer_free(&source->files.items[i]->start);
    VEC_FREE(&source->files);
    storage_close(source->storage);
}

/* ---- Reading ---- */

int remote_source_note_version(const struct source_file *file)
{
    struct storage *storage = file->owner->remote->storage;
    struct remote_file *detail = file->remote;
    if (file->owner->listing.has_cache || detail->has_version)
        return CKPT_OK;
    TRY(storage_version(storage, detail->key, &detail->version, file->owner->options.cancel));
    detail->has_version = true;
    return CKPT_OK;
}

int source_confirm(const struct source_file *file, const cancel_flag *cancel)
{
    if (!file->remote || !file->remote->has_version)
        return CKPT_OK;
    struct storage *storage = file->owner->remote->storage;
    uint64_t version = 0;
    int rc = storage_version(storage, file->remote->key, &version, cancel);
    bool changed = rc == CKPT_ENOTFOUND || (rc == CKPT_OK && version != file->remote->version);
    return changed ? objects_changed(storage, file->remote->key) : rc;
}

int remote_source_read(const struct source_file *file, uint64_t offset, void *bytes, size_t size,
                       const cancel_flag *cancel)
{
    const struct remote_source *remote = file->owner->remote;
    struct remote_file *detail = file->remote;
    if (file->owner->listing.has_cache) {
        /* Here CKPT_ENOTFOUND is no sign of a change: the cache may lack the file. */
        size_t got;
        TRY(storage_get(remote->storage, detail->key, offset, bytes, size, &got, cancel));
        return got == size ? CKPT_OK : objects_changed(remote->storage, detail->key);
    }
    if (!detail->expected)
        return objects_read(remote->storage, detail->key, offset, bytes, size, false, cancel);
    TRY(read_ahead_read(remote->read_ahead, detail->expected, offset, bytes, size, cancel));
    bool last = atomic_fetch_sub(&detail->unread, size) == size;
    return last ? source_confirm(file, cancel) : CKPT_OK;
}

int source_expect(const struct source_file *file, uint64_t offset)
{
    struct remote_source *remote = file->owner->remote;
    if (!remote || file->owner->listing.has_cache)
        return CKPT_OK;
    if (file->size > READ_AHEAD_BLOCK_BYTES)
        TRY(remote_source_note_version(file));
    file->remote->unread = file->size - offset;
    if (!remote->read_ahead)
        TRY(read_ahead_new(&remote->read_ahead, remote->storage));
    return read_ahead_add(&file->remote->expected, remote->read_ahead, file->remote->key,
                          file->size, offset);
}

static int extend_start(const struct source_file *file, uint64_t end)
{
    struct buffer *start = &file->remote->start;
    size_t have = start->size;
    if (end <= have)
        return CKPT_OK;
    TRY(remote_source_note_version(file));
    uint8_t *room = buffer_extend(start, end - have);
    int rc = room ? source_read(file, have, room, end - have, file->owner->options.cancel)
                  : buffer_status(start);
    if (rc != CKPT_OK)
        start->size = have;
    return rc;
}

int source_read_start(const struct source_file *file, uint64_t offset, void *bytes, size_t size)
{
    if (!file->remote || size == 0)
        return source_read(file, offset, bytes, size, file->owner->options.cancel);
    TRY(extend_start(file, offset + size));
    memcpy(bytes, file->remote->start.data + offset, size);
    return CKPT_OK;
}

struct header_prefetch {
    VEC(const struct source_file *) files;
    uint64_t size;
};

static int prefetch_header(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct header_prefetch *prefetch = arg;
    const struct source_file *file = prefetch->files.items[index];
    return extend_start(file, min_u64(file->size, prefetch->size));
}

int source_prefetch_headers(struct file_source *source, source_filter matches, const void *arg)
{
    struct header_prefetch prefetch = {0};
    if (!source->remote)
        return CKPT_OK;
    TRY(VEC_RESERVE(&prefetch.files, source->listing.files.count));
    VEC_EACH (file, &source->listing.files)
        if (matches(arg, file))
            prefetch.files.items[prefetch.files.count++] = file;
    prefetch.size = min_u64(HEADER_PREFETCH_BYTES, ALL_PREFETCH_BYTES / (prefetch.files.count + 1));
    int rc = parallel_for(prefetch.files.count, PREFETCH_THREADS, prefetch_header, &prefetch);
    VEC_FREE(&prefetch.files);
    return rc;
}

/* No checksum covers a range, so a header that came as one is trusted only now. */
static int confirm_start(const struct source_file *file, const cancel_flag *cancel)
{
    const struct buffer *start = &file->remote->start;
    uint8_t *checked = mem_resize(NULL, start->size + 1);
    int rc = checked ? source_read(file, 0, checked, start->size, cancel) : CKPT_ENOMEM;
    if (rc == CKPT_OK && start->size > 0 && memcmp(checked, start->data, start->size) != 0)
        rc = fail(CKPT_EIO, "%s%s: its header was damaged on the way: try again",
                  file->owner->listing.root, file->path);
    mem_free(checked);
    return rc;
}

struct download_job {
    const struct source_file *const *files;
    const struct source_meter *meter;
};

static int download(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct download_job *job = arg;
    const struct source_file *file = job->files[index];
    TRY(storage_fetch(file->owner->remote->storage, file->remote->key, &file->remote->cached,
                      job->meter->done_bytes, job->meter->cancel));
    return confirm_start(file, job->meter->cancel);
}

int source_download(const struct source_file *const *files, size_t count,
                    const struct source_meter *meter)
{
    if (count == 0 || !files[0]->owner->listing.has_cache)
        return CKPT_OK;
    for (size_t i = 0; i < count; i++)
        *meter->total_bytes += files[i]->size;
    return parallel_for(count, DOWNLOADERS, download, &(struct download_job){files, meter});
}

const char *remote_source_cached(const struct source_file *file)
{
    return file->remote->cached;
}
