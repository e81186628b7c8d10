#include "engine/pipeline/integrity.h"

#include "base/pool.h"
#include "engine/chunk/pack.h"
#include "engine/pipeline/reader.h"

struct examination {
    struct storage *io;
    struct meter *progress;
    const struct map *suspects;
    struct pack_list packs;
    struct fetch_list first, rest;
};

static int check_pack(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct examination *job = arg;
    struct pack_ref pack = job->packs.items[index];
    int rc = pack_check_index(job->io, pack, &job->progress->cancel);
    return rc == CKPT_OK ? rc : fail_within(rc, "%s", key_of_pack(pack.id).text);
}

static int want_chunk(void *arg, const struct stored_piece *piece, struct chunk *row)
{
    (void)piece;
    struct examination *job = arg;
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

static int examine(struct examination *job, const struct contents *stored, unsigned threads)
{
    TRY(contents_list_packs(&job->packs, stored));
    TRY(parallel_for(job->packs.count, storage_traits(job->io)->concurrency, check_pack, job));
    TRY(contents_each_chunk(stored, want_chunk, job));
    struct reading check = {.io = job->io,
                            .progress = job->progress,
                            .threads = threads,
                            .by_address = true,
                            .damaged = fail_at};
    TRY(reader_run(&check, &job->first));
    return reader_run(&check, &job->rest);
}

int soundness_check(const struct contents *stored, const struct map *suspects, unsigned threads,
                    struct meter *progress)
{
    struct examination job = {.io = stored->io, .progress = progress, .suspects = suspects};
    int rc = examine(&job, stored, threads);
    VEC_FREE(&job.packs);
    VEC_FREE(&job.first);
    VEC_FREE(&job.rest);
    return rc;
}
