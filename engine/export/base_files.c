/* An export replaces a name in a folder, and never writes through it. So a base needs the names of
 * its files and of all that they link to, but no other hard or symbolic link to them. */
#include "engine/export/base_files.h"

#include "base/text.h"
#include "engine/export/base.h"
#include "engine/files/local.h"
#include "engine/formats/model_config.h"
#include "engine/load/checkpoint.h"
#include "engine/store/warnings.h"
#include "engine/weights/digest.h"
#include "engine/weights/weights.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MOST_LINKS = 40
};

struct identity {
    uint64_t device, inode;
};

struct name_identity {
    struct identity folder, file;
};

static bool identify(struct identity *identity, const char *path, int flags)
{
    struct stat status;
    if (fstatat(AT_FDCWD, path, &status, flags) != 0)
        return false;
    *identity = (struct identity){status.st_dev, status.st_ino};
    return true;
}

static bool identify_name(struct name_identity *name, const char *path)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s.", path_folder_size(path), path);
    return identify(&name->folder, folder, 0) && identify(&name->file, path, AT_SYMLINK_NOFOLLOW);
}

/* ---- Finding them ---- */

static int add_file(struct base_files *files, const struct file_base *base, const char *path)
{
    struct name_identity name;
    for (size_t i = 0; path && i < MOST_LINKS && identify_name(&name, path); i++) {
        TRY(map_put(&files->files, &name, sizeof name, base));
        TRY(map_mark(&files->folders, &name.folder, sizeof name.folder));
        char target[PATH_MAX];
        ssize_t size = readlink(path, target, sizeof target);
        if (size <= 0)
            break;
        path = arena_format(&files->arena, "%.*s%.*s", *target == '/' ? 0 : path_folder_size(path),
                            path, (int)size, target);
    }
    return path ? CKPT_OK : CKPT_ENOMEM;
}

static int add_listed(struct base_files *files, struct file_base found,
                      const struct source_listing *listing)
{
    const struct file_base *base = arena_copy(&files->arena, &found, sizeof found);
    if (!base)
        return CKPT_ENOMEM;
    VEC_EACH (file, &listing->files)
        if (!listing->is_folder || digest_is_weights(file->path) || path_is_index(file->path) ||
            strcmp(file->path, MODEL_CONFIG_NAME) == 0)
            TRY(add_file(files, base,
                         arena_format(&files->arena, "%s%s", listing->root, file->path)));
    return CKPT_OK;
}

/* A base that is gone or broken must not stop an export that does without it. */
static int excuse_unusable(int rc)
{
    bool is_unusable = rc == CKPT_ENOTFOUND || rc == CKPT_EINVAL || rc == CKPT_ECORRUPT ||
                       rc == CKPT_EACCESS || rc == CKPT_ELIMIT;
    return is_unusable ? CKPT_OK : rc;
}

static int note_if_inside(struct base_files *files, const char *base,
                          const struct export_request *request)
{
    char *folder, outer[PATH_MAX], inner[PATH_MAX];
    TRY(local_path(&folder, &files->arena, request->destination));
    if (!(folder = arena_format(&files->arena, "%s%s/", *folder == '/' ? "" : "./", folder)))
        return CKPT_ENOMEM;
    int fd = local_open_deepest(folder);
    if (fd < 0)
        return CKPT_OK;
    close(fd);
    if (realpath(base, outer) && realpath(folder, inner) && text_starts_with(inner, outer) &&
        strchr("/", inner[strlen(outer)]))
        files->enclosing = base;
    return CKPT_OK;
}

static int add_base(struct base_files *files, struct file_base base,
                    const struct export_request *request)
{
    if (map_get(&files->paths, base.path, strlen(base.path)))
        return CKPT_OK;
    TRY(map_mark(&files->paths, base.path, strlen(base.path)));
    TRY(note_if_inside(files, base.path, request));
    struct file_source *source = NULL;
    int rc = source_open(&source, base.path,
                         &(struct source_options){.skip_git = true, .cancel = files->cancel});
    if (rc == CKPT_OK)
        rc = add_listed(files, base, source_list(source));
    source_close(source);
    return rc;
}

static int add_chain(struct base_files *files, ckpt_checkpoint *user,
                     const struct export_request *request)
{
    for (unsigned depth = 0; user && depth < LONGEST_CHAIN; depth++) {
        struct file_base named;
        TRY(export_bases_read_file(&named, &files->arena, user, request->op));
        if (named.path)
            return add_base(files, named, request);
        const struct tensor_source *base;
        TRY(export_bases_open(&base, request->bases, user, request->op));
        user = base ? base->checkpoint : NULL;
    }
    return CKPT_OK;
}

int base_files_find(struct base_files *files, const struct export_request *request)
{
    const ckpt_export_options *options = request->options;
    if (!local_is_address(request->destination))
        return CKPT_OK;
    files->cancel = &op_meter(request->op)->cancel;
    VEC_EACH (each, &request->bases->opened) { /* an imported adapter's is only among these */
        const ckpt_weights *weights = (*each)->weights;
        if (weights && !source_list(weights->scan.source)->is_remote)
            TRY(add_listed(files, (struct file_base){.path = weights->address},
                           source_list(weights->scan.source)));
    }
    TRY(excuse_unusable(add_chain(files, request->checkpoint, request)));
    for (size_t i = 0; i < options->average_count; i++)
        TRY(excuse_unusable(add_chain(files, options->average[i], request)));
    return CKPT_OK;
}

void base_files_free(struct base_files *files)
{
    map_free(&files->paths);
    map_free(&files->files);
    map_free(&files->folders);
    arena_free(&files->arena);
}

/* ---- Keeping them ---- */

int base_files_check_replace(void *arg, const char *path)
{
    const struct base_files *files = arg;
    struct name_identity name;
    const struct file_base *base =
        identify_name(&name, path) ? map_get(&files->files, &name, sizeof name) : NULL;
    if (!base)
        return CKPT_OK;
    if (path_is_adapter(path) && base->sha256) { /* it may have been put beside the base since */
        char now[DIGEST_TEXT_SIZE];
        TRY(digest_weights(now, base->path, files->cancel));
        if (strcmp(now, base->sha256) != 0)
            return CKPT_OK;
    }
    return fail(CKPT_EINVAL,
                "cannot replace %s: an exported checkpoint needs %s as its base, and has no copy "
                "of it. Export to another place",
                path, base->path);
}

bool base_files_are_in(const struct base_files *files, const char *folder)
{
    struct identity identity;
    return identify(&identity, folder, 0) && map_get(&files->folders, &identity, sizeof identity);
}

void base_files_warn_of_additions(const struct base_files *files, ckpt_store *store)
{
    if (files->enclosing)
        store_warn(store,
                   "the export is inside the base %s, whose weights count as changed until it is "
                   "moved out",
                   files->enclosing);
}

static int check_all_at(struct base_files *files, struct path_list *names, const char *destination)
{
    char path[PATH_MAX];
    struct stat status;
    if (!realpath(destination, path) || stat(path, &status) != 0)
        return CKPT_OK;
    if (!S_ISDIR(status.st_mode))
        return base_files_check_replace(files, path);
    if (base_files_are_in(files, path))
        TRY(local_list(names, &files->arena, AT_FDCWD, path));
    VEC_EACH (name, names) {
        const char *inside = arena_format(&files->arena, "%s/%s", path, *name);
        TRY(inside ? base_files_check_replace(files, inside) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

int base_files_check_destination(const struct export_request *request)
{
    struct base_files files = {0};
    struct path_list names = {0};
    int rc = base_files_find(&files, request);
    if (rc == CKPT_OK)
        rc = check_all_at(&files, &names, request->destination);
    if (rc == CKPT_OK)
        base_files_warn_of_additions(&files, checkpoint_store(request->checkpoint));
    VEC_FREE(&names);
    base_files_free(&files);
    return rc;
}
