/* Matching runs by name, and ranking their checkpoints together. */
#include "engine/state/run_patterns.h"

#include "engine/state/retention.h"

#include <fnmatch.h>
#include <string.h>

static int check_pattern(bool *is_pattern, struct state *state, const char *name)
{
    struct run_state *run = NULL;
    *is_pattern = strpbrk(name, "*?[") != NULL;
    TRY(*is_pattern ? state_find_run(&run, state, name) : CKPT_OK);
    *is_pattern &= !run;
    return CKPT_OK;
}

int runs_match(struct matched_runs *out, struct state *state, const char *pattern)
{
    struct run_state *run;
    bool is_pattern = true;
    TRY(pattern ? check_pattern(&is_pattern, state, pattern) : CKPT_OK);
    if (!is_pattern) {
        TRY(refs_find_run(&run, state, pattern));
        return VEC_PUSH(out, run);
    }
    VEC_EACH (slot, &state->runs) {
        if (pattern && fnmatch(pattern, (*slot)->run.name, 0) != 0)
            continue;
        TRY(state_open_run(&run, state, *slot));
        TRY(VEC_PUSH(out, run));
    }
    return out->count > 0 || !pattern ? CKPT_OK : refs_find_run(&run, state, pattern);
}

static const char *mode_of(const ckpt_rule *rule)
{
    return rule->kind == CKPT_KEEP_LOWEST ? "min" : "max";
}

/* Those that have a rule must agree, and it then ranks the others too. */
static int find_common_rule(struct best_ref *common, const struct matched_runs *runs,
                            const char *ref)
{
    const struct run_state *first = NULL;
    VEC_EACH (run, runs) {
        struct best_ref own, *next = first ? &own : common;
        if (refs_parse_best(next, *run, ref) != CKPT_OK)
            continue;
        first = first ? first : *run;
        if (next->rule.kind != common->rule.kind ||
            strcmp(next->rule.metric, common->rule.metric) != 0)
            return fail(CKPT_EINVAL,
                        "run \"%s\" ranks by %s:%s and run \"%s\" by %s:%s: say which counts, as "
                        "in best:%s:%s",
                        first->name, common->rule.metric, mode_of(&common->rule), (*run)->name,
                        next->rule.metric, mode_of(&next->rule), common->rule.metric,
                        mode_of(&common->rule));
    }
    return first ? CKPT_OK : CKPT_ENOTFOUND;
}

/* A tie goes to the earlier step, and then to the first run. */
static int offer_best(struct resolved_ref *best, struct run_state *run,
                      const struct best_ref *common, const char *ref)
{
    struct best_ref own;
    ckpt_rule rule = common->rule;
    rule.from_step = refs_parse_best(&own, run, ref) == CKPT_OK ? own.rule.from_step : 0;
    struct ranking ranking = {0};
    int rc = retention_rank(&ranking, run, &rule);
    const struct ranked_checkpoint *top = rc == CKPT_OK && ranking.count ? ranking.items : NULL;
    if (top && (!best->checkpoint || top->score < best->score ||
                (top->score == best->score && top->summary->step < best->checkpoint->summary.step)))
        *best = (struct resolved_ref){
            .run = run, .checkpoint = run_find(run, top->summary->id), .score = top->score};
    VEC_FREE(&ranking);
    return rc;
}

static int find_best(struct resolved_ref *out, const struct matched_runs *runs, const char *pattern,
                     const char *ref)
{
    struct best_ref common = {0};
    TRY(find_common_rule(&common, runs, ref));
    VEC_EACH (run, runs)
        TRY(offer_best(out, *run, &common, ref));
    if (out->checkpoint)
        return CKPT_OK;
    struct buffer metrics = {0};
    refs_list_metrics(&metrics, (const struct run_state *const *)runs->items, runs->count,
                      (struct metric_set){0});
    int rc = fail(CKPT_ENOTFOUND, "no checkpoint of the runs \"%s\" can be ranked by \"%s\"%s",
                  pattern, common.rule.metric, buffer_text(&metrics));
    buffer_free(&metrics);
    return rc;
}

int runs_resolve(struct resolved_ref *out, struct state *state, const char *address, unsigned flags)
{
    const struct run_name name = refs_run_name(address);
    bool is_pattern;
    TRY(check_pattern(&is_pattern, state, name.text));
    if (!is_pattern)
        return refs_resolve(out, state, address, flags);
    *out = (struct resolved_ref){0};
    struct matched_runs runs = {0};
    int rc = runs_match(&runs, state, name.text);
    if (rc == CKPT_OK && !refs_is_best(address))
        rc = fail(CKPT_EINVAL,
                  "\"%s\" is a pattern, which names one checkpoint only with @best: name a run, "
                  "such as \"%s\"",
                  name.text, runs.items[0]->name);
    if (rc == CKPT_OK && !(flags & REF_FORCE))
        rc = state_require_undamaged(state, "\"best\", unless forced,");
    if (rc == CKPT_OK)
        rc = find_best(out, &runs, name.text, strchr(address, '@') + 1);
    VEC_FREE(&runs);
    return rc;
}
