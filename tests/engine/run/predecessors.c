/* A second save of a step, and a job that meets another model's run. */
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

static ckpt_store *store;
static ckpt_run *run, *other;

static void start_job(void)
{
    fixture_in_memory();
    store = fixture_store("store");
    run = open_job(store, "run", RULES(LAST(2)));
}

static void close_all(void)
{
    ckpt_run_close(run);
    ckpt_run_close(other);
    ckpt_store_close(store);
    run = other = NULL;
    store = NULL;
}

TestSuite(predecessors, .init = start_job, .fini = close_all);

static const ckpt_save_options as_final = {.struct_size = sizeof as_final,
                                           .metrics = &(ckpt_metric){"accuracy", 0.5},
                                           .metric_count = 1,
                                           .tags = &(const char *){"final"},
                                           .tag_count = 1};

static const char *metrics_of(const char *address)
{
    return query_text(store, scratch_format("SELECT name, value FROM metrics WHERE id = '%s' "
                                            "ORDER BY 1",
                                            id_of(store, address)));
}

Test(predecessors, a_second_save_with_other_manifest_reader_is_stored_with_its_own_metrics_and_tags)
{
    expect_ok(save_step(run, 1));
    expect_ok(save_loss(run, 2, 3));
    const char *first = scratch_format("run@%s", id_of(store, "run@2"));
    ckpt_piece changed = step_tensor(9);
    expect_ok(ckpt_run_save(run, 2, &changed, 1, &as_final));
    expect_text(fixture_steps(store, "run"), "1 2 2");
    expect_ok(load_step(store, "run@2", 9));
    expect_ok(load_step(store, "run@latest", 9));
    expect_ok(load_step(store, "run@final", 9));
    expect_ok(load_step(store, first, 2));
    expect_text(metrics_of(first), "loss|3");
    expect_text(metrics_of("run@2"), "accuracy|0.5");
    expect_text(query_text(store, "SELECT latest_id FROM runs"), id_of(store, "run@2"));

    ckpt_store *copy = fixture_store("copy");
    expect_ok(sync_stores(store, copy, "run@2"));
    expect_ok(sync_stores(store, copy, NULL));
    expect_ok(load_step(copy, "run@2", 9));
    expect_text(query_text(copy, "SELECT latest_id FROM runs"), id_of(store, "run@2"));
    ckpt_store_close(copy);
}

Test(predecessors, a_second_save_with_the_same_manifest_reader_adds_to_the_first)
{
    expect_ok(save_with(run, 1,
                        (ckpt_save_options){.metrics = &(ckpt_metric){"loss", 2},
                                            .metric_count = 1,
                                            .metadata = "[1]"}));
    const char *id = id_of(store, "run@1");
    expect_ok(save_with(run, 1, as_final));
    other = fixture_run(store, "run");
    must_resume(other, NULL);
    ckpt_op *op;
    ckpt_piece w = step_tensor(1);
    expect_ok(fixture_submit(&op, other, 1, &w, 1));
    expect_text(fixture_progress(op).id, id);
    expect_text(query_text(store, "SELECT id, metadata FROM checkpoints"),
                scratch_format("%s|[1]", id));
    expect_ok(load_step(store, "run@final", 1));
    expect_text(metrics_of("run@1"), "accuracy|0.5; loss|2");
    close_all();
    expect_whole_and_clean("store");
}

Test(predecessors, a_job_that_never_counts_on_takes_bounded_space)
{
    expect_ok(save_step(run, 1));
    for (int i = 0; i < 6; i++) {
        ckpt_piece changed = step_tensor(i);
        expect_ok(ckpt_run_save(run, 2, &changed, 1, NULL));
    }
    expect_text(fixture_steps(store, "run"), "1 2 2 2 2");
    expect_ok(load_step(store, "run@2", 5));
}

Test(predecessors, other_metadata_makes_a_checkpoint_of_its_own)
{
    expect_ok(save_with(run, 1, (ckpt_save_options){.metadata = "[1]"}));
    expect_ok(save_with(run, 1, (ckpt_save_options){.metadata = "[2]"}));
    expect_text(query_text(store, "SELECT metadata FROM checkpoints ORDER BY 1"), "[1]; [2]");
}

Test(predecessors, saving_an_earlier_step_again_does_not_move_the_latest)
{
    expect_ok(save_step(run, 1));
    expect_ok(save_step(run, 3));
    ckpt_piece changed = step_tensor(9);
    expect_ok(ckpt_run_save(run, 1, &changed, 1, NULL));
    expect_ok(load_step(store, "run@1", 9));
    expect_ok(load_step(store, "run", 3));
    expect_error(save_step(run, 2), CKPT_EEXISTS, "is at step 3 already");
}

static void save_twice(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *own = ranks_run(comm, 0);
    ckpt_progress saved[3];
    for (int i = 0; i < 3; i++) {
        ckpt_piece shard = ranks_shard(comm, step_tensor(1));
        *(uint8_t *)shard.data += i == 2 && comm->rank == 1;
        ckpt_op *op;
        expect_ok(fixture_submit(&op, own, 1, &shard, 1));
        saved[i] = fixture_progress(op);
    }
    expect_true(strcmp(saved[0].id, saved[1].id) == 0 && strcmp(saved[1].id, saved[2].id) != 0);
    expect_ok(ckpt_run_close(own));
}

Test(predecessors, a_change_on_any_rank_counts)
{
    ranks_as_threads(2, save_twice, NULL);
    expect_text(fixture_steps(store, "run"), "1 1");
}

static int save_as_new_job(ckpt_run_options options, int64_t step, const ckpt_piece *pieces,
                           size_t count, uint32_t flags)
{
    ckpt_run *own = fixture_run_with(store, "run", options);
    struct failure result = {0};
    failure_keep(&result,
                 ckpt_run_save(own, step, pieces, count,
                               &(ckpt_save_options){sizeof(ckpt_save_options), .flags = flags}));
    expect_ok(ckpt_run_close(own));
    return failure_raise(&result);
}

Test(predecessors, another_model_is_refused_before_it_fences_the_job)
{
    const ckpt_run_options plain = {0};
    ckpt_piece all[] = {fixture_tensor("a", 9, 1), fixture_tensor("b", 9, 2),
                        fixture_tensor("c", 9, 3)};
    expect_ok(ckpt_run_save(run, 1, all, 2, NULL));
    expect_error(save_as_new_job(plain, 5, all + 1, 2, 0), CKPT_EEXISTS,
                 "has other tensors at step 1");
    expect_ok(ckpt_run_save(run, 2, all, 2, NULL));

    expect_ok(save_as_new_job(plain, 3, all, 3, 0));
    expect_ok(save_as_new_job(plain, 4, all, 1, 0));
    expect_ok(save_as_new_job(plain, 5, all + 1, 1, CKPT_SAVE_OVERWRITE));
    expect_ok(save_as_new_job((ckpt_run_options){.flags = CKPT_RUN_IMPORT}, 6, all + 2, 1, 0));
}

Test(predecessors, a_wider_model_is_another_and_a_longer_buffer_is_not)
{
    const int64_t shapes[][2] = {{2, 6}, {3, 6}, {3, 4}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        ckpt_piece w = fixture_tensor("w", (size_t)(shapes[i][0] * shapes[i][1]), i);
        w.ndim = 2;
        w.shape = shapes[i];
        expect_error(save_as_new_job((ckpt_run_options){0}, (int64_t)i, &w, 1, 0),
                     i < 2 ? CKPT_OK : CKPT_EEXISTS, "");
    }
}

static void save_another_model(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *own = ranks_run(comm, 0);
    ckpt_piece piece = fixture_tensor(comm->rank ? "x" : "y", 9, 1);
    expect_error(ckpt_run_save(own, 5, &piece, 1, NULL), CKPT_EEXISTS, "has other tensors");
    expect_ok(ckpt_run_close(own));
}

Test(predecessors, another_model_is_refused_on_every_rank)
{
    expect_ok(save_step(run, 1));
    ranks_as_threads(2, save_another_model, NULL);
    expect_ok(save_step(run, 2));
    expect_text(fixture_steps(store, "run"), "1 2");
    close_all();
    expect_whole_and_clean("store");
}

static int start_rival_before_the_commit(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (event->op != FAULT_PUT || !strstr(event->key, "/root"))
        return CKPT_OK;
    faults_set_hook(NULL, NULL);
    return save_step(other, 3);
}

static void save_more_tensors(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *own = ranks_run(comm, 0);
    ckpt_piece piece = comm->rank ? step_tensor(5) : fixture_tensor("extra", 9, 1);
    expect_error(ckpt_run_save(own, 5, &piece, 1, NULL), CKPT_ECONFLICT, "took over run");
    expect_ok(ckpt_run_close(own));
}

Test(predecessors, a_job_whose_model_shows_only_at_its_commit_loses_to_one_that_claims_first)
{
    expect_ok(save_step(run, 1));
    other = fixture_run(store, "run");
    faults_set_hook(start_rival_before_the_commit, NULL);
    ranks_as_threads(2, save_more_tensors, NULL);
    expect_ok(save_step(other, 4));
    expect_text(fixture_steps(store, "run"), "3 4");
}

Test(predecessors, another_model_is_refused_if_only_the_mirror_has_the_run)
{
    ckpt_store *remote = fixture_store("mirror");
    save_steps(remote, "run", 1, 1);
    ckpt_piece piece = fixture_tensor("x", 9, 1);
    expect_error(save_as_new_job((ckpt_run_options){.mirror = remote}, 5, &piece, 1, 0),
                 CKPT_EEXISTS, "has other tensors");
    ckpt_store_close(remote);
}
