#include "engine/pipeline/workspace.h"

enum {
    PACK_BYTES = 32 << 20,
    BOOKKEEPING_BYTES = 32 << 20,
    SCRATCH_BYTES = 6 << 20, /* what one thread's scratch comes to at most, with its coder */
    /* One is filled for each of the packer's three lanes, while another is written. */
    FEWEST_PACK_BUFFERS = 4
};

int scratch_coder(struct coder **codec, struct scratch *own)
{
    if (!own->codec)
        TRY(coder_new(&own->codec));
    *codec = own->codec;
    return CKPT_OK;
}

void scratch_free(struct scratch *own)
{
    coder_free(own->codec);
    own->codec = NULL;
    pages_free(&own->stored);
    pages_free(&own->decoded);
    pages_free(&own->raw);
}

void workspace_init(struct workspace *space, uint64_t budget, unsigned threads,
                    const ckpt_backend_traits *traits)
{
    *space = (struct workspace){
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
    space->threads = (unsigned)max_u64(1, min_u64(threads, budget / 4 / SCRATCH_BYTES));
    space->pack_bytes = max_u64(CHUNK_BYTES + 64 * KIB, min_u64(PACK_BYTES, budget / 16));
    space->pack_buffers = (unsigned)max_u64(
        FEWEST_PACK_BUFFERS, min_u64(space->pack_buffers, budget / 4 / space->pack_bytes));
    space->ring_limit =
        budget - (size_t)space->threads * SCRATCH_BYTES - space->pack_buffers * space->pack_bytes;
}

void workspace_free(struct workspace *space)
{
    pages_free(&space->ring);
    for (size_t i = 0; i < COUNT_OF(space->packs); i++)
        pages_free(&space->packs[i]);
    for (size_t i = 0; i < COUNT_OF(space->scratches); i++)
        scratch_free(&space->scratches[i]);
}
