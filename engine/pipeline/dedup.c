#include "engine/pipeline/dedup.h"

#include "engine/pipeline/reader.h"

#include <string.h>

int ticket_issue(ticket *pass, state *now, uint64_t began_at, memo *seen)
{
    pass->began_at = began_at;
    pass->may_reuse = now->broken_at == 0;
    pass->live_count = pass->damaged.count = 0;
    witness witnesses[MAX_WITNESSES];
    size_t count = seen ? memo_witnesses(seen, witnesses) : 0;
    for (size_t i = 0; i < count; i++) {
        run_state *run;
        TRY(state_find_run(&run, now, witnesses[i].run));
        const checkpoint_state *saved = run ? run_find(run, witnesses[i].id) : NULL;
        if (saved && saved->state == CKPT_STATE_LIVE &&
            uid_equal(saved->held.save, witnesses[i].save))
            pass->live[pass->live_count++] = witnesses[i].save;
    }
    VEC_EACH (place, &now->damaged)
        TRY(VEC_PUSH(&pass->damaged, *place));
    return CKPT_OK;
}

void dedup_init(dedup *finder, store_log *log, memo *seen, meter *progress)
{
    *finder = (dedup){.log = log, .seen = seen, .progress = progress};
    pthread_mutex_init(&finder->lock, NULL);
}

int dedup_admit(dedup *finder, const ticket *pass)
{
    finder->pass = pass;
    VEC_EACH (place, &pass->damaged)
        TRY(map_mark(&finder->barred, place, sizeof *place));
    atomic_store(&finder->ready, true);
    return CKPT_OK;
}

void dedup_free(dedup *finder)
{
    map_free(&finder->barred);
    map_free(&finder->first_rows);
    map_free(&finder->packs);
    VEC_FREE(&finder->found_damaged);
    pthread_mutex_destroy(&finder->lock);
}

bool dedup_is_barred(const dedup *finder, const chunk *row)
{
    location place = chunk_location(row), pack = {row->pack.id, WHOLE_PACK};
    return map_get(&finder->barred, &place, sizeof place) ||
           map_get(&finder->barred, &pack, sizeof pack);
}

bool dedup_can_recall(dedup *finder)
{
    return atomic_load(&finder->ready) && finder->seen && finder->pass->may_reuse &&
           finder->pass->live_count > 0;
}

bool dedup_recall(dedup *finder, chunk *row)
{
    chunk known;
    uid save;
    if (!dedup_can_recall(finder) || !memo_find(finder->seen, row, &known, &save) ||
        dedup_is_barred(finder, &known))
        return false;
    for (size_t i = 0; i < finder->pass->live_count; i++) {
        if (uid_equal(finder->pass->live[i], save)) {
            *row = known;
            return true;
        }
    }
    return false;
}

catalog_chunk chunk_for_catalog(const chunk *row)
{
    catalog_chunk place = {
        .offset = row->offset, .stored_size = row->stored_size, .codec = (uint8_t)row->codec};
    memcpy(place.address, &row->address, sizeof place.address);
    memcpy(place.pack, &row->pack.id, sizeof place.pack);
    return place;
}

bool chunk_place_at(chunk *row, const catalog_chunk *place)
{
    memcpy(&row->pack.id, place->pack, sizeof row->pack.id);
    row->offset = place->offset;
    row->stored_size = place->stored_size;
    row->codec = place->codec;
    return row->stored_size > 0 && row->stored_size <= row->raw_size;
}

typedef struct pack_question {
    const char *run;
    uint64_t began_at;
    pack_ref pack; /* its size stays 0 unless it was live */
} pack_question;

static int look_for_pack(void *arg, state *now)
{
    pack_question *asked = arg;
    run_state *run;
    TRY(state_find_run(&run, now, asked->run));
    const pack_ref *held = run ? run_pack_held_at(run, asked->pack.id, asked->began_at) : NULL;
    /* A listing that lags leaves the state short of the begin, and of any removal just before. */
    bool is_current = now->number >= asked->began_at && now->broken_at == 0;
    asked->pack.size = held && is_current ? held->size : 0;
    return CKPT_OK;
}

/* Sets the pack's size if it was live at the begin record, else to 0. */
static int size_if_live(dedup *finder, pack_ref *pack, const char *run)
{
    pthread_mutex_lock(&finder->lock);
    const uint32_t *known = map_get(&finder->packs, &pack->id, sizeof pack->id);
    pthread_mutex_unlock(&finder->lock);
    if (known) {
        pack->size = *known;
        return CKPT_OK;
    }
    pack_question asked = {run, finder->pass->began_at, *pack};
    TRY(log_look_from(finder->log, asked.began_at, look_for_pack, &asked,
                      &finder->progress->cancel));
    *pack = asked.pack;
    pthread_mutex_lock(&finder->lock);
    known = arena_copy(&finder->packs.memory, &pack->size, sizeof pack->size);
    int rc = known ? map_put(&finder->packs, &pack->id, sizeof pack->id, known) : CKPT_ENOMEM;
    pthread_mutex_unlock(&finder->lock);
    return rc;
}

/* One rotten chunk would otherwise spread to every checkpoint that shares it. */
static int check_candidate(bool *good, dedup *finder, const chunk *candidate, const void *raw,
                           scratch *own)
{
    int rc = reader_fetch_one(finder->log->io, candidate, !raw, own, finder->progress);
    *good = rc == CKPT_OK && (!raw || memcmp(raw, own->decoded.data, candidate->raw_size) == 0);
    if (rc == CKPT_ENOMEM || rc == CKPT_ECANCELED)
        return rc;
    if (rc != CKPT_ECORRUPT)
        return CKPT_OK; /* whatever else went wrong, writing the chunk again is safe */
    pthread_mutex_lock(&finder->lock);
    rc = VEC_PUSH(&finder->found_damaged, chunk_location(candidate));
    pthread_mutex_unlock(&finder->lock);
    return rc;
}

static int find_in_store(bool *found, dedup *finder, chunk *row, const void *raw, scratch *own)
{
    catalog_hit hits[4];
    size_t count; /* a lookup that fails costs only space */
    catalog_find_chunk(&count, finder->index, row->address.bytes, hits, COUNT_OF(hits));
    for (size_t i = 0; i < count && !*found; i++) {
        chunk candidate = *row;
        if (!chunk_place_at(&candidate, &hits[i].chunk) || dedup_is_barred(finder, &candidate))
            continue;
        TRY(size_if_live(finder, &candidate.pack, hits[i].run));
        if ((uint64_t)candidate.offset + candidate.stored_size > candidate.pack.size)
            continue;
        TRY(check_candidate(found, finder, &candidate, raw, own));
        if (*found)
            *row = candidate;
    }
    return CKPT_OK;
}

int dedup_find(const chunk **twin, dedup *finder, chunk *row, const void *raw, scratch *own)
{
    pthread_mutex_lock(&finder->lock);
    *twin = map_get(&finder->first_rows, &row->address, sizeof row->address);
    int rc =
        *twin ? CKPT_OK : map_put(&finder->first_rows, &row->address, sizeof row->address, row);
    pthread_mutex_unlock(&finder->lock);
    if (rc != CKPT_OK || *twin || !finder->index || !finder->pass->may_reuse)
        return rc;
    bool found = false;
    TRY(find_in_store(&found, finder, row, raw, own));
    *twin = found ? row : NULL;
    return CKPT_OK;
}
