/* A source on a local filesystem. It is listed once, and every read proves that its file is still
 * the one listed, so an import never holds a mix of old and new bytes. */
#include "backends/blob.h"
#include "engine/files/local.h"
#include "engine/files/source.h"

#include <chunkpoint/chunkpoint.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

struct local_source {
    int root;
    struct descriptor_cache descriptors;
};

/* A path may lead into the Hub's cache. Each such file is checked at its first use. */
struct linked_blob {
    char name[BLOB_NAME_SIZE];
    pthread_mutex_t lock; /* held while it is checked */
    bool checked, good;
};

struct folder {
    const char *path; /* "" or with a final slash */
    dev_t device;
    ino_t inode;
    size_t parent; /* in the walk's folders; the root is its own */
};

struct walk {
    struct file_source *source;
    const struct source_options *options;
    bool has_store;
    struct stat store;
    VEC(struct folder) folders;
};

/* The inode is left out: FUSE and SMB mounts may number a file anew at any time. */
static uint64_t version_of(const struct stat *status)
{
    int64_t fields[] = {status->st_size, status->st_mtim.tv_sec, status->st_mtim.tv_nsec};
    return XXH3_64bits(fields, sizeof fields);
}

static int look_at(struct stat *status, int root, const char *shown_root, const char *path)
{
    if (strlen(path) >= CKPT_MAX_NAME_BYTES)
        return fail(CKPT_ELIMIT, "%s%s: the path is past the limit of %d bytes", shown_root, path,
                    CKPT_MAX_NAME_BYTES - 1);
    if (fstatat(root, path, status, 0) != 0) {
        int error = errno;
        if (error == ELOOP)
            return fail(CKPT_EINVAL, "%s%s is a loop of symbolic links", shown_root, path);
        if (error == ENOENT && fstatat(root, path, status, AT_SYMLINK_NOFOLLOW) == 0)
            return fail(CKPT_EINVAL, "%s%s is a dangling symbolic link", shown_root, path);
        return fail_errno(error, "cannot read %s%s", shown_root, path);
    }
    if (!S_ISREG(status->st_mode) && !S_ISDIR(status->st_mode))
        return fail(CKPT_EINVAL, "%s%s is a pipe, socket or device, not a regular file", shown_root,
                    path);
    return CKPT_OK;
}

static int add_file(struct file_source *source, const char *path, const struct stat *status)
{
    if (faccessat(source->local->root, path, R_OK, AT_EACCESS) != 0)
        return fail_errno(errno, "cannot read %s%s", source->listing.root, path);
    struct source_file file = {.owner = source,
                               .path = path,
                               .size = (uint64_t)status->st_size,
                               .executable = (status->st_mode & S_IXUSR) != 0,
                               .version = version_of(status)};
    struct linked_blob blob = {.lock = PTHREAD_MUTEX_INITIALIZER};
    if (blob_name_of_path(blob.name, source->local->root, path) &&
        !(file.blob = arena_copy(&source->arena, &blob, sizeof blob)))
        return CKPT_ENOMEM;
    if (file.size == 0) /* nothing will read it */
        TRY(local_source_check(&file, source->options.cancel));
    return VEC_PUSH(&source->listing.files, file);
}

static bool is_store(const struct walk *walk, const struct stat *status)
{
    return walk->has_store && status->st_dev == walk->store.st_dev &&
           status->st_ino == walk->store.st_ino;
}

static int add_folder(struct walk *walk, size_t parent, const char *path, const struct stat *status)
{
    struct file_source *source = walk->source;
    for (size_t at = parent;; at = walk->folders.items[at].parent) {
        const struct folder *above = &walk->folders.items[at];
        if (above->device == status->st_dev && above->inode == status->st_ino)
            return fail(CKPT_EINVAL, "%s%s makes a loop: it links to a folder that holds it",
                        source->listing.root, path);
        if (at == 0)
            break;
    }
    struct folder folder = {arena_format(&source->arena, "%s/", path), status->st_dev,
                            status->st_ino, parent};
    return folder.path ? VEC_PUSH(&walk->folders, folder) : CKPT_ENOMEM;
}

static int visit(struct walk *walk, size_t parent, const char *name)
{
    struct file_source *source = walk->source;
    struct source_listing *listing = &source->listing;
    TRY(cancel_check(walk->options->cancel));
    if (listing->files.count + walk->folders.count >= CKPT_MAX_ENTRIES)
        return fail(CKPT_ELIMIT, "%s: its files and folders are past the limit of %d",
                    listing->root, CKPT_MAX_ENTRIES);
    const char *path = arena_format(&source->arena, "%s%s", walk->folders.items[parent].path, name);
    if (!path)
        return CKPT_ENOMEM;
    if (walk->options->skip_git && strcmp(name, ".git") == 0)
        return VEC_PUSH(&listing->skipped, path);
    struct stat status;
    TRY(look_at(&status, source->local->root, listing->root, path));
    if (is_store(walk, &status))
        return VEC_PUSH(&listing->skipped, path);
    return S_ISDIR(status.st_mode) ? add_folder(walk, parent, path, &status)
                                   : add_file(source, path, &status);
}

static int visit_folder(struct walk *walk, size_t index)
{
    struct file_source *source = walk->source;
    const char *path = walk->folders.items[index].path;
    struct path_list names = {0};
    struct arena arena = {0};
    int rc = local_list(&names, &arena, source->local->root, path);
    if (rc != CKPT_OK)
        error_prefix("%s%s", source->listing.root, path);
    for (size_t i = 0; i < names.count && rc == CKPT_OK; i++)
        rc = visit(walk, index, names.items[i]);
    if (rc == CKPT_OK && names.count == 0 && index > 0) {
        const char *bare = arena_format(&source->arena, "%.*s", (int)strlen(path) - 1, path);
        rc = bare ? VEC_PUSH(&source->listing.empty_folders, bare) : CKPT_ENOMEM;
    }
    VEC_FREE(&names);
    arena_free(&arena);
    return rc;
}

static int list_folder(struct file_source *source, const struct stat *status,
                       const struct source_options *options)
{
    struct walk walk = {.source = source, .options = options};
    walk.has_store = options->store && stat(options->store, &walk.store) == 0;
    if (is_store(&walk, status))
        return fail(CKPT_EINVAL, "%s is the store itself", source->listing.root);
    int rc = VEC_PUSH(&walk.folders, (struct folder){"", status->st_dev, status->st_ino, 0});
    for (size_t i = 0; i < walk.folders.count && rc == CKPT_OK; i++)
        rc = visit_folder(&walk, i);
    VEC_FREE(&walk.folders);
    if (rc == CKPT_OK && source->listing.files.count == 0)
        return fail(CKPT_EINVAL, "%s is an empty folder: it holds no files", source->listing.root);
    return rc;
}

/* Sets the root and the name. A folder given as "." or ".." goes by its real name. */
static int name_source(struct file_source *source, char *path)
{
    struct source_listing *listing = &source->listing;
    size_t size = strlen(path);
    while (size > 0 && path[size - 1] == '/')
        path[--size] = '\0';
    listing->root = listing->is_folder
                        ? arena_format(&source->arena, "%s/", path)
                        : arena_format(&source->arena, "%.*s", path_folder_size(path), path);
    char real[PATH_MAX];
    bool nameless = !path_is_contained(path_name(path)) && realpath(path, real);
    listing->name = arena_strdup(&source->arena, path_name(nameless ? real : path));
    return listing->root && listing->name ? CKPT_OK : CKPT_ENOMEM;
}

int local_source_open(struct file_source *source, const char *address)
{
    source->local =
        arena_copy(&source->arena, &(struct local_source){.root = -1}, sizeof *source->local);
    if (!source->local)
        return CKPT_ENOMEM;
    struct source_listing *listing = &source->listing;
    char *path;
    struct stat status;
    TRY(local_path(&path, &source->arena, address));
    TRY(look_at(&status, AT_FDCWD, "", path));
    listing->is_folder = S_ISDIR(status.st_mode);
    TRY(name_source(source, path));
    source->local->root =
        open(*listing->root ? listing->root : ".", O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (source->local->root < 0)
        return fail_errno(errno, "cannot read %s", address);
    /* Without O_NONBLOCK, a file that has since become a pipe would hang the open. */
    descriptors_init(&source->local->descriptors, source->local->root, O_RDONLY | O_NONBLOCK);
    return listing->is_folder ? list_folder(source, &status, &source->options)
                              : add_file(source, listing->name, &status);
}

int local_source_find(const struct source_file **file, struct file_source *source, const char *path)
{
    struct source_listing *listing = &source->listing;
    struct stat status;
    int rc = look_at(&status, source->local->root, listing->root, path);
    if (rc != CKPT_OK || S_ISDIR(status.st_mode))
        return rc == CKPT_ENOTFOUND ? CKPT_OK : rc;
    const char *copy = arena_strdup(&source->arena, path);
    TRY(copy ? add_file(source, copy, &status) : CKPT_ENOMEM);
    *file = &listing->files.items[listing->files.count - 1];
    return CKPT_OK;
}

static int read_unchanged(const struct source_file *file, int fd, uint64_t offset, uint8_t *bytes,
                          size_t size)
{
    const char *root = file->owner->listing.root;
    size_t done = 0;
    for (ssize_t got = 1; done < size && got != 0;) {
        got = pread(fd, bytes + done, size - done, (off_t)(offset + done));
        if (got < 0 && errno != EINTR)
            return fail_errno(errno, "cannot read %s%s", root, file->path);
        done += got > 0 ? (size_t)got : 0;
    }
    /* After the read: a writer stamps the file before its bytes can be seen. */
    struct stat status;
    if (fstat(fd, &status) != 0)
        return fail_errno(errno, "cannot read %s%s", root, file->path);
    if (done < size || version_of(&status) != file->version)
        return fail(CKPT_ECONFLICT,
                    "%s%s changed while it was being read: try again once it is whole", root,
                    file->path);
    return CKPT_OK;
}

static int check_blob(const struct source_file *file, int fd, const cancel_flag *cancel)
{
    struct linked_blob *blob = file->blob;
    const char *root = file->owner->listing.root;
    pthread_mutex_lock(&blob->lock);
    int rc = blob->checked ? CKPT_OK : blob_check(&blob->good, blob->name, fd, file->size, cancel);
    blob->checked = rc == CKPT_OK;
    bool good = blob->good;
    pthread_mutex_unlock(&blob->lock);
    if (rc != CKPT_OK)
        return fail_within(rc, "%s%s", root, file->path);
    return good ? CKPT_OK
                : fail(CKPT_EINVAL,
                       "%s%s is damaged: it is a blob of the Hub's cache that does not match "
                       "its checksum; download it again, or if you edited it, put a copy in the "
                       "link's place",
                       root, file->path);
}

int local_source_check(const struct source_file *file, const cancel_flag *cancel)
{
    return file->blob ? local_source_read(file, 0, NULL, 0, cancel) : CKPT_OK;
}

int local_source_read(const struct source_file *file, uint64_t offset, void *bytes, size_t size,
                      const cancel_flag *cancel)
{
    struct file_source *source = file->owner;
    int fd = descriptors_take(&source->local->descriptors, file->path);
    if (fd < 0)
        return fail_errno(errno, "cannot read %s%s", source->listing.root, file->path);
    int rc = file->blob ? check_blob(file, fd, cancel) : CKPT_OK;
    if (rc == CKPT_OK)
        rc = read_unchanged(file, fd, offset, bytes, size);
    descriptors_give(&source->local->descriptors, fd);
    return rc;
}

void local_source_close(struct local_source *source)
{
    if (!source || source->root < 0)
        return;
    descriptors_free(&source->descriptors);
    close(source->root);
}
