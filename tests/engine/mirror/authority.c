/* One authority: where a run has a mirror, its log decides order, policy and removal. Each job here
 * is one process on the disk that its letter names. */
#include "tests/engine/nodes/cluster.h"

TestSuite(authority, .init = fixture_in_memory);

static const ckpt_rule last_two[] = {LAST(2)}, with_best[] = {LAST(2), LOWEST("loss", 1)};
static const ckpt_run_options keep_two = {.rules = last_two, .rule_count = 1};
static const ckpt_run_options keep_best = {.rules = with_best, .rule_count = 2};

static void go(const char *disk, int64_t resumes, int64_t last, bool lacks_mirror)
{
    cluster_run((struct job){disk, train, last, resumes, .options = keep_two,
                             .lacks_mirror = lacks_mirror});
}

static void hear_of_step_3(struct rank *rank)
{
    const char *warnings = take_warnings(rank->disk);
    expect_true(rank->comm.rank != 0 || (strstr(warnings, "run@3 (") &&
                                         strstr(warnings, "neither resumed from nor copied")));
    expect_text(listed_steps(rank), "5 6");
    train(rank);
}

Test(authority, a_stale_disk_that_went_on_by_itself_is_kept_and_named_and_never_copied)
{
    static const char *const stale[] = {"a", "cd"};
    for (size_t i = 0; i < COUNT_OF(stale); i++) {
        go(stale[i], 0, 1, false);
        go(stale[i], 1, 2, true);
        go(stale[i], 2, 3, true);
        go("b", 1, 6, false);
        cluster_run((struct job){stale[i], hear_of_step_3, .resumes = 6, .options = keep_two});
        expect_ok(disk_drain(NULL, *stale[i]));
        cr_assert_str_eq(mirror_steps(), "5 6");
        go(stale[i], 6, 10, false);
        go(stale[i], 10, 11, false);
        cr_assert_str_eq(mirror_steps(), "10 11");
        cr_assert_str_eq(disk_steps(*stale[i]), "3 10 11");
        scratch_remove(scratch_path("mirror"));
        disk_wipe('b');
    }
}

Test(authority, what_descends_from_the_mirrors_latest_outranks_it_without_a_claim)
{
    go("a", 0, 1, false);
    go("b", 1, 2, false);
    go("a", 2, 3, false);
    go("a", 3, 4, true);
    go("a", 4, 5, true);
    go("a", 5, 5, false);
    cr_assert_str_eq(mirror_steps(), "4 5");
}

static const char *ask_mirror(const char *sql)
{
    ckpt_store *mirror = fixture_store("mirror");
    const char *rows = query_text(mirror, sql);
    ckpt_store_close(mirror);
    return rows;
}

static void save_step_1_twice(struct rank *rank)
{
    expect_ok(cluster_save(rank, 1, (ckpt_save_options){.metadata = "1"}));
    expect_ok(cluster_save(rank, 1, (ckpt_save_options){.metadata = "2"}));
}

static void claim_in_vain(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, 1);
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .status = CKPT_EACCESS});
    expect_ok(cluster_save_loss(rank, 2, 1));
    expect_error(cluster_await_mirror(rank), CKPT_EACCESS, "the mirror is behind");
    cluster_die(rank);
}

static void repeat_step_1_unheard(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, 1);
    faults_add((struct fault){.ops = FAULT_PUT, .status = CKPT_EACCESS});
    expect_ok(cluster_save(rank, 1, (ckpt_save_options){.metadata = "3"}));
    cluster_die(rank);
}

Test(authority, a_repeat_of_the_resumed_step_outranks_every_earlier_save_of_it_without_a_claim)
{
    cluster_run((struct job){"a", .body = save_step_1_twice});
    cluster_run((struct job){"c", .body = claim_in_vain});
    cluster_run((struct job){"b", .body = repeat_step_1_unheard});
    expect_ok(disk_drain(NULL, 'b'));
    ckpt_store *disk = cluster_disk('b');
    expect_text(ask_mirror("SELECT latest_id FROM runs"), id_of(disk, "run@latest"));
    ckpt_store_close(disk);
}

static void roll_back(struct rank *rank)
{
    cluster_expect_resume(rank, "2", 2);
    if (rank->mirror)
        faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .status = CKPT_EACCESS});
    expect_ok(cluster_save_loss(rank, 3, 1));
    if (rank->mirror) {
        expect_error(cluster_await_mirror(rank), CKPT_EACCESS, "the mirror is behind");
        cluster_die(rank);
    }
}

Test(authority, a_rollback_outranks_the_mirrors_latest_only_with_a_claim)
{
    cluster_run((struct job){"a", train, .last = 5});
    cluster_run((struct job){"a", roll_back, .lacks_mirror = true});
    cluster_run((struct job){"a", train, .resumes = 5});
    cr_assert_str_eq(mirror_steps(), "1 2 3 4 5");
    cluster_run((struct job){"a", roll_back, .last = 3});
    faults_reset();
    cluster_run((struct job){"a", train, .resumes = 3});
    cr_assert_str_eq(mirror_steps(), "1 2 3 4 5 3");
}

Test(authority, a_mirror_that_is_added_later_gets_every_line_of_the_history)
{
    cluster_run((struct job){"a", train, .last = 4, .lacks_mirror = true});
    cluster_run((struct job){"a", roll_back, .lacks_mirror = true});
    cluster_run((struct job){"a", train, .resumes = 3});
    cr_assert_str_eq(mirror_steps(), "1 2 3 4 3");
}

static void train_with_losses(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, rank->job->resumes);
    for (int64_t step = rank->job->resumes + 1; step <= rank->job->last; step++) {
        expect_ok(cluster_save_loss(rank, step, step == 3 ? 1 : 2));
        expect_ok(cluster_await_mirror(rank));
    }
}

Test(authority, a_mirror_that_follows_goes_on_following_on_a_new_disk_and_past_an_old_one)
{
    go("a", 0, 1, false);
    cluster_run((struct job){"b", train_with_losses, 6, 1, .options = keep_best});
    cr_assert_str_eq(mirror_steps(), "3 5 6");
    cluster_run((struct job){"a", train_with_losses, 8, 6, .options = {0}});
    cluster_run((struct job){"cd", train_with_losses, 10, 8, .options = {0}});
    cr_assert_str_eq(mirror_steps(), "3 9 10");
    cr_assert_str_eq(disk_steps('d'), "9 10");
}

Test(authority, a_policy_that_a_person_gives_the_mirror_is_its_own_even_if_it_is_the_runs)
{
    go("a", 0, 1, false);
    ckpt_store *mirror = fixture_store("mirror");
    expect_ok(ckpt_store_set_policy(mirror, "run", last_two, 1));
    ckpt_store_close(mirror);
    cluster_run((struct job){"a", train_with_losses, 6, 1, .options = keep_best});
    cr_assert_str_eq(mirror_steps(), "5 6");
    cr_assert_str_eq(disk_steps('a'), "3 5 6");
}

static int remove_on(char letter, const char *address, unsigned flags)
{
    ckpt_store *disk = cluster_disk(letter);
    struct failure result = {0};
    failure_keep(&result, ckpt_store_remove(disk, address, flags));
    ckpt_store_close(disk);
    return failure_raise(&result);
}

Test(authority, removing_from_a_mirrored_run_must_say_where)
{
    go("a", 0, 2, false);
    expect_error(remove_on('a', "run@2", 0), CKPT_EINVAL, "everywhere, or local only");
    expect_error(remove_on('a', "run@7", 0), CKPT_ENOTFOUND, "does not exist");
    expect_ok(remove_on('a', "run@2", CKPT_REMOVE_LOCAL_ONLY));
    go("a", 2, 2, false);
    expect_ok(remove_on('a', "run@2", CKPT_REMOVE_EVERYWHERE));
    go("a", 1, 1, false);
}

Test(authority, a_removal_everywhere_changes_nothing_unless_it_reaches_the_mirror)
{
    go("a", 0, 2, false);
    ckpt_store *mirror = fixture_store("mirror");
    expect_ok(ckpt_store_tag(mirror, "run@2", "paper"));
    ckpt_store_close(mirror);
    expect_error(remove_on('a', "run@2", CKPT_REMOVE_EVERYWHERE), CKPT_ECONFLICT, "paper");
    cr_assert_str_eq(disk_steps('a'), "1 2");
}

Test(authority, what_is_removed_everywhere_comes_back_from_no_other_disk)
{
    go("ab", 0, 2, false);
    ckpt_store *mirror = fixture_store("mirror"), *copy = cluster_disk('c');
    expect_ok(sync_stores(mirror, copy, NULL));
    ckpt_store_close(copy);
    ckpt_store_close(mirror);
    expect_ok(remove_on('b', "run@latest", CKPT_REMOVE_EVERYWHERE));
    expect_ok(disk_drain(NULL, 'a'));
    go("c", 1, 1, false);
    cr_assert_str_eq(disk_steps('c'), "1");
    cr_assert_str_eq(disk_steps('a'), "1");
    cr_assert_str_eq(mirror_steps(), "1");
}

Test(authority, a_latest_that_a_person_removed_in_the_mirror_alone_is_kept_but_not_resumed)
{
    go("a", 0, 2, false);
    ckpt_store *mirror = fixture_store("mirror");
    expect_ok(ckpt_store_remove(mirror, "run@2", 0));
    ckpt_store_close(mirror);
    go("a", 1, 1, false);
    cr_assert_str_eq(disk_steps('a'), "1 2");
}

Test(authority, a_copy_packs_frozen_tensors_apart_as_their_save_did)
{
    const ckpt_run_options keep_one = {.rules = RULES(LAST(1))};
    cluster_run((struct job){"a", train_with_losses, .last = 3, .options = keep_one});
    cr_assert_lt(faults_bytes(FAULT_PUT, "/pack-"), 3 * STATE_BYTES - 1.9 * FROZEN_BYTES);
    cr_assert_lt(fixture_objects("mirror", "/pack-").bytes, 1.01 * STATE_BYTES);
}

static void save_nothing_there(struct rank *rank)
{
    ON_RANK_0(rank, faults_add((struct fault){.ops = FAULT_PUT, .status = CKPT_EACCESS}));
    expect_ok(cluster_save_loss(rank, 1, 1));
    cluster_die(rank);
}

Test(authority, a_mirror_that_has_only_heard_of_a_removal_still_takes_the_runs_policy)
{
    cluster_run((struct job){"a", save_nothing_there, .options = keep_two, .timeout_ms = 3000});
    faults_reset();
    ckpt_store *disk = cluster_disk('a');
    expect_ok(ckpt_store_remove(disk, "run@1", CKPT_REMOVE_EVERYWHERE));
    ckpt_store_close(disk);
    for (int64_t step = 1; step <= 3; step++)
        go("b", step - 1, step, false);
    cr_assert_str_eq(mirror_steps(), "2 3");
}
