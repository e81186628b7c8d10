/* Hashing a load's destinations, a sample first. */
#include "engine/load/held.h"

#include "base/pool.h"

enum {
    FEWEST_SAMPLES = 6,
    SAMPLE_EVERY_BYTES = 48 << 20
};

/* The bytes that a destination has of one chunk. */
struct portion {
    const struct fetch *fetch;
    const struct view *view;
    struct walker from, to;
    struct overlap overlap; /* before its first run */
    uint64_t size;
};

static void portion_init(struct portion *portion, const struct fetch *fetch)
{
    const struct piece_pair *pair = fetch->context;
    portion->fetch = fetch;
    portion->view = &pair->target->view;
    walker_init(&portion->from, &pair->from->entry, &pair->from->region);
    walker_init(&portion->to, &pair->from->entry, &pair->target->region);
    portion->overlap =
        overlap_begin(&portion->from, fetch->local, fetch->chunk->raw_size, &portion->to);
    portion->size = 0;
    for (struct overlap run = portion->overlap; overlap_next(&run);)
        portion->size += run.size;
}

static bool is_partial(const struct portion *portion)
{
    return portion->size < portion->fetch->chunk->raw_size;
}

/* `bytes` is laid out as the chunk is. */
static struct checksum checksum_of_runs(const struct portion *portion, const uint8_t *bytes)
{
    struct checksum sum = {0};
    for (struct overlap run = portion->overlap; overlap_next(&run);)
        sum = checksum_chain(
            sum, checksum_of(bytes + (run.from_local - portion->fetch->local), run.size));
    return sum;
}

/* ---- Parts of chunks ---- */

struct noted_part {
    struct checksum part, whole;
};

static struct checksum key_of(const struct portion *portion)
{
    const struct piece_pair *pair = portion->fetch->context;
    return checksum_chain(
        chunk_position(&pair->from->entry, &pair->from->region, portion->fetch->local),
        chunk_position(&pair->from->entry, &pair->target->region, 0));
}

static bool find_note(struct noted_part *out, ckpt_store *store, const struct portion *portion)
{
    struct checksum key = key_of(portion);
    pthread_mutex_lock(&store->lock);
    const struct noted_part *noted = map_get(&store->noted_parts, &key, sizeof key);
    *out = noted ? *noted : (struct noted_part){0};
    pthread_mutex_unlock(&store->lock);
    return noted != NULL;
}

/* A note only saves work later, so this cannot fail. */
void held_note(ckpt_load *load, const struct fetch *fetch, const uint8_t *raw)
{
    struct portion portion;
    portion_init(&portion, fetch);
    if (!is_partial(&portion) || portion.view->stream)
        return;
    ckpt_store *store = load->checkpoint->store;
    struct noted_part note = {checksum_of_runs(&portion, raw), fetch->chunk->check};
    struct checksum key = key_of(&portion);
    pthread_mutex_lock(&store->lock);
    struct noted_part *noted = map_get(&store->noted_parts, &key, sizeof key);
    if (!noted && (noted = arena_alloc(&store->noted_parts.arena, 1, sizeof *noted)))
        map_put(&store->noted_parts, &key, sizeof key, noted);
    if (noted)
        *noted = note;
    pthread_mutex_unlock(&store->lock);
}

/* ---- One chunk ---- */

static uint32_t links_up_to(const struct chunk *chunk, struct checksum version)
{
    if (!chunk->chain)
        return checksum_equal(chunk->check, version);
    uint32_t links = chunk->chain->count;
    while (links > 0 && !checksum_equal(chunk->chain->links[links - 1].result, version))
        links--;
    return links;
}

static int gather(uint8_t *bytes, ckpt_load *load, const struct portion *portion)
{
    return gather_overlap(load->to_device, portion->view, portion->overlap, bytes,
                          portion->fetch->local);
}

static int recall(struct holding *holding, ckpt_load *load, const struct portion *portion,
                  uint8_t *bytes)
{
    const struct chunk *chunk = portion->fetch->chunk;
    struct noted_part noted;
    *holding = (struct holding){.is_partial = is_partial(portion)};
    if (portion->view->stream ||
        (holding->is_partial && !find_note(&noted, load->checkpoint->store, portion)))
        return CKPT_OK;
    TRY(gather(bytes, load, portion));
    if (!holding->is_partial)
        holding->links = links_up_to(chunk, checksum_of(bytes, chunk->raw_size));
    else if (checksum_equal(checksum_of_runs(portion, bytes), noted.part))
        holding->links = links_up_to(chunk, noted.whole);
    return CKPT_OK;
}

int held_recall(void *load, const struct fetch *fetch, uint8_t *bytes, struct holding *holding)
{
    struct portion portion;
    portion_init(&portion, fetch);
    return recall(holding, load, &portion, bytes);
}

/* ---- A load ---- */

struct judgement {
    ckpt_load *load;
    VEC(struct fetch *) due;
    struct pages rooms[MAX_THREADS];
    atomic_bool is_alike;
};

static int judge_fetch(void *arg, unsigned worker, size_t index)
{
    struct judgement *judgement = arg;
    struct fetch *fetch = judgement->due.items[index];
    TRY(cancel_check(&judgement->load->meter->cancel));
    struct portion portion;
    portion_init(&portion, fetch);
    struct overlap run = portion.overlap;
    const uint8_t *direct = overlap_next(&run) && run.size == fetch->chunk->raw_size
                                ? view_direct(portion.view, run.to_local)
                                : NULL;
    struct holding holding = {0};
    if (direct) {
        holding.links = links_up_to(fetch->chunk, checksum_of(direct, run.size));
    } else {
        TRY(pages_reserve(&judgement->rooms[worker], CHUNK_BYTES));
        TRY(recall(&holding, judgement->load, &portion, judgement->rooms[worker].data));
    }
    fetch->held_links = holding.links;
    if (holding.links == chunk_link_count(fetch->chunk))
        judgement->load->meter->done_bytes += portion.size;
    if (holding.links > 0)
        judgement->is_alike = true;
    return CKPT_OK;
}

static bool can_be_judged(const struct fetch *fetch)
{
    return !((const struct piece_pair *)fetch->context)->target->view.stream;
}

/* Evenly by bytes, so that small tensors which start out alike in any model seldom count. */
static int choose_sample(struct judgement *judgement, struct fetch_list *wanted)
{
    uint64_t total = 0, passed = 0;
    VEC_EACH (fetch, wanted)
        total += can_be_judged(fetch) ? fetch->chunk->raw_size : 0;
    uint64_t stride = min_u64(total / FEWEST_SAMPLES, SAMPLE_EVERY_BYTES), next = stride / 2;
    VEC_EACH (fetch, wanted) {
        if (!can_be_judged(fetch) || (passed += fetch->chunk->raw_size) <= next)
            continue;
        TRY(VEC_PUSH(&judgement->due, fetch));
        next = max_u64(next + stride, passed);
    }
    return CKPT_OK;
}

static int judge_all(struct judgement *judgement, struct fetch_list *wanted)
{
    unsigned threads = store_threads(judgement->load->checkpoint->store);
    TRY(choose_sample(judgement, wanted));
    TRY(parallel_for(judgement->due.count, threads, judge_fetch, judgement));
    if (!judgement->is_alike)
        return CKPT_OK;
    judgement->due.count = 0;
    VEC_EACH (fetch, wanted)
        if (fetch->held_links == 0 && can_be_judged(fetch))
            TRY(VEC_PUSH(&judgement->due, fetch));
    return parallel_for(judgement->due.count, threads, judge_fetch, judgement);
}

int held_judge(ckpt_load *load, struct fetch_list *wanted)
{
    struct judgement judgement = {.load = load};
    int rc = judge_all(&judgement, wanted);
    VEC_FREE(&judgement.due);
    for (size_t i = 0; i < COUNT_OF(judgement.rooms); i++)
        pages_free(&judgement.rooms[i]);
    size_t kept = 0;
    VEC_EACH (fetch, wanted)
        if (fetch->held_links < chunk_link_count(fetch->chunk))
            wanted->items[kept++] = *fetch;
    wanted->count = kept;
    return rc;
}
