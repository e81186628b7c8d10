/* Walking a store's folders, to list its objects or to clear what interrupted puts left.
 *
 * A folder's name is sorted with a slash after it, which puts whole keys in byte order. Names are
 * filtered before anything is asked about them: the log is listed from its last key at every
 * append, and that must not cost a stat per record. */
#include "backends/posix/internal.h"

#include "backends/key.h"
#include "base/system.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct walk {
    const struct posix_store *store;
    const char *prefix, *after;
    bool leftovers; /* give the temporary files and folders instead of the objects */
    int (*visit)(const struct walk *walk, const char *key, const struct stat *info);
    const ckpt_call *call;

    ckpt_list_fn found;
    void *arg;
    int64_t age_ms;
    struct failure *first; /* if set, it keeps the first failure, and the walk goes on */
};

/* One folder on the way down. */
struct walk_level {
    const struct walk_level *above;
    const char *key; /* empty, or ending in a slash */
    DIR *folder;
    struct stat info;
    struct arena arena;
    VEC(const char *) keys; /* those of folders end in a slash */
};

/* A loop of symbolic links leads to no object, just as a dangling one does. */
static int fail_unless_gone(const struct walk *walk, const char *key)
{
    if (errno_is_absence(errno) || errno == ELOOP)
        return CKPT_OK;
    return fail_errno(errno, "cannot list %s/%s", walk->store->root, key);
}

static bool wants_file(const struct walk *walk, const struct walk_level *level, const char *key)
{
    const char *name = key + strlen(level->key);
    if (!walk->leftovers) {
        /* NFS keeps a removed file under such a name while someone has it open. */
        bool hidden = text_starts_with(name, HIDDEN_PREFIX) ||
                      (!walk->store->local && text_starts_with(name, ".nfs"));
        return !hidden && text_starts_with(key, walk->prefix) && strcmp(key, walk->after) > 0;
    }
    size_t skipped = strlen(TEMPORARY_PREFIX) + TEMPORARY_DIGITS;
    const char *name_prefix = walk->prefix + strnlen(walk->prefix, strlen(level->key));
    return text_starts_with(name, TEMPORARY_PREFIX) && strlen(name) > skipped &&
           text_starts_with(name + skipped, name_prefix);
}

/* The walk starts in the prefix's own folder, so the prefix never reaches below `key`. */
static bool wants_folder(const struct walk *walk, const struct walk_level *level, const char *key)
{
    return !text_starts_with(key + strlen(level->key), HIDDEN_PREFIX) &&
           text_starts_with(key, walk->prefix) && strncmp(key, walk->after, strlen(key)) >= 0;
}

static bool wants_type(const struct walk *walk, mode_t mode)
{
    return S_ISREG(mode) || (walk->leftovers && S_ISDIR(mode));
}

/* The folder has just shown the name, so its absence may be only a memory. As fstatat(2). */
static int examine(const struct walk *walk, const struct walk_level *level, const char *name,
                   struct stat *info)
{
    int folder = dirfd(level->folder), rc = fstatat(folder, name, info, 0);
    if (rc == 0 || errno != ENOENT || walk->store->local)
        return rc;
    return path_forget_absence(folder, name) == 0 ? fstatat(folder, name, info, 0) : -1;
}

static int consider(const struct walk *walk, struct walk_level *level, const struct dirent *entry)
{
    const char *name = entry->d_name;
    char key[KEY_LONGEST + NAME_MAX + 2];
    size_t size = (size_t)snprintf(key, sizeof key, "%s%s/", level->key, name);
    if (size >= sizeof key || strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
        return CKPT_OK;
    bool as_folder = size < KEY_LONGEST && wants_folder(walk, level, key);
    key[size - 1] = '\0';
    bool as_file = wants_file(walk, level, key);

    unsigned type = entry->d_type;
    if ((as_file || as_folder) && (type == DT_LNK || type == DT_UNKNOWN)) {
        struct stat info;
        if (examine(walk, level, name, &info) != 0)
            return fail_unless_gone(walk, key);
        type = IFTODT(info.st_mode);
    }
    if (type == DT_DIR && as_folder)
        key[size - 1] = '/';
    else if (!as_file || !wants_type(walk, DTTOIF(type)))
        return CKPT_OK;
    const char *kept = arena_strdup(&level->arena, key);
    return kept ? VEC_PUSH(&level->keys, kept) : CKPT_ENOMEM;
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static int read_keys(const struct walk *walk, struct walk_level *level)
{
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(level->folder);
        if (!entry)
            break;
        TRY(consider(walk, level, entry));
    }
    if (errno != 0)
        TRY(fail_unless_gone(walk, level->key));
    VEC_SORT(&level->keys, compare_keys);
    return CKPT_OK;
}

static int visit_file(const struct walk *walk, const struct walk_level *level, const char *key)
{
    struct stat info;
    if (examine(walk, level, key + strlen(level->key), &info) != 0)
        return fail_unless_gone(walk, key);
    return wants_type(walk, info.st_mode) ? walk->visit(walk, key, &info) : CKPT_OK;
}

static int walk_folder(const struct walk *walk, const struct walk_level *above, const char *key);

static int walk_level(const struct walk *walk, struct walk_level *level)
{
    if (fstat(dirfd(level->folder), &level->info) != 0)
        return fail_unless_gone(walk, level->key);
    for (const struct walk_level *up = level->above; up; up = up->above)
        if (up->info.st_dev == level->info.st_dev && up->info.st_ino == level->info.st_ino)
            return CKPT_OK; /* a symbolic link led back up */
    TRY(read_keys(walk, level));
    VEC_EACH (key, &level->keys) {
        TRY(ckpt_call_check(walk->call));
        bool is_folder = (*key)[strlen(*key) - 1] == '/';
        int rc = is_folder ? walk_folder(walk, level, *key) : visit_file(walk, level, *key);
        if (walk->first)
            failure_keep(walk->first, rc);
        else
            TRY(rc);
    }
    return CKPT_OK;
}

/* Leaves `level->folder` NULL if there is nothing to read. */
static int open_level(const struct walk *walk, struct walk_level *level)
{
    char path[PATH_MAX];
    TRY(path_join(path, walk->store->root, level->key));
    path_split(path, path); /* drops the final slash */
    int fd = path_open(walk->store, path, O_RDONLY | O_DIRECTORY);
    if (fd < 0) {
        /* A store that has a disk to itself shares its root with this folder of the system's. */
        bool foreign = errno == EACCES && strcmp(level->key, "lost+found/") == 0;
        return foreign ? CKPT_OK : fail_unless_gone(walk, level->key);
    }
    level->folder = fdopendir(fd);
    if (level->folder)
        return CKPT_OK;
    int rc = fail_unless_gone(walk, level->key);
    close(fd);
    return rc;
}

static int walk_folder(const struct walk *walk, const struct walk_level *above, const char *key)
{
    struct walk_level level = {.above = above, .key = key};
    TRY(open_level(walk, &level));
    if (!level.folder)
        return CKPT_OK;
    int rc = walk_level(walk, &level);
    closedir(level.folder);
    VEC_FREE(&level.keys);
    arena_free(&level.arena);
    if (walk->leftovers)
        folder_prune(walk->store, key);
    return rc;
}

static int walk_from_prefix(const struct walk *walk)
{
    const char *slash = strrchr(walk->prefix, '/');
    char key[KEY_LONGEST + 1];
    snprintf(key, sizeof key, "%.*s", slash ? (int)(slash + 1 - walk->prefix) : 0, walk->prefix);
    return walk_folder(walk, NULL, key);
}

static int report(const struct walk *walk, const char *key, const struct stat *info)
{
    return walk->found(walk->arg, key, (uint64_t)info->st_size);
}

int posix_list(void *self, const char *prefix, const char *after, ckpt_list_fn found, void *arg,
               const ckpt_call *call)
{
    return walk_from_prefix(&(struct walk){.store = self,
                                           .prefix = prefix,
                                           .after = after,
                                           .visit = report,
                                           .call = call,
                                           .found = found,
                                           .arg = arg});
}

static int remove_if_old(const struct walk *walk, const char *key, const struct stat *info)
{
    double written_ms = (double)info->st_mtim.tv_sec * 1e3 + (double)info->st_mtim.tv_nsec / 1e6;
    /* Any age will do for 0, even where the file server's clock runs ahead of ours. */
    if (walk->age_ms > 0 && (double)clock_wall_ms() - written_ms < (double)walk->age_ms)
        return CKPT_OK;
    char path[PATH_MAX];
    TRY(path_join(path, walk->store->root, key));
    if ((S_ISDIR(info->st_mode) ? rmdir(path) : unlink(path)) == 0 || errno_is_absence(errno))
        return CKPT_OK;
    return fail_errno(errno, "cannot remove %s", path);
}

int posix_clear_debris(void *self, const char *prefix, int64_t age_ms, const ckpt_call *call)
{
    TRY(filesystem_check_trusted(self));
    struct failure first = {0};
    TRY(walk_from_prefix(&(struct walk){.store = self,
                                        .prefix = prefix,
                                        .after = "",
                                        .leftovers = true,
                                        .visit = remove_if_old,
                                        .call = call,
                                        .age_ms = age_ms,
                                        .first = &first}));
    return failure_raise(&first);
}
