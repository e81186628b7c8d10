/* Merging the wanted chunks into ranged reads, then decoding and checking each. */
#include "engine/pipeline/reader.h"

#include "base/pool.h"

#include <inttypes.h>
#include <string.h>

enum {
    FEW_CHUNKS = 8,
    LARGEST_GAP = 64 << 10, /* between chunks that one read covers */
    SMALL_READ = 128 << 10, /* is not worth aligning */
    MOST_RAW_BYTES =
        32 << 20 /* in one range, however well its chunks shrank or often they repeat */
};

/* Fetches that one read serves. */
struct range {
    const struct fetch *first;
    size_t count;
    uint64_t start, end;
    bool is_spooled;
};

struct reader {
    const struct read_request *request;
    VEC(struct range) ranges;
    struct scratch *scratches;
};

static int compare_fetches(const void *a, const void *b)
{
    const struct chunk *x = ((const struct fetch *)a)->chunk, *y = ((const struct fetch *)b)->chunk;
    int order = pack_id_compare(&x->pack.id, &y->pack.id);
    return order != 0 ? order : COMPARE(x->offset, y->offset);
}

/* A load of a few chunks is not worth the asking. */
static bool are_in_memory(struct storage *storage, const struct fetch_list *wanted)
{
    if (wanted->count < FEW_CHUNKS)
        return false;
    VEC_EACH (fetch, wanted) {
        const struct pack_id *pack = &fetch->chunk->pack.id;
        if ((fetch == wanted->items || pack_id_compare(pack, &fetch[-1].chunk->pack.id) != 0) &&
            !storage_is_in_memory(storage, key_of_pack(*pack).text))
            return false;
    }
    return true;
}

static int plan_ranges(struct reader *reader, const struct fetch_list *wanted, uint64_t most)
{
    uint64_t raw_bytes = 0;
    struct range *last = NULL;
    VEC_EACH (fetch, wanted) {
        const struct chunk *chunk = fetch->chunk;
        uint64_t end = (uint64_t)chunk->offset + chunk->stored_size;
        raw_bytes += chunk->raw_size;
        bool is_spooled = spool_has(reader->request->spool, chunk);
        if (!last || is_spooled || last->is_spooled ||
            pack_id_compare(&last->first->chunk->pack.id, &chunk->pack.id) != 0 ||
            chunk->offset > last->end + LARGEST_GAP || end - last->start > most ||
            raw_bytes > MOST_RAW_BYTES) {
            TRY(VEC_PUSH(
                &reader->ranges,
                (struct range){.first = fetch, .start = chunk->offset, .is_spooled = is_spooled}));
            last = &reader->ranges.items[reader->ranges.count - 1];
            raw_bytes = chunk->raw_size;
        }
        last->count++;
        last->end = max_u64(last->end, end);
    }
    return CKPT_OK;
}

/* A chunk that is stored raw is left where it is. */
static int decode(const uint8_t **raw, const struct chunk *chunk, const uint8_t *stored,
                  struct scratch *scratch)
{
    *raw = stored;
    if (chunk->codec == CODEC_RAW && chunk->stored_size == chunk->raw_size)
        return CKPT_OK;
    struct coder *coder;
    TRY(scratch_coder(&coder, scratch));
    TRY(pages_reserve(&scratch->decoded, CHUNK_BYTES));
    *raw = scratch->decoded.data;
    int rc = coder_decode(coder, scratch->decoded.data, chunk->raw_size, chunk->codec, stored,
                          chunk->stored_size);
    return rc == CKPT_OK ? rc : fail_within(rc, "the chunk at byte %" PRIu32, chunk->offset);
}

/* Decodes and checks a chunk, of whose stored bytes `available` arrived. */
static int unpack(const uint8_t **raw, const struct chunk *chunk, const uint8_t *stored,
                  uint64_t available, bool check_sha256, struct scratch *scratch)
{
    if (available < chunk->stored_size)
        return fail(CKPT_ECORRUPT, "the pack is cut short");
    TRY(decode(raw, chunk, stored, scratch));
    bool good = checksum_equal(checksum_of(*raw, chunk->raw_size), chunk->check);
    if (good && check_sha256 && chunk_has_sha256(chunk)) {
        struct sha256 found;
        TRY(sha256_of(&found, *raw, chunk->raw_size));
        good = memcmp(&found, &chunk->sha256, sizeof found) == 0;
    }
    if (!good)
        return fail(CKPT_ECORRUPT, "the chunk at byte %" PRIu32 " does not match its checksum",
                    chunk->offset);
    return CKPT_OK;
}

int reader_unpack(const uint8_t **raw, const struct chunk *chunk, const uint8_t *stored,
                  struct scratch *scratch)
{
    return unpack(raw, chunk, stored, chunk->stored_size, false, scratch);
}

/* Reads into `scratch->stored`, which then starts at `*start`: that may have moved back for
 * alignment.
 */
static int read_span(size_t *got, uint64_t *start, uint64_t end, struct storage *storage,
                     struct pack_id pack, struct scratch *scratch, struct meter *meter, bool align)
{
    const ckpt_backend_traits *traits = storage_traits(storage);
    uint64_t alignment = align ? max_u64(traits->alignment, 1) : 1;
    *start = *start / alignment * alignment;
    size_t size = round_up(end, alignment) - *start;
    TRY(pages_reserve(&scratch->stored,
                      max_u64(size, align ? traits->read_bytes + 8 * KIB : CHUNK_BYTES)));
    TRY(storage_get(storage, key_of_pack(pack).text, *start, scratch->stored.data, size, got,
                    &meter->cancel));
    meter->read_bytes += *got;
    return CKPT_OK;
}

int reader_fetch_one(struct storage *storage, const struct chunk *chunk, bool check_sha256,
                     struct scratch *scratch, struct meter *meter)
{
    size_t got = 0;
    uint64_t start = chunk->offset;
    int rc = read_span(&got, &start, start + chunk->stored_size, storage, chunk->pack.id, scratch,
                       meter, false);
    if (rc == CKPT_ENOTFOUND)
        return fail(CKPT_ECORRUPT, "the pack is missing");
    TRY(rc);
    const uint8_t *raw;
    TRY(unpack(&raw, chunk, scratch->stored.data, got, check_sha256, scratch));
    TRY(pages_reserve(&scratch->decoded, CHUNK_BYTES));
    if (raw != scratch->decoded.data)
        memcpy(scratch->decoded.data, raw, chunk->raw_size);
    return CKPT_OK;
}

static int hand_over(const struct read_request *request, const struct fetch *fetch,
                     const uint8_t *stored, const uint8_t *raw)
{
    TRY(request->fills_spool ? spool_put(request->spool, fetch->chunk, stored) : CKPT_OK);
    return request->take ? request->take(request->arg, fetch, stored, raw) : CKPT_OK;
}

/* A chunk that was spoiled on the way is not damage, so a bad one is read once more, by itself. */
static int try_again(const struct read_request *request, const struct fetch *fetch)
{
    struct scratch spare = {0};
    int rc = reader_fetch_one(request->storage, fetch->chunk, request->check_sha256, &spare,
                              request->meter);
    if (rc == CKPT_ECORRUPT)
        rc = request->damaged(request->arg, fetch, chunk_location(fetch->chunk));
    else if (rc == CKPT_OK)
        rc = hand_over(request, fetch, spare.stored.data, spare.decoded.data);
    scratch_free(&spare);
    return rc;
}

static int report_missing(const struct read_request *request, const struct range *span)
{
    for (size_t i = 0; i < span->count; i++) {
        ckpt_error_set(CKPT_ECORRUPT, "the pack is missing");
        TRY(request->damaged(request->arg, &span->first[i],
                             (struct location){span->first->chunk->pack.id, WHOLE_PACK}));
    }
    return CKPT_OK;
}

/* A chunk that has passed spares the next its check only if they agree in all that is checked. */
static bool same_chunk(const struct chunk *a, const struct chunk *b)
{
    return a->offset == b->offset && a->raw_size == b->raw_size &&
           a->stored_size == b->stored_size && a->codec == b->codec &&
           checksum_equal(a->check, b->check) &&
           memcmp(&a->sha256, &b->sha256, sizeof a->sha256) == 0;
}

static int read_spooled(size_t *got, struct spool *spool, const struct chunk *chunk,
                        struct scratch *scratch)
{
    *got = chunk->stored_size;
    TRY(pages_reserve(&scratch->stored, CHUNK_BYTES));
    return spool_get(spool, chunk, scratch->stored.data);
}

static int read_range(void *arg, unsigned worker, size_t index)
{
    struct reader *reader = arg;
    const struct read_request *request = reader->request;
    const struct range *span = &reader->ranges.items[index];
    struct scratch *scratch = &reader->scratches[worker];
    uint64_t start = span->start;
    size_t got = 0;
    int rc = span->is_spooled
                 ? read_spooled(&got, request->spool, span->first->chunk, scratch)
                 : read_span(&got, &start, span->end, request->storage, span->first->chunk->pack.id,
                             scratch, request->meter, span->end - start >= SMALL_READ);
    if (rc == CKPT_ENOTFOUND)
        return report_missing(request, span);
    TRY(rc);

    const uint8_t *raw = NULL; /* the last chunk's, if it was good */
    for (const struct fetch *fetch = span->first; fetch < span->first + span->count; fetch++) {
        uint64_t at = fetch->chunk->offset - start;
        const uint8_t *stored = scratch->stored.data + at;
        if (!raw || !same_chunk(fetch->chunk, fetch[-1].chunk))
            rc = unpack(&raw, fetch->chunk, stored, got > at ? got - at : 0, request->check_sha256,
                        scratch);
        if (rc == CKPT_ECORRUPT) {
            raw = NULL;
            rc = try_again(request, fetch);
        } else if (rc == CKPT_OK) {
            rc = hand_over(request, fetch, stored, raw);
        }
        TRY(rc);
    }
    return CKPT_OK;
}

int reader_run(const struct read_request *request, struct fetch_list *wanted)
{
    const ckpt_backend_traits *traits = storage_traits(request->storage);
    VEC_SORT(wanted, compare_fetches);
    bool is_warm = are_in_memory(request->storage, wanted);
    unsigned workers =
        is_warm && request->threads ? request->threads : request->threads + traits->concurrency;
    struct reader reader = {.request = request,
                            .scratches = mem_alloc(workers, sizeof(struct scratch))};
    if (!reader.scratches)
        return CKPT_ENOMEM;
    int rc = plan_ranges(&reader, wanted, is_warm ? CHUNK_BYTES : traits->read_bytes);
    if (rc == CKPT_OK)
        rc = parallel_for(reader.ranges.count, workers, read_range, &reader);
    for (unsigned i = 0; i < workers; i++)
        scratch_free(&reader.scratches[i]);
    mem_free(reader.scratches);
    VEC_FREE(&reader.ranges);
    return rc;
}
