/* A handle that was opened before its store had been created. */
#include "tests/support/upkeep.h"

Test(open_before_create, it_clears_a_mark_for_everyone)
{
    fixture_in_memory();
    ckpt_store *early = fixture_store("store"), *store = fixture_store("store");
    save_steps(store, "run", 1, 1);
    const char *pack = file_of(store, "store", "run@1", "pack-");
    fixture_flip(pack, 10);
    cr_assert_eq(verify(NULL, store, NULL), CKPT_ECORRUPT);
    fixture_flip(pack, 10);
    expect_ok(verify(NULL, early, "run@1"));
    ckpt_store_close(early);
    reopen(&store, "store");
    expect_text(query_text(store, "SELECT state FROM checkpoints"), "live");
    ckpt_store_close(store);
}
