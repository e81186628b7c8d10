/* Cutting a rank's pieces into chunks, and choosing which of them this rank writes. */
#include "engine/pipeline/plan.h"

#include "base/map.h"
#include "engine/tensor/nan.h"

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

static int describe(ckpt_entry *entry, const ckpt_piece *given, uint32_t rank, struct arena *arena)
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
    entry->name = rc == CKPT_OK ? arena_strdup(arena, entry->name) : NULL;
    entry->shape =
        entry->name ? arena_copy(arena, entry->shape, entry->ndim * sizeof(int64_t)) : NULL;
    return rc == CKPT_OK && !entry->shape ? CKPT_ENOMEM : rc;
}

int plan_add(struct plan *plan, const ckpt_piece *given, uint32_t rank)
{
    struct source added = {.flags = given->flags, .holders.count = 1};
    TRY(describe(&added.entry, given, rank, &plan->arena));
    int rc = region_of_piece(&added.region, &added.entry, given, &plan->arena);
    if (rc == CKPT_OK)
        rc = view_of_piece(&added.view, &added.entry, &added.region, given, &plan->arena);
    if (rc == CKPT_OK)
        rc = device_context_admit(&plan->device_context, &added.view, given->device_stream);
    if (rc != CKPT_OK)
        return fail_within(rc, "%s", entry_label(&added.entry).text);
    return VEC_PUSH(&plan->sources, added);
}

/* Ranks do not see each other's new chunks, so tied weights are stored once only if each holder
 * takes the same chunks under both names. */
static int find_ties(struct plan *plan)
{
    struct map firsts = {0};
    int rc = CKPT_OK;
    VEC_EACH (source, &plan->sources) {
        const void *data = source->region.size >= CHUNK_BYTES ? source->view.data : NULL;
        const struct source *first = data ? map_get(&firsts, &data, sizeof data) : NULL;
        source->tie = first ? first->key : source->key;
        if (rc == CKPT_OK && data && !first)
            rc = map_put(&firsts, &data, sizeof data, source);
    }
    map_free(&firsts);
    return rc;
}

int plan_name_sources(struct plan *plan)
{
    struct buffer text = {0};
    VEC_EACH (source, &plan->sources) {
        text.size = 0;
        entry_encode(&text, &source->entry);
        region_encode(&text, &source->entry, &source->region);
        buffer_put_varint(&text, source->flags & CKPT_PIECE_LOWEST_RANK);
        struct checksum sum = checksum_of(text.data, text.size);
        memcpy(&source->key, &sum, sizeof source->key);
    }
    int rc = buffer_status(&text);
    buffer_free(&text);
    return rc == CKPT_OK ? find_ties(plan) : rc;
}

/* A range is cut on the whole tensor's grid, so that another world size changes only the chunks at
 * the edges of shards. A box has a grid of its own. */
static uint64_t grid_offset(const struct source *source)
{
    return source->region.extent ? 0 : source->region.start % CHUNK_BYTES;
}

/* Holders split a range between them, taking turns by key so that single chunks spread out too. One
 * holder writes a whole box. */
static void choose_own_chunks(struct source *source)
{
    uint64_t count = source->holders.count;
    bool lowest = source->flags & CKPT_PIECE_LOWEST_RANK;
    uint64_t turn = (source->holders.index + (lowest ? 0 : source->holders.tie % count)) % count;
    if (lowest || source->region.extent) {
        source->own_count = turn == 0 ? source->chunk_count : 0;
        source->chunk_count = lowest ? source->own_count : source->chunk_count;
        return;
    }
    source->own_first = source->chunk_count * turn / count;
    source->own_count = source->chunk_count * (turn + 1) / count - source->own_first;
}

static size_t staged_size(const struct planned_chunk *planned)
{
    bool hashed_in_place = !planned->own && view_direct(&planned->from->view, 0);
    return hashed_in_place ? 0 : round_up(planned->chunk->raw_size, 64);
}

static int add_chunk(struct plan *plan, struct planned_chunk added, size_t *batch_bytes)
{
    size_t size = round_up(added.chunk->raw_size, 64);
    if (*batch_bytes + size > BATCH_BYTES) {
        TRY(VEC_PUSH(&plan->batches, (struct batch){.first = plan->chunks.count}));
        *batch_bytes = 0;
    }
    struct batch *last = &plan->batches.items[plan->batches.count - 1];
    last->count++;
    added.staged_at = (uint32_t)last->staged_bytes;
    last->staged_bytes += staged_size(&added);
    *batch_bytes += size;
    plan->own_bytes += added.own ? added.chunk->raw_size : 0;
    return VEC_PUSH(&plan->chunks, added);
}

enum copy_priority {
    ON_HOST,
    ON_HOST_LAST,
    PROMPT,
    DEFERRED
};

static enum copy_priority priority_of(const struct plan *plan, const struct source *source)
{
    if (!source->view.on_device)
        return plan->keeps_bases && source->entry.kind != CKPT_TENSOR ? ON_HOST_LAST : ON_HOST;
    return source->flags & CKPT_PIECE_DEFERRED ? DEFERRED : PROMPT;
}

static int cut_sources(struct plan *plan, enum copy_priority wanted)
{
    size_t batch_bytes = BATCH_BYTES; /* so the first chunk starts a batch */
    VEC_EACH (source, &plan->sources) {
        if (priority_of(plan, source) != wanted)
            continue;
        uint64_t size = source->region.size, skew = grid_offset(source);
        source->chunk_count = size ? round_up(skew + size, CHUNK_BYTES) / CHUNK_BYTES : 0;
        choose_own_chunks(source);
        source->chunks = arena_alloc(&plan->arena, source->chunk_count, sizeof *source->chunks);
        if (!source->chunks)
            return CKPT_ENOMEM;
        uint64_t local = 0;
        for (size_t i = 0; i < source->chunk_count; local += source->chunks[i++].raw_size) {
            source->chunks[i].raw_size =
                (uint32_t)(min_u64((i + 1) * CHUNK_BYTES - skew, size) - local);
            bool own = i >= source->own_first && i < source->own_first + source->own_count;
            TRY(add_chunk(
                plan,
                (struct planned_chunk){
                    .from = source, .local = local, .chunk = &source->chunks[i], .own = own},
                &batch_bytes));
        }
    }
    return CKPT_OK;
}

int plan_cut(struct plan *plan)
{
    TRY(cut_sources(plan, ON_HOST));
    TRY(cut_sources(plan, ON_HOST_LAST));
    plan->host_batches = plan->batches.count;
    TRY(cut_sources(plan, PROMPT));
    plan->prompt_batches = plan->batches.count;
    return cut_sources(plan, DEFERRED);
}

uint64_t plan_compared_bytes(const struct plan *plan)
{
    uint64_t total = 0;
    VEC_EACH (planned, &plan->chunks)
        total += !planned->own && planned->from->view.on_device ? staged_size(planned) : 0;
    return total;
}

void plan_unstage_compared(struct plan *plan)
{
    for (size_t i = plan->host_batches; i < plan->batches.count; i++) {
        struct batch *batch = &plan->batches.items[i];
        batch->staged_bytes = 0;
        for (size_t j = batch->first; j < batch->first + batch->count; j++) {
            struct planned_chunk *planned = &plan->chunks.items[j];
            size_t *bytes = planned->own ? &batch->staged_bytes : &batch->compared_bytes;
            planned->staged_at = (uint32_t)*bytes;
            *bytes += staged_size(planned);
        }
    }
}

static struct stored_piece own_piece(const struct source *source)
{
    struct stored_piece piece = {source->entry, source->region, source->chunks + source->own_first,
                                 source->own_count, source->flags & CKPT_PIECE_FROZEN};
    if (source->region.extent)
        return piece;
    piece.region.size = 0;
    for (size_t i = 0; i < source->own_first + source->own_count; i++)
        *(i < source->own_first ? &piece.region.start : &piece.region.size) +=
            source->chunks[i].raw_size;
    return piece;
}

static struct replica checksum_replica(const struct source *source)
{
    struct checksum sum = {0};
    for (size_t i = 0; i < source->chunk_count; i++)
        sum = checksum_chain(sum, source->chunks[i].check);
    return (struct replica){source->key, sum, source->entry.name};
}

/* Every holder adds its checksum, and the first takes its own away once for each of them. */
static uint64_t balance_of(const struct source *source, const struct replica *replica)
{
    struct checksum keyed =
        checksum_chain(checksum_of(&replica->key, sizeof replica->key), replica->contents);
    uint64_t term;
    memcpy(&term, &keyed, sizeof term);
    return term - (source->holders.index == 0 ? term * source->holders.count : 0);
}

void planned_note_nan(struct planned_chunk *planned, const uint8_t *raw)
{
    const struct chunk *chunk = planned->chunk;
    if (planned->placed && chunk->nan != NAN_UNKNOWN)
        planned->nan = chunk->nan;
    else if (!planned->is_finite && nan_find(planned->from->entry.dtype, raw, chunk->raw_size))
        planned->nan = NAN_PRESENT;
    else
        planned->nan = NAN_ABSENT;
}

int plan_list(struct part *part, struct plan *plan)
{
    VEC_EACH (planned, &plan->chunks)
        if (planned->link_twin)
            chunk_point_to(chunk_link(planned->chunk, chunk_link_count(planned->chunk) - 1),
                           planned->link_twin);
    /* The first of some new twins may have left an old pack, and so have a twin of its own. */
    for (int pass = 0; pass < 2; pass++)
        VEC_EACH (planned, &plan->chunks)
            if (planned->twin)
                chunk_point_to(planned->chunk, planned->twin);
    VEC_EACH (planned, &plan->chunks)
        planned->chunk->nan = planned->nan;
    part->pieces = arena_alloc(&plan->arena, plan->sources.count, sizeof *part->pieces);
    part->replicas = arena_alloc(&plan->arena, plan->sources.count, sizeof *part->replicas);
    if (!part->pieces || !part->replicas)
        return CKPT_ENOMEM;
    VEC_EACH (source, &plan->sources) {
        /* An empty piece is listed, because it may be all that declares its entry. */
        if (source->own_count > 0 || source->region.size == 0)
            part->pieces[part->piece_count++] = own_piece(source);
        if (source->holders.count <= 1 || (source->flags & CKPT_PIECE_LOWEST_RANK))
            continue;
        part->replicas[part->replica_count] = checksum_replica(source);
        part->balance += balance_of(source, &part->replicas[part->replica_count++]);
    }
    return CKPT_OK;
}

void plan_free(struct plan *plan)
{
    VEC_FREE(&plan->sources);
    VEC_FREE(&plan->chunks);
    VEC_FREE(&plan->batches);
    arena_free(&plan->arena);
}
