/* Routes and crews, as every rank of a large job works them out. */
#include "engine/gather/schedule.h"

#include "tests/support/fixture.h"

enum {
    WORLD = 24,
    WINDOW = 4 << 20,
    ROWS = 3001,
    COLUMNS = 4800
};

static const int64_t shape[] = {ROWS, COLUMNS};

static void claim_box(struct buffer *claims, const char *name, int64_t dimension, uint32_t part,
                      uint32_t parts)
{
    int64_t offset[2] = {0}, extent[2] = {ROWS, COLUMNS};
    offset[dimension] = shape[dimension] * part / parts;
    extent[dimension] = shape[dimension] * (part + 1) / parts - offset[dimension];
    ckpt_entry entry = {.name = name, .dtype = CKPT_F32, .ndim = 2, .rank = -1, .shape = shape};
    struct arena memory = {0};
    struct region area;
    expect_ok(entry_validate(&entry));
    expect_ok(
        region_of_piece(&area, &entry, &(ckpt_piece){.offset = offset, .extent = extent}, &memory));
    shard_map_declare(claims, &entry, &area, 0, 5);
    arena_free(&memory);
}

struct job {
    struct schedule paths[WORLD];
    size_t laps[WORLD]; /* how many each rank has finished */
};

static struct job *plan_all(enum direction way, uint64_t hub_count)
{
    struct buffer claims[WORLD] = {0};
    struct cursor said[WORLD];
    struct rank_info all[WORLD];
    for (uint32_t rank = 0; rank < WORLD; rank++) {
        claim_box(&claims[rank], "rows", 0, rank, WORLD);
        claim_box(&claims[rank], "columns", 1, rank % 4, 4);
        claim_box(&claims[rank], "whole", 0, 0, 1);
        if (rank == 7)
            claim_box(&claims[rank], "lone", 0, 0, 1);
        said[rank] = cursor_over(claims[rank].data, claims[rank].size);
        all[rank] = (struct rank_info){rank / 8, true};
    }
    struct writer_set staff = {0};
    expect_ok(writer_set_choose(&staff, all, WORLD, hub_count));
    struct job *planned = fixture_alloc(sizeof *planned);
    for (uint32_t rank = 0; rank < WORLD; rank++)
        expect_ok(
            schedule_plan(&planned->paths[rank], said, WORLD, rank, way, &staff.hubs, WINDOW));
    for (uint32_t rank = 0; rank < WORLD; rank++)
        buffer_free(&claims[rank]);
    writer_set_free(&staff);
    return planned;
}

/* The `index`th leg of a route to a peer in one role, and the lap that it is in. */
static const struct peer_message *find_message(size_t *turn, const struct schedule *path,
                                               uint32_t peer, bool as_hub, size_t index)
{
    for (*turn = 0; *turn < path->laps.count; ++*turn)
        for (size_t i = path->laps.items[*turn].legs.first; i < path->laps.items[*turn].legs.end;
             i++)
            if (path->legs.items[i].peer == peer && path->legs.items[i].as_hub == as_hub &&
                index-- == 0)
                return &path->legs.items[i];
    return NULL;
}

/* A lap can end once the other end of each of its legs has been started. */
static bool can_finish_round(const struct job *all, uint32_t rank)
{
    const struct schedule *path = &all->paths[rank];
    struct index_range legs = path->laps.items[all->laps[rank]].legs;
    for (size_t i = legs.first; i < legs.end; i++) {
        const struct peer_message *own = &path->legs.items[i];
        size_t index = 0, turn;
        for (const struct peer_message *each = path->legs.items; each < own; each++)
            index += each->peer == own->peer && each->as_hub == own->as_hub;
        const struct peer_message *other =
            find_message(&turn, &all->paths[own->peer], rank, !own->as_hub, index);
        cr_assert(other && other->size == own->size);
        cr_assert_leq(own->at + own->size, WINDOW);
        if (turn > all->laps[own->peer])
            return false;
    }
    return true;
}

/* Runs the laps as blocking exchanges would. Returns the bytes that the ranks' own pieces moved. */
static uint64_t play(struct job *all)
{
    for (bool moved = true; moved;) {
        moved = false;
        for (uint32_t rank = 0; rank < WORLD; rank++)
            for (; all->laps[rank] < all->paths[rank].laps.count && can_finish_round(all, rank);
                 moved = true)
                all->laps[rank]++;
    }
    uint64_t bytes = 0;
    for (uint32_t rank = 0; rank < WORLD; rank++) {
        cr_assert_eq(all->laps[rank], all->paths[rank].laps.count, "rank %u waits for ever", rank);
        VEC_EACH (each, &all->paths[rank].parcels) {
            cr_assert_leq(each->at + each->size, WINDOW);
            bytes += each->held->own_moves ? each->size : 0;
        }
    }
    for (uint32_t rank = 0; rank < WORLD; rank++)
        schedule_free(&all->paths[rank]);
    return bytes;
}

Test(schedule, ranks_agree_on_every_message_and_stay_within_their_windows)
{
    const uint64_t tensor = (uint64_t)ROWS * COLUMNS * 4, writer_counts[] = {1, 0, WORLD};
    for (size_t i = 0; i < COUNT_OF(writer_counts); i++) {
        cr_assert_eq(play(plan_all(TO_WRITERS, writer_counts[i])), 4 * tensor);
        cr_assert_eq(play(plan_all(FROM_WRITERS, writer_counts[i])),
                     (2 + WORLD / 4 + WORLD) * tensor);
    }
}

static const char *listed(const struct rank_list *ranks)
{
    const char *text = "";
    VEC_EACH (rank, ranks)
        text = scratch_format("%s%s%u", text, *text ? " " : "", *rank);
    return text;
}

Test(schedule, each_node_that_sees_the_store_has_one_writer_unless_a_number_is_given)
{
    const struct rank_info all[] = {{9, true}, {4, false}, {9, true},
                                    {4, true}, {5, false}, {4, true}};
    const struct {
        uint64_t asked;
        const char *hubs;
    } cases[] = {{0, "0 3"}, {1, "0"}, {3, "0 2 3"}, {100, "0 2 3 5"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct writer_set staff = {0};
        expect_ok(writer_set_choose(&staff, all, COUNT_OF(all), cases[i].asked));
        cr_assert_str_eq(listed(&staff.seats), "0 2 3 5");
        cr_assert_str_eq(listed(&staff.hubs), cases[i].hubs);
        writer_set_free(&staff);
    }
}
