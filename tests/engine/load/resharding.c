/* Seeded random tilings, saved and loaded under others, against a reference that walks elements. */
#include "tests/support/ranks.h"

enum {
    DIMS = 4,
    MOST_TILES = 64
};

struct tensor {
    ckpt_piece whole;
    int64_t shape[DIMS], elements;
    size_t item;
    ckpt_piece tiles[MOST_TILES];
    size_t tile_count;
};

struct box {
    int64_t offset[DIMS], extent[DIMS];
};

static int64_t below(uint64_t *seed, int64_t limit)
{
    return (int64_t)(fixture_random(seed) % (uint64_t)limit);
}

static void add_box(struct tensor *tensor, struct box area)
{
    struct box *kept = fixture_alloc(sizeof *kept);
    *kept = area;
    int64_t count = 1;
    for (uint32_t d = 0; d < tensor->whole.ndim; d++)
        count *= area.extent[d];
    ckpt_piece *tile = &tensor->tiles[tensor->tile_count++];
    *tile = tensor->whole;
    tile->offset = kept->offset;
    tile->extent = kept->extent;
    tile->size = (uint64_t)count * tensor->item;
    tile->data = fixture_alloc(tile->size);
    for (int64_t i = 0; i < count; i++) {
        int64_t at = 0, stride = 1, rest = i;
        for (uint32_t d = tensor->whole.ndim; d-- > 0;
             stride *= tensor->shape[d], rest /= area.extent[d])
            at += (area.offset[d] + rest % area.extent[d]) * stride;
        memcpy((uint8_t *)tile->data + i * tensor->item,
               (uint8_t *)tensor->whole.data + at * tensor->item, tensor->item);
    }
}

/* Splits may fall at an edge, which leaves empty pieces. */
static void split_box(struct tensor *tensor, struct box area, unsigned depth, uint64_t *seed)
{
    if (depth == 0) {
        add_box(tensor, area);
        return;
    }
    int64_t d = below(seed, tensor->whole.ndim), at = below(seed, area.extent[d] + 1);
    struct box rest = area;
    area.extent[d] = at;
    rest.offset[d] += at;
    rest.extent[d] -= at;
    split_box(tensor, area, depth - 1, seed);
    split_box(tensor, rest, (unsigned)below(seed, depth), seed);
}

static void split_range(struct tensor *tensor, int64_t end, uint64_t *seed)
{
    for (int64_t first = 0, left = 1 + below(seed, 5); left > 0; left--) {
        ckpt_piece *tile = &tensor->tiles[tensor->tile_count++];
        *tile = tensor->whole;
        tile->flags = CKPT_PIECE_FLAT;
        tile->first = first;
        tile->count = left == 1 ? end - first : below(seed, end - first + 1);
        tile->data = (uint8_t *)tensor->whole.data + first * tensor->item;
        tile->size = (uint64_t)tile->count * tensor->item;
        first += tile->count;
    }
}

/* The first rows become flat ranges, and the others boxes. */
static void retile(struct tensor *tensor, uint64_t *seed)
{
    int64_t choices[] = {0, 0, tensor->shape[0], below(seed, tensor->shape[0])};
    int64_t flat_rows = choices[below(seed, COUNT_OF(choices))];
    tensor->tile_count = 0;
    split_range(tensor, tensor->elements / tensor->shape[0] * flat_rows, seed);
    struct box rest = {.offset = {flat_rows}};
    memcpy(rest.extent, tensor->shape, sizeof rest.extent);
    rest.extent[0] -= flat_rows;
    split_box(tensor, rest, (unsigned)below(seed, 5), seed);
}

static struct tensor *random_tensor(unsigned number, uint64_t *seed)
{
    static const ckpt_dtype dtypes[] = {CKPT_U8, CKPT_BF16, CKPT_F32, CKPT_C128};
    static const int64_t several_chunks[DIMS] = {200000, 450, 60, 21};
    bool large = number % 20 == 0;
    ckpt_dtype dtype = large ? CKPT_C128 : dtypes[below(seed, COUNT_OF(dtypes))];
    uint32_t ndim = 1 + (large ? number / 20 % DIMS : (uint32_t)below(seed, DIMS));
    struct tensor *tensor = fixture_alloc(sizeof *tensor);
    tensor->item = ckpt_dtype_bits(dtype) / 8;
    tensor->elements = 1;
    for (uint32_t d = 0; d < ndim; d++)
        tensor->elements *= tensor->shape[d] =
            large ? several_chunks[ndim - 1] : 1 + below(seed, 9);
    tensor->whole = fixture_tensor(scratch_format("t%u", number),
                                   (size_t)tensor->elements * tensor->item, *seed);
    tensor->whole.dtype = dtype;
    tensor->whole.ndim = ndim;
    tensor->whole.shape = tensor->shape;
    retile(tensor, seed);
    return tensor;
}

enum {
    TENSORS = 80
};

/* Deals the tiles out to the ranks, and gives some of them to every rank. */
static bool is_dealt(const ckpt_comm *comm, size_t number, size_t tile)
{
    return (number + tile) % comm->world_size == comm->rank || (number + tile) % 7 == 0;
}

static void submit_own_tiles(const ckpt_comm *comm, ckpt_run *run, struct tensor **all,
                             int64_t step)
{
    ckpt_save *save;
    expect_ok(ckpt_save_begin(&save, run, step, NULL));
    for (size_t i = 0; i < TENSORS; i++)
        for (size_t j = 0; j < all[i]->tile_count; j++)
            if (is_dealt(comm, i, j))
                expect_ok(ckpt_save_add(save, &all[i]->tiles[j], 1));
    expect_ok(ckpt_save_submit(NULL, save));
}

static void save_own_tiles(const ckpt_comm *comm, void *arg)
{
    ckpt_run *run = ranks_run(comm, 0);
    submit_own_tiles(comm, run, arg, 1);
    expect_ok(ckpt_run_close(run));
}

static void check_random_tilings(uint32_t world_size, uint64_t seed)
{
    struct tensor *all[TENSORS];
    for (unsigned i = 0; i < TENSORS; i++)
        all[i] = random_tensor(i, &seed);
    ranks_as_threads(world_size, save_own_tiles, all);
    ckpt_store *store = fixture_store("store");
    for (unsigned i = 0; i < TENSORS; i++) {
        expect_ok(fixture_compare(store, "run", &all[i]->whole, 1));
        for (int round = 0; round < 3; round++) {
            retile(all[i], &seed);
            expect_ok(fixture_compare(store, "run", all[i]->tiles, all[i]->tile_count));
        }
    }
    ckpt_store_close(store);
}

Test(resharding, those_of_one_rank_load_under_any_other)
{
    check_random_tilings(1, 1);
}

Test(resharding, those_of_three_ranks_load_under_any_other)
{
    check_random_tilings(3, 2);
}

static ckpt_run *gathering_run(const ckpt_comm *comm)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run_with(store, scratch_format("of-%u", comm->world_size),
                                     (ckpt_run_options){.flags = CKPT_RUN_GATHER,
                                                        .comm = comm,
                                                        .writers = comm->world_size - 1,
                                                        .window_bytes = 4 * MIB});
    ckpt_store_close(store);
    return run;
}

static void gather_own_tiles(const ckpt_comm *comm, void *arg)
{
    ckpt_run *run = gathering_run(comm);
    submit_own_tiles(comm, run, arg, 1);
    expect_ok(ckpt_run_close(run));
}

static void scatter_own_tiles(const ckpt_comm *comm, void *arg)
{
    struct tensor **all = arg;
    ckpt_piece *wanted = fixture_alloc((size_t)TENSORS * MOST_TILES * sizeof *wanted);
    const void **expected = fixture_alloc((size_t)TENSORS * MOST_TILES * sizeof *expected);
    size_t count = 0;
    for (size_t i = 0; i < TENSORS; i++)
        for (size_t j = 0; j < all[i]->tile_count; j++) {
            if (!is_dealt(comm, i, j) || (i + j) % 11 == 0) /* nobody wants some */
                continue;
            wanted[count] = all[i]->tiles[j];
            expected[count] = wanted[count].data;
            wanted[count].data = fixture_alloc(wanted[count].size);
            count++;
        }
    ckpt_run *run = gathering_run(comm);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_run_checkpoint(&checkpoint, run, "of-1@1"));
    expect_ok(ckpt_checkpoint_scatter(checkpoint, wanted, count));
    for (size_t i = 0; i < count; i++)
        expect_true(memcmp(wanted[i].data, expected[i], wanted[i].size) == 0);
    ckpt_checkpoint_close(checkpoint);
    expect_ok(ckpt_run_close(run));
}

static void expect_same_chunks(ckpt_store *store, const char *run)
{
    ckpt_checkpoint *first, *other;
    ckpt_table *changes;
    expect_ok(ckpt_checkpoint_open(&first, store, "of-1"));
    expect_ok(ckpt_checkpoint_open(&other, store, run));
    expect_ok(ckpt_checkpoint_diff(&changes, first, other));
    cr_assert_eq(ckpt_table_rows(changes), TENSORS);
    for (size_t row = 0; row < TENSORS; row++)
        cr_assert_str_eq(ckpt_table_get(changes, row, 3)->text, "same");
    ckpt_table_free(changes);
    ckpt_checkpoint_close(first);
    ckpt_checkpoint_close(other);
}

Test(resharding, any_that_is_gathered_gives_the_same_chunks_and_scatters_under_another)
{
    uint64_t seed = 4;
    struct tensor *all[TENSORS];
    for (unsigned i = 0; i < TENSORS; i++)
        all[i] = random_tensor(i, &seed);
    ckpt_store *store = fixture_store("store");
    for (uint32_t world_size = 1; world_size <= 4; world_size++) {
        ranks_as_threads(world_size, gather_own_tiles, all);
        expect_same_chunks(store, scratch_format("of-%u", world_size));
        for (unsigned i = 0; i < TENSORS; i++) {
            expect_ok(
                fixture_compare(store, scratch_format("of-%u", world_size), &all[i]->whole, 1));
            retile(all[i], &seed);
        }
        ranks_as_threads(world_size, scatter_own_tiles, all);
    }
    ckpt_store_close(store);
}

Test(resharding, gaps_and_overlaps_fail_the_save)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    uint64_t seed = 3;
    for (unsigned number = 1; number < 20; number++) {
        struct tensor *t = random_tensor(number, &seed);
        size_t at = (size_t)below(&seed, (int64_t)t->tile_count);
        while (t->tiles[at].size == 0)
            at = (at + 1) % t->tile_count;
        ckpt_piece taken = t->tiles[at];
        t->tiles[at] = t->whole;
        t->tiles[at].flags = CKPT_PIECE_FLAT;
        expect_error(ckpt_run_save(run, 1, t->tiles, t->tile_count, NULL), CKPT_EINVAL, "a gap");

        t->tiles[at] = taken;
        struct box one = {.extent = {1, 1, 1, 1}};
        for (uint32_t d = 0; d < t->whole.ndim; d++)
            one.offset[d] = below(&seed, t->shape[d]);
        add_box(t, one);
        expect_error(ckpt_run_save(run, 1, t->tiles, t->tile_count, NULL), CKPT_EINVAL, "overlap");
    }
    cr_assert_str_eq(fixture_steps(store, "run"), "");
    cr_assert_eq(fixture_objects("store", "saves/").count, 0);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}
