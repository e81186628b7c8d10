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
    struct lifetime *of;
};

struct timeline {
    ckpt_store *store;
    struct arena memory;
    VEC(struct event) events;
    struct map users; /* of each pack */
    uint64_t logical; /* may wrap around, if records claim absurd sizes */
    int64_t stored;
};

static int add_events(struct timeline *line, const struct checkpoint_state *saved)
{
    const struct pack_references *held = &saved->held;
    struct lifetime *life = arena_alloc(&line->memory, 1, sizeof *life);
    if (!life)
        return CKPT_ENOMEM;
    *life = (struct lifetime){held->since, saved->facts.logical_bytes, NULL, held->pack_count};
    TRY(VEC_PUSH(&line->events, (struct event){held->since, saved->facts.created_ms, 1, life}));
    if (!checkpoint_exists(saved))
        return VEC_PUSH(&line->events, (struct event){held->until, saved->removed_ms, -1, life});
    life->packs =
        arena_copy(&line->memory, held->packs, held->pack_count * sizeof(struct pack_ref));
    return life->packs ? CKPT_OK : CKPT_ENOMEM;
}

static int look_at_lifetimes(void *arg, struct state *now)
{
    TRY(state_open_all(now));
    VEC_EACH (slot, &now->runs) {
        VEC_EACH (saved, &(*slot)->run.checkpoints)
            TRY(add_events(arg, saved));
        VEC_EACH (attached, &(*slot)->run.attachments)
            TRY(add_events(arg, attached));
    }
    return CKPT_OK;
}

static int read_packs(struct timeline *line, struct lifetime *life)
{
    struct record change;
    struct buffer object = {0};
    int rc = log_read(&change, &object, line->store->io, life->committed_at, NULL);
    life->pack_count = change.pack_count;
    life->packs =
        arena_copy(&line->memory, change.packs, change.pack_count * sizeof(struct pack_ref));
    record_free(&change);
    buffer_free(&object);
    return !life->packs ? CKPT_ENOMEM : rc == CKPT_ECORRUPT ? CKPT_OK : rc;
}

static int apply_event(struct timeline *line, const struct event *change)
{
    struct lifetime *life = change->of;
    if (!life->packs)
        TRY(read_packs(line, life));
    line->logical += (uint64_t)change->sign * life->logical_bytes;
    for (size_t i = 0; i < life->pack_count; i++) {
        const struct pack_ref *pack = &life->packs[i];
        int64_t *users = map_get(&line->users, &pack->id, sizeof pack->id);
        if (!users) {
            users = arena_alloc(&line->memory, 1, sizeof *users);
            TRY(users ? map_put(&line->users, &pack->id, sizeof pack->id, users) : CKPT_ENOMEM);
        }
        bool was_used = *users > 0;
        *users += change->sign;
        line->stored += ((*users > 0) - was_used) * (int64_t)pack->size;
    }
    return CKPT_OK;
}

static int compare_events(const void *a, const void *b)
{
    const struct event *x = a, *y = b;
    return x->number != y->number ? COMPARE(x->number, y->number) : y->sign - x->sign;
}

static int replay(struct timeline *line, ckpt_table *table)
{
    TRY(log_look(&line->store->log, look_at_lifetimes, line, NULL));
    VEC_SORT(&line->events, compare_events);
    int64_t time_ms = 0;
    for (size_t i = 0; i < line->events.count; i++) {
        const struct event *change = &line->events.items[i];
        TRY(apply_event(line, change));
        time_ms =
            change->time_ms > time_ms ? change->time_ms : time_ms; /* writers' clocks differ */
        if (i + 1 < line->events.count && change[1].number == change->number)
            continue;
        table_add_integer(table, time_ms);
        table_add_integer(table, (int64_t)line->logical);
        table_add_integer(table, line->stored);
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
    struct timeline line = {.store = store};
    int rc = replay(&line, *table);
    VEC_FREE(&line.events);
    map_free(&line.users);
    arena_free(&line.memory);
    return table_finish(table, rc);
}
