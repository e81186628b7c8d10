/* Checking a manifest's packs by their indexes, and its chunks by reading every one. */
#include "engine/pipeline/integrity.h"

#include "base/pool.h"
#include "engine/chunk/pack.h"
#include "engine/pipeline/chains.h"

struct integrity_check {
    struct storage *storage;
    struct meter *meter;
    const struct map *suspects;
    struct pack_list packs;
    struct fetch_list first, rest;
};

static int check_pack(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    const struct integrity_check *check = arg;
    struct pack_ref pack = check->packs.items[index];
    int rc = pack_check_index(check->storage, pack, &check->meter->cancel);
    return rc == CKPT_OK ? rc : fail_within(rc, "%s", key_of_pack(pack.id).text);
}

static int want_chunk(void *arg, const struct stored_piece *piece, const struct chunk *chunk,
                      uint64_t local)
{
    (void)piece, (void)local;
    struct integrity_check *check = arg;
    bool is_suspect = false;
    for (size_t link = 0; link < chunk_link_count(chunk); link++) {
        struct location location = chunk_location(chunk_link(chunk, link));
        is_suspect |= map_get(check->suspects, &location, sizeof location) != NULL;
    }
    return VEC_PUSH(is_suspect ? &check->first : &check->rest, (struct fetch){.chunk = chunk});
}

static int fail_at(void *arg, const struct fetch *fetch, struct location location)
{
    (void)arg;
    (void)fetch;
    return fail_within(CKPT_ECORRUPT, "%s", key_of_pack(location.pack).text);
}

static int check_manifest(struct integrity_check *integrity_check,
                          const struct manifest_reader *manifest, unsigned threads)
{
    TRY(manifest_reader_list_packs(&integrity_check->packs, manifest));
    TRY(parallel_for(integrity_check->packs.count,
                     storage_traits(integrity_check->storage)->concurrency, check_pack,
                     integrity_check));
    TRY(manifest_reader_each_row(manifest, want_chunk, integrity_check));
    struct read_request check = {.storage = integrity_check->storage,
                                 .meter = integrity_check->meter,
                                 .threads = threads,
                                 .check_sha256 = true,
                                 .damaged = fail_at};
    TRY(chains_read(&check, &integrity_check->first));
    return chains_read(&check, &integrity_check->rest);
}

int integrity_check(const struct manifest_reader *manifest, const struct map *suspects,
                    unsigned threads, struct meter *meter)
{
    struct integrity_check check = {
        .storage = manifest->storage, .meter = meter, .suspects = suspects};
    int rc = check_manifest(&check, manifest, threads);
    VEC_FREE(&check.packs);
    VEC_FREE(&check.first);
    VEC_FREE(&check.rest);
    return rc;
}
