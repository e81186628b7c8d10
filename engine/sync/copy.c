/* Copying one checkpoint. Each stage is a transaction: it finds the chunks that the destination
 * has, packs the rest, and commits. */
#include "engine/sync/copy.h"

#include "base/pool.h"
#include "engine/pipeline/manifest_reader.h"
#include "engine/pipeline/packer.h"
#include "engine/pipeline/reader.h"
#include "engine/store/catalog_sync.h"
#include "engine/store/damage.h"
#include "engine/store/lookup.h"
#include "engine/sync/chunk_moves.h"
#include "engine/sync/dry_copy.h"
#include "engine/sync/find_chunk.h"

#include <string.h>

enum {
    FIRST_STAGE_BYTES = 512 << 20,
    SHORT_STAGE_MS =
        30 * 1000 /* each stage drains the pipeline, so they grow until they take this long */
};

struct copy {
    struct copier *copier;
    const struct list_item *item;
    struct arena arena;
    struct manifest_reader manifest;
    ckpt_store *holder; /* the store whose manifest was read */
    struct transaction *transaction;
    const struct copy_turn *turn; /* NULL unless several ranks write it */
    bool *own_parts;              /* with `turn` */
    struct dedup dedup;
    struct packer *packer;
    struct chunk_moves moves;
    struct chunk_list reused;
    struct fetch_list wanted;
    bool unfinished;      /* some chunks were put off to the next stage */
    pthread_mutex_t lock; /* of `lost`, while the reader runs */
    VEC(struct chunk_move *) lost;
};

void copier_init(struct copier *copier, ckpt_store *from, ckpt_store *to, ckpt_store *donor)
{
    *copier =
        (struct copier){.from = from, .to = to, .donor = donor, .stage_bytes = FIRST_STAGE_BYTES};
    store_init_workspace(to, &copier->workspace);
    chunk_cache_init(&copier->cache);
}

void copier_free(struct copier *copier)
{
    read_back_cancel(&copier->read_back);
    catalog_free(copier->spares[0]);
    catalog_free(copier->spares[1]);
    workspace_free(&copier->workspace);
    chunk_cache_free(&copier->cache);
    map_free(&copier->dry_chunks);
}

int copy_check_distinct(const ckpt_store *from, const ckpt_store *to)
{
    if (strcmp(store_address(from), store_address(to)) != 0)
        return CKPT_OK;
    return fail(CKPT_EINVAL, "%s cannot be copied to itself", store_address(from));
}

/* A damaged manifest can only be replaced by that of the same checkpoint elsewhere. */
static int open_donors_manifest(struct copy *copy)
{
    ckpt_store *donor = copy->copier->donor;
    ckpt_list *list = NULL;
    TRY(list_store(&list, donor, copy->item->description.run, LIST_ATTACHMENTS,
                   &copy->transaction->meter->cancel));
    int rc = CKPT_ENOTFOUND;
    VEC_EACH (other, &list->checkpoints) {
        if (!uid_equal(other->description.summary.id, copy->item->description.summary.id))
            continue;
        manifest_reader_close(&copy->manifest);
        copy->holder = donor;
        rc = manifest_reader_open_whole(&copy->manifest, donor->storage, other->save, &other->root,
                                        &copy->transaction->meter->cancel);
    }
    ckpt_list_free(list);
    return rc;
}

static int read_own_parts(struct copy *copy)
{
    const struct root *root = &copy->manifest.root;
    const cancel_flag *cancel = &copy->transaction->meter->cancel;
    TRY(manifest_reader_open(&copy->manifest, copy->holder->storage, copy->item->save,
                             &copy->item->root, cancel));
    if (copy->turn &&
        !(copy->own_parts = arena_alloc(&copy->arena, root->part_count, sizeof(bool))))
        return CKPT_ENOMEM;
    for (size_t rank = 0, count = 0; copy->turn && rank < root->part_count; rank++)
        if (root_has_part(root, rank))
            copy->own_parts[rank] = count++ % copy->turn->peers == copy->turn->place;
    return manifest_reader_read_parts(&copy->manifest, copy->own_parts, cancel);
}

static int open_manifest(struct copy *copy)
{
    const struct list_item *item = copy->item;
    copy->holder = copy->copier->from;
    int rc = read_own_parts(copy);
    struct failure cause = {0};
    if (failure_keep(&cause, rc) != CKPT_ECORRUPT)
        return rc;
    rc = copy->copier->donor ? open_donors_manifest(copy) : CKPT_ENOTFOUND;
    if (rc != CKPT_ENOTFOUND && rc != CKPT_ECORRUPT)
        return rc;
    failure_raise(&cause);
    return damage_report(copy->copier->from, item, NULL, 0, true);
}

static int add_move(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    struct copy *copy = arg;
    copy->transaction->meter->total_bytes += chunk->raw_size;
    return VEC_PUSH(
        &copy->moves,
        (struct chunk_move){.chunk = chunk,
                            .source = *chunk,
                            .piece = piece,
                            .is_steady = piece->is_frozen || !uid_equal(chunk->pack.id.save,
                                                                        copy->manifest.root.save)});
}

static struct checksum cache_key(const struct chunk *chunk)
{
    return checksum_of(&chunk->id, sizeof chunk->id);
}

static int cache_previous_chunk(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    (void)piece;
    struct copy *copy = arg;
    chunk_cache_add_chunk(&copy->copier->cache, copy->turn->previous->save, chunk,
                          cache_key(chunk));
    return CKPT_OK;
}

/* Failing only means that more is sent. */
static void recall_previous(struct copy *copy)
{
    const struct list_item *previous = copy->turn->previous;
    struct copier *copier = copy->copier;
    struct reuse_set *reuse_set = &copy->transaction->reuse_set;
    const cancel_flag *cancel = &copy->transaction->meter->cancel;
    chunk_cache_clear(&copier->cache);
    chunk_cache_add_source(&copier->cache, previous->description.run,
                           &previous->description.summary, previous->save);
    reuse_set->live[0] = previous->save;
    reuse_set->live_count = 1;
    copy->dedup.cache_is_unread = true;
    struct manifest_reader manifest;
    if (manifest_reader_open(&manifest, copier->to->storage, previous->save, &previous->root,
                             cancel) == CKPT_OK &&
        manifest.root.part_count == copy->manifest.root.part_count &&
        manifest_reader_read_parts(&manifest, copy->own_parts, cancel) == CKPT_OK)
        manifest_reader_each_chunk(&manifest, cache_previous_chunk, copy);
    manifest_reader_close(&manifest);
}

/* What this process has not itself written is read before it is relied on. */
static bool recalls(struct copy *copy, struct chunk_move *move, struct scratch *scratch)
{
    struct chunk chunk = *move->chunk;
    if (!reuse_suits(&move->piece->entry, &chunk) ||
        !dedup_recall(&copy->dedup, &chunk, cache_key(&chunk)) ||
        (copy->dedup.cache_is_unread &&
         reader_fetch_one(copy->copier->to->storage, &chunk, true, scratch,
                          copy->transaction->meter) != CKPT_OK))
        return false;
    *move->chunk = chunk;
    return true;
}

/* Equal bytes that were stored under another id can be told only by a SHA-256. If the source is
 * damaged, that shows again when the chunk is sent. */
static int hash_source(struct copy *copy, struct chunk_move *move, struct scratch *scratch)
{
    if (chunk_has_sha256(move->chunk))
        return CKPT_OK;
    int rc = reader_fetch_one(copy->holder->storage, &move->source, false, scratch,
                              copy->transaction->meter);
    if (rc == CKPT_OK)
        return chunk_add_sha256(move->chunk, scratch->decoded.data);
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

static int find_twin_or_stored(struct copy *copy, struct chunk_move *move, struct scratch *scratch)
{
    TRY(move->may_have_twin ? hash_source(copy, move, scratch) : CKPT_OK);
    TRY(dedup_find_twin(&move->twin, &copy->dedup, move->chunk));
    if (move->twin)
        return CKPT_OK;
    const ckpt_entry *entry = &move->piece->entry;
    enum chunk_likeness found;
    TRY(dedup_find(&found, &copy->dedup, entry, move->chunk, NULL, scratch));
    if (found == CHUNKS_MAY_BE_SAME) {
        TRY(hash_source(copy, move, scratch));
        TRY(dedup_find(&found, &copy->dedup, entry, move->chunk, NULL, scratch));
    }
    move->twin = found == CHUNKS_ARE_SAME ? move->chunk : NULL;
    return CKPT_OK;
}

static int settle_if_stored(void *arg, unsigned worker, size_t index)
{
    struct copy *copy = arg;
    struct chunk_move *move = &copy->moves.items[index];
    struct meter *meter = copy->transaction->meter;
    TRY(cancel_check(&meter->cancel));
    /* A repair keeps what is good where it is, since its begin record pins the old manifest's
     * packs. */
    struct scratch *scratch = &copy->copier->workspace.scratches[worker];
    move->settled = move->shares_source ||
                    (copy->holder == copy->copier->to &&
                     !reuse_is_forbidden(&copy->dedup.reuse, move->chunk)) ||
                    recalls(copy, move, scratch);
    if (!move->settled)
        TRY(find_twin_or_stored(copy, move, scratch));
    move->settled |= move->twin != NULL;
    meter->done_bytes += move->settled ? move->chunk->raw_size : 0;
    meter->reused_bytes += move->settled ? move->chunk->raw_size : 0;
    return CKPT_OK;
}

static int pack_stored(struct copy *copy, struct chunk_move *move, const struct chunk *stored_chunk,
                       const uint8_t *stored, const uint8_t *raw)
{
    TRY(chunk_add_sha256(move->chunk, raw));
    copy->transaction->meter->done_bytes += stored_chunk->raw_size;
    enum pack_class pack_class = stored_chunk->is_delta ? PACK_CLASS_DELTA
                                 : move->is_steady      ? PACK_CLASS_STEADY
                                                        : PACK_CLASS_CHANGING;
    return packer_add_stored(
        copy->packer, move->chunk, stored_chunk, stored,
        reuse_suits(&move->piece->entry, stored_chunk) ? pack_class : PACK_CLASS_SINGLE_USE);
}

static int take_chunk(void *arg, const struct fetch *fetch, const uint8_t *stored,
                      const uint8_t *raw)
{
    return pack_stored(arg, fetch->context, fetch->chunk, stored, raw);
}

static int note_lost(void *arg, const struct fetch *fetch, struct location location)
{
    (void)location;
    struct copy *copy = arg;
    pthread_mutex_lock(&copy->lock);
    int rc = VEC_PUSH(&copy->lost, (struct chunk_move *)fetch->context);
    pthread_mutex_unlock(&copy->lock);
    return rc;
}

static int pack_other_copy(struct copy *copy, struct chunk_move *move)
{
    struct copier *copier = copy->copier;
    ckpt_store *stores[] = {copier->from, copier->donor};
    struct scratch *scratch = &copier->workspace.scratches[0];
    for (size_t i = 0; i < COUNT_OF(stores) && stores[i]; i++) {
        if (!copier->indexes[i])
            TRY(catalog_sync_complete(&copier->indexes[i], &copier->spares[i], stores[i],
                                      CATALOG_SYNC_CHUNKS));
        struct chunk chunk = move->source;
        int rc =
            find_chunk(&chunk, stores[i], copier->indexes[i], scratch, copy->transaction->meter);
        if (rc != CKPT_ECORRUPT)
            return rc == CKPT_OK ? pack_stored(copy, move, &chunk, scratch->stored.data,
                                               scratch->decoded.data)
                                 : rc;
    }
    struct location location = chunk_location(&move->source);
    error_prefix("%s: %s", entry_label(&move->piece->entry).text, key_of_pack(location.pack).text);
    return damage_report(copier->from, copy->item, &location, copy->holder == copier->from, true);
}

static bool lies_in_old_pack(const struct chunk_move *move)
{
    return move->settled && (!move->twin || move->twin == move->chunk);
}

static int list_reused(struct copy *copy)
{
    copy->reused.count = 0;
    VEC_EACH (move, &copy->moves)
        if (lies_in_old_pack(move))
            TRY(VEC_PUSH(&copy->reused, move->chunk));
    return CKPT_OK;
}

/* Chunks in packs that would be mostly dead are sent after all. */
static int leave_sparse_packs(struct copy *copy)
{
    struct meter *meter = copy->transaction->meter;
    TRY(list_reused(copy));
    TRY(reuse_drop_sparse_packs(&copy->dedup.reuse, &copy->reused,
                                copy->transaction->request.description.run));
    VEC_EACH (move, &copy->moves) {
        if (!lies_in_old_pack(move) || reuse_allows(&copy->dedup.reuse, move->chunk))
            continue;
        TRY(dedup_find_twin(&move->twin, &copy->dedup, move->chunk));
        move->settled = move->twin != NULL;
        move->is_steady = true;
        meter->done_bytes -= move->settled ? 0 : move->chunk->raw_size;
        meter->reused_bytes -= move->settled ? 0 : move->chunk->raw_size;
    }
    return CKPT_OK;
}

/* What a later stage could not reuse waits for the last. */
static int plan_stage(struct copy *copy)
{
    const struct copier *copier = copy->copier;
    uint64_t sending = 0;
    VEC_EACH (move, &copy->moves) {
        if (move->settled || !reuse_suits(&move->piece->entry, move->chunk))
            continue;
        move->deferred =
            copier->from != copier->to && !copy->turn && sending >= copier->stage_bytes;
        copy->unfinished |= move->deferred;
        sending += move->source.stored_size;
    }
    VEC_EACH (move, &copy->moves) {
        if (move->settled)
            continue;
        move->deferred |= copy->unfinished && !reuse_suits(&move->piece->entry, move->chunk);
        if (!move->deferred)
            TRY(VEC_PUSH(&copy->wanted, (struct fetch){.chunk = &move->source, .context = move}));
    }
    return CKPT_OK;
}

static int move_chunks(struct copy *copy)
{
    struct copier *copier = copy->copier;
    /* Checking a chunk that the destination has means waiting for a read. */
    unsigned workers = (unsigned)min_u64(
        copier->workspace.threads + storage_traits(copier->to->storage)->concurrency,
        copier->to->options.staging_bytes ? copier->workspace.threads : MAX_THREADS);
    TRY(chunk_moves_pair(&copy->moves));
    TRY(parallel_for(copy->moves.count, workers, settle_if_stored, copy));
    if (copier->from != copier->to)
        TRY(leave_sparse_packs(copy));
    TRY(plan_stage(copy));
    struct read_request fetching = {.storage = copy->holder->storage,
                                    .meter = copy->transaction->meter,
                                    .threads = copier->workspace.threads,
                                    .check_sha256 = true,
                                    .take = take_chunk,
                                    .damaged = note_lost,
                                    .arg = copy};
    TRY(reader_run(&fetching, &copy->wanted));
    VEC_EACH (move, &copy->lost)
        TRY(pack_other_copy(copy, *move));
    return CKPT_OK;
}

static int commit_parts(struct transaction *transaction, struct part *const *parts, size_t count)
{
    struct assembly assembly;
    struct buffer object = {0};
    int rc = assembly_begin(&assembly, transaction->request.save, &transaction->request.description,
                            count);
    for (uint32_t rank = 0; rc == CKPT_OK && rank < count; rank++)
        if (parts[rank] &&
            (rc = transaction_put_part(transaction, parts[rank], &object)) == CKPT_OK)
            rc = assembly_add(&assembly, rank, &object);
    if (rc == CKPT_OK && (rc = assembly_finish(&assembly)) == CKPT_OK)
        rc = transaction_commit(transaction, &assembly);
    buffer_free(&object);
    assembly_free(&assembly);
    return rc;
}

static int commit_stage(struct copy *copy)
{
    struct save_request *request = &copy->transaction->request;
    int64_t size = 0;
    struct stored_piece sent = {
        .entry = {"chunks", CKPT_BLOB, CKPT_U8, 1, CKPT_SHARED, &size, 0},
        .chunks = arena_alloc(&copy->arena, copy->moves.count, sizeof(struct chunk))};
    if (!sent.chunks)
        return CKPT_ENOMEM;
    VEC_EACH (move, &copy->moves) {
        if (chunk_move_has_arrived(move)) {
            sent.chunks[sent.chunk_count++] = *move->chunk;
            size += move->chunk->raw_size;
        }
    }
    sent.entry.size = sent.region.size = (uint64_t)size;
    const struct summary whole = request->description.summary;
    request->purpose = SAVE_FOR_ATTACHMENT;
    request->description = (struct description){.run = request->description.run,
                                                .metadata = "",
                                                .summary = {.id = request->save,
                                                            .parent = whole.id,
                                                            .base_run = "",
                                                            .attachment = UNFINISHED_COPY,
                                                            .step = whole.step,
                                                            .world_size = 1,
                                                            .created_ms = clock_wall_ms()}};
    struct part only = {.step = whole.step, .world_size = 1, .pieces = &sent, .piece_count = 1};
    return commit_parts(copy->transaction, &(struct part *){&only}, 1);
}

static int finish_parts(struct copy *copy)
{
    chunk_moves_follow_twins(&copy->moves);
    for (size_t rank = 0; copy->turn && rank < copy->manifest.root.part_count; rank++)
        if (copy->own_parts[rank])
            TRY(transaction_offer_part(copy->transaction, copy->manifest.parts[rank]));
    if (copy->turn)
        return CKPT_OK;
    copy->transaction->request.description.metadata = copy->manifest.root.description.metadata;
    return commit_parts(copy->transaction, copy->manifest.parts, copy->manifest.root.part_count);
}

/* Callers take damage for news of the source, so a pack that has gone from the destination is a
 * failure of another kind, and the next attempt sends its chunks. */
static int confirm_reused(struct copy *copy)
{
    TRY(list_reused(copy));
    int rc = reuse_confirm(&copy->dedup.reuse, &copy->reused);
    return rc == CKPT_ECORRUPT && copy->copier->from != copy->copier->to ? CKPT_EIO : rc;
}

static int write_copy(struct copy *copy)
{
    struct copier *copier = copy->copier;
    struct transaction *transaction = copy->transaction;
    TRY(open_manifest(copy));
    TRY(manifest_reader_each_chunk(&copy->manifest, add_move, copy));
    TRY(read_back_finish(&copier->read_back, &copy->dedup.reuse, &transaction->reuse_set,
                         &copier->cache));
    uint32_t rank = copy->turn ? copy->turn->rank : 0;
    if (copy->turn && copy->turn->previous)
        recall_previous(copy);
    TRY(dedup_admit(&copy->dedup, &transaction->reuse_set));
    if (rank == 0) {
        catalog_sync_follow(copier->to, CATALOG_SYNC_CHUNKS);
        copy->dedup.catalog = store_catalog(copier->to);
    }
    TRY(packer_new(&copy->packer, copier->to->storage, &copier->workspace,
                   (struct pack_id){.save = transaction->request.save, .rank = rank},
                   copier->to->options.min_free_bytes, transaction->meter));
    struct failure result = {0};
    if (failure_keep(&result, packer_finish(copy->packer, move_chunks(copy))) == CKPT_OK)
        failure_keep(&result, confirm_reused(copy));
    const struct reuse *reuse = &copy->dedup.reuse;
    damage_forbid_reuse(copier->to, transaction->request.save, reuse->found_damaged.items,
                        reuse->found_damaged.count);
    TRY(failure_raise(&result));
    TRY(copy->unfinished ? commit_stage(copy) : finish_parts(copy));
    const struct save_request *request = &transaction->request;
    copier->cache.turn++;
    chunk_cache_clear(&copier->cache);
    chunk_cache_add_source(&copier->cache, request->description.run, &request->description.summary,
                           request->save);
    VEC_EACH (move, &copy->moves)
        if (chunk_move_has_arrived(move))
            chunk_cache_add_chunk(&copier->cache, request->save, move->chunk,
                                  cache_key(move->chunk));
    if (copier->reads_back)
        read_back_start(&copier->read_back, copier->to, &copier->cache);
    return CKPT_OK;
}

int copy_describe(struct save_request *request, const struct list_item *item,
                  const struct copy_options *options)
{
    request->purpose = options ? SAVE_FOR_COPY : SAVE_FOR_REPAIR;
    request->description = item->description;
    request->description.summary.claims_at_commit = false;
    request->replaced_save = options ? options->replaced_save : item->save;
    if (options) {
        struct summary *summary = &request->description.summary;
        *summary = options->as ? *options->as : *summary;

        request->description.run = options->run;
        summary->base_run = options->base_run;
        summary->lineage = uid_is_set(summary->lineage) ? summary->lineage : options->lineage;
        request->prunes = options->prunes;
        request->restores = options->restores;
        request->mirrored = options->seen;
    }
    TRY(random_fill(&request->save, sizeof request->save));
    request->save.bytes[0] = run_first_byte(request->description.run);
    return CKPT_OK;
}

static void begin_copy(struct copy *copy)
{
    dedup_init(&copy->dedup, &copy->copier->to->log, &copy->copier->cache,
               copy->transaction->meter);
    pthread_mutex_init(&copy->lock, NULL);
}

static void free_copy(struct copy *copy)
{
    pthread_mutex_destroy(&copy->lock);
    VEC_FREE(&copy->moves);
    VEC_FREE(&copy->reused);
    VEC_FREE(&copy->wanted);
    VEC_FREE(&copy->lost);
    dedup_free(&copy->dedup);
    manifest_reader_close(&copy->manifest);
    arena_free(&copy->arena);
}

static void leave_notes(const struct copy *copy, const struct failure *cause)
{
    struct part note = {
        .rank = copy->turn->rank, .status = cause->status, .message = cause->message};
    for (uint32_t rank = 0; copy->own_parts && rank < copy->manifest.root.part_count; rank++)
        note.rank = copy->own_parts[rank] ? rank : note.rank;
    if (note.rank < copy->item->description.summary.world_size) /* a smaller job's has no place */
        transaction_offer_part(copy->transaction, &note);
}

int copy_parts(struct transaction *transaction, struct copier *copier, const struct list_item *item,
               const struct copy_turn *turn)
{
    struct copy copy = {.copier = copier, .item = item, .transaction = transaction, .turn = turn};
    struct failure result = {0};
    begin_copy(&copy);
    if (failure_keep(&result, write_copy(&copy)) != CKPT_OK && turn->rank != 0 &&
        result.status != CKPT_ECANCELED)
        leave_notes(&copy, &result);
    free_copy(&copy);
    return failure_raise(&result);
}

static int copy_stage(bool *copied, bool *unfinished, struct copier *copier,
                      const struct list_item *item, const struct copy_options *options,
                      struct meter *meter)
{
    struct transaction transaction = {.store = copier->to, .meter = meter};
    struct copy copy = {.copier = copier, .item = item, .transaction = &transaction};
    transaction.request.arena = &copy.arena;
    TRY(copy_describe(&transaction.request, item, options));
    if (store_is_dry(copier->to))
        return dry_copy(copied, copier->from, copier->to, item, &transaction.request,
                        &copier->dry_chunks, meter);
    begin_copy(&copy);
    int rc = transaction_begin(&transaction, &copier->cache);
    if (rc == CKPT_OK && transaction.state == TRANSACTION_OPEN)
        rc = write_copy(&copy);
    rc = transaction_end(&transaction, rc);
    *unfinished = rc == CKPT_OK && copy.unfinished;
    *copied = transaction.state == TRANSACTION_COMMITTED && !copy.unfinished;
    transaction_free(&transaction);
    free_copy(&copy);
    return rc;
}

int copy_checkpoint(bool *copied, struct copier *copier, const struct list_item *item,
                    const struct copy_options *options, struct meter *meter)
{
    uint64_t total = meter->total_bytes, done = meter->done_bytes, reused = meter->reused_bytes;
    uint64_t sent_before = 0;
    *copied = false;
    for (;;) {
        int64_t started = clock_steady_ms();
        bool unfinished = false;
        int rc = copy_stage(copied, &unfinished, copier, item, options, meter);
        bool found_again = meter->reused_bytes - reused >= sent_before;
        meter->reused_bytes -= min_u64(sent_before, meter->reused_bytes - reused);
        if (!unfinished)
            return rc == CKPT_EEXISTS ? CKPT_OK : rc; /* another process copied it meanwhile */
        /* The next stage counts the whole checkpoint again. */
        sent_before = (meter->done_bytes - done) - (meter->reused_bytes - reused);
        meter->total_bytes = total;
        meter->done_bytes = done;
        meter->reused_bytes = reused;
        /* Where nothing can be reused, as in a store whose log is damaged, stages never end. */
        if (!found_again)
            copier->stage_bytes = UINT64_MAX;
        else if (clock_steady_ms() - started < SHORT_STAGE_MS)
            copier->stage_bytes *= 2;
    }
}
