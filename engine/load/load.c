/* Loads: each destination piece is intersected with the stored pieces of its tensor, chunk by
 * chunk. Only the parts and chunks that hold some of its bytes are read. */
#include "engine/load/internal.h"

#include "base/pool.h"
#include "engine/load/held.h"
#include "engine/store/catalog_sync.h"
#include "engine/store/damage.h"
#include "engine/sync/find_chunk.h"

#include <inttypes.h>
#include <unistd.h>

enum {
    DEFAULT_SPOOL_BYTES = 1 << 30
};

int ckpt_load_begin(ckpt_load **load, ckpt_checkpoint *checkpoint)
{
    REQUIRE(load);
    *load = NULL;
    TRY(checkpoint_check(checkpoint));
    *load = mem_alloc(1, sizeof **load);
    if (!*load)
        return CKPT_ENOMEM;
    (*load)->checkpoint = checkpoint_retain(checkpoint);
    pthread_mutex_init(&(*load)->lock, NULL);
    return CKPT_OK;
}

static void free_load(void *arg)
{
    ckpt_load *load = arg;
    pthread_mutex_destroy(&load->lock);
    VEC_FREE(&load->damaged);
    VEC_FREE(&load->lost);
    VEC_FREE(&load->wanted);
    VEC_FREE(&load->elsewhere);
    VEC_FREE(&load->targets);
    arena_free(&load->arena);
    to_device_shelve(load->to_device, &load->checkpoint->store->shelf);
    ckpt_checkpoint_close(load->checkpoint);
    mem_free(load);
}

void ckpt_load_discard(ckpt_load *load)
{
    if (load && load->checkpoint->store->owner == getpid())
        free_load(load);
}

static int add_target(ckpt_load *load, const ckpt_piece *given)
{
    ckpt_entry key = {.name = given->name,
                      .kind = given->kind,
                      .rank = given->flags & CKPT_PIECE_PER_RANK
                                  ? (int32_t)min_u64(given->rank, INT32_MAX)
                                  : CKPT_SHARED};
    struct target added = {
        .stored = root_find(&load->checkpoint->manifest.root, key.kind, key.name, key.rank)};
    if (!added.stored)
        return fail(CKPT_ENOTFOUND, "%s has no %s", list_item_label(load->checkpoint->item).text,
                    entry_label(&key).text);
    int rc =
        view_of_destination(&added.view, &added.region, &added.stored->entry, given, &load->arena);
    if (rc == CKPT_OK)
        rc = device_context_admit(&load->device_context, &added.view, given->device_stream);
    if (rc != CKPT_OK)
        return fail_within(rc, "%s", entry_label(&key).text);
    return added.region.size > 0 ? VEC_PUSH(&load->targets, added) : CKPT_OK;
}

int ckpt_load_add(ckpt_load *load, const ckpt_piece *pieces, size_t count)
{
    REQUIRE(load);
    TRY(checkpoint_check(load->checkpoint));
    for (size_t i = 0; i < count && load->refused.status == CKPT_OK; i++) {
        ckpt_piece piece;
        int rc = piece_read(&piece, pieces, i);
        failure_keep(&load->refused, rc == CKPT_OK ? add_target(load, &piece) : rc);
    }
    return failure_raise(&load->refused);
}

int load_mark_parts(bool **out, ckpt_load *load)
{
    TRY(failure_raise(&load->refused));
    bool *needed = *out =
        arena_alloc(&load->arena, load->checkpoint->manifest.root.part_count, sizeof *needed);
    if (!needed)
        return CKPT_ENOMEM;
    VEC_EACH (target, &load->targets) {
        struct tile_range near = root_tiles_near(target->stored, &target->region);
        for (const struct tile *tile = near.first; tile < near.end; tile++)
            needed[tile->rank] |=
                region_may_meet(&target->stored->entry, &target->region, &tile->region);
    }
    return CKPT_OK;
}

/* One that is bad here may be good where its place is. */
int load_read_own_parts(ckpt_load *load, bool *needed)
{
    struct manifest_reader *share = &load->checkpoint->spread.share;
    if (!share->parts || share->root.part_count != load->checkpoint->manifest.root.part_count)
        return CKPT_OK;
    int rc = manifest_reader_read_parts(share, needed, &load->meter->cancel);
    for (size_t part = 0; part < share->root.part_count; part++)
        needed[part] &= !share->parts[part];
    return rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

static int fail_out_of_reach(const ckpt_checkpoint *checkpoint)
{
    return fail(CKPT_EINVAL,
                "some of %s is only on another node's disk, so the ranks must load it together, "
                "with a communicator that has `exchange`",
                list_item_label(checkpoint->item).text);
}

struct part_fetch {
    ckpt_load *load;
    const bool *needed;
};

static int fetch_part(void *arg, unsigned worker, size_t part)
{
    (void)worker;
    const struct part_fetch *fetch = arg;
    ckpt_checkpoint *checkpoint = fetch->load->checkpoint;
    const struct part_place *place = &checkpoint->spread.places[part];
    if (!fetch->needed[part])
        return CKPT_OK;
    if (place->server != RELAY_REMOTE)
        return fail_out_of_reach(checkpoint);
    return manifest_reader_fetch_part(&checkpoint->manifest, checkpoint->run->mirror_store->storage,
                                      place->save, (uint32_t)part, &fetch->load->meter->cancel);
}

int load_read_other_parts(ckpt_load *load, const bool *needed)
{
    ckpt_checkpoint *checkpoint = load->checkpoint;
    if (!checkpoint_is_spread(checkpoint))
        return checkpoint_read_parts(checkpoint, needed, &load->meter->cancel);
    return parallel_for(checkpoint->manifest.root.part_count, MOST_TRANSFERS, fetch_part,
                        &(struct part_fetch){load, needed});
}

static int want_chunks(struct fetch_list *wanted, struct piece_pair *pair)
{
    const struct stored_piece *piece = pair->from;
    struct walker from, to;
    walker_init(&from, &piece->entry, &piece->region);
    walker_init(&to, &piece->entry, &pair->target->region);
    uint64_t local = 0;
    for (size_t i = 0; i < piece->chunk_count; local += piece->chunks[i++].raw_size) {
        const struct chunk *chunk = &piece->chunks[i];
        struct overlap overlap = overlap_begin(&from, local, chunk->raw_size, &to);
        if (overlap_next(&overlap))
            TRY(VEC_PUSH(wanted, (struct fetch){.chunk = chunk, .context = pair, .local = local}));
    }
    return CKPT_OK;
}

static int plan_target(ckpt_load *load, const struct target *target)
{
    const struct root_entry *stored = target->stored;
    struct tile_range near = root_tiles_near(stored, &target->region);
    for (const struct tile *tile = near.first; tile < near.end; tile++) {
        if (!region_may_meet(&stored->entry, &target->region, &tile->region))
            continue;
        struct piece_pair *pair = arena_alloc(&load->arena, 1, sizeof *pair);
        if (!pair)
            return CKPT_ENOMEM;
        *pair = (struct piece_pair){.target = target, .part = tile->rank};
        const ckpt_checkpoint *checkpoint = load->checkpoint;
        const struct manifest_reader *share = &checkpoint->spread.share;
        bool is_own = tile->rank < share->root.part_count && share->parts[tile->rank];
        TRY(manifest_reader_piece(&pair->from, is_own ? share : &checkpoint->manifest, stored,
                                  tile));
        TRY(want_chunks(
            is_own || !checkpoint_is_spread(checkpoint) ? &load->wanted : &load->elsewhere, pair));
    }
    load->meter->total_bytes += target->region.size;
    return CKPT_OK;
}

int load_plan(ckpt_load *load)
{
    VEC_EACH (target, &load->targets)
        TRY(plan_target(load, target));
    TRY(load->judges ? held_judge(load, &load->wanted) : CKPT_OK);
    return load->judges ? held_judge(load, &load->elsewhere) : CKPT_OK;
}

int load_deliver(ckpt_load *load, const struct fetch *fetch, const uint8_t *raw)
{
    if (load->prefetches)
        return CKPT_OK;
    if (load->judges)
        held_note(load, fetch, raw);
    const struct piece_pair *pair = fetch->context;
    struct walker from, to;
    walker_init(&from, &pair->from->entry, &pair->from->region);
    walker_init(&to, &pair->from->entry, &pair->target->region);
    struct overlap overlap = overlap_begin(&from, fetch->local, fetch->chunk->raw_size, &to);
    return deliver_overlap(load->to_device, &pair->target->view, &overlap, raw, fetch->local,
                           load->meter);
}

static int take_chunk(void *load, const struct fetch *fetch, const uint8_t *stored,
                      const uint8_t *raw)
{
    (void)stored;
    return load_deliver(load, fetch, raw);
}

static int fail_at(const struct fetch *fetch, struct pack_id pack)
{
    const struct piece_pair *pair = fetch->context;
    return fail_within(CKPT_ECORRUPT, "%s: %s", entry_label(&pair->from->entry).text,
                       key_of_pack(pack).text);
}

/* The other store that may have a checkpoint's chunks. */
static ckpt_store *mirror_of(const ckpt_checkpoint *checkpoint)
{
    ckpt_store *remote = checkpoint->run ? checkpoint->run->mirror_store : NULL;
    return remote == checkpoint->store ? NULL : remote;
}

int load_note_lost(ckpt_load *load, const struct fetch *fetch, struct pack_id pack)
{
    pthread_mutex_lock(&load->lock);
    int rc = mirror_of(load->checkpoint) ? VEC_PUSH(&load->lost, *fetch) : fail_at(fetch, pack);
    pthread_mutex_unlock(&load->lock);
    return rc;
}

static int note_damage(void *arg, const struct fetch *fetch, struct location location)
{
    ckpt_load *load = arg;
    pthread_mutex_lock(&load->lock);
    int rc = VEC_PUSH(&load->damaged, location);
    pthread_mutex_unlock(&load->lock);
    return rc == CKPT_OK ? load_note_lost(load, fetch, location.pack) : rc;
}

static int fail_in_mirror(void *arg, const struct fetch *fetch, struct location location)
{
    (void)arg;
    return fail_within(fail_at(fetch, location.pack), "the mirror");
}

struct mirror_read {
    ckpt_load *load;
    ckpt_store *remote;
    struct catalog *catalog;
    struct scratch scratches[MAX_THREADS];
};

/* Of a chain, only some links may be damaged here. */
static int read_link_anywhere(const struct link_source *source, const struct chunk *stored)
{
    const struct mirror_read *read = source->arg;
    struct chunk chunk = *stored;
    int rc = link_from_storage(source, stored);
    return rc == CKPT_ECORRUPT
               ? find_chunk(&chunk, read->remote, read->catalog, source->scratch, source->meter)
               : rc;
}

static int read_chunk_from_mirror(void *arg, unsigned worker, size_t index)
{
    struct mirror_read *read = arg;
    ckpt_load *load = read->load;
    const struct fetch *fetch = &load->lost.items[index];
    struct scratch *scratch = &read->scratches[worker];
    TRY(pages_reserve(&scratch->raw, CHUNK_BYTES));
    int rc =
        chain_read_one(scratch->raw.data, fetch->chunk,
                       &(struct link_source){read_link_anywhere, load->checkpoint->store->storage,
                                             scratch, load->meter, read});
    if (rc == CKPT_OK)
        return load_deliver(load, fetch, scratch->raw.data);
    if (rc != CKPT_ECORRUPT)
        return fail_within(rc, "a chunk is damaged, and the mirror cannot be read");
    ckpt_error_set(CKPT_ECORRUPT, "a chunk is damaged, and the mirror has no good copy");
    return fail_at(fetch, chunk_link(fetch->chunk, 0)->pack.id);
}

static int read_from_mirror(ckpt_load *load)
{
    ckpt_checkpoint *checkpoint = load->checkpoint;
    struct mirror_read read = {.load = load, .remote = mirror_of(checkpoint)};
    struct catalog *spare;
    int rc = catalog_sync_complete(&read.catalog, &spare, read.remote, CATALOG_SYNC_CHUNKS);
    if (rc == CKPT_OK)
        rc = parallel_for(
            load->lost.count,
            (unsigned)min_u64(storage_traits(read.remote->storage)->concurrency, MAX_THREADS),
            read_chunk_from_mirror, &read);
    for (size_t i = 0; i < COUNT_OF(read.scratches); i++)
        scratch_free(&read.scratches[i]);
    catalog_free(spare);
    TRY(rc);
    /* The checkpoint stays unmarked, since it loads; the locations are barred from reuse. */
    if (load->damaged.count > 0)
        damage_report(checkpoint->store, checkpoint_stored_item(checkpoint), load->damaged.items,
                      load->damaged.count, false);
    store_warn(checkpoint->store,
               "%zu damaged chunks of %s were read from the mirror: `chunkpoint repair --from` "
               "mends the store",
               load->lost.count, list_item_label(checkpoint->item).text);
    return CKPT_OK;
}

struct read_request load_request(ckpt_load *load)
{
    const ckpt_store *store = load->checkpoint->store;
    return (struct read_request){.storage = store->storage,
                                 .meter = load->meter,
                                 .threads = store_threads(store),
                                 .spool = load->checkpoint->spool,
                                 .fills_spool = load->prefetches,
                                 .take = take_chunk,
                                 .damaged = note_damage,
                                 .recall = held_recall,
                                 .arg = load};
}

static int read_chunks(ckpt_load *load)
{
    ckpt_checkpoint *checkpoint = load->checkpoint;
    struct read_request request = load_request(load);
    TRY(chains_read(&request, &load->wanted));
    VEC_EACH (fetch, &load->elsewhere)
        if (checkpoint->spread.places[((const struct piece_pair *)fetch->context)->part].server !=
            RELAY_REMOTE)
            return fail_out_of_reach(checkpoint);
    if (load->elsewhere.count > 0) {
        request.storage = checkpoint->run->mirror_store->storage;
        request.damaged = fail_in_mirror;
        TRY(chains_read(&request, &load->elsewhere));
    }
    return load->lost.count > 0 ? read_from_mirror(load) : CKPT_OK;
}

void load_remember(const ckpt_checkpoint *checkpoint, struct uid source, const struct fetch *fetch)
{
    const struct stored_piece *piece = ((const struct piece_pair *)fetch->context)->from;
    if (fetch->held_links == 0) /* or its base has not been read */
        chunk_cache_add_chunk(&checkpoint->run->cache, source, fetch->chunk,
                              chunk_position(&piece->entry, &piece->region, fetch->local));
}

int load_finish(ckpt_load *load, int status)
{
    ckpt_checkpoint *checkpoint = load->checkpoint;
    int rc = to_device_finish(load->to_device, status == CKPT_OK ? read_chunks(load) : status);
    checkpoint->read_bytes += load->meter->read_bytes;
    if (rc == CKPT_ECORRUPT && load->damaged.count > 0)
        return damage_report(checkpoint->store, checkpoint_stored_item(checkpoint),
                             load->damaged.items, load->damaged.count, true);
    if (rc != CKPT_OK || !checkpoint->run || load->wanted.count == 0)
        return rc;
    struct uid source =
        load->damaged.count == 0 ? checkpoint_stored_item(checkpoint)->save : (struct uid){0};
    VEC_EACH (fetch, &load->wanted)
        load_remember(checkpoint, source, fetch);
    return CKPT_OK;
}

int load_fill(ckpt_load *load, struct meter *meter)
{
    bool *needed;
    load->meter = meter;
    TRY(load_mark_parts(&needed, load));
    TRY(load_read_own_parts(load, needed));
    TRY(load_read_other_parts(load, needed));
    TRY(load_plan(load));
    return load_finish(load, CKPT_OK);
}

static int fill_targets(ckpt_op *op, void *arg)
{
    return load_fill(arg, op_meter(op));
}

static int make_spool(ckpt_checkpoint *checkpoint)
{
    uint64_t budget = checkpoint->store->options.staging_bytes;
    struct spool *made, *none = NULL;
    TRY(spool_new(&made, budget ? budget : DEFAULT_SPOOL_BYTES));
    if (!atomic_compare_exchange_strong(&checkpoint->spool, &none, made))
        spool_free(made);
    return CKPT_OK;
}

static int submit(ckpt_op **op, ckpt_load *load, bool prefetches)
{
    if (op)
        *op = NULL;
    REQUIRE(load);
    TRY(checkpoint_check(load->checkpoint));
    int rc = op ? failure_raise(&load->refused) : fail(CKPT_EINVAL, "`op` is NULL");
    ckpt_store *store = load->checkpoint->store;
    load->judges = !load->checkpoint->is_resumed;
    load->prefetches = prefetches;
    if (rc == CKPT_OK && prefetches)
        rc = make_spool(load->checkpoint);
    if (rc == CKPT_OK)
        rc = to_device_begin(&load->to_device, &store->shelf, &load->device_context,
                             store->options.timeout_ms);
    if (rc == CKPT_OK)
        return op_start(op, fill_targets, free_load, load);
    free_load(load);
    return rc;
}

int ckpt_load_submit(ckpt_op **op, ckpt_load *load)
{
    return submit(op, load, false);
}

int ckpt_load_prefetch(ckpt_op **op, ckpt_load *load)
{
    return submit(op, load, true);
}

int load_and_wait(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count,
                  bool prefetches)
{
    ckpt_load *load;
    TRY(ckpt_load_begin(&load, checkpoint));
    ckpt_load_add(load, pieces, count); /* submitting returns its failure */
    ckpt_op *op;
    TRY(submit(&op, load, prefetches));
    int rc = ckpt_op_wait(op, CKPT_FOREVER);
    ckpt_op_close(op);
    return rc;
}

int ckpt_checkpoint_load(ckpt_checkpoint *checkpoint, const ckpt_piece *pieces, size_t count)
{
    return load_and_wait(checkpoint, pieces, count, false);
}

int load_run_inline(ckpt_load *load, ckpt_op *op)
{
    int rc = fill_targets(op, load);
    free_load(load);
    return rc;
}
