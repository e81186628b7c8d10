/* Saving on node-local disks. Most of these have no mirror. */
#include "tests/engine/nodes/cluster.h"

#include <stdatomic.h>

TestSuite(node_saves, .init = fixture_in_memory);

static const ckpt_rule last_one[] = {LAST(1)}, last_and_best[] = {LAST(1), LOWEST("loss", 1)};
static const ckpt_run_options keep_one = {.rules = last_one, .rule_count = 1};
static const ckpt_run_options keep_best = {.rules = last_and_best, .rule_count = 2};

static void run_local(const char *disks, void (*body)(struct rank *), ckpt_run_options options)
{
    cluster_run((struct job){disks, body, .options = options, .lacks_mirror = true});
}

Test(node_saves, each_disk_has_its_own_share_and_shows_it_as_one)
{
    cluster_run((struct job){"abab", train, .last = 3, .options = keep_one, .lacks_mirror = true});
    uint64_t stored = 0;
    for (const char *letter = "ab"; *letter; letter++) {
        const char *folder = scratch_format("disk-%c", *letter);
        ckpt_store *disk = cluster_disk(*letter);
        ckpt_list *list;
        expect_ok(ckpt_store_list(&list, disk, "run", 0));
        cr_assert_eq(ckpt_list_count(list), 1);
        const ckpt_info *info = ckpt_list_get(list, 0);
        cr_assert(info->step == 3 && info->logical_bytes == STATE_BYTES);
        cr_assert(info->share == (uint32_t)(*letter - 'a') && info->share_count == 2);
        ckpt_checkpoint *checkpoint;
        expect_error(ckpt_checkpoint_open(&checkpoint, disk, "run"), CKPT_EINVAL,
                     "saved by 2 nodes");
        ckpt_list_free(list);
        ckpt_store_close(disk);
        expect_whole_and_clean(folder);
        cr_assert_eq(fixture_objects(folder, "/part-").count, 2);
        stored += fixture_objects(folder, "/pack-").bytes;
    }
    cr_assert_lt(stored, STATE_BYTES * 1.01);
}

static void save_twice(struct rank *rank)
{
    ckpt_op *op;
    expect_ok(cluster_submit(NULL, rank, 1));
    expect_ok(cluster_submit(&op, rank, 2));
    expect_error(ckpt_op_wait(op, CKPT_FOREVER), CKPT_EUNKNOWN, "every rank calls ckpt_run_wait");
    expect_ok(ckpt_run_wait(rank->run, CKPT_FOREVER));
    ckpt_progress progress = fixture_progress(op);
    expect_true(progress.reused_bytes == FROZEN_BYTES / 2 && strlen(progress.id) == 32);
    ckpt_role role = CKPT_ROLE_INIT;
    expect_ok(ckpt_run_role(&role, rank->run));
    expect_true(role.nodes == 2 && role.node == rank->comm.rank);
}

Test(node_saves, a_share_reuses_its_own_disks_chunks_and_ends_when_the_ranks_have_talked)
{
    run_local("ab", save_twice, keep_one);
}

static atomic_int commits;

static void count_commit(void *arg, const ckpt_commit_event *event)
{
    (void)arg;
    expect_true(event->saved->share_count == 0 && event->saved->new_bytes > STATE_BYTES);
    expect_text(event->saved->metadata, "{\"lr\": 1}");
    commits++;
}

static void save_and_train_on(struct rank *rank)
{
    ckpt_save *save;
    ckpt_op *op;
    ckpt_save_options options = {.struct_size = sizeof options,
                                 .metadata = rank->comm.rank == 0 ? "{\"lr\": 1}" : NULL};
    expect_ok(ckpt_save_begin(&save, rank->run, 1, &options));
    expect_ok(ckpt_save_add(save, cluster_state(rank, 1).pieces, 3));
    expect_ok(ckpt_save_submit(&op, save));
    ckpt_list *list;
    expect_error(ckpt_run_resolve(&list, rank->run, "latest", 0), CKPT_EINVAL,
                 "on every rank first");
    while (ckpt_op_wait(op, 0) == CKPT_EPENDING)
        expect_ok(ckpt_run_due(&(unsigned){0}, rank->run, 2));
    expect_ok(fixture_finish(op));
    expect_ok(ckpt_run_resolve(&list, rank->run, "latest", CKPT_LIST_METADATA));
    expect_text(ckpt_list_get(list, 0)->metadata, "{\"lr\": 1}");
    ckpt_list_free(list);
}

Test(node_saves, asking_whether_a_save_is_due_brings_the_outcome_of_the_last)
{
    run_local("aab", save_and_train_on, (ckpt_run_options){.on_commit = count_commit});
    cr_assert_eq(commits, 1);
}

static void score_on_the_last_rank(struct rank *rank)
{
    const double losses[] = {3, 1, 2, 4};
    for (int64_t step = 1; step <= 4; step++) {
        expect_ok(cluster_submit(NULL, rank, step));
        if (rank->comm.rank == 2)
            expect_ok(ckpt_run_set_metrics(rank->run, scratch_format("%d", (int)step),
                                           &(ckpt_metric){"loss", losses[step - 1]}, 1));
    }
    unsigned best;
    expect_ok(ckpt_run_would_be_best(&best, rank->run, NULL, 1.5, 5));
    expect_true(!best);
    expect_ok(ckpt_run_would_be_best(&best, rank->run, NULL, 0.5, 5));
    expect_true(best);
    expect_text(listed_steps(rank), "2 4");
}

static void resume_the_best(struct rank *rank)
{
    cluster_expect_resume(rank, "best", 2);
}

Test(node_saves, a_metric_from_any_node_decides_what_all_of_them_keep)
{
    run_local("abc", score_on_the_last_rank, keep_best);
    for (const char *disk = "abc"; *disk; disk++)
        cr_assert_str_eq(disk_steps(*disk), "2 4");
    run_local("bca", resume_the_best, keep_best);
}

static void edit_one_disk(void)
{
    ckpt_store *disk = cluster_disk('b');
    expect_ok(ckpt_store_tag(disk, "run@1", "paper"));
    expect_ok(ckpt_store_set_policy(disk, "run", RULES(LAST(2))));
    ckpt_table *decisions;
    expect_ok(ckpt_store_prune(&decisions, disk, "run", 0));
    ckpt_table_free(decisions);
    ckpt_store_close(disk);
}

static void train_beside_an_operator(struct rank *rank)
{
    expect_ok(cluster_save_loss(rank, 1, 1));
    ON_RANK_0(rank, edit_one_disk());
    for (int64_t step = 2; step <= 5; step++)
        expect_ok(cluster_save_loss(rank, step, 1));
    cluster_expect_resume(rank, "paper", 1);
}

Test(node_saves, a_tag_or_a_policy_that_a_person_sets_on_one_disk_counts_for_all)
{
    run_local("ab", train_beside_an_operator, keep_one);
    cr_assert_str_eq(disk_steps('a'), "1 4 5");
    cr_assert_str_eq(disk_steps('b'), "1 4 5");
}

Test(node_saves, pruning_one_disk_removes_no_share)
{
    cluster_run((struct job){"ab", train, .last = 3, .lacks_mirror = true});
    ckpt_store *disk = cluster_disk('a');
    ckpt_table *decisions;
    expect_ok(ckpt_store_set_policy(disk, "run", RULES(LAST(1))));
    expect_ok(ckpt_store_prune(&decisions, disk, "run", 0));
    cr_assert_str_eq(table_text(decisions, "action"), "keep; keep; keep");
    ckpt_table_free(decisions);
    ckpt_store_close(disk);
}

static void repeat_a_step(struct rank *rank)
{
    const char *tag = "again";
    expect_ok(cluster_save_loss(rank, 1, 1));
    expect_ok(cluster_save(rank, 1, (ckpt_save_options){.tags = &tag, .tag_count = 1}));
    expect_text(listed_steps(rank), "1");
    cluster_expect_resume(rank, "again", 1);
    struct state_pieces state = cluster_state(rank, 1);
    *(uint8_t *)state.pieces[0].data ^= rank->comm.rank == 1;
    expect_ok(ckpt_run_save(rank->run, 1, state.pieces, 3, NULL));
    expect_text(listed_steps(rank), "1 1");
}

Test(node_saves, a_second_save_of_a_step_is_stored_only_if_some_nodes_share_differs)
{
    run_local("ab", repeat_a_step, keep_one);
    cr_assert_str_eq(disk_steps('a'), "1 1");
    expect_whole_and_clean("disk-a");
}

static void save_what_does_not_add_up(struct rank *rank)
{
    bool is_odd = rank->comm.rank == 1;
    expect_ok(cluster_save_loss(rank, 1, 1));
    struct state_pieces state = cluster_state(rank, 2);
    expect_error(ckpt_run_save(rank->run, 2, state.pieces + is_odd, 3 - is_odd, NULL), CKPT_EINVAL,
                 "model.w");
    ((uint8_t *)state.pieces[2].data)[COMMON_BYTES - 1] ^= is_odd;
    expect_error(ckpt_run_save(rank->run, 2, state.pieces, 3, NULL), CKPT_EINVAL, "optim.common");
    expect_text(listed_steps(rank), "1");
    expect_ok(cluster_save_loss(rank, 2, 1));
}

Test(node_saves, a_gap_or_copies_that_differ_between_nodes_fail_the_save_by_name)
{
    cluster_run((struct job){"abc", save_what_does_not_add_up, .options = keep_one});
    cr_assert_str_eq(mirror_steps(), "2");
    expect_whole_and_clean("disk-b");
}

static void save_to_a_full_disk(struct rank *rank)
{
    expect_ok(cluster_save_loss(rank, 1, 1));
    expect_ok(cluster_await_mirror(rank));
    ON_RANK_0(rank, faults_add((struct fault){
                        .ops = FAULT_PUT, .key = "/pack-", .status = CKPT_ENOSPACE}));
    expect_error(cluster_save_loss(rank, 2, 1), CKPT_ENOSPACE, "disk-b");
    expect_true(strstr(ckpt_error_message(), "free some space there, or replace the node"));
    expect_ok(cluster_await_mirror(rank));
    expect_text(listed_steps(rank), "1");
    ON_RANK_0(rank, expect_text(disk_steps('a'), "1"), faults_reset());
    expect_ok(cluster_save_loss(rank, 3, 1));
}

Test(node_saves, a_full_disk_fails_the_save_on_every_rank_and_costs_no_checkpoint)
{
    cluster_run((struct job){"aaBB", save_to_a_full_disk, .options = keep_one});
    expect_in_mirror("run", 3);
    expect_whole_and_clean("disk-a");
    expect_whole_and_clean("disk-b");
}

Test(node_saves, a_read_only_disk_is_named_when_the_run_opens)
{
    faults_add((struct fault){.ops = FAULT_PUT, .status = CKPT_EACCESS});
    cluster_run((struct job){"aB", train, .refusal = CKPT_EACCESS, .words = "disk-b: "});
    cluster_run((struct job){"Ba", train, .refusal = CKPT_EACCESS, .words = "make it writable"});
}

Test(node_saves, separate_disks_need_a_mirror_or_the_flag)
{
    cluster_run((struct job){"ab", train, .lacks_mirror = true, .refusal = CKPT_EINVAL,
                             .words = "give the run a mirror or node_local"});
}

Test(node_saves, a_disk_with_another_stores_run_of_that_name_is_refused)
{
    cluster_run((struct job){"xy", train, .last = 9, .lacks_mirror = true});
    cluster_run((struct job){"ab", train, .last = 1});
    for (int lacks_mirror = 0; lacks_mirror < 2; lacks_mirror++)
        cluster_run((struct job){"abx", train, .lacks_mirror = lacks_mirror,
                                 .refusal = CKPT_ECONFLICT, .words = "disk-x"});
    disk_wipe('a');
    cluster_run((struct job){"ax", train, .refusal = CKPT_ECONFLICT, .words = "disk-x"});
    cr_assert_str_eq(disk_steps('x'), "1 2 3 4 5 6 7 8 9");
    cr_assert_str_eq(mirror_steps(), "1");
}

static void save_without_resuming(struct rank *rank)
{
    expect_error(cluster_save_loss(rank, 2, 1), CKPT_EEXISTS, "at step 2 already");
    ckpt_piece other = ranks_shard(&rank->comm, fixture_tensor("other", MIB, 1));
    expect_error(ckpt_run_save(rank->run, 3, &other, 1, NULL), CKPT_EEXISTS, "other tensors");
    for (int64_t step = 3; step <= 4; step++)
        expect_ok(ckpt_run_save(rank->run, step, cluster_state(rank, step).pieces, 2, NULL));
    expect_text(listed_steps(rank), "2 4");
}

Test(node_saves, a_new_job_is_judged_against_the_whole_of_the_latest_checkpoint)
{
    cluster_run((struct job){"ab", train, .last = 2, .options = keep_one, .lacks_mirror = true});
    run_local("cba", save_without_resuming, keep_one);
    cr_assert_str_eq(disk_steps('a'), "2 4");
}

static void be_overtaken(struct rank *rank)
{
    expect_ok(cluster_save_loss(rank, 1, 1));
    ON_RANK_0(rank, cluster_run((struct job){"ba", train, .resumes = 1, .last = 2,
                                             .options = keep_one, .lacks_mirror = true}));
    expect_error(cluster_save_loss(rank, 5, 1), CKPT_ECONFLICT, "a newer job");
}

Test(node_saves, a_newer_job_on_the_same_disks_fences_the_older)
{
    run_local("ab", be_overtaken, keep_one);
    cluster_run((struct job){"ab", train, .resumes = 2, .lacks_mirror = true});
}

/* A blocking save reads its pieces only once it has begun. */
static int start_a_newer_job(void *arg, uint64_t offset, void *bytes, size_t size)
{
    (void)arg;
    if (offset == 0)
        cluster_run((struct job){"ba", train, .last = 2, .lacks_mirror = true});
    memset(bytes, 1, size);
    return CKPT_OK;
}

static void be_overtaken_while_saving(struct rank *rank)
{
    struct state_pieces state = cluster_state(rank, 1);
    if (rank->comm.rank == 1) {
        state.pieces[0].data = NULL;
        state.pieces[0].stream = start_a_newer_job;
    }
    ckpt_save_options blocking = CKPT_SAVE_OPTIONS_INIT;
    blocking.flags = CKPT_SAVE_BLOCKING;
    int rc = ckpt_run_save(rank->run, 1, state.pieces, 3, &blocking);
    expect_error(rc == CKPT_OK ? ckpt_run_wait(rank->run, CKPT_FOREVER) : rc, CKPT_ECONFLICT, "");
    expect_error(cluster_save_loss(rank, 5, 1), CKPT_ECONFLICT, "a newer job");
}

Test(node_saves, a_job_that_is_fenced_during_its_first_save_does_not_claim_the_run_again)
{
    run_local("ab", be_overtaken_while_saving, keep_one);
    cluster_run((struct job){"ab", train, .resumes = 2, .lacks_mirror = true});
}
