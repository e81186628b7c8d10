/* Reading the manifest of the checkpoint before an import. */
#include "engine/save/import_bases.h"

#include "engine/pipeline/manifest_reader.h"
#include "engine/store/lookup.h"

static int add_base(void *cache, const struct stored_piece *piece, const struct chunk *chunk,
                    uint64_t local)
{
    chunk_cache_add_base(cache, chunk, chunk_position(&piece->entry, &piece->region, local));
    return CKPT_OK;
}

static void add_bases(ckpt_run *run, const struct list_item *item, const cancel_flag *cancel)
{
    struct manifest_reader manifest;
    chunk_cache_add_source(&run->cache, run->name, &item->description.summary, item->save);
    if (manifest_reader_open_whole(&manifest, run->store->storage, item->save, &item->root,
                                   cancel) == CKPT_OK)
        manifest_reader_each_row(&manifest, add_base, &run->cache);
    manifest_reader_close(&manifest);
}

void import_bases_find(ckpt_run *run, int64_t step, const cancel_flag *cancel)
{
    ckpt_list *list = NULL;
    const struct list_item *before = NULL;
    chunk_cache_clear(&run->cache);
    if (list_run(&list, run->store, run->name, 0, cancel) == CKPT_OK)
        VEC_EACH (item, &list->checkpoints)
            before = item->info.step < step && item->info.state == CKPT_STATE_LIVE ? item : before;
    if (before)
        add_bases(run, before, cancel);
    ckpt_list_free(list);
}
