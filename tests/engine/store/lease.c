/* A reader's hold on its checkpoint. */
#include "tests/engine/clock.h"
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

#include <unistd.h>

static ckpt_store *store, *reader;
static ckpt_checkpoint *opened;

static void save_two_steps(void)
{
    fixture_in_memory();
    store = fixture_store("store");
    save_steps(store, "run", 1, 2);
    reader = fixture_store("store");
}

static void close_all(void)
{
    ckpt_checkpoint_close(opened);
    ckpt_store_close(reader);
    ckpt_store_close(store);
}

TestSuite(lease, .init = save_two_steps, .fini = close_all);

static size_t count_leases(void)
{
    return fixture_objects("store", "leases/").count;
}

static int load_opened(void)
{
    ckpt_piece w = step_tensor(0);
    TRY(ckpt_checkpoint_load(opened, &w, 1));
    cr_assert_arr_eq(w.data, step_tensor(1).data, w.size);
    return CKPT_OK;
}

Test(lease, keeps_a_removed_checkpoint_until_its_reader_closes_it)
{
    expect_ok(ckpt_checkpoint_open(&opened, reader, "run@1"));
    expect_ok(ckpt_store_remove(store, "run@1", 0));
    reopen(&store, "store");
    expect_ok(collect(NULL, store, 0));
    expect_ok(load_opened());
    ckpt_checkpoint_close(opened);
    opened = NULL;
    cr_assert_eq(count_leases(), 0);
    save_steps(store, "run", 3, 3); /* the next change gives the space back */
    reopen(&store, "store");
    expect_whole_and_clean("store");
}

Test(lease, expires_if_its_reader_stops)
{
    expect_ok(ckpt_checkpoint_open(&opened, reader, "run@1"));
    expect_ok(ckpt_store_remove(store, "run@1", 0));
    reopen(&store, "store");
    clock_ahead_ms = 11 * 60 * 1000;
    expect_ok(collect(NULL, store, 0));
    cr_assert_eq(count_leases(), 0);
    expect_error(load_opened(), CKPT_ENOTFOUND, "removed or replaced");
}

Test(lease, is_renewed_for_as_long_as_the_reader_lives)
{
    ckpt_store_close(reader);
    reader = fixture_store_with("store", (ckpt_store_options){.timeout_ms = 2000});
    faults_reset();
    expect_ok(ckpt_checkpoint_open(&opened, reader, "run@1"));
    while (faults_count(FAULT_REMOVE, "leases/") < 2)
        usleep(1000);
    cr_assert_geq(faults_count(FAULT_PUT, "leases/"), 3);
    cr_assert_geq(count_leases(), 1);
}

static int remove_before_the_lease(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (event->op != FAULT_PUT || !strstr(event->key, "leases/"))
        return CKPT_OK;
    faults_set_hook(NULL, NULL);
    TRY(ckpt_store_remove(store, "run@2", 0));
    return collect(NULL, store, 0);
}

Test(lease, that_comes_too_late_leads_to_the_new_latest)
{
    faults_set_hook(remove_before_the_lease, NULL);
    expect_ok(ckpt_checkpoint_open(&opened, reader, "run"));
    expect_ok(load_opened());
}

Test(lease, that_cannot_be_taken_fails_no_load)
{
    faults_add(
        (struct fault){.ops = FAULT_PUT, .key = "leases/", .times = 1, .status = CKPT_ENOSPACE});
    expect_ok(load_step(reader, "run@1", 1));
    faults_add((struct fault){.ops = FAULT_PUT, .key = "leases/", .hang = true});
    expect_ok(load_step(reader, "run@1", 1));
    cr_assert_eq(faults_struck(), 2);
}

Test(lease, is_not_taken_by_a_read_only_store)
{
    ckpt_store_close(reader);
    reader = fixture_store_with("store", (ckpt_store_options){.flags = CKPT_STORE_READ_ONLY});
    expect_ok(ckpt_checkpoint_open(&opened, reader, "run@1"));
    cr_assert_eq(count_leases(), 0);
}

static void open_on_every_rank(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_checkpoint(&checkpoint, run, "1"));
    expect_true(count_leases() == 1);
    expect_ok(ckpt_run_agree(run, CKPT_OK));
    ckpt_checkpoint_close(checkpoint);
    expect_ok(ckpt_run_close(run));
}

Test(lease, is_one_for_the_whole_job)
{
    ranks_as_threads(4, open_on_every_rank, NULL);
    cr_assert_eq(count_leases(), 0);
}
