/* Looking for a chunk in the chunk cache and in the catalog. One that the catalog
 * suggests is read and checked before it is reused. */
#include "engine/pipeline/dedup.h"

#include "engine/pipeline/reader.h"

#include <string.h>

void dedup_init(struct dedup *dedup, struct store_log *log, struct chunk_cache *cache,
                struct meter *meter)
{
    *dedup = (struct dedup){.cache = cache};
    reuse_init(&dedup->reuse, log, meter);
    pthread_mutex_init(&dedup->lock, NULL);
}

static int check_cached_packs(struct dedup *dedup, struct cached_chunk_list *chunks,
                              struct chunk_list *rows)
{
    TRY(chain_limits_read(&dedup->chain_limits, dedup->cache));
    TRY(chunk_cache_copy_chunks(dedup->cache, chunks));
    VEC_EACH (cached, chunks)
        if (reuse_set_shows_live(dedup->reuse.reuse_set, cached->save))
            TRY(VEC_PUSH(rows, &cached->chunk));
    return reuse_check_packs(&dedup->reuse, rows);
}

int dedup_admit(struct dedup *dedup, const struct reuse_set *reuse_set)
{
    TRY(reuse_admit(&dedup->reuse, reuse_set));
    struct cached_chunk_list chunks = {0};
    struct chunk_list rows = {0};
    int rc = dedup->cache ? check_cached_packs(dedup, &chunks, &rows) : CKPT_OK;
    VEC_FREE(&rows);
    VEC_FREE(&chunks);
    atomic_store(&dedup->ready, rc == CKPT_OK);
    return rc;
}

void dedup_free(struct dedup *dedup)
{
    reuse_free(&dedup->reuse);
    chain_limits_free(&dedup->chain_limits);
    arena_free(&dedup->chains);
    map_free(&dedup->first_rows);
    map_free(&dedup->packs);
    pthread_mutex_destroy(&dedup->lock);
}

bool dedup_can_recall(struct dedup *dedup)
{
    return atomic_load(&dedup->ready) && dedup->cache && dedup->reuse.reuse_set->may_reuse &&
           dedup->reuse.reuse_set->live_count > 0;
}

static bool may_reuse_cached(struct dedup *dedup, const struct cached_chunk *cached)
{
    const struct chunk *chunk = &cached->chunk;
    if (!dedup_can_recall(dedup) || !reuse_set_shows_live(dedup->reuse.reuse_set, cached->save) ||
        (chunk->chain && !chain_limits_allow(&dedup->chain_limits, chunk)))
        return false;
    for (size_t link = 0; link < chunk_link_count(chunk); link++)
        if (!reuse_allows(&dedup->reuse, chunk_link(chunk, link)))
            return false;
    return true;
}

bool dedup_recall(struct dedup *dedup, struct chunk *chunk, struct checksum key)
{
    struct cached_chunk cached;
    if (!dedup->cache || !chunk_cache_find(dedup->cache, chunk, &key, &cached, &dedup->chains))
        return false;
    chunk->id = cached.chunk.id;
    if (!may_reuse_cached(dedup, &cached))
        return false;
    chunk_point_to(chunk, &cached.chunk);
    if (chunk->chain)
        chunk->chain->age++;
    return true;
}

struct chain *dedup_find_base(struct dedup *dedup, const struct chunk *chunk,
                              struct checksum position)
{
    struct cached_chunk cached;
    if (!dedup->cache || !chunk_cache_find_base(dedup->cache, position, &cached, &dedup->chains) ||
        cached.chunk.raw_size != chunk->raw_size || !may_reuse_cached(dedup, &cached))
        return NULL;
    struct chain *chain = cached.chunk.chain;
    chain->since_step = chain->count == 1 ? cached.step : chain->since_step;
    chain->age++;
    return chain;
}

struct catalog_chunk chunk_for_catalog(const struct chunk *chunk)
{
    struct catalog_chunk place = {
        .offset = chunk->offset, .stored_size = chunk->stored_size, .codec = (uint8_t)chunk->codec};
    memcpy(place.checksum, &chunk->check, sizeof place.checksum);
    memcpy(place.id, &chunk->id, sizeof place.id);
    memcpy(place.pack, &chunk->pack.id, sizeof place.pack);
    return place;
}

bool chunk_place_at(struct chunk *chunk, const struct catalog_chunk *place)
{
    memcpy(&chunk->id, place->id, sizeof chunk->id);
    memcpy(&chunk->pack.id, place->pack, sizeof chunk->pack.id);
    chunk->offset = place->offset;
    chunk->stored_size = place->stored_size;
    chunk->codec = place->codec;
    return chunk->stored_size > 0 && chunk->stored_size <= chunk->raw_size;
}

struct pack_query {
    const char *run;
    uint64_t began_at;
    struct pack_ref pack; /* its size stays 0 unless it was live */
};

static int look_for_pack(void *arg, struct state *state)
{
    struct pack_query *query = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, query->run));
    const struct pack_ref *held =
        run ? run_pack_held_at(run, query->pack.id, query->began_at) : NULL;
    /* A listing that lags leaves the state short of the begin, and of any removal just before. */
    bool is_current = state->number >= query->began_at && state->broken_at == 0;
    query->pack = held && is_current ? *held : (struct pack_ref){.id = query->pack.id};
    return CKPT_OK;
}

/* Completes the pack if it was live at the begin record, and else sets its size to 0. */
static int complete_if_live(struct dedup *dedup, struct pack_ref *pack, const char *run)
{
    pthread_mutex_lock(&dedup->lock);
    const struct pack_ref *known = map_get(&dedup->packs, &pack->id, sizeof pack->id);
    pthread_mutex_unlock(&dedup->lock);
    if (known) {
        *pack = *known;
        return CKPT_OK;
    }
    struct reuse *reuse = &dedup->reuse;
    struct pack_query query = {run, reuse->reuse_set->began_at, *pack};
    TRY(log_look_from(reuse->log, query.began_at, look_for_pack, &query, &reuse->meter->cancel));
    *pack = query.pack;
    pthread_mutex_lock(&dedup->lock);
    known = arena_copy(&dedup->packs.arena, pack, sizeof *pack);
    int rc = known ? map_put(&dedup->packs, &pack->id, sizeof pack->id, known) : CKPT_ENOMEM;
    pthread_mutex_unlock(&dedup->lock);
    return rc;
}

struct search {
    struct dedup *dedup;
    struct chunk *chunk;
    const void *raw;
    struct scratch *scratch;
    enum chunk_likeness found;
};

/* It is read, since one damaged chunk would otherwise spread to every checkpoint that shares it. */
static int try_candidate(struct search *search, struct chunk candidate)
{
    struct reuse *reuse = &search->dedup->reuse;
    struct chunk *chunk = search->chunk;
    TRY(reuse_check_pack(reuse, candidate.pack));
    if (!reuse_allows(reuse, &candidate))
        return CKPT_OK;
    if (!search->raw && !chunk_has_sha256(chunk) && !uid_equal(candidate.id, chunk->id)) {
        search->found = CHUNKS_MAY_BE_SAME;
        return CKPT_OK;
    }
    int rc =
        reader_fetch_one(reuse->log->storage, &candidate, false, search->scratch, reuse->meter);
    if (rc == CKPT_ECORRUPT)
        return reuse_note_damage(reuse, chunk_location(&candidate));
    if (rc != CKPT_OK) /* whatever else went wrong, writing the chunk again is safe */
        return rc == CKPT_ENOMEM || rc == CKPT_ECANCELED ? rc : CKPT_OK;
    const uint8_t *bytes = search->scratch->decoded.data;
    TRY(search->raw ? CKPT_OK : sha256_of(&candidate.sha256, bytes, candidate.raw_size));
    if (search->raw ? memcmp(search->raw, bytes, candidate.raw_size) != 0
                    : chunk_compare(&candidate, chunk) != CHUNKS_ARE_SAME)
        return CKPT_OK;
    chunk_point_to(chunk, &candidate);
    search->found = CHUNKS_ARE_SAME;
    return CKPT_OK;
}

static int search_cache(struct search *search)
{
    struct dedup *dedup = search->dedup;
    struct cached_chunk cached;
    if (!dedup->cache ||
        !chunk_cache_find(dedup->cache, search->chunk, NULL, &cached, &dedup->chains) ||
        !may_reuse_cached(dedup, &cached))
        return CKPT_OK;
    if (dedup->cache_is_unread || chunk_compare(&cached.chunk, search->chunk) != CHUNKS_ARE_SAME)
        return try_candidate(search, cached.chunk);
    chunk_point_to(search->chunk, &cached.chunk);
    search->found = CHUNKS_ARE_SAME;
    return CKPT_OK;
}

static int search_catalog(struct search *search)
{
    struct catalog_hit hits[4];
    struct catalog_chunk wanted = chunk_for_catalog(search->chunk);
    size_t count; /* a lookup that fails costs only space */
    catalog_find_chunk(&count, search->dedup->catalog, &wanted, hits, COUNT_OF(hits));
    for (size_t i = 0; i < count && search->found != CHUNKS_ARE_SAME; i++) {
        struct chunk candidate = *search->chunk;
        if (!chunk_place_at(&candidate, &hits[i].chunk))
            continue;
        TRY(complete_if_live(search->dedup, &candidate.pack, hits[i].run));
        if ((uint64_t)candidate.offset + candidate.stored_size <= candidate.pack.size)
            TRY(try_candidate(search, candidate));
    }
    return CKPT_OK;
}

int dedup_find(enum chunk_likeness *found, struct dedup *dedup, const ckpt_entry *entry,
               struct chunk *chunk, const void *raw, struct scratch *scratch)
{
    struct search search = {dedup, chunk, raw, scratch, CHUNKS_DIFFER};
    *found = CHUNKS_DIFFER;
    if (!dedup->reuse.reuse_set->may_reuse || !reuse_suits(entry, chunk))
        return CKPT_OK;
    TRY(search_cache(&search));
    TRY(dedup->catalog && search.found != CHUNKS_ARE_SAME ? search_catalog(&search) : CKPT_OK);
    *found = search.found;
    return CKPT_OK;
}

int dedup_find_twin(const struct chunk **twin, struct dedup *dedup, const struct chunk *chunk)
{
    struct {
        struct checksum check;
        struct uid id;
    } key = {chunk->check, chunk_has_sha256(chunk) ? chunk_id_by_content(chunk) : chunk->id};
    pthread_mutex_lock(&dedup->lock);
    const struct chunk *first = map_get(&dedup->first_rows, &key, sizeof key);
    int rc = first ? CKPT_OK : map_put(&dedup->first_rows, &key, sizeof key, chunk);
    pthread_mutex_unlock(&dedup->lock);
    *twin = first == chunk ? NULL : first;
    return rc;
}
