/* A damaged checkpoint is kept wherever a whole one would be, since a repair may mend it, but it
 * takes no slot: "keep the last 3" always leaves 3 that load. */
#include "engine/state/retention.h"

#include "engine/state/fallback.h"

#include <math.h>

static bool rank_one(struct ranked_checkpoint *out, const struct summary *facts,
                     const ckpt_rule *rule)
{
    const ckpt_metric *metric = metrics_find(facts->metrics, rule->metric);
    if (!metric || !isfinite(metric->value) || facts->step < rule->from_step)
        return false;
    double value = metric->value;
    *out =
        (struct ranked_checkpoint){facts, value, rule->kind == CKPT_KEEP_LOWEST ? value : -value};
    return true;
}

static int compare_ranked(const void *a, const void *b)
{
    const struct ranked_checkpoint *x = a, *y = b;
    if (x->score != y->score)
        return COMPARE(x->score, y->score);
    if (x->facts->step != y->facts->step)
        return COMPARE(x->facts->step, y->facts->step);
    if (x->facts->generation != y->facts->generation)
        return COMPARE(x->facts->generation, y->facts->generation);
    return COMPARE(x->facts->created_ms, y->facts->created_ms);
}

static void keep_top(struct ranking *all, const ckpt_rule *rule)
{
    VEC_SORT(all, compare_ranked);
    if (rule->count > 0)
        all->count = min_u64(all->count, (uint64_t)rule->count);
}

int retention_rank(struct ranking *out, const struct run_state *run, const ckpt_rule *rule)
{
    out->count = 0;
    struct ranked_checkpoint each;
    VEC_EACH (saved, &run->checkpoints)
        if (saved->state == CKPT_STATE_LIVE && rank_one(&each, &saved->facts, rule))
            TRY(VEC_PUSH(out, each));
    keep_top(out, rule);
    return CKPT_OK;
}

/* Whether something ranks no worse than the last of the best, or they have a slot free. */
static bool makes_the_cut(const struct ranked_checkpoint *each, const struct ranking *best,
                          const ckpt_rule *rule)
{
    return best->count == 0 || best->count != (uint64_t)rule->count ||
           compare_ranked(each, &best->items[best->count - 1]) <= 0;
}

int retention_would_rank(bool *would, const struct run_state *run, const ckpt_rule *rule,
                         double value, int64_t step)
{
    ckpt_metric metric = {rule->metric, value};
    struct summary facts = {.step = step, .generation = UINT64_MAX, .metrics = {&metric, 1}};
    struct ranking best = {0};
    struct ranked_checkpoint each;
    int rc = run ? retention_rank(&best, run, rule) : CKPT_OK;
    *would = rc == CKPT_OK && rank_one(&each, &facts, rule) && makes_the_cut(&each, &best, rule);
    VEC_FREE(&best);
    return rc;
}

struct retention_context {
    struct retention_result *result;
    const struct run_state *run;
    const struct record *commit;
    int64_t now_ms;
};

static void keep(struct retention_decision *each, size_t rule_index)
{
    each->reasons |= KEPT_BY_RULE;
    each->rules[rule_index / 64] |= (uint64_t)1 << rule_index % 64;
}

enum {
    SMALLEST_SLOT =
        4 /* training may end with its usual save, then an average and the best weights */
};

/* Checkpoints of one step share a slot. It has room for as many as there are slots, so a job that
 * never counts on does not fill the disk. */
static void keep_last(const struct retention_context *at, size_t index, int64_t slots)
{
    const int64_t slot_size = slots > SMALLEST_SLOT ? slots : SMALLEST_SLOT;
    int64_t counted_step = -1, room = 0;
    for (size_t i = at->result->verdicts.count; i-- > 0;) {
        struct retention_decision *each = &at->result->verdicts.items[i];
        bool has_slot = each->facts->step == counted_step;
        if (each->facts->best_only || (has_slot && room == 0))
            continue;
        if (!has_slot && slots == 0)
            break;
        keep(each, index);
        if (!has_slot && !each->damaged) {
            counted_step = each->facts->step;
            room = slot_size;
            slots--;
        }
        room -= !each->damaged;
    }
}

static bool ever_measured(const struct retention_context *at, const char *metric)
{
    return run_has_metric(at->run, metric) ||
           (at->commit && metrics_find(at->commit->said.facts.metrics, metric));
}

static int keep_best(const struct retention_context *at, size_t index, const ckpt_rule *rule)
{
    bool unknown = !ever_measured(at, rule->metric);
    struct ranking best = {0};
    TRY(VEC_RESERVE(&best, at->result->verdicts.count));
    struct ranked_checkpoint one;
    VEC_EACH (each, &at->result->verdicts)
        if (!each->damaged && rank_one(&one, each->facts, rule))
            best.items[best.count++] = one;
    keep_top(&best, rule);
    VEC_EACH (each, &at->result->verdicts) {
        if (unknown && each->facts->step >= rule->from_step) {
            if (!policy_holds_for(at->result->rules, rule->metric))
                at->result->unknown_metric = rule->metric;
            keep(each, index);
        } else if (rank_one(&one, each->facts, rule) && makes_the_cut(&one, &best, rule)) {
            keep(each, index);
        }
    }
    VEC_FREE(&best);
    return CKPT_OK;
}

/* For the rules that judge each checkpoint by itself. */
static bool keeps_alone(const struct retention_context *at, const ckpt_rule *rule,
                        const struct summary *facts)
{
    if (rule->kind == CKPT_KEEP_UNMEASURED)
        return facts->step >= rule->from_step && !metrics_find(facts->metrics, rule->metric);
    if (rule->count == 0)
        return true;
    if (rule->kind == CKPT_KEEP_EVERY)
        return facts->step % rule->count == 0;
    return (at->now_ms - facts->created_ms) / 1000 < rule->count;
}

static int apply_rule(const struct retention_context *at, size_t index)
{
    const ckpt_rule *rule = &at->result->rules.rules[index];
    if (rule->count > 0 && rule_ranks(rule))
        return keep_best(at, index, rule);
    if (rule->count > 0 && rule->kind == CKPT_KEEP_LAST) {
        keep_last(at, index, rule->count);
        return CKPT_OK;
    }
    VEC_EACH (each, &at->result->verdicts)
        if (keeps_alone(at, rule, each->facts))
            keep(each, index);
    return CKPT_OK;
}

static bool is_tagged(const struct retention_context *at, const struct summary *facts)
{
    struct label_list moved = at->commit ? at->commit->said.tags : (struct label_list){0};
    if (at->commit && facts == &at->commit->said.facts)
        return moved.count > 0;
    return run_stays_tagged(at->run, facts->id, moved);
}

static bool is_removed_by(const struct record *commit, struct uid id)
{
    for (size_t i = 0; commit && i < commit->id_count; i++)
        if (uid_equal(commit->ids[i], id))
            return true;
    return false;
}

static int list_newcomer(const struct retention_context *at, struct run_history *history)
{
    const struct summary *facts = &at->commit->said.facts;
    TRY(VEC_PUSH(history, (struct past_checkpoint){facts, UINT64_MAX, 0}));
    return VEC_PUSH(
        &at->result->verdicts,
        (struct retention_decision){.facts = facts, .awaits_mirror = at->commit->awaits_mirror});
}

static int list_candidates(const struct retention_context *at, struct run_history *history)
{
    bool arriving = at->commit != NULL;
    VEC_EACH (saved, &at->run->checkpoints) {
        if (arriving && summary_is_after(&saved->facts, &at->commit->said.facts)) {
            TRY(list_newcomer(at, history));
            arriving = false;
        }
        bool leaves = checkpoint_exists(saved) && is_removed_by(at->commit, saved->facts.id);
        TRY(VEC_PUSH(history, (struct past_checkpoint){&saved->facts, saved->added_at,
                                                       leaves ? UINT64_MAX : saved->held.until}));
        if (checkpoint_exists(saved) && !leaves)
            TRY(VEC_PUSH(&at->result->verdicts,
                         (struct retention_decision){.facts = &saved->facts,
                                                     .damaged = saved->state == CKPT_STATE_DAMAGED,
                                                     .awaits_mirror = saved->awaits_mirror}));
    }
    return arriving ? list_newcomer(at, history) : CKPT_OK;
}

static unsigned fallback_reasons(const struct fallbacks *found, struct uid id)
{
    return (uid_equal(id, found->before_rollback) ? KEPT_BEFORE_ROLLBACK : 0) |
           (uid_equal(id, found->before_fewer_parts) ? KEPT_BEFORE_FEWER_PARTS : 0) |
           (uid_equal(id, found->before_non_finite) ? KEPT_BEFORE_NON_FINITE : 0);
}

int retention_evaluate(struct retention_result *out, const struct state *now,
                       const struct run_state *run, const struct record *commit, int64_t now_ms)
{
    *out = (struct retention_result){.rules = commit && commit->sets_policy ? commit->rules
                                                                            : run->rules};
    struct retention_context at = {out, run, commit, now_ms};
    struct run_history history = {0};
    struct fallbacks found = {0};
    int rc = list_candidates(&at, &history);
    if (rc == CKPT_OK && out->rules.count > 0)
        rc = fallbacks_find(&found, &history);
    VEC_FREE(&history);
    TRY(rc);
    out->non_finite_metric = found.metric;
    bool latest_found = false;
    for (size_t i = out->verdicts.count; i-- > 0;) {
        struct retention_decision *each = &out->verdicts.items[i];
        each->reasons = (out->rules.count == 0 ? KEPT_WITHOUT_POLICY : 0) |
                        (latest_found ? 0 : KEPT_AS_LATEST) |
                        (each->awaits_mirror ? KEPT_FOR_MIRROR : 0) |
                        (is_tagged(&at, each->facts) ? KEPT_AS_TAGGED : 0) |
                        (state_is_base(now, each->facts->id) ? KEPT_AS_BASE : 0) |
                        fallback_reasons(&found, each->facts->id);
        latest_found |= !each->damaged;
    }
    for (size_t i = 0; i < out->rules.count; i++)
        TRY(apply_rule(&at, i));
    return CKPT_OK;
}

bool retention_is_lasting(const struct state *now, const struct run_state *run,
                          const struct summary *facts)
{
    for (size_t i = 0; i < run->rules.count; i++) {
        const ckpt_rule *rule = &run->rules.rules[i];
        if (rule->count == 0 ? rule->kind != CKPT_KEEP_UNMEASURED
                             : rule->kind == CKPT_KEEP_EVERY && facts->step % rule->count == 0)
            return true;
    }
    return run->rules.count == 0 || run_stays_tagged(run, facts->id, (struct label_list){0}) ||
           state_is_base(now, facts->id);
}

void retention_explain(struct buffer *out, const struct retention_result *result,
                       const struct retention_decision *each)
{
    static const char *const reasons[] = {"no policy",
                                          "latest",
                                          "tagged",
                                          "base",
                                          "not yet mirrored",
                                          "fallback: last before a rollback",
                                          "fallback: has parts that later saves lack"};
    const char *separator = "";
    for (size_t i = 0; i < result->rules.count; i++) {
        if (each->rules[i / 64] >> i % 64 & 1) {
            buffer_printf(out, "%s%s", separator, rule_label(&result->rules.rules[i]).text);
            separator = ", ";
        }
    }
    for (size_t i = 0; i < COUNT_OF(reasons); i++) {
        if (each->reasons >> i & 1) {
            buffer_printf(out, "%s%s", separator, reasons[i]);
            separator = ", ";
        }
    }
    if (each->reasons & KEPT_BEFORE_NON_FINITE)
        buffer_printf(out, "%sfallback: last before %s turned non-finite", separator,
                      result->non_finite_metric);
}
