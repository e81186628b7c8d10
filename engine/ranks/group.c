/* Collective steps over a job's communicator. A rank that returned early would leave the others
 * waiting in the next collective. So whatever can fail on one rank alone, allocation included,
 * comes before an exchange and is reported through it. */
#include "engine/ranks/group.h"

#include <inttypes.h>
#include <string.h>

int group_read_comm(ckpt_comm *out, const ckpt_comm *given)
{
    TRY(options_copy(out, sizeof *out, given, "ckpt_comm"));
    if (!given)
        out->world_size = 1;
    if (out->world_size > CKPT_MAX_RANKS)
        return fail(CKPT_ELIMIT, "%" PRIu32 " ranks are past the limit of %d", out->world_size,
                    CKPT_MAX_RANKS);
    if (out->rank >= out->world_size)
        return fail(CKPT_EINVAL, "there is no rank %" PRIu32 " in a world of %" PRIu32, out->rank,
                    out->world_size);
    if (!out->fan_in != !out->fan_out || (out->fan_in && !out->all_gather))
        return fail(CKPT_EINVAL, "`fan_in` and `fan_out` need each other, and `all_gather`");
    return CKPT_OK;
}

static int make_room(struct group *group)
{
    if (!group->received)
        group->received = mem_resize(NULL, (size_t)group->comm.world_size * GROUP_SLICE_BYTES);
    return group->received ? CKPT_OK : CKPT_ENOMEM;
}

int group_init(struct group *group, const ckpt_comm *comm, struct failure *broken)
{
    *group = (struct group){.comm = *comm, .broken = broken};
    if (comm->world_size == 1)
        group->comm.all_gather = NULL;
    return group->comm.all_gather && group_receives_all(group) ? make_room(group) : CKPT_OK;
}

void group_free(struct group *group)
{
    mem_free(group->received);
}

bool group_leads(const struct group *group)
{
    return group->comm.rank == 0 || !group->comm.all_gather;
}

bool group_lacks_collectives(const struct group *group)
{
    return group->comm.world_size > 1 && !group->comm.all_gather;
}

bool group_receives_all(const struct group *group)
{
    return group->comm.rank == 0 || !group->comm.fan_in;
}

typedef int (*comm_call)(void *arg, const void *send, void *receive, size_t size);

static int call_comm(struct group *group, comm_call call, const void *send, void *receive,
                     size_t size)
{
    int rc = failure_raise(group->broken);
    if (rc != CKPT_OK)
        return fail_within(rc, "open the run again, since earlier");
    ckpt_error_set(CKPT_EIO, "no reason was given");
    rc = failure_keep(group->broken, call(group->comm.arg, send, receive, size));
    return rc == CKPT_OK ? rc : fail_within(rc, "the ranks could not reach each other");
}

int group_exchange(struct group *group, const ckpt_message *messages, size_t count)
{
    if (count == 0)
        return CKPT_OK;
    ckpt_error_set(CKPT_EIO, "no reason was given");
    int rc = failure_keep(group->broken, group->comm.exchange(group->comm.arg, messages, count));
    return rc == CKPT_OK ? rc : fail_within(rc, "the ranks could not reach each other");
}

int group_request(struct group *group, void *bytes, size_t size, group_answer_fn answer, void *arg)
{
    const ckpt_comm *comm = &group->comm;
    uint8_t *all = group->received;
    if (!comm->fan_in) {
        TRY(call_comm(group, comm->all_gather, bytes, all, size));
        answer(arg, all, size, comm->world_size);
        memcpy(bytes, all + comm->rank * size, size);
        return CKPT_OK;
    }
    all = comm->rank == 0 ? all : NULL;
    TRY(call_comm(group, comm->fan_in, bytes, all, size));
    if (all)
        answer(arg, all, size, comm->world_size);
    return call_comm(group, comm->fan_out, all, bytes, size);
}

/* Adds what one rank said to what the lower ones did. */
typedef void (*merge_fn)(void *so_far, const void *sent, uint32_t rank);

static void answer_all_alike(void *arg, void *all, size_t size, uint32_t world_size)
{
    merge_fn merge = *(merge_fn *)arg;
    for (uint32_t rank = 1; merge && rank < world_size; rank++)
        merge(all, (uint8_t *)all + rank * size, rank);
    for (uint32_t rank = 1; rank < world_size; rank++)
        memcpy((uint8_t *)all + rank * size, all, size);
}

/* Leaves every rank with rank 0's bytes, and the others' merged into them unless that is NULL. */
static int reduce(struct group *group, void *bytes, size_t size, merge_fn merge)
{
    return group->comm.all_gather ? group_request(group, bytes, size, answer_all_alike, &merge)
                                  : CKPT_OK;
}

static void merge_flags(void *so_far, const void *sent, uint32_t rank)
{
    (void)rank;
    *(bool *)so_far |= *(const bool *)sent;
}

int group_any(struct group *group, bool *flag)
{
    return reduce(group, flag, sizeof *flag, merge_flags);
}

int group_announce(struct group *group, void *bytes, size_t size)
{
    return reduce(group, bytes, size, NULL);
}

/* The failure of the lowest rank that has one, and how many have. */
struct rank_failure {
    struct failure cause;
    uint32_t rank, count;
};

static void merge_failures(void *so_far, const void *sent, uint32_t rank)
{
    struct rank_failure *all = so_far;
    const struct rank_failure *next = sent;
    if (all->count == 0)
        *all = (struct rank_failure){next->cause, rank, 0};
    all->count += next->count;
}

/* Messages are long, so they travel only once it is known that some rank has failed. */
static int share_failure(struct group *group, const struct failure *own)
{
    struct rank_failure first = {*own, 0, own->status != CKPT_OK};
    TRY(reduce(group, &first, sizeof first, merge_failures));
    if (!group->comm.all_gather || first.count == group->comm.world_size)
        return failure_raise(&first.cause);
    return fail(first.cause.status, "rank %" PRIu32 ": %s", first.rank, first.cause.message);
}

int group_agree(struct group *group, int status)
{
    struct failure own = {0};
    bool failed = failure_keep(&own, status) != CKPT_OK;
    TRY(group_any(group, &failed));
    return failed ? share_failure(group, &own) : CKPT_OK;
}

/* What the ranks say in a step that has a number and some flags to settle beside its status. */
struct vote {
    uint64_t most;
    uint32_t flags;
    uint16_t failed, numbers_differ;
};

static void merge_votes(void *so_far, const void *sent, uint32_t rank)
{
    (void)rank;
    struct vote *all = so_far;
    const struct vote *next = sent;
    all->numbers_differ |= all->most != next->most;
    all->most = max_u64(all->most, next->most);
    all->flags |= next->flags;
    all->failed |= next->failed;
}

static int reduce_votes(struct group *group, int status, struct vote *vote)
{
    struct failure own = {0};
    vote->failed = failure_keep(&own, status) != CKPT_OK;
    TRY(reduce(group, vote, sizeof *vote, merge_votes));
    return vote->failed ? share_failure(group, &own) : CKPT_OK;
}

int group_max(struct group *group, int status, uint64_t *number)
{
    struct vote vote = {.most = *number};
    TRY(reduce_votes(group, status, &vote));
    *number = vote.most;
    return CKPT_OK;
}

/* Rank 0's step, and the lowest rank that has another. */
struct step_mismatch {
    int64_t step, other_step, other_rank;
};

static void merge_mismatches(void *so_far, const void *sent, uint32_t rank)
{
    struct step_mismatch *all = so_far;
    const struct step_mismatch *next = sent;
    if (all->other_rank == 0 && next->step != all->step)
        *all = (struct step_mismatch){all->step, next->step, rank};
}

int group_compare(struct group *group, int status, int64_t step, uint32_t *flags)
{
    struct vote vote = {.most = (uint64_t)step, .flags = *flags};
    TRY(reduce_votes(group, status, &vote));
    *flags = vote.flags;
    if (!vote.numbers_differ)
        return CKPT_OK;
    struct step_mismatch mismatch = {.step = step};
    TRY(reduce(group, &mismatch, sizeof mismatch, merge_mismatches));
    return fail(CKPT_EINVAL,
                "the ranks disagree on the step: rank 0 has %" PRId64 ", and rank %" PRId64
                " has %" PRId64,
                mismatch.step, mismatch.other_rank, mismatch.other_step);
}

int group_broadcast(struct group *group, int status, struct buffer *bytes)
{
    if (status == CKPT_OK)
        status = buffer_status(bytes);
    if (!group->comm.all_gather)
        return status;
    bool leads = group_leads(group);
    if (!leads)
        bytes->size = 0;
    uint64_t size = bytes->size;
    TRY(group_max(group, status, &size));
    for (size_t at = 0; at < size; at += GROUP_SLICE_BYTES) {
        uint8_t slice[GROUP_SLICE_BYTES] = {0};
        size_t used = min_u64(size - at, sizeof slice);
        TRY(group_announce(group, leads ? bytes->data + at : slice, used));
        if (!leads)
            buffer_put(bytes, slice, used);
    }
    return size > 0 ? group_agree(group, buffer_status(bytes)) : CKPT_OK;
}

/* `most` is the size of the longest. */
static int collect_slices(struct rank_bytes *rank_bytes, struct group *group, ckpt_bytes own,
                          size_t most)
{
    for (size_t at = 0; at < most; at += GROUP_SLICE_BYTES) {
        uint8_t slice[GROUP_SLICE_BYTES] = {0};
        size_t size = min_u64(most - at, sizeof slice);
        if (at < own.size)
            memcpy(slice, (const uint8_t *)own.data + at, min_u64(own.size - at, size));
        TRY(call_comm(group, group->comm.all_gather, slice, group->received, size));
        for (uint32_t rank = 0; rank < group->comm.world_size; rank++) {
            const struct cursor *to = &rank_bytes->by_rank[rank];
            if (at < to->left)
                memcpy((uint8_t *)to->at + at, (const uint8_t *)group->received + rank * size,
                       min_u64(to->left - at, size));
        }
    }
    return CKPT_OK;
}

int group_collect(struct rank_bytes *rank_bytes, struct group *group, int status, ckpt_bytes own)
{
    uint32_t world_size = group->comm.world_size;
    *rank_bytes = (struct rank_bytes){0};
    if (status == CKPT_OK &&
        !(rank_bytes->by_rank = mem_alloc(world_size, sizeof *rank_bytes->by_rank)))
        status = CKPT_ENOMEM;
    if (!group->comm.all_gather) {
        TRY(status);
        buffer_put(&rank_bytes->bytes, own.data, own.size);
        rank_bytes->by_rank[0] = cursor_over(rank_bytes->bytes.data, rank_bytes->bytes.size);
        return buffer_status(&rank_bytes->bytes);
    }
    uint64_t size = own.size, most = size, total = 0;
    TRY(group_max(group, status == CKPT_OK ? make_room(group) : status, &most));
    TRY(status);
    if (most == 0)
        return CKPT_OK;
    TRY(call_comm(group, group->comm.all_gather, &size, group->received, sizeof size));
    const uint64_t *sizes = group->received;
    for (uint32_t rank = 0; rank < world_size; rank++)
        total += sizes[rank];
    const uint8_t *room = buffer_extend(&rank_bytes->bytes, total);
    for (uint32_t rank = 0; room && rank < world_size; room += sizes[rank++])
        rank_bytes->by_rank[rank] = cursor_over(room, sizes[rank]);
    TRY(group_agree(group, buffer_status(&rank_bytes->bytes)));
    return room ? collect_slices(rank_bytes, group, own, most) : CKPT_ENOMEM;
}

void rank_bytes_free(struct rank_bytes *rank_bytes)
{
    buffer_free(&rank_bytes->bytes);
    mem_free(rank_bytes->by_rank);
}

/* A slice is the number of bytes that it carries, and then those. */
static void keep_slices(void *by_rank, void *all, size_t size, uint32_t world_size)
{
    for (uint32_t rank = 0; by_rank && rank < world_size; rank++) {
        struct cursor in = cursor_over((uint8_t *)all + rank * size, size);
        size_t used = cursor_u32(&in);
        buffer_put((struct buffer *)by_rank + rank, in.at, min_u64(used, in.left));
    }
    memset(all, 0, size * world_size);
}

int group_gather(struct buffer **by_rank, struct group *group, int status, const struct buffer *own)
{
    bool leads = group->comm.rank == 0;
    *by_rank = leads ? mem_alloc(group->comm.world_size, sizeof **by_rank) : NULL;
    if (status == CKPT_OK)
        status = leads && !*by_rank ? CKPT_ENOMEM : buffer_status(own);
    uint64_t most = own->size;
    TRY(group_max(group, status, &most));
    const size_t room = GROUP_SLICE_BYTES - sizeof(uint32_t);
    for (size_t at = 0; at < most; at += room) {
        uint8_t slice[GROUP_SLICE_BYTES] = {0};
        uint32_t used = (uint32_t)min_u64(own->size - min_u64(at, own->size), room);
        memcpy(slice, &used, sizeof used);
        if (used > 0)
            memcpy(slice + sizeof used, own->data + at, used);
        TRY(group_request(group, slice, sizeof used + min_u64(most - at, room), keep_slices,
                          *by_rank));
    }
    return CKPT_OK;
}

void group_free_gathered(struct buffer *by_rank, const struct group *group)
{
    for (uint32_t rank = 0; by_rank && rank < group->comm.world_size; rank++)
        buffer_free(&by_rank[rank]);
    mem_free(by_rank);
}
