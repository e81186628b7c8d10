/* Real processes on one store: writers, pruners, collectors, readers and an evaluator.
 *
 * Children are forked while no store is open, and report through shared memory and their status. */
#include "tests/support/upkeep.h"

#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    STEPS = 60
};

static struct shared {
    _Atomic int64_t acknowledged, last_step, loads;
    atomic_bool done;
} * shared;

static const char *address;

static void set_up(void)
{
    use_memory_disk();
    address = scratch_path("store");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(shared, MAP_FAILED);
    shared->last_step = STEPS;
}

TestSuite(processes, .init = set_up);

static void set_policy(const ckpt_rule *given, size_t count)
{
    ckpt_store *store = fixture_store("store");
    expect_ok(ckpt_store_set_policy(store, "run", given, count));
    ckpt_store_close(store);
}

static pid_t start(int (*work)(ckpt_store *store))
{
    pid_t child = fork();
    cr_assert_geq(child, 0);
    if (child > 0)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    ckpt_store *store;
    int rc = ckpt_store_open(&store, address, NULL);
    if (rc == CKPT_OK && (rc = work(store)) == CKPT_OK)
        ckpt_store_close(store);
    if (rc != CKPT_OK)
        fprintf(stderr, "a child failed: %s\n", ckpt_error_message());
    _exit(rc);
}

static void finish(pid_t child, bool killed)
{
    int status;
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_assert(killed ? WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL : status == 0,
              "status %#x", status);
}

/* Every third step has the same bytes, so saves keep reusing chunks that are about to die. */
static int64_t bytes_of(int64_t step)
{
    return step % 3;
}

static int write_steps(ckpt_store *store)
{
    ckpt_run *run;
    ckpt_checkpoint *resumed;
    TRY(ckpt_run_open(&run, store, "run", NULL));
    TRY(ckpt_run_resume(&resumed, run, NULL));
    int64_t step = resumed ? ckpt_checkpoint_info(resumed)->step : 0;
    ckpt_checkpoint_close(resumed);
    while (++step <= shared->last_step) {
        ckpt_piece w = step_tensor(bytes_of(step));
        TRY(ckpt_run_save(run, step, &w, 1, NULL));
        shared->acknowledged = step;
    }
    shared->done = true;
    return ckpt_run_close(run);
}

/* Each round tightens the policy and loosens it again, so that there is something to prune. */
static int prune_until_done(ckpt_store *store)
{
    while (!shared->done) {
        ckpt_table *table;
        TRY(ckpt_store_set_policy(store, "run", RULES(LAST(1))));
        TRY(ckpt_store_prune(&table, store, NULL, 0));
        ckpt_table_free(table);
        TRY(ckpt_store_set_policy(store, "run", RULES(LAST(4))));
        usleep(5000);
    }
    return CKPT_OK;
}

static int collect_until_done(ckpt_store *store)
{
    for (; !shared->done; usleep(1000))
        TRY(collect(NULL, store, 0));
    return CKPT_OK;
}

static int load_latest(ckpt_store *store)
{
    int64_t acknowledged = shared->acknowledged;
    ckpt_checkpoint *latest;
    ckpt_piece w = step_tensor(-1);
    TRY(ckpt_checkpoint_open(&latest, store, "run"));
    int64_t step = ckpt_checkpoint_info(latest)->step;
    int rc = ckpt_checkpoint_load(latest, &w, 1);
    ckpt_checkpoint_close(latest);
    TRY(rc);
    if (step < acknowledged || memcmp(w.data, step_tensor(bytes_of(step)).data, w.size) != 0)
        return fail(CKPT_EINVAL, "step %" PRId64 " is stale or has other bytes", step);
    shared->loads++;
    return CKPT_OK;
}

/* A checkpoint may go while it is read, but must never seem damaged. */
static int read_until_done(ckpt_store *store)
{
    while (!shared->done || shared->loads == 0) {
        int rc = load_latest(store);
        TRY(rc == CKPT_ENOTFOUND ? CKPT_OK : rc);
        TRY(verify(NULL, store, NULL));
    }
    return CKPT_OK;
}

static void collect_and_check(void)
{
    usleep(2000);
    ckpt_store *store = fixture_store("store");
    expect_ok(collect(NULL, store, 1));
    if (shared->acknowledged > 0)
        expect_ok(load_latest(store));
    expect_text(query_text(store, "SELECT count(*) FROM checkpoints WHERE state = 'damaged'"), "0");
    ckpt_store_close(store);
    expect_whole_and_clean("store");
}

Test(processes, two_pruners_two_collectors_a_reader_and_a_writer_all_succeed)
{
    set_policy(RULES(LAST(2)));
    pid_t children[] = {start(prune_until_done),   start(prune_until_done),
                        start(collect_until_done), start(collect_until_done),
                        start(read_until_done),    start(write_steps)};
    for (size_t i = COUNT_OF(children); i-- > 0;)
        finish(children[i], false);
    cr_assert_eq(shared->acknowledged, STEPS);
    collect_and_check();
}

Test(processes, killing_the_writer_and_a_collector_at_any_moment_loses_nothing_and_leaves_nothing)
{
    set_policy(RULES(LAST(2)));
    shared->last_step = INT64_MAX;
    uint64_t seed = 1;
    for (int round = 0; round < 30; round++) {
        int64_t before = shared->acknowledged;
        pid_t writer = start(write_steps), collector = start(collect_until_done);
        while (round % 4 != 0 && shared->acknowledged == before) {
            cr_assert_eq(waitpid(writer, NULL, WNOHANG), 0, "the writer has ended");
            usleep(200);
        }
        usleep((useconds_t)(fixture_random(&seed) % 8000));
        kill(writer, SIGKILL);
        kill(collector, SIGKILL);
        finish(writer, true);
        finish(collector, true);
        collect_and_check();
    }
}

static double loss_at(int64_t step)
{
    return (double)((step * 37 + 11) % 61);
}

/* It stays five steps behind, where keep-last would long have removed what it needs. */
static int evaluate(ckpt_store *store)
{
    for (int64_t step = 1; step <= STEPS; step++) {
        while (shared->acknowledged < step + 5 && !shared->done)
            usleep(500);
        const char *name = scratch_format("run@%" PRId64, step);
        TRY(try_resolve(store, name));
        TRY(ckpt_store_set_metrics(store, name, &(ckpt_metric){"loss", loss_at(step)}, 1));
    }
    return CKPT_OK;
}

Test(processes, holding_until_measured_keeps_the_winner_for_a_late_evaluator)
{
    set_policy(RULES(LAST(1), LOWEST("loss", 1), RULE(CKPT_KEEP_UNMEASURED, 0, "loss", 0)));
    pid_t evaluator = start(evaluate), writer = start(write_steps);
    finish(writer, false);
    finish(evaluator, false);
    int64_t winner = 1;
    for (int64_t step = 1; step <= STEPS; step++)
        winner = loss_at(step) < loss_at(winner) ? step : winner;
    ckpt_store *store = fixture_store("store");
    expect_ok(load_step(store, "run@best", bytes_of(winner)));
    expect_text(fixture_steps(store, "run"), scratch_format("%" PRId64 " %d", winner, STEPS));
    ckpt_store_close(store);
}
