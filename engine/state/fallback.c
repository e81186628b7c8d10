/* Finding each kind of fallback in a run's history. */
#include "engine/state/fallback.h"

#include "base/error.h"
#include "base/map.h"

#include <math.h>
#include <string.h>

/* Where one metric stands. Places count from 1, so that 0 is none. */
struct metric_trend {
    const char *metric;
    size_t last_finite, turned_at;
};

struct metric_trends {
    struct map by_name;
    VEC(struct metric_trend *) all;
};

static int follow_metric(struct metric_trends *trends, const ckpt_metric *metric, size_t place)
{
    struct metric_trend *trend = map_get(&trends->by_name, metric->name, strlen(metric->name));
    if (!trend) {
        trend = arena_copy(&trends->by_name.arena, &(struct metric_trend){.metric = metric->name},
                           sizeof *trend);
        TRY(trend ? VEC_PUSH(&trends->all, trend) : CKPT_ENOMEM);
        TRY(map_put(&trends->by_name, metric->name, strlen(metric->name), trend));
    }
    if (isfinite(metric->value))
        *trend = (struct metric_trend){trend->metric, place, 0};
    else if (trend->last_finite && !trend->turned_at)
        trend->turned_at = place;
    return CKPT_OK;
}

/* The last that had a finite value is known to be good. If the metric is rare, that one may have
 * been rotated away by then, and the oldest that came after it is the next best. */
static size_t find_before_turn(const struct run_history *history, const struct metric_trend *trend)
{
    for (size_t place = trend->last_finite; place < trend->turned_at; place++)
        if (history->items[place - 1].until == 0)
            return place;
    return 0;
}

static int find_before_non_finite(struct fallbacks *out, const struct run_history *history,
                                  struct metric_trends *trends)
{
    for (size_t i = 0; i < history->count; i++) {
        struct metric_set metrics = history->items[i].summary->metrics;
        for (size_t j = 0; j < metrics.count; j++)
            TRY(follow_metric(trends, &metrics.items[j], i + 1));
    }
    size_t earliest = SIZE_MAX;
    VEC_EACH (trend, &trends->all) {
        size_t place = find_before_turn(history, *trend);
        if (place == 0 || place >= earliest)
            continue;
        earliest = place;
        out->before_non_finite = history->items[place - 1].summary->id;
        out->metric = (*trend)->metric;
    }
    return CKPT_OK;
}

/* NaN spreads over several saves, which is one rise. Some states hold NaN on purpose from some step
 * on, so the last rise counts as well as the first. */
static void find_before_nan(struct fallbacks *out, const struct run_history *history)
{
    uint64_t fewest_later = UINT64_MAX;
    bool is_rising = false;
    struct uid *found = &out->before_nan[0];
    for (size_t i = history->count; i-- > 0;) {
        const struct summary *summary = history->items[i].summary;
        bool rises = summary->nans.count < fewest_later && fewest_later != UINT64_MAX;
        if (rises)
            *found = summary->id;
        else if (is_rising)
            found = &out->before_nan[1];
        is_rising = rises;
        fewest_later = min_u64(fewest_later, summary->nans.count);
    }
}

static bool existed_for(const struct past_checkpoint *earlier, const struct past_checkpoint *later)
{
    return earlier->until == 0 || earlier->until >= later->since;
}

/* Of several lines that have yet to be passed, the one that got furthest counts. */
static struct uid find_before_rollback(const struct run_history *history)
{
    const struct past_checkpoint *furthest = NULL;
    for (size_t i = 1; i < history->count; i++) {
        const struct past_checkpoint *checkpoint = &history->items[i], *before = checkpoint - 1;
        if (furthest && checkpoint->summary->step > furthest->summary->step)
            furthest = NULL;
        if (checkpoint->summary->generation == before->summary->generation)
            continue;
        while (before > history->items && !existed_for(before, checkpoint))
            before--;
        if (existed_for(before, checkpoint) && before->summary->step > checkpoint->summary->step &&
            (!furthest || !existed_for(furthest, checkpoint) ||
             before->summary->step >= furthest->summary->step))
            furthest = before;
    }
    return furthest ? furthest->summary->id : (struct uid){0};
}

static struct uid find_before_fewer_parts(const struct run_history *history)
{
    for (size_t i = history->count; i-- > 0;)
        if (history->items[i].until == 0)
            return history->items[i].summary->fuller;
    return (struct uid){0};
}

static bool has_non_finite(const struct run_history *history)
{
    VEC_EACH (checkpoint, history)
        for (size_t i = 0; i < checkpoint->summary->metrics.count; i++)
            if (!isfinite(checkpoint->summary->metrics.items[i].value))
                return true;
    return false;
}

int fallbacks_find(struct fallbacks *out, const struct run_history *history)
{
    *out = (struct fallbacks){.before_rollback = find_before_rollback(history),
                              .before_fewer_parts = find_before_fewer_parts(history)};
    VEC_EACH (checkpoint, history)
        out->diverged = checkpoint->has_diverged ? checkpoint->summary->id : out->diverged;
    find_before_nan(out, history);
    struct metric_trends trends = {0};
    int rc = has_non_finite(history) ? find_before_non_finite(out, history, &trends) : CKPT_OK;
    VEC_FREE(&trends.all);
    map_free(&trends.by_name);
    return rc;
}
