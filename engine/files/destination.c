/* A destination for files, local or remote by its address. */
#include "engine/files/destination.h"

#include "engine/files/local.h"

#include <sys/stat.h>

/* One of the two is set. */
struct file_destination {
    struct local_destination *local;
    struct remote_destination *remote;
};

bool destination_is_folder(const char *address)
{
    struct arena arena = {0};
    char *path;
    struct stat status;
    bool folder = !*path_name(address) ||
                  (local_is_address(address) && local_path(&path, &arena, address) == CKPT_OK &&
                   stat(path, &status) == 0 && S_ISDIR(status.st_mode));
    arena_free(&arena);
    return folder;
}

int destination_open(struct file_destination **out, const char *address,
                     const struct destination_options *options)
{
    *out = NULL;
    if (address_is_hub(address))
        return fail(
            CKPT_EACCESS,
            "cannot write to %s: hf:// is read-only; export to a folder, and send that with "
            "`hf upload`",
            address);
    for (size_t i = 0; i < options->count && !destination_is_lone_file(options); i++)
        if (!path_is_contained(options->files[i].path))
            return fail(CKPT_EINVAL, "the file name '%s' leads outside the destination",
                        options->files[i].path);
    struct file_destination *destination = mem_alloc(1, sizeof *destination);
    if (!destination)
        return CKPT_ENOMEM;
    int rc = local_is_address(address)
                 ? local_destination_open(&destination->local, address, options)
                 : remote_destination_open(&destination->remote, address, options);
    if (rc == CKPT_OK)
        *out = destination;
    else
        destination_close(destination);
    return rc;
}

uint64_t destination_window_bytes(const struct file_destination *destination)
{
    return destination->local ? UINT64_MAX : REMOTE_WINDOW_BYTES;
}

int destination_write(struct file_destination *destination, const struct destination_file *file,
                      uint64_t offset, const void *bytes, size_t size)
{
    return destination->local
               ? local_destination_write(destination->local, file, offset, bytes, size)
               : remote_destination_write(destination->remote, file, offset, bytes, size);
}

int destination_commit(struct file_destination *destination)
{
    return destination->local ? local_destination_commit(destination->local)
                              : remote_destination_commit(destination->remote);
}

void destination_close(struct file_destination *destination)
{
    if (!destination)
        return;
    local_destination_close(destination->local);
    remote_destination_close(destination->remote);
    mem_free(destination);
}
