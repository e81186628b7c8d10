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
    struct file_source *self = mem_alloc(1, sizeof *self);
    if (!self)
        return CKPT_ENOMEM;
    self->options = *options;
    int rc = local_is_address(address) ? local_source_open(self, address)
                                       : remote_source_open(self, address);
    VEC_SORT(&self->listing.files, compare_files);
    if (rc == CKPT_OK)
        *out = self;
    else
        source_close(self);
    return rc;
}

static int copy_names(struct file_source *self, const struct file_source *whole, const char *folder)
{
    self->listing = (struct source_listing){.root = folder, .name = folder, .is_folder = true};
    VEC_EACH (file, &whole->listing.files) {
        if (!text_starts_with(file->path, folder))
            continue;
        struct source_file name = {.path = file->path + strlen(folder), .size = file->size};
        TRY(VEC_PUSH(&self->listing.files, name));
    }
    return CKPT_OK;
}

int source_open_names(struct file_source **out, const struct file_source *whole, const char *folder)
{
    *out = NULL;
    struct file_source *self = mem_alloc(1, sizeof *self);
    int rc = self ? copy_names(self, whole, folder) : CKPT_ENOMEM;
    if (rc == CKPT_OK)
        *out = self;
    else
        source_close(self);
    return rc;
}

void source_set_cancel(struct file_source *self, const cancel_flag *cancel)
{
    self->options.cancel = cancel;
}

const struct source_listing *source_list(const struct file_source *self)
{
    return &self->listing;
}

int source_find(const struct source_file **file, struct file_source *self, const char *path)
{
    const struct source_listing *listing = &self->listing;
    *file = NULL;
    if (!listing->is_folder)
        return self->local ? local_source_find(file, self, path)
                           : remote_source_find(file, self, path);
    struct source_file key = {.path = path};
    *file = bsearch(&key, listing->files.items, listing->files.count, sizeof key, compare_files);
    return CKPT_OK;
}

int source_drop(struct path_list *dropped, struct file_source *self, source_filter matches,
                const void *arg)
{
    TRY(VEC_RESERVE(dropped, self->listing.files.count));
    size_t kept = 0;
    VEC_EACH (file, &self->listing.files) {
        if (matches(arg, file))
            dropped->items[dropped->count++] = file->path;
        else
            self->listing.files.items[kept++] = *file;
    }
    self->listing.files.count = kept;
    return CKPT_OK;
}

int source_read(const struct source_file *file, uint64_t offset, void *bytes, size_t size,
                const cancel_flag *cancel)
{
    TRY(cancel_check(cancel));
    return file->remote ? remote_source_read(file, offset, bytes, size, cancel)
                        : local_source_read(file, offset, bytes, size, cancel);
}

void source_close(struct file_source *self)
{
    if (!self)
        return;
    local_source_close(self->local);
    remote_source_close(self->remote);
    VEC_EACH (path, &self->copies)
        unlink(*path);
    VEC_FREE(&self->copies);
    VEC_FREE(&self->listing.files);
    VEC_FREE(&self->listing.empty_folders);
    VEC_FREE(&self->listing.skipped);
    arena_free(&self->memory);
    mem_free(self);
}
