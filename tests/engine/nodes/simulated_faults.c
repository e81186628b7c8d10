/* Cases that the simulation of clusters has found, each cut down to its few steps. */
#include "base/system.h"
#include "tests/engine/nodes/cluster.h"

TestSuite(simulated_faults, .init = fixture_in_memory);

static const ckpt_rule last_one[] = {LAST(1)}, last_two[] = {LAST(2)},
                       last_and_best[] = {LAST(1), LOWEST("loss", 1)};
static const ckpt_run_options keep_one = {.rules = last_one, .rule_count = 1};
static const ckpt_run_options keep_best = {.rules = last_and_best, .rule_count = 2};
static const ckpt_run_options mirror_keeps_fewer = {
    .rules = last_two, .rule_count = 1, .mirror_rules = last_one, .mirror_rule_count = 1};

static void remove_everywhere(char letter, const char *address)
{
    ckpt_store *disk = cluster_disk(letter);
    expect_ok(ckpt_store_remove(disk, address, CKPT_REMOVE_EVERYWHERE));
    ckpt_store_close(disk);
}

static void await_in_mirror(const char *step)
{
    for (int64_t delay_ms = 1; !strstr(mirror_steps(), step);)
        backoff_sleep(&delay_ms, 50, NULL);
}

static void mirror_each_step(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, rank->job->resumes);
    for (int64_t step = rank->job->resumes + 1; step <= rank->job->last; step++) {
        expect_ok(cluster_submit(NULL, rank, step));
        expect_ok(cluster_await_mirror(rank));
    }
}

/* Its shares are held, and no node has heard from another. */
static void die_with_step_1_mirrored(struct rank *rank)
{
    expect_ok(cluster_submit(NULL, rank, 1));
    await_in_mirror("1");
    cluster_die(rank);
}

static void refuse_to_start_afresh(struct rank *rank)
{
    expect_error(cluster_resume(&(int64_t){0}, rank, NULL),
                 rank->mirror ? CKPT_ECONFLICT : CKPT_ECORRUPT, "cannot start fresh");
}

static void score_late_on_the_second_node(struct rank *rank)
{
    expect_ok(cluster_save_loss(rank, 1, 5));
    expect_ok(cluster_save(rank, 2, (ckpt_save_options){0}));
    expect_ok(cluster_await_mirror(rank));
    if (rank->comm.rank == 1)
        expect_ok(ckpt_run_set_metrics(rank->run, "2", &(ckpt_metric){"loss", 1}, 1));
    expect_ok(cluster_submit(NULL, rank, 3));
    await_in_mirror("3");
}

Test(simulated_faults, a_metric_from_another_node_reaches_the_mirror_before_its_next_rotation)
{
    cluster_run((struct job){"ab", score_late_on_the_second_node, .options = keep_best});
    cr_assert_str_eq(mirror_steps(), "2 3");
}

static void rescore_at_once(struct rank *rank)
{
    for (int64_t step = 1; step <= 8; step++) {
        expect_ok(cluster_save_loss(rank, step, 9));
        if (rank->comm.rank == 2)
            expect_ok(
                ckpt_run_set_metrics(rank->run, "latest", &(ckpt_metric){"loss", (double)step}, 1));
    }
}

Test(simulated_faults, a_metric_that_is_changed_right_after_a_save_is_not_changed_back)
{
    cluster_run((struct job){"abb", rescore_at_once, .lacks_mirror = true});
    ckpt_store *disk = cluster_disk('a');
    ckpt_list *list;
    expect_ok(ckpt_store_list(&list, disk, "run", 0));
    for (size_t i = 0; i < 8; i++)
        cr_assert_eq(ckpt_list_get(list, i)->metrics->value, (double)i + 1);
    ckpt_list_free(list);
    ckpt_store_close(disk);
}

Test(simulated_faults, after_the_latest_is_removed_the_one_before_is_resumed_and_mirrored_again)
{
    cluster_run((struct job){"ab", mirror_each_step, .last = 2, .options = mirror_keeps_fewer});
    remove_everywhere('a', "run@2");
    cluster_run((struct job){"ab", train, .resumes = 1, .options = mirror_keeps_fewer});
    cr_assert_str_eq(mirror_steps(), "1");
    expect_in_mirror("run", 1);
}

Test(simulated_faults, a_held_share_is_no_reason_to_start_afresh_on_one_node)
{
    cluster_run((struct job){"ab", die_with_step_1_mirrored, .last = 1});
    cluster_run((struct job){"b", refuse_to_start_afresh, .lacks_mirror = true});
}

Test(simulated_faults, a_checkpoint_that_is_set_aside_is_no_reason_to_start_afresh)
{
    cluster_run((struct job){"a", train, .last = 1});
    ckpt_store *mirror = fixture_store("mirror");
    expect_ok(ckpt_store_remove(mirror, "run@1", 0));
    ckpt_store_close(mirror);
    cluster_run((struct job){"a", refuse_to_start_afresh, .last = 0});
}

Test(simulated_faults, a_drain_after_a_jobs_first_save_leaves_the_mirror_its_policy)
{
    cluster_run((struct job){"ab", die_with_step_1_mirrored, .options = keep_one});
    expect_ok(disk_drain(NULL, 'b'));
    ckpt_store *mirror = fixture_store("mirror");
    ckpt_table *rules;
    expect_ok(ckpt_store_policy(&rules, mirror, "run"));
    cr_assert_eq(ckpt_table_rows(rules), 1);
    ckpt_table_free(rules);
    ckpt_store_close(mirror);
}

Test(simulated_faults, drains_send_a_held_share_again_if_the_mirror_has_lost_its_pack)
{
    cluster_run((struct job){"ab", die_with_step_1_mirrored, .last = 1});
    scratch_remove(fixture_objects("mirror", "/pack-1-").paths[0]);
    expect_ok(disk_drain(NULL, 'a'));
    expect_ok(disk_drain(NULL, 'b'));
    expect_in_mirror("run", 1);
}

Test(simulated_faults, a_fresh_start_without_the_mirror_does_not_continue_what_was_removed)
{
    cluster_run((struct job){
        "a", mirror_each_step, .last = 3,
        .options = {
            .rules = last_one, .rule_count = 1, .mirror_rules = last_two, .mirror_rule_count = 1}});
    remove_everywhere('a', "run@3");
    cluster_run((struct job){"a", train, .last = 1, .lacks_mirror = true});
    expect_ok(disk_drain(NULL, 'a'));
    cr_assert_str_eq(mirror_steps(), "2");
}

Test(simulated_faults, a_stale_disk_does_not_replace_a_latest_that_is_damaged_in_the_mirror)
{
    cluster_run((struct job){"a", train, .last = 1, .options = keep_one});
    cluster_run((struct job){"a", train, 2, 1, .lacks_mirror = true});
    cluster_run((struct job){"b", train, 5, 1, .options = keep_one});
    scratch_remove(fixture_objects("mirror", "/pack-").paths[0]);
    ckpt_store *mirror = fixture_store("mirror");
    ckpt_op *op;
    expect_ok(ckpt_store_verify(&op, mirror, NULL));
    expect_error(fixture_finish(op), CKPT_ECORRUPT, "");
    ckpt_store_close(mirror);
    expect_ok(disk_drain(NULL, 'a'));
    cr_assert_str_eq(mirror_steps(), "5");
}

static void die_with_only_a_claim_there(struct rank *rank)
{
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .status = CKPT_EACCESS});
    expect_ok(cluster_save_loss(rank, 1, 1));
    expect_error(cluster_await_mirror(rank), CKPT_EACCESS, "the mirror is behind");
    cluster_die(rank);
    faults_reset();
}

Test(simulated_faults, what_has_no_claim_comes_after_its_ancestor_that_has_one)
{
    cluster_run((struct job){"a", die_with_only_a_claim_there, .last = 1});
    cluster_run((struct job){"a", train, 2, 1, .lacks_mirror = true});
    expect_ok(disk_drain(NULL, 'a'));
    cr_assert_str_eq(mirror_steps(), "1 2");
}

Test(simulated_faults, removing_a_stale_checkpoint_everywhere_gives_its_descendants_no_standing)
{
    cluster_run((struct job){"a", train, .last = 1});
    cluster_run((struct job){"a", train, 3, 1, .lacks_mirror = true});
    cluster_run((struct job){"b", train, 2, 1, .options = {0}});
    remove_everywhere('a', "run@2");
    expect_ok(disk_drain(NULL, 'a'));
    cr_assert_str_eq(mirror_steps(), "1 2");
}
