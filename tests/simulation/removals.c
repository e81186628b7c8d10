/* What a policy keeps, in the model. */
#include "tests/simulation/model_state.h"
#include "tests/simulation/tally.h"

#include <inttypes.h>

bool is_tagged(const struct moment *then, int number)
{
    bool tagged = false;
    for (int tag = 0; tag < TAGS; tag++)
        tagged |= then->tagged[model.checkpoints[number].save->target.run][tag] == number;
    return tagged;
}

bool is_base(const struct moment *then, int number)
{
    bool used = false;
    for (int user = 1; user <= model.checkpoint_count; user++)
        used |= then->live[user] && model.checkpoints[user].save->base == number;
    VEC_EACH (summary, &model.saves)
        used |= !summary->ended_at && summary->base == number;
    return used;
}

/* A base is let go only by the record after the one that removes its last user. */
bool is_protected(const struct moment *moment, int number)
{
    return is_tagged(moment, number) || is_base(moment - 1, number);
}

void remove_checkpoint(struct moment *moment, int number)
{
    struct checkpoint_summary *removed = &model.checkpoints[number];
    moment->live[number] = false;
    removed->removed_at = find_save(removed->stored->save)->released_at = model.last;
    removed->has_lost_manifest = true;
    for (int tag = 0; tag < TAGS; tag++)
        if (moment->tagged[removed->save->target.run][tag] == number)
            moment->tagged[removed->save->target.run][tag] = NONE;
}

/* These two take all the checkpoints that the run has had, so that a fallback which a person has
 * removed has no heir. */
static int last_before_nan(const struct moment *moment, const int *all, int count)
{
    int at = count;
    while (at > 0 && moment->diverged[all[at - 1]])
        at--;
    return at > 0 && at < count ? all[at - 1] : NONE;
}

static bool outlived(int earlier, int later)
{
    uint64_t removed_at = model.checkpoints[earlier].removed_at;
    return !removed_at || removed_at >= model.checkpoints[later].committed_at;
}

static int last_before_rollback(const int *all, int count)
{
    int furthest = NONE;
    for (int first = 1; first < count; first++) {
        if (model.checkpoints[all[first]].order.generation ==
            model.checkpoints[all[first - 1]].order.generation)
            continue;
        int left = NONE; /* where the run stood when this generation began */
        for (int i = 0; i < first; i++)
            left = outlived(all[i], all[first]) ? all[i] : left;
        bool stands = left && step_of(all[first]) < step_of(left);
        for (int i = first; i < count; i++)
            stands &= step_of(all[i]) <= step_of(left);
        if (stands &&
            !(furthest && outlived(furthest, all[first]) && step_of(furthest) > step_of(left)))
            furthest = left;
    }
    return furthest;
}

static bool is_fallback(const struct moment *then, int number, int newest)
{
    int all[MOST_CHECKPOINTS];
    int count = model_list(all, NULL, model.checkpoints[number].save->target.run);
    bool for_metric = number == last_before_nan(then, all, count);
    bool for_rollback = number == last_before_rollback(all, count);
    bool for_parts = number == model.checkpoints[newest].fuller;
    tally(KEPT_BEFORE_NAN, for_metric);
    tally(KEPT_FOR_ROLLBACK, for_rollback);
    tally(KEPT_FOR_PARTS, for_parts);
    return for_metric || for_rollback || for_parts;
}

/* A damaged checkpoint takes no place, and checkpoints of one step that follow one another take one
 * between them, which has room for only so many. */
static bool a_rule_keeps(const struct moment *then, struct keeping rules, const int *order,
                         int count, int at)
{
    int64_t places = 0, place_step = -1, better = 0, sharers = 0;
    bool is_among_last = true;
    for (int i = count - 1; i >= 0; i--) {
        int each = order[i];
        better += !then->damaged[each] && then->loss[each] < then->loss[order[at]];
        if (i >= at && step_of(each) == place_step) {
            is_among_last &= i > at || sharers < 4 || sharers < rules.last;
            sharers += !then->damaged[each];
        }
        if (i < at || step_of(each) == place_step)
            continue;
        sharers = then->damaged[each] ? sharers : 1;
        is_among_last &= places < rules.last;
        places += !then->damaged[each];
        place_step = then->damaged[each] ? place_step : step_of(each);
    }
    return is_among_last || better < rules.lowest ||
           (rules.every && step_of(order[at]) % rules.every == 0);
}

/* The newest that the latest's chains do not reach, and the oldest after that. */
static bool is_spare(const struct moment *then, const int *order, int latest, int at)
{
    int64_t reach = (int64_t)model.checkpoints[order[latest]].order.reach;
    int spare = -1;
    for (int i = 0; i < latest; i++)
        spare = !then->damaged[order[i]] && step_of(order[i]) <= step_of(order[latest]) - reach
                    ? i
                    : spare;
    int next = spare + 1;
    while (then->damaged[order[next]])
        next++;
    tally(KEPT_AS_SPARE, reach > 0 && at == spare);
    return reach > 0 && (at == spare || at == next);
}

void apply_policy(struct moment *moment, int run)
{
    struct keeping rules = moment->rules[run];
    if (keeping_equal(rules, (struct keeping){0}))
        return;
    int order[MOST_CHECKPOINTS], count = model_list(order, moment, run), latest = count - 1;
    while (latest >= 0 && moment->damaged[order[latest]])
        latest--;
    bool keeps_several = latest < count - 1;
    for (int i = 0; i < latest; i++)
        keeps_several |= a_rule_keeps(moment, rules, order, count, i);
    for (int i = 0; i < latest; i++)
        if (!a_rule_keeps(moment, rules, order, count, i) &&
            !(keeps_several && is_spare(moment, order, latest, i)) &&
            !is_protected(moment, order[i]) && !is_fallback(moment, order[i], order[count - 1]))
            remove_checkpoint(moment, order[i]);
}

void check_removals(const struct record *record)
{
    size_t expected = 0;
    for (int number = 1; number <= model.checkpoint_count; number++)
        expected += model.checkpoints[number].removed_at == model.last;
    for (size_t i = 0; i < record->id_count; i++)
        require(model.checkpoints[number_of(record->ids[i])].removed_at == model.last,
                "step %" PRId64 " was removed against the rules",
                step_of(number_of(record->ids[i])));
    require(record->id_count == expected, "%zu checkpoints were removed, and %zu should have been",
            record->id_count, expected);
}
