#include "tests/simulation/actors.h"

#include "tests/simulation/client.h"
#include "tests/simulation/harm.h"
#include "tests/simulation/store.h"

#include <string.h>

struct process *actor_start(const char *role, void *(*act)(void *), void *arg)
{
    struct process *process = process_new(role);
    process->has_catalog = one_in(16);
    if (store_weather()->clock_jump && one_in(2)) {
        process->wall_offset = (int64_t)random_below(2 * HOUR) - HOUR;
        store_note_trouble("a clock is off");
    }
    fiber_detach(fiber_start(process, act, arg));
    return process;
}

void actor_idle(uint64_t calls)
{
    world_sleep((int64_t)random_below(calls * (uint64_t)store_weather()->latency / 2));
}

/* Opens the store, and takes a few turns. */
static void *take_turns(unsigned flags, uint64_t most, void (*turn)(ckpt_store *store))
{
    actor_idle(100);
    ckpt_store *store = client_open(HOME, flags);
    for (uint64_t left = 1 + random_below(most); store && left > 0 && !process_self()->dead;
         left--) {
        actor_idle(100);
        turn(store);
    }
    ckpt_store_close(store);
    return NULL;
}

static bool verify(ckpt_store *store, const char *name)
{
    ckpt_op *op;
    struct horizon since = client_horizon();
    int rc = client_finish(ckpt_store_verify(&op, store, name), &op);
    return succeeds("verify", rc,
                    (name ? NOT_FOUND : 0) | damage_in_run(0, since) | damage_in_run(1, since));
}

static void read_something(ckpt_store *store)
{
    int run = one_in(4);
    if (one_in(8))
        verify(store, one_in(2) ? NULL : address_of(any_ref(run)).text);
    else if (one_in(4))
        check_list(store, run);
    else
        check_load(store, any_ref(run));
}

void *act_as_reader(void *arg)
{
    (void)arg;
    return take_turns(one_in(2) ? CKPT_STORE_READ_ONLY : 0, 6, read_something);
}

static int ask(ckpt_store *store, const struct request *request, struct address name)
{
    const char *run = run_names[request->target.run];
    ckpt_rule rules[3];
    ckpt_table *decisions;
    switch (request->kind) {
    case ASK_TAG:
        return ckpt_store_tag(store, name.text, tag_names[request->tag]);
    case ASK_UNTAG:
        return ckpt_store_untag(store, name.text, tag_names[request->tag]);
    case ASK_METRIC:
        return ckpt_store_set_metrics(store, name.text, &(ckpt_metric){"loss", request->loss}, 1);
    case ASK_REMOVE:
        return ckpt_store_remove(store, name.text, request->force ? CKPT_REMOVE_TAGGED : 0);
    case ASK_POLICY:
        return ckpt_store_set_policy(store, run, rules, rules_of(rules, request->rules));
    default:
        TRY(ckpt_store_prune(&decisions, store, run, 0));
        ckpt_table_free(decisions);
        return CKPT_OK;
    }
}

static void make_change(ckpt_store *store, struct request *request, struct address name)
{
    static const char *const names[] = {"",       "tag",   "untag",     "set metrics",
                                        "remove", "prune", "set policy"};
    process_self()->asking = request;
    int rc = ask(store, request, name);
    succeeds(names[request->kind], rc,
             NOT_FOUND | (request->kind == ASK_REMOVE ? CONFLICT : 0) |
                 (request->target.kind == BY_LATEST
                      ? damage_in_run(request->target.run, (struct horizon){0})
                      : 0));
    if (!process_self()->dead)
        model_see_answer(request, rc);
}

static void edit_something(ckpt_store *store)
{
    struct request *request = request_new();
    request->kind = one_in(4) ? ASK_REMOVE : ASK_TAG + random_below(ASK_POLICY);
    request->target = any_ref(one_in(4));
    request->force = one_in(2);
    request->rules = any_policy();
    if (request->kind == ASK_TAG || request->kind == ASK_UNTAG)
        request->tag = (int)random_below(TAGS);
    if (request->kind == ASK_UNTAG && one_in(2))
        request->target = (struct ref){BY_TAG, request->target.run, request->tag};
    if (request->kind == ASK_METRIC && request->target.kind != BY_ID)
        request->kind = ASK_PRUNE;
    if (request->kind == ASK_METRIC)
        request->checkpoint = model_checkpoint((int)request->target.value)->id;
    struct address name = address_of(request->target);
    const struct manifest *held = model_any_held();
    if (request->kind == ASK_REMOVE && held) {
        request->target = held->first->request->target;
        request->checkpoint = held->id;
        name = address_by_id(held);
    }
    make_change(store, request, name);
}

void *act_as_editor(void *arg)
{
    (void)arg;
    return take_turns(0, 8, edit_something);
}

static bool collect(ckpt_store *store, int64_t silent_ms)
{
    ckpt_op *op;
    ckpt_gc_options options = {sizeof options, silent_ms};
    return succeeds("gc", client_finish(ckpt_store_gc(&op, store, &options), &op), 0);
}

static void collect_garbage(ckpt_store *store)
{
    bool impatient = store_weather()->crash && one_in(3);
    if (impatient)
        store_note_trouble("cleanup takes every writer for dead");
    collect(store, impatient);
}

void *act_as_collector(void *arg)
{
    (void)arg;
    return take_turns(0, 4, collect_garbage);
}

static struct harm *harm_a_pack(int number)
{
    const struct file *pack = site_any(HOME, "/pack-");
    if (number && !one_in(4)) {
        const struct manifest *stored = model_checkpoint(number)->stored;
        struct pack_id used = stored->chunks[random_below(stored->chunk_count)].start.pack;
        pack = site_find(HOME, key_of_pack(used).text);
    }
    if (!pack)
        return NULL;
    struct pack_id id = key_parse_save_object(pack->key.text).pack;
    return one_in(2) ? harm_delete(id)
                     : harm_rot((struct location){id, (uint32_t)random_below(pack->bytes.size)});
}

static void harm_something(ckpt_store *store)
{
    actor_idle(200);
    struct harm *done = harm_a_pack(any_checkpoint());
    if (done && one_in(2))
        verify(store, NULL);
    if (done && one_in(2)) {
        actor_idle(100);
        harm_undo(done);
        read_something(store);
    }
}

void *act_as_vandal(void *arg)
{
    (void)arg;
    return take_turns(0, 4, harm_something);
}

void *act_as_founder(void *arg)
{
    (void)arg;
    ckpt_store *store = client_open(HOME, 0);
    uint64_t left = (one_in(2) ? 99 : 127) - (one_in(3) ? 0 : random_below(20));
    for (; left > 0; left--) {
        process_self()->doomed = left == 1;
        struct request *request = request_new();
        request->kind = ASK_POLICY;
        request->rules.last = 1 + (int64_t)left % 2;
        make_change(store, request, (struct address){""});
    }
    ckpt_store_close(store);
    return NULL;
}

static void check_catalog(ckpt_store *store, const struct moment *moment)
{
    ckpt_table *rows;
    succeeds("query",
             ckpt_store_query(&rows, store, "SELECT id FROM checkpoints WHERE state != 'removed'"),
             0);
    size_t live = 0;
    for (int number = 1; number <= model_checkpoint_count(); number++)
        live += moment->live[number];
    require(ckpt_table_rows(rows) == live, "the catalog has the wrong number of checkpoints");
    for (int number = 1; number <= model_checkpoint_count(); number++) {
        bool is_there = false;
        for (size_t row = 0; row < live; row++)
            is_there |= strcmp(ckpt_table_get(rows, row, 0)->text,
                               uid_hex(model_checkpoint(number)->id).text) == 0;
        require(is_there == moment->live[number], "the catalog has a removed checkpoint");
    }
    ckpt_table_free(rows);
}

void *act_as_auditor(void *arg)
{
    (void)arg;
    process_self()->wall_offset = 1000 * HOUR; /* past every lease, whoever's clock set it */
    ckpt_store *store = client_open(HOME, 0);
    collect(store, 0);
    for (const struct file *file = site_after(HOME, ""); file;
         file = site_after(HOME, file->key.text)) {
        const char *key = file->key.text;
        require(model_needs(key) || model_holds(key_parse_save_object(key).pack.save) ||
                    key_record_number(key) || key_snapshot_number(key) ||
                    strcmp(key, KEY_MARKER) == 0,
                "cleanup left %s", key);
    }
    const struct moment *moment = model_at(model_last_record());
    for (int run = 0; run < RUNS; run++)
        check_list(store, run);
    for (int number = 1; number <= model_checkpoint_count(); number++) {
        struct ref saved = {BY_ID, model_checkpoint(number)->save->target.run, number};
        require(!moment->live[number] || check_load(store, saved) ||
                    harm_touches(model_checkpoint(number)->stored, world_now()),
                "%s is lost", address_of(saved).text);
    }
    if (one_in(4))
        verify(store, NULL);
    if (process_self()->has_catalog)
        check_catalog(store, moment);
    ckpt_store_close(store);
    return NULL;
}
