/* Copies into a mirror that many ranks write, and drains. */
#include "base/system.h"
#include "tests/engine/clock.h"
#include "tests/engine/nodes/cluster.h"

#include <unistd.h>

TestSuite(node_uploads, .init = fixture_in_memory);

static const ckpt_rule last_and_best[] = {LAST(1), LOWEST("loss", 1)};
static const ckpt_run_options keep_best = {.rules = last_and_best, .rule_count = 2};

static uint64_t sent_by(uint32_t rank)
{
    return faults_bytes(FAULT_PUT, scratch_format("/pack-%u-", rank));
}

Test(node_uploads, each_rank_sends_its_own_packs_from_separate_disks_or_a_shared_one)
{
    static const char *const disks[] = {"aabb", "ssss"};
    for (size_t i = 0; i < COUNT_OF(disks); i++) {
        faults_reset();
        cluster_run((struct job){disks[i], train, .last = 1});
        expect_in_mirror("run", 1);
        expect_whole_and_clean("mirror");
        for (uint32_t rank = 0; rank < 4; rank++) {
            const char *disk = scratch_format("disk-%c", disks[i][rank]);
            cr_assert_eq(sent_by(rank),
                         fixture_objects(disk, scratch_format("/pack-%u-", rank)).bytes);
        }
        scratch_remove(scratch_path("mirror"));
    }
}

Test(node_uploads, what_the_mirror_has_is_not_sent_again_by_this_job_or_the_next)
{
    cluster_run((struct job){"abc", train, .last = 2});
    cluster_run((struct job){"xyz", train, .resumes = 2, .last = 3});
    cr_assert_lt(faults_bytes(FAULT_PUT, "/pack-"), 3 * STATE_BYTES - 1.9 * FROZEN_BYTES);
    expect_in_mirror("run", 3);
}

static void save_and_say_no_more(struct rank *rank)
{
    const char *tag = "first";
    ckpt_save *save;
    ckpt_op *op;
    ckpt_save_options options = {.struct_size = sizeof options, .tags = &tag, .tag_count = 1};
    expect_ok(ckpt_save_begin(&save, rank->run, 1, &options));
    expect_ok(ckpt_save_add(save, cluster_state(rank, 1).pieces, 3));
    expect_ok(ckpt_save_submit(&op, save));
    for (int64_t delay_ms = 1; strcmp(mirror_steps(), "1") != 0;)
        backoff_sleep(&delay_ms, 50, NULL);
    expect_in_mirror("run@first", 1);
    expect_ok(cluster_await_mirror(rank));
    unsigned mirrored = 0;
    expect_ok(ckpt_run_is_mirrored(&mirrored, rank->run, fixture_progress(op).id));
    expect_true(mirrored);
}

Test(node_uploads, a_checkpoint_goes_to_the_mirror_without_waiting_for_the_ranks_to_talk)
{
    cluster_run((struct job){"abb", save_and_say_no_more, .last = 1});
}

static void close_ahead_of_the_mirror(struct rank *rank)
{
    ON_RANK_0(rank, faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .hang = true}));
    for (int64_t step = 1; step <= 4; step++)
        expect_ok(cluster_save_loss(rank, step, (double)-step));
    ON_RANK_0(rank, expect_text(disk_steps('b'), "1 2 3 4"), faults_release());
}

Test(node_uploads, a_close_frees_what_the_disks_kept_only_for_the_mirror)
{
    ckpt_run_options options = keep_best;
    options.flags |= CKPT_RUN_SET_MIRROR_POLICY; /* with no rules, so that it keeps everything */
    cluster_run((struct job){"ab", close_ahead_of_the_mirror, .options = options});
    cr_assert_str_eq(mirror_steps(), "1 2 3 4");
    cr_assert_str_eq(disk_steps('b'), "4");
}

static void outrun_the_link(struct rank *rank)
{
    const double losses[] = {5, 4, 1, 3, 2, 6};
    ON_RANK_0(rank, faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-1-", .hang = true}));
    for (int64_t step = 1; step <= 6; step++) {
        expect_ok(cluster_save_loss(rank, step, losses[step - 1]));
        faults_await_hung(1);
    }
    ckpt_mirror_lag lag = CKPT_MIRROR_LAG_INIT;
    ON_RANK_0(rank, expect_ok(ckpt_run_mirror_lag(&lag, rank->run)),
              expect_true(lag.checkpoints == 2 && lag.logical_bytes == 2 * STATE_BYTES),
              faults_release());
    expect_ok(cluster_await_mirror(rank));
}

Test(node_uploads, one_slow_link_stops_no_save_and_the_newest_and_the_best_arrive)
{
    cluster_run((struct job){"ab", outrun_the_link, .options = keep_best});
    cr_assert_str_eq(mirror_steps(), "3 6");
    cr_assert_eq(faults_count(FAULT_PUT, "/root"), 3);
    cr_assert_str_eq(disk_steps('b'), "3 6");
}

static void lose_a_pack_there(struct rank *rank)
{
    expect_ok(cluster_save_loss(rank, 1, 1));
    expect_ok(cluster_await_mirror(rank));
    const char *pack = fixture_objects("mirror", "/pack-1-").paths[0];
    expect_ok(cluster_save_loss(rank, 2, 2));
    expect_ok(cluster_await_mirror(rank));
    ON_RANK_0(rank, scratch_remove(pack));
    expect_ok(cluster_await_mirror(rank));
    expect_in_mirror("run@1", 1);
    expect_in_mirror("run@2", 2);
}

Test(node_uploads, a_pack_that_the_mirror_has_lost_is_sent_again_by_its_node)
{
    cluster_run((struct job){"ab", lose_a_pack_there, .options = keep_best});
}

Test(node_uploads, on_a_shared_disk_rank_0_sends_what_another_rank_cannot)
{
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-1-", .status = CKPT_EACCESS});
    cluster_run((struct job){"ss", train, .last = 1});
    expect_in_mirror("run", 1);
    cr_assert_gt(faults_struck(), 0);
}

static void fail_to_send(struct rank *rank)
{
    ON_RANK_0(rank, faults_add((struct fault){
                        .ops = FAULT_PUT, .key = "/pack-1-", .status = CKPT_EACCESS}));
    expect_ok(cluster_save_loss(rank, 1, 1));
    expect_error(cluster_await_mirror(rank), CKPT_EACCESS, "rank 1");
    ON_RANK_0(rank, faults_reset());
}

Test(node_uploads, a_node_that_cannot_send_is_named_and_catches_up_later)
{
    cluster_run((struct job){"ab", fail_to_send, .last = 1});
    expect_in_mirror("run", 1);
}

static void attach_on_the_second_node(struct rank *rank)
{
    expect_ok(cluster_submit(NULL, rank, 1));
    if (rank->comm.rank == 0)
        return;
    ckpt_op *op;
    scratch_write(scratch_path("scores.txt"), "0.9", 3);
    expect_ok(ckpt_run_attach(&op, rank->run, "latest", scratch_path("scores.txt"), NULL));
    expect_ok(fixture_finish(op));
    expect_ok(ckpt_run_set_metrics(rank->run, "1", &(ckpt_metric){"bleu", 30}, 1));
}

Test(node_uploads, attachments_and_late_metrics_of_any_node_arrive)
{
    cluster_run((struct job){"ab", attach_on_the_second_node, .last = 1});
    ckpt_store *mirror = fixture_store("mirror");
    ckpt_list *list;
    expect_ok(ckpt_store_resolve(&list, mirror, "run@best:bleu:max", 0));
    cr_assert_eq(ckpt_list_get(list, 0)->attachment_count, 1);
    ckpt_list_free(list);
    ckpt_store_close(mirror);
}

/* Once the other node's upload has begun. */
static int fail_late(void *arg, uint64_t offset, void *bytes, size_t size)
{
    (void)arg, (void)offset, (void)bytes, (void)size;
    while (faults_bytes(FAULT_PUT, "/part-0") == 0)
        usleep(1000);
    usleep(200 * 1000);
    return CKPT_EIO;
}

static void fail_the_first_save(struct rank *rank)
{
    ckpt_piece pieces[3];
    memcpy(pieces, cluster_state(rank, 1).pieces, sizeof pieces);
    if (rank->comm.rank == 1) {
        pieces[0].data = NULL;
        pieces[0].stream = fail_late;
    }
    expect_error(ckpt_run_save(rank->run, 1, pieces, 3, NULL), CKPT_EIO, "");
    expect_ok(cluster_save_loss(rank, 2, 1));
    expect_ok(cluster_await_mirror(rank));
    char warning[400];
    expect_true(!ckpt_store_next_warning(rank->disk, warning, sizeof warning));
    expect_true(!ckpt_store_next_warning(rank->mirror, warning, sizeof warning));
}

Test(node_uploads, the_copy_of_a_save_that_fails_on_another_node_is_given_up_at_once)
{
    cluster_run((struct job){"ab", .body = fail_the_first_save});
    cr_assert_str_eq(mirror_steps(), "2");
}

/* ---- Drains ---- */

/* Step 2 is committed on the disks, and step 3 only held there. */
static void die_cut_off(struct rank *rank)
{
    expect_ok(cluster_save_loss(rank, 1, 2));
    expect_ok(cluster_await_mirror(rank));
    ON_RANK_0(rank, faults_add((struct fault){.ops = FAULT_PUT, .status = CKPT_EACCESS}));
    expect_ok(cluster_save_loss(rank, 2, 1));
    expect_ok(cluster_submit(NULL, rank, 3));
    cluster_die(rank);
}

static void leave_a_dead_job(const char *disks)
{
    cluster_run((struct job){disks, die_cut_off, .options = keep_best, .timeout_ms = 3000});
    faults_reset();
    cr_assert_str_eq(mirror_steps(), "1");
}

static const char *drained(char disk)
{
    const char *report;
    expect_ok(disk_drain(&report, disk));
    return report;
}

Test(node_uploads, nodes_drain_in_any_order_and_the_last_commits_in_the_dead_jobs_generation)
{
    leave_a_dead_job("aabc");
    cr_assert_str_eq(drained('c'), "delivered|3; delivered|2");
    cr_assert_str_eq(drained('a'), "delivered|3; delivered|2");
    uint64_t packs = fixture_objects("mirror", "/pack-").bytes;
    cr_assert_str_eq(drained('c'), "delivered|3; delivered|2");
    cr_assert_eq(fixture_objects("mirror", "/pack-").bytes, packs);
    cr_assert_str_eq(mirror_steps(), "1");
    cr_assert_str_eq(drained('b'), "copied|3; copied|2; removed|1");
    cr_assert_str_eq(drained('a'), "");
    expect_in_mirror("run", 3);
    expect_in_mirror("run@best", 2);
    expect_whole_and_clean("mirror");
    ckpt_store *mirror = fixture_store("mirror");
    cr_assert_str_eq(query_text(mirror, "SELECT DISTINCT generation FROM checkpoints"), "1");
    ckpt_store_close(mirror);
}

static void go_on_cut_off(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, 3);
    ON_RANK_0(rank, faults_add((struct fault){.ops = FAULT_PUT, .status = CKPT_EACCESS}));
    expect_ok(cluster_save_loss(rank, 4, 0.5));
    expect_ok(cluster_save_loss(rank, 5, 0.25));
    cluster_die(rank);
}

Test(node_uploads, a_node_that_joined_while_the_mirror_was_down_delivers_its_share)
{
    leave_a_dead_job("ab");
    faults_add((struct fault){.ops = FAULT_PUT, .key = "log/", .status = CKPT_EACCESS});
    cluster_run((struct job){"abc", go_on_cut_off, .options = keep_best, .timeout_ms = 3000});
    faults_reset();
    drained('a');
    drained('b');
    cr_assert(strstr(drained('c'), "delivered|5"));
    cr_assert(strstr(drained('a'), "copied|5"));
    expect_in_mirror("run", 5);
    expect_whole_and_clean("mirror");
}

Test(node_uploads, a_drain_of_a_shared_disk_sends_it_all)
{
    leave_a_dead_job("ss");
    cr_assert_str_eq(drained('s'), "copied|3; copied|2; removed|1");
    expect_in_mirror("run", 3);
}

static void collect_after_days(int64_t days)
{
    clock_ahead_ms = days * 24 * 60 * 60 * 1000;
    ckpt_store *mirror = fixture_store("mirror");
    expect_ok(collect(NULL, mirror, 1));
    ckpt_store_close(mirror);
}

Test(node_uploads, what_a_node_has_delivered_is_held_for_a_week)
{
    leave_a_dead_job("ab");
    uint64_t before = fixture_objects("mirror", "/pack-").bytes;
    drained('a');
    collect_after_days(6);
    cr_assert_gt(fixture_objects("mirror", "/pack-").bytes, before);
    collect_after_days(8);
    cr_assert_eq(fixture_objects("mirror", "/pack-").bytes, before);
    cr_assert_str_eq(drained('b'), "delivered|3; delivered|2");
    cr_assert_str_eq(drained('a'), "copied|3; copied|2; removed|1");
}

Test(node_uploads, a_share_that_a_lost_node_had_delivered_completes_a_resume_and_then_the_mirror)
{
    leave_a_dead_job("abc");
    drained('a');
    disk_wipe('a');
    cluster_run((struct job){"xcb", train, .resumes = 3, .options = keep_best});
    expect_in_mirror("run", 3);
    expect_in_mirror("run@best", 2);
}

static void succeed_beside_a_drain(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, 1);
    if (rank->job->last)
        expect_ok(cluster_save_loss(rank, 1, 9));
    expect_ok(cluster_await_mirror(rank));
    ON_RANK_0(rank, drained('a'), drained('b'));
    for (int64_t step = 2; step <= 3; step++) {
        expect_ok(cluster_save_loss(rank, step, 9));
        expect_ok(cluster_await_mirror(rank));
        expect_in_mirror("run", step);
    }
}

Test(node_uploads, a_drain_fences_no_successor_that_has_yet_to_save)
{
    leave_a_dead_job("ab");
    cluster_run((struct job){"xy", succeed_beside_a_drain, .options = keep_best});
    expect_in_mirror("run@best", 2);
}

Test(node_uploads, a_drain_fences_no_successor_that_has_saved)
{
    leave_a_dead_job("ab");
    cluster_run((struct job){"xy", succeed_beside_a_drain, .last = 1, .options = keep_best});
    expect_in_mirror("run@best", 2);
}

Test(node_uploads, shares_without_a_mirror_are_put_together_by_a_drain_and_not_by_a_sync)
{
    cluster_run((struct job){"ab", train, .last = 1, .lacks_mirror = true});
    expect_error(disk_drain(NULL, 'a'), CKPT_EINVAL, "--to");
    ckpt_store *mirror = fixture_store("mirror");
    for (const char *letter = "ab"; *letter; letter++) {
        ckpt_store *disk = cluster_disk(*letter);
        expect_error(sync_stores(disk, mirror, NULL), CKPT_EINVAL, "chunkpoint drain");
        ckpt_op *op;
        expect_ok(ckpt_store_drain(&op, disk, scratch_path("mirror")));
        expect_ok(fixture_finish(op));
        ckpt_store_close(disk);
    }
    ckpt_store_close(mirror);
    expect_in_mirror("run", 1);
}
