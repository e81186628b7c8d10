/* What may be concluded from a log that is out of reach, or whose listings lag. */
#include "engine/pipeline/dedup.h"
#include "engine/store/catalog_sync.h"
#include "tests/support/ranks.h"
#include "tests/support/upkeep.h"

#include <unistd.h>

static ckpt_backend_ops prompt;
static uint64_t last_listed = UINT64_MAX; /* record, in this process */

struct listener {
    ckpt_list_fn found;
    void *arg;
};

static int pass_on_if_old(void *arg, const char *key, uint64_t size)
{
    const struct listener *next = arg;
    return key_record_number(key) > last_listed ? CKPT_OK : next->found(next->arg, key, size);
}

static int list_late(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                     void *arg, const ckpt_call *call)
{
    return prompt.list(self, prefix, after, pass_on_if_old, &(struct listener){found, arg}, call);
}

/* The store starts with run@1, in two records. */
static void set_up(void)
{
    fixture_in_memory();
    faults_address("");
    void *arg;
    prompt.struct_size = sizeof prompt;
    expect_ok(ckpt_backend_find(&prompt, &arg, "fault"));
    ckpt_backend_ops lagging = prompt;
    lagging.list = list_late;
    expect_ok(ckpt_backend_unregister("fault"));
    expect_ok(ckpt_backend_register("fault", &lagging, arg));
    ckpt_store *store = fixture_store("store");
    save_steps(store, "run", 1, 1);
    ckpt_store_close(store);
}

TestSuite(unreliable_log, .init = set_up);

static int lose_outcome_after_commit(void *arg, const struct fault_event *event)
{
    if (event->op != FAULT_GET || !strstr(event->key, ".outcome"))
        return CKPT_OK;
    return access(arg, F_OK) == 0 ? fail(CKPT_EIO, "the outcome is out of reach")
                                  : fail(CKPT_ENOTFOUND, "there is no outcome yet");
}

static void save_with_a_lagging_rank(const ckpt_comm *comm, void *arg)
{
    ckpt_run *run = ranks_run(comm, 0);
    if (comm->rank == 1) {
        last_listed = 2;
        faults_set_hook(lose_outcome_after_commit, arg);
    }
    ckpt_piece shard = ranks_shard(comm, step_tensor(2));
    expect_ok(ckpt_run_save(run, 2, &shard, 1, NULL));
    expect_ok(ckpt_run_close(run));
}

Test(unreliable_log, a_rank_that_has_not_seen_the_begin_record_does_not_delete_the_checkpoint)
{
    ranks_as_processes(2, save_with_a_lagging_rank, (void *)record_path("store", 4));
    ckpt_store *store = fixture_store("store");
    expect_ok(load_step(store, "run@2", 2));
    ckpt_store_close(store);
}

static bool reuses_step_1(ckpt_store *store, uint64_t began_at)
{
    ckpt_piece w = step_tensor(1);
    struct chunk chunk = {.raw_size = (uint32_t)w.size, .check = checksum_of(w.data, w.size)};

    struct meter meter = {0};
    struct scratch scratch = {0};
    struct reuse_set reuse_set = {.began_at = began_at, .may_reuse = true};
    struct dedup dedup;
    dedup_init(&dedup, &store->log, NULL, &meter);
    dedup.catalog = store_catalog(store);
    enum chunk_likeness found;
    expect_ok(dedup_admit(&dedup, &reuse_set));
    expect_ok(dedup_find(&found, &dedup, &(ckpt_entry){.name = "w"}, &chunk, w.data, &scratch));
    dedup_free(&dedup);
    scratch_free(&scratch);
    return found == CHUNKS_ARE_SAME;
}

Test(unreliable_log, a_rank_that_has_not_seen_the_begin_record_reuses_nothing)
{
    ckpt_store *store = fixture_store("store");
    expect_ok(ckpt_store_tag(store, "run@1", "third"));
    reopen(&store, "store");
    cr_assert(reuses_step_1(store, 3));
    cr_assert_not(reuses_step_1(store, 5));
    ckpt_store_close(store);
}

static void remove_step_1(void)
{
    ckpt_store *store; /* on the plain backend, which does not lag */
    expect_ok(ckpt_store_open(&store, scratch_path("store"), NULL));
    expect_ok(ckpt_store_remove(store, "run@1", 0));
    usleep(2000);
    expect_ok(collect(NULL, store, 1));
    ckpt_store_close(store);
}

Test(unreliable_log, a_checkpoint_that_is_removed_under_its_reader_is_never_called_damaged)
{
    ckpt_store *store =
        fixture_store_with("store", (ckpt_store_options){.flags = CKPT_STORE_READ_ONLY});
    ckpt_checkpoint *opened;
    expect_ok(ckpt_checkpoint_open(&opened, store, "run@1"));
    remove_step_1();
    ckpt_piece w = step_tensor(-1);
    faults_add((struct fault){.ops = FAULT_LIST, .key = "log/", .status = CKPT_EIO});
    expect_error(ckpt_checkpoint_load(opened, &w, 1), CKPT_EIO, "damaged or has been removed");
    faults_reset();
    last_listed = 2;
    expect_error(ckpt_checkpoint_load(opened, &w, 1), CKPT_ENOTFOUND, "was removed");
    ckpt_checkpoint_close(opened);
    ckpt_store_close(store);
}

Test(unreliable_log, verify_does_not_pass_what_it_could_not_settle)
{
    ckpt_store *store = fixture_store("store");
    fixture_flip(file_of(store, "store", "run@1", "pack-"), 0);
    faults_add((struct fault){.ops = FAULT_LIST, .key = "log/", .skip = 1, .status = CKPT_EIO});
    expect_error(verify(NULL, store, "run@1"), CKPT_EIO, "does not match its checksum");
    ckpt_store_close(store);
}

Test(unreliable_log, verify_does_not_take_an_unlisted_record_for_a_lost_one)
{
    ckpt_store *store = fixture_store("store");
    save_steps(store, "run", 2, 2);
    reopen(&store, "store");
    last_listed = 2;
    expect_ok(verify(NULL, store, NULL));
    ckpt_store_close(store);
}

/* `arg` is a part of the key whose first read sets it off. */
static int abort_and_remove(void *arg, const struct fault_event *event)
{
    static atomic_bool struck;
    if (event->op == FAULT_GET && strstr(event->key, arg) && !atomic_exchange(&struck, true))
        remove_step_1();
    return CKPT_OK;
}

Test(unreliable_log, an_aborted_save_does_not_take_what_cleanup_deleted_for_damage)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "other");
    faults_set_hook(abort_and_remove, "/pack-");
    ckpt_piece w = step_tensor(1);
    expect_error(ckpt_run_save(run, 1, &w, 1, NULL), CKPT_ECONFLICT, "aborted");
    expect_text(take_warnings(store), "");
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

static void save_until_aborted(const ckpt_comm *comm, void *arg)
{
    (void)arg;
    ckpt_run *run = ranks_run(comm, 0);
    ckpt_piece shard = ranks_shard(comm, step_tensor(2));
    expect_error(ckpt_run_save(run, 2, &shard, 1, NULL), CKPT_ETIMEDOUT, "fell silent");
    expect_ok(ckpt_run_close(run));
}

Test(unreliable_log, a_part_that_vanishes_is_put_down_to_the_abort_that_is_not_listed_yet)
{
    last_listed = 2;
    faults_set_hook(abort_and_remove, "/part-1");
    ranks_as_processes(2, save_until_aborted, NULL);
}
