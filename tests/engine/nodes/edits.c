/* Policies, tags and metrics that are set on one node's disk or in the mirror, and must count for
 * the whole run. */
#include "tests/engine/clock.h"
#include "tests/engine/nodes/cluster.h"

TestSuite(node_edits, .init = fixture_in_memory);

static const ckpt_rule last_one[] = {LAST(1)}, last_two[] = {LAST(2)};
static const ckpt_run_options keep_one = {.rules = last_one, .rule_count = 1};
static const ckpt_run_options keep_two = {.rules = last_two, .rule_count = 1};

/* Each edit is a second after whatever came before. */
#define ON_DISK(letter, call)                    \
    do {                                         \
        clock_ahead_ms += 1000;                  \
        ckpt_store *disk = cluster_disk(letter); \
        expect_ok(call);                         \
        ckpt_store_close(disk);                  \
        clock_ahead_ms += 1000;                  \
    } while (0)

static void expect_everywhere(const char *disks, const char *steps)
{
    for (; *disks; disks++)
        expect_text(disk_steps(*disks), steps);
    expect_text(mirror_steps(), steps);
}

static void train_in_step(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, rank->job->resumes);
    for (int64_t step = rank->job->resumes + 1; step <= rank->job->last; step++) {
        expect_ok(cluster_save(rank, step, (ckpt_save_options){0}));
        expect_ok(cluster_await_mirror(rank));
    }
}

static void go_on(const char *disks, int64_t from, int64_t to, ckpt_run_options options)
{
    cluster_run(
        (struct job){disks, train_in_step, .resumes = from, .last = to, .options = options});
}

Test(node_edits, the_last_policy_that_was_set_on_any_disk_between_jobs_is_the_runs)
{
    go_on("ab", 0, 2, keep_two);
    ON_DISK('b', ckpt_store_set_policy(disk, "run", RULES(LAST(4))));
    go_on("ab", 2, 5, keep_two);
    expect_everywhere("ab", "2 3 4 5");
    ON_DISK('b', ckpt_store_set_policy(disk, "run", RULES(LAST(1))));
    ON_DISK('a', ckpt_store_set_policy(disk, "run", RULES(LAST(3))));
    go_on("ba", 5, 6, keep_two);
    expect_everywhere("ab", "4 5 6");
    go_on("ab", 6, 7, keep_one);
    go_on("ba", 7, 8, keep_one);
    expect_everywhere("ab", "8");
}

static void set_a_policy_after_the_resume(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, 1);
    ON_RANK_0(rank, ON_DISK('b', ckpt_store_set_policy(disk, "run", RULES(LAST(3)))));
    for (int64_t step = 2; step <= 4; step++) {
        expect_ok(cluster_save(rank, step, (ckpt_save_options){0}));
        expect_ok(cluster_await_mirror(rank));
    }
}

Test(node_edits, a_policy_that_is_set_before_a_jobs_first_save_counts_too)
{
    go_on("ab", 0, 1, keep_one);
    cluster_run((struct job){"ab", set_a_policy_after_the_resume, .options = keep_one});
    expect_everywhere("ab", "2 3 4");
}

Test(node_edits, of_two_disks_that_have_moved_a_tag_the_later_wins)
{
    go_on("ab", 0, 2, keep_two);
    ON_DISK('a', ckpt_store_tag(disk, "run@2", "prod"));
    go_on("ab", 2, 2, keep_two);
    ON_DISK('b', ckpt_store_tag(disk, "run@1", "prod"));
    go_on("ab", 2, 4, keep_two);
    expect_everywhere("ab", "1 3 4");
    expect_in_mirror("run@prod", 1);
}

Test(node_edits, a_tag_that_is_deleted_on_one_disk_goes_everywhere_and_can_be_given_again)
{
    go_on("ab", 0, 1, keep_one);
    ON_DISK('a', ckpt_store_tag(disk, "run@1", "keep"));
    go_on("ab", 1, 2, keep_one);
    ON_DISK('b', ckpt_store_untag(disk, "run@1", "keep"));
    ON_DISK('a', ckpt_store_untag(disk, "run@1", "keep"));
    ON_DISK('b', ckpt_store_tag(disk, "run@1", "keep"));
    go_on("ab", 2, 3, keep_one);
    expect_everywhere("ab", "1 3");
    ON_DISK('b', ckpt_store_untag(disk, "run@1", "keep"));
    go_on("ab", 3, 5, keep_one);
    expect_everywhere("ab", "5");
}

Test(node_edits, a_tag_that_is_deleted_on_a_shared_disk_goes_in_the_mirror)
{
    go_on("s", 0, 1, keep_one);
    ON_DISK('s', ckpt_store_tag(disk, "run@1", "keep"));
    go_on("s", 1, 2, keep_one);
    expect_everywhere("s", "1 2");
    ON_DISK('s', ckpt_store_untag(disk, "run@1", "keep"));
    go_on("s", 2, 3, keep_one);
    expect_everywhere("s", "3");
}

static void die_unmirrored(struct rank *rank)
{
    ON_RANK_0(rank, faults_add(
                        (struct fault){.ops = FAULT_PUT, .key = "/pack-", .status = CKPT_EACCESS}));
    for (int64_t step = 1; step <= 2; step++)
        expect_ok(cluster_save(rank, step, (ckpt_save_options){0}));
    cluster_die(rank);
}

static void drain_each(const char *disks)
{
    for (const char *report; *disks; disks++)
        expect_ok(disk_drain(&report, *disks));
}

static void leave_two_steps(void)
{
    cluster_run((struct job){"ab", die_unmirrored, .options = keep_two, .timeout_ms = 3000});
    faults_reset();
}

Test(node_edits, a_tag_arrives_with_its_disks_drain_whenever_that_is)
{
    leave_two_steps();
    drain_each("a");
    ON_DISK('a', ckpt_store_tag(disk, "run@1", "good"));
    drain_each("ab");
    go_on("xy", 2, 4, keep_two);
    expect_text(mirror_steps(), "1 3 4");
    expect_in_mirror("run@good", 1);
}

Test(node_edits, a_drain_sends_what_only_another_disk_knows_to_be_wanted)
{
    leave_two_steps();
    ckpt_store *mirror = fixture_store("mirror");
    expect_ok(ckpt_store_set_policy(mirror, "run", RULES(LAST(1))));
    ckpt_store_close(mirror);
    ON_DISK('a', ckpt_store_tag(disk, "run@1", "good"));
    drain_each("ab");
    expect_text(mirror_steps(), "1 2");
    expect_in_mirror("run@good", 1);
}

static void score_after_the_resume(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, 1);
    int rc = rank->comm.rank == 0
                 ? ckpt_run_set_metrics(rank->run, "1", &(ckpt_metric){"loss", 1}, 1)
                 : CKPT_OK;
    if (rank->job->lacks_mirror && rank->comm.rank == 0)
        expect_error(rc, CKPT_ENOTFOUND, "disk-x has no share of");
    else
        expect_ok(rc);
}

Test(node_edits, a_new_node_scores_what_it_has_resumed_in_the_mirror)
{
    go_on("ab", 0, 1, keep_one);
    cluster_run((struct job){"xb", .body = score_after_the_resume});
    expect_in_mirror("run@best:loss:min", 1);
    cluster_run((struct job){"y", .body = score_after_the_resume});
}

Test(node_edits, with_no_mirror_it_is_told_that_it_cannot)
{
    cluster_run((struct job){"ab", train, .last = 1, .lacks_mirror = true});
    cluster_run((struct job){"xab", score_after_the_resume, .lacks_mirror = true});
}

static void be_scored_in_the_mirror(struct rank *rank)
{
    for (int64_t step = 1; step <= 5; step++) {
        expect_ok(cluster_save(rank, step, (ckpt_save_options){0}));
        expect_ok(cluster_await_mirror(rank));
        ckpt_metric loss = {"loss", step == 2 ? 0 : 1};
        ON_RANK_0(rank, expect_ok(ckpt_store_set_metrics(rank->mirror, "run@latest", &loss, 1)));
        expect_ok(cluster_await_mirror(rank));
    }
}

Test(node_edits, scores_in_the_mirror_end_the_holds_on_the_disks)
{
    const ckpt_rule rules[] = {LAST(1), LOWEST("loss", 1),
                               RULE(CKPT_KEEP_UNMEASURED, 0, "loss", 0)};
    cluster_run(
        (struct job){"ab", be_scored_in_the_mirror, .options = {.rules = rules, .rule_count = 3}});
    expect_everywhere("ab", "2 5");
}

Test(node_edits, a_job_that_names_another_mirror_is_told_so)
{
    go_on("s", 0, 1, keep_one);
    char warning[400];
    ckpt_store *disk = cluster_disk('s'), *other = fixture_store("mistyped");
    ckpt_run *run;
    expect_ok(ckpt_run_open(&run, disk, "run",
                            &(ckpt_run_options){sizeof(ckpt_run_options), .mirror = other}));
    cr_assert(ckpt_store_next_warning(disk, warning, sizeof warning));
    cr_assert(strstr(warning, "mistyped") && strstr(warning, "mirror gets no more"), "%s", warning);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(disk);
    ckpt_store_close(other);
}
