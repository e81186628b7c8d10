/* Seeded random histories of two runs, checked against a model that shares no code with the engine.
 *
 * The model judges each checkpoint by counting those ahead of it, where the engine sorts. */
#include "engine/store/store.h"
#include "tests/support/upkeep.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum {
    ACTIONS = 260,
    METRICS = 2,
    TAGS = 2,
    RUNS = 2
};

static const char *const metric_names[METRICS] = {"accuracy", "loss"};
static const char *const tag_names[TAGS] = {"final", "paper"};

struct modelled {
    const char *id;
    int64_t step, generation;
    bool removed, best_only, measured[METRICS];
    double values[METRICS];
};

struct model {
    const char *name;
    struct modelled saved[ACTIONS]; /* in the run's order, since each job's steps rise */
    int count;
    const struct modelled *tags[TAGS];
    const struct modelled *before_rollback;
    ckpt_rule rules[5];
    size_t rule_count;
    ckpt_run *run;
    int64_t step, generation;
    bool claimed;
};

static ckpt_store *store;
static uint64_t seed;
static const char *moment; /* which seed and action, for messages */

#define EACH_KEPT(one, run)                                                                    \
    for (struct modelled * (one) = (run)->saved; (one) < (run)->saved + (run)->count; (one)++) \
        if (!(one)->removed)

static int below(int limit)
{
    return (int)(fixture_random(&seed) % (uint64_t)limit);
}

static double random_value(void)
{
    return below(8) ? (double)below(6) : below(2) ? NAN : -INFINITY;
}

static int metric_of(const ckpt_rule *rule)
{
    return strcmp(rule->metric, metric_names[0]) != 0;
}

static bool is_best_rule(const ckpt_rule *rule)
{
    return rule->kind == CKPT_KEEP_LOWEST || rule->kind == CKPT_KEEP_HIGHEST;
}

static bool can_rank(const struct modelled *modelled, const ckpt_rule *rule)
{
    int metric = metric_of(rule);
    return modelled->measured[metric] && isfinite(modelled->values[metric]) &&
           modelled->step >= rule->from_step;
}

/* From 1, or 0 if it has none. */
static int rank_of(struct model *run, const struct modelled *modelled, const ckpt_rule *rule)
{
    int rank = 1, metric = metric_of(rule);
    EACH_KEPT(rival, run)
    {
        double ours = modelled->values[metric], theirs = rival->values[metric];
        bool earlier = rival->step < modelled->step ||
                       (rival->step == modelled->step && rival->generation < modelled->generation);
        bool better = rule->kind == CKPT_KEEP_LOWEST ? theirs < ours : theirs > ours;
        rank += can_rank(rival, rule) && (better || (theirs == ours && earlier));
    }
    return can_rank(modelled, rule) && (rule->count == 0 || rank <= rule->count) ? rank : 0;
}

static bool rule_keeps(struct model *run, const struct modelled *modelled, const ckpt_rule *rule)
{
    if (rule->kind == CKPT_KEEP_UNMEASURED)
        return modelled->step >= rule->from_step && !modelled->measured[metric_of(rule)];
    if (rule->count == 0)
        return true;
    if (rule->kind == CKPT_KEEP_EVERY)
        return modelled->step % rule->count == 0;
    if (rule->kind == CKPT_KEEP_LAST) {
        int newer = 0, same = 0;
        int64_t step = modelled->step;
        EACH_KEPT(rival, run)
        {
            same += rival > modelled && !rival->best_only && newer == 0 && rival->step == step;
            if (rival > modelled && !rival->best_only && rival->step != step) {
                newer++;
                step = rival->step;
            }
        }
        return !modelled->best_only && newer < rule->count && (same < 4 || same < rule->count);
    }
    for (int i = 0; i < run->count; i++)
        if (run->saved[i].measured[metric_of(rule)])
            return rank_of(run, modelled, rule) != 0;
    return modelled->step >= rule->from_step;
}

static struct modelled *latest_of(struct model *run)
{
    struct modelled *latest = NULL;
    EACH_KEPT(modelled, run)
    latest = modelled;
    return latest;
}

static bool is_tagged(const struct model *run, const struct modelled *modelled)
{
    return run->tags[0] == modelled || run->tags[1] == modelled;
}

/* Whether it is kept, the metric was last finite at it or before, and then turned after it. */
static bool precedes_turn(const struct model *run, const struct modelled *modelled, int metric)
{
    const struct modelled *last = modelled;
    while (last > run->saved && !last->measured[metric])
        last--;
    bool turns = false;
    for (const struct modelled *later = modelled + 1; later < run->saved + run->count; later++) {
        if (later->measured[metric] && isfinite(later->values[metric]))
            return false;
        turns |= later->measured[metric];
    }
    return turns && last->measured[metric] && isfinite(last->values[metric]);
}

static const struct modelled *before_non_finite(struct model *run)
{
    EACH_KEPT(modelled, run)
    if (precedes_turn(run, modelled, 0) || precedes_turn(run, modelled, 1))
        return modelled;
    return NULL;
}

static void apply_policy(struct model *run)
{
    bool kept[ACTIONS] = {0};
    EACH_KEPT(modelled, run)
    {
        bool *keep = &kept[modelled - run->saved];
        *keep = run->rule_count == 0 || modelled == latest_of(run) || is_tagged(run, modelled) ||
                modelled == run->before_rollback || modelled == before_non_finite(run);
        for (size_t i = 0; i < run->rule_count; i++)
            *keep |= rule_keeps(run, modelled, &run->rules[i]);
    }
    for (int i = 0; i < run->count; i++)
        run->saved[i].removed = !kept[i];
}

/* ---- Actions, each done to the store and to the model ---- */

static const char *address_of(const struct model *run, const struct modelled *modelled)
{
    return scratch_format("%s@%s", run->name, modelled->id);
}

static struct modelled *pick_kept(struct model *run)
{
    struct modelled *picked = NULL;
    int seen = 0;
    EACH_KEPT(modelled, run)
    picked = below(++seen) == 0 ? modelled : picked;
    return picked;
}

static void save(struct model *run)
{
    run->step += 1 + below(3);
    const struct modelled *latest = latest_of(run), *fallback = run->before_rollback;
    if (fallback && run->step > fallback->step)
        run->before_rollback = fallback = NULL;
    if (!run->claimed && latest && latest->step > run->step &&
        (!fallback || fallback->removed || latest->step >= fallback->step))
        run->before_rollback = latest;
    run->generation += !run->claimed;
    run->claimed = true;
    struct modelled *modelled = &run->saved[run->count++];
    *modelled =
        (struct modelled){.step = run->step, .generation = run->generation, .best_only = !below(6)};
    ckpt_metric metrics[METRICS];
    int tag = below(16);
    ckpt_save_options options = {.flags = modelled->best_only ? CKPT_SAVE_BEST_ONLY : 0,
                                 .metrics = metrics,
                                 .tags = &tag_names[tag % TAGS],
                                 .tag_count = tag < TAGS,
                                 .metadata = below(2) ? "[1]" : NULL};
    for (int i = 0; i < METRICS; i++) {
        modelled->measured[i] = below(4) != 0;
        modelled->values[i] = random_value();
        if (modelled->measured[i])
            metrics[options.metric_count++] = (ckpt_metric){metric_names[i], modelled->values[i]};
    }
    expect_ok(save_with(run->run, modelled->step, options));
    modelled->id = id_of(store, run->name);
    if (tag < TAGS)
        run->tags[tag] = modelled;
    apply_policy(run);
}

static void measure_late(struct model *run)
{
    struct modelled *modelled = below(4) ? pick_kept(run) : &run->saved[below(run->count)];
    int metric = below(METRICS);
    modelled->measured[metric] = true;
    modelled->values[metric] = random_value();
    expect_ok(ckpt_store_set_metrics(store, address_of(run, modelled),
                                     &(ckpt_metric){metric_names[metric], modelled->values[metric]},
                                     1));
    for (size_t i = 0; i < run->rule_count; i++)
        if (run->rules[i].kind == CKPT_KEEP_UNMEASURED && metric_of(&run->rules[i]) == metric)
            apply_policy(run);
}

static void change_tag(struct model *run)
{
    int tag = below(TAGS);
    const struct modelled *before = run->tags[tag];
    run->tags[tag] = before && below(2) ? NULL : pick_kept(run);
    if (run->tags[tag])
        expect_ok(ckpt_store_tag(store, address_of(run, run->tags[tag]), tag_names[tag]));
    else if (before)
        expect_ok(ckpt_store_untag(store, address_of(run, before), tag_names[tag]));
}

static void change_policy(struct model *run)
{
    int64_t from = below(3) ? 0 : below((int)run->step + 1);
    const ckpt_rule choices[] = {
        LAST(below(4)),
        RULE(CKPT_KEEP_LOWEST, below(4), "loss", from),
        HIGHEST("accuracy", 1 + below(3)),
        RULE(CKPT_KEEP_EVERY, 4 + below(8), NULL, 0),
        RULE(CKPT_KEEP_UNMEASURED, 0, "loss", from),
    };
    run->rule_count = 0;
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        if (below(2))
            run->rules[run->rule_count++] = choices[i];
    expect_ok(ckpt_store_set_policy(store, run->name, run->rules, run->rule_count));
}

static void remove_one(struct model *run)
{
    struct modelled *modelled = pick_kept(run);
    modelled->removed = !is_tagged(run, modelled);
    expect_error(ckpt_store_remove(store, address_of(run, modelled), 0),
                 modelled->removed ? CKPT_OK : CKPT_ECONFLICT, "");
}

static void prune(struct model *run)
{
    ckpt_table *table;
    expect_ok(ckpt_store_prune(&table, store, run->name, 0));
    ckpt_table_free(table);
    apply_policy(run);
}

static void resume(struct model *run, const struct modelled *from)
{
    run->claimed = false;
    run->step = must_resume(run->run, from ? from->id : NULL);
    from = from ? from : latest_of(run);
    cr_assert_eq(run->step, from ? from->step : -1, "%s", moment);
}

static void roll_back(struct model *run)
{
    resume(run, pick_kept(run));
}

static void restart(struct model *runs, const char *folder)
{
    for (int i = 0; i < RUNS; i++)
        expect_ok(ckpt_run_close(runs[i].run));
    reopen(&store, folder);
    for (int i = 0; i < RUNS; i++) {
        runs[i].run = fixture_run(store, runs[i].name);
        resume(&runs[i], NULL);
    }
}

/* ---- Comparisons ---- */

static void expect_same(const char *what, const char *got, struct buffer *wanted)
{
    if (strcmp(got, buffer_text(wanted)) != 0)
        cr_assert_fail("%s, %s: got \"%s\", not \"%s\"", moment, what, got, buffer_text(wanted));
    buffer_free(wanted);
}

static void compare_steps(struct model *run)
{
    struct buffer steps = {0};
    EACH_KEPT(modelled, run)
    buffer_printf(&steps, "%s%" PRId64, steps.size ? " " : "", modelled->step);
    expect_same("steps", fixture_steps(store, run->name), &steps);
}

static void compare_view(const struct model *run, const char *sql, struct buffer *wanted)
{
    const char *selection = scratch_format(
        "WITH ours AS (SELECT * FROM checkpoints WHERE run = '%s') %s", run->name, sql);
    expect_same(sql, query_text(store, selection), wanted);
}

static void compare_best(struct model *run, const ckpt_rule *rule)
{
    struct buffer ids = {0};
    for (int rank = 1; rank <= run->count; rank++) {
        EACH_KEPT(modelled, run)
        {
            if (rank_of(run, modelled, rule) != rank)
                continue;
            buffer_printf(&ids, "%s%s", ids.size ? "; " : "", modelled->id);
            if (rank == 1)
                expect_text(id_of(store, scratch_format("%s@best:%s", run->name, rule->metric)),
                            modelled->id);
        }
        if (rank == rule->count)
            break;
    }
    compare_view(run,
                 scratch_format("SELECT id FROM best JOIN ours USING (id) WHERE metric = '%s' "
                                "ORDER BY rank",
                                rule->metric),
                 &ids);

    struct modelled next = {
        .step = run->step + 1, .generation = INT64_MAX, .measured = {true, true}};
    next.values[metric_of(rule)] = random_value();
    unsigned best = 0;
    expect_ok(ckpt_run_would_be_best(&best, run->run, rule->metric, next.values[metric_of(rule)],
                                     next.step));
    cr_assert_eq(best, rank_of(run, &next, rule) != 0, "%s", moment);
}

static void compare_catalog(struct model *run)
{
    struct buffer rows = {0}, metrics = {0}, tags = {0};
    for (const struct modelled *modelled = run->saved; modelled < run->saved + run->count;
         modelled++) {
        buffer_printf(&rows, "%s%s|%" PRId64 "|%" PRId64 "|%s", rows.size ? "; " : "", modelled->id,
                      modelled->generation, modelled->step, modelled->removed ? "removed" : "live");
        for (int i = 0; i < METRICS; i++)
            if (modelled->measured[i])
                buffer_printf(&metrics, isnan(modelled->values[i]) ? "%s%s|-" : "%s%s|%g",
                              metrics.size ? "; " : "", metric_names[i], modelled->values[i]);
    }
    for (int i = 0; i < TAGS; i++)
        if (run->tags[i])
            buffer_printf(&tags, "%s%s|%s", tags.size ? "; " : "", tag_names[i], run->tags[i]->id);
    compare_view(run, "SELECT id, generation, step, state FROM ours ORDER BY 2, 3", &rows);
    compare_view(run,
                 "SELECT name, value FROM metrics JOIN ours USING (id, step) "
                 "ORDER BY generation, step, name",
                 &metrics);
    compare_view(run, "SELECT name, id FROM tags JOIN ours USING (id) ORDER BY 1", &tags);
    for (size_t i = 0; i < run->rule_count; i++)
        if (is_best_rule(&run->rules[i]))
            compare_best(run, &run->rules[i]);
}

static const char *whole_catalog(void)
{
    static const char *const views[] = {"checkpoints", "metrics", "best",
                                        "tags",        "runs",    "policies"};
    const char *text = "";
    for (size_t i = 0; i < COUNT_OF(views); i++)
        text = scratch_format(
            "%s\n%s", text,
            query_text(store, scratch_format("SELECT * FROM %s ORDER BY 1, 2%s", views[i],
                                             i == 1   ? ", 3, 5"
                                             : i == 2 ? ", 3"
                                                      : "")));
    return text;
}

static int encode_state(void *bytes, struct state *state)
{
    TRY(state_open_all(state));
    return state_encode(bytes, state);
}

/* Reads the store from its snapshot, then with neither snapshots nor catalog. */
static void compare_with_replay(const char *folder)
{
    struct buffer states[2] = {{0}};
    const char *catalogs[2];
    cr_assert_gt(fixture_objects(folder, "snapshots/").count, 0);
    for (int i = 0; i < 2; i++) {
        store = fixture_store(folder);
        expect_ok(log_look(&store->log, encode_state, &states[i], NULL));
        catalogs[i] = whole_catalog();
        ckpt_store_close(store);
        scratch_remove(scratch_path(scratch_format("%s/snapshots", folder)));
        cr_assert_eq(remove(scratch_path(scratch_format("%s/catalog.db", folder))), 0);
    }
    store = NULL;
    expect_text(catalogs[1], catalogs[0]);
    cr_assert(states[0].size == states[1].size &&
                  memcmp(states[0].data, states[1].data, states[0].size) == 0,
              "%s: the snapshot gives another state than the log", moment);
    buffer_free(&states[0]);
    buffer_free(&states[1]);
}

static void play(int number)
{
    static void (*const actions[])(struct model *) = {
        save,         save,         save,       save,          save,       save,  save,     save,
        measure_late, measure_late, change_tag, change_policy, remove_one, prune, roll_back};
    const char *folder = scratch_format("store-%d", number);
    struct model *runs = fixture_alloc(RUNS * sizeof *runs);
    runs[0].name = "a";
    runs[1].name = "b";
    seed = (uint64_t)number;
    moment = folder;
    restart(runs, folder);
    for (int i = 0; i < ACTIONS; i++) {
        moment = scratch_format("seed %d, action %d", number, i);
        struct model *run = &runs[below(RUNS)];
        (latest_of(run) ? actions[below(COUNT_OF(actions))] : save)(run);
        compare_steps(run);
        if (i % 16 == 15)
            compare_catalog(run);
        if (below(30) == 0)
            restart(runs, folder);
    }
    for (int i = 0; i < RUNS; i++) {
        compare_catalog(&runs[i]);
        EACH_KEPT(modelled, &runs[i])
        expect_ok(load_step(store, address_of(&runs[i], modelled), modelled->step));
        expect_ok(ckpt_run_close(runs[i].run));
    }
    ckpt_store_close(store);
    expect_whole_and_clean(folder);
    compare_with_replay(folder);
}

Test(random_histories, retention_the_catalog_and_snapshots_agree_with_a_simple_model)
{
    fixture_in_memory();
    for (int number = 1; number <= 4; number++)
        play(number);
}
