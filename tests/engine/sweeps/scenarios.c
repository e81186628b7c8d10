#include "tests/engine/sweeps/scenarios.h"

#include "engine/run/run.h"
#include "engine/store/list.h"
#include "engine/store/store.h"
#include "engine/sync/sync.h"
#include "tests/support/upkeep.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define START "start"             /* the folder of the store that each trial copies */
#define LOCAL_START "local-start" /* and of the store that it mirrors, if it does */

static struct trial *now;
static const char *start_folder, *other_address, *local_folder, *local_address;

/* A change that is made by one record has happened if it succeeded, and has not if it failed with
 * anything but CKPT_EUNKNOWN. */
static int settle(int status, unsigned reached)
{
    if (status == CKPT_OK)
        now->pending.least = reached;
    else if (status != CKPT_EUNKNOWN)
        now->pending.most = reached - 1;
    return status;
}

/* ---- Starting stores ---- */

/* Saves the steps after the latest, up to `last`. Any fault that has been added is in force. */
static int save_up_to(const char *folder, int64_t last, const ckpt_rule *rules, size_t count)
{
    ckpt_store *store;
    expect_ok(sample_open(&store, faults_address(scratch_path(folder)), 0));
    ckpt_run *run = open_job(store, "run", rules, count);
    int64_t step = 0;
    int rc = sample_resume(&step, run);
    while (rc == CKPT_OK && step < last)
        rc = sample_save(run, ++step);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    faults_reset();
    return rc;
}

static void prepare_two(const char *folder)
{
    expect_ok(save_up_to(folder, 2, NULL, 0));
}

/* Step 3 is committed and has retired step 1, whose objects are still there. */
static void commit_without_cleanup(const char *folder)
{
    faults_add((struct fault){.ops = FAULT_CLEAR_DEBRIS | FAULT_REMOVE, .status = CKPT_EIO});
    expect_ok(save_up_to(folder, 3, RULES(LAST(2))));
}

static void prepare_unswept(const char *folder)
{
    prepare_two(folder);
    commit_without_cleanup(folder);
}

/* ---- Saves ---- */

static int open_run(ckpt_run **run, ckpt_store *store, const ckpt_comm *comm)
{
    ckpt_run_options options = {sizeof options, .comm = comm, .rules = RULES(LAST(2))};
    return ckpt_run_open(run, store, "run", &options);
}

static int resume_and_save(ckpt_store *store)
{
    ckpt_run *run;
    TRY(open_run(&run, store, NULL));
    int64_t step = 0;
    struct failure result = {0};
    if (failure_keep(&result, sample_resume(&step, run)) == CKPT_OK) {
        unsigned next = ++now->pending.most;
        failure_keep(&result, settle(sample_save(run, step + 1), next));
    }
    failure_keep(&result, ckpt_run_close(run));
    return failure_raise(&result);
}

const struct scenario first_save = {"a first save", NULL, resume_and_save, .stages = {"", "1"}};
const struct scenario rotation = {"a save that rotates", prepare_two, resume_and_save,
                                  .stages = {"12", "23"}};

/* The next record is the first in its folder. The snapshot spares each trial the reading of the
 * records that only fill the folder before. */
static void prepare_full_folder(const char *folder)
{
    prepare_two(folder);
    ckpt_store *store = fixture_store(folder);
    for (int count = 10; store->log.state.number < RECORDS_IN_FOLDER - 3; count++) {
        expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(count))));
        background_finish(store);
    }
    take_snapshot(store);
    ckpt_store_close(store);
    commit_without_cleanup(folder);
    cr_assert_eq(fixture_objects(folder, "log/").count, RECORDS_IN_FOLDER - 1);
}

const struct scenario hundredth_record = {"a save that starts a folder of the log",
                                          prepare_full_folder, resume_and_save,
                                          .stages = {"12", "23", "34"}, .first_stage = 1};

struct job {
    ckpt_store *leaders_store;
    pthread_mutex_t lock; /* of `result` and the promise */
    struct failure result;
    atomic_bool one_has_ended;
};

/* A rank that a fault has left waiting for another is canceled, in place of a long timeout. */
static int await_save(struct job *all, ckpt_op *op)
{
    while (ckpt_op_wait(op, 20) == CKPT_EPENDING)
        if (all->one_has_ended && now->struck)
            ckpt_op_cancel(op);
    return fixture_finish(op);
}

static int save_as_rank(struct job *all, ckpt_run *run, const ckpt_comm *comm)
{
    int64_t step;
    TRY(sample_resume(&step, run));
    pthread_mutex_lock(&all->lock);
    now->pending.most = all->result.status == CKPT_OK ? 1 : now->pending.most;
    pthread_mutex_unlock(&all->lock);
    ckpt_op *op;
    int rc = sample_submit(&op, run, step + 1, comm);
    if (rc == CKPT_OK)
        rc = await_save(all, op);
    /* Ranks that disagree leave a promise that no store can keep. */
    pthread_mutex_lock(&all->lock);
    failure_keep(&all->result, settle(rc, 1));
    pthread_mutex_unlock(&all->lock);
    return rc;
}

static void run_rank(const ckpt_comm *comm, void *arg)
{
    struct job *all = arg;
    ckpt_store *own = NULL;
    ckpt_run *run = NULL;
    int rc = comm->rank == 0 ? CKPT_OK : sample_open(&own, now->address, 0);
    if (rc == CKPT_OK)
        rc = open_run(&run, own ? own : all->leaders_store, comm);
    if (rc == CKPT_OK)
        rc = save_as_rank(all, run, comm);
    pthread_mutex_lock(&all->lock);
    failure_keep(&all->result, rc);
    pthread_mutex_unlock(&all->lock);
    all->one_has_ended = true;
    ckpt_run_close(run);
    ckpt_store_close(own);
}

static int save_on_two_ranks(ckpt_store *store)
{
    struct job all = {.leaders_store = store, .lock = PTHREAD_MUTEX_INITIALIZER};
    ranks_as_threads(2, run_rank, &all);
    return failure_raise(&all.result);
}

/* The ranks' catalogs would double the cost, so they find its lock unusable. */
static void prepare_for_ranks(const char *folder)
{
    const char *lock = scratch_format("%s/catalog.db-lock", scratch_path(folder));
    cr_assert(sweep_is_thorough ||
              (mkdir(scratch_path(folder), 0777) == 0 && mkdir(lock, 0777) == 0));
    prepare_two(folder);
}

const struct scenario save_by_ranks = {"a save by two ranks", prepare_for_ranks, save_on_two_ranks,
                                       .stages = {"12", "23"}};

/* ---- Pruning and cleanup ---- */

static void prepare_excess(const char *folder)
{
    expect_ok(save_up_to(folder, 3, NULL, 0));
    ckpt_store *store = fixture_store(folder);
    expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(1))));
    ckpt_store_close(store);
}

static int prune(ckpt_store *store)
{
    ckpt_table *decisions;
    now->pending.most = 1;
    TRY(ckpt_store_prune(&decisions, store, NULL, 0));
    ckpt_table_free(decisions);
    return CKPT_OK;
}

const struct scenario pruning = {"a prune", prepare_excess, prune, .stages = {"123", "3"},
                                 .repeats = true};

/* A retired checkpoint, a save whose writer died before its root, and one that died at the commit.
 */
static void prepare_garbage(const char *folder)
{
    prepare_unswept(folder);
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/part-", .status = CKPT_EIO});
    faults_add((struct fault){.ops = FAULT_PUT, .key = "log/", .skip = 1, .status = CKPT_EIO});
    cr_assert_eq(save_up_to(folder, 4, NULL, 0), CKPT_EIO);
    faults_add((struct fault){.ops = FAULT_PUT, .key = "log/", .skip = 1, .status = CKPT_EIO});
    cr_assert_eq(save_up_to(folder, 4, NULL, 0), CKPT_EUNKNOWN);
    usleep(2000); /* for it to have been silent for a millisecond */
}

static int collect_all(ckpt_store *store)
{
    return collect(NULL, store, 1);
}

const struct scenario collection = {"a gc", prepare_garbage, collect_all, .stages = {"23"},
                                    .held_step = '4'};
const struct scenario collection_after_commit = {"a gc after a commit that is not yet synced",
                                                 prepare_unswept, collect_all,
                                                 .stages = {"12", "23"}, .first_stage = 1};

/* ---- Sync and repair ---- */

/* The other store has steps 1 and 2. This one has the first, and keeps only the last. */
static void prepare_behind(const char *folder)
{
    expect_ok(save_up_to("other", 2, NULL, 0));
    ckpt_store *other = fixture_store("other"), *store = fixture_store(folder);
    expect_ok(sync_stores(other, store, "run@1"));
    expect_ok(ckpt_store_set_policy(store, "run", RULES(LAST(1))));
    ckpt_store_close(other);
    ckpt_store_close(store);
}

static int with_other(ckpt_store *store, int (*use)(ckpt_store *store, ckpt_store *other))
{
    ckpt_store *other;
    TRY(sample_open(&other, other_address, 0));
    struct failure result = {0};
    failure_keep(&result, use(store, other));
    ckpt_store_close(other);
    return failure_raise(&result);
}

static int pull(ckpt_store *store, ckpt_store *other)
{
    now->pending.most = 2;
    return sync_with(NULL, other, store, NULL, (ckpt_sync_options){.flags = CKPT_SYNC_PRUNE});
}

static int catch_up(ckpt_store *store)
{
    return with_other(store, pull);
}

const struct scenario synchronization = {"a sync", prepare_behind, catch_up,
                                         .stages = {"1", "12", "2"}, .repeats = true};

static void prepare_other(const char *folder)
{
    (void)folder;
    expect_ok(save_up_to("other", 1, NULL, 0));
}

/* Each of the two tensors goes in a stage of its own. */
static int pull_in_stages(ckpt_store *store, ckpt_store *other)
{
    struct syncer staged = {.meter = &(struct meter){0}};
    copier_init(&staged.copier, other, store, NULL);
    staged.copier.stage_bytes = 1;
    now->pending.most = 1;
    int rc = sync_run(&staged, "run");
    copier_free(&staged.copier);
    return rc == CKPT_OK ? failure_raise(&staged.first_damage) : rc;
}

static int copy_in_stages(ckpt_store *store)
{
    return with_other(store, pull_in_stages);
}

const struct scenario staged_copy = {"a copy in stages",  prepare_other,   copy_in_stages,
                                     .stages = {"", "1"}, .repeats = true, .stride = 5};

/* The commit of step 1 is lost, and a chunk of step 2 is rotten. */
static void prepare_damage(const char *folder)
{
    expect_ok(save_up_to(folder, 2, NULL, 0));
    ckpt_store *store = fixture_store(folder), *donor = fixture_store("other");
    expect_ok(sync_stores(store, donor, "run@2"));
    fixture_flip(file_of(store, folder, "run@2", "pack-"), 0);
    ckpt_store_close(store);
    ckpt_store_close(donor);
    cr_assert_eq(unlink(record_path(folder, 2)), 0);
}

static int repair_from(ckpt_store *store, ckpt_store *other)
{
    now->pending.most = 1;
    return repair(NULL, store, other);
}

static int run_repair(ckpt_store *store)
{
    return with_other(store, repair_from);
}

const struct scenario reparation = {"a repair",      prepare_damage,
                                    run_repair,      .stages = {"2", "12"},
                                    .repeats = true, .damaged_step = '2'};

/* ---- Chains ---- */

static void require_chain(const char *folder)
{
    ckpt_store *store = fixture_store(folder);
    ckpt_list *list;
    expect_ok(ckpt_store_resolve(&list, store, "run", 0));
    cr_assert_gt(list->checkpoints.items->description.summary.reach, 1);
    ckpt_list_free(list);
    ckpt_store_close(store);
}

static void prepare_chain(const char *folder)
{
    prepare_excess(folder);
    require_chain(folder);
}

static int extend_chain(ckpt_store *store)
{
    ckpt_run *run;
    TRY(ckpt_run_open(&run, store, "run", NULL));
    int64_t step = 0;
    struct failure result = {0};
    if (failure_keep(&result, sample_resume(&step, run)) == CKPT_OK)
        failure_keep(&result, settle(sample_save(run, step + 1), ++now->pending.most));
    failure_keep(&result, ckpt_run_close(run));
    return failure_raise(&result);
}

/* The destination has the base, and gets a delta of a step that the source has removed. */
static void prepare_chain_behind(const char *folder)
{
    prepare_behind(folder);
    expect_ok(save_up_to("other", 3, RULES(LAST(1))));
    require_chain("other");
}

const struct scenario chain_save = {"a save that leaves only a chain", prepare_chain, extend_chain,
                                    .stages = {"123", "4"}, .has_deltas = true};
const struct scenario chain_pruning = {"a prune of a chain",   prepare_chain,   prune,
                                       .stages = {"123", "3"}, .repeats = true, .has_deltas = true};
const struct scenario chain_sync = {
    "a sync of a chain", prepare_chain_behind, catch_up,   .stages = {"1", "13", "3"},
    .repeats = true,     .has_deltas = true,   .stride = 3};
const struct scenario chain_repair = {"a repair of a chain", prepare_damage,  run_repair,
                                      .stages = {"2", "12"}, .repeats = true, .damaged_step = '2',
                                      .has_deltas = true,    .stride = 3};

/* ---- A mirror ---- */

/* The mirror keeps the last two, and the job's own store only the last. */
static int open_mirrored(ckpt_run **run, ckpt_store *local, ckpt_store *remote)
{
    ckpt_run_options options = {sizeof options, .rules = RULES(LAST(1)), .mirror = remote,
                                .mirror_rules = RULES(LAST(2))};
    return ckpt_run_open(run, local, "run", &options);
}

/* The mirror was down for step 2, which only its hold will keep once step 3 is saved. */
static void prepare_owing(const char *folder)
{
    ckpt_store *local, *remote = fixture_store(folder);
    ckpt_run *run;
    ckpt_op *op;
    expect_ok(sample_open(&local, scratch_path(LOCAL_START), 0));
    expect_ok(open_mirrored(&run, local, remote));
    expect_ok(sample_save(run, 1));
    expect_ok(ckpt_run_await_mirror(&op, run));
    expect_ok(fixture_finish(op));
    faults_add((struct fault){.ops = FAULT_PUT, .status = CKPT_EACCESS});
    expect_ok(sample_save(run, 2));
    expect_error(ckpt_run_close(run), CKPT_EACCESS, "the mirror is behind");
    ckpt_store_close(local);
    ckpt_store_close(remote);
}

/* The job ends at the mirror's first failure, in place of a long wait for its next attempts. */
static int await_mirror(ckpt_run *run)
{
    ckpt_op *op;
    ckpt_mirror_lag lag = CKPT_MIRROR_LAG_INIT;
    TRY(ckpt_run_await_mirror(&op, run));
    while (lag.status == CKPT_OK && ckpt_op_wait(op, 2) == CKPT_EPENDING)
        if (now->struck)
            ckpt_run_mirror_lag(&lag, run);
    if (lag.status == CKPT_OK)
        return fixture_finish(op);
    ckpt_op_cancel(op);
    ckpt_op_close(op);
    return fail(lag.status, "%s", lag.message);
}

static int save_and_mirror(ckpt_run *run)
{
    int64_t step;
    TRY(sample_resume(&step, run));
    if (step < 2)
        return fail(SAMPLE_WRONG, "step 2 is lost");
    TRY(step == 2 ? sample_save(run, 3) : CKPT_OK);
    return await_mirror(run);
}

static int run_mirrored_job(ckpt_store *remote)
{
    ckpt_store *local;
    ckpt_run *run;
    struct failure result = {0};
    now->pending.most = 3;
    TRY(sample_open(&local, local_address, 0));
    if (failure_keep(&result, open_mirrored(&run, local, remote)) == CKPT_OK) {
        failure_keep(&result, save_and_mirror(run));
        mirror_stop(run->mirror);
    }
    if (result.status == CKPT_OK && strstr(take_warnings(remote), "it is recovered")) {
        ckpt_table *decisions; /* a recovery removes nothing, and no later commit will */
        failure_keep(&result, ckpt_store_prune(&decisions, remote, "run", 0));
        ckpt_table_free(decisions);
    }
    ckpt_run_close(run);
    ckpt_store_close(local);
    return failure_raise(&result);
}

/* The sweep watches the mirror, and its faults strike both stores. */
const struct scenario mirroring = {"a job with a mirror", prepare_owing,
                                   run_mirrored_job,      .stages = {"1", "12", "13", "23"},
                                   .repeats = true,       .stride = 9};

/* ---- Running one ---- */

unsigned scenario_stride(const struct scenario *play)
{
    return sweep_stride * (play->stride && !sweep_is_thorough ? play->stride : 1);
}

struct trial *scenario_prepare(const struct scenario *play)
{
    if (!now) {
        now = mmap(NULL, sizeof *now, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        cr_assert(now != MAP_FAILED && mkdir(scratch_path("disk"), 0777) == 0);
        now->folder = scratch_path("disk/store");
        now->address = faults_address(now->folder);
        start_folder = scratch_path(START);
        local_folder = scratch_path("disk/local");
        local_address = faults_address(local_folder);
        other_address = faults_address(scratch_path("other"));
    }
    faults_reset();
    scratch_remove(now->folder);
    scratch_remove(start_folder);
    scratch_remove(scratch_path("other"));
    scratch_remove(scratch_path(LOCAL_START));
    scratch_remove(local_folder);
    sample_use_deltas(play->has_deltas);
    if (play->prepare)
        play->prepare(START);
    return now;
}

void scenario_reset(const struct scenario *play)
{
    faults_reset();
    sample_copy_store(start_folder, now->folder);
    if (play == &mirroring)
        sample_copy_store(scratch_path(LOCAL_START), local_folder);
    now->pending = (struct promise){play->first_stage, play->first_stage, false};
    now->struck = false;
}

int scenario_run(ckpt_store **store, const struct scenario *play)
{
    TRY(sample_open(store, now->address, 0));
    struct failure result = {0};
    if (failure_keep(&result, play->act(*store)) == CKPT_OK) {
        now->pending.least = now->pending.most;
        now->pending.finished = true;
    }
    background_finish(*store);
    return failure_raise(&result);
}
