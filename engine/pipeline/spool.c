/* Keeping stored chunks by their locations. */
#include "engine/pipeline/spool.h"

#include "base/file.h"
#include "base/map.h"
#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct spooled {
    const uint8_t *bytes; /* or NULL if they are in the file */
    uint64_t offset;
    uint32_t size;
};

struct spool {
    pthread_mutex_t lock;
    struct map chunks;
    uint64_t room, file_size;
    int file;
};

int spool_new(struct spool **out, uint64_t budget)
{
    if (!(*out = mem_alloc(1, sizeof **out)))
        return CKPT_ENOMEM;
    **out = (struct spool){.room = budget, .file = -1};
    pthread_mutex_init(&(*out)->lock, NULL);
    return CKPT_OK;
}

void spool_free(struct spool *spool)
{
    if (!spool)
        return;
    if (spool->file >= 0)
        close(spool->file);
    map_free(&spool->chunks);
    pthread_mutex_destroy(&spool->lock);
    mem_free(spool);
}

static const char *temporary_folder(void)
{
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

static int fail_in_file(int error)
{
    return fail_errno(
               error,
               "an update that exceeds `staging_bytes` waits in a file, but cannot in %s (TMPDIR)",
               temporary_folder()) == CKPT_ENOSPACE
               ? CKPT_ENOSPACE
               : CKPT_EIO;
}

static int open_file(struct spool *spool)
{
    char *path = mem_format("%s/chunkpoint-XXXXXX", temporary_folder());
    if (!path)
        return CKPT_ENOMEM;
    spool->file = mkostemp(path, O_CLOEXEC);
    int rc = spool->file >= 0 && unlink(path) == 0 ? CKPT_OK : fail_in_file(errno);
    mem_free(path);
    return rc;
}

static int keep(struct spool *spool, struct spooled *kept, const uint8_t *stored)
{
    if (kept->size <= spool->room) {
        spool->room -= kept->size;
        return (kept->bytes = arena_copy(&spool->chunks.arena, stored, kept->size)) ? CKPT_OK
                                                                                    : CKPT_ENOMEM;
    }
    TRY(spool->file < 0 ? open_file(spool) : CKPT_OK);
    kept->offset = spool->file_size;
    spool->file_size += kept->size;
    int error = file_write_fully(spool->file, stored, kept->size, kept->offset);
    return error == 0 ? CKPT_OK : fail_in_file(error);
}

static int put(struct spool *spool, const struct chunk *chunk, const uint8_t *stored)
{
    struct location location = chunk_location(chunk);
    if (map_get(&spool->chunks, &location, sizeof location))
        return CKPT_OK;
    struct spooled *kept = arena_copy(&spool->chunks.arena,
                                      &(struct spooled){.size = chunk->stored_size}, sizeof *kept);
    TRY(kept ? keep(spool, kept, stored) : CKPT_ENOMEM);
    return map_put(&spool->chunks, &location, sizeof location, kept);
}

int spool_put(struct spool *spool, const struct chunk *chunk, const uint8_t *stored)
{
    pthread_mutex_lock(&spool->lock);
    int rc = put(spool, chunk, stored);
    pthread_mutex_unlock(&spool->lock);
    return rc;
}

static const struct spooled *find(struct spool *spool, const struct chunk *chunk)
{
    struct location location = chunk_location(chunk);
    pthread_mutex_lock(&spool->lock);
    const struct spooled *kept = map_get(&spool->chunks, &location, sizeof location);
    pthread_mutex_unlock(&spool->lock);
    return kept && kept->size == chunk->stored_size ? kept : NULL;
}

bool spool_has(struct spool *spool, const struct chunk *chunk)
{
    return spool && find(spool, chunk);
}

int spool_get(struct spool *spool, const struct chunk *chunk, uint8_t *stored)
{
    const struct spooled *kept = find(spool, chunk);
    if (kept->bytes)
        memcpy(stored, kept->bytes, kept->size);
    int error = kept->bytes ? 0 : file_read_fully(spool->file, stored, kept->size, kept->offset);
    return error == 0 ? CKPT_OK : fail_in_file(error);
}
