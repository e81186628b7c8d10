#include "tests/engine/nodes/cluster.h"

#include <ctype.h>

static const char *folder_of(char disk)
{
    return scratch_format("disk-%c", tolower(disk));
}

static ckpt_store *open_store(const char *folder, bool has_faults, ckpt_store_options options)
{
    if (has_faults)
        return fixture_store_with(folder, options);
    ckpt_store *store;
    options.struct_size = sizeof options;
    expect_ok(ckpt_store_open(&store, scratch_path(folder), &options));
    return store;
}

ckpt_store *cluster_disk(char disk)
{
    return open_store(folder_of(disk), false, (ckpt_store_options){0});
}

static int all_gather(void *arg, const void *send, void *receive, size_t size)
{
    const struct rank *rank = arg;
    return rank->is_cut_off ? ckpt_error_set(CKPT_EIO, "the job was killed")
                            : rank->real->all_gather(rank->real->arg, send, receive, size);
}

static int exchange(void *arg, const ckpt_message *messages, size_t count)
{
    const struct rank *rank = arg;
    return rank->real->exchange(rank->real->arg, messages, count);
}

static void run_rank(const ckpt_comm *comm, void *arg)
{
    const struct job *job = arg;
    struct rank rank = {.job = job, .real = comm};
    rank.comm = (ckpt_comm){.struct_size = sizeof(ckpt_comm),
                            .rank = comm->rank,
                            .world_size = comm->world_size,
                            .all_gather = all_gather,
                            .arg = &rank,
                            .exchange = job->lacks_exchange ? NULL : exchange};
    bool strikes_a_disk = false;
    for (const char *disk = job->disks; *disk; disk++)
        strikes_a_disk |= isupper(*disk) != 0;
    ckpt_store_options settings = {.flags = (job->is_read_only ? CKPT_STORE_READ_ONLY : 0) |
                                            (job->has_deltas ? CKPT_STORE_DELTAS : 0),
                                   .timeout_ms = job->timeout_ms};
    char disk = job->disks[comm->rank];
    rank.disk = open_store(folder_of(disk), isupper(disk), settings);
    rank.mirror = job->lacks_mirror ? NULL : open_store("mirror", !strikes_a_disk, settings);
    ckpt_run_options options = job->options;
    options.struct_size = sizeof options;
    options.comm = &rank.comm;
    options.mirror = rank.mirror;
    expect_error(ckpt_run_open(&rank.run, rank.disk, job->name ? job->name : "run", &options),
                 job->refusal, job->words ? job->words : "");
    if (rank.run)
        job->body(&rank);
    expect_ok(ckpt_run_close(rank.run));
    ckpt_store_close(rank.disk);
    ckpt_store_close(rank.mirror);
}

void cluster_run(struct job job)
{
    scratch_path("mirror"); /* so that the ranks do not race to make the test's folder */
    if (job.lacks_mirror && job.refusal != CKPT_EINVAL && !(job.options.flags & CKPT_RUN_GATHER))
        job.options.flags |= CKPT_RUN_NODE_LOCAL;
    ranks_as_threads((uint32_t)strlen(job.disks), run_rank, &job);
}

void cluster_meet(struct rank *rank)
{
    char all[64];
    expect_ok(rank->real->all_gather(rank->real->arg, "", all, 1));
}

void cluster_die(struct rank *rank)
{
    cluster_meet(rank);
    rank->is_cut_off = true;
    ckpt_run_close(rank->run);
    rank->run = NULL;
}

struct state_pieces cluster_state(const struct rank *rank, int64_t step)
{
    struct state_pieces state = {{
        ranks_shard(&rank->comm, fixture_tensor("model.w", WEIGHT_BYTES, (uint64_t)step)),
        ranks_shard(&rank->comm, fixture_tensor("model.frozen", FROZEN_BYTES, 1000)),
        fixture_tensor("optim.common", COMMON_BYTES, 2000 + (uint64_t)step),
    }};
    state.pieces[1].flags |= CKPT_PIECE_FROZEN;
    return state;
}

int cluster_submit(ckpt_op **op, struct rank *rank, int64_t step)
{
    return fixture_submit(op, rank->run, step, cluster_state(rank, step).pieces, 3);
}

int cluster_save(struct rank *rank, int64_t step, ckpt_save_options options)
{
    options.struct_size = sizeof options;
    return ckpt_run_save(rank->run, step, cluster_state(rank, step).pieces, 3, &options);
}

int cluster_save_loss(struct rank *rank, int64_t step, double loss)
{
    return cluster_save(
        rank, step,
        (ckpt_save_options){.metrics = &(ckpt_metric){"loss", loss}, .metric_count = 1});
}

int cluster_await_mirror(struct rank *rank)
{
    ckpt_op *op;
    TRY(ckpt_run_await_mirror(&op, rank->run));
    return ckpt_run_agree(rank->run, fixture_finish(op));
}

static size_t shard_bytes(const struct rank *rank, size_t total)
{
    size_t own = rank->comm.rank, world_size = rank->comm.world_size;
    return total * (own + 1) / world_size - total * own / world_size;
}

int cluster_resume(int64_t *step, struct rank *rank, const char *ref)
{
    const size_t sizes[] = {shard_bytes(rank, WEIGHT_BYTES), shard_bytes(rank, FROZEN_BYTES),
                            COMMON_BYTES};
    struct state_pieces state = cluster_state(rank, 0);
    for (size_t i = 0; i < 3; i++) {
        memset(state.pieces[i].data, 0, sizes[i]);
        state.pieces[i].flags &= ~(uint32_t)CKPT_PIECE_FROZEN;
    }
    ckpt_resume_options options = {
        .struct_size = sizeof options, .ref = ref, .pieces = state.pieces, .piece_count = 3};
    ckpt_checkpoint *resumed;
    TRY(ckpt_run_resume(&resumed, rank->run, &options));
    *step = resumed ? ckpt_checkpoint_info(resumed)->step : 0;
    struct state_pieces saved = cluster_state(rank, *step);
    for (size_t i = 0; resumed && i < 3; i++)
        expect_true(memcmp(state.pieces[i].data, saved.pieces[i].data, sizes[i]) == 0);
    ckpt_checkpoint_close(resumed);
    return CKPT_OK;
}

void cluster_expect_resume(struct rank *rank, const char *ref, int64_t step)
{
    int64_t resumed = -1;
    expect_ok(cluster_resume(&resumed, rank, ref));
    expect_text(scratch_format("%d", (int)resumed), scratch_format("%d", (int)step));
}

void train(struct rank *rank)
{
    cluster_expect_resume(rank, NULL, rank->job->resumes);
    for (int64_t step = rank->job->resumes + 1; step <= rank->job->last; step++)
        expect_ok(cluster_submit(NULL, rank, step));
}

static const char *steps_in(const char *folder)
{
    ckpt_store *store = open_store(folder, false, (ckpt_store_options){0});
    const char *steps = fixture_steps(store, "run");
    ckpt_store_close(store);
    return steps;
}

const char *disk_steps(char disk)
{
    return steps_in(folder_of(disk));
}

const char *mirror_steps(void)
{
    return steps_in("mirror");
}

const char *listed_steps(struct rank *rank)
{
    ckpt_list *list;
    expect_ok(ckpt_run_list(&list, rank->run, 0));
    const char *steps = "";
    for (size_t i = 0; i < ckpt_list_count(list); i++)
        steps = scratch_format("%s%s%d", steps, i ? " " : "", (int)ckpt_list_get(list, i)->step);
    ckpt_list_free(list);
    return steps;
}

void disk_wipe(char disk)
{
    scratch_remove(scratch_path(folder_of(disk)));
}

void expect_in_mirror(const char *address, int64_t step)
{
    ckpt_store *mirror = open_store("mirror", false, (ckpt_store_options){0});
    struct state_pieces whole = cluster_state(&(struct rank){.comm.world_size = 1}, step);
    whole.pieces[0] = fixture_tensor("model.w", WEIGHT_BYTES, (uint64_t)step);
    whole.pieces[1] = fixture_tensor("model.frozen", FROZEN_BYTES, 1000);
    expect_ok(fixture_compare(mirror, address, whole.pieces, 3));
    ckpt_store_close(mirror);
}

int disk_drain(const char **report, char disk)
{
    ckpt_store *store = cluster_disk(disk);
    ckpt_op *op;
    expect_ok(ckpt_store_drain(&op, store, NULL));
    struct failure result = {0};
    failure_keep(&result, finish_report(report, op, "action step"));
    ckpt_store_close(store);
    return failure_raise(&result);
}
