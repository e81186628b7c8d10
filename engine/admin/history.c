/* A store's size over time, replayed from when each checkpoint came and went. */
#include "base/map.h"
#include "base/table.h"
#include "engine/store/store.h"

struct lifetime {
    uint64_t committed_at;
    uint64_t logical_bytes;
    const struct pack_ref *packs; /* NULL once removed: its commit record has them */
    size_t pack_count;
};

struct event {
    uint64_t number;
    int64_t time_ms;
    int sign; /* 1 for a commit, -1 for a removal */
    struct lifetime *lifetime;
};

struct timeline {
    ckpt_store *store;
    struct arena arena;
    VEC(struct event) events;
    struct map users; /* of each pack */
    uint64_t logical; /* may wrap around, if records claim absurd sizes */
    int64_t stored;
};

static int add_events(struct timeline *timeline, const struct checkpoint_state *checkpoint)
{
    const struct pack_references *references = &checkpoint->references;
    struct lifetime *lifetime = arena_alloc(&timeline->arena, 1, sizeof *lifetime);
    if (!lifetime)
        return CKPT_ENOMEM;
    *lifetime = (struct lifetime){references->since, checkpoint->summary.logical_bytes, NULL,
                                  references->pack_count};
    TRY(VEC_PUSH(&timeline->events,
                 (struct event){references->since, checkpoint->summary.created_ms, 1, lifetime}));
    if (!checkpoint_exists(checkpoint))
        return VEC_PUSH(&timeline->events,
                        (struct event){references->until, checkpoint->removed_ms, -1, lifetime});
    lifetime->packs = arena_copy(&timeline->arena, references->packs,
                                 references->pack_count * sizeof(struct pack_ref));
    return lifetime->packs ? CKPT_OK : CKPT_ENOMEM;
}

static int look_at_lifetimes(void *arg, struct state *state)
{
    TRY(state_open_all(state));
    VEC_EACH (slot, &state->runs) {
        VEC_EACH (checkpoint, &(*slot)->run.checkpoints)
            TRY(add_events(arg, checkpoint));
        VEC_EACH (attached, &(*slot)->run.attachments)
            TRY(add_events(arg, attached));
    }
    return CKPT_OK;
}

static int read_packs(struct timeline *timeline, struct lifetime *lifetime)
{
    struct record record;
    struct buffer object = {0};
    int rc = log_read(&record, &object, timeline->store->storage, lifetime->committed_at, NULL);
    lifetime->pack_count = record.pack_count;
    lifetime->packs =
        arena_copy(&timeline->arena, record.packs, record.pack_count * sizeof(struct pack_ref));
    record_free(&record);
    buffer_free(&object);
    return !lifetime->packs ? CKPT_ENOMEM : rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

static int apply_event(struct timeline *timeline, const struct event *event)
{
    struct lifetime *lifetime = event->lifetime;
    if (!lifetime->packs)
        TRY(read_packs(timeline, lifetime));
    timeline->logical += (uint64_t)event->sign * lifetime->logical_bytes;
    for (size_t i = 0; i < lifetime->pack_count; i++) {
        const struct pack_ref *pack = &lifetime->packs[i];
        int64_t *users = map_get(&timeline->users, &pack->id, sizeof pack->id);
        if (!users) {
            users = arena_alloc(&timeline->arena, 1, sizeof *users);
            TRY(users ? map_put(&timeline->users, &pack->id, sizeof pack->id, users) : CKPT_ENOMEM);
        }
        bool was_used = *users > 0;
        *users += event->sign;
        timeline->stored += ((*users > 0) - was_used) * (int64_t)pack->size;
    }
    return CKPT_OK;
}

static int compare_events(const void *a, const void *b)
{
    const struct event *x = a, *y = b;
    return x->number != y->number ? COMPARE(x->number, y->number) : y->sign - x->sign;
}

static int replay(struct timeline *timeline, ckpt_table *table)
{
    TRY(log_look(&timeline->store->log, look_at_lifetimes, timeline, NULL));
    VEC_SORT(&timeline->events, compare_events);
    int64_t time_ms = 0;
    for (size_t i = 0; i < timeline->events.count; i++) {
        const struct event *event = &timeline->events.items[i];
        TRY(apply_event(timeline, event));
        time_ms = event->time_ms > time_ms ? event->time_ms : time_ms; /* writers' clocks differ */
        if (i + 1 < timeline->events.count && event[1].number == event->number)
            continue;
        table_add_integer(table, time_ms);
        table_add_integer(table, (int64_t)timeline->logical);
        table_add_integer(table, timeline->stored);
    }
    return CKPT_OK;
}

int ckpt_store_history(ckpt_table **table, ckpt_store *store)
{
    static const char *const columns[] = {"time_ms", "logical_bytes", "stored_bytes"};
    REQUIRE(table);
    *table = NULL;
    TRY(store_check(store));
    TRY(table_new(table, columns, COUNT_OF(columns)));
    struct timeline timeline = {.store = store};
    int rc = replay(&timeline, *table);
    VEC_FREE(&timeline.events);
    map_free(&timeline.users);
    arena_free(&timeline.arena);
    return table_finish(table, rc);
}
