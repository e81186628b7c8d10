/* A rank that returned early would leave the others waiting in the next collective. So whatever can
 * fail on one rank alone, allocation included, comes before an exchange and is reported through it.
 */
#include "engine/ops/group.h"

#include "base/map.h"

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
    return CKPT_OK;
}

int group_init(group *ranks, const ckpt_comm *comm)
{
    *ranks = (group){.comm = *comm};
    if (ranks->comm.world_size == 1 || !ranks->comm.all_gather) {
        ranks->comm.all_gather = NULL;
        return CKPT_OK;
    }
    ranks->received = mem_resize(NULL, (size_t)ranks->comm.world_size * GROUP_SLICE_BYTES);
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
    for (size_t at = 0; at < size; at += GROUP_SLICE_BYTES) {
        static const uint8_t nothing[GROUP_SLICE_BYTES];
        size_t slice = min_u64(size - at, GROUP_SLICE_BYTES);
        TRY(exchange(ranks, leads ? bytes->data + at : nothing, slice));
        if (!leads)
            buffer_put(bytes, ranks->received, slice);
    }
    return size > 0 ? group_agree(ranks, buffer_status(bytes)) : CKPT_OK;
}

int group_announce(group *ranks, void *bytes, size_t size)
{
    if (!ranks->comm.all_gather)
        return CKPT_OK;
    TRY(exchange(ranks, bytes, size));
    memcpy(bytes, ranks->received, size);
    return CKPT_OK;
}

/* `most` is the size of the longest. */
static int collect_slices(collected *all, group *ranks, ckpt_bytes own, size_t most)
{
    for (size_t at = 0; at < most; at += GROUP_SLICE_BYTES) {
        uint8_t slice[GROUP_SLICE_BYTES] = {0};
        size_t size = min_u64(most - at, sizeof slice);
        if (at < own.size)
            memcpy(slice, (const uint8_t *)own.data + at, min_u64(own.size - at, size));
        TRY(exchange(ranks, slice, size));
        for (uint32_t rank = 0; rank < ranks->comm.world_size; rank++) {
            const cursor *to = &all->by_rank[rank];
            if (at < to->left)
                memcpy((uint8_t *)to->at + at, (const uint8_t *)ranks->received + rank * size,
                       min_u64(to->left - at, size));
        }
    }
    return CKPT_OK;
}

int group_collect(collected *all, group *ranks, int status, ckpt_bytes own)
{
    uint32_t world_size = ranks->comm.world_size;
    *all = (collected){0};
    if (status == CKPT_OK && !(all->by_rank = mem_alloc(world_size, sizeof *all->by_rank)))
        status = CKPT_ENOMEM;
    if (!ranks->comm.all_gather) {
        TRY(status);
        buffer_put(&all->bytes, own.data, own.size);
        all->by_rank[0] = cursor_over(all->bytes.data, all->bytes.size);
        return buffer_status(&all->bytes);
    }
    TRY(confer(ranks, (word){.status = status, .count = own.size}));
    TRY(status);
    const word *words = ranks->received;
    size_t total = 0, most = 0;
    for (uint32_t rank = 0; rank < world_size; rank++) {
        total += words[rank].count;
        most = max_u64(most, words[rank].count);
    }
    if (total == 0)
        return CKPT_OK;
    const uint8_t *room = buffer_extend(&all->bytes, total);
    for (uint32_t rank = 0; room && rank < world_size; room += words[rank++].count)
        all->by_rank[rank] = cursor_over(room, words[rank].count);
    TRY(group_agree(ranks, buffer_status(&all->bytes)));
    return room ? collect_slices(all, ranks, own, most) : CKPT_ENOMEM;
}

void collected_free(collected *all)
{
    buffer_free(&all->bytes);
    mem_free(all->by_rank);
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
        KEYS = GROUP_SLICE_BYTES / sizeof(claim)
    };
    for (uint64_t at = 0; at < most; at += KEYS) {
        claim claims[KEYS] = {0};
        for (size_t i = 0; i < KEYS && at + i < work->sources.count; i++)
            claims[i] = (claim){work->sources.items[at + i].key, work->sources.items[at + i].tie};
        size_t count = min_u64(most - at, KEYS);
        TRY(exchange(ranks, claims, count * sizeof *claims));
        const claim *all = ranks->received;
        for (size_t i = 0; i < (size_t)ranks->comm.world_size * count; i++) {
            share *holders = all[i].key ? map_get(own, &all[i].key, sizeof all->key) : NULL;
            if (holders)
                add_holder(holders, ranks->comm.rank, (uint32_t)(i / count), all[i].tie);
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

/* Leaves the words in `received`. */
static int compare_words(checksum *all, group *ranks, word own)
{
    TRY(confer(ranks, own));
    word *words = ranks->received;
    for (uint32_t rank = 0; rank < ranks->comm.world_size; rank++)
        if (words[rank].value != words[0].value)
            return fail(CKPT_EINVAL,
                        "the ranks disagree on the step: rank 0 has %" PRId64 ", and rank %" PRIu32
                        " has %" PRId64,
                        words[0].value, rank, words[rank].value);
    for (uint32_t rank = 0; rank < ranks->comm.world_size; rank++)
        words[rank].value = 0;
    *all = checksum_of(words, ranks->comm.world_size * sizeof *words);
    return CKPT_OK;
}

int group_compare(checksum *all, group *ranks, int status, int64_t step, checksum own)
{
    *all = own;
    return ranks->comm.all_gather ? compare_words(all, ranks, (word){status, step, 0, own})
                                  : status;
}

int group_share(group *ranks, int status, int64_t step, plan *work)
{
    if (!ranks->comm.all_gather)
        return status;
    if (status == CKPT_OK)
        status = plan_name_sources(work);
    checksum layout;
    TRY(compare_words(&layout, ranks,
                      (word){status, step, work->sources.count, digest_keys(work)}));
    uint64_t most = 0;
    for (uint32_t rank = 0; rank < ranks->comm.world_size; rank++)
        most = max_u64(most, ((const word *)ranks->received)[rank].count);
    if (!checksum_equal(layout, ranks->layout))
        TRY(find_holders(ranks, work, most));
    ranks->layout = layout;
    for (size_t i = 0; i < work->sources.count; i++)
        work->sources.items[i].holders = ranks->shares.items[i];
    return CKPT_OK;
}
