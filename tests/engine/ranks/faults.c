/* One rank is slow, fails or dies: every rank learns the same outcome, and whose fault it was. */
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

#include <signal.h>
#include <unistd.h>

enum {
    WORLD = 3,
    SHORT_TIMEOUT_MS = 4000
};

/* A flush on a busy disk can outlast the short timeout. */
TestSuite(rank_faults, .init = fixture_in_memory);

struct trouble {
    uint32_t rank;
    fault_hook hook;   /* in that rank's process */
    struct fault rule; /* likewise, if it has a status */
    int64_t timeout_ms;
    int status;
    const char *words;
    bool recovers; /* the same job then saves step 2 */
};

static ckpt_piece whole;

static void save_through(const ckpt_comm *comm, void *arg)
{
    const struct trouble *plan = arg;
    ckpt_piece shard = ranks_shard(comm, whole);
    ckpt_run *run = ranks_run(comm, plan->timeout_ms);
    bool troubled = comm->rank == plan->rank;
    if (troubled)
        faults_set_hook(plan->hook, NULL);
    if (troubled && plan->rule.status != CKPT_OK)
        faults_add(plan->rule);
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, &shard, 1));
    expect_error(fixture_finish(op), plan->status, plan->words);
    faults_reset();
    if (plan->recovers)
        expect_ok(ckpt_run_save(run, 2, &shard, 1, NULL));
    expect_ok(ckpt_run_close(run));
}

static void check(struct trouble plan, unsigned killed, const char *steps)
{
    whole = fixture_tensor("w", 300 * KIB, 1);
    cr_assert_eq(ranks_as_processes(WORLD, save_through, &plan), killed);
    ckpt_store *store = fixture_store("store");
    cr_assert_str_eq(fixture_steps(store, "run"), steps);
    if (*steps)
        expect_ok(fixture_compare(store, "run", &whole, 1));
    if (plan.recovers)
        cr_assert_eq(fixture_objects("store", "/pack-").count, WORLD);
    ckpt_store_close(store);
    scratch_remove(scratch_path("store"));
}

Test(rank_faults, a_failed_write_on_any_rank_fails_all_at_once)
{
    for (uint32_t rank = 0; rank < WORLD; rank++)
        check((struct trouble){.rank = rank,
                               .rule = {.ops = FAULT_PUT, .key = "/pack-", .status = CKPT_ENOSPACE},
                               .status = CKPT_ENOSPACE,
                               .words = scratch_format("rank %u: ", rank),
                               .recovers = true},
              0, "2");
}

Test(rank_faults, a_failure_to_begin_or_commit_reaches_every_rank)
{
    for (unsigned skip = 0; skip < 2; skip++)
        check((struct trouble){.rule = {.ops = FAULT_PUT,
                                        .key = "log/",
                                        .skip = skip,
                                        .times = 1,
                                        .status = CKPT_EACCESS},
                               .status = CKPT_EACCESS,
                               .words = "log/",
                               .recovers = true},
              0, "2");
}

/* These leave the timeout at its ten minutes, which nobody may have to wait for. */
Test(rank_faults, a_rank_that_cannot_even_leave_a_note_is_noticed)
{
    check((struct trouble){.rank = 1,
                           .rule = {.ops = FAULT_PUT, .key = "saves/", .status = CKPT_EIO},
                           .status = CKPT_EIO,
                           .words = "rank 1: ",
                           .recovers = true},
          0, "2");
}

Test(rank_faults, a_rank_that_cannot_read_the_begin_signal_is_noticed)
{
    check((struct trouble){.rank = 1,
                           .rule = {.ops = FAULT_GET, .key = ".begin", .status = CKPT_EACCESS},
                           .status = CKPT_EACCESS,
                           .words = "rank 1: ",
                           .recovers = true},
          0, "2");
}

static void cancel_before_begin(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_piece shard = ranks_shard(comm, whole);
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, &shard, 1));
    if (comm->rank == 1) {
        faults_await_hung(1);
        ckpt_op_cancel(op);
        faults_release();
    }
    expect_error(fixture_finish(op), CKPT_ECANCELED, "rank 1: canceled");
    expect_ok(ckpt_run_save(run, 2, &shard, 1, NULL));
    expect_ok(ckpt_run_close(run));
}

Test(rank_faults, a_cancel_on_one_rank_before_the_begin_ends_the_save_on_all)
{
    whole = fixture_tensor("w", 300 * KIB, 1);
    faults_add((struct fault){.ops = FAULT_PUT, .key = ".begin", .hang = true});
    ranks_as_threads(2, cancel_before_begin, NULL);
    ckpt_store *store = fixture_store("store");
    cr_assert_str_eq(fixture_steps(store, "run"), "2");
    ckpt_store_close(store);
}

static int die_at(const struct fault_event *event, const char *key)
{
    if (event->op == FAULT_PUT && event->after && strstr(event->key, key))
        raise(SIGKILL);
    return CKPT_OK;
}

static int die_after_pack(void *arg, const struct fault_event *event)
{
    (void)arg;
    return die_at(event, "/pack-");
}

static int die_after_commit(void *arg, const struct fault_event *event)
{
    (void)arg;
    return die_at(event, "log/00000000/00/02");
}

static int die_at_once(void *arg, const struct fault_event *event)
{
    (void)arg;
    (void)event;
    return raise(SIGKILL);
}

Test(rank_faults, every_survivor_names_the_rank_that_died)
{
    check((struct trouble){.rank = 2,
                           .hook = die_at_once,
                           .timeout_ms = SHORT_TIMEOUT_MS,
                           .status = CKPT_ETIMEDOUT,
                           .words = "rank 2 did not finish"},
          1, "");
}

Test(rank_faults, the_death_of_rank_0_is_noticed)
{
    check((struct trouble){.hook = die_after_pack,
                           .timeout_ms = SHORT_TIMEOUT_MS,
                           .status = CKPT_ETIMEDOUT,
                           .words = "rank 0 has been silent"},
          1, "");
}

Test(rank_faults, a_commit_counts_although_rank_0_dies_before_telling)
{
    check((struct trouble){.hook = die_after_commit, .timeout_ms = SHORT_TIMEOUT_MS, .words = ""},
          1, "1");
}

/* Each write is within the timeout, and together they are not. */
static int write_slowly(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (event->op == FAULT_PUT && !event->after && strstr(event->key, "/pa"))
        usleep(SHORT_TIMEOUT_MS * 1000 * 55 / 100);
    return CKPT_OK;
}

Test(rank_faults, a_slow_rank_0_is_waited_for)
{
    check((struct trouble){.hook = write_slowly, .timeout_ms = SHORT_TIMEOUT_MS, .words = ""}, 0,
          "1");
}

Test(rank_faults, a_slow_rank_is_waited_for_while_its_packs_arrive)
{
    check(
        (struct trouble){
            .rank = 1, .hook = write_slowly, .timeout_ms = SHORT_TIMEOUT_MS, .words = ""},
        0, "1");
}
