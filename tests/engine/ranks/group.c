/* The collective steps give the same answers over an all-gather and over a fan. */
#include "engine/ranks/replicas.h"
#include "tests/support/ranks.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_RANKS = 6,
    PIECES = 1500 /* which take several rounds */
};

/* One rank's communicator, which counts the bytes that it brings. */
struct line {
    const ckpt_comm *real;
    uint64_t received;
};

static int all_gather(void *arg, const void *send, void *receive, size_t size)
{
    struct line *line = arg;
    line->received += line->real->world_size * size;
    return line->real->all_gather(line->real->arg, send, receive, size);
}

static int exchange(void *arg, const ckpt_message *messages, size_t count)
{
    const struct line *line = arg;
    return line->real->exchange(line->real->arg, messages, count);
}

static int fan(struct line *line, bool inwards, uint8_t *all, void *own, size_t size)
{
    expect_true(!all == (line->real->rank != 0));
    if (!all) {
        line->received += inwards ? 0 : size;
        return exchange(line, &(ckpt_message){0, inwards, own, size}, 1);
    }
    memcpy(inwards ? all : own, inwards ? own : all, size);
    for (uint32_t rank = 1; rank < line->real->world_size; rank++)
        TRY(exchange(line, &(ckpt_message){rank, !inwards, all + rank * size, size}, 1));
    return CKPT_OK;
}

static int fan_in(void *arg, const void *own, void *all, size_t size)
{
    return fan(arg, true, all, (void *)own, size);
}

static int fan_out(void *arg, const void *all, void *own, size_t size)
{
    return fan(arg, false, (void *)all, own, size);
}

static ckpt_comm comm_over(struct line *line, bool fans)
{
    ckpt_comm comm = *line->real;
    comm.arg = line;
    comm.all_gather = all_gather;
    comm.exchange = exchange;
    comm.fan_in = fans ? fan_in : NULL;
    comm.fan_out = fans ? fan_out : NULL;
    return comm;
}

typedef void (*group_test)(struct group *group, const struct line *counted);

static void try_both_ways(const ckpt_comm *real, void *test)
{
    for (int fans = 0; fans < 2; fans++) {
        struct line counted = {real, 0};
        ckpt_comm comm = comm_over(&counted, fans);
        struct group group;
        struct failure broken = {0};
        expect_ok(group_init(&group, &comm, &broken));
        (*(group_test *)test)(&group, &counted);
        group_free(&group);
    }
}

static void settle_things(struct group *group, const struct line *counted)
{
    (void)counted;
    uint32_t rank = group->comm.rank, flags = rank == 3 ? 0 : 1u << rank;
    expect_ok(group_compare(group, CKPT_OK, 7, &flags));
    expect_true(flags == 7);
    expect_error(group_compare(group, CKPT_OK, rank < 2 ? 7 : rank, &flags), CKPT_EINVAL,
                 "rank 0 has 7, and rank 2 has 2");
    expect_error(group_agree(group, rank >= 2 ? fail(CKPT_EIO, "fault %u", rank) : CKPT_OK),
                 CKPT_EIO, "rank 2: fault 2");
    expect_true(group_agree(group, fail(CKPT_EIO, "fault %u", rank)) == CKPT_EIO &&
                strcmp(ckpt_error_message(), "fault 0") == 0);

    const size_t size = 2 * GROUP_SLICE_BYTES + 1;
    struct buffer bytes = {0};
    buffer_put(&bytes, fixture_tensor("", size + rank, rank).data, size + rank);
    struct rank_bytes rank_bytes;
    expect_ok(group_collect(&rank_bytes, group, CKPT_OK, (ckpt_bytes){bytes.data, bytes.size}));
    expect_true(rank_bytes.by_rank[3].left == size + 3 &&
                memcmp(rank_bytes.by_rank[3].at, fixture_tensor("", size + 3, 3).data, size + 3) ==
                    0);
    expect_ok(group_broadcast(group, CKPT_OK, &bytes));
    expect_true(bytes.size == size && memcmp(bytes.data, rank_bytes.by_rank[0].at, size) == 0);
    rank_bytes_free(&rank_bytes);
    buffer_free(&bytes);
}

Test(group, every_rank_gets_the_same_flags_failures_and_bytes)
{
    ranks_as_threads(4, try_both_ways, &(group_test){settle_things});
}

/* The bits of a piece's number say which ranks hold it, and rank 0 holds none of the later half. */
static unsigned holders_of(unsigned number)
{
    return number & (number < PIECES / 2 ? 15 : 14);
}

static void check_holders(struct replica_map *map, struct group *group, size_t blob_size)
{
    unsigned own = 1u << group->comm.rank;
    struct plan plan = {0};
    ckpt_piece piece = fixture_tensor("cursor", blob_size, 1);
    piece.kind = CKPT_BLOB;
    expect_ok(plan_add(&plan, &piece, group->comm.rank));
    piece = fixture_tensor("", 1, 1);
    char name[16];
    for (unsigned number = 0; number < PIECES; number++) {
        snprintf(name, sizeof name, "%u", number);
        piece.name = name;
        if (holders_of(number) & own)
            expect_ok(plan_add(&plan, &piece, group->comm.rank));
    }
    expect_ok(replica_map_update(map, group, &plan, 1, CKPT_OK));
    VEC_EACH (source, &plan.sources) {
        unsigned all = source->entry.kind == CKPT_BLOB
                           ? 15
                           : holders_of((unsigned)strtoul(source->entry.name, NULL, 10));
        expect_true(source->holders.count == (uint32_t)__builtin_popcount(all));
        expect_true(source->holders.index == (uint32_t)__builtin_popcount(all & (own - 1)));
        expect_true(source->holders.tie == source->key);
    }
    plan_free(&plan);
}

static void find_holders_twice(struct group *group, const struct line *counted)
{
    struct replica_map map = {0};
    check_holders(&map, group, 1);
    uint64_t first = counted->received;
    check_holders(&map, group, 2);
    expect_true(counted->received - first <= first / 50);
    replica_map_free(&map);
}

Test(group, each_piece_learns_its_holders_and_a_changed_blob_leaves_the_tensors_settled)
{
    ranks_as_threads(4, try_both_ways, &(group_test){find_holders_twice});
}

struct fanned_job {
    uint32_t flags;
    uint64_t received; /* by the last rank */
};

static void save_and_resume(const ckpt_comm *real, void *arg)
{
    struct fanned_job *job = arg;
    struct line counted = {real, 0};
    ckpt_comm comm = comm_over(&counted, true);
    ckpt_store *store = fixture_store(scratch_format("%u-%u", real->world_size, job->flags));
    ckpt_run *run = fixture_run_with(store, "run",
                                     (ckpt_run_options){.flags = job->flags,
                                                        .comm = &comm,
                                                        .window_bytes = job->flags ? 4 * MIB : 0});
    ckpt_piece state[] = {ranks_shard(real, fixture_tensor("w", 60, 1)),
                          fixture_tensor("replica", 10, 2)};
    expect_ok(ckpt_run_save(run, 1, state, 2, NULL));
    ckpt_piece loaded = state[0];
    loaded.data = fixture_alloc(loaded.size);
    ckpt_resume_options options = {sizeof options, .pieces = &loaded, .piece_count = 1,
                                   .flags = CKPT_RESUME_ALLOW_UNUSED};
    ckpt_checkpoint *resumed;
    expect_ok(ckpt_run_resume(&resumed, run, &options));
    expect_true(memcmp(loaded.data, state[0].data, loaded.size) == 0);
    ckpt_checkpoint_close(resumed);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    if (real->rank == real->world_size - 1)
        job->received = counted.received;
}

Test(group, over_a_fan_a_rank_receives_no_more_in_a_larger_world)
{
    struct fanned_job few = {0}, many = {0};
    ranks_as_threads(2, save_and_resume, &few);
    ranks_as_threads(MOST_RANKS, save_and_resume, &many);
    /* The checkpoint's description has a few numbers that may take another byte. */
    cr_assert(few.received > 0 && many.received <= few.received + 4);
}

Test(group, a_run_that_gathers_works_over_a_fan)
{
    ranks_as_threads(3, save_and_resume, &(struct fanned_job){.flags = CKPT_RUN_GATHER});
}

Test(group, a_communicator_that_cannot_work_is_refused)
{
    ckpt_comm read, comm = {sizeof comm, .world_size = CKPT_MAX_RANKS + 1};
    expect_error(group_read_comm(&read, &comm), CKPT_ELIMIT, "ranks are past the limit");
    comm.rank = comm.world_size = CKPT_MAX_RANKS;
    expect_error(group_read_comm(&read, &comm), CKPT_EINVAL, "there is no rank");
    comm = (ckpt_comm){sizeof comm, .world_size = 2, .all_gather = all_gather, .fan_in = fan_in};
    expect_error(group_read_comm(&read, &comm), CKPT_EINVAL, "need each other");
}
