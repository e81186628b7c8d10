/* Matching runs by name, and ranking their checkpoints together. */
#include "engine/state/run_patterns.h"

#include "engine/state/retention.h"

#include <fnmatch.h>
#include <string.h>

static int check_pattern(bool *is_pattern, struct state *state, const char *name)
{
    struct run_state *run = NULL;
    *is_pattern = strpbrk(name, "*?[") != NULL;
    TRY(*is_pattern ? state_find_listed_run(&run, state, name) : CKPT_OK);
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
        if ((*slot)->is_erased || (pattern && fnmatch(pattern, (*slot)->run.name, 0) != 0))
            continue;
        TRY(state_open_run(&run, state, *slot));
        TRY(VEC_PUSH(out, run));
    }
    return out->count > 0 || !pattern ? CKPT_OK : refs_find_run(&run, state, pattern);
}

int runs_refuse_pattern(struct state *state, const char *name)
{
    struct run_state *run;
    int rc = refs_find_run(&run, state, name);
    if (rc != CKPT_ENOTFOUND)
        return rc;
    return refs_matches_some(state, name) ? CKPT_EINVAL : CKPT_OK;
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

static int add_best(struct resolved_refs *out, struct run_state *run, const struct best_ref *common,
                    const char *ref)
{
    struct best_ref own;
    ckpt_rule rule = common->rule;
    rule.from_step = refs_parse_best(&own, run, ref) == CKPT_OK ? own.rule.from_step : 0;
    struct ranking ranking = {0};
    int rc = retention_rank(&ranking, run, &rule);
    if (rc == CKPT_OK && ranking.count > 0)
        rc = VEC_PUSH(out,
                      (struct resolved_ref){.run = run,
                                            .checkpoint = run_find(run, ranking.items->summary->id),
                                            .score = ranking.items->score});
    VEC_FREE(&ranking);
    return rc;
}

static int find_best_of_each(struct resolved_refs *out, const struct matched_runs *runs,
                             const char *address)
{
    const char *ref = strchr(address, '@') + 1;
    struct best_ref common = {0};
    TRY(find_common_rule(&common, runs, ref));
    VEC_EACH (run, runs)
        TRY(add_best(out, *run, &common, ref));
    if (out->count > 0)
        return CKPT_OK;
    struct buffer metrics = {0};
    refs_list_metrics(&metrics, (const struct run_state *const *)runs->items, runs->count,
                      (struct metric_set){0});
    int rc = fail(CKPT_ENOTFOUND, "no checkpoint of the runs \"%s\" has a finite \"%s\" to rank%s",
                  refs_run_name(address).text, common.rule.metric, buffer_text(&metrics));
    buffer_free(&metrics);
    return rc;
}

static int add_resolved(struct resolved_refs *out, struct state *state, const char *address,
                        unsigned flags)
{
    struct resolved_ref resolved;
    TRY(refs_resolve(&resolved, state, address, flags));
    return VEC_PUSH(out, resolved);
}

static int find_in_each(struct resolved_refs *out, struct state *state,
                        const struct matched_runs *runs, const char *address, unsigned flags)
{
    VEC_EACH (run, runs) {
        char *own = mem_format("%s%s", (*run)->name, address + strcspn(address, "@"));
        int rc = own ? add_resolved(out, state, own, flags) : CKPT_ENOMEM;
        mem_free(own);
        TRY(rc == CKPT_ENOTFOUND ? CKPT_OK : rc);
    }
    return out->count > 0 ? CKPT_OK : fail_within(CKPT_ENOTFOUND, "%s is in no run", address);
}

int runs_resolve_each(struct resolved_refs *out, struct state *state, const char *address,
                      unsigned flags)
{
    const struct run_name name = refs_run_name(address);
    bool is_pattern;
    TRY(check_pattern(&is_pattern, state, name.text));
    if (!is_pattern)
        return add_resolved(out, state, address, flags);
    if (refs_is_best(address) && !(flags & REF_FORCE))
        TRY(state_require_undamaged(state, "\"best\", unless forced,"));
    struct matched_runs runs = {0};
    int rc = runs_match(&runs, state, name.text);
    if (rc == CKPT_OK)
        rc = refs_is_best(address) ? find_best_of_each(out, &runs, address)
                                   : find_in_each(out, state, &runs, address, flags);
    VEC_FREE(&runs);
    return rc;
}

/* A tie goes to the earlier step, and then to the first run. */
static bool is_better(const struct resolved_ref *a, const struct resolved_ref *b)
{
    return a->score != b->score ? a->score < b->score
                                : a->checkpoint->summary.step < b->checkpoint->summary.step;
}

int runs_resolve(struct resolved_ref *out, struct state *state, const char *address, unsigned flags)
{
    if (!refs_is_best(address))
        return refs_resolve(out, state, address, flags);
    *out = (struct resolved_ref){0};
    struct resolved_refs each = {0};
    int rc = runs_resolve_each(&each, state, address, flags);
    VEC_EACH (resolved, &each)
        if (!out->checkpoint || is_better(resolved, out))
            *out = *resolved;
    VEC_FREE(&each);
    return rc;
}
