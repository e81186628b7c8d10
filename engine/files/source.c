/* A source of files, local or remote by its address. */
#include "engine/files/source.h"

#include "base/text.h"
#include "engine/files/local.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

bool address_is_hub(const char *address)
{
    return strncasecmp(address, HUB_SCHEME, strlen(HUB_SCHEME)) == 0;
}

static int compare_files(const void *a, const void *b)
{
    return strcmp(((const struct source_file *)a)->path, ((const struct source_file *)b)->path);
}

int source_open(struct file_source **out, const char *address, const struct source_options *options)
{
    *out = NULL;
    struct file_source *source = mem_alloc(1, sizeof *source);
    if (!source)
        return CKPT_ENOMEM;
    source->options = *options;
    int rc = local_is_address(address) ? local_source_open(source, address)
                                       : remote_source_open(source, address);
    VEC_SORT(&source->listing.files, compare_files);
    if (rc == CKPT_OK)
        *out = source;
    else
        source_close(source);
    return rc;
}

static int copy_names(struct file_source *source, const struct file_source *whole,
                      const char *folder)
{
    source->listing = (struct source_listing){.root = folder, .name = folder, .is_folder = true};
    VEC_EACH (file, &whole->listing.files) {
        if (!text_starts_with(file->path, folder))
            continue;
        struct source_file name = {.path = file->path + strlen(folder), .size = file->size};
        TRY(VEC_PUSH(&source->listing.files, name));
    }
    return CKPT_OK;
}

int source_open_names(struct file_source **out, const struct file_source *whole, const char *folder)
{
    *out = NULL;
    struct file_source *source = mem_alloc(1, sizeof *source);
    int rc = source ? copy_names(source, whole, folder) : CKPT_ENOMEM;
    if (rc == CKPT_OK)
        *out = source;
    else
        source_close(source);
    return rc;
}

void source_set_cancel(struct file_source *source, const cancel_flag *cancel)
{
    source->options.cancel = cancel;
}

const struct source_listing *source_list(const struct file_source *source)
{
    return &source->listing;
}

int source_find(const struct source_file **file, struct file_source *source, const char *path)
{
    const struct source_listing *listing = &source->listing;
    *file = NULL;
    if (!listing->is_folder)
        return source->local ? local_source_find(file, source, path)
                             : remote_source_find(file, source, path);
    struct source_file key = {.path = path};
    *file = bsearch(&key, listing->files.items, listing->files.count, sizeof key, compare_files);
    return CKPT_OK;
}

int source_drop(struct path_list *dropped, struct file_source *source, source_filter matches,
                const void *arg)
{
    TRY(VEC_RESERVE(dropped, source->listing.files.count));
    size_t kept = 0;
    VEC_EACH (file, &source->listing.files) {
        if (matches(arg, file))
            dropped->items[dropped->count++] = file->path;
        else
            source->listing.files.items[kept++] = *file;
    }
    source->listing.files.count = kept;
    return CKPT_OK;
}

int source_read(const struct source_file *file, uint64_t offset, void *bytes, size_t size,
                const cancel_flag *cancel)
{
    TRY(cancel_check(cancel));
    return file->remote ? remote_source_read(file, offset, bytes, size, cancel)
                        : local_source_read(file, offset, bytes, size, cancel);
}

void source_close(struct file_source *source)
{
    if (!source)
        return;
    local_source_close(source->local);
    remote_source_close(source->remote);
    VEC_EACH (path, &source->copies)
        unlink(*path);
    VEC_FREE(&source->copies);
    VEC_FREE(&source->listing.files);
    VEC_FREE(&source->listing.empty_folders);
    VEC_FREE(&source->listing.skipped);
    arena_free(&source->arena);
    mem_free(source);
}
