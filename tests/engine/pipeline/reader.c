#include "engine/pipeline/reader.h"
#include "tests/support/fixture.h"

static int count_damage(void *arg, const struct fetch *fetch, struct location location)
{
    (void)fetch, (void)location;
    ++*(unsigned *)arg;
    return CKPT_OK;
}

/* How many of two rows for the start of one pack are found bad. */
static unsigned read_both(struct storage *storage, struct chunk first, struct chunk second)
{
    unsigned damaged = 0;
    struct read_request request = {.storage = storage,
                                   .meter = &(struct meter){0},
                                   .check_sha256 = true,
                                   .damaged = count_damage,
                                   .arg = &damaged};
    struct fetch both[] = {{.chunk = &first}, {.chunk = &second}};
    expect_ok(reader_run(&request, &(struct fetch_list){both, 2, 2}));
    return damaged;
}

Test(reader, a_chunk_that_differs_from_a_good_one_is_checked_too)
{
    const char bytes[] = "the bytes of one chunk";
    struct chunk good = {.check = checksum_of(bytes, sizeof bytes),
                         .raw_size = sizeof bytes,
                         .stored_size = sizeof bytes};
    expect_ok(sha256_of(&good.sha256, bytes, sizeof bytes));
    struct storage *io;
    expect_ok(storage_open(&io, scratch_path("store"), 0));
    expect_ok(storage_put(io, key_of_pack(good.pack.id).text, &(ckpt_bytes){bytes, sizeof bytes}, 1,
                          0, NULL));
    cr_assert_eq(read_both(io, good, good), 0);

    struct chunk bad[] = {good, good, good, good, good};
    bad[0].sha256.bytes[0]++;
    bad[1].check.bytes[0]++;
    bad[2].raw_size++;
    bad[3].stored_size--;
    bad[4].codec = CODEC_ZSTD;
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        cr_assert_eq(read_both(io, good, bad[i]), 1, "change %zu", i);
        cr_assert_eq(read_both(io, bad[i], good), 1, "change %zu", i);
    }
    storage_close(io);
}
