/* The local store is reached by its plain path here, so that faults strike the mirror alone. */
#include "tests/support/upkeep.h"

#include <stdio.h>

TestSuite(mirror, .init = fixture_in_memory);

struct node {
    ckpt_store *local, *remote;
    ckpt_run *run;
};

static const ckpt_rule last_and_best[] = {
    {sizeof(ckpt_rule), CKPT_KEEP_LAST, 1, NULL, 0},
    {sizeof(ckpt_rule), CKPT_KEEP_LOWEST, 1, "loss", 0},
};

static struct node start_with(const char *disk, ckpt_run_options options)
{
    struct node started = {.remote = fixture_store("mirror")};
    expect_ok(ckpt_store_open(&started.local, scratch_path(disk), NULL));
    options.mirror = started.remote;
    started.run = fixture_run_with(started.local, "run", options);
    return started;
}

static struct node start(const char *disk)
{
    return start_with(disk, (ckpt_run_options){.rules = last_and_best, .rule_count = 2});
}

static void stop(struct node *node)
{
    expect_ok(ckpt_run_close(node->run));
    ckpt_store_close(node->local);
    ckpt_store_close(node->remote);
}

static int save(const struct node *node, int64_t step, double loss)
{
    ckpt_piece w = fixture_tensor("w", 100 * KIB, (uint64_t)step);
    ckpt_save_options options = {
        .struct_size = sizeof options, .metrics = &(ckpt_metric){"loss", loss}, .metric_count = 1};
    return ckpt_run_save(node->run, step, &w, 1, &options);
}

static int await_mirror(const struct node *node)
{
    ckpt_op *op;
    TRY(ckpt_run_await_mirror(&op, node->run));
    return fixture_finish(op);
}

static ckpt_mirror_lag lag_of(const struct node *node)
{
    ckpt_mirror_lag lag = CKPT_MIRROR_LAG_INIT;
    expect_ok(ckpt_run_mirror_lag(&lag, node->run));
    return lag;
}

/* Resumes, checks the bytes, and gives the step. */
static int64_t resume(const struct node *node, const char *ref)
{
    ckpt_piece w = fixture_tensor("w", 100 * KIB, 0);
    ckpt_resume_options options = {
        .struct_size = sizeof options, .ref = ref, .pieces = &w, .piece_count = 1};
    ckpt_checkpoint *resumed;
    expect_ok(ckpt_run_resume(&resumed, node->run, &options));
    cr_assert_not_null(resumed);
    int64_t step = ckpt_checkpoint_info(resumed)->step;
    ckpt_checkpoint_close(resumed);
    cr_assert_arr_eq(w.data, fixture_tensor("w", 100 * KIB, (uint64_t)step).data, 100 * KIB);
    return step;
}

Test(mirror, a_job_on_an_empty_disk_resumes_from_the_mirror_and_goes_on)
{
    struct node first = start("disk1");
    expect_ok(save(&first, 1, 0.1));
    expect_ok(save(&first, 2, 0.5));
    stop(&first);

    struct node second = start("disk2");
    cr_assert_eq(resume(&second, NULL), 2);
    expect_ok(save(&second, 3, 0.4));
    unsigned would;
    expect_ok(ckpt_run_would_be_best(&would, second.run, NULL, 0.2, 4));
    cr_assert_not(would);
    expect_ok(await_mirror(&second));
    cr_assert_str_eq(fixture_steps(second.remote, "run"), "1 3");
    cr_assert_eq(resume(&second, "best"), 1);
    stop(&second);
}

Test(mirror, resume_takes_the_newer_of_the_two_stores)
{
    struct node first = start("disk1");
    expect_ok(save(&first, 1, 0.5));
    stop(&first);
    struct node second = start("disk2");
    cr_assert_eq(resume(&second, NULL), 1);
    expect_ok(save(&second, 2, 0.4));
    stop(&second);

    first = start("disk1");
    cr_assert_eq(resume(&first, NULL), 2);
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .hang = true});
    expect_ok(save(&first, 3, 0.3));
    cr_assert_eq(resume(&first, NULL), 3);
    faults_release();
    stop(&first);
}

Test(mirror, one_that_cannot_be_read_is_no_fresh_start)
{
    struct node job = start("disk");
    faults_add((struct fault){.ops = FAULT_LIST, .status = CKPT_EACCESS});
    ckpt_checkpoint *resumed;
    expect_error(ckpt_run_resume(&resumed, job.run, NULL), CKPT_EACCESS,
                 "the mirror cannot be read");
    faults_reset();
    stop(&job);
}

Test(mirror, training_goes_on_while_it_hangs_and_the_newest_and_best_arrive)
{
    struct node job = start("disk");
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .hang = true});
    expect_ok(save(&job, 1, 0.9));
    faults_await_hung(1);
    for (int64_t step = 2; step <= 6; step++)
        expect_ok(save(&job, step, step == 3 ? 0.1 : 0.5));
    ckpt_mirror_lag lag = lag_of(&job);
    cr_assert_eq(lag.checkpoints, 2);
    cr_assert_eq(lag.logical_bytes, 200 * KIB);
    cr_assert_eq(lag.mirrored_step, -1);

    faults_release();
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "3 6");
    cr_assert_str_eq(fixture_steps(job.local, "run"), "3 6");
    cr_assert_eq(faults_count(FAULT_PUT, "/pack-"), 3);
    lag = lag_of(&job);
    cr_assert(lag.checkpoints == 0 && lag.behind_ms == 0 && lag.mirrored_step == 6);
    stop(&job);
}

Test(mirror, one_that_is_down_shows_why_and_catches_up)
{
    struct node job = start("disk");
    faults_add((struct fault){.status = CKPT_EACCESS});
    for (int64_t step = 1; step <= 4; step++)
        expect_ok(save(&job, step, (double)step));
    expect_error(await_mirror(&job), CKPT_EACCESS, "the mirror is behind");
    cr_assert_eq(lag_of(&job).status, CKPT_EACCESS);
    cr_assert_str_eq(fixture_steps(job.local, "run"), "1 4");
    faults_reset();
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1 4");
    stop(&job);
}

Test(mirror, what_its_own_policy_wants_is_held_until_copied_even_across_a_restart)
{
    const ckpt_rule every_other = {sizeof(ckpt_rule), CKPT_KEEP_EVERY, 2, NULL, 0};
    ckpt_run_options options = {.rules = last_and_best,
                                .rule_count = 1,
                                .mirror_rules = &every_other,
                                .mirror_rule_count = 1};
    struct node job = start_with("disk", options);
    faults_add((struct fault){.status = CKPT_EACCESS});
    for (int64_t step = 1; step <= 5; step++)
        expect_ok(save(&job, step, 1));
    expect_error(ckpt_run_close(job.run), CKPT_EACCESS, "the mirror is behind");
    ckpt_table *pruned;
    expect_ok(ckpt_store_prune(&pruned, job.local, "run", 0));
    cr_assert_str_eq(ckpt_table_get(pruned, 0, 4)->text, "not yet mirrored");
    ckpt_table_free(pruned);
    cr_assert_str_eq(fixture_steps(job.local, "run"), "2 4 5");
    job.run = NULL;
    stop(&job);

    faults_reset();
    job = start_with("disk", options);
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "2 4 5");
    cr_assert_str_eq(fixture_steps(job.local, "run"), "5");
    stop(&job);
}

static int refuse_all_but_the_essential(void *arg, const struct fault_event *event)
{
    (void)arg;
    return event->op == FAULT_PUT && !(event->flags & CKPT_PUT_ESSENTIAL) ? CKPT_ENOSPACE : CKPT_OK;
}

Test(mirror, holds_that_have_filled_the_disk_are_released_once_it_is_back)
{
    struct node job = start_with("disk", (ckpt_run_options){.flags = CKPT_RUN_SET_MIRROR_POLICY,
                                                            .rules = last_and_best,
                                                            .rule_count = 1});
    faults_add((struct fault){.status = CKPT_EACCESS});
    expect_ok(save(&job, 1, 1));
    expect_ok(save(&job, 2, 1));
    expect_error(ckpt_run_close(job.run), CKPT_EACCESS, "the mirror is behind");
    job.run = NULL;
    stop(&job);

    faults_reset();
    faults_set_hook(refuse_all_but_the_essential, NULL);
    job.local = fixture_store("disk");
    expect_ok(ckpt_store_open(&job.remote, scratch_path("mirror"), NULL));
    job.run = fixture_run_with(
        job.local, "run",
        (ckpt_run_options){.flags = CKPT_RUN_SET_MIRROR_POLICY, .mirror = job.remote});
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1 2");
    cr_assert_str_eq(fixture_steps(job.local, "run"), "2");
    stop(&job);
}

Test(mirror, a_policy_set_there_by_a_person_stays)
{
    ckpt_store *remote = fixture_store("mirror");
    const ckpt_rule last_three = {sizeof(ckpt_rule), CKPT_KEEP_LAST, 3, NULL, 0};
    expect_ok(ckpt_store_set_policy(remote, "run", &last_three, 1));
    ckpt_store_close(remote);
    struct node job = start("disk");
    for (int64_t step = 1; step <= 4; step++)
        expect_ok(save(&job, step, -(double)step));
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "2 3 4");
    cr_assert_str_eq(fixture_steps(job.local, "run"), "4");
    stop(&job);
}

Test(mirror, a_chunk_damaged_locally_is_read_from_it)
{
    struct node job = start("disk");
    expect_ok(save(&job, 1, 1));
    expect_ok(await_mirror(&job));
    fixture_flip(fixture_objects("disk", "/pack-").paths[0], 1000);
    cr_assert_eq(resume(&job, NULL), 1);
    char warning[1024];
    cr_assert(ckpt_store_next_warning(job.local, warning, sizeof warning));
    cr_assert_not_null(strstr(warning, "read from the mirror"), "%s", warning);

    scratch_remove(fixture_objects("disk", "/root").paths[0]);
    cr_assert_eq(resume(&job, NULL), 1);
    stop(&job);
}

Test(mirror, a_job_that_did_not_resume_cannot_go_behind_it)
{
    struct node first = start("disk1");
    expect_ok(save(&first, 10, 1));
    stop(&first);
    struct node second = start("disk2");
    expect_error(save(&second, 1, 1), CKPT_EEXISTS, "at step 10 already");
    stop(&second);
}

Test(mirror, a_preempted_job_on_another_disk_learns_of_its_successor)
{
    struct node old = start("disk1");
    expect_ok(save(&old, 1, 1));
    expect_ok(await_mirror(&old));
    struct node successor = start("disk2");
    cr_assert_eq(resume(&successor, NULL), 1);
    expect_ok(save(&successor, 2, 1));
    stop(&successor);
    expect_ok(await_mirror(&old));
    expect_error(save(&old, 2, 1), CKPT_ECONFLICT, "a newer job");
    stop(&old);
}

static uint64_t latest_generation(ckpt_store *store)
{
    ckpt_list *list;
    expect_ok(ckpt_store_resolve(&list, store, "run", 0));
    uint64_t generation = ckpt_list_get(list, 0)->generation;
    ckpt_list_free(list);
    return generation;
}

Test(mirror, a_successor_fences_the_old_job_before_its_first_checkpoint_has_arrived)
{
    struct node old = start("disk1");
    expect_ok(save(&old, 1, 1));
    expect_ok(await_mirror(&old));
    struct node successor = start("disk2");
    cr_assert_eq(resume(&successor, NULL), 1);
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .hang = true});
    expect_ok(save(&successor, 2, 1));
    faults_await_hung(1);
    expect_ok(await_mirror(&old));
    expect_error(save(&old, 2, 1), CKPT_ECONFLICT, "a newer job");

    struct node third = start("disk3");
    cr_assert_eq(resume(&third, NULL), 1);
    expect_ok(save(&third, 2, 1));
    cr_assert_eq(latest_generation(third.local), 3);
    faults_release();
    stop(&old);
    stop(&successor);
    stop(&third);
}

Test(mirror, of_two_jobs_that_take_one_generation_the_later_to_save_goes_on)
{
    struct node first = start("disk1"), second = start("disk2");
    expect_ok(await_mirror(&second));
    expect_ok(save(&first, 10, 1));
    expect_ok(await_mirror(&first));
    expect_ok(save(&second, 1, 1));
    expect_ok(await_mirror(&second));
    expect_ok(await_mirror(&first));
    expect_error(save(&first, 11, 1), CKPT_ECONFLICT, "a newer job");
    for (int64_t step = 2; step <= 3; step++) {
        expect_ok(save(&second, step, 2));
        expect_ok(await_mirror(&second));
        cr_assert_eq(latest_generation(second.remote), 2);
    }
    cr_assert_eq(resume(&first, NULL), 3);
    stop(&first);
    stop(&second);
}

/* Another handle reaches the mirror by its plain path, and so past the faults. */
static struct node start_cut_off(ckpt_store **remote)
{
    struct node node = start("disk1");
    expect_ok(await_mirror(&node));
    faults_add((struct fault){.status = CKPT_EACCESS});
    expect_ok(save(&node, 10, 1));
    expect_error(await_mirror(&node), CKPT_EACCESS, "the mirror is behind");
    expect_ok(ckpt_store_open(remote, scratch_path("mirror"), NULL));
    return node;
}

static struct node start_successor(ckpt_store *remote, int64_t step)
{
    struct node node = {.remote = remote};
    expect_ok(ckpt_store_open(&node.local, scratch_path("disk2"), NULL));
    node.run = fixture_run_with(
        node.local, "run",
        (ckpt_run_options){.mirror = remote, .rules = last_and_best, .rule_count = 1});
    expect_ok(save(&node, step, 1));
    expect_ok(await_mirror(&node));
    return node;
}

/* The successor is at step 10 too. */
static void expect_yields(struct node *old, struct node *successor)
{
    expect_error(await_mirror(old), CKPT_ECONFLICT, "this job's checkpoints stay local");
    expect_error(save(old, 11, 1), CKPT_ECONFLICT, "another job took over");
    cr_assert_str_eq(fixture_steps(old->local, "run"), "10");
    cr_assert_eq(lag_of(old).checkpoints, 1);
    expect_ok(save(successor, 12, 0.5));
    expect_ok(await_mirror(successor));
    cr_assert_str_eq(fixture_steps(successor->remote, "run"), "12");
    expect_error(ckpt_run_close(old->run), CKPT_ECONFLICT, "stay local");
    old->run = NULL;
    stop(old);
    stop(successor);
}

Test(mirror, a_job_that_was_cut_off_from_it_yields_to_one_that_has_got_as_far)
{
    ckpt_store *remote;
    struct node old = start_cut_off(&remote), successor = start_successor(remote, 10);
    faults_reset();
    expect_yields(&old, &successor);
}

Test(mirror, a_job_that_was_cut_off_goes_on_if_it_is_further_and_the_other_stays_as_a_fallback)
{
    ckpt_store *remote;
    struct node old = start_cut_off(&remote), other = start_successor(remote, 2);
    faults_reset();
    expect_ok(await_mirror(&old));
    cr_assert_eq(latest_generation(old.remote), 2);
    expect_ok(await_mirror(&other));
    expect_error(save(&other, 3, 1), CKPT_ECONFLICT, "a newer job");
    for (int64_t step = 11; step <= 13; step++) {
        expect_ok(save(&old, step, 0.5));
        expect_ok(await_mirror(&old));
    }
    cr_assert_str_eq(fixture_steps(old.remote, "run"), "2 11 13");
    cr_assert_eq(resume(&other, NULL), 13);
    stop(&old);
    stop(&other);
}

Test(mirror, a_job_whose_claim_was_held_up_yields_too)
{
    struct node old = start("disk1");
    expect_ok(await_mirror(&old));
    faults_add((struct fault){.ops = FAULT_PUT, .key = "log/", .hang = true});
    expect_ok(save(&old, 10, 1));
    faults_await_hung(1);
    ckpt_store *remote;
    expect_ok(ckpt_store_open(&remote, scratch_path("mirror"), NULL));
    struct node successor = start_successor(remote, 10);
    faults_release();
    expect_yields(&old, &successor);
}

Test(mirror, a_job_whose_checkpoint_a_person_synced_there_has_no_rival)
{
    ckpt_store *remote;
    struct node job = start_cut_off(&remote);
    expect_ok(sync_stores(job.local, remote, NULL));
    ckpt_store_close(remote);
    faults_reset();
    expect_ok(await_mirror(&job));
    expect_ok(save(&job, 11, 1));
    cr_assert_eq(latest_generation(job.local), 1);
    stop(&job);
}

Test(mirror, a_copy_is_pending_until_its_commit_there_is_durable)
{
    struct node job = start("disk");
    expect_ok(save(&job, 1, 1));
    expect_ok(await_mirror(&job));
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .hang = true});
    expect_ok(save(&job, 2, 1));
    faults_await_hung(1);
    faults_add((struct fault){.ops = FAULT_SYNC, .status = CKPT_EACCESS});
    faults_add((struct fault){.ops = FAULT_PUT, .key = "log/", .after = true, .status = CKPT_EIO});
    faults_release();
    expect_error(await_mirror(&job), CKPT_EACCESS, "the mirror is behind");
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1 2");
    cr_assert_eq(lag_of(&job).checkpoints, 1);
    faults_reset();
    stop(&job);
}

Test(mirror, a_job_lists_and_resolves_both_stores_as_one)
{
    struct node first = start("disk1");
    expect_ok(save(&first, 1, 0.1));
    stop(&first);
    struct node second = start("disk2");
    cr_assert_eq(resume(&second, NULL), 1);
    expect_ok(save(&second, 2, 0.5));
    expect_ok(await_mirror(&second));
    ckpt_list *list;
    expect_ok(ckpt_run_list(&list, second.run, 0));
    cr_assert_eq(ckpt_list_count(list), 2);
    cr_assert(ckpt_list_get(list, 0)->step == 1 && ckpt_list_get(list, 1)->step == 2);
    ckpt_list_free(list);
    expect_ok(ckpt_run_resolve(&list, second.run, "best", CKPT_LIST_METADATA));
    cr_assert_eq(ckpt_list_get(list, 0)->step, 1);
    ckpt_list_free(list);
    expect_error(ckpt_run_resolve(&list, second.run, "7", 0), CKPT_ENOTFOUND, "run@7");
    stop(&second);
}

Test(mirror, a_base_that_only_it_has_stays_the_base)
{
    ckpt_piece w = fixture_tensor("w", KIB, 1);
    ckpt_store *remote = fixture_store("mirror");
    ckpt_run *pretraining = fixture_run(remote, "base");
    expect_ok(ckpt_run_save(pretraining, 9, &w, 1, NULL));
    expect_ok(ckpt_run_close(pretraining));
    ckpt_store_close(remote);

    struct node job = start("disk");
    ckpt_save_options tuned = {.struct_size = sizeof tuned, .base = "base@9"};
    expect_ok(ckpt_run_save(job.run, 1, &w, 1, &tuned));
    expect_ok(await_mirror(&job));
    expect_error(ckpt_store_remove(job.remote, "base@9", 0), CKPT_ECONFLICT, "is the base");

    /* The copier holds the mirror's log while it hangs here, and no save may need that. */
    faults_add((struct fault){.ops = FAULT_LIST, .key = "log/", .hang = true});
    expect_ok(ckpt_run_save(job.run, 2, &w, 1, &tuned));
    faults_await_hung(1);
    expect_ok(ckpt_run_save(job.run, 3, &w, 1, &tuned));
    faults_release();
    tuned.base = "base@10";
    expect_error(ckpt_run_save(job.run, 4, &w, 1, &tuned), CKPT_ENOTFOUND, "the base");
    stop(&job);
}

Test(mirror, one_that_is_wiped_gets_its_checkpoints_and_policy_back)
{
    struct node job = start("disk");
    expect_ok(save(&job, 1, 0.1));
    expect_ok(save(&job, 2, 0.5));
    expect_ok(await_mirror(&job));
    cr_assert_eq(rename(scratch_path("mirror"), scratch_path("gone")), 0);
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1 2");
    expect_ok(save(&job, 3, 0.5));
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1 3");
    stop(&job);
}

Test(mirror, a_checkpoint_damaged_before_its_copy_is_pending_until_it_is_repaired)
{
    struct node job = start("disk");
    expect_ok(await_mirror(&job));
    faults_add((struct fault){.status = CKPT_EACCESS});
    expect_ok(save(&job, 1, 1));
    ckpt_store *donor = NULL;
    ckpt_op *op;
    expect_ok(ckpt_store_open(&donor, scratch_path("donor"), NULL));
    expect_ok(sync_stores(job.local, donor, NULL));
    fixture_flip(fixture_objects("disk", "/pack-").paths[0], 1000);
    faults_reset();
    expect_error(await_mirror(&job), CKPT_ECORRUPT, "run@1 is damaged");
    expect_error(await_mirror(&job), CKPT_ECORRUPT, "run@1 is damaged");
    cr_assert_eq(lag_of(&job).checkpoints, 1);

    expect_ok(ckpt_store_repair(&op, job.local, donor));
    expect_ok(fixture_finish(op));
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1");
    ckpt_store_close(donor);
    stop(&job);
}

static void damage_first_checkpoint(ckpt_store *store, const char *folder)
{
    ckpt_piece w = fixture_tensor("w", 100 * KIB, 1);
    fixture_flip(fixture_objects(folder, "/pack-").paths[0], 1000);
    expect_error(fixture_compare(store, "run@1", &w, 1), CKPT_ECORRUPT, "damaged");
}

static void expect_whole_latest(const struct node *node)
{
    ckpt_list *list;
    expect_ok(ckpt_run_resolve(&list, node->run, "latest", 0));
    cr_assert_eq(ckpt_list_get(list, 0)->state, CKPT_STATE_LIVE);
    ckpt_list_free(list);
}

Test(mirror, latest_is_its_copy_when_every_local_checkpoint_is_damaged)
{
    struct node job = start("disk");
    expect_ok(save(&job, 1, 1));
    expect_ok(await_mirror(&job));
    damage_first_checkpoint(job.local, "disk");
    expect_whole_latest(&job);
    stop(&job);
}

Test(mirror, a_copy_that_is_damaged_there_is_sent_again)
{
    struct node job = start("disk");
    expect_ok(save(&job, 1, 1));
    expect_ok(await_mirror(&job));
    damage_first_checkpoint(job.remote, "mirror");
    expect_whole_latest(&job);
    expect_ok(await_mirror(&job));
    expect_text(query_text(job.remote, "SELECT step, state FROM checkpoints"), "1|live");
    stop(&job);
    expect_whole_and_clean("mirror");
}

Test(mirror, one_that_keeps_everything_goes_on_doing_so_for_a_job_that_does_not_say)
{
    struct node job = start_with("disk", (ckpt_run_options){.flags = CKPT_RUN_SET_MIRROR_POLICY,
                                                            .rules = last_and_best,
                                                            .rule_count = 2});
    expect_ok(save(&job, 1, 0.9));
    expect_ok(save(&job, 2, 0.8));
    stop(&job);
    job = start("disk");
    expect_ok(save(&job, 3, 0.7));
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1 2 3");
    stop(&job);
}

Test(mirror, it_follows_a_policy_that_is_cleared_under_the_job)
{
    struct node job = start("disk");
    expect_ok(save(&job, 1, 0.9));
    expect_ok(ckpt_store_set_policy(job.local, "run", NULL, 0));
    expect_ok(await_mirror(&job));
    expect_ok(save(&job, 2, 0.8));
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1 2");
    stop(&job);
}

Test(mirror, an_old_disk_does_not_bring_back_its_old_policy)
{
    const ckpt_rule last_three = {sizeof(ckpt_rule), CKPT_KEEP_LAST, 3, NULL, 0};
    ckpt_run_options generous = {.rules = &last_three, .rule_count = 1};
    struct node job = start("disk1");
    expect_ok(save(&job, 1, 0.9));
    expect_ok(await_mirror(&job));
    faults_add((struct fault){.status = CKPT_EACCESS});
    expect_ok(save(&job, 2, 0.1));
    expect_error(ckpt_run_close(job.run), CKPT_EACCESS, "the mirror is behind");
    job.run = NULL;
    faults_reset();
    expect_ok(ckpt_store_set_policy(job.remote, "run", &last_three, 1));
    stop(&job);

    job = start_with("disk1", generous);
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1 2");
    stop(&job);
}

Test(mirror, a_policy_that_is_committed_during_a_round_arrives_before_its_checkpoint)
{
    struct node job = start_with("disk", (ckpt_run_options){.rules = RULES(LAST(1))});
    expect_ok(save(&job, 1, 1));
    stop(&job);
    job = start_with("disk", (ckpt_run_options){.rules = RULES(LAST(2))});
    expect_ok(await_mirror(&job));
    /* A round, which a metric starts, looks at the mirror before and after its policy. */
    faults_add((struct fault){.ops = FAULT_SYNC, .skip = 1, .times = 1, .hang = true});
    expect_ok(ckpt_run_set_metrics(job.run, "1", &(ckpt_metric){"bleu", 1}, 1));
    faults_await_hung(1);
    expect_ok(save(&job, 2, 1));
    faults_release();
    expect_ok(await_mirror(&job));
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "1 2");
    stop(&job);
}

Test(mirror, a_new_checkpoint_goes_ahead_of_the_backlog)
{
    struct node job = {0};
    expect_ok(ckpt_store_open(&job.local, scratch_path("disk"), NULL));
    job.run = fixture_run(job.local, "run");
    for (int64_t step = 1; step <= 3; step++)
        expect_ok(save(&job, step, 1));
    stop(&job);

    faults_add(
        (struct fault){.ops = FAULT_PUT, .key = "/pack-", .skip = 2, .status = CKPT_EACCESS});
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .times = 1, .hang = true});
    job = start_with("disk", (ckpt_run_options){0});
    faults_await_hung(1);
    expect_ok(save(&job, 4, 1));
    faults_release();
    expect_error(await_mirror(&job), CKPT_EACCESS, "the mirror is behind");
    cr_assert_str_eq(fixture_steps(job.remote, "run"), "3 4");
    faults_reset();
    stop(&job);
}
