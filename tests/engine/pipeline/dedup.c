/* Bytes that the store already holds are not written again. */
#include "tests/support/ranks.h"

static uint64_t pack_bytes(void)
{
    return fixture_objects("store", "/pack-").bytes;
}

/* Packs of random bytes are a little larger than their chunks. */
static void expect_stored(uint64_t bytes)
{
    uint64_t found = pack_bytes();
    cr_assert(found >= bytes && found < bytes + 8 * KIB, "%zu bytes of packs, not %zu",
              (size_t)found, (size_t)bytes);
}

static ckpt_progress save_once(const char *name, int64_t step, const ckpt_piece *pieces,
                               size_t count)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, name);
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, step, pieces, count));
    ckpt_progress done = fixture_progress(op);
    expect_ok(fixture_compare(store, name, pieces, count));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    return done;
}

Test(dedup, tied_weights_are_stored_once)
{
    ckpt_piece tied[] = {fixture_tensor("in", 3 * MIB, 1), fixture_tensor("out", 3 * MIB, 1)};
    cr_assert_eq(save_once("run", 1, tied, 2).reused_bytes, 3 * MIB);
    expect_stored(3 * MIB);
}

Test(dedup, a_job_writes_only_what_changed_and_reads_back_only_a_sample)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece w = fixture_tensor("w", 4 * MIB, 1);
    expect_ok(ckpt_run_save(run, 1, &w, 1, NULL));
    faults_reset();
    for (int64_t step = 2; step <= 3; step++)
        expect_ok(fixture_submit(NULL, run, step, &w, 1));
    expect_ok(ckpt_run_wait(run, CKPT_FOREVER));
    cr_assert_eq(faults_count(FAULT_PUT, "/pack-"), 0);
    cr_assert_leq(faults_bytes(FAULT_GET, "/pack-"), w.size + 16 * KIB);

    ((uint8_t *)w.data)[2 * MIB + 5] ^= 1;
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 4, &w, 1));
    cr_assert_eq(fixture_progress(op).reused_bytes, 3 * MIB);
    expect_stored(5 * MIB);
    expect_ok(fixture_compare(store, "run@4", &w, 1));
    ((uint8_t *)w.data)[2 * MIB + 5] ^= 1;
    expect_ok(fixture_compare(store, "run@3", &w, 1));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(dedup, a_resumed_job_reuses_what_it_loaded_without_reading_it_again)
{
    ckpt_piece w = fixture_tensor("w", 2 * MIB, 1);
    save_once("run", 1, &w, 1);
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_checkpoint *resumed;
    ckpt_resume_options options = {.struct_size = sizeof options, .pieces = &w, .piece_count = 1};
    expect_ok(ckpt_run_resume(&resumed, run, &options));
    ckpt_checkpoint_close(resumed);
    faults_reset();
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 2, &w, 1));
    cr_assert_eq(fixture_progress(op).read_bytes, 0);
    cr_assert_eq(faults_count(FAULT_PUT, "/pack-"), 0);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

static void save_base(const ckpt_comm *comm, void *arg)
{
    (void)comm;
    save_once("base", 1, arg, 1);
}

Test(dedup, another_process_and_run_reuses_chunks_under_any_name)
{
    ckpt_piece pieces[] = {fixture_tensor("w", 3 * MIB, 1), fixture_tensor("adapter", MIB, 2)};
    cr_assert_eq(ranks_as_processes(1, save_base, pieces), 0);
    pieces[0].name = "renamed";
    cr_assert_eq(save_once("tuned", 1, pieces, 2).reused_bytes, 3 * MIB);
    expect_stored(4 * MIB);
}

Test(dedup, a_rotten_chunk_is_written_afresh)
{
    ckpt_piece w = fixture_tensor("w", 3 * MIB, 1);
    save_once("first", 1, &w, 1);
    fixture_flip(fixture_objects("store", "/pack-").paths[0], 10);
    cr_assert_eq(save_once("second", 1, &w, 1).reused_bytes, 2 * MIB);
}

Test(dedup, chunks_of_a_removed_checkpoint_are_written_afresh)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece w = fixture_tensor("w", 2 * MIB, 1);
    expect_ok(ckpt_run_save(run, 1, &w, 1, NULL));
    expect_ok(ckpt_store_remove(store, "run@1", 0));
    expect_ok(ckpt_run_save(run, 2, &w, 1, NULL));
    ckpt_op *op;
    expect_ok(ckpt_store_gc(&op, store, NULL));
    expect_ok(fixture_finish(op));
    expect_ok(fixture_compare(store, "run@2", &w, 1));
    expect_stored(2 * MIB);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

static void save_shard(const ckpt_comm *comm, void *arg)
{
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_piece shard = ranks_shard(comm, *(ckpt_piece *)arg);
    expect_ok(ckpt_run_save(run, comm->world_size, &shard, 1, NULL));
    expect_ok(ckpt_run_close(run));
}

Test(dedup, a_new_world_size_changes_only_the_chunks_at_the_edges_of_shards)
{
    ckpt_piece w = fixture_tensor("w", 11 * MIB, 1);
    ranks_as_threads(2, save_shard, &w);
    expect_stored(11 * MIB);
    ranks_as_threads(3, save_shard, &w);
    expect_stored((11 + 1 + 2) * MIB);
}

/* The last rank holds equal copies where the others hold one buffer. */
static void save_tied_replicas(const ckpt_comm *comm, void *arg)
{
    ckpt_piece pieces[6];
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        pieces[i] = comm->rank == 2 ? fixture_tensor("", 3 * MIB, 1) : *(ckpt_piece *)arg;
        pieces[i].name = scratch_format("name%zu", i);
    }
    ckpt_run *run = ranks_run(comm, 0);
    expect_ok(ckpt_run_save(run, 1, pieces, COUNT_OF(pieces), NULL));
    expect_ok(ckpt_run_close(run));
}

Test(dedup, tied_weights_that_every_rank_holds_are_stored_once)
{
    ckpt_piece w = fixture_tensor("name5", 3 * MIB, 1);
    ranks_as_threads(3, save_tied_replicas, &w);
    expect_stored(3 * MIB);
    ckpt_store *store = fixture_store("store");
    expect_ok(fixture_compare(store, "run", &w, 1));
    ckpt_store_close(store);
}
