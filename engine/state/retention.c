/* A damaged checkpoint is kept wherever a whole one would be, since a repair may restore it, but it
 * takes no slot: "keep the last 3" always leaves 3 that load. The same goes for a share, and for a
 * checkpoint that has diverged from the run's mirror. */
#include "engine/state/retention.h"

#include "engine/state/fallback.h"

#include <math.h>

static bool rank_one(struct ranked_checkpoint *out, const struct summary *summary,
                     const ckpt_rule *rule)
{
    const ckpt_metric *metric = metrics_find(summary->metrics, rule->metric);
    if (!metric || !isfinite(metric->value) || summary->step < rule->from_step)
        return false;
    double value = metric->value;
    *out =
        (struct ranked_checkpoint){summary, value, rule->kind == CKPT_KEEP_LOWEST ? value : -value};
    return true;
}

static int compare_ranked(const void *a, const void *b)
{
    const struct ranked_checkpoint *x = a, *y = b;
    if (x->score != y->score)
        return COMPARE(x->score, y->score);
    if (x->summary->step != y->summary->step)
        return COMPARE(x->summary->step, y->summary->step);
    if (x->summary->generation != y->summary->generation)
        return COMPARE(x->summary->generation, y->summary->generation);
    return COMPARE(x->summary->created_ms, y->summary->created_ms);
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
    struct ranked_checkpoint ranked;
    VEC_EACH (checkpoint, &run->checkpoints)
        if (checkpoint->state == CKPT_STATE_LIVE && !checkpoint->has_diverged &&
            rank_one(&ranked, &checkpoint->summary, rule))
            TRY(VEC_PUSH(out, ranked));
    keep_top(out, rule);
    return CKPT_OK;
}

/* Whether something ranks no worse than the last of the best, or they have a slot free. */
static bool is_among_best(const struct ranked_checkpoint *ranked, const struct ranking *best,
                          const ckpt_rule *rule)
{
    return best->count == 0 || best->count != (uint64_t)rule->count ||
           compare_ranked(ranked, &best->items[best->count - 1]) <= 0;
}

int retention_would_rank(bool *would, const struct run_state *run, const ckpt_rule *rule,
                         double value, int64_t step)
{
    ckpt_metric metric = {rule->metric, value};
    struct summary summary = {.step = step, .generation = UINT64_MAX, .metrics = {&metric, 1}};
    struct ranking best = {0};
    struct ranked_checkpoint ranked;
    int rc = run ? retention_rank(&best, run, rule) : CKPT_OK;
    *would =
        rc == CKPT_OK && rank_one(&ranked, &summary, rule) && is_among_best(&ranked, &best, rule);
    VEC_FREE(&best);
    return rc;
}

struct retention_context {
    struct retention_result *result;
    const struct run_state *run;
    const struct record *commit;
    int64_t now_ms;
    bool counts_shares;
};

static void keep(struct retention_decision *decision, size_t rule_index)
{
    decision->reasons |= KEPT_BY_RULE;
    decision->rules[rule_index / 64] |= (uint64_t)1 << rule_index % 64;
}

enum {
    SMALLEST_SLOT =
        4 /* training may end with its usual save, then an average and the best weights */
};

/* Checkpoints of one step share a slot. It has room for as many as there are slots, so a job that
 * never counts on does not fill the disk. */
static void keep_last(const struct retention_context *context, size_t index, int64_t slots)
{
    const int64_t slot_size = slots > SMALLEST_SLOT ? slots : SMALLEST_SLOT;
    int64_t counted_step = -1, room = 0;
    for (size_t i = context->result->decisions.count; i-- > 0;) {
        struct retention_decision *decision = &context->result->decisions.items[i];
        bool has_slot = decision->summary->step == counted_step;
        if (decision->summary->best_only || (has_slot && room == 0))
            continue;
        if (!has_slot && slots == 0)
            break;
        keep(decision, index);
        if (!has_slot && !decision->takes_no_slot) {
            counted_step = decision->summary->step;
            room = slot_size;
            slots--;
        }
        room -= !decision->takes_no_slot;
    }
}

static bool ever_measured(const struct retention_context *context, const char *metric)
{
    return run_has_metric(context->run, metric) ||
           (context->commit && metrics_find(context->commit->description.summary.metrics, metric));
}

static int keep_best(const struct retention_context *context, size_t index, const ckpt_rule *rule)
{
    bool unknown = !ever_measured(context, rule->metric);
    struct ranking best = {0};
    TRY(VEC_RESERVE(&best, context->result->decisions.count));
    struct ranked_checkpoint ranked;
    VEC_EACH (decision, &context->result->decisions)
        if (!decision->takes_no_slot && rank_one(&ranked, decision->summary, rule))
            best.items[best.count++] = ranked;
    keep_top(&best, rule);
    VEC_EACH (decision, &context->result->decisions) {
        if (unknown && decision->summary->step >= rule->from_step) {
            if (!policy_holds_for(context->result->policy, rule->metric))
                context->result->unknown_metric = rule->metric;
            keep(decision, index);
        } else if (rank_one(&ranked, decision->summary, rule) &&
                   is_among_best(&ranked, &best, rule)) {
            keep(decision, index);
        }
    }
    VEC_FREE(&best);
    return CKPT_OK;
}

/* For the rules that decide on each checkpoint by itself. */
static bool keeps_alone(const struct retention_context *context, const ckpt_rule *rule,
                        const struct summary *summary)
{
    if (rule->kind == CKPT_KEEP_UNMEASURED)
        return summary->step >= rule->from_step && !metrics_find(summary->metrics, rule->metric);
    if (rule->count == 0)
        return true;
    if (rule->kind == CKPT_KEEP_EVERY)
        return summary->step % rule->count == 0;
    return (context->now_ms - summary->created_ms) / 1000 < rule->count;
}

static int apply_rule(const struct retention_context *context, size_t index)
{
    const ckpt_rule *rule = &context->result->policy.rules[index];
    if (rule->count > 0 && rule_ranks(rule))
        return keep_best(context, index, rule);
    if (rule->count > 0 && rule->kind == CKPT_KEEP_LAST) {
        keep_last(context, index, rule->count);
        return CKPT_OK;
    }
    VEC_EACH (decision, &context->result->decisions)
        if (keeps_alone(context, rule, decision->summary))
            keep(decision, index);
    return CKPT_OK;
}

static bool is_tagged(const struct retention_context *context, const struct summary *summary)
{
    struct label_list moved =
        context->commit ? context->commit->description.tags : (struct label_list){0};
    if (context->commit && summary == &context->commit->description.summary)
        return moved.count > 0;
    return run_stays_tagged(context->run, summary->id, moved);
}

static bool is_removed_by(const struct record *commit, struct uid id)
{
    for (size_t i = 0; commit && i < commit->id_count; i++)
        if (uid_equal(commit->ids[i], id))
            return true;
    return false;
}

static int list_committing(const struct retention_context *context, struct run_history *history)
{
    const struct summary *summary = &context->commit->description.summary;
    TRY(VEC_PUSH(history, (struct past_checkpoint){summary, UINT64_MAX, 0, false}));
    return VEC_PUSH(&context->result->decisions,
                    (struct retention_decision){.summary = summary,
                                                .awaits_mirror = context->commit->awaits_mirror});
}

static bool takes_no_slot(const struct retention_context *context,
                          const struct checkpoint_state *checkpoint)
{
    return checkpoint->state == CKPT_STATE_DAMAGED || checkpoint->has_diverged ||
           (summary_is_share(&checkpoint->summary) && !context->counts_shares);
}

static int list_candidates(const struct retention_context *context, struct run_history *history)
{
    bool arriving = context->commit != NULL;
    VEC_EACH (checkpoint, &context->run->checkpoints) {
        if (arriving &&
            summary_is_after(&checkpoint->summary, &context->commit->description.summary)) {
            TRY(list_committing(context, history));
            arriving = false;
        }
        bool leaves =
            checkpoint_exists(checkpoint) && is_removed_by(context->commit, checkpoint->summary.id);
        TRY(VEC_PUSH(history,
                     (struct past_checkpoint){&checkpoint->summary, checkpoint->added_at,
                                              leaves ? UINT64_MAX : checkpoint->references.until,
                                              checkpoint->has_diverged}));
        if (checkpoint_exists(checkpoint) && !leaves)
            TRY(VEC_PUSH(
                &context->result->decisions,
                (struct retention_decision){.summary = &checkpoint->summary,
                                            .takes_no_slot = takes_no_slot(context, checkpoint),
                                            .awaits_mirror = checkpoint->awaits_mirror}));
    }
    return arriving ? list_committing(context, history) : CKPT_OK;
}

static unsigned fallback_reasons(const struct fallbacks *fallbacks, struct uid id)
{
    return (uid_equal(id, fallbacks->before_rollback) ? KEPT_BEFORE_ROLLBACK : 0) |
           (uid_equal(id, fallbacks->before_fewer_parts) ? KEPT_BEFORE_FEWER_PARTS : 0) |
           (uid_equal(id, fallbacks->before_nan[0]) || uid_equal(id, fallbacks->before_nan[1])
                ? KEPT_BEFORE_NAN
                : 0) |
           (uid_equal(id, fallbacks->diverged) ? KEPT_AS_DIVERGED : 0) |
           (uid_equal(id, fallbacks->before_non_finite) ? KEPT_BEFORE_NON_FINITE : 0);
}

/* One damaged base breaks every checkpoint of its chain, and so perhaps all that the rules keep.
 * The oldest after the spare stays until the chains have left it behind too. */
static void keep_spares(struct retention_result *result)
{
    struct retention_decision *latest = NULL, *spare = NULL, *next = NULL;
    size_t kept = 0;
    VEC_EACH (decision, &result->decisions) {
        latest = decision->takes_no_slot ? latest : decision;
        kept += (decision->reasons & (KEPT_BY_RULE | KEPT_AS_LATEST)) != 0;
    }
    if (!latest || latest->summary->reach == 0 || kept < 2 || result->policy.count == 0)
        return;
    for (size_t i = (size_t)(latest - result->decisions.items); !spare && i-- > 0;) {
        struct retention_decision *earlier = &result->decisions.items[i];
        int64_t apart = latest->summary->step - earlier->summary->step;
        if (!earlier->takes_no_slot)
            *(apart > 0 && (uint64_t)apart >= latest->summary->reach ? &spare : &next) = earlier;
    }
    if (spare)
        spare->reasons |= KEPT_AS_SPARE;
    if (next)
        next->reasons |= KEPT_AS_NEXT_SPARE;
}

static int evaluate(struct retention_context context, const struct state *state)
{
    struct retention_result *out = context.result;
    const struct record *commit = context.commit;
    *out = (struct retention_result){.policy = commit && commit->sets_policy ? commit->policy
                                                                             : context.run->policy};
    struct run_history history = {0};
    struct fallbacks fallbacks = {0};
    int rc = list_candidates(&context, &history);
    if (rc == CKPT_OK && out->policy.count > 0)
        rc = fallbacks_find(&fallbacks, &history);
    VEC_FREE(&history);
    TRY(rc);
    out->non_finite_metric = fallbacks.metric;
    bool latest_found = false;
    int64_t passed_step = -1; /* by the whole checkpoints that come later */
    for (size_t i = out->decisions.count; i-- > 0;) {
        struct retention_decision *decision = &out->decisions.items[i];
        decision->reasons = (out->policy.count == 0 ? KEPT_WITHOUT_POLICY : 0) |
                            (latest_found ? 0 : KEPT_AS_LATEST) |
                            (decision->awaits_mirror ? KEPT_FOR_MIRROR : 0) |
                            (is_tagged(&context, decision->summary) ? KEPT_AS_TAGGED : 0) |
                            (state_is_base(state, decision->summary->id) ? KEPT_AS_BASE : 0) |
                            fallback_reasons(&fallbacks, decision->summary->id);
        const struct summary *summary = decision->summary;
        if (summary_is_share(summary) && !context.counts_shares && summary->step >= passed_step)
            decision->reasons |= KEPT_AS_SHARE;
        if (!decision->takes_no_slot && summary->step > passed_step)
            passed_step = summary->step;
        latest_found |= !decision->takes_no_slot;
    }
    for (size_t i = 0; i < out->policy.count; i++)
        TRY(apply_rule(&context, i));
    keep_spares(out);
    return CKPT_OK;
}

int retention_evaluate(struct retention_result *out, const struct state *state,
                       const struct run_state *run, const struct record *commit, int64_t now_ms)
{
    return evaluate((struct retention_context){out, run, commit, now_ms, false}, state);
}

int retention_evaluate_shares(struct retention_result *out, const struct state *state,
                              const struct run_state *run, int64_t now_ms)
{
    return evaluate((struct retention_context){out, run, NULL, now_ms, true}, state);
}

bool retention_is_lasting(const struct state *state, const struct run_state *run,
                          const struct summary *summary)
{
    for (size_t i = 0; i < run->policy.count; i++) {
        const ckpt_rule *rule = &run->policy.rules[i];
        if (rule->count == 0 ? rule->kind != CKPT_KEEP_UNMEASURED
                             : rule->kind == CKPT_KEEP_EVERY && summary->step % rule->count == 0)
            return true;
    }
    return run->policy.count == 0 || run_stays_tagged(run, summary->id, (struct label_list){0}) ||
           state_is_base(state, summary->id);
}

void retention_explain(struct buffer *out, const struct retention_result *result,
                       const struct retention_decision *decision)
{
    static const char *const reasons[] = {"no policy",
                                          "latest",
                                          "tagged",
                                          "base",
                                          "not yet mirrored",
                                          "fallback: last before a rollback",
                                          "fallback: has parts that later saves lack",
                                          "fallback: diverged from the mirror's history",
                                          "share: left to a job on all its nodes",
                                          "spare: shares no chain with the latest",
                                          "next spare",
                                          "fallback: last before tensors turned NaN"};
    const char *separator = "";
    for (size_t i = 0; i < result->policy.count; i++) {
        if (decision->rules[i / 64] >> i % 64 & 1) {
            buffer_printf(out, "%s%s", separator, rule_label(&result->policy.rules[i]).text);
            separator = ", ";
        }
    }
    for (size_t i = 0; i < COUNT_OF(reasons); i++) {
        if (decision->reasons >> i & 1) {
            buffer_printf(out, "%s%s", separator, reasons[i]);
            separator = ", ";
        }
    }
    if (decision->reasons & KEPT_BEFORE_NON_FINITE)
        buffer_printf(out, "%sfallback: last before %s turned non-finite", separator,
                      result->non_finite_metric);
}
