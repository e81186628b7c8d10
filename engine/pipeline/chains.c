/* Fetching the links of chains, applying their deltas, and checking the results. */
#include "engine/pipeline/chains.h"

#include "base/pool.h"
#include "engine/chunk/delta.h"

#include <string.h>

enum {
    BATCH_DELTA_BYTES = 64 << 20
};

static int apply_link(uint8_t *bytes, const struct chunk *chunk, size_t link, const uint8_t *delta)
{
    return delta_apply(bytes, chunk->raw_size,
                       (ckpt_bytes){delta, chunk_link(chunk, link)->raw_size})
               ? CKPT_OK
               : fail(CKPT_ECORRUPT, "a chunk's delta is malformed");
}

static int check_result(const uint8_t *bytes, const struct chunk *chunk)
{
    return checksum_equal(checksum_of(bytes, chunk->raw_size), chunk->check)
               ? CKPT_OK
               : fail(CKPT_ECORRUPT, "a chunk's deltas do not give its checksum");
}

int link_from_storage(const struct link_source *source, const struct chunk *stored)
{
    return reader_fetch_one(source->storage, stored, false, source->scratch, source->meter);
}

int chain_read_one(uint8_t *bytes, const struct chunk *chunk, const struct link_source *source)
{
    TRY(source->read_link(source, chunk_link(chunk, 0)));
    memcpy(bytes, source->scratch->decoded.data, chunk->raw_size);
    for (size_t link = 1; link < chunk_link_count(chunk); link++) {
        TRY(source->read_link(source, chunk_link(chunk, link)));
        TRY(apply_link(bytes, chunk, link, source->scratch->decoded.data));
    }
    return chunk->chain ? check_result(bytes, chunk) : CKPT_OK;
}

/* ---- Batches ---- */

void chain_batch_init(struct chain_batch *batch, const struct read_request *request)
{
    *batch = (struct chain_batch){.request = request};
    pthread_mutex_init(&batch->lock, NULL);
}

void chain_batch_free(struct chain_batch *batch)
{
    VEC_EACH (spare, &batch->spares)
        mem_free(*spare);
    VEC_FREE(&batch->spares);
    VEC_FREE(&batch->jobs);
    VEC_FREE(&batch->deltas);
    VEC_FREE(&batch->bases);
    VEC_FREE(&batch->again);
    pages_free(&batch->memory);
    pthread_mutex_destroy(&batch->lock);
}

int chains_set_apart(struct fetch_list *chained, struct fetch_list *wanted)
{
    size_t kept = 0;
    VEC_EACH (fetch, wanted) {
        if (fetch->chunk->chain)
            TRY(VEC_PUSH(chained, *fetch));
        else
            wanted->items[kept++] = *fetch;
    }
    wanted->count = kept;
    return CKPT_OK;
}

static size_t first_delta(const struct fetch *fetch)
{
    return max_u64(fetch->held_links, 1);
}

/* Of the deltas that a fetch needs, those before this link. */
static size_t delta_bytes_before(const struct fetch *fetch, size_t end)
{
    size_t size = 0;
    for (size_t link = first_delta(fetch); link < end; link++)
        size += chunk_link(fetch->chunk, link)->raw_size;
    return size;
}

static int want_links(struct chain_batch *batch, struct chain_job *job, size_t *used)
{
    const struct chunk *chunk = job->fetch->chunk;
    job->deltas = batch->memory.data + *used;
    size_t size = 0;
    for (size_t link = first_delta(job->fetch); link < chunk->chain->count; link++) {
        const struct chunk *delta = chunk_link(chunk, link);
        TRY(VEC_PUSH(&batch->deltas,
                     (struct fetch){.chunk = delta, .context = job, .local = size}));
        size += delta->raw_size;
    }
    *used += size;
    return job->fetch->held_links > 0
               ? CKPT_OK
               : VEC_PUSH(&batch->bases,
                          (struct fetch){.chunk = chunk_link(chunk, 0), .context = job});
}

int chain_batch_fill(struct chain_batch *batch, const struct fetch_list *chained, size_t *next)
{
    batch->jobs.count = batch->deltas.count = batch->bases.count = 0;
    size_t size = 0, used = 0;
    for (; *next < chained->count && size < BATCH_DELTA_BYTES; ++*next) {
        const struct fetch *fetch = &chained->items[*next];
        size += delta_bytes_before(fetch, fetch->chunk->chain->count);
        TRY(VEC_PUSH(&batch->jobs, (struct chain_job){.fetch = fetch}));
    }
    TRY(pages_reserve(&batch->memory, size));
    VEC_EACH (job, &batch->jobs)
        TRY(want_links(batch, job, &used));
    return CKPT_OK;
}

static int borrow_room(uint8_t **room, struct chain_batch *batch)
{
    pthread_mutex_lock(&batch->lock);
    *room = batch->spares.count > 0 ? batch->spares.items[--batch->spares.count] : NULL;
    pthread_mutex_unlock(&batch->lock);
    return *room || (*room = mem_alloc(CHUNK_BYTES, 1)) ? CKPT_OK : CKPT_ENOMEM;
}

static void return_room(struct chain_batch *batch, uint8_t *room)
{
    pthread_mutex_lock(&batch->lock);
    if (VEC_PUSH(&batch->spares, room) != CKPT_OK)
        mem_free(room);
    pthread_mutex_unlock(&batch->lock);
}

static int apply_deltas(uint8_t *bytes, const struct chain_job *job, size_t link)
{
    const struct chunk *chunk = job->fetch->chunk;
    const uint8_t *delta = job->deltas + delta_bytes_before(job->fetch, link);
    for (; link < chunk->chain->count; delta += chunk_link(chunk, link++)->raw_size)
        TRY(apply_link(bytes, chunk, link, delta));
    return CKPT_OK;
}

/* Every link has passed its own check, so a wrong result is laid to the last. */
static int finish_job(const struct read_request *request, const struct chain_job *job,
                      uint8_t *bytes, struct holding holding)
{
    const struct chunk *chunk = job->fetch->chunk;
    int rc = apply_deltas(bytes, job, holding.links);
    if (rc == CKPT_OK && !holding.is_partial)
        rc = check_result(bytes, chunk);
    if (rc != CKPT_OK)
        return request->damaged(request->arg, job->fetch,
                                chunk_location(chunk_link(chunk, chunk->chain->count - 1)));
    return request->take ? request->take(request->arg, job->fetch, NULL, bytes) : CKPT_OK;
}

int chain_batch_take(struct chain_batch *batch, const struct fetch *link, const uint8_t *raw)
{
    struct chain_job *job = link->context;
    if (link->chunk->is_delta) {
        memcpy(job->deltas + link->local, raw, link->chunk->raw_size);
        return CKPT_OK;
    }
    if (job->has_failed)
        return CKPT_OK;
    uint8_t *room;
    TRY(borrow_room(&room, batch));
    memcpy(room, raw, link->chunk->raw_size);
    int rc = finish_job(batch->request, job, room, (struct holding){.links = 1});
    return_room(batch, room);
    return rc;
}

static int start_again(struct chain_batch *batch, struct fetch fetch)
{
    fetch.held_links = 0;
    pthread_mutex_lock(&batch->lock);
    int rc = VEC_PUSH(&batch->again, fetch);
    pthread_mutex_unlock(&batch->lock);
    return rc;
}

/* It may have changed since it was judged, as when two pieces share their memory. */
static int update_if_held(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct chain_batch *batch = arg;
    const struct read_request *request = batch->request;
    const struct chain_job *job = &batch->jobs.items[index];
    if (job->fetch->held_links == 0 || job->has_failed)
        return CKPT_OK;
    TRY(cancel_check(&request->meter->cancel));
    uint8_t *room;
    TRY(borrow_room(&room, batch));
    struct holding holding;
    int rc = request->recall(request->arg, job->fetch, room, &holding);
    if (rc == CKPT_OK)
        rc = holding.links >= job->fetch->held_links ? finish_job(request, job, room, holding)
                                                     : start_again(batch, *job->fetch);
    return_room(batch, room);
    return rc;
}

int chain_batch_update_held(struct chain_batch *batch)
{
    return batch->bases.count == batch->jobs.count
               ? CKPT_OK
               : parallel_for(batch->jobs.count, batch->request->threads, update_if_held, batch);
}

int chain_batch_end(struct chain_batch *batch, struct fetch_list *chained)
{
    VEC_EACH (fetch, &batch->again)
        TRY(VEC_PUSH(chained, *fetch));
    batch->again.count = 0;
    return CKPT_OK;
}

/* ---- From storage ---- */

static int take_link(void *batch, const struct fetch *link, const uint8_t *stored,
                     const uint8_t *raw)
{
    (void)stored;
    return chain_batch_take(batch, link, raw);
}

static int note_bad_link(void *arg, const struct fetch *link, struct location location)
{
    const struct read_request *request = ((struct chain_batch *)arg)->request;
    struct chain_job *job = link->context;
    return atomic_exchange(&job->has_failed, true)
               ? CKPT_OK
               : request->damaged(request->arg, job->fetch, location);
}

static int read_batches(struct chain_batch *batch, struct fetch_list *chained)
{
    struct read_request links = *batch->request;
    links.take = take_link;
    links.damaged = note_bad_link;
    links.arg = batch;
    for (size_t next = 0; next < chained->count;) {
        TRY(chain_batch_fill(batch, chained, &next));
        TRY(reader_run(&links, &batch->deltas));
        TRY(chain_batch_update_held(batch));
        TRY(reader_run(&links, &batch->bases));
        TRY(chain_batch_end(batch, chained));
    }
    return CKPT_OK;
}

int chains_read(const struct read_request *request, const struct fetch_list *wanted)
{
    struct fetch_list whole = {0}, chained = {0};
    struct chain_batch batch;
    chain_batch_init(&batch, request);
    int rc = CKPT_OK;
    for (size_t i = 0; rc == CKPT_OK && i < wanted->count; i++)
        rc = VEC_PUSH(wanted->items[i].chunk->chain ? &chained : &whole, wanted->items[i]);
    if (rc == CKPT_OK && (rc = reader_run(request, &whole)) == CKPT_OK)
        rc = read_batches(&batch, &chained);
    chain_batch_free(&batch);
    VEC_FREE(&whole);
    VEC_FREE(&chained);
    return rc;
}
