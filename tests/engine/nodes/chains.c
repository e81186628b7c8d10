/* Deltas on node-local disks: each node's chains stay on its disk, and reach whoever needs them. */
#include "tests/engine/nodes/cluster.h"
#include "tests/support/drift.h"

#include <string.h>

enum {
    SIZE = 3 << 20
};

TestSuite(node_chains, .init = fixture_in_memory);

/* Every rank holds all of it, and writes its part. */
static void drift(struct rank *rank)
{
    ckpt_piece w = drift_tensor(SIZE, 0);
    for (int64_t step = 1; step <= rank->job->last; step++) {
        drift_on(&w, step);
        expect_ok(ckpt_run_save(rank->run, step, &w, 1, NULL));
    }
    expect_ok(cluster_await_mirror(rank));
}

static void resume_and_follow(struct rank *rank)
{
    ckpt_piece w = drift_tensor(SIZE, 0);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_resume(
        &checkpoint, rank->run,
        &(ckpt_resume_options){sizeof(ckpt_resume_options), .pieces = &w, .piece_count = 1}));
    ckpt_checkpoint_close(checkpoint);
    expect_true(memcmp(w.data, drift_tensor(SIZE, 5).data, SIZE) == 0);

    w = drift_tensor(SIZE, 1 + rank->comm.rank);
    expect_ok(ckpt_run_checkpoint(&checkpoint, rank->run, "5"));
    expect_ok(ckpt_checkpoint_scatter(checkpoint, &w, 1));
    expect_true(ckpt_checkpoint_read_bytes(checkpoint) < SIZE / 10);
    ckpt_checkpoint_close(checkpoint);
    expect_true(memcmp(w.data, drift_tensor(SIZE, 5).data, SIZE) == 0);
}

static void leave_chains(void)
{
    static const ckpt_rule last_two = LAST(2);
    cluster_run((struct job){"abc", drift, .last = 5,
                             .options = {.rules = &last_two, .rule_count = 1}, .has_deltas = true});
}

Test(node_chains, the_disks_keep_the_next_spare_and_little_more)
{
    leave_chains();
    expect_text(disk_steps('b'), "1 4 5");
    cr_assert_lt(fixture_objects("disk-b", "/pack-").bytes, SIZE / 3 + SIZE / 30);
    cr_assert_lt(fixture_objects("mirror", "/pack-").bytes, SIZE + SIZE / 10);
}

Test(node_chains, they_pass_between_the_disks_or_come_from_the_mirror)
{
    leave_chains();
    faults_reset();
    cluster_run((struct job){"cab", .body = resume_and_follow});
    cr_assert_eq(faults_bytes(FAULT_GET, "/pack-"), 0);
    cluster_run((struct job){"axc", .body = resume_and_follow});
    cluster_run((struct job){"yz", .body = resume_and_follow});
}

static void resume_past_rot(struct rank *rank)
{
    ckpt_piece w = drift_tensor(SIZE, 0);
    ckpt_checkpoint *resumed;
    expect_ok(ckpt_run_resume(
        &resumed, rank->run,
        &(ckpt_resume_options){sizeof(ckpt_resume_options), .pieces = &w, .piece_count = 1}));
    ckpt_checkpoint_close(resumed);
    expect_true(memcmp(w.data, drift_tensor(SIZE, 5).data, SIZE) == 0);
}

Test(node_chains, links_that_have_rotted_on_one_disk_come_from_the_mirror)
{
    leave_chains();
    struct fixture_files packs = fixture_objects("disk-b", "/pack-");
    for (size_t i = 0; i < packs.count; i++)
        fixture_flip(packs.paths[i], 30);
    cluster_run((struct job){"abc", .body = resume_past_rot});
}
