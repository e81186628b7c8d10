#include "engine/sync/copy.h"

#include "base/pool.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/pipeline/packer.h"
#include "engine/pipeline/reader.h"
#include "engine/store/catalog_sync.h"
#include "engine/store/damage.h"
#include "engine/store/lookup.h"
#include "engine/store/transaction.h"

#include <string.h>

enum {
    MOST_COPIES = 8, /* of a chunk, that are tried in place of a damaged one */
    LOOKUP_PATIENCE_MS = 10 * 1000,
    FIRST_STAGE_BYTES = 512 << 20,
    SHORT_STAGE_MS =
        30 * 1000 /* each stage drains the pipeline, so they grow until they take this long */
};

/* A chunk of the manifest, which is rewritten in place, and where it lay in the source. */
struct chunk_move {
    struct chunk *row;
    struct chunk source;
    const struct chunk *twin;
    const struct stored_piece *piece;
    bool settled, put_off;
    bool is_steady; /* it was in an older checkpoint too */
};

struct copy {
    struct copier *tool;
    const struct list_item *one;
    struct arena memory;
    struct manifest_reader stored;
    ckpt_store *holder; /* the store whose manifest was read */
    struct transaction change;
    struct dedup finder;
    struct packer *packs;
    VEC(struct chunk_move) moves;
    struct chunk_list reused;
    struct fetch_list wanted;
    bool unfinished;      /* some chunks were put off to the next stage */
    pthread_mutex_t lock; /* of `lost`, while the reader runs */
    VEC(struct chunk_move *) lost;
};

void copier_init(struct copier *tool, ckpt_store *from, ckpt_store *to, ckpt_store *donor)
{
    *tool =
        (struct copier){.from = from, .to = to, .donor = donor, .stage_bytes = FIRST_STAGE_BYTES};
    workspace_init(&tool->space, to->options.staging_bytes, to->options.threads,
                   storage_traits(to->io));
    chunk_cache_init(&tool->seen);
}

void copier_free(struct copier *tool)
{
    read_back_cancel(&tool->read_back);
    catalog_free(tool->spares[0]);
    catalog_free(tool->spares[1]);
    workspace_free(&tool->space);
    chunk_cache_free(&tool->seen);
}

int copy_check_distinct(const ckpt_store *from, const ckpt_store *to)
{
    if (strcmp(store_address(from), store_address(to)) != 0)
        return CKPT_OK;
    return fail(CKPT_EINVAL, "%s cannot be copied to itself", store_address(from));
}

/* A catalog in memory has one connection, which the janitor or another lookup may be using. */
static int await_lookup(size_t *count, struct catalog_hit *hits, const struct chunk *row,
                        struct catalog *index)
{
    int64_t due = clock_steady_ms() + LOOKUP_PATIENCE_MS, delay_ms = 1;
    for (;;) {
        int rc = catalog_find_chunk(count, index, row->address.bytes, hits, MOST_COPIES);
        if (rc != CKPT_ECONFLICT || clock_steady_ms() >= due)
            return rc;
        TRY(backoff_sleep(&delay_ms, 64, NULL));
    }
}

/* A lookup that meets rot has marked the catalog, which is then rebuilt for a second try. */
static int look_up(size_t *count, struct catalog_hit *hits, const struct chunk *row,
                   ckpt_store *store, struct catalog *index)
{
    int rc = await_lookup(count, hits, row, index);
    if (rc != CKPT_ECORRUPT)
        return rc;
    struct catalog *spare;
    rc = catalog_sync_complete(&index, &spare, store, CATALOG_SYNC_CHUNKS);
    if (rc == CKPT_OK)
        rc = await_lookup(count, hits, row, index);
    catalog_free(spare);
    return rc;
}

int copy_find_chunk(struct chunk *row, ckpt_store *store, struct catalog *index,
                    struct scratch *own, struct meter *progress)
{
    struct catalog_hit hits[MOST_COPIES];
    size_t count;
    int looked = look_up(&count, hits, row, store, index);
    /* Callers would take the catalog's "damaged" or "not found" for news of the checkpoint. */
    if (looked != CKPT_OK)
        return fail_within(looked == CKPT_ENOMEM ? looked : CKPT_EIO,
                           "cannot look for another copy of a chunk");
    for (size_t i = 0; i < count; i++) {
        struct chunk candidate = *row;
        if (!chunk_place_at(&candidate, &hits[i].chunk))
            continue;
        int rc = reader_fetch_one(store->io, &candidate, true, own, progress);
        if (rc == CKPT_OK)
            *row = candidate;
        if (rc != CKPT_ECORRUPT)
            return rc;
    }
    return fail(CKPT_ECORRUPT, "no good copy of the chunk was found");
}

/* A damaged manifest can only be replaced by that of the same checkpoint elsewhere. */
static int open_donors_manifest(struct copy *job)
{
    ckpt_store *donor = job->tool->donor;
    ckpt_list *list = NULL;
    TRY(list_store(&list, donor, job->one->said.run, LIST_ATTACHMENTS,
                   &job->change.progress->cancel));
    int rc = CKPT_ENOTFOUND;
    VEC_EACH (other, &list->checkpoints) {
        if (!uid_equal(other->said.facts.id, job->one->said.facts.id))
            continue;
        manifest_reader_close(&job->stored);
        job->holder = donor;
        rc = manifest_reader_open_whole(&job->stored, donor->io, other->save, &other->root,
                                        &job->change.progress->cancel);
    }
    ckpt_list_free(list);
    return rc;
}

static int open_manifest(struct copy *job)
{
    const struct list_item *one = job->one;
    job->holder = job->tool->from;
    int rc = manifest_reader_open_whole(&job->stored, job->holder->io, one->save, &one->root,
                                        &job->change.progress->cancel);
    struct failure cause = {0};
    if (failure_keep(&cause, rc) != CKPT_ECORRUPT)
        return rc;
    rc = job->tool->donor ? open_donors_manifest(job) : CKPT_ENOTFOUND;
    if (rc != CKPT_ENOTFOUND && rc != CKPT_ECORRUPT)
        return rc;
    failure_raise(&cause);
    return damage_report(job->tool->from, one, NULL, 0, true);
}

static int add_move(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    struct copy *job = arg;
    job->change.progress->total_bytes += row->raw_size;
    return VEC_PUSH(&job->moves, (struct chunk_move){.row = row,
                                                     .source = *row,
                                                     .piece = piece,
                                                     .is_steady = !uid_equal(
                                                         row->pack.id.save, job->stored.top.save)});
}

static int settle_if_stored(void *arg, unsigned worker, size_t index)
{
    struct copy *job = arg;
    struct chunk_move *each = &job->moves.items[index];
    struct meter *progress = job->change.progress;
    TRY(cancel_check(&progress->cancel));
    /* A mending keeps what is good where it is, since its begin record pins the old manifest's
     * packs. */
    const ckpt_entry *entry = &each->piece->entry;
    each->settled = job->holder == job->tool->to && !reuse_is_barred(&job->finder.rule, each->row);
    struct chunk known = *each->row;
    if (!each->settled && reuse_suits(entry, &known) && dedup_recall(&job->finder, &known) &&
        memcmp(&known.address, &each->row->address, sizeof known.address) == 0) {
        *each->row = known;
        each->settled = true;
    }
    if (!each->settled)
        TRY(dedup_find(&each->twin, &job->finder, entry, each->row, NULL,
                       &job->tool->space.scratches[worker]));
    each->settled |= each->twin != NULL;
    progress->done_bytes += each->settled ? each->row->raw_size : 0;
    progress->reused_bytes += each->settled ? each->row->raw_size : 0;
    return CKPT_OK;
}

static int pack_stored(struct copy *job, struct chunk_move *each, const struct chunk *form,
                       const uint8_t *stored)
{
    job->change.progress->done_bytes += form->raw_size;
    enum pack_class lane = each->is_steady ? PACK_CLASS_STEADY : PACK_CLASS_CHANGING;
    return packer_add_stored(job->packs, each->row, form, stored,
                             reuse_suits(&each->piece->entry, form) ? lane : PACK_CLASS_SINGLE_USE);
}

static int take_chunk(void *arg, const struct fetch *wanted, const uint8_t *stored,
                      const uint8_t *raw)
{
    (void)raw;
    return pack_stored(arg, wanted->context, wanted->row, stored);
}

static int note_lost(void *arg, const struct fetch *wanted, struct location place)
{
    (void)place;
    struct copy *job = arg;
    pthread_mutex_lock(&job->lock);
    int rc = VEC_PUSH(&job->lost, (struct chunk_move *)wanted->context);
    pthread_mutex_unlock(&job->lock);
    return rc;
}

static int recover(struct copy *job, struct chunk_move *each)
{
    struct copier *tool = job->tool;
    ckpt_store *stores[] = {tool->from, tool->donor};
    struct scratch *own = &tool->space.scratches[0];
    for (size_t i = 0; i < COUNT_OF(stores) && stores[i]; i++) {
        if (!tool->indexes[i])
            TRY(catalog_sync_complete(&tool->indexes[i], &tool->spares[i], stores[i],
                                      CATALOG_SYNC_CHUNKS));
        struct chunk found = each->source;
        int rc = copy_find_chunk(&found, stores[i], tool->indexes[i], own, job->change.progress);
        if (rc != CKPT_ECORRUPT)
            return rc == CKPT_OK ? pack_stored(job, each, &found, own->stored.data) : rc;
    }
    struct location place = chunk_location(&each->source);
    error_prefix("%s: %s", entry_label(&each->piece->entry).text, key_of_pack(place.pack).text);
    return damage_report(tool->from, job->one, &place, job->holder == tool->from, true);
}

static bool lies_in_old_pack(const struct chunk_move *each)
{
    return each->settled && (!each->twin || each->twin == each->row);
}

static int list_reused(struct copy *job)
{
    job->reused.count = 0;
    VEC_EACH (each, &job->moves)
        if (lies_in_old_pack(each))
            TRY(VEC_PUSH(&job->reused, each->row));
    return CKPT_OK;
}

/* Chunks in packs that would be mostly dead are sent after all. */
static int leave_sparse_packs(struct copy *job)
{
    struct meter *progress = job->change.progress;
    TRY(list_reused(job));
    TRY(reuse_drop_sparse_packs(&job->finder.rule, &job->reused, job->change.wish.said.run));
    VEC_EACH (each, &job->moves) {
        if (!lies_in_old_pack(each) || reuse_allows(&job->finder.rule, each->row))
            continue;
        TRY(dedup_find_twin(&each->twin, &job->finder, each->row));
        each->settled = each->twin != NULL;
        each->is_steady = true;
        progress->done_bytes -= each->settled ? 0 : each->row->raw_size;
        progress->reused_bytes -= each->settled ? 0 : each->row->raw_size;
    }
    return CKPT_OK;
}

/* What a later stage could not reuse waits for the last. */
static int plan_stage(struct copy *job)
{
    const struct copier *tool = job->tool;
    uint64_t sending = 0;
    VEC_EACH (each, &job->moves) {
        if (each->settled || !reuse_suits(&each->piece->entry, each->row))
            continue;
        each->put_off = tool->from != tool->to && sending >= tool->stage_bytes;
        job->unfinished |= each->put_off;
        sending += each->source.stored_size;
    }
    VEC_EACH (each, &job->moves) {
        if (each->settled)
            continue;
        each->put_off |= job->unfinished && !reuse_suits(&each->piece->entry, each->row);
        if (!each->put_off)
            TRY(VEC_PUSH(&job->wanted, (struct fetch){.row = &each->source, .context = each}));
    }
    return CKPT_OK;
}

static int move_chunks(struct copy *job)
{
    struct copier *tool = job->tool;
    /* Checking a chunk that the destination has means waiting for a read. */
    unsigned workers =
        (unsigned)min_u64(tool->space.threads + storage_traits(tool->to->io)->concurrency,
                          tool->to->options.staging_bytes ? tool->space.threads : MAX_THREADS);
    TRY(parallel_for(job->moves.count, workers, settle_if_stored, job));
    if (tool->from != tool->to)
        TRY(leave_sparse_packs(job));
    TRY(plan_stage(job));
    struct read_request fetching = {.io = job->holder->io,
                                    .progress = job->change.progress,
                                    .threads = tool->space.threads,
                                    .by_address = true,
                                    .take = take_chunk,
                                    .damaged = note_lost,
                                    .arg = job};
    TRY(reader_run(&fetching, &job->wanted));
    VEC_EACH (each, &job->lost)
        TRY(recover(job, *each));
    return CKPT_OK;
}

static int commit_parts(struct transaction *change, struct part *const *parts, size_t count)
{
    struct assembly whole;
    struct buffer object = {0};
    int rc = assembly_begin(&whole, change->wish.save, &change->wish.said, count);
    for (uint32_t rank = 0; rc == CKPT_OK && rank < count; rank++)
        if ((rc = transaction_put_part(change, parts[rank], &object)) == CKPT_OK)
            rc = assembly_add(&whole, rank, &object);
    if (rc == CKPT_OK && (rc = assembly_finish(&whole)) == CKPT_OK)
        rc = transaction_commit(change, &whole);
    buffer_free(&object);
    assembly_free(&whole);
    return rc;
}

/* Whether the row has a place of its own in the destination. */
static bool has_arrived(const struct chunk_move *each)
{
    return !each->put_off && (!each->twin || each->twin == each->row);
}

static int commit_stage(struct copy *job)
{
    struct save_request *wish = &job->change.wish;
    int64_t size = 0;
    struct stored_piece sent = {
        .entry = {"chunks", CKPT_BLOB, CKPT_U8, 1, CKPT_SHARED, &size, 0},
        .chunks = arena_alloc(&job->memory, job->moves.count, sizeof(struct chunk))};
    if (!sent.chunks)
        return CKPT_ENOMEM;
    VEC_EACH (each, &job->moves) {
        if (has_arrived(each)) {
            sent.chunks[sent.chunk_count++] = *each->row;
            size += each->row->raw_size;
        }
    }
    sent.entry.size = sent.area.size = (uint64_t)size;
    const struct summary *whole = &job->one->said.facts;
    wish->purpose = SAVE_FOR_ATTACHMENT;
    wish->said = (struct description){.run = wish->said.run,
                                      .metadata = "",
                                      .facts = {.id = wish->save,
                                                .parent = whole->id,
                                                .base_run = "",
                                                .attachment = UNFINISHED_COPY,
                                                .step = whole->step,
                                                .world_size = 1,
                                                .created_ms = clock_wall_ms()}};
    struct part only = {.step = whole->step, .world_size = 1, .pieces = &sent, .piece_count = 1};
    return commit_parts(&job->change, &(struct part *){&only}, 1);
}

static int commit_whole(struct copy *job)
{
    VEC_EACH (each, &job->moves)
        if (!has_arrived(each))
            *each->row = *each->twin;
    job->change.wish.said.metadata = job->stored.top.said.metadata;
    return commit_parts(&job->change, job->stored.parts, job->stored.top.part_count);
}

/* Callers take damage for news of the source, so a pack that has gone from the destination is a
 * failure of another kind, and the next attempt sends its chunks. */
static int confirm_reused(struct copy *job)
{
    TRY(list_reused(job));
    int rc = reuse_confirm(&job->finder.rule, &job->reused);
    return rc == CKPT_ECORRUPT && job->tool->from != job->tool->to ? CKPT_EIO : rc;
}

static int write_copy(struct copy *job)
{
    struct copier *tool = job->tool;
    struct transaction *change = &job->change;
    TRY(open_manifest(job));
    TRY(manifest_reader_each_chunk(&job->stored, add_move, job));
    TRY(read_back_finish(&tool->read_back, &job->finder.rule, &change->pass, &tool->seen));
    TRY(dedup_admit(&job->finder, &change->pass));
    catalog_sync_follow(tool->to, CATALOG_SYNC_CHUNKS);
    job->finder.index = store_catalog(tool->to);
    TRY(packer_new(&job->packs, tool->to->io, &tool->space,
                   (struct pack_id){.save = change->wish.save}, tool->to->options.min_free_bytes,
                   change->progress));
    struct failure result = {0};
    if (failure_keep(&result, packer_finish(job->packs, move_chunks(job))) == CKPT_OK)
        failure_keep(&result, confirm_reused(job));
    const struct reuse *rule = &job->finder.rule;
    damage_bar(tool->to, change->wish.save, rule->found_damaged.items, rule->found_damaged.count);
    TRY(failure_raise(&result));
    TRY(job->unfinished ? commit_stage(job) : commit_whole(job));
    const struct save_request *wish = &change->wish;
    tool->seen.turn++;
    chunk_cache_clear(&tool->seen);
    chunk_cache_add_source(&tool->seen, wish->said.run, wish->said.facts.id, wish->save);
    VEC_EACH (each, &job->moves)
        if (has_arrived(each))
            chunk_cache_add_chunk(&tool->seen, wish->save, each->row);
    if (tool->samples)
        read_back_start(&tool->read_back, tool->to, &tool->seen);
    return CKPT_OK;
}

static int describe_copy(struct save_request *wish, const struct list_item *one,
                         const struct copy_options *terms)
{
    wish->purpose = terms ? SAVE_FOR_COPY : SAVE_FOR_REPAIR;
    wish->said = one->said;
    wish->said.facts.claims = false;
    wish->replaced_save = terms ? terms->replaced_save : one->save;
    if (terms) {
        struct summary *facts = &wish->said.facts;
        wish->said.run = terms->run;
        facts->base_run = terms->base_run;
        facts->lineage = uid_is_set(facts->lineage) ? facts->lineage : terms->lineage;
        wish->prunes = terms->prunes;
    }
    TRY(random_fill(&wish->save, sizeof wish->save));
    wish->save.bytes[0] = run_first_byte(wish->said.run);
    return CKPT_OK;
}

static int copy_stage(bool *copied, bool *unfinished, struct copier *tool,
                      const struct list_item *one, const struct copy_options *terms,
                      struct meter *progress)
{
    struct copy job = {.tool = tool, .one = one};
    job.change =
        (struct transaction){.store = tool->to, .progress = progress, .wish.memory = &job.memory};
    TRY(describe_copy(&job.change.wish, one, terms));
    dedup_init(&job.finder, &tool->to->log, &tool->seen, progress);
    pthread_mutex_init(&job.lock, NULL);
    int rc = transaction_begin(&job.change, &tool->seen);
    if (rc == CKPT_OK && job.change.state == TRANSACTION_OPEN)
        rc = write_copy(&job);
    rc = transaction_end(&job.change, rc);
    *unfinished = rc == CKPT_OK && job.unfinished;
    *copied = job.change.state == TRANSACTION_COMMITTED && !job.unfinished;
    pthread_mutex_destroy(&job.lock);
    VEC_FREE(&job.moves);
    VEC_FREE(&job.reused);
    VEC_FREE(&job.wanted);
    VEC_FREE(&job.lost);
    dedup_free(&job.finder);
    transaction_free(&job.change);
    manifest_reader_close(&job.stored);
    arena_free(&job.memory);
    return rc;
}

int copy_checkpoint(bool *copied, struct copier *tool, const struct list_item *one,
                    const struct copy_options *terms, struct meter *progress)
{
    uint64_t total = progress->total_bytes, done = progress->done_bytes,
             reused = progress->reused_bytes;
    uint64_t sent_before = 0;
    *copied = false;
    for (;;) {
        int64_t started = clock_steady_ms();
        bool unfinished = false;
        int rc = copy_stage(copied, &unfinished, tool, one, terms, progress);
        bool found_again = progress->reused_bytes - reused >= sent_before;
        progress->reused_bytes -= min_u64(sent_before, progress->reused_bytes - reused);
        if (!unfinished)
            return rc == CKPT_EEXISTS ? CKPT_OK : rc; /* another process copied it meanwhile */
        /* The next stage counts the whole checkpoint again. */
        sent_before = (progress->done_bytes - done) - (progress->reused_bytes - reused);
        progress->total_bytes = total;
        progress->done_bytes = done;
        progress->reused_bytes = reused;
        /* Where nothing can be reused, as in a store whose log is damaged, stages never end. */
        if (!found_again)
            tool->stage_bytes = UINT64_MAX;
        else if (clock_steady_ms() - started < SHORT_STAGE_MS)
            tool->stage_bytes *= 2;
    }
}
