/* Resuming from node-local disks, a mirror, or both. */
#include "tests/engine/nodes/cluster.h"

TestSuite(node_resumes, .init = fixture_in_memory);

static const ckpt_rule last_two[] = {LAST(2)};
static const ckpt_run_options keep_two = {.rules = last_two, .rule_count = 1};

/* Gives the share of a checkpoint's bytes that the job reads from the mirror. */
static double fetched_by(struct job job)
{
    faults_reset();
    job.body = train;
    cluster_run(job);
    return (double)faults_bytes(FAULT_GET, "/pack-") / STATE_BYTES;
}

Test(node_resumes, the_same_nodes_in_any_order_need_only_their_disks)
{
    cluster_run((struct job){"aabbcc", train, .last = 2});
    static const char *const orders[] = {"aabbcc", "ccaabb", "bacbac", "cab", "dabc"};
    for (size_t i = 0; i < COUNT_OF(orders); i++) {
        cr_assert_eq(fetched_by((struct job){orders[i], .resumes = 2}), 0, "%s", orders[i]);
        fetched_by((struct job){orders[i], .resumes = 2, .lacks_mirror = true});
        fetched_by(
            (struct job){orders[i], .resumes = 2, .lacks_mirror = true, .is_read_only = true});
    }
}

Test(node_resumes, only_a_replaced_nodes_share_comes_from_the_mirror)
{
    cluster_run((struct job){"abcd", train, .last = 1});
    double lost = (double)fixture_objects("disk-a", "/pack-").bytes / STATE_BYTES;
    disk_wipe('a');
    double fetched = fetched_by((struct job){"dacb", .resumes = 1});
    cr_assert(fetched > 0.95 * lost && fetched <= lost, "%g for %g", fetched, lost);
    cluster_run((struct job){"dacb", train, .resumes = 1, .last = 2});
    expect_in_mirror("run", 2);
}

Test(node_resumes, new_nodes_of_any_number_read_the_mirror_once_between_them)
{
    cluster_run((struct job){"ab", train, .last = 1});
    static const char *const disks[] = {"wxyz", "xxxxxxx", "xxy", "x"};
    for (size_t i = 0; i < COUNT_OF(disks); i++) {
        double fetched = fetched_by((struct job){disks[i], .resumes = 1});
        cr_assert(fetched >= 1 && fetched < 1.01, "%s read %g", disks[i], fetched);
        cr_assert_eq(faults_count(FAULT_GET, "/part-"), 2, "%s", disks[i]);
    }
}

static void fail_to_reach_the_other_disk(struct rank *rank)
{
    expect_error(cluster_resume(&(int64_t){0}, rank, NULL), CKPT_EINVAL, "has `exchange`");
}

Test(node_resumes, ranks_that_cannot_exchange_read_the_mirror_for_what_their_disks_lack)
{
    cluster_run((struct job){"ab", train, .last = 1});
    cr_assert_gt(fetched_by((struct job){"ba", .resumes = 1, .lacks_exchange = true}), 0.5);
    cluster_run((struct job){"ba", fail_to_reach_the_other_disk, .lacks_mirror = true,
                             .lacks_exchange = true});
}

static void save_beyond_the_mirror(struct rank *rank)
{
    expect_ok(cluster_save_loss(rank, 1, 1));
    expect_ok(cluster_await_mirror(rank));
    ON_RANK_0(rank, faults_add((struct fault){.ops = FAULT_PUT, .status = CKPT_EACCESS}));
    expect_ok(cluster_save_loss(rank, 5, 1));
    cluster_die(rank);
}

static void fall_back(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, 1);
    expect_true(strstr(take_warnings(rank->disk),
                       "resumed from run@1, because run@5 was saved by 2 nodes, and some of its "
                       "shares are neither on this job's disks nor in the mirror"));
    for (int64_t step = 2; step <= rank->job->last; step++)
        expect_ok(cluster_submit(NULL, rank, step));
}

Test(node_resumes, without_a_share_all_fall_back_and_the_rest_stay_until_the_run_has_passed)
{
    cluster_run(
        (struct job){"ab", save_beyond_the_mirror, .options = keep_two, .timeout_ms = 3000});
    faults_reset();
    cluster_run((struct job){"cb", fall_back, .last = 5, .options = keep_two});
    cr_assert_str_eq(disk_steps('b'), "5 4 5");
    cluster_run((struct job){"cb", train, .resumes = 5, .last = 6, .options = keep_two});
    cr_assert_str_eq(disk_steps('b'), "5 6");
}

Test(node_resumes, a_node_that_comes_back_makes_the_skipped_checkpoint_whole_again)
{
    cluster_run((struct job){"ab", save_beyond_the_mirror, .timeout_ms = 3000});
    faults_reset();
    cluster_run((struct job){"cb", .body = fall_back});
    cluster_run((struct job){"ba", train, .resumes = 5});
    expect_in_mirror("run", 5);
}

static void fail_to_start(struct rank *rank)
{
    expect_error(cluster_resume(&(int64_t){0}, rank, NULL), CKPT_ECORRUPT, "cannot start fresh");
    expect_error(cluster_save_loss(rank, 1, 1), CKPT_EEXISTS, "at step 2 already");
}

Test(node_resumes, one_share_on_any_disk_forbids_a_fresh_start)
{
    cluster_run((struct job){"ab", train, .last = 2, .lacks_mirror = true});
    static const char *const disks[] = {"xb", "ax", "b"};
    for (size_t i = 0; i < COUNT_OF(disks); i++)
        cluster_run((struct job){disks[i], fail_to_start, .lacks_mirror = true});
    cluster_run((struct job){"ab", train, .resumes = 2, .lacks_mirror = true});
}

static void die_before_hearing(struct rank *rank)
{
    train(rank);
    cluster_die(rank);
}

Test(node_resumes, shares_that_a_dead_job_never_heard_of_are_resumed_and_then_committed)
{
    cluster_run((struct job){"ab", die_before_hearing, .last = 2, .lacks_mirror = true});
    cr_assert_str_eq(disk_steps('a'), "1");
    cluster_run((struct job){"ba", train, .resumes = 2, .last = 3, .lacks_mirror = true});
    cr_assert_str_eq(disk_steps('a'), "1 2 3");
}

Test(node_resumes, a_first_save_that_never_finished_leaves_the_run_new)
{
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .status = CKPT_EACCESS});
    cluster_run((struct job){"aB", die_before_hearing, .last = 1, .lacks_mirror = true});
    cluster_run((struct job){"ba", train, .last = 2, .lacks_mirror = true});
    expect_whole_and_clean("disk-a");
}

static void rot_a_pack(char letter, const char *address)
{
    ckpt_store *disk = cluster_disk(letter);
    fixture_flip(file_of(disk, scratch_format("disk-%c", letter), address, "pack-"), 100);
    ckpt_store_close(disk);
}

Test(node_resumes, the_mirror_stands_in_for_a_manifest_that_a_node_has_lost)
{
    cluster_run((struct job){"ab", train, .last = 2});
    ckpt_store *disk = cluster_disk('b');
    scratch_remove(file_of(disk, "disk-b", "run@2", "part-"));
    ckpt_store_close(disk);
    cluster_run((struct job){"ba", train, .resumes = 2});
}

Test(node_resumes, rot_on_any_nodes_disk_is_made_good_from_the_mirror)
{
    cluster_run((struct job){"ab", train, .last = 1});
    rot_a_pack('a', "run@1");
    cr_assert_gt(fetched_by((struct job){"ba", .resumes = 1}), 0);
    cr_assert_gt(fetched_by((struct job){"ab", .resumes = 1}), 0);
    scratch_remove(fixture_objects("disk-b", "/pack-").paths[0]);
    cr_assert_gt(fetched_by((struct job){"ba", .resumes = 1}), 0);
}

Test(node_resumes, without_a_mirror_rot_on_another_nodes_disk_makes_all_fall_back)
{
    cluster_run((struct job){"ab", train, .last = 2, .lacks_mirror = true});
    rot_a_pack('a', "run@2");
    cluster_run((struct job){"ba", train, .resumes = 1, .lacks_mirror = true});
}

static void fail_to_read(struct rank *rank)
{
    ON_RANK_0(rank, faults_add(
                        (struct fault){.ops = FAULT_GET, .key = "/pack-", .status = CKPT_EACCESS}));
    expect_error(cluster_resume(&(int64_t){0}, rank, NULL), CKPT_EACCESS, "on the disk of rank 1");
}

Test(node_resumes, a_disk_that_cannot_be_read_is_an_error_and_no_reason_to_fall_back)
{
    cluster_run((struct job){"ab", train, .last = 2, .lacks_mirror = true});
    cluster_run((struct job){"bA", fail_to_read, .lacks_mirror = true});
}

static void fork_and_build_on(struct rank *rank)
{
    cluster_expect_resume(rank, "run@1", 1);
    expect_ok(cluster_save(rank, 2, (ckpt_save_options){.base = "run@1"}));
}

Test(node_resumes, another_runs_shares_can_be_forked_and_stay_as_its_base)
{
    cluster_run((struct job){"ab", train, .last = 1, .options = keep_two, .lacks_mirror = true});
    cluster_run((struct job){"ba", fork_and_build_on, .name = "fork"});
    expect_in_mirror("run@1", 1);
    expect_in_mirror("fork@2", 2);
    cluster_run((struct job){"ab", train, .resumes = 1, .last = 5, .options = keep_two,
                             .lacks_mirror = true});
    cr_assert_str_eq(disk_steps('a'), "1 4 5");
    cr_assert_str_eq(disk_steps('b'), "1 4 5");
}

Test(node_resumes, a_run_moves_between_one_disk_and_several)
{
    cluster_run((struct job){"aa", train, .last = 1, .options = keep_two, .lacks_mirror = true});
    cluster_run((struct job){"bca", train, .resumes = 1, .options = keep_two});
    expect_in_mirror("run", 1);
    cluster_run((struct job){"bca", train, .resumes = 1, .last = 3, .options = keep_two});
    cr_assert_str_eq(disk_steps('a'), "2 3");
    cluster_run((struct job){"b", train, .resumes = 3, .last = 6, .options = keep_two});
    cr_assert_str_eq(disk_steps('b'), "5 6");
    cr_assert_str_eq(mirror_steps(), "5 6");
}

static void look_from_one_node(struct rank *rank)
{
    expect_ok(cluster_save_loss(rank, 1, 1));
    expect_ok(cluster_await_mirror(rank));
    ON_RANK_0(rank, cluster_run((struct job){"b", train, .resumes = 1}));
    expect_ok(cluster_save_loss(rank, 2, 1));
    expect_text(listed_steps(rank), "1 2");
}

Test(node_resumes, an_evaluator_on_one_node_reads_the_mirror_and_disturbs_nothing)
{
    cluster_run((struct job){"ab", look_from_one_node, .options = keep_two});
    cr_assert_str_eq(disk_steps('b'), "1 2");
}

static void fail_on_swapped_nodes(struct rank *rank)
{
    expect_error(cluster_resume(&(int64_t){0}, rank, NULL), CKPT_ECONFLICT,
                 "give that node rank 0");
    expect_error(cluster_save_loss(rank, 1, 1), CKPT_EEXISTS, "at step 3 already");
}

Test(node_resumes, a_gather_neither_starts_afresh_nor_goes_back_while_a_blind_ranks_disk_is_ahead)
{
    const ckpt_run_options gather = {.flags = CKPT_RUN_GATHER};
    cluster_run((struct job){"ab", train, .last = 3, .options = gather, .lacks_mirror = true});
    cluster_run((struct job){"ba", fail_on_swapped_nodes, .options = gather, .lacks_mirror = true});
    ckpt_store *from = cluster_disk('a'), *to = cluster_disk('b');
    expect_ok(sync_stores(from, to, "run@2"));
    cluster_run((struct job){"ba", fail_on_swapped_nodes, .options = gather, .lacks_mirror = true});
    expect_ok(sync_stores(from, to, NULL));
    cluster_run((struct job){"ba", train, .resumes = 3, .options = gather, .lacks_mirror = true});
    ckpt_store_close(from);
    ckpt_store_close(to);
}
