/* Finding the pieces that several ranks hold. Each rank sorts its pieces by key, and asks about a
 * slice of them at a time. A round settles the keys up to the lowest at which any rank's slice was
 * cut off. Keys are hashes, so that is most of every slice. */
#include "engine/ranks/replicas.h"

/* A rank's slice is a head, and then declarations. Those that are settled come back as shares. */
union slot {
    struct {
        uint64_t through; /* no key up to this one is missing */
        uint64_t count;
    } head;
    struct {
        uint64_t key, tie;
    } declaration;
    struct share share;
};

enum {
    MOST_DECLARATIONS = GROUP_SLICE_BYTES / sizeof(union slot) - 1
};

struct share_query {
    const struct source *about;
    struct share *answer;
};

struct share_lookup {
    VEC(struct share_query) queries; /* by key */
    union slot **order; /* room for a round's declarations, on a rank that hears them all */
};

struct checksum class_digest(const struct plan *plan, enum piece_class piece_class)
{
    struct {
        struct checksum so_far;
        uint64_t key, tie, flags;
    } chain = {0};
    VEC_EACH (source, &plan->sources) {
        if (class_of(source) != piece_class)
            continue;
        chain.so_far = checksum_of(&chain, sizeof chain);
        chain.key = source->key;
        chain.tie = source->tie;
        chain.flags = source->flags;
    }
    return checksum_of(&chain, sizeof chain);
}

/* By key, and then by rank. */
static int compare_declarations(const void *a, const void *b)
{
    const union slot *x = *(union slot *const *)a, *y = *(union slot *const *)b;
    return x->declaration.key != y->declaration.key
               ? COMPARE(x->declaration.key, y->declaration.key)
               : COMPARE(x, y);
}

static void answer_declarations(void *arg, void *all, size_t size, uint32_t world_size)
{
    union slot **order = arg, *slices = all;
    size_t stride = size / sizeof(union slot), count = 0;
    uint64_t through = UINT64_MAX;
    for (uint32_t rank = 0; rank < world_size; rank++)
        through = min_u64(through, slices[rank * stride].head.through);
    for (union slot *slice = slices; slice < slices + world_size * stride; slice += stride) {
        size_t settled = 0, sent = min_u64(slice->head.count, stride - 1);
        while (settled < sent && slice[1 + settled].declaration.key <= through)
            order[count++] = &slice[++settled];
        *slice = (union slot){.head = {through, settled}};
    }
    sort_items(order, count, sizeof(union slot *), compare_declarations);
    for (size_t first = 0, end = 0; first < count; first = end) {
        union slot lowest = *order[first];
        while (end < count && order[end]->declaration.key == lowest.declaration.key)
            end++;
        for (size_t i = first; i < end; i++)
            order[i]->share = (struct share){(uint32_t)(i - first), (uint32_t)(end - first),
                                             lowest.declaration.tie};
    }
}

/* `width` is the number of declarations that a slice has room for. */
static int ask(const struct share_lookup *lookup, struct group *group, size_t width)
{
    const struct share_query *next = lookup->queries.items;
    for (size_t left = lookup->queries.count;;) {
        size_t count = min_u64(left, width);
        union slot slice[1 + MOST_DECLARATIONS] = {
            {.head = {count < left ? next[count - 1].about->key : UINT64_MAX, count}}};
        for (size_t i = 0; i < count; i++)
            slice[1 + i] = (union slot){.declaration = {next[i].about->key, next[i].about->tie}};
        TRY(group_request(group, slice, (1 + width) * sizeof(union slot), answer_declarations,
                          lookup->order));
        for (size_t i = 0; i < count && i < slice->head.count; i++, left--)
            *next++->answer = slice[1 + i].share;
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
static int list_queries(struct share_lookup *lookup, struct class_shares *out,
                        const struct plan *plan, enum piece_class piece_class)
{
    size_t count = 0;
    VEC_EACH (source, &plan->sources)
        count += class_of(source) == piece_class;
    out->shares.count = 0;
    TRY(VEC_RESERVE(&out->shares, count));
    VEC_EACH (source, &plan->sources) {
        if (class_of(source) != piece_class)
            continue;
        struct share *answer = &out->shares.items[out->shares.count++];
        *answer = (struct share){.count = 1};
        if (source->region.size > 0)
            TRY(VEC_PUSH(&lookup->queries, (struct share_query){source, answer}));
    }
    VEC_SORT(&lookup->queries, compare_queries);
    VEC_EACH (query, &lookup->queries)
        if (query > lookup->queries.items && compare_queries(query - 1, query) == 0)
            return fail(CKPT_EINVAL, "%s was added twice", entry_label(&query->about->entry).text);
    return CKPT_OK;
}

static int find_shares(struct class_shares *out, struct group *group, const struct plan *plan,
                       enum piece_class piece_class)
{
    struct share_lookup lookup = {0};
    int rc = list_queries(&lookup, out, plan, piece_class);
    size_t room = (size_t)group->comm.world_size * MOST_DECLARATIONS * sizeof(union slot *);
    if (rc == CKPT_OK && group_receives_all(group) && !(lookup.order = mem_resize(NULL, room)))
        rc = CKPT_ENOMEM;
    uint64_t most = lookup.queries.count;
    rc = group_max(group, rc, &most);
    if (rc == CKPT_OK && most > 0)
        rc = ask(&lookup, group, min_u64(most, MOST_DECLARATIONS));
    mem_free(lookup.order);
    VEC_FREE(&lookup.queries);
    return rc;
}

int replica_map_update(struct replica_map *map, struct group *group, struct plan *plan,
                       int64_t step, int status)
{
    if (!group->comm.all_gather)
        return status;
    if (status == CKPT_OK)
        status = plan_name_sources(plan);
    struct checksum digests[PIECE_CLASSES];
    uint32_t changed = 0;
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES; piece_class++) {
        digests[piece_class] = class_digest(plan, piece_class);
        changed |= (uint32_t)!checksum_equal(digests[piece_class], map->of[piece_class].digest)
                   << piece_class;
    }
    TRY(group_compare(group, status, step, &changed));
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES; piece_class++) {
        if (!(changed >> piece_class & 1))
            continue;
        map->of[piece_class].digest = (struct checksum){0};
        TRY(find_shares(&map->of[piece_class], group, plan, piece_class));
        map->of[piece_class].digest = digests[piece_class];
    }
    size_t taken[PIECE_CLASSES] = {0};
    VEC_EACH (source, &plan->sources)
        source->holders = map->of[class_of(source)].shares.items[taken[class_of(source)]++];
    return CKPT_OK;
}

void replica_map_free(struct replica_map *map)
{
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES; piece_class++)
        VEC_FREE(&map->of[piece_class].shares);
}
