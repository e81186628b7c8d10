/* The model learns of changes by looking at the folder at each moment, so it holds whichever calls
 * made them. Its memory lasts until the test ends. */
#include "tests/engine/sweeps/disk.h"

#include "tests/support/fixture.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum {
    NEVER = INT_MAX,
    MOST_NAMES = 128 /* in one folder */
};

struct name {
    char text[128];
    struct node *target;
};

/* A file's bytes, or a folder's names. */
struct version {
    struct version *earlier;
    unsigned since, safe_since; /* moments */
    size_t size;
    void *contents;
};

struct node {
    struct node *next;
    int fd; /* held open, so that no later file takes its inode number */
    struct stat info;
    const char *path;       /* where it was first seen */
    struct version *newest; /* the oldest is empty, and always safe */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool watching;
static struct model {
    const char *folder;
    struct disk_watcher watcher;
    struct node *nodes, *top;
    unsigned moment;
} disk;

/* ---- Watching ---- */

static struct node *find_node(ino_t inode)
{
    struct node *node = disk.nodes;
    while (node && node->info.st_ino != inode)
        node = node->next;
    return node;
}

static void add_version(struct node *file, const void *contents, size_t size)
{
    struct version *last = file->newest;
    if (last->size == size && (size == 0 || memcmp(last->contents, contents, size) == 0))
        return;
    file->newest = fixture_alloc(sizeof *last);
    *file->newest = (struct version){last, disk.moment, disk.moment ? NEVER : 0, size,
                                     memcpy(fixture_alloc(size), contents, size)};
}

static struct node *observe(int folder, const char *entry, const char *path);

static void observe_folder(struct node *folder)
{
    struct name names[MOST_NAMES] = {0};
    size_t count = 0;
    struct dirent **entries = NULL;
    int listed = scandirat(folder->fd, ".", &entries, NULL, alphasort);
    for (int i = 0; i < listed; free(entries[i++])) {
        const char *entry = entries[i]->d_name;
        if (strcmp(entry, ".") == 0 || strcmp(entry, "..") == 0)
            continue;
        if (count == MOST_NAMES || strlen(entry) >= sizeof names->text)
            abort();
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", folder->path, entry);
        struct node *target = observe(folder->fd, entry, path);
        const char *unsynced = disk.moment == 0 ? disk.watcher.unsynced_name : NULL;
        if (target && !(unsynced && strcmp(path, unsynced) == 0)) {
            memcpy(names[count].text, entry, strlen(entry));
            names[count++].target = target;
        }
    }
    free(entries);
    add_version(folder, names, count * sizeof *names);
}

static void observe_file(struct node *file)
{
    void *bytes = malloc((size_t)file->info.st_size + 1);
    ssize_t size = pread(file->fd, bytes, (size_t)file->info.st_size, 0);
    add_version(file, bytes, size > 0 ? (size_t)size : 0);
    free(bytes);
}

static struct node *add_node(int fd, const char *path)
{
    struct node *node = fixture_alloc(sizeof *node);
    *node = (struct node){.next = disk.nodes,
                          .fd = fd,
                          .path = scratch_format("%s", path),
                          .newest = fixture_alloc(sizeof(struct version))};
    return disk.nodes = node;
}

/* NULL for a file that SQLite has just removed. */
static struct node *observe(int folder, const char *entry, const char *path)
{
    struct stat info;
    if (fstatat(folder, entry, &info, 0) != 0)
        return NULL;
    struct node *node = find_node(info.st_ino);
    int fd = node ? node->fd : openat(folder, entry, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    node = node ? node : add_node(fd, path);
    bool changed = info.st_size != node->info.st_size ||
                   memcmp(&info.st_mtim, &node->info.st_mtim, sizeof info.st_mtim) != 0;
    node->info = info;
    if (S_ISDIR(info.st_mode))
        observe_folder(node);
    else if (changed)
        observe_file(node);
    return node;
}

static void add_moment(void)
{
    disk.moment++;
    observe_folder(disk.top);
    disk.watcher.at_moment(disk.moment);
}

void disk_watch(const char *folder, struct disk_watcher watcher)
{
    disk = (struct model){.folder = folder, .watcher = watcher};
    disk.top = observe(AT_FDCWD, folder, ".");
    watching = true;
}

unsigned disk_stop(void)
{
    watching = false;
    add_moment();
    for (struct node *node = disk.nodes; node; node = node->next)
        close(node->fd);
    return disk.moment;
}

static void note_sync(int fd)
{
    struct stat info;
    struct node *file = fstat(fd, &info) == 0 && info.st_dev == disk.top->info.st_dev
                            ? find_node(info.st_ino)
                            : NULL;
    const char *ignored = disk.watcher.ignored_syncs;
    if (file && file->newest->safe_since == NEVER &&
        !(ignored && fnmatch(ignored, file->path, FNM_PATHNAME) == 0))
        file->newest->safe_since = disk.moment + 1;
}

static bool enter(void)
{
    if (!watching)
        return false;
    pthread_mutex_lock(&lock);
    add_moment();
    return true;
}

static void leave(int synced_fd)
{
    int error = errno;
    if (synced_fd >= 0)
        note_sync(synced_fd);
    pthread_mutex_unlock(&lock);
    errno = error;
}

/* The linker sends the program's calls of `call` here: see tests/CMakeLists.txt. */
#define INTERPOSE(type, call, parameters, arguments, synced_fd) \
    type __real_##call parameters, __wrap_##call parameters;    \
    type __wrap_##call parameters                               \
    {                                                           \
        bool watched = enter();                                 \
        type result = __real_##call arguments;                  \
        if (watched)                                            \
            leave(result == 0 ? (synced_fd) : -1);              \
        return result;                                          \
    }

/* clang-format off */
INTERPOSE(int, fsync, (int fd), (fd), fd)
INTERPOSE(int, fdatasync, (int fd), (fd), fd)
INTERPOSE(ssize_t, pwrite64, (int fd, const void *bytes, size_t size, off_t at),
          (fd, bytes, size, at), -1)
INTERPOSE(int, linkat, (int from, const char *old, int to, const char *path, int flags),
          (from, old, to, path, flags), -1)
INTERPOSE(int, renameat, (int from, const char *old, int to, const char *path),
          (from, old, to, path), -1)
INTERPOSE(int, unlinkat, (int folder, const char *path, int flags), (folder, path, flags), -1)
INTERPOSE(int, unlink, (const char *path), (path), -1)
INTERPOSE(int, mkdir, (const char *path, mode_t mode), (path, mode), -1)
INTERPOSE(int, rmdir, (const char *path), (path), -1)
/* clang-format on */

/* ---- Surviving ---- */

struct survival {
    unsigned moment;
    uint64_t keep, seed;
    bool writes;
    uint64_t fingerprint;
};

/* The versions that may survive, newest first. The last is the one that is safe. */
struct choice {
    const struct version *newest;
    size_t count;
};

static struct choice choice_at(const struct node *file, unsigned moment)
{
    struct choice open = {file->newest, 1};
    while (open.newest->since > moment)
        open.newest = open.newest->earlier;
    for (const struct version *version = open.newest; version->safe_since > moment;
         version = version->earlier)
        open.count++;
    return open;
}

static const struct version *nth_version(struct choice open, size_t n)
{
    while (n-- > 0)
        open.newest = open.newest->earlier;
    return open.newest;
}

static size_t choose(struct survival *after, const struct node *file, size_t count)
{
    if (after->keep >= KEEP_AT_RANDOM)
        return fixture_random(&after->seed) % count;
    bool in_log = strstr(file->path, "/log") != NULL;
    bool keeps = after->keep == KEEP_EVERYTHING ||
                 (after->keep == KEEP_NAMES && S_ISDIR(file->info.st_mode)) ||
                 after->keep == (in_log ? KEEP_ONLY_LOG : KEEP_ALL_BUT_LOG);
    return keeps ? 0 : count - 1;
}

static void add_to_fingerprint(struct survival *after, const char *path, const void *bytes,
                               size_t size)
{
    /* A sum, so that the order of names is of no account. */
    if (!strstr(path, "/catalog.db") && !strstr(path, "/.ckpt-reserve"))
        after->fingerprint += XXH3_64bits_withSeed(bytes, size, XXH3_64bits(path, strlen(path)));
}

/* A torn file is cut short, or has a hole. */
static void tear(uint8_t *bytes, size_t *size, uint64_t *seed)
{
    size_t start = fixture_random(seed) % (*size + 1);
    if (fixture_random(seed) % 2)
        *size = start;
    else
        memset(bytes + start, 0, fixture_random(seed) % (*size - start + 1));
}

static void survive_file(struct survival *after, const struct node *file, const char *path)
{
    struct choice open = choice_at(file, after->moment);
    size_t n = choose(after, file, open.count);
    const struct version *kept = nth_version(open, n);
    size_t size = kept->size;
    uint8_t *bytes = malloc(size + 1);
    memcpy(bytes, size ? kept->contents : "", size);
    if (after->keep >= KEEP_AT_RANDOM && n < open.count - 1 && fixture_random(&after->seed) % 2)
        tear(bytes, &size, &after->seed);
    add_to_fingerprint(after, path, bytes, size);
    if (after->writes)
        scratch_write(path, bytes, size);
    free(bytes);
}

static const struct node *look_up(const struct version *names, const char *text)
{
    for (size_t i = 0; i < names->size / sizeof(struct name); i++)
        if (strcmp(((const struct name *)names->contents)[i].text, text) == 0)
            return ((const struct name *)names->contents)[i].target;
    return NULL;
}

static void survive_folder(struct survival *after, const struct node *folder, const char *path);

static void survive_name(struct survival *after, const struct node *folder, const char *path,
                         const char *text)
{
    struct choice open = choice_at(folder, after->moment);
    const struct node *target = look_up(nth_version(open, choose(after, folder, open.count)), text);
    char inner[PATH_MAX];
    snprintf(inner, sizeof inner, "%s/%s", path, text);
    if (target)
        (S_ISDIR(target->info.st_mode) ? survive_folder : survive_file)(after, target, inner);
}

static void survive_folder(struct survival *after, const struct node *folder, const char *path)
{
    add_to_fingerprint(after, path, "/", 1);
    if (after->writes)
        mkdir(path, 0777);
    struct choice open = choice_at(folder, after->moment);
    for (size_t n = 0; n < open.count; n++) {
        const struct version *names = nth_version(open, n);
        for (size_t i = 0; i < names->size / sizeof(struct name); i++) {
            const char *text = ((const struct name *)names->contents)[i].text;
            bool done = false;
            for (size_t newer = 0; newer < n && !done; newer++)
                done = look_up(nth_version(open, newer), text) != NULL;
            if (!done)
                survive_name(after, folder, path, text);
        }
    }
}

static uint64_t survive(unsigned moment, uint64_t keep, bool writes)
{
    struct survival after = {moment, keep, keep << 32 | moment, writes, 0};
    survive_folder(&after, disk.top, disk.folder);
    return after.fingerprint;
}

uint64_t disk_fingerprint(unsigned moment, uint64_t keep)
{
    return survive(moment, keep, false);
}

void disk_rebuild(unsigned moment, uint64_t keep)
{
    scratch_remove(disk.folder);
    survive(moment, keep, true);
}
