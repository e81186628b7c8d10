/* Dividing a memory budget between threads, pack buffers and the staging ring. */
#include "engine/pipeline/workspace.h"

enum {
    PACK_BYTES = 32 << 20,
    BOOKKEEPING_BYTES = 32 << 20,
    SCRATCH_BYTES = 6 << 20, /* what one thread's scratch comes to at most, with its coder */
    /* One is filled for each of the packer's pack classes. */
    FEWEST_PACK_BUFFERS = 4
};

int scratch_coder(struct coder **coder, struct scratch *scratch)
{
    if (!scratch->coder)
        TRY(coder_new(&scratch->coder));
    *coder = scratch->coder;
    return CKPT_OK;
}

void scratch_free(struct scratch *scratch)
{
    coder_free(scratch->coder);
    scratch->coder = NULL;
    pages_free(&scratch->stored);
    pages_free(&scratch->decoded);
    pages_free(&scratch->raw);
    pages_free(&scratch->base);
}

void workspace_init(struct workspace *workspace, uint64_t budget, unsigned threads,
                    const ckpt_backend_traits *traits)
{
    *workspace = (struct workspace){
        .threads = threads,
        .pack_buffers = (unsigned)min_u64(traits->concurrency + 3, MAX_PACK_BUFFERS),
        .pack_bytes = PACK_BYTES,
        .ring_limit = SIZE_MAX,
    };
    if (budget == 0)
        return;
    /* Chunk tables, the catalog and thread stacks take their share first. Then about a quarter each
     * goes to threads and packs, and the rest to staged chunks. */
    budget -= min_u64(budget / 8, BOOKKEEPING_BYTES);
    workspace->threads = (unsigned)max_u64(1, min_u64(threads, budget / 4 / SCRATCH_BYTES));
    workspace->pack_bytes = max_u64(CHUNK_BYTES + 64 * KIB, min_u64(PACK_BYTES, budget / 16));
    workspace->pack_buffers = (unsigned)max_u64(
        FEWEST_PACK_BUFFERS, min_u64(workspace->pack_buffers, budget / 4 / workspace->pack_bytes));
    workspace->ring_limit = budget - (size_t)workspace->threads * SCRATCH_BYTES -
                            workspace->pack_buffers * workspace->pack_bytes;
}

void workspace_make_room_for_deltas(struct workspace *workspace)
{
    unsigned given = (workspace->pack_buffers + 1 - FEWEST_PACK_BUFFERS) / 2;
    workspace->pack_buffers -= given;
    workspace->delta_bytes = given * workspace->pack_bytes;
}

void workspace_free(struct workspace *workspace)
{
    pages_free(&workspace->ring);
    pages_free(&workspace->deltas);
    for (size_t i = 0; i < COUNT_OF(workspace->packs); i++)
        pages_free(&workspace->packs[i]);
    for (size_t i = 0; i < COUNT_OF(workspace->scratches); i++)
        scratch_free(&workspace->scratches[i]);
}
