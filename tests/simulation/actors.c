#include "tests/simulation/actors.h"

#include "tests/simulation/client.h"
#include "tests/simulation/store.h"

#include <string.h>

process *actor_start(const char *role, void *(*act)(void *), void *arg)
{
    process *made = process_new(role);
    made->has_catalog = one_in(16);
    if (store_weather()->clock_jump && one_in(2)) {
        made->wall_offset = (int64_t)random_below(2 * HOUR) - HOUR;
        store_note_trouble("a clock is off");
    }
    fiber_detach(fiber_start(made, act, arg));
    return made;
}

void actor_idle(uint64_t calls)
{
    world_sleep((int64_t)random_below(calls * (uint64_t)store_weather()->latency / 2));
}

/* Opens the store, and takes a few turns. */
static void *take_turns(unsigned flags, uint64_t most, void (*turn)(ckpt_store *store))
{
    actor_idle(100);
    ckpt_store *store = client_open(flags);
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
    int rc = ckpt_store_verify(&op, store, name);
    return succeeds("verify", rc == CKPT_OK ? client_finish(op) : rc, name ? NOT_FOUND : 0);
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

static int ask(ckpt_store *store, const request *asked)
{
    address name = address_of(asked->target);
    const char *run = run_names[asked->target.run];
    ckpt_rule rules[3];
    ckpt_table *verdicts;
    switch (asked->kind) {
    case ASK_TAG:
        return ckpt_store_tag(store, name.text, tag_names[asked->tag]);
    case ASK_UNTAG:
        return ckpt_store_untag(store, name.text, tag_names[asked->tag]);
    case ASK_METRIC:
        return ckpt_store_set_metrics(store, name.text, &(ckpt_metric){"loss", asked->loss}, 1);
    case ASK_REMOVE:
        return ckpt_store_remove(store, name.text, asked->force ? CKPT_REMOVE_TAGGED : 0);
    case ASK_POLICY:
        return ckpt_store_set_policy(store, run, rules, rules_of(rules, asked->rules));
    default:
        TRY(ckpt_store_prune(&verdicts, store, run, 0));
        ckpt_table_free(verdicts);
        return CKPT_OK;
    }
}

static void make_change(ckpt_store *store, request *asked)
{
    static const char *const names[] = {"",       "tag",   "untag",     "set metrics",
                                        "remove", "prune", "set policy"};
    process_self()->asking = asked;
    int rc = ask(store, asked);
    succeeds(names[asked->kind], rc, NOT_FOUND | (asked->kind == ASK_REMOVE ? CONFLICT : 0));
    if (!process_self()->dead)
        model_see_answer(asked, rc);
}

static void edit_something(ckpt_store *store)
{
    request *asked = request_new();
    asked->kind = one_in(4) ? ASK_REMOVE : ASK_TAG + random_below(ASK_POLICY);
    asked->target = any_ref(one_in(4));
    asked->force = one_in(2);
    asked->rules = any_policy();
    if (asked->kind == ASK_TAG || asked->kind == ASK_UNTAG)
        asked->tag = (int)random_below(TAGS);
    if (asked->kind == ASK_UNTAG && one_in(2))
        asked->target = (ref){BY_TAG, asked->target.run, asked->tag};
    if (asked->kind == ASK_METRIC && asked->target.kind != BY_ID)
        asked->kind = ASK_PRUNE;
    make_change(store, asked);
}

void *act_as_editor(void *arg)
{
    (void)arg;
    return take_turns(0, 8, edit_something);
}

static bool collect(ckpt_store *store, int64_t silent_ms)
{
    ckpt_op *op;
    int rc = ckpt_store_gc(&op, store, &(ckpt_gc_options){sizeof(ckpt_gc_options), silent_ms});
    return succeeds("gc", rc == CKPT_OK ? client_finish(op) : rc, 0);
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

void *act_as_founder(void *arg)
{
    (void)arg;
    ckpt_store *store = client_open(0);
    uint64_t left = (one_in(2) ? 99 : 127) - (one_in(3) ? 0 : random_below(20));
    for (; left > 0; left--) {
        process_self()->doomed = left == 1;
        request *asked = request_new();
        asked->kind = ASK_POLICY;
        asked->rules.last = 1 + (int64_t)left % 2;
        make_change(store, asked);
    }
    ckpt_store_close(store);
    return NULL;
}

static void check_catalog(ckpt_store *store, const moment *now)
{
    ckpt_table *rows;
    succeeds("query",
             ckpt_store_query(&rows, store, "SELECT id FROM checkpoints WHERE state = 'live'"), 0);
    size_t live = 0;
    for (int number = 1; number <= model_checkpoint_count(); number++)
        live += now->live[number];
    require(ckpt_table_rows(rows) == live, "the catalog has the wrong number of checkpoints");
    for (size_t row = 0; row < live; row++)
        require(now->live[model_find(ckpt_table_get(rows, row, 0)->text)],
                "the catalog has a removed checkpoint");
    ckpt_table_free(rows);
}

void *act_as_auditor(void *arg)
{
    (void)arg;
    process_self()->wall_offset = 1000 * HOUR; /* past every lease, whoever's clock set it */
    ckpt_store *store = client_open(0);
    collect(store, 0);
    for (size_t i = 0; store_key(i); i++) {
        const char *key = store_key(i);
        require(model_user_of(key) || key_record_number(key) || key_snapshot_number(key) ||
                    strcmp(key, KEY_MARKER) == 0,
                "cleanup left %s", key);
    }
    const moment *now = model_at(model_last_record());
    for (int run = 0; run < RUNS; run++)
        check_list(store, run);
    for (int number = 1; number <= model_checkpoint_count(); number++) {
        ref saved = {BY_ID, model_checkpoint(number)->save->target.run, number};
        require(!now->live[number] || check_load(store, saved), "%s is lost",
                address_of(saved).text);
    }
    if (one_in(4))
        verify(store, NULL);
    if (process_self()->has_catalog)
        check_catalog(store, now);
    ckpt_store_close(store);
    return NULL;
}
