#include "engine/pipeline/reader.h"

#include "base/pool.h"

#include <inttypes.h>
#include <string.h>

enum {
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
};

struct reader {
    const struct read_request *job;
    VEC(struct range) ranges;
    struct scratch *scratches;
};

static int compare_fetches(const void *a, const void *b)
{
    const struct chunk *x = ((const struct fetch *)a)->row, *y = ((const struct fetch *)b)->row;
    int order = pack_id_compare(&x->pack.id, &y->pack.id);
    return order != 0 ? order : COMPARE(x->offset, y->offset);
}

static int plan_ranges(struct reader *self, const struct fetch_list *wanted)
{
    uint64_t most = storage_traits(self->job->io)->read_bytes, raw_bytes = 0;
    struct range *last = NULL;
    VEC_EACH (each, wanted) {
        const struct chunk *row = each->row;
        uint64_t end = (uint64_t)row->offset + row->stored_size;
        raw_bytes += row->raw_size;
        if (!last || pack_id_compare(&last->first->row->pack.id, &row->pack.id) != 0 ||
            row->offset > last->end + LARGEST_GAP || end - last->start > most ||
            raw_bytes > MOST_RAW_BYTES) {
            TRY(VEC_PUSH(&self->ranges, (struct range){.first = each, .start = row->offset}));
            last = &self->ranges.items[self->ranges.count - 1];
            raw_bytes = row->raw_size;
        }
        last->count++;
        last->end = max_u64(last->end, end);
    }
    return CKPT_OK;
}

/* A chunk that is stored raw is left where it is. */
static int decode(const uint8_t **raw, const struct chunk *row, const uint8_t *stored,
                  struct scratch *own)
{
    *raw = stored;
    if (row->codec == CODEC_RAW && row->stored_size == row->raw_size)
        return CKPT_OK;
    struct coder *codec;
    TRY(scratch_coder(&codec, own));
    TRY(pages_reserve(&own->decoded, CHUNK_BYTES));
    *raw = own->decoded.data;
    int rc =
        coder_decode(codec, own->decoded.data, row->raw_size, row->codec, stored, row->stored_size);
    return rc == CKPT_OK ? rc : fail_within(rc, "the chunk at byte %" PRIu32, row->offset);
}

/* Decodes and checks a chunk, of whose stored bytes `available` arrived. */
static int unpack(const uint8_t **raw, const struct chunk *row, const uint8_t *stored,
                  uint64_t available, bool by_address, struct scratch *own)
{
    if (available < row->stored_size)
        return fail(CKPT_ECORRUPT, "the pack is cut short");
    TRY(decode(raw, row, stored, own));
    bool good = checksum_equal(checksum_of(*raw, row->raw_size), row->check);
    if (good && by_address) {
        struct chunk_address address;
        TRY(chunk_address_of(&address, *raw, row->raw_size));
        good = memcmp(&address, &row->address, sizeof address) == 0;
    }
    if (!good)
        return fail(CKPT_ECORRUPT, "the chunk at byte %" PRIu32 " does not match its checksum",
                    row->offset);
    return CKPT_OK;
}

/* Reads into `own->stored`, which then starts at `*start`: that may have moved back for alignment.
 */
static int read_span(size_t *got, uint64_t *start, uint64_t end, struct storage *io,
                     struct pack_id pack, struct scratch *own, struct meter *progress, bool align)
{
    const ckpt_backend_traits *traits = storage_traits(io);
    uint64_t alignment = align ? max_u64(traits->alignment, 1) : 1;
    *start = *start / alignment * alignment;
    size_t size = round_up(end, alignment) - *start;
    TRY(pages_reserve(&own->stored,
                      max_u64(size, align ? traits->read_bytes + 8 * KIB : CHUNK_BYTES)));
    TRY(storage_get(io, key_of_pack(pack).text, *start, own->stored.data, size, got,
                    &progress->cancel));
    progress->read_bytes += *got;
    return CKPT_OK;
}

int reader_fetch_one(struct storage *io, const struct chunk *row, bool by_address,
                     struct scratch *own, struct meter *progress)
{
    size_t got = 0;
    uint64_t start = row->offset;
    int rc =
        read_span(&got, &start, start + row->stored_size, io, row->pack.id, own, progress, false);
    if (rc == CKPT_ENOTFOUND)
        return fail(CKPT_ECORRUPT, "the pack is missing");
    TRY(rc);
    const uint8_t *raw;
    TRY(unpack(&raw, row, own->stored.data, got, by_address, own));
    TRY(pages_reserve(&own->decoded, CHUNK_BYTES));
    if (raw != own->decoded.data)
        memcpy(own->decoded.data, raw, row->raw_size);
    return CKPT_OK;
}

/* A chunk that was spoiled on the way is not damage, so a bad one is read once more, by itself. */
static int try_again(const struct read_request *job, const struct fetch *wanted)
{
    struct scratch spare = {0};
    int rc = reader_fetch_one(job->io, wanted->row, job->by_address, &spare, job->progress);
    if (rc == CKPT_ECORRUPT)
        rc = job->damaged(job->arg, wanted, chunk_location(wanted->row));
    else if (rc == CKPT_OK && job->take)
        rc = job->take(job->arg, wanted, spare.stored.data, spare.decoded.data);
    scratch_free(&spare);
    return rc;
}

static int report_missing(const struct read_request *job, const struct range *span)
{
    for (size_t i = 0; i < span->count; i++) {
        ckpt_error_set(CKPT_ECORRUPT, "the pack is missing");
        TRY(job->damaged(job->arg, &span->first[i],
                         (struct location){span->first->row->pack.id, WHOLE_PACK}));
    }
    return CKPT_OK;
}

/* A row that has passed vouches for the next only if they agree in all that is checked. */
static bool same_chunk(const struct chunk *a, const struct chunk *b)
{
    return a->offset == b->offset && a->raw_size == b->raw_size &&
           a->stored_size == b->stored_size && a->codec == b->codec &&
           checksum_equal(a->check, b->check) &&
           memcmp(&a->address, &b->address, sizeof a->address) == 0;
}

static int read_range(void *arg, unsigned worker, size_t index)
{
    struct reader *self = arg;
    const struct read_request *job = self->job;
    const struct range *span = &self->ranges.items[index];
    struct scratch *own = &self->scratches[worker];
    uint64_t start = span->start;
    size_t got = 0;
    int rc = read_span(&got, &start, span->end, job->io, span->first->row->pack.id, own,
                       job->progress, span->end - start >= SMALL_READ);
    if (rc == CKPT_ENOTFOUND)
        return report_missing(job, span);
    TRY(rc);

    const uint8_t *raw = NULL; /* the last chunk's, if it was good */
    for (const struct fetch *each = span->first; each < span->first + span->count; each++) {
        uint64_t at = each->row->offset - start;
        const uint8_t *stored = own->stored.data + at;
        if (!raw || !same_chunk(each->row, each[-1].row))
            rc = unpack(&raw, each->row, stored, got > at ? got - at : 0, job->by_address, own);
        if (rc == CKPT_ECORRUPT) {
            raw = NULL;
            rc = try_again(job, each);
        } else if (rc == CKPT_OK && job->take) {
            rc = job->take(job->arg, each, stored, raw);
        }
        TRY(rc);
    }
    return CKPT_OK;
}

int reader_run(const struct read_request *job, struct fetch_list *wanted)
{
    unsigned workers = job->threads + storage_traits(job->io)->concurrency;
    struct reader self = {.job = job, .scratches = mem_alloc(workers, sizeof(struct scratch))};
    if (!self.scratches)
        return CKPT_ENOMEM;
    VEC_SORT(wanted, compare_fetches);
    int rc = plan_ranges(&self, wanted);
    if (rc == CKPT_OK)
        rc = parallel_for(self.ranges.count, workers, read_range, &self);
    for (unsigned i = 0; i < workers; i++)
        scratch_free(&self.scratches[i]);
    mem_free(self.scratches);
    VEC_FREE(&self.ranges);
    return rc;
}
