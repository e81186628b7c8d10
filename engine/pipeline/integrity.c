#include "engine/pipeline/integrity.h"

#include "base/pool.h"
#include "engine/chunk/pack.h"
#include "engine/pipeline/reader.h"

struct integrity_check {
    struct storage *io;
    struct meter *progress;
    const struct map *suspects;
    struct pack_list packs;
    struct fetch_list first, rest;
};

static int check_pack(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct integrity_check *job = arg;
    struct pack_ref pack = job->packs.items[index];
    int rc = pack_check_index(job->io, pack, &job->progress->cancel);
    return rc == CKPT_OK ? rc : fail_within(rc, "%s", key_of_pack(pack.id).text);
}

static int want_chunk(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    (void)piece;
    struct integrity_check *job = arg;
    struct location place = chunk_location(row);
    struct fetch_list *wanted =
        map_get(job->suspects, &place, sizeof place) ? &job->first : &job->rest;
    return VEC_PUSH(wanted, (struct fetch){.row = row});
}

static int fail_at(void *arg, const struct fetch *wanted, struct location place)
{
    (void)arg;
    (void)wanted;
    return fail_within(CKPT_ECORRUPT, "%s", key_of_pack(place.pack).text);
}

static int check_manifest(struct integrity_check *job, const struct manifest_reader *stored,
                          unsigned threads)
{
    TRY(manifest_reader_list_packs(&job->packs, stored));
    TRY(parallel_for(job->packs.count, storage_traits(job->io)->concurrency, check_pack, job));
    TRY(manifest_reader_each_chunk(stored, want_chunk, job));
    struct read_request check = {.io = job->io,
                                 .progress = job->progress,
                                 .threads = threads,
                                 .by_address = true,
                                 .damaged = fail_at};
    TRY(reader_run(&check, &job->first));
    return reader_run(&check, &job->rest);
}

int integrity_check(const struct manifest_reader *stored, const struct map *suspects,
                    unsigned threads, struct meter *progress)
{
    struct integrity_check job = {.io = stored->io, .progress = progress, .suspects = suspects};
    int rc = check_manifest(&job, stored, threads);
    VEC_FREE(&job.packs);
    VEC_FREE(&job.first);
    VEC_FREE(&job.rest);
    return rc;
}
