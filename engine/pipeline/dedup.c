#include "engine/pipeline/dedup.h"

#include "engine/pipeline/reader.h"

#include <string.h>

void dedup_init(struct dedup *finder, struct store_log *log, struct chunk_cache *seen,
                struct meter *progress)
{
    *finder = (struct dedup){.seen = seen};
    reuse_init(&finder->rule, log, progress);
    pthread_mutex_init(&finder->lock, NULL);
}

static int check_known(struct dedup *finder, struct cached_chunk_list *known,
                       struct chunk_list *rows)
{
    TRY(chunk_cache_copy_chunks(finder->seen, known));
    VEC_EACH (each, known)
        if (each->row.raw_size >= SMALLEST_REUSED_BYTES &&
            reuse_set_shows_live(finder->rule.pass, each->save))
            TRY(VEC_PUSH(rows, &each->row));
    return reuse_check_packs(&finder->rule, rows);
}

int dedup_admit(struct dedup *finder, const struct reuse_set *pass)
{
    TRY(reuse_admit(&finder->rule, pass));
    struct cached_chunk_list known = {0};
    struct chunk_list rows = {0};
    int rc = finder->seen ? check_known(finder, &known, &rows) : CKPT_OK;
    VEC_FREE(&rows);
    VEC_FREE(&known);
    atomic_store(&finder->ready, rc == CKPT_OK);
    return rc;
}

void dedup_free(struct dedup *finder)
{
    reuse_free(&finder->rule);
    map_free(&finder->first_rows);
    map_free(&finder->packs);
    pthread_mutex_destroy(&finder->lock);
}

bool dedup_can_recall(struct dedup *finder)
{
    return atomic_load(&finder->ready) && finder->seen && finder->rule.pass->may_reuse &&
           finder->rule.pass->live_count > 0;
}

bool dedup_recall(struct dedup *finder, struct chunk *row)
{
    struct cached_chunk found;
    if (!dedup_can_recall(finder) || !chunk_cache_find(finder->seen, row, &found) ||
        !reuse_set_shows_live(finder->rule.pass, found.save) ||
        !reuse_allows(&finder->rule, &found.row))
        return false;
    *row = found.row;
    return true;
}

struct catalog_chunk chunk_for_catalog(const struct chunk *row)
{
    struct catalog_chunk place = {
        .offset = row->offset, .stored_size = row->stored_size, .codec = (uint8_t)row->codec};
    memcpy(place.address, &row->address, sizeof place.address);
    memcpy(place.pack, &row->pack.id, sizeof place.pack);
    return place;
}

bool chunk_place_at(struct chunk *row, const struct catalog_chunk *place)
{
    memcpy(&row->pack.id, place->pack, sizeof row->pack.id);
    row->offset = place->offset;
    row->stored_size = place->stored_size;
    row->codec = place->codec;
    return row->stored_size > 0 && row->stored_size <= row->raw_size;
}

struct pack_query {
    const char *run;
    uint64_t began_at;
    struct pack_ref pack; /* its size stays 0 unless it was live */
};

static int look_for_pack(void *arg, struct state *now)
{
    struct pack_query *asked = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, asked->run));
    const struct pack_ref *held =
        run ? run_pack_held_at(run, asked->pack.id, asked->began_at) : NULL;
    /* A listing that lags leaves the state short of the begin, and of any removal just before. */
    bool is_current = now->number >= asked->began_at && now->broken_at == 0;
    asked->pack = held && is_current ? *held : (struct pack_ref){.id = asked->pack.id};
    return CKPT_OK;
}

/* Completes the pack if it was live at the begin record, and else sets its size to 0. */
static int complete_if_live(struct dedup *finder, struct pack_ref *pack, const char *run)
{
    pthread_mutex_lock(&finder->lock);
    const struct pack_ref *known = map_get(&finder->packs, &pack->id, sizeof pack->id);
    pthread_mutex_unlock(&finder->lock);
    if (known) {
        *pack = *known;
        return CKPT_OK;
    }
    struct reuse *rule = &finder->rule;
    struct pack_query asked = {run, rule->pass->began_at, *pack};
    TRY(log_look_from(rule->log, asked.began_at, look_for_pack, &asked, &rule->progress->cancel));
    *pack = asked.pack;
    pthread_mutex_lock(&finder->lock);
    known = arena_copy(&finder->packs.memory, pack, sizeof *pack);
    int rc = known ? map_put(&finder->packs, &pack->id, sizeof pack->id, known) : CKPT_ENOMEM;
    pthread_mutex_unlock(&finder->lock);
    return rc;
}

/* One rotten chunk would otherwise spread to every checkpoint that shares it. */
static int check_candidate(bool *good, struct dedup *finder, const struct chunk *candidate,
                           const void *raw, struct scratch *own)
{
    struct reuse *rule = &finder->rule;
    TRY(reuse_check_pack(rule, candidate->pack));
    if (!reuse_allows(rule, candidate))
        return CKPT_OK;
    int rc = reader_fetch_one(rule->log->io, candidate, !raw, own, rule->progress);
    *good = rc == CKPT_OK && (!raw || memcmp(raw, own->decoded.data, candidate->raw_size) == 0);
    if (rc == CKPT_ENOMEM || rc == CKPT_ECANCELED)
        return rc;
    if (rc != CKPT_ECORRUPT)
        return CKPT_OK; /* whatever else went wrong, writing the chunk again is safe */
    return reuse_note_damage(rule, chunk_location(candidate));
}

static int find_in_store(bool *found, struct dedup *finder, struct chunk *row, const void *raw,
                         struct scratch *own)
{
    struct catalog_hit hits[4];
    size_t count; /* a lookup that fails costs only space */
    catalog_find_chunk(&count, finder->index, row->address.bytes, hits, COUNT_OF(hits));
    for (size_t i = 0; i < count && !*found; i++) {
        struct chunk candidate = *row;
        if (!chunk_place_at(&candidate, &hits[i].chunk))
            continue;
        TRY(complete_if_live(finder, &candidate.pack, hits[i].run));
        if ((uint64_t)candidate.offset + candidate.stored_size > candidate.pack.size)
            continue;
        TRY(check_candidate(found, finder, &candidate, raw, own));
        if (*found)
            *row = candidate;
    }
    return CKPT_OK;
}

int dedup_find_twin(const struct chunk **twin, struct dedup *finder, const struct chunk *row)
{
    pthread_mutex_lock(&finder->lock);
    const struct chunk *first = map_get(&finder->first_rows, &row->address, sizeof row->address);
    int rc =
        first ? CKPT_OK : map_put(&finder->first_rows, &row->address, sizeof row->address, row);
    pthread_mutex_unlock(&finder->lock);
    *twin = first == row ? NULL : first;
    return rc;
}

int dedup_find(const struct chunk **twin, struct dedup *finder, const ckpt_entry *entry,
               struct chunk *row, const void *raw, struct scratch *own)
{
    TRY(dedup_find_twin(twin, finder, row));
    if (*twin || !finder->index || !finder->rule.pass->may_reuse || !reuse_suits(entry, row))
        return CKPT_OK;
    bool found = false;
    TRY(find_in_store(&found, finder, row, raw, own));
    *twin = found ? row : NULL;
    return CKPT_OK;
}
