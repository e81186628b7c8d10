/* Running a read-back as a background operation. */
#include "engine/store/read_back.h"

#include "engine/store/op.h"

/* Its thread may be stuck in storage for longer than its writer lives, so each has a reference. */
struct read_back {
    atomic_uint references;
    ckpt_store *store;
    ckpt_op *op;
    struct cached_chunk_list due;
    struct location_list damaged;
};

static void release(struct read_back *read_back)
{
    if (--read_back->references > 0)
        return;
    VEC_FREE(&read_back->due);
    VEC_FREE(&read_back->damaged);
    mem_free(read_back);
}

static int run_read_back(ckpt_op *op, void *arg)
{
    struct read_back *read_back = arg;
    return reuse_read_back(&read_back->damaged, read_back->store->storage, &read_back->due,
                           op_meter(op));
}

static void end_reading(void *arg)
{
    struct read_back *read_back = arg;
    ckpt_store_close(read_back->store);
    release(read_back);
}

static int start(struct read_back *read_back, ckpt_store *store, struct chunk_cache *cache)
{
    TRY(reuse_list_due(&read_back->due, cache));
    if (read_back->due.count == 0)
        return CKPT_OK;
    read_back->references++;
    read_back->store = store_retain(store);
    TRY(op_start(&read_back->op, run_read_back, end_reading, read_back));
    op_detach(read_back->op, store->storage);
    return CKPT_OK;
}

void read_back_start(struct read_back **out, ckpt_store *store, struct chunk_cache *cache)
{
    struct read_back *read_back = mem_alloc(1, sizeof *read_back);
    if (read_back)
        read_back->references = 1;
    if (!read_back || start(read_back, store, cache) != CKPT_OK)
        chunk_cache_drop_sources(cache);
    *out = read_back && read_back->op ? read_back : NULL;
    if (read_back && !*out)
        release(read_back);
}

int read_back_finish(struct read_back **read_back, struct reuse *reuse,
                     const struct reuse_set *reuse_set, struct chunk_cache *cache)
{
    const struct read_back *last = *read_back;
    if (!last)
        return CKPT_OK;
    op_join(last->op, CKPT_FOREVER);
    int rc = CKPT_OK;
    /* Once its checkpoint has been removed, what the read-back did not find may rightly be gone. */
    if (op_result(last->op) != CKPT_OK)
        chunk_cache_drop_sources(cache);
    else if (reuse_set_shows_live(reuse_set, last->due.items->save))
        rc = reuse_distrust(reuse, &last->damaged);
    read_back_cancel(read_back);
    return rc;
}

void read_back_cancel(struct read_back **read_back)
{
    if (!*read_back)
        return;
    ckpt_op_cancel((*read_back)->op);
    op_join((*read_back)->op, CKPT_FOREVER);
    op_release((*read_back)->op);
    release(*read_back);
    *read_back = NULL;
}
