/* A pack's own index accounts for every byte of it. */
#include "engine/chunk/pack.h"
#include "tests/support/fixture.h"

#include <unistd.h>

Test(pack, any_change_to_the_index_or_the_size_is_damage)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece pieces[] = {fixture_tensor("a", 100, 1), fixture_tensor("b", 50, 2)};
    expect_ok(ckpt_run_save(run, 1, pieces, 2, NULL));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);

    struct fixture_files packs = fixture_objects("store", "/pack-");
    cr_assert_eq(packs.bytes, 150 + pack_overhead(2));
    const char *path = packs.paths[0];
    struct pack_ref pack = {.id = key_parse_save_object(strstr(path, KEY_SAVES)).pack,
                            .size = (uint32_t)packs.bytes};
    struct storage *io;
    expect_ok(storage_open(&io, scratch_path("store"), 0));
    for (int64_t at = 150; at < pack.size; at++) {
        fixture_flip(path, at);
        expect_error(pack_check_index(io, pack, NULL), CKPT_ECORRUPT, "index");
        fixture_flip(path, at);
    }
    expect_ok(pack_check_index(io, pack, NULL));
    for (int change = 1; change >= -1; change -= 2) {
        cr_assert_eq(truncate(path, (off_t)pack.size + change), 0);
        expect_error(pack_check_index(io, pack, NULL), CKPT_ECORRUPT, "bytes long");
    }
    scratch_remove(path);
    expect_error(pack_check_index(io, pack, NULL), CKPT_ECORRUPT, "missing");
    storage_close(io);
}
