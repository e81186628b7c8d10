/* Processes that use one store at once, half of them through each of two mounts where
 * `tests/run mounts` has made those. They take no turns, so they race for the log's numbers. */
#include "tests/backends/objects.h"
#include "tests/support/upkeep.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    CLIENTS = 2,
    STEPS = 3
};

/* What the processes tell each other, by a way that no filesystem can delay. */
static struct {
    atomic_int saved[CLIENTS]; /* the last step that was acknowledged */
    atomic_int tagged;
    atomic_bool writers_ended;
} * board;

static const char *paths[CLIENTS];
static ckpt_piece pieces[STEPS + 1][2]; /* what never changes, and what does */

/* Enough to pass the log's first folder and its first snapshot, except in a slow emulated guest. */
static int tags_each(void)
{
    return paths[0] == paths[1] ? 55 : 8;
}

static const char *run_of(const char *kind, int client)
{
    return scratch_format("%s-%d", kind, client);
}

static int compare(ckpt_store *store, const char *kind, int client, int step)
{
    const char *address = scratch_format("%s@%d", run_of(kind, client), step);
    return fixture_compare(store, address, pieces[step], COUNT_OF(*pieces));
}

static int save_all(ckpt_store *store, const char *name, ckpt_run_options options,
                    atomic_int *saved)
{
    ckpt_run *run;
    options.struct_size = sizeof options;
    TRY(ckpt_run_open(&run, store, name, &options));
    for (int step = 1; step <= STEPS; step++) {
        TRY(ckpt_run_save(run, step, pieces[step], COUNT_OF(*pieces), NULL));
        atomic_store(saved, step);
    }
    return ckpt_run_close(run);
}

static int save_and_keep(ckpt_store *store, int client)
{
    return save_all(store, run_of("kept", client), (ckpt_run_options){0}, &board->saved[client]);
}

/* Its removals put at stake the chunks that the other runs share with it. */
static int save_and_rotate(ckpt_store *store, int client)
{
    atomic_int saved = 0;
    ckpt_run_options options = {.rules = &(ckpt_rule)LAST(1), .rule_count = 1};
    return save_all(store, run_of("rotated", client), options, &saved);
}

static int add_tags(ckpt_store *store, int client)
{
    for (int tag = 0; tag < tags_each(); tag++) {
        TRY(ckpt_store_tag(store, "seed@1", scratch_format("tag-%d-%d", client, tag)));
        board->tagged++;
    }
    return CKPT_OK;
}

static int collect_garbage(ckpt_store *store, int client)
{
    (void)client;
    do {
        ckpt_op *op;
        TRY(ckpt_store_gc(&op, store, NULL));
        TRY(fixture_finish(op));
        usleep(20000);
    } while (!board->writers_ended);
    return CKPT_OK;
}

static int count_tags(long *count, ckpt_store *store)
{
    ckpt_table *table;
    TRY(ckpt_store_query(&table, store, "SELECT count(*) FROM tags"));
    *count = strtol(table_text(table, NULL), NULL, 10);
    ckpt_table_free(table);
    return CKPT_OK;
}

/* Whatever the other client has acknowledged must be there at once. */
static int read_along(ckpt_store *store, int client)
{
    do {
        int step = board->saved[!client], tagged = board->tagged;
        long tags;
        if (step > 0)
            TRY(compare(store, "kept", !client, step));
        TRY(count_tags(&tags, store));
        if (tags < tagged)
            return fail(CKPT_ENOTFOUND, "SQL counts %ld of %d tags", tags, tagged);
        usleep(20000);
    } while (!board->writers_ended);
    return CKPT_OK;
}

static pid_t start(int (*work)(ckpt_store *store, int client), int client)
{
    pid_t child = fork();
    cr_assert_geq(child, 0);
    if (child > 0)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    ckpt_store *store;
    int rc = ckpt_store_open(&store, paths[client], NULL);
    if (rc == CKPT_OK)
        rc = work(store, client);
    if (rc == CKPT_OK)
        ckpt_store_close(store);
    else
        fprintf(stderr, "client %d: %s\n", client, ckpt_error_message());
    _exit(rc != CKPT_OK);
}

static int count_failures(const pid_t *children, size_t count)
{
    int failures = 0;
    for (size_t i = 0; i < count; i++) {
        int status;
        failures += waitpid(children[i], &status, 0) != children[i] || status != 0;
    }
    return failures;
}

static ckpt_store *open_as(int client)
{
    ckpt_store *store;
    expect_ok(ckpt_store_open(&store, paths[client], NULL));
    return store;
}

static void save_once(int client, const char *name)
{
    ckpt_store *store = open_as(client);
    ckpt_run *run = fixture_run(store, name);
    expect_ok(ckpt_run_save(run, 1, pieces[0], COUNT_OF(*pieces), NULL));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

static void set_up(void)
{
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(board, MAP_FAILED);
    setenv("XDG_CACHE_HOME", scratch_path("cache"), 1);
    paths[0] = scratch_path("store");
    paths[1] = objects_on_other_client(paths[0]);
    for (int step = 0; step <= STEPS; step++) {
        pieces[step][0] = fixture_tensor("frozen", 300 * KIB, 100);
        pieces[step][1] = fixture_tensor("trained", 300 * KIB, (uint64_t)step);
    }
}

TestSuite(posix_clients, .init = set_up);

static void expect_all_that_was_acknowledged(int client)
{
    ckpt_store *store = open_as(client);
    for (int saver = 0; saver < CLIENTS; saver++) {
        for (int step = 1; step <= STEPS; step++)
            expect_ok(compare(store, "kept", saver, step));
        expect_ok(compare(store, "rotated", saver, STEPS));
    }
    long tags = 0;
    expect_ok(count_tags(&tags, store));
    cr_assert_eq(tags, (long)CLIENTS * tags_each());
    expect_ok(verify(NULL, store, NULL));
    ckpt_store_close(store);
}

static void race(void)
{
    save_once(0, "seed");
    const pid_t others[] = {start(collect_garbage, 0), start(collect_garbage, 1),
                            start(read_along, 0), start(read_along, 1)};
    const pid_t writers[] = {start(save_and_keep, 0),   start(save_and_keep, 1),
                             start(save_and_rotate, 0), start(save_and_rotate, 1),
                             start(add_tags, 0),        start(add_tags, 1)};
    int failures = count_failures(writers, COUNT_OF(writers));
    board->writers_ended = true;
    cr_assert_eq(failures + count_failures(others, COUNT_OF(others)), 0);
    for (int client = 0; client < CLIENTS; client++)
        expect_all_that_was_acknowledged(client);
}

Test(posix_clients, racing_writers_lose_nothing_beside_collectors_and_readers)
{
    race();
}

/* For this process and its children, as Lustre does when it is mounted with noflock. */
static void refuse_locks(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_flock, 4, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_fcntl, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ, F_OFD_SETLK, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, F_OFD_GETLK, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    cr_assert_eq(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    cr_assert_eq(
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(steps), steps}),
        0);
    cr_assert(flock(-1, LOCK_EX) != 0 && errno == ENOSYS);
    cr_assert(fcntl(-1, F_OFD_SETLK, &(struct flock){0}) != 0 && errno == ENOSYS);
}

Test(posix_clients, without_locks_a_race_leaves_sql_right_and_runs_share_chunks)
{
    refuse_locks();
    race();
    save_once(0, "again");
    ckpt_store *store = open_as(0);
    expect_text(query_text(store, "SELECT run, new_bytes < 65536 FROM checkpoints"
                                  " WHERE run IN ('again', 'seed') ORDER BY run"),
                "again|1; seed|0");
    ckpt_store_close(store);
}
