/* Checking, comparing, naming and encoding retention rules. */
#include "engine/state/policy.h"

#include "engine/manifest/summary.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

bool rule_ranks(const ckpt_rule *rule)
{
    return rule->kind == CKPT_KEEP_LOWEST || rule->kind == CKPT_KEEP_HIGHEST;
}

static int check_rule(const ckpt_rule *rule, struct policy earlier)
{
    if (rule->kind < CKPT_KEEP_LAST || rule->kind > CKPT_KEEP_UNMEASURED)
        return fail(CKPT_EINVAL, "its kind, %d, is unknown", (int)rule->kind);
    if (rule->count < 0 || rule->from_step < 0)
        return fail(CKPT_EINVAL, "a count or a step cannot be negative");
    if (!rule_ranks(rule) && rule->kind != CKPT_KEEP_UNMEASURED) {
        if (*rule->metric || rule->from_step)
            return fail(CKPT_EINVAL, "a \"%s\" rule takes no metric or start step",
                        rule_kind_name(rule->kind));
        return CKPT_OK;
    }
    TRY(label_check(rule->metric, "a metric"));
    if (rule_ranks(rule) && policy_best_rule(earlier, rule->metric))
        return fail(CKPT_EINVAL, "the metric \"%s\" has a best rule already", rule->metric);
    return CKPT_OK;
}

int policy_copy(struct policy *out, const ckpt_rule *given, size_t count, struct arena *arena)
{
    *out = (struct policy){0};
    if (count > CKPT_MAX_RULES)
        return fail(CKPT_ELIMIT, "%zu rules are past the limit of %d", count, CKPT_MAX_RULES);
    if (count > 0 && !given)
        return fail(CKPT_EINVAL, "the rules are NULL");
    ckpt_rule *rules = arena_alloc(arena, count, sizeof *rules);
    if (!rules)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < count; i++) {
        ckpt_rule *rule = &rules[i];
        TRY(options_copy(rule, sizeof *rule, (const char *)given + i * given->struct_size,
                         "ckpt_rule"));
        rule->struct_size = sizeof *rule;
        rule->metric = arena_strdup(arena, rule->metric ? rule->metric : "");
        if (!rule->metric)
            return CKPT_ENOMEM;
        int rc = check_rule(rule, (struct policy){rules, i});
        if (rc != CKPT_OK)
            return fail_within(rc, "rule %zu of the policy", i + 1);
    }
    *out = (struct policy){rules, count};
    return CKPT_OK;
}

bool policy_equal(struct policy a, struct policy b)
{
    for (size_t i = 0; i < a.count && i < b.count; i++) {
        const ckpt_rule *x = &a.rules[i], *y = &b.rules[i];
        if (x->kind != y->kind || x->count != y->count || x->from_step != y->from_step ||
            strcmp(x->metric, y->metric) != 0)
            return false;
    }
    return a.count == b.count;
}

const ckpt_rule *policy_best_rule(struct policy policy, const char *metric)
{
    for (size_t i = 0; i < policy.count; i++)
        if (rule_ranks(&policy.rules[i]) &&
            (!metric || strcmp(policy.rules[i].metric, metric) == 0))
            return &policy.rules[i];
    return NULL;
}

bool policy_holds_for(struct policy policy, const char *metric)
{
    for (size_t i = 0; i < policy.count; i++)
        if (policy.rules[i].kind == CKPT_KEEP_UNMEASURED &&
            strcmp(policy.rules[i].metric, metric) == 0)
            return true;
    return false;
}

const char *rule_kind_name(ckpt_rule_kind kind)
{
    static const char *const names[] = {"",      "last",    "lowest",    "highest",
                                        "every", "younger", "unmeasured"};
    return names[kind];
}

struct message_text rule_label(const ckpt_rule *rule)
{
    struct message_text label;
    char from[32] = "";
    if (rule->from_step > 0)
        snprintf(from, sizeof from, rule_ranks(rule) ? ":%" PRId64 : " from %" PRId64,
                 rule->from_step);
    if (rule_ranks(rule))
        snprintf(label.text, sizeof label.text, "keep-best %.256s:%s:%" PRId64 "%.24s",
                 rule->metric, rule->kind == CKPT_KEEP_LOWEST ? "min" : "max", rule->count, from);
    else if (rule->kind == CKPT_KEEP_UNMEASURED)
        snprintf(label.text, sizeof label.text, "hold %.256s%s", rule->metric, from);
    else
        snprintf(label.text, sizeof label.text, "keep-%s %" PRId64 "%s", rule_kind_name(rule->kind),
                 rule->count, rule->kind == CKPT_KEEP_YOUNGER ? "s" : "");
    return label;
}

void policy_encode(struct buffer *out, struct policy policy)
{
    buffer_put_varint(out, policy.count);
    for (size_t i = 0; i < policy.count; i++) {
        buffer_put_varint(out, policy.rules[i].kind);
        buffer_put_varint(out, (uint64_t)policy.rules[i].count);
        buffer_put_text(out, policy.rules[i].metric);
        buffer_put_varint(out, (uint64_t)policy.rules[i].from_step);
    }
}

struct policy policy_decode(struct cursor *in, struct arena *arena)
{
    size_t count;
    ckpt_rule *rules = cursor_array(in, &count, 4, arena, sizeof *rules);
    cursor_require(in, count <= CKPT_MAX_RULES);
    for (size_t i = 0; i < count && in->status == CKPT_OK; i++) {
        rules[i].struct_size = sizeof *rules;
        rules[i].kind = (ckpt_rule_kind)cursor_varint(in, CKPT_KEEP_UNMEASURED);
        rules[i].count = (int64_t)cursor_varint(in, INT64_MAX);
        rules[i].metric = cursor_text(in, arena);
        rules[i].from_step = (int64_t)cursor_varint(in, INT64_MAX);
        cursor_require(in, check_rule(&rules[i], (struct policy){rules, i}) == CKPT_OK);
    }
    return (struct policy){rules, count};
}
