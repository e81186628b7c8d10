#include "engine/store/read_back.h"

#include "engine/store/op.h"

/* Its thread may be stuck in storage for longer than its writer lives, so each has a reference. */
struct read_back {
    atomic_uint references;
    ckpt_store *store;
    ckpt_op *op;
    struct cached_chunk_list due;
    struct location_list bad;
};

static void release(struct read_back *taken)
{
    if (--taken->references > 0)
        return;
    VEC_FREE(&taken->due);
    VEC_FREE(&taken->bad);
    mem_free(taken);
}

static int run_read_back(ckpt_op *op, void *arg)
{
    struct read_back *taken = arg;
    return reuse_read_back(&taken->bad, taken->store->io, &taken->due, op_meter(op));
}

static void end_reading(void *arg)
{
    struct read_back *taken = arg;
    ckpt_store_close(taken->store);
    release(taken);
}

static int start(struct read_back *taken, ckpt_store *store, struct chunk_cache *seen)
{
    TRY(reuse_list_due(&taken->due, seen));
    if (taken->due.count == 0)
        return CKPT_OK;
    taken->references++;
    taken->store = store_retain(store);
    TRY(op_start(&taken->op, run_read_back, end_reading, taken));
    op_detach(taken->op, store->io);
    return CKPT_OK;
}

void read_back_start(struct read_back **out, ckpt_store *store, struct chunk_cache *seen)
{
    struct read_back *taken = mem_alloc(1, sizeof *taken);
    if (taken)
        taken->references = 1;
    if (!taken || start(taken, store, seen) != CKPT_OK)
        chunk_cache_clear(seen);
    *out = taken && taken->op ? taken : NULL;
    if (taken && !*out)
        release(taken);
}

int read_back_finish(struct read_back **taken, struct reuse *rule, const struct reuse_set *pass,
                     struct chunk_cache *seen)
{
    const struct read_back *last = *taken;
    if (!last)
        return CKPT_OK;
    op_join(last->op, CKPT_FOREVER);
    int rc = CKPT_OK;
    /* Once its checkpoint has been removed, what the sample missed may rightly be gone. */
    if (op_result(last->op) != CKPT_OK)
        chunk_cache_clear(seen);
    else if (reuse_set_shows_live(pass, last->due.items->save))
        rc = reuse_distrust(rule, &last->bad);
    read_back_cancel(taken);
    return rc;
}

void read_back_cancel(struct read_back **taken)
{
    if (!*taken)
        return;
    ckpt_op_cancel((*taken)->op);
    op_join((*taken)->op, CKPT_FOREVER);
    op_release((*taken)->op);
    release(*taken);
    *taken = NULL;
}
