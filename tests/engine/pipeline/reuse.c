/* When a stored chunk is reused, and what becomes of the saves that meet lost or rotten ones. */
#include "engine/pipeline/reuse.h"
#include "tests/engine/clock.h"
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

#include <unistd.h>

enum {
    DAY_MS = 24 * 60 * 60 * 1000
};

static ckpt_store *store;
static ckpt_run *run;
static ckpt_piece pieces[2];

static void start_job(void)
{
    store = fixture_store("store");
    run = open_job(store, "run", RULES(LAST(3)));
}

static void set_up(void)
{
    fixture_in_memory();
    pieces[0] = fixture_tensor("frozen", 3 * MIB, 0);
    pieces[0].flags = CKPT_PIECE_FROZEN;
    pieces[1] = fixture_tensor("head", 1000, 1);
    start_job();
}

static void close_all(void)
{
    ckpt_run_close(run);
    ckpt_store_close(store);
    run = NULL;
    store = NULL;
}

TestSuite(reuse, .init = set_up, .fini = close_all);

/* A captured save, so that the bytes of what is reused are not at hand. */
static int save(int64_t step)
{
    *(int64_t *)pieces[1].data = step;
    TRY(fixture_submit(NULL, run, step, pieces, 2));
    return ckpt_run_wait(run, CKPT_FOREVER);
}

static uint64_t reused_by_save(int64_t step)
{
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, step, pieces, 2));
    return fixture_progress(op).reused_bytes;
}

static const char *largest_pack(const char *folder)
{
    struct fixture_files packs = fixture_objects(folder, "/pack-");
    for (size_t i = 0; i < packs.count; i++)
        if (fixture_objects(folder, strstr(packs.paths[i], "saves/")).bytes > MIB)
            return packs.paths[i];
    cr_assert_fail("there is no large pack");
    return NULL;
}

static void expect_every_checkpoint_whole(void)
{
    expect_ok(fixture_compare(store, "run", pieces, 2));
    close_all();
    expect_whole_and_clean("store");
}

Test(reuse, a_state_that_changes_needs_nothing_of_an_older_save)
{
    ckpt_piece all[] = {fixture_tensor("w", MIB, 1), fixture_tensor("constant", 1000, 2),
                        fixture_tensor("chunkpoint/tree", 100 * KIB, 3)};
    all[2].kind = CKPT_BLOB;
    expect_ok(ckpt_run_save(run, 1, all, 3, NULL));
    all[0] = fixture_tensor("w", MIB, 2);
    expect_ok(ckpt_run_save(run, 2, all, 3, NULL));
    scratch_remove(scratch_path(scratch_format("store/saves/%s", id_of(store, "run@1"))));
    expect_ok(fixture_compare(store, "run@2", all, 3));
}

Test(reuse, a_pack_that_is_gone_is_written_afresh_and_older_checkpoints_are_repaired)
{
    expect_ok(save(1));
    expect_ok(save(2));
    cr_assert_eq(unlink(largest_pack("store")), 0);
    expect_ok(save(3));
    cr_assert_not_null(strstr(take_warnings(store), "found lost or damaged"));
    expect_text(fixture_steps(store, "run"), "1 2 3");
    expect_every_checkpoint_whole();
}

Test(reuse, a_pack_that_is_cut_short_is_not_reused)
{
    expect_ok(save(1));
    cr_assert_eq(truncate(largest_pack("store"), 2 * MIB), 0);
    expect_ok(save(2));
    expect_every_checkpoint_whole();
}

static int delete_pack_under_the_save(void *pack, const struct fault_event *event)
{
    if (event->op == FAULT_PUT && strstr(event->key, "/pack-"))
        unlink(pack);
    return CKPT_OK;
}

Test(reuse, a_pack_that_goes_during_a_save_fails_that_save_alone)
{
    expect_ok(save(1));
    faults_set_hook(delete_pack_under_the_save, (void *)largest_pack("store"));
    expect_error(save(2), CKPT_ECORRUPT, "the next save writes them afresh");
    expect_text(fixture_steps(store, "run"), "1");
    expect_ok(save(3));
    expect_every_checkpoint_whole();
}

Test(reuse, rot_is_found_and_healed_within_32_saves_that_each_read_a_share)
{
    pieces[0] = fixture_tensor("frozen", 64 * MIB, 0);
    expect_ok(save(1));
    uint64_t before = faults_bytes(FAULT_GET, "/pack-");
    for (int step = 2; step <= 33; step++)
        expect_ok(save(step));
    uint64_t read = faults_bytes(FAULT_GET, "/pack-") - before;
    cr_assert(read >= pieces[0].size && read < 2 * pieces[0].size, "%zu", (size_t)read);

    fixture_flip(largest_pack("store"), MIB + 5);
    for (int step = 34; step < 34 + 32; step++)
        expect_ok(save(step));
    expect_every_checkpoint_whole();
}

Test(reuse, a_job_that_restarts_before_each_save_still_finds_rot)
{
    expect_ok(save(1));
    fixture_flip(largest_pack("store"), MIB + 5);
    close_all();
    start_job();
    expect_ok(save(2));
    expect_every_checkpoint_whole();
}

static uint64_t stored_bytes(const char *folder)
{
    return fixture_objects(folder, "/pack-").bytes;
}

/* At each save, one more chunk in every eight stops changing. */
static void change_what_is_not_frozen(int step)
{
    for (uint64_t at = 0; at < pieces[0].size / MIB; at++)
        if (at % 8 >= (uint64_t)step)
            ((uint8_t *)pieces[0].data)[at * MIB]++;
}

Test(reuse, dead_bytes_stay_under_half_of_the_live_ones_here_and_in_a_mirror)
{
    ckpt_store *remote = fixture_store("mirror");
    expect_ok(ckpt_run_close(run));
    run = fixture_run_with(store, "run",
                           (ckpt_run_options){.rules = RULES(LAST(1)), .mirror = remote});
    pieces[0] = fixture_tensor("table", 16 * MIB, 0);
    for (int step = 0; step <= 8; step++) {
        change_what_is_not_frozen(step);
        expect_ok(save(step));
        ckpt_op *op;
        expect_ok(ckpt_run_await_mirror(&op, run));
        expect_ok(fixture_finish(op));
        expect_ok(collect(NULL, store, 0));
        expect_ok(collect(NULL, remote, 0));
        cr_assert_leq(stored_bytes("store"), 24 * MIB + 16 * KIB, "step %d", step);
        cr_assert_leq(stored_bytes("mirror"), 24 * MIB + 16 * KIB, "step %d", step);
    }
    expect_ok(fixture_compare(remote, "run", pieces, 2));
    ckpt_store_close(remote);
    expect_every_checkpoint_whole();
}

Test(reuse, a_little_of_a_pack_is_reused_while_a_lasting_checkpoint_needs_the_rest)
{
    pieces[0].flags = 0;
    expect_ok(save(1));
    expect_ok(ckpt_store_tag(store, "run@1", "paper"));
    ((uint8_t *)pieces[0].data)[0]++;
    ((uint8_t *)pieces[0].data)[MIB]++;
    cr_assert_eq(reused_by_save(2), MIB);
    expect_ok(ckpt_store_untag(store, "run@1", "paper"));
    cr_assert_eq(reused_by_save(3), 2 * MIB);
    cr_assert_eq(reused_by_save(4), 3 * MIB);
    expect_every_checkpoint_whole();
}

static ckpt_backend_ops local;

static int open_as_scratch(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                           const ckpt_call *call)
{
    TRY(local.open(self, traits, address, arg, call));
    traits->reuse_ms = 14LL * DAY_MS;
    return CKPT_OK;
}

Test(reuse, where_files_are_purged_by_age_an_old_pack_is_written_again)
{
    expect_ok(save(1));
    clock_ahead_ms = 20LL * DAY_MS;
    cr_assert_eq(reused_by_save(2), 3 * MIB, "a local disk has no limit");
    clock_ahead_ms = 0;
    close_all();

    void *arg;
    local.struct_size = sizeof local;
    expect_ok(ckpt_backend_find(&local, &arg, "fault"));
    ckpt_backend_ops purging = local;
    purging.open = open_as_scratch;
    expect_ok(ckpt_backend_unregister("fault"));
    expect_ok(ckpt_backend_register("fault", &purging, arg));
    start_job();
    clock_ahead_ms = 13LL * DAY_MS;
    cr_assert_eq(reused_by_save(3), 3 * MIB);
    clock_ahead_ms = 15LL * DAY_MS;
    cr_assert_eq(reused_by_save(4), 0);
    cr_assert_eq(reused_by_save(5), 3 * MIB);
}

static void save_around_a_purge(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *own = ranks_run(comm, 0);
    ckpt_piece shard = ranks_shard(comm, pieces[0]);
    expect_ok(ckpt_run_save(own, 1, &shard, 1, NULL));
    if (comm->rank == 1)
        expect_true(unlink(fixture_objects("store", "/pack-1-").paths[0]) == 0);
    expect_ok(ckpt_run_save(own, 2, &shard, 1, NULL));
    expect_ok(ckpt_run_close(own));
}

Test(reuse, each_rank_checks_its_own_packs)
{
    ranks_as_threads(2, save_around_a_purge, NULL);
    expect_ok(fixture_compare(store, "run@1", pieces, 1));
    close_all();
    expect_whole_and_clean("store");
}
