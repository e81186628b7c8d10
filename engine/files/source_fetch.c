/* Giving any file of a source a local path, for a library that has to map it. A remote file is
 * downloaded first. */
#include "base/file.h"
#include "base/pool.h"
#include "engine/files/source.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    BLOCK_BYTES = 8 << 20,
    COPIERS = 12
};

struct file_copy {
    const struct source_file *file;
    const struct source_meter *meter;
    const char *path;
    int fd;
    struct pages blocks[COPIERS];
};

static int cannot_write(int error, const char *path)
{
    int status = fail_errno(error, "cannot write %s", path);
    return fail(status == CKPT_ENOSPACE ? status : CKPT_EIO, "%s; TMPDIR chooses another folder",
                ckpt_error_message());
}

static int copy_block(void *arg, unsigned worker, size_t index)
{
    struct file_copy *copy = arg;
    uint64_t offset = (uint64_t)index * BLOCK_BYTES;
    size_t size = min_u64(BLOCK_BYTES, copy->file->size - offset);
    struct pages *block = &copy->blocks[worker];
    TRY(pages_reserve(block, size));
    TRY(source_read(copy->file, offset, block->data, size, copy->meter->cancel));
    int error = file_write_fully(copy->fd, block->data, size, offset);
    if (error)
        return cannot_write(error, copy->path);
    *copy->meter->done_bytes += size;
    return CKPT_OK;
}

static int copy_object(const char **local, const struct source_file *file,
                       const struct source_meter *meter)
{
    struct file_source *source = file->owner;
    const char *folder = getenv("TMPDIR");
    char *path =
        arena_format(&source->arena, "%s/chunkpoint-XXXXXX", folder && *folder ? folder : "/tmp");
    TRY(path ? VEC_RESERVE(&source->copies, 1) : CKPT_ENOMEM);
    TRY(remote_source_note_version(file));
    struct file_copy copy = {.file = file, .meter = meter, .path = path};
    copy.fd = mkostemp(path, O_CLOEXEC);
    if (copy.fd < 0)
        return cannot_write(errno, path);
    source->copies.items[source->copies.count++] = path;
    *meter->total_bytes += file->size;
    int rc =
        parallel_for(round_up(file->size, BLOCK_BYTES) / BLOCK_BYTES, COPIERS, copy_block, &copy);
    if (close(copy.fd) != 0 && rc == CKPT_OK)
        rc = cannot_write(errno, path);
    for (size_t i = 0; i < COUNT_OF(copy.blocks); i++)
        pages_free(&copy.blocks[i]);
    TRY(rc);
    TRY(source_confirm(file, meter->cancel));
    *local = path;
    return CKPT_OK;
}

int source_fetch(const char **local, const struct source_file *file,
                 const struct source_meter *meter)
{
    struct file_source *source = file->owner;
    if (source->listing.has_cache) {
        TRY(source_download(&file, 1, meter));
        *local = remote_source_cached(file);
        return CKPT_OK;
    }
    if (source->listing.is_remote)
        return copy_object(local, file, meter);
    TRY(local_source_check(file, meter->cancel));
    *local = arena_format(&source->arena, "%s%s", source->listing.root, file->path);
    return *local ? CKPT_OK : CKPT_ENOMEM;
}
