/* Real processes on one store: writers, pruners, collectors, readers and an evaluator.
 *
 * Children are forked while no store is open, and report through shared memory and their status. */
#include "engine/store/store.h"
#include "tests/engine/clock.h"
#include "tests/support/minio.h"
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    STEPS = 60,
    RANKS = 3
};

static struct shared {
    _Atomic int64_t acknowledged, last_step, loads;
    atomic_bool done;
} * shared;

static const char *address;

static void set_up(void)
{
    fixture_in_memory();
    address = scratch_path("store");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(shared, MAP_FAILED);
    shared->last_step = STEPS;
}

TestSuite(processes, .init = set_up);

static ckpt_store *open_store(void)
{
    ckpt_store *store;
    expect_ok(ckpt_store_open(&store, address, NULL));
    return store;
}

static void set_policy(const ckpt_rule *given, size_t count)
{
    ckpt_store *store = open_store();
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

/* By then, the leases of readers that were killed have expired. */
static void collect_an_hour_later(ckpt_store *store)
{
    clock_ahead_ms = 60 * 60 * 1000;
    expect_ok(collect(NULL, store, 0));
    clock_ahead_ms = 0;
}

static void collect_and_check(void)
{
    ckpt_store *store = open_store();
    collect_an_hour_later(store);
    if (shared->acknowledged > 0)
        expect_ok(load_latest(store));
    expect_text(query_text(store, "SELECT count(*) FROM checkpoints WHERE state = 'damaged'"), "0");
    bool is_local = storage_traits(store->storage)->local_folder;
    if (!is_local)
        expect_ok(verify(NULL, store, NULL));
    ckpt_store_close(store);
    if (is_local)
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

/* The backend "fused" is the real one, in a process that is killed when its fuse has burnt down.
 * Each put, get and removal burns it by one before it starts, and by one when it has ended. */
static ckpt_backend_ops real;
static const char *real_address;
static _Atomic int64_t fuse;

static int burn(int status)
{
    return fuse > 0 && --fuse == 0 ? raise(SIGKILL) : status;
}

static int fused_open(void **self, ckpt_backend_traits *traits, const char *given, void *arg,
                      const ckpt_call *call)
{
    (void)given;
    return real.open(self, traits, real_address, arg, call);
}

static int fused_put(void *self, const char *key, const ckpt_bytes *parts, size_t count,
                     unsigned flags, const ckpt_call *call)
{
    burn(CKPT_OK);
    return burn(real.put(self, key, parts, count, flags, call));
}

static int fused_get(void *self, const char *key, uint64_t offset, void *bytes, size_t size,
                     size_t *got, const ckpt_call *call)
{
    /* Polling and catching up with the log would burn most fuses before anything else happened. */
    if (!strstr(key, KEY_SAVES))
        return real.get(self, key, offset, bytes, size, got, call);
    burn(CKPT_OK);
    return burn(real.get(self, key, offset, bytes, size, got, call));
}

static int fused_remove(void *self, const char *const *keys, size_t count, const ckpt_call *call)
{
    burn(CKPT_OK);
    return burn(real.remove(self, keys, count, call));
}

static void use_fuses(const char *scheme)
{
    void *arg;
    real.struct_size = sizeof real;
    expect_ok(ckpt_backend_find(&real, &arg, scheme));
    ckpt_backend_ops fused = real;
    fused.open = fused_open;
    fused.put = fused_put;
    fused.get = fused_get;
    fused.remove = fused_remove;
    expect_ok(ckpt_backend_register("fused", &fused, arg));
    real_address = address;
    address = "fused://store";
}

static pid_t start_with_fuse(int (*work)(ckpt_store *store), uint64_t length)
{
    fuse = (int64_t)length;
    pid_t child = start(work);
    fuse = 0;
    return child;
}

/* A child inherits these. */
static uint32_t own_rank;
static int64_t first_step;

static int write_as_rank(ckpt_store *store)
{
    ckpt_comm comm = {.struct_size = sizeof comm, .rank = own_rank, .world_size = RANKS};
    ckpt_run_options options = {.struct_size = sizeof options,
                                .comm = &comm,
                                .job = scratch_format("from %" PRId64, first_step)};
    ckpt_run *run;
    TRY(ckpt_run_open(&run, store, "run", &options));
    for (int64_t step = first_step;; step++) {
        ckpt_piece shard = ranks_shard(&comm, step_tensor(bytes_of(step)));
        TRY(ckpt_run_save(run, step, &shard, 1, NULL));
        if (step > shared->acknowledged)
            shared->acknowledged = step;
        if (shared->done)
            return ckpt_run_close(run);
    }
}

/* As a launcher does, it kills the rest of the job once one rank has died. No timeout is involved,
 * and the others are wherever that moment finds them. */
static void run_until_a_rank_is_killed(uint64_t *seed)
{
    pid_t children[RANKS + 2];
    uint32_t victim = fixture_random(seed) % 2 ? 0 : 1 + fixture_random(seed) % (RANKS - 1);
    uint64_t length = 1 + fixture_random(seed) % (victim == 0 ? 120 : 16);
    first_step += 1000;
    for (own_rank = 0; own_rank < RANKS; own_rank++)
        children[own_rank] = start_with_fuse(write_as_rank, own_rank == victim ? length : 0);
    children[RANKS] = start_with_fuse(collect_until_done, 1 + fixture_random(seed) % 16);
    children[RANKS + 1] = start_with_fuse(read_until_done, 1 + fixture_random(seed) % 200);
    for (bool ended = false; !ended; usleep(1000)) {
        for (size_t rank = 0; rank < RANKS; rank++) {
            siginfo_t news = {0};
            cr_assert_eq(waitid(P_PID, (id_t)children[rank], &news, WEXITED | WNOHANG | WNOWAIT),
                         0);
            ended |= news.si_pid != 0;
        }
    }
    for (size_t i = 0; i < COUNT_OF(children); i++)
        kill(children[i], SIGKILL);
    for (size_t i = 0; i < COUNT_OF(children); i++)
        finish(children[i], true);
}

static int refuse_any(void *arg, const char *key, uint64_t size)
{
    (void)arg;
    (void)size;
    return fail(CKPT_EEXISTS, "%s is left", key);
}

static void expect_nothing_left_after_removing_all(void)
{
    ckpt_store *store = open_store();
    while (ckpt_store_remove(store, "run", 0) == CKPT_OK)
        continue;
    /* A server may finish a put long after its sender was killed. */
    int rc = CKPT_EEXISTS;
    for (int attempt = 0; rc == CKPT_EEXISTS && attempt < 10; attempt++) {
        collect_an_hour_later(store);
        rc = storage_list(store->storage, KEY_SAVES, "", refuse_any, NULL, NULL);
    }
    expect_ok(rc);
    ckpt_store_close(store);
}

static void kill_ranks_at_seeded_points(const char *scheme, int rounds)
{
    use_fuses(scheme);
    set_policy(RULES(LAST(2)));
    uint64_t seed = 1;
    for (int round = 0; round < rounds; round++) {
        run_until_a_rank_is_killed(&seed);
        if (round % 2 == 1) /* otherwise the next job meets what this one left */
            collect_and_check();
    }
    shared->done = true;
    first_step += 1000;
    pid_t ranks[RANKS];
    for (own_rank = 0; own_rank < RANKS; own_rank++)
        ranks[own_rank] = start(write_as_rank);
    for (size_t rank = 0; rank < RANKS; rank++)
        finish(ranks[rank], false);
    cr_assert_eq(shared->acknowledged, first_step);
    collect_and_check();
    expect_nothing_left_after_removing_all();
}

Test(processes, killing_ranks_a_collector_and_a_reader_loses_nothing_and_leaves_nothing)
{
    kill_ranks_at_seeded_points("file", 16);
}

Test(processes, killing_them_on_s3_loses_nothing_and_leaves_nothing)
{
    address = minio_address();
    setenv("XDG_CACHE_HOME", scratch_path("cache"), 1);
    kill_ranks_at_seeded_points("s3", 6);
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
