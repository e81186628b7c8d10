#include "engine/repair/after_save.h"

#include "engine/pipeline/manifest_reader.h"
#include "engine/sync/copy.h"

struct save_repair {
    ckpt_store *store;
    struct map *tried;
    const cancel_flag *cancel;
    struct map places, packs; /* the damage that is new, and the packs that it is in */
    ckpt_list *users;         /* of those packs */
    struct map good;          /* the addresses of the save's chunks */
    bool can_help;
};

static int add_if_user(struct save_repair *job, const struct run_state *run,
                       const struct checkpoint_state *saved)
{
    const struct pack_references *held = &saved->held;
    for (size_t i = 0; checkpoint_exists(saved) && i < held->pack_count; i++)
        if (map_get(&job->packs, &held->packs[i].id, sizeof(struct pack_id)))
            return list_add(job->users, run, saved);
    return CKPT_OK;
}

static int look_for_users(void *arg, struct state *now)
{
    struct save_repair *job = arg;
    VEC_EACH (place, &now->damaged) {
        if (map_get(job->tried, place, sizeof *place))
            continue;
        TRY(map_mark(job->tried, place, sizeof *place));
        TRY(map_mark(&job->places, place, sizeof *place));
        TRY(map_mark(&job->packs, &place->pack, sizeof place->pack));
    }
    if (!job->packs.nodes || now->broken_at != 0)
        return CKPT_OK;
    TRY(list_new(&job->users));
    TRY(state_open_all(now));
    VEC_EACH (slot, &now->runs)
        VEC_EACH (saved, &(*slot)->run.checkpoints)
            TRY(add_if_user(job, &(*slot)->run, saved));
    return CKPT_OK;
}

static bool is_damaged(const struct save_repair *job, const struct chunk *row)
{
    struct location place = chunk_location(row), whole = {row->pack.id, WHOLE_PACK};
    return map_get(&job->places, &place, sizeof place) ||
           map_get(&job->places, &whole, sizeof whole);
}

static int note_good(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    (void)piece;
    struct save_repair *job = arg;
    return is_damaged(job, row) ? CKPT_OK
                                : map_mark(&job->good, &row->address, sizeof row->address);
}

static int note_if_replaceable(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    (void)piece;
    struct save_repair *job = arg;
    job->can_help |=
        is_damaged(job, row) && map_get(&job->good, &row->address, sizeof row->address);
    return CKPT_OK;
}

static int each_chunk_of(struct save_repair *job, struct uid save, chunk_visit_fn visit)
{
    struct manifest_reader stored;
    int rc = manifest_reader_open_whole(&stored, job->store->io, save, NULL, job->cancel);
    if (rc == CKPT_OK)
        rc = manifest_reader_each_chunk(&stored, visit, job);
    manifest_reader_close(&stored);
    return rc;
}

static int repair_users(struct save_repair *job, struct uid save)
{
    TRY(each_chunk_of(job, save, note_good));
    struct copier tool;
    copier_init(&tool, job->store, job->store, NULL);
    int rc = CKPT_OK;
    for (size_t i = job->users->checkpoints.count; rc == CKPT_OK && i-- > 0;) {
        const struct list_item *one = &job->users->checkpoints.items[i];
        job->can_help = false;
        rc = each_chunk_of(job, one->save, note_if_replaceable);
        if (rc == CKPT_OK && job->can_help)
            rc = copy_checkpoint(&(bool){false}, &tool, one, NULL, &(struct meter){0});
        if (rc == CKPT_ECORRUPT || rc == CKPT_ECONFLICT || rc == CKPT_ENOTFOUND)
            rc = CKPT_OK; /* these concern that checkpoint alone */
    }
    copier_free(&tool);
    return rc;
}

void repair_after_save(ckpt_store *store, struct uid save, struct map *tried,
                       const struct meter *saving)
{
    struct save_repair job = {.store = store, .tried = tried, .cancel = &saving->cancel};
    int rc = log_look_from(&store->log, 0, look_for_users, &job, job.cancel);
    if (rc == CKPT_OK && ckpt_list_count(job.users) > 0 && repair_users(&job, save) != CKPT_OK)
        store_warn(store, "older checkpoints are left for `chunkpoint repair` to mend: %s",
                   ckpt_error_message());
    ckpt_list_free(job.users);
    map_free(&job.places);
    map_free(&job.packs);
    map_free(&job.good);
}
