/* Finding the checkpoints that use newly damaged chunks, and rewriting those that a save can
 * repair. */
#include "engine/repair/after_save.h"

#include "engine/pipeline/manifest_reader.h"
#include "engine/sync/copy.h"

struct save_repair {
    ckpt_store *store;
    struct map *tried;
    const cancel_flag *cancel;
    struct map locations, packs; /* the damage that is new, and the packs that it is in */
    ckpt_list *users;            /* of those packs */
    struct map good;             /* the save's chunks, by checksum and by id */
    bool can_help;
};

static int add_if_user(struct save_repair *repair, const struct run_state *run,
                       const struct checkpoint_state *checkpoint)
{
    const struct pack_references *references = &checkpoint->references;
    for (size_t i = 0; checkpoint_exists(checkpoint) && i < references->pack_count; i++)
        if (map_get(&repair->packs, &references->packs[i].id, sizeof(struct pack_id)))
            return list_add(repair->users, run, checkpoint);
    return CKPT_OK;
}

static int look_for_users(void *arg, struct state *state)
{
    struct save_repair *repair = arg;
    VEC_EACH (location, &state->damaged) {
        if (map_get(repair->tried, location, sizeof *location))
            continue;
        TRY(map_mark(repair->tried, location, sizeof *location));
        TRY(map_mark(&repair->locations, location, sizeof *location));
        TRY(map_mark(&repair->packs, &location->pack, sizeof location->pack));
    }
    if (!repair->packs.nodes || state->broken_at != 0)
        return CKPT_OK;
    TRY(list_new(&repair->users));
    TRY(state_open_all(state));
    VEC_EACH (slot, &state->runs)
        VEC_EACH (checkpoint, &(*slot)->run.checkpoints)
            TRY(add_if_user(repair, &(*slot)->run, checkpoint));
    return CKPT_OK;
}

static bool is_damaged(const struct save_repair *repair, const struct chunk *chunk)
{
    struct location location = chunk_location(chunk), whole = {chunk->pack.id, WHOLE_PACK};
    return map_get(&repair->locations, &location, sizeof location) ||
           map_get(&repair->locations, &whole, sizeof whole);
}

static int note_good(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    (void)piece;
    struct save_repair *repair = arg;
    if (is_damaged(repair, chunk))
        return CKPT_OK;
    TRY(map_mark(&repair->good, &chunk->check, sizeof chunk->check));
    return map_mark(&repair->good, &chunk->id, sizeof chunk->id);
}

static int note_if_replaceable(void *arg, const struct stored_piece *piece, struct chunk *chunk)
{
    (void)piece;
    struct save_repair *repair = arg;
    repair->can_help |=
        is_damaged(repair, chunk) &&
        (chunk_has_sha256(chunk) ? map_get(&repair->good, &chunk->check, sizeof chunk->check)
                                 : map_get(&repair->good, &chunk->id, sizeof chunk->id));
    return CKPT_OK;
}

static int each_chunk_of(struct save_repair *repair, struct uid save, chunk_visit_fn visit)
{
    struct manifest_reader manifest;
    int rc =
        manifest_reader_open_whole(&manifest, repair->store->storage, save, NULL, repair->cancel);
    if (rc == CKPT_OK)
        rc = manifest_reader_each_chunk(&manifest, visit, repair);
    manifest_reader_close(&manifest);
    return rc;
}

static int repair_users(struct save_repair *repair, struct uid save)
{
    TRY(each_chunk_of(repair, save, note_good));
    struct copier copier;
    copier_init(&copier, repair->store, repair->store, NULL);
    int rc = CKPT_OK;
    for (size_t i = repair->users->checkpoints.count; rc == CKPT_OK && i-- > 0;) {
        const struct list_item *item = &repair->users->checkpoints.items[i];
        repair->can_help = false;
        rc = each_chunk_of(repair, item->save, note_if_replaceable);
        if (rc == CKPT_OK && repair->can_help)
            rc = copy_checkpoint(&(bool){false}, &copier, item, NULL, &(struct meter){0});
        if (rc == CKPT_ECORRUPT || rc == CKPT_ECONFLICT || rc == CKPT_ENOTFOUND)
            rc = CKPT_OK; /* these concern that checkpoint alone */
    }
    copier_free(&copier);
    return rc;
}

void repair_after_save(ckpt_store *store, struct uid save, struct map *tried,
                       const struct meter *saving)
{
    struct save_repair repair = {.store = store, .tried = tried, .cancel = &saving->cancel};
    int rc = log_look_from(&store->log, 0, look_for_users, &repair, repair.cancel);
    if (rc == CKPT_OK && ckpt_list_count(repair.users) > 0 &&
        repair_users(&repair, save) != CKPT_OK)
        store_warn(store, "older checkpoints are left for `chunkpoint repair` to mend: %s",
                   ckpt_error_message());
    ckpt_list_free(repair.users);
    map_free(&repair.locations);
    map_free(&repair.packs);
    map_free(&repair.good);
}
