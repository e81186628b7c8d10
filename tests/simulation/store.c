#include "tests/simulation/store.h"

#include "base/text.h"
#include "tests/simulation/archive.h"
#include "tests/simulation/cluster/holdings.h"
#include "tests/simulation/model.h"

#include <chunkpoint/backend.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

const char *const store_addresses[SITES] = {
    "simulated://home",   "simulated://copy",  "simulated://archive",
    "simulated://mirror", "simulated://disk4", "simulated://disk5",
    "simulated://disk6",  "simulated://disk7", "simulated://disk8"};

static struct weather today;
static enum defect planted;
static bool troubled;
static struct refusal {
    int status;
    int64_t until;
} refusals[SITES];

void store_set_weather(struct weather conditions)
{
    today = conditions;
    troubled = false;
    memset(refusals, 0, sizeof refusals);
}

void store_refuse(enum site where, int status, int64_t until)
{
    store_note_trouble(status == CKPT_ENOSPACE ? "a disk fills" : "a disk turns read-only");
    refusals[where] = (struct refusal){status, until};
}

const struct weather *store_weather(void)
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

/* ---- Arrivals ---- */

/* A put or a removal on its way to the store. */
struct change {
    enum site where;
    struct object_key key;
    bool removes, if_absent, is_essential;
    struct buffer bytes;
    struct process *sender;
    struct request *request; /* what the sender was doing then */
};

static int apply_removal(const struct change *sent)
{
    const char *key = sent->key.text;
    if (!site_find(sent->where, key) || (planted == DEFECT_KEEPS_PACKS && strstr(key, "/pack-")))
        return CKPT_OK;
    world_trace("remove", key, sent->where);
    require(!key_record_number(key) && strcmp(key, KEY_MARKER) != 0, "%s was deleted", key);
    if (model_follows(sent->where))
        model_see_removal(key, sent->sender);
    if (sent->where == ARCHIVE)
        archive_see_removal(key);
    require(!holdings_need(sent->where, key), "%s was deleted, and a checkpoint needs it", key);
    site_drop(sent->where, key);
    return CKPT_OK;
}

static void show_record(const struct change *sent)
{
    static const char *const kinds[] = {"",        "begin",  "commit", "abort", "update",
                                        "policy",  "remove", "damage", "sweep", "reset",
                                        "release", "hold",   "clear",  "mirror"};
    struct record news;
    require(record_decode(&news, &sent->bytes) == CKPT_OK, "%s", ckpt_error_message());
    world_trace(kinds[news.kind], uid_is_set(news.save) ? uid_hex(news.save).text : "",
                news.id_count);
    if (model_follows(sent->where))
        model_see_record(&news, sent->sender, sent->request);
    if (sent->where == ARCHIVE)
        archive_see_record(&news, sent->request);
    if (sent->where >= MIRROR)
        holdings_see_record(sent->where, &news, sent->sender);
    else
        ledger_see_record(sent->where, &news);
    record_free(&news);
}

static bool same_bytes(const struct buffer *a, const struct buffer *b)
{
    return a->size == b->size && memcmp(a->data, b->data, a->size) == 0;
}

static int apply_put(struct change *sent)
{
    const char *key = sent->key.text;
    const struct file *before = site_find(sent->where, key);
    enum save_object_kind kind = key_parse_save_object(key).kind;
    if (before && sent->if_absent && planted != DEFECT_OVERWRITES) {
        world_trace("refuse", key, 0);
        return fail(CKPT_EEXISTS, "%s exists already", key);
    }
    if (planted == DEFECT_DROPS_PUTS && kind == SAVE_PACK && one_in(20))
        return CKPT_OK;
    if (planted == DEFECT_FLIPS_BITS && kind == SAVE_PACK && one_in(20))
        sent->bytes.data[0] ^= 1;
    world_trace("put", key, XXH3_64bits(sent->bytes.data, sent->bytes.size));
    if (key_record_number(key))
        show_record(sent);
    if (kind == SAVE_ROOT && sent->where < MIRROR)
        ledger_see_root(sent->where, &sent->bytes, sent->sender);
    require(!before || before->rotten || !model_follows(sent->where) || !model_needs(key) ||
                same_bytes(&before->bytes, &sent->bytes),
            "%s was replaced, and a checkpoint needs it", key);
    site_put(sent->where, key, &sent->bytes, sent->sender);
    return CKPT_OK;
}

static int apply(struct change *sent)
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

/* A call's request or its reply. */
static int travel(bool is_append)
{
    struct process *process = process_self();
    if (process->dead)
        return fail(CKPT_EIO, "the process is dead");
    if (strikes(today.stop, is_append, "stopped"))
        process->stopped_until = world_now() + any_time_up_to(3 * TIMEOUT_MS * MS);
    if (strikes(today.outage, is_append, "cut off"))
        process->cut_off_until = world_now() + any_time_up_to(4 * TIMEOUT_MS * MS);
    if (strikes(today.clock_jump, is_append, "the clock jumps"))
        process->wall_offset += any_time_up_to(2 * HOUR) * (one_in(2) ? 1 : -1);
    if (planted == DEFECT_NEVER_ANSWERS && one_in(1000))
        world_wait(NULL, NEVER);
    world_sleep(any_time_up_to(today.latency));
    process->dead |= strikes(today.crash, is_append, "killed");
    if (process->dead)
        return fail(CKPT_EIO, "the process is dead");
    return world_now() < process->cut_off_until ? fail(CKPT_ETEMPORARY, "the network is down")
                                                : CKPT_OK;
}

static int reach_store(const enum site *where, bool is_append, const ckpt_call *call)
{
    TRY(travel(is_append));
    TRY(ckpt_call_check(call));
    const struct process *process = process_self();
    if (*where == MIRROR && world_now() >= process->mirror_lost_at &&
        world_now() < process->mirror_back_at) {
        store_note_trouble("the mirror is out of reach");
        return fail(CKPT_ETEMPORARY, "the mirror is out of reach");
    }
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
    struct change *sent = arg;
    world_sleep(any_time_up_to(2 * TIMEOUT_MS * MS));
    apply(sent);
    buffer_free(&sent->bytes);
    mem_free(sent);
    return NULL;
}

static int deliver(struct change *sent, const ckpt_call *call)
{
    uint64_t number = sent->removes ? 0 : key_record_number(sent->key.text);
    TRY(reach_store(&sent->where, number, call));
    struct refusal refusal = refusals[sent->where];
    if (world_now() < refusal.until &&
        (refusal.status == CKPT_EACCESS || !(sent->removes || sent->is_essential)))
        return fail(refusal.status, "the disk refuses changes");
    if (!sent->removes && strikes(8 * today.failure, number, "the disk is full")) {
        *(sent->sender->job ? &sent->sender->job->met_full_disk : &sent->sender->met_full_disk) =
            true;
        return fail(CKPT_ENOSPACE, "the disk is full");
    }
    if (strikes(today.late_arrival, number, "a request is delayed")) {
        struct change *copy = mem_alloc(1, sizeof *copy);
        require(copy, "out of memory");
        *copy = *sent;
        sent->bytes = (struct buffer){0};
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
    if (rc == CKPT_OK && number && model_follows(sent->where))
        model_see_sync(number);
    if (rc == CKPT_OK && number)
        holdings_see_sync(sent->where, number);
    return rc;
}

static struct change change_of(const enum site *where, const char *key)
{
    struct change change = {
        .where = *where, .sender = process_self(), .request = process_self()->asking};
    snprintf(change.key.text, sizeof change.key.text, "%s", key);
    return change;
}

/* ---- The backend ---- */

static int simulated_open(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                          const ckpt_call *call)
{
    static enum site sites[SITES];
    (void)arg;
    for (enum site site = HOME; site < SITES; site++) {
        sites[site] = site;
        if (strcmp(address, store_addresses[site]) == 0)
            *self = &sites[site];
    }
    bool is_remote = *self == &sites[ARCHIVE] || *self == &sites[MIRROR];
    traits->caps = CKPT_CAP_WRITE | (is_remote ? 0 : CKPT_CAP_FILESYSTEM);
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
    struct change sent = change_of(self, key);
    sent.if_absent = flags & CKPT_PUT_IF_ABSENT;
    sent.is_essential = flags & CKPT_PUT_ESSENTIAL;
    for (size_t i = 0; i < count; i++)
        buffer_put(&sent.bytes, parts[i].data, parts[i].size);
    int rc = deliver(&sent, call);
    buffer_free(&sent.bytes);
    return rc;
}

static int simulated_remove(void *self, const char *const *keys, size_t count,
                            const ckpt_call *call)
{
    for (size_t i = 0; i < count; i++) {
        struct change sent = change_of(self, keys[i]);
        sent.removes = true;
        TRY(deliver(&sent, call));
    }
    return CKPT_OK;
}

static int look_up(const struct file **file, const enum site *where, const char *key,
                   const ckpt_call *call)
{
    TRY(reach_store(where, false, call));
    struct process *process = process_self();
    *file = site_find(*where, key);
    if (process->denied_record && process->denied_record == key_record_number(key)) {
        process->denied_record = 0;
        *file = NULL;
    }
    world_trace("get", key, *file != NULL);
    if (*file)
        return CKPT_OK;
    if (model_follows(*where))
        model_see_miss(key);
    TRY(reply(CKPT_OK));
    return fail(CKPT_ENOTFOUND, "there is no %s", key);
}

static int simulated_get(void *self, const char *key, uint64_t offset, void *bytes, size_t size,
                         size_t *got, const ckpt_call *call)
{
    const struct file *file;
    TRY(look_up(&file, self, key, call));
    *got = offset < file->bytes.size ? min_u64(size, file->bytes.size - offset) : 0;
    if (*got)
        memcpy(bytes, file->bytes.data + offset, *got);
    return reply(CKPT_OK);
}

static int simulated_stat(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    const struct file *file;
    TRY(look_up(&file, self, key, call));
    *size = file->bytes.size;
    return reply(CKPT_OK);
}

/* It comes in pages, between which the store goes on changing. */
static int simulated_list(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                          void *arg, const ckpt_call *call)
{
    TRY(reach_store(self, false, call));
    bool is_local = *(enum site *)self >= DISK;
    int64_t seen_until = world_now() - any_time_up_to(is_local ? 0 : today.listing_lag);
    world_trace("list", prefix, 0);
    struct object_key last;
    snprintf(last.text, sizeof last.text, "%s", strcmp(after, prefix) > 0 ? after : prefix);
    for (;;) {
        const struct file *next = site_after(*(enum site *)self, last.text);
        if (!next || !text_starts_with(next->key.text, prefix))
            return reply(CKPT_OK);
        last = next->key;
        if (next->put_at <= seen_until || next->writer == process_self() || one_in(4))
            TRY(found(arg, last.text, next->bytes.size));
        if (one_in(16))
            TRY(reach_store(self, false, call));
    }
}

static int simulated_sync(void *self, const char *key, const ckpt_call *call)
{
    TRY(reach_store(self, false, call));
    world_trace("sync", key, 0);
    if (key_record_number(key) && model_follows(*(enum site *)self) &&
        planted != DEFECT_SKIPS_SYNCS)
        model_see_sync(key_record_number(key));
    if (planted != DEFECT_SKIPS_SYNCS)
        holdings_see_sync(*(enum site *)self, key_record_number(key));
    return reply(CKPT_OK);
}

void store_register(enum defect flaw)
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
