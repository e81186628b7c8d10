/* A destination on a local filesystem.
 *
 * All work is done below the root, the deepest folder on the way to the destination that exists
 * already. Files are written to a tree in a draft there. A commit then moves each topmost
 * thing that the root lacks into place, so a new folder appears whole, by one rename. On a bucket
 * mount the draft lies elsewhere, and is copied.
 *
 * Nothing is created through a symbolic link below the root, and one in a file's place is replaced,
 * not followed. Close uses no memory, so it cleans up after any failure. */
#include "engine/files/destination.h"

#include "base/file.h"
#include "base/map.h"
#include "base/pool.h"
#include "engine/files/bucket_mount.h"
#include "engine/files/draft.h"
#include "engine/files/local.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    SYNC_THREADS = 16, /* they wait, and the disk serves their flushes together */
    WRITEBACK_ALIGNMENT = 64 * 1024
};

/* A file or folder that the export needs, by its path from the root. Parents come first. */
struct node {
    const char *path;
    const struct destination_file *file; /* NULL for a folder */
    bool exists;                         /* a folder that the root has already */
    bool moves; /* it is renamed into place; otherwise a folder above it is */
};

struct local_destination {
    struct destination_options options;
    const char *shown_root; /* "" or with a final slash */
    const char *base;       /* from the root to the destination */
    int root, tree;
    int elsewhere; /* the folder that holds the draft, if the root is on a bucket mount; or -1 */
    struct draft_folder draft;
    VEC(struct node) nodes;
    const char **paths;        /* of the options' files, from the root */
    struct map kinds;          /* of the nodes, by path */
    struct path_list obsolete; /* files that are in the way */
    size_t made, set_aside,
        placed; /* how many nodes, obsolete files and nodes have been dealt with */
    bool committed;
    struct descriptor_cache descriptors;
    struct arena arena;
};

static const char a_file, a_new_folder, an_old_folder;

static int cannot(const struct local_destination *destination, int error, const char *verb,
                  const char *path)
{
    return fail_errno(error, "cannot %s %s%s", verb, destination->shown_root, path);
}

/* ---- Checking for obstacles ---- */

/* Drops the empty and "." parts of a relative path, in place. */
static char *tidy(char *path)
{
    char *out = path;
    for (const char *at = path; *at; at += strspn(at, "/")) {
        size_t size = strcspn(at, "/");
        if (size > 1 || (size == 1 && *at != '.')) {
            if (out > path)
                *out++ = '/';
            out = (char *)memmove(out, at, size) + size;
        }
        at += size;
    }
    *out = '\0';
    return path;
}

static int open_root(struct local_destination *destination, const char *address)
{
    char *path;
    TRY(local_path(&path, &destination->arena, address));
    bool whole = !destination_is_lone_file(&destination->options) && *path_name(path);
    char *root = arena_format(&destination->arena, "%s%s", path, whole ? "/" : "");
    if (!root)
        return CKPT_ENOMEM;
    destination->root = local_open_deepest(root);
    if (destination->root < 0)
        return fail_errno(errno, "cannot write to %s", address);
    destination->shown_root = root;
    destination->base = tidy(path + min_u64(strlen(root), strlen(path)));
    if (*destination->base && !path_is_contained(destination->base))
        return fail(CKPT_ENOTFOUND, "cannot write to %s: no such folder", address);
    return CKPT_OK;
}

static int mark_obsolete(struct local_destination *destination, const char *path, const char *why)
{
    const struct destination_options *options = &destination->options;
    const char *shown = arena_format(&destination->arena, "%s%s", destination->shown_root, path);
    if (!shown)
        return CKPT_ENOMEM;
    if (options->check_replace)
        TRY(options->check_replace(options->check_replace_arg, shown));
    if (!options->overwrite)
        return fail(CKPT_EEXISTS, "%s already exists%s; use overwrite to replace it", shown, why);
    return VEC_PUSH(&destination->obsolete, path);
}

/* For a node whose parent exists. */
static int inspect(struct local_destination *destination, struct node *wanted)
{
    struct stat status;
    if (fstatat(destination->root, wanted->path, &status, AT_SYMLINK_NOFOLLOW) != 0) {
        wanted->moves = true;
        return errno == ENOENT ? CKPT_OK : cannot(destination, errno, "write", wanted->path);
    }
    bool folder = S_ISDIR(status.st_mode), link = S_ISLNK(status.st_mode);
    if (!wanted->file && !folder)
        return fail(CKPT_EEXISTS, "%s%s is a %s, where a folder is needed", destination->shown_root,
                    wanted->path, link ? "symbolic link" : "file");
    if (wanted->file && !link && !S_ISREG(status.st_mode))
        return fail(CKPT_EEXISTS, "%s%s is a %s, where a file is needed", destination->shown_root,
                    wanted->path, folder ? "folder" : "pipe, socket or device");
    wanted->exists = folder;
    wanted->moves = !folder;
    return folder ? CKPT_OK : mark_obsolete(destination, wanted->path, "");
}

/* Adds the first `size` bytes of `path`. `kind` arrives as its parent's and leaves as its own. */
static int add_node(struct local_destination *destination, const char **kind, const char *path,
                    size_t size, const struct destination_file *file)
{
    const char *known = map_get(&destination->kinds, path, size);
    if (known && (file || known == &a_file))
        return fail(CKPT_EINVAL, "%s%.*s would be written twice: two things have that name",
                    destination->shown_root, (int)size, path);
    if (known) {
        *kind = known;
        return CKPT_OK;
    }
    struct node added = {file ? path : arena_format(&destination->arena, "%.*s", (int)size, path),
                         file, false, false};
    if (!added.path)
        return CKPT_ENOMEM;
    if (*kind == &an_old_folder)
        TRY(inspect(destination, &added));
    *kind = file ? &a_file : added.exists ? &an_old_folder : &a_new_folder;
    TRY(map_put(&destination->kinds, path, size, *kind));
    return VEC_PUSH(&destination->nodes, added);
}

static int add_file(struct local_destination *destination, size_t index)
{
    const struct destination_file *file = &destination->options.files[index];
    const char *slash = *destination->base && *file->path ? "/" : "";
    const char *path =
        arena_format(&destination->arena, "%s%s%s", destination->base, slash, file->path);
    if (!path)
        return CKPT_ENOMEM;
    destination->paths[index] = path;
    const char *kind = &an_old_folder;
    for (const char *end = path; (end = strchr(end, '/')); end++)
        TRY(add_node(destination, &kind, path, (size_t)(end - path), NULL));
    return add_node(destination, &kind, path, strlen(path), file->is_folder ? NULL : file);
}

static int mark_obsolete_if_stale(struct local_destination *destination, const char *folder,
                                  const char *name)
{
    const char *path =
        arena_format(&destination->arena, "%s%s%s", folder, *folder ? "/" : "", name);
    if (!path)
        return CKPT_ENOMEM;
    bool stale = false;
    if (!map_get(&destination->kinds, path, strlen(path)))
        TRY(destination->options.is_stale(&stale, destination->options.is_stale_arg, path));
    struct stat status;
    if (!stale || fstatat(destination->root, path, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        S_ISDIR(status.st_mode))
        return CKPT_OK;
    return mark_obsolete(destination, path, ", and would be taken for the exported weights");
}

static int mark_obsolete_stale_files(struct local_destination *destination, const char *folder)
{
    struct path_list names = {0};
    int rc = local_list(&names, &destination->arena, destination->root, folder);
    if (rc != CKPT_OK)
        error_prefix("%s%s", destination->shown_root, folder);
    for (size_t i = 0; i < names.count && rc == CKPT_OK; i++)
        rc = mark_obsolete_if_stale(destination, folder, names.items[i]);
    VEC_FREE(&names);
    return rc;
}

static int check_obstacles(struct local_destination *destination)
{
    destination->paths =
        arena_alloc(&destination->arena, destination->options.count, sizeof *destination->paths);
    if (!destination->paths)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < destination->options.count; i++)
        TRY(add_file(destination, i));
    if (*destination->base || !destination->options.is_stale)
        return CKPT_OK;
    TRY(mark_obsolete_stale_files(destination, ""));
    VEC_EACH (folder, &destination->nodes)
        if (folder->exists)
            TRY(mark_obsolete_stale_files(destination, folder->path));
    return CKPT_OK;
}

/* ---- Writing ---- */

static int make_file(struct local_destination *destination, const struct node *node)
{
    int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
    int fd = openat(destination->tree, node->path, flags, node->file->executable ? 0777 : 0666);
    if (fd < 0)
        return cannot(destination, errno, "create", node->path);
    /* A full disk shows at once, and the writes allocate nothing. Not every filesystem can. */
    off_t size = (off_t)node->file->size;
    int error = size >= (off_t)MIB && fallocate(fd, 0, 0, size) != 0 ? errno : 0;
    close(fd);
    bool no_room = error == ENOSPC || error == EDQUOT || error == EFBIG;
    return no_room ? cannot(destination, error, "write", node->path) : CKPT_OK;
}

static int make_tree(struct local_destination *destination)
{
    bool is_apart = destination->elsewhere >= 0;
    int error =
        draft_open(&destination->draft, is_apart ? destination->elsewhere : destination->root);
    if (!error && is_apart && fchmod(destination->draft.folder, 0700) != 0)
        error = errno;
    if (!error && (mkdirat(destination->draft.folder, DRAFT_NEW, 0777) != 0 ||
                   (destination->tree = openat(destination->draft.folder, DRAFT_NEW,
                                               O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0))
        error = errno;
    if (error)
        return cannot(destination, error, "write to",
                      *destination->base || *destination->shown_root ? destination->base : ".");
    descriptors_init(&destination->descriptors, destination->tree, O_WRONLY);
    while (destination->made < destination->nodes.count) {
        const struct node *next = &destination->nodes.items[destination->made++];
        TRY(cancel_check(destination->options.cancel));
        if (next->file)
            TRY(make_file(destination, next));
        else if (mkdirat(destination->tree, next->path, 0777) != 0)
            return cannot(destination, errno, "create", next->path);
    }
    return CKPT_OK;
}

static int make_tree_elsewhere(struct local_destination *destination)
{
    const char *folder = arena_format(&destination->arena, "%s/", bucket_mount_draft_folder());
    if (!folder)
        return CKPT_ENOMEM;
    draft_sweep(folder);
    destination->elsewhere = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int rc =
        destination->elsewhere < 0 ? fail_errno(errno, "cannot open it") : make_tree(destination);
    return rc == CKPT_OK ? rc : fail_within(rc, "drafting the export in %s (TMPDIR)", folder);
}

int local_destination_open(struct local_destination **out, const char *address,
                           const struct destination_options *options)
{
    *out = NULL;
    struct local_destination *destination = mem_alloc(1, sizeof *destination);
    if (!destination)
        return CKPT_ENOMEM;
    *destination =
        (struct local_destination){.options = *options, .root = -1, .tree = -1, .elsewhere = -1};
    int rc = open_root(destination, address);
    if (rc == CKPT_OK) {
        draft_sweep(destination->shown_root);
        rc = check_obstacles(destination);
    }
    if (rc == CKPT_OK)
        rc = bucket_mount_holds(destination->root) ? make_tree_elsewhere(destination)
                                                   : make_tree(destination);
    if (rc == CKPT_OK)
        *out = destination;
    else
        local_destination_close(destination);
    return rc;
}

/* The disk works while the next chunks are decoded. The edges wait for their neighbours, or they
 * would be written twice. */
static void start_writeback(int fd, uint64_t offset, size_t size)
{
    uint64_t first = round_up(offset, WRITEBACK_ALIGNMENT);
    uint64_t end = (offset + size) / WRITEBACK_ALIGNMENT * WRITEBACK_ALIGNMENT;
    if (first < end)
        sync_file_range(fd, (off_t)first, (off_t)(end - first), SYNC_FILE_RANGE_WRITE);
}

int local_destination_write(struct local_destination *destination,
                            const struct destination_file *file, uint64_t offset, const void *bytes,
                            size_t size)
{
    const char *path = destination->paths[file - destination->options.files];
    int fd = descriptors_take(&destination->descriptors, path);
    if (fd < 0)
        return cannot(destination, errno, "write", path);
    int error = file_write_fully(fd, bytes, size, offset);
    if (!error)
        start_writeback(fd, offset, size);
    descriptors_give(&destination->descriptors, fd);
    return error ? cannot(destination, error, "write", path) : CKPT_OK;
}

/* ---- Committing ---- */

static int sync_path(const struct local_destination *destination, int parent, const char *path,
                     bool folder)
{
    int error = local_sync(parent, path, folder);
    return error ? cannot(destination, error, "sync", path) : CKPT_OK;
}

static int sync_node(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct local_destination *destination = arg;
    const struct node *node = &destination->nodes.items[index];
    TRY(cancel_check(destination->options.cancel));
    return node->exists ? CKPT_OK
                        : sync_path(destination, destination->tree, node->path, !node->file);
}

struct aside_name {
    char text[32];
};

/* Where an obsolete file waits, in the draft. */
static struct aside_name aside(size_t index)
{
    struct aside_name name;
    snprintf(name.text, sizeof name.text, DRAFT_OLD "/%zu", index);
    return name;
}

/* Every old file goes before any new one comes. A crash in between leaves a model that is plainly
 * incomplete, never one that loads with shards of two checkpoints. */
static int set_aside(struct local_destination *destination)
{
    if (destination->obsolete.count > 0 && mkdirat(destination->draft.folder, DRAFT_OLD, 0777) != 0)
        return cannot(destination, errno, "replace", destination->obsolete.items[0]);
    for (; destination->set_aside < destination->obsolete.count; destination->set_aside++) {
        const char *path = destination->obsolete.items[destination->set_aside];
        if (renameat(destination->root, path, destination->draft.folder,
                     aside(destination->set_aside).text) != 0)
            return cannot(destination, errno, "replace", path);
    }
    return CKPT_OK;
}

static int place(const struct local_destination *destination, const char *path)
{
    /* Something may have taken the name since the check. NFS cannot tell, and says EINVAL. */
    unsigned flags = destination->options.overwrite ? 0 : RENAME_NOREPLACE;
    if (renameat2(destination->tree, path, destination->root, path, flags) == 0 ||
        (errno == EINVAL && renameat(destination->tree, path, destination->root, path) == 0))
        return CKPT_OK;
    return cannot(destination, errno, "create", path);
}

/* Here too every old file goes before any new one comes, but none can be brought back. */
static int copy_into_place(struct local_destination *destination)
{
    VEC_EACH (path, &destination->obsolete)
        if (unlinkat(destination->root, *path, 0) != 0)
            return cannot(destination, errno, "replace", *path);
    for (; destination->placed < destination->nodes.count; destination->placed++) {
        const struct node *next = &destination->nodes.items[destination->placed];
        TRY(cancel_check(destination->options.cancel));
        int error =
            next->exists ? 0 : bucket_mount_copy(destination->tree, destination->root, next->path);
        if (error)
            return cannot(destination, error, "write", next->path);
    }
    destination->committed = true;
    return CKPT_OK;
}

int local_destination_commit(struct local_destination *destination)
{
    int error = descriptors_flush(&destination->descriptors);
    if (error)
        return cannot(destination, error, "write", destination->base);
    if (destination->elsewhere >= 0)
        return copy_into_place(destination);
    TRY(parallel_for(destination->nodes.count, SYNC_THREADS, sync_node, destination));
    TRY(cancel_check(destination->options.cancel));
    /* One file replaces another in a single step, which cannot be undone. */
    bool one_step =
        destination_is_lone_file(&destination->options) && destination->obsolete.count == 1;
    if (!one_step)
        TRY(set_aside(destination));
    for (; destination->placed < destination->nodes.count; destination->placed++)
        if (destination->nodes.items[destination->placed].moves)
            TRY(place(destination, destination->nodes.items[destination->placed].path));
    destination->committed = one_step;
    VEC_EACH (folder, &destination->nodes)
        if (folder->exists)
            TRY(sync_path(destination, destination->root, folder->path, true));
    TRY(sync_path(destination, destination->root, ".", true));
    destination->committed = true;
    return CKPT_OK;
}

static void roll_back(struct local_destination *destination)
{
    while (destination->placed > 0) {
        const struct node *last = &destination->nodes.items[--destination->placed];
        if (destination->elsewhere >= 0 && !last->exists)
            unlinkat(destination->root, last->path, last->file ? 0 : AT_REMOVEDIR);
        else if (last->moves)
            renameat(destination->root, last->path, destination->tree, last->path);
    }
    /* An old file that cannot go back stays in the draft, which then is kept. */
    while (destination->set_aside > 0) {
        size_t last = --destination->set_aside;
        renameat(destination->draft.folder, aside(last).text, destination->root,
                 destination->obsolete.items[last]);
    }
}

/* By its nodes, which reaches any depth and needs no descriptor. */
static void remove_tree(struct local_destination *destination)
{
    while (destination->made > 0) {
        const struct node *last = &destination->nodes.items[--destination->made];
        unlinkat(destination->tree, last->path, last->file ? 0 : AT_REMOVEDIR);
    }
    if (destination->committed)
        unlinkat(destination->draft.folder, DRAFT_NEW, AT_REMOVEDIR);
    while (destination->set_aside > 0)
        unlinkat(destination->draft.folder, aside(--destination->set_aside).text, 0);
}

void local_destination_close(struct local_destination *destination)
{
    if (!destination)
        return;
    if (destination->tree >= 0) {
        descriptors_free(&destination->descriptors);
        if (!destination->committed)
            roll_back(destination);
        remove_tree(destination);
        close(destination->tree);
    }
    draft_close(&destination->draft);
    if (destination->elsewhere >= 0)
        close(destination->elsewhere);
    if (destination->root >= 0)
        close(destination->root);
    VEC_FREE(&destination->nodes);
    VEC_FREE(&destination->obsolete);
    map_free(&destination->kinds);
    arena_free(&destination->arena);
    mem_free(destination);
}
