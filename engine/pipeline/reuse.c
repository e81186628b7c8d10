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

/* The values of `verdicts`. */
static const char allowed, refused;

int reuse_set_build(struct reuse_set *pass, struct state *now, uint64_t began_at,
                    struct chunk_cache *seen)
{
    pass->began_at = began_at;
    pass->may_reuse = now->broken_at == 0;
    pass->live_count = pass->damaged.count = 0;
    struct cache_source witnesses[MAX_CACHE_SOURCES];
    size_t count = seen ? chunk_cache_sources(seen, witnesses) : 0;
    for (size_t i = 0; i < count; i++) {
        struct run_state *run;
        TRY(state_find_run(&run, now, witnesses[i].run));
        const struct checkpoint_state *saved = run ? run_find(run, witnesses[i].id) : NULL;
        if (saved && saved->state == CKPT_STATE_LIVE &&
            uid_equal(saved->held.save, witnesses[i].save))
            pass->live[pass->live_count++] = witnesses[i].save;
    }
    VEC_EACH (place, &now->damaged)
        TRY(VEC_PUSH(&pass->damaged, *place));
    return CKPT_OK;
}

bool reuse_set_shows_live(const struct reuse_set *pass, struct uid save)
{
    for (size_t i = 0; pass->may_reuse && i < pass->live_count; i++)
        if (uid_equal(pass->live[i], save))
            return true;
    return false;
}

void reuse_init(struct reuse *rule, struct store_log *log, struct meter *progress)
{
    *rule = (struct reuse){.log = log, .progress = progress};
    pthread_mutex_init(&rule->lock, NULL);
}

int reuse_admit(struct reuse *rule, const struct reuse_set *pass)
{
    rule->pass = pass;
    VEC_EACH (place, &pass->damaged)
        TRY(map_mark(&rule->barred, place, sizeof *place));
    return CKPT_OK;
}

void reuse_free(struct reuse *rule)
{
    map_free(&rule->barred);
    map_free(&rule->verdicts);
    VEC_FREE(&rule->found_damaged);
    pthread_mutex_destroy(&rule->lock);
}

bool reuse_suits(const ckpt_entry *entry, const struct chunk *row)
{
    return row->raw_size >= SMALLEST_REUSED_BYTES && !entry_is_description(entry);
}

static bool bars(const struct reuse *rule, struct pack_id pack, uint32_t offset)
{
    return map_get(&rule->barred, &(struct location){pack, offset}, sizeof(struct location)) !=
           NULL;
}

bool reuse_is_barred(const struct reuse *rule, const struct chunk *row)
{
    return bars(rule, row->pack.id, row->offset) || bars(rule, row->pack.id, WHOLE_PACK);
}

static const char *pack_status(struct reuse *rule, struct pack_id pack)
{
    pthread_mutex_lock(&rule->lock);
    const char *found = map_get(&rule->verdicts, &pack, sizeof pack);
    pthread_mutex_unlock(&rule->lock);
    return found;
}

/* A refusal is final. */
static int set_pack_status(struct reuse *rule, struct pack_id pack, bool allows)
{
    pthread_mutex_lock(&rule->lock);
    allows &= map_get(&rule->verdicts, &pack, sizeof pack) != &refused;
    int rc = map_put(&rule->verdicts, &pack, sizeof pack, allows ? &allowed : &refused);
    pthread_mutex_unlock(&rule->lock);
    return rc;
}

bool reuse_allows(struct reuse *rule, const struct chunk *row)
{
    return !reuse_is_barred(rule, row) && pack_status(rule, row->pack.id) == &allowed;
}

int reuse_note_damage(struct reuse *rule, struct location place)
{
    pthread_mutex_lock(&rule->lock);
    int rc = VEC_PUSH(&rule->found_damaged, place);
    pthread_mutex_unlock(&rule->lock);
    return rc;
}

/* ---- Packs that are gone ---- */

static int look_for_pack(struct reuse *rule, struct pack_ref pack)
{
    struct object_key key = key_of_pack(pack.id);
    uint64_t size = 0;
    int rc = storage_stat(rule->log->io, key.text, &size, &rule->progress->cancel);
    if (rc != CKPT_ENOTFOUND && (rc != CKPT_OK || size == pack.size))
        return rc;
    TRY(reuse_note_damage(rule, (struct location){pack.id, WHOLE_PACK}));
    return fail(CKPT_ECORRUPT, "%s %s", key.text,
                rc == CKPT_OK ? "has the wrong size" : "is missing");
}

static bool is_too_old(const struct reuse *rule, struct pack_ref pack)
{
    int64_t limit_ms = storage_traits(rule->log->io)->reuse_ms;
    return limit_ms > 0 && clock_wall_ms() - (int64_t)pack.written_s * 1000 > limit_ms;
}

int reuse_check_pack(struct reuse *rule, struct pack_ref pack)
{
    if (pack_status(rule, pack.id))
        return CKPT_OK;
    if (bars(rule, pack.id, WHOLE_PACK) || is_too_old(rule, pack))
        return set_pack_status(rule, pack.id, false);
    int rc = look_for_pack(rule, pack);
    /* Whatever else went wrong, writing its chunks again is safe. */
    return rc == CKPT_ENOMEM || rc == CKPT_ECANCELED
               ? rc
               : set_pack_status(rule, pack.id, rc == CKPT_OK);
}

struct pack_visitor {
    struct reuse *rule;
    int (*visit)(struct reuse *rule, struct pack_ref pack);
    struct pack_list packs;
};

static int visit_pack(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct pack_visitor *round = arg;
    return round->visit(round->rule, round->packs.items[index]);
}

/* Threads pay only where each call waits for a network. */
static int each_pack(struct reuse *rule, struct chunk_list *rows,
                     int (*visit)(struct reuse *rule, struct pack_ref pack))
{
    const ckpt_backend_traits *traits = storage_traits(rule->log->io);
    struct pack_visitor round = {.rule = rule, .visit = visit};
    int rc = chunks_list_packs(&round.packs, rows);
    if (rc == CKPT_OK)
        rc = parallel_for(round.packs.count, traits->local_folder ? 1 : traits->concurrency,
                          visit_pack, &round);
    VEC_FREE(&round.packs);
    return rc;
}

int reuse_check_packs(struct reuse *rule, struct chunk_list *rows)
{
    return each_pack(rule, rows, reuse_check_pack);
}

int reuse_confirm(struct reuse *rule, struct chunk_list *rows)
{
    return each_pack(rule, rows, look_for_pack);
}

/* ---- Chunks that have rotted ---- */

static bool is_due(const struct chunk *row, uint64_t turn)
{
    uint32_t first;
    memcpy(&first, row->pack.id.save.bytes + 4, sizeof first);
    /* A pack has about 16 stretches, so one save's packs take the turns evenly. */
    uint64_t place =
        (uint64_t)first + (uint64_t)row->pack.id.number * 16 + row->offset / READ_BACK_RUN_BYTES;
    return (place + turn) % READ_BACK_TURNS == 0;
}

int reuse_list_due(struct cached_chunk_list *due, struct chunk_cache *seen)
{
    TRY(chunk_cache_copy_chunks(seen, due));
    size_t kept = 0;
    VEC_EACH (each, due)
        if (each->row.raw_size >= SMALLEST_REUSED_BYTES &&
            !uid_equal(each->row.pack.id.save, each->save) && is_due(&each->row, seen->turn))
            due->items[kept++] = *each;
    due->count = kept;
    return CKPT_OK;
}

struct damage_list {
    pthread_mutex_t lock;
    struct location_list *bad;
};

static int note_bad_chunk(void *arg, const struct fetch *wanted, struct location place)
{
    (void)wanted;
    struct damage_list *found = arg;
    pthread_mutex_lock(&found->lock);
    int rc = VEC_PUSH(found->bad, place);
    pthread_mutex_unlock(&found->lock);
    return rc;
}

int reuse_read_back(struct location_list *bad, struct storage *io,
                    const struct cached_chunk_list *due, struct meter *progress)
{
    struct fetch_list wanted = {0};
    TRY(VEC_RESERVE(&wanted, due->count));
    VEC_EACH (each, due)
        wanted.items[wanted.count++] = (struct fetch){.row = &each->row};
    struct damage_list found = {.lock = PTHREAD_MUTEX_INITIALIZER, .bad = bad};
    struct read_request job = {
        .io = io, .progress = progress, .damaged = note_bad_chunk, .arg = &found};
    int rc = wanted.count > 0 ? reader_run(&job, &wanted) : CKPT_OK;
    VEC_FREE(&wanted);
    return rc;
}

int reuse_distrust(struct reuse *rule, const struct location_list *bad)
{
    VEC_EACH (place, bad) {
        TRY(reuse_note_damage(rule, *place));
        TRY(set_pack_status(rule, place->pack, false));
    }
    return CKPT_OK;
}

/* ---- Packs that are mostly dead ---- */

struct sparse_packs {
    const char *run;
    struct pack_list packs; /* one that turns out to be needed counts as wholly used */
    size_t left;
};

static void excuse_held(struct sparse_packs *found, const struct pack_references *held)
{
    for (const struct pack_ref *pack = held->packs; pack && pack < held->packs + held->pack_count;
         pack++) {
        struct pack_ref *sparse =
            (struct pack_ref *)packs_find(found->packs.items, found->packs.count, pack->id);
        if (sparse && !pack_is_well_used(sparse) &&
            (pack_is_well_used(pack) || uid_equal(pack->id.save, held->save))) {
            sparse->used = sparse->size;
            found->left--;
        }
    }
}

static void excuse_by_run(struct sparse_packs *found, const struct state *now,
                          const struct run_state *run)
{
    bool rotates = strcmp(run->name, found->run) == 0;
    for (size_t i = run->checkpoints.count; found->left > 0 && i-- > 0;) {
        const struct checkpoint_state *saved = &run->checkpoints.items[i];
        if (checkpoint_exists(saved) && (!rotates || retention_is_lasting(now, run, &saved->facts)))
            excuse_held(found, &saved->held);
    }
    VEC_EACH (attached, &run->attachments)
        excuse_held(found, &attached->held);
}

static int look_for_holders(void *arg, struct state *now)
{
    struct sparse_packs *found = arg;
    struct run_state *run;
    TRY(state_find_run(&run, now, found->run));
    if (run)
        excuse_by_run(found, now, run);
    for (size_t i = 0; found->left > 0 && i < now->runs.count; i++) {
        TRY(state_open_run(&run, now, now->runs.items[i]));
        excuse_by_run(found, now, run);
    }
    return CKPT_OK;
}

int reuse_drop_sparse_packs(struct reuse *rule, struct chunk_list *rows, const char *run)
{
    struct sparse_packs found = {.run = run};
    int rc = chunks_list_packs(&found.packs, rows);
    VEC_EACH (pack, &found.packs)
        found.left += !pack_is_well_used(pack);
    if (rc == CKPT_OK && found.left > 0)
        rc = log_look_from(rule->log, rule->pass->began_at, look_for_holders, &found,
                           &rule->progress->cancel);
    VEC_EACH (pack, &found.packs)
        if (rc == CKPT_OK && !pack_is_well_used(pack))
            rc = set_pack_status(rule, pack->id, false);
    VEC_FREE(&found.packs);
    return rc;
}
