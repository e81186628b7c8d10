/* Encoders that write straight into packs, several at once. */
#include "tests/support/upkeep.h"

#include <string.h>

/* Exponents that tiers suit. The first chunk's lowest bytes are zero but for one that no sample
 * sees, so its tiers fail half way, and the last chunk is its twin. */
static ckpt_piece weights(size_t size)
{
    ckpt_piece piece = fixture_tensor("w", size, 1);
    int64_t *shape = fixture_alloc(sizeof *shape);
    uint32_t *words = (uint32_t *)piece.data;
    *shape = (int64_t)(size / sizeof *words);
    for (int64_t i = 0; i < *shape; i++) {
        uint32_t exponent = 120 - (uint32_t)__builtin_ctz(words[i] >> 8 | 1 << 20);
        words[i] = (words[i] & ((size_t)i < MIB / 4 ? 0x807fff00 : 0x807fffff)) | exponent << 23;
    }
    words[MIB / 8 - 1] |= 1;
    memcpy((uint8_t *)words + size - MIB, words, MIB);
    piece.dtype = CKPT_F32;
    piece.shape = shape;
    return piece;
}

static void save_and_check(ckpt_store_options options)
{
    fixture_in_memory();
    ckpt_store *store = fixture_store_with("store", options);
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece pieces[] = {weights(48 * MIB), fixture_tensor("noise", 3 * MIB, 2),
                           fixture_tensor("small", KIB, 3)};
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, pieces, COUNT_OF(pieces)));
    ckpt_progress done = fixture_progress(op);
    cr_assert_eq(done.reused_bytes, MIB);
    cr_assert_lt(done.written_bytes, 43 * MIB);
    expect_ok(fixture_compare(store, "run", pieces, COUNT_OF(pieces)));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    expect_whole_and_clean("store");
}

Test(packer, more_encoders_than_open_packs_leave_no_gap_and_lose_no_chunk)
{
    save_and_check((ckpt_store_options){.threads = 8});
}

Test(packer, nor_do_they_with_the_fewest_buffers)
{
    save_and_check((ckpt_store_options){.threads = 8, .staging_bytes = 64 * MIB});
}
