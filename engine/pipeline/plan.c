#include "engine/pipeline/plan.h"

#include "base/map.h"

#include <string.h>

enum {
    KNOWN_FLAGS = CKPT_PIECE_FLAT | CKPT_PIECE_PER_RANK | CKPT_PIECE_LOWEST_RANK |
                  CKPT_PIECE_FROZEN | CKPT_PIECE_DEVICE | CKPT_PIECE_DEFERRED
};

int piece_read(ckpt_piece *out, const ckpt_piece *pieces, size_t index)
{
    if (!pieces)
        return fail(CKPT_EINVAL, "the pieces are NULL");
    TRY(options_copy(out, sizeof *out, (const char *)pieces + index * pieces->struct_size,
                     "ckpt_piece"));
    if (out->flags & ~(uint32_t)KNOWN_FLAGS)
        return fail(CKPT_EUNSUPPORTED, "a piece has a flag that this release lacks");
    return out->name ? CKPT_OK : fail(CKPT_EINVAL, "a piece needs a name");
}

static int describe(ckpt_entry *entry, const ckpt_piece *given, uint32_t rank, struct arena *memory)
{
    int64_t length = (int64_t)min_u64(given->size, INT64_MAX);
    bool sized = given->kind != CKPT_TENSOR && !given->shape;
    *entry = (ckpt_entry){
        .name = given->name,
        .kind = given->kind,
        .dtype = given->kind == CKPT_TENSOR ? given->dtype : CKPT_U8,
        .ndim = given->kind == CKPT_TENSOR ? given->ndim : 1,
        .rank = given->flags & CKPT_PIECE_PER_RANK ? (int32_t)rank : CKPT_SHARED,
        .shape = sized ? &length : given->shape,
    };
    int rc = entry_validate(entry);
    entry->name = rc == CKPT_OK ? arena_strdup(memory, entry->name) : NULL;
    entry->shape =
        entry->name ? arena_copy(memory, entry->shape, entry->ndim * sizeof(int64_t)) : NULL;
    return rc == CKPT_OK && !entry->shape ? CKPT_ENOMEM : rc;
}

int plan_add(struct plan *work, const ckpt_piece *given, uint32_t rank)
{
    struct source added = {.flags = given->flags, .holders.count = 1};
    TRY(describe(&added.entry, given, rank, &work->memory));
    int rc = region_of_piece(&added.area, &added.entry, given, &work->memory);
    if (rc == CKPT_OK)
        rc = view_of_piece(&added.memory, &added.entry, &added.area, given, &work->memory);
    if (rc == CKPT_OK)
        rc = device_context_admit(&work->origin, &added.memory, given->device_stream);
    if (rc != CKPT_OK)
        return fail_within(rc, "%s", entry_label(&added.entry).text);
    return VEC_PUSH(&work->sources, added);
}

/* Ranks do not see each other's new chunks, so tied weights are stored once only if each holder
 * takes the same stretch under both names. */
static int find_ties(struct plan *work)
{
    struct map firsts = {0};
    int rc = CKPT_OK;
    VEC_EACH (each, &work->sources) {
        const void *data = each->area.size >= CHUNK_BYTES ? each->memory.data : NULL;
        const struct source *first = data ? map_get(&firsts, &data, sizeof data) : NULL;
        each->tie = first ? first->key : each->key;
        if (rc == CKPT_OK && data && !first)
            rc = map_put(&firsts, &data, sizeof data, each);
    }
    map_free(&firsts);
    return rc;
}

int plan_name_sources(struct plan *work)
{
    struct buffer text = {0};
    VEC_EACH (each, &work->sources) {
        text.size = 0;
        entry_encode(&text, &each->entry);
        region_encode(&text, &each->entry, &each->area);
        buffer_put_varint(&text, each->flags & CKPT_PIECE_LOWEST_RANK);
        struct checksum sum = checksum_of(text.data, text.size);
        memcpy(&each->key, &sum, sizeof each->key);
    }
    int rc = buffer_status(&text);
    buffer_free(&text);
    return rc == CKPT_OK ? find_ties(work) : rc;
}

/* A range is cut on the whole tensor's grid, so that another world size changes only the chunks at
 * the edges of shards. A box has a grid of its own. */
static uint64_t grid_offset(const struct source *each)
{
    return each->area.extent ? 0 : each->area.start % CHUNK_BYTES;
}

/* Holders split a range between them, taking turns by key so that single chunks spread out too. One
 * holder writes a whole box. */
static void choose_own_rows(struct source *each)
{
    uint64_t count = each->holders.count;
    bool lowest = each->flags & CKPT_PIECE_LOWEST_RANK;
    uint64_t turn = (each->holders.index + (lowest ? 0 : each->holders.tie % count)) % count;
    if (lowest || each->area.extent) {
        each->own_count = turn == 0 ? each->row_count : 0;
        each->row_count = lowest ? each->own_count : each->row_count;
        return;
    }
    each->own_first = each->row_count * turn / count;
    each->own_count = each->row_count * (turn + 1) / count - each->own_first;
}

static size_t staged_size(const struct planned_chunk *each)
{
    bool hashed_in_place = !each->own && view_direct(&each->from->memory, 0);
    return hashed_in_place ? 0 : round_up(each->row->raw_size, 64);
}

static int add_chunk(struct plan *work, struct planned_chunk added, size_t *batch_bytes)
{
    size_t size = round_up(added.row->raw_size, 64);
    if (*batch_bytes + size > BATCH_BYTES) {
        TRY(VEC_PUSH(&work->batches, (struct batch){.first = work->cuts.count}));
        *batch_bytes = 0;
    }
    struct batch *last = &work->batches.items[work->batches.count - 1];
    last->count++;
    added.staged_at = (uint32_t)last->staged_bytes;
    last->staged_bytes += staged_size(&added);
    *batch_bytes += size;
    work->own_bytes += added.own ? added.row->raw_size : 0;
    return VEC_PUSH(&work->cuts, added);
}

enum copy_priority {
    ON_HOST,
    PROMPT,
    DEFERRED
};

static enum copy_priority priority_of(const struct source *each)
{
    if (!each->memory.on_device)
        return ON_HOST;
    return each->flags & CKPT_PIECE_DEFERRED ? DEFERRED : PROMPT;
}

static int cut_sources(struct plan *work, enum copy_priority wanted)
{
    size_t batch_bytes = BATCH_BYTES; /* so the first cut starts a batch */
    VEC_EACH (each, &work->sources) {
        if (priority_of(each) != wanted)
            continue;
        uint64_t size = each->area.size, skew = grid_offset(each);
        each->row_count = size ? round_up(skew + size, CHUNK_BYTES) / CHUNK_BYTES : 0;
        choose_own_rows(each);
        each->rows = arena_alloc(&work->memory, each->row_count, sizeof *each->rows);
        if (!each->rows)
            return CKPT_ENOMEM;
        uint64_t local = 0;
        for (size_t i = 0; i < each->row_count; local += each->rows[i++].raw_size) {
            each->rows[i].raw_size =
                (uint32_t)(min_u64((i + 1) * CHUNK_BYTES - skew, size) - local);
            bool own = i >= each->own_first && i < each->own_first + each->own_count;
            TRY(add_chunk(work,
                          (struct planned_chunk){
                              .from = each, .local = local, .row = &each->rows[i], .own = own},
                          &batch_bytes));
        }
    }
    return CKPT_OK;
}

int plan_cut(struct plan *work)
{
    TRY(cut_sources(work, ON_HOST));
    work->host_batches = work->batches.count;
    TRY(cut_sources(work, PROMPT));
    work->prompt_batches = work->batches.count;
    return cut_sources(work, DEFERRED);
}

static struct stored_piece own_piece(const struct source *each)
{
    struct stored_piece piece = {each->entry, each->area, each->rows + each->own_first,
                                 each->own_count};
    if (each->area.extent)
        return piece;
    piece.area.size = 0;
    for (size_t i = 0; i < each->own_first + each->own_count; i++)
        *(i < each->own_first ? &piece.area.start : &piece.area.size) += each->rows[i].raw_size;
    return piece;
}

static struct replica checksum_replica(const struct source *each)
{
    struct checksum sum = {0};
    for (size_t i = 0; i < each->row_count; i++)
        sum = checksum_chain(sum, each->rows[i].check);
    return (struct replica){each->key, sum, each->entry.name};
}

int plan_list(struct part *listed, struct plan *work)
{
    VEC_EACH (each, &work->cuts)
        if (each->twin)
            *each->row = *each->twin;
    listed->pieces = arena_alloc(&work->memory, work->sources.count, sizeof *listed->pieces);
    listed->replicas = arena_alloc(&work->memory, work->sources.count, sizeof *listed->replicas);
    if (!listed->pieces || !listed->replicas)
        return CKPT_ENOMEM;
    VEC_EACH (each, &work->sources) {
        /* An empty piece is listed, because it may be all that declares its entry. */
        if (each->own_count > 0 || each->area.size == 0)
            listed->pieces[listed->piece_count++] = own_piece(each);
        if (each->holders.count > 1 && !(each->flags & CKPT_PIECE_LOWEST_RANK))
            listed->replicas[listed->replica_count++] = checksum_replica(each);
    }
    return CKPT_OK;
}

void plan_free(struct plan *work)
{
    VEC_FREE(&work->sources);
    VEC_FREE(&work->cuts);
    VEC_FREE(&work->batches);
    arena_free(&work->memory);
}
