/* Looking for a good copy of a chunk while another thread writes a catalog that is in memory. */
#include "engine/sync/find_chunk.h"
#include "tests/support/upkeep.h"

#include <unistd.h>

static atomic_bool is_held;

static void *hold_for_a_while(void *db)
{
    struct catalog_position position;
    expect_ok(catalog_begin(db, &position, 1000));
    is_held = true;
    usleep(100 * 1000);
    expect_ok(catalog_end(db, &position, CKPT_OK));
    return NULL;
}

Test(busy_catalog, a_search_for_a_good_copy_waits_for_the_writer)
{
    fixture_in_memory();
    ckpt_store *store = fixture_store("store");
    struct catalog *db;
    expect_ok(catalog_new(&db, NULL));
    pthread_t writer;
    expect_ok(thread_start(&writer, hold_for_a_while, db));
    while (!is_held)
        usleep(1000);
    expect_error(
        find_chunk(&(struct chunk){0}, store, db, &(struct scratch){0}, &(struct meter){0}),
        CKPT_ECORRUPT, "no good copy");
    pthread_join(writer, NULL);
    catalog_free(db);
    ckpt_store_close(store);
}
