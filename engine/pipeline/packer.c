/* Filling and writing packs. A pack buffer goes from free to filling, sealed, writing and free
 * again, and is written only once no encoder is still copying into it.
 *
 * An encoder that writes straight into a pack cannot know how much it will take, so it claims the
 * pack's end meanwhile. A large save fills several packs at once for that reason. */
#include "engine/pipeline/packer.h"

#include "base/copy.h"
#include "base/pool.h"
#include "engine/chunk/pack.h"

#include <inttypes.h>
#include <string.h>

enum {
    LAST_PACK_BYTES = 8 << 20
};

struct pack {
    enum {
        PACK_FREE,
        PACK_FILLING,
        PACK_SEALED,
        PACK_WRITING
    } phase;
    struct pages *memory;
    struct pack_id id;
    enum pack_class pack_class;
    size_t used;
    bool is_claimed;
    unsigned copying; /* encoders that have room in it and are still filling that */
    VEC(struct chunk *) chunks;
};

struct packer {
    struct storage *storage;
    struct workspace *workspace;
    struct meter *meter;
    uint64_t min_free_bytes;
    uint32_t started_s;

    struct worker_pool writers; /* its lock guards the rest */
    struct pack_id next;
    struct pack packs[MAX_PACK_BUFFERS];
};

int packer_new(struct packer **out, struct storage *storage, struct workspace *workspace,
               struct pack_id first, uint64_t min_free_bytes, struct meter *meter)
{
    struct packer *packer = *out = mem_alloc(1, sizeof *packer);
    if (!packer)
        return CKPT_ENOMEM;
    packer->storage = storage;
    packer->workspace = workspace;
    packer->meter = meter;
    packer->min_free_bytes = min_free_bytes;
    packer->started_s = (uint32_t)(clock_wall_ms() / 1000);
    packer->next = first;
    worker_pool_init(&packer->writers);
    for (size_t i = 0; i < COUNT_OF(packer->packs); i++)
        packer->packs[i].memory = &workspace->packs[i];
    return CKPT_OK;
}

int check_free_space(struct storage *storage, uint64_t min_free_bytes, uint64_t size,
                     const cancel_flag *cancel)
{
    uint64_t free_bytes = UINT64_MAX;
    if (min_free_bytes > 0)
        TRY(storage_free_space(storage, &free_bytes, cancel));
    if (free_bytes >= size && free_bytes - size >= min_free_bytes)
        return CKPT_OK;
    return fail(CKPT_ENOSPACE,
                "%s has %" PRIu64
                " bytes free, and the save may not take it below the floor of %" PRIu64,
                storage_traits(storage)->address, free_bytes, min_free_bytes);
}

static int write_pack(struct packer *packer, struct pack *full)
{
    size_t size = full->used + pack_overhead(full->chunks.count);
    VEC_EACH (chunk, &full->chunks)
        (*chunk)->pack.size = (uint32_t)size;
    struct buffer index = {0};
    int rc = pack_encode_index(&index, full->id, full->chunks.items, full->chunks.count);
    if (rc == CKPT_OK)
        memcpy(full->memory->data + full->used, index.data, index.size);
    buffer_free(&index);
    TRY(rc);
    const cancel_flag *cancel = &packer->meter->cancel;
    TRY(check_free_space(packer->storage, packer->min_free_bytes, size, cancel));
    TRY(storage_put(packer->storage, key_of_pack(full->id).text,
                    &(ckpt_bytes){full->memory->data, size}, 1, 0, cancel));
    packer->meter->written_bytes += size;
    return CKPT_OK;
}

static struct pack *find_pack(struct packer *packer, unsigned phase)
{
    for (unsigned i = 0; i < packer->workspace->pack_buffers; i++)
        if (packer->packs[i].phase == phase && packer->packs[i].copying == 0)
            return &packer->packs[i];
    return NULL;
}

static void *run_writer(void *arg)
{
    struct packer *packer = arg;
    pthread_mutex_lock(&packer->writers.lock);
    while (packer->writers.first_failure.status == CKPT_OK) {
        struct pack *full = find_pack(packer, PACK_SEALED);
        if (!full && packer->writers.stop)
            break;
        if (!full) {
            pthread_cond_wait(&packer->writers.changed, &packer->writers.lock);
            continue;
        }
        full->phase = PACK_WRITING;
        pthread_mutex_unlock(&packer->writers.lock);
        int rc = write_pack(packer, full);
        pthread_mutex_lock(&packer->writers.lock);
        failure_keep(&packer->writers.first_failure, rc);
        full->phase = PACK_FREE;
        pthread_cond_broadcast(&packer->writers.changed);
    }
    pthread_mutex_unlock(&packer->writers.lock);
    return NULL;
}

static void seal(struct packer *packer, struct pack *pack)
{
    pack->phase = PACK_SEALED;
    unsigned most = (unsigned)min_u64(storage_traits(packer->storage)->concurrency,
                                      packer->workspace->pack_buffers);
    failure_keep(&packer->writers.first_failure,
                 worker_pool_add(&packer->writers, most, run_writer, packer));
    pthread_cond_broadcast(&packer->writers.changed);
}

static uint64_t bytes_to_come(const struct packer *packer)
{
    uint64_t total = packer->meter->total_bytes, done = packer->meter->done_bytes;
    return total - min_u64(total, done);
}

/* No encoding hides the time that the last packs take to write, so packs shrink towards the end. A
 * small save has small ones throughout, since the kernel clears all the memory that they touch.
 * That is worth a few more files only on a local disk. */
static uint64_t capacity_of(const struct packer *packer, const struct pack *open)
{
    uint64_t full = packer->workspace->pack_bytes;
    if (!storage_traits(packer->storage)->local_folder)
        return full;
    uint64_t wanted =
        min_u64(packer->meter->total_bytes / 32, (bytes_to_come(packer) + open->used) / 8);
    return min_u64(full, max_u64(LAST_PACK_BYTES, wanted));
}

/* Gives the first pack of the class whose end is not claimed. Failing that, `*may_open` says
 * whether another may be begun: a second must be likely to fill, and leave buffers for the other
 * classes and for writing. */
static struct pack *find_open(bool *may_open, struct packer *packer, enum pack_class pack_class)
{
    unsigned filling = 0;
    const struct pack *claimed = NULL;
    for (struct pack *pack = packer->packs; pack < packer->packs + MAX_PACK_BUFFERS; pack++) {
        filling += pack->phase == PACK_FILLING;
        if (pack->phase != PACK_FILLING || pack->pack_class != pack_class)
            continue;
        if (!pack->is_claimed)
            return pack;
        claimed = pack;
    }
    *may_open = !claimed || (filling + PACK_CLASS_COUNT < packer->workspace->pack_buffers &&
                             bytes_to_come(packer) > filling * capacity_of(packer, claimed));
    return NULL;
}

/* Gives a pack with room for another chunk of this size. Unless `is_needed`, it gives NULL sooner
 * than wait for another encoder. */
static int make_room(struct pack **out, struct packer *packer, size_t size,
                     enum pack_class pack_class, bool is_needed)
{
    for (;;) {
        TRY(failure_raise(&packer->writers.first_failure));
        bool may_open = false;
        struct pack *open = *out = find_open(&may_open, packer, pack_class);
        if (open ? open->used + size + pack_overhead(open->chunks.count + 1) <=
                       capacity_of(packer, open)
                 : !may_open && !is_needed)
            return CKPT_OK;
        if (open) {
            seal(packer, open);
        } else if (may_open && (open = find_pack(packer, PACK_FREE))) {
            TRY(pages_reserve(open->memory, packer->workspace->pack_bytes));
            open->phase = PACK_FILLING;
            open->pack_class = pack_class;
            open->id = packer->next;
            open->used = open->chunks.count = 0;
            packer->next.number++;
        } else {
            pthread_cond_wait(&packer->writers.changed, &packer->writers.lock);
        }
    }
}

/* No other chunk was first stored where this one is. */
static struct uid new_id(const struct chunk *chunk)
{
    struct location location = chunk_location(chunk);
    struct checksum sum = checksum_of(&location, sizeof location);
    struct uid id;
    memcpy(&id, &sum, sizeof id);
    return chunk_has_sha256(chunk) ? chunk_id_by_content(chunk) : id;
}

/* Is called with the lock held, and releases it. */
static int append(struct packer *packer, struct pack *open, struct chunk *chunk,
                  const struct encoded *encoded)
{
    int rc = VEC_PUSH(&open->chunks, chunk);
    if (rc != CKPT_OK) {
        pthread_mutex_unlock(&packer->writers.lock);
        return rc;
    }
    chunk->pack = (struct pack_ref){.id = open->id, .written_s = packer->started_s};
    chunk->offset = (uint32_t)open->used;
    chunk->stored_size = (uint32_t)encoded->size;
    chunk->codec = encoded->codec;
    chunk->id = uid_is_set(chunk->id) ? chunk->id : new_id(chunk);
    open->used += encoded->size;
    uint8_t *room = open->memory->data + chunk->offset;
    bool is_in_place = encoded->parts[0].data == room;
    open->copying += !is_in_place;
    pthread_mutex_unlock(&packer->writers.lock);
    if (is_in_place)
        return CKPT_OK;

    for (size_t i = 0; i < encoded->part_count; room += encoded->parts[i++].size)
        copy_bulk(room, encoded->parts[i].data, encoded->parts[i].size);

    pthread_mutex_lock(&packer->writers.lock);
    if (--open->copying == 0 && open->phase == PACK_SEALED)
        pthread_cond_broadcast(&packer->writers.changed);
    pthread_mutex_unlock(&packer->writers.lock);
    return CKPT_OK;
}

int packer_add(struct packer *packer, struct chunk *chunk, const struct encoded *encoded,
               enum pack_class pack_class)
{
    struct pack *open;
    pthread_mutex_lock(&packer->writers.lock);
    int rc = make_room(&open, packer, encoded->size, pack_class, true);
    if (rc == CKPT_OK)
        return append(packer, open, chunk, encoded);
    pthread_mutex_unlock(&packer->writers.lock);
    return rc;
}

struct claim {
    struct packer *packer;
    enum pack_class pack_class;
    struct pack *pack; /* or NULL */
};

static int claim_end(void *arg, uint8_t **bytes, size_t size)
{
    struct claim *claim = arg;
    struct pack *open = NULL;
    pthread_mutex_lock(&claim->packer->writers.lock);
    int rc = make_room(&open, claim->packer, size, claim->pack_class, false);
    if (rc == CKPT_OK && open) {
        claim->pack = open;
        open->is_claimed = true;
        *bytes = open->memory->data + open->used;
    }
    pthread_mutex_unlock(&claim->packer->writers.lock);
    return rc;
}

int packer_encode(bool *is_finite, struct packer *packer, struct chunk *chunk, struct coder *coder,
                  ckpt_dtype dtype, const uint8_t *raw, enum pack_class pack_class)
{
    struct claim claim = {.packer = packer, .pack_class = pack_class};
    struct encoded encoded;
    int rc = coder_encode(coder, &encoded, dtype, raw, chunk->raw_size,
                          &(struct coder_room){claim_end, &claim});
    *is_finite = rc == CKPT_OK && encoded.is_finite;
    if (!claim.pack)
        return rc == CKPT_OK ? packer_add(packer, chunk, &encoded, pack_class) : rc;
    pthread_mutex_lock(&packer->writers.lock);
    claim.pack->is_claimed = false;
    pthread_cond_broadcast(&packer->writers.changed);
    if (rc == CKPT_OK)
        return append(packer, claim.pack, chunk, &encoded);
    pthread_mutex_unlock(&packer->writers.lock);
    return rc;
}

int packer_add_stored(struct packer *packer, struct chunk *chunk, const struct chunk *source,
                      const uint8_t *stored, enum pack_class pack_class)
{
    struct encoded encoded = {(enum codec_id)source->codec,
                              source->stored_size,
                              1,
                              {{stored, source->stored_size}},
                              false};
    return packer_add(packer, chunk, &encoded, pack_class);
}

bool packer_recall(struct packer *packer, const struct chunk *chunk, uint8_t *stored)
{
    pthread_mutex_lock(&packer->writers.lock);
    const struct pack *holder = NULL;
    for (const struct pack *pack = packer->packs; pack < packer->packs + MAX_PACK_BUFFERS; pack++)
        if (pack->phase != PACK_FREE && pack_id_compare(&pack->id, &chunk->pack.id) == 0)
            holder = pack;
    if (holder)
        memcpy(stored, holder->memory->data + chunk->offset, chunk->stored_size);
    pthread_mutex_unlock(&packer->writers.lock);
    return holder != NULL;
}

int packer_finish(struct packer *packer, int status)
{
    pthread_mutex_lock(&packer->writers.lock);
    failure_keep(&packer->writers.first_failure, status);
    for (size_t i = 0; status == CKPT_OK && i < COUNT_OF(packer->packs); i++)
        if (packer->packs[i].phase == PACK_FILLING)
            seal(packer, &packer->packs[i]);
    pthread_mutex_unlock(&packer->writers.lock);
    worker_pool_end(&packer->writers); /* they write what is sealed before they heed the stop */

    int rc = failure_raise(&packer->writers.first_failure);
    for (size_t i = 0; i < COUNT_OF(packer->packs); i++)
        VEC_FREE(&packer->packs[i].chunks);
    mem_free(packer);
    return rc;
}
