/* An open repository, and reading its files. */
#include "backends/hub/internal.h"

#include "base/file.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

enum {
    DEFAULT_TIMEOUT_MS = 10 * 60 * 1000
};

static int open_repo(struct hub_repo *repo, const char *text, const cancel_flag *cancel)
{
    struct hub_address *address = &repo->address;
    TRY(hub_address_parse(address, &repo->arena, text));
    const char *slash = strchr(address->id, '/');
    repo->folder = arena_format(&repo->arena, "%ss--%.*s--%s", address->type,
                                (int)(slash - address->id), address->id, slash + 1);
    int rc = repo->folder ? hub_settings_read(&repo->settings, &repo->arena) : CKPT_ENOMEM;
    if (rc == CKPT_OK && !repo->settings.offline)
        rc = http_pool_open(&repo->pool, repo->settings.ca_bundle);
    if (rc == CKPT_OK)
        rc = hub_login_renew(repo, cancel);
    if (rc == CKPT_OK)
        rc = hub_pin_and_list(repo, cancel);
    return rc == CKPT_OK ? rc : fail_within(rc, "%s", address->name);
}

int hub_open(struct hub_repo **out, const char *address, int64_t timeout_ms,
             const cancel_flag *cancel)
{
    *out = NULL;
    struct hub_repo *repo = mem_alloc(1, sizeof *repo);
    if (!repo)
        return CKPT_ENOMEM;
    repo->timeout_ms = timeout_ms > 0 && timeout_ms <= INT32_MAX ? timeout_ms : DEFAULT_TIMEOUT_MS;
    pthread_mutex_init(&repo->lock, NULL);
    int rc = open_repo(repo, address, cancel);
    if (rc == CKPT_OK)
        *out = repo;
    else
        hub_close(repo);
    return rc;
}

void hub_close(struct hub_repo *repo)
{
    if (!repo)
        return;
    for (size_t i = 0; i < repo->file_count; i++) {
        pthread_mutex_destroy(&repo->files[i].lock);
        mem_free(repo->files[i].location);
    }
    http_pool_close(repo->pool);
    pthread_mutex_destroy(&repo->lock);
    arena_free(&repo->arena);
    mem_free(repo);
}

const char *hub_path(const struct hub_repo *repo)
{
    return repo->address.path;
}

const char *hub_name(const struct hub_repo *repo)
{
    return repo->address.name;
}

bool hub_is_offline(const struct hub_repo *repo)
{
    return repo->settings.offline;
}

/* The index of the first file whose path does not sort below `path`. */
static size_t first_from(const struct hub_repo *repo, const char *path)
{
    size_t low = 0, high = repo->file_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(repo->files[middle].file.path, path) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct hub_file *hub_find(const struct hub_repo *repo, const char *path)
{
    size_t at = first_from(repo, path);
    bool found = at < repo->file_count && strcmp(repo->files[at].file.path, path) == 0;
    return found ? &repo->files[at].file : NULL;
}

int hub_list(const struct hub_repo *repo, const char *prefix, ckpt_list_fn found, void *arg)
{
    for (size_t i = first_from(repo, prefix);
         i < repo->file_count && text_starts_with(repo->files[i].file.path, prefix); i++)
        TRY(found(arg, repo->files[i].file.path, repo->files[i].file.size));
    return CKPT_OK;
}

const char *hub_cached_path(struct hub_file *file)
{
    return ((struct listed_file *)file)->cached;
}

static int read_cached(const char *path, uint64_t offset, void *bytes, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    int error = fd < 0 ? errno : file_read_fully(fd, bytes, size, offset);
    if (fd >= 0)
        close(fd);
    if (!error)
        return CKPT_OK;
    fail_errno(error, "cannot read %s", path);
    return CKPT_EIO; /* a cache that lost a file says nothing about the repository */
}

static int copy_out(void *arg, const void *bytes, size_t size)
{
    uint8_t **to = arg;
    *to = mempcpy(*to, bytes, size);
    return CKPT_OK;
}

int hub_read(struct hub_repo *repo, struct hub_file *file, uint64_t offset, void *bytes,
             size_t size, const cancel_flag *cancel)
{
    struct listed_file *listed_file = (struct listed_file *)file;
    if (size == 0)
        return CKPT_OK;
    enum cache_state state;
    int rc = hub_cache_find(&state, repo, listed_file, cancel);
    bool whole = state != CACHE_ABSENT || file->size <= SMALL_FILE_BYTES || repo->ignores_ranges;
    if (rc == CKPT_OK && whole && state != CACHE_GOOD)
        TRY(hub_download(repo, file, NULL, cancel));
    uint8_t *to = bytes;
    if (rc == CKPT_OK)
        rc = whole ? read_cached(listed_file->cached, offset, bytes, size)
                   : hub_stream(repo, listed_file, offset, size, copy_out, &to, cancel);
    return rc == CKPT_OK ? rc : fail_within(rc, "%s/%s", repo->address.name, file->path);
}
