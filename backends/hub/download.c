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
    struct listed_file *entry;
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

static uint64_t part_size(const struct download *self, size_t part)
{
    return min_u64(PART_BYTES, self->entry->file.size - (uint64_t)part * PART_BYTES);
}

static void note_part(struct download *self, size_t part)
{
    if (!atomic_exchange(&self->has_part[part], true) && self->arrived)
        *self->arrived += part_size(self, part);
    self->has_any = true;
}

static int hash_arrived_parts(struct download *self)
{
    for (; self->hashed_parts < self->part_count && self->has_part[self->hashed_parts];
         self->hashed_parts++)
        TRY(blob_hasher_add(&self->hasher, self->fd, (uint64_t)self->hashed_parts * PART_BYTES,
                            part_size(self, self->hashed_parts), self->cancel));
    return CKPT_OK;
}

/* Whole parts that one request brings. */
struct span {
    struct download *job;
    uint64_t offset;
    size_t part; /* the one that is arriving */
};

static int take_bytes(void *arg, const void *bytes, size_t size)
{
    struct span *at = arg;
    struct download *self = at->job;
    uint64_t file_size = self->entry->file.size;
    int error = file_write_fully(self->fd, bytes, size, at->offset);
    at->offset += size;
    while (!error && at->part < self->part_count &&
           at->offset >= (uint64_t)at->part * PART_BYTES + part_size(self, at->part)) {
        error = file_write_fully(self->fd, "\1", 1, file_size + at->part);
        note_part(self, at->part++);
    }
    return error ? hub_cache_failure(error, self->path) : CKPT_OK;
}

static int fetch_span(struct download *self, size_t part, uint64_t size)
{
    struct span at = {self, (uint64_t)part * PART_BYTES, part};
    return hub_stream(self->repo, self->entry, at.offset, size, take_bytes, &at, self->cancel);
}

static int fetch_part(void *arg, unsigned worker, size_t part)
{
    (void)worker;
    struct download *self = arg;
    if (self->has_part[part] || self->repo->ignores_ranges)
        return CKPT_OK;
    TRY(fetch_span(self, part, part_size(self, part)));
    sync_file_range(self->fd, (off_t)part * PART_BYTES, PART_BYTES, SYNC_FILE_RANGE_WRITE);
    if (pthread_mutex_trylock(&self->hashing) != 0)
        return CKPT_OK;
    int rc = hash_arrived_parts(self);
    pthread_mutex_unlock(&self->hashing);
    return rc;
}

static int fetch_and_check(bool *good, struct download *self)
{
    self->hashed_parts = 0;
    TRY(blob_hasher_begin(&self->hasher, self->entry->checksum, self->entry->file.size));
    TRY(parallel_for(self->part_count, HUB_CONNECTIONS, fetch_part, self));
    TRY(hash_arrived_parts(self));
    /* A server that ignores ranges would send the start of the file again for every part. */
    size_t missing = self->hashed_parts;
    if (missing < self->part_count)
        TRY(fetch_span(self, missing, self->entry->file.size - (uint64_t)missing * PART_BYTES));
    TRY(hash_arrived_parts(self));
    *good = blob_hasher_matches(&self->hasher);
    return CKPT_OK;
}

static int forget_parts(struct download *self)
{
    for (size_t i = 0; i < self->part_count; i++)
        self->has_part[i] = false;
    self->has_any = false;
    if (self->arrived)
        *self->arrived -= self->entry->file.size;
    return ftruncate(self->fd, 0) == 0 ? CKPT_OK : hub_cache_failure(errno, self->path);
}

static int publish(struct download *self)
{
    if (ftruncate(self->fd, (off_t)self->entry->file.size) != 0 || fsync(self->fd) != 0 ||
        rename(self->path, self->blob) != 0)
        return hub_cache_failure(errno, self->blob);
    return hub_cache_adopt(self->repo, self->entry, self->blob, self->fd);
}

static int complete(struct download *self)
{
    for (size_t i = 0; i < self->part_count; i++) {
        char mark = 0;
        if (file_read_fully(self->fd, &mark, 1, self->entry->file.size + i) == 0 && mark)
            note_part(self, i);
    }
    /* The first may fail by an accident on the way, or by what a crash left. */
    for (unsigned tries = 0; tries < 2; tries++) {
        bool good;
        TRY(fetch_and_check(&good, self));
        if (good)
            return publish(self);
        TRY(forget_parts(self));
    }
    return fail(CKPT_EIO,
                "the download does not match its %s checksum, twice over, and was discarded: check "
                "HF_ENDPOINT and any proxy",
                strlen(self->entry->checksum) == BLOB_LARGE_DIGITS ? "SHA-256" : "Git");
}

/* Without a lock, the file must be one that no other process can be writing. */
static int open_incomplete(struct download *self, bool locked)
{
    uint8_t random[8];
    char digits[2 * sizeof random + 1], snapshots[PATH_MAX];
    TRY(random_fill(random, sizeof random));
    TRY(hub_cache_path(self->blob, self->repo, "blobs", self->entry->checksum));
    TRY(hub_cache_path(snapshots, self->repo, "snapshots", ""));
    TRY(hub_cache_make_parents(snapshots));
    TRY(hub_cache_make_parents(self->blob));
    snprintf(self->path, sizeof self->path, "%s.%s.incomplete", self->blob,
             locked ? "chunkpoint" : text_from_bytes(digits, random, sizeof random));
    self->fd = open(self->path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    return self->fd < 0 ? hub_cache_failure(errno, self->path) : CKPT_OK;
}

static int fetch_blob(struct download *self, bool locked)
{
    TRY(open_incomplete(self, locked));
    self->part_count = round_up(self->entry->file.size, PART_BYTES) / PART_BYTES;
    self->has_part = mem_alloc(self->part_count + 1, sizeof *self->has_part);
    pthread_mutex_init(&self->hashing, NULL);
    int rc = self->has_part ? complete(self) : CKPT_ENOMEM;
    if (rc != CKPT_OK && (!locked || !self->has_any || rc == CKPT_ENOSPACE))
        unlink(self->path);
    close(self->fd);
    pthread_mutex_destroy(&self->hashing);
    blob_hasher_close(&self->hasher);
    mem_free(self->has_part);
    return rc;
}

static int drop_bytes(void *arg, const void *bytes, size_t size)
{
    (void)arg, (void)bytes, (void)size;
    return CKPT_OK;
}

/* Offline, and for a gated file, whose checksum is withheld, asking for a byte gives the reason. */
static int refuse(struct download *self)
{
    TRY(hub_stream(self->repo, self->entry, 0, 1, drop_bytes, NULL, self->cancel));
    return fail(CKPT_EIO, "the Hub's listing gives it no well-formed checksum: check HF_ENDPOINT");
}

static int refuse_damaged(const struct download *self)
{
    const struct hub_repo *repo = self->repo;
    return fail(CKPT_EIO,
                "its copy in the cache at %s/%s is damaged: it does not match its checksum; unset "
                "HF_HUB_OFFLINE to download it again",
                repo->settings.cache, repo->folder);
}

static int bring_to_cache(struct download *self)
{
    struct listed_file *entry = self->entry;
    int lock = -1, rc = CKPT_OK;
    enum cache_state state;
    TRY(hub_cache_find(&state, self->repo, entry, self->cancel));
    if (state == CACHE_DAMAGED && self->repo->settings.offline)
        return refuse_damaged(self);
    if (state != CACHE_GOOD) {
        if (!entry->checksum || self->repo->settings.offline)
            return refuse(self);
        if (entry->file.size > LARGEST_FILE)
            return fail(CKPT_ELIMIT, "its size is past the limit of 16 TiB");
        TRY(hub_cache_lock(&lock, self->repo, entry, self->cancel));
        rc = hub_cache_find(&state, self->repo, entry, self->cancel);
    }
    if (rc == CKPT_OK && state != CACHE_GOOD)
        rc = fetch_blob(self, lock >= 0);
    else if (rc == CKPT_OK && self->arrived)
        *self->arrived += entry->file.size;
    hub_cache_unlock(lock);
    return rc;
}

int hub_download(struct hub_repo *repo, struct hub_file *file, _Atomic uint64_t *arrived,
                 const cancel_flag *cancel)
{
    struct download job = {
        .repo = repo, .entry = (struct listed_file *)file, .arrived = arrived, .cancel = cancel};
    int rc = bring_to_cache(&job);
    return rc == CKPT_OK ? rc : fail_within(rc, "%s/%s", repo->address.name, file->path);
}
