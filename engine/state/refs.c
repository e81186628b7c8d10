/* Resolving addresses of the form RUN@REF, where REF is "latest", "best", a tag, a step or an
 * id. */
#include "engine/state/refs.h"

#include "base/map.h"
#include "base/text.h"
#include "engine/state/retention.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    LISTED_BYTES = 300, /* of names in one message */
    SHORTEST_ID = 8
};

/* A comma-separated list that ends in a count once it is long enough. */
struct name_list {
    struct buffer *out;
    size_t start, listed, more;
};

static struct name_list name_list_begin(struct buffer *out)
{
    return (struct name_list){.out = out, .start = out->size};
}

static void name_list_add(struct name_list *list, const char *name)
{
    if (list->out->size - list->start > LISTED_BYTES)
        list->more++;
    else
        buffer_printf(list->out, "%s%s", list->listed++ ? ", " : "", name);
}

static void name_list_end(const struct name_list *list)
{
    if (list->listed == 0)
        buffer_printf(list->out, "none");
    if (list->more > 0)
        buffer_printf(list->out, " and %zu more", list->more);
}

/* Fails with the text in `message`, and frees it. */
static int fail_with(int status, struct buffer *message)
{
    ckpt_error_set(status, "%s", message->failed ? ckpt_status_name(status) : buffer_text(message));
    buffer_free(message);
    return status;
}

bool refs_matches_some(const struct state *state, const char *pattern)
{
    VEC_EACH (slot, &state->runs)
        if (!(*slot)->is_erased && fnmatch(pattern, (*slot)->run.name, 0) == 0)
            return true;
    return false;
}

int refs_find_run(struct run_state **run, struct state *state, const char *name)
{
    TRY(state_find_listed_run(run, state, name));
    if (*run)
        return CKPT_OK;
    struct buffer message = {0};
    if (refs_matches_some(state, name))
        buffer_printf(&message, "\"%.300s\" is a pattern, and one run's name is needed here", name);
    else
        buffer_printf(&message, "there is no run \"%.300s\"", name);
    buffer_printf(&message, " (runs: ");
    struct name_list runs = name_list_begin(&message);
    VEC_EACH (slot, &state->runs)
        if (!(*slot)->is_erased)
            name_list_add(&runs, (*slot)->run.name);
    name_list_end(&runs);
    buffer_printf(&message, ")");
    fail_with(CKPT_ENOTFOUND, &message);
    return CKPT_ENOTFOUND;
}

static void add_metrics(struct name_list *names, struct map *seen, struct metric_set metrics)
{
    for (size_t i = 0; i < metrics.count; i++) {
        const char *name = metrics.items[i].name;
        if (!map_get(seen, name, strlen(name)) && map_mark(seen, name, strlen(name)) == CKPT_OK)
            name_list_add(names, name);
    }
}

void refs_list_metrics(struct buffer *out, const struct run_state *const *runs, size_t count,
                       struct metric_set arriving)
{
    struct map seen = {0};
    buffer_printf(out, " (metrics: ");
    struct name_list names = name_list_begin(out);
    add_metrics(&names, &seen, arriving);
    for (const struct run_state *const *run = runs; run < runs + count; run++)
        for (size_t i = (*run)->checkpoints.count; i-- > 0;)
            add_metrics(&names, &seen, (*run)->checkpoints.items[i].summary.metrics);
    name_list_end(&names);
    buffer_printf(out, ")");
    map_free(&seen);
}

void refs_explain_unknown_metric(struct buffer *out, const struct run_state *run,
                                 const char *metric, struct metric_set arriving)
{
    buffer_printf(out,
                  "no checkpoint of run \"%s\" has the metric \"%s\", so its keep-best rule keeps "
                  "everything until one does",
                  run->name, metric);
    refs_list_metrics(out, &run, 1, arriving);
}

int refs_fail_unknown(const struct run_state *run, const char *ref, const char *problem)
{
    struct buffer message = {0};
    buffer_printf(&message, "%s@%.300s %s (steps, newest first: ", run->name, ref, problem);
    struct name_list steps = name_list_begin(&message);
    for (size_t i = run->checkpoints.count; i-- > 0;) {
        char step[24];
        snprintf(step, sizeof step, "%" PRId64, run->checkpoints.items[i].summary.step);
        if (checkpoint_exists(&run->checkpoints.items[i]))
            name_list_add(&steps, step);
    }
    name_list_end(&steps);
    buffer_printf(&message, "; tags: ");
    struct name_list tags = name_list_begin(&message);
    VEC_EACH (tag, &run->tags)
        name_list_add(&tags, tag->name);
    name_list_end(&tags);
    buffer_printf(&message, ")");
    return fail_with(CKPT_ENOTFOUND, &message);
}

static int fail_about_metrics(struct buffer *message, const struct run_state *run)
{
    refs_list_metrics(message, &run, run != NULL, (struct metric_set){0});
    return fail_with(CKPT_ENOTFOUND, message);
}

int refs_best_rule(const ckpt_rule **rule, const struct run_state *run, struct policy policy,
                   const char *metric)
{
    *rule = policy_best_rule(policy, metric);
    if (*rule)
        return CKPT_OK;
    struct buffer message = {0};
    const char *name = metric ? metric : "METRIC";
    buffer_printf(&message,
                  "the run has no keep-best rule%s%s to say what is best: set one, or use the ref "
                  "best:%s:min or best:%s:max",
                  metric ? " for " : "", metric ? metric : "", name, name);
    fail_about_metrics(&message, run);
    return CKPT_ENOTFOUND;
}

/* After "best" comes nothing, ":METRIC", ":METRIC:min" or ":METRIC:max". */
int refs_parse_best(struct best_ref *out, const struct run_state *run, const char *ref)
{
    const char *wanted = ref + strlen("best");
    char *metric = out->metric;
    snprintf(metric, sizeof out->metric, "%s", *wanted ? wanted + 1 : "");
    char *mode = strrchr(metric, ':');
    if (mode && !policy_best_rule(run->policy, metric) &&
        (strcmp(mode, ":min") == 0 || strcmp(mode, ":max") == 0)) {
        out->rule = (ckpt_rule){.kind = mode[2] == 'i' ? CKPT_KEEP_LOWEST : CKPT_KEEP_HIGHEST,
                                .metric = metric};
        *mode = '\0';
        return CKPT_OK;
    }
    if (mode && !policy_best_rule(run->policy, metric) && !run_has_metric(run, metric)) {
        *mode = '\0';
        if (run_has_metric(run, metric))
            return fail(CKPT_ENOTFOUND, "\"%.20s\" is no direction: use best:%s:min or best:%s:max",
                        mode + 1, metric, metric);
        *mode = ':';
    }
    const ckpt_rule *rule;
    TRY(refs_best_rule(&rule, run, run->policy, *wanted ? metric : NULL));
    out->rule = *rule;
    return CKPT_OK;
}

static int find_best(struct resolved_ref *out, const char *ref)
{
    const struct run_state *run = out->run;
    struct best_ref wanted;
    TRY(refs_parse_best(&wanted, run, ref));
    struct ranking best = {0};
    int rc = retention_rank(&best, run, &wanted.rule);
    if (rc == CKPT_OK && best.count > 0) {
        out->checkpoint = run_find(run, best.items[0].summary->id);
        out->score = best.items[0].score;
    } else if (rc == CKPT_OK) {
        struct buffer message = {0};
        buffer_printf(&message, "no checkpoint of run \"%s\" can be ranked by a finite \"%s\"",
                      run->name, wanted.rule.metric);
        rc = fail_about_metrics(&message, run);
    }
    VEC_FREE(&best);
    return rc;
}

static int find_latest(struct checkpoint_state **out, const struct run_state *run)
{
    *out = (struct checkpoint_state *)run_last(run, true);
    if (*out)
        return CKPT_OK;
    if (run_last(run, false))
        return fail(CKPT_ECORRUPT,
                    "every checkpoint of run \"%s\" is damaged: see `chunkpoint verify`",
                    run->name);
    return fail(CKPT_ENOTFOUND, "run \"%s\" has no checkpoints", run->name);
}

/* -1 unless the ref is a step. */
static int64_t parse_step(const char *ref)
{
    errno = 0;
    int64_t step = strtoll(ref, NULL, 10);
    return !*ref || ref[strspn(ref, "0123456789")] != '\0' || errno != 0 ? -1 : step;
}

static bool is_short_for(const char *ref, struct uid id)
{
    return strlen(ref) >= SHORTEST_ID && text_starts_with(uid_hex(id).text, ref);
}

bool refs_names_save(const char *address, const struct summary *summary, struct uid save)
{
    const char *at = strchr(address, '@'), *ref = at ? at + 1 : "";
    return summary->step == parse_step(ref) || is_short_for(ref, summary->id) ||
           is_short_for(ref, save);
}

const struct checkpoint_state *refs_find_held(const struct run_state *run, const char *address)
{
    VEC_EACH (checkpoint, &run->held_saves)
        if (refs_names_save(address, &checkpoint->summary, checkpoint->references.save))
            return checkpoint;
    return NULL;
}

/* Of several at one step, the newest that exists, or failing that the newest. */
static struct checkpoint_state *find_step(const struct run_state *run, const char *ref)
{
    int64_t step = parse_step(ref);
    struct checkpoint_state *checkpoint = NULL;
    VEC_EACH (saved, &run->checkpoints)
        if (saved->summary.step == step &&
            (!checkpoint || checkpoint_exists(saved) || !checkpoint_exists(checkpoint)))
            checkpoint = saved;
    return checkpoint;
}

static int find_named(struct checkpoint_state **out, const struct run_state *run, const char *ref)
{
    const struct run_tag *tagged = run_find_tag(run, ref);
    *out = tagged ? run_find(run, tagged->id) : find_step(run, ref);
    if (*out)
        return CKPT_OK;
    VEC_EACH (checkpoint, &run->checkpoints) {
        if (!is_short_for(ref, checkpoint->summary.id))
            continue;
        if (*out)
            return fail(CKPT_EINVAL, "several ids start with %s: give more digits", ref);
        *out = checkpoint;
    }
    return CKPT_OK;
}

bool refs_is_latest(const char *address)
{
    const char *at = strchr(address, '@');
    return !at || strcmp(at, "@latest") == 0;
}

bool refs_is_best(const char *address)
{
    const char *at = strchr(address, '@');
    return at && (strcmp(at, "@best") == 0 || text_starts_with(at, "@best:"));
}

/* Up to the first '@', because metric names such as "pass@1" hold one. */
struct run_name refs_run_name(const char *address)
{
    struct run_name name;
    snprintf(name.text, sizeof name.text, "%.*s",
             (int)min_u64(strcspn(address, "@"), sizeof name.text - 1), address);
    return name;
}

int refs_resolve(struct resolved_ref *out, struct state *state, const char *address, unsigned flags)
{
    *out = (struct resolved_ref){0};
    const char *at = strchr(address, '@'), *ref = at ? at + 1 : "latest";
    const struct run_name name = refs_run_name(address);
    TRY(run_name_check(name.text));

    bool best = refs_is_best(address);
    if ((best || refs_is_latest(address)) && !(flags & REF_FORCE))
        TRY(state_require_undamaged(state, best ? "\"best\", unless forced,"
                                                : "\"latest\", unless forced,"));
    int rc = refs_find_run(&out->run, state, name.text);
    if (rc == CKPT_OK && best)
        return find_best(out, ref);
    if (rc == CKPT_OK && refs_is_latest(address))
        return find_latest(&out->checkpoint, out->run);
    /* A lost record may have moved the tag. */
    if (rc == CKPT_OK && run_find_tag(out->run, ref) && !(flags & REF_FORCE))
        TRY(state_require_undamaged(state, "a tag, unless forced,"));
    if (rc == CKPT_OK) {
        rc = find_named(&out->checkpoint, out->run, ref);
        out->in_doubt = state->broken_at != 0 && find_step(out->run, ref);
    }
    if (rc == CKPT_OK && !out->checkpoint && (flags & REF_HELD_SHARE_TOO))
        VEC_EACH (held, &out->run->held_saves)
            if (summary_is_share(&held->summary) && is_short_for(ref, held->summary.id))
                out->checkpoint = held;
    if (rc == CKPT_OK && !out->checkpoint)
        rc = refs_fail_unknown(out->run, ref, "does not exist");
    else if (rc == CKPT_OK && !checkpoint_exists(out->checkpoint) && !(flags & REF_REMOVED_TOO))
        rc = refs_fail_unknown(out->run, ref, "has been removed");
    if (rc == CKPT_ENOTFOUND && state->broken_at != 0)
        return fail(rc, "%s; the store's log is damaged, and `chunkpoint repair` may find it",
                    ckpt_error_message());
    return rc;
}

int refs_find_attachment(struct resolved_ref *resolved, const char *name)
{
    const struct summary *owner = &resolved->checkpoint->summary;
    struct checkpoint_state *attached = run_find_attachment(resolved->run, owner->id, name);
    if (attached) {
        resolved->checkpoint = attached;
        return CKPT_OK;
    }
    struct buffer message = {0};
    buffer_printf(&message,
                  "%s@%" PRId64 " has no attachment \"%s\" (attachments: ", resolved->run->name,
                  owner->step, name);
    struct name_list names = name_list_begin(&message);
    VEC_EACH (checkpoint, &resolved->run->attachments)
        if (checkpoint_exists(checkpoint) && uid_equal(checkpoint->summary.parent, owner->id))
            name_list_add(&names, checkpoint->summary.attachment);
    name_list_end(&names);
    buffer_printf(&message, ")");
    return fail_with(CKPT_ENOTFOUND, &message);
}
