/* Downloading a whole file into the cache, in parallel parts.
 *
 * The parts go to a file beside the blob, which ends in a byte for each part that says whether it
 * has arrived. A later process goes on from there. Those marks are not synced: the checksum, which
 * the file must pass before it gets its name, covers them too. */
#include "backends/hub/internal.h"

#include "base/file.h"
#include "base/pool.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

enum {
    PART_BYTES = 8 << 20
};

#define LARGEST_FILE (UINT64_C(1) << 44)

struct download {
    struct hub_repo *repo;
    struct listed_file *file;
    _Atomic uint64_t *arrived;
    const cancel_flag *cancel;
    char blob[PATH_MAX], path[PATH_MAX + 64];
    int fd;
    size_t part_count;
    atomic_bool *has_part;
    atomic_bool has_any;

    pthread_mutex_t hashing; /* guards the rest */
    struct blob_hasher hasher;
    size_t hashed_parts;
};

static uint64_t part_size(const struct download *download, size_t part)
{
    return min_u64(PART_BYTES, download->file->file.size - (uint64_t)part * PART_BYTES);
}

static void note_part(struct download *download, size_t part)
{
    if (!atomic_exchange(&download->has_part[part], true) && download->arrived)
        *download->arrived += part_size(download, part);
    download->has_any = true;
}

static int hash_arrived_parts(struct download *download)
{
    for (; download->hashed_parts < download->part_count &&
           download->has_part[download->hashed_parts];
         download->hashed_parts++)
        TRY(blob_hasher_add(&download->hasher, download->fd,
                            (uint64_t)download->hashed_parts * PART_BYTES,
                            part_size(download, download->hashed_parts), download->cancel));
    return CKPT_OK;
}

/* Whole parts that one request brings. */
struct span {
    struct download *download;
    uint64_t offset;
    size_t part; /* the one that is arriving */
};

static int take_bytes(void *arg, const void *bytes, size_t size)
{
    struct span *span = arg;
    struct download *download = span->download;
    uint64_t file_size = download->file->file.size;
    int error = file_write_fully(download->fd, bytes, size, span->offset);
    span->offset += size;
    while (!error && span->part < download->part_count &&
           span->offset >= (uint64_t)span->part * PART_BYTES + part_size(download, span->part)) {
        error = file_write_fully(download->fd, "\1", 1, file_size + span->part);
        note_part(download, span->part++);
    }
    return error ? hub_cache_failure(error, download->path) : CKPT_OK;
}

static int fetch_span(struct download *download, size_t part, uint64_t size)
{
    struct span span = {download, (uint64_t)part * PART_BYTES, part};
    return hub_stream(download->repo, download->file, span.offset, size, take_bytes, &span,
                      download->cancel);
}

static int fetch_part(void *arg, unsigned worker, size_t part)
{
    (void)worker;
    struct download *download = arg;
    if (download->has_part[part] || download->repo->ignores_ranges)
        return CKPT_OK;
    TRY(fetch_span(download, part, part_size(download, part)));
    sync_file_range(download->fd, (off_t)part * PART_BYTES, PART_BYTES, SYNC_FILE_RANGE_WRITE);
    if (pthread_mutex_trylock(&download->hashing) != 0)
        return CKPT_OK;
    int rc = hash_arrived_parts(download);
    pthread_mutex_unlock(&download->hashing);
    return rc;
}

static int fetch_and_check(bool *good, struct download *download)
{
    download->hashed_parts = 0;
    TRY(blob_hasher_begin(&download->hasher, download->file->checksum, download->file->file.size));
    TRY(parallel_for(download->part_count, HUB_CONNECTIONS, fetch_part, download));
    TRY(hash_arrived_parts(download));
    /* A server that ignores ranges would send the start of the file again for every part. */
    size_t missing = download->hashed_parts;
    if (missing < download->part_count)
        TRY(fetch_span(download, missing,
                       download->file->file.size - (uint64_t)missing * PART_BYTES));
    TRY(hash_arrived_parts(download));
    *good = blob_hasher_matches(&download->hasher);
    return CKPT_OK;
}

static int forget_parts(struct download *download)
{
    for (size_t i = 0; i < download->part_count; i++)
        download->has_part[i] = false;
    download->has_any = false;
    if (download->arrived)
        *download->arrived -= download->file->file.size;
    return ftruncate(download->fd, 0) == 0 ? CKPT_OK : hub_cache_failure(errno, download->path);
}

static int publish(struct download *download)
{
    if (ftruncate(download->fd, (off_t)download->file->file.size) != 0 ||
        fsync(download->fd) != 0 || rename(download->path, download->blob) != 0)
        return hub_cache_failure(errno, download->blob);
    return hub_cache_adopt(download->repo, download->file, download->blob, download->fd);
}

static int complete(struct download *download)
{
    for (size_t i = 0; i < download->part_count; i++) {
        char mark = 0;
        if (file_read_fully(download->fd, &mark, 1, download->file->file.size + i) == 0 && mark)
            note_part(download, i);
    }
    /* The first may fail by an accident on the way, or by what a crash left. */
    for (unsigned tries = 0; tries < 2; tries++) {
        bool good;
        TRY(fetch_and_check(&good, download));
        if (good)
            return publish(download);
        TRY(forget_parts(download));
    }
    return fail(CKPT_EIO,
                "the download does not match its %s checksum, twice over, and was discarded: check "
                "HF_ENDPOINT and any proxy",
                strlen(download->file->checksum) == BLOB_LARGE_DIGITS ? "SHA-256" : "Git");
}

/* Without a lock, the file must be one that no other process can be writing. */
static int open_incomplete(struct download *download, bool locked)
{
    uint8_t random[8];
    char digits[2 * sizeof random + 1], snapshots[PATH_MAX];
    TRY(random_fill(random, sizeof random));
    TRY(hub_cache_path(download->blob, download->repo, "blobs", download->file->checksum));
    TRY(hub_cache_path(snapshots, download->repo, "snapshots", ""));
    TRY(hub_cache_make_parents(snapshots));
    TRY(hub_cache_make_parents(download->blob));
    snprintf(download->path, sizeof download->path, "%s.%s.incomplete", download->blob,
             locked ? "chunkpoint" : text_from_bytes(digits, random, sizeof random));
    download->fd = open(download->path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    return download->fd < 0 ? hub_cache_failure(errno, download->path) : CKPT_OK;
}

static int fetch_blob(struct download *download, bool locked)
{
    TRY(open_incomplete(download, locked));
    download->part_count = round_up(download->file->file.size, PART_BYTES) / PART_BYTES;
    download->has_part = mem_alloc(download->part_count + 1, sizeof *download->has_part);
    pthread_mutex_init(&download->hashing, NULL);
    int rc = download->has_part ? complete(download) : CKPT_ENOMEM;
    if (rc != CKPT_OK && (!locked || !download->has_any || rc == CKPT_ENOSPACE))
        unlink(download->path);
    close(download->fd);
    pthread_mutex_destroy(&download->hashing);
    blob_hasher_close(&download->hasher);
    mem_free(download->has_part);
    return rc;
}

static int drop_bytes(void *arg, const void *bytes, size_t size)
{
    (void)arg, (void)bytes, (void)size;
    return CKPT_OK;
}

/* Offline, and for a gated file, whose checksum is withheld, asking for a byte gives the reason. */
static int refuse(struct download *download)
{
    TRY(hub_stream(download->repo, download->file, 0, 1, drop_bytes, NULL, download->cancel));
    return fail(CKPT_EIO, "the Hub's listing gives it no well-formed checksum: check HF_ENDPOINT");
}

static int refuse_damaged(const struct download *download)
{
    const struct hub_repo *repo = download->repo;
    return fail(CKPT_EIO,
                "its copy in the cache at %s/%s is damaged: it does not match its checksum; unset "
                "HF_HUB_OFFLINE to download it again",
                repo->settings.cache, repo->folder);
}

static int bring_to_cache(struct download *download)
{
    struct listed_file *file = download->file;
    int lock = -1, rc = CKPT_OK;
    enum cache_state state;
    TRY(hub_cache_find(&state, download->repo, file, download->cancel));
    if (state == CACHE_DAMAGED && download->repo->settings.offline)
        return refuse_damaged(download);
    if (state != CACHE_GOOD) {
        if (!file->checksum || download->repo->settings.offline)
            return refuse(download);
        if (file->file.size > LARGEST_FILE)
            return fail(CKPT_ELIMIT, "its size is past the limit of 16 TiB");
        TRY(hub_cache_lock(&lock, download->repo, file, download->cancel));
        rc = hub_cache_find(&state, download->repo, file, download->cancel);
    }
    if (rc == CKPT_OK && state != CACHE_GOOD)
        rc = fetch_blob(download, lock >= 0);
    else if (rc == CKPT_OK && download->arrived)
        *download->arrived += file->file.size;
    hub_cache_unlock(lock);
    return rc;
}

int hub_download(struct hub_repo *repo, struct hub_file *file, _Atomic uint64_t *arrived,
                 const cancel_flag *cancel)
{
    struct download download = {
        .repo = repo, .file = (struct listed_file *)file, .arrived = arrived, .cancel = cancel};
    int rc = bring_to_cache(&download);
    return rc == CKPT_OK ? rc : fail_within(rc, "%s/%s", repo->address.name, file->path);
}
