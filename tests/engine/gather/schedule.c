/* Schedules and writer sets, as every rank of a large job works them out. */
#include "engine/gather/schedule.h"

#include "tests/support/fixture.h"

enum {
    WORLD = 24,
    WINDOW = 4 << 20,
    ROWS = 3001,
    COLUMNS = 4800
};

static const int64_t shape[] = {ROWS, COLUMNS};

static void claim_box(struct buffer *declarations, const char *name, int64_t dimension,
                      uint32_t part, uint32_t parts)
{
    int64_t offset[2] = {0}, extent[2] = {ROWS, COLUMNS};
    offset[dimension] = shape[dimension] * part / parts;
    extent[dimension] = shape[dimension] * (part + 1) / parts - offset[dimension];
    ckpt_entry entry = {.name = name, .dtype = CKPT_F32, .ndim = 2, .rank = -1, .shape = shape};
    struct arena arena = {0};
    struct region region;
    expect_ok(entry_validate(&entry));
    expect_ok(region_of_piece(&region, &entry, &(ckpt_piece){.offset = offset, .extent = extent},
                              &arena));
    shard_map_declare(declarations, &entry, &region, 0, 5);
    arena_free(&arena);
}

struct job {
    struct schedule paths[WORLD];
    size_t rounds[WORLD]; /* how many each rank has finished */
};

static struct job *plan_all(enum direction direction, uint64_t writer_count)
{
    struct buffer declarations[WORLD] = {0};
    struct cursor said[WORLD];
    struct rank_info all[WORLD];
    for (uint32_t rank = 0; rank < WORLD; rank++) {
        claim_box(&declarations[rank], "rows", 0, rank, WORLD);
        claim_box(&declarations[rank], "columns", 1, rank % 4, 4);
        claim_box(&declarations[rank], "whole", 0, 0, 1);
        if (rank == 7)
            claim_box(&declarations[rank], "lone", 0, 0, 1);
        said[rank] = cursor_over(declarations[rank].data, declarations[rank].size);
        all[rank] = (struct rank_info){rank / 8, true};
    }
    struct writer_set writer_set = {0};
    expect_ok(writer_set_choose(&writer_set, all, WORLD, writer_count));
    struct job *planned = fixture_alloc(sizeof *planned);
    for (uint32_t rank = 0; rank < WORLD; rank++)
        expect_ok(schedule_plan(&planned->paths[rank], said, WORLD, rank, direction,
                                &writer_set.writers, WINDOW));
    for (uint32_t rank = 0; rank < WORLD; rank++)
        buffer_free(&declarations[rank]);
    writer_set_free(&writer_set);
    return planned;
}

/* The `index`th message of a schedule to a peer in one role, and the round that it is in. */
static const struct peer_message *find_message(size_t *turn, const struct schedule *schedule,
                                               uint32_t peer, bool as_writer, size_t index)
{
    for (*turn = 0; *turn < schedule->rounds.count; ++*turn)
        for (size_t i = schedule->rounds.items[*turn].messages.first;
             i < schedule->rounds.items[*turn].messages.end; i++)
            if (schedule->messages.items[i].peer == peer &&
                schedule->messages.items[i].as_writer == as_writer && index-- == 0)
                return &schedule->messages.items[i];
    return NULL;
}

/* A round can end once the other end of each of its messages has been started. */
static bool can_finish_round(const struct job *all, uint32_t rank)
{
    const struct schedule *schedule = &all->paths[rank];
    struct index_range messages = schedule->rounds.items[all->rounds[rank]].messages;
    for (size_t i = messages.first; i < messages.end; i++) {
        const struct peer_message *own = &schedule->messages.items[i];
        size_t index = 0, turn;
        for (const struct peer_message *message = schedule->messages.items; message < own;
             message++)
            index += message->peer == own->peer && message->as_writer == own->as_writer;
        const struct peer_message *other =
            find_message(&turn, &all->paths[own->peer], rank, !own->as_writer, index);
        cr_assert(other && other->size == own->size);
        cr_assert_leq(own->at + own->size, WINDOW);
        if (turn > all->rounds[own->peer])
            return false;
    }
    return true;
}

/* Runs the rounds as blocking exchanges would. Returns the bytes that the ranks' own pieces
 * moved. */
static uint64_t play(struct job *all)
{
    for (bool moved = true; moved;) {
        moved = false;
        for (uint32_t rank = 0; rank < WORLD; rank++)
            for (; all->rounds[rank] < all->paths[rank].rounds.count && can_finish_round(all, rank);
                 moved = true)
                all->rounds[rank]++;
    }
    uint64_t bytes = 0;
    for (uint32_t rank = 0; rank < WORLD; rank++) {
        cr_assert_eq(all->rounds[rank], all->paths[rank].rounds.count, "rank %u waits for ever",
                     rank);
        VEC_EACH (fragment, &all->paths[rank].fragments) {
            cr_assert_leq(fragment->at + fragment->size, WINDOW);
            bytes += fragment->shard->transfers_own ? fragment->size : 0;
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
        const char *writers;
    } cases[] = {{0, "0 3"}, {1, "0"}, {3, "0 2 3"}, {100, "0 2 3 5"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct writer_set staff = {0};
        expect_ok(writer_set_choose(&staff, all, COUNT_OF(all), cases[i].asked));
        cr_assert_str_eq(listed(&staff.part_ranks), "0 2 3 5");
        cr_assert_str_eq(listed(&staff.writers), cases[i].writers);
        writer_set_free(&staff);
    }
}
