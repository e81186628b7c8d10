/* Each rank sorts its pieces by key, and asks about a slice of them at a time. A round settles the
 * keys up to the lowest at which any rank's slice was cut off. Keys are hashes, so that is most of
 * every slice. */
#include "engine/ranks/replicas.h"

/* A rank's slice is a head, and then claims. Those that are settled come back as shares. */
union slot {
    struct {
        uint64_t through; /* no key up to this one is missing */
        uint64_t count;
    } head;
    struct {
        uint64_t key, tie;
    } claim;
    struct share found;
};

enum {
    MOST_DECLARATIONS = GROUP_SLICE_BYTES / sizeof(union slot) - 1
};

struct share_query {
    const struct source *about;
    struct share *answer;
};

struct share_lookup {
    VEC(struct share_query) questions; /* by key */
    union slot **order; /* room for a round's claims, on a rank that hears them all */
};

struct checksum class_digest(const struct plan *work, enum piece_class kind)
{
    struct {
        struct checksum so_far;
        uint64_t key, tie, flags;
    } chain = {0};
    VEC_EACH (each, &work->sources) {
        if (class_of(each) != kind)
            continue;
        chain.so_far = checksum_of(&chain, sizeof chain);
        chain.key = each->key;
        chain.tie = each->tie;
        chain.flags = each->flags;
    }
    return checksum_of(&chain, sizeof chain);
}

/* By key, and then by rank. */
static int compare_declarations(const void *a, const void *b)
{
    const union slot *x = *(union slot *const *)a, *y = *(union slot *const *)b;
    return x->claim.key != y->claim.key ? COMPARE(x->claim.key, y->claim.key) : COMPARE(x, y);
}

static void answer_declarations(void *arg, void *all, size_t size, uint32_t world_size)
{
    union slot **order = arg, *slices = all;
    size_t stride = size / sizeof(union slot), count = 0;
    uint64_t through = UINT64_MAX;
    for (uint32_t rank = 0; rank < world_size; rank++)
        through = min_u64(through, slices[rank * stride].head.through);
    for (union slot *slice = slices; slice < slices + world_size * stride; slice += stride) {
        size_t settled = 0, said = min_u64(slice->head.count, stride - 1);
        while (settled < said && slice[1 + settled].claim.key <= through)
            order[count++] = &slice[++settled];
        *slice = (union slot){.head = {through, settled}};
    }
    sort_items(order, count, sizeof(union slot *), compare_declarations);
    for (size_t first = 0, end = 0; first < count; first = end) {
        union slot lowest = *order[first];
        while (end < count && order[end]->claim.key == lowest.claim.key)
            end++;
        for (size_t i = first; i < end; i++)
            order[i]->found =
                (struct share){(uint32_t)(i - first), (uint32_t)(end - first), lowest.claim.tie};
    }
}

/* `width` is the number of claims that a slice has room for. */
static int ask(const struct share_lookup *job, struct group *ranks, size_t width)
{
    const struct share_query *next = job->questions.items;
    for (size_t left = job->questions.count;;) {
        size_t count = min_u64(left, width);
        union slot slice[1 + MOST_DECLARATIONS] = {
            {.head = {count < left ? next[count - 1].about->key : UINT64_MAX, count}}};
        for (size_t i = 0; i < count; i++)
            slice[1 + i] = (union slot){.claim = {next[i].about->key, next[i].about->tie}};
        TRY(group_consult(ranks, slice, (1 + width) * sizeof(union slot), answer_declarations,
                          job->order));
        for (size_t i = 0; i < count && i < slice->head.count; i++, left--)
            *next++->answer = slice[1 + i].found;
        if (slice->head.through == UINT64_MAX)
            return CKPT_OK;
    }
}

static int compare_queries(const void *a, const void *b)
{
    return COMPARE(((const struct share_query *)a)->about->key,
                   ((const struct share_query *)b)->about->key);
}

/* An empty piece has nothing to share, and may be added any number of times. */
static int list_queries(struct share_lookup *job, struct class_shares *out, const struct plan *work,
                        enum piece_class kind)
{
    size_t count = 0;
    VEC_EACH (each, &work->sources)
        count += class_of(each) == kind;
    out->shares.count = 0;
    TRY(VEC_RESERVE(&out->shares, count));
    VEC_EACH (each, &work->sources) {
        if (class_of(each) != kind)
            continue;
        struct share *answer = &out->shares.items[out->shares.count++];
        *answer = (struct share){.count = 1};
        if (each->area.size > 0)
            TRY(VEC_PUSH(&job->questions, (struct share_query){each, answer}));
    }
    VEC_SORT(&job->questions, compare_queries);
    VEC_EACH (each, &job->questions)
        if (each > job->questions.items && compare_queries(each - 1, each) == 0)
            return fail(CKPT_EINVAL, "%s was added twice", entry_label(&each->about->entry).text);
    return CKPT_OK;
}

static int find_shares(struct class_shares *out, struct group *ranks, const struct plan *work,
                       enum piece_class kind)
{
    struct share_lookup job = {0};
    int rc = list_queries(&job, out, work, kind);
    size_t room = (size_t)ranks->comm.world_size * MOST_DECLARATIONS * sizeof(union slot *);
    if (rc == CKPT_OK && group_receives_all(ranks) && !(job.order = mem_resize(NULL, room)))
        rc = CKPT_ENOMEM;
    uint64_t most = job.questions.count;
    rc = group_max(ranks, rc, &most);
    if (rc == CKPT_OK && most > 0)
        rc = ask(&job, ranks, min_u64(most, MOST_DECLARATIONS));
    mem_free(job.order);
    VEC_FREE(&job.questions);
    return rc;
}

int replica_map_update(struct replica_map *known, struct group *ranks, struct plan *work,
                       int64_t step, int status)
{
    if (!ranks->comm.all_gather)
        return status;
    if (status == CKPT_OK)
        status = plan_name_sources(work);
    struct checksum digests[PIECE_CLASSES];
    uint32_t changed = 0;
    for (enum piece_class kind = 0; kind < PIECE_CLASSES; kind++) {
        digests[kind] = class_digest(work, kind);
        changed |= (uint32_t)!checksum_equal(digests[kind], known->of[kind].digest) << kind;
    }
    TRY(group_compare(ranks, status, step, &changed));
    for (enum piece_class kind = 0; kind < PIECE_CLASSES; kind++) {
        if (!(changed >> kind & 1))
            continue;
        known->of[kind].digest = (struct checksum){0};
        TRY(find_shares(&known->of[kind], ranks, work, kind));
        known->of[kind].digest = digests[kind];
    }
    size_t taken[PIECE_CLASSES] = {0};
    VEC_EACH (each, &work->sources)
        each->holders = known->of[class_of(each)].shares.items[taken[class_of(each)]++];
    return CKPT_OK;
}

void replica_map_free(struct replica_map *known)
{
    for (enum piece_class kind = 0; kind < PIECE_CLASSES; kind++)
        VEC_FREE(&known->of[kind].shares);
}
