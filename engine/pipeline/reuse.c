/* The checks on a pack before its chunks are reused: that it is there, undamaged, not too old and
 * mostly in use. */
#include "engine/pipeline/reuse.h"

#include "base/pool.h"
#include "base/text.h"
#include "engine/pipeline/reader.h"
#include "engine/state/retention.h"

#include <inttypes.h>
#include <string.h>

enum {
    READ_BACK_RUN_BYTES = 2 << 20
};

/* The values of `pack_statuses`. */
static const char allowed, refused;

int reuse_set_build(struct reuse_set *reuse_set, struct state *state, uint64_t began_at,
                    struct chunk_cache *cache)
{
    reuse_set->began_at = began_at;
    reuse_set->may_reuse = state->broken_at == 0;
    reuse_set->live_count = reuse_set->damaged.count = 0;
    struct cache_source cache_sources[MAX_CACHE_SOURCES];
    size_t count = cache ? chunk_cache_sources(cache, cache_sources) : 0;
    for (size_t i = 0; i < count; i++) {
        struct run_state *run;
        TRY(state_find_run(&run, state, cache_sources[i].run));
        const struct checkpoint_state *checkpoint = run ? run_find(run, cache_sources[i].id) : NULL;
        if (checkpoint && checkpoint->state == CKPT_STATE_LIVE &&
            checkpoint->references.since < began_at &&
            uid_equal(checkpoint->references.save, cache_sources[i].save))
            reuse_set->live[reuse_set->live_count++] = cache_sources[i].save;
    }
    VEC_EACH (location, &state->damaged)
        TRY(VEC_PUSH(&reuse_set->damaged, *location));
    return CKPT_OK;
}

bool reuse_set_shows_live(const struct reuse_set *reuse_set, struct uid save)
{
    for (size_t i = 0; reuse_set->may_reuse && i < reuse_set->live_count; i++)
        if (uid_equal(reuse_set->live[i], save))
            return true;
    return false;
}

void reuse_init(struct reuse *reuse, struct store_log *log, struct meter *meter)
{
    *reuse = (struct reuse){.log = log, .meter = meter};
    pthread_mutex_init(&reuse->lock, NULL);
}

int reuse_admit(struct reuse *reuse, const struct reuse_set *reuse_set)
{
    reuse->reuse_set = reuse_set;
    VEC_EACH (location, &reuse_set->damaged)
        TRY(map_mark(&reuse->barred, location, sizeof *location));
    return CKPT_OK;
}

void reuse_free(struct reuse *reuse)
{
    map_free(&reuse->barred);
    map_free(&reuse->pack_statuses);
    VEC_FREE(&reuse->found_damaged);
    pthread_mutex_destroy(&reuse->lock);
}

bool reuse_suits(const ckpt_entry *entry, const struct chunk *chunk)
{
    return chunk->is_delta ||
           (chunk->raw_size >= SMALLEST_REUSED_BYTES && !entry_is_description(entry));
}

static bool bars(const struct reuse *reuse, struct pack_id pack, uint32_t offset)
{
    return map_get(&reuse->barred, &(struct location){pack, offset}, sizeof(struct location)) !=
           NULL;
}

bool reuse_is_forbidden(const struct reuse *reuse, const struct chunk *chunk)
{
    return bars(reuse, chunk->pack.id, chunk->offset) || bars(reuse, chunk->pack.id, WHOLE_PACK);
}

static const char *pack_status(struct reuse *reuse, struct pack_id pack)
{
    pthread_mutex_lock(&reuse->lock);
    const char *found = map_get(&reuse->pack_statuses, &pack, sizeof pack);
    pthread_mutex_unlock(&reuse->lock);
    return found;
}

/* A refusal is final. */
static int set_pack_status(struct reuse *reuse, struct pack_id pack, bool allows)
{
    pthread_mutex_lock(&reuse->lock);
    allows &= map_get(&reuse->pack_statuses, &pack, sizeof pack) != &refused;
    int rc = map_put(&reuse->pack_statuses, &pack, sizeof pack, allows ? &allowed : &refused);
    pthread_mutex_unlock(&reuse->lock);
    return rc;
}

bool reuse_allows(struct reuse *reuse, const struct chunk *chunk)
{
    return !reuse_is_forbidden(reuse, chunk) && pack_status(reuse, chunk->pack.id) == &allowed;
}

int reuse_note_damage(struct reuse *reuse, struct location location)
{
    pthread_mutex_lock(&reuse->lock);
    int rc = VEC_PUSH(&reuse->found_damaged, location);
    pthread_mutex_unlock(&reuse->lock);
    return rc;
}

/* ---- Packs that are gone ---- */

static int look_for_pack(struct reuse *reuse, struct pack_ref pack)
{
    struct object_key key = key_of_pack(pack.id);
    uint64_t size = 0;
    int rc = storage_stat(reuse->log->storage, key.text, &size, &reuse->meter->cancel);
    if (rc != CKPT_ENOTFOUND && (rc != CKPT_OK || size == pack.size))
        return rc;
    TRY(reuse_note_damage(reuse, (struct location){pack.id, WHOLE_PACK}));
    return fail(CKPT_ECORRUPT, "%s %s", key.text,
                rc == CKPT_OK ? "has the wrong size" : "is missing");
}

static bool is_too_old(const struct reuse *reuse, struct pack_ref pack)
{
    int64_t limit_ms = storage_traits(reuse->log->storage)->reuse_ms;
    return limit_ms > 0 && clock_wall_ms() - (int64_t)pack.written_s * 1000 > limit_ms;
}

int reuse_check_pack(struct reuse *reuse, struct pack_ref pack)
{
    if (pack_status(reuse, pack.id))
        return CKPT_OK;
    if (bars(reuse, pack.id, WHOLE_PACK) || is_too_old(reuse, pack))
        return set_pack_status(reuse, pack.id, false);
    int rc = look_for_pack(reuse, pack);
    /* Whatever else went wrong, writing its chunks again is safe. */
    return rc == CKPT_ENOMEM || rc == CKPT_ECANCELED
               ? rc
               : set_pack_status(reuse, pack.id, rc == CKPT_OK);
}

struct pack_visitor {
    struct reuse *reuse;
    int (*visit)(struct reuse *reuse, struct pack_ref pack);
    struct pack_list packs;
};

static int visit_pack(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct pack_visitor *visitor = arg;
    return visitor->visit(visitor->reuse, visitor->packs.items[index]);
}

/* Threads pay only where each call waits for a network. */
static int each_pack(struct reuse *reuse, struct chunk_list *chunks,
                     int (*visit)(struct reuse *reuse, struct pack_ref pack))
{
    const ckpt_backend_traits *traits = storage_traits(reuse->log->storage);
    struct pack_visitor visitor = {.reuse = reuse, .visit = visit};
    int rc = chunks_list_packs(&visitor.packs, chunks);
    if (rc == CKPT_OK)
        rc = parallel_for(visitor.packs.count, traits->local_folder ? 1 : traits->concurrency,
                          visit_pack, &visitor);
    VEC_FREE(&visitor.packs);
    return rc;
}

int reuse_check_packs(struct reuse *reuse, struct chunk_list *chunks)
{
    return each_pack(reuse, chunks, reuse_check_pack);
}

int reuse_confirm(struct reuse *reuse, struct chunk_list *chunks)
{
    return each_pack(reuse, chunks, look_for_pack);
}

/* ---- Reading chunks back ---- */

static bool is_due(const struct chunk *chunk, uint64_t turn)
{
    uint32_t first;
    memcpy(&first, chunk->pack.id.save.bytes + 4, sizeof first);
    /* A pack has about 16 runs of READ_BACK_RUN_BYTES, so one save's packs take the turns
     * evenly. */
    uint64_t place = (uint64_t)first + (uint64_t)chunk->pack.id.number * 16 +
                     chunk->offset / READ_BACK_RUN_BYTES;
    return (place + turn) % READ_BACK_TURNS == 0;
}

int reuse_list_due(struct cached_chunk_list *due, struct chunk_cache *cache)
{
    TRY(chunk_cache_copy_chunks(cache, due));
    size_t kept = 0;
    VEC_EACH (cached, due)
        if (!uid_equal(cached->chunk.pack.id.save, cached->save) &&
            is_due(&cached->chunk, cache->turn))
            due->items[kept++] = *cached;
    due->count = kept;
    return CKPT_OK;
}

struct damaged_chunks {
    pthread_mutex_t lock;
    struct location_list *damaged;
};

static int note_bad_chunk(void *arg, const struct fetch *fetch, struct location location)
{
    (void)fetch;
    struct damaged_chunks *damage = arg;
    pthread_mutex_lock(&damage->lock);
    int rc = VEC_PUSH(damage->damaged, location);
    pthread_mutex_unlock(&damage->lock);
    return rc;
}

int reuse_read_back(struct location_list *damaged, struct storage *storage,
                    const struct cached_chunk_list *due, struct meter *meter)
{
    struct fetch_list wanted = {0};
    TRY(VEC_RESERVE(&wanted, due->count));
    VEC_EACH (cached, due)
        wanted.items[wanted.count++] = (struct fetch){.chunk = &cached->chunk};
    struct damaged_chunks damage = {.lock = PTHREAD_MUTEX_INITIALIZER, .damaged = damaged};
    struct read_request request = {
        .storage = storage, .meter = meter, .damaged = note_bad_chunk, .arg = &damage};
    int rc = wanted.count > 0 ? reader_run(&request, &wanted) : CKPT_OK;
    VEC_FREE(&wanted);
    return rc;
}

int reuse_distrust(struct reuse *reuse, const struct location_list *damaged)
{
    VEC_EACH (location, damaged) {
        TRY(reuse_note_damage(reuse, *location));
        TRY(set_pack_status(reuse, location->pack, false));
    }
    return CKPT_OK;
}

/* ---- Packs that are mostly dead ---- */

struct sparse_packs {
    const char *run;
    struct pack_list packs; /* one that turns out to be needed counts as wholly used */
    size_t left;
};

static void mark_needed_packs(struct sparse_packs *packs, const struct pack_references *references)
{
    for (const struct pack_ref *pack = references->packs;
         pack && pack < references->packs + references->pack_count; pack++) {
        struct pack_ref *sparse =
            (struct pack_ref *)packs_find(packs->packs.items, packs->packs.count, pack->id);
        if (sparse && !pack_is_well_used(sparse) &&
            (pack_is_well_used(pack) || uid_equal(pack->id.save, references->save))) {
            sparse->used = sparse->size;
            packs->left--;
        }
    }
}

static void mark_needed_by_run(struct sparse_packs *packs, const struct state *state,
                               const struct run_state *run)
{
    bool rotates = strcmp(run->name, packs->run) == 0;
    for (size_t i = run->checkpoints.count; packs->left > 0 && i-- > 0;) {
        const struct checkpoint_state *checkpoint = &run->checkpoints.items[i];
        if (checkpoint_exists(checkpoint) &&
            (!rotates || retention_is_lasting(state, run, &checkpoint->summary)))
            mark_needed_packs(packs, &checkpoint->references);
    }
    VEC_EACH (attached, &run->attachments)
        mark_needed_packs(packs, &attached->references);
}

static int look_for_users(void *arg, struct state *state)
{
    struct sparse_packs *packs = arg;
    struct run_state *run;
    TRY(state_find_run(&run, state, packs->run));
    if (run)
        mark_needed_by_run(packs, state, run);
    for (size_t i = 0; packs->left > 0 && i < state->runs.count; i++) {
        TRY(state_open_run(&run, state, state->runs.items[i]));
        mark_needed_by_run(packs, state, run);
    }
    return CKPT_OK;
}

int reuse_drop_sparse_packs(struct reuse *reuse, struct chunk_list *chunks, const char *run)
{
    struct sparse_packs packs = {.run = run};
    struct chunk_list wholes = {0};
    int rc = VEC_RESERVE(&wholes, chunks->count);
    VEC_EACH (chunk, chunks)
        if (rc == CKPT_OK && !(*chunk)->is_delta)
            wholes.items[wholes.count++] = *chunk;
    if (rc == CKPT_OK)
        rc = chunks_list_packs(&packs.packs, &wholes);
    VEC_FREE(&wholes);
    VEC_EACH (pack, &packs.packs)
        packs.left += !pack_is_well_used(pack);
    if (rc == CKPT_OK && packs.left > 0)
        rc = log_look_from(reuse->log, reuse->reuse_set->began_at, look_for_users, &packs,
                           &reuse->meter->cancel);
    VEC_EACH (pack, &packs.packs)
        if (rc == CKPT_OK && !pack_is_well_used(pack))
            rc = set_pack_status(reuse, pack->id, false);
    VEC_FREE(&packs.packs);
    return rc;
}
