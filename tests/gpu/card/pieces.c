/* Device pieces of every form, saved and loaded. */
#include "tests/gpu/support/card.h"
#include "tests/support/upkeep.h"

enum {
    ROWS = 700,
    COLUMNS = 900 /* so the grid is several chunks, which end in the middle of rows */
};

static const int64_t shape[] = {ROWS, COLUMNS};
static struct rig on;
static ckpt_piece grid; /* on the host */

static void set_up(void)
{
    on = rig_open((ckpt_store_options){0});
    grid = fixture_tensor("grid", sizeof(uint32_t) * ROWS * COLUMNS, 1);
    grid.dtype = CKPT_U32;
    grid.ndim = 2;
    grid.shape = shape;
}

static void tear_down(void)
{
    rig_close(&on);
}

TestSuite(pieces, .init = set_up, .fini = tear_down);

static void save(int64_t step, const ckpt_piece *pieces, size_t count)
{
    ckpt_op *op;
    expect_ok(fixture_submit(&op, on.run, step, pieces, count));
    expect_ok(fixture_finish(op));
}

/* A box of the grid, laid out in memory with some strides. */
struct layout {
    int64_t offset[2], extent[2], strides[2];
};

struct placed {
    ckpt_piece piece;
    uint32_t *memory; /* on the device */
    uint32_t *image;  /* what that holds when it has the box: zeros between its elements */
    size_t size;
};

static struct placed place(const struct layout *box, bool filled)
{
    int64_t origin = 0, count = 1;
    for (int d = 0; d < 2; d++) {
        int64_t reach = (box->extent[d] - 1) * box->strides[d];
        origin += reach < 0 ? -reach : 0;
        count += reach < 0 ? -reach : reach;
    }
    struct placed placed = {.piece = grid, .size = (size_t)count * sizeof(uint32_t)};
    placed.image = fixture_alloc(placed.size);
    for (int64_t row = 0; row < box->extent[0]; row++)
        for (int64_t column = 0; column < box->extent[1]; column++)
            placed.image[origin + row * box->strides[0] + column * box->strides[1]] =
                ((uint32_t *)grid.data)[(box->offset[0] + row) * COLUMNS + box->offset[1] + column];
    placed.memory = card_memory(filled ? placed.image : NULL, placed.size);
    placed.piece.flags = CKPT_PIECE_DEVICE;
    placed.piece.offset = box->offset;
    placed.piece.extent = box->extent;
    placed.piece.strides = box->strides;
    placed.piece.data = placed.memory + origin;
    placed.piece.size = 0;
    placed.piece.device_stream = on.stream;
    return placed;
}

static const struct layout tiles[] = {
    {{0, 0}, {400, 800}, {800, 1}},      /* row-major */
    {{0, 800}, {400, 100}, {128, 1}},    /* padded rows */
    {{400, 0}, {280, 300}, {1, 280}},    /* transposed */
    {{400, 300}, {280, 600}, {-600, 1}}, /* upside down */
    {{680, 0}, {20, 899}, {2000, 2}},    /* every other element */
    {{680, 899}, {20, 1}, {7, 1}},       /* a column */
};

/* These cut across the tiles, and across each other. */
static const struct layout other_boxes[] = {
    {{0, 0}, {ROWS, COLUMNS}, {COLUMNS, 1}},
    {{350, 250}, {340, 600}, {640, 1}},
    {{390, 790}, {100, 110}, {1, 100}},
    {{399, 299}, {3, 3}, {-3, -1}},
    {{699, 899}, {1, 1}, {1, 1}},
};

static void save_tiles(void)
{
    ckpt_piece pieces[COUNT_OF(tiles)];
    for (size_t i = 0; i < COUNT_OF(tiles); i++)
        pieces[i] = place(&tiles[i], true).piece;
    save(1, pieces, COUNT_OF(pieces));
}

/* From "run@1", or from `weights` if it is not NULL. */
static void expect_other_boxes_load(ckpt_weights *weights)
{
    struct placed rooms[COUNT_OF(other_boxes)];
    ckpt_piece pieces[COUNT_OF(other_boxes)];
    for (size_t i = 0; i < COUNT_OF(other_boxes); i++) {
        rooms[i] = place(&other_boxes[i], false);
        pieces[i] = rooms[i].piece;
    }
    if (weights) {
        ckpt_op *op;
        expect_ok(ckpt_weights_load(&op, weights, pieces, COUNT_OF(pieces)));
        expect_ok(fixture_finish(op));
    } else {
        ckpt_checkpoint *checkpoint;
        expect_ok(ckpt_checkpoint_open(&checkpoint, on.store, "run@1"));
        expect_ok(ckpt_checkpoint_load(checkpoint, pieces, COUNT_OF(pieces)));
        ckpt_checkpoint_close(checkpoint);
    }
    for (size_t i = 0; i < COUNT_OF(rooms); i++)
        cr_assert(card_holds(rooms[i].memory, rooms[i].image, rooms[i].size), "box %zu", i);
}

Test(pieces, whole_tensors_of_any_size_mix_with_host_pieces)
{
    const size_t sizes[] = {0, 1, 63, 64, 4097, MIB - 1, MIB, 5 * MIB + 3};
    ckpt_piece host[2 * COUNT_OF(sizes)], given[COUNT_OF(host)];
    for (size_t i = 0; i < COUNT_OF(host); i++) {
        host[i] = fixture_tensor(scratch_format("t%zu", i), sizes[i / 2], 1000 * i);
        given[i] = i % 2 ? card_piece(host[i], on.stream) : host[i];
    }
    save(1, given, COUNT_OF(given));
    expect_ok(fixture_compare(on.store, "run@1", host, COUNT_OF(host)));
    expect_ok(card_compare(&on, "run@1", host, COUNT_OF(host)));
}

Test(pieces, one_load_fills_host_and_device_memory)
{
    save(1, &grid, 1);
    ckpt_piece rooms[] = {card_room(grid, on.stream), grid};
    rooms[1].data = fixture_alloc(grid.size);
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, on.store, "run"));
    expect_ok(ckpt_checkpoint_load(checkpoint, rooms, 2));
    ckpt_checkpoint_close(checkpoint);
    cr_assert(card_holds(rooms[0].data, grid.data, grid.size));
    cr_assert(memcmp(rooms[1].data, grid.data, grid.size) == 0);
}

Test(pieces, many_tiny_neighbours_in_one_allocation)
{
    enum {
        COUNT = 1500
    };
    ckpt_piece all = card_piece(grid, on.stream);
    ckpt_piece *host = fixture_alloc(COUNT * sizeof *host);
    ckpt_piece *given = fixture_alloc(COUNT * sizeof *given);
    for (size_t i = 0, at = 0; i < COUNT; at += host[i++].size) {
        host[i] = fixture_tensor(scratch_format("t%zu", i), i % 3 ? 64 : 1 + i % 100, 0);
        host[i].data = (uint8_t *)grid.data + at;
        given[i] = host[i];
        given[i].flags = all.flags;
        given[i].data = (uint8_t *)all.data + at;
        given[i].device_stream = on.stream;
    }
    save(1, given, COUNT);
    expect_ok(fixture_compare(on.store, "run@1", host, COUNT));
}

Test(pieces, a_save_of_only_empty_device_pieces)
{
    ckpt_piece host = fixture_tensor("empty", 0, 1), empty = card_piece(host, on.stream);
    save(1, &empty, 1);
    expect_ok(ckpt_run_fence(on.run, on.stream));
    expect_ok(card_compare(&on, "run@1", &host, 1));
}

Test(pieces, a_blob_may_be_on_the_device)
{
    ckpt_piece blob = {sizeof blob, .name = "rng", .kind = CKPT_BLOB, .data = grid.data,
                       .size = 5056};
    ckpt_piece given = card_piece(blob, on.stream);
    save(1, &given, 1);
    expect_ok(card_compare(&on, "run@1", &blob, 1));
}

Test(pieces, strided_boxes_make_up_the_tensor_and_load_as_other_boxes)
{
    save_tiles();
    expect_ok(fixture_compare(on.store, "run@1", &grid, 1));
    expect_other_boxes_load(NULL);
}

Test(pieces, a_repeated_row_is_saved_expanded)
{
    const int64_t strides[] = {0, 1};
    const size_t row_bytes = sizeof(uint32_t) * COLUMNS;
    ckpt_piece given = card_piece(grid, on.stream);
    given.strides = strides;
    save(1, &given, 1);
    for (size_t row = 1; row < ROWS; row++)
        memcpy((uint8_t *)grid.data + row * row_bytes, grid.data, row_bytes);
    expect_ok(fixture_compare(on.store, "run@1", &grid, 1));
}

static ckpt_piece flat(int64_t first, int64_t end)
{
    ckpt_piece range = grid;
    range.flags = CKPT_PIECE_FLAT;
    range.first = first;
    range.count = end - first;
    range.data = (uint32_t *)grid.data + first;
    range.size = (uint64_t)range.count * sizeof(uint32_t);
    return range;
}

Test(pieces, flat_ranges_load_as_other_ranges_and_as_boxes)
{
    ckpt_piece given[] = {card_piece(flat(0, 262145), on.stream), flat(262145, 300001),
                          card_piece(flat(300001, 300001), on.stream),
                          card_piece(flat(300001, ROWS * COLUMNS), on.stream)};
    save(1, given, COUNT_OF(given));
    ckpt_piece wanted[] = {flat(1, 2), flat(262000, 600000), grid};
    expect_ok(card_compare(&on, "run@1", wanted, COUNT_OF(wanted)));
    expect_other_boxes_load(NULL);
}

Test(pieces, safetensors_load_as_boxes)
{
    save(1, &grid, 1);
    ckpt_weights *weights = card_weights(&on, "run@1");
    expect_other_boxes_load(weights);
    ckpt_weights_close(weights);
}

Test(pieces, the_same_bytes_make_the_same_chunks_from_either_memory)
{
    ckpt_op *op;
    ckpt_piece given = card_piece(grid, on.stream);
    save(1, &grid, 1);
    expect_ok(fixture_submit(&op, on.run, 2, &given, 1));
    cr_assert_eq(fixture_progress(op).reused_bytes, grid.size);
}

Test(pieces, a_blocking_save_takes_host_and_device_pieces)
{
    ckpt_piece host[] = {grid, fixture_tensor("bias", 3 * MIB, 2)};
    ckpt_piece given[] = {card_piece(host[0], on.stream), host[1]};
    expect_ok(ckpt_run_save(on.run, 1, given, 2, NULL));
    expect_ok(fixture_compare(on.store, "run@1", host, 2));
}

Test(pieces, a_resume_falls_back_past_damage_into_device_memory)
{
    ckpt_piece later = fixture_tensor("grid", grid.size, 77), live = card_piece(grid, on.stream);
    ckpt_piece update = card_piece(later, on.stream);
    save(1, &live, 1);
    card_assign(&live, &update);
    save(2, &live, 1);
    expect_ok(ckpt_run_close(on.run));
    fixture_flip(file_of(on.store, on.folder, "run@2", "pack-"), 2 * MIB);

    ckpt_checkpoint *resumed;
    on.run = fixture_run(on.store, "run");
    ckpt_resume_options options = {sizeof options, .pieces = &live, .piece_count = 1};
    expect_ok(ckpt_run_resume(&resumed, on.run, &options));
    cr_assert_eq(ckpt_checkpoint_info(resumed)->step, 1);
    ckpt_checkpoint_close(resumed);
    cr_assert(card_holds(live.data, grid.data, grid.size));
}
