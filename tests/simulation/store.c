#include "tests/simulation/store.h"

#include "base/text.h"
#include "tests/simulation/model.h"

#include <chunkpoint/backend.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

typedef struct object {
    object_key key;
    buffer bytes;
    const process *writer;
    int64_t put_at;
} object;

static VEC(object *) objects; /* by key */
static weather today;
static defect planted;
static bool troubled;

void store_set_weather(weather conditions)
{
    today = conditions;
    troubled = false;
}

const weather *store_weather(void)
{
    return &today;
}

bool store_is_troubled(void)
{
    return troubled;
}

void store_note_trouble(const char *what)
{
    world_trace("!", what, 0);
    troubled = true;
}

/* ---- Objects ---- */

static size_t first_from(const char *key)
{
    size_t low = 0, high = objects.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (strcmp(objects.items[middle]->key.text, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const char *store_key(size_t index)
{
    return index < objects.count ? objects.items[index]->key.text : NULL;
}

static object *find(const char *key)
{
    size_t at = first_from(key);
    return at < objects.count && strcmp(store_key(at), key) == 0 ? objects.items[at] : NULL;
}

bool store_has(const char *key)
{
    return find(key) != NULL;
}

static void drop(size_t at)
{
    buffer_free(&objects.items[at]->bytes);
    mem_free(objects.items[at]);
    memmove(objects.items + at, objects.items + at + 1, (--objects.count - at) * sizeof(object *));
}

void store_clear(void)
{
    while (objects.count > 0)
        drop(objects.count - 1);
    VEC_FREE(&objects);
}

/* A put or a removal on its way to the store. */
typedef struct change {
    object_key key;
    bool removes, if_absent;
    buffer bytes;
    process *sender;
    request *asked; /* what the sender was doing then */
} change;

static int apply_removal(const change *sent)
{
    const char *key = sent->key.text;
    if (!find(key) || (planted == DEFECT_KEEPS_PACKS && strstr(key, "/pack-")))
        return CKPT_OK;
    world_trace("remove", key, 0);
    model_see_removal(key, sent->sender);
    drop(first_from(key));
    return CKPT_OK;
}

static int apply_put(change *sent)
{
    const char *key = sent->key.text;
    size_t at = first_from(key);
    bool exists = find(key), is_pack = strstr(key, "/pack-");
    if (exists && sent->if_absent && planted != DEFECT_OVERWRITES) {
        world_trace("refuse", key, 0);
        return fail(CKPT_EEXISTS, "%s exists already", key);
    }
    if (planted == DEFECT_DROPS_PUTS && is_pack && one_in(20))
        return CKPT_OK;
    if (planted == DEFECT_FLIPS_BITS && is_pack && one_in(20))
        sent->bytes.data[0] ^= 1;
    world_trace("put", key, XXH3_64bits(sent->bytes.data, sent->bytes.size));
    if (key_record_number(key))
        model_see_record(&sent->bytes, sent->sender, sent->asked);
    if (exists) {
        const buffer *before = &objects.items[at]->bytes;
        require(!model_user_of(key) ||
                    checksum_equal(checksum_of(before->data, before->size),
                                   checksum_of(sent->bytes.data, sent->bytes.size)),
                "%s was replaced, and a checkpoint needs it", key);
        drop(at);
    }
    object *made = mem_alloc(1, sizeof *made);
    require(made && VEC_RESERVE(&objects, 1) == CKPT_OK, "out of memory");
    *made = (object){sent->key, sent->bytes, sent->sender, world_now()};
    sent->bytes = (buffer){0};
    memmove(objects.items + at + 1, objects.items + at, (objects.count++ - at) * sizeof(object *));
    objects.items[at] = made;
    return CKPT_OK;
}

static int apply(change *sent)
{
    return sent->removes ? apply_removal(sent) : apply_put(sent);
}

/* ---- The way there and back ---- */

static bool strikes(unsigned odds, bool is_append, const char *mishap)
{
    if (!one_in(is_append ? (odds + 7) / 8 : odds))
        return false;
    store_note_trouble(mishap);
    return true;
}

static int64_t any_time_up_to(int64_t longest)
{
    return (int64_t)random_below((uint64_t)(longest >> random_below(8)) + 1);
}

/* One leg of a call. */
static int travel(bool is_append)
{
    process *self = process_self();
    if (self->dead)
        return fail(CKPT_EIO, "the process is dead");
    if (strikes(today.stop, is_append, "stopped"))
        self->stopped_until = world_now() + any_time_up_to(3 * TIMEOUT_MS * MS);
    if (strikes(today.outage, is_append, "cut off"))
        self->cut_off_until = world_now() + any_time_up_to(4 * TIMEOUT_MS * MS);
    if (strikes(today.clock_jump, is_append, "the clock jumps"))
        self->wall_offset += any_time_up_to(2 * HOUR) * (one_in(2) ? 1 : -1);
    if (planted == DEFECT_NEVER_ANSWERS && one_in(1000))
        world_wait(NULL, NEVER);
    world_sleep(any_time_up_to(today.latency));
    self->dead |= strikes(today.crash, is_append, "killed");
    if (self->dead)
        return fail(CKPT_EIO, "the process is dead");
    return world_now() < self->cut_off_until ? fail(CKPT_ETEMPORARY, "the network is down")
                                             : CKPT_OK;
}

static int reach_store(bool is_append, const ckpt_call *call)
{
    TRY(travel(is_append));
    TRY(ckpt_call_check(call));
    if (!strikes(today.failure, is_append, "a call fails"))
        return CKPT_OK;
    return one_in(2) ? fail(CKPT_ETEMPORARY, "the store is busy")
                     : fail(CKPT_EIO, "the store has failed");
}

/* Gives the call's status, unless the reply is lost. */
static int reply(int status)
{
    TRY(travel(false));
    return strikes(today.lost_reply, false, "a reply is lost")
               ? fail(CKPT_ETEMPORARY, "the reply was lost")
               : status;
}

static void *arrive_late(void *arg)
{
    change *sent = arg;
    world_sleep(any_time_up_to(2 * TIMEOUT_MS * MS));
    apply(sent);
    buffer_free(&sent->bytes);
    mem_free(sent);
    return NULL;
}

static int deliver(change *sent, const ckpt_call *call)
{
    uint64_t number = sent->removes ? 0 : key_record_number(sent->key.text);
    TRY(reach_store(number, call));
    if (!sent->removes && strikes(8 * today.failure, number, "the disk is full"))
        return fail(CKPT_ENOSPACE, "the disk is full");
    if (strikes(today.late_arrival, number, "a request is delayed")) {
        change *copy = mem_alloc(1, sizeof *copy);
        require(copy, "out of memory");
        *copy = *sent;
        sent->bytes = (buffer){0};
        fiber_detach(fiber_start(process_self(), arrive_late, copy));
        return fail(CKPT_EUNKNOWN, "there was no reply");
    }
    int rc = apply(sent);
    sent->sender->dead |= sent->sender->doomed;
    if (rc == CKPT_EEXISTS && number && strikes(today.stale_lookup, false, "a lookup is stale"))
        sent->sender->denied_record = number;
    if (travel(number) != CKPT_OK || strikes(today.lost_reply, number, "a reply is lost"))
        return planted == DEFECT_DENIES_PUTS && number ? fail(CKPT_ENOSPACE, "the disk is full")
                                                       : fail(CKPT_EUNKNOWN, "there was no reply");
    if (rc == CKPT_OK && number)
        model_see_sync(number);
    return rc;
}

static change change_of(const char *key)
{
    change made = {.sender = process_self(), .asked = process_self()->asking};
    snprintf(made.key.text, sizeof made.key.text, "%s", key);
    return made;
}

/* ---- The backend ---- */

static int simulated_open(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                          const ckpt_call *call)
{
    (void)address;
    *self = arg;
    traits->caps = CKPT_CAP_WRITE;
    traits->concurrency = 1 + (uint32_t)random_below(2);
    traits->retry_ms = one_in(2) ? 0 : 1 + (int64_t)random_below(100);
    return ckpt_call_check(call);
}

static void simulated_close(void *self)
{
    (void)self;
}

static int simulated_put(void *self, const char *key, const ckpt_bytes *parts, size_t count,
                         unsigned flags, const ckpt_call *call)
{
    (void)self;
    change sent = change_of(key);
    sent.if_absent = flags & CKPT_PUT_IF_ABSENT;
    for (size_t i = 0; i < count; i++)
        buffer_put(&sent.bytes, parts[i].data, parts[i].size);
    int rc = deliver(&sent, call);
    buffer_free(&sent.bytes);
    return rc;
}

static int simulated_remove(void *self, const char *const *keys, size_t count,
                            const ckpt_call *call)
{
    (void)self;
    for (size_t i = 0; i < count; i++) {
        change sent = change_of(keys[i]);
        sent.removes = true;
        TRY(deliver(&sent, call));
    }
    return CKPT_OK;
}

static int look_up(const object **found, const char *key, const ckpt_call *call)
{
    TRY(reach_store(false, call));
    process *self = process_self();
    *found = find(key);
    if (self->denied_record && self->denied_record == key_record_number(key)) {
        self->denied_record = 0;
        *found = NULL;
    }
    world_trace("get", key, *found != NULL);
    if (*found)
        return CKPT_OK;
    TRY(reply(CKPT_OK));
    return fail(CKPT_ENOTFOUND, "there is no %s", key);
}

static int simulated_get(void *self, const char *key, uint64_t offset, void *bytes, size_t size,
                         size_t *got, const ckpt_call *call)
{
    (void)self;
    const object *found;
    TRY(look_up(&found, key, call));
    *got = offset < found->bytes.size ? min_u64(size, found->bytes.size - offset) : 0;
    if (*got)
        memcpy(bytes, found->bytes.data + offset, *got);
    return reply(CKPT_OK);
}

static int simulated_stat(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    (void)self;
    const object *found;
    TRY(look_up(&found, key, call));
    *size = found->bytes.size;
    return reply(CKPT_OK);
}

/* It comes in pages, between which the store goes on changing. */
static int simulated_list(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                          void *arg, const ckpt_call *call)
{
    (void)self;
    TRY(reach_store(false, call));
    int64_t seen_until = world_now() - any_time_up_to(today.listing_lag);
    world_trace("list", prefix, 0);
    object_key last;
    snprintf(last.text, sizeof last.text, "%s", strcmp(after, prefix) > 0 ? after : prefix);
    for (;;) {
        size_t at = first_from(last.text) + store_has(last.text);
        if (at == objects.count || !text_starts_with(store_key(at), prefix))
            return reply(CKPT_OK);
        const object *next = objects.items[at];
        last = next->key;
        if (next->put_at <= seen_until || next->writer == process_self() || one_in(4))
            TRY(found(arg, last.text, next->bytes.size));
        if (one_in(16))
            TRY(reach_store(false, call));
    }
}

static int simulated_sync(void *self, const char *key, const ckpt_call *call)
{
    (void)self;
    TRY(reach_store(false, call));
    world_trace("sync", key, 0);
    if (key_record_number(key) && planted != DEFECT_SKIPS_SYNCS)
        model_see_sync(key_record_number(key));
    return reply(CKPT_OK);
}

void store_register(defect flaw)
{
    static const ckpt_backend_ops ops = {
        .struct_size = sizeof ops,
        .open = simulated_open,
        .close = simulated_close,
        .put = simulated_put,
        .get = simulated_get,
        .stat = simulated_stat,
        .list = simulated_list,
        .remove = simulated_remove,
        .sync = simulated_sync,
    };
    planted = flaw;
    require(ckpt_backend_register("simulated", &ops, NULL) == CKPT_OK, "%s", ckpt_error_message());
}
