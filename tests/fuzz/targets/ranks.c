/* What ranks tell each other. The first field is both the body of a signal and the checkpoint that
 * rank 0 chose; each of the others is one rank's claims in a gather or a scatter. */
#include "engine/gather/schedule.h"
#include "engine/manifest/manifest.h"
#include "engine/ranks/signals.h"
#include "engine/store/list.h"
#include "tests/fuzz/harness/objects.h"

enum {
    MOST_RANKS = 4,
    WINDOW_BYTES = 4 << 20,
    LARGEST_ROUTED = 64 << 20 /* planning takes time for each chunk */
};

static void seed_claims(struct buffer *seed)
{
    ckpt_entry entry = {.name = "w", .dtype = CKPT_F32, .ndim = 2, .rank = CKPT_SHARED};
    entry.shape = (const int64_t[]){3000, 1000};
    require_ok(entry_validate(&entry));
    struct arena arena = {0};
    for (int64_t rank = 0; rank < 3; rank++) {
        ckpt_piece piece = {.offset = (const int64_t[]){0, rank % 2 * 500},
                            .extent = (const int64_t[]){3000, 500}};
        struct region region;
        require_ok(region_of_piece(&region, &entry, &piece, &arena));
        seed_break(seed);
        shard_map_declare(seed, &entry, &region, 0, 1);
    }
    arena_free(&arena);
}

static void seed(struct buffer_list *seeds)
{
    struct transaction transaction = {.store = objects_open_store(0),
                                      .reuse_set = {.began_at = 1, .live_count = 2}};
    require_ok(VEC_PUSH(&transaction.reuse_set.damaged, (struct location){0}));
    struct buffer object = {0};
    for (int ended = 0; ended < 2; ended++) {
        require_ok(signal_send(&transaction, SIGNAL_BEGIN, ended, CKPT_OK));
        require_ok(storage_get_all(objects_storage(),
                                   key_of_signal((struct uid){0}, SIGNAL_BEGIN).text, 0, KIB,
                                   &object, NULL));
        seed_put(seeds_add(seeds), fuzz_body(&object));
    }
    buffer_free(&object);
    VEC_FREE(&transaction.reuse_set.damaged);
    ckpt_store_close(transaction.store);
    list_item_encode(seeds_add(seeds), &(struct list_item){.description.run = "run"});
    VEC_EACH (each, seeds)
        seed_claims(each);
}

static bool check_signal(ckpt_bytes body)
{
    objects_clear();
    objects_put_sealed(key_of_signal((struct uid){0}, SIGNAL_BEGIN).text, OBJECT_SIGNAL, body);
    struct arena arena = {0};
    struct transaction transaction = {
        .store = objects_open_store(0), .meter = &(struct meter){0}, .request.arena = &arena};
    transaction.store->options.timeout_ms =
        0; /* or a bad signal is followed by a wait for the log */
    bool valid = signal_await_begin(&transaction) == CKPT_OK;
    require(transaction.reuse_set.live_count <= MAX_CACHE_SOURCES);
    require(valid ==
            (transaction.state == TRANSACTION_OPEN || transaction.state == TRANSACTION_COMMITTED));
    VEC_FREE(&transaction.reuse_set.damaged);
    arena_free(&arena);
    ckpt_store_close(transaction.store);
    return valid;
}

static bool check_choice(ckpt_bytes bytes)
{
    ckpt_list *list;
    int rc =
        list_decode(&list, &(struct buffer){.data = (uint8_t *)bytes.data, .size = bytes.size});
    require(ckpt_list_count(list) == (rc == CKPT_OK));
    ckpt_list_free(list);
    return rc == CKPT_OK;
}

/* Only a scatter's pieces may overlap, and each wants at most the whole of a chunk. */
static bool may_outgrow_window(const struct shard_map *shard_map, enum direction direction)
{
    VEC_EACH (entry, &shard_map->entries)
        if (direction == FROM_WRITERS && entry->shard_count > WINDOW_BYTES / CHUNK_BYTES)
            return true;
    return false;
}

/* Every rank can plan its part within its window, or none can, and what is sent is received. */
static void check_schedules(const struct cursor *declarations, uint32_t world_size,
                            enum direction direction)
{
    uint32_t ends[] = {0, world_size - 1};
    struct rank_list writers = {ends, world_size > 1 ? 2 : 1, 0};
    uint64_t at_writer[MOST_RANKS][MOST_RANKS] = {0}, at_peer[MOST_RANKS][MOST_RANKS] = {0};
    uint32_t refusals = 0;
    for (uint32_t rank = 0; rank < world_size; rank++) {
        struct schedule schedule = {0};
        int rc = schedule_plan(&schedule, declarations, world_size, rank, direction, &writers,
                               WINDOW_BYTES);
        require(rc == CKPT_OK ||
                (rc == CKPT_ELIMIT && may_outgrow_window(&schedule.shard_map, direction)));
        refusals += rc != CKPT_OK;
        VEC_EACH (fragment, &schedule.fragments)
            require(fragment->at + fragment->size <= WINDOW_BYTES &&
                    fragment->local + fragment->size <= fragment->shard->region.size);
        VEC_EACH (message, &schedule.messages)
            *(message->as_writer ? &at_writer[rank][message->peer]
                                 : &at_peer[message->peer][rank]) += message->size;
        schedule_free(&schedule);
    }
    require(refusals == world_size ||
            (refusals == 0 && memcmp(at_writer, at_peer, sizeof at_writer) == 0));
}

static bool check_claims(ckpt_bytes rest, enum direction direction)
{
    struct cursor declarations[MOST_RANKS];
    uint32_t world_size = 0;
    while (rest.data && world_size < MOST_RANKS) {
        ckpt_bytes field = fuzz_field(&rest);
        declarations[world_size++] = cursor_over(field.data, field.size);
    }
    struct shard_map shard_map = {0};
    bool valid = world_size > 0 &&
                 shard_map_build(&shard_map, declarations, world_size, 0, direction) == CKPT_OK;
    uint64_t bytes = 0;
    VEC_EACH (entry, &shard_map.entries)
        bytes += min_u64(entry->entry.size, LARGEST_ROUTED);
    if (valid && bytes < LARGEST_ROUTED)
        check_schedules(declarations, world_size, direction);
    shard_map_free(&shard_map);
    return valid;
}

static bool run(ckpt_bytes input)
{
    ckpt_bytes first = fuzz_field(&input);
    bool valid = check_signal(first);
    valid |= check_choice(first);
    check_claims(input, FROM_WRITERS);
    return check_claims(input, TO_WRITERS) && valid;
}

const struct fuzz_target fuzz_ranks = {"ranks", seed, run};
