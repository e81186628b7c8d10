/* A rank that returned early would leave the others waiting in the next collective. So whatever can
 * fail on one rank alone, allocation included, comes before an exchange and is reported through it.
 */
#include "engine/ops/group.h"

#include "base/map.h"

#include <inttypes.h>
#include <string.h>

enum {
    SLICE_BYTES = 4096 /* the most that a rank sends at once, which bounds what it receives */
};

int group_init(group *ranks, const ckpt_comm *comm)
{
    *ranks = (group){0};
    TRY(options_copy(&ranks->comm, sizeof ranks->comm, comm, "ckpt_comm"));
    if (!comm)
        ranks->comm.world_size = 1;
    if (ranks->comm.world_size > CKPT_MAX_RANKS)
        return fail(CKPT_ELIMIT, "%" PRIu32 " ranks are past the limit of %d",
                    ranks->comm.world_size, CKPT_MAX_RANKS);
    if (ranks->comm.rank >= ranks->comm.world_size)
        return fail(CKPT_EINVAL, "there is no rank %" PRIu32 " in a world of %" PRIu32,
                    ranks->comm.rank, ranks->comm.world_size);
    if (ranks->comm.world_size == 1 || !ranks->comm.all_gather) {
        ranks->comm.all_gather = NULL;
        return CKPT_OK;
    }
    ranks->received = mem_resize(NULL, (size_t)ranks->comm.world_size * SLICE_BYTES);
    return ranks->received ? CKPT_OK : CKPT_ENOMEM;
}

void group_free(group *ranks)
{
    mem_free(ranks->received);
    VEC_FREE(&ranks->shares);
}

bool group_leads(const group *ranks)
{
    return ranks->comm.rank == 0 || !ranks->comm.all_gather;
}

bool group_is_apart(const group *ranks)
{
    return ranks->comm.world_size > 1 && !ranks->comm.all_gather;
}

/* Leaves every rank's bytes in `received`. */
static int exchange(group *ranks, const void *bytes, size_t size)
{
    ckpt_error_set(CKPT_EIO, "no reason was given");
    int rc = ranks->comm.all_gather(ranks->comm.arg, bytes, ranks->received, size);
    return rc == CKPT_OK ? rc : fail_within(rc, "the ranks could not reach each other");
}

/* What each rank says in the exchange that starts every step. */
typedef struct word {
    int64_t status;
    int64_t value;
    uint64_t count;
    checksum digest;
} word;

/* Exchanges words, and if any rank failed, messages. Without a failure the words are in `received`.
 */
static int confer(group *ranks, word own)
{
    failure mine = {0};
    failure_keep(&mine, (int)own.status);
    TRY(exchange(ranks, &own, sizeof own));
    const word *words = ranks->received;
    uint32_t rank = 0, failed = 0;
    for (uint32_t i = ranks->comm.world_size; i-- > 0;) {
        if (words[i].status != CKPT_OK) {
            rank = i;
            failed++;
        }
    }
    if (failed == 0)
        return CKPT_OK;
    TRY(exchange(ranks, &mine, sizeof mine));
    const failure *first = (const failure *)ranks->received + rank;
    if (failed == ranks->comm.world_size)
        return failure_raise(first);
    return fail(first->status, "rank %" PRIu32 ": %s", rank, first->message);
}

int group_agree(group *ranks, int status)
{
    return ranks->comm.all_gather ? confer(ranks, (word){.status = status}) : status;
}

int group_broadcast(group *ranks, int status, buffer *bytes)
{
    if (status == CKPT_OK)
        status = buffer_status(bytes);
    if (!ranks->comm.all_gather)
        return status;
    TRY(confer(ranks, (word){.status = status, .count = bytes->size}));
    size_t size = ((const word *)ranks->received)->count;
    bool leads = group_leads(ranks);
    if (!leads)
        bytes->size = 0;
    for (size_t at = 0; at < size; at += SLICE_BYTES) {
        static const uint8_t nothing[SLICE_BYTES];
        size_t slice = min_u64(size - at, SLICE_BYTES);
        TRY(exchange(ranks, leads ? bytes->data + at : nothing, slice));
        if (!leads)
            buffer_put(bytes, ranks->received, slice);
    }
    return size > 0 ? group_agree(ranks, buffer_status(bytes)) : CKPT_OK;
}

int group_any(group *ranks, bool *flag)
{
    if (!ranks->comm.all_gather)
        return CKPT_OK;
    uint8_t own = *flag;
    TRY(exchange(ranks, &own, 1));
    *flag = memchr(ranks->received, 1, ranks->comm.world_size) != NULL;
    return CKPT_OK;
}

typedef struct claim {
    uint64_t key, tie;
} claim;

static void add_holder(share *holders, uint32_t own_rank, uint32_t rank, uint64_t tie)
{
    if (holders->count++ == 0 || rank < holders->lowest) {
        holders->lowest = rank;
        holders->tie = tie;
    }
    holders->index += rank < own_rank;
}

/* Sends every rank's keys past every other, a slice at a time, counting the holders of our own. */
static int count_holders(group *ranks, const plan *work, const map *own, uint64_t most)
{
    enum {
        KEYS = SLICE_BYTES / sizeof(claim)
    };
    for (uint64_t at = 0; at < most; at += KEYS) {
        claim claims[KEYS] = {0};
        for (size_t i = 0; i < KEYS && at + i < work->sources.count; i++)
            claims[i] = (claim){work->sources.items[at + i].key, work->sources.items[at + i].tie};
        TRY(exchange(ranks, claims, sizeof claims));
        const claim *all = ranks->received;
        for (size_t i = 0; i < (size_t)ranks->comm.world_size * KEYS; i++) {
            share *holders = all[i].key ? map_get(own, &all[i].key, sizeof all->key) : NULL;
            if (holders)
                add_holder(holders, ranks->comm.rank, (uint32_t)(i / KEYS), all[i].tie);
        }
    }
    return CKPT_OK;
}

static int index_sources(group *ranks, const plan *work, map *own)
{
    ranks->layout = (checksum){0};
    ranks->shares.count = 0;
    TRY(VEC_RESERVE(&ranks->shares, work->sources.count));
    VEC_EACH (each, &work->sources) {
        share *holders = &ranks->shares.items[ranks->shares.count++];
        bool repeated = map_get(own, &each->key, sizeof each->key);
        if (repeated && each->area.size > 0)
            return fail(CKPT_EINVAL, "%s was added twice", entry_label(&each->entry).text);
        *holders = (share){.count = repeated};
        if (!repeated)
            TRY(map_put(own, &each->key, sizeof each->key, holders));
    }
    return CKPT_OK;
}

static int find_holders(group *ranks, const plan *work, uint64_t most)
{
    map own = {0};
    int rc = group_agree(ranks, index_sources(ranks, work, &own));
    if (rc == CKPT_OK)
        rc = count_holders(ranks, work, &own, most);
    map_free(&own);
    return rc;
}

static checksum digest_keys(const plan *work)
{
    struct {
        checksum so_far;
        claim next;
    } chain = {0};
    VEC_EACH (each, &work->sources) {
        chain.next = (claim){each->key, each->tie};
        chain.so_far = checksum_of(&chain, sizeof chain);
    }
    return chain.so_far;
}

int group_share(group *ranks, int status, int64_t step, plan *work)
{
    if (!ranks->comm.all_gather)
        return status;
    if (status == CKPT_OK)
        status = plan_name_sources(work);
    TRY(confer(ranks, (word){status, step, work->sources.count, digest_keys(work)}));
    word *words = ranks->received;
    uint64_t most = 0;
    for (uint32_t rank = 0; rank < ranks->comm.world_size; rank++) {
        if (words[rank].value != words[0].value)
            return fail(CKPT_EINVAL,
                        "the ranks disagree on the step: rank 0 has %" PRId64 ", and rank %" PRIu32
                        " has %" PRId64,
                        words[0].value, rank, words[rank].value);
        most = max_u64(most, words[rank].count);
    }
    for (uint32_t rank = 0; rank < ranks->comm.world_size; rank++)
        words[rank].value = 0;
    checksum layout = checksum_of(words, ranks->comm.world_size * sizeof *words);
    if (!checksum_equal(layout, ranks->layout))
        TRY(find_holders(ranks, work, most));
    ranks->layout = layout;
    for (size_t i = 0; i < work->sources.count; i++)
        work->sources.items[i].holders = ranks->shares.items[i];
    return CKPT_OK;
}
