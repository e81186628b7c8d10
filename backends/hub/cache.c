/* The cache folder that is shared with huggingface_hub:
 *
 *     models--ORG--REPO/blobs/CHECKSUM           the bytes
 *     models--ORG--REPO/snapshots/COMMIT/PATH    a relative link to them
 *     models--ORG--REPO/refs/REVISION            the commit
 *     models--ORG--REPO/trees/COMMIT.json        the listing
 *     .locks/models--ORG--REPO/CHECKSUM.lock     held while a blob is downloaded
 *
 * Only blobs have to be written. The rest is done where it can be, so a read-only cache serves. */
#include "backends/hub/internal.h"

#include "base/file.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static int check_length(int size, const struct hub_repo *repo)
{
    if (size < PATH_MAX)
        return CKPT_OK;
    return fail(CKPT_ELIMIT, "a path in the cache at %.200s is too long", repo->settings.cache);
}

int hub_cache_path(char *path, const struct hub_repo *repo, const char *part, const char *name)
{
    return check_length(
        snprintf(path, PATH_MAX, "%s/%s/%s/%s", repo->settings.cache, repo->folder, part, name),
        repo);
}

int hub_cache_snapshot_path(char *path, const struct hub_repo *repo, const char *name)
{
    char part[sizeof "snapshots/" + COMMIT_DIGITS];
    snprintf(part, sizeof part, "snapshots/%s", repo->commit);
    return hub_cache_path(path, repo, part, name);
}

int hub_cache_failure(int error, const char *path)
{
    int status = fail_errno(error, "cannot write %s", path);
    return fail(status == CKPT_ENOSPACE || status == CKPT_EACCESS ? status : CKPT_EIO,
                "%s; HF_HUB_CACHE chooses another folder", ckpt_error_message());
}

int hub_cache_make_parents(const char *path)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", path);
    for (char *slash = folder; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (access(folder, F_OK) != 0 && mkdir(folder, 0777) != 0 && errno != EEXIST)
            return hub_cache_failure(errno, folder);
    }
    return CKPT_OK;
}

int hub_read_text(char *text, size_t size, const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno;
    ssize_t got = read(fd, text, size - 1);
    int error = got < 0 ? errno : 0;
    close(fd);
    while (got > 0 && strchr(" \t\r\n", text[got - 1]))
        got--;
    text[got > 0 ? got : 0] = '\0';
    return error;
}

/* Puts a file with this text, or a link to it, at `path` in one step. */
static void place(const char *path, const char *text, bool as_link)
{
    uint8_t random[8];
    char digits[2 * sizeof random + 1], temporary[PATH_MAX + sizeof digits + 8];
    if (hub_cache_make_parents(path) != CKPT_OK || random_fill(random, sizeof random) != CKPT_OK)
        return;
    snprintf(temporary, sizeof temporary, "%.*s/%s.tmp", (int)(strrchr(path, '/') - path), path,
             text_from_bytes(digits, random, sizeof random));
    int fd = as_link ? -1 : open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool made = as_link ? symlink(text, temporary) == 0
                        : fd >= 0 && file_write_fully(fd, text, strlen(text), 0) == 0;
    if (fd >= 0 && close(fd) != 0)
        made = false;
    if (!made || rename(temporary, path) != 0)
        unlink(temporary);
}

static void link_snapshot(const char *path, const struct listed_file *file)
{
    struct buffer target = {0};
    for (const char *slash = file->file.path; (slash = strchr(slash, '/')); slash++)
        buffer_printf(&target, "../");
    buffer_printf(&target, "../../blobs/%s", file->checksum);
    if (buffer_status(&target) == CKPT_OK)
        place(path, buffer_text(&target), true);
    buffer_free(&target);
}

/* Done once the commit has a snapshot: huggingface_hub takes a ref without one for damage. */
static void note_revision(struct hub_repo *repo)
{
    char path[PATH_MAX], text[2 * COMMIT_DIGITS];
    if (repo->settings.offline || atomic_exchange(&repo->noted, true))
        return;
    snprintf(text, sizeof text, "%s.json", repo->commit);
    if (repo->tree_text && hub_cache_path(path, repo, "trees", text) == CKPT_OK)
        place(path, repo->tree_text, false);
    if (strcmp(repo->address.revision, repo->commit) != 0 &&
        hub_cache_path(path, repo, "refs", repo->address.revision) == CKPT_OK &&
        (hub_read_text(text, sizeof text, path) != 0 || strcmp(text, repo->commit) != 0))
        place(path, repo->commit, false);
}

static struct file_stamp stamp_of(const struct stat *status)
{
    return (struct file_stamp){status->st_ino, (uint64_t)status->st_size, status->st_ctim.tv_sec,
                               status->st_ctim.tv_nsec};
}

static bool is_stamped(const struct stat *status, const struct file_stamp *stamp)
{
    struct file_stamp now = stamp_of(status);
    return memcmp(&now, stamp, sizeof now) == 0;
}

static bool is_file(struct stat *status, const char *path)
{
    return stat(path, status) == 0 && S_ISREG(status->st_mode);
}

/* Where the cache may have a file. `blob` is empty if the listing has no checksum. */
struct cache_paths {
    char blob[PATH_MAX], snapshot[PATH_MAX];
};

static int find_places(struct cache_paths *out, const struct hub_repo *repo,
                       const struct listed_file *file)
{
    *out->blob = '\0';
    if (file->checksum)
        TRY(hub_cache_path(out->blob, repo, "blobs", file->checksum));
    return hub_cache_snapshot_path(out->snapshot, repo, file->file.path);
}

bool hub_cache_lacks(const struct hub_repo *repo, const struct hub_file *file)
{
    struct cache_paths paths;
    struct stat status;
    return find_places(&paths, repo, (const struct listed_file *)file) != CKPT_OK ||
           (!is_file(&status, paths.blob) && !is_file(&status, paths.snapshot));
}

/* With the entry's lock. Makes the snapshot lead to a good copy, for huggingface_hub's sake too. */
static int accept_copy(struct hub_repo *repo, struct listed_file *file, const char *path,
                       const struct stat *status)
{
    char snapshot[PATH_MAX];
    struct stat linked;
    if (file->checksum && hub_cache_snapshot_path(snapshot, repo, file->file.path) == CKPT_OK &&
        strcmp(snapshot, path) != 0 &&
        !(is_file(&linked, snapshot) && linked.st_ino == status->st_ino))
        link_snapshot(snapshot, file);
    note_revision(repo);
    pthread_mutex_lock(&repo->lock);
    const char *kept = arena_strdup(&repo->arena, path);
    pthread_mutex_unlock(&repo->lock);
    if (!kept)
        return CKPT_ENOMEM;
    file->good = stamp_of(status);
    file->cached = kept;
    return CKPT_OK;
}

int hub_cache_adopt(struct hub_repo *repo, struct listed_file *file, const char *blob, int fd)
{
    struct stat status;
    if (fstat(fd, &status) != 0)
        return hub_cache_failure(errno, blob);
    pthread_mutex_lock(&file->lock);
    int rc = accept_copy(repo, file, blob, &status);
    pthread_mutex_unlock(&file->lock);
    return rc;
}

/* Without a listing, the link says what the checksum is. A plain file then has none to fail. */
static int check_copy(bool *good, const struct listed_file *file, const char *path,
                      const cancel_flag *cancel)
{
    char linked[BLOB_NAME_SIZE];
    *good = !file->checksum && !blob_name_of_path(linked, AT_FDCWD, path);
    if (*good)
        return CKPT_OK;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        fail_errno(errno, "cannot read %s", path);
        return CKPT_EIO;
    }
    int rc =
        blob_check(good, file->checksum ? file->checksum : linked, fd, file->file.size, cancel);
    close(fd);
    return rc == CKPT_EIO ? CKPT_OK : rc; /* a bad sector is damage like any other */
}

/* With the entry's lock. Leaves `state` as it is if there is no file at `path`. */
static int classify_copy(enum cache_state *state, struct hub_repo *repo, struct listed_file *file,
                         const char *path, const cancel_flag *cancel)
{
    struct stat status;
    bool good = false;
    if (!is_file(&status, path))
        return CKPT_OK;
    if ((uint64_t)status.st_size == file->file.size && !is_stamped(&status, &file->bad))
        TRY(check_copy(&good, file, path, cancel));
    *state = good ? CACHE_GOOD : CACHE_DAMAGED;
    if (good)
        return accept_copy(repo, file, path, &status);
    file->bad = stamp_of(&status);
    return CKPT_OK;
}

static int find_copy(enum cache_state *state, struct hub_repo *repo, struct listed_file *file,
                     const cancel_flag *cancel)
{
    struct cache_paths paths;
    struct stat status;
    bool known = file->cached && is_file(&status, file->cached) && is_stamped(&status, &file->good);
    *state = known ? CACHE_GOOD : CACHE_ABSENT;
    if (known || find_places(&paths, repo, file) != CKPT_OK)
        return CKPT_OK;
    TRY(classify_copy(state, repo, file, paths.blob, cancel));
    return *state == CACHE_GOOD ? CKPT_OK
                                : classify_copy(state, repo, file, paths.snapshot, cancel);
}

int hub_cache_find(enum cache_state *state, struct hub_repo *repo, struct listed_file *file,
                   const cancel_flag *cancel)
{
    pthread_mutex_lock(&file->lock);
    int rc = find_copy(state, repo, file, cancel);
    pthread_mutex_unlock(&file->lock);
    return rc;
}

/* Returns an errno value. A holder may delete the file on its way out, leaving us a dead one. */
static int try_lock(int *fd, const char *path)
{
    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*fd < 0)
        return errno;
    struct stat status;
    int error = flock(*fd, LOCK_EX | LOCK_NB) != 0 ? errno : 0;
    if (!error && fstat(*fd, &status) == 0 && status.st_nlink == 0)
        error = EWOULDBLOCK;
    if (error) {
        close(*fd);
        *fd = -1;
    }
    return error;
}

int hub_cache_lock(int *fd, const struct hub_repo *repo, const struct listed_file *file,
                   const cancel_flag *cancel)
{
    char path[PATH_MAX];
    TRY(check_length(snprintf(path, sizeof path, "%s/.locks/%s/%s.lock", repo->settings.cache,
                              repo->folder, file->checksum),
                     repo));
    TRY(hub_cache_make_parents(path));
    return hub_cache_lock_path(fd, path, cancel);
}

int hub_cache_lock_path(int *fd, const char *path, const cancel_flag *cancel)
{
    int error;
    for (int64_t delay_ms = 5; (error = try_lock(fd, path)) == EWOULDBLOCK;)
        TRY(backoff_sleep(&delay_ms, 200, cancel));
    bool no_locks = error == ENOSYS || error == ENOLCK || error == EOPNOTSUPP;
    return error && !no_locks ? hub_cache_failure(error, path) : CKPT_OK;
}

/* Closing alone would leave the lock with any child that was forked meanwhile. */
void hub_cache_unlock(int fd)
{
    if (fd < 0)
        return;
    flock(fd, LOCK_UN);
    close(fd);
}
